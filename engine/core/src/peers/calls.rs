//! The calls to other nodes that wait for an answer, and those from other nodes that were served lately.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};

use futures_channel::oneshot;
use rustc_hash::FxHashSet;

use crate::Pieces;

const REMEMBERED_CALLS: usize = 4_096;

pub(super) struct Calls {
    /// Starts at random, so that an answer meant for an earlier boot matches no call.
    last: Cell<u64>,
    open: RefCell<BTreeMap<u64, oneshot::Sender<Pieces>>>,
    /// The latest calls from other nodes, as a set and in order. Were a repeated frame served, its caller could be told
    /// of a refusal while the copy takes effect.
    served: RefCell<(FxHashSet<u64>, VecDeque<u64>)>,
}

/// Forgets a call when its caller stops waiting.
pub(super) struct OpenCall<'a> {
    calls: &'a Calls,
    pub(super) number: u64,
    answer: oneshot::Receiver<Pieces>,
}

impl Calls {
    pub(super) fn new(random: u64) -> Calls {
        Calls { last: Cell::new(random), open: RefCell::default(), served: RefCell::default() }
    }

    pub(super) fn open(&self) -> OpenCall<'_> {
        self.last.update(|call| call.wrapping_add(1));
        let (number, (sender, answer)) = (self.last.get(), oneshot::channel());
        self.open.borrow_mut().insert(number, sender);
        OpenCall { calls: self, number, answer }
    }

    pub(super) fn answer(&self, call: u64, message: Pieces) {
        let sender = self.open.borrow_mut().remove(&call);
        if let Some(sender) = sender {
            let _ = sender.send(message);
        }
    }

    pub(super) fn is_new(&self, call: u64) -> bool {
        let (known, order) = &mut *self.served.borrow_mut();
        if !known.insert(call) {
            return false;
        }
        if order.len() == REMEMBERED_CALLS
            && let Some(oldest) = order.pop_front()
        {
            known.remove(&oldest);
        }
        order.push_back(call);
        true
    }
}

impl OpenCall<'_> {
    pub(super) async fn answer(&mut self) -> Pieces {
        (&mut self.answer).await.expect("a call's sender is kept until it is answered")
    }
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        self.calls.open.borrow_mut().remove(&self.number);
    }
}
