//! Which core sends each webhook, and the engine as its sender sees it.
//!
//! A sink belongs to one of the nodes that have a session, chosen by hash, so its limits hold for the whole cluster
//! and a lost node's sinks spread over the rest. The choice is only advice: the leases say who may deliver.

use std::collections::BTreeSet;
use std::future::Future;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::delivery::{Command, Config, SHARED, SINK_SUBSCRIBER, SubscriberKey, Subscription};
use weirline_core::tenant_name;
use weirline_record::{NodeId, SubscriberId, SubscriptionId, TenantId};

use super::requests::Target;
use super::{Consumer, Mode, Sink, SinkHealth, SinkState};
use crate::shard::{FIRST_CORE, Shard};
use crate::{Code, Engine, Problem, Report};

/// A subscription's sink, as it was at one moment.
pub struct Webhook {
    shard: Rc<Shard>,
    tenant: TenantId,
    mode: Mode,
    pub id: SubscriptionId,
    pub topic: String,
    pub subscription: String,
    pub sink: Sink,
}

impl Engine {
    /// The subscriptions whose sinks this core should send to, and a future that ends once they may have changed.
    pub fn webhooks(&self) -> (BTreeSet<SubscriptionId>, impl Future<Output = ()> + use<>) {
        let shard = self.shard.clone();
        let (revision, nodes) = (shard.state().delivery.revision(), shard.state().live_nodes());
        let is_ours = |subscription: &&Subscription| {
            let subscriber = subscription.subscriber_names.get(SINK_SUBSCRIBER).copied().unwrap_or(SHARED);
            subscription.sink_state().is_some_and(|state| !matches!(state, SinkState::Suspended | SinkState::Held))
                && sender_among(&nodes, subscription.id) == Some(shard.address.node)
                && shard.home_of(SubscriberKey { subscription: subscription.id, subscriber }) == shard.address.core
        };
        let ours = shard.state().delivery.subscriptions().filter(is_ours).map(|found| found.id).collect();
        (ours, async move {
            let changed = || shard.state().delivery.revision() != revision || shard.state().live_nodes() != nodes;
            shard.core.view.applied.until(changed).await;
        })
    }

    pub fn webhook(&self, id: SubscriptionId) -> Option<Webhook> {
        let state = self.shard.state();
        let subscription = state.delivery.subscription(id)?;
        let topic = state.topics.get(subscription.topic)?;
        Some(Webhook {
            shard: self.shard.clone(),
            tenant: topic.tenant,
            mode: subscription.config.mode,
            id,
            topic: topic.name.clone(),
            subscription: subscription.name.clone(),
            sink: subscription.config.sink.clone()?,
        })
    }
}

impl Webhook {
    /// Whether the subscription still has this sink. If not, the deliveries that were made for it are stale.
    pub fn is_current(&self) -> bool {
        let state = self.shard.state();
        state.delivery.subscription(self.id).is_some_and(|found| found.config.sink.as_ref() == Some(&self.sink))
    }

    /// The subscription's ack timeout as it is now; `None` once it is deleted.
    pub fn ack_timeout(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.shard.state().delivery.subscription(self.id)?.config.ack_timeout_ms))
    }

    /// Whether `max_attempts` and `backoff_ms` are the defaults. Others are a wish that every failure count.
    pub fn has_default_retries(&self) -> bool {
        let (state, default) = (self.shard.state(), Config::default());
        let config = state.delivery.subscription(self.id).map(|found| &found.config);
        config.is_some_and(|it| it.max_attempts == default.max_attempts && it.backoff_ms == default.backoff_ms)
    }

    /// What was last reported, by this node or another.
    pub fn health(&self) -> SinkHealth {
        self.shard.state().delivery.subscription(self.id).map(|found| found.sink_health.clone()).unwrap_or_default()
    }

    pub async fn report(&self, health: SinkHealth) -> Result<(), Problem> {
        let command = Command::ReportSink { subscription: self.id, url: self.sink.url.clone(), health };
        self.shard.propose_delivery(command).await.map(drop)
    }

    pub fn allows_private_targets(&self) -> bool {
        self.shard.settings.delivery.allow_private_targets
    }

    pub async fn attach(&self) -> Result<Consumer, Problem> {
        let subscriber = self.shard.sink_subscriber(self.id).await?;
        let key = SubscriberKey { subscription: self.id, subscriber };
        Consumer::internal(&self.shard, &self.shard.access.context_for(self.tenant, "webhook"), key, self.mode).await
    }

    /// Stops the sending on every node. What is open comes again, with no attempt counted, once the sink is given anew.
    pub async fn suspend(&self) -> Result<(), Problem> {
        let command = Command::SuspendSink { subscription: self.id, url: self.sink.url.clone() };
        self.shard.propose_delivery(command).await.map(drop)
    }
}

impl Shard {
    /// The subscriber that feeds a subscription's sink, made if it is missing. Without a sink, none is made.
    pub(super) async fn sink_subscriber(self: &Rc<Self>, id: SubscriptionId) -> Result<SubscriberId, Problem> {
        let target = {
            let state = self.state();
            let deleted = || Problem::new(Code::NotFound, "the subscription has been deleted");
            let Subscription { topic, config, subscriber_names, .. } =
                state.delivery.subscription(id).ok_or_else(deleted)?;
            match subscriber_names.get(SINK_SUBSCRIBER) {
                Some(&subscriber) => return Ok(subscriber),
                None if !config.mode.is_sticky() || config.sink.is_none() => return Ok(SHARED),
                None => {}
            }
            let topic = state.topics.get(*topic).cloned().ok_or_else(deleted)?;
            Target { topic, id, mode: config.mode, start: config.start }
        };
        Ok(self.put_subscriber(&target, SINK_SUBSCRIBER.to_owned(), None).await?.0)
    }
}

/// Every node reports the whole cluster's. Active sinks are left out, so that they cannot crowd out the others.
pub(crate) fn report_sinks(shard: &Shard, out: &mut Report) {
    if shard.address.core != FIRST_CORE {
        return;
    }
    let state = shard.state();
    let family = out.gauge("sink_state", "1 for each sink of the cluster that is failing, paused, suspended or held");
    for subscription in state.delivery.subscriptions() {
        let trouble = subscription.sink_state().filter(|&state| state != SinkState::Active);
        if let Some((trouble, topic)) = trouble.zip(state.topics.get(subscription.topic)) {
            let (tenant, name) = (tenant_name(&state, topic.tenant), &*subscription.name);
            let labels =
                [("tenant", &*tenant), ("topic", &topic.name), ("subscription", name), ("state", trouble.name())];
            family.with(&labels, 1);
        }
    }
}

/// Rendezvous hashing: a node that comes or goes moves no sink but its own.
fn sender_among(nodes: &[NodeId], subscription: SubscriptionId) -> Option<NodeId> {
    let weight = |node: &NodeId| {
        xxhash_rust::xxh3::xxh3_64([subscription.0.to_le_bytes(), u64::from(node.0).to_le_bytes()].as_flattened())
    };
    nodes.iter().copied().max_by_key(weight)
}
