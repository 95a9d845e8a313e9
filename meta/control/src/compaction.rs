//! What compaction has made of a partition: the list of the runs that stand for its oldest offsets.
//!
//! The list changes here, in one order with the subscriptions, so no event goes that a new or moved cursor needs. A run is
//! listed only once a majority of the replicas has its file, and one that has left the list never returns.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_record::Offset;
use weirline_replica::GroupId;

use crate::{Outcome, Refusal, State, TopicSettings};

pub const DEFAULT_DELETE_RETENTION_MS: u64 = 24 * 60 * 60 * 1000;
pub const DEFAULT_COMPACT_AFTER_MS: u64 = 10_000;
/// The most passes whose time is remembered for their deletions.
const REMEMBERED_PASSES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CompactionSettings {
    /// How long a deletion stays once the values before it have gone.
    pub delete_retention_ms: u64,
    /// Younger events are left alone.
    pub compact_after_ms: u64,
    /// Retention deletes a key's last event too.
    pub expire_keys: bool,
}

impl Default for CompactionSettings {
    fn default() -> CompactionSettings {
        CompactionSettings {
            delete_retention_ms: DEFAULT_DELETE_RETENTION_MS,
            compact_after_ms: DEFAULT_COMPACT_AFTER_MS,
            expire_keys: false,
        }
    }
}

/// The fields of a PUT. One that is `None` keeps its value.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CompactionChange {
    pub compact: Option<bool>,
    pub delete_retention_ms: Option<u64>,
    pub compact_after_ms: Option<u64>,
    pub expire_keys: Option<bool>,
}

impl CompactionSettings {
    pub(crate) fn changed(self, change: CompactionChange) -> CompactionSettings {
        CompactionSettings {
            delete_retention_ms: change.delete_retention_ms.unwrap_or(self.delete_retention_ms),
            compact_after_ms: change.compact_after_ms.unwrap_or(self.compact_after_ms),
            expire_keys: change.expire_keys.unwrap_or(self.expire_keys),
        }
    }
}

/// Refuses the settings that would contradict compaction.
pub(crate) fn check(settings: &TopicSettings) -> Result<(), Refusal> {
    if settings.was_compact && settings.was_tiered {
        return Err(Refusal::CompactedAndTiered);
    }
    match settings.keeps_keys() && settings.on_full == crate::OnFull::DropOldest {
        true => Err(Refusal::KeepsKeys),
        false => Ok(()),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId {
    /// That of the list which it was made to follow. It can enter no other.
    pub version: u64,
    pub random: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CompactedRun {
    pub id: RunId,
    pub offsets: Range<Offset>,
    pub events: u64,
    pub bytes: u64,
    /// Before compression.
    pub plain_bytes: u64,
    pub newest_ms: u64,
    /// That of its index.
    pub checksum: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compacted {
    /// Rises with each change.
    pub version: u64,
    /// The events below it are those of `runs`, and every other offset there is a hole.
    pub end: Offset,
    /// In the order of their offsets.
    pub runs: Vec<CompactedRun>,
    /// When the last pass ended.
    pub passed_ms: u64,
    /// A pass has changed the list since then.
    pub is_unfinished: bool,
    /// For passes that left deletions: where each ended, and when.
    pub deletions: Vec<(Offset, u64)>,
    /// Deletions below it may have been dropped.
    pub dropped_below: Offset,
    /// Those below it all have.
    pub cleared_below: Offset,
    /// How often other partitions have asked for a pass, and how often they had when the last whole one began.
    pub asked: u64,
    pub answered: u64,
}

impl Compacted {
    /// The runs that have offsets from `offset` on.
    pub fn runs_from(&self, offset: Offset) -> &[CompactedRun] {
        &self.runs[self.runs.partition_point(|run| run.offsets.end <= offset)..]
    }

    pub fn bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.bytes).sum()
    }

    /// The offset below which the deletions have stood alone for `retention_ms`, if any have.
    pub fn expired_below(&self, retention_ms: u64, now_ms: u64) -> Option<Offset> {
        let expired = self.deletions.iter().take_while(|(_, since_ms)| since_ms.saturating_add(retention_ms) <= now_ms);
        expired.last().map(|&(end, _)| end)
    }

    /// Whether a clock that was ahead would keep deletions for more than twice `retention_ms`. A pass dates them anew.
    pub fn is_postdated(&self, retention_ms: u64, now_ms: u64) -> bool {
        self.deletions.iter().any(|(_, since_ms)| *since_ms > now_ms.saturating_add(retention_ms))
    }

    /// How many offsets from `from` on are holes, at the least. It is exact where `from` is not inside a run.
    pub fn holes_from(&self, from: Offset) -> u64 {
        if from >= self.end {
            return 0;
        }
        let most_events = |run: &CompactedRun| run.events.min(run.offsets.end.0 - run.offsets.start.max(from).0);
        self.end.0 - from.0 - self.runs_from(from).iter().map(most_events).sum::<u64>()
    }

    fn replace(&mut self, offsets: Range<Offset>, run: Option<CompactedRun>, expired_below: Offset) {
        let first = self.runs.partition_point(|run| run.offsets.end <= offsets.start);
        let after = self.runs.partition_point(|run| run.offsets.start < offsets.end);
        self.runs.splice(first..after, run);
        self.end = self.end.max(offsets.end);
        self.is_unfinished = true;
        self.dropped_below = self.dropped_below.max(expired_below.min(offsets.end));
    }

    fn finish(&mut self, PassEnd { at_ms, expired_below, cleared_below, has_new_deletions, asked }: PassEnd) {
        (self.passed_ms, self.cleared_below) = (at_ms, self.cleared_below.max(cleared_below));
        (self.is_unfinished, self.answered) = (false, asked);
        self.deletions.retain(|&(end, _)| end > expired_below);
        self.deletions.iter_mut().for_each(|(_, since_ms)| *since_ms = at_ms.min(*since_ms));
        self.deletions.extend(has_new_deletions.then_some((self.end, at_ms)));
        if self.deletions.len() > REMEMBERED_PASSES {
            // Its deletions then go with those of the next pass, which is later and so never too soon.
            let delay = |&at: &usize| self.deletions[at + 1].1.saturating_sub(self.deletions[at - 1].1);
            let closest = (1..REMEMBERED_PASSES).min_by_key(delay).expect("there are several");
            self.deletions.remove(closest);
        }
    }
}

/// A change to a partition's list, from its leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compaction {
    pub group: GroupId,
    /// The proposer's replica. A restore gives the same partition others.
    pub incarnation: u32,
    /// The version of the list that it changes.
    pub version: u64,
    pub step: CompactionStep,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CompactionStep {
    /// Puts one run, or none, in the place of `offsets`, which cut no run but below the floor.
    Replace {
        offsets: Range<Offset>,
        run: Option<CompactedRun>,
        /// The deletions below it were left out.
        expired_below: Offset,
        /// The version of the placement whose majority has the run.
        placement: u32,
        /// The revision of the subscriptions at which no cursor needed `offsets`.
        seen: u64,
    },
    Finish(PassEnd),
    /// Only drops the runs below the floor, as every step does. The runs that were made for this version can then go.
    Tidy,
}

/// A pass has removed, below the list's end, every value that a later event stands for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PassEnd {
    pub at_ms: u64,
    pub expired_below: Offset,
    pub cleared_below: Offset,
    /// It left deletions that no remembered pass covers.
    pub has_new_deletions: bool,
    /// [`Compacted::asked`] when it began.
    pub asked: u64,
}

/// Whether the events of a partition may be compacted now, as far as no cursor needs them.
pub fn may_compact(state: &State, group: GroupId) -> bool {
    state.topics.get(group.topic).is_some_and(|topic| topic.settings.compact)
        && state.topics.partition(group).is_some_and(|partition| !partition.moving)
        && !state.is_filling(group.topic)
        && !state.holds_retention(group.topic)
        && state.backup_needs(group).is_none()
}

pub(crate) fn ask_for_pass(state: &mut State, group: GroupId) -> Result<Outcome, Refusal> {
    Arc::make_mut(&mut state.topics.partition_mut(group).ok_or(Refusal::NoSuchTopic)?.compacted).asked += 1;
    Ok(Outcome::Done)
}

pub(crate) fn apply(state: &mut State, change: Compaction) -> Result<Outcome, Refusal> {
    let Compaction { group, incarnation, version, step } = change;
    let partition = state.topics.partition(group).ok_or(Refusal::NoSuchTopic)?;
    if partition.has_retired(incarnation) || partition.compacted.version != version {
        return Err(Refusal::Outdated);
    }
    if let CompactionStep::Replace { offsets, placement, seen, .. } = &step {
        let needed = state.delivery.needed_since(group.topic, group.partition, *seen);
        if !may_compact(state, group) || partition.version != *placement || needed.is_some_and(|it| it < offsets.end) {
            return Err(Refusal::Outdated);
        }
    }
    let partition = state.topics.partition_mut(group).expect("it was just found");
    let (floor, compacted) = (partition.floor, Arc::make_mut(&mut partition.compacted));
    match step {
        CompactionStep::Replace { offsets, run, expired_below, .. } => compacted.replace(offsets, run, expired_below),
        CompactionStep::Finish(end) => compacted.finish(end),
        CompactionStep::Tidy => {}
    }
    compacted.runs.retain(|run| run.offsets.end > floor);
    compacted.version += 1;
    Ok(Outcome::Done)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replace(compacted: &mut Compacted, offsets: Range<u64>, events: u64) {
        let (id, offsets) = (RunId { version: 0, random: events }, Offset(offsets.start)..Offset(offsets.end));
        let run =
            CompactedRun { id, offsets: offsets.clone(), events, bytes: 1, plain_bytes: 1, newest_ms: 0, checksum: 0 };
        compacted.replace(offsets, Some(run).filter(|_| events > 0), Offset(0));
    }

    #[test]
    fn run_takes_the_place_of_those_that_it_covers_and_the_rest_are_holes() {
        let mut compacted = Compacted::default();
        for (offsets, events) in [(0..10, 4), (10..20, 5), (20..30, 6), (0..20, 3), (30..50, 0)] {
            replace(&mut compacted, offsets, events);
        }
        assert_eq!(Vec::from_iter(compacted.runs.iter().map(|run| run.events)), [3, 6]);
        assert_eq!([0, 20, 28, 30, 50, 60].map(|from| compacted.holes_from(Offset(from))), [41, 24, 20, 20, 0, 0]);
    }

    #[test]
    fn deletions_that_a_clock_has_dated_ahead_expire_after_the_next_pass() {
        let mut compacted = Compacted { end: Offset(5), ..Compacted::default() };
        let end = PassEnd {
            at_ms: 9_000,
            expired_below: Offset(0),
            cleared_below: Offset(0),
            has_new_deletions: true,
            asked: 0,
        };
        compacted.finish(end);
        assert_eq!([8_600, 1_000].map(|now_ms| compacted.is_postdated(400, now_ms)), [false, true]);
        compacted.finish(PassEnd { at_ms: 1_000, has_new_deletions: false, ..end });
        assert_eq!([1_399, 1_400].map(|now_ms| compacted.expired_below(400, now_ms)), [None, Some(Offset(5))]);
    }

    #[test]
    fn deletions_never_expire_early_however_many_passes_there_are() {
        let mut compacted = Compacted::default();
        for pass in 1..=100 {
            compacted.end = Offset(pass);
            let expired_below = compacted.expired_below(400, pass * 10).unwrap_or_default();
            assert!(expired_below.0 <= pass.saturating_sub(40) && expired_below <= compacted.end, "pass {pass}");
            let end = PassEnd {
                at_ms: pass * 10,
                expired_below,
                cleared_below: expired_below,
                has_new_deletions: true,
                asked: 0,
            };
            compacted.finish(end);
            assert!(compacted.deletions.len() <= REMEMBERED_PASSES);
            assert!(compacted.cleared_below.0 + 60 >= pass, "pass {pass} keeps too much: {compacted:?}");
        }
    }
}
