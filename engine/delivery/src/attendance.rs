//! Who is consuming a subscription, as every live node sees it now, and how long its oldest event has waited.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::{join, join_all};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;
use weirline_core::FIRST_CORE;
use weirline_record::time::format_rfc3339;
use weirline_record::{Address, NodeId, TopicId};

use crate::ConsumerKind;
use crate::parts::{Parts, Target};
use crate::session::AskConsumers;
use crate::summaries::{Scope, summarize};

/// How long the answer waits for a node, and for a cursor group's leader.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long it waits for the oldest event altogether.
const SEARCH_LIMIT: Duration = Duration::from_secs(5);
const READ_AT_ONCE: usize = 8;
const LISTED: usize = 1_000;

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[schemars(rename = "Consumer")]
pub struct ConsumerView {
    pub subscriber: Option<String>,
    pub kind: ConsumerKind,
    /// Where it connects from.
    pub address: Option<SocketAddr>,
    /// The nodes that it is attached to.
    pub nodes: Vec<NodeId>,
    /// Its deliveries that are not settled.
    pub open_deliveries: u64,
    /// The time since it last attached, pulled, settled a delivery, or got one while it had none.
    pub idle_ms: u64,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct ConsumerList {
    /// Up to 1,000.
    pub consumers: Vec<ConsumerView>,
    /// When the oldest event that is not settled was stored. `null` if there is none, or it could not be read.
    #[schemars(extend("format" = "date-time"))]
    pub oldest_unsettled_at: Option<String>,
    pub oldest_unsettled_age_ms: Option<u64>,
    /// Every live node and every partition answered, and no consumer is left out.
    pub complete: bool,
}

pub(crate) async fn gather(parts: &Parts, target: &Target) -> ConsumerList {
    let runtime = &parts.core.runtime;
    let ((consumers, lists_all), oldest) =
        join(consumers(parts, target), runtime.timeout(SEARCH_LIMIT, oldest_unsettled(parts, target))).await;
    let oldest = oldest.flatten();
    let stored_ms = oldest.flatten();
    ConsumerList {
        consumers,
        oldest_unsettled_at: stored_ms.map(format_rfc3339),
        oldest_unsettled_age_ms: stored_ms.map(|stored_ms| runtime.wall_ms().saturating_sub(stored_ms)),
        complete: lists_all && oldest.is_some(),
    }
}

/// An SDK's consumer attaches at several cores from one address, and is listed once.
async fn consumers(parts: &Parts, target: &Target) -> (Vec<ConsumerView>, bool) {
    let core = &parts.core;
    let ask = async |node| {
        (node, core.peers.call_within(Address { node, core: FIRST_CORE }, AskConsumers(target.id), PATIENCE).await)
    };
    let nodes = core.view.state().live_nodes();
    let answers = join_all(nodes.into_iter().map(ask)).await;
    let (mut views, mut is_complete, state) = (BTreeMap::new(), true, core.view.state());
    let name_of = |id| state.delivery.subscription(target.id)?.subscribers.get(&id)?.name.clone();
    for (node, answer) in answers {
        let (sightings, are_all) = answer.unwrap_or_default();
        is_complete &= are_all;
        for seen in sightings {
            let view = views.entry((seen.subscriber, seen.address, seen.kind)).or_insert_with(|| ConsumerView {
                subscriber: name_of(seen.subscriber),
                kind: seen.kind,
                address: seen.address,
                nodes: Vec::new(),
                open_deliveries: 0,
                idle_ms: u64::MAX,
            });
            view.nodes.extend((view.nodes.last() != Some(&node)).then_some(node));
            view.open_deliveries += seen.open;
            view.idle_ms = view.idle_ms.min(seen.idle.as_millis() as u64);
        }
    }
    is_complete &= views.len() <= LISTED;
    (views.into_values().take(LISTED).collect(), is_complete)
}

/// When it was stored, if there is one. `None` if that cannot be told.
async fn oldest_unsettled(parts: &Parts, target: &Target) -> Option<Option<u64>> {
    let scope = Scope { subscription: Some(target.id), ..Scope::default() };
    let mut summaries = summarize(parts, (TopicId::default(), scope), |_| 0..0, Some(PATIENCE)).await.ok()?;
    let floors = summaries.remove(&target.id).unwrap_or_default().floors;
    let read = async |(partition, floor)| {
        let log = parts.core.view.state().delivery.subscription(target.id)?.log(partition)?;
        let chunk = parts.partitions.reader.read_latest(log, floor, 1).await.ok()?;
        Some(chunk.batches.first().map(|stored| stored.stored_ms))
    };
    let times: Vec<_> = stream::iter(floors).map(read).buffer_unordered(READ_AT_ONCE).collect().await;
    Some(times.into_iter().collect::<Option<Vec<_>>>()?.into_iter().flatten().min())
}
