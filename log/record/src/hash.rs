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

/// Stands for a key: its hashes by every [`KeyHasher`], side by side. So it also tells the key's partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyDigest(pub u128);

impl KeyDigest {
    pub fn of(key: &[u8]) -> KeyDigest {
        KeyDigest(u128::from(xxh3_64(key)) << 64 | u128::from(murmur2(key)) << 32 | u128::from(crc32fast::hash(key)))
    }

    /// As [`KeyHasher::partition`] of its key.
    pub fn partition(self, hasher: KeyHasher, partitions: u32) -> PartitionId {
        let hash = match hasher {
            KeyHasher::Xxh3 => self.0 >> 64,
            KeyHasher::Murmur2 => (self.0 >> 32) & 0x7fff_ffff,
            KeyHasher::Crc32 => self.0 & 0xffff_ffff,
        };
        reduce(hash as u64, partitions)
    }
}

/// How a topic's keys choose their partitions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum KeyHasher {
    /// Weirline's own.
    #[default]
    Xxh3,
    /// That of Kafka's Java client, and of most others.
    Murmur2,
    /// That of librdkafka.
    Crc32,
}

impl KeyHasher {
    /// The wire protocol names each by its place here.
    pub const ALL: [KeyHasher; 3] = [KeyHasher::Xxh3, KeyHasher::Murmur2, KeyHasher::Crc32];

    #[inline]
    pub fn partition(self, key: &[u8], partitions: u32) -> PartitionId {
        let hash = match self {
            KeyHasher::Xxh3 => xxh3_64(key),
            KeyHasher::Murmur2 => (murmur2(key) & 0x7fff_ffff).into(),
            KeyHasher::Crc32 => crc32fast::hash(key).into(),
        };
        reduce(hash, partitions)
    }
}

/// MurmurHash2 with Kafka's seed.
fn murmur2(key: &[u8]) -> u32 {
    const FACTOR: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks();
    let mut hash = words.iter().fold(0x9747_b28c ^ key.len() as u32, |hash: u32, &word| {
        let word = u32::from_le_bytes(word).wrapping_mul(FACTOR);
        hash.wrapping_mul(FACTOR) ^ (word ^ word >> 24).wrapping_mul(FACTOR)
    });
    if !tail.is_empty() {
        hash = (hash ^ tail.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte))).wrapping_mul(FACTOR);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(FACTOR);
    hash ^ hash >> 15
}

/// The partition of a key in a topic with the default hash.
#[inline]
pub fn partition_for_key(key: &str, partitions: u32) -> PartitionId {
    KeyHasher::Xxh3.partition(key.as_bytes(), partitions)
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
