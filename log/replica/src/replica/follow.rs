//! A follower's side of appends and heartbeats.

use weirline_record::CoreId;
use weirline_store::Entry;

use super::Replica;
use crate::entry::{self, cost_bytes};
use crate::ids::Position;
use crate::message::{Body, Message};

impl Replica {
    /// Entries that cannot be taken now are dropped: the leader finds the gap, as after any lost message.
    pub(super) fn receive_append(&mut self, term: u64, previous: Position, message: &Message) {
        if term >= self.raft.term && self.log.term(previous.index) == Some(previous.term) {
            let known = message.entries.iter().take_while(|it| self.log.term(it.index) == Some(it.term)).count();
            if !self.can_take(&message.entries[known..]) {
                return;
            }
        }
        self.step_message(message);
    }

    fn can_take(&mut self, entries: &[Entry]) -> bool {
        let Some(first) = entries.first() else { return true };
        let tip = self.log.tip();
        let cache = self.hub.cache.borrow();
        let replaced = cache.get(self.group, first.index).map(|entry| entry.offset);
        let expected_offset = if first.index > tip.index { Some(tip.offset) } else { replaced };
        let backlog_bytes = cache.unsynced_bytes(self.group);
        drop(cache);
        if expected_offset.is_some_and(|offset| offset != first.offset)
            || backlog_bytes > self.hub.settings.unsynced_bytes
        {
            return false;
        }
        // Raft's own entries are tiny and may use the reserve, so that a full disk stops no election.
        let proposed_bytes: usize = entries.iter().filter(|it| it.kind == entry::PROPOSED).map(cost_bytes).sum();
        proposed_bytes == 0 || self.find_room(proposed_bytes)
    }

    pub(super) fn receive_heartbeat(&mut self, core: CoreId, mut message: Message) {
        let Body::Heartbeat { term, commit, sleep, .. } = &mut message.body else { return };
        let (term, last_index) = (*term, self.log.last_index());
        // The commit index rests on what this replica acknowledged, and it may no longer hold that.
        let forgot = self.doubt.is_some() || *commit > last_index;
        let may_sleep = *sleep && !forgot && *commit == last_index && self.leader() == Some(message.from);
        if forgot {
            *commit = 0;
        }
        if term == self.raft.term && may_sleep {
            self.accept_sleep(message.from, core);
        } else if term >= self.raft.term {
            self.stir();
        }
        self.step_message(&message);
        if forgot && term == self.raft.term {
            self.ask_to_rewind(message.from);
        }
    }
}
