//! The life of a core's sessions: starting, following the control state, and stopping.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_control::delivery::{Command, Outcome, Subscriber};
use weirline_core::FIRST_CORE;
use weirline_cursor_groups::{Query, Reading};
use weirline_cursors::SubscriberKey;
use weirline_record::Address;

use super::{Sessions, Stage};
use crate::parts::Parts;
use crate::upkeep;

const RETRY_DELAY: Duration = Duration::from_millis(100);
const ROUND: Duration = Duration::from_secs(1);
/// How long a node that is leaving waits for its open deliveries.
const DRAIN_LIMIT: Duration = Duration::from_millis(1_500);
const DRAIN_POLL: Duration = Duration::from_millis(10);

/// The subscribers with a cursor that this core holds, and whose events wait to become dead letters.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct AskExhausted(Address);

impl Query for AskExhausted {
    const NAME: &'static str = "delivery.exhausted";
    type Answer = BTreeSet<SubscriberKey>;

    fn answer(self, reading: Reading<'_>) -> Self::Answer {
        let exhausted =
            reading.cursors.cursors().filter(|(_, cursor)| cursor.failures().any(|(_, it)| it.reason.is_some()));
        let is_held = |id| reading.control.delivery.assignment(id).is_some_and(|it| it.holder() == Some(self.0));
        exhausted.filter(|&(id, _)| is_held(id)).map(|(id, _)| id.key).collect()
    }
}

pub(crate) async fn start(sessions: &Rc<Sessions>) {
    let parts @ Parts { core, .. } = &*sessions.parts;
    let (node, cores) = (core.address.node, core.settings.cores);
    while core.view.state().delivery.assignments().any(|it| it.lapsed.is_some_and(|lapsed| lapsed.node == node)) {
        if let Some(session) = core.presence.session()
            && let Ok(Outcome::Done) = parts.propose(Command::Resume { node, session, cores }, None).await
        {
            break;
        }
        core.runtime.sleep(RETRY_DELAY).await;
    }
    // Each core is sent this after the entries that this one has applied, so it sees the leases.
    let start_upkeep = async |sessions: Rc<Sessions>| {
        let runtime = &sessions.parts.core.runtime;
        runtime.spawn(resume_dead_lettering(sessions.clone()));
        runtime.spawn(follow_control(sessions.clone()));
        runtime.spawn(make_rounds(sessions.clone()));
        if sessions.parts.core.address.core == FIRST_CORE {
            runtime.spawn(upkeep::run(sessions.parts.clone()));
        }
    };
    sessions.siblings.on_all(start_upkeep).await;
}

/// The deliveries that are not settled in time go out again from the next holder, with no attempt counted.
pub(crate) async fn drain(sessions: Rc<Sessions>) {
    let runtime = &sessions.parts.core.runtime;
    let enter = |stage| {
        sessions.stage.set(stage);
        sessions.open.borrow().values().for_each(|session| session.borrow().wake.notify());
    };
    let unfinished = || {
        sessions.writer.is_running()
            || sessions.open.borrow().values().map(|session| session.borrow()).any(|session| {
                let dispatcher = &session.dispatcher;
                dispatcher.unwritten().next().is_some() || (session.waiters.has_consumers() && !dispatcher.is_quiet())
            })
    };
    enter(Stage::Draining);
    let give_up_at = runtime.now() + DRAIN_LIMIT;
    while unfinished() && runtime.now() < give_up_at {
        runtime.sleep(DRAIN_POLL).await;
    }
    enter(Stage::Stopped);
}

fn subscribers_where(parts: &Parts, wanted: impl Fn(&Subscriber) -> bool) -> Vec<SubscriberKey> {
    let state = parts.core.view.state();
    let all = state.delivery.subscriptions().flat_map(|subscription| {
        let chosen = subscription.subscribers.values().filter(|subscriber| wanted(subscriber));
        chosen.map(|subscriber| SubscriberKey { subscription: subscription.id, subscriber: subscriber.id })
    });
    all.collect()
}

fn open(sessions: &Rc<Sessions>, keys: impl IntoIterator<Item = SubscriberKey>) {
    for key in keys {
        let is_open = sessions.open.borrow().contains_key(&key);
        if !is_open && let Err(problem) = sessions.session(key) {
            tracing::warn!("subscription {} cannot be served: {problem}", key.subscription);
        }
    }
}

/// Finishes the dead letters that the last boot left unwritten, even if no consumer comes.
async fn resume_dead_lettering(sessions: Rc<Sessions>) {
    let (parts, me) = (&sessions.parts, sessions.parts.core.address);
    let held = subscribers_where(parts, |it| it.assignments.iter().any(|assignment| assignment.holder() == Some(me)));
    let topics: BTreeSet<_> = held
        .iter()
        .filter_map(|key| Some(parts.core.view.state().delivery.subscription(key.subscription)?.topic))
        .collect();
    let mut groups: BTreeSet<_> =
        topics.into_iter().flat_map(|topic| parts.groups.of_topic(topic).into_keys()).collect();
    while !groups.is_empty() && sessions.stage.get() == Stage::Serving {
        for group in groups.clone() {
            if let Ok(keys) = parts.groups.ask(group, AskExhausted(me)).await {
                open(&sessions, keys);
                groups.remove(&group);
            }
        }
        parts.core.runtime.sleep(ROUND).await;
    }
}

/// Wakes each session whose subscriber has changed.
async fn follow_control(sessions: Rc<Sessions>) {
    let view = &sessions.parts.core.view;
    while sessions.stage.get() != Stage::Stopped {
        let seen = view.state().delivery.revision();
        for session in sessions.open.borrow().values().map(|session| session.borrow()) {
            if view
                .state()
                .delivery
                .subscriber(session.key)
                .is_none_or(|it| Some(it.revision) != session.leases.revision)
            {
                session.wake.notify();
            }
        }
        view.applied.until(|| view.state().delivery.revision() != seen).await;
    }
}

async fn make_rounds(sessions: Rc<Sessions>) {
    let (core, mut seen) = (&sessions.parts.core, 0);
    while sessions.stage.get() == Stage::Serving {
        let revision = core.view.state().delivery.revision();
        if std::mem::replace(&mut seen, revision) != revision {
            // A consumer session whose proposal committed after this core had given up would keep others out for ever.
            open(&sessions, subscribers_where(&sessions.parts, |it| it.sessions.contains_key(&core.address)));
        }
        // A consumer whose window is full of dropped events asks for nothing that would make its session look.
        for session in sessions.open.borrow().values().map(|session| session.borrow()) {
            if !session.waiters.is_empty() && session.dispatcher.unsettled().next().is_some() {
                session.wake.notify();
            }
        }
        core.runtime.sleep(ROUND).await;
    }
}
