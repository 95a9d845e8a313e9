//! Watches over sleeping groups with one ping for each pair of cores.
//!
//! Both ends of a link keep a digest of the leader-follower pairs that sleep across it, and send it in every ping.
//! When no ping with the same digest has come for a while, every such group is woken. That one rule covers a core
//! that is silent, one that restarted, and a lost message that left the two ends in disagreement.

use std::collections::{BTreeMap, BTreeSet};

use weirline_record::Address;

use crate::ids::{GroupId, ReplicaId};

/// One leader and one follower that agreed to sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Sleepers {
    pub group: GroupId,
    pub term: u64,
    pub follower: ReplicaId,
}

impl Sleepers {
    fn digest(self) -> u64 {
        let words = [self.group.topic.0, self.group.partition.0.into(), self.term, self.follower.raft_id()];
        let mut bytes = [0; 32];
        for (slot, word) in bytes.chunks_exact_mut(8).zip(words) {
            slot.copy_from_slice(&word.to_le_bytes());
        }
        xxhash_rust::xxh3::xxh3_64(&bytes)
    }
}

#[derive(Default)]
struct Link {
    sleepers: BTreeSet<Sleepers>,
    digest: u64,
    unconfirmed_ticks: u32,
}

#[derive(Default)]
pub(crate) struct Links(BTreeMap<Address, Link>);

impl Links {
    pub fn add(&mut self, peer: Address, sleepers: Sleepers) {
        let link = self.0.entry(peer).or_default();
        if link.sleepers.insert(sleepers) {
            link.digest ^= sleepers.digest();
        }
    }

    pub fn remove(&mut self, peer: Address, sleepers: Sleepers) {
        let Some(link) = self.0.get_mut(&peer) else { return };
        if link.sleepers.remove(&sleepers) {
            link.digest ^= sleepers.digest();
        }
        if link.sleepers.is_empty() {
            self.0.remove(&peer);
        }
    }

    pub fn pings(&self) -> Vec<(Address, u64)> {
        self.0.iter().map(|(&peer, link)| (peer, link.digest)).collect()
    }

    pub fn receive_ping(&mut self, peer: Address, digest: u64) {
        if let Some(link) = self.0.get_mut(&peer).filter(|link| link.digest == digest) {
            link.unconfirmed_ticks = 0;
        }
    }

    /// The groups to wake, each with the core that failed it.
    pub fn tick(&mut self, limit_ticks: u32) -> Vec<(GroupId, Address)> {
        let mut woken = Vec::new();
        self.0.retain(|&peer, link| {
            link.unconfirmed_ticks += 1;
            let failed = link.unconfirmed_ticks >= limit_ticks;
            if failed {
                woken.extend(link.sleepers.iter().map(|sleepers| (sleepers.group, peer)));
            }
            !failed
        });
        woken
    }
}
