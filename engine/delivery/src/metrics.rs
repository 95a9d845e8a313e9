//! The metrics of delivery. A subscription's lag comes from the partitions' leaders, so it adds up over the nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use weirline_control::delivery::SinkState;
use weirline_core::{FIRST_CORE, Report, tenant_name};
use weirline_replica::GroupId;

use crate::parts::Parts;
use crate::session::Sessions;
use crate::summaries::{Scope, Summaries, Summarize};

/// A figure whose cursor group does not answer in this time is left out.
const PATIENCE: Duration = Duration::from_secs(1);
const ASKED_AT_ONCE: usize = 64;

pub(crate) async fn report(sessions: &Sessions, out: &mut Report) {
    let totals = sessions.totals.get();
    out.counter("delivered_events", "Deliveries made, retries included").add(totals.delivered);
    out.counter("redelivered_events", "Deliveries after a failed attempt").add(totals.redelivered);
    out.counter("acked_events", "Acks confirmed").add(totals.acked);
    out.counter("nacked_events", "Nacks confirmed").add(totals.nacked);
    out.counter("dead_lettered_events", "Dead letters recorded").add(totals.dead_lettered);
    out.counter("expired_events", "Events settled because their expirytime had passed").add(totals.expired);
    out.counter("gap_events", "Events that retention dropped before a subscriber settled them").add(totals.dropped);
    out.counter("fenced_writes", "Cursor writes refused because their epoch was over").add(totals.fenced_writes);
    out.gauge("open_deliveries", "Deliveries that wait for an ack").add(sessions.in_flight());
    out.gauge("delivery_memory_bytes", "Memory held by events read ahead of consumers")
        .add(sessions.memory.held_bytes() as u64);
    if sessions.parts.core.address.core == FIRST_CORE {
        report_sinks(&sessions.parts, out);
    }
    report_backlogs(&sessions.parts, &backlogs(&sessions.parts).await, out);
}

/// Every node reports the whole cluster's. Active sinks are left out, so that they cannot crowd out the others.
fn report_sinks(parts: &Parts, out: &mut Report) {
    let state = parts.core.view.state();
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

/// Of the partitions that this core leads.
async fn backlogs(parts: &Parts) -> Vec<Summaries> {
    let mut queries = BTreeMap::<(GroupId, _), Summarize>::new();
    for (partition, stored) in parts.partitions.replicas.led_ranges() {
        let (topic, state) = (partition.topic, parts.core.view.state());
        if let Some(group) = state.delivery.of_topic(topic).next().and_then(|_| state.topics.cursor_group_of(partition))
        {
            let query = || Summarize { topic, scope: Scope::default(), partitions: Vec::new() };
            let stored = (partition.partition, stored.start.0..stored.end.0);
            queries.entry((group, topic)).or_insert_with(query).partitions.push(stored);
        }
    }
    let ask = |((group, _), query)| parts.groups.glance(group, query, PATIENCE);
    let answers = stream::iter(queries).map(ask).buffer_unordered(ASKED_AT_ONCE);
    answers.take_until(parts.core.runtime.sleep(PATIENCE)).filter_map(async |answer| answer.ok()).collect().await
}

fn report_backlogs(parts: &Parts, backlogs: &[Summaries], out: &mut Report) {
    let state = parts.core.view.state();
    let families = [
        ("subscription_lag_events", "Unsettled events of a subscription, in the partitions that this node leads"),
        ("subscription_dead_letters", "Dead letters of a subscription, in the partitions that this node leads"),
    ];
    for (at, (name, help)) in families.into_iter().enumerate() {
        let family = out.gauge(name, help);
        for (&id, summary) in backlogs.iter().flatten() {
            let Some(subscription) = state.delivery.subscription(id) else { continue };
            let Some(topic) = state.topics.get(subscription.topic) else { continue };
            let tenant = tenant_name(&state, topic.tenant);
            let labels = [("tenant", &*tenant), ("topic", &topic.name), ("subscription", &subscription.name)];
            family.with(&labels, [summary.total.lag, summary.total.dead_letters][at]);
        }
    }
}
