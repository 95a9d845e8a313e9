//! A leader's side of replication. Entries leave only from here, and only against [credit](crate::credit), so that
//! none is dropped on the way. Prompt followers are fed from the tail cache; a lagging one from segments, a few
//! messages at a time, so that its memory is bounded and nobody waits for it.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use raft::{Progress, ProgressState};
use weirline_record::Address;
use weirline_store::Entry;

use super::context::Context;
use super::peers::Peers;
use super::repair::Repair;
use crate::cache::within;
use crate::credit::Credit;
use crate::entry::{cost_bytes, is_intact};
use crate::ids::{EntryId, ReplicaId};
use crate::manager::GroupManager;
use crate::message::{Body, Message};
use crate::raft_node::RaftNode;

/// Messages from disk that one follower may have in flight.
const CATCH_UP_MESSAGES: usize = 4;

pub(super) struct Replication {
    context: Rc<Context>,
    followers: BTreeMap<ReplicaId, Follower>,
}

#[derive(Default)]
struct Follower {
    reading: bool,
    /// The messages of entries that are not yet acknowledged, oldest first.
    sent: VecDeque<Sent>,
    sent_bytes: usize,
}

struct Sent {
    last_index: u64,
    bytes: usize,
    /// The metadata and the cursors need none, so that they never wait behind events.
    credit: Option<Credit>,
    /// If it was read from disk, with the ticks since then.
    permit: Option<(Permit, u32)>,
}

impl Follower {
    /// Forgets what has been acknowledged, or all if Raft no longer knows what the follower holds.
    fn settle(&mut self, id: ReplicaId, raft: &RaftNode) {
        let flowing = raft.progress(id).filter(|progress| progress.state == ProgressState::Replicate);
        let matched = flowing.map_or(u64::MAX, |progress| progress.matched);
        while let Some(sent) = self.sent.pop_front_if(|sent| sent.last_index <= matched) {
            self.sent_bytes -= sent.bytes;
        }
    }

    fn has_room(&self, window_bytes: usize) -> bool {
        let is_stalled = self.sent.front().and_then(|sent| sent.credit.as_ref()).is_some_and(Credit::is_written_off);
        self.sent_bytes < window_bytes / 2 && !is_stalled
    }

    fn may_read(&self, window_bytes: usize) -> bool {
        let from_disk = || self.sent.iter().filter(|sent| sent.permit.is_some()).count();
        !self.reading && self.has_room(window_bytes) && from_disk() < CATCH_UP_MESSAGES
    }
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
        Replication { context, followers: BTreeMap::new() }
    }

    /// Sends `id` all that memory holds and its credit allows. With `has_turn`, the first message need not queue.
    pub fn feed(&mut self, id: ReplicaId, mut has_turn: bool, raft: &mut RaftNode, peers: &Peers) {
        let context = self.context.clone();
        let Context { group, manager, compact, .. } = &*context;
        while let Some((next_index, to)) = next_for(id, raft, peers) {
            let cache = manager.cache.borrow();
            let mut entries = within(cache.starting_at(*group, next_index), manager.settings.message_bytes).peekable();
            let may_send = entries.peek().is_some()
                && self.followers.get(&id).is_none_or(|follower| follower.has_room(manager.settings.window_bytes))
                && (*compact || manager.credits.ask(to, *group, std::mem::take(&mut has_turn)));
            if !may_send || !self.send(id, to, entries, None, raft) {
                break;
            }
        }
    }

    /// There are new entries, or a new commit index. A follower that waits for credit hears of that with its entries.
    pub fn announce(&mut self, id: ReplicaId, raft: &mut RaftNode, peers: &Peers) {
        let Some(progress) = raft.progress(id) else { return };
        let is_sought = progress.state == ProgressState::Probe && peers.is_present(id);
        if is_sought || progress.next_idx > self.context.log.last_index() {
            raft.send_append(id, std::iter::empty());
        } else {
            self.feed(id, false, raft, peers);
        }
    }

    fn send<'a>(
        &mut self,
        id: ReplicaId,
        to: Address,
        entries: impl Iterator<Item = &'a Entry>,
        permit: Option<Permit>,
        raft: &mut RaftNode,
    ) -> bool {
        let (mut last_index, mut bytes) = (0, 0);
        let has_gone = raft
            .send_append(id, entries.inspect(|entry| (last_index, bytes) = (entry.index, bytes + cost_bytes(entry))));
        if has_gone {
            let credit = (!self.context.compact).then(|| self.context.manager.credits.take(to, bytes));
            let follower = self.followers.entry(id).or_default();
            follower.sent.push_back(Sent { last_index, bytes, credit, permit: permit.map(|permit| (permit, 0)) });
            follower.sent_bytes += bytes;
        }
        has_gone
    }

    /// Raft has taken in an answer of `from`, which may have brought credit back.
    pub fn note_answer(&mut self, from: ReplicaId, answer: Body, raft: &mut RaftNode, peers: &Peers) {
        if let Some(follower) = self.followers.get_mut(&from) {
            follower.settle(from, raft);
        }
        if let Body::Appended { term, index, .. } = answer
            && raft.is_leader()
            && term == raft.term()
        {
            raft.bypass().end_probe(from, index);
        }
        self.feed(from, false, raft, peers);
    }

    /// An entry in the message after `index` that has changed in memory. Followers would drop it for ever.
    pub fn spoilt_after(&self, index: u64) -> Option<u64> {
        let Context { group, manager, .. } = &*self.context;
        let cache = manager.cache.borrow();
        let mut entries = within(cache.starting_at(*group, index + 1), manager.settings.message_bytes);
        entries.find(|entry| !is_intact(entry)).map(|entry| entry.index)
    }

    /// Gives back the credit and the permits of a replica that does not lead.
    pub fn stop(&mut self) {
        self.followers.retain(|_, follower| {
            *follower = Follower { reading: follower.reading, ..Follower::default() };
            follower.reading
        });
    }

    pub fn tick(&mut self, raft: &RaftNode) {
        let limit_ticks = self.context.settings().election_ticks;
        self.followers.retain(|&id, follower| {
            follower.settle(id, raft);
            for sent in &mut follower.sent {
                sent.permit = sent.permit.take().map(|(permit, ticks)| (permit, ticks + 1));
                sent.permit.take_if(|(_, ticks)| *ticks >= limit_ticks);
            }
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
            let Some((next_index, address)) = next_for(to, raft, peers) else { continue };
            if !is_on_disk_only(&next_index)
                || self.followers.get(&to).is_some_and(|follower| !follower.may_read(manager.settings.window_bytes))
                || !(self.context.compact || manager.credits.has_room_for_read(address))
            {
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
            self.followers.entry(to).or_default().reading = true;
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
        self.followers.entry(to).or_default().reading = false;
        let Some(first) = entries.first() else { return false };
        if let Some((_, address)) = next_for(to, raft, peers).filter(|it| term == raft.term() && it.0 == first.index) {
            self.send(to, address, entries.iter(), Some(permit), raft);
            self.feed(to, false, raft, peers);
        }
        true
    }

    /// The offer to make if the entry that `to` needs next is no longer in the log.
    pub fn snapshot_offer(&self, to: ReplicaId, raft: &RaftNode, peers: &Peers) -> Option<Message> {
        let base = self.context.log.base();
        unpaused(to, raft, peers).filter(|progress| progress.next_idx <= base.index)?;
        let start = EntryId { term: base.term, index: base.index };
        Some(self.context.message(to, Body::Snapshot { term: raft.term(), start, offset: base.offset }))
    }

    /// Forgets what a follower acknowledged, since it may have lost it, and finds out anew what it holds. False if it
    /// is no follower.
    pub fn rewind(&mut self, from: ReplicaId, its_last_index: u64, settling: bool, raft: &mut RaftNode) -> bool {
        let Some(progress) = raft.progress(from) else { return false };
        // An acknowledgement from before its restart may have come late.
        if !settling || progress.matched > its_last_index {
            raft.bypass().rewind(from, its_last_index.min(self.context.log.last_index()) + 1);
            self.followers.entry(from).and_modify(|follower| follower.settle(from, raft));
            raft.send_append(from, std::iter::empty());
        }
        true
    }
}

/// What Raft knows of `id`, if it is there to take a message.
fn unpaused<'a>(id: ReplicaId, raft: &'a RaftNode, peers: &Peers) -> Option<&'a Progress> {
    let progress = raft.progress(id).filter(|progress| raft.is_leader() && !progress.is_paused())?;
    (peers.is_present(id) && !peers.health(id).disk_full).then_some(progress)
}

/// The next entry to send to `id` and where, if it is known to hold those before. So none is sent on a guess.
fn next_for(id: ReplicaId, raft: &RaftNode, peers: &Peers) -> Option<(u64, Address)> {
    let progress = unpaused(id, raft, peers).filter(|progress| progress.state == ProgressState::Replicate)?;
    Some((progress.next_idx, peers.address(id)?))
}
