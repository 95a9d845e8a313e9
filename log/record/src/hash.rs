//! Which partition an event belongs to. These functions are part of the format: a change would reorder keys.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_128};

use crate::PartitionId;

/// XXH3-64 (seed 0) of a `partitionkey`'s UTF-8 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KeyHash(pub u64);

impl KeyHash {
    #[inline]
    pub fn of(key: &str) -> KeyHash {
        KeyHash(xxh3_64(key.as_bytes()))
    }
}

/// The [`KeyHash`], modulo the number of partitions.
#[inline]
pub fn partition_for_key(key: &str, partitions: u32) -> PartitionId {
    reduce(KeyHash::of(key).0, partitions)
}

/// The low 64 bits of [`identity_hash`], modulo the number of partitions.
pub fn partition_for_identity(source: &str, id: &str, partitions: u32) -> PartitionId {
    reduce(identity_hash(source, id) as u64, partitions)
}

/// XXH3-128 (seed 0) of `source`, a zero byte and `id`. Attributes hold no zero byte, so no two pairs give one input.
pub fn identity_hash(source: &str, id: &str) -> u128 {
    // The streaming hasher is slow to set up, so usual sizes are joined on the stack.
    let mut joined = [0; 256];
    if let Some(joined) = joined.get_mut(..source.len() + 1 + id.len()) {
        joined[..source.len()].copy_from_slice(source.as_bytes());
        joined[source.len() + 1..].copy_from_slice(id.as_bytes());
        return xxh3_128(joined);
    }
    let mut hasher = Xxh3Default::new();
    for part in [source.as_bytes(), &[0], id.as_bytes()] {
        hasher.update(part);
    }
    hasher.digest128()
}

#[inline]
fn reduce(hash: u64, partitions: u32) -> PartitionId {
    PartitionId((hash % u64::from(partitions.max(1))) as u32)
}
