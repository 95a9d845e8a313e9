//! Dead-lettering, in steps: read the events, append their records to the dead-letter log, record the pointers.
//!
//! Only the last step settles anything. Stopping after any other leaves the deliveries as they were, and at worst a
//! record in the log that nothing points to.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_cursors::{Cursor, CursorId, DeadLettering, Lane, RangeSet};
use weirline_record::{Epoch, Event, Events, KafkaFields, Offset};

use super::spans::{Phase, Span};
use super::track::Track;
use super::{Now, Page, TrackId};

const BATCH_EVENTS: usize = 1_024;
const BATCH_BYTES: u64 = 1 << 20;
/// About what a record has besides the event, its id and the reason.
const RECORD_BYTES: usize = 64;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// An event that has used up its attempts.
#[derive(Clone, Debug)]
pub struct Letter {
    /// In its own partition.
    pub offset: Offset,
    pub attempts: u32,
    pub reason: Arc<str>,
    pub event: Event,
    pub kafka: Option<KafkaRecord>,
}

/// What an event that came as a Kafka record has besides, which an [`Event`] has no place for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KafkaRecord {
    timestamp_ms: i64,
    key: Option<Vec<u8>>,
    headers: Vec<u8>,
}

impl KafkaRecord {
    fn of(KafkaFields { timestamp_ms, key, headers }: KafkaFields<'_>) -> KafkaRecord {
        KafkaRecord { timestamp_ms, key: key.map(<[u8]>::to_vec), headers: headers.to_vec() }
    }

    pub fn fields(&self) -> KafkaFields<'_> {
        KafkaFields { timestamp_ms: self.timestamp_ms, key: self.key.as_deref(), headers: &self.headers }
    }

    pub fn bytes(&self) -> usize {
        self.key.as_ref().map_or(0, Vec::len) + self.headers.len()
    }
}

impl Letter {
    /// About the size of its record.
    pub fn stored_bytes(&self) -> u64 {
        let kafka = self.kafka.as_ref().map_or(0, KafkaRecord::bytes);
        (self.event.bytes().len() + kafka + self.event.view().id().len() + self.reason.len() + RECORD_BYTES) as u64
    }
}

/// One batch of dead letters in the making. A dispatcher has one at a time.
#[derive(Clone, Debug)]
pub struct Lettering {
    pub cursor: CursorId,
    pub lane: Lane,
    pub epoch: Epoch,
    /// Where to read the events from.
    pub from: u64,
    /// An earlier one has failed in this epoch, and may have committed all the same.
    pub follows_failure: bool,
    positions: RangeSet,
}

impl Lettering {
    pub(super) fn of(track: &Track) -> Option<Lettering> {
        let (from, follows_failure) = (track.spans.first_exhausted()?, track.has_failed_lettering);
        let Track { cursor, lane, epoch, .. } = *track;
        Some(Lettering { cursor, lane, epoch, from, follows_failure, positions: RangeSet::default() })
    }

    /// Of the letters that have been chosen.
    pub fn positions(&self) -> impl Iterator<Item = Range<u64>> {
        self.positions.ranges()
    }

    /// What to commit once the records are durable from `stored_at` of the dead-letter log on.
    pub fn stored_at(&self, stored_at: Offset) -> DeadLettering {
        let Lettering { cursor, epoch, lane, .. } = *self;
        DeadLettering { cursor, epoch, lane, positions: self.positions().collect(), stored_at }
    }

    pub(super) fn track(&self) -> TrackId {
        (self.cursor.partition, self.lane)
    }

    pub(super) fn adopt(&self, track: &mut Track, stored: &Cursor) {
        for settled in stored.progress(self.lane).settled.ranges() {
            for (range, span) in track.spans.copy(settled) {
                if let Phase::Exhausted(_) = span.phase {
                    track.retire(range);
                }
            }
        }
    }

    pub(super) fn choose(&mut self, track: &mut Track, page: &Page, max_bytes: u64) -> Vec<Letter> {
        track.note_page(self.from, page);
        // An event that is gone cannot be kept. As a due one it is reported in a gap.
        for lost in track.gone.ranges().collect::<Vec<_>>() {
            for (range, span) in track.spans.copy(lost) {
                if let Phase::Exhausted(_) = span.phase {
                    track.spans.set(range, span.with(Phase::Due));
                }
            }
        }
        let (mut letters, mut bytes) = (Vec::new(), 0);
        let is_exhausted = |(_, span): (_, &Span)| matches!(span.phase, Phase::Exhausted(_));
        let wanted = page.pieces.iter().filter(|it| track.spans.map().within(it.position..it.end()).any(is_exhausted));
        let events = wanted.flat_map(|piece| {
            let mut opened = piece.events.open().map(Events::into_shared);
            let with_data = move |head| (head, opened.as_mut().map(Iterator::next).map_err(|cause| *cause));
            piece.events.iter().map(with_data).zip((piece.position..).zip(piece.offset.0..))
        });
        for ((head, opened), (position, offset)) in events {
            let Some((_, span)) = track.spans.map().get(position) else { continue };
            let Phase::Exhausted(reason) = &span.phase else { continue };
            let (event, reason) = match opened {
                Ok(Some(event)) => (event.view().to_event(), reason.clone()),
                Ok(None) => continue,
                Err(cause) => (head.without_data(&cause), cause.to_string().into()),
            };
            let kafka = head.kafka().map(KafkaRecord::of);
            let letter = Letter { offset: Offset(offset), attempts: span.history.failures, reason, event, kafka };
            bytes += letter.stored_bytes();
            let fits = if letters.is_empty() { max_bytes > 0 } else { bytes <= max_bytes.min(BATCH_BYTES) };
            if letters.len() == BATCH_EVENTS || !fits {
                break;
            }
            self.positions.insert(position..position + 1);
            letters.push(letter);
        }
        #[cfg(feature = "planted-faults")]
        if weirline_cursors::planted::RETIRE_BEFORE_DEAD_LETTER.get() {
            self.positions.ranges().for_each(|range| track.retire(range));
        }
        letters
    }

    pub(super) fn end(&self, track: &mut Track, done: bool, now: Now) {
        if done {
            self.positions.ranges().for_each(|range| track.retire(range));
        } else {
            track.letter_at = Some(now.monotonic + RETRY_DELAY);
            track.has_failed_lettering |= !self.positions.is_empty();
        }
    }
}
