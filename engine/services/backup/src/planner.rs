//! The steps of taking a backup, with no I/O. The `weirline backup` command carries them out, and so does the simulator.
//!
//! Nothing is held still meanwhile. If retention or a deletion takes away events that the snapshot's cursors are owed,
//! a newer snapshot is taken, and only what has been added since is copied.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use weirline_record::Offset;

use crate::{GroupId, PartitionCopy, Piece, Snapshot};

/// The most snapshots that one backup takes.
pub const ROUNDS: u32 = 5;

/// What a [`Planner`] needs next.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Take one, and give it to [`Planner::begin_round`].
    Snapshot,
    /// Export the first piece of these offsets, and give it to [`Planner::add`], or call [`Planner::note_deletion`].
    Piece(GroupId, Range<Offset>),
    /// All the pieces and the last snapshot are the backup, as far as they fit.
    End(Fit),
}

/// How well the pieces go with the snapshot, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    #[default]
    Whole,
    /// Events were settled and expired before they could be copied. After a restore they are a gap.
    Overtaken,
    /// A topic is missing, so this is no backup.
    Deleted,
}

#[derive(Default)]
pub struct Planner {
    rounds: u32,
    fit: Fit,
    /// How far each partition's pieces reach.
    ends: BTreeMap<GroupId, Offset>,
    /// The partitions that this round has yet to finish.
    wanted: VecDeque<(GroupId, PartitionCopy)>,
}

impl Planner {
    pub fn next_step(&mut self) -> Step {
        while let Some(&(group, PartitionCopy { end, .. })) = self.wanted.front() {
            let from = self.ends.get(&group).copied().unwrap_or_default();
            if from < end {
                return Step::Piece(group, from..end);
            }
            self.wanted.pop_front();
        }
        let is_over = self.rounds == ROUNDS || (self.rounds > 0 && self.fit == Fit::Whole);
        if is_over { Step::End(self.fit) } else { Step::Snapshot }
    }

    pub fn begin_round(&mut self, snapshot: &Snapshot) {
        (self.rounds, self.fit) = (self.rounds + 1, Fit::Whole);
        self.wanted = snapshot.partitions().map(|(group, _, copy)| (group, copy)).collect();
    }

    /// Says whether this is the piece that was asked for. Another one changes nothing.
    #[must_use]
    pub fn add(&mut self, piece: &Piece) -> bool {
        let Some(&(group, PartitionCopy { owed_from, .. })) = self.wanted.front() else { return false };
        let end = self.ends.entry(group).or_default();
        if (piece.group, piece.from) != (group, *end) || piece.end() == *end {
            return false;
        }
        *end = piece.end();
        if piece.expired > 0 && owed_from.is_some_and(|owed| owed < piece.from + piece.expired) {
            self.fit = self.fit.max(Fit::Overtaken);
        }
        true
    }

    /// The partition of the piece that was asked for is gone.
    pub fn note_deletion(&mut self) {
        self.wanted.pop_front();
        self.fit = Fit::Deleted;
    }
}
