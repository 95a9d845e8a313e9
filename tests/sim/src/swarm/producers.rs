//! Producers that send requests to any node, as over HTTP.

use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use weirline_broker::{Problem, Stored};
use weirline_record::{Event, partition_for_key};

use super::plan::one_in;
use super::stage::{Draft, Stage, found, topic_name};
use crate::history::{Outcome, Place, Publish};

pub(super) const KEYS: u32 = 6;

/// The `nth` of the keys that belong to `partition`.
pub(super) fn key_in(stage: &Stage, topic: usize, partition: u32, nth: usize) -> String {
    let count = stage.plan.topics[topic].partitions;
    let mut keys = (0..).map(|key| format!("key-{key}")).filter(|key| partition_for_key(key, count).0 == partition);
    keys.nth(nth).expect("the keys do not end")
}

/// Records that these events are about to be sent, and gives the place of the first record.
pub(super) fn begin(stage: &Stage, events: impl Iterator<Item = usize>) -> usize {
    let (began, publishes) = (stage.now(), &mut stage.history.borrow_mut().publishes);
    let first = publishes.len();
    publishes.extend(events.map(|event| Publish { event, began, outcome: Outcome::Unknown }));
    first
}

/// Publishes through any node, and says whether every event was stored.
pub(super) async fn publish(stage: &Rc<Stage>, random: &mut Rng, topic: usize, events: Vec<Event>) -> bool {
    let request = stage.call(stage.core_near(random, None), async move |stage, broker, context| {
        let (count, first) = (events.len(), begin(&stage, events.iter().map(|event| found(event.view()).event)));
        let answer = broker.publisher().publish(&context, &topic_name(topic), events).await;
        let done = |Stored { partition, offset, duplicate, .. }| {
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
