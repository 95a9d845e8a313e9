//! Which core sends each webhook, and the engine as its sender sees it.
//!
//! A sink belongs to one of the nodes that have a session, chosen by hash, so its limits hold for the whole cluster
//! and a lost node's sinks spread over the rest. The choice is only advice: the leases say who may deliver.

use std::collections::BTreeSet;
use std::future::Future;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::delivery::{Command, Config, SHARED, SINK_SUBSCRIBER, SubscriberKey, Subscription};
use weirline_core::{Code, Problem};
use weirline_record::{NodeId, SubscriberId, SubscriptionId, TenantId};

use crate::consumers::seat;
use crate::dispatcher::Pace;
use crate::parts::{Parts, Target};
use crate::session::{Fetch, Sessions, hashed_core};
use crate::{Consumer, DeliveryRange, Mode, Pulled, Reach, Sink, SinkHealth, SinkState};

/// A subscription's sink, as it was at one moment.
pub struct Webhook {
    sessions: Rc<Sessions>,
    tenant: TenantId,
    mode: Mode,
    pub id: SubscriptionId,
    /// Or the pattern of its topics.
    pub topic: String,
    pub subscription: String,
    pub sink: Sink,
}

pub struct Webhooks(pub(crate) Rc<Sessions>);

impl Webhooks {
    /// The subscriptions whose sinks this core should send to, and a future that ends once they may have changed.
    pub fn of_this_core(&self) -> (BTreeSet<SubscriptionId>, impl Future<Output = ()> + use<>) {
        let core = self.0.parts.core.clone();
        let (revision, nodes) = (core.view.state().delivery.revision(), core.view.state().live_nodes());
        let is_ours = |subscription: &&Subscription| {
            let subscriber = subscription.subscriber_names.get(SINK_SUBSCRIBER).copied().unwrap_or(SHARED);
            subscription.sink_state().is_some_and(|state| !matches!(state, SinkState::Suspended | SinkState::Held))
                && sender_among(&nodes, subscription.id) == Some(core.address.node)
                && hashed_core(&core, SubscriberKey { subscription: subscription.id, subscriber }) == core.address.core
        };
        let ours = core.view.state().delivery.subscriptions().filter(is_ours).map(|found| found.id).collect();
        (ours, async move {
            let changed =
                || core.view.state().delivery.revision() != revision || core.view.state().live_nodes() != nodes;
            core.view.applied.until(changed).await;
        })
    }

    pub fn get(&self, id: SubscriptionId) -> Option<Webhook> {
        let state = self.0.parts.core.view.state();
        let subscription = state.delivery.subscription(id)?;
        let (tenant, topic) = subscription.scope(&state.topics)?;
        Some(Webhook {
            sessions: self.0.clone(),
            tenant,
            mode: subscription.config.mode,
            id,
            topic: topic.to_owned(),
            subscription: subscription.name.clone(),
            sink: subscription.config.sink.clone()?,
        })
    }
}

impl Webhook {
    /// Whether the subscription still has this sink. If not, the deliveries that were made for it are stale.
    pub fn is_current(&self) -> bool {
        let state = self.sessions.parts.core.view.state();
        state.delivery.subscription(self.id).is_some_and(|found| found.config.sink.as_ref() == Some(&self.sink))
    }

    /// The topic that a delivery came from, if the subscription has many.
    pub fn topic_of(&self, delivery: &DeliveryRange) -> Option<String> {
        let state = self.sessions.parts.core.view.state();
        let found = state.delivery.subscription(self.id).filter(|found| found.wildcard.is_some())?;
        Some(state.topics.get(found.log(delivery.cursor.partition)?.topic)?.name.clone())
    }

    /// The subscription's ack timeout as it is now; `None` once it is deleted.
    pub fn ack_timeout(&self) -> Option<Duration> {
        Some(Duration::from_millis(
            self.sessions.parts.core.view.state().delivery.subscription(self.id)?.config.ack_timeout_ms,
        ))
    }

    /// Whether `max_attempts` and `backoff_ms` are the defaults. Others are a wish that every failure count.
    pub fn has_default_retries(&self) -> bool {
        let (state, default) = (self.sessions.parts.core.view.state(), Config::default());
        let config = state.delivery.subscription(self.id).map(|found| &found.config);
        config.is_some_and(|it| it.max_attempts == default.max_attempts && it.backoff_ms == default.backoff_ms)
    }

    /// What was last reported, by this node or another.
    pub fn health(&self) -> SinkHealth {
        self.sessions
            .parts
            .core
            .view
            .state()
            .delivery
            .subscription(self.id)
            .map(|found| found.sink_health.clone())
            .unwrap_or_default()
    }

    pub async fn report(&self, health: SinkHealth) -> Result<(), Problem> {
        let command = Command::ReportSink { subscription: self.id, url: self.sink.url.clone(), health };
        self.sessions.parts.propose(command, None).await.map(drop)
    }

    pub fn allows_private_targets(&self) -> bool {
        self.sessions.parts.settings.allow_private_targets
    }

    /// Attaches the node's own consumer, which waits for the leases. Whoever gave the sink was admitted then.
    pub async fn attach(&self) -> Result<Consumer, Problem> {
        let parts = &self.sessions.parts;
        let key = SubscriberKey { subscription: self.id, subscriber: sink_subscriber(parts, self.id).await? };
        let Pulled { handle, .. } =
            seat(&self.sessions, key, Fetch::Attach { reach: Reach::EveryNode, pace: Pace::Internal, address: None })
                .await?;
        Ok(Consumer::new(
            handle,
            self.mode,
            Reach::EveryNode,
            parts.access.watch(&parts.access.context_for(self.tenant, "webhook")),
        ))
    }

    /// Stops the sending on every node. What is open comes again, with no attempt counted, once the sink is given anew.
    pub async fn suspend(&self) -> Result<(), Problem> {
        let command = Command::SuspendSink { subscription: self.id, url: self.sink.url.clone() };
        self.sessions.parts.propose(command, None).await.map(drop)
    }
}

/// The subscriber that feeds a subscription's sink, made if it is missing. Without a sink, none is made.
pub(crate) async fn sink_subscriber(parts: &Parts, id: SubscriptionId) -> Result<SubscriberId, Problem> {
    let target = {
        let state = parts.core.view.state();
        let deleted = || Problem::new(Code::NotFound, "the subscription has been deleted");
        let found @ Subscription { config, subscriber_names, .. } =
            state.delivery.subscription(id).ok_or_else(deleted)?;
        match subscriber_names.get(SINK_SUBSCRIBER) {
            Some(&subscriber) => return Ok(subscriber),
            None if !config.mode.is_sticky() || config.sink.is_none() => return Ok(SHARED),
            None => {}
        }
        Target::of(found, None)
    };
    Ok(parts.put_subscriber(&target, SINK_SUBSCRIBER.to_owned(), None).await?.0)
}

/// Rendezvous hashing: a node that comes or goes moves no sink but its own.
fn sender_among(nodes: &[NodeId], subscription: SubscriptionId) -> Option<NodeId> {
    let weight = |node: &NodeId| {
        xxhash_rust::xxh3::xxh3_64([subscription.0.to_le_bytes(), u64::from(node.0).to_le_bytes()].as_flattened())
    };
    nodes.iter().copied().max_by_key(weight)
}
