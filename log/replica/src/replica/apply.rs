//! Which entry is applied next. An entry is applied, and readable, only when it is committed and synced here.

use std::ops::Range;

use weirline_store::{Entry, Tip};

use super::Replica;
use crate::cache::within;
use crate::checkpoint::Summary;
use crate::entry;
use crate::members::Members;

pub(crate) enum Next {
    Nothing,
    Entries(Vec<Entry>),
    OnDisk(Range<u64>),
}

impl Replica {
    fn applicable_index(&self) -> u64 {
        self.raft.raft_log.committed.min(self.raft.raft_log.persisted)
    }

    pub fn has_more_to_apply(&self) -> bool {
        !self.is_idle() && !self.repair.lacks_checkpoint() && self.applicable_index() > self.applied.index
    }

    pub fn next_to_apply(&mut self) -> Next {
        if !self.has_more_to_apply() {
            return Next::Nothing;
        }
        let limit = self.applicable_index();
        // Of the entries that the machine's state already includes, only the last is needed, for its offset.
        let first = (self.applied.index + 1).max(self.machine_tip.index.min(limit));
        if first == self.machine_tip.index {
            let tip = self.machine_tip;
            let stand_in = Entry { index: tip.index, term: tip.term, offset: tip.offset, ..Default::default() };
            return Next::Entries(vec![stand_in]);
        }
        let cache = self.hub.cache.borrow();
        let cached = cache.starting_at(self.group, first).take_while(|entry| entry.index <= limit);
        let cached: Vec<_> = within(cached, self.hub.settings.message_bytes).cloned().collect();
        match cached.is_empty() {
            false => Next::Entries(cached),
            true if self.repair.covers(first) => Next::Nothing,
            true => Next::OnDisk(first..limit + 1),
        }
    }

    /// Counts `entry` as applied, and tells whether it is for the machine. `None` if it is no longer the next one,
    /// because the replica stopped or took a checkpoint while it was read.
    pub fn start_applying(&mut self, entry: &Entry) -> Option<bool> {
        if self.is_idle() || entry.index <= self.applied.index || entry.index > self.machine_tip.index + 1 {
            return None;
        }
        let is_new = entry.index > self.machine_tip.index;
        self.applied = entry.tip();
        self.raft.commit_apply(entry.index);
        if is_new {
            self.machine_tip = self.applied;
        }
        if is_new && entry.kind == entry::MEMBERS {
            match Members::decode(&entry.data) {
                Ok(members) => self.adopt_members(members),
                Err(cause) => self.fence(format!("entry {}: {cause}", entry.index)),
            }
        }
        Some(is_new && entry.kind == entry::PROPOSED)
    }

    /// The machine refused the entry after `before`.
    pub fn fail_applying(&mut self, before: Tip, cause: &str) {
        (self.applied, self.machine_tip) = (before, before);
        self.fence(format!("entry {} at offset {} cannot be applied: {cause}", before.index + 1, before.offset));
    }

    pub(super) fn adopt_members(&mut self, members: Members) {
        if self.office.is_some() {
            // A follower that is being removed hears for the last time that the change is committed.
            self.replicate();
            if !members.voters.contains(&self.id) {
                self.answer_applied();
                self.step_down();
            }
        }
        for change in self.members.changes_to(&members) {
            self.raft.apply_conf_change(&change).expect("a single change that leaves a voter is valid");
        }
        self.members_are_new = members != self.members;
        self.members = members;
        self.transfer.withdraw_checkpoint();
        self.stir();
        self.settle();
        self.review_damage();
    }

    /// What a checkpoint of the machine must be stored with; `None` if the machine has no state to give.
    pub fn summary(&self) -> Option<Summary> {
        (self.fence.is_none() && !self.repair.lacks_checkpoint() && self.machine_tip.index > 0).then(|| Summary {
            tip: self.machine_tip,
            timestamp_ms: self.newest_ms,
            members: self.members.clone(),
        })
    }

    pub fn wants_checkpoint(&self) -> bool {
        !self.is_idle() && self.applied == self.machine_tip && self.log.wants_checkpoint(self.applied.index)
    }
}
