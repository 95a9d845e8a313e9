//! Random publishes, settlements, timeouts, seeks, crashes and failed writes, against a model that keeps a plain record
//! for every event.

use std::collections::{BTreeMap, BTreeSet};

use weirline_control::delivery::{Command, ConfigChange};
use weirline_cursors::{self as cursors, CursorWrite, Lane, Outcome};
use weirline_delivery::dispatcher::{ConsumerId, Lettering, Order, Pace, Read};
use weirline_delivery::{Deliveries, DeliveryRange, SettleStatus, Settlement};
use weirline_record::{Event, KeyHash, Offset, PartitionId};

use super::rig::{KEY, NACK, Rig, event};

const SEEDS: u64 = 200;
const STEPS: usize = 400;
const PARTITIONS: u32 = 2;
/// So many that a key's queue holds only a few events, and the others are parked.
const TOPIC_PARTITIONS: u32 = 1_024;
const ACK_TIMEOUT_MS: u64 = 100;
const BACKOFF_MS: u64 = 40;
const MAX_ATTEMPTS: u32 = 2;

/// A partition, a lane and a position in it.
type Place = (u32, Lane, u64);

#[derive(Clone, Copy)]
struct Open {
    range: DeliveryRange,
    /// `None` once it has acked.
    consumer: Option<ConsumerId>,
    deadline_ms: u64,
    /// Its place among all deliveries.
    number: usize,
    /// Its consumer has settled a later one.
    is_passed: bool,
}

#[derive(Clone)]
struct Record {
    event: Event,
    offset: u64,
    /// The least and the most attempts that may have been counted. A delivery tells which it is.
    failures: (u32, u32),
    stored_failures: u32,
    was_delivered: bool,
    open: Option<Open>,
    not_before_ms: u64,
    /// The metadata has it as acked, buried or sought past.
    stored: bool,
    /// And the dispatcher has been told so.
    retired: bool,
}

impl Record {
    fn new(event: Event, offset: u64, settled: bool) -> Record {
        Record {
            event,
            offset,
            failures: (0, 0),
            was_delivered: false,
            stored_failures: 0,
            open: None,
            not_before_ms: 0,
            stored: settled,
            retired: settled,
        }
    }

    fn is_wanted(&self) -> bool {
        self.event.view().event_type() == "yes"
    }

    fn end_delivery(&mut self, counts: bool, may_count: bool, not_before_ms: u64) {
        self.failures = (self.failures.0 + u32::from(counts), self.failures.1 + u32::from(may_count));
        (self.open, self.not_before_ms) = (None, not_before_ms);
    }
}

/// A write under way, and what the model says is in it.
struct Flight {
    writes: Vec<CursorWrite>,
    acks: Vec<(DeliveryRange, bool)>,
    failures: Vec<(Place, u32)>,
}

struct Model {
    rig: Rig,
    random: fastrand::Rng,
    ordered: bool,
    max_in_flight: usize,
    /// The most events in one publish.
    burst: u64,
    /// How many parked events were reopened.
    reopened: usize,
    records: BTreeMap<Place, Record>,
    dead: BTreeSet<(u32, u64)>,
    delivered: BTreeSet<DeliveryRange>,
    recent: Vec<DeliveryRange>,
    /// Each with whether it came after its delivery had ended.
    acks: Vec<(DeliveryRange, bool)>,
    flight: Option<Flight>,
    reads: Vec<Read>,
    lettering: Option<(Lettering, Option<cursors::Command>)>,
    /// Writes that were reported as failed and may commit yet.
    strays: Vec<Flight>,
}

fn place_of(range: &DeliveryRange) -> Place {
    let partition = range.cursor.partition.0;
    if range.replay == 0 { (partition, Lane::Log, range.offset.0) } else { (partition, Lane::Replay, range.replay) }
}

impl Model {
    fn new(seed: u64, has_long_queues: bool) -> Model {
        let mut random = fastrand::Rng::with_seed(seed);
        let (ordered, max_in_flight) = (random.bool() || has_long_queues, random.u32(1..20));
        let change = ConfigChange {
            filters: Some(r#"[{"exact":{"type":"yes"}}]"#.into()),
            ordered: Some(ordered),
            ack_timeout_ms: Some(ACK_TIMEOUT_MS),
            max_attempts: Some(MAX_ATTEMPTS),
            backoff_ms: Some(vec![BACKOFF_MS]),
            max_in_flight: Some(max_in_flight * TOPIC_PARTITIONS / PARTITIONS),
            ..ConfigChange::default()
        };
        Model {
            rig: Rig::holding(PARTITIONS as usize, TOPIC_PARTITIONS, change),
            random,
            ordered,
            max_in_flight: max_in_flight as usize,
            burst: if has_long_queues { 80 } else { 5 },
            reopened: 0,
            records: BTreeMap::new(),
            dead: BTreeSet::new(),
            delivered: BTreeSet::new(),
            recent: Vec::new(),
            acks: Vec::new(),
            flight: None,
            reads: Vec::new(),
            lettering: None,
            strays: Vec::new(),
        }
    }

    fn step(&mut self) {
        let (consumer, fails) = (ConsumerId(self.random.u64(..3)), self.random.u8(..4) == 0);
        match self.random.u8(..100) {
            0..8 if self.records.len() < 400 => self.publish(),
            0..8 => self.settle_any(Settlement::Ack),
            8..28 => drop(self.fill(consumer)),
            28..42 => self.read(),
            42..50 => self.settle_any(Settlement::Ack),
            50..59 => self.settle_any(NACK),
            59 => self.settle_any(Settlement::Release { delay_ms: Some(BACKOFF_MS) }),
            60..62 => self.settle_any(Settlement::Extend),
            62..76 => self.write(fails),
            76..84 => {
                let ms = self.random.u64(..70);
                self.advance(ms);
            }
            84..92 => self.dead_letter(fails),
            92..94 => self.disconnect(consumer),
            94 => self.rig.dispatcher.rest(),
            95 => self.replay(),
            96 => self.seek(),
            97 => self.crash(),
            _ => self.strays.pop().into_iter().for_each(|stray| drop(self.commit(&stray))),
        }
        self.check_store();
    }

    fn publish(&mut self) {
        let partition = self.random.u32(..PARTITIONS);
        let first = self.rig.end(partition);
        let mut events = Vec::new();
        for offset in first..first + self.random.u64(1..=self.burst) {
            let (kind, key) = (if self.random.u8(..4) == 0 { "no" } else { "yes" }, self.random.u8(..4).to_string());
            events.push(event(&format!("{partition}-{offset}"), kind, &[("partitionkey", &key)]));
            self.records
                .insert((partition, Lane::Log, offset), Record::new(events[events.len() - 1].clone(), offset, false));
        }
        self.rig.publish(partition, &events);
    }

    fn read(&mut self) {
        self.reads.extend(std::iter::from_fn(|| self.rig.dispatcher.poll_read()));
        if !self.reads.is_empty() {
            let read = self.reads.swap_remove(self.random.usize(..self.reads.len()));
            let page = self.rig.page(read.cursor, read.lane, read.from, self.random.usize(1..400));
            self.rig.dispatcher.take_page(&read, page);
        }
    }

    fn fill(&mut self, consumer: ConsumerId) -> Deliveries {
        let max = self.random.u32(1..8);
        let mut order = Order::new(consumer, max, usize::MAX);
        self.rig.dispatcher.attach(consumer, if consumer.0 == 0 { Pace::Adaptive } else { Pace::Fixed(12) });
        self.rig.dispatcher.fill(&mut order, self.rig.now);
        let deliveries = order.deliveries.open().unwrap();
        assert!(deliveries.count() <= max as usize && deliveries.gaps.is_empty());
        for (range, event) in deliveries.runs.iter().flat_map(|run| run.iter()) {
            let (place, now_ms) = (place_of(&range), self.rig.now.wall_ms);
            let earlier = self.records.range((place.0, place.1, 0)..place).map(|(_, record)| record);
            for earlier in earlier.filter(|earlier| earlier.is_wanted() && !earlier.retired) {
                if self.ordered {
                    assert_ne!(
                        earlier.event.view().partition_key(),
                        event.partition_key(),
                        "{range:?} overtook its key"
                    );
                } else if (range.attempt, range.round) == (1, 0) {
                    assert!(earlier.was_delivered, "{range:?} overtook a first attempt");
                }
            }
            for (other, record) in self.records.iter().filter(|(other, _)| self.ordered && other.0 == place.0) {
                let is_out = record.open.is_some() && !record.retired;
                assert!(!is_out || record.event.view().partition_key() != event.partition_key(), "{other:?} is out");
            }
            let record = self.records.get_mut(&place).unwrap();
            assert_eq!((&*event.encoded(), range.offset.0), (&record.event.bytes()[..], record.offset));
            assert!(
                record.is_wanted() && !record.retired && record.open.is_none(),
                "{range:?} was not to be delivered"
            );
            assert!((record.failures.0..=record.failures.1).contains(&(range.attempt - 1)), "{range:?}");
            (record.failures, record.was_delivered) = ((range.attempt - 1, range.attempt - 1), true);
            assert!(
                range.attempt <= MAX_ATTEMPTS && now_ms >= record.not_before_ms,
                "{range:?} came too soon or too often"
            );
            assert!(self.delivered.insert(range), "{range:?} was used twice");
            let (deadline_ms, number) = (now_ms + ACK_TIMEOUT_MS, self.recent.len());
            record.open = Some(Open { range, consumer: Some(consumer), deadline_ms, number, is_passed: false });
            self.recent.push(range);
        }
        assert!(deliveries.is_empty() || self.open() <= self.max_in_flight);
        deliveries
    }

    fn open(&self) -> usize {
        self.records.values().filter(|record| record.open.is_some() && !record.retired).count()
    }

    fn settle_any(&mut self, settlement: Settlement) {
        let back = self.random.usize(..8).min(self.random.usize(..20));
        if let Some(&range) = self.recent.iter().rev().nth(back) {
            self.settle(range, settlement);
        }
    }

    fn is_current(&self, range: &DeliveryRange) -> bool {
        range.cursor.epoch == self.rig.cursor(range.cursor.partition.0).tenure.epoch
    }

    fn settle(&mut self, range: DeliveryRange, settlement: Settlement) {
        let (status, now_ms) = (self.rig.dispatcher.settle(&range, &settlement, self.rig.now), self.rig.now.wall_ms);
        if !self.is_current(&range) {
            return assert_eq!(status, SettleStatus::Stale);
        }
        assert_eq!(status, SettleStatus::Ok);
        let record = self.records.get_mut(&place_of(&range)).unwrap();
        let open = record.open.filter(|open| open.range == range && open.consumer.is_some() && !record.retired);
        match settlement {
            Settlement::Ack => {
                self.acks.push((range, record.open.is_none() || record.retired));
                record.open = Some(Open { range, consumer: None, deadline_ms: u64::MAX, number: 0, is_passed: false });
            }
            Settlement::Nack { .. } if open.is_some() => record.end_delivery(true, true, now_ms + BACKOFF_MS),
            Settlement::Nack { .. } if record.open.is_none() => {
                (record.failures.1, record.not_before_ms) = (record.failures.1.max(range.attempt), 0);
            }
            Settlement::Release { .. } if open.is_some() => record.end_delivery(false, false, now_ms + BACKOFF_MS),
            Settlement::Extend if open.is_some() => {
                record.open = open.map(|open| Open { deadline_ms: now_ms + ACK_TIMEOUT_MS, ..open });
            }
            _ => {}
        }
        let is_progress = matches!(settlement, Settlement::Ack | Settlement::Nack { .. });
        let Some(done) = open.filter(|_| is_progress) else { return };
        let others = self.records.values_mut().filter_map(|record| record.open.as_mut());
        for other in others.filter(|other| other.consumer == done.consumer && !other.is_passed) {
            (other.deadline_ms, other.is_passed) = (now_ms + ACK_TIMEOUT_MS, other.number < done.number);
        }
    }

    fn advance(&mut self, ms: u64) {
        self.rig.advance(ms);
        let now_ms = self.rig.now.wall_ms;
        self.end_in_silence(|open| open.deadline_ms <= now_ms, now_ms + BACKOFF_MS);
    }

    fn disconnect(&mut self, consumer: ConsumerId) {
        self.rig.dispatcher.disconnect(consumer, false, self.rig.now);
        self.end_in_silence(|open| open.consumer == Some(consumer), 0);
    }

    /// Only an event that was alone at its consumer, or that the consumer passed over, may lose an attempt.
    fn end_in_silence(&mut self, ends: impl Fn(&Open) -> bool, not_before_ms: u64) {
        let all: Vec<_> = self.records.values().filter(|it| !it.retired).filter_map(|record| record.open).collect();
        for record in self.records.values_mut() {
            let Some(open) = record.open.filter(&ends) else { continue };
            let beside = || all.iter().filter(|other| other.consumer == open.consumer);
            // One that was passed over may time out first, and leave another alone.
            let is_alone = beside().all(|other| other.number == open.number || (other.is_passed && ends(other)));
            record.end_delivery(false, is_alone || open.is_passed, not_before_ms);
        }
    }

    /// Starts a write, or ends the one under way. One that fails may have committed, may commit later, or never.
    fn write(&mut self, fails: bool) {
        let Some(flight) = self.flight.take() else {
            let failures = self.records.iter().map(|(&place, record)| (place, record.failures.0)).collect();
            let writes = self.rig.dispatcher.take_writes(|_| true, self.rig.now);
            return self.flight = Some(Flight { writes, acks: std::mem::take(&mut self.acks), failures });
        };
        if fails {
            flight.writes.iter().for_each(|write| self.rig.dispatcher.written(write, false));
            self.acks.extend(&flight.acks);
            match self.random.u8(..3) {
                0 => drop(self.commit(&flight)),
                1 => self.strays.push(flight),
                _ => {}
            }
            return;
        }
        for (write, taken) in flight.writes.iter().zip(self.commit(&flight)) {
            self.rig.dispatcher.written(write, taken);
        }
        for (ack, _) in flight.acks.iter().filter(|(ack, _)| self.is_current(ack)).collect::<Vec<_>>() {
            self.records.get_mut(&place_of(ack)).unwrap().retired = true;
        }
    }

    fn commit(&mut self, flight: &Flight) -> Vec<bool> {
        let taken = self.rig.commit(flight.writes.clone());
        for (write, &taken) in flight.writes.iter().zip(&taken) {
            let (partition, lane) = (write.cursor.partition.0, write.lane);
            self.reopened += write.parked.reopened.len();
            assert_eq!(taken, write.epoch == self.rig.cursor(partition).tenure.epoch);
            for (place, failures) in
                flight.failures.iter().filter(|(place, _)| taken && (place.0, place.1) == (partition, lane))
            {
                let record = self.records.get_mut(place).unwrap();
                record.stored_failures = record.stored_failures.max(*failures);
            }
        }
        for (ack, is_late) in flight.acks.iter().filter(|(ack, _)| self.is_current(ack)).collect::<Vec<_>>() {
            if *is_late {
                self.dead.remove(&(ack.cursor.partition.0, ack.offset.0));
            }
            self.records.get_mut(&place_of(ack)).unwrap().stored = true;
        }
        taken
    }

    /// Takes a lettering one step on.
    fn dead_letter(&mut self, fails: bool) {
        let now = self.rig.now;
        match self.lettering.take() {
            None => self.lettering = self.rig.dispatcher.poll_dead_lettering().map(|lettering| (lettering, None)),
            Some((lettering, _)) if fails && self.random.bool() => {
                self.rig.dispatcher.end_dead_lettering(&lettering, false, now)
            }
            Some((mut lettering, None)) => match self.rig.append_letters(&mut lettering) {
                Some(command) => self.lettering = Some((lettering, Some(command))),
                None => self.rig.dispatcher.end_dead_lettering(&lettering, true, now),
            },
            Some((lettering, Some(command))) => {
                let cursors::Command::DeadLetter(letters) = command.clone() else { panic!("it records dead letters") };
                let current = lettering.epoch == self.rig.cursor(lettering.cursor.partition.0).tenure.epoch;
                assert_eq!(matches!(self.rig.record(command), Outcome::Count(_)), current);
                self.rig.dispatcher.end_dead_lettering(&lettering, current && !fails, now);
                for (position, place) in
                    letters.positions.into_iter().flatten().zip(letters.stored_at.0..).filter(|_| current)
                {
                    let letter = &self.rig.letters[place as usize];
                    let record =
                        self.records.get_mut(&(lettering.cursor.partition.0, lettering.lane, position)).unwrap();
                    assert!(letter.attempts == MAX_ATTEMPTS && record.failures.1 >= MAX_ATTEMPTS);
                    if !std::mem::replace(&mut record.stored, true) {
                        self.dead.insert((lettering.cursor.partition.0, record.offset));
                    }
                    record.retired |= !fails;
                }
            }
        }
    }

    fn replay(&mut self) {
        let outcome = self.rig.replay();
        assert_eq!(outcome, Outcome::Count(self.dead.len() as u64));
        for (partition, offset) in std::mem::take(&mut self.dead) {
            let before = self.records.keys().filter(|place| (place.0, place.1) == (partition, Lane::Replay)).count();
            let record = Record::new(self.records[&(partition, Lane::Log, offset)].event.clone(), offset, false);
            self.records.insert((partition, Lane::Replay, before as u64 + 1), record);
        }
    }

    fn seek(&mut self) {
        let partition = self.random.u32(..PARTITIONS);
        let to = self.rig.end(partition).saturating_sub(self.random.u64(..12));
        let offsets = vec![(PartitionId(partition), Offset(to))];
        self.rig.apply(Command::Seek {
            subscription: KEY.subscription,
            subscriber: None,
            offsets,
            exact: true,
            not_before_ms: 0,
        });
        for (_, record) in self.records.range_mut((partition, Lane::Log, 0)..(partition, Lane::Replay, 0)) {
            *record = Record::new(record.event.clone(), record.offset, record.offset < to);
        }
        self.forget(|held| held == partition);
    }

    fn crash(&mut self) {
        self.strays.extend(self.flight.take());
        (self.lettering, self.reads, self.acks) = Default::default();
        self.rig.restart();
        self.forget(|_| true);
    }

    /// A new epoch knows only what was stored.
    fn forget(&mut self, partitions: impl Fn(u32) -> bool) {
        for (_, record) in self.records.iter_mut().filter(|(place, _)| partitions(place.0)) {
            (record.open, record.not_before_ms) = (None, 0);
            (record.failures.0, record.retired) = (record.stored_failures, record.stored);
        }
    }

    fn check_store(&self) {
        for (&(partition, lane, position), record) in self.records.iter().filter(|(_, record)| record.is_wanted()) {
            let (progress, key) = (self.rig.cursor(partition).progress(lane), record.event.view().partition_key());
            let settled = progress.settled.contains(position) && !progress.parked.holds(key.unwrap(), position);
            assert!(settled || progress.floor() <= position);
            let mark = self.rig.cursor(partition).marks.of(record.offset, key.map(KeyHash::of));
            assert!(!settled || lane == Lane::Replay || mark.is_some(), "nothing says how {position} was settled");
            assert_eq!(settled, record.stored, "{lane:?} position {position} of partition {partition}");
        }
        let mut dead = BTreeSet::new();
        for partition in 0..PARTITIONS {
            for (offset, letter) in self.rig.letters_of(partition) {
                assert_eq!(letter.event.bytes(), self.records[&(partition, Lane::Log, offset)].event.bytes());
                dead.insert((partition, offset));
            }
        }
        assert_eq!((&dead, self.rig.dispatcher.in_flight()), (&self.dead, self.open() as u64));
    }

    /// One round of a consumer that acks all that it gets.
    fn serve(&mut self, write_fails: bool) {
        self.read();
        for range in super::rig::singles(&self.fill(ConsumerId(9))) {
            self.settle(range, Settlement::Ack);
        }
        self.write(write_fails);
    }

    /// With no more faults, everything gets settled.
    fn finish(&mut self) {
        for _ in 0..2_000 {
            self.serve(false);
            self.dead_letter(false);
            self.advance(10);
            let done =
                |p| self.rig.cursor(p).floor().0 == self.rig.end(p) && self.rig.cursor(p).letters.replay_count() == 0;
            if (0..PARTITIONS).all(done) {
                return self.check_store();
            }
        }
        panic!("some events were never settled");
    }
}

#[test]
fn random_histories_agree_with_a_plain_model() {
    let (mut deliveries, mut replays) = (0, 0);
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut model = Model::new(seed, false);
        (0..STEPS).for_each(|_| model.step());
        model.finish();
        deliveries += model.delivered.len();
        replays += model.delivered.iter().filter(|range| range.replay > 0).count();
    }
    assert!(deliveries > 10_000 && replays > 50, "the histories are too thin: {deliveries} and {replays}");
}

#[test]
fn random_histories_with_long_queues_of_few_keys_agree_with_a_plain_model() {
    let mut reopened = 0;
    for seed in 0..SEEDS / 5 {
        println!("seed {seed}");
        let mut model = Model::new(seed, true);
        for _ in 0..STEPS {
            model.step();
            // Keys must move, for their parked events to come back amid the faults.
            let fails = model.random.u8(..3) == 0;
            model.serve(fails);
        }
        reopened += model.reopened;
        model.finish();
    }
    assert!(reopened > 500, "the histories are too thin: {reopened}");
}
