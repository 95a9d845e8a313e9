//! The requests of an operator: making topics and subscriptions, browsing, seeking, and handling dead letters.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use weirline_broker::delivery::{
    DeadLetterQuery, DeadLetterSelection, SeekRequest, SubscriberRequest, SubscriptionRequest,
};
use weirline_broker::{Broker, Context, Problem, TopicRequest};
use weirline_record::{Offset, PartitionId};

use super::plan::pick;
use super::stage::{Audience, REQUIRED_ATTRIBUTE, Stage, found, topic_name};
use crate::history::{Cursor, Letter, Listing, Outcome, Place, Scan, Seek};

/// Longer than any run, with all of its clock steps.
const DEDUP_WINDOW_MS: u64 = 24 * 60 * 60 * 1_000;

pub(super) fn raw(filters: Value) -> Box<serde_json::value::RawValue> {
    serde_json::value::to_raw_value(&filters).expect("a value is JSON")
}

/// Creates everything that the plan names. It can be repeated.
pub(super) async fn set_up(stage: &Stage, broker: &Broker, context: &Context) -> Result<(), Problem> {
    for (topic, plan) in stage.plan.topics.iter().enumerate() {
        let request = TopicRequest {
            partitions: Some(plan.partitions),
            replicas: Some(plan.replicas),
            retention_ms: Some(plan.retention_ms),
            local_retention_ms: Some(plan.local_retention_ms),
            retention_bytes: Some(plan.retention_bytes.map(|(bytes, _)| bytes)),
            on_full: plan.retention_bytes.map(|(_, on_full)| on_full),
            dedup_window_ms: plan.deduplicates.then_some(DEDUP_WINDOW_MS),
            required_attributes: Some(vec![REQUIRED_ATTRIBUTE.into()]),
            ..TopicRequest::default()
        };
        broker.topics().put(context, &topic_name(topic), request).await?;
    }
    for Audience { topic, subscription, name, terms, habits } in &stage.audiences {
        let request = SubscriptionRequest {
            mode: Some(terms.mode),
            filters: terms.without.map(|without| raw(json!([{ "not": { "exact": { "type": without } } }]))),
            ordered: Some(terms.ordered),
            ack_timeout_ms: Some(terms.ack_timeout_ms),
            max_attempts: Some(terms.max_attempts),
            backoff_ms: Some(vec![10, 50]),
            max_in_flight: Some(terms.max_in_flight),
            ..SubscriptionRequest::default()
        };
        broker.subscriptions().put(context, &topic_name(*topic), subscription, request).await?;
        if let Some(name) = name {
            let filters = habits.only.map(|only| raw(json!([{ "sql": format!("type = '{only}'") }])));
            broker
                .subscriptions()
                .put_subscriber(context, &topic_name(*topic), subscription, name, SubscriberRequest { filters })
                .await?;
        }
    }
    super::sinks::set_up(stage, broker, context).await
}

pub(super) async fn meddle(stage: Rc<Stage>) {
    let random = &mut stage.cluster.random();
    while stage.is_stormy() {
        let (subscriber, choice, mut own) = (random.usize(..stage.audiences.len()), random.u32(..8), random.fork());
        let request = stage.call(stage.core_near(random, None), async move |stage, broker, context| {
            let (topic, random) = (stage.audiences[subscriber].topic, &mut own);
            let partition = random.u32(..stage.plan.topics[topic].partitions);
            match choice {
                0 | 1 if stage.plan.seeks => {
                    seek(&stage, &broker, &context, random, Cursor { subscriber, partition }).await
                }
                2 | 3 if stage.plan.replays => replay(&stage, &broker, &context, subscriber).await,
                4 => list_dead_letters(&stage, &broker, &context, subscriber).await,
                5 => scan(&stage, &broker, &context, topic, partition).await.map(drop),
                6 => churn(&stage, &broker, &context, random).await,
                _ => Ok(()),
            }
        });
        if let Some(Err(problem)) = request.await {
            tracing::debug!("the operator's request {choice} failed: {problem}");
        }
        stage.rest(random, Duration::from_millis(800)).await;
    }
}

/// Makes or deletes a topic that nobody uses, so that replicas come and go.
async fn churn(stage: &Stage, broker: &Broker, context: &Context, random: &mut Rng) -> Result<(), Problem> {
    // A mirror rightly stops at a topic that is made anew.
    if random.bool() && !stage.plan.has_link() {
        return broker.topics().delete(context, "scratch").await;
    }
    broker
        .topics()
        .put(context, "scratch", TopicRequest { partitions: Some(1), ..TopicRequest::default() })
        .await
        .map(drop)
}

async fn seek(
    stage: &Stage,
    broker: &Broker,
    context: &Context,
    random: &mut Rng,
    cursor: Cursor,
) -> Result<(), Problem> {
    let Audience { topic, subscription, name, .. } = &stage.audiences[cursor.subscriber];
    // Seeks of one cursor that overlap could take effect in either order, and nothing could be said of the result.
    if stage.observed.borrow().seeking.strong_count() > 0 {
        return Ok(());
    }
    let seeking = Rc::new(());
    stage.observed.borrow_mut().seeking = Rc::downgrade(&seeking);
    let floor = stage.observed.borrow().cursors.get(&cursor).map_or(0, |seen| seen.floor);
    let to = floor.saturating_add_signed(pick(random, &[-20, -5, -1, 0, 3]));
    let offsets = Some(BTreeMap::from([(PartitionId(cursor.partition), Offset(to))]));
    let record = stage.history.borrow().seeks.len();
    stage.history.borrow_mut().seeks.push(Seek { cursor, to, began: stage.now(), outcome: Outcome::Unknown });
    tracing::debug!("seeking {cursor:?} to {to}");
    let request = SeekRequest { to: None, offsets, subscriber: name.clone(), topic: None };
    let answer = broker.subscriptions().seek(context, &topic_name(*topic), subscription, request).await;
    stage.history.borrow_mut().seeks[record].outcome = match &answer {
        Ok(answer) => {
            let moved = answer.cursors.iter().find(|view| view.partition.0 == cursor.partition);
            Outcome::Done(stage.now(), moved.expect("the answer shows the cursor that was moved").epoch.0)
        }
        Err(problem) if problem.outcome_unknown() => Outcome::Unknown,
        Err(_) => Outcome::Refused,
    };
    answer.map(drop)
}

async fn replay(stage: &Stage, broker: &Broker, context: &Context, subscriber: usize) -> Result<(), Problem> {
    let Audience { topic, subscription, name, .. } = &stage.audiences[subscriber];
    stage.history.borrow_mut().replays.push(subscriber);
    tracing::debug!("replaying the dead letters of subscriber {subscriber}");
    let selection = DeadLetterSelection { subscriber: name.clone(), ..DeadLetterSelection::default() };
    broker.dead_letters().replay(context, &topic_name(*topic), subscription, selection).await.map(drop)
}

pub(super) async fn list_dead_letters(
    stage: &Stage,
    broker: &Broker,
    context: &Context,
    subscriber: usize,
) -> Result<(), Problem> {
    let Audience { topic, subscription, name, .. } = &stage.audiences[subscriber];
    let began = stage.now();
    let letters = all_letters(broker, context, *topic, subscription, name.clone()).await?;
    stage.history.borrow_mut().listings.push(Listing { subscriber, began, ended: stage.now(), letters });
    Ok(())
}

pub(super) async fn all_letters(
    broker: &Broker,
    context: &Context,
    topic: usize,
    subscription: &str,
    name: Option<String>,
) -> Result<Vec<Letter>, Problem> {
    let (mut letters, mut after) = (Vec::new(), None);
    loop {
        let query = DeadLetterQuery { subscriber: name.clone(), after, max: Some(16), ..Default::default() };
        let page = broker.dead_letters().list(context, &topic_name(topic), subscription, query).await?;
        letters.extend(page.dead_letters.iter().map(|letter| Letter {
            partition: letter.partition.0,
            offset: letter.offset.0,
            attempts: letter.attempts,
            found: found(letter.event.view()),
        }));
        after = page.next;
        if after.is_none() {
            return Ok(letters);
        }
    }
}

/// Reads a partition to its end, and gives that end.
pub(super) async fn scan(
    stage: &Stage,
    broker: &Broker,
    context: &Context,
    topic: usize,
    partition: u32,
) -> Result<u64, Problem> {
    let mut scan = Scan { began: stage.now(), start: Place { topic, partition, offset: 0 }, events: Vec::new() };
    loop {
        let from = scan.start.offset + scan.events.len() as u64;
        let page =
            broker.topics().browse(context, &topic_name(topic), PartitionId(partition), Offset(from), 200).await?;
        let marks = page.events.iter().map(|(offset, event)| (offset.0, Some(found(event.view()))));
        for (offset, event) in marks.chain([(page.next_offset.0, None)]) {
            // What comes before a jump counts as gone, which only retention can excuse.
            if offset != scan.start.offset + scan.events.len() as u64 {
                (scan.start.offset, scan.events) = (offset, Vec::new());
            }
            scan.events.extend(event);
        }
        if page.events.is_empty() {
            stage.history.borrow_mut().scans.push(scan);
            return Ok(page.next_offset.0);
        }
    }
}
