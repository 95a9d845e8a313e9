//! One sink's circuit breaker: how many requests may start, and whose fault a failure is. It reads no clock.
//!
//! A receiver that is unavailable says nothing about the event that met it. Such a failure counts only against an event
//! that stands out: the receiver has accepted another since it failed, and nothing suggests that the receiver is in
//! trouble. A few failures that nothing explains pause the sink, and it gets only probes until one is answered.

use std::collections::BTreeMap;
use std::time::Duration;

/// Unexplained failures in a row that pause the sink.
const PAUSE_AFTER: u32 = 3;
/// The first probes come soon, since a rate limit may be all that is wrong.
const FIRST_PROBE: Duration = Duration::from_millis(100);
const PROBE_GROWTH: u32 = 3;
const PROBE_PERIOD: Duration = Duration::from_secs(15);
/// The window after a pause. Two, so that one event that hangs does not hold up the rest.
const FIRST_WINDOW: usize = 2;
/// The window doubles at most this often.
const RAMP_STEP: Duration = Duration::from_secs(1);
/// The wait of an event that is handed back while the sink is not paused. It doubles three times.
const FIRST_WAIT: Duration = Duration::from_secs(1);
/// So many different events failing in a row are an outage.
const OUTAGE_EVENTS: usize = 8;
/// An event that has failed this often, each time with another accepted since, counts even at a receiver in trouble.
const CONCLUSIVE_FAILURES: u32 = 32;
/// Past it, the event that was tried longest ago is forgotten.
const MOST_SUSPECTS: usize = 1_024;

/// How a receiver was unavailable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trouble {
    /// The event was never sent: there was no connection, or no consent.
    Unreached,
    /// 429.
    Throttled,
    /// 502 to 504, or no answer.
    Unserved,
}

/// What becomes of an event that met an unavailable receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ruling {
    Count,
    /// No attempt is counted, and it comes again after this long.
    Release(Duration),
}

/// A request in flight.
#[derive(Clone, Copy)]
pub(super) struct Ticket<E> {
    event: E,
    number: u64,
    /// The breaker's count when it started.
    accepted: u64,
}

/// An event whose latest request met an unavailable receiver. Its times are numbers of requests.
struct Suspect {
    tried: u64,
    first_failed: u64,
    last_failed: u64,
    /// The breaker's counts at the start of its first request, and at its last failure.
    accepted: u64,
    recovered: u64,
    failures: u32,
    /// Those with another event accepted since the one before.
    witnessed: u32,
    /// Whether any of its requests got as far as the receiver.
    has_arrived: bool,
}

struct Pause {
    probe_at: Duration,
    gap: Duration,
}

/// `E` names an event.
pub(super) struct Breaker<E> {
    limit: usize,
    window: usize,
    widen_at: Duration,
    /// Requests up to this one were started under a wider window, and do not narrow it again.
    narrowed: u64,
    pause: Option<Pause>,
    started: u64,
    accepted: u64,
    latest_accepted: u64,
    /// Suspects that were then accepted. Each shows that the trouble was the receiver's.
    recovered: u64,
    /// What happened up to this request is no evidence: an outage ended there.
    outage_ended: u64,
    suspects: BTreeMap<E, Suspect>,
    /// Since the receiver last answered: the first few events with failures that did not count, and all such failures.
    unexplained_events: Vec<E>,
    unexplained: u32,
}

impl<E: Copy + Ord> Breaker<E> {
    /// `limit` is the most requests in flight. One that starts `paused` may probe at once.
    pub fn new(limit: usize, paused: bool) -> Breaker<E> {
        Breaker {
            limit,
            window: limit,
            widen_at: Duration::ZERO,
            narrowed: 0,
            pause: paused.then_some(Pause { probe_at: Duration::ZERO, gap: PROBE_PERIOD }),
            started: 0,
            accepted: 0,
            latest_accepted: 0,
            recovered: 0,
            outage_ended: 0,
            suspects: BTreeMap::new(),
            unexplained_events: Vec::new(),
            unexplained: 0,
        }
    }

    /// When the next probe is due, while the sink is paused.
    pub fn probe_at(&self) -> Option<Duration> {
        self.pause.as_ref().map(|pause| pause.probe_at)
    }

    /// How many requests may start now.
    pub fn room(&self, in_flight: usize, now: Duration) -> usize {
        match self.probe_at() {
            Some(due) => usize::from(due <= now && in_flight < self.limit),
            None => self.window.saturating_sub(in_flight),
        }
    }

    /// The event with the lowest rank makes the best probe: one that has not failed, or else the one that rested longest.
    pub fn rank(&self, event: E) -> u64 {
        self.suspects.get(&event).map_or(0, |suspect| suspect.tried)
    }

    pub fn start(&mut self, event: E, now: Duration) -> Ticket<E> {
        self.started += 1;
        if let Some(pause) = &mut self.pause {
            pause.gap = (pause.gap * PROBE_GROWTH).min(PROBE_PERIOD);
            pause.probe_at = now + pause.gap;
        }
        Ticket { event, number: self.started, accepted: self.accepted }
    }

    pub fn accepted(&mut self, ticket: Ticket<E>, now: Duration) {
        self.accepted += 1;
        self.latest_accepted = self.latest_accepted.max(ticket.number);
        if self.suspects.contains_key(&ticket.event) {
            self.recovered += 1;
            if self.pause.is_some() {
                self.outage_ended = self.started;
            }
        }
        self.answered(ticket, now);
    }

    /// The receiver has judged the event, for good or ill, so it is up.
    pub fn answered(&mut self, ticket: Ticket<E>, now: Duration) {
        self.suspects.remove(&ticket.event);
        if self.unexplained_events.len() >= OUTAGE_EVENTS {
            self.outage_ended = self.started;
        }
        self.unexplained_events.clear();
        self.unexplained = 0;
        if self.pause.take().is_some() {
            self.set_window(FIRST_WINDOW, now);
        } else if now >= self.widen_at {
            self.set_window(self.window * 2, now);
        }
    }

    pub fn unavailable(&mut self, ticket: Ticket<E>, trouble: Trouble, now: Duration) -> Ruling {
        let (counts, failures) = self.weigh(ticket, trouble);
        if counts {
            return Ruling::Count;
        }
        if self.unexplained_events.len() < OUTAGE_EVENTS && !self.unexplained_events.contains(&ticket.event) {
            self.unexplained_events.push(ticket.event);
        }
        self.unexplained = self.unexplained.saturating_add(1);
        if ticket.number > self.narrowed {
            self.narrowed = self.started;
            self.set_window(self.window / 2, now);
        }
        if self.unexplained >= PAUSE_AFTER {
            self.pause.get_or_insert(Pause { probe_at: now + FIRST_PROBE, gap: FIRST_PROBE });
        }
        Ruling::Release(if self.pause.is_some() { Duration::ZERO } else { FIRST_WAIT * (1 << (failures - 1).min(3)) })
    }

    fn set_window(&mut self, window: usize, now: Duration) {
        (self.window, self.widen_at) = (window.clamp(1, self.limit), now + RAMP_STEP);
    }

    /// Records a failure, and gives whether it counts against its event, and how many the event has had.
    fn weigh(&mut self, Ticket { event, number, accepted }: Ticket<E>, trouble: Trouble) -> (bool, u32) {
        let (now, recovered) = (self.started, self.recovered);
        let mut record = Suspect {
            tried: number,
            first_failed: now,
            last_failed: now,
            accepted,
            recovered,
            failures: 1,
            witnessed: 0,
            has_arrived: trouble != Trouble::Unreached,
        };
        let mut counts = false;
        if let Some(before) = self.suspects.remove(&event) {
            record.failures = before.failures.saturating_add(1);
            record.has_arrived |= before.has_arrived;
            if trouble != Trouble::Unreached && before.has_arrived {
                record.witnessed = before.witnessed + u32::from(self.latest_accepted > before.last_failed);
                counts = record.witnessed >= CONCLUSIVE_FAILURES && record.witnessed > before.witnessed;
                if before.first_failed > self.outage_ended {
                    (record.first_failed, record.accepted) = (before.first_failed, before.accepted);
                    counts |= self.stands_out(event, &before, trouble);
                }
            }
        }
        if self.suspects.len() >= MOST_SUSPECTS {
            let oldest = self.suspects.iter().min_by_key(|(_, suspect)| suspect.tried).map(|(&event, _)| event);
            self.suspects.retain(|&event, _| Some(event) != oldest);
        }
        let failures = record.failures;
        self.suspects.insert(event, record);
        (counts, failures)
    }

    fn stands_out(&self, event: E, suspect: &Suspect, trouble: Trouble) -> bool {
        let fails_alone = self.unexplained_events.iter().all(|&other| other == event);
        // A request that overlapped will do, except for a rate limit, which the last of a burst always meets so, or when
        // others have failed too, as they do at a receiver that finishes its requests and shuts down.
        let is_the_only_one = || self.suspects.values().all(|other| other.last_failed < suspect.first_failed);
        let other_accepted = self.latest_accepted > suspect.first_failed
            || (trouble == Trouble::Unserved && self.accepted > suspect.accepted && is_the_only_one());
        other_accepted && fails_alone && self.recovered == suspect.recovered
    }
}

#[cfg(test)]
mod tests;
