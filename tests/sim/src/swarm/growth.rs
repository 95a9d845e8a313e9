//! A topic that is given more partitions during the storm, while every kind of producer writes the same few keys.
//!
//! It has a model of its own, since the history takes a key to have one partition.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join4;
use serde_json::json;
use weirline_broker::delivery::{Deliveries, Settlement};
use weirline_broker::{Code, Dedup, Numbered, Problem, Topology};
use weirline_client::PublishError;
use weirline_client::producer_machine::Receipt;
use weirline_record::{Event, EventBuilder, Limits};

use super::plan::one_in;
use super::recovery::{ask, demand};
use super::sdk::{self, Destination};
use super::stage::{Phase, Stage, request};

pub(super) const TOPIC: &str = "growing";
const SUBSCRIPTION: &str = "in-order";
const SUBSCRIBER: &str = "reader";
const KEYS: u32 = 5;
const MOST_PARTITIONS: u32 = 7;

/// A partition and an offset.
type Place = (u32, u64);

/// Its times are counts of the model's own steps.
#[derive(Debug, Default)]
struct Story {
    key: Option<u32>,
    /// An SDK's producer, or a request.
    sender: u64,
    begun: u64,
    acknowledged: Option<u64>,
    is_refused: bool,
    /// Where answers and deliveries have said that it is.
    places: BTreeSet<Place>,
    /// When it first came, and the events that came before it in the same answer.
    delivered: Option<(u64, Vec<usize>)>,
    acked: Option<u64>,
}

#[derive(Default)]
pub(super) struct Model {
    /// By the events' ids.
    stories: RefCell<Vec<Story>>,
    steps: Cell<u64>,
}

impl Model {
    pub(super) fn step(&self) -> u64 {
        self.steps.update(|steps| steps + 1);
        self.steps.get()
    }

    pub(super) fn new_event(&self, random: &mut Rng, sender: u64) -> (usize, Event) {
        let (mut stories, key) = (self.stories.borrow_mut(), (!one_in(random, 5)).then(|| random.u32(..KEYS)));
        let (id, key_text) = (stories.len().to_string(), key.map(|key| key.to_string()));
        let builder = EventBuilder::new(&id, "/simulator", "test");
        let builder = key_text.iter().fold(builder, |builder, key| builder.attribute("partitionkey", key.as_str()));
        stories.push(Story { key, sender, begun: self.step(), ..Story::default() });
        (stories.len() - 1, builder.build(&Limits::default()).expect("it is small"))
    }

    pub(super) async fn follow(self: Rc<Self>, stage: Rc<Stage>, number: usize, receipt: Receipt) {
        match receipt.await {
            Ok(position) => self.acknowledge(number, (position.partition.0, position.offset.0)),
            Err(error) => {
                self.stories.borrow_mut()[number].is_refused = matches!(error, PublishError::Rejected(_));
                if matches!(
                    error.cause().code(),
                    Some(weirline_wire::Code::Misrouted | weirline_wire::Code::InvalidEvent)
                ) {
                    stage.fail(format!("the SDK did not follow a growth: {error}"));
                }
            }
        }
    }

    fn acknowledge(&self, number: usize, place: Place) {
        let story = &mut self.stories.borrow_mut()[number];
        story.acknowledged.get_or_insert(self.step());
        story.places.insert(place);
    }

    fn note(&self, deliveries: &Deliveries, acks: bool) {
        let (mut stories, mut numbers) = (self.stories.borrow_mut(), Vec::new());
        for (range, event) in deliveries.runs.iter().flat_map(|run| run.iter()) {
            let number: usize = event.id().parse().expect("its id is its number");
            stories[number].places.insert((range.cursor.partition.0, range.offset.0));
            stories[number].delivered.get_or_insert_with(|| (self.step(), numbers.clone()));
            numbers.push(number);
        }
        for number in numbers.into_iter().filter(|_| acks) {
            stories[number].acked.get_or_insert(self.step());
        }
    }

    fn check_arrivals(&self) -> Result<(), String> {
        let stories = self.stories.borrow();
        let missing = stories.iter().position(|story| story.acknowledged.is_some() && story.delivered.is_none());
        missing.map_or(Ok(()), |number| Err(format!("event {number} never came: {:?}", stories[number])))
    }

    fn check(&self) -> Result<(), String> {
        let stories = self.stories.borrow();
        for (number, story) in stories.iter().enumerate() {
            let fault = match &story.delivered {
                _ if story.places.len() > 1 => "is stored twice",
                Some(_) if story.is_refused => "came, though it was refused",
                None => continue,
                Some((delivered, after)) => {
                    let precedes = |earlier: &Story| {
                        let is_in_line = earlier.sender == story.sender && story.acknowledged.is_some();
                        story.key.is_some_and(|key| earlier.key == Some(key))
                            && earlier.acknowledged.is_some_and(|at| at < story.begun || is_in_line)
                    };
                    let is_overtaken = |&(other, earlier): &(usize, &Story)| {
                        precedes(earlier) && earlier.acked.is_none_or(|at| at > *delivered) && !after.contains(&other)
                    };
                    match stories[..number].iter().enumerate().find(is_overtaken) {
                        Some((other, earlier)) => &format!("overtook event {other}, {earlier:?}"),
                        None => continue,
                    }
                }
            };
            return Err(format!("in the growing topic, event {number} {fault}: {story:?}"));
        }
        Ok(())
    }
}

pub(super) async fn play(stage: Rc<Stage>) {
    let (random, model) = (&mut stage.cluster.random(), Rc::<Model>::default());
    let deduplicates = random.bool();
    while let Err(complaint) = subscribe(&stage, random, deduplicates).await {
        tracing::debug!("the growing topic is not subscribed to yet: {complaint}");
        stage.rest(random, stage.plan.pace).await;
    }
    for _ in 0..2 {
        stage.cluster.spawn(consume(stage.clone(), model.clone()));
    }
    let requests = |is_numbered| send_requests(&stage, &model, is_numbered, deduplicates);
    let batches = sdk::produce(stage.clone(), Destination::Growing(model.clone()));
    join4(grow(&stage), requests(false), requests(true), batches).await;
    // A request that was given up on may still store its events, after the lag has been looked at.
    let is_whole = async || is_settled(&stage, random).await.and_then(|()| model.check_arrivals());
    if let Err(failure) = demand(&stage, "the growing topic is settled", is_whole).await.and_then(|()| model.check()) {
        stage.fail(failure);
    }
}

async fn subscribe(stage: &Rc<Stage>, random: &mut Rng, deduplicates: bool) -> Result<(), String> {
    ask(stage, random, async move |stage, broker, context| {
        let (partitions, replicas) = (1 + stage.plan.seed % 2, stage.plan.topics[0].replicas);
        let window_ms = if deduplicates { 86_400_000 } else { 0 };
        let topic = json!({"partitions": partitions, "replicas": replicas, "dedup_window_ms": window_ms});
        broker.topics().put(&context, TOPIC, request(topic)).await?;
        let is_sticky = stage.plan.topology == Topology::StickyLocalPull;
        let settings = json!({
            "mode": if is_sticky { "broadcast" } else { "load_balance" },
            "ordered": true, "ack_timeout_ms": 700, "max_attempts": 1_000, "backoff_ms": [10],
        });
        broker.subscriptions().put(&context, TOPIC, SUBSCRIPTION, request(settings)).await?;
        if is_sticky {
            broker
                .subscriptions()
                .put_subscriber(&context, TOPIC, SUBSCRIPTION, SUBSCRIBER, Default::default())
                .await?;
        }
        Ok(())
    })
    .await
}

async fn grow(stage: &Rc<Stage>) {
    let random = &mut stage.cluster.random();
    while stage.is_stormy() {
        stage.rest(random, stage.plan.duration / 3).await;
        let added = random.u32(1..=2);
        let grown = ask(stage, random, async move |stage, broker, context| {
            let partitions = broker.topics().get(&context, TOPIC).await?.partitions + added;
            if partitions <= MOST_PARTITIONS {
                broker.topics().put(&context, TOPIC, request(json!({"partitions": partitions}))).await?;
                stage.count("growths: done");
            }
            Ok(())
        });
        if grown.await.is_err() {
            stage.count("growths: failed or unheard");
        }
    }
}

/// Where a repeat is safe, it repeats a request that failed, and now and then one that did not.
async fn send_requests(stage: &Rc<Stage>, model: &Rc<Model>, is_numbered: bool, deduplicates: bool) {
    let (random, mut earlier) = (&mut stage.cluster.random(), Vec::new());
    while stage.is_stormy() {
        let sender = model.step();
        earlier.push((sender, Vec::from_iter((0..random.u32(1..=5)).map(|_| model.new_event(random, sender)))));
        // Producers are forgotten in some runs, and then only a window tells a repeat.
        let may_repeat = deduplicates || (is_numbered && !stage.plan.forgets_producers());
        let mut chosen = earlier.len() - 1;
        loop {
            let ((sequence, events), model) = (earlier[chosen].clone(), model.clone());
            let is_stored = ask(stage, random, async move |stage, broker, context| {
                let (numbers, events): (Vec<usize>, Vec<Event>) = events.into_iter().unzip();
                let numbered = Numbered::new("requests", sequence).ok().filter(|_| is_numbered);
                let answer = broker.publisher().publish_numbered(&context, TOPIC, events, Dedup::Identity, numbered);
                let stored = answer.await.map_err(|failure| failure.problem).inspect_err(|problem| {
                    if problem.code == Code::Misrouted {
                        stage.fail(format!("a request did not follow a growth: {problem}"));
                    }
                })?;
                for (number, stored) in numbers.into_iter().zip(stored) {
                    model.acknowledge(number, (stored.partition.0, stored.offset.0));
                }
                Ok(())
            });
            let is_stored = is_stored.await.is_ok();
            stage.rest(random, stage.plan.pace).await;
            if !may_repeat || !stage.is_stormy() || (is_stored && !one_in(random, 3)) {
                break;
            }
            if is_stored && deduplicates {
                chosen = random.usize(..earlier.len());
            }
        }
    }
}

async fn consume(stage: Rc<Stage>, model: Rc<Model>) {
    let (random, mut node) = (&mut stage.cluster.random(), None);
    while stage.phase.get() != Phase::Over {
        let (at, model) = (stage.core_near(random, node), model.clone());
        // A backlog is what lets a later event overtake an earlier one.
        let (acks, max) = if stage.is_stormy() { (!one_in(random, 4), random.u32(1..=6)) } else { (true, 100) };
        let turn = stage.call(at, async move |_, broker, context| {
            let pull = request(json!({"subscriber": SUBSCRIBER, "max": max, "wait_ms": 600}));
            let deliveries = broker.consumers().pull(&context, TOPIC, SUBSCRIPTION, pull).await?;
            model.note(&deliveries, acks);
            let settlement = if acks { Settlement::Ack } else { Settlement::Nack { delay_ms: None, reason: None } };
            let ranges = deliveries.runs.iter().map(|run| run.range).collect();
            broker.consumers().settle(&context, TOPIC, SUBSCRIPTION, ranges, settlement).await?;
            Ok::<(), Problem>(())
        });
        node = match turn.await {
            Some(Ok(())) => Some(at.node.0).filter(|_| !stage.is_stormy() || !one_in(random, 10)),
            Some(Err(problem)) => problem.redirect.map(|redirect| redirect.node.0),
            None => None,
        };
        stage.rest(random, if stage.is_stormy() { stage.plan.pace } else { Duration::from_millis(10) }).await;
    }
}

async fn is_settled(stage: &Rc<Stage>, random: &mut Rng) -> Result<(), String> {
    let view = ask(stage, random, async |_, broker, context| {
        broker.control().catch_up().await?;
        broker.subscriptions().get(&context, TOPIC, SUBSCRIPTION).await
    })
    .await?;
    (view.lag == Some(0) && view.dropped + view.dead_letters == 0).then_some(()).ok_or(format!("{view:?}"))
}
