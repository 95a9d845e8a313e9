//! A core's sessions, and what they share.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::future::Future;
use std::rc::Rc;

use futures_channel::oneshot;
use weirline_core::Problem;
use weirline_cursors::SubscriberKey;
use weirline_record::{Block, SubscriptionId};
use weirline_runtime::Siblings;

use super::memory::ReadBudget;
use super::reads::Reads;
use super::writer::Writer;
use super::{Fetch, Session, SharedSession, settlements, shutting_down};
use crate::dispatcher::ConsumerId;
use crate::letters::{Allowance, Forewarning};
use crate::parts::Parts;
use crate::{Deliveries, DeliveryRange, Run, SettleStatus, Settlement};

/// Is told of deliveries as they go out, for metrics and spans.
pub trait Observer {
    fn delivered(&self, subscription: SubscriptionId, runs: &[Run<Block>]);
}

/// What a core has done since it started, in events.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub delivered: u64,
    pub redelivered: u64,
    pub acked: u64,
    pub nacked: u64,
    pub dead_lettered: u64,
    pub expired: u64,
    pub dropped: u64,
    /// In writes.
    pub fenced_writes: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Serving,
    /// Nothing new goes out; what is open may still be settled.
    Draining,
    Stopped,
}

pub(crate) struct Sessions {
    pub parts: Rc<Parts>,
    pub siblings: Siblings<Sessions>,

    pub memory: ReadBudget,
    pub totals: Cell<Totals>,
    pub forewarning: Rc<OnceCell<Forewarning>>,
    pub(super) allowance: Allowance,
    pub(super) observer: Rc<dyn Observer>,
    pub(super) open: RefCell<BTreeMap<SubscriberKey, SharedSession>>,
    pub(super) reads: Reads,
    pub(super) writer: Writer,
    pub(super) stage: Cell<Stage>,
    consumers_made: Cell<u64>,
}

impl Sessions {
    pub fn new(parts: &Rc<Parts>, observer: Rc<dyn Observer>) -> Rc<Sessions> {
        let (totals, forewarning, open, reads, writer, stage, consumers_made) = Default::default();
        Rc::new_cyclic(|me| Sessions {
            parts: parts.clone(),
            siblings: parts.core.cores.siblings(me),
            memory: ReadBudget::new(parts.settings.read_ahead_bytes),
            totals,
            forewarning,
            allowance: Allowance::default(),
            observer,
            open,
            reads,
            writer,
            stage,
            consumers_made,
        })
    }

    /// The number of open deliveries.
    pub fn in_flight(&self) -> u64 {
        self.open.borrow().values().map(|session| session.borrow().dispatcher.in_flight()).sum()
    }

    /// An id that no other consumer of this process has.
    pub fn new_consumer(&self) -> ConsumerId {
        self.consumers_made.update(|made| made + 1);
        ConsumerId(u64::from(self.parts.core.address.core.0) << 48 | self.consumers_made.get())
    }

    /// Makes `consumer` wait at the subscriber's session, from this call on. The caller must [`Sessions::leave`] in the
    /// end, unless it is a pull and has been answered.
    pub fn ask(
        self: &Rc<Self>,
        key: SubscriberKey,
        consumer: ConsumerId,
        fetch: Fetch,
    ) -> impl Future<Output = Result<Deliveries<Block>, Problem>> + use<> {
        let (answer, answered) = oneshot::channel();
        let queued = self.session(key).map(|session| {
            let Session { waiters, dispatcher, .. } = &mut *session.borrow_mut();
            waiters.add(dispatcher, (consumer, fetch), answer, self.parts.core.runtime.now());
        });
        async move {
            queued?;
            answered.await.unwrap_or_else(|_| Err(shutting_down()))
        }
    }

    /// Widens the window of a stream that has taken up all that it was sent.
    pub fn hunger(&self, key: SubscriberKey, consumer: ConsumerId) {
        if let Some(mut session) = self.open.borrow().get(&key).map(|session| session.borrow_mut()) {
            session.dispatcher.hunger(consumer);
            session.wake.notify();
        }
    }

    /// Detaches `consumer`, and hands its open deliveries on. If it was `dismissed`, nothing is held against them.
    pub fn leave(&self, key: SubscriberKey, consumer: ConsumerId, dismissed: bool) {
        let session = self.open.borrow().get(&key).cloned();
        session.inspect(|session| session.borrow_mut().leave(self, consumer, dismissed));
    }

    /// Applies a settlement in the order of the calls, and gives each range's status once that is durable.
    pub fn settle(
        self: &Rc<Self>,
        key: SubscriberKey,
        ranges: Vec<DeliveryRange>,
        settlement: Settlement,
    ) -> impl Future<Output = Result<Vec<SettleStatus>, Problem>> + use<> {
        let settled = self.session(key).map(|session| settlements::settle(self, session, ranges, settlement));
        async move { settled?.await }
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut Totals)) {
        let mut totals = self.totals.get();
        change(&mut totals);
        self.totals.set(totals);
    }

    /// The subscriber's session, up to date with this core's control state, and about to take a step.
    pub(super) fn session(self: &Rc<Self>, key: SubscriberKey) -> Result<SharedSession, Problem> {
        let known = self.open.borrow().get(&key).cloned();
        let session = match known {
            Some(session) => session,
            None => {
                let session = Rc::new(RefCell::new(Session::new(self, key)?));
                self.open.borrow_mut().insert(key, session.clone());
                self.parts.core.runtime.spawn(run(self.clone(), session.clone()));
                session
            }
        };
        session.borrow_mut().refresh(self);
        session.borrow().wake.notify();
        let closed = session.borrow().closed.clone();
        closed.map_or(Ok(session), Err)
    }
}

async fn run(sessions: Rc<Sessions>, session: SharedSession) {
    let runtime = &sessions.parts.core.runtime;
    loop {
        let woken = session.borrow().wake.listen();
        let deadline = session.borrow_mut().step(&sessions, &session);
        if session.borrow().is_finished(runtime.now()) {
            break;
        }
        match deadline {
            Some(at) => drop(runtime.timeout(at.saturating_sub(runtime.now()), woken).await),
            None => woken.await,
        }
    }
    let mut session = session.borrow_mut();
    sessions.open.borrow_mut().remove(&session.key);
    session.memory.release(&sessions.memory);
    session.close(Problem::unavailable("the subscriber's session on this core has ended"));
}
