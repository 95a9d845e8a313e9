//! The task behind one link: it connects when there is work, writes batches, reads answers, and starts over.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use weirline_wire::{ServerFrame, Target, Window};

use super::machine::{Due, LinkId};
use super::{Shared, Wakeup};
use crate::session::{Purpose, Receiver, Sender, Session, unexpected};
use crate::{Error, lock};

pub(super) async fn run(shared: Arc<Shared>, id: LinkId, target: Target) {
    let wakeup = Arc::<Wakeup>::default();
    lock(&shared.machine).watch_link(id, wakeup.clone().into());
    loop {
        loop {
            let due = lock(&shared.machine).connect_due(id, Instant::now());
            match due {
                Due::Now => break,
                Due::At(at) => wakeup.wait(Some(at)).await,
                Due::Never => wakeup.wait(None).await,
            }
        }
        let error = match shared.cluster.open(&target, Purpose::Publish).await {
            Ok(Session { mut sender, mut receiver, welcome, connection: _connection }) => {
                lock(&shared.machine).link_connected(id);
                shared.room.notify_waiters();
                let Err(error) = tokio::select! {
                    biased;
                    ended = read(&shared, id, &mut receiver) => ended,
                    ended = write(&shared, id, &mut sender, welcome.window, &wakeup) => ended,
                };
                error
            }
            Err(error) => error,
        };
        tracing::debug!(%target, %error, "a producer's connection failed");
        lock(&shared.machine).link_failed(id, error, Instant::now());
        shared.room.notify_waiters();
    }
}

async fn write(
    shared: &Shared,
    id: LinkId,
    sender: &mut Sender,
    window: Window,
    wakeup: &Wakeup,
) -> Result<Infallible, Error> {
    loop {
        let again_at = lock(&shared.machine).fill(id, window, Instant::now(), &mut sender.outbox);
        if !sender.outbox.is_empty() {
            if sender.flush().await.is_err() {
                // The answers that are still to be read, and the server's reason, come through the reader.
                return std::future::pending().await;
            }
        } else {
            wakeup.wait(again_at).await;
        }
    }
}

async fn read(shared: &Shared, id: LinkId, receiver: &mut Receiver) -> Result<Infallible, Error> {
    loop {
        let (request, answer) = match receiver.next().await? {
            ServerFrame::Published { request, placement } => (request, Ok(placement)),
            ServerFrame::Failed { request, failure } => (request, Err(failure)),
            other => return Err(unexpected(&other)),
        };
        lock(&shared.machine).answer(id, request, answer, Instant::now());
        shared.room.notify_waiters();
    }
}
