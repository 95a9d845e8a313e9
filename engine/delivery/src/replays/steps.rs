//! Taking a replay through its stages: the cursor groups are told of it, and are asked until nothing of it is left.
//!
//! Every step may be repeated. So whoever asked may die at any point, and another node goes on.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use weirline_control::State;
use weirline_control::delivery::{self, Replay, ReplayStage, Subscription};
use weirline_core::Problem;
use weirline_cursor_groups::{Query, Reading};
use weirline_cursors::{Command, CursorId, RangeStep};
use weirline_record::{PartitionId, SubscriptionId};
use weirline_replica::GroupId;

use crate::parts::Parts;
use crate::summaries::cursor_id;

/// The most cursors in one entry of a cursor group.
const QUEUED_AT_ONCE: usize = 16_384;

/// The cursors that a replay goes to, with their offsets.
fn cursors_of<'a>(
    subscription: &'a Subscription,
    replay: &'a Replay,
) -> impl Iterator<Item = (CursorId, std::ops::Range<u64>)> {
    subscription.subscribers.keys().filter(move |&&subscriber| replay.goes_to(subscriber)).flat_map(
        move |&subscriber| {
            let kept = replay.plan.offsets.iter().filter(move |&(&number, _)| subscription.log(number).is_some());
            kept.map(move |(&number, offsets)| (cursor_id(subscription.id, subscriber, number), offsets.clone()))
        },
    )
}

/// How many events of each replay are not settled, at the cursors of these numbers.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CountUnsettled {
    subscription: SubscriptionId,
    numbers: BTreeSet<PartitionId>,
}

impl Query for CountUnsettled {
    const NAME: &'static str = "delivery.replays";
    type Answer = BTreeMap<u64, u64>;

    fn answer(self, reading: Reading<'_>) -> Self::Answer {
        let Some(subscription) = reading.control.delivery.subscription(self.subscription) else {
            return BTreeMap::new();
        };
        let count = |replay: &Replay| -> u64 {
            let here = cursors_of(subscription, replay).filter(|(id, _)| self.numbers.contains(&id.partition));
            let counts = here.map(|(id, offsets)| {
                match reading.cursors.cursor(id).map(|it| &it.letters).filter(|it| it.last_range() >= replay.id) {
                    Some(letters) => {
                        let runs = letters.ranges(0..u64::MAX).filter(|run| run.id == replay.id);
                        runs.map(|run| run.generations.end - run.generations.start).sum::<u64>()
                    }
                    None => offsets.end - offsets.start,
                }
            });
            counts.sum()
        };
        subscription.replays.wanted().map(|replay| (replay.id, count(replay))).collect()
    }
}

/// What is left of each replay that is under way, by its id, with every ack that was confirmed before the call.
pub(super) async fn unsettled(parts: &Parts, subscription: SubscriptionId) -> Result<BTreeMap<u64, u64>, Problem> {
    let mut counts: BTreeMap<u64, u64> = {
        let state = parts.core.view.state();
        let replays = state.delivery.subscription(subscription).into_iter().flat_map(|found| found.replays.wanted());
        replays.map(|replay| (replay.id, 0)).collect()
    };
    if counts.is_empty() {
        return Ok(counts);
    }
    let ask = |(group, numbers): (GroupId, Vec<PartitionId>)| {
        parts.groups.ask(group, CountUnsettled { subscription, numbers: numbers.into_iter().collect() })
    };
    let answers = try_join_all(parts.groups.of_subscription(subscription).into_iter().map(ask)).await?;
    for (id, total) in &mut counts {
        *total = answers.iter().filter_map(|answer| answer.get(id)).sum();
    }
    Ok(counts)
}

type Steps = Vec<(GroupId, RangeStep)>;

/// The next replay that the cursor groups must hear of, with its stage and each group's part.
fn next_to_tell(state: &State, id: SubscriptionId) -> Option<(u64, ReplayStage, Steps)> {
    let subscription = state.delivery.subscription(id)?;
    let replay = subscription.replays.next_to_tell()?;
    let mut by_group = BTreeMap::<GroupId, Vec<_>>::new();
    for (cursor, offsets) in cursors_of(subscription, replay) {
        let group = subscription.log(cursor.partition).and_then(|log| state.topics.cursor_group_of(log));
        if let Some((group, assignment)) = group.zip(state.delivery.assignment(cursor)) {
            by_group.entry(group).or_default().push((cursor, assignment.tenure, offsets));
        }
    }
    let (mut steps, is_cancelled) = (Vec::new(), !replay.is_wanted());
    for (group, cursors) in by_group {
        let step = |cursors: &[_]| (group, RangeStep { id: replay.id, cursors: cursors.to_vec(), is_cancelled });
        steps.extend(cursors.chunks(QUEUED_AT_ONCE).map(step));
    }
    Some((replay.id, replay.stage, steps))
}

async fn advance(parts: &Parts, subscription: SubscriptionId, id: u64, stage: ReplayStage) -> Result<(), Problem> {
    match parts.propose(delivery::Command::AdvanceReplay { subscription, id, stage }, None).await? {
        delivery::Outcome::Refused(refusal) => Err(refusal.into()),
        _ => Ok(()),
    }
}

/// Tells the cursor groups of every replay that has been started or cancelled.
pub(super) async fn tell_all(parts: &Parts, subscription: SubscriptionId) -> Result<(), Problem> {
    loop {
        let next = next_to_tell(&parts.core.view.state(), subscription);
        let Some((id, stage, steps)) = next else { return Ok(()) };
        let tell = |(group, step)| parts.groups.commit(group, Command::ReplayRange(step));
        try_join_all(steps.into_iter().map(tell)).await?;
        advance(parts, subscription, id, stage).await?;
    }
}

/// The subscriptions with a replay that has not ended.
pub(crate) fn unfinished(state: &State) -> Vec<SubscriptionId> {
    let is_busy = |found: &&Subscription| found.replays.wanted().next().or(found.replays.next_to_tell()).is_some();
    state.delivery.subscriptions().filter(is_busy).map(|found| found.id).collect()
}

/// Goes on with what a caller has left undone, and ends the replays that have nothing left.
pub(crate) async fn tend(parts: &Parts, subscription: SubscriptionId) -> Result<(), Problem> {
    tell_all(parts, subscription).await?;
    for (id, _) in unsettled(parts, subscription).await?.into_iter().filter(|&(_, left)| left == 0) {
        advance(parts, subscription, id, ReplayStage::Running).await?;
    }
    Ok(())
}
