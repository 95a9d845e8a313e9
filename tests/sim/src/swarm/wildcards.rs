//! A subscription over many topics in the storm: its topics come and go, and ranges of them are replayed.
//!
//! It has topics and a record of its own, which it checks once the subscription has nothing left.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use weirline_broker::delivery::{Deliveries, MANY_TOPICS, ReplayState, Settlement};
use weirline_broker::{Problem, Topology};
use weirline_record::{EventBuilder, Limits};

use super::plan::{one_in, pick};
use super::recovery::{ask, demand};
use super::stage::{Phase, Stage, request};

const NAME: &str = "everything";
const SUBSCRIBER: &str = "reader";
const MOST_TOPICS: usize = 5;
/// The one type that replays ask for.
const REPLAYED: &str = "paid";

/// A topic's name, a partition and an offset.
type Place = (String, u32, u64);

#[derive(Default)]
struct Record {
    /// Those that are known to have been made, and that nobody has tried to delete.
    topics: BTreeSet<String>,
    /// By their ids, which begin with their topic's name.
    acknowledged: BTreeMap<String, Place>,
    delivered: BTreeSet<(String, Place)>,
    /// The generations under which each event has come again.
    replayed: BTreeMap<String, BTreeSet<u64>>,
    /// The events that each replay owes, by its id, unless someone has tried to cancel it.
    owed: BTreeMap<u64, Vec<String>>,
    replays_asked: usize,
}

type Shared = Rc<RefCell<Record>>;

/// Even ones keep a settled event only for a moment. Odd ones keep theirs, for replays.
fn topic_name(number: usize) -> String {
    format!("many.{number}")
}

pub(super) async fn play(stage: Rc<Stage>) {
    let (random, record) = (&mut stage.cluster.random(), Shared::default());
    let played = async {
        while let Err(complaint) = subscribe(&stage, random).await {
            tracing::debug!("many topics are not subscribed to yet: {complaint}");
            stage.rest(random, stage.plan.pace).await;
        }
        stage.cluster.spawn(consume(stage.clone(), record.clone()));
        let mut made = 0;
        while stage.is_stormy() {
            act(&stage, random, &record, &mut made).await;
            stage.rest(random, stage.plan.pace / 2).await;
        }
        demand(&stage, "many topics are settled", async || is_settled(&stage, random).await).await?;
        check(&record.borrow())
    };
    if let Err(failure) = played.await {
        stage.fail(failure);
    }
}

async fn subscribe(stage: &Rc<Stage>, random: &mut Rng) -> Result<(), String> {
    ask(stage, random, async |stage, broker, context| {
        let is_sticky = stage.plan.topology == Topology::StickyLocalPull;
        let settings = json!({
            "topics": "many.*", "mode": if is_sticky { "broadcast" } else { "load_balance" },
            "ordered": stage.plan.seed.is_multiple_of(2), "ack_timeout_ms": 700, "max_attempts": 1_000, "backoff_ms": [10],
        });
        broker.subscriptions().put(&context, MANY_TOPICS, NAME, request(settings)).await?;
        if is_sticky {
            broker.subscriptions().put_subscriber(&context, MANY_TOPICS, NAME, SUBSCRIBER, Default::default()).await?;
        }
        Ok(())
    })
    .await
}

async fn act(stage: &Rc<Stage>, random: &mut Rng, record: &Shared, made: &mut usize) {
    let chosen = random.choice(record.borrow().topics.clone());
    match (random.u32(..20), chosen) {
        (0..=2, _) | (_, None) if *made < MOST_TOPICS => {
            *made += 1;
            let (name, retention_ms) = (topic_name(*made), made.is_multiple_of(2).then_some(200));
            let (partitions, replicas) = (random.u32(1..=2), stage.plan.topics[0].replicas);
            let settings =
                request(json!({"partitions": partitions, "replicas": replicas, "retention_ms": retention_ms}));
            let own = name.clone();
            let put =
                ask(stage, random, async move |_, broker, context| broker.topics().put(&context, &own, settings).await);
            if put.await.is_ok() {
                stage.count("many topics: joined");
                record.borrow_mut().topics.insert(name);
            }
        }
        (3, Some(topic)) => {
            record.borrow_mut().topics.remove(&topic);
            let _ = ask(stage, random, async move |_, broker, context| broker.topics().delete(&context, &topic).await)
                .await;
        }
        (4..=5, Some(_)) => replay(stage, random, record).await,
        (6, _) => {
            let cancelled = record.borrow_mut().owed.pop_last();
            if let Some((id, _)) = cancelled {
                let cancel = ask(stage, random, async move |_, broker, context| {
                    broker.replays().cancel(&context, MANY_TOPICS, NAME, id).await
                });
                let _ = cancel.await;
            }
        }
        (_, Some(topic)) => publish(stage, random, record, topic).await,
        (_, None) => {}
    }
}

async fn publish(stage: &Rc<Stage>, random: &mut Rng, record: &Shared, topic: String) {
    let event_type = pick(random, &[REPLAYED, "shipped"]);
    let (id, key) = (format!("{topic} {} {event_type}", random.u64(..)), random.u8(..4).to_string());
    let event = EventBuilder::new(&id, "/simulator", event_type).attribute("partitionkey", &key);
    let (event, own) = (event.build(&Limits::default()).expect("it is small"), topic.clone());
    let stored = ask(stage, random, async move |_, broker, context| {
        Ok(broker.publisher().publish(&context, &own, vec![event]).await.ok())
    });
    if let Ok(Some(stored)) = stored.await {
        record.borrow_mut().acknowledged.insert(id, (topic, stored[0].partition.0, stored[0].offset.0));
    }
}

async fn replay(stage: &Rc<Stage>, random: &mut Rng, record: &Shared) {
    let topic = topic_name(pick(random, &[1, 3]));
    let is_owed = |(id, place): &(&String, &Place)| place.0 == topic && id.ends_with(REPLAYED);
    let owed: Vec<String> = record.borrow().acknowledged.iter().filter(is_owed).map(|(id, _)| id.clone()).collect();
    record.borrow_mut().replays_asked += 1;
    let range = request(json!({"from": "earliest", "topic": topic, "filters": [{"exact": {"type": REPLAYED}}]}));
    let started = ask(stage, random, async move |_, broker, context| {
        broker.replays().start(&context, MANY_TOPICS, NAME, range).await
    });
    if let Ok(view) = started.await {
        stage.count("many topics: ranges replayed");
        record.borrow_mut().owed.insert(view.id, owed);
    }
}

async fn consume(stage: Rc<Stage>, record: Shared) {
    let (random, mut node) = (&mut stage.cluster.random(), None);
    while stage.phase.get() != Phase::Over {
        let (at, record) = (stage.core_near(random, node), record.clone());
        let settlement = match stage.is_stormy() && one_in(random, 4) {
            true => random.bool().then_some(Settlement::Nack { delay_ms: None, reason: None }),
            false => Some(Settlement::Ack),
        };
        let turn = stage.call(at, async move |stage, broker, context| {
            let pull = request(json!({"subscriber": SUBSCRIBER, "max": 20, "wait_ms": 600}));
            let deliveries = broker.consumers().pull(&context, MANY_TOPICS, NAME, pull).await?;
            note(&stage, &mut record.borrow_mut(), &deliveries);
            if let Some(settlement) = settlement {
                let ranges = deliveries.runs.iter().map(|run| run.range).collect();
                broker.consumers().settle(&context, MANY_TOPICS, NAME, ranges, settlement).await?;
            }
            Ok::<(), Problem>(())
        });
        node = match turn.await {
            Some(Ok(())) => Some(at.node.0).filter(|_| !stage.is_stormy() || !one_in(random, 10)),
            Some(Err(problem)) => problem.redirect.map(|redirect| redirect.node.0),
            None => None,
        };
        stage.rest(random, Duration::from_millis(50)).await;
    }
}

fn note(stage: &Stage, record: &mut Record, deliveries: &Deliveries) {
    if let Some(gap) = deliveries.gap_views().next() {
        stage.fail(format!("retention has passed a subscription over many topics: {gap:?}"));
    }
    for (range, event) in deliveries.runs.iter().flat_map(|run| run.iter()) {
        let (id, (topic, partition)) = (event.id().to_owned(), deliveries.place(range.cursor.partition));
        let place = (topic.unwrap_or_default().to_owned(), partition.0, range.offset.0);
        if !id.starts_with(&format!("{} ", place.0)) || (range.replay > 0 && event.event_type() != REPLAYED) {
            stage.fail(format!("event {id:?} was delivered as {range:?} of {place:?}"));
        }
        if range.replay > 0 {
            record.replayed.entry(id).or_default().insert(range.replay);
        } else {
            record.delivered.insert((id, place));
        }
    }
}

async fn is_settled(stage: &Rc<Stage>, random: &mut Rng) -> Result<(), String> {
    let (view, replays) = ask(stage, random, async |_, broker, context| {
        let replays = broker.replays().list(&context, MANY_TOPICS, NAME).await?;
        Ok((broker.subscriptions().get(&context, MANY_TOPICS, NAME).await?, replays))
    })
    .await?;
    match (view.lag, replays.iter().find(|replay| replay.state == ReplayState::Running)) {
        (Some(0), None) if view.dropped + view.dead_letters == 0 => Ok(()),
        (_, running) => Err(format!("{running:?} of {view:?}")),
    }
}

fn check(record: &Record) -> Result<(), String> {
    for (id, place) in record.acknowledged.iter().filter(|(_, place)| record.topics.contains(&place.0)) {
        if !record.delivered.contains(&(id.clone(), place.clone())) {
            return Err(format!("event {id:?} at {place:?} never came to the subscription over many topics"));
        }
        let owed = record.owed.values().filter(|events| events.contains(id)).count();
        let replayed = record.replayed.get(id).map_or(0, BTreeSet::len);
        if !(owed..=record.replays_asked).contains(&replayed) {
            return Err(format!(
                "event {id:?} came in {replayed} replays, and {owed} of {} owed it",
                record.replays_asked
            ));
        }
    }
    Ok(())
}
