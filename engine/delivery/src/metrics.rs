//! The metrics of delivery. A subscription's lag comes from the partitions' leaders, so it adds up over the nodes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use weirline_control::delivery::{Role, SinkState};
use weirline_core::{FIRST_CORE, Report, tenant_name};
use weirline_record::SubscriptionId;

use crate::backlogs::{self, Backlog};
use crate::parts::Parts;
use crate::session::{Sessions, count_consumers};

/// A figure whose cursor group does not answer in this time is left out.
const PATIENCE: Duration = Duration::from_secs(1);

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
        let state = sessions.parts.core.view.state();
        let replays = state.delivery.subscriptions().flat_map(|subscription| subscription.replays.wanted());
        out.gauge("replays_running", "Replays of ranges that are under way in the cluster").add(replays.count() as u64);
    }
    let parts = &sessions.parts;
    let led = parts.partitions.replicas.led_ranges().into_iter().map(|(group, kept)| (group, kept.start.0..kept.end.0));
    let backlogs = backlogs::gather(parts, led.collect(), PATIENCE).await;
    report_backlogs(parts, &backlogs, out);
    report_consumers(sessions, &backlogs, out);
}

/// One with a backlog is there even if it has none, unless it follows a link's source and so can have none.
fn report_consumers(sessions: &Sessions, backlogs: &BTreeMap<SubscriptionId, Backlog>, out: &mut Report) {
    let (state, mut counts) = (sessions.parts.core.view.state(), count_consumers(sessions));
    backlogs.iter().filter(|(_, it)| it.lag > 0).for_each(|(&id, _)| _ = counts.entry(id).or_default());
    let family = out.gauge(
        "subscription_consumers",
        "Consumers of a subscription, once for each core of this node that they are at",
    );
    for (id, count) in counts {
        let subscription = state.delivery.subscription(id).filter(|it| it.role == Role::Own);
        if let Some((subscription, (tenant, topic))) = subscription.and_then(|it| Some((it, it.scope(&state.topics)?)))
        {
            family.with(
                &[("tenant", &*tenant_name(&state, tenant)), ("topic", topic), ("subscription", &subscription.name)],
                count,
            );
        }
    }
}

/// Every node reports the whole cluster's. Active sinks are left out, so that they cannot crowd out the others.
fn report_sinks(parts: &Parts, out: &mut Report) {
    let state = parts.core.view.state();
    let family = out.gauge("sink_state", "1 for each sink of the cluster that is failing, paused, suspended or held");
    for subscription in state.delivery.subscriptions() {
        let trouble = subscription.sink_state().filter(|&state| state != SinkState::Active);
        if let Some((trouble, (tenant, topic))) = trouble.zip(subscription.scope(&state.topics)) {
            let (tenant, name) = (tenant_name(&state, tenant), &*subscription.name);
            let labels = [("tenant", &*tenant), ("topic", topic), ("subscription", name), ("state", trouble.name())];
            family.with(&labels, 1);
        }
    }
}

fn report_backlogs(parts: &Parts, backlogs: &BTreeMap<SubscriptionId, Backlog>, out: &mut Report) {
    let state = parts.core.view.state();
    let families = [
        ("subscription_lag_events", "Unsettled events of a subscription, in the partitions that this node leads"),
        ("subscription_dead_letters", "Dead letters of a subscription, in the partitions that this node leads"),
    ];
    for (at, (name, help)) in families.into_iter().enumerate() {
        let family = out.gauge(name, help);
        // A metric has room for only so many series, and the alerts need the worst.
        let mut figures = Vec::from_iter(backlogs.iter().map(|(&id, it)| (id, [it.lag, it.dead_letters][at])));
        figures.sort_by_key(|&(_, figure)| Reverse(figure));
        for (id, figure) in figures {
            let Some(subscription) = state.delivery.subscription(id) else { continue };
            let Some((tenant, topic)) = subscription.scope(&state.topics) else { continue };
            let tenant = tenant_name(&state, tenant);
            let labels = [("tenant", &*tenant), ("topic", topic), ("subscription", &subscription.name)];
            family.with(&labels, figure);
        }
    }
}
