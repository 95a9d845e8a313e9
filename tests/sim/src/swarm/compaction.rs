//! A compacted topic of its own, which is written, read by key, consumed and perhaps grown during the storm.
//!
//! Afterwards it must come down to each key's last value on every node, and its history must fit the model.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use weirline_broker::delivery::Settlement;
use weirline_broker::{Broker, Context, Problem};
use weirline_record::{Data, EventBuilder, EventRef, Limits, Offset, PartitionId};

use super::plan::{one_in, pick};
use super::recovery::{ask, demand_within};
use super::stage::{Phase, Stage};
use crate::history::compaction::{Get, Log, Model, Write};

pub(super) const TOPIC: &str = "keyed";
const OLDEST: &str = "oldest";
const LATE: &str = "late";
/// A backup that was killed holds compaction back for half a minute.
const BOUND: Duration = Duration::from_secs(70);
const PAUSE: Duration = Duration::from_millis(150);

#[derive(Clone, Debug)]
pub struct CompactionPlan {
    pub partitions: u32,
    /// The partitions that it gains during the storm.
    pub added: u32,
    pub keys: u32,
    pub value_bytes: usize,
    pub delete_retention_ms: u64,
    /// As `storage.compaction_keys`.
    pub keys_in_memory: usize,
}

impl CompactionPlan {
    pub fn new(random: &mut Rng) -> CompactionPlan {
        CompactionPlan {
            partitions: random.u32(1..=2),
            added: pick(random, &[0, 1, 2]),
            keys: pick(random, &[4, 16, 80]),
            value_bytes: pick(random, &[8, 200, 1_500]),
            delete_retention_ms: pick(random, &[0, 300, 1_500]),
            keys_in_memory: pick(random, &[4, 16, 1_000]),
        }
    }
}

struct Keyed {
    stage: Rc<Stage>,
    plan: CompactionPlan,
    model: RefCell<Model>,
    is_over: Cell<bool>,
}

fn parse<T: DeserializeOwned>(request: Value) -> T {
    serde_json::from_str(&request.to_string()).expect("the request is valid")
}

fn write_of(event: EventRef<'_>) -> usize {
    event.id().parse().expect("an id is the number of a write")
}

pub(super) async fn play(stage: Rc<Stage>, plan: CompactionPlan) {
    let keyed = Rc::new(Keyed { stage: stage.clone(), plan, model: RefCell::default(), is_over: Cell::default() });
    if let Err(failure) = keyed.play().await {
        stage.fail(format!("compaction: {failure}"));
    }
    keyed.is_over.set(true);
}

impl Keyed {
    async fn ask<T: 'static>(
        self: &Rc<Self>,
        random: &mut Rng,
        request: impl AsyncFnOnce(Rc<Keyed>, Broker, Context) -> Result<T, Problem> + 'static,
    ) -> Result<T, String> {
        let keyed = self.clone();
        ask(&self.stage, random, async move |_, broker, context| request(keyed, broker, context).await).await
    }

    /// The storm's time does not count against it.
    async fn demand(&self, what: &str, attempt: impl AsyncFnMut() -> Result<(), String>) -> Result<(), String> {
        let storm = if self.stage.is_stormy() { self.stage.plan.duration } else { Duration::ZERO };
        demand_within(storm + BOUND, &self.stage, what, attempt).await
    }

    async fn put_topic(self: &Rc<Self>, random: &mut Rng, partitions: u32) -> Result<(), String> {
        let settings = json!({
            "partitions": partitions, "compact": true, "compact_after_ms": 0, "retention_ms": 1,
            "delete_retention_ms": self.plan.delete_retention_ms,
        });
        self.ask(random, async move |_, broker, context| {
            broker.topics().put(&context, TOPIC, parse(settings)).await.map(drop)
        })
        .await
    }

    async fn subscribe(self: &Rc<Self>, random: &mut Rng, name: &'static str) -> Result<(), String> {
        let settings = json!({
            "start": "earliest", "ordered": random.bool(), "ack_timeout_ms": 700, "max_attempts": 100, "backoff_ms": [20],
        });
        let put = async move |_, broker: Broker, context: Context| {
            broker.subscriptions().put(&context, TOPIC, name, parse(settings)).await.map(drop)
        };
        self.ask(random, put).await
    }

    async fn play(self: &Rc<Self>) -> Result<(), String> {
        let (stage, random) = (&self.stage, &mut self.stage.cluster.random());
        self.demand("the topic is made", async || self.put_topic(random, self.plan.partitions).await).await?;
        self.demand("it has a subscription", async || self.subscribe(random, OLDEST).await).await?;
        let writers = [(); 2].map(|()| stage.cluster.spawn(self.clone().write_and_read()));
        stage.cluster.spawn(self.clone().consume(OLDEST));
        let mut changes = [true, false];
        random.shuffle(&mut changes);
        for is_growth in changes {
            stage.rest(random, stage.plan.duration * 2 / 3).await;
            if is_growth {
                let partitions = self.plan.partitions + self.plan.added;
                self.demand("it grows", async || self.put_topic(random, partitions).await).await?;
            } else {
                self.demand("it has another subscription", async || self.subscribe(random, LATE).await).await?;
                stage.cluster.spawn(self.clone().consume(LATE));
            }
        }
        for writer in writers {
            writer.await;
        }
        self.demand("it is down to its keys' last values", async || self.conclude(random).await).await?;
        for key in 0..self.plan.keys {
            self.demand("each key can be read", async || self.get(random, key).await).await?;
        }
        let (model, mut tally) = (self.model.borrow(), stage.tally.borrow_mut());
        *tally.entry("compaction: keys read".into()).or_default() += model.gets.len() as u64;
        *tally.entry("compaction: events written".into()).or_default() += model.log.len() as u64;
        model.check()
    }

    async fn write_and_read(self: Rc<Self>) {
        let random = &mut self.stage.cluster.random();
        while self.stage.is_stormy() {
            let key = random.u32(..self.plan.keys);
            let _ = match random.u32(..8) {
                0 => self.browse(random).await.map(drop),
                1..=3 => self.get(random, key).await,
                _ => self.write(random).await,
            };
            self.stage.rest(random, PAUSE).await;
        }
    }

    async fn write(self: &Rc<Self>, random: &mut Rng) -> Result<(), String> {
        let (first, mut events) = (self.model.borrow().writes.len(), Vec::new());
        for number in first..first + random.usize(1..=6) {
            let (key, is_deletion) = (random.u32(..self.plan.keys), one_in(random, 4));
            let (id, name, mut data) =
                (number.to_string(), key.to_string(), vec![0; random.usize(..=self.plan.value_bytes)]);
            random.fill(&mut data);
            let event = EventBuilder::new(&id, "/simulator", "set").attribute("partitionkey", name.as_str());
            let event = event.data(if is_deletion { Data::Absent } else { Data::Binary(&data) });
            events.push(event.build(&Limits::default()).expect("the event is within the limits"));
            self.model.borrow_mut().writes.push(Write {
                key,
                is_deletion,
                began: self.stage.now(),
                acknowledged: None,
            });
        }
        self.ask(random, async move |keyed, broker, context| {
            let stored =
                broker.publisher().publish(&context, TOPIC, events).await.map_err(|failure| failure.problem)?;
            for (write, stored) in keyed.model.borrow_mut().writes[first..].iter_mut().zip(stored) {
                write.acknowledged = Some((keyed.stage.now(), (stored.partition.0, stored.offset.0)));
            }
            Ok(())
        })
        .await
    }

    async fn get(self: &Rc<Self>, random: &mut Rng, key: u32) -> Result<(), String> {
        self.ask(random, async move |keyed, broker, context| {
            let began = keyed.stage.now();
            let found = broker.keys().get(&context, TOPIC, &key.to_string()).await?;
            let found = found.map(|it| ((it.partition.0, it.offset.0), write_of(it.event.view())));
            keyed.model.borrow_mut().gets.push(Get { key, began, ended: keyed.stage.now(), found });
            Ok(())
        })
        .await
    }

    /// Every event that the topic has.
    async fn browse(self: &Rc<Self>, random: &mut Rng) -> Result<Log, String> {
        self.ask(random, async move |keyed, broker, context| {
            let mut found = Log::new();
            for partition in 0..broker.topics().get(&context, TOPIC).await?.partitions {
                let page =
                    broker.topics().browse(&context, TOPIC, PartitionId(partition), Offset(0), usize::MAX).await?;
                found.extend(page.events.iter().map(|(offset, event)| ((partition, offset.0), write_of(event.view()))));
            }
            keyed.model.borrow_mut().seen.extend(found.clone());
            Ok(found)
        })
        .await
    }

    /// In the storm, the later subscription hands some events back.
    async fn consume(self: Rc<Self>, name: &'static str) {
        let random = &mut self.stage.cluster.random();
        while !self.is_over.get() && self.stage.phase.get() != Phase::Over {
            let acks = name == OLDEST || !self.stage.is_stormy() || !one_in(random, 4);
            let request = json!({ "max": pick(random, &[2, 10, 100]), "wait_ms": 200 });
            let pulled = self.ask(random, async move |keyed, broker, context| {
                let deliveries = broker.consumers().pull(&context, TOPIC, name, parse(request)).await?;
                if !deliveries.gaps.is_empty() {
                    keyed.stage.fail(format!("compaction: {name} is told of {:?}", deliveries.gaps));
                }
                let mut ranges = Vec::new();
                for (range, event) in deliveries.runs.iter().flat_map(|run| run.iter()) {
                    let (spot, write) = ((range.cursor.partition.0, range.offset.0), write_of(event));
                    let mut model = keyed.model.borrow_mut();
                    model.seen.push((spot, write));
                    if name == OLDEST {
                        model.log.insert(spot, write);
                    } else {
                        model.late.entry(spot).or_insert((write, false)).1 |= acks;
                    }
                    ranges.push(range);
                }
                let (count, nack) = (ranges.len(), Settlement::Nack { delay_ms: Some(400), reason: None });
                if count > 0 {
                    broker
                        .consumers()
                        .settle(&context, TOPIC, name, ranges, if acks { Settlement::Ack } else { nack })
                        .await?;
                }
                Ok(count)
            });
            if pulled.await.unwrap_or(0) == 0 {
                self.stage.cluster.sleep(PAUSE / 5).await;
            }
        }
    }

    async fn conclude(self: &Rc<Self>, random: &mut Rng) -> Result<(), String> {
        let settled = self.ask(random, async move |keyed, broker, context| {
            let view = broker.topics().get(&context, TOPIC).await?;
            let ends = Option::from_iter(view.partition_states.iter().map(|state| Some(state.end_offset?.0)));
            let mut lags = Vec::new();
            for name in [OLDEST, LATE] {
                lags.push(broker.subscriptions().get(&context, TOPIC, name).await?.lag);
            }
            let (state, mut model) = (broker.inspect().metadata(), keyed.model.borrow_mut());
            let topic = state.topics.named(context.tenant(), TOPIC).expect("it was just shown");
            model.growths = topic.growths.iter().map(|it| it.ends.iter().map(|end| end.0).collect()).collect();
            model.ends = ends.unwrap_or_default();
            let lists = Vec::from_iter(topic.partitions.iter().map(|partition| partition.compacted.clone()));
            let is_compacted = lists.iter().map(|list| list.end.0).eq(model.ends.iter().copied());
            Ok(match lags == [Some(0); 2] && is_compacted {
                true => Ok(format!("{lists:?}")),
                false => Err(format!("the lags are {lags:?}, the ends {:?}, and the lists {lists:?}", model.ends)),
            })
        });
        let lists = settled.await??;
        let found = self.browse(random).await?;
        let expected = self.model.borrow().table(self.model.borrow().log.clone());
        if found != expected {
            return Err(format!("it has {found:?}, and not {expected:?}; the lists are {lists}"));
        }
        for node in self.stage.cluster.nodes().iter().filter(|node| node.is_ready()).map(|node| node.id()) {
            let scrape = async move |broker: Broker, context: Context| broker.metrics().scrape(&context).await;
            let text = self.stage.cluster.spawn_on(node.0, 0, scrape).await.and_then(Result::ok).unwrap_or_default();
            if text
                .lines()
                .any(|line| line.strip_prefix("weirline_compaction_missing_runs ").is_some_and(|it| it != "0"))
            {
                return Err(format!("node {node} lacks runs"));
            }
        }
        Ok(())
    }
}
