//! Memory of one core that is reserved before it is used. [`accounts`] decides who is served; this is how one asks.
//!
//! It knows nothing of the engine, so an adapter can keep a budget of its own.

mod accounts;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::rc::Rc;

use accounts::{Accounts, Ask, Rank};
use futures_channel::oneshot;

/// What a body holds before any of it has come. It grows fourfold, so that little is copied.
const FIRST_STEP_BYTES: usize = 16 << 10;
/// A portion is at most this part of what its tenant could still take.
const PORTIONS: usize = 8;
/// However many requests a tenant has open, they do not cut a portion below this part of the budget.
const MOST_SHARERS: usize = 64;

/// A tenant may hold all of it. Others then draw on half as much again, so that no tenant can shut another out.
#[derive(Clone)]
pub struct Budget(Rc<RefCell<Accounts>>);

/// Bytes of a budget, given back when this is dropped. More than the whole budget counts as the whole budget.
///
/// A wait that is dropped leaves the queue.
pub struct Reservation {
    budget: Budget,
    payer: Option<u64>,
    id: u64,
    bytes: usize,
    /// Whether it holds all of a body that has yet to arrive.
    advanced: bool,
}

/// What is known of a body's length before it has arrived.
#[derive(Clone, Copy, Debug)]
pub enum BodySize {
    Exactly(usize),
    AtMost(usize),
}

impl Budget {
    pub fn new(capacity_bytes: usize) -> Budget {
        Budget(Rc::new(RefCell::new(Accounts::new(capacity_bytes))))
    }

    /// A reservation that holds nothing yet. `payer` is a tenant's id; callers without one count as one tenant.
    pub fn open(&self, payer: Option<u64>) -> Reservation {
        let id = self.0.borrow_mut().open(payer);
        Reservation { budget: self.clone(), payer, id, bytes: 0, advanced: false }
    }

    pub fn used_bytes(&self) -> usize {
        self.0.borrow().used_bytes()
    }

    /// How many reservations wait for memory.
    pub fn waiters(&self) -> usize {
        self.0.borrow().waiters()
    }
}

impl Reservation {
    /// Gives back what it holds, and waits for `bytes` behind its tenant's earlier requests.
    pub async fn reserve(&mut self, bytes: usize) {
        self.shrink_to(0);
        self.take(self.ask(Rank::New, bytes, bytes)).await;
    }

    /// Reserves `least`, and up to `most` if that leaves plenty for the tenant's other requests. Says how much.
    pub async fn reserve_portion(&mut self, least: usize, most: usize) -> usize {
        self.reserve(least).await;
        let portion = {
            let accounts = self.budget.0.borrow();
            let even = accounts.capacity_bytes() / accounts.reservations(self.payer).min(MOST_SHARERS);
            ((accounts.spare_bytes(self.payer) + self.bytes) / PORTIONS).min(even).min(most)
        };
        if portion > least && self.try_resize(portion) { portion } else { least }
    }

    /// Holds `bytes` for work that has begun, ahead of work that has not. It holds nothing while it waits, so two of
    /// these cannot wait for each other.
    pub async fn resize(&mut self, bytes: usize) {
        if self.try_resize(bytes) {
            return;
        }
        // Nobody is served in between: what it gives back must not go to those that it is ahead of.
        self.give_back(0);
        self.take(self.ask(Rank::Resumed, bytes, bytes)).await;
    }

    /// As [`Reservation::resize`], if that needs no wait.
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        let ask = self.ask(Rank::Resumed, bytes, bytes);
        if ask.step_bytes == 0 {
            self.shrink_to(bytes);
            return true;
        }
        let taken = self.budget.0.borrow_mut().try_take(&ask);
        self.bytes += taken.unwrap_or(0);
        taken.is_some()
    }

    /// Holds at least the first `bytes` of a body that is arriving, and says how many of its bytes are covered.
    ///
    /// So a sender that pauses holds little more than it has sent. A step is taken only while all the rest would fit
    /// too, which is why bodies never wait for each other in a circle. `size` must not grow between calls.
    pub async fn cover(&mut self, bytes: usize, size: BodySize) -> usize {
        let (BodySize::Exactly(whole) | BodySize::AtMost(whole)) = size;
        if self.bytes < bytes.min(whole) {
            let mut step = FIRST_STEP_BYTES;
            while step < bytes {
                step = step.saturating_mul(4);
            }
            let rank = if self.bytes == 0 { Rank::New } else { Rank::Growing };
            let may_advance = rank == Rank::New && matches!(size, BodySize::Exactly(_));
            let ask = Ask { may_advance, ..self.ask(rank, step.min(whole), whole) };
            if ask.step_bytes > 0 {
                self.take(ask).await;
            }
        }
        if self.bytes >= self.budget.0.borrow().capacity_bytes() { whole } else { self.bytes.min(whole) }
    }

    /// Gives back what it holds beyond `bytes`. For a body, it also says that all has arrived.
    pub fn shrink_to(&mut self, bytes: usize) {
        if self.give_back(bytes) {
            self.budget.0.borrow_mut().serve();
        }
    }

    /// Whether its tenant could take `bytes` more at once.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.budget.0.borrow().spare_bytes(self.payer) >= bytes
    }

    /// Says whether it held more than `kept`.
    fn give_back(&mut self, kept: usize) -> bool {
        let (spare, mut accounts) = (self.bytes.saturating_sub(kept), self.budget.0.borrow_mut());
        if std::mem::take(&mut self.advanced) {
            accounts.end_advance(self.bytes);
        }
        if spare > 0 {
            accounts.give_back(self.payer, spare);
            self.bytes -= spare;
        }
        spare > 0
    }

    /// To hold `bytes` now, and `whole` in the end.
    fn ask(&self, rank: Rank, bytes: usize, whole: usize) -> Ask {
        let capacity = self.budget.0.borrow().capacity_bytes();
        let more = |bytes: usize| bytes.min(capacity).saturating_sub(self.bytes);
        let Reservation { payer, id, bytes: own_bytes, .. } = *self;
        Ask { payer, id, rank, own_bytes, step_bytes: more(bytes), rest_bytes: more(whole), may_advance: false }
    }

    async fn take(&mut self, ask: Ask) {
        let taken = self.budget.0.borrow_mut().take_unless_any_waits(&ask);
        if let Some(bytes) = taken {
            return self.note(&ask, bytes);
        }
        let granted = self.budget.0.borrow_mut().enqueue(ask);
        let mut wait = Wait { reservation: self, ask, granted, bytes: None };
        wait.bytes = (&mut wait.granted).await.ok();
    }

    fn note(&mut self, ask: &Ask, granted_bytes: usize) {
        self.bytes += granted_bytes;
        self.advanced |= granted_bytes > ask.step_bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
        self.budget.0.borrow_mut().close(self.payer, self.id);
    }
}

/// A place in the queue. However it ends, what was granted belongs to the reservation.
struct Wait<'a> {
    reservation: &'a mut Reservation,
    ask: Ask,
    granted: oneshot::Receiver<usize>,
    bytes: Option<usize>,
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        match self.bytes.or_else(|| self.granted.try_recv().ok().flatten()) {
            Some(bytes) => self.reservation.note(&self.ask, bytes),
            None => self.reservation.budget.0.borrow_mut().withdraw(&self.ask),
        }
    }
}
