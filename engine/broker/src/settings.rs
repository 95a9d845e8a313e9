//! What a node's broker is told at start. The tables that derive `Deserialize` appear as they are in the node's file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use weirline_access::AuditSettings;
use weirline_cluster::ClusterSettings;
use weirline_control::{Profile, Site, Topology, Versions};
use weirline_core::Timing;
use weirline_record::{Limits, NodeId};
use weirline_replica::RaftSettings;

#[derive(Clone)]
pub struct Settings {
    pub node: NodeId,
    pub cores: u16,
    /// How many files and sockets the process may have open, if there is a limit.
    pub descriptors: Option<u64>,
    /// One for each device. The first also holds the node's identity and the metadata log.
    pub data_dirs: Vec<PathBuf>,
    pub advertised: Advertised,
    /// The build's own, except where a simulation plays another release.
    pub format_versions: Versions,
    /// `None` for a node that stands alone.
    pub cluster: Option<ClusterSettings>,
    /// Its presence turns authentication on.
    pub admin_token: Option<String>,
    /// How long a node admits tokens without word from the metadata leader (`auth.max_stale_ms`).
    pub max_stale_ms: u64,
    pub audit: AuditSettings,
    pub limits: Limits,
    /// The most partitions that a topic may have (`limits.partitions`).
    pub max_partitions: u32,
    pub storage: StorageSettings,
    /// Each core's memory for what it has read from the archive (`archive.cache_bytes`).
    pub archive_cache_bytes: usize,
    /// How often the cluster renews its claim on the archive. It must be the same in every copy of a cluster.
    pub archive_claim_ms: u64,
    pub site: Site,
    pub observability: Observability,
    pub delivery: weirline_delivery::Settings,
    pub groups: GroupSettings,
    pub timing: Timing,
    pub raft: RaftSettings,
}

/// How others reach this node. Each address is `host:port`; core k's QUIC, peer and Kafka ports are port + k.
#[derive(Clone, Debug, Default)]
pub struct Advertised {
    pub http: String,
    pub https: bool,
    pub quic: String,
    pub peer: String,
    pub kafka: Option<String>,
    pub certificate_sha256: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StorageSettings {
    /// A partition's segment is sealed at this size.
    pub segment_bytes: u64,
    /// Each core's memory for publishes that are not yet answered. When it is used up, producers wait.
    /// Several tenants together can hold half as much again.
    pub publish_memory_bytes: usize,
    /// The ids that a partition's dedup window gathers in memory before it writes them to a file.
    pub dedup_events: usize,
    /// The most ids in the dedup window of a partition of an internal topic. Those windows are long, and in no quota.
    pub internal_dedup_events: usize,
    /// Each core's memory for dedup windows. Past it, more look-ups read the disk.
    pub dedup_memory_bytes: usize,
    /// The keys of compacted topics that each core gathers in memory, for its indexes and again for a pass.
    pub compaction_keys: usize,
    /// The least time between two passes over a compacted partition, unless it has grown much meanwhile.
    pub compaction_rest_ms: u64,
    /// The most producers whose sequence a partition remembers. Past it the longest silent is forgotten.
    pub producers: usize,
    /// How fast each core rereads its logs to find damage. 0 turns the scrub off.
    pub scrub_bytes_per_s: usize,
    /// The size of each core's journal in each data directory. With 0, every commit is a write of its own.
    pub journal_bytes: u64,
    /// Each core's memory for scheduled events. The rest of them are on disk alone.
    pub schedule_memory_bytes: usize,
    /// While a core stores more events than this, it indexes their ids only for partitions that are searched.
    pub id_index_events_per_s: u64,
    /// Refuses a data directory that a loss of power would empty, where otherwise there is a warning. The node's wiring
    /// decides if the file does not.
    pub require_durable: Option<bool>,
}

impl Default for StorageSettings {
    fn default() -> StorageSettings {
        StorageSettings {
            segment_bytes: 128 << 20,
            publish_memory_bytes: 64 << 20,
            dedup_events: 100_000,
            internal_dedup_events: 1_000_000,
            dedup_memory_bytes: 256 << 20,
            compaction_keys: 262_144,
            compaction_rest_ms: 5_000,
            producers: 10_000,
            scrub_bytes_per_s: 4 << 20,
            journal_bytes: 32 << 20,
            schedule_memory_bytes: 64 << 20,
            id_index_events_per_s: 400_000,
            require_durable: None,
        }
    }
}

/// The table `[observability]`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Observability {
    /// Whether publishes and deliveries are timed, and counted by topic.
    pub detailed_metrics: bool,
    /// Whether this node indexes events by `correlationid`. Without it, the partitions that it leads cannot be traced.
    pub trace_index: bool,
    /// Each core's memory for index entries that are not yet in a file.
    pub trace_memory_bytes: usize,
    /// The entries that a partition gathers before it writes them to a file.
    pub trace_file_entries: usize,
}

impl Default for Observability {
    fn default() -> Observability {
        Observability {
            detailed_metrics: true,
            trace_index: true,
            trace_memory_bytes: 64 << 20,
            trace_file_entries: 1 << 17,
        }
    }
}

/// The table `[groups]`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GroupSettings {
    /// How long a consumer group without members keeps its commits. Only time during which the cluster runs counts.
    pub retention_ms: u64,
    /// How long the first rebalance of a classic group waits for one more member.
    pub initial_delay_ms: u32,
    /// How long a member of a `consumer` or share group may be silent. A classic member chooses for itself.
    pub session_timeout_ms: u32,
}

impl Default for GroupSettings {
    fn default() -> GroupSettings {
        GroupSettings { retention_ms: 7 * 24 * 60 * 60 * 1000, initial_delay_ms: 1000, session_timeout_ms: 45_000 }
    }
}

impl Settings {
    /// A node of one core that stands alone, with every default.
    pub fn new(node: NodeId, data_dir: PathBuf) -> Settings {
        Settings {
            node,
            cores: 1,
            descriptors: None,
            data_dirs: vec![data_dir],
            advertised: Advertised::default(),
            format_versions: Versions::THIS_BUILD,
            cluster: None,
            admin_token: None,
            max_stale_ms: 60_000,
            audit: Default::default(),
            limits: Limits::default(),
            max_partitions: 4096,
            storage: StorageSettings::default(),
            archive_cache_bytes: 64 << 20,
            archive_claim_ms: 10_000,
            site: Site::default(),
            observability: Default::default(),
            delivery: Default::default(),
            groups: GroupSettings::default(),
            timing: Timing::default(),
            raft: RaftSettings::default(),
        }
    }

    /// Refuses values that cannot work, naming the setting.
    pub fn check(&self) -> Result<(), String> {
        let Timing { heartbeat_ms, lease_ms, expiry_ms, request_timeout_ms } = self.timing;
        let rules = [
            (self.node.0 > 0, "node.id must be at least 1"),
            (self.cores > 0, "node.cores must be at least 1"),
            (!self.data_dirs.is_empty(), "node.data_dir must name a directory"),
            (self.limits.batch_bytes <= 32 << 20, "limits.batch_bytes must be at most 32 MiB"),
            (
                self.limits.event_bytes <= self.limits.batch_bytes,
                "limits.event_bytes must not exceed limits.batch_bytes",
            ),
            (self.storage.segment_bytes >= 4096, "storage.segment_bytes must be at least 4096"),
            (self.storage.journal_bytes <= 1 << 30, "storage.journal_bytes must be at most 1 GiB"),
            (self.archive_cache_bytes >= 4 << 20, "archive.cache_bytes must be at least 4 MiB"),
            (self.max_stale_ms >= 1_000, "auth.max_stale_ms must be at least 1000"),
            (self.audit.retention_ms > 0, "audit.retention_ms must be at least 1"),
            (self.audit.retention_bytes >= 1 << 16, "audit.retention_bytes must be at least 65536"),
            (self.storage.producers > 0, "storage.producers must be at least 1"),
            (self.storage.dedup_events > 0, "storage.dedup_events must be at least 1"),
            (self.storage.compaction_keys > 1, "storage.compaction_keys must be at least 2"),
            (self.storage.internal_dedup_events >= 4_096, "storage.internal_dedup_events must be at least 4096"),
            (self.observability.trace_file_entries > 0, "observability.trace_file_entries must be at least 1"),
            (
                self.observability.trace_memory_bytes >= 1 << 16,
                "observability.trace_memory_bytes must be at least 65536",
            ),
            (self.groups.retention_ms >= 10_000, "groups.retention_ms must be at least 10000"),
            (self.groups.session_timeout_ms >= 1_000, "groups.session_timeout_ms must be at least 1000"),
            (heartbeat_ms > 0 && lease_ms / 2 >= heartbeat_ms, "timing.lease_ms must be at least two heartbeats"),
            (expiry_ms > lease_ms, "timing.expiry_ms must exceed timing.lease_ms"),
            (request_timeout_ms > 0, "timing.request_timeout_ms must be at least 1"),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err((*rule).into()))
    }

    pub(crate) fn core(&self) -> weirline_core::Settings {
        weirline_core::Settings {
            node: self.node,
            cores: self.cores,
            data_dirs: self.data_dirs.clone(),
            peer: self.advertised.peer.clone(),
            seeds: self.cluster.as_ref().map(|cluster| cluster.seeds.clone()),
            segment_bytes: self.storage.segment_bytes,
            timing: self.timing,
            raft: self.raft.clone(),
        }
    }

    pub(crate) fn partitions(&self) -> weirline_partition::Settings {
        let StorageSettings {
            producers,
            dedup_events,
            internal_dedup_events,
            dedup_memory_bytes,
            scrub_bytes_per_s,
            ..
        } = self.storage;
        let Observability { detailed_metrics, trace_index, trace_memory_bytes, trace_file_entries } =
            self.observability;
        weirline_partition::Settings {
            producers,
            dedup_events,
            internal_dedup_events,
            dedup_memory_bytes,
            scrub_bytes_per_s,
            journal_bytes: self.storage.journal_bytes,
            id_index_events_per_s: self.storage.id_index_events_per_s,
            archive_cache_bytes: self.archive_cache_bytes,
            archive_claim_ms: self.archive_claim_ms,
            site: self.site,
            compaction_keys: self.storage.compaction_keys,
            compaction_rest_ms: self.storage.compaction_rest_ms,
            detailed_metrics,
            trace_index,
            trace_memory_bytes,
            trace_file_entries,
        }
    }

    pub(crate) fn access(&self) -> weirline_access::Settings {
        weirline_access::Settings {
            admin_token: self.admin_token.clone(),
            max_stale_ms: self.max_stale_ms,
            audit: self.audit,
        }
    }

    pub(crate) fn membership(&self) -> weirline_cluster::Settings {
        weirline_cluster::Settings { cluster: self.cluster_or_alone(), profile: self.profile() }
    }

    /// The `[cluster]` table, or its equivalent for a node that stands alone.
    pub(crate) fn cluster_or_alone(&self) -> ClusterSettings {
        self.cluster.clone().unwrap_or_else(|| ClusterSettings {
            name: "standalone".into(),
            seeds: BTreeMap::from([(self.node, self.advertised.peer.clone())]),
            topology: Topology::Both,
        })
    }

    fn profile(&self) -> Profile {
        let Advertised { http, https, quic, peer, kafka, certificate_sha256 } = self.advertised.clone();
        let (version, format_versions) = (env!("CARGO_PKG_VERSION").into(), self.format_versions);
        let Settings { cores, descriptors, .. } = *self;
        Profile { http, https, quic, peer, cores, certificate_sha256, version, format_versions, descriptors, kafka }
    }
}
