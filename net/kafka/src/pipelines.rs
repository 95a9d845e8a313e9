//! The last batch that a connection has sent to each partition, to tell a gap that a refusal left from a producer's mistake.
//!
//! A client that is told of a gap begins a new epoch in every partition, and sends again what may be stored already. So a
//! batch that only came behind a refused one is answered as worth a retry: the client has the cause from the one before.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};

use crate::records::Sequences;

/// Beyond this many partitions a connection's memory of them starts afresh.
const MOST_PARTITIONS: usize = 16_384;

#[derive(Default)]
pub(crate) struct Pipelines(RefCell<HashMap<u64, Sequences>>);

impl Pipelines {
    /// Notes a batch, and says whether it goes on where the last one for `partition` ended.
    pub fn follows(&self, partition: impl Hash, records: &[u8]) -> bool {
        let (Some(sequences), mut last) = (Sequences::of(records), self.0.borrow_mut()) else { return false };
        let key = last.hasher().hash_one(partition);
        if last.len() >= MOST_PARTITIONS && !last.contains_key(&key) {
            last.clear();
        }
        last.insert(key, sequences).is_some_and(|before| sequences.follow(before))
    }
}
