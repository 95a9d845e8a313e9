//! One subscription's cursors within one group.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirline_record::{Epoch, Offset, PartitionId, SubscriberId};

use crate::{Cursor, CursorId, CursorWrite, DeadLettering, FilterErrors, LetterStep, Record, Refusal};

/// Events that were settled without going out. They stay counted when their subscriber is deleted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// Their `expirytime` had passed.
    pub expired: u64,
    /// Retention had dropped them.
    pub dropped: u64,
    pub filter_errors: FilterErrors,
}

impl Tally {
    pub fn add(&mut self, other: Tally) {
        self.expired += other.expired;
        self.dropped += other.dropped;
        self.filter_errors.count += other.filter_errors.count;
        self.filter_errors.last = other.filter_errors.last.or(self.filter_errors.last.take());
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscription {
    /// One that has never had a holder is not here.
    pub cursors: BTreeMap<(SubscriberId, PartitionId), Cursor>,
    pub tally: Tally,
    /// The number of the last replay or purge, and how many letters it took here.
    last_step: (u64, u64),
    /// The dead-letter log may have deleted its records below this.
    released: Offset,
    /// The stamp of the latest [`Copies`](crate::Copies).
    copied: (u64, u64),
}

impl Subscription {
    /// The records of the dead-letter log that its cursors point to.
    pub fn letter_records(&self) -> impl Iterator<Item = Range<Offset>> {
        self.cursors.values().flat_map(|cursor| cursor.letters.records())
    }

    /// All of it but the cursors.
    pub(crate) fn head(&self) -> Subscription {
        Subscription { cursors: BTreeMap::new(), tally: self.tally.clone(), ..*self }
    }

    pub(crate) fn write(&mut self, write: &CursorWrite) -> Option<Record> {
        let cursor = self.fenced(write.cursor, write.epoch)?;
        let (fresh, record) = (cursor.merge(write), cursor.record);
        let filter_errors = FilterErrors { count: write.filter_errors.count.min(fresh), ..write.filter_errors.clone() };
        self.tally.add(Tally { expired: write.expired.min(fresh), dropped: write.dropped.min(fresh), filter_errors });
        Some(record)
    }

    pub(crate) fn dead_letter(&mut self, lettering: &DeadLettering) -> Result<u64, Refusal> {
        let is_released = lettering.stored_at < self.released;
        match self.fenced(lettering.cursor, lettering.epoch).ok_or(Refusal::OldEpoch)? {
            _ if is_released => Err(Refusal::Released),
            cursor if !cursor.letters.has_room_for(lettering.lane) => Err(Refusal::TooManyDeadLetters),
            cursor => Ok(cursor.dead_letter(lettering)),
        }
    }

    pub(crate) fn take_letters(&mut self, step @ LetterStep { number, selection, .. }: &LetterStep) -> u64 {
        if *number > self.last_step.0 {
            let chosen = self.cursors.iter_mut().filter(|((subscriber, partition), _)| {
                selection.subscriber.is_none_or(|id| id == *subscriber)
                    && selection.partition.is_none_or(|id| id == *partition)
            });
            let counts = chosen.map(|(_, cursor)| cursor.take_letters(step));
            self.last_step = (*number, counts.sum());
        }
        self.last_step.1
    }

    pub(crate) fn follow(&mut self, id: CursorId, copy: Cursor, stamp: (u64, u64)) {
        let place = (id.key.subscriber, id.partition);
        let is_current = self.cursors.get(&place).is_none_or(|own| own.tenure.epoch <= copy.tenure.epoch);
        if is_current && stamp >= self.copied && copy.letters.records().all(|it| it.start >= self.released) {
            self.copied = stamp;
            self.cursors.insert(place, copy);
        }
    }

    pub(crate) fn release_letters(&mut self, below: Offset) -> Offset {
        self.released = self.letter_records().map(|records| records.start).fold(below, Offset::min).max(self.released);
        self.released
    }

    fn fenced(&mut self, id: CursorId, epoch: Epoch) -> Option<&mut Cursor> {
        self.cursors.get_mut(&(id.key.subscriber, id.partition)).filter(|cursor| cursor.accepts(epoch))
    }
}
