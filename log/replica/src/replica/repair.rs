//! Repairs damaged entries, and a lost checkpoint, from the peers.
//!
//! The store still knows a damaged entry's index and term. So the replica votes as if it were whole, which keeps a
//! shorter log from winning, and any peer's entry with that index and term is the same entry. It does not campaign
//! until it is whole. While a peer is silent it waits; when all have said that they have no copy, it is fenced.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use weirline_store::{Damage, Entry};

use super::checkpoint_transfer::CheckpointFetcher;
use super::context::Context;
use super::membership::Membership;
use super::peers::Peers;
use crate::entry::cost_bytes;
use crate::ids::ReplicaId;
use crate::message::{Body, Message};

/// A repair rewrites a segment, so up to this much is gathered for one go.
const REWRITE_BYTES: usize = 16 << 20;

/// The rest of the replica, as far as a repair depends on it.
pub(super) struct Surroundings<'a> {
    pub members: &'a Membership,
    pub peers: &'a Peers,
    pub fetcher: &'a mut CheckpointFetcher,
    pub machine_index: u64,
    pub commit_index: u64,
}

pub(super) struct Repair {
    context: Rc<Context>,
    /// Damaged entries, lowest first.
    damage: Vec<Damage>,
    lost_checkpoint: Option<String>,
    /// Entries below this have passed a peer's retention. Once they are applied, nobody needs them.
    expired_below: u64,
    needed: bool,
    gathered: Vec<Entry>,
    rewriting: bool,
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
    pub fn new(context: Rc<Context>, lost_checkpoint: Option<String>) -> Repair {
        Repair {
            context,
            damage: Vec::new(),
            lost_checkpoint,
            expired_below: 0,
            needed: false,
            gathered: Vec::new(),
            rewriting: false,
            serving: false,
            asked_index: 0,
            without_copy: BTreeSet::new(),
            ticks: 0,
            turn: 0,
            fault: None,
        }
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

    /// Takes note of what the store has found, or no longer finds.
    pub fn review(&mut self, around: &mut Surroundings) {
        let mut damage = self.context.log.damage();
        damage.retain(|damage| !damage.entries.is_empty());
        damage.sort_by_key(|damage| damage.entries.start);
        for new in damage.iter().filter(|damage| !self.covers(damage.entries.start)) {
            tracing::warn!(group = %self.context.group, damage = %new, "found damage");
        }
        self.damage = damage;
        let index = self.wanted(around).map_or(0, |(range, _)| range.start);
        self.needed = index != 0;
        if std::mem::replace(&mut self.asked_index, index) != index {
            (self.ticks, self.fault) = (0, None);
            self.without_copy.clear();
            self.gathered.clear();
        }
        self.judge(around);
        self.context.signals.driver.raise();
    }

    /// The first damaged entries that anybody may need.
    fn wanted(&self, around: &Surroundings) -> Option<(Range<u64>, &Damage)> {
        // A compacting log is read by nobody but replay and lagging followers, and a checkpoint serves them as well.
        let expired_below =
            if self.context.compact && around.members.is_sole_voter() { u64::MAX } else { self.expired_below };
        let floor = expired_below.min(around.machine_index + 1).max(self.context.log.first_index());
        let damage = self.damage.iter().find(|damage| damage.entries.end > floor)?;
        Some((damage.entries.start.max(floor)..damage.entries.end, damage))
    }

    /// Fences the replica if no copy is to be had. An entry that is not known to be committed gets some time, in
    /// which a leader may replace it.
    fn judge(&mut self, around: &Surroundings) {
        let all_denied = around.members.others().all(|id| self.without_copy.contains(&id));
        // Replay brings in the members one by one, and each may have a copy.
        self.fault.take_if(|_| !all_denied);
        let Some((range, damage)) = self.wanted(around).filter(|_| self.fault.is_none()) else { return };
        let is_overdue = self.ticks > 4 * self.context.settings().election_ticks;
        let is_certain = !around.members.current.voters.is_empty() && range.start <= around.commit_index;
        if all_denied && (is_certain || is_overdue || around.members.is_sole_voter()) {
            let fault =
                format!("{damage}; no replica has a good copy of the events from offset {}", damage.offsets.start);
            tracing::error!(group = %self.context.group, %fault, "replica is fenced");
            self.fault = Some(fault);
            self.context.signals.driver.raise();
        }
    }

    pub fn tick(&mut self, around: &mut Surroundings) {
        if !self.is_needed() || self.rewriting {
            return;
        }
        if self.ticks.is_multiple_of(self.context.settings().election_ticks / 2) {
            self.review(around);
            self.ask_next_peer(around);
        }
        self.ticks = self.ticks.wrapping_add(1);
    }

    fn ask_next_peer(&mut self, around: &mut Surroundings) {
        if !self.gathered.is_empty() {
            return self.rewrite();
        }
        // Damage may hide the very entry that names the members, so whoever has called is asked too.
        let sources: BTreeSet<_> = around.members.others().chain(around.peers.present()).collect();
        self.turn = self.turn.wrapping_add(1);
        let Some(&source) = sources.iter().nth(self.turn % sources.len().max(1)) else { return };
        if self.lacks_checkpoint() {
            around.fetcher.fetch(source, around.peers);
        }
        self.ask_for_entries(source, around);
    }

    fn ask_for_entries(&self, source: ReplicaId, around: &Surroundings) {
        if let Some((range, _)) = self.wanted(around) {
            let first_index = range.start + self.gathered.len() as u64;
            around.peers.tell([source], Body::AskEntries { first_index, last_index: range.end - 1 });
        }
    }

    pub fn serve(&mut self, to: ReplicaId, first_index: u64, last_index: u64) {
        if std::mem::replace(&mut self.serving, true) {
            return;
        }
        let range = first_index..last_index.min(self.context.log.last_index()) + 1;
        let is_held = first_index >= self.context.log.first_index() && !range.is_empty();
        self.context.spawn(move |shared| async move {
            let read = if is_held { shared.read_entries(range).await } else { Ok(Vec::new()) };
            shared.with(|replica| {
                replica.repair.serving = false;
                // A read that failed for another reason, or further on, says nothing about this entry.
                if read.is_ok() || replica.repair.covers(first_index) {
                    let body = Body::Entries { first_index, start_index: shared.log.first_index() };
                    replica
                        .peers
                        .post(Message { entries: read.unwrap_or_default(), ..replica.context.message(to, body) });
                }
            });
        });
    }

    pub fn receive(&mut self, message: Message, around: &mut Surroundings) {
        let Message { from, body: Body::Entries { first_index, start_index }, entries, .. } = message else { return };
        let Some((range, _)) = self.wanted(around).filter(|_| !self.rewriting) else { return };
        if first_index != range.start + self.gathered.len() as u64 {
            return;
        }
        let is_same = |entry: &Entry| {
            entry.index < range.end
                && entry.kind != Entry::LOST
                && self.context.log.term(entry.index) == Some(entry.term)
        };
        let copies: Vec<_> = entries.into_iter().take_while(is_same).collect();
        if copies.is_empty() {
            return self.peer_has_no_copy(from, first_index, start_index, around);
        }
        self.gathered.extend(copies);
        self.ticks = 1;
        let is_complete = range.start + self.gathered.len() as u64 == range.end;
        if is_complete || self.gathered.iter().map(cost_bytes).sum::<usize>() >= REWRITE_BYTES {
            self.rewrite();
        } else {
            self.ask_for_entries(from, around);
        }
    }

    fn peer_has_no_copy(&mut self, from: ReplicaId, index: u64, start_index: u64, around: &mut Surroundings) {
        if !self.gathered.is_empty() {
            self.rewrite();
        } else if index < start_index {
            self.expired_below = self.expired_below.max(start_index);
            if index > around.machine_index {
                around.fetcher.fetch(from, around.peers);
            }
            self.review(around);
        } else if around.peers.is_known(from) {
            self.without_copy.insert(from);
            self.judge(around);
        }
    }

    fn rewrite(&mut self) {
        let entries = std::mem::take(&mut self.gathered);
        self.rewriting = true;
        self.context.spawn(|shared| async move {
            match shared.log.repair(&entries).await {
                Ok(_) => {
                    tracing::info!(group = %shared.id, entries = entries.len(), "repaired entries from a peer");
                    shared.manager.counts.borrow_mut().entries_repaired += entries.len() as u64;
                }
                Err(error) => tracing::warn!(group = %shared.id, %error, "a repair failed and will be tried again"),
            }
            shared.with(|replica| {
                replica.repair.rewriting = false;
                replica.review_damage();
            });
            shared.check_log();
        });
    }
}
