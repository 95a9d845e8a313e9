//! The first half of a pass: which events it keeps.
//!
//! The key index names them in the order of their digests. They are sorted by offset on disk, so the memory that this
//! takes does not depend on the number of keys.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::rc::Rc;

use weirline_control::{Command, Order};
use weirline_core::{Problem, Retry};
use weirline_record::{KeyDigest, Offset, PartitionId};

use super::lookup::{FindKeys, MOST_DIGESTS};
use super::merge::{self, Merge};
use super::plan::Plan;
use super::table::{Latest, Table};
use crate::replicas::{Replica, Replicas};

/// The keys that gather before other partitions are asked about them.
const ASKED_TOGETHER: usize = 16_384;

pub(super) fn unreadable(error: io::Error) -> Problem {
    Problem::unavailable(error.to_string())
}

/// The offsets to keep, in order.
pub(super) struct Survivors {
    sorted: Merge,
    at_hand: VecDeque<Offset>,
    /// The first and the last deletion among them.
    pub(super) deletions: Option<(Offset, Offset)>,
}

impl Survivors {
    /// Removes and returns those below `end`.
    pub(super) async fn below(&mut self, replicas: &Replicas, end: Offset) -> Result<Vec<Offset>, Problem> {
        let mut offsets = Vec::new();
        loop {
            offsets.extend(std::iter::from_fn(|| self.at_hand.pop_front_if(|offset| *offset < end)));
            if self.at_hand.is_empty() {
                let taken = self.sorted.take(&*replicas.core.disk).await.map_err(unreadable)?;
                self.at_hand.extend(taken.iter().map(|key| key.offset));
            }
            if self.at_hand.front().is_none_or(|&next| next >= end) {
                return Ok(offsets);
            }
        }
    }
}

/// Keys that other partitions have too, and those partitions.
#[derive(Default)]
struct Found {
    keys: BTreeSet<KeyDigest>,
    homes: BTreeSet<PartitionId>,
}

struct Selection<'a> {
    replicas: &'a Replicas,
    replica: &'a Replica,
    plan: &'a Plan,
    /// The most offsets in memory.
    most: usize,
    kept: Vec<Offset>,
    pieces: Vec<Rc<Table>>,
    /// The partitions that have been asked for a pass.
    prompted: BTreeSet<PartitionId>,
    deletions: Option<(Offset, Offset)>,
}

/// `keys` is the whole index, which covers the plan's offsets.
pub(super) async fn select(
    replicas: &Replicas,
    replica: &Replica,
    plan: &Plan,
    mut keys: Merge,
    most: usize,
) -> Result<Survivors, Problem> {
    let (kept, pieces, prompted, deletions) = Default::default();
    let (mut selection, mut unjudged) =
        (Selection { replicas, replica, plan, most, kept, pieces, prompted, deletions }, Vec::new());
    let is_spread = plan.topic.settings.order == Order::Partition || !plan.topic.growths.is_empty();
    loop {
        replicas.core.runtime.yield_now().await;
        plan.check(replicas, replica)?;
        let taken = keys.take(&*replicas.core.disk).await.map_err(unreadable)?;
        unjudged.extend(taken.iter().filter(|key| plan.offsets.contains(&key.offset)));
        if !is_spread || taken.is_empty() || unjudged.len() >= ASKED_TOGETHER {
            selection.judge(std::mem::take(&mut unjudged)).await?;
        }
        if taken.is_empty() {
            let rest = selection.sorted().await;
            let Selection { pieces, deletions, .. } = selection;
            return Ok(Survivors { sorted: Merge::new(pieces, rest), at_hand: VecDeque::new(), deletions });
        }
    }
}

impl Selection<'_> {
    fn generation(&self, key: &Latest) -> usize {
        self.plan.topic.generation_at(self.replica.id.partition, key.offset)
    }

    fn home(&self, key: &Latest, generation: usize) -> PartitionId {
        key.digest.partition(self.plan.topic.settings.key_hash, self.plan.topic.partitions_in(generation))
    }

    /// Each of `keys` is its key's last event in this partition.
    async fn judge(&mut self, mut keys: Vec<Latest>) -> Result<(), Problem> {
        let topic = self.plan.topic.clone();
        let (is_by_key, latest) = (topic.settings.order == Order::Key, topic.growths.len());
        // Where producers choose the partitions, one key in two of them may mean two things, and both stay.
        if is_by_key && latest > 0 {
            let later_homes = |key: &Latest| -> Vec<PartitionId> {
                (self.generation(key) + 1..=latest).map(|later| self.home(key, later)).collect()
            };
            let replaced = self.ask(&keys, false, later_homes, |own, other| other > own).await?;
            keys.retain(|key| !replaced.keys.contains(&key.digest));
        }
        let expired_below = self.plan.expired_below;
        let has_expired = |key: &Latest| key.is_deletion && key.offset < expired_below;

        let compacted_end = self.plan.partition(self.replica).compacted.end;
        let may_have_moved = |key: &Latest| is_by_key && key.offset >= compacted_end;
        // Without its deletion, an earlier value in another partition would be the key's latest event again.
        let earlier_homes = |key: &Latest| -> Vec<PartitionId> {
            match is_by_key {
                _ if !has_expired(key) && !may_have_moved(key) => Vec::new(),
                #[cfg(feature = "planted-faults")]
                _ if super::planted::DROP_DELETIONS_UNASKED.get() => Vec::new(),
                true => (0..self.generation(key)).map(|earlier| self.home(key, earlier)).collect(),
                false => (0..topic.partition_count()).map(PartitionId).collect(),
            }
        };
        let needed = self.ask(&keys, true, earlier_homes, |own, other| other <= own).await?;
        // Nothing else might bring about the pass in which an earlier home drops its value.
        for home in needed.homes.into_iter().filter(|&home| is_by_key && self.prompted.insert(home)) {
            self.replicas.core.control.propose(Command::AskForPass(topic.group(home))).await?;
        }
        for key in keys.into_iter().filter(|key| !has_expired(key) || needed.keys.contains(&key.digest)) {
            if key.is_deletion {
                let (first, last) = self.deletions.unwrap_or((key.offset, key.offset));
                self.deletions = Some((first.min(key.offset), last.max(key.offset)));
            }
            self.kept.push(key.offset);
            if self.kept.len() >= self.most {
                self.spill().await?;
            }
        }
        Ok(())
    }

    /// The keys for which one of their `homes` has an event that `counts`, by its generation and that of their own.
    async fn ask(
        &self,
        keys: &[Latest],
        only_values: bool,
        homes: impl Fn(&Latest) -> Vec<PartitionId>,
        counts: impl Fn(usize, usize) -> bool,
    ) -> Result<Found, Problem> {
        let (mut by_home, mut found) = (BTreeMap::<PartitionId, Vec<u32>>::new(), Found::default());
        for (key, at) in keys.iter().zip(0..) {
            for home in homes(key).into_iter().filter(|&home| home != self.replica.id.partition) {
                let asked = by_home.entry(home).or_default();
                asked.extend((asked.last() != Some(&at)).then_some(at));
            }
        }
        for (home, asked) in by_home {
            let group = self.plan.topic.group(home);
            for some in asked.chunks(if only_values { MOST_DIGESTS / 2 } else { MOST_DIGESTS }) {
                let some = || some.iter().map(|&at| &keys[at as usize]);
                let request = FindKeys { group, digests: some().map(|key| key.digest).collect(), only_values };
                let offsets = self.replicas.core.leaders.call(group, request, Retry::Always).await?;
                for (key, offset) in some().zip(offsets) {
                    let other = offset.map(|offset| self.plan.topic.generation_at(home, offset));
                    if other.is_some_and(|other| counts(self.generation(key), other)) {
                        found.keys.insert(key.digest);
                        found.homes.insert(home);
                    }
                }
            }
        }
        Ok(found)
    }

    /// Takes the offsets that are in memory, as keys that sort by offset.
    async fn sorted(&mut self) -> Vec<Latest> {
        let mut kept = std::mem::take(&mut self.kept);
        let sort = move || -> Vec<Latest> {
            kept.sort_unstable();
            kept.iter()
                .map(|&offset| Latest { digest: KeyDigest(offset.0.into()), offset, is_deletion: false })
                .collect()
        };
        self.replicas.core.runtime.offload(sort).await
    }

    async fn spill(&mut self) -> Result<(), Problem> {
        let sorted = Merge::new(Vec::new(), self.sorted().await);
        let written = merge::write(self.replicas, self.replica, Offset(0)..Offset(0), sorted, |_| true).await;
        let piece = written.map_err(unreadable)?;
        self.replica.compaction.index.retire(piece.clone());
        self.pieces.push(piece);
        Ok(())
    }
}
