//! The breaker between a model of the dispatcher, with its default retries, and receivers of each kind.

use std::collections::BTreeSet;

use super::*;

const LIMIT: usize = 16;
const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const ROUND_TRIP: Duration = Duration::from_millis(20);

type Answer = Result<(), Trouble>;

struct Rig {
    breaker: Breaker<u32>,
    now: Duration,
    /// Events that are ready, those that will be, and requests by the time of their answers.
    ready: BTreeSet<u32>,
    later: BTreeSet<(Duration, u32)>,
    in_flight: BTreeMap<(Duration, u64), (Ticket<u32>, Answer)>,
    attempts: BTreeMap<u32, u32>,
    accepted: usize,
    dead: BTreeSet<u32>,
    /// Each request's time and event, and the number then in flight.
    requests: Vec<(Duration, u32, usize)>,
}

impl Rig {
    fn with(events: u32) -> Rig {
        let (later, in_flight, attempts, accepted, dead, requests) = Default::default();
        let (breaker, ready) = (Breaker::new(LIMIT, false), (0..events).collect());
        Rig { breaker, now: Duration::ZERO, ready, later, in_flight, attempts, accepted, dead, requests }
    }

    /// `receiver` is told the time, the event and how many others it is serving, and says how long it takes too.
    fn run(&mut self, span: Duration, mut receiver: impl FnMut(Duration, u32, usize) -> (Answer, Duration)) {
        let end = self.now + span;
        while self.now < end {
            while let Some(&(at, event)) = self.later.first().filter(|(at, _)| *at <= self.now) {
                self.later.remove(&(at, event));
                self.ready.insert(event);
            }
            while let Some(entry) = self.in_flight.first_entry().filter(|entry| entry.key().0 <= self.now) {
                let (ticket, answer) = entry.remove();
                self.settle(ticket, answer);
            }
            while self.breaker.room(self.in_flight.len(), self.now) > 0 {
                let choice = if self.breaker.probe_at().is_some() { LIMIT } else { 1 };
                let best = self.ready.iter().take(choice).min_by_key(|&&event| self.breaker.rank(event));
                let Some(&event) = best else { break };
                self.ready.remove(&event);
                let ticket = self.breaker.start(event, self.now);
                let serving = self.in_flight.values().filter(|(_, answer)| answer.is_ok()).count();
                let (answer, takes) = receiver(self.now, event, serving);
                self.in_flight.insert((self.now + takes, ticket.number), (ticket, answer));
                self.requests.push((self.now, event, self.in_flight.len()));
            }
            let (answer, retry) = (self.in_flight.keys().next().map(|it| it.0), self.later.first().map(|it| it.0));
            let probe = self.breaker.probe_at().filter(|&at| at > self.now);
            self.now = [answer, retry, probe].into_iter().flatten().fold(end, Duration::min).max(self.now);
        }
    }

    fn settle(&mut self, ticket: Ticket<u32>, answer: Answer) {
        let Err(trouble) = answer else {
            self.accepted += 1;
            return self.breaker.accepted(ticket, self.now);
        };
        let wait = match self.breaker.unavailable(ticket, trouble, self.now) {
            Ruling::Release(wait) => wait,
            Ruling::Count => match self.attempts.entry(ticket.event).and_modify(|it| *it += 1).or_insert(1) {
                6 => return self.dead.extend([ticket.event]),
                attempts => Duration::from_secs(1 << (*attempts - 1)),
            },
        };
        self.later.insert((self.now + wait, ticket.event));
    }

    fn run_with(&mut self, span: Duration, mut receiver: impl FnMut(u32) -> Answer) {
        self.run(span, |_, event, _| (receiver(event), ROUND_TRIP));
    }

    fn publish_every(&mut self, period: Duration, events: std::ops::Range<u32>) {
        self.later.extend(events.zip(1..).map(|(event, turn)| (self.now + period * turn, event)));
    }
}

#[test]
fn outage_of_three_days_gets_a_few_probes_a_minute_and_costs_no_attempt() {
    for (trouble, takes) in
        [(Trouble::Unreached, ROUND_TRIP), (Trouble::Throttled, ROUND_TRIP), (Trouble::Unserved, MINUTE / 2)]
    {
        for events in [1, 2, 500] {
            let mut rig = Rig::with(events);
            rig.run(3 * DAY, |_, _, _| (Err(trouble), takes));
            assert_eq!(rig.attempts, BTreeMap::new(), "{trouble:?}");
            let within = |from| rig.requests.iter().filter(move |it| (from..from + MINUTE).contains(&it.0));
            assert!(within(Duration::ZERO).count() <= LIMIT + 10, "{trouble:?}");
            for from in [3 * MINUTE, DAY, 3 * DAY - MINUTE] {
                let probes: Vec<u32> = within(from).map(|it| it.1).collect();
                assert!((2..=4).contains(&probes.len()), "{trouble:?} {probes:?}");
                assert_eq!(BTreeSet::from_iter(&probes).len(), probes.len().min(events as usize), "{probes:?}");
            }
            rig.run_with(MINUTE, |_| Ok(()));
            assert_eq!((rig.accepted, rig.attempts.len()), (events as usize, 0), "{trouble:?}");
        }
    }
}

#[test]
fn receiver_that_returns_is_ramped_up_and_has_its_backlog_within_a_minute() {
    let mut rig = Rig::with(500);
    rig.run_with(DAY, |_| Err(Trouble::Unreached));
    rig.requests.clear();
    rig.run(MINUTE, |_, _, _| (Ok(()), Duration::from_millis(900)));
    let first = rig.requests[0].0;
    let peak = |seconds| rig.requests.iter().filter(|it| (it.0 - first).as_secs() < seconds).map(|it| it.2).max();
    assert_eq!((peak(2), peak(10), rig.accepted), (Some(FIRST_WINDOW), Some(LIMIT), 500));
}

#[test]
fn event_that_fails_while_others_succeed_becomes_a_dead_letter() {
    for (trouble, poison) in [
        (Trouble::Unserved, vec![0]),
        (Trouble::Unserved, vec![99]),
        (Trouble::Throttled, vec![0]),
        (Trouble::Unserved, vec![3, 20, 21, 50, 70]),
    ] {
        let mut rig = Rig::with(100);
        rig.run_with(MINUTE, |event| if poison.contains(&event) { Err(trouble) } else { Ok(()) });
        assert_eq!((Vec::from_iter(rig.dead), rig.accepted), (poison.clone(), 100 - poison.len()));
    }
}

#[test]
fn receiver_that_finishes_one_request_as_it_shuts_down_costs_the_others_nothing() {
    let mut rig = Rig::with(5);
    rig.run(
        DAY,
        |_, event, _| if event == 0 { (Ok(()), 10 * ROUND_TRIP) } else { (Err(Trouble::Unserved), ROUND_TRIP) },
    );
    assert_eq!((rig.accepted, rig.attempts.len(), rig.breaker.probe_at().is_some()), (1, 0, true));
}

#[test]
fn events_that_paused_the_sink_by_themselves_become_dead_letters_once_others_succeed() {
    for poisons in [1, 2, 5] {
        let mut rig = Rig::with(poisons);
        let receiver = |event| if event < poisons { Err(Trouble::Unserved) } else { Ok(()) };
        rig.run_with(DAY, receiver);
        assert!(rig.dead.is_empty() && rig.breaker.probe_at().is_some());
        rig.ready.insert(100);
        rig.run_with(MINUTE, receiver);
        assert_eq!((rig.dead.len(), rig.accepted), (poisons as usize, 1));
    }
}

#[test]
fn many_events_that_always_fail_become_dead_letters_amid_other_traffic() {
    let mut rig = Rig::with(12);
    rig.publish_every(10 * ROUND_TRIP, 100..1_100);
    rig.run_with(5 * MINUTE, |event| if event < 12 { Err(Trouble::Unserved) } else { Ok(()) });
    assert_eq!((rig.dead.len(), rig.accepted), (12, 1_000));
}

#[test]
fn failing_event_is_found_after_an_outage_and_at_a_receiver_that_is_always_a_little_flaky() {
    let mut rig = Rig::with(500);
    rig.run_with(DAY, |_| Err(Trouble::Unserved));
    rig.run_with(2 * MINUTE, |event| if event == 0 { Err(Trouble::Unserved) } else { Ok(()) });
    assert_eq!((Vec::from_iter(rig.dead), rig.accepted), (vec![0], 499));

    let (mut rig, mut requests) = (Rig::with(1), 0);
    rig.publish_every(ROUND_TRIP, 1..30_000);
    rig.run_with(11 * MINUTE, |event| {
        requests += 1;
        if event == 0 || requests % 23 == 0 { Err(Trouble::Unserved) } else { Ok(()) }
    });
    assert_eq!((Vec::from_iter(rig.dead), rig.accepted), (vec![0], 29_999));
}

#[test]
fn rate_limit_costs_no_event() {
    for (quota, period_ms, events) in
        [(100, 60_000, 101), (100, 60_000, 1_002), (1, 60_000, 5), (10, 1_000, 2_000), (1, 50, 2_000)]
    {
        let (mut rig, mut used) = (Rig::with(events), (0, 0));
        rig.run(20 * MINUTE, |now, _, _| {
            let period = now.as_millis() / period_ms;
            used = (period, if used.0 == period { used.1 + 1 } else { 1 });
            (if used.1 <= quota { Ok(()) } else { Err(Trouble::Throttled) }, ROUND_TRIP)
        });
        assert_eq!((rig.accepted, rig.dead.len()), (events as usize, 0), "{quota} in {period_ms} ms");
    }
}

#[test]
fn receiver_with_few_workers_is_kept_busy_and_costs_no_event() {
    for workers in [1, 3] {
        let mut rig = Rig::with(1_000);
        rig.run(3 * MINUTE / workers, |_, _, serving| match serving < workers as usize {
            true => (Ok(()), 5 * ROUND_TRIP),
            false => (Err(Trouble::Unserved), ROUND_TRIP),
        });
        assert_eq!((rig.accepted, rig.dead.len()), (1_000, 0), "{workers}");
    }
}

#[test]
fn receiver_that_flaps_or_fails_at_random_costs_no_event() {
    let mut rig = Rig::with(5_000);
    rig.run(DAY, |now, _, _| (if now.as_secs() % 600 < 16 { Ok(()) } else { Err(Trouble::Unserved) }, 10 * ROUND_TRIP));
    assert_eq!((rig.accepted, rig.dead.len()), (5_000, 0));

    for seed in 1..=50u64 {
        let (mut rig, mut random) = (Rig::with(500), seed);
        rig.run_with(DAY, |_| {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            if random >> 62 == 0 { Err(Trouble::Unserved) } else { Ok(()) }
        });
        assert_eq!((rig.accepted, rig.dead.len()), (500, 0), "seed {seed}");
    }
}

#[test]
fn memory_is_bounded_however_many_events_fail() {
    let mut breaker = Breaker::new(LIMIT, false);
    for event in 0..2 * MOST_SUSPECTS {
        let ticket = breaker.start(event, Duration::ZERO);
        breaker.unavailable(ticket, Trouble::Unserved, Duration::ZERO);
    }
    assert_eq!((breaker.suspects.len(), breaker.unexplained_events.len()), (MOST_SUSPECTS, OUTAGE_EVENTS));
}

#[test]
fn event_that_never_reached_the_receiver_has_not_failed_before() {
    let mut breaker = Breaker::new(LIMIT, false);
    let mut send = |event: u32, answer: Answer| {
        let ticket = breaker.start(event, Duration::ZERO);
        match answer {
            Ok(()) => {
                breaker.accepted(ticket, Duration::ZERO);
                false
            }
            Err(trouble) => matches!(breaker.unavailable(ticket, trouble, Duration::ZERO), Ruling::Count),
        }
    };
    let answers = [
        (0, Err(Trouble::Unreached)),
        (1, Ok(())),
        (0, Err(Trouble::Unserved)),
        (2, Ok(())),
        (0, Err(Trouble::Unserved)),
    ];
    assert_eq!(answers.map(|(event, answer)| send(event, answer)), [false, false, false, false, true]);
}
