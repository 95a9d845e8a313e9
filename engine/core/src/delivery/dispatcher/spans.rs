//! The positions that have been looked at and are not settled, as ranges in like state. They hold no payload.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use weirline_meta::delivery::RangeMap;

use super::ConsumerId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Delivered. `consumer` is `None` once it has sent an ack, so that leaving then hands nothing on.
    Open {
        consumer: Option<ConsumerId>,
        deadline: Duration,
    },
    Waiting {
        until: Duration,
    },
    /// To go out as soon as somebody has room.
    Due,
    /// Behind an earlier event of its key.
    Blocked,
    /// Out of attempts, for this reason, and not yet a durable dead letter.
    Exhausted(Arc<str>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub failures: u32,
    pub phase: Phase,
    pub expires: Option<Duration>,
}

impl Span {
    pub fn with(&self, phase: Phase) -> Span {
        Span { failures: self.failures, phase, expires: self.expires }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open { .. })
    }

    fn timer(&self) -> Option<Duration> {
        match self.phase {
            Phase::Open { deadline: at, .. } | Phase::Waiting { until: at } => {
                Some(self.expires.map_or(at, |expires| expires.min(at)))
            }
            Phase::Due | Phase::Blocked => self.expires,
            Phase::Exhausted(_) => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Spans {
    map: RangeMap<Span>,
    index: Index,
}

/// Finds spans, by their first position, without a search.
#[derive(Default)]
struct Index {
    due: BTreeSet<u64>,
    exhausted: BTreeSet<u64>,
    timers: BTreeSet<(Duration, u64)>,
    open: u64,
}

impl Index {
    fn mark(&mut self, range: Range<u64>, span: &Span, present: bool) {
        fn toggle<T: Ord>(set: &mut BTreeSet<T>, item: T, present: bool) {
            if present {
                set.insert(item);
            } else {
                set.remove(&item);
            }
        }
        match span.phase {
            Phase::Due => toggle(&mut self.due, range.start, present),
            Phase::Exhausted(_) => toggle(&mut self.exhausted, range.start, present),
            Phase::Open { .. } if present => self.open += range.end - range.start,
            Phase::Open { .. } => self.open -= range.end - range.start,
            Phase::Waiting { .. } | Phase::Blocked => {}
        }
        if let Some(at) = span.timer() {
            toggle(&mut self.timers, (at, range.start), present);
        }
    }
}

impl Spans {
    pub fn map(&self) -> &RangeMap<Span> {
        &self.map
    }

    /// A copy of the parts within `range`, to look at while changing them.
    pub fn copy(&self, range: Range<u64>) -> Vec<(Range<u64>, Span)> {
        self.map.within(range).map(|(part, span)| (part, span.clone())).collect()
    }

    /// The number of open deliveries.
    pub fn open(&self) -> u64 {
        self.index.open
    }

    /// The first due position from `from` on.
    pub fn first_due(&self, from: u64) -> Option<u64> {
        match self.map.get(from) {
            Some((_, span)) if span.phase == Phase::Due => Some(from),
            _ => self.index.due.range(from..).next().copied(),
        }
    }

    pub fn first_exhausted(&self) -> Option<u64> {
        self.index.exhausted.first().copied()
    }

    /// The earliest timer, and a position of its span.
    pub fn first_timer(&self) -> Option<(Duration, u64)> {
        self.index.timers.first().copied()
    }

    pub fn set(&mut self, range: Range<u64>, span: Span) {
        self.change(range.clone(), |map| map.set(range, span));
    }

    pub fn remove(&mut self, range: Range<u64>) {
        self.change(range.clone(), |map| map.remove(range));
    }

    /// The neighbours are indexed again too, since the change may split them or join them.
    fn change(&mut self, range: Range<u64>, change: impl FnOnce(&mut RangeMap<Span>)) {
        let around = range.start.saturating_sub(1)..range.end.saturating_add(1);
        self.map.overlapping(around.clone()).for_each(|(whole, span)| self.index.mark(whole, span, false));
        change(&mut self.map);
        self.map.overlapping(around).for_each(|(whole, span)| self.index.mark(whole, span, true));
    }
}
