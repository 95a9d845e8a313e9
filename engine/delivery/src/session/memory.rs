//! The memory of events that were read and have yet to go out. Each read reserves its share of the core's budget first.
//!
//! Reading ahead may use only half of the budget. The rest is for sessions with a consumer that has nothing to take, and
//! those wait in turn if need be. Once that half is used, events that have lain for a while are dropped, so a stalled
//! consumer holds up nobody.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use weirline_record::TenantId;
use weirline_runtime::{Budget, Reservation};

use super::{Sessions, SharedSession};
use crate::dispatcher::{Dispatcher, READ_AHEAD_BYTES, Read};

/// How long after its last read a session keeps its events, while memory is short.
const KEPT_FOR: Duration = Duration::from_millis(250);

/// One core's.
pub(crate) struct ReadBudget {
    budget: Budget,
    half_bytes: usize,
    /// More than is reserved, where a read has met a longer batch than it asked for.
    held_bytes: Cell<usize>,
    is_sweeping: Cell<bool>,
}

impl ReadBudget {
    pub fn new(bytes: usize) -> ReadBudget {
        let (held_bytes, is_sweeping) = Default::default();
        ReadBudget { budget: Budget::new(bytes), half_bytes: bytes / 2, held_bytes, is_sweeping }
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes.get()
    }
}

/// One session's.
pub(super) struct Memory {
    tenant: TenantId,
    reservation: Reservation,
    held_bytes: usize,
    read_at: Duration,
    turn: Turn,
}

#[derive(PartialEq, Eq)]
enum Turn {
    None,
    Awaited,
    Granted,
}

impl Memory {
    pub fn new(all: &ReadBudget, tenant: TenantId) -> Memory {
        let reservation = all.budget.open(Some(tenant.0));
        Memory { tenant, reservation, held_bytes: 0, read_at: Duration::ZERO, turn: Turn::None }
    }

    pub fn is_awaited(&self) -> bool {
        self.turn == Turn::Awaited
    }

    fn is_short(&self, all: &ReadBudget) -> bool {
        !self.reservation.has_room_for(all.half_bytes)
    }

    /// Whether what the session holds should be dropped for the sake of others.
    pub fn is_overdue(&self, all: &ReadBudget, dispatcher: &Dispatcher, now: Duration) -> bool {
        let is_idle = dispatcher.buffered_bytes() > 0 && dispatcher.reading_bytes() == 0;
        is_idle && now >= self.read_at + KEPT_FOR && self.is_short(all)
    }

    /// The next read that there is memory for. `has_taker` says whether a consumer could be given events now.
    pub fn next_read(
        &mut self,
        (sessions, this): (&Rc<Sessions>, &SharedSession),
        dispatcher: &mut Dispatcher,
        has_taker: bool,
        now: Duration,
    ) -> Option<Read> {
        if self.is_awaited() {
            return None;
        }
        if std::mem::replace(&mut self.turn, Turn::None) != Turn::Granted {
            if !dispatcher.wants_read() {
                return None;
            }
            self.account(&sessions.memory, dispatcher);
            let is_needed = has_taker && dispatcher.is_starved();
            let may_read = is_needed || !self.is_short(&sessions.memory);
            if !(may_read && self.reservation.try_resize(self.held_bytes + READ_AHEAD_BYTES)) {
                if is_needed {
                    // It holds nothing while it waits, so no two can wait for each other.
                    dispatcher.drop_windows();
                    self.turn = Turn::Awaited;
                    sessions.parts.core.runtime.spawn(await_turn(sessions.clone(), this.clone(), self.tenant));
                }
                start_sweep(sessions);
                return None;
            }
        }
        dispatcher.poll_read().inspect(|_| self.read_at = now)
    }

    /// Brings the reservation in line with what the dispatcher holds.
    pub fn account(&mut self, all: &ReadBudget, dispatcher: &Dispatcher) {
        self.hold(all, dispatcher.buffered_bytes() + dispatcher.reading_bytes());
    }

    pub fn release(&mut self, all: &ReadBudget) {
        self.hold(all, 0);
    }

    fn hold(&mut self, all: &ReadBudget, bytes: usize) {
        all.held_bytes.update(|held| held - self.held_bytes + bytes);
        self.held_bytes = bytes;
        self.reservation.try_resize(bytes);
    }
}

async fn await_turn(sessions: Rc<Sessions>, session: SharedSession, tenant: TenantId) {
    let mut reservation = sessions.memory.budget.open(Some(tenant.0));
    reservation.reserve(READ_AHEAD_BYTES).await;
    let mut session = session.borrow_mut();
    if session.closed.is_none() {
        (session.memory.reservation, session.memory.turn) = (reservation, Turn::Granted);
        session.wake.notify();
    }
}

/// Has each session that holds events look whether they are overdue, until nobody waits.
fn start_sweep(sessions: &Rc<Sessions>) {
    if sessions.memory.is_sweeping.replace(true) {
        return;
    }
    let (runtime, sessions) = (&sessions.parts.core.runtime, sessions.clone());
    runtime.spawn(async move {
        while sessions.memory.is_sweeping.get() {
            sessions.parts.core.runtime.sleep(KEPT_FOR).await;
            for session in sessions.open.borrow().values().map(|session| session.borrow()) {
                if session.memory.held_bytes > 0 {
                    session.wake.notify();
                }
            }
            sessions.memory.is_sweeping.set(sessions.memory.budget.waiters() > 0);
        }
    });
}
