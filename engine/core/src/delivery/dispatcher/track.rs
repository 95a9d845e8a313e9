//! One lane of one cursor under one lease: what is open, what failed, and what has to be written.
//!
//! Each position below `next` is either settled or in a span. An acked delivery leaves its span only when the write
//! that settles it is durable, so a failed write needs no undoing: the delivery is simply still open.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use weirline_meta::delivery::{Attempts, CursorId, CursorWrite, Failure, Lane, Progress, RangeSet};
use weirline_record::Epoch;

use super::keys::Keys;
use super::spans::{Phase, Span, Spans};
use super::window::Window;
use super::{ConsumerId, Now, Policy};

/// A failed range is retried in at most this many parts, each with a jitter of its own.
const JITTER_PARTS: u64 = 16;
/// How long progress over filtered events may go unwritten. Losing it costs only filtering them again.
const SKIP_FLUSH_DELAY: Duration = Duration::from_millis(50);

/// When a failed delivery goes out again.
#[derive(Clone, Copy)]
pub(super) enum Retry {
    Backoff,
    After(Duration),
}

/// What a change of state needs besides the track.
pub(super) struct Rules<'a> {
    pub policy: &'a Policy,
    pub random: &'a mut fastrand::Rng,
    pub now: Now,
}

/// What the metadata log has not been told yet.
#[derive(Default)]
pub(super) struct Unwritten {
    acked: RangeSet,
    /// Settled here without an ack.
    retired: RangeSet,
    failed: RangeSet,
    pub expired: u64,
    pub dropped: u64,
    /// When to write progress over filtered events, if nothing else causes a write before.
    skips_at: Option<Duration>,
    urgent: bool,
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
    pub settled: RangeSet,
    /// Positions that the log no longer has.
    pub gone: RangeSet,
    /// Acked in a write that has not been confirmed. It may have committed, and have let retention pass.
    pub unconfirmed: RangeSet,
    pub spans: Spans,
    pub keys: Keys,
    /// Events from `next` on.
    pub ahead: Window,
    /// Events read again for their due spans.
    pub again: Window,
    pub reading_ahead: bool,
    pub reading_again: bool,
    /// Makes no deliveries, so that the open ones can finish before a handoff.
    pub paused: bool,
    /// After a failed attempt to write dead letters, when to make the next.
    pub bury_at: Option<Duration>,
    pub has_failed_burial: bool,
    pub unwritten: Unwritten,
    writing: bool,
}

impl Track {
    /// Nothing but `progress.settled` counts as settled, so whatever was open when the last epoch ended goes out again.
    pub fn recover(cursor: CursorId, lane: Lane, epoch: Epoch, progress: &Progress, now: Now) -> Track {
        let mut spans = Spans::default();
        for (range, failure) in progress.failures.iter() {
            let wait = Duration::from_millis(failure.retry_at_ms.saturating_sub(now.wall_ms).min(failure.wait_ms));
            let phase = match &failure.reason {
                Some(reason) => Phase::Exhausted(reason.clone()),
                None if wait.is_zero() => Phase::Due,
                None => Phase::Waiting { until: now.monotonic + wait },
            };
            spans.set(range, Span { failures: failure.attempts, phase, expires: None });
        }
        Track {
            cursor,
            lane,
            epoch,
            next: progress.floor(),
            end: None,
            recovered_end: progress.failures.iter().next_back().map_or(0, |(range, _)| range.end),
            settled: progress.settled.clone(),
            gone: RangeSet::default(),
            unconfirmed: RangeSet::default(),
            spans,
            keys: Keys::default(),
            ahead: Window::default(),
            again: Window::default(),
            reading_ahead: false,
            reading_again: false,
            paused: false,
            bury_at: None,
            has_failed_burial: false,
            unwritten: Unwritten::default(),
            writing: false,
        }
    }

    /// Whether each position of `range` is settled or has been delivered.
    pub fn has_delivered(&self, range: Range<u64>) -> bool {
        let spans = self.spans.map();
        self.settled.missing(range).into_iter().all(|part| {
            spans.missing(part.clone()).is_empty()
                && spans.within(part).all(|(_, span)| span.failures > 0 || span.is_open())
        })
    }

    pub fn ack(&mut self, range: Range<u64>) {
        for (part, span) in self.spans.copy(range.clone()) {
            if let Phase::Open { deadline, .. } = span.phase {
                self.spans.set(part, span.with(Phase::Open { consumer: None, deadline }));
            }
        }
        self.unwritten.acked.insert(range);
        self.unwritten.urgent = true;
    }

    /// A nack of any attempt but the open one changes nothing: that attempt has been counted already.
    pub fn nack(&mut self, range: Range<u64>, attempt: u32, retry: Retry, reason: &Arc<str>, rules: &mut Rules) {
        for (part, span) in self.open_attempts(range.clone(), attempt) {
            self.fail(part, &span, retry, reason, rules);
        }
        // Even then it is confirmed by a write, which proves that the attempt is counted and the epoch is current.
        self.unwritten.failed.insert(range);
        self.unwritten.urgent = true;
    }

    pub fn extend(&mut self, range: Range<u64>, attempt: u32, deadline: Duration) {
        for (part, span) in self.open_attempts(range, attempt) {
            if let Phase::Open { consumer, .. } = span.phase {
                self.spans.set(part, span.with(Phase::Open { consumer, deadline }));
            }
        }
    }

    pub fn disconnect(&mut self, gone: ConsumerId, rules: &mut Rules) {
        let reason = Arc::from("the consumer disconnected");
        let held = self.spans.map().iter();
        let held =
            held.filter(|(_, span)| matches!(span.phase, Phase::Open { consumer, .. } if consumer == Some(gone)));
        for (range, span) in held.map(|(range, span)| (range, span.clone())).collect::<Vec<_>>() {
            self.fail(range, &span, Retry::After(Duration::ZERO), &reason, rules);
        }
    }

    /// Fires the timers that are due.
    pub fn tick(&mut self, rules: &mut Rules) {
        let now = rules.now.monotonic;
        while let Some((_, position)) = self.spans.first_timer().filter(|&(at, _)| at <= now) {
            let (range, span) = self.spans.map().get(position).expect("a timer has its span");
            let span = span.clone();
            if span.expires.is_some_and(|expires| expires <= now) {
                self.expire(range);
            } else if span.is_open() {
                self.fail(range, &span, Retry::Backoff, &Arc::from("the ack timeout passed"), rules);
            } else {
                self.spans.set(range, span.with(Phase::Due));
            }
        }
        self.bury_at.take_if(|at| *at <= now);
        if self.unwritten.skips_at.take_if(|at| *at <= now).is_some() {
            self.unwritten.urgent = true;
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        [self.spans.first_timer().map(|(at, _)| at), self.bury_at, self.unwritten.skips_at].into_iter().flatten().min()
    }

    /// Settles events that no filter wants.
    pub fn skip(&mut self, range: Range<u64>, now: Now) {
        self.settled.insert(range);
        self.unwritten.skips_at.get_or_insert(now.monotonic + SKIP_FLUSH_DELAY);
    }

    pub fn expire(&mut self, range: Range<u64>) {
        self.unwritten.expired += range.end - range.start;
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

    /// Whether the metadata log knows all that this track does, and nothing is under way.
    pub fn is_quiet(&self) -> bool {
        let unwritten = self.unwritten.urgent || self.unwritten.skips_at.is_some() || self.writing;
        !unwritten && self.spans.open() == 0 && (self.spans.first_exhausted().is_none() || self.bury_at.is_some())
    }

    /// Filtered events between two unsettled ones are left out until a neighbour settles and takes them along, so a
    /// filter that drops every other event does not cost a range for each.
    pub fn take_write(&mut self, now: Now) -> CursorWrite {
        let Unwritten { acked, retired, failed, expired, dropped, .. } = std::mem::take(&mut self.unwritten);
        self.writing = true;
        acked.ranges().flat_map(|range| self.settled.missing(range)).for_each(|part| self.unconfirmed.insert(part));
        let mut settled = RangeSet::default();
        let ends = [self.settled.ranges().next(), self.settled.ranges().next_back()];
        for range in acked.ranges().chain(retired.ranges()).chain(ends.into_iter().flatten()) {
            let before = range.start.checked_sub(1).and_then(|position| self.settled.get(position));
            settled
                .insert(before.map_or(range.start, |(before, ())| before.start)..self.settled.first_absent(range.end));
        }
        let failed = failed.ranges().flat_map(|range| self.spans.map().within(range));
        let failed = failed.filter(|(_, span)| span.failures > 0).map(|(range, span)| {
            let (wait, reason) = match &span.phase {
                Phase::Waiting { until } => (until.saturating_sub(now.monotonic), None),
                Phase::Exhausted(reason) => (Duration::ZERO, Some(reason.clone())),
                Phase::Open { .. } | Phase::Due | Phase::Blocked => (Duration::ZERO, None),
            };
            let wait_ms = wait.as_micros().div_ceil(1_000) as u64;
            let failure = Failure { attempts: span.failures, retry_at_ms: now.wall_ms + wait_ms, wait_ms, reason };
            Attempts { range, failure }
        });
        let (cursor, epoch, lane) = (self.cursor, self.epoch, self.lane);
        CursorWrite {
            cursor,
            epoch,
            lane,
            settled: settled.ranges().collect(),
            failed: failed.collect(),
            expired,
            dropped,
        }
    }

    /// After a failure the acks are forgotten, since their senders are told so. All else is written again.
    pub fn written(&mut self, write: &CursorWrite, durable: bool) {
        self.writing = false;
        if durable {
            write.settled.iter().for_each(|range| self.settle(range.clone()));
            return;
        }
        for (part, ()) in write.settled.iter().flat_map(|range| self.settled.within(range.clone())) {
            self.unwritten.retired.insert(part);
        }
        write.failed.iter().for_each(|attempts| self.unwritten.failed.insert(attempts.range.clone()));
        self.unwritten.expired += write.expired;
        self.unwritten.dropped += write.dropped;
        self.unwritten.urgent = true;
    }

    fn settle(&mut self, range: Range<u64>) {
        // Only the new parts are visited: a write names whole stretches, with much in them that was settled long ago.
        for part in self.settled.missing(range) {
            self.spans.remove(part.clone());
            self.unconfirmed.remove(part.clone());
            self.settled.insert(part.clone());
            for position in self.keys.release(part) {
                if let Some((_, span)) = self.spans.map().get(position).filter(|(_, span)| span.phase == Phase::Blocked)
                {
                    self.spans.set(position..position + 1, span.with(Phase::Due));
                }
            }
        }
    }

    fn open_attempts(&self, range: Range<u64>, attempt: u32) -> Vec<(Range<u64>, Span)> {
        let mut spans = self.spans.copy(range);
        spans.retain(|(_, span)| span.is_open() && span.failures + 1 == attempt);
        spans
    }

    fn fail(&mut self, range: Range<u64>, span: &Span, retry: Retry, reason: &Arc<str>, rules: &mut Rules) {
        let failures = span.failures + 1;
        let failed = |phase| Span { failures, phase, expires: span.expires };
        let now = rules.now.monotonic;
        let after =
            |wait: Duration| failed(if wait.is_zero() { Phase::Due } else { Phase::Waiting { until: now + wait } });
        self.unwritten.failed.insert(range.clone());
        self.unwritten.urgent = true;
        match retry {
            _ if failures >= rules.policy.max_attempts => {
                self.spans.set(range, failed(Phase::Exhausted(reason.clone())))
            }
            Retry::After(wait) => self.spans.set(range, after(wait)),
            Retry::Backoff => {
                let step = (range.end - range.start).div_ceil(JITTER_PARTS);
                for start in range.clone().step_by(step as usize) {
                    let wait = rules.policy.backoff(failures, rules.random);
                    self.spans.set(start..range.end.min(start + step), after(wait));
                }
            }
        }
    }
}
