//! What has been appended and is not yet synced. It lies over the catalog, and hides whatever it replaces.
//!
//! Changes are counted by marks. Nothing here waits or touches the disk.

use std::collections::VecDeque;

use super::Options;
use crate::catalog::Catalog;
use crate::format::BLOCK;
use crate::history::History;
use crate::pending::{FinishedWrite, MAX_WRITE_BYTES, PendingWrite};
use crate::{Entry, HardState, LogPosition, MAX_ENTRY_BYTES};

pub(super) struct WriteQueue {
    aligns: bool,
    /// A write takes no further entry that would bring it over this size.
    write_bytes: u64,
    /// The terms and the hard state, with what is not yet synced.
    history: History,
    hard_state: HardState,
    /// The log's last entries, each with the mark that makes it durable.
    unsynced: VecDeque<(u64, Entry)>,
    /// The writes that have not started, each with the last mark in it.
    pending: VecDeque<(u64, PendingWrite)>,
    queued_mark: u64,
    synced_mark: u64,
    /// The size of the write in progress. Left over only if its future was dropped.
    in_flight_bytes: Option<u64>,
}

impl WriteQueue {
    pub fn over(catalog: &Catalog, options: &Options) -> WriteQueue {
        WriteQueue {
            aligns: options.aligns_large_entries,
            write_bytes: MAX_WRITE_BYTES.min(options.segment_bytes / 2).max(BLOCK),
            history: catalog.history.clone(),
            hard_state: catalog.hard_state,
            unsynced: VecDeque::new(),
            pending: VecDeque::new(),
            queued_mark: 0,
            synced_mark: 0,
            in_flight_bytes: None,
        }
    }

    pub fn end(&self) -> LogPosition {
        self.history.end()
    }

    /// `index` must not be below the log's start.
    pub fn term(&self, index: u64) -> Option<u64> {
        self.history.term(index)
    }

    pub fn hard_state(&self) -> HardState {
        self.hard_state
    }

    pub fn queued_mark(&self) -> u64 {
        self.queued_mark
    }

    pub fn synced_mark(&self) -> u64 {
        self.synced_mark
    }

    pub fn synced_index(&self) -> u64 {
        self.unsynced.front().map_or(self.history.end().index, |(_, first)| first.index - 1)
    }

    pub fn synced_end(&self) -> LogPosition {
        let first = self.unsynced.front().and_then(|(_, first)| self.history.before(first.index, first.offset));
        first.unwrap_or(self.history.end())
    }

    pub fn unsynced(&self) -> impl Iterator<Item = &Entry> {
        self.unsynced_from(|_| false)
    }

    /// The unsynced entries, without the first ones for which `is_before` holds.
    pub fn unsynced_from<F: Fn(&Entry) -> bool>(&self, is_before: F) -> impl Iterator<Item = &Entry> + use<'_, F> {
        self.unsynced.range(self.unsynced.partition_point(|(_, entry)| is_before(entry))..).map(|(_, entry)| entry)
    }

    /// What the write in progress and those after it will add to the segments.
    pub fn unwritten_bytes(&self) -> u64 {
        self.in_flight_bytes.unwrap_or(0) + self.pending.iter().map(|(_, write)| write.bytes()).sum::<u64>()
    }

    pub fn next_write_bytes(&self) -> u64 {
        self.pending.front().map_or(0, |(_, write)| write.bytes())
    }

    pub fn has_write_in_flight(&self) -> bool {
        self.in_flight_bytes.is_some()
    }

    /// Adds `entry` to a log that starts after `base`, or says why it does not fit.
    pub fn append(&mut self, entry: &Entry, base: LogPosition) -> Result<(), String> {
        let before = self.place_for(entry, base)?;
        if before.index < self.history.end().index {
            self.history.truncate(before);
            self.unsynced.truncate(self.unsynced.partition_point(|(_, kept)| kept.index < entry.index));
        }
        self.history.extend(entry.end());
        self.queued_mark += 1;
        self.unsynced.push_back((self.queued_mark, entry.clone()));
        if !self.pending.back().is_some_and(|(_, write)| write.takes(entry, self.write_bytes)) {
            self.pending.push_back((0, PendingWrite::new(self.aligns)));
        }
        let (mark, write) = self.pending.back_mut().expect("one was just added");
        *mark = self.queued_mark;
        write.push(entry);
        Ok(())
    }

    /// The place that `entry` follows, if it may.
    fn place_for(&self, entry: &Entry, base: LogPosition) -> Result<LogPosition, String> {
        let (end, Entry { index, term, offset, .. }) = (self.history.end(), entry);
        if entry.data.len() > MAX_ENTRY_BYTES {
            return Err(format!("entry {index} has {} bytes, and the limit is {MAX_ENTRY_BYTES}", entry.data.len()));
        }
        let Some(before) = self.history.before(*index, *offset).filter(|_| *index > base.index) else {
            return Err(format!(
                "entry {index} is outside the log, which takes {} to {}",
                base.index + 1,
                end.index + 1
            ));
        };
        if *term < before.term {
            return Err(format!("entry {index} has term {term}, after one of term {}", before.term));
        }
        // Offsets are in memory only for the end of each term, which is where a real truncation almost always cuts.
        let term_end = self.history.end_of_term(before.index).unwrap_or(end);
        let fits = if term_end.index == before.index {
            *offset == term_end.offset
        } else {
            (base.offset..=term_end.offset).contains(offset)
        };
        if !fits {
            return Err(format!("entry {index} has offset {offset}, which does not follow the entry before it"));
        }
        Ok(before)
    }

    pub fn set_hard_state(&mut self, hard_state: HardState) {
        let old = std::mem::replace(&mut self.hard_state, hard_state);
        if (old.term, old.vote) != (hard_state.term, hard_state.vote) {
            self.queued_mark += 1;
            match self.pending.back_mut() {
                Some((mark, _)) => *mark = self.queued_mark,
                None => self.pending.push_back((self.queued_mark, PendingWrite::new(self.aligns))),
            }
        }
    }

    /// The hard state with a commit index that covers no entry after `index`.
    pub fn hard_state_through(&self, index: u64) -> HardState {
        HardState { commit: self.hard_state.commit.min(index), ..self.hard_state }
    }

    /// The hard state, unless it may depend on a write that has not started.
    pub fn written_hard_state(&self) -> Option<HardState> {
        self.pending.is_empty().then(|| self.hard_state_through(self.history.end().index))
    }

    /// Seals the next write for the end of the open segment, and returns it with its last mark.
    pub fn start_write(&mut self, catalog: &Catalog) -> (u64, FinishedWrite) {
        let (mark, write) = self.pending.pop_front().expect("an unsynced mark is in a pending write");
        // Its commit index must not cover entries that only a later write holds.
        let hard_state =
            self.written_hard_state().unwrap_or(HardState { commit: catalog.hard_state.commit, ..self.hard_state });
        self.in_flight_bytes = Some(write.bytes());
        (mark, write.finish(catalog, hard_state))
    }

    /// The write that ends with `mark` is synced. Returns its size.
    pub fn finish_write(&mut self, mark: u64, changed_vote: bool) -> u64 {
        // Only the last write can be cut, so a new term or vote counts as durable once a second write has repeated it.
        if !changed_vote {
            self.synced_mark = mark;
        } else if self.pending.is_empty() {
            self.pending.push_back((mark, PendingWrite::new(self.aligns)));
        }
        self.unsynced.drain(..self.unsynced.partition_point(|(entry_mark, _)| *entry_mark <= mark));
        if self.unsynced.is_empty() {
            self.unsynced.shrink_to(16);
        }
        self.in_flight_bytes.take().unwrap_or(0)
    }

    /// Drops everything: the log now starts after `start`, and `stored` is durable.
    pub fn reset(&mut self, start: LogPosition, stored: HardState) {
        self.history = History::starting_at(start);
        self.unsynced.clear();
        self.pending.clear();
        self.synced_mark = self.queued_mark;
        // A term or a vote that was set meanwhile still has to be written.
        let latest = std::mem::replace(&mut self.hard_state, stored);
        self.set_hard_state(latest);
    }

    pub fn forget_before(&mut self, index: u64) {
        self.history.forget_before(index);
    }
}
