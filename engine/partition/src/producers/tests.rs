use weirline_core::Code;
use weirline_record::{Offset, first_sequence};

use super::*;

const START_MS: u64 = 1_800_000_000_000;

/// A partition that keeps one producer active.
#[derive(Default)]
struct Partition {
    producers: Producers,
    stored: u64,
    elapsed_ms: u64,
}

impl Partition {
    /// The place of a batch of two events among those stored, from 1.
    fn send(&mut self, producer: ProducerId, (is_kafka, sequence): (bool, u64)) -> Result<u64, Code> {
        let (attempt, now_ms) = (Attempt { producer, sequence, events: 2, is_kafka }, START_MS + self.elapsed_ms);
        match self.producers.earlier_attempt(attempt, std::iter::empty(), now_ms).map_err(|problem| problem.code)? {
            Some((placed, _)) => Ok(placed.offset.0),
            None => {
                self.stored += 1;
                let placed = Placed { sequence, offset: Offset(self.stored), events: 2 };
                self.producers.record(attempt, placed, self.stored, now_ms, 1);
                Ok(self.stored)
            }
        }
    }
}

fn id(n: u64) -> ProducerId {
    new_kafka_producer(START_MS, n << 40)
}

/// The nth batch of each kind of producer whose sequences do not tell the time.
const COUNTERS: [fn(u64) -> (bool, u64); 4] = [
    |n| (false, n),
    |n| (false, sparse_sequence(n, 0)),
    |n| (false, sparse_sequence(2 * START_MS + n, 0)),
    |n| (true, kafka_sequence(0, 2 * n as u32)),
];

#[test]
fn retry_of_a_producer_that_counts_is_answered_after_others_have_displaced_it() {
    for (nth, batches) in COUNTERS.into_iter().flat_map(|nth| [(nth, 1), (nth, 40)]) {
        let mut partition = Partition::default();
        (0..batches).for_each(|n| assert_eq!(partition.send(id(1), nth(n)), Ok(n + 1)));
        partition.elapsed_ms = SILENT_MS;
        partition.send(id(2), nth(0)).unwrap();
        for n in batches.saturating_sub(5)..batches {
            assert_eq!(partition.send(id(1), nth(n)), Ok(n + 1));
        }
        assert_eq!(partition.send(id(1), nth(batches)), Ok(batches + 2));
    }
}

#[test]
fn new_producers_wait_rather_than_displace_one_that_may_be_retrying() {
    for nth in COUNTERS {
        let mut partition = Partition::default();
        (1..=5).for_each(|n| assert_eq!(partition.send(id(n), nth(0)), Ok(n)));
        partition.elapsed_ms = RETRY_MS;
        assert_eq!(partition.send(id(6), nth(0)), Err(Code::Unavailable));
        assert_eq!(partition.send(id(1), nth(0)), Ok(1));
        assert_eq!(partition.send(id(7), (false, first_sequence(START_MS))), Ok(6), "it needs no room there");
        partition.elapsed_ms += 1;
        assert_eq!(partition.send(id(6), nth(0)), Ok(7));
        assert!(partition.producers.tables.iter().all(|tables| tables.silent.len() <= SILENT_PRODUCERS));
    }
}

#[test]
fn producer_that_tells_the_time_takes_no_room_once_silent_and_its_retry_is_refused() {
    for start in [first_sequence as fn(u64) -> u64, |ms| sparse_sequence(ms, 0)] {
        let mut partition = Partition::default();
        (1..=9).for_each(|n| assert_eq!(partition.send(id(n), (false, start(START_MS + n))), Ok(n)));
        assert_eq!(partition.producers.tables[0].silent.len(), 0);
        assert_eq!(partition.send(id(1), (false, start(START_MS + 1))), Err(Code::UnknownProducer));
    }
}

#[test]
fn only_the_last_32_batches_are_remembered() {
    let mut partition = Partition::default();
    (0..40).for_each(|n| _ = partition.send(id(1), (false, n)));
    assert_eq!([7, 8].map(|n| partition.send(id(1), (false, n))), [Err(Code::OutOfSequence), Ok(9)]);
}

#[test]
fn kafka_sequence_counts_records_from_0_in_each_epoch() {
    let mut partition = Partition::default();
    let steps = [
        ((0, 2), Err(Code::OutOfSequence)),
        ((0, 0), Ok(1)),
        ((0, 1), Err(Code::OutOfSequence)),
        ((0, 2), Ok(2)),
        ((0, 0), Ok(1)),
        ((1, 4), Err(Code::OutOfSequence)),
        ((1, 0), Ok(3)),
        ((0, 4), Err(Code::UnknownProducer)),
    ];
    for ((epoch, first), outcome) in steps {
        assert_eq!(partition.send(id(1), (true, kafka_sequence(epoch, first))), outcome, "{epoch} {first}");
    }
}

#[test]
fn only_a_kafka_producer_that_may_have_been_forgotten_goes_on_from_any_sequence() {
    let (mut partition, from) = (Partition::default(), |first| (true, kafka_sequence(0, first)));
    partition.send(id(1), from(0)).unwrap();
    partition.elapsed_ms = SILENT_MS + 1;
    partition.send(id(2), from(0)).unwrap();
    let newcomer = new_kafka_producer(START_MS + SILENT_MS, 0);
    assert_eq!(partition.send(newcomer, from(2)), Err(Code::OutOfSequence));
    assert_eq!(partition.send(id(1), from(i32::MAX as u32)), Ok(3));
    assert_eq!(partition.send(id(1), from(1)), Ok(4), "the count wraps around");
}
