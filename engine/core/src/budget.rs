//! A core's memory for publishes in flight. Requests are served in the order that they asked, so that small ones
//! cannot starve a large one. A tenant waits for its own share first, so it cannot hold all of the memory.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use futures_channel::oneshot;
use weirline_record::TenantId;

pub(crate) struct Budget {
    capacity: usize,
    free: Cell<usize>,
    waiting: RefCell<VecDeque<(usize, oneshot::Sender<Reservation>)>>,
    shares: RefCell<BTreeMap<TenantId, Rc<Budget>>>,
}

/// Bytes of the budget, given back when this is dropped.
pub struct Reservation {
    budget: Rc<Budget>,
    bytes: usize,
    /// The same bytes in a tenant's share.
    share: Option<Box<Reservation>>,
}

impl Budget {
    pub(crate) fn new(capacity: usize) -> Rc<Budget> {
        Rc::new(Budget { capacity, free: Cell::new(capacity), waiting: RefCell::default(), shares: RefCell::default() })
    }

    /// As [`Budget::reserve`], within the three quarters that one tenant may hold.
    pub(crate) async fn reserve_for(self: &Rc<Self>, tenant: TenantId, bytes: usize) -> Reservation {
        let new_share = || Budget::new(self.capacity / 4 * 3);
        let share = self.shares.borrow_mut().entry(tenant).or_insert_with(new_share).clone();
        let share = share.reserve(bytes).await;
        let mut whole = self.reserve(bytes).await;
        whole.share = Some(Box::new(share));
        whole
    }

    pub(crate) fn retain_shares(&self, keep: impl Fn(TenantId) -> bool) {
        self.shares.borrow_mut().retain(|&tenant, _| keep(tenant));
    }

    /// Waits for `bytes`. More than the whole budget waits for the whole budget.
    pub(crate) async fn reserve(self: &Rc<Self>, bytes: usize) -> Reservation {
        let bytes = bytes.min(self.capacity);
        if self.waiting.borrow().is_empty() && bytes <= self.free.get() {
            return self.take(bytes);
        }
        let (sender, receiver) = oneshot::channel();
        self.waiting.borrow_mut().push_back((bytes, sender));
        // Dropped after `receiver`, so that a waiter that gives up lets those behind it through.
        let _on_leaving = self.take(0);
        { receiver }.await.expect("a waiter's sender is kept until it is served")
    }

    pub(crate) fn used(&self) -> usize {
        self.capacity - self.free.get()
    }

    fn take(self: &Rc<Self>, bytes: usize) -> Reservation {
        self.free.update(|free| free - bytes);
        Reservation { budget: self.clone(), bytes, share: None }
    }

    fn next_to_serve(&self) -> Option<(usize, oneshot::Sender<Reservation>)> {
        let mut waiting = self.waiting.borrow_mut();
        while waiting.pop_front_if(|(_, sender)| sender.is_canceled()).is_some() {}
        waiting.pop_front_if(|(bytes, _)| *bytes <= self.free.get())
    }
}

impl Reservation {
    /// Gives back what it holds beyond `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        let spare = self.bytes.saturating_sub(bytes);
        self.bytes -= spare;
        self.budget.free.update(|free| free + spare);
        while let Some((bytes, sender)) = self.budget.next_to_serve() {
            let _ = sender.send(self.budget.take(bytes));
        }
        self.share.iter_mut().for_each(|share| share.shrink_to(bytes));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn small_request_waits_behind_a_large_one() {
        let budget = Budget::new(10);
        let held = budget.reserve(6).now_or_never().unwrap();
        let (mut large, mut small) = (budget.reserve(8).boxed_local(), budget.reserve(1).boxed_local());
        assert!((&mut large).now_or_never().is_none());
        assert!((&mut small).now_or_never().is_none());
        drop(held);
        let served = (large.now_or_never().unwrap(), small.now_or_never().unwrap());
        assert_eq!(budget.used(), 9);
        drop(served);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn waiter_that_gives_up_lets_the_next_through() {
        let budget = Budget::new(10);
        let _held = budget.reserve(6).now_or_never().unwrap();
        let (mut large, mut small) = (budget.reserve(8).boxed_local(), budget.reserve(1).boxed_local());
        assert!((&mut large).now_or_never().is_none());
        assert!((&mut small).now_or_never().is_none());
        drop(large);
        assert!(small.now_or_never().is_some());
    }

    #[test]
    fn what_a_reservation_gives_back_serves_the_same_tenants_next() {
        let budget = Budget::new(12);
        let mut held = budget.reserve_for(TenantId(1), 9).now_or_never().unwrap();
        let mut next = budget.reserve_for(TenantId(1), 7).boxed_local();
        assert!((&mut next).now_or_never().is_none());
        held.shrink_to(2);
        let next = next.now_or_never().unwrap();
        assert_eq!(budget.used(), 9);
        drop((held, next));
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn request_larger_than_the_budget_takes_all_of_it() {
        let budget = Budget::new(10);
        let _all = budget.reserve(99).now_or_never().unwrap();
        assert_eq!(budget.used(), 10);
    }
}
