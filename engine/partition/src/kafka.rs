//! Kafka's idempotent producers. Their sequence counts events and not batches, and starts again in each epoch.
//!
//! An id tells the day on which it was given. So a partition knows whether it can have forgotten a producer: if it cannot,
//! a first batch must have the sequence 0, and no batch overtakes one that a change of leader has lost.

use weirline_record::ProducerId;

const DAY_MS: u64 = 86_400_000;
const RANDOM_BITS: u32 = 47;

/// It fits 63 bits until the year 2149, and is not 0.
pub fn new_kafka_producer(now_ms: u64, random: u64) -> ProducerId {
    ProducerId((now_ms / DAY_MS).clamp(1, u16::MAX.into()) << RANDOM_BITS | random >> (64 - RANDOM_BITS))
}
