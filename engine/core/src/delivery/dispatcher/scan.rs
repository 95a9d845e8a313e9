//! Turning a track's events into deliveries: what to read, and what to do with each event read.

use std::ops::Range;
use std::time::Duration;

use weirline_meta::delivery::Lane;
use weirline_record::{EventRef, Offset};

use super::spans::{Phase, Span};
use super::track::Track;
use super::window::{Page, Piece, Window};
use super::{ConsumerId, Now, Policy, Purpose, READ_AHEAD_BYTES};
use crate::delivery::{CursorRef, Deliveries, DeliveryRange, Gap, Run};

/// The most events judged between two looks at the limit on unsettled ranges.
const STRETCH_EVENTS: u64 = 4_096;

/// What a consumer has room for, and what it has been given so far.
#[derive(Debug)]
pub struct Order {
    pub consumer: ConsumerId,
    pub deliveries: Deliveries,
    events: u64,
    bytes: usize,
    has_event: bool,
}

impl Order {
    /// The first event is given whatever its size.
    pub fn new(consumer: ConsumerId, max_events: u32, max_bytes: usize) -> Order {
        let deliveries = Deliveries::default();
        Order { consumer, deliveries, events: max_events.into(), bytes: max_bytes, has_event: false }
    }

    pub fn is_full(&self) -> bool {
        self.events == 0
    }
}

/// One turn at filling an order.
pub(super) struct Turn<'a> {
    pub order: &'a mut Order,
    /// How many more deliveries `max_in_flight` allows.
    pub slots: u64,
    pub policy: &'a Policy,
    pub backlog_limit: usize,
    pub now: Now,
}

impl Turn<'_> {
    pub fn has_room(&self) -> bool {
        self.slots > 0 && !self.order.is_full()
    }

    fn fits(&mut self, bytes: usize) -> bool {
        if self.order.has_event && bytes > self.order.bytes {
            self.order.events = 0;
        }
        self.has_room()
    }

    fn spend(&mut self, bytes: usize) {
        self.slots -= 1;
        self.order.events -= 1;
        self.order.bytes = self.order.bytes.saturating_sub(bytes);
        self.order.has_event = true;
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Deliver { expiry_ms: Option<u64> },
    Block { expiry_ms: Option<u64> },
    Filtered,
    Expired,
}

/// Consecutive events with one verdict.
struct Stretch {
    verdict: Verdict,
    count: u32,
    bytes: usize,
}

impl Track {
    /// Whether [`Track::fill`] would get anywhere.
    pub fn can_fill(&self, ordered: bool, backlog_limit: usize) -> bool {
        let next = self.settled.first_absent(self.next);
        let fresh = self.may_advance(backlog_limit) && (self.ahead.holds(next) || self.gone.contains(next));
        !self.paused && (fresh || self.servable_due(ordered).is_some())
    }

    /// Retries go first, since they hold up the floor and their keys.
    pub fn fill(&mut self, turn: &mut Turn) {
        while turn.has_room() && !self.paused && (self.retry_some(turn) || self.advance_some(turn)) {}
        if self.spans.map().is_empty() {
            self.again = Window::default();
        }
    }

    pub fn wanted_read(&self, ordered: bool, backlog_limit: usize) -> Option<(Purpose, u64)> {
        if self.paused {
            return None;
        }
        let due = self.first_due(0, ordered).filter(|&due| !self.again.holds(due) && !self.gone.contains(due));
        if let Some(due) = due.filter(|_| !self.reading_again) {
            return Some((Purpose::Again, due));
        }
        let from = self.read_ahead_from();
        let room = !self.reading_ahead && self.ahead.bytes() < READ_AHEAD_BYTES && self.may_advance(backlog_limit);
        (room && self.end.is_none_or(|end| from < end)).then_some((Purpose::Ahead, from))
    }

    pub fn take_page(&mut self, purpose: Purpose, from: u64, page: Page) {
        self.note_page(from, &page);
        match purpose {
            Purpose::Again => {
                self.reading_again = false;
                self.again = Window::default();
                self.again.extend(page.pieces, from);
            }
            Purpose::Ahead => {
                self.reading_ahead = false;
                // If the window was dropped meanwhile, this page no longer follows on from it.
                if from <= self.read_ahead_from() {
                    self.ahead.extend(page.pieces, self.settled.first_absent(self.next));
                }
            }
        }
    }

    /// Learns where the lane ends, and what it has lost.
    pub fn note_page(&mut self, from: u64, page: &Page) {
        self.end = self.end.max(Some(page.end));
        self.gone.insert(0..page.start);
        let mut expected = from;
        for piece in &page.pieces {
            self.gone.insert(expected..piece.position);
            expected = expected.max(piece.end());
        }
        self.gone.insert(expected..page.searched);
    }

    pub fn drop_windows(&mut self) {
        (self.ahead, self.again) = Default::default();
    }

    fn read_ahead_from(&self) -> u64 {
        let mut from = self.ahead.range().map_or(self.next, |held| held.end.max(self.next));
        loop {
            match self.gone.first_absent(self.settled.first_absent(from)) {
                further if further > from => from = further,
                _ => return from,
            }
        }
    }

    /// Recovered failures never stop the scan, which has to pass them before an ordered one can be retried.
    fn may_advance(&self, backlog_limit: usize) -> bool {
        self.next < self.recovered_end || self.spans.map().len().max(self.keys.len()) < backlog_limit
    }

    /// In an ordered track nothing past `next` may go out: the keys before it are not known yet.
    fn first_due(&self, from: u64, ordered: bool) -> Option<u64> {
        self.spans.first_due(from).filter(|&due| !ordered || due < self.next)
    }

    /// A due position that needs no read.
    fn servable_due(&self, ordered: bool) -> Option<u64> {
        let at_hand = |&due: &u64| self.again.holds(due) || self.gone.contains(due);
        let first = self.first_due(0, ordered)?;
        Some(first).filter(at_hand).or_else(|| self.first_due(self.again.range()?.start, ordered).filter(at_hand))
    }

    fn retry_some(&mut self, turn: &mut Turn) -> bool {
        let Some(due) = self.servable_due(turn.policy.ordered) else { return false };
        let (range, span) = self.spans.map().get(due).expect("a due position has its span");
        let (end, failures) = (if turn.policy.ordered { range.end.min(self.next) } else { range.end }, span.failures);
        // One that was lost before it could become a dead letter gets no further attempt, even if it is at hand.
        let is_spent = failures >= turn.policy.max_attempts && self.gone.contains(due);
        match self.again.from(due).filter(|_| !is_spent) {
            Some(piece) => drop(self.judge(piece, end, Some(failures), turn)),
            None => {
                let lost = due..end.min(self.gone.first_absent(due));
                self.unconfirmed.missing(lost.clone()).into_iter().for_each(|missed| self.report_gap(missed, turn));
                self.retire(lost);
            }
        }
        true
    }

    fn advance_some(&mut self, turn: &mut Turn) -> bool {
        self.move_to(self.next);
        if !self.may_advance(turn.backlog_limit) {
            return false;
        }
        let next = self.next;
        let recovered = self.spans.map().get(next).map(|(range, _)| range.end);
        let until = recovered.unwrap_or_else(|| {
            let settled = self.settled.within(next..u64::MAX).next().map(|(range, ())| range.start);
            let failed = self.spans.map().within(next..u64::MAX).next().map(|(range, _)| range.start);
            settled.into_iter().chain(failed).min().unwrap_or(u64::MAX)
        });
        let reached = if self.gone.contains(next) {
            let end = until.min(self.gone.first_absent(next));
            if recovered.is_none() {
                self.report_gap(next..end, turn);
            }
            end
        } else if let Some(piece) = self.ahead.from(next) {
            if recovered.is_some() {
                self.queue_keys(&piece, until, turn)
            } else {
                self.judge(piece, until, None, turn)
            }
        } else {
            return false;
        };
        self.move_to(reached);
        true
    }

    fn move_to(&mut self, position: u64) {
        self.next = self.settled.first_absent(position);
        self.ahead.drop_before(self.next);
    }

    /// Passes over events that failed in an earlier epoch, whose keys must wait for them.
    fn queue_keys(&mut self, piece: &Piece, until: u64, turn: &Turn) -> u64 {
        let end = until.min(piece.end());
        for (event, position) in piece.events.iter().zip(piece.position..end).filter(|_| turn.policy.ordered) {
            if let Some(key) = event.partition_key() {
                self.keys.push(position, key);
            }
        }
        end
    }

    /// Decides on the events of `piece` below `until`, as far as the order has room, and says where it stopped.
    /// `failures` is `None` for events not seen before.
    fn judge(&mut self, mut piece: Piece, until: u64, failures: Option<u32>, turn: &mut Turn) -> u64 {
        let mut stretches: Vec<Stretch> = Vec::new();
        let positions = piece.position..until.min(piece.position + STRETCH_EVENTS);
        for (event, position) in piece.events.iter().zip(positions) {
            let bytes = event.encoded().len();
            if !turn.fits(bytes) {
                break;
            }
            let verdict = self.verdict(event, position, failures.is_none(), turn);
            if let Verdict::Deliver { .. } = verdict {
                turn.spend(bytes);
            }
            match stretches.last_mut().filter(|last| last.verdict == verdict) {
                Some(last) => (last.count, last.bytes) = (last.count + 1, last.bytes + bytes),
                None => stretches.push(Stretch { verdict, count: 1, bytes }),
            }
        }
        for Stretch { verdict, count, bytes } in stretches {
            self.carry_out(verdict, piece.split_to(count, bytes), failures.unwrap_or(0), turn);
        }
        piece.position
    }

    fn verdict(&mut self, event: EventRef<'_>, position: u64, fresh: bool, turn: &Turn) -> Verdict {
        // A replay is of an event that matched once, and was asked for by name.
        if fresh && self.lane == Lane::Log && !turn.policy.matches(event) {
            return Verdict::Filtered;
        }
        let expiry_ms = event.expiry_ms();
        if expiry_ms.is_some_and(|expiry_ms| expiry_ms <= turn.now.wall_ms) {
            return Verdict::Expired;
        }
        if turn.policy.ordered {
            if let Some(key) = event.partition_key().filter(|_| fresh) {
                self.keys.push(position, key);
            }
            if self.keys.is_blocked(position) {
                return Verdict::Block { expiry_ms };
            }
        }
        Verdict::Deliver { expiry_ms }
    }

    fn carry_out(&mut self, verdict: Verdict, piece: Piece, failures: u32, turn: &mut Turn) {
        let (range, now) = (piece.position..piece.end(), turn.now);
        let expires =
            |expiry_ms: Option<u64>| expiry_ms.map(|at| now.monotonic + Duration::from_millis(at - now.wall_ms));
        match verdict {
            Verdict::Filtered => self.skip(range, now),
            Verdict::Expired => self.expire(range),
            Verdict::Block { expiry_ms } => {
                // What blocked it may have expired since the verdict, in an earlier stretch of the same piece.
                for position in range {
                    let phase = if self.keys.is_blocked(position) { Phase::Blocked } else { Phase::Due };
                    self.spans.set(position..position + 1, Span { failures, phase, expires: expires(expiry_ms) });
                }
            }
            Verdict::Deliver { expiry_ms } => {
                let deadline = now.monotonic + turn.policy.ack_timeout;
                let phase = Phase::Open { consumer: Some(turn.order.consumer), deadline };
                self.spans.set(range, Span { failures, phase, expires: expires(expiry_ms) });
                let cursor = CursorRef {
                    subscription: self.cursor.key.subscription,
                    subscriber: self.cursor.key.subscriber,
                    partition: self.cursor.partition,
                    epoch: self.epoch,
                };
                let replay = if self.lane == Lane::Replay { piece.position } else { 0 };
                let (offset, count) = (piece.offset, piece.events.count());
                let range = DeliveryRange { cursor, replay, offset, count, attempt: failures + 1 };
                turn.order.deliveries.runs.push(Run { range, events: piece.events, stored_ms: piece.stored_ms });
            }
        }
    }

    /// Lost events are settled only here, as a consumer is told of them.
    fn report_gap(&mut self, range: Range<u64>, turn: &mut Turn) {
        self.unwritten.dropped += range.end - range.start;
        self.retire(range.clone());
        if self.lane == Lane::Replay {
            return;
        }
        let gap = Gap { partition: self.cursor.partition, from: Offset(range.start), to: Offset(range.end) };
        let gaps = &mut turn.order.deliveries.gaps;
        match gaps.last_mut().filter(|last| (last.partition, last.to) == (gap.partition, gap.from)) {
            Some(last) => last.to = gap.to,
            None => gaps.push(gap),
        }
    }
}
