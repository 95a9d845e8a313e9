//! Settles a torn tail: a last write that did not check out, and was cut when the log was opened.
//!
//! Most likely it was never acknowledged, but it may have been, and been damaged since. So the replica may lack entries
//! that a commit rests on, and its own log is no measure of a candidate's. With a leader, the tail is settled once the
//! replica holds all that the leader held. Without one, it asks every other voter where its log ends, and backs only a
//! log as good as the best: that holds every committed entry of which a copy survives. If the cut write still tells
//! where it ended, a log that reaches as far needs no such round.

use std::collections::BTreeMap;
use std::rc::Rc;

use weirline_record::CoreId;
use weirline_store::Damage;

use super::context::Context;
use super::membership::Membership;
use super::peers::Peers;
use crate::ids::{EntryId, ReplicaId};
use crate::message::{Body, Message};
use crate::outbox::Whereabouts;

/// The rounds of asking after which the log names the voters that have not answered.
const ROUNDS_BEFORE_WARNING: u32 = 50;

pub(super) struct TornTail {
    context: Rc<Context>,
    unsettled: Option<Unsettled>,
}

#[derive(Default)]
struct Unsettled {
    /// Tells answers to this run of the process from those to an earlier one.
    nonce: u64,
    /// Where the log would end with the cut write, if that is known.
    uncut: Option<EntryId>,
    lasts: BTreeMap<ReplicaId, EntryId>,
    rounds: u32,
    /// What is missing is known to have been synced, so a sole voter may not go on without it.
    is_damage: bool,
    /// The leader's term and last index when it forgot this replica's acknowledgements.
    target: Option<EntryId>,
    acknowledged: EntryId,
}

impl TornTail {
    pub fn new(context: Rc<Context>) -> TornTail {
        let unsettled = context.log.torn_tail().map(|cut| Unsettled {
            nonce: context.manager.runtime.random(),
            uncut: cut.last.map(|last| EntryId { term: last.term, index: last.index }),
            is_damage: cut.is_damage,
            ..Default::default()
        });
        TornTail { context, unsettled }
    }

    pub fn is_unsettled(&self) -> bool {
        self.unsettled.is_some()
    }

    /// Whether a log that ends at `last` may have this replica's vote, as far as its own tail is concerned.
    pub fn allows(&self, last: EntryId, members: &Membership) -> bool {
        let Some(tail) = &self.unsettled else { return true };
        let is_as_good = |id| tail.lasts.get(&id).is_some_and(|&theirs| last >= theirs);
        let can_ask = !(members.current.voters.is_empty() || tail.is_damage && members.is_sole_voter());
        tail.uncut.is_some_and(|uncut| last >= uncut) || (can_ask && members.other_voters().all(is_as_good))
    }

    /// One round of asking, for a replica without a leader.
    pub fn ask_voters(&mut self, members: &Membership, peers: &Peers) {
        let Some(tail) = &mut self.unsettled else { return };
        tail.rounds = tail.rounds.saturating_add(1);
        peers.tell(members.other_voters(), Body::AskLast { nonce: tail.nonce });
        if tail.rounds != ROUNDS_BEFORE_WARNING {
            return;
        }
        for ReplicaId { node, .. } in self.unheard_voters(members) {
            tracing::warn!(
                group = %self.context.group,
                "the last write was torn or damaged, so an election waits to hear what node {node} holds; \
                 start that node, on an empty directory if its disk is lost"
            );
        }
    }

    pub fn unheard_voters(&self, members: &Membership) -> Vec<ReplicaId> {
        let Some(tail) = &self.unsettled else { return Vec::new() };
        members.other_voters().filter(|id| !tail.lasts.contains_key(id)).collect()
    }

    pub fn receive_last(&mut self, from: ReplicaId, nonce: u64, last: EntryId, members: &Membership) {
        if let Some(tail) = self.unsettled.as_mut().filter(|tail| tail.nonce == nonce && members.contains(from)) {
            tail.lasts.insert(from, last);
        }
    }

    /// A voter whose log no longer exists cannot answer, and holds nothing.
    pub fn stop_waiting_for(&mut self, lost: ReplicaId, members: &Membership) {
        if let Some(tail) = self.unsettled.as_mut().filter(|_| members.contains(lost)) {
            tail.lasts.entry(lost).or_default();
        }
    }

    /// Asks the leader of `term` to forget what this replica has acknowledged.
    pub fn rewind_request(&self, term: u64) -> Body {
        let nonce = self.unsettled.as_ref().map_or(0, |tail| tail.nonce);
        let settling = self.unsettled.as_ref().and_then(|tail| tail.target).is_some_and(|target| target.term == term);
        Body::Rewind { term, nonce, last_index: self.context.log.last_index(), settling }
    }

    pub fn receive_rewound(&mut self, term: u64, nonce: u64, index: u64) {
        let Some(tail) = self.unsettled.as_mut().filter(|tail| tail.nonce == nonce) else { return };
        if tail.target.is_none_or(|target| target.term < term) {
            tail.target = Some(EntryId { term, index });
        }
        self.settle_if_caught_up();
    }

    /// `message` is leaving, and what it promises is durable.
    pub fn note_sent(&mut self, message: &Message) {
        if let (Some(tail), Body::Appended { term, index, .. }) = (&mut self.unsettled, message.body) {
            tail.acknowledged = tail.acknowledged.max(EntryId { term, index });
            self.settle_if_caught_up();
        }
    }

    fn settle_if_caught_up(&mut self) {
        if let Some(Unsettled { target: Some(target), acknowledged, .. }) = self.unsettled
            && acknowledged.term == target.term
            && acknowledged.index >= target.index
        {
            self.settle();
        }
    }

    /// A sole voter has nobody to ask. The members must be those of the last committed entry.
    pub fn settle_if_alone(&mut self, members: &Membership) -> Result<(), Damage> {
        if self.is_unsettled()
            && members.is_sole_voter()
            && let Some(cut) = self.context.log.torn_tail()
        {
            cut.damage().map_or(Ok(()), Err)?;
            tracing::warn!(
                group = %self.context.group, %cut,
                "the last write was torn or damaged and there is no other replica; it was cut"
            );
            self.settle();
        }
        Ok(())
    }

    pub fn settle(&mut self) {
        if self.unsettled.take().is_some() {
            self.context.spawn(|shared| async move {
                // If this fails the torn tail is reported again at the next start, and settled again.
                if let Err(error) = shared.log.settle_torn_tail().await {
                    tracing::warn!(group = %shared.id, %error, "could not record that the log's tail is settled");
                }
            });
        }
    }
}

/// Where this replica's log ends, for a peer with a torn tail. What a fenced replica had queued will never be written.
pub(super) fn last_for_peer(context: &Context, is_fenced: bool) -> EntryId {
    let index = context.log.synced_index();
    context.log.term(index).filter(|_| is_fenced).map_or(context.last(), |term| EntryId { term, index })
}

/// A wiped replica never answers again. Its successor says that it holds nothing, or a peer with a torn tail would
/// wait for it for ever.
pub(super) fn answer_for_predecessor(context: &Context, core: CoreId, message: &Message) {
    if let Body::AskLast { nonce } = message.body
        && message.to.node == context.id.node
        && message.to.incarnation < context.id.incarnation
    {
        let answer = context.message(message.from, Body::Last { nonce, last: EntryId::default() });
        context.manager.outbox.send(Whereabouts::Current(core), Message { from: message.to, ..answer });
    }
}
