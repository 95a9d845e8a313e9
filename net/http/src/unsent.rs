//! The memory of one core's answers, from before their events are fetched until they are on the wire, or their
//! connection is gone. A tenant that reads nothing uses up only its own share.

use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use futures_util::FutureExt;
use weirline_broker::{Broker, Budget, Reservation};
use weirline_io::{spawn, timeout};
use weirline_record::TenantId;

use crate::fault::{Fault, Kind};
use crate::settings::{Settings, duration};

/// An answer, or a piece of a stream, of up to this size is not counted: its connection's buffer bounds it.
pub(crate) const SMALL_BYTES: usize = 32 << 10;
/// What a request must get before it may begin.
const LEAST_BYTES: usize = 64 << 10;

pub(crate) struct Unsent {
    budget: Budget,
    patience: Duration,
}

/// The memory for one answer, or one piece of a stream.
pub(crate) struct Room {
    reservation: Reservation,
    patience: Duration,
}

impl Unsent {
    /// A budget that appears in the node's metrics.
    pub(crate) fn reported_by(broker: &Broker, settings: &Settings) -> Unsent {
        let budget = Budget::new(settings.unsent_bytes);
        let reported = budget.clone();
        broker.metrics().add(move |out| {
            out.gauge("http_unsent_bytes", "Memory reserved for answers that clients have yet to read")
                .add(reported.used_bytes() as u64);
            out.gauge("http_unsent_waiters", "Answers that wait for that memory").add(reported.waiters() as u64);
        });
        Unsent { budget, patience: duration(settings.body_timeout_ms) }
    }

    /// It holds nothing yet.
    pub(crate) fn room(&self, tenant: TenantId) -> Room {
        Room { reservation: self.budget.open(Some(tenant.0)), patience: self.patience }
    }
}

impl Room {
    pub(crate) async fn reserve(&mut self, bytes: usize) -> Result<(), Fault> {
        within(self.patience, self.reservation.reserve(bytes)).await
    }

    /// Reserves as much of `most` as can be spared, and says how much that is.
    pub(crate) async fn reserve_portion(&mut self, most: usize) -> Result<usize, Fault> {
        within(self.patience, self.reservation.reserve_portion(LEAST_BYTES, most)).await
    }

    /// For a request that may wait long for its events: it begins only while its tenant has room, and holds none.
    pub(crate) async fn wait_for_turn(mut self) -> Result<(), Fault> {
        self.reserve(LEAST_BYTES).await
    }

    pub(crate) fn release(&mut self) {
        self.reservation.shrink_to(0);
    }

    pub(crate) fn could_take(&self, bytes: usize) -> bool {
        self.reservation.has_room_for(bytes)
    }

    /// What `write` writes, once there is memory for it. If that is more than `likely_bytes` and than is free, the
    /// text is dropped and written again later, so that nothing waits with a text that is not counted.
    pub(crate) async fn fill(mut self, likely_bytes: usize, write: impl Fn(&mut Vec<u8>)) -> Result<Bytes, Fault> {
        let mut bytes = likely_bytes;
        loop {
            if bytes > SMALL_BYTES {
                within(self.patience, self.reservation.resize(bytes)).await?;
            }
            let mut text = Vec::with_capacity(bytes);
            write(&mut text);
            if text.len() <= SMALL_BYTES || self.reservation.try_resize(text.len()) {
                return Ok(self.track(text));
            }
            bytes = text.len();
        }
    }

    /// Counts a text that was written elsewhere. Until it has its memory, its tenant's later requests wait.
    pub(crate) async fn adopt(mut self, text: Vec<u8>) -> Bytes {
        if text.len() > SMALL_BYTES {
            self.reservation.reserve(text.len()).await;
        }
        self.track(text)
    }

    fn track(self, mut text: Vec<u8>) -> Bytes {
        if text.len() <= SMALL_BYTES {
            return text.into();
        }
        text.shrink_to_fit();
        // The owner of `Bytes` must be `Send`, which a reservation is not.
        let (alive, dropped) = oneshot::channel();
        spawn(dropped.map(move |_| drop(self)));
        Bytes::from_owner(Tracked { text, _alive: alive })
    }
}

async fn within<T>(patience: Duration, reserving: impl Future<Output = T>) -> Result<T, Fault> {
    timeout(patience, reserving).await.ok_or_else(|| {
        let ms = patience.as_millis();
        let detail = format!("answers that clients have yet to read left no memory for {ms} ms (http.unsent_bytes)");
        Fault::new(Kind::Overloaded, detail)
    })
}

struct Tracked {
    text: Vec<u8>,
    _alive: oneshot::Sender<()>,
}

impl AsRef<[u8]> for Tracked {
    fn as_ref(&self) -> &[u8] {
        &self.text
    }
}
