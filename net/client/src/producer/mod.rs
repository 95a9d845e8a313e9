//! The producer: events go into a batch for each partition, and batches go straight to the core that owns it.
//!
//! `machine` decides everything. The rest drives it, with tokio's tasks and clock and with QUIC connections.

mod link;
pub mod machine;
mod supervisor;

use std::sync::{Arc, Mutex};
use std::task::Wake;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use weirline_record::{Batch, Compression, EventRef, Limits};

use self::machine::Machine;
pub use self::machine::{Position, Receipt, Receipts};
use crate::cluster::Cluster;
use crate::worker::cause;
use crate::{Error, PublishError, lock};

/// A caller in a tight loop may share its thread with the tasks that send, and they get only so far in one turn. With
/// too few turns the buffer stays full, so that each batch waits and has left the cache when it is sent.
const BYTES_A_YIELD: usize = 64 * 1024;

/// How a [`Producer`] batches and how long it tries.
#[derive(Clone, Debug)]
pub struct ProducerOptions {
    /// A batch is sealed at this size, before compression. A larger event travels alone.
    pub batch_bytes: usize,
    /// How long a batch may wait for more events while an earlier one of its partition is unanswered. With nothing in
    /// flight it goes at once.
    pub linger: Duration,
    /// The most event bytes that are accepted and unanswered. Beyond it, sending waits.
    pub buffer_bytes: usize,
    /// How long a batch is retried, from its first event.
    pub deadline: Duration,
    /// For the events' data. What does not shrink is sent as it is, and is then tried only now and again.
    pub compression: Compression,
}

impl Default for ProducerOptions {
    fn default() -> Self {
        ProducerOptions {
            batch_bytes: 1024 * 1024,
            linger: Duration::from_millis(5),
            buffer_bytes: 32 * 1024 * 1024,
            deadline: Duration::from_secs(30),
            compression: Compression::default(),
        }
    }
}

/// Lets the machine wake one task. A wake that comes before the wait is kept.
#[derive(Default)]
struct Wakeup(Notify);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.notify_one();
    }
}

impl Wakeup {
    async fn wait(&self, until: Option<Instant>) {
        match until {
            Some(at) => drop(tokio::time::timeout_at(at.into(), self.0.notified()).await),
            None => self.0.notified().await,
        }
    }
}

struct Shared {
    cluster: Arc<Cluster>,
    topic: String,
    machine: Mutex<Machine>,
    /// The buffer may have room again, or a link has connected or failed.
    room: Notify,
}

impl Shared {
    fn close(&self) {
        lock(&self.machine).close();
        self.room.notify_waiters();
    }
}

/// Producer ids must differ between all processes, also forked ones.
fn system_random() -> u64 {
    let mut bytes = [0; 8];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has a random source");
    u64::from_le_bytes(bytes)
}

/// Closes the producer when its last clone is dropped.
struct Handle(Arc<Shared>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Publishes to one topic. Clones share their batches and connections.
///
/// Events with one `partitionkey` are stored in the order in which they were sent. When the last clone is dropped,
/// accepted events are still sent for as long as the runtime lives; [`Producer::close`] waits for them.
#[derive(Clone)]
pub struct Producer {
    handle: Arc<Handle>,
    limits: Limits,
}

impl Producer {
    pub(crate) async fn start(
        cluster: Arc<Cluster>,
        topic: &str,
        mut options: ProducerOptions,
    ) -> Result<Producer, Error> {
        const A_YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
        if options.deadline.is_zero() {
            return Err(Error::Options("a producer's deadline must be more than zero".to_owned()));
        }
        let (route, welcome) = cluster.patiently(|| cluster.route(topic, false, &[])).await?;
        let limits = welcome.limits;
        options.batch_bytes = options.batch_bytes.min(limits.batch_bytes.saturating_sub(Batch::HEADER_BYTES));
        options.linger = options.linger.min(A_YEAR);
        let wakeup = Arc::<Wakeup>::default();
        let random = Box::new(system_random);
        let wall_ms = Box::new(|| std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64));
        let mut machine = Machine::new(topic, &route, options, random, wall_ms, wakeup.clone().into(), Instant::now());
        machine.limit_batches(limits.batch_bytes);
        let machine = Mutex::new(machine);
        let shared = Arc::new(Shared { cluster, topic: topic.to_owned(), machine, room: Notify::new() });
        supervisor::spawn(shared.clone(), wakeup);
        Ok(Producer { handle: Arc::new(Handle(shared)), limits })
    }

    /// The server's limits, for building raw events.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Tries to connect to every leader now, so that the first events do not wait for a handshake. Without it, each
    /// connection is made when it is first needed.
    pub async fn warm_up(&self) {
        let shared = &*self.handle.0;
        lock(&shared.machine).want_links();
        loop {
            let changed = {
                let machine = lock(&shared.machine);
                if !machine.is_connecting() || machine.closed().is_some() {
                    return;
                }
                shared.room.notified()
            };
            changed.await;
        }
    }

    /// Publishes one event and waits until it is durable. For throughput, use [`Producer::send`].
    pub async fn publish(&self, event: &cloudevents::Event) -> Result<Position, PublishError> {
        self.send(event).await?.await
    }

    /// Accepts an event, waiting only for room in the buffer. If the call is cancelled, the event was not accepted.
    pub async fn send(&self, event: &cloudevents::Event) -> Result<Receipt, PublishError> {
        let event = cause::encode(event, &self.limits).map_err(PublishError::Rejected)?;
        self.send_raw(event.view()).await
    }

    /// As [`Producer::send`], for an encoded event, whose bytes are stored as they are.
    pub async fn send_raw(&self, event: EventRef<'_>) -> Result<Receipt, PublishError> {
        let mut receipt = None;
        self.accept([event], |machine, event| machine.offer(event, Instant::now).map(|it| receipt = Some(it))).await?;
        Ok(receipt.expect("the event was accepted"))
    }

    /// Sends each event as [`Producer::send_raw`] does, at less cost for each. If one is refused, or the call is
    /// cancelled, those before it are still sent. Other senders wait while `events` yields, so it should be quick.
    pub async fn send_all<'a>(&self, events: impl IntoIterator<Item = EventRef<'a>>) -> Result<Receipts, PublishError> {
        let mut receipts = Receipts::default();
        self.accept(events, |machine, event| machine.offer_among(event, Instant::now, &mut receipts)).await?;
        Ok(receipts)
    }

    /// As [`Producer::send_all`], for the events of `batch`.
    pub async fn send_batch(&self, batch: &Batch) -> Result<Vec<Receipt>, PublishError> {
        let mut receipts = Vec::with_capacity(batch.count() as usize);
        for block in batch.blocks() {
            let events =
                block.open().map_err(|cause| PublishError::Rejected(Error::InvalidEvent(cause.to_string())))?;
            receipts.extend(self.send_all(events.iter()).await?);
        }
        Ok(receipts)
    }

    /// Offers events under one lock, until a batch is sealed or the buffer is full.
    async fn accept<'a>(
        &self,
        events: impl IntoIterator<Item = EventRef<'a>>,
        mut offer: impl FnMut(&mut Machine, EventRef<'a>) -> Result<(), usize>,
    ) -> Result<(), PublishError> {
        let (shared, mut events) = (&*self.handle.0, events.into_iter());
        let mut next = events.next();
        loop {
            let (room, sealed_bytes) = {
                let mut machine = lock(&shared.machine);
                loop {
                    let Some(event) = next else { return Ok(()) };
                    if event.size() > self.limits.event_bytes {
                        let (bytes, limit) = (event.size(), self.limits.event_bytes);
                        let detail = format!("it has {bytes} bytes, and the event limit is {limit} bytes");
                        return Err(PublishError::Rejected(Error::InvalidEvent(detail)));
                    }
                    if let Some(cause) = machine.closed() {
                        return Err(PublishError::Rejected(cause.clone()));
                    }
                    match machine.has_room(event.size()).then(|| offer(&mut machine, event)) {
                        Some(Ok(())) => next = events.next(),
                        Some(Err(sealed_bytes)) => break (None, sealed_bytes),
                        None => break (Some(shared.room.notified()), 0),
                    }
                }
            };
            if let Some(room) = room {
                room.await;
            }
            for _ in 0..sealed_bytes.div_ceil(BYTES_A_YIELD) {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Waits until every event accepted so far has its result. Fails with the first failure since the last flush,
    /// so receipts need not be kept.
    pub async fn flush(&self) -> Result<(), PublishError> {
        let machine = &self.handle.0.machine;
        let receipts = lock(machine).flush(Instant::now());
        let mut failure = None;
        for receipt in receipts {
            failure = failure.or(receipt.await.err());
        }
        lock(machine).take_failure().or(failure).map_or(Ok(()), Err)
    }

    /// Takes no more events, through any clone, and flushes.
    pub async fn close(&self) -> Result<(), PublishError> {
        self.handle.0.close();
        self.flush().await
    }
}
