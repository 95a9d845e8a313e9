//! The consumers that have deliveries open: how many more each may have, and what its silence says about them.
//!
//! A consumer is taken to work through its deliveries in the order that they went out. One that it has not reached
//! yet waits its turn, and its ack timeout runs only from the consumer's last settlement.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use weirline_cursors::Suspicion;

use super::order::Puller;
use super::pace::{Allowance, Pace};
use super::{ConsumerId, TrackId};

/// How long a consumer is kept waiting for the sake of a suspect that is not strict: this long, or this share of the
/// ack timeout if that is less. A consumer that works in parallel or in batches would otherwise crawl after a restart.
const PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE_SHARE: u32 = 4;
/// How many stretches are remembered beyond one for each open delivery.
const SPARE_STRETCHES: usize = 1_024;

/// Who has a delivery, and where it stands among that consumer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Handout {
    pub consumer: ConsumerId,
    pub sequence: u64,
}

/// Deliveries that went out together from one track, in rising order.
pub(super) struct Stretch {
    pub sequence: u64,
    pub track: TrackId,
    pub positions: Range<u64>,
    at: Duration,
    finished_before: u64,
}

/// A run of timeouts with no settlement between them.
struct Lapse {
    /// The event that timed out first.
    first: (TrackId, u64),
    /// How many were open together, of the deliveries before `sequence`.
    crowd: u64,
    sequence: u64,
}

/// How a delivery stood at its consumer when it timed out or the consumer was lost.
#[derive(Clone, Copy)]
pub(super) struct Scene {
    /// How many deliveries were open there.
    pub crowd: u64,
    /// The stream is alive, and has gone on to later deliveries.
    pub passed_over: bool,
    /// The consumer has acked an event since it last fell silent.
    pub proven: bool,
    /// The stream fell silent over some other event, and has been so since.
    pub was_hung: bool,
    /// Another core fed the consumer too, and it has given no sign of life since that ended.
    pub was_shared: bool,
    /// It went out as a suspect when nothing else was waiting.
    pub unopposed: bool,
}

/// How many more deliveries a consumer may have, and when that rises without a settlement.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub events: u64,
    pub grows_at: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Holder {
    /// `None` for a pull.
    pace: Option<Pace>,
    puller: Option<Puller>,
    allowance: Allowance,
    is_hungry: bool,
    open: u64,
    open_suspects: u64,
    /// The narrowest terms of its open suspects.
    company: Option<(u32, bool)>,
    unopposed: bool,
    /// Since when a suspect has kept it waiting.
    wary_since: Option<Duration>,
    sequence: u64,
    /// What it has yet to reach.
    ahead: VecDeque<Stretch>,
    /// The sequence and position that it has reached, and when.
    reached: Option<((u64, u64), Duration)>,
    finished: u64,
    /// When it last settled a delivery, or got one while it had none.
    active_at: Duration,
    proven: bool,
    was_shared: bool,
    lapse: Option<Lapse>,
}

impl Holder {
    pub fn attached(pace: Pace) -> Holder {
        Holder { pace: Some(pace), ..Holder::default() }
    }

    pub fn pull(puller: Puller) -> Holder {
        Holder { puller: Some(puller), ..Holder::default() }
    }

    pub fn puller(&self) -> Option<Puller> {
        self.puller
    }

    /// Its open deliveries, and when it last settled one or got one while it had none.
    pub fn activity(&self) -> (u64, Duration) {
        (self.open, self.active_at)
    }

    pub fn is_pull(&self) -> bool {
        self.pace.is_none()
    }

    pub fn is_internal(&self) -> bool {
        self.pace == Some(Pace::Internal)
    }

    pub fn is_idle(&self) -> bool {
        self.open == 0
    }

    pub fn has_lapsed(&self) -> bool {
        self.lapse.is_some()
    }

    /// Whether it has handled an event. Otherwise its failure on a suspect would prove nothing.
    pub fn is_proven(&self) -> bool {
        self.proven
    }

    /// Other cores have stopped feeding the consumer. The reason may be that one of their events has killed it.
    pub fn end_sharing(&mut self) {
        self.was_shared = !self.is_pull();
    }

    /// The room for ordinary events, or for a `suspect`.
    pub fn room(&mut self, suspect: Option<&Suspicion>, ack_timeout: Duration, now: Duration) -> Room {
        let (mut limit, mut grows_at) = match self.pace {
            Some(Pace::Internal) => return Room { events: u64::MAX, grows_at: None },
            None => (u64::MAX, None),
            Some(Pace::Fixed(size)) => (size.into(), None),
            Some(Pace::Adaptive) => {
                let silence = if self.is_idle() { Duration::ZERO } else { now - self.active_at };
                let (size, grows_in) = self.allowance.after(silence, self.has_lapsed());
                (size.max(self.open + u64::from(self.is_hungry)), grows_in.map(|wait| now + wait))
            }
        };
        for (company, strict) in self.company.into_iter().chain(suspect.map(|it| (it.company, it.strict))) {
            if !strict && !self.is_pull() && !self.is_idle() {
                let until = *self.wary_since.get_or_insert(now) + PATIENCE.min(ack_timeout / PATIENCE_SHARE);
                if until <= now {
                    continue;
                }
                grows_at = Some(grows_at.map_or(until, |at| at.min(until)));
            }
            limit = limit.min(company.into());
        }
        Room { events: limit.saturating_sub(self.open), grows_at }
    }

    /// The consumer has taken up all that it was sent, and asks for more.
    pub fn hunger(&mut self) {
        self.allowance.widen(self.open);
        self.is_hungry = true;
    }

    /// Notes deliveries that are going out, and gives their sequence.
    pub fn hand(&mut self, track: TrackId, positions: Range<u64>, now: Duration) -> u64 {
        if self.is_internal() {
            return 0;
        }
        if self.is_idle() {
            self.active_at = now;
        }
        self.is_hungry = false;
        match self.ahead.back_mut() {
            Some(last) if (last.track, last.at) == (track, now) && last.positions.end <= positions.start => {
                last.positions.end = positions.end;
            }
            _ => {
                self.sequence += 1;
                let (sequence, finished_before) = (self.sequence, self.finished);
                self.ahead.push_back(Stretch { sequence, track, positions, at: now, finished_before });
            }
        }
        self.sequence
    }

    /// Keeps the consumer to a suspect's terms while that is open.
    pub fn isolate(&mut self, suspicion: &Suspicion, unopposed: bool) {
        let (company, strict) = self.company.unwrap_or((u32::MAX, false));
        self.company = Some((company.min(suspicion.company), strict || suspicion.strict));
        self.unopposed = unopposed;
    }

    /// Follows the tracks' count of its open deliveries.
    pub fn count(&mut self, open: i64, open_suspects: i64) {
        self.open = self.open.strict_add_signed(open);
        self.open_suspects = self.open_suspects.strict_add_signed(open_suspects);
        if self.open_suspects == 0 {
            (self.company, self.unopposed) = (None, false);
        }
        if self.is_idle() {
            self.wary_since = None;
            self.ahead.clear();
        }
        let spent = self.ahead.len().saturating_sub(self.open as usize + SPARE_STRETCHES);
        self.ahead.drain(..spent);
    }

    /// Notes an ack or a nack of open deliveries, and gives those before them that it has thereby passed.
    pub fn finish(
        &mut self,
        sequence: u64,
        positions: Range<u64>,
        is_ack: bool,
        ack_timeout: Duration,
        now: Duration,
    ) -> Vec<Stretch> {
        self.finished += positions.end - positions.start;
        (self.active_at, self.lapse, self.was_shared) = (now, None, false);
        self.proven |= is_ack;
        if self.is_internal() || self.has_reached(sequence, positions.start) {
            return Vec::new();
        }
        self.reached = Some(((sequence, positions.end), now));
        let earlier = self.ahead.partition_point(|stretch| stretch.sequence < sequence);
        let mut passed: Vec<_> = self.ahead.drain(..earlier).collect();
        if let Some(own) = self.ahead.front_mut().filter(|stretch| stretch.sequence == sequence) {
            self.allowance.observe(self.finished - own.finished_before, now - own.at, ack_timeout);
            if own.positions.start < positions.start {
                passed.push(Stretch { positions: own.positions.start..positions.start, ..*own });
            }
            own.positions.start = positions.end;
        }
        self.ahead.pop_front_if(|stretch| stretch.positions.is_empty());
        passed
    }

    /// The earliest time at which a delivery may time out, if it still waits its turn.
    pub fn reprieve(&self, sequence: u64, position: u64, ack_timeout: Duration) -> Option<Duration> {
        let (_, settled_at) = self.reached.filter(|_| !self.has_reached(sequence, position))?;
        Some(settled_at.max(self.active_at) + ack_timeout)
    }

    /// How a delivery stands as the consumer is lost.
    pub fn scene(&self, sequence: u64, place: (TrackId, u64)) -> Scene {
        let lapse = self.lapse.as_ref();
        Scene {
            crowd: lapse.filter(|lapse| sequence <= lapse.sequence).map_or(0, |lapse| lapse.crowd).max(self.open),
            passed_over: false,
            proven: self.proven,
            was_hung: lapse.is_some_and(|lapse| lapse.first != place),
            was_shared: self.was_shared,
            unopposed: self.unopposed,
        }
    }

    /// How a delivery stands as it times out. Unless the stream has passed it over, the stream has lapsed.
    pub fn time_out(&mut self, sequence: u64, place: (TrackId, u64), ack_timeout: Duration, now: Duration) -> Scene {
        let scene = self.scene(sequence, place);
        let is_alive = self.reached.is_some_and(|(_, at)| now - at <= ack_timeout / 2) || scene.crowd == 1;
        if !self.is_pull() && is_alive && self.has_reached(sequence, place.1) {
            return Scene { passed_over: true, ..scene };
        }
        let first = self.lapse.as_ref().map_or(place, |lapse| lapse.first);
        self.lapse = Some(Lapse { first, crowd: scene.crowd, sequence: self.sequence });
        (self.allowance, self.proven, self.is_hungry) = (Allowance::default(), false, false);
        self.was_shared = false;
        scene
    }

    fn has_reached(&self, sequence: u64, position: u64) -> bool {
        self.reached.is_some_and(|(reached, _)| (sequence, position) < reached)
    }
}
