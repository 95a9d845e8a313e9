//! The metrics of replication and of the node as a whole.

use std::time::Duration;

use weirline_core::{Core, FIRST_CORE, Report};

/// A disk that hangs must not take the other metrics with it.
const DISK_PATIENCE: Duration = Duration::from_secs(2);

pub(super) fn replication(core: &Core, out: &mut Report) {
    let stats = core.group_manager.stats();
    out.latencies("sync_seconds", "One write and sync of a log", &stats.sync_latencies);
    out.counter("elections_won", "Elections that a replica of this node won").add(stats.elections);
    out.counter("repaired_entries", "Damaged log entries replaced from a peer").add(stats.entries_repaired);
    out.counter("dropped_peer_frames", "Peer frames that were malformed or from a stranger")
        .add(core.peers.dropped_frames());
    out.gauge("tail_cache_bytes", "Memory held by the newest entries of the logs").add(stats.cache_bytes as u64);
    out.gauge("replication_unacknowledged_bytes", "Events sent to followers and not yet acknowledged")
        .add(stats.flying_bytes as u64);
    let reads = out.counter("log_reads", "Reads of the logs, by where they were served from");
    reads.with(&[("from", "cache")], stats.cache_reads);
    reads.with(&[("from", "disk")], stats.disk_reads);
}

/// What this node's copy of the metadata says. Every node reports the figures of the cluster, so take their maximum.
pub(super) fn node(core: &Core, out: &mut Report) {
    if core.address.core != FIRST_CORE {
        return;
    }
    let (state, me) = (core.view.state(), core.address.node);
    let labels = [("version", env!("CARGO_PKG_VERSION")), ("node", &me.to_string())];
    out.gauge("build_info", "The version and id of this node").with(&labels, 1);
    out.gauge("ready", "1 while this node can serve").add(core.presence.is_ready().into());
    out.gauge("metadata_leader", "1 while this node leads the metadata log").add(core.control_log.led().is_ok().into());
    // Without a session the copy may be of any age, and a figure that is not known is left out.
    if core.presence.session().is_none() {
        return;
    }

    out.gauge("restore_held", "1 while a restore holds its sinks, retention and tokens")
        .add(state.hold.is_some().into());
    out.gauge("backups_running", "Backups for which retention waits").add(state.backups.running().count() as u64);
    let last_backup = out.gauge("backup_last_stored_timestamp_seconds", "When a backup was last stored whole");
    state.backups.last_stored_ms.into_iter().for_each(|time_ms| last_backup.add(time_ms / 1000));

    let live = state.live_nodes().len();
    let nodes = out.gauge("cluster_nodes", "Members of the cluster, by whether their sessions are being renewed");
    nodes.with(&[("state", "up")], live as u64);
    nodes.with(&[("state", "down")], (state.members.len() - live) as u64);

    let (mut under_replicated, mut offline) = (0, 0);
    for (_, _, partition) in state.topics.partitions() {
        let whole =
            partition.replicas.iter().filter(|replica| replica.filled && state.is_live(replica.id.node)).count();
        // A replica on its way out still votes, and one that is being filled does not yet.
        let voters = || partition.holders().filter(|replica| replica.filled);
        under_replicated += u64::from(whole < partition.replicas.len());
        offline += u64::from(voters().filter(|replica| state.is_live(replica.id.node)).count() * 2 <= voters().count());
    }
    out.gauge("under_replicated_partitions", "Partitions of the cluster with a replica that is down or being filled")
        .add(under_replicated);
    out.gauge("offline_partitions", "Partitions of the cluster without a live majority").add(offline);

    let leases = state.delivery.assignments().filter_map(|cursor| cursor.holder());
    out.gauge("leases", "Cursors whose lease this node holds").add(leases.filter(|it| it.node == me).count() as u64);
}

pub(super) async fn disks(core: &Core, out: &mut Report) {
    let family = out.gauge("disk_free_bytes", "Free space on the file system of a data directory");
    for directory in &core.settings.data_dirs {
        if let Some(Ok(free)) = core.runtime.timeout(DISK_PATIENCE, core.disk.free_bytes(directory)).await {
            family.with(&[("directory", &directory.to_string_lossy())], free);
        }
    }
}
