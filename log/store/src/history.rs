//! The term of every entry, kept as the last entry of each term. Terms rise strictly, and the last is the log's tip.

use serde::{Deserialize, Serialize};
use weirline_record::Offset;

use crate::Tip;
use crate::format::TERMS_IN_HEADER;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct History {
    earlier: Vec<Tip>,
    tip: Tip,
}

impl History {
    pub fn starting_at(tip: Tip) -> History {
        History { earlier: Vec::new(), tip }
    }

    pub fn tip(&self) -> Tip {
        self.tip
    }

    /// The last entry of the term that `index` lies in. `index` must not be below the log's start.
    pub fn end_of_term(&self, index: u64) -> Option<Tip> {
        if self.earlier.last().is_none_or(|last| index > last.index) {
            return (index <= self.tip.index).then_some(self.tip);
        }
        Some(self.earlier[self.earlier.partition_point(|end| end.index < index)])
    }

    pub fn term(&self, index: u64) -> Option<u64> {
        self.end_of_term(index).map(|end| end.term)
    }

    /// The place just before the entry at `index`, whose offset is `offset`.
    pub fn before(&self, index: u64, offset: Offset) -> Option<Tip> {
        let index = index.checked_sub(1)?;
        Some(Tip { index, term: self.term(index)?, offset })
    }

    pub fn extend(&mut self, tip: Tip) {
        if tip.term != self.tip.term {
            self.earlier.push(self.tip);
        }
        self.tip = tip;
    }

    pub fn truncate(&mut self, to: Tip) {
        self.earlier.truncate(self.earlier.partition_point(|end| end.index < to.index));
        self.tip = to;
    }

    pub fn forget_before(&mut self, index: u64) {
        self.earlier.retain(|end| end.index >= index);
    }

    /// What a write's header repeats.
    pub fn latest(&self) -> Vec<Tip> {
        let earlier = &self.earlier[self.earlier.len().saturating_sub(TERMS_IN_HEADER)..];
        earlier.iter().copied().chain([self.tip]).collect()
    }

    /// The last place that this history shares with another's `latest`, and the ends of terms that follow it there.
    /// Entries of one term come from one leader, so two logs that both hold the term agree up to the shorter's end.
    pub fn fork<'a>(&self, latest: &'a [Tip]) -> Option<(Tip, &'a [Tip])> {
        latest.iter().enumerate().rev().find_map(|(at, theirs)| {
            let ours = std::iter::once(&self.tip).chain(&self.earlier).find(|ours| ours.term == theirs.term)?;
            Some((if ours.index < theirs.index { *ours } else { *theirs }, &latest[at..]))
        })
    }
}
