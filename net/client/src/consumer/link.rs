//! One connection of a consumer, from the attach to its end. The supervisor decides what follows.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use weirline_record::Block;
use weirline_transport::Connection;
use weirline_wire::{ClientFrame, ServerFrame, Target};

use super::Shared;
use super::delivery::LinkId;
use super::state::Run;
use crate::session::{Purpose, Receiver, Sender, open_stream, unexpected};
use crate::{Error, lock};

/// In a cluster, a node that has sent no packet for this long is left for another. Keep-alives go twice a second.
const SILENCE_LIMIT: Duration = Duration::from_secs(2);
const SILENCE_CHECKS: u32 = 8;

pub(super) async fn run(
    shared: &Shared,
    (id, target): (LinkId, &Target),
    wake: Arc<Notify>,
) -> Result<Infallible, Error> {
    let silent = || Error::Unreachable(format!("{target} has gone silent"));
    let session = tokio::select! {
        biased;
        session = shared.cluster.open(target, Purpose::Consume) => session?,
        () = tokio::time::sleep(SILENCE_LIMIT), if shared.cluster.size() > 1 => return Err(silent()),
    };
    let serve = async {
        let (mut sender, mut receiver) = open_stream(&session.connection, session.welcome.limits.batch_bytes).await?;
        sender.send(&ClientFrame::Attach(shared.attach.clone())).await?;
        match receiver.next().await? {
            ServerFrame::Attached { shared: is_shared } => shared.attached(id, is_shared),
            other => return Err(unexpected(&other)),
        }
        tokio::select! {
            biased;
            ended = read(shared, id, &mut receiver, &wake) => ended,
            never = write(shared, id, &mut sender, &wake) => match never {},
        }
    };
    tokio::select! {
        biased;
        ended = serve => ended,
        () = silence(&session.connection), if shared.cluster.size() > 1 => Err(silent()),
    }
}

/// Counts checks rather than time, so that a pause of our own process is not held against the server.
async fn silence(connection: &Connection) {
    let (mut seen, mut quiet_checks) = (0, 0);
    while quiet_checks < SILENCE_CHECKS {
        tokio::time::sleep(SILENCE_LIMIT / SILENCE_CHECKS).await;
        let datagrams = connection.stats().udp_rx.datagrams;
        quiet_checks = if datagrams == seen { quiet_checks + 1 } else { 0 };
        seen = datagrams;
    }
}

/// Never returns: the reader sees the stream's end, and the reason for it.
async fn write(shared: &Shared, id: LinkId, sender: &mut Sender, wake: &Notify) -> Infallible {
    loop {
        let (done, held_until) = {
            let mut state = lock(&shared.state);
            let held_until = state.fill(id, Instant::now(), &mut sender.outbox);
            (state.ended.is_some() && state.settlements.is_empty(), held_until)
        };
        if done && sender.outbox.is_empty() {
            sender.finish();
            break;
        } else if sender.outbox.is_empty() {
            match held_until {
                Some(due) => _ = tokio::time::timeout_at(due.into(), wake.notified()).await,
                None => wake.notified().await,
            }
        } else if sender.flush().await.is_err() {
            break;
        }
    }
    std::future::pending().await
}

async fn read(shared: &Shared, id: LinkId, receiver: &mut Receiver, wake: &Notify) -> Result<Infallible, Error> {
    let mut source = None;
    loop {
        let frame = receiver.next().await?;
        let mut state = lock(&shared.state);
        let (request, answer) = match frame {
            ServerFrame::Run { range, events } => {
                state.receive(Run { link: id, range, events: events.into(), source: source.clone() })?;
                continue;
            }
            ServerFrame::Block { range, block } => {
                let events = Block::trusted(block).map_err(|error| Error::Protocol(error.to_string()))?;
                state.receive(Run { link: id, range, events, source: source.clone() })?;
                continue;
            }
            ServerFrame::Source(next) => {
                source = Some(Arc::new(next));
                continue;
            }
            ServerFrame::Gap(gap) => {
                state.receive_gap(source.as_ref().map(|source| source.topic.clone()), gap);
                continue;
            }
            ServerFrame::Settled { request, statuses, may_gather } => {
                state.settlements.note_pace(id, request, may_gather, Instant::now());
                (request, Ok(statuses))
            }
            ServerFrame::Failed { request, failure } => (request, Err(failure)),
            other => return Err(unexpected(&other)),
        };
        state.settlements.answer(id, request, answer, Instant::now());
        if state.ended.is_some() { state.wake_links() } else { wake.notify_one() }
    }
}
