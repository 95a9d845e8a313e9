//! The arithmetic of a plan. Every need grows in proportion to the rate, and partitions spread it evenly over nodes.
//! What [commits](super::commits) cost is no need, since a busy core makes fewer of them.

use serde::Serialize;
use weirline_client::ProducerOptions;

use super::commits::Commits;
use super::costs::{Complete, cpu_us_at};

/// An Ethernet frame, with its gap, over the stream bytes that a QUIC packet of 1,452 bytes carries.
const WIRE_FACTOR: f64 = 1518.0 / 1420.0;
/// The local retention of a plan that chooses an archive by itself. It is the default retention of a topic.
const LOCAL_RETENTION_MS: u64 = 7 * 24 * 60 * 60 * 1000;
/// Whole segments move, and one is sealed at a quarter of the local retention.
const LOCAL_EXCESS: f64 = 1.25;
/// The indexes by id and by `correlationid` stay on each replica.
const INDEX_BYTES_PER_ARCHIVED_EVENT: f64 = 16.0;
/// What a core takes to pack a MB and to check the result, on the slow side of zstd's first level.
const ARCHIVE_CPU_US_PER_MB: f64 = 5_000.0;

#[derive(Clone, Copy)]
pub struct Workload {
    pub rate: u64,
    pub size: u32,
    pub compression_ratio: f64,
    /// `None` for enough.
    pub partitions: Option<u32>,
    pub fan_out: u32,
    pub replicas: u32,
    pub retention_ms: u64,
    /// `None` for no archive.
    pub local_retention_ms: Option<u64>,
    pub archive_compression_ratio: f64,
}

/// It has one copy of each event, whatever the replicas.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Archive {
    pub local_retention_ms: u64,
    pub tb: f64,
    pub mb_per_s: f64,
    /// What the same workload takes with all its events on the nodes.
    pub nodes_without: u64,
}

/// One node.
pub struct Hardware {
    pub cores: f64,
    pub disks: f64,
    pub disk_bytes: f64,
    pub gbit_per_s: f64,
    /// The part of each resource that may be planned for.
    pub utilisation: f64,
}

#[derive(Debug, Serialize)]
pub struct Need {
    pub resource: &'static str,
    /// Over the whole cluster, with no headroom.
    pub needed: f64,
    pub unit: &'static str,
    /// The nodes that this resource alone calls for.
    pub nodes: u64,
    /// The part of the planned nodes' capacity that is taken.
    pub used: f64,
}

/// `nodes`, `cores`, `disks` and `gbit_per_s` include the headroom.
#[derive(Debug, Serialize)]
pub struct Plan {
    pub nodes: u64,
    pub cores: u64,
    pub disks: u64,
    pub gbit_per_s: f64,
    /// The resource that the planned nodes run out of first, and the rate at which they do.
    pub limit: &'static str,
    pub peak_rate: f64,
    pub needs: Vec<Need>,
    /// In full batches.
    pub cpu_us_per_event: f64,
    /// What an event that comes alone costs beyond that: its commit, that of its ack, and the wake-ups.
    pub cpu_us_per_commit: Option<f64>,
    /// What the planned nodes will show as used, with their commits.
    pub busy_cores: Option<f64>,
    pub stored_bytes_per_event: f64,
    pub archive: Option<Archive>,
    /// What was taken from the reference machine.
    pub assumed: Vec<&'static str>,
    /// What was measured nowhere, and is taken to cost nothing.
    pub left_out: Vec<&'static str>,
}

impl Plan {
    /// With an archive, if that saves a node.
    pub fn smallest(workload: Workload, node: &Hardware, costs: &Complete, assumed: Vec<&'static str>) -> Plan {
        let [without, with] = [None, Some(LOCAL_RETENTION_MS)].map(|local_retention_ms| {
            Plan::new(&Workload { local_retention_ms, ..workload }, node, costs, assumed.clone())
        });
        if with.nodes < without.nodes { with } else { without }
    }

    pub fn new(workload: &Workload, node: &Hardware, costs: &Complete, assumed: Vec<&'static str>) -> Plan {
        let (rate, fan_out) = (workload.rate as f64, f64::from(workload.fan_out));
        let (replicas, followers) = (f64::from(workload.replicas), f64::from(workload.replicas - 1));
        // The leader's factor was measured with two followers.
        let for_each_follower = (costs.leader_factor - 1.0).max(0.0) / 2.0 + costs.follower_factor;
        // A node stores and delivers compressed data as it is.
        let data_bytes = f64::from(workload.size) / workload.compression_ratio;
        let [publish_us, consume_us] =
            [&costs.publish, &costs.consume].map(|it| cpu_us_at(it, data_bytes.round() as u32));
        // A batch is full at its size before compression, so there are more for each byte than were measured.
        let batches = (f64::from(workload.size) - data_bytes) / ProducerOptions::default().batch_bytes as f64;
        let publish_us = publish_us + batches.min(1.0) * costs.batch_cpu_us.unwrap_or(0.0);
        let stored_bytes_per_event = data_bytes + costs.overhead_bytes;
        // The archive packs batches as they are stored, so it keeps them no larger.
        let archived_bytes = (f64::from(workload.size) / workload.archive_compression_ratio).min(data_bytes);
        let retention_s = workload.retention_ms as f64 / 1e3;
        let archive = workload.local_retention_ms.filter(|&ms| ms < workload.retention_ms).map(|local_retention_ms| {
            let mb_per_s = rate * (archived_bytes + costs.overhead_bytes) / 1e6;
            let without = Plan::new(&Workload { local_retention_ms: None, ..*workload }, node, costs, Vec::new());
            Archive { local_retention_ms, tb: mb_per_s * retention_s / 1e6, mb_per_s, nodes_without: without.nodes }
        });
        let archive_us = archive.map_or(0.0, |_| stored_bytes_per_event / 1e6 * ARCHIVE_CPU_US_PER_MB);
        let cpu_us_per_event = publish_us * (1.0 + followers * for_each_follower) + consume_us * fan_out + archive_us;
        let written_bytes_per_s = rate * stored_bytes_per_event * replicas;
        let local_s =
            archive.map_or(retention_s, |it| retention_s.min(it.local_retention_ms as f64 / 1e3 * LOCAL_EXCESS));
        let index_bytes = rate * (retention_s - local_s) * INDEX_BYTES_PER_ARCHIVED_EVENT * replicas;
        let kept_bytes = written_bytes_per_s * local_s + index_bytes;
        // What goes to the archive is read back.
        let archive_copies = archive.map_or(0.0, |it| it.mb_per_s * 1e6 / (rate * stored_bytes_per_event));
        let gbit_per_s = |copies: f64| rate * stored_bytes_per_event * copies * WIRE_FACTOR * 8.0 / 1e9;
        let (cores, inward, outward) = (
            rate * cpu_us_per_event / 1e6,
            gbit_per_s(replicas + archive_copies),
            gbit_per_s(followers + fan_out + archive_copies),
        );
        let resources = [
            ("CPU", cores, "cores", node.cores),
            ("disk speed", written_bytes_per_s / 1e6, "MB/s", node.disks * costs.disk_mb_per_s),
            ("disk space", kept_bytes / 1e12, "TB", node.disks * node.disk_bytes / 1e12),
            ("network in", inward, "Gbit/s", node.gbit_per_s),
            ("network out", outward, "Gbit/s", node.gbit_per_s),
        ];
        let with_headroom = |units: f64| (units / node.utilisation).ceil().max(1.0) as u64;
        let nodes_for = resources.map(|(_, needed, _, capacity)| with_headroom(needed / capacity));
        let at_least_one_a_replica = |count: u64| count.max(workload.replicas.into());
        let nodes = at_least_one_a_replica(nodes_for.into_iter().fold(1, u64::max));
        let need = |((resource, needed, unit, capacity), own_nodes): ((&'static str, f64, &'static str, f64), u64)| {
            Need { resource, needed, unit, nodes: own_nodes, used: needed / (capacity * nodes as f64) }
        };
        let needs: Vec<_> = resources.into_iter().zip(nodes_for).map(need).collect();
        let tightest =
            needs.iter().max_by(|left, right| left.used.total_cmp(&right.used)).expect("there are resources");
        let disks = (written_bytes_per_s / 1e6 / costs.disk_mb_per_s).max(kept_bytes / node.disk_bytes);
        let (commits, all_cores) = (Commits::new(costs, workload.replicas), nodes as f64 * node.cores);
        let leading_cores = workload.partitions.map_or(all_cores, |count| all_cores.min(count.into()));
        let working_cores = all_cores.min(leading_cores * replicas);
        let busy_cores = |commits: &Commits| {
            let share = (commits.share(rate / leading_cores) * leading_cores / working_cores).min(1.0);
            cores + (working_cores - cores).max(0.0) * share
        };
        let left_out = [
            commits.is_none().then_some("the commits and wake-ups of a light load"),
            (batches > 0.0 && costs.batch_cpu_us.is_none()).then_some("the further batches of compressed events"),
        ];
        // A partition is led by one core, however many there are.
        let leader_us =
            publish_us * (1.0 + followers * (costs.leader_factor - 1.0).max(0.0) / 2.0) + consume_us * fan_out;
        let partition_peak = leading_cores * 1e6 / leader_us;
        let (limit, peak_rate) = match rate / tightest.used {
            peak_rate if peak_rate > partition_peak && leading_cores < all_cores => ("partitions", partition_peak),
            peak_rate => (tightest.resource, peak_rate),
        };
        Plan {
            nodes,
            cores: at_least_one_a_replica(with_headroom(cores)),
            disks: at_least_one_a_replica(with_headroom(disks)),
            gbit_per_s: inward.max(outward) / node.utilisation,
            limit,
            peak_rate,
            needs,
            cpu_us_per_event,
            cpu_us_per_commit: commits.as_ref().map(|commits| commits.share(1.0) * 1e6),
            busy_cores: commits.as_ref().map(busy_cores),
            stored_bytes_per_event,
            archive,
            assumed,
            left_out: left_out.into_iter().flatten().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::costs::{Costs, Paced, Point};
    use super::*;

    const BASE: Workload = Workload {
        rate: 1_000_000,
        size: 900,
        compression_ratio: 1.0,
        partitions: None,
        fan_out: 1,
        replicas: 3,
        retention_ms: 1000,
        local_retention_ms: None,
        archive_compression_ratio: 1.0,
    };

    fn plan(workload: Workload) -> Plan {
        let costs = Complete {
            publish: vec![Point { size: 900, cpu_us: 2.0 }],
            consume: vec![Point { size: 900, cpu_us: 1.0 }],
            paced: vec![Paced { rate: 1000.0, size: 900, cores: 0.2024 }],
            batch_cpu_us: Some(256.0),
            commit_factor: Some(2.0),
            leader_factor: 2.0,
            follower_factor: 1.0,
            disk_mb_per_s: 1000.0,
            overhead_bytes: 100.0,
        };
        let node = Hardware { cores: 4.0, disks: 2.0, disk_bytes: 1e12, gbit_per_s: 20.0, utilisation: 0.5 };
        Plan::new(&workload, &node, &costs, Vec::new())
    }

    #[test]
    fn a_plan_matches_one_worked_by_hand() {
        let plan = plan(BASE);
        // A leader at 4 µs, two followers at 2 and one delivery at 1; three copies of 1,000 bytes.
        assert_eq!((plan.cpu_us_per_event, plan.needs[1].needed), (9.0, 3000.0));
        assert_eq!((plan.nodes, plan.cores, plan.disks, plan.limit), (5, 18, 6, "CPU"));
        assert_eq!(plan.peak_rate.round(), 2_222_222.0);
    }

    #[test]
    fn the_limit_follows_the_workload() {
        assert_eq!(plan(Workload { retention_ms: 86_400_000, ..BASE }).limit, "disk space");
        assert_eq!(plan(Workload { fan_out: 100, ..BASE }).limit, "network out");
        assert_eq!(plan(Workload { size: 0, ..BASE }).limit, "CPU");
    }

    #[test]
    fn compressed_events_cost_what_events_of_their_compressed_size_do_and_more_batches() {
        let [compressed, small] = [(8192, 2.0), (4096, 1.0)]
            .map(|(size, compression_ratio)| plan(Workload { size, compression_ratio, ..BASE }));
        assert_eq!((compressed.stored_bytes_per_event, compressed.gbit_per_s), (4196.0, small.gbit_per_s));
        // One more batch for 256 events, at the leader twice and at each follower once.
        assert_eq!(((compressed.cpu_us_per_event - small.cpu_us_per_event) * 100.0).round(), 400.0);
    }

    #[test]
    fn light_load_is_mostly_commits_which_call_for_no_more_nodes() {
        let light = |replicas| plan(Workload { rate: 100, replicas, partitions: Some(1), ..BASE });
        let [lone, three] = [light(1), light(3)];
        assert_eq!([lone.cpu_us_per_commit, three.cpu_us_per_commit].map(|us| us.unwrap().round()), [200.0, 400.0]);
        assert_eq!([lone.busy_cores, three.busy_cores].map(|cores| (cores.unwrap() * 1e4).round()), [203.0, 409.0]);
        assert_eq!((lone.nodes, three.nodes), (1, 3));
        assert!((9.0..=20.0).contains(&plan(BASE).busy_cores.unwrap()));
    }

    #[test]
    fn what_was_measured_nowhere_is_named_and_given_no_figure() {
        let (costs, assumed) = Costs::default().completed();
        let costs = Complete { paced: Vec::new(), batch_cpu_us: None, ..costs };
        let node = Hardware { cores: 4.0, disks: 2.0, disk_bytes: 1e12, gbit_per_s: 20.0, utilisation: 0.5 };
        let plan = Plan::new(&Workload { compression_ratio: 2.0, replicas: 1, ..BASE }, &node, &costs, assumed);
        assert_eq!((plan.busy_cores, plan.cpu_us_per_commit, plan.left_out.len()), (None, None, 2));
    }

    #[test]
    fn archive_has_one_packed_copy_and_leaves_the_nodes_the_recent_events_and_the_indexes() {
        let tiered = Workload { retention_ms: 1_000_000, local_retention_ms: Some(80_000), ..BASE };
        let packed = plan(Workload { archive_compression_ratio: 9.0, ..tiered });
        let archive = packed.archive.unwrap();
        assert_eq!((archive.mb_per_s, archive.tb), (200.0, 0.2));
        // Three copies of 100 s of events, and of 900 s of the indexes.
        assert_eq!((packed.needs[2].needed * 1e4).round(), 3432.0);
        assert!(plan(Workload { local_retention_ms: Some(1_000_000), ..tiered }).archive.is_none());
    }

    #[test]
    fn year_of_a_light_load_gets_an_archive_and_three_nodes_and_a_week_gets_none() {
        let (costs, _) = Costs::default().completed();
        let node = Hardware { cores: 16.0, disks: 4.0, disk_bytes: 7.68e12, gbit_per_s: 25.0, utilisation: 0.6 };
        let [week, year] = [7, 365].map(|days: u64| {
            let workload = Workload { rate: 5_000, size: 1024, retention_ms: days * 86_400_000, ..BASE };
            Plan::smallest(workload, &node, &costs, Vec::new())
        });
        assert!(week.archive.is_none());
        assert_eq!((year.nodes, year.archive.map(|archive| archive.nodes_without > 20)), (3, Some(true)));
    }

    #[test]
    fn few_partitions_limit_the_peak() {
        let plan = plan(Workload { partitions: Some(2), ..BASE });
        assert_eq!((plan.limit, plan.peak_rate), ("partitions", 400_000.0));
    }

    #[test]
    fn a_small_workload_still_needs_a_node_for_each_replica() {
        let plan = plan(Workload { rate: 1, ..BASE });
        assert_eq!((plan.nodes, plan.cores, plan.disks), (3, 3, 3));
    }
}
