//! Who consumes at a session, for people to see. No delivery depends on it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_core::Request;
use weirline_record::{SubscriberId, SubscriptionId};

use super::{Fetch, Sessions};
use crate::ConsumerKind;
use crate::dispatcher::{ConsumerId, Dispatcher, Pace, Puller};

/// The most clients that pull which a session remembers. The one that has been silent longest makes way.
const PULLERS: usize = 256;
/// The most that one core reports.
const REPORTED: usize = 2_000;

#[derive(Clone, Copy)]
struct Visitor {
    kind: ConsumerKind,
    address: Option<SocketAddr>,
    seen_at: Duration,
}

#[derive(Default)]
pub(super) struct Roster {
    streams: BTreeMap<ConsumerId, Visitor>,
    pullers: BTreeMap<u64, Visitor>,
    /// The pulls under way.
    pulls: BTreeMap<ConsumerId, Puller>,
}

/// One consumer at one core.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sighting {
    pub subscriber: SubscriberId,
    pub kind: ConsumerKind,
    pub address: Option<SocketAddr>,
    pub open: u64,
    pub idle: Duration,
}

impl Roster {
    pub fn enter(&mut self, consumer: ConsumerId, fetch: Fetch, seen_at: Duration) {
        match fetch {
            Fetch::Attach { pace, address, .. } => {
                let kind = if pace == Pace::Internal { ConsumerKind::Webhook } else { ConsumerKind::Stream };
                self.streams.insert(consumer, Visitor { kind, address, seen_at });
            }
            Fetch::Pull { puller, address, .. } => {
                self.pulls.insert(consumer, puller);
                self.pullers.insert(puller.0, Visitor { kind: ConsumerKind::Pull, address, seen_at });
                if self.pullers.len() > PULLERS
                    && let Some((&oldest, _)) = self.pullers.iter().min_by_key(|(_, visitor)| visitor.seen_at)
                {
                    self.pullers.remove(&oldest);
                }
            }
            Fetch::Next { .. } => {}
        }
    }

    pub fn leave(&mut self, consumer: ConsumerId, now: Duration) {
        self.streams.remove(&consumer);
        if let Some(visitor) = self.pulls.remove(&consumer).and_then(|puller| self.pullers.get_mut(&puller.0)) {
            visitor.seen_at = now;
        }
    }

    /// The streams, and whoever is pulling, has deliveries open, or pulled less than `linger` ago.
    fn sightings(
        &self,
        subscriber: SubscriberId,
        dispatcher: &Dispatcher,
        linger: Duration,
        now: Duration,
    ) -> Vec<Sighting> {
        let (mut of_streams, mut of_pullers) = (BTreeMap::new(), BTreeMap::<u64, (u64, Duration)>::new());
        for (consumer, puller, open, active_at) in dispatcher.holdings() {
            let held = match puller {
                Some(puller) => of_pullers.entry(puller.0).or_default(),
                None => of_streams.entry(consumer).or_default(),
            };
            *held = (held.0 + open, held.1.max(active_at));
        }
        for puller in self.pulls.values() {
            of_pullers.entry(puller.0).or_default();
        }
        let sighting = |&Visitor { kind, address, seen_at }: &Visitor, held: Option<&(u64, Duration)>| {
            let (open, active_at) = held.copied().unwrap_or_default();
            Sighting { subscriber, kind, address, open, idle: now.saturating_sub(seen_at.max(active_at)) }
        };
        let streams = self.streams.iter().map(|(consumer, visitor)| sighting(visitor, of_streams.get(consumer)));
        let pullers = self.pullers.iter().filter(|(id, it)| of_pullers.contains_key(id) || now < it.seen_at + linger);
        streams.chain(pullers.map(|(id, visitor)| sighting(visitor, of_pullers.get(id)))).collect()
    }
}

/// To any core of a node: a subscription's consumers on all its cores, and whether those are all of them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AskConsumers(pub SubscriptionId);

impl Request for AskConsumers {
    const NAME: &'static str = "delivery.consumers";
    type Response = (Vec<Sighting>, bool);
}

pub(crate) fn answer_for_consumers(sessions: &Rc<Sessions>) {
    sessions.parts.core.peers.handle(sessions, |sessions, AskConsumers(id)| async move {
        let cores = sessions.siblings.on_all(move |sessions| std::future::ready(on_this_core(&sessions, id))).await;
        let is_complete = cores.iter().all(|sightings| sightings.len() < REPORTED);
        Ok((cores.into_iter().flatten().collect(), is_complete))
    });
}

/// For each subscription with a session on this core.
pub(crate) fn count_consumers(sessions: &Sessions) -> BTreeMap<SubscriptionId, u64> {
    let mut counts = BTreeMap::new();
    for (key, session) in sessions.open.borrow().iter() {
        *counts.entry(key.subscription).or_default() +=
            at_session(sessions, key.subscriber, &session.borrow()).len() as u64;
    }
    counts
}

fn on_this_core(sessions: &Sessions, subscription: SubscriptionId) -> Vec<Sighting> {
    let open = sessions.open.borrow();
    let own = open.iter().filter(|(key, _)| key.subscription == subscription);
    own.flat_map(|(key, session)| at_session(sessions, key.subscriber, &session.borrow())).take(REPORTED).collect()
}

fn at_session(sessions: &Sessions, subscriber: SubscriberId, session: &super::step::Session) -> Vec<Sighting> {
    let (now, linger) =
        (sessions.parts.core.runtime.now(), Duration::from_millis(sessions.parts.settings.pull_linger_ms));
    session.waiters.roster.sightings(subscriber, &session.dispatcher, linger, now)
}
