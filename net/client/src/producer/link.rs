//! The task behind one link: it connects when there is work, writes batches, reads answers, and starts over.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use weirline_wire::{ServerFrame, Target, Window};

use super::Shared;
use super::state::LinkId;
use crate::session::{Purpose, Receiver, Sender, Session, unexpected};
use crate::{Backoff, Error, lock};

pub(super) async fn run(shared: Arc<Shared>, id: LinkId, target: Target, wake: Arc<Notify>) {
    let mut backoff = Backoff::new(Duration::from_millis(250));
    loop {
        while !lock(&shared.state).links.get(&id).is_some_and(|link| link.should_connect()) {
            wake.notified().await;
        }
        let error = match shared.cluster.open(&target, Purpose::Publish).await {
            Ok(Session { mut sender, mut receiver, welcome, connection: _connection }) => {
                lock(&shared.state).link_connected(id);
                shared.room.notify_waiters();
                let Err(error) = tokio::select! {
                    biased;
                    ended = read(&shared, id, &mut receiver, &mut backoff) => ended,
                    ended = write(&shared, id, &mut sender, welcome.window, &wake) => ended,
                };
                error
            }
            Err(error) => error,
        };
        tracing::debug!(%target, %error, "a producer's connection failed");
        lock(&shared.state).link_failed(id, error, Instant::now());
        shared.room.notify_waiters();
        shared.supervisor.notify_one();
        backoff.wait().await;
    }
}

async fn write(
    shared: &Shared,
    id: LinkId,
    sender: &mut Sender,
    window: Window,
    wake: &Notify,
) -> Result<Infallible, Error> {
    loop {
        let again_at = lock(&shared.state).fill(id, window, Instant::now(), &mut sender.outbox);
        if !sender.outbox.is_empty() {
            if sender.flush().await.is_err() {
                // The answers that are still to be read, and the server's reason, come through the reader.
                return std::future::pending().await;
            }
        } else if let Some(at) = again_at {
            let _ = tokio::time::timeout_at(at.into(), wake.notified()).await;
        } else {
            wake.notified().await;
        }
    }
}

async fn read(
    shared: &Shared,
    id: LinkId,
    receiver: &mut Receiver,
    backoff: &mut Backoff,
) -> Result<Infallible, Error> {
    loop {
        let (request, answer) = match receiver.next().await? {
            ServerFrame::Published { request, placement } => (request, Ok(placement)),
            ServerFrame::Failed { request, failure } => (request, Err(failure)),
            other => return Err(unexpected(&other)),
        };
        backoff.reset();
        let mut state = lock(&shared.state);
        state.answer(id, request, answer, Instant::now());
        if state.ledger.route_stale {
            shared.supervisor.notify_one();
        }
        drop(state);
        shared.room.notify_waiters();
    }
}
