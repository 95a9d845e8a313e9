//! Taking events and settling them: pulls, attached consumers, acks, nacks, extends and releases.
//!
//! A request arrives on any core and is passed to its subscriber's home core. It is never passed to another node: a
//! node that does not hold the lease redirects.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::{Future, poll_fn, ready};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, LocalBoxFuture, join_all};
use weirline_control::delivery::{CursorId, SHARED, SubscriberKey};
use weirline_record::{NodeId, SubscriptionId};

use super::dispatcher::{ConsumerId, Pace, Puller};
use super::feed::{self, Wish};
use super::requests::{LONGEST_WAIT_MS, Target, within};
use super::{
    AttachRequest, Deliveries, DeliveryRange, Mode, PullRequest, SettleAnswer, SettleRequest, SettleResult,
    SettleStatus, Settlement,
};
use crate::admission::Watch;
use crate::shard::Shard;
use crate::{Action, Code, Context, Engine, Problem};

const DEFAULT_PULL_EVENTS: u32 = 100;
/// A pull that asks for more events, or a longer wait, is given these.
const PULL_EVENTS: u32 = 10_000;
const PULL_WAIT_MS: u64 = 300_000;
/// The most that one pull takes, unless its first event is longer.
pub const PULL_BYTES: usize = 8 << 20;
const SETTLE_RANGES: usize = 100_000;
/// A longer reason is cut.
const REASON_BYTES: usize = 1_024;

/// A consumer's place at a feed. Dropping it hands the consumer's open deliveries on.
struct Seat {
    shard: Rc<Shard>,
    key: SubscriberKey,
    id: ConsumerId,
    /// Set for a pull that has been answered, whose deliveries stay open until they are settled or time out.
    keep_open: bool,
    /// Its deliveries did not reach the consumer, or the node is ending it. Either way no event is the cause.
    dismissed: Cell<bool>,
}

impl Seat {
    fn new(shard: &Rc<Shard>, key: SubscriberKey) -> Seat {
        Seat { shard: shard.clone(), key, id: shard.new_consumer(), keep_open: false, dismissed: Cell::new(true) }
    }

    fn ask(&self, wish: Wish) -> impl Future<Output = Result<Deliveries, Problem>> + use<> {
        let Seat { key, id, .. } = *self;
        self.shard.on_core(self.shard.home_of(key), move |shard| feed::ask(&shard, key, id, wish))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let (key, id, dismissed) = (self.key, self.id, self.dismissed.get());
        match self.shard.home_of(key) {
            _ if self.keep_open => {}
            home if home == self.shard.address.core => feed::leave(&self.shard, key, id, dismissed),
            home => self.shard.send_job(home, move |shard| feed::leave(shard, key, id, dismissed)),
        }
    }
}

/// An attached consumer. Dropping it hands its open deliveries on at once, as suspects unless it was dismissed.
pub struct Consumer {
    seat: Seat,
    mode: Mode,
    every_leader: bool,
    credential: Watch,
    asked: RefCell<Option<LocalBoxFuture<'static, Result<Deliveries, Problem>>>>,
}

impl Consumer {
    /// Attaches the node's own consumer, which waits for the leases. Whoever set it up was admitted then.
    pub(super) async fn internal(
        shard: &Rc<Shard>,
        context: &Context,
        key: SubscriberKey,
        mode: Mode,
    ) -> Result<Consumer, Problem> {
        let seat = Seat::new(shard, key);
        seat.ask(Wish::Attach { every_leader: true, pace: Pace::Internal }).await?;
        Ok(Consumer {
            seat,
            mode,
            every_leader: true,
            credential: shard.access.watch(context),
            asked: RefCell::new(None),
        })
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Waits for deliveries or gaps. The first event is given even if it is longer than `max_bytes`. An error is final.
    ///
    /// Dropping the future loses nothing: the next call goes on with the same request, and its limits.
    pub async fn next(&self, max_events: u32, max_bytes: usize) -> Result<Deliveries, Problem> {
        poll_fn(|context| {
            self.credential.check(context).inspect_err(|_| self.dismiss())?;
            let wish = Wish::Next { every_leader: self.every_leader, max_events, max_bytes };
            let mut asked = self.asked.borrow_mut();
            let polled = asked.get_or_insert_with(|| self.seat.ask(wish).boxed_local()).poll_unpin(context);
            if let Poll::Ready(result) = &polled {
                *asked = None;
                self.seat.dismissed.set(result.is_err());
            }
            polled
        })
        .await
    }

    /// Says that the node is about to end the consumer for reasons of its own.
    pub fn dismiss(&self) {
        self.seat.dismissed.set(true);
    }

    /// Says that the application has taken up all that it was sent, and asks for more.
    pub fn hunger(&self) {
        let Seat { ref shard, key, id, .. } = self.seat;
        match shard.home_of(key) {
            home if home == shard.address.core => feed::hunger(shard, key, id),
            home => shard.send_job(home, move |shard| feed::hunger(shard, key, id)),
        }
    }

    /// Settles in the order of the calls, whether or not the future is polled. It gives each range's status once that
    /// is durable.
    pub fn settle(
        &self,
        ranges: Vec<DeliveryRange>,
        settlement: Settlement,
    ) -> impl Future<Output = Result<Vec<SettleStatus>, Problem>> + use<> {
        match checked(settlement, ranges.len()) {
            Ok(settlement) => Either::Left(settle_at_home(&self.seat.shard, self.seat.key, ranges, settlement)),
            Err(problem) => Either::Right(ready(Err(problem))),
        }
    }
}

/// What a pull has taken. Dropping it hands the deliveries on, with nothing held against them.
pub struct Pulled {
    seat: Seat,
    pub deliveries: Deliveries,
}

impl Pulled {
    /// Says that the deliveries go out, so they stay open until they are settled or time out.
    pub fn keep(mut self) -> Deliveries {
        self.seat.keep_open = true;
        self.deliveries
    }
}

impl Engine {
    /// Dropping the future cancels the pull, and hands on whatever it had been given.
    pub async fn pull(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: PullRequest,
    ) -> Result<Deliveries, Problem> {
        self.pull_within(context, topic, name, request, PULL_BYTES).await.map(Pulled::keep)
    }

    /// As [`Engine::pull`], for a caller that has memory for `max_bytes`. The first event is given even if it is longer.
    pub async fn pull_within(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: PullRequest,
        max_bytes: usize,
    ) -> Result<Pulled, Problem> {
        let max_events = request.max.unwrap_or(DEFAULT_PULL_EVENTS).min(PULL_EVENTS);
        if max_events == 0 {
            return Err(Problem::invalid("max must be at least 1"));
        }
        let wait = Duration::from_millis(request.wait_ms.unwrap_or(0).min(PULL_WAIT_MS));
        let (seat, _) = self.take_seat(context, topic, name, request.subscriber).await?;
        let (max_bytes, puller) = (max_bytes.min(PULL_BYTES), Puller(context.client()));
        let pulled = seat.ask(Wish::Pull { max_events, max_bytes, wait, puller });
        let deliveries = self.shard.access.unless_withdrawn(context, pulled).await?;
        Ok(Pulled { seat, deliveries })
    }

    pub async fn attach(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: AttachRequest,
    ) -> Result<Consumer, Problem> {
        let AttachRequest { subscriber, every_leader, prefetch } = request;
        within("prefetch", prefetch.map(u64::from), 1, u32::MAX.into())?;
        let (seat, mode) = self.take_seat(context, topic, name, subscriber).await?;
        seat.ask(Wish::Attach { every_leader, pace: prefetch.map_or(Pace::Adaptive, Pace::Fixed) }).await?;
        Ok(Consumer {
            seat,
            mode,
            every_leader,
            credential: self.shard.access.watch(context),
            asked: RefCell::new(None),
        })
    }

    pub async fn ack(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: SettleRequest,
    ) -> Result<SettleAnswer, Problem> {
        self.settle_ids(context, topic, name, request.delivery_ids, Settlement::Ack).await
    }

    pub async fn nack(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: SettleRequest,
    ) -> Result<SettleAnswer, Problem> {
        let SettleRequest { delivery_ids, delay_ms, reason } = request;
        self.settle_ids(context, topic, name, delivery_ids, Settlement::Nack { delay_ms, reason }).await
    }

    pub async fn extend(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: SettleRequest,
    ) -> Result<SettleAnswer, Problem> {
        self.settle_ids(context, topic, name, request.delivery_ids, Settlement::Extend).await
    }

    pub async fn release(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: SettleRequest,
    ) -> Result<SettleAnswer, Problem> {
        let SettleRequest { delivery_ids, delay_ms, .. } = request;
        self.settle_ids(context, topic, name, delivery_ids, Settlement::Release { delay_ms }).await
    }

    /// Settles deliveries of any consumer of the subscription, and gives each range's status once that is durable.
    ///
    /// If some are held by another node, those held here are settled first and then the whole request is redirected.
    /// That node finds them settled, so a request is passed on at most once for each holder.
    pub async fn settle(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        ranges: Vec<DeliveryRange>,
        settlement: Settlement,
    ) -> Result<Vec<SettleStatus>, Problem> {
        let shard = &self.shard;
        let settlement = checked(settlement, ranges.len())?;
        let Target { id, .. } = shard.target(context, topic, name, Action::Consume).await?;
        let place = || ranges.iter().map(|range| locate(shard, id, range, &settlement)).collect::<Vec<_>>();
        let mut places = place();
        if places.iter().any(|place| !matches!(place, Place::Here | Place::Answered(SettleStatus::Stale))) {
            shard.catch_up().await?;
            places = place();
        }
        let mut statuses = vec![SettleStatus::Unknown; ranges.len()];
        let mut here: BTreeMap<SubscriberKey, Vec<usize>> = BTreeMap::new();
        let mut holder = None;
        for (index, place) in places.into_iter().enumerate() {
            match place {
                Place::Here => here.entry(ranges[index].cursor.key()).or_default().push(index),
                Place::Answered(status) => statuses[index] = status,
                Place::Elsewhere(node) => holder = Some(node),
            }
        }
        if settlement == Settlement::Extend && holder.is_some() && !here.is_empty() {
            // An extend leaves no trace for the other node to find, so it would be sent back and forth.
            let detail =
                "these deliveries are held by several nodes; extend those of each pull in a request of their own";
            return Err(Problem::new(Code::Conflict, detail));
        }
        let settled = here.iter().map(|(&key, indexes)| {
            settle_at_home(shard, key, indexes.iter().map(|&index| ranges[index]).collect(), settlement.clone())
        });
        for (indexes, settled) in here.values().zip(join_all(settled).await) {
            indexes.iter().zip(settled?).for_each(|(&index, status)| statuses[index] = status);
        }
        holder.map_or(Ok(statuses), |holder| Err(shard.redirect_to_holder(holder)))
    }

    async fn settle_ids(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        ids: Vec<String>,
        settlement: Settlement,
    ) -> Result<SettleAnswer, Problem> {
        let settlement = checked(settlement, ids.len())?;
        let mut ranges: Vec<DeliveryRange> = Vec::new();
        let mut range_of = |id: &String| {
            let delivery = DeliveryRange::from_delivery_id(id)?;
            if !ranges.last_mut().is_some_and(|last| last.absorb(delivery)) {
                ranges.push(delivery);
            }
            Some(ranges.len() - 1)
        };
        let indexes: Vec<_> = ids.iter().map(&mut range_of).collect();
        let statuses = self.settle(context, topic, name, ranges, settlement).await?;
        let result = |(delivery_id, index): (String, Option<usize>)| SettleResult {
            delivery_id,
            status: index.map_or(SettleStatus::Unknown, |index| statuses[index]),
        };
        Ok(SettleAnswer { results: ids.into_iter().zip(indexes).map(result).collect() })
    }

    /// Finds the subscriber, and makes it if this is its first use.
    async fn take_seat(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        subscriber: Option<String>,
    ) -> Result<(Seat, Mode), Problem> {
        let shard = &self.shard;
        let target = shard.target(context, topic, name, Action::Consume).await?;
        let subscriber = match subscriber {
            _ if !target.mode.is_sticky() => SHARED,
            None => return Err(Problem::invalid(format!("a {} subscription needs a subscriber", target.mode.name()))),
            Some(name) => match shard.subscriber_named(target.id, &name) {
                Some(id) => id,
                None => shard.put_subscriber(&target, name, None).await?.0,
            },
        };
        let key = SubscriberKey { subscription: target.id, subscriber };
        Ok((Seat::new(shard, key), target.mode))
    }
}

fn settle_at_home(
    shard: &Rc<Shard>,
    key: SubscriberKey,
    ranges: Vec<DeliveryRange>,
    settlement: Settlement,
) -> impl Future<Output = Result<Vec<SettleStatus>, Problem>> + use<> {
    shard.on_core(shard.home_of(key), move |shard| feed::settle(&shard, key, ranges, settlement))
}

fn checked(mut settlement: Settlement, ranges: usize) -> Result<Settlement, Problem> {
    if ranges > SETTLE_RANGES {
        return Err(Problem::new(Code::TooLarge, format!("a request can settle at most {SETTLE_RANGES} deliveries")));
    }
    if let Settlement::Nack { delay_ms, .. } | Settlement::Release { delay_ms } = settlement {
        within("delay_ms", delay_ms, 0, LONGEST_WAIT_MS)?;
    }
    if let Settlement::Nack { reason: Some(reason), .. } = &mut settlement {
        reason.truncate(reason.floor_char_boundary(REASON_BYTES));
    }
    Ok(settlement)
}

enum Place {
    Here,
    Elsewhere(NodeId),
    Answered(SettleStatus),
}

/// Where a settlement has to go, by this core's metadata.
fn locate(shard: &Shard, subscription: SubscriptionId, range: &DeliveryRange, settlement: &Settlement) -> Place {
    let state = shard.state();
    let cursor = state.delivery.cursor(CursorId { key: range.cursor.key(), partition: range.cursor.partition });
    let cursor =
        cursor.filter(|cursor| range.cursor.subscription == subscription && range.cursor.epoch <= cursor.epoch);
    let Some((cursor, (lane, positions))) = cursor.zip(range.positions()) else {
        return Place::Answered(SettleStatus::Unknown);
    };
    let Some(lease) = cursor.lease.filter(|_| range.cursor.epoch == cursor.epoch) else {
        return Place::Answered(SettleStatus::Stale);
    };
    let has_seen = |attempt, round| cursor.progress(lane).has_seen(positions, attempt, round);
    let changes_nothing = || match settlement {
        Settlement::Ack => {
            let letter = cursor.dead_letters.range(range.offset..).next();
            letter.is_none_or(|(at, _)| at.0 - range.offset.0 >= range.count.into()) && has_seen(u32::MAX, u32::MAX)
        }
        // It counts its attempt even after the round has ended.
        Settlement::Nack { .. } => has_seen(range.attempt, u32::MAX),
        Settlement::Extend | Settlement::Release { .. } => has_seen(range.attempt, range.round),
    };
    if lease.node == shard.address.node {
        Place::Here
    } else if changes_nothing() {
        Place::Answered(SettleStatus::Ok)
    } else {
        Place::Elsewhere(lease.node)
    }
}
