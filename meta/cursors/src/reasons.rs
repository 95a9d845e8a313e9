//! Why events that are still being retried have failed. Only people read it, so it is kept as far as there is room.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::RangeMap;

/// Neighbours that failed alike count as one. Further failures keep no reason until some of these are settled.
pub const REASONS_PER_LANE: usize = 1_000;

/// Each with the number of attempts that had failed by then.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reasons(RangeMap<(u32, Arc<str>)>);

impl Reasons {
    pub fn note(&mut self, positions: Range<u64>, attempts: u32, reason: &Arc<str>) {
        self.forget(positions.clone());
        if self.0.len() < REASONS_PER_LANE {
            self.0.set(positions, (attempts, reason.clone()));
        }
    }

    /// That of an earlier attempt is not given.
    pub fn of(&self, position: u64, attempts: u32) -> Option<&Arc<str>> {
        self.0.get(position).filter(|(_, noted)| noted.0 == attempts).map(|(_, (_, reason))| reason)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Range<u64>, u32, &Arc<str>)> {
        self.0.iter().map(|(positions, (attempts, reason))| (positions, *attempts, reason))
    }

    pub(crate) fn forget(&mut self, positions: Range<u64>) {
        if !self.0.is_empty() {
            self.0.remove(positions);
        }
    }
}
