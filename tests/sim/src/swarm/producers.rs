//! The two kinds of producer: one sends requests to any node, as over HTTP; one pipelines batches, as the SDK does.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::join_all;
use weirline_broker::{Action, Appended, Code, Problem, Stored};
use weirline_record::{BatchBuilder, Event, PartitionId, ProducerId, partition_for_key};

use super::plan::one_in;
use super::stage::{Draft, Stage, found, topic_name};
use crate::history::{Outcome, Place, Publish};

const KEYS: u32 = 6;
const BATCHES_IN_FLIGHT: usize = 4;

/// The `nth` of the keys that belong to `partition`.
pub(super) fn key_in(stage: &Stage, topic: usize, partition: u32, nth: usize) -> String {
    let count = stage.plan.topics[topic].partitions;
    let mut keys = (0..).map(|key| format!("key-{key}")).filter(|key| partition_for_key(key, count).0 == partition);
    keys.nth(nth).expect("the keys do not end")
}

/// Records that these events are about to be sent, and gives the place of the first record.
fn begin(stage: &Stage, events: impl Iterator<Item = usize>) -> usize {
    let (began, publishes) = (stage.now(), &mut stage.history.borrow_mut().publishes);
    let first = publishes.len();
    publishes.extend(events.map(|event| Publish { event, began, outcome: Outcome::Unknown }));
    first
}

/// Publishes through any node, and says whether every event was stored.
pub(super) async fn publish(stage: &Rc<Stage>, random: &mut Rng, topic: usize, events: Vec<Event>) -> bool {
    let request = stage.call(stage.core_near(random, None), async move |stage, engine, context| {
        let (count, first) = (events.len(), begin(&stage, events.iter().map(|event| found(event.view()).event)));
        let answer = engine.publish(&context, &topic_name(topic), events).await;
        let done = |Stored { partition, offset, duplicate }| {
            if duplicate {
                stage.count("duplicates");
            }
            Outcome::Done(stage.now(), Place { topic, partition: partition.0, offset: offset.0 })
        };
        let failed = |problem: &Problem| if problem.outcome_unknown() { Outcome::Unknown } else { Outcome::Refused };
        let outcomes: Vec<_> = match &answer {
            Ok(stored) => stored.iter().copied().map(done).collect(),
            Err(failure) if failure.results.is_empty() => vec![Outcome::Refused; count],
            Err(failure) => {
                failure.results.iter().map(|r| r.as_ref().map_or_else(|p| failed(p), |&s| done(s))).collect()
            }
        };
        if let Err(failure) = &answer {
            tracing::debug!("publish {first} failed: {}", failure.problem);
            stage.count(format!("publishes: {}", failure.problem.code.name()));
        }
        let mut history = stage.history.borrow_mut();
        history.publishes[first..].iter_mut().zip(outcomes).for_each(|(publish, outcome)| publish.outcome = outcome);
        answer.is_ok()
    });
    request.await == Some(true)
}

pub(super) async fn send_requests(stage: Rc<Stage>, topic: usize) {
    let random = &mut stage.cluster.random();
    let mut earlier: Vec<Vec<Event>> = Vec::new();
    while stage.is_stormy() {
        let mut latest = BTreeMap::new();
        let mut events = Vec::new();
        for _ in 0..random.u32(1..=4) {
            let key = (!one_in(random, 3)).then(|| format!("key-{}", random.u32(..KEYS)));
            let follows = key.as_ref().and_then(|key| latest.get(key).copied());
            let (number, event) = stage.new_event(random, Draft { topic, key: key.clone(), follows, valid: true });
            latest.extend(key.map(|key| (key, number)));
            events.push(event);
        }
        if one_in(random, 30) {
            events.push(stage.new_event(random, Draft { topic, key: None, follows: None, valid: false }).1);
        } else if stage.plan.topics[topic].deduplicates {
            earlier.push(events.clone());
            if one_in(random, 4) {
                events = earlier[random.usize(..earlier.len())].clone();
            }
        }
        while !publish(&stage, random, topic, events.clone()).await && stage.is_stormy() && random.bool() {
            stage.rest(random, stage.plan.pace).await;
        }
        stage.rest(random, stage.plan.pace).await;
    }
}

/// A batch that has no answer yet.
struct Flight {
    bytes: Bytes,
    /// Its events' records among the history's publishes.
    records: std::ops::Range<usize>,
    /// The sendings that were not refused outright.
    doubts: Cell<u32>,
}

impl Flight {
    fn answered(&self, stage: &Stage, first: Place, answer: &Result<Appended, Problem>) {
        let history = &mut *stage.history.borrow_mut();
        let appended = match answer {
            Ok(appended) => appended,
            Err(problem) => return self.doubts.update(|doubts| doubts - u32::from(!problem.outcome_unknown())),
        };
        for (index, publish) in history.publishes[self.records.clone()].iter_mut().enumerate() {
            let place = Place { offset: appended.position(index).0.0, ..first };
            let found = crate::history::Found { event: publish.event, digest: history.events[publish.event].digest };
            match publish.outcome {
                Outcome::Done(..) => history.reads.push((place, found)),
                _ => publish.outcome = Outcome::Done(stage.now(), place),
            }
        }
    }

    fn give_up(&self, stage: &Stage) {
        if self.doubts.get() == 0 {
            let publishes = &mut stage.history.borrow_mut().publishes[self.records.clone()];
            publishes.iter_mut().for_each(|publish| publish.outcome = Outcome::Refused);
        }
    }
}

/// One producer id's batches for one partition.
struct Pipeline {
    topic: usize,
    partition: u32,
    producer: ProducerId,
    sequence: u64,
    last_event: Option<usize>,
    flights: VecDeque<Rc<Flight>>,
}

impl Pipeline {
    fn add_batch(&mut self, stage: &Stage, random: &mut Rng) {
        let (mut builder, mut numbers) = (BatchBuilder::new(), Vec::new());
        for _ in 0..random.u32(1..=3) {
            let key = random.bool().then(|| key_in(stage, self.topic, self.partition, random.usize(..2)));
            let draft = Draft { topic: self.topic, key, follows: self.last_event, valid: true };
            let (number, event) = stage.new_event(random, draft);
            builder.push(event.view());
            numbers.push(number);
            self.last_event = Some(number);
        }
        let first = begin(stage, numbers.iter().copied());
        let bytes = builder.finish(self.producer, self.sequence).into_bytes();
        self.flights.push_back(Rc::new(Flight { bytes, records: first..first + numbers.len(), doubts: Cell::new(0) }));
        self.sequence += 1;
    }

    /// Sends every batch to the leader, in order and without waiting between them.
    async fn send(&self, stage: &Rc<Stage>, random: &mut Rng) -> Option<Vec<Result<Appended, Problem>>> {
        let (topic, partition) = (self.topic, self.partition);
        let route = stage.call(stage.core_near(random, None), async move |_, engine, context| {
            engine.route(&context, &topic_name(topic), Action::Publish).await
        });
        let route = route.await?.ok()?;
        let leader = stage.cluster.core_at(&route.partitions[partition as usize].as_ref()?.quic);
        let (flights, spacing) = (self.flights.clone(), Duration::from_micros(random.u64(..600)));
        flights.iter().for_each(|flight| flight.doubts.update(|doubts| doubts + 1));
        let request = stage.call(leader, async move |stage, engine, context| {
            let mut answers = Vec::new();
            for flight in flights {
                let answer = engine.publish_batch(&context, route.id, PartitionId(partition), flight.bytes.clone());
                let stage = stage.clone();
                answers.push(async move {
                    let answer = answer.await;
                    flight.answered(&stage, Place { topic, partition, offset: 0 }, &answer);
                    answer
                });
                engine.runtime().sleep(spacing).await;
            }
            join_all(answers).await
        });
        request.await
    }

    /// Forgets the batches that are stored. False if the first that is not has been rejected for good.
    fn take_answers(&mut self, answers: Vec<Result<Appended, Problem>>) -> bool {
        let Some(problem) = answers.into_iter().find_map(|answer| answer.map(|_| self.flights.pop_front()).err())
        else {
            return true;
        };
        tracing::debug!("a batch for partition {} failed: {problem}", self.partition);
        matches!(problem.code, Code::NotLeader | Code::Unavailable | Code::Fenced)
    }
}

pub(super) async fn send_batches(stage: Rc<Stage>, topic: usize) {
    let random = &mut stage.cluster.random();
    while stage.is_stormy() {
        let (partition, producer) = (random.u32(..stage.plan.topics[topic].partitions), ProducerId(random.u64(1..)));
        let mut pipeline =
            Pipeline { topic, partition, producer, sequence: 0, last_event: None, flights: VecDeque::new() };
        while stage.is_stormy() && !(pipeline.flights.is_empty() && one_in(random, 10)) {
            for _ in 0..random.usize(1..=3).min(BATCHES_IN_FLIGHT - pipeline.flights.len()) {
                pipeline.add_batch(&stage, random);
            }
            // Now and then the answers are lost on their way, and stored batches are sent again.
            let answers = pipeline.send(&stage, random).await.filter(|_| !one_in(random, 8));
            stage.rest(random, stage.plan.pace * 2).await;
            if answers.is_some_and(|answers| !pipeline.take_answers(answers)) {
                break;
            }
        }
        pipeline.flights.iter().for_each(|flight| flight.give_up(&stage));
    }
}
