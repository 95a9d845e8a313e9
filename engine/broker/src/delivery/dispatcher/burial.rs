//! Dead-lettering, in steps: read the events, append them to the dead-letter log, record the pointers.
//!
//! Only the last step settles anything. Stopping after any other leaves the deliveries as they were, and at worst a
//! copy in the log that nothing points to.

use std::time::Duration;

use weirline_control::delivery::{Command, Cursor, CursorId, Lane, Letter};
use weirline_record::{Batch, BatchBuilder, Epoch, Offset, ProducerId};

use super::spans::Phase;
use super::{Dispatcher, Now, Page, TrackId, next_after};
use crate::delivery::DeliveryRange;

const BATCH_EVENTS: usize = 1_024;
const BATCH_BYTES: usize = 1 << 20;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// One batch of dead letters in the making. A dispatcher has one at a time.
#[derive(Clone, Debug)]
pub struct Burial {
    pub cursor: CursorId,
    pub lane: Lane,
    pub epoch: Epoch,
    /// Where to read the events from.
    pub from: u64,
    /// An earlier one has failed in this epoch, and may have committed all the same.
    pub follows_failure: bool,
    letters: Vec<Letter>,
}

impl Burial {
    /// The command to propose once the batch is durable at `stored_at` of the dead-letter log.
    pub fn command(&self, stored_at: Offset, time_ms: u64) -> Command {
        let (cursor, epoch, lane) = (self.cursor, self.epoch, self.lane);
        Command::Bury { cursor, epoch, lane, letters: self.letters.clone(), stored_at, time_ms }
    }

    fn track(&self) -> TrackId {
        (self.cursor.partition, self.lane)
    }
}

impl Dispatcher {
    /// Starts a burial, if one is needed. The caller must end it with [`Dispatcher::end_burial`].
    pub fn poll_burial(&mut self) -> Option<Burial> {
        let id = next_after(&self.tracks.index().exhausted, self.last_buried).filter(|_| !self.burying)?;
        (self.burying, self.last_buried) = (true, Some(id));
        let track = &self.tracks[id];
        let from = track.spans.first_exhausted()?;
        let (cursor, lane, epoch, follows_failure) = (track.cursor, track.lane, track.epoch, track.has_failed_burial);
        Some(Burial { cursor, lane, epoch, from, follows_failure, letters: Vec::new() })
    }

    /// Whether an event of `range` is out of attempts, and its dead letter is expected soon.
    pub fn is_burying(&self, range: &DeliveryRange) -> bool {
        let Some((lane, positions)) = range.positions() else { return false };
        self.tracks.get((range.cursor.partition, lane)).is_some_and(|track| {
            let mut spans = track.spans.map().within(positions);
            track.bury_at.is_none() && spans.any(|(_, span)| matches!(span.phase, Phase::Exhausted(_)))
        })
    }

    /// Retires the letters that the metadata has recorded unheard. Retention may have taken their events since, and
    /// that is no gap.
    pub fn adopt_recorded_letters(&mut self, burial: &Burial, stored: &Cursor) {
        self.tracks.update_at(burial.track(), stored.epoch, |track, _| {
            for settled in stored.progress(burial.lane).settled.ranges() {
                for (range, span) in track.spans.copy(settled) {
                    if let Phase::Exhausted(_) = span.phase {
                        track.retire(range);
                    }
                }
            }
        });
    }

    /// The untouched events to append, out of the page read at `burial.from`. `None` if none needs it any more.
    pub fn burial_batch(&mut self, burial: &mut Burial, page: Page) -> Option<Batch> {
        self.tracks.update_at(burial.track(), burial.epoch, |track, _| {
            track.note_page(burial.from, &page);
            // An event that is gone cannot be kept. As a due one it is reported in a gap.
            for lost in track.gone.ranges().collect::<Vec<_>>() {
                for (range, span) in track.spans.copy(lost) {
                    if let Phase::Exhausted(_) = span.phase {
                        track.spans.set(range, span.with(Phase::Due));
                    }
                }
            }
            let mut batch = BatchBuilder::new();
            let events = page.pieces.iter().flat_map(|piece| piece.events.iter().zip(piece.position..));
            for (event, position) in events {
                let Some((_, span)) = track.spans.map().get(position) else { continue };
                let Phase::Exhausted(reason) = &span.phase else { continue };
                let full = burial.letters.len() == BATCH_EVENTS || batch.len() + event.encoded().len() > BATCH_BYTES;
                if full && !batch.is_empty() {
                    break;
                }
                batch.push(event);
                burial.letters.push(Letter { position, attempts: span.history.failures, reason: reason.clone() });
            }
            #[cfg(feature = "planted-faults")]
            if weirline_control::delivery::planted::RETIRE_BEFORE_DEAD_LETTER.get() {
                burial.letters.iter().for_each(|letter| track.retire(letter.position..letter.position + 1));
            }
            (!batch.is_empty()).then(|| batch.finish(ProducerId(0), 0))
        })?
    }

    /// `done` says that the pointers are durable, or that there was nothing to write.
    pub fn end_burial(&mut self, burial: &Burial, done: bool, now: Now) {
        self.burying = false;
        self.tracks.update_at(burial.track(), burial.epoch, |track, _| {
            if done {
                burial.letters.iter().for_each(|letter| track.retire(letter.position..letter.position + 1));
            } else {
                (track.bury_at, track.has_failed_burial) = (Some(now.monotonic + RETRY_DELAY), true);
            }
        });
    }
}
