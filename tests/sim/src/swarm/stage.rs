//! What the clients, the faults and the observer of one run share.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{Either, select};
use serde::de::DeserializeOwned;
use serde_json::Value;
use weirline_archive::sim::SimStore;
use weirline_broker::{Broker, Context};
use weirline_record::{Address, CoreId, Data, Event, EventBuilder, EventRef, Limits};
use xxhash_rust::xxh3::xxh3_64;

use super::backup::Backup;
use super::observer::Observed;
use super::plan::{EVENT_TYPES, Plan, SubscriberPlan, SubscriptionPlan, pick};
use super::schedules::Timers;
use super::sinks::Sinks;
use crate::history::{self, Found, History};
use crate::world::Cluster;

/// Every topic requires this attribute, so an event without it is rejected.
pub(super) const REQUIRED_ATTRIBUTE: &str = "origin";
/// How long a client waits for a node before it turns to another. The node may still carry the request out.
const CLIENT_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Storm,
    /// No more faults or publishes, and consumers behave.
    Calm,
    Over,
}

/// One of the history's subscribers, as the engine knows it.
pub(super) struct Audience {
    pub(super) topic: usize,
    pub(super) subscription: String,
    /// `None` for the whole of a `load_balance` subscription.
    pub(super) name: Option<String>,
    pub(super) terms: SubscriptionPlan,
    pub(super) habits: SubscriberPlan,
}

pub(super) struct Stage {
    pub(super) cluster: Cluster,
    pub(super) plan: Plan,
    pub(super) archive: SimStore,
    pub(super) audiences: Vec<Audience>,
    pub(super) sinks: Sinks,
    pub(super) timers: Timers,
    pub(super) phase: Cell<Phase>,
    pub(super) history: RefCell<History>,
    pub(super) backup: RefCell<Option<Backup>>,
    pub(super) observed: RefCell<Observed>,
    /// What went wrong that a history cannot show.
    pub(super) failures: RefCell<Vec<String>>,
    /// How often each notable thing happened.
    pub(super) tally: RefCell<BTreeMap<String, u64>>,
}

pub(super) fn topic_name(topic: usize) -> String {
    format!("topic-{topic}")
}

pub(super) fn request<T: DeserializeOwned>(fields: Value) -> T {
    serde_json::from_str(&fields.to_string()).expect("the request is well formed")
}

pub(super) fn found(event: EventRef<'_>) -> Found {
    Found { event: event.id().parse().unwrap_or(usize::MAX), digest: xxh3_64(&event.encoded()) }
}

impl Stage {
    pub(super) fn new(cluster: Cluster, plan: Plan, archive: SimStore) -> Rc<Stage> {
        let (mut history, mut audiences) = (History::default(), Vec::new());
        for (topic, settings) in plan.topics.iter().enumerate() {
            let expires = settings.retention_ms.is_some() || settings.retention_bytes.is_some();
            history.topics.push(history::Topic {
                // Damage may take the only copy of an id whose event has been deleted.
                deduplicates: settings.deduplicates && !(expires && plan.is_beyond_repair()),
                expires,
                drops_oldest: matches!(settings.retention_bytes, Some((_, weirline_broker::OnFull::DropOldest))),
            });
            for (number, terms) in settings.subscriptions.iter().enumerate() {
                for habits in &terms.subscribers {
                    let passes =
                        |name: &&str| terms.without != Some(name) && habits.only.is_none_or(|only| only == *name);
                    let types: Vec<String> = EVENT_TYPES.into_iter().filter(passes).map(String::from).collect();
                    history.subscribers.push(history::Subscriber {
                        topic,
                        ordered: terms.ordered,
                        types: (types.len() < EVENT_TYPES.len()).then_some(types),
                        max_attempts: terms.max_attempts,
                        dropped: 0,
                    });
                    audiences.push(Audience {
                        topic,
                        subscription: format!("subscription-{number}"),
                        name: terms.mode.is_sticky().then(|| format!("subscriber-{}", audiences.len())),
                        terms: terms.clone(),
                        habits: habits.clone(),
                    });
                }
            }
        }
        let sinks = Sinks::of(&plan);
        history.sinks = sinks.empty_records();
        Rc::new(Stage {
            cluster,
            plan,
            archive,
            audiences,
            sinks,
            timers: Timers::default(),
            phase: Cell::new(Phase::Storm),
            history: RefCell::new(history),
            backup: RefCell::default(),
            observed: RefCell::default(),
            failures: RefCell::default(),
            tally: RefCell::default(),
        })
    }

    pub(super) fn now(&self) -> Duration {
        self.cluster.now()
    }

    pub(super) fn is_stormy(&self) -> bool {
        self.phase.get() == Phase::Storm
    }

    pub(super) fn fail(&self, failure: String) {
        tracing::error!("{failure}");
        self.failures.borrow_mut().push(failure);
    }

    pub(super) fn count(&self, what: impl Into<String>) {
        *self.tally.borrow_mut().entry(what.into()).or_default() += 1;
    }

    /// Sleeps for any time up to `longest`.
    pub(super) async fn rest(&self, random: &mut Rng, longest: Duration) {
        self.cluster.sleep(longest.mul_f64(random.f64())).await;
    }

    /// Any core of `node` if that is up, else of any node that is. With none up, a core that does not run.
    pub(super) fn core_near(&self, random: &mut Rng, node: Option<u32>) -> Address {
        let mut nodes = self.cluster.nodes();
        nodes.retain(|node| node.is_up());
        let wanted = nodes.iter().find(|up| Some(up.id().0) == node).cloned();
        let chosen = wanted.or_else(|| random.choice(nodes)).unwrap_or_else(|| self.cluster.node(1));
        Address { node: chosen.id(), core: CoreId(random.u16(..chosen.cores().max(1))) }
    }

    /// Makes a request on a core. `None` if the node is down, goes down, or keeps the client waiting.
    pub(super) async fn call<T: 'static>(
        self: &Rc<Self>,
        at: Address,
        request: impl AsyncFnOnce(Rc<Stage>, Broker, Context) -> T + 'static,
    ) -> Option<T> {
        let stage = self.clone();
        let task = self
            .cluster
            .spawn_on(at.node.0, at.core.0, async move |broker, context| request(stage, broker, context).await);
        match select(task, pin!(self.cluster.sleep(CLIENT_PATIENCE))).await {
            Either::Left((answer, _)) => answer,
            Either::Right(_) => None,
        }
    }

    /// Makes an event that no other equals, and gives its number in the history.
    pub(super) fn new_event(&self, random: &mut Rng, draft: Draft) -> (usize, Event) {
        let Draft { topic, key, follows, valid } = draft;
        let mut history = self.history.borrow_mut();
        let (number, event_type) = (history.events.len(), pick(random, &EVENT_TYPES));
        let longest = if random.bool() { 64 } else { self.plan.largest_event_bytes };
        let data = random.u64(..).to_le_bytes().repeat(random.usize(..=longest / 8));
        let id = number.to_string();
        let mut builder = EventBuilder::new(&id, "/simulator", event_type).data(Data::Bytes(&data));
        if valid {
            builder = builder.attribute(REQUIRED_ATTRIBUTE, true);
        }
        if let Some(key) = &key {
            builder = builder.attribute("partitionkey", key.as_str());
        }
        let event = builder.build(&Limits::default()).expect("the event is within the limits");
        let digest = found(event.view()).digest;
        history.events.push(history::Event { topic, key, event_type: event_type.into(), digest, follows });
        (number, event)
    }
}

pub(super) struct Draft {
    pub(super) topic: usize,
    pub(super) key: Option<String>,
    pub(super) follows: Option<usize>,
    /// Whether it has the attribute that the topic requires.
    pub(super) valid: bool,
}
