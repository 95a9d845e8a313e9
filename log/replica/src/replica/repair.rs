//! Repairs damaged entries, and a lost checkpoint, from the peers.
//!
//! The store still knows a damaged entry's index and term. So the replica votes as if it were whole, which keeps a
//! shorter log from winning, and any peer's entry with that index and term is the same entry. It does not campaign
//! until it is whole. While a peer is silent it waits; when all have said that they have no copy, it is fenced.

use std::collections::BTreeSet;
use std::ops::Range;

use weirline_store::{Damage, Entry};

use super::Replica;
use crate::entry::cost_bytes;
use crate::ids::ReplicaId;
use crate::message::Body;

/// Mending rewrites a segment, so up to this much is gathered for one go.
const MEND_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Repair {
    /// Damaged entries, lowest first.
    damage: Vec<Damage>,
    lost_checkpoint: Option<String>,
    /// Entries below this have passed a peer's retention. Once they are applied, nobody needs them.
    expired_below: u64,
    needed: bool,
    gathered: Vec<Entry>,
    mending: bool,
    serving: bool,
    /// The entry that is being asked for, and the peers that have no copy of it.
    asked_index: u64,
    without_copy: BTreeSet<ReplicaId>,
    /// Ticks since the last progress.
    ticks: u32,
    turn: usize,
    fault: Option<String>,
}

impl Repair {
    pub fn new(lost_checkpoint: Option<String>) -> Repair {
        Repair { lost_checkpoint, ..Default::default() }
    }

    pub fn is_needed(&self) -> bool {
        self.needed || self.lacks_checkpoint()
    }

    pub fn lacks_checkpoint(&self) -> bool {
        self.lost_checkpoint.is_some()
    }

    pub fn checkpoint_restored(&mut self) {
        self.lost_checkpoint = None;
    }

    pub fn covers(&self, index: u64) -> bool {
        self.damage.iter().any(|damage| damage.entries.contains(&index))
    }

    /// Without its checkpoint a replica does not even know its peers, so that is a fault until one calls.
    pub fn fault(&self) -> Option<&str> {
        self.lost_checkpoint.as_deref().or(self.fault.as_deref())
    }
}

impl Replica {
    pub fn awaits_checkpoint(&self) -> bool {
        !self.is_stopped() && self.repair.lacks_checkpoint()
    }

    /// Takes note of what the store has found, or no longer finds.
    pub fn review_damage(&mut self) {
        let mut damage = self.log.damage();
        damage.retain(|damage| !damage.entries.is_empty());
        damage.sort_by_key(|damage| damage.entries.start);
        for new in damage.iter().filter(|damage| !self.repair.covers(damage.entries.start)) {
            tracing::warn!(group = %self.group, damage = %new, "found damage");
        }
        self.repair.damage = damage;
        let index = self.wanted().map_or(0, |(range, _)| range.start);
        let repair = &mut self.repair;
        repair.needed = index != 0;
        if std::mem::replace(&mut repair.asked_index, index) != index {
            (repair.ticks, repair.fault) = (0, None);
            repair.without_copy.clear();
            repair.gathered.clear();
        }
        self.judge_damage();
        self.signals.driver.raise();
    }

    /// The first damaged entries that anybody may need.
    fn wanted(&self) -> Option<(Range<u64>, &Damage)> {
        let is_compact = self.shared.upgrade().is_some_and(|shared| shared.compact);
        // A compacting log is read by nobody but replay and lagging followers, and a checkpoint serves them as well.
        let expired_below = if is_compact && self.is_sole_voter() { u64::MAX } else { self.repair.expired_below };
        let floor = expired_below.min(self.machine_tip.index + 1).max(self.log.first_index());
        let damage = self.repair.damage.iter().find(|damage| damage.entries.end > floor)?;
        Some((damage.entries.start.max(floor)..damage.entries.end, damage))
    }

    /// Fences the replica if no copy is to be had. An entry that is not known to be committed gets some time, in
    /// which a leader may replace it.
    fn judge_damage(&mut self) {
        let all_denied = self.others().iter().all(|id| self.repair.without_copy.contains(id));
        // Replay brings in the members one by one, and each may have a copy.
        self.repair.fault.take_if(|_| !all_denied);
        let Some((range, damage)) = self.wanted().filter(|_| self.repair.fault.is_none()) else { return };
        let is_overdue = self.repair.ticks > 4 * self.hub.settings.election_ticks;
        let is_certain = !self.members.voters.is_empty() && range.start <= self.raft.raft_log.committed;
        if all_denied && (is_certain || is_overdue || self.is_sole_voter()) {
            let fault =
                format!("{damage}; no replica has a good copy of the events from offset {}", damage.offsets.start);
            tracing::error!(group = %self.group, %fault, "replica is fenced");
            self.repair.fault = Some(fault);
            if self.office.is_some() {
                self.step_down();
            }
            self.signals.driver.raise();
        }
    }

    pub(super) fn tick_repair(&mut self) {
        if !self.repair.is_needed() || self.repair.mending {
            return;
        }
        if self.repair.ticks.is_multiple_of(self.hub.settings.election_ticks / 2) {
            self.review_damage();
            self.ask_next_peer();
        }
        self.repair.ticks = self.repair.ticks.wrapping_add(1);
    }

    fn ask_next_peer(&mut self) {
        if !self.repair.gathered.is_empty() {
            return self.mend();
        }
        // Damage may hide the very entry that names the members, so whoever has called is asked too.
        let mut sources: BTreeSet<_> = self.others().into_iter().collect();
        sources.extend(self.peers.keys().filter(|&&id| self.is_present(id)));
        self.repair.turn = self.repair.turn.wrapping_add(1);
        let Some(&source) = sources.iter().nth(self.repair.turn % sources.len().max(1)) else { return };
        if self.repair.lacks_checkpoint() {
            self.fetch_checkpoint(source);
        }
        self.ask_for_entries(source);
    }

    fn ask_for_entries(&self, source: ReplicaId) {
        if let Some((range, _)) = self.wanted() {
            let first_index = range.start + self.repair.gathered.len() as u64;
            self.tell([source], Body::AskEntries { first_index, last_index: range.end - 1 });
        }
    }

    pub(super) fn serve_entries(&mut self, to: ReplicaId, first_index: u64, last_index: u64) {
        if std::mem::replace(&mut self.repair.serving, true) {
            return;
        }
        let range = first_index..last_index.min(self.log.last_index()) + 1;
        let is_held = first_index >= self.log.first_index() && !range.is_empty();
        self.spawn(move |shared| async move {
            let read = if is_held { shared.read_entries(range).await } else { Ok(Vec::new()) };
            shared.with(|replica| {
                replica.repair.serving = false;
                // A read that failed for another reason, or further on, says nothing about this entry.
                if read.is_ok() || replica.repair.covers(first_index) {
                    let body = Body::Entries { first_index, start_index: replica.log.first_index() };
                    replica.post(replica.message(to, body, read.unwrap_or_default()));
                }
            });
        });
    }

    pub(super) fn receive_entries(&mut self, from: ReplicaId, first_index: u64, start_index: u64, entries: Vec<Entry>) {
        let Some((range, _)) = self.wanted().filter(|_| !self.repair.mending) else { return };
        if first_index != range.start + self.repair.gathered.len() as u64 {
            return;
        }
        let is_same = |entry: &Entry| {
            entry.index < range.end && entry.kind != Entry::LOST && self.log.term(entry.index) == Some(entry.term)
        };
        let copies: Vec<_> = entries.into_iter().take_while(is_same).collect();
        if copies.is_empty() {
            return self.peer_has_no_copy(from, first_index, start_index);
        }
        self.repair.gathered.extend(copies);
        self.repair.ticks = 1;
        let is_complete = range.start + self.repair.gathered.len() as u64 == range.end;
        if is_complete || self.repair.gathered.iter().map(cost_bytes).sum::<usize>() >= MEND_BYTES {
            self.mend();
        } else {
            self.ask_for_entries(from);
        }
    }

    fn peer_has_no_copy(&mut self, from: ReplicaId, index: u64, start_index: u64) {
        if !self.repair.gathered.is_empty() {
            self.mend();
        } else if index < start_index {
            self.repair.expired_below = self.repair.expired_below.max(start_index);
            if index > self.machine_tip.index {
                self.fetch_checkpoint(from);
            }
            self.review_damage();
        } else if self.peers.contains_key(&from) {
            self.repair.without_copy.insert(from);
            self.judge_damage();
        }
    }

    fn mend(&mut self) {
        let entries = std::mem::take(&mut self.repair.gathered);
        self.repair.mending = true;
        self.spawn(|shared| async move {
            match shared.log.repair(&entries).await {
                Ok(_) => {
                    tracing::info!(group = %shared.id, entries = entries.len(), "repaired entries from a peer");
                    shared.hub.counts.borrow_mut().entries_repaired += entries.len() as u64;
                }
                Err(error) => tracing::warn!(group = %shared.id, %error, "a repair failed and will be tried again"),
            }
            shared.with(|replica| {
                replica.repair.mending = false;
                replica.review_damage();
            });
            shared.check_log();
        });
    }
}
