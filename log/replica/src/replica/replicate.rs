//! A leader's side of replication. Prompt followers are fed from the tail cache; a lagging one from segments, a
//! few messages at a time, so that its memory is bounded and nobody waits for it.

use weirline_record::CoreId;
use weirline_store::Entry;

use super::Replica;
use super::peer::{CatchUp, Permit};
use crate::ids::{Position, ReplicaId};
use crate::message::{Body, Message};

/// Messages from disk that one follower may have in flight.
const CATCH_UP_MESSAGES: usize = 4;

impl Replica {
    /// Tells the followers of new entries and of a new commit index.
    pub(super) fn replicate(&mut self) {
        let now = (self.log.last_index(), self.raft.raft_log.committed);
        let Some(office) = &mut self.office else { return };
        if std::mem::replace(&mut office.announced, now) == now {
            return;
        }
        for id in self.others() {
            self.feed(id);
        }
        self.settle();
        self.read_for_lagging_followers(false);
    }

    /// Sends `id` all that memory holds and its window allows; if it lacks nothing, the commit index.
    fn feed(&mut self, id: ReplicaId) {
        let next_index = |replica: &Replica| replica.raft.prs().get(id.raft_id()).map(|progress| progress.next_idx);
        while let Some(before) = next_index(self) {
            self.raft.send_append(id.raft_id());
            if next_index(self).is_none_or(|after| after == before || after > self.log.last_index()) {
                break;
            }
        }
    }

    pub(super) fn receive_from_follower(&mut self, core: CoreId, message: &Message) {
        let from = message.from;
        if !self.members.contains(from) {
            return;
        }
        let is_current = |term| self.office.as_ref().is_some_and(|office| office.term == term);
        match message.body {
            Body::Appended { term, index, .. } if is_current(term) && index > self.log.last_index() => return,
            Body::HeartbeatReply { term, asleep, disk_full, recovering, .. } if is_current(term) => {
                self.peers.entry(from).and_modify(|peer| (peer.disk_full, peer.recovering) = (disk_full, recovering));
                self.follower_answered(from, core, asleep);
            }
            _ => {}
        }
        self.step_message(message);
        if let (Some(peer), Some(progress)) = (self.peers.get_mut(&from), self.raft.prs().get(from.raft_id())) {
            let was_refused = matches!(message.body, Body::Refused { .. });
            peer.catch_up.retain(|sent| !was_refused && sent.last_index > progress.matched);
        }
        if let Body::Refused { .. } = message.body {
            self.offer_snapshot(from);
        }
        self.read_for_lagging_followers(false);
    }

    /// The next entry to send to `id`, if it is there to take one.
    fn next_for(&self, id: ReplicaId) -> Option<u64> {
        let progress = self.raft.prs().get(id.raft_id()).filter(|progress| !progress.is_paused())?;
        let is_willing = self.is_present(id) && self.peers.get(&id).is_some_and(|peer| !peer.disk_full);
        (self.office.is_some() && is_willing).then_some(progress.next_idx)
    }

    /// Groups take turns: unless `has_turn`, this one goes behind those that already wait.
    pub fn read_for_lagging_followers(&mut self, mut has_turn: bool) {
        let stored = self.log.first_index()..=self.log.last_index();
        let is_on_disk_only = |next: &u64| {
            stored.contains(next)
                && self.hub.cache.borrow().get(self.group, *next).is_none()
                && !self.repair.covers(*next)
        };
        let lagging = self.peers.iter().filter(|(_, peer)| !peer.reading && peer.catch_up.len() < CATCH_UP_MESSAGES);
        let lagging: Vec<_> =
            lagging.filter_map(|(&id, _)| Some((id, self.next_for(id).filter(is_on_disk_only)?))).collect();
        for (id, next_index) in lagging {
            let mut queue = self.hub.catch_up_queue.borrow_mut();
            let may_go = std::mem::take(&mut has_turn) || queue.is_empty();
            let Some(permit) = may_go.then(|| Permit::take(&self.hub)).flatten() else {
                if !queue.contains(&self.group) {
                    queue.push(self.group);
                }
                return;
            };
            self.peers.entry(id).and_modify(|peer| peer.reading = true);
            let (term, range) = (self.raft.term, next_index..stored.end() + 1);
            self.spawn(move |shared| async move {
                let entries = shared.read_entries(range).await.unwrap_or_default();
                shared.with(|replica| replica.send_from_disk(id, term, entries, permit));
            });
        }
    }

    fn send_from_disk(&mut self, to: ReplicaId, term: u64, entries: Vec<Entry>, permit: Permit) {
        self.peers.entry(to).and_modify(|peer| peer.reading = false);
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else { return };
        if term == self.raft.term && self.next_for(to) == Some(first.index) {
            let sent = CatchUp { last_index: last.index, age_ticks: 0, _permit: permit };
            self.peers.entry(to).and_modify(|peer| peer.catch_up.push_back(sent));
            self.raft.mut_store().staged = entries;
            self.feed(to);
            self.raft.mut_store().staged = Vec::new();
            self.settle();
        }
        self.read_for_lagging_followers(false);
    }

    pub(super) fn offer_snapshots(&mut self) {
        for id in self.others() {
            self.offer_snapshot(id);
        }
    }

    fn offer_snapshot(&mut self, to: ReplicaId) {
        let base = self.log.base();
        if self.next_for(to).is_some_and(|next_index| next_index <= base.index) {
            let start = Position { term: base.term, index: base.index };
            let offer = Body::Snapshot { term: self.raft.term, start, offset: base.offset };
            self.send_when_durable(self.message(to, offer, Vec::new()));
        }
    }

    /// Forgets what a follower acknowledged, since it may have lost it, and finds out anew what it holds.
    pub(super) fn rewind(&mut self, from: ReplicaId, term: u64, nonce: u64, its_last_index: u64, settling: bool) {
        if self.office.as_ref().is_none_or(|office| office.term != term) {
            return;
        }
        let last_index = self.log.last_index();
        let Some(progress) = self.raft.mut_prs().get_mut(from.raft_id()) else { return };
        // An acknowledgement from before its restart may have come late.
        if !settling || progress.matched > its_last_index {
            progress.matched = 0;
            progress.become_probe();
            progress.next_idx = its_last_index.min(last_index) + 1;
            self.feed(from);
            self.settle();
        }
        self.stir();
        self.tell([from], Body::Rewound { term, nonce, last_index });
    }
}
