//! One lane of one cursor under one lease: what is open, what failed, and what has to be written.
//!
//! Each position below `next` is settled, parked or in a span. An acked delivery leaves its span only when the write
//! that settles it is durable. A write that fails may have committed, and another node may confirm a repeat of its acks on
//! seeing that. So they are written again, and their events do not go out meanwhile.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use weirline_cursors::{
    Attempts, Cursor, CursorId, CursorWrite, Failure, FilterErrors, Lane, Mark, Marks, RangeMap, RangeSet, Reasons,
};
use weirline_record::{Epoch, KeyHash};

use super::evidence::Witnesses;
use super::holders::Handout;
use super::keys::Keys;
use super::parking::Parking;
use super::spans::{History, Phase, Span, Spans};
use super::supply::{Source, Supply};
use super::window::Page;
use super::{ConsumerId, Now, Policy, TrackId};
use crate::DeliveryRange;

/// A failed range is retried in at most this many parts, each with a jitter of its own.
const JITTER_PARTS: u64 = 16;
/// How long progress over filtered events may go unwritten. Losing it costs only filtering them again.
const SKIP_FLUSH_DELAY: Duration = Duration::from_millis(50);

/// When a failed delivery goes out again.
#[derive(Clone, Copy)]
pub(super) enum Retry {
    /// The wait that follows this attempt.
    Backoff(u32),
    After(Duration),
    Never,
}

/// What a change of state needs besides the track.
pub(super) struct Rules<'a> {
    pub policy: &'a Policy,
    pub random: &'a mut fastrand::Rng,
    pub now: Now,
}

/// What the cursor group has not been told yet.
#[derive(Default)]
pub(super) struct Unwritten {
    acked: RangeSet,
    /// Offsets, in either lane.
    acked_late: RangeSet,
    /// Settled here without an ack.
    retired: RangeSet,
    failed: RangeSet,
    reasons: Reasons,
    pub expired: u64,
    pub dropped: u64,
    pub filter_errors: FilterErrors,
    pub marks: Marks,
    given_up: u32,
    /// When to write progress over filtered events, if nothing else causes a write before.
    skips_at: Option<Duration>,
    pub urgent: bool,
}

pub(super) struct Track {
    pub cursor: CursorId,
    pub lane: Lane,
    pub epoch: Epoch,
    /// The first position not looked at in this epoch.
    pub next: u64,
    /// The end of the lane, once a read has told it.
    pub end: Option<u64>,
    /// The end of the failures that an earlier epoch left. Their spans exist before `next` reaches them.
    pub recovered_end: u64,
    /// Events stored before this time are passed over.
    pub not_before_ms: u64,
    /// With the parked events.
    pub settled: RangeSet,
    /// Positions that the log no longer has.
    pub gone: RangeSet,
    /// The positions that replay ranges of the log, with the ids of their replays.
    pub ranges: RangeMap<u64>,
    /// The floor that the spans were last held against.
    trimmed: u64,
    pub spans: Spans,
    pub keys: Keys,
    pub parking: Parking,
    pub supply: Supply,
    /// Makes no deliveries, so that the open ones can finish before a handoff.
    pub paused: bool,
    /// After a failed attempt to write dead letters, when to make the next.
    pub letter_at: Option<Duration>,
    pub has_failed_lettering: bool,
    pub unwritten: Unwritten,
    writing: bool,
}

impl Track {
    /// Nothing but `progress.settled` counts as settled, so whatever was open when the last epoch ended goes out again.
    pub fn recover(cursor: CursorId, lane: Lane, stored: &Cursor, now: Now) -> Track {
        let (epoch, progress, mut spans) = (stored.tenure.epoch, stored.progress(lane), Spans::default());
        for (range, failure) in progress.failures.iter() {
            let wait = Duration::from_millis(failure.retry_at_ms.saturating_sub(now.wall_ms).min(failure.wait_ms));
            let phase = match &failure.reason {
                Some(reason) => Phase::Exhausted(reason.clone()),
                None if wait.is_zero() => Phase::Due,
                None => Phase::Waiting { until: now.monotonic + wait },
            };
            let Failure { attempts: failures, round, suspicion, wait_ms, .. } = *failure;
            let history = History { failures, round, suspicion, is_put_back: (failures, wait_ms) == (0, 0) };
            spans.set(range, Span { history, phase, expires: None });
        }
        Track {
            cursor,
            lane,
            epoch,
            next: progress.settled.first_absent(0),
            end: None,
            recovered_end: progress.failures.iter().next_back().map_or(0, |(range, _)| range.end),
            not_before_ms: stored.tenure.origin.not_before_ms,
            settled: progress.settled.clone(),
            gone: RangeSet::default(),
            ranges: RangeMap::default(),
            trimmed: 0,
            spans,
            keys: Keys::default(),
            parking: Parking::recover(progress),
            supply: Supply::default(),
            paused: false,
            letter_at: None,
            has_failed_lettering: false,
            unwritten: Unwritten::default(),
            writing: false,
        }
    }

    /// Takes up the replays of ranges that have been queued, and lets go of those that have been cancelled.
    pub fn follow_ranges(&mut self, stored: &Cursor) {
        let known = std::mem::take(&mut self.ranges);
        stored.letters.ranges(0..u64::MAX).for_each(|run| self.ranges.set(run.generations, run.id));
        for (generations, _) in known.iter() {
            stored.replay.settled.within(generations).for_each(|(settled, ())| self.settle(settled));
            self.move_to(self.next);
        }
    }

    /// Whether each position of `range` is settled or has been delivered.
    pub fn has_delivered(&self, range: Range<u64>) -> bool {
        let spans = self.spans.map();
        self.settled.missing(range).into_iter().all(|part| {
            spans.missing(part.clone()).is_empty() && spans.within(part).all(|(_, span)| span.was_delivered())
        })
    }

    pub fn id(&self) -> TrackId {
        (self.cursor.partition, self.lane)
    }

    /// The parts of `positions` that are open as this very delivery.
    pub fn open_as(&self, positions: Range<u64>, delivery: &DeliveryRange) -> Vec<(Range<u64>, Span)> {
        let mut spans = self.spans.copy(positions);
        spans.retain(|(_, span)| {
            span.handout().is_some()
                && (span.history.failures + 1, span.history.round) == (delivery.attempt, delivery.round)
        });
        spans
    }

    /// The deliveries that a consumer has within `positions`.
    pub fn held_by(&self, consumer: ConsumerId, positions: Range<u64>) -> Vec<(Range<u64>, Span)> {
        let spans = self.spans.map().within(positions);
        let held = spans.filter(|(_, span)| span.handout().is_some_and(|handout| handout.consumer == consumer));
        held.map(|(range, span)| (range, span.clone())).collect()
    }

    pub fn ack(&mut self, positions: Range<u64>, delivery: &DeliveryRange) {
        let mut open = 0;
        for (part, span) in self.spans.copy(positions.clone()) {
            open += if span.is_open() { part.end - part.start } else { 0 };
            self.spans.set(part, span.with(Phase::Acked));
        }
        if open < u64::from(delivery.count) {
            self.unwritten
                .acked_late
                .insert(delivery.offset.0..delivery.offset.0.saturating_add(delivery.count.into()));
        }
        self.unwritten.acked.insert(positions);
        self.unwritten.urgent = true;
    }

    /// Counts the attempt, unless it has been counted already or the event is out again.
    pub fn nack(
        &mut self,
        positions: Range<u64>,
        delivery: &DeliveryRange,
        retry: Retry,
        reason: &Arc<str>,
        rules: &mut Rules,
    ) {
        for (part, span) in self.spans.copy(positions.clone()) {
            let is_its_turn = match span.phase {
                Phase::Open { .. } => span.history.round == delivery.round,
                Phase::Waiting { .. } | Phase::Due => span.history.round > delivery.round,
                Phase::Acked | Phase::Blocked | Phase::Exhausted(_) => false,
            };
            if is_its_turn && span.history.failures + 1 == delivery.attempt {
                self.fail(part, &span, span.history.after(true, None), retry, reason, rules);
            }
        }
        self.confirm(positions);
    }

    /// Has a write say how `positions` stand, which proves to a consumer that its word holds and the epoch is current.
    pub fn confirm(&mut self, positions: Range<u64>) {
        self.unwritten.failed.insert(positions);
        self.unwritten.urgent = true;
    }

    /// Ends a delivery that says nothing about its event. After a `wait` it takes turns like a retry.
    pub fn hand_back(&mut self, range: Range<u64>, span: &Span, wait: Option<Duration>, now: Now) {
        let history = History { is_put_back: wait.is_none(), ..span.history.after(false, span.history.suspicion) };
        let wait = wait.unwrap_or_default();
        self.spans
            .set(range.clone(), Span { history, phase: Phase::after(wait, now.monotonic), expires: span.expires });
        self.confirm(range);
    }

    /// Ends a delivery that has failed. `history` says whether that counts.
    pub fn fail(
        &mut self,
        range: Range<u64>,
        span: &Span,
        history: History,
        retry: Retry,
        reason: &Arc<str>,
        rules: &mut Rules,
    ) {
        let failed = |phase| Span { history, phase, expires: span.expires };
        let now = rules.now.monotonic;
        self.confirm(range.clone());
        // An event without attempts left has its reason in its phase.
        if (span.history.failures + 1..rules.policy.max_attempts).contains(&history.failures) {
            self.unwritten.reasons.note(range.clone(), history.failures, reason);
        }
        match retry {
            _ if history.failures > span.history.failures && history.failures >= rules.policy.max_attempts => {
                self.unwritten.given_up += u32::from(history.suspicion.is_some());
                self.spans.set(range, failed(Phase::Exhausted(reason.clone())))
            }
            Retry::Never => self.spans.set(range, failed(Phase::Exhausted(reason.clone()))),
            Retry::After(wait) => self.spans.set(range, failed(Phase::after(wait, now))),
            Retry::Backoff(attempt) => {
                let step = (range.end - range.start).div_ceil(JITTER_PARTS);
                for start in range.clone().step_by(step as usize) {
                    let wait = rules.policy.backoff(attempt, rules.random);
                    self.spans.set(start..range.end.min(start + step), failed(Phase::after(wait, now)));
                }
            }
        }
    }

    /// Moves an open delivery's deadline.
    pub fn set_deadline(&mut self, range: Range<u64>, span: &Span, deadline: Duration) {
        if let Some(handout) = span.handout() {
            self.spans.set(range, span.with(Phase::Open { handout, deadline }));
        }
    }

    /// Fires the timers that are due, up to the first delivery that a consumer has had for too long. That one is for
    /// the caller to deal with.
    pub fn tick(&mut self, now: Now) -> Option<(Range<u64>, Span, Handout)> {
        while let Some((_, position)) = self.spans.first_timer().filter(|&(at, _)| at <= now.monotonic) {
            let (range, span) = self.spans.map().get(position).expect("a timer has its span");
            let span = span.clone();
            if span.expires.is_some_and(|expires| expires <= now.monotonic) {
                self.expire(range);
            } else if let Some(handout) = span.handout() {
                return Some((range, span, handout));
            } else {
                self.spans.set(range, span.with(Phase::Due));
            }
        }
        self.letter_at.take_if(|at| *at <= now.monotonic);
        if self.unwritten.skips_at.take_if(|at| *at <= now.monotonic).is_some() {
            self.unwritten.urgent = true;
        }
        None
    }

    /// Learns that retention has dropped all below `floor`. What was open or waiting there is due, to be told as a gap.
    pub fn trim(&mut self, floor: u64, now: Now) {
        if floor <= self.trimmed {
            return;
        }
        self.gone.insert(0..floor);
        for (range, span) in self.spans.copy(std::mem::replace(&mut self.trimmed, floor)..floor) {
            match span.phase {
                Phase::Open { .. } => self.hand_back(range, &span, Some(Duration::ZERO), now),
                Phase::Waiting { .. } | Phase::Blocked => self.spans.set(range, span.with(Phase::Due)),
                Phase::Acked | Phase::Due | Phase::Exhausted(_) => {}
            }
        }
    }

    /// The events that have been looked at and could go out, but for the one at `except`. One that waits out a nack
    /// has reached a consumer that works, and one that is blocked may wait for the very event in question.
    pub fn witnesses(&self, except: Option<u64>) -> Witnesses {
        if self.is_unparking() {
            return Witnesses::Some;
        }
        let mut found = Witnesses::None;
        for (range, span) in self.spans.in_play() {
            let could_go = match span.phase {
                Phase::Due | Phase::Open { .. } => true,
                Phase::Waiting { .. } => span.history.suspicion.is_some(),
                Phase::Acked | Phase::Blocked | Phase::Exhausted(_) => false,
            };
            if could_go && except.is_none_or(|position| range != (position..position + 1)) {
                found = found.max(Witnesses::of(span.history.suspicion));
            }
            if found == Witnesses::Some {
                break;
            }
        }
        found
    }

    /// Whether an event of this lane keeps one of the cursor's other lane, with the same key, from going out. The
    /// event that went out first keeps the key until it is settled; otherwise the replay, which is older, goes first.
    pub fn holds_key(&self, key: KeyHash, rival_was_delivered: bool) -> bool {
        let Some((_, span)) = self.keys.first_of(key).and_then(|first| self.spans.map().get(first)) else {
            return false;
        };
        span.is_open()
            || match self.lane {
                Lane::Replay => !rival_was_delivered,
                Lane::Log => span.was_delivered() && span.phase != Phase::Blocked,
            }
    }

    /// Learns where the lane ends, and what it has lost. A hole is settled as an event is that no filter wants.
    pub fn note_page(&mut self, from: u64, page: &Page) {
        self.end = self.end.max(Some(page.end));
        self.gone.insert(0..page.start);
        let mut found = Vec::from_iter(page.pieces.iter().map(|piece| piece.position..piece.end()));
        for hole in &page.holes {
            self.unwritten.urgent |= !self.settled.covers(hole);
            self.settle(hole.clone());
            found.push(hole.clone());
        }
        found.sort_by_key(|range| range.start);
        let mut expected = from;
        for range in found {
            self.gone.insert(expected..range.start);
            expected = expected.max(range.end);
        }
        self.gone.insert(expected..page.searched);
    }

    pub fn read_ahead_from(&self) -> u64 {
        let mut from = self.supply[Source::Fresh].window.range().map_or(self.next, |held| held.end.max(self.next));
        loop {
            match self.gone.first_absent(self.settled.first_absent(from)) {
                further if further > from => from = further,
                _ => return from,
            }
        }
    }

    pub fn move_to(&mut self, position: u64) {
        self.next = self.settled.first_absent(position);
        self.supply[Source::Fresh].window.drop_before(self.next);
    }

    /// Where the events end that have been looked at.
    pub fn scanned(&self) -> u64 {
        self.settled.first_absent(self.next)
    }

    /// Whether parked events are on their way back to their queues.
    pub fn is_unparking(&self) -> bool {
        self.parking.is_reopening() || self.parking.next_hungry(self.scanned()).is_some()
    }

    pub fn unblock(&mut self, position: u64) {
        if let Some((_, span)) = self.spans.map().get(position).filter(|(_, span)| span.phase == Phase::Blocked) {
            self.spans.set(position..position + 1, span.with(Phase::Due));
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        [self.spans.first_timer().map(|(at, _)| at), self.letter_at, self.unwritten.skips_at]
            .into_iter()
            .flatten()
            .min()
    }

    /// Passes events that no filter wants, or that are parked.
    pub fn skip(&mut self, range: Range<u64>, now: Now) {
        self.settled.insert(range);
        self.unwritten.skips_at.get_or_insert(now.monotonic + SKIP_FLUSH_DELAY);
    }

    pub fn expire(&mut self, range: Range<u64>) {
        self.unwritten.expired += range.end - range.start;
        self.unwritten.marks.mark(range.clone(), Mark::Expired);
        self.retire(range);
    }

    /// Settles `range` without an ack, ahead of the write that says so.
    pub fn retire(&mut self, range: Range<u64>) {
        self.settle(range.clone());
        self.unwritten.retired.insert(range);
        self.unwritten.urgent = true;
    }

    pub fn needs_write(&self) -> bool {
        self.unwritten.urgent && !self.writing
    }

    /// Whether the cursor group knows all that this track does, and nothing is under way.
    pub fn is_quiet(&self) -> bool {
        let unwritten = self.unwritten.urgent || self.unwritten.skips_at.is_some() || self.writing;
        !unwritten && self.spans.open() == 0 && (self.spans.first_exhausted().is_none() || self.letter_at.is_some())
    }

    /// Filtered events between two unsettled ones are left out until a neighbour settles and takes them along, so a
    /// filter that drops every other event does not cost a range for each.
    pub fn take_write(&mut self, now: Now) -> CursorWrite {
        let Unwritten {
            acked,
            acked_late,
            retired,
            failed,
            reasons,
            expired,
            dropped,
            filter_errors,
            given_up,
            mut marks,
            ..
        } = std::mem::take(&mut self.unwritten);
        marks.forget_below(self.gone.first_absent(0));
        self.writing = true;
        let mut settled = RangeSet::default();
        let ends = [self.settled.ranges().next(), self.settled.ranges().next_back()];
        for range in acked.ranges().chain(retired.ranges()).chain(ends.into_iter().flatten()) {
            let before = range.start.checked_sub(1).and_then(|position| self.settled.get(position));
            settled
                .insert(before.map_or(range.start, |(before, ())| before.start)..self.settled.first_absent(range.end));
        }
        let parked = self.parking.take_change();
        for range in &parked.reopened {
            settled.remove(range.clone());
            self.settled.remove(range.clone());
        }
        let failed = failed.ranges().flat_map(|range| self.spans.map().within(range));
        let failed = failed.filter(|(_, span)| !span.history.is_empty()).map(|(range, span)| {
            let (wait, reason) = match &span.phase {
                Phase::Waiting { until } => (until.saturating_sub(now.monotonic), None),
                Phase::Exhausted(reason) => (Duration::ZERO, Some(reason.clone())),
                Phase::Open { .. } | Phase::Acked | Phase::Due | Phase::Blocked => (Duration::ZERO, None),
            };
            let wait_ms = wait.as_micros().div_ceil(1_000) as u64;
            let History { failures, round, suspicion, .. } = span.history;
            let failure =
                Failure { attempts: failures, retry_at_ms: now.wall_ms + wait_ms, wait_ms, reason, round, suspicion };
            Attempts { range, failure }
        });
        let (cursor, epoch, lane) = (self.cursor, self.epoch, self.lane);
        CursorWrite {
            cursor,
            epoch,
            lane,
            settled: settled.ranges().collect(),
            failed: failed.collect(),
            reasons,
            expired,
            dropped,
            succeeded: acked.ranges().any(|range| !self.settled.covers(&range)),
            parked,
            marks,
            given_up,
            successes: 0,
            acked_late: acked_late.ranges().collect(),
            filter_errors,
        }
    }

    /// After a failure all of it is written again.
    pub fn written(&mut self, write: &CursorWrite, durable: bool, ordered: bool) {
        self.writing = false;
        self.parking.written(&write.parked, durable);
        if durable {
            write.settled.iter().for_each(|range| self.settle(range.clone()));
            for position in write.parked.reopened.iter().flat_map(Range::clone) {
                let phase = if ordered && self.keys.is_blocked(position) { Phase::Blocked } else { Phase::Due };
                self.spans.set(position..position + 1, Span { history: History::default(), phase, expires: None });
            }
            return;
        }
        for (part, ()) in write.settled.iter().flat_map(|range| self.settled.within(range.clone())) {
            self.unwritten.retired.insert(part);
        }
        let acked = write.settled.iter().flat_map(|range| self.settled.missing(range.clone()));
        acked.for_each(|part| self.unwritten.acked.insert(part));
        write.acked_late.iter().for_each(|offsets| self.unwritten.acked_late.insert(offsets.clone()));
        write.failed.iter().for_each(|attempts| self.unwritten.failed.insert(attempts.range.clone()));
        for (positions, attempts, reason) in
            std::mem::replace(&mut self.unwritten.reasons, write.reasons.clone()).iter()
        {
            self.unwritten.reasons.note(positions, attempts, reason);
        }
        let later = std::mem::replace(&mut self.unwritten.marks, write.marks.clone());
        self.unwritten.marks.extend(&later);
        self.unwritten.expired += write.expired;
        self.unwritten.dropped += write.dropped;
        self.unwritten.given_up += write.given_up;
        self.unwritten.filter_errors.count += write.filter_errors.count;
        self.unwritten.filter_errors.last =
            self.unwritten.filter_errors.last.take().or(write.filter_errors.last.clone());
        self.unwritten.urgent = true;
    }

    fn settle(&mut self, range: Range<u64>) {
        // Only the new parts are visited: a write names whole stretches, with much in them that was settled long ago.
        for part in self.settled.missing(range) {
            self.spans.remove(part.clone());
            self.settled.insert(part.clone());
            self.keys.release(part).into_iter().for_each(|position| self.unblock(position));
        }
    }
}
