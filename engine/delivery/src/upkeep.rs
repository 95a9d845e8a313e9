//! What one node does for all subscriptions: it removes idle subscribers, and finishes the replays and purges whose
//! callers have gone.
//!
//! The live node with the lowest id does it. Two that both think so do no harm, since each command names the state that
//! it was made for.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use weirline_control::State;
use weirline_control::delivery::{Command, NO_FILTERS, Subscriber};
use weirline_core::Problem;
use weirline_cursors::SubscriberKey;
use weirline_record::SubscriptionId;

use crate::letters::carry_out_next;
use crate::parts::Parts;
use crate::replays;
use crate::summaries::{Scope, summarize};

const ROUND: Duration = Duration::from_secs(1);
/// Idle time is added up eight times within the shortest limit, and at least this often.
const LONGEST_SWEEP_PERIOD: Duration = Duration::from_secs(600);

pub(crate) async fn run(parts: Rc<Parts>) {
    let (core, mut seen, mut sweeper, mut pending) = (&parts.core, 0, Sweeper::default(), BTreeSet::new());
    let mut replaying = Vec::new();
    while !core.presence.is_leaving() {
        let is_ours =
            core.view.state().live_nodes().first() == Some(&core.address.node) && core.presence.session().is_some();
        if !is_ours {
            (seen, sweeper) = (0, Sweeper::default());
        } else {
            let (revision, before) = (core.view.state().delivery.revision(), pending.clone());
            if std::mem::replace(&mut seen, revision) != revision {
                (sweeper.period, pending) = (sweep_period(&core.view.state()), pending_steps(&core.view.state()));
                replaying = replays::unfinished(&core.view.state());
            }
            // A step that fails is still there in the next round.
            join_all(pending.intersection(&before).map(|&(subscription, _)| carry_out_next(&parts, subscription)))
                .await;
            join_all(replaying.iter().map(|&subscription| replays::tend(&parts, subscription))).await;
            sweeper.sweep(&parts).await;
        }
        core.runtime.sleep(ROUND).await;
    }
}

fn pending_steps(state: &State) -> BTreeSet<(SubscriptionId, u64)> {
    state.delivery.subscriptions().filter_map(|found| Some((found.id, found.steps.next()?.step.number))).collect()
}

/// `None` while no subscriber is idle.
fn sweep_period(state: &State) -> Option<Duration> {
    let is_idle = |subscriber: &Subscriber| subscriber.name.is_some() && subscriber.sessions.is_empty();
    let with_idle =
        state.delivery.subscriptions().filter(|subscription| subscription.subscribers.values().any(is_idle));
    let shortest_ms = with_idle.map(|subscription| subscription.config.subscriber_idle_ms).min()?;
    Some(Duration::from_millis(shortest_ms / 8).min(LONGEST_SWEEP_PERIOD))
}

#[derive(Default)]
struct Sweeper {
    period: Option<Duration>,
    /// A number of sweeps, and a time at which no later one had been applied.
    since: Option<(u64, Duration)>,
}

impl Sweeper {
    async fn sweep(&mut self, parts: &Parts) {
        let Some(period) = self.period else {
            self.since = None;
            return;
        };
        let (sweep, now) = (parts.core.view.state().delivery.sweeps(), parts.core.runtime.now());
        match self.since {
            Some((known, since)) if known == sweep && now < since + period => {}
            Some((known, since)) if known == sweep => {
                let swept =
                    parts.propose(Command::Sweep { sweep, elapsed_ms: (now - since).as_millis() as u64 }, None).await;
                self.since = swept.ok().map(|_| (sweep + 1, parts.core.runtime.now()));
                if let Err(problem) = remove_dormant(parts).await {
                    tracing::debug!(%problem, "idle subscribers stay until the next sweep");
                }
            }
            _ => self.since = Some((sweep, now)),
        }
    }
}

/// Removes the dormant subscribers that have nothing which their next pull could not make again.
async fn remove_dormant(parts: &Parts) -> Result<(), Problem> {
    let (seen, candidates) = {
        let state = parts.core.view.state();
        let candidates = state.delivery.subscriptions().filter_map(|found| {
            let dormant = found.subscribers.values().filter(|it| it.dormant && it.filters == NO_FILTERS);
            let ids: Vec<_> = dormant.map(|subscriber| subscriber.id).collect();
            (!ids.is_empty()).then_some((
                found.id,
                found.topic,
                found.letter_log.is_some() || found.replays.wanted().next().is_some(),
                ids,
            ))
        });
        (state.delivery.revision(), candidates.collect::<Vec<_>>())
    };
    let mut subscribers = Vec::new();
    for (subscription, topic, may_hold_more, mut ids) in candidates {
        if may_hold_more {
            let scope = Scope { subscription: Some(subscription), subscriber: None, listed: usize::MAX };
            let summaries = summarize(parts, (topic, scope), |_| 0..0, None).await?;
            let cursors = summaries.values().flat_map(|summary| &summary.cursors);
            let lettered = cursors.filter(|(_, it)| it.figures.dead_letters + it.figures.replays > 0);
            let spared: BTreeSet<_> = lettered.map(|(&(subscriber, _), _)| subscriber).collect();
            ids.retain(|id| !spared.contains(id));
        }
        subscribers.extend(ids.into_iter().map(|subscriber| SubscriberKey { subscription, subscriber }));
    }
    if !subscribers.is_empty() {
        parts.propose(Command::RemoveIdle { subscribers, seen }, parts.access.audit.record_of_sweep()).await?;
    }
    Ok(())
}
