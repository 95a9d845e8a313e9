//! Appending and group commit. One synced write is in flight at a time, and the next fills meanwhile.
//!
//! Every write starts on a fresh block, so a block that holds acknowledged data is never written again.

use std::rc::Rc;

use super::{Log, State};
use crate::format::BLOCK;
use crate::pending::{FinishedWrite, MAX_WRITE_BYTES, PendingWrite};
use crate::{DiskFile, Entry, HardState, MAX_ENTRY_BYTES, Tip, WriteError};

impl State {
    /// The place that `entry` follows, if it may.
    fn place_for(&self, entry: &Entry) -> Result<Tip, String> {
        let (base, tip, Entry { index, term, offset, .. }) = (self.catalog.base(), self.history.tip(), entry);
        if entry.data.len() > MAX_ENTRY_BYTES {
            return Err(format!("entry {index} has {} bytes, and the limit is {MAX_ENTRY_BYTES}", entry.data.len()));
        }
        let Some(before) = self.history.before(*index, *offset).filter(|_| *index > base.index) else {
            return Err(format!(
                "entry {index} is outside the log, which takes {} to {}",
                base.index + 1,
                tip.index + 1
            ));
        };
        if *term < before.term {
            return Err(format!("entry {index} has term {term}, after one of term {}", before.term));
        }
        // Offsets are in memory only for the end of each term, which is where a real truncation almost always cuts.
        let end = self.history.end_of_term(before.index).unwrap_or(tip);
        let fits =
            if end.index == before.index { *offset == end.offset } else { (base.offset..=end.offset).contains(offset) };
        if !fits {
            return Err(format!("entry {index} has offset {offset}, which does not follow the entry before it"));
        }
        Ok(before)
    }

    /// The hard state for the next write. Its commit index must not cover entries that only a later write holds.
    fn hard_state_for_next_write(&self) -> HardState {
        let commit = match self.pending.len() {
            1 => self.hard_state.commit.min(self.history.tip().index),
            _ => self.catalog.hard_state.commit,
        };
        HardState { commit, ..self.hard_state }
    }
}

impl Log {
    /// Adds an entry, in memory. If its index is already taken, it replaces that entry and all after it.
    ///
    /// What waits for a flush is bounded by the caller, whose memory budget covers the publishes in flight.
    pub fn append(&self, entry: &Entry) -> Result<(), WriteError> {
        let (state, pool) = (&mut *self.state_mut(), &self.0.options.pool);
        state.check()?;
        let before = state.place_for(entry).map_err(WriteError::Invalid)?;
        if before.index < state.history.tip().index {
            state.history.truncate(before);
            state.unsynced.truncate(state.unsynced.partition_point(|(_, kept)| kept.index < entry.index));
        }
        state.history.extend(entry.tip());
        state.queued_mark += 1;
        state.unsynced.push_back((state.queued_mark, entry.clone()));
        let limit_bytes = MAX_WRITE_BYTES.min(self.0.options.segment_bytes / 2).max(BLOCK);
        if !state.pending.back().is_some_and(|(_, write)| write.takes(entry, limit_bytes)) {
            state.pending.push_back((0, PendingWrite::new(pool)));
        }
        let (mark, write) = state.pending.back_mut().expect("one was just added");
        *mark = state.queued_mark;
        write.push(pool, entry);
        Ok(())
    }

    /// Sets the hard state, in memory. A change of the commit index alone causes no write: it goes with the next one.
    pub fn set_hard_state(&self, hard_state: HardState) {
        let state = &mut *self.state_mut();
        let old = std::mem::replace(&mut state.hard_state, hard_state);
        if (old.term, old.vote) != (hard_state.term, hard_state.vote) {
            state.queued_mark += 1;
            match state.pending.back_mut() {
                Some((mark, _)) => *mark = state.queued_mark,
                None => state.pending.push_back((state.queued_mark, PendingWrite::new(&self.0.options.pool))),
            }
        }
    }

    pub fn needs_flush(&self) -> bool {
        self.synced_mark() < self.queued_mark()
    }

    /// Makes durable everything that was appended or set before it was first polled.
    pub async fn flush(&self) -> Result<(), WriteError> {
        let mark = self.queued_mark();
        let _writing = self.0.writing.lock().await;
        self.write_through(mark).await
    }

    /// Needs the `writing` lock.
    pub(super) async fn write_through(&self, mark: u64) -> Result<(), WriteError> {
        if self.state().in_flight_bytes.is_some() {
            return Err(self.poison("a write was abandoned before it ended"));
        }
        self.state().check()?;
        while self.synced_mark() < mark {
            let file = self.make_room_for_next_write().await?;
            self.write_next(file).await?;
        }
        Ok(())
    }

    async fn write_next(&self, file: Rc<dyn DiskFile>) -> Result<(), WriteError> {
        let pool = &self.0.options.pool;
        let (mark, FinishedWrite { buffers, header, records }) = {
            let state = &mut *self.state_mut();
            let hard_state = state.hard_state_for_next_write();
            let (mark, write) = state.pending.pop_front().expect("an unsynced mark is in a pending write");
            state.in_flight_bytes = Some(write.bytes());
            (mark, write.finish(pool, &state.catalog, hard_state))
        };
        let (buffers, result) = file.write_synced(header.synced_bytes, buffers).await;
        pool.give(buffers);
        self.synced(result)?;
        let state = &mut *self.state_mut();
        state.recent_bytes += state.in_flight_bytes.take().unwrap_or(0);
        let HardState { term, vote, .. } = state.catalog.hard_state;
        state.catalog.apply(&header, &records);
        // Only the last write can be cut, so a new term or vote counts as durable once a second write has repeated it.
        if (term, vote) == (header.hard_state.term, header.hard_state.vote) {
            state.synced_mark = mark;
        } else if state.pending.is_empty() {
            state.pending.push_back((mark, PendingWrite::new(pool)));
        }
        state.unsynced.drain(..state.unsynced.partition_point(|(entry_mark, _)| *entry_mark <= mark));
        if state.unsynced.is_empty() {
            state.unsynced.shrink_to(16);
        }
        Ok(())
    }
}
