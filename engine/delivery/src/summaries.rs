//! The figures of a topic's cursors, gathered from their groups.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use weirline_control::Compacted;
use weirline_core::Problem;
use weirline_cursor_groups::{Query, Reading};
use weirline_cursors::{Cursor, Tally};
use weirline_record::{Epoch, Offset, PartitionId, SubscriberId, SubscriptionId, TopicId};

use crate::parts::Parts;

/// Of one cursor, or of several together.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Figures {
    /// Replays, and stored events that are not settled.
    pub lag: u64,
    pub dead_letters: u64,
    pub exhausted: u64,
    pub replays: u64,
    pub suspects: u64,
}

impl Figures {
    /// Holes are not counted where that is known: those of the run that a cursor is in may be.
    fn of(cursor: &Cursor, stored: Range<u64>, compacted: Option<&Compacted>) -> Figures {
        let unseen = cursor.log.settled.ranges().next_back().map_or(0, |range| range.end).max(stored.start);
        let holes = compacted.map_or(0, |compacted| compacted.holes_from(Offset(unseen)));
        let suspects = cursor.failures().filter(|(_, failure)| failure.suspicion.is_some());
        let exhausted = cursor.failures().filter(|(_, failure)| failure.reason.is_some());
        let replays = cursor.letters.replay_count();
        Figures {
            lag: cursor.log.lag(stored).saturating_sub(holes) + replays,
            dead_letters: cursor.letters.count(),
            exhausted: exhausted.map(|(range, _)| range.end - range.start).sum(),
            replays,
            suspects: suspects.map(|(range, _)| range.end - range.start).sum(),
        }
    }

    fn add(&mut self, other: Figures) {
        self.lag += other.lag;
        self.dead_letters += other.dead_letters;
        self.exhausted += other.exhausted;
        self.replays += other.replays;
        self.suspects += other.suspects;
    }
}

/// Of one subscription.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub total: Figures,
    pub tally: Tally,
    pub cursors: BTreeMap<(SubscriberId, PartitionId), Listed>,
    /// Of each partition, that of the cursor which is furthest behind.
    pub floors: BTreeMap<PartitionId, Offset>,
}

impl Summary {
    fn note_floor(&mut self, partition: PartitionId, floor: Offset) {
        self.floors.entry(partition).and_modify(|least| *least = floor.min(*least)).or_insert(floor);
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub floor: Offset,
    /// The latest that its group has taken up.
    pub epoch: Epoch,
    pub figures: Figures,
}

pub(crate) type Summaries = BTreeMap<SubscriptionId, Summary>;

/// Which cursors are summed up, and which of them are also listed.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Scope {
    /// All the topic's, if it is `None`.
    pub subscription: Option<SubscriptionId>,
    pub subscriber: Option<SubscriberId>,
    /// The first so many subscribers of each subscription.
    pub listed: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Summarize {
    pub topic: TopicId,
    pub scope: Scope,
    /// The cursors' numbers, with the offsets that each one's partition keeps.
    pub partitions: Vec<(PartitionId, Range<u64>)>,
}

impl Query for Summarize {
    const NAME: &'static str = "delivery.summarize";
    type Answer = Summaries;

    fn answer(self, reading: Reading<'_>) -> Summaries {
        let (Summarize { topic, scope, partitions }, delivery) = (self, &reading.control.delivery);
        let named = scope.subscription.and_then(|id| delivery.subscription(id));
        let all = scope.subscription.is_none().then(|| delivery.of_topic(topic));
        let summaries = named.into_iter().chain(all.into_iter().flatten()).map(|subscription| {
            let tally = reading.cursors.subscriptions.get(&subscription.id).map(|found| found.tally.clone());
            let mut summary = Summary { tally: tally.unwrap_or_default(), ..Summary::default() };
            let chosen = scope.subscriber.map_or(SubscriberId(0)..=SubscriberId(u64::MAX), |id| id..=id);
            for (at, (&subscriber, _)) in subscription.subscribers.range(chosen).enumerate() {
                for (partition, stored) in &partitions {
                    let Some(cursor) = reading.cursor(cursor_id(subscription.id, subscriber, *partition)) else {
                        continue;
                    };
                    let log = subscription.log(*partition).and_then(|log| reading.control.topics.partition(log));
                    let figures = Figures::of(&cursor, stored.clone(), log.map(|log| &*log.compacted));
                    summary.total.add(figures);
                    summary.note_floor(*partition, cursor.floor());
                    if at < scope.listed {
                        let listed = Listed { floor: cursor.floor(), epoch: cursor.tenure.epoch, figures };
                        summary.cursors.insert((subscriber, *partition), listed);
                    }
                }
            }
            (subscription.id, summary)
        });
        summaries.collect()
    }
}

pub(crate) fn cursor_id(
    subscription: SubscriptionId,
    subscriber: SubscriberId,
    partition: PartitionId,
) -> weirline_cursors::CursorId {
    weirline_cursors::CursorId { key: weirline_cursors::SubscriberKey { subscription, subscriber }, partition }
}

/// `topic` counts only if `scope` names no subscription. `stored` gives the offsets that the partition of a cursor keeps.
/// With `patience`, a group whose leader does not answer in that time
/// is read at any replica.
pub(crate) async fn summarize(
    parts: &Parts,
    (topic, scope): (TopicId, Scope),
    stored: impl Fn(PartitionId) -> Range<u64>,
    patience: Option<Duration>,
) -> Result<Summaries, Problem> {
    let ask = async |(group, partitions): (_, Vec<PartitionId>)| {
        let partitions = partitions.into_iter().map(|partition| (partition, stored(partition))).collect();
        match patience {
            Some(patience) => parts.groups.ask_any(group, Summarize { topic, scope, partitions }, patience).await,
            None => parts.groups.ask(group, Summarize { topic, scope, partitions }).await,
        }
    };
    let mut summaries = Summaries::new();
    let groups = scope.subscription.map_or_else(|| parts.groups.of_topic(topic), |id| parts.groups.of_subscription(id));
    for (id, part) in try_join_all(groups.into_iter().map(ask)).await?.into_iter().flatten() {
        let summary = summaries.entry(id).or_default();
        summary.total.add(part.total);
        summary.tally.add(part.tally);
        summary.cursors.extend(part.cursors);
        summary.floors.extend(part.floors);
    }
    Ok(summaries)
}
