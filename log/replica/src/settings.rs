//! A group manager's timing and memory limits.

use std::time::Duration;

/// Settings shared by all groups of one core. Every node of a cluster should use the same timing.
#[derive(Clone, Debug)]
pub struct RaftSettings {
    /// The unit of all timing below.
    pub tick: Duration,
    /// Ticks between a leader's heartbeats, and between the pings that watch over sleeping groups.
    pub heartbeat_ticks: u32,
    /// A follower campaigns after a little more than this much silence, and half as much again at most.
    /// A leader steps down when no majority has answered for as long.
    pub election_ticks: u32,
    /// Ticks without work before a group goes to sleep.
    pub idle_ticks: u32,
    /// Sleep after which a log gives back its descriptors and the space it allocated ahead. Its next write then
    /// takes a few more syncs.
    pub rest_after: Duration,
    /// Synced entries kept in memory for readers and followers, over all groups. Those whose proposers still wait are
    /// in the proposers' budget, and are kept beside these, up to twice as much.
    pub tail_cache_bytes: usize,
    /// The most that one message carries, unless a single entry is larger.
    pub message_bytes: usize,
    /// Messages read from disk for lagging followers and not yet acknowledged, over all groups.
    pub catch_up_messages: usize,
    /// Entries sent to one core of another node and not yet acknowledged, over all groups. One group may have half.
    pub window_bytes: usize,
    /// Free space that partitions leave alone, so that the metadata log can go on when the disk fills.
    pub reserve_bytes: u64,
    /// Deliberate bugs, for proving that a checker finds them.
    #[cfg(feature = "planted-faults")]
    pub planted: Planted,
}

/// Deliberate bugs. All are off by default.
#[cfg(feature = "planted-faults")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Planted {
    /// Counts an entry as durable once it is queued for the disk.
    pub acknowledge_before_sync: bool,
}

impl Default for RaftSettings {
    fn default() -> RaftSettings {
        RaftSettings {
            tick: Duration::from_millis(50),
            heartbeat_ticks: 2,
            election_ticks: 14,
            idle_ticks: 20,
            rest_after: Duration::from_secs(60),
            tail_cache_bytes: 32 << 20,
            message_bytes: 1 << 20,
            catch_up_messages: 8,
            window_bytes: 16 << 20,
            reserve_bytes: 64 << 20,
            #[cfg(feature = "planted-faults")]
            planted: Planted::default(),
        }
    }
}

impl RaftSettings {
    /// Makes the window half of the transport's queue. The rest is for reads from disk, the metadata and requests.
    pub fn fit_to_queue(&mut self, queue_bytes: usize) {
        self.window_bytes = queue_bytes / 2;
    }

    /// The nearest settings that can work.
    pub(crate) fn normalised(mut self) -> RaftSettings {
        self.tick = self.tick.max(Duration::from_millis(1));
        self.heartbeat_ticks = self.heartbeat_ticks.max(1);
        self.election_ticks = self.election_ticks.max(self.heartbeat_ticks * 4);
        self.window_bytes = self.window_bytes.max(4);
        self.message_bytes = self.message_bytes.clamp(1, self.window_bytes / 4);
        self.catch_up_messages = self.catch_up_messages.max(1);
        self
    }

    /// Ticks without a matching ping before the groups that sleep across a link are woken. It leaves a live
    /// leader time to answer before a woken follower campaigns.
    pub(crate) fn link_ticks(&self) -> u32 {
        self.election_ticks / 2 + 1
    }

    pub(crate) fn acknowledges_before_sync(&self) -> bool {
        #[cfg(feature = "planted-faults")]
        return self.planted.acknowledge_before_sync;
        #[cfg(not(feature = "planted-faults"))]
        false
    }
}
