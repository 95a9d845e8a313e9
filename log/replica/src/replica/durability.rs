//! What is queued for the disk, what is synced, and the messages that wait for the difference.
//!
//! Flushes are numbered. A vote or an acknowledgement waits for the flush that covers all that was queued before
//! it. Any other message waits only for the term and vote, so a leader sends while its own write is in flight.

use std::collections::VecDeque;
use std::rc::Rc;

use weirline_store::{Entry, HardState, LogPosition, WriteError};

use super::context::Context;
use crate::message::{Body, Message};
use crate::raft_node::ReadyNumber;

/// Beyond this many held messages the oldest is lost, as it might be on the network.
const HELD_MESSAGES: usize = 256;

pub(super) struct Durability {
    context: Rc<Context>,
    started: u64,
    finished: u64,
    /// The flush that covers everything queued so far.
    for_all: u64,
    /// The flush that covers the current term and vote.
    for_vote: u64,
    held: VecDeque<(u64, Message)>,
}

/// A flush in progress.
#[derive(Clone, Copy)]
pub(crate) struct Flush {
    pub(super) number: u64,
    pub(super) ready: ReadyNumber,
    end: LogPosition,
}

/// What was added to the log.
pub(super) struct Queued {
    /// Entries that were there are gone.
    pub replaces: bool,
    pub newest_ms: u64,
}

impl Durability {
    pub fn new(context: Rc<Context>) -> Durability {
        Durability { context, started: 0, finished: 0, for_all: 0, for_vote: 0, held: VecDeque::new() }
    }

    pub fn is_vote_synced(&self) -> bool {
        self.for_vote <= self.finished
    }

    pub fn is_flushing(&self) -> bool {
        self.started > self.finished
    }

    /// Makes what follows wait for a flush that has not started yet.
    pub fn mark_queued(&mut self) {
        self.for_all = self.started + 1;
        self.context.signals.writer.raise();
    }

    /// Moves Raft's state and its new entries to the log's queue. `None` if there were no entries.
    pub fn queue(
        &mut self,
        state: HardState,
        entries: impl Iterator<Item = Entry>,
    ) -> Result<Option<Queued>, WriteError> {
        let Context { group, manager, log, .. } = &*self.context;
        let mut queued = None;
        for entry in entries {
            let mut cache = manager.cache.borrow_mut();
            let replaces = queued.is_none() && entry.index <= log.last_index();
            if replaces {
                cache.truncate(*group, entry.index);
            }
            log.append(&entry)?;
            let Queued { newest_ms, .. } = queued.get_or_insert(Queued { replaces, newest_ms: 0 });
            *newest_ms = entry.timestamp_ms.max(*newest_ms);
            cache.push(*group, entry);
        }
        let stored = log.hard_state();
        log.set_hard_state(state);
        let is_new_vote = (stored.term, stored.vote) != (state.term, state.vote);
        if is_new_vote || queued.is_some() {
            self.mark_queued();
        }
        if is_new_vote {
            self.for_vote = self.for_all;
        }
        Ok(queued)
    }

    /// Gives `message` back if it may leave now.
    pub fn hold(&mut self, message: Message) -> Option<Message> {
        let flush = match message.body {
            Body::Appended { .. } | Body::Refused { .. } | Body::VoteRequest { .. } | Body::VoteReply { .. } => {
                self.for_all
            }
            _ => self.for_vote,
        };
        if flush <= self.finished {
            return Some(message);
        }
        let is_superseded = |(earlier_flush, earlier): &mut (u64, Message)| match (earlier.body, message.body) {
            (Body::Appended { term: earlier_term, index: earlier_index, .. }, Body::Appended { term, index, .. }) => {
                (*earlier_flush, earlier.to, earlier_term) == (flush, message.to, term) && earlier_index <= index
            }
            _ => false,
        };
        self.held.pop_back_if(is_superseded);
        if self.held.len() == HELD_MESSAGES {
            self.held.pop_front();
        }
        self.held.push_back((flush, message));
        None
    }

    pub fn release(&mut self, through_flush: u64, mut send: impl FnMut(Message)) {
        for _ in 0..self.held.len() {
            match self.held.pop_front() {
                Some((flush, message)) if flush <= through_flush => send(message),
                waiting => self.held.extend(waiting),
            }
        }
    }

    pub fn discard_held(&mut self) {
        self.held.clear();
    }

    /// The flush to make now, if any is needed. It covers the readies up to `ready`.
    pub fn start_flush(&mut self, ready: ReadyNumber) -> Option<Flush> {
        if self.for_all <= self.finished && !self.context.log.needs_flush() {
            return None;
        }
        self.started += 1;
        Some(Flush { number: self.started, ready, end: self.context.log.end() })
    }

    pub fn finish_flush(&mut self, Flush { number, end, .. }: Flush) {
        self.finished = number;
        if self.context.log.term(end.index) == Some(end.term) {
            self.context.manager.cache.borrow_mut().mark_synced(self.context.group, end.index);
        }
    }
}
