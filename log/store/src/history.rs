//! The term of every entry, kept as the last entry of each term. Terms rise strictly, and the last is the log's end.

use serde::{Deserialize, Serialize};
use weirline_record::Offset;

use crate::LogPosition;
use crate::format::TERMS_IN_HEADER;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct History {
    earlier: Vec<LogPosition>,
    end: LogPosition,
}

impl History {
    pub fn starting_at(end: LogPosition) -> History {
        History { earlier: Vec::new(), end }
    }

    pub fn end(&self) -> LogPosition {
        self.end
    }

    /// The last entry of the term that `index` lies in. `index` must not be below the log's start.
    pub fn end_of_term(&self, index: u64) -> Option<LogPosition> {
        if self.earlier.last().is_none_or(|last| index > last.index) {
            return (index <= self.end.index).then_some(self.end);
        }
        Some(self.earlier[self.earlier.partition_point(|end| end.index < index)])
    }

    pub fn term(&self, index: u64) -> Option<u64> {
        self.end_of_term(index).map(|end| end.term)
    }

    /// The place just before the entry at `index`, whose offset is `offset`.
    pub fn before(&self, index: u64, offset: Offset) -> Option<LogPosition> {
        let index = index.checked_sub(1)?;
        Some(LogPosition { index, term: self.term(index)?, offset })
    }

    pub fn extend(&mut self, end: LogPosition) {
        if end.term != self.end.term {
            self.earlier.push(self.end);
        }
        self.end = end;
    }

    pub fn truncate(&mut self, to: LogPosition) {
        self.earlier.truncate(self.earlier.partition_point(|end| end.index < to.index));
        self.end = to;
    }

    pub fn forget_before(&mut self, index: u64) {
        self.earlier.retain(|end| end.index >= index);
    }

    /// What a write's header repeats.
    pub fn latest(&self) -> Vec<LogPosition> {
        let earlier = &self.earlier[self.earlier.len().saturating_sub(TERMS_IN_HEADER)..];
        earlier.iter().copied().chain([self.end]).collect()
    }

    /// The last place that this history shares with another's `latest`, and the ends of terms that follow it there.
    /// Entries of one term come from one leader, so two logs that both hold the term agree up to the shorter's end.
    pub fn fork<'a>(&self, latest: &'a [LogPosition]) -> Option<(LogPosition, &'a [LogPosition])> {
        latest.iter().enumerate().rev().find_map(|(at, theirs)| {
            let ours = std::iter::once(&self.end).chain(&self.earlier).find(|ours| ours.term == theirs.term)?;
            Some((if ours.index < theirs.index { *ours } else { *theirs }, &latest[at..]))
        })
    }
}
