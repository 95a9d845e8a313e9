//! What is in no segment yet: the *backlog*, which a journal has synced, and after it what is not synced at all. It lies
//! over the catalog, and hides whatever it replaces.
//!
//! Changes are counted by marks. Nothing here waits or touches the disk.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Options;
use crate::catalog::Catalog;
use crate::format::BLOCK;
use crate::history::History;
use crate::journal::{Commit, MAX_COMMIT_BYTES};
use crate::pending::{FinishedWrite, MAX_WRITE_BYTES, PendingWrite};
use crate::{Entry, HardState, LogPosition, MAX_ENTRY_BYTES};

/// A backlog goes to the segment at this size, of which a write's header and padding are then about 2%.
const MAX_BACKLOG_BYTES: u64 = 128 << 10;

pub(super) struct WriteQueue {
    aligns: bool,
    /// A write takes no further entry that would bring it over this size.
    write_bytes: u64,
    /// The terms and the hard state, with what is not yet synced.
    history: History,
    hard_state: HardState,
    /// It continues the catalog's entries, and always fits what the open segment has allocated.
    backlog: PendingWrite,
    /// The commit index that was journaled with it.
    backlog_commit: u64,
    /// No event in it is newer.
    backlog_newest_ms: u64,
    /// The write that the journal has in progress, with its last mark and its commit index.
    journaling: Option<(u64, PendingWrite, u64)>,
    /// The last write had a new term or vote, which the next one must repeat in the segment.
    repeats_vote: bool,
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
            backlog: PendingWrite::new(options.aligns_large_entries),
            backlog_commit: 0,
            backlog_newest_ms: 0,
            journaling: None,
            repeats_vote: false,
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

    pub fn backlog(&self) -> &[Entry] {
        self.backlog.entries()
    }

    pub fn backlog_newest_ms(&self) -> u64 {
        self.backlog_newest_ms
    }

    /// What the backlog would take in a write of its own.
    pub fn backlog_bytes(&self) -> u64 {
        if self.backlog().is_empty() { 0 } else { self.backlog.bytes() }
    }

    /// Where the entries that must be read from memory begin.
    pub fn written_end(&self, catalog: &Catalog) -> LogPosition {
        std::cmp::min_by_key(self.synced_end(), catalog.history.end(), |end| end.index)
    }

    /// The entries after [`WriteQueue::written_end`], without the first ones for which `is_before` holds.
    pub fn unwritten_from<F: Fn(&Entry) -> bool>(&self, is_before: F) -> impl Iterator<Item = &Entry> + use<'_, F> {
        let (backlog, synced_index) = (self.backlog(), self.synced_index());
        let journaled =
            backlog[backlog.partition_point(&is_before)..].iter().take_while(move |it| it.index <= synced_index);
        let unsynced = self.unsynced.range(self.unsynced.partition_point(|(_, entry)| is_before(entry))..);
        journaled.chain(unsynced.map(|(_, entry)| entry))
    }

    /// What the write in progress and those after it will add to the segments.
    pub fn unwritten_bytes(&self) -> u64 {
        self.backlog_bytes()
            + self.in_flight_bytes.unwrap_or(0)
            + self.pending.iter().map(|(_, write)| write.bytes()).sum::<u64>()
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
        write.push(entry.clone());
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

    /// The next write's size, if it is small, and only adds entries to what is durable.
    pub fn commit_bytes(&self, catalog: &Catalog) -> Option<usize> {
        let (_, write) = self.pending.front().filter(|_| self.pending.len() == 1 && !self.has_write_in_flight())?;
        let has_same_vote =
            (self.hard_state.term, self.hard_state.vote) == (catalog.hard_state.term, catalog.hard_state.vote);
        let is_small = write.content_bytes() <= MAX_COMMIT_BYTES
            && (self.backlog.content_bytes() + write.content_bytes()) as u64 <= MAX_BACKLOG_BYTES.min(self.write_bytes);
        let only_adds =
            || write.entries().iter().zip(self.durable_end(catalog).index + 1..).all(|(it, index)| it.index == index);
        (has_same_vote && !self.repeats_vote && is_small && only_adds()).then_some(write.content_bytes())
    }

    pub fn next_write_has_data(&self) -> bool {
        self.pending.front().is_some_and(|(_, write)| write.entries().iter().any(|entry| !entry.data.is_empty()))
    }

    fn durable_end(&self, catalog: &Catalog) -> LogPosition {
        self.backlog().last().map_or(catalog.history.end(), Entry::end)
    }

    /// Hands the next write to the journal. It must have passed [`WriteQueue::commit_bytes`].
    pub fn start_commit(&mut self, catalog: &Catalog) -> Commit {
        let (mark, write) = self.pending.pop_front().expect("a commit is a pending write");
        let commit_index = self.hard_state_through(self.end().index).commit;
        let commit = Commit { before: self.durable_end(catalog), commit_index, entries: write.entries().to_vec() };
        self.in_flight_bytes = Some(write.bytes());
        self.journaling = Some((mark, write, commit_index));
        commit
    }

    /// If the journal has failed, the write is the next one again.
    pub fn finish_commit(&mut self, is_synced: bool) {
        let Some((mark, write, commit_index)) = self.journaling.take() else { return };
        self.in_flight_bytes = None;
        if !is_synced {
            return self.pending.push_front((mark, write));
        }
        // A copy, since the data may be a small part of a large buffer, which the backlog would keep for long.
        for entry in write.entries() {
            if entry.events > 0 {
                self.backlog_newest_ms = self.backlog_newest_ms.max(entry.timestamp_ms);
            }
            self.backlog.push(Entry { data: Bytes::copy_from_slice(&entry.data), ..entry.clone() });
        }
        (self.synced_mark, self.backlog_commit) = (mark, commit_index);
        self.forget_unsynced(mark);
    }

    fn durable_commit(&self, catalog: &Catalog) -> u64 {
        catalog.hard_state.commit.max(self.backlog_commit)
    }

    /// Seals the backlog alone for the end of the open segment.
    pub fn start_backlog_write(&mut self, catalog: &Catalog) -> FinishedWrite {
        self.in_flight_bytes = Some(0);
        self.backlog.finish(catalog, HardState { commit: self.durable_commit(catalog), ..catalog.hard_state })
    }

    /// Seals the backlog and the next write for the end of the open segment, and returns that with its last mark.
    pub fn start_write(&mut self, catalog: &Catalog) -> (u64, FinishedWrite) {
        let (mark, mut write) = self.pending.pop_front().expect("an unsynced mark is in a pending write");
        // Its commit index must not cover entries that only a later write holds.
        let hard_state =
            self.written_hard_state().unwrap_or(HardState { commit: self.durable_commit(catalog), ..self.hard_state });
        self.in_flight_bytes = Some(write.bytes());
        if !self.backlog().is_empty() {
            let next = std::mem::replace(&mut write, self.backlog.clone());
            next.entries().iter().for_each(|entry| write.push(entry.clone()));
        }
        (mark, write.finish(catalog, hard_state))
    }

    /// The write in progress is synced. It ended with `mark`, unless it was the backlog alone.
    pub fn finish_write(&mut self, mark: Option<u64>, changed_vote: bool) {
        self.in_flight_bytes = None;
        self.forget_backlog();
        let Some(mark) = mark else { return };
        // Only the last write can be cut, so a new term or vote counts as durable once a second write has repeated it.
        self.repeats_vote = changed_vote;
        if !changed_vote {
            self.synced_mark = mark;
        } else if self.pending.is_empty() {
            self.pending.push_back((mark, PendingWrite::new(self.aligns)));
        }
        self.forget_unsynced(mark);
    }

    fn forget_backlog(&mut self) {
        (self.backlog, self.backlog_commit, self.backlog_newest_ms) = (PendingWrite::new(self.aligns), 0, 0);
    }

    fn forget_unsynced(&mut self, through_mark: u64) {
        self.unsynced.drain(..self.unsynced.partition_point(|(mark, _)| *mark <= through_mark));
        if self.unsynced.is_empty() {
            self.unsynced.shrink_to(16);
        }
    }

    /// Drops everything: the log now starts after `start`, and `stored` is durable.
    pub fn reset(&mut self, start: LogPosition, stored: HardState) {
        self.history = History::starting_at(start);
        self.forget_backlog();
        self.repeats_vote = false;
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
