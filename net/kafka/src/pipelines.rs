//! The last batch that a connection has sent to each partition, to tell a gap that a refusal left from a producer's mistake.
//!
//! A client that is told of a gap begins a new epoch in every partition, and sends again what may be stored already. So a
//! batch that only came behind a refused one is answered as worth a retry: the client has the cause from the one before.
//! So is the first that meets a new leader, since the one before may have been refused by the old.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};

use crate::records::Sequences;

/// Beyond this many partitions a connection's memory of them starts afresh.
const MOST_PARTITIONS: usize = 16_384;

/// The term of a partition's first leader.
const FIRST_EPOCH: u64 = 2;

/// With each batch, the leader's epoch if this core led.
#[derive(Default)]
pub(crate) struct Pipelines(RefCell<HashMap<u64, (Sequences, Option<u64>)>>);

impl Pipelines {
    /// Notes a batch, and says whether a refusal may have left a gap before it.
    pub fn excuses_gap(&self, partition: impl Hash, records: &[u8], epoch: Option<u64>) -> bool {
        let (Some(sequences), mut last) = (Sequences::of(records), self.0.borrow_mut()) else { return false };
        let key = last.hasher().hash_one(partition);
        if last.len() >= MOST_PARTITIONS && !last.contains_key(&key) {
            last.clear();
        }
        match last.insert(key, (sequences, epoch)) {
            Some((before, epoch_before)) => sequences.follow(before) || epoch != epoch_before,
            None => epoch > Some(FIRST_EPOCH),
        }
    }
}
