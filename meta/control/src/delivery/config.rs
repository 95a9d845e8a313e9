//! What a subscription's owner chooses.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{TokenId, Topology};

/// Who gets each event of a subscription.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// One of the consumers.
    #[default]
    LoadBalance,
    /// Every subscriber.
    Broadcast,
    /// Every subscriber whose own filters match.
    Multicast,
}

impl Mode {
    /// Whether each subscriber has cursors of its own, all held by the node that it is attached to.
    pub fn is_sticky(self) -> bool {
        self != Mode::LoadBalance
    }

    pub fn name(self) -> &'static str {
        match self {
            Mode::LoadBalance => "load_balance",
            Mode::Broadcast => "broadcast",
            Mode::Multicast => "multicast",
        }
    }

    /// The topology that serves this mode.
    pub fn topology(self) -> Topology {
        if self.is_sticky() { Topology::StickyLocalPull } else { Topology::PartitionOwnedPull }
    }
}

/// Where new cursors begin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    #[default]
    Earliest,
    Latest,
    /// At the first event stored at or after this time, in milliseconds since 1970.
    Time(u64),
}

impl Start {
    /// The time before which new cursors pass events over. An offset says it all unless that time is yet to come.
    pub fn not_before_ms(self, now_ms: u64) -> u64 {
        match self {
            Start::Time(time_ms) if time_ms > now_ms => time_ms,
            _ => 0,
        }
    }
}

/// The form of a webhook's requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SinkMode {
    #[default]
    Binary,
    Structured,
    /// The event's data alone, for a receiver that knows nothing of CloudEvents.
    Data,
}

/// The subscriber under which a `broadcast` or `multicast` subscription feeds its sink.
pub const SINK_SUBSCRIBER: &str = "webhook";

/// Where a webhook sends its events.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sink {
    pub url: String,
    pub secret: Option<String>,
    pub mode: SinkMode,
    pub handshake: bool,
    /// Further request headers, by their lower-case names. The values are as secret as `secret`.
    pub headers: BTreeMap<String, String>,
    /// The receiver has said that it is gone, or the owner was revoked. Giving the sink again ends that.
    pub suspended: bool,
    /// The token that gave it.
    #[serde(with = "crate::codec::since_2")]
    pub owner: Option<TokenId>,
    #[serde(with = "crate::codec::since_2")]
    pub revoked: bool,
    /// Rises when it is given again while it fails, which makes its sender start afresh.
    #[serde(with = "crate::codec::since_2")]
    pub generation: u64,
    /// It is suspended because a link brought it, and was not told its secrets.
    #[serde(with = "crate::codec::since_2")]
    pub lacks_secrets: bool,
}

impl std::fmt::Debug for Sink {
    /// Leaves the secret out, so that it cannot reach a log.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sink").field("url", &self.url).field("mode", &self.mode).finish_non_exhaustive()
    }
}

/// A subscription's settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub mode: Mode,
    pub start: Start,
    /// A JSON list, as it was given.
    pub filters: String,
    pub ordered: bool,
    pub ack_timeout_ms: u64,
    pub max_attempts: u32,
    /// The waits after the first, second, ... failed attempt. The last repeats.
    pub backoff_ms: Vec<u64>,
    pub max_in_flight: u32,
    pub subscriber_idle_ms: u64,
    pub sink: Option<Sink>,
}

/// The filter list that lets everything through.
pub const NO_FILTERS: &str = "[]";

impl Default for Config {
    fn default() -> Config {
        Config {
            mode: Mode::default(),
            start: Start::default(),
            filters: NO_FILTERS.to_owned(),
            ordered: false,
            ack_timeout_ms: 30_000,
            max_attempts: 6,
            backoff_ms: vec![1_000, 2_000, 4_000, 8_000, 16_000],
            max_in_flight: 65_536,
            subscriber_idle_ms: 7 * 24 * 60 * 60 * 1_000,
            sink: None,
        }
    }
}

/// A change of settings; `None` keeps a value. It is merged in the log's order, so racing updates lose no field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigChange {
    pub mode: Option<Mode>,
    pub start: Option<Start>,
    pub filters: Option<String>,
    pub ordered: Option<bool>,
    pub ack_timeout_ms: Option<u64>,
    pub max_attempts: Option<u32>,
    pub backoff_ms: Option<Vec<u64>>,
    pub max_in_flight: Option<u32>,
    pub subscriber_idle_ms: Option<u64>,
    pub sink: Option<Option<Sink>>,
}

impl From<Config> for ConfigChange {
    /// One that gives every setting.
    fn from(config: Config) -> ConfigChange {
        ConfigChange {
            mode: Some(config.mode),
            start: Some(config.start),
            filters: Some(config.filters),
            ordered: Some(config.ordered),
            ack_timeout_ms: Some(config.ack_timeout_ms),
            max_attempts: Some(config.max_attempts),
            backoff_ms: Some(config.backoff_ms),
            max_in_flight: Some(config.max_in_flight),
            subscriber_idle_ms: Some(config.subscriber_idle_ms),
            sink: Some(config.sink),
        }
    }
}

impl Config {
    /// These settings with `change` made.
    pub fn with(self, change: ConfigChange) -> Config {
        Config {
            mode: change.mode.unwrap_or(self.mode),
            start: change.start.unwrap_or(self.start),
            filters: change.filters.unwrap_or(self.filters),
            ordered: change.ordered.unwrap_or(self.ordered),
            ack_timeout_ms: change.ack_timeout_ms.unwrap_or(self.ack_timeout_ms),
            max_attempts: change.max_attempts.unwrap_or(self.max_attempts),
            backoff_ms: change.backoff_ms.unwrap_or(self.backoff_ms),
            max_in_flight: change.max_in_flight.unwrap_or(self.max_in_flight),
            subscriber_idle_ms: change.subscriber_idle_ms.unwrap_or(self.subscriber_idle_ms),
            sink: change.sink.unwrap_or(self.sink),
        }
    }
}
