//! The positions that have been looked at and are not settled, as ranges in like state. They hold no payload.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use weirline_cursors::{RangeMap, Suspicion};

use super::ConsumerId;
use super::holders::Handout;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open {
        handout: Handout,
        deadline: Duration,
    },
    /// It keeps its slot and its key until the ack is durable, and never goes out again in this epoch.
    Acked,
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

impl Phase {
    /// To go out again once `wait` has passed.
    pub fn after(wait: Duration, now: Duration) -> Phase {
        if wait.is_zero() { Phase::Due } else { Phase::Waiting { until: now + wait } }
    }
}

/// The deliveries of an event that have ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct History {
    /// The counted attempts.
    pub failures: u32,
    /// Those since the last counted one that were not counted.
    pub round: u32,
    pub suspicion: Option<Suspicion>,
    /// The last was handed back unhandled, so the event has its old place ahead of those not yet looked at.
    pub is_put_back: bool,
}

impl History {
    pub fn is_empty(&self) -> bool {
        (self.failures, self.round) == (0, 0)
    }

    /// With one more delivery that has ended.
    pub fn after(self, counts: bool, suspicion: Option<Suspicion>) -> History {
        if counts {
            History { failures: self.failures + 1, round: 0, suspicion, is_put_back: false }
        } else {
            History { round: self.round.saturating_add(1), suspicion, is_put_back: false, ..self }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub history: History,
    pub phase: Phase,
    pub expires: Option<Duration>,
}

impl Span {
    pub fn with(&self, phase: Phase) -> Span {
        Span { history: self.history, phase, expires: self.expires }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open { .. } | Phase::Acked)
    }

    pub fn handout(&self) -> Option<Handout> {
        match self.phase {
            Phase::Open { handout, .. } => Some(handout),
            _ => None,
        }
    }

    pub fn was_delivered(&self) -> bool {
        self.is_open() || !self.history.is_empty()
    }

    fn timer(&self) -> Option<Duration> {
        match self.phase {
            Phase::Open { deadline: at, .. } | Phase::Waiting { until: at } => {
                Some(self.expires.map_or(at, |expires| expires.min(at)))
            }
            Phase::Due | Phase::Blocked => self.expires,
            Phase::Acked | Phase::Exhausted(_) => None,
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
    /// The due ones that are not suspects.
    due: BTreeSet<u64>,
    /// Those of them that were put back.
    put_back: BTreeSet<u64>,
    /// The due suspects, by rank.
    suspects: BTreeSet<((bool, u64), u64)>,
    exhausted: BTreeSet<u64>,
    timers: BTreeSet<(Duration, u64)>,
    open: u64,
    /// How many spans are of suspects that are open or may go out again.
    suspected: usize,
    tallies: Vec<Tally>,
}

/// A change in what one consumer has open.
pub(super) struct Tally {
    pub consumer: ConsumerId,
    pub open: i64,
    pub open_suspects: i64,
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
        if let Some(Handout { consumer, .. }) = span.handout() {
            let open = (range.end - range.start) as i64 * if present { 1 } else { -1 };
            let index = self.tallies.iter().position(|tally| tally.consumer == consumer).unwrap_or_else(|| {
                self.tallies.push(Tally { consumer, open: 0, open_suspects: 0 });
                self.tallies.len() - 1
            });
            self.tallies[index].open += open;
            self.tallies[index].open_suspects += span.history.suspicion.map_or(0, |_| open);
        }
        match span.phase {
            Phase::Due => match span.history.suspicion {
                Some(suspicion) => toggle(&mut self.suspects, (suspicion.rank(), range.start), present),
                None => {
                    toggle(&mut self.due, range.start, present);
                    if span.history.is_put_back {
                        toggle(&mut self.put_back, range.start, present);
                    }
                }
            },
            Phase::Exhausted(_) => toggle(&mut self.exhausted, range.start, present),
            Phase::Open { .. } | Phase::Acked if present => self.open += range.end - range.start,
            Phase::Open { .. } | Phase::Acked => self.open -= range.end - range.start,
            Phase::Waiting { .. } | Phase::Blocked => {}
        }
        if span.history.suspicion.is_some() && !matches!(span.phase, Phase::Acked | Phase::Exhausted(_)) {
            self.suspected = if present { self.suspected + 1 } else { self.suspected - 1 };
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

    pub fn has_suspects(&self) -> bool {
        self.index.suspected > 0
    }

    /// What has changed for each consumer since the last call.
    pub fn take_tallies(&mut self) -> Vec<Tally> {
        std::mem::take(&mut self.index.tallies)
    }

    /// The due suspect whose turn it is.
    pub fn first_suspect(&self) -> Option<(Suspicion, u64)> {
        let &(_, position) = self.index.suspects.first()?;
        Some((self.map.get(position)?.1.history.suspicion?, position))
    }

    /// The spans that are due or have a timer.
    pub fn in_play(&self) -> impl Iterator<Item = (Range<u64>, &Span)> {
        let Index { due, suspects, timers, .. } = &self.index;
        let starts = due.iter().chain(suspects.iter().map(|(_, start)| start));
        starts.chain(timers.iter().map(|(_, start)| start)).filter_map(|&start| self.map.get(start))
    }

    /// The first due position from `from` on that is not a suspect.
    pub fn first_due(&self, from: u64) -> Option<u64> {
        match self.map.get(from) {
            Some((_, span)) if span.phase == Phase::Due && span.history.suspicion.is_none() => Some(from),
            _ => self.index.due.range(from..).next().copied(),
        }
    }

    pub fn first_put_back(&self) -> Option<u64> {
        self.index.put_back.first().copied()
    }

    pub fn exhausted_ranges(&self) -> usize {
        self.index.exhausted.len()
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
