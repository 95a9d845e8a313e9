//! Taking events and settling them: pulls, attaching, acks, nacks, extends and releases.
//!
//! A request arrives on any core and is passed to the core of this node that holds the cursors. It is never passed to
//! another node: a node that does not hold the lease redirects.

use std::rc::Rc;
use std::time::Duration;

use weirline_access::{Action, Context};
use weirline_control::delivery::SHARED;
use weirline_core::{Code, Problem};
use weirline_cursors::SubscriberKey;

use crate::bounds::within;
use crate::checks::checked_settlement;
use crate::dispatcher::{Pace, Puller};
use crate::handle::Handle;
use crate::session::{Fetch, Sessions, home_of};
use crate::{
    AttachRequest, Consumer, ConsumerList, Deliveries, DeliveryRange, LedPull, Mode, PullRequest, Pulled, Reach,
    SettleAnswer, SettleRequest, SettleResult, SettleStatus, Settlement, attendance, settling,
};

const DEFAULT_PULL_EVENTS: u32 = 100;
/// A pull that asks for more events, or a longer wait, is given these.
const PULL_EVENTS: u32 = 10_000;
const PULL_WAIT_MS: u64 = 300_000;
/// The most that one pull takes, unless its first event is longer.
pub const PULL_BYTES: usize = 8 << 20;
/// How often a request follows the cursors to another core, and how long it gives this core to hear where they are.
const MOST_MOVES: usize = 8;
const MOVE_PAUSE: Duration = Duration::from_millis(2);

pub struct Consumers(pub(crate) Rc<Sessions>);

/// Makes a consumer's first request, at the core that is to serve it.
pub(crate) async fn seat(sessions: &Rc<Sessions>, key: SubscriberKey, fetch: Fetch) -> Result<Pulled, Problem> {
    let core = &sessions.parts.core;
    for _ in 0..MOST_MOVES {
        let home = if fetch.reach() == Reach::EveryCore { core.address.core } else { home_of(core, key) };
        let handle = Handle::new(sessions, key, home);
        match handle.ask(fetch).await {
            Err(problem) if problem.code == Code::NotLeader => core.runtime.sleep(MOVE_PAUSE).await,
            answer => return Ok(Pulled { deliveries: answer?.open()?, handle }),
        }
    }
    Err(Problem::unavailable("the cursors are moving between the cores of this node"))
}

impl Consumers {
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

    /// As [`Consumers::pull`], for a caller that has memory for `max_bytes`. The first event is given even if it is longer.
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
        let (key, _) = self.subscriber(context, topic, name, request.subscriber).await?;
        let (max_bytes, puller) = (max_bytes.min(PULL_BYTES), Puller(context.client()));
        let pulled = seat(
            &self.0,
            key,
            Fetch::Pull { max_events, max_bytes, wait, puller, led_only: false, address: context.address() },
        );
        self.0.parts.access.unless_withdrawn(context, pulled).await
    }

    /// A pull of a `load_balance` subscription by a client that goes to each partition's leader, as Kafka's do. It is
    /// never redirected. It gets other partitions' events only while other kinds of consumer share this core.
    pub async fn pull_led(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: LedPull,
    ) -> Result<Pulled, Problem> {
        let (key, _) = self.subscriber(context, topic, name, None).await?;
        let fetch = Fetch::Pull {
            max_events: request.max_events.clamp(1, PULL_EVENTS),
            max_bytes: request.max_bytes.min(PULL_BYTES),
            wait: request.wait.min(Duration::from_millis(PULL_WAIT_MS)),
            puller: Puller(context.client() ^ request.consumer),
            led_only: true,
            address: context.address(),
        };
        self.0.parts.access.unless_withdrawn(context, seat(&self.0, key, fetch)).await
    }

    pub async fn attach(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: AttachRequest,
    ) -> Result<Consumer, Problem> {
        let AttachRequest { subscriber, reach, prefetch } = request;
        within("prefetch", prefetch.map(u64::from), 1, u32::MAX.into())?;
        let (key, mode) = self.subscriber(context, topic, name, subscriber).await?;
        let reach = if mode.is_sticky() { Reach::OneNode } else { reach };
        let pace = prefetch.map_or(Pace::Adaptive, Pace::Fixed);
        let Pulled { handle, .. } =
            seat(&self.0, key, Fetch::Attach { reach, pace, address: context.address() }).await?;
        Ok(Consumer::new(handle, mode, reach, self.0.parts.access.watch(context)))
    }

    /// Who is attached or pulling, on any node, and the age of the oldest event that is not settled.
    pub async fn list(&self, context: &Context, topic: &str, name: &str) -> Result<ConsumerList, Problem> {
        let target = self.0.parts.target(context, topic, name, Action::Inspect).await?;
        Ok(attendance::gather(&self.0.parts, &target).await)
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
        let settlement = checked_settlement(settlement, ranges.len())?;
        let target = self.0.parts.target(context, topic, name, Action::Consume).await?;
        settling::by_request(&self.0, &target, ranges, settlement).await
    }

    async fn settle_ids(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        ids: Vec<String>,
        settlement: Settlement,
    ) -> Result<SettleAnswer, Problem> {
        let settlement = checked_settlement(settlement, ids.len())?;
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
    async fn subscriber(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        subscriber: Option<String>,
    ) -> Result<(SubscriberKey, Mode), Problem> {
        let parts = &self.0.parts;
        let target = parts.target(context, topic, name, Action::Consume).await?;
        parts.check_own(target.id).await?;
        let subscriber = match subscriber {
            _ if !target.mode.is_sticky() => SHARED,
            None => return Err(Problem::invalid(format!("a {} subscription needs a subscriber", target.mode.name()))),
            Some(name) => match parts.subscriber_named(target.id, &name) {
                Some(id) => id,
                None => parts.put_subscriber(&target, name, None).await?.0,
            },
        };
        Ok((SubscriberKey { subscription: target.id, subscriber }, target.mode))
    }
}
