//! What each tenant holds of a budget, and who is served next.
//!
//! The ceiling is one and a half times the capacity, and a tenant may hold twice what it leaves free below it. So one
//! tenant alone gets the capacity, busy tenants tend to equal shares, and those that never give back leave room for
//! the next. A tenant's requests are served in order, so that its small ones cannot starve its large one.

use std::collections::{BTreeMap, VecDeque};

use futures_channel::oneshot;

type Payer = Option<u64>;

/// The order in a tenant's queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// It holds memory while it waits, so it may pass any other: the one that can finish frees memory for the rest.
    Growing,
    Resumed,
    New,
}

#[derive(Clone, Copy)]
pub(super) struct Ask {
    pub payer: Payer,
    /// Of the reservation. An older one has a lower id.
    pub id: u64,
    pub rank: Rank,
    /// What the reservation holds already.
    pub own_bytes: usize,
    /// What it takes now.
    pub step_bytes: usize,
    /// All that it may yet take, the step included. This is what must fit.
    pub rest_bytes: usize,
    /// Whether it would take the rest at once, which spares it from copying its buffer as it grows.
    pub may_advance: bool,
}

#[derive(Default)]
struct Account {
    held_bytes: usize,
    reservations: usize,
    /// The one body that may finish beyond the tenant's share. Without it, a tenant whose share has shrunk could be
    /// left with only halves of bodies.
    finishing: Option<u64>,
    queue: VecDeque<(Ask, oneshot::Sender<usize>)>,
}

#[derive(PartialEq)]
enum Fit {
    Yes,
    AsFinishing,
    No,
}

#[derive(Default)]
pub(super) struct Accounts {
    capacity_bytes: usize,
    used_bytes: usize,
    /// Held by bodies that took all their memory before they had arrived. At most half of the capacity.
    advanced_bytes: usize,
    waiters: usize,
    last_id: u64,
    /// Only of those that have a reservation.
    accounts: BTreeMap<Payer, Account>,
}

impl Accounts {
    pub fn new(capacity_bytes: usize) -> Accounts {
        // The bound keeps the sums below from overflowing.
        Accounts { capacity_bytes: capacity_bytes.clamp(1, usize::MAX / 16), ..Accounts::default() }
    }

    pub fn capacity_bytes(&self) -> usize {
        self.capacity_bytes
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    pub fn waiters(&self) -> usize {
        self.waiters
    }

    pub fn reservations(&self, payer: Payer) -> usize {
        self.accounts[&payer].reservations
    }

    /// What the tenant could take without passing its share, or any of its own requests.
    pub fn spare_bytes(&self, payer: Payer) -> usize {
        let account = &self.accounts[&payer];
        if account.queue.is_empty() { self.room_beside(account.held_bytes) } else { 0 }
    }

    pub fn open(&mut self, payer: Payer) -> u64 {
        self.account(payer).reservations += 1;
        self.last_id += 1;
        self.last_id
    }

    pub fn close(&mut self, payer: Payer, id: u64) {
        let account = self.account(payer);
        account.reservations -= 1;
        if account.reservations == 0 {
            self.accounts.remove(&payer);
        } else if account.finishing.take_if(|finishing| *finishing == id).is_some() {
            self.serve();
        }
    }

    /// The caller must [`Accounts::serve`] afterwards.
    pub fn give_back(&mut self, payer: Payer, bytes: usize) {
        self.account(payer).held_bytes -= bytes;
        self.used_bytes -= bytes;
    }

    pub fn end_advance(&mut self, bytes: usize) {
        self.advanced_bytes -= bytes;
    }

    pub fn take_unless_any_waits(&mut self, ask: &Ask) -> Option<usize> {
        if self.waiters > 0 { None } else { self.try_take(ask) }
    }

    /// Says how much was taken, unless it does not fit or one of its rank is before it.
    pub fn try_take(&mut self, ask: &Ask) -> Option<usize> {
        let account = &self.accounts[&ask.payer];
        let is_first = account.queue.front().is_none_or(|(first, _)| first.rank > ask.rank);
        (is_first && self.fit(account, ask) != Fit::No).then(|| self.grant(ask))
    }

    pub fn enqueue(&mut self, ask: Ask) -> oneshot::Receiver<usize> {
        let ((sender, receiver), queue) = (oneshot::channel(), &mut self.account(ask.payer).queue);
        queue.insert(queue.partition_point(|(other, _)| other.rank <= ask.rank), (ask, sender));
        self.waiters += 1;
        self.serve();
        receiver
    }

    pub fn withdraw(&mut self, ask: &Ask) {
        self.account(ask.payer).queue.retain(|(other, _)| other.id != ask.id);
        self.waiters -= 1;
        self.serve();
    }

    /// Grants all that can be granted, first to the tenant that holds least.
    pub fn serve(&mut self) {
        while self.waiters > 0
            && let Some((payer, place)) = self.next_to_serve()
        {
            let (ask, sender) = self.account(payer).queue.remove(place).expect("it was just found");
            self.waiters -= 1;
            sender.send(self.grant(&ask)).expect("a waiter withdraws before it stops listening");
        }
    }

    fn next_to_serve(&self) -> Option<(Payer, usize)> {
        // While a tenant waits with nothing, those that have something start nothing more.
        let any_starves = self.accounts.values().any(|account| account.held_bytes == 0 && !account.queue.is_empty());
        let candidates = self.accounts.values().filter_map(|account| {
            let growing = account.queue.partition_point(|(ask, _)| ask.rank == Rank::Growing);
            let eligible = growing.max(usize::from(!any_starves || account.held_bytes == 0));
            let mut asks = account.queue.iter().take(eligible).map(|(ask, _)| ask).enumerate();
            let (place, ask) = asks.find(|(_, ask)| self.fit(account, ask) != Fit::No)?;
            Some((account.held_bytes, ask.id, ask.payer, place))
        });
        candidates.min().map(|(.., payer, place)| (payer, place))
    }

    /// The most that a tenant with `held_bytes` can take, and still hold no more than twice what is then free.
    fn room_beside(&self, held_bytes: usize) -> usize {
        (3 * self.capacity_bytes).saturating_sub(held_bytes + 2 * self.used_bytes) / 3
    }

    fn fit(&self, account: &Account, ask: &Ask) -> Fit {
        let is_only_one = account.held_bytes == ask.own_bytes;
        let may_finish = ask.rank == Rank::Growing && account.finishing.is_none_or(|id| id == ask.id);
        if account.held_bytes + ask.rest_bytes > self.capacity_bytes {
            Fit::No
        } else if ask.rest_bytes <= self.room_beside(account.held_bytes)
            || is_only_one && self.used_bytes - ask.own_bytes <= self.capacity_bytes
        {
            Fit::Yes
        } else if may_finish && ask.rest_bytes <= self.room_beside(0) {
            Fit::AsFinishing
        } else {
            Fit::No
        }
    }

    fn grant(&mut self, ask: &Ask) -> usize {
        if ask.rank == Rank::Growing && self.fit(&self.accounts[&ask.payer], ask) == Fit::AsFinishing {
            self.account(ask.payer).finishing = Some(ask.id);
        }
        let mut bytes = ask.step_bytes;
        if ask.may_advance && ask.rest_bytes > bytes && self.advanced_bytes + ask.rest_bytes <= self.capacity_bytes / 2
        {
            bytes = ask.rest_bytes;
            self.advanced_bytes += bytes;
        }
        self.account(ask.payer).held_bytes += bytes;
        self.used_bytes += bytes;
        bytes
    }

    fn account(&mut self, payer: Payer) -> &mut Account {
        self.accounts.entry(payer).or_default()
    }
}
