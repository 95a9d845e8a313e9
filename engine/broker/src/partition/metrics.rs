//! The metrics of one core's replicas. A subscription's lag comes from the leaders, so it adds up over the nodes.

use weirline_core::{Report, tenant_name};
use weirline_record::Offset;

use super::Room;
use crate::shard::Shard;

pub(crate) fn report(shard: &Shard, out: &mut Report) {
    let (state, replicas) = (shard.state(), shard.partitions.open_replicas());
    let (mut leaders, mut lagging, mut full) = (0, 0, 0);
    let mut fenced = shard.partitions.held.borrow().len() - replicas.len();
    let (mut backlogs, mut held) = (Vec::new(), Vec::new());
    let stored = out.gauge("topic_stored_bytes", "Bytes in this node's replicas of a topic");
    for replica in &replicas {
        let Some(topic) = state.topics.get(replica.id.topic) else { continue };
        let (status, tenant) = (replica.group.status(), tenant_name(&state, topic.tenant));
        stored.with(&[("tenant", &tenant), ("topic", &topic.name)], status.stored_bytes);
        fenced += usize::from(replica.group.fault().is_some());
        full += u64::from(status.disk_full);
        if !replica.group.is_ready_leader() {
            continue;
        }
        leaders += 1;
        held.extend(Room::of(shard, &replica.group).held_below().map(|_| (tenant.clone(), &topic.name)));
        lagging += u64::from(status.voters.iter().any(|voter| !status.in_step.contains(voter)));
        let partition = replica.id.partition.0 as usize;
        let Offset(start) = shard.start_offset(replica);
        let stored_offsets = start..replica.group.end_offset().0.max(start);
        for subscription in state.delivery.of_topic(topic.id) {
            let (mut lag, mut dead_letters) = (0, 0);
            for cursor in subscription.subscribers.values().map(|subscriber| &subscriber.cursors[partition]) {
                lag += cursor.log.settled.count_missing(stored_offsets.clone()) + cursor.replays.len() as u64;
                dead_letters += cursor.dead_letters.len() as u64;
            }
            backlogs.push((tenant.clone(), &topic.name, &subscription.name, [lag, dead_letters]));
        }
    }
    out.gauge("replicas", "Partition replicas that this node has open").add(replicas.len() as u64);
    out.gauge("led_partitions", "Partitions that this node leads").add(leaders);
    out.gauge("lagging_partitions", "Partitions led by this node with a voter that is not caught up").add(lagging);
    out.gauge("fenced_replicas", "Replicas of this node that are damaged or whose disk has failed").add(fenced as u64);
    out.gauge("disk_full_replicas", "Replicas of this node that refuse events for lack of space").add(full);
    let family =
        out.gauge("topic_full_partitions", "Partitions led by this node that refuse events at retention_bytes");
    for (tenant, topic) in &held {
        family.with(&[("tenant", tenant), ("topic", topic)], 1);
    }
    let families = [
        ("subscription_lag_events", "Unsettled events of a subscription, in the partitions that this node leads"),
        ("subscription_dead_letters", "Dead letters of a subscription, in the partitions that this node leads"),
    ];
    for (at, (name, help)) in families.into_iter().enumerate() {
        let family = out.gauge(name, help);
        for (tenant, topic, subscription, values) in &backlogs {
            family.with(&[("tenant", tenant), ("topic", topic), ("subscription", subscription)], values[at]);
        }
    }
}
