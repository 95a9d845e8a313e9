//! The metrics of one core's replicas.

use weirline_core::{Core, Report, tenant_name};

use crate::replicas::Replicas;

pub(crate) fn report(core: &Core, replicas: &Replicas, out: &mut Report) {
    let (state, open) = (core.view.state(), replicas.all_open());
    let (mut leaders, mut lagging, mut full, mut held) = (0, 0, 0, Vec::new());
    let mut fenced = replicas.held.borrow().len() - open.len();
    let stored = out.gauge("topic_stored_bytes", "Bytes in this node's replicas of a topic");
    for replica in &open {
        let Some(topic) = state.topics.get(replica.id.topic) else { continue };
        let (status, tenant) = (replica.group.status(), tenant_name(&state, topic.tenant));
        let run_bytes = topic.partitions.get(replica.id.partition.0 as usize).map_or(0, |it| it.compacted.bytes());
        stored.with(&[("tenant", &tenant), ("topic", &topic.name)], status.stored_bytes + run_bytes);
        fenced += usize::from(replica.group.fault().is_some());
        full += u64::from(status.disk_full);
        if !replica.group.is_ready_leader() {
            continue;
        }
        leaders += 1;
        held.extend(replicas.room(&replica.group).holders().map(|_| (tenant, &topic.name)));
        lagging += u64::from(status.voters.iter().any(|voter| !status.in_sync.contains(voter)));
    }
    out.gauge("replicas", "Partition replicas that this node has open").add(open.len() as u64);
    out.gauge("led_partitions", "Partitions that this node leads").add(leaders);
    out.gauge("lagging_partitions", "Partitions led by this node with a voter that is not caught up").add(lagging);
    out.gauge("fenced_replicas", "Replicas of this node that are damaged or whose disk has failed").add(fenced as u64);
    out.gauge("disk_full_replicas", "Replicas of this node that refuse events for lack of space").add(full);
    let family =
        out.gauge("topic_full_partitions", "Partitions led by this node that refuse events at retention_bytes");
    for (tenant, topic) in &held {
        family.with(&[("tenant", tenant), ("topic", topic)], 1);
    }
}
