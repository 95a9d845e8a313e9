//! The filters that a subscription or a subscriber had before, so that a trace can ask those that judged an event.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// Past either limit the oldest are forgotten.
const KEPT: usize = 100;
const KEPT_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PastFilters {
    edits: u32,
    /// The latest first.
    texts: VecDeque<String>,
}

impl PastFilters {
    /// The number of the present filters. The first have 0.
    pub fn edition(&self) -> u32 {
        self.edits
    }

    /// The filters of `edition`, if they are kept.
    pub fn get<'a>(&'a self, edition: u32, present: &'a str) -> Option<&'a str> {
        match self.edits.checked_sub(edition)? {
            0 => Some(present),
            age => self.texts.get(age as usize - 1).map(String::as_str),
        }
    }

    /// Says that `old` is being replaced by `new`.
    pub(super) fn note_edit(&mut self, old: &str, new: &str) {
        if old != new {
            self.edits = self.edits.wrapping_add(1);
            self.texts.push_front(old.to_owned());
            while self.texts.len() > KEPT || self.texts.iter().map(String::len).sum::<usize>() > KEPT_BYTES {
                self.texts.pop_back();
            }
        }
    }
}
