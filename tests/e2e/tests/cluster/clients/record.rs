//! The history that the clients fill, and the questions that it answers while they run.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde_json::Value;
use weirline_record::partition_for_key;
use weirline_sim::history::{
    Ack, CursorSeen, Delivery, DeliveryId, Event, Found, History, Outcome, Place, Publish, Scan, Subscriber, Topic,
};

use super::{Plan, Via};

const KEYS_A_PARTITION: usize = 8;

/// Each event is sent once, so it has the same number among the events and among the publishes.
pub struct Record {
    pub plan: Plan,
    pub(super) publishing: AtomicBool,
    pub(super) consuming: AtomicBool,
    started: Instant,
    keys: Vec<Vec<String>>,
    history: Mutex<History>,
    /// For each of the history's looks at a cursor, the node that showed it and when it was asked.
    witnesses: Mutex<Vec<(u32, Duration)>>,
}

/// A point in the history. Whatever is about a later event was begun after it.
#[derive(Clone, Copy)]
pub struct Mark {
    events: usize,
    deliveries: usize,
    acks: usize,
}

/// What the history keeps of an event that came out, or is about to go in.
pub(super) fn found(event: &Value) -> Found {
    let mut hasher = DefaultHasher::new();
    ["id", "source", "type", "partitionkey", "data"].map(|name| event[name].to_string()).hash(&mut hasher);
    Found { event: event["id"].as_str().and_then(|id| id.parse().ok()).unwrap_or(usize::MAX), digest: hasher.finish() }
}

impl Record {
    /// `subscriptions` are as the cluster shows them.
    pub(super) fn new(subscriptions: &[Value; 2], plan: Plan) -> Record {
        let keys_of = |partition| {
            let all = (0..).map(|number| format!("key-{number}"));
            all.filter(|key| partition_for_key(key, plan.partitions).0 == partition).take(KEYS_A_PARTITION).collect()
        };
        let subscriber = |view: &Value| Subscriber { ordered: view["ordered"] == true, ..Subscriber::default() };
        let subscribers = subscriptions.iter().map(subscriber).collect();
        Record {
            keys: (0..plan.partitions).map(keys_of).collect(),
            plan,
            publishing: AtomicBool::new(true),
            consuming: AtomicBool::new(true),
            started: Instant::now(),
            history: Mutex::new(History { topics: vec![Topic::default()], subscribers, ..History::default() }),
            witnesses: Mutex::default(),
        }
    }

    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }

    /// A new event for each partition, with its number. They count as sent from now on.
    pub(super) fn begin_round(&self, via: Via) -> Vec<(usize, Value)> {
        let mut history = self.history();
        let round = history.events.len() / self.keys.len();
        let begin = |keys: &Vec<String>| {
            let (number, key) = (history.events.len(), &keys[round % keys.len()]);
            let mut event = weirline_e2e::event(number, key);
            event["type"] = via.name().into();
            let (key, event_type, digest) = (Some(key.clone()), via.name().into(), found(&event).digest);
            history.events.push(Event { topic: 0, key, event_type, digest, follows: None });
            history.publishes.push(Publish { event: number, began: self.now(), outcome: Outcome::Unknown });
            (number, event)
        };
        self.keys.iter().map(begin).collect()
    }

    pub(super) fn stored(&self, event: usize, partition: u32, offset: u64) {
        self.history().publishes[event].outcome = Outcome::Done(self.now(), Place { topic: 0, partition, offset });
    }

    pub(super) fn rejected(&self, event: usize) {
        self.history().publishes[event].outcome = Outcome::Refused;
    }

    /// A client cannot tell a node's processes apart. One that went on in an old epoch would repeat delivery ids.
    pub(super) fn delivered(&self, id: DeliveryId, event: &Value, asked: Duration, node: u32) {
        let delivery = Delivery { id, found: found(event), asked, received: self.now(), process: (node, 0) };
        self.history().deliveries.push(delivery);
    }

    /// Gives the number for [`Record::end_ack`].
    pub(super) fn begin_ack(&self, id: DeliveryId) -> usize {
        let mut history = self.history();
        history.acks.push(Ack { id, began: self.now(), outcome: Outcome::Unknown });
        history.acks.len() - 1
    }

    /// `repeated` says that an earlier try of the same ack may have taken effect.
    pub(super) fn end_ack(&self, ack: usize, ok: bool, repeated: bool) {
        self.history().acks[ack].outcome = match (ok, repeated) {
            (true, _) => Outcome::Done(self.now(), ()),
            (false, true) => Outcome::Unknown,
            (false, false) => Outcome::Refused,
        };
    }

    pub(super) fn saw(&self, node: u32, asked: Duration, cursors: &[CursorSeen]) {
        let mut history = self.history();
        history.cursors.extend(cursors);
        self.witnesses.lock().unwrap().resize(history.cursors.len(), (node, asked));
    }

    /// Waits until each cursor of both subscriptions has been seen to be `wanted`, after this call, through any node.
    #[track_caller]
    pub fn await_cursors(&self, what: &str, wanted: impl Fn(&CursorSeen) -> bool) {
        let (earlier, started) = (self.history().cursors.len(), Instant::now());
        weirline_e2e::wait_until(what, || {
            let history = self.history();
            let looks = &history.cursors[earlier..];
            let found = BTreeSet::from_iter(looks.iter().filter(|seen| wanted(seen)).map(|seen| seen.cursor));
            let is_done = found.len() == Via::BOTH.len() * self.keys.len();
            if !is_done && started.elapsed() >= weirline_e2e::DEADLINE {
                eprintln!("as wanted: {found:?}; the last looks: {:#?}", &looks[looks.len().saturating_sub(24)..]);
            }
            is_done
        });
    }

    pub fn mark(&self) -> Mark {
        let history = self.history();
        Mark { events: history.events.len(), deliveries: history.deliveries.len(), acks: history.acks.len() }
    }

    /// For each partition, when it first acknowledged an event that was sent after `mark`.
    pub fn published_since(&self, mark: Mark, via: Via) -> BTreeMap<u32, Duration> {
        let history = self.history();
        let own =
            history.publishes[mark.events..].iter().filter(|it| history.events[it.event].event_type == via.name());
        earliest(own.filter_map(|publish| match publish.outcome {
            Outcome::Done(at, place) => Some((place.partition, at)),
            _ => None,
        }))
    }

    /// For each partition, when it first delivered an event that was sent after `mark`. With `confirmed`, only
    /// deliveries count whose ack has been confirmed.
    pub fn delivered_since(&self, mark: Mark, via: Via, confirmed: bool) -> BTreeMap<u32, Duration> {
        let history = self.history();
        let done = history.acks[mark.acks..].iter().filter(|ack| matches!(ack.outcome, Outcome::Done(..)));
        let done: BTreeSet<DeliveryId> = done.map(|ack| ack.id).collect();
        let new = history.deliveries[mark.deliveries..].iter().filter(|it| it.found.event >= mark.events);
        let own = new.filter(|it| it.id.cursor.subscriber == via as usize && (!confirmed || done.contains(&it.id)));
        earliest(own.map(|delivery| (delivery.id.cursor.partition, delivery.received)))
    }

    /// Waits until every partition has taken, delivered and settled a new event, both ways. Gives the times by which
    /// all had taken one, and by which all had delivered one, in the order of [`Via`].
    #[track_caller]
    pub fn await_progress(&self, when: &str) -> [[Duration; 2]; 2] {
        let mark = self.mark();
        let last =
            |times: BTreeMap<u32, Duration>| times.values().max().copied().filter(|_| times.len() == self.keys.len());
        let [published, delivered] = ["publishing", "delivery"].map(|side| {
            Via::BOTH.map(|via| {
                weirline_e2e::wait_for(&format!("{side} by {via:?} {when}"), || match side {
                    "publishing" => last(self.published_since(mark, via)),
                    _ => last(self.delivered_since(mark, via, true)),
                })
            })
        });
        [published, delivered]
    }

    /// Asserts that the finished history shows no breach of a promise.
    #[track_caller]
    pub(super) fn judge(&self, scans: Vec<Scan>) -> History {
        let mut history = History { scans, drained: true, ..self.history().clone() };
        // A node that is cut off names no holder, which contradicts nobody.
        let named = history.cursors.iter().filter_map(|seen| Some(((seen.cursor, seen.epoch), seen.holder?)));
        let delivering = history.deliveries.iter().map(|it| ((it.id.cursor, it.id.epoch), it.process.0));
        let holders: BTreeMap<_, _> = named.chain(delivering).collect();
        for seen in &mut history.cursors {
            seen.holder = seen.holder.or(holders.get(&(seen.cursor, seen.epoch)).copied());
        }
        // Two nodes' copies of a cursor may differ in age, but no node's own ever goes back. So each has its turn.
        let witnesses = self.witnesses.lock().unwrap();
        for witness in BTreeSet::from_iter(witnesses.iter().map(|&(node, _)| node)) {
            let mut answered = BTreeMap::new();
            for (seen, &(node, asked)) in history.cursors.iter_mut().zip(witnesses.iter()) {
                // Looks that overlap have no order.
                seen.fresh = node == witness && answered.get(&seen.cursor).is_none_or(|&at| at < asked);
                answered.extend(seen.fresh.then_some((seen.cursor, seen.at)));
            }
            let violations: Vec<String> = history.check().iter().map(ToString::to_string).collect();
            assert!(violations.is_empty(), "{}", violations.join("\n"));
        }
        history
    }
}

fn earliest(times: impl Iterator<Item = (u32, Duration)>) -> BTreeMap<u32, Duration> {
    let mut earliest = BTreeMap::new();
    for (partition, at) in times {
        earliest.entry(partition).and_modify(|known| *known = at.min(*known)).or_insert(at);
    }
    earliest
}
