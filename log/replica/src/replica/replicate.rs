//! A leader's side of replication. Prompt followers are fed from the tail cache; a lagging one from segments, a
//! few messages at a time, so that its memory is bounded and nobody waits for it.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use weirline_store::Entry;

use super::context::Context;
use super::peers::Peers;
use super::repair::Repair;
use crate::ids::{EntryId, ReplicaId};
use crate::manager::GroupManager;
use crate::message::{Body, Message};
use crate::raft_node::RaftNode;

/// Messages from disk that one follower may have in flight.
const CATCH_UP_MESSAGES: usize = 4;

pub(super) struct Replication {
    context: Rc<Context>,
    lagging: BTreeMap<ReplicaId, Lagging>,
}

#[derive(Default)]
struct Lagging {
    reading: bool,
    /// Messages that were read from disk for it and are not yet acknowledged, oldest first.
    sent: VecDeque<Sent>,
}

struct Sent {
    last_index: u64,
    age_ticks: u32,
    _permit: Permit,
}

/// A read from disk for a follower, and what it found.
pub(super) struct DiskRead {
    to: ReplicaId,
    term: u64,
    entries: Vec<Entry>,
    permit: Permit,
}

/// One of the core's few places for a message that was read from disk.
struct Permit(Rc<Cell<usize>>);

impl Permit {
    fn take(manager: &GroupManager) -> Option<Permit> {
        (manager.catch_up.get() < manager.settings.catch_up_messages).then(|| {
            manager.catch_up.update(|taken| taken + 1);
            Permit(manager.catch_up.clone())
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.update(|taken| taken - 1);
    }
}

impl Replication {
    pub fn new(context: Rc<Context>) -> Replication {
        Replication { context, lagging: BTreeMap::new() }
    }

    /// Sends `id` all that memory holds and its window allows; if it lacks nothing, the commit index.
    pub fn feed(&self, id: ReplicaId, raft: &mut RaftNode) {
        let next_index = |raft: &RaftNode| raft.progress(id).map(|progress| progress.next_idx);
        while let Some(before) = next_index(raft) {
            raft.bypass().send_append(id);
            if next_index(raft).is_none_or(|after| after == before || after > self.context.log.last_index()) {
                break;
            }
        }
    }

    /// Raft has taken in an answer of `from`.
    pub fn note_answer(&mut self, from: ReplicaId, was_refused: bool, raft: &RaftNode) {
        if let (Some(follower), Some(progress)) = (self.lagging.get_mut(&from), raft.progress(from)) {
            follower.sent.retain(|sent| !was_refused && sent.last_index > progress.matched);
        }
    }

    /// Gives back the permits of a replica that does not lead.
    pub fn stop(&mut self) {
        self.lagging.retain(|_, follower| {
            follower.sent.clear();
            follower.reading
        });
    }

    pub fn tick(&mut self) {
        let limit_ticks = self.context.settings().election_ticks;
        self.lagging.retain(|_, follower| {
            follower.sent.iter_mut().for_each(|sent| sent.age_ticks += 1);
            follower.sent.retain(|sent| sent.age_ticks < limit_ticks);
            follower.reading || !follower.sent.is_empty()
        });
    }

    /// Groups take turns: unless `has_turn`, this one goes behind those that already wait.
    pub fn read_for_lagging(&mut self, mut has_turn: bool, raft: &RaftNode, peers: &Peers, repair: &Repair) {
        let Context { group, manager, log, .. } = &*self.context;
        let stored = log.first_index()..=log.last_index();
        let is_on_disk_only = |next: &u64| {
            stored.contains(next) && manager.cache.borrow().get(*group, *next).is_none() && !repair.covers(*next)
        };
        for to in peers.present() {
            let Some(next_index) = next_for(to, raft, peers).filter(is_on_disk_only) else { continue };
            if self.lagging.get(&to).is_some_and(|it| it.reading || it.sent.len() >= CATCH_UP_MESSAGES) {
                continue;
            }
            let mut queue = manager.catch_up_queue.borrow_mut();
            let may_go = std::mem::take(&mut has_turn) || queue.is_empty();
            let Some(permit) = may_go.then(|| Permit::take(manager)).flatten() else {
                if !queue.contains(group) {
                    queue.push(*group);
                }
                return;
            };
            self.lagging.entry(to).or_default().reading = true;
            let (term, range) = (raft.term(), next_index..stored.end() + 1);
            self.context.spawn(move |shared| async move {
                let entries = shared.read_entries(range).await.unwrap_or_default();
                shared.with(|replica| replica.send_from_disk(DiskRead { to, term, entries, permit }));
            });
        }
    }

    /// Sends what was read, if the follower still needs it next. False if the read found nothing.
    pub fn finish_read(&mut self, read: DiskRead, raft: &mut RaftNode, peers: &Peers) -> bool {
        let DiskRead { to, term, entries, permit } = read;
        let follower = self.lagging.entry(to).or_default();
        follower.reading = false;
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else { return false };
        if term == raft.term() && next_for(to, raft, peers) == Some(first.index) {
            follower.sent.push_back(Sent { last_index: last.index, age_ticks: 0, _permit: permit });
            raft.with_entries_from_disk(entries, |raft| self.feed(to, raft));
        }
        true
    }

    /// The offer to make if the entry that `to` needs next is no longer in the log.
    pub fn snapshot_offer(&self, to: ReplicaId, raft: &RaftNode, peers: &Peers) -> Option<Message> {
        let base = self.context.log.base();
        next_for(to, raft, peers).filter(|next_index| *next_index <= base.index)?;
        let start = EntryId { term: base.term, index: base.index };
        Some(self.context.message(to, Body::Snapshot { term: raft.term(), start, offset: base.offset }))
    }

    /// Forgets what a follower acknowledged, since it may have lost it, and finds out anew what it holds. False if it
    /// is no follower.
    pub fn rewind(&self, from: ReplicaId, its_last_index: u64, settling: bool, raft: &mut RaftNode) -> bool {
        let Some(progress) = raft.progress(from) else { return false };
        // An acknowledgement from before its restart may have come late.
        if !settling || progress.matched > its_last_index {
            raft.bypass().rewind(from, its_last_index.min(self.context.log.last_index()) + 1);
            self.feed(from, raft);
        }
        true
    }
}

/// The next entry to send to `id`, if it is there to take one.
fn next_for(id: ReplicaId, raft: &RaftNode, peers: &Peers) -> Option<u64> {
    let progress = raft.progress(id).filter(|progress| raft.is_leader() && !progress.is_paused())?;
    (peers.is_present(id) && !peers.health(id).disk_full).then_some(progress.next_idx)
}
