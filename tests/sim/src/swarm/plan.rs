//! What one seed stands for: a cluster, its topics and subscriptions, and the faults that it will meet.
//!
//! Each seed has only some of the faults. A run with all of them spends its time down, and finds little.

use std::time::Duration;

use fastrand::Rng;
use weirline_broker::delivery::Mode;
use weirline_broker::{OnFull, Settings, Topology};

use super::compaction::CompactionPlan;
use super::schedules::SchedulePlan;
use super::sinks::SinkPlan;

/// The types of the events, which the filters choose among.
pub(super) const EVENT_TYPES: [&str; 3] = ["created", "paid", "shipped"];
/// The free space that partitions leave to the metadata log.
pub(super) const RESERVE_BYTES: u64 = 1 << 20;
/// More than any run has.
const MANY_PRODUCERS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Loss,
    Delay,
    Duplication,
    Reordering,
    Split,
    OneWayCut,
    Pause,
    Stall,
    SlowDisk,
    Crash,
    /// In the middle of a disk operation, and often again while it recovers.
    CrashInWrite,
    CrashAll,
    GracefulRestart,
    /// Each start may be on another number of cores.
    CoreChange,
    ClockDrift,
    ClockStep,
    AddNode,
    Drain,
    Remove,
    Wipe,
    BitFlip,
    MisdirectedWrite,
    FailedSync,
    FullDisk,
}

impl Fault {
    pub const ALL: [Fault; 24] = {
        use Fault::*;
        [
            Loss,
            Delay,
            Duplication,
            Reordering,
            Split,
            OneWayCut,
            Pause,
            Stall,
            SlowDisk,
            Crash,
            CrashInWrite,
            CrashAll,
            GracefulRestart,
            CoreChange,
            ClockDrift,
            ClockStep,
            AddNode,
            Drain,
            Remove,
            Wipe,
            BitFlip,
            MisdirectedWrite,
            FailedSync,
            FullDisk,
        ]
    };

    fn suits_one_node(self) -> bool {
        !matches!(self, Fault::Wipe | Fault::MisdirectedWrite)
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    /// The cores of each founding node.
    pub cores: Vec<u16>,
    pub topology: Topology,
    /// How long the faults go on.
    pub duration: Duration,
    pub faults: Vec<Fault>,
    /// The longest time between two faults.
    pub respite: Duration,
    /// The one node that ever loses data, so that the other replicas cover the loss.
    pub victim: u32,
    pub topics: Vec<TopicPlan>,
    /// One more topic, which is compacted.
    pub compaction: Option<CompactionPlan>,
    pub seeks: bool,
    pub replays: bool,
    /// A subscription over topics of its own, with replays of ranges.
    pub wildcards: bool,
    /// A topic of its own, which is given more partitions.
    pub grows: bool,
    /// The longest that a client rests between two requests.
    pub pace: Duration,
    pub largest_event_bytes: usize,
    pub segment_bytes: u64,
    pub tail_cache_bytes: usize,
    pub message_bytes: usize,
    pub idle_ticks: u32,
    pub pull_linger_ms: u64,
    pub dedup_events: usize,
    pub dedup_memory_bytes: usize,
    /// How many producers a partition remembers.
    pub producers: usize,
    /// The bandwidth of each link while the faults go on.
    pub link_bytes_per_s: u64,
    pub peer_queue_bytes: usize,
    /// The cores of each node of a second cluster, into which a backup is restored. Empty for no backup.
    pub restore_cores: Vec<u16>,
    /// The same for a cluster that mirrors this one over a link.
    pub mirror_cores: Vec<u16>,
    /// The chance of each of the archive's faults in one operation, while the faults go on.
    pub store_faults: f64,
    /// One more topic, whose events are scheduled.
    pub schedules: Option<SchedulePlan>,
    /// A last change to every node's settings.
    pub tune: fn(&mut Settings),
}

#[derive(Clone, Debug)]
pub struct TopicPlan {
    pub partitions: u32,
    pub replicas: u32,
    pub deduplicates: bool,
    pub retention_ms: Option<u64>,
    pub local_retention_ms: Option<u64>,
    pub retention_bytes: Option<(u64, OnFull)>,
    pub subscriptions: Vec<SubscriptionPlan>,
    /// One more subscription, with a webhook.
    pub sink: Option<SinkPlan>,
}

#[derive(Clone, Debug)]
pub struct SubscriptionPlan {
    pub mode: Mode,
    pub ordered: bool,
    /// An event type that its filter keeps out.
    pub without: Option<&'static str>,
    pub ack_timeout_ms: u64,
    pub max_attempts: u32,
    pub max_in_flight: u32,
    pub subscribers: Vec<SubscriberPlan>,
}

#[derive(Clone, Debug)]
pub struct SubscriberPlan {
    /// The one event type that a `multicast` subscriber asks for.
    pub only: Option<&'static str>,
    pub consumers: u32,
    /// One event in so many is nacked every time; 0 for none.
    pub poison: usize,
}

pub(super) fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

pub(super) fn one_in(random: &mut Rng, times: u32) -> bool {
    random.u32(..times) == 0
}

impl Plan {
    pub fn from_seed(seed: u64) -> Plan {
        let random = &mut Rng::with_seed(seed).fork();
        let nodes = pick(random, &[1, 1, 3, 3, 3, 3, 3, 3, 5, 5]);
        let most_cores = pick(random, &[1, 2, 2, 3]);
        let topology = pick(random, &[Topology::Both, Topology::StickyLocalPull, Topology::PartitionOwnedPull]);
        let rarity = pick(random, &[2, 3, 5, 8]);
        let mut faults = Fault::ALL.to_vec();
        faults.retain(|fault| one_in(random, rarity) && (nodes > 1 || fault.suits_one_node()));
        let mut plan = Plan {
            seed,
            cores: (0..nodes).map(|_| random.u16(1..=most_cores)).collect(),
            topology,
            duration: Duration::from_secs(if one_in(random, 50) { 40 } else { random.u64(3..=8) }),
            faults,
            respite: Duration::from_millis(pick(random, &[500, 1_500, 3_000])),
            victim: random.u32(1..=nodes),
            topics: (0..pick(random, &[1, 1, 1, 2])).map(|_| TopicPlan::new(random, nodes, topology)).collect(),
            compaction: Some(&mut Rng::with_seed(!seed).fork())
                .filter(|_| topology != Topology::StickyLocalPull)
                .and_then(|random| one_in(random, 3).then(|| CompactionPlan::new(random))),
            seeks: one_in(random, 3),
            replays: random.bool(),
            wildcards: false,
            grows: false,
            pace: Duration::from_millis(pick(random, &[100, 250, 250, 500, 1_500])),
            largest_event_bytes: pick(random, &[64, 64, 2_000, 12_000]),
            segment_bytes: pick(random, &[32, 64, 128, 1024]) << 10,
            tail_cache_bytes: pick(random, &[0, 8 << 10, 1 << 20]),
            message_bytes: pick(random, &[512, 16 << 10, 1 << 20]),
            idle_ticks: pick(random, &[4, 20]),
            pull_linger_ms: pick(random, &[200, 1_000, 3_000]),
            dedup_events: pick(random, &[2, 5, 16]),
            dedup_memory_bytes: pick(random, &[0, 4 << 10, 1 << 20]),
            producers: if one_in(random, 6) { random.usize(1..=3) } else { MANY_PRODUCERS },
            link_bytes_per_s: pick(random, &[32 << 10, 128 << 10, 1 << 20, 100 << 20, 100 << 20]),
            peer_queue_bytes: pick(random, &[8 << 10, 64 << 10, 32 << 20]),
            restore_cores: Vec::new(),
            mirror_cores: Vec::new(),
            store_faults: 0.0,
            schedules: None,
            tune: |_| {},
        };
        super::tiering::draw(&mut plan);
        for topic in &mut plan.topics {
            let (mode, may_block) = (topic.subscriptions[0].mode, topic.retention_bytes.is_none());
            topic.sink = one_in(random, 4).then(|| SinkPlan::new(random, mode, may_block));
        }
        if one_in(random, 6) && !plan.is_beyond_repair() {
            plan.restore_cores = (0..pick(random, &[1, 1, 3])).map(|_| random.u16(1..=2)).collect();
        }
        plan.wildcards = one_in(random, 4) && !plan.is_beyond_repair();
        plan.grows = one_in(random, 4) && !plan.is_beyond_repair();
        super::link::draw(&mut plan);
        // From a generator of its own, so that the rest of a seed's plan does not depend on it.
        let own = &mut Rng::with_seed(seed.rotate_left(17)).fork();
        plan.schedules =
            (one_in(own, 3) && !plan.has_backup() && plan.mirror_cores.is_empty()).then(|| SchedulePlan::new(own));
        plan
    }

    /// The plan of the second cluster. It loses nothing that it has synced, since a topic may have one replica there.
    pub(super) fn of_restore(&self) -> Plan {
        let mut faults = self.faults.clone();
        faults.retain(|fault| fault.suits_one_node() && ![Fault::BitFlip, Fault::Remove].contains(fault));
        Plan {
            seed: !self.seed,
            cores: self.restore_cores.clone(),
            duration: Duration::from_secs(2),
            faults,
            respite: Duration::from_millis(500),
            victim: 1,
            schedules: None,
            wildcards: false,
            compaction: None,
            grows: false,
            restore_cores: Vec::new(),
            mirror_cores: Vec::new(),
            ..self.clone()
        }
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    /// Whether damage may hit the only copy. Then nothing wrong may be served, but service need not come back.
    pub fn is_beyond_repair(&self) -> bool {
        self.cores.len() == 1 && self.has(Fault::BitFlip)
    }

    pub fn has_sink(&self) -> bool {
        self.topics.iter().any(|topic| topic.sink.is_some())
    }

    pub fn has_tiering(&self) -> bool {
        self.topics.iter().any(|topic| topic.local_retention_ms.is_some())
    }

    pub fn has_link(&self) -> bool {
        !self.mirror_cores.is_empty() && !self.is_beyond_repair()
    }

    pub fn has_backup(&self) -> bool {
        !self.restore_cores.is_empty()
    }

    /// Then the retry of a producer's first batch may be stored twice.
    pub fn forgets_producers(&self) -> bool {
        self.producers < MANY_PRODUCERS
    }

    pub(super) fn apply(&self, settings: &mut Settings) {
        settings.cores = self.cores.get(settings.node.0 as usize - 1).copied().unwrap_or(2);
        settings.storage.segment_bytes = self.segment_bytes;
        settings.storage.scrub_bytes_per_s = 128 << 10;
        settings.storage.dedup_events = self.dedup_events;
        settings.storage.dedup_memory_bytes = self.dedup_memory_bytes;
        settings.storage.compaction_keys = self.compaction.as_ref().map_or(16, |plan| plan.keys_in_memory);
        settings.storage.compaction_rest_ms = 200;
        settings.storage.producers = self.producers;
        settings.raft.tail_cache_bytes = self.tail_cache_bytes;
        settings.raft.message_bytes = self.message_bytes;
        settings.raft.idle_ticks = self.idle_ticks;
        settings.raft.reserve_bytes = RESERVE_BYTES;
        settings.delivery.pull_linger_ms = self.pull_linger_ms;
        self.schedules.iter().for_each(|schedules| schedules.apply(settings));
        (self.tune)(settings);
    }
}

impl TopicPlan {
    fn new(random: &mut Rng, nodes: u32, topology: Topology) -> TopicPlan {
        let partitions = random.u32(1..=3);
        let limit =
            (u64::from(partitions) * (random.u64(48..200) << 10), pick(random, &[OnFull::Reject, OnFull::DropOldest]));
        TopicPlan {
            partitions,
            replicas: nodes.min(pick(random, &[3, 3, 3, 5])),
            deduplicates: one_in(random, 3),
            retention_ms: one_in(random, 4).then(|| random.u64(500..4_000)),
            local_retention_ms: None,
            retention_bytes: one_in(random, 4).then_some(limit),
            subscriptions: (0..random.u32(1..=2)).map(|_| SubscriptionPlan::new(random, topology)).collect(),
            sink: None,
        }
    }
}

impl SubscriptionPlan {
    fn new(random: &mut Rng, topology: Topology) -> SubscriptionPlan {
        let modes = match topology {
            Topology::PartitionOwnedPull => &[Mode::LoadBalance][..],
            Topology::StickyLocalPull => &[Mode::Broadcast, Mode::Multicast],
            Topology::Both => &[Mode::LoadBalance, Mode::Broadcast, Mode::Multicast],
        };
        let mode = pick(random, modes);
        let (subscribers, most_consumers) = if mode == Mode::LoadBalance { (1, 3) } else { (random.u32(1..=2), 2) };
        let subscriber = |_| SubscriberPlan {
            only: (mode == Mode::Multicast).then(|| pick(random, &EVENT_TYPES)),
            consumers: random.u32(1..=most_consumers),
            poison: pick(random, &[0, 7, 23]),
        };
        SubscriptionPlan {
            subscribers: (0..subscribers).map(subscriber).collect(),
            mode,
            ordered: one_in(random, 3),
            without: one_in(random, 4).then(|| pick(random, &EVENT_TYPES)),
            ack_timeout_ms: pick(random, &[200, 700, 2_000]),
            max_attempts: pick(random, &[1, 2, 3, 6]),
            max_in_flight: pick(random, &[4, 32, 1_000]),
        }
    }
}
