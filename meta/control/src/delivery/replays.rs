//! The replays of ranges of time into one subscription.
//!
//! The control group decides each and keeps its stage. The cursor groups queue its offsets beside the replayed dead
//! letters, each cursor once, and they alone know how far it has got.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirline_record::{Offset, PartitionId, SubscriberId};

use super::{Cluster, Outcome, Refusal, Start, Subscription};

/// The most that are under way in one subscription.
pub const REPLAYS_PER_SUBSCRIPTION: usize = 16;
/// The most cursors that one replay goes to.
pub const CURSORS_PER_REPLAY: usize = 100_000;
/// So many of those that have ended are still shown.
const ENDED_KEPT: usize = 16;

/// What was asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplayPlan {
    pub subscriber: Option<SubscriberId>,
    pub topic: Option<String>,
    pub from: Start,
    pub to: Start,
    /// A JSON list, as it was given.
    pub filters: String,
    pub created_ms: u64,
    /// By the cursor's number. They are dropped once it has ended.
    pub offsets: BTreeMap<PartitionId, Range<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplayStage {
    /// Some cursors may not have it yet.
    Queuing,
    Running,
    Done,
    /// Some cursors may still have it.
    Cancelling,
    Cancelled,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replay {
    /// From 1, in each subscription.
    pub id: u64,
    pub plan: ReplayPlan,
    pub stage: ReplayStage,
    /// The offsets of all its cursors together.
    pub events: u64,
    /// Those that were left when it was cancelled.
    pub unsettled: u64,
    /// The revision of all subscriptions at which it began.
    pub(super) revision: u64,
    /// A subscriber that was made later has no part in it.
    last_subscriber: SubscriberId,
}

impl Replay {
    /// Whether its events are still to go out.
    pub fn is_wanted(&self) -> bool {
        matches!(self.stage, ReplayStage::Queuing | ReplayStage::Running)
    }

    fn has_ended(&self) -> bool {
        matches!(self.stage, ReplayStage::Done | ReplayStage::Cancelled)
    }

    pub fn goes_to(&self, subscriber: SubscriberId) -> bool {
        subscriber <= self.last_subscriber && self.plan.subscriber.is_none_or(|only| only == subscriber)
    }

    /// The offsets that it has for one cursor.
    pub fn offsets_for(&self, subscriber: SubscriberId, number: PartitionId) -> Option<Range<u64>> {
        self.plan.offsets.get(&number).filter(|_| self.goes_to(subscriber)).cloned()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replays {
    /// In the order of their ids.
    all: VecDeque<Replay>,
    last_id: u64,
    changes: u64,
}

impl Replays {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Replay> {
        self.all.iter()
    }

    pub fn get(&self, id: u64) -> Option<&Replay> {
        self.all.iter().find(|replay| replay.id == id)
    }

    /// Those whose events are still to go out.
    pub fn wanted(&self) -> impl Iterator<Item = &Replay> {
        self.all.iter().filter(|replay| replay.is_wanted())
    }

    /// The one that the cursor groups must hear of next. They take replays in the order of their ids alone.
    pub fn next_to_tell(&self) -> Option<&Replay> {
        self.all.iter().find(|replay| matches!(replay.stage, ReplayStage::Queuing | ReplayStage::Cancelling))
    }

    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    /// Holders read their cursors again when it rises.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// The first offset that a cursor needs for the replays that `chosen` picks.
    pub fn first_needed(
        &self,
        subscriber: SubscriberId,
        number: PartitionId,
        chosen: impl Fn(&Replay) -> bool,
    ) -> Option<Offset> {
        let ranges = self.wanted().filter(|replay| chosen(replay)).filter_map(|it| it.offsets_for(subscriber, number));
        ranges.map(|offsets| Offset(offsets.start)).min()
    }

    pub(super) fn cancel(&mut self, id: u64, unsettled: u64) -> Result<(), Refusal> {
        let replay = self.all.iter_mut().find(|replay| replay.id == id).ok_or(Refusal::NoSuchReplay)?;
        if replay.is_wanted() {
            (replay.stage, replay.unsettled) = (ReplayStage::Cancelling, unsettled);
            self.changes += 1;
        }
        Ok(())
    }

    /// Takes a replay to its next stage, if it is still in `stage`.
    pub(super) fn advance(&mut self, id: u64, stage: ReplayStage) {
        let Some(replay) = self.all.iter_mut().find(|replay| (replay.id, replay.stage) == (id, stage)) else { return };
        replay.stage = match stage {
            ReplayStage::Queuing => ReplayStage::Running,
            ReplayStage::Running | ReplayStage::Done => ReplayStage::Done,
            ReplayStage::Cancelling | ReplayStage::Cancelled => ReplayStage::Cancelled,
        };
        if replay.has_ended() {
            replay.plan.offsets.clear();
        }
        self.changes += 1;
        if self.all.iter().filter(|replay| replay.has_ended()).count() > ENDED_KEPT
            && let Some(oldest) = self.all.iter().position(|replay| replay.has_ended() && replay.id != id)
        {
            self.all.remove(oldest);
        }
    }

    /// A backup's cursors may be older than its control state, and so may lack a replay that is running.
    pub(super) fn queue_again(&mut self, revision: u64) {
        for replay in self.all.iter_mut().filter(|replay| replay.is_wanted()) {
            (replay.stage, replay.revision) = (ReplayStage::Queuing, revision);
        }
    }
}

/// Begins a replay of as much of `plan` as the logs still keep. Its outcome is the replay's id.
pub(super) fn begin(
    subscription: &mut Subscription,
    mut plan: ReplayPlan,
    revision: u64,
    cluster: &impl Cluster,
) -> Result<Outcome, Refusal> {
    if subscription.replays.iter().filter(|replay| !replay.has_ended()).count() >= REPLAYS_PER_SUBSCRIPTION {
        return Err(Refusal::TooManyReplays);
    }
    let subscribers = match plan.subscriber {
        Some(id) => usize::from(subscription.subscribers.contains_key(&id)),
        None => subscription.subscribers.len(),
    };
    let last_subscriber = subscription.subscribers.keys().next_back().copied().filter(|_| subscribers > 0);
    let last_subscriber = last_subscriber.ok_or(Refusal::NoSuchSubscriber)?;
    plan.offsets.retain(|&number, offsets| {
        let Some(log) = subscription.log(number) else { return false };
        offsets.start = offsets.start.max(cluster.floor(log.topic, log.partition).0);
        offsets.start < offsets.end
    });
    if subscribers * plan.offsets.len() > CURSORS_PER_REPLAY {
        return Err(Refusal::ReplayTooWide);
    }
    let events = plan.offsets.values().map(|offsets| offsets.end - offsets.start).sum::<u64>() * subscribers as u64;
    let replays = &mut subscription.replays;
    (replays.last_id, replays.changes) = (replays.last_id + 1, replays.changes + 1);
    let (id, stage) = (replays.last_id, ReplayStage::Queuing);
    replays.all.push_back(Replay { id, plan, stage, events, unsettled: 0, revision, last_subscriber });
    Ok(Outcome::Step(id))
}
