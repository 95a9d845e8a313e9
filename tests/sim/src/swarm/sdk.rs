//! Producers that are the SDK's own logic, driven in virtual time over connections that lag and break.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use fastrand::Rng;
use futures_channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures_util::future::{OptionFuture, select};
use futures_util::{FutureExt, StreamExt};
use weirline_broker::{Action, Broker, Context};
use weirline_client::producer_machine::{Due, LinkId, Machine, Receipt, Tick};
use weirline_client::{Error, ProducerOptions, PublishError};
use weirline_quic::translate;
use weirline_record::{Address, Batch, Compression, Event, NodeId, ProducerId};
use weirline_wire::{ClientFrame, Failure, Header, Outbox, Placement, Route, Window};

use super::growth;
use super::plan::{one_in, pick};
use super::producers::{KEYS, begin};
use super::stage::{Draft, Stage, topic_name};
use crate::history::{Outcome, Place};
use crate::world::{FIRST_WALL_MS, Task};

/// The longest that a frame takes to reach a node.
const LATENCY: Duration = Duration::from_micros(600);
/// How long a node gets to give a route before the next is asked.
const HEAD_START: Duration = Duration::from_millis(100);

const DAY_MS: u64 = 86_400_000;

type Answer = (u64, Result<Placement, Failure>);

/// A topic, and where what becomes of its events is recorded.
#[derive(Clone)]
pub(super) enum Destination {
    Planned(usize),
    Growing(Rc<growth::Model>),
}

impl Destination {
    fn name(&self) -> String {
        match self {
            Destination::Planned(topic) => topic_name(*topic),
            Destination::Growing(_) => growth::TOPIC.into(),
        }
    }
}

struct Producer {
    stage: Rc<Stage>,
    topic: Destination,
    /// Its name in the model of a growing topic.
    sender: u64,
    machine: RefCell<Machine>,
    /// Stands for the start of virtual time. Only differences matter.
    origin: Instant,
    /// The event that was last stored in each partition.
    latest: RefCell<BTreeMap<u32, usize>>,
    /// The batches that have reached a node.
    arrived: RefCell<BTreeSet<(ProducerId, u64)>>,
}

/// Runs one producer after another until the storm is over. It ends once all their events have a result.
pub(super) async fn produce(stage: Rc<Stage>, topic: Destination) {
    let (random, mut producers) = (&mut stage.cluster.random(), Vec::new());
    while stage.is_stormy() {
        if let Ok(route) = look_up(&stage, random, &topic, &[]).await {
            let (started, producer) = futures_channel::oneshot::channel();
            let (own_stage, topic, mut own) = (stage.clone(), topic.clone(), random.fork());
            producers.push(stage.cluster.spawn(async move {
                let producer = Producer::new(own_stage, topic, &route, &mut own, own_waker().await);
                let _ = started.send(producer.clone());
                producer.supervise(&mut own).await
            }));
            let Ok(producer) = producer.await else { return };
            while stage.is_stormy() && !one_in(random, 15) {
                for _ in 0..random.u32(1..=7) {
                    producer.send(random);
                    stage.rest(random, LATENCY).await;
                }
                stage.rest(random, stage.plan.pace * 2).await;
            }
            producer.machine.borrow_mut().close();
        }
        stage.rest(random, stage.plan.pace).await;
    }
    futures_util::future::join_all(producers).await;
}

async fn own_waker() -> Waker {
    poll_fn(|context| Poll::Ready(context.waker().clone())).await
}

/// Asks one node after another, those in `avoid` last.
async fn look_up(stage: &Rc<Stage>, random: &mut Rng, topic: &Destination, avoid: &[NodeId]) -> Result<Route, Error> {
    let mut nodes = stage.cluster.nodes();
    random.shuffle(&mut nodes);
    nodes.sort_by_key(|node| avoid.contains(&node.id()));
    for node in nodes {
        let name = topic.name();
        let asked = stage.cluster.spawn_on(node.id().0, 0, async move |broker, context| {
            let route = broker.publisher().route(&context, &name, Action::Publish).await;
            route.map(translate::route).map_err(|problem| Error::Server(translate::failure(problem)))
        });
        let answer = select(asked, pin!(stage.cluster.sleep(HEAD_START).map(|()| None))).await.factor_first().0;
        if let Some(answer) = answer.filter(|answer| !answer.as_ref().is_err_and(Error::is_transient)) {
            return answer;
        }
    }
    Err(Error::Unreachable("no node gives a route".into()))
}

impl Producer {
    fn new(stage: Rc<Stage>, topic: Destination, route: &Route, random: &mut Rng, ticker: Waker) -> Rc<Producer> {
        let options = ProducerOptions {
            batch_bytes: pick(random, &[1, 400, 16 << 10]),
            linger: Duration::from_millis(pick(random, &[0, 5])),
            buffer_bytes: pick(random, &[16 << 10, 128 << 10]),
            deadline: Duration::from_millis(pick(random, &[300, 2_000, 30_000, 30_000])),
            compression: pick(random, &Compression::ALL),
        };
        let (origin, mut ids) = (Instant::now(), random.fork());
        let (ids, now) = (Box::new(move || ids.u64(..)), origin + stage.now());
        // It stands still, and is sometimes a day off, which may cost refusals and nothing else.
        let wall_ms = FIRST_WALL_MS + stage.now().as_millis() as u64 + pick(random, &[0, 1, 1, 1, 2]) * DAY_MS - DAY_MS;
        let machine = Machine::new(&topic.name(), route, options, ids, Box::new(move || wall_ms), ticker, now);
        let machine = RefCell::new(machine);
        let sender = if let Destination::Growing(model) = &topic { model.step() } else { 0 };
        Rc::new(Producer {
            stage,
            topic,
            sender,
            machine,
            origin,
            latest: RefCell::default(),
            arrived: RefCell::default(),
        })
    }

    fn now(&self) -> Instant {
        self.origin + self.stage.now()
    }

    /// Ends when the task is woken, which it is at `until` at the latest.
    async fn wait(&self, until: Option<Instant>) {
        let mut alarm = until.map(|at| self.stage.cluster.sleep(at.saturating_duration_since(self.now())));
        let mut woken = false;
        poll_fn(|context| {
            let rings = alarm.as_mut().is_some_and(|alarm| alarm.poll_unpin(context).is_ready());
            if std::mem::replace(&mut woken, true) || rings { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }

    /// Offers a new event, unless the buffer is full.
    fn send(self: &Rc<Self>, random: &mut Rng) {
        let stage = &self.stage;
        match &self.topic {
            &Destination::Planned(topic) => {
                let key = random.bool().then(|| format!("key-{}", random.u32(..KEYS)));
                let draft = Draft { topic, key, follows: None, valid: !one_in(random, 40) };
                let (number, event) = stage.new_event(random, draft);
                let Some(receipt) = self.offer(&event) else { return };
                let (producer, record) = (self.clone(), begin(stage, [number].into_iter()));
                stage.cluster.spawn(async move { producer.record(topic, number, record, receipt).await });
            }
            Destination::Growing(model) => {
                let (number, event) = model.new_event(random, self.sender);
                let Some(receipt) = self.offer(&event) else { return };
                stage.cluster.spawn(model.clone().follow(stage.clone(), number, receipt));
            }
        }
    }

    fn offer(&self, event: &Event) -> Option<Receipt> {
        let mut machine = self.machine.borrow_mut();
        if machine.closed().is_some() || !machine.has_room(event.bytes().len()) {
            return None;
        }
        loop {
            if let Ok(receipt) = machine.offer(event.view(), || self.now()) {
                return Some(receipt);
            }
        }
    }

    async fn record(&self, topic: usize, event: usize, record: usize, receipt: Receipt) {
        let (result, stage) = (receipt.await, &self.stage);
        let mut history = stage.history.borrow_mut();
        history.publishes[record].outcome = match result {
            Ok(position) => {
                let partition = position.partition.0;
                // Only stored events have a place in the order: one that was given up may still come, after later ones.
                if let Some(other) = self.latest.borrow_mut().insert(partition, event) {
                    history.events[event.max(other)].follows = Some(event.min(other));
                }
                Outcome::Done(stage.now(), Place { topic, partition, offset: position.offset.0 })
            }
            Err(error) => {
                tracing::debug!("the SDK gave up event {event}: {error}");
                let cause = error.cause().code().map_or("deadline", |code| code.name());
                let is_rejected = matches!(error, PublishError::Rejected(_));
                stage.count(format!("SDK {}: {cause}", if is_rejected { "rejected" } else { "in doubt" }));
                if is_rejected { Outcome::Refused } else { Outcome::Unknown }
            }
        };
    }

    /// Ticks, looks up routes and keeps a task for each link, until the producer is finished.
    async fn supervise(self: &Rc<Self>, random: &mut Rng) {
        let (cluster, mut links) = (&self.stage.cluster, BTreeMap::new());
        let mut lookup: Option<Task<Result<Route, Error>>> = None;
        loop {
            if let Some(Some(Some(found))) = poll_once(OptionFuture::from(lookup.as_mut())).await {
                lookup = None;
                self.machine.borrow_mut().route_found(found, self.now());
            }
            let Tick { lookup: suspects, again_at } = self.machine.borrow_mut().tick(self.now(), cluster.nodes().len());
            if self.machine.borrow().is_finished() {
                return;
            }
            links.retain(|id, _| self.machine.borrow().links().any(|(kept, _)| kept == *id));
            for (id, target) in self.machine.borrow().links() {
                links.entry(id).or_insert_with(|| {
                    let (producer, at, mut own) = (self.clone(), cluster.core_at(&target.address), random.fork());
                    let (alive, dropped) = futures_channel::oneshot::channel::<()>();
                    cluster.spawn(async move { drop(select(dropped, pin!(producer.link(id, at, &mut own))).await) });
                    alive
                });
            }
            if let Some(suspects) = suspects {
                let (stage, topic, mut own) = (self.stage.clone(), self.topic.clone(), random.fork());
                lookup = Some(cluster.spawn(async move { look_up(&stage, &mut own, &topic, &suspects).await }));
            } else {
                self.wait(again_at).await;
            }
        }
    }

    async fn link(self: &Rc<Self>, id: LinkId, at: Address, random: &mut Rng) {
        let waker = own_waker().await;
        self.machine.borrow_mut().watch_link(id, waker);
        loop {
            let due = self.machine.borrow().connect_due(id, self.now());
            match due {
                Due::At(at) => self.wait(Some(at)).await,
                Due::Never => self.wait(None).await,
                Due::Now => {
                    let error = Error::Unreachable(self.connection(id, at, random).await.into());
                    self.machine.borrow_mut().link_failed(id, error, self.now());
                }
            }
        }
    }

    /// Uses one connection, and says why it ended. What it has sent may reach the node afterwards.
    async fn connection(self: &Rc<Self>, id: LinkId, at: Address, random: &mut Rng) -> &'static str {
        let ((frames, inbound), (outbound, mut answers)) = (mpsc::unbounded(), mpsc::unbounded());
        let (stage, producer, mut own) = (&self.stage, self.clone(), random.fork());
        if stage.call(at, async |_, _, _| {}).await.is_none() {
            return "the node does not answer";
        }
        stage.cluster.spawn_on(at.node.0, at.core.0, async move |broker, context| {
            producer.serve(&broker, &context, &mut own, inbound, outbound).await
        });
        self.machine.borrow_mut().link_connected(id);
        let window = Window { batches: pick(random, &[2, 64]), bytes: pick(random, &[8 << 10, 1 << 20]) };
        loop {
            match poll_once(answers.next()).await {
                Some(None) => {
                    // A crash shows only when the node is back, or after a silence.
                    let longest = Duration::from_millis(pick(random, &[1, 1_000]));
                    stage.rest(random, longest).await;
                    return "the node has gone";
                }
                Some(Some(_)) if stage.is_stormy() && one_in(random, 16) => return "the connection broke",
                Some(Some((request, answer))) => self.machine.borrow_mut().answer(id, request, answer, self.now()),
                None => {
                    let mut outbox = Outbox::default();
                    let again_at = self.machine.borrow_mut().fill(id, window, self.now(), &mut outbox);
                    if outbox.is_empty() {
                        self.wait(again_at).await;
                    }
                    decode(&mut outbox).for_each(|frame| drop(frames.unbounded_send(frame)));
                }
            }
        }
    }

    /// The node's end of a connection.
    async fn serve(
        &self,
        broker: &Broker,
        context: &Context,
        random: &mut Rng,
        mut frames: UnboundedReceiver<ClientFrame>,
        answers: UnboundedSender<Answer>,
    ) {
        while let Some(ClientFrame::Publish { request, topic, partition, batch, may_schedule }) = frames.next().await {
            let longest = if self.stage.is_stormy() && one_in(random, 50) { LATENCY * 1_000 } else { LATENCY };
            self.stage.rest(random, longest).await;
            self.note_arrival(&batch);
            let (appended, answers) = (
                broker.publisher().publish_or_schedule(context, (topic, partition), batch, may_schedule),
                answers.clone(),
            );
            broker.runtime().spawn(async move {
                let answer = appended.await.map(translate::placement).map_err(translate::failure);
                let _ = answers.unbounded_send((request, answer));
            });
        }
    }

    fn note_arrival(&self, batch: &Bytes) {
        let batch = Batch::trusted(batch.clone()).expect("the SDK sends sound batches");
        for block in batch.blocks() {
            self.stage.count(format!("SDK blocks: {}", block.compression()));
        }
        if !self.arrived.borrow_mut().insert((batch.producer(), batch.sequence())) {
            self.stage.count("SDK batches sent again");
        }
    }
}

/// The future's output if it is ready. Otherwise the task is woken when it is.
async fn poll_once<F: Future>(future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => Poll::Ready(None),
    })
    .await
}

fn decode(outbox: &mut Outbox) -> impl Iterator<Item = ClientFrame> {
    let mut bytes = Bytes::from(outbox.take().concat());
    std::iter::from_fn(move || {
        let header = Header::decode(*bytes.first_chunk()?).expect("the SDK writes sound headers");
        let body = bytes.split_to(Header::BYTES + header.length).slice(Header::BYTES..);
        Some(ClientFrame::decode(header.kind, body).expect("the SDK writes sound frames"))
    })
}
