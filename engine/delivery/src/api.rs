//! The requests and answers of subscriptions, seeks and dead letters, in the JSON shapes of the HTTP API.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
pub use weirline_control::delivery::{Mode, Sink, SinkError, SinkHealth, SinkMode, SinkState};
use weirline_core::Problem;
use weirline_record::{Epoch, Event, NodeId, Offset, PartitionId};

/// Creates or updates a subscription. An omitted field takes its default, or keeps its value.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SubscriptionRequest {
    pub mode: Option<Mode>,
    /// `earliest`, `latest` or an RFC 3339 time.
    pub start: Option<String>,
    pub filters: Option<Box<RawValue>>,
    pub ordered: Option<bool>,
    pub ack_timeout_ms: Option<u64>,
    pub max_attempts: Option<u32>,
    pub backoff_ms: Option<Vec<u64>>,
    pub max_in_flight: Option<u32>,
    pub subscriber_idle_ms: Option<u64>,
    /// `null` removes the sink.
    #[serde(default, deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub sink: Option<Option<SinkRequest>>,
}

/// Tells a `null` from an omitted field.
pub fn given<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// Replaces the sink, and ends its suspension. What cannot be read back is kept if it is omitted: the secret always,
/// and the headers for the same origin. `null` removes either.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SinkRequest {
    pub url: String,
    #[serde(default, deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub secret: Option<Option<String>>,
    pub mode: Option<SinkMode>,
    pub handshake: Option<bool>,
    #[serde(default, deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub headers: Option<Option<BTreeMap<String, String>>>,
}

impl std::fmt::Debug for SinkRequest {
    /// Leaves the secret out, so that it cannot reach a log.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SinkRequest").field("url", &self.url).finish_non_exhaustive()
    }
}

/// A sink as it is shown: without its secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SinkView {
    pub url: String,
    pub mode: SinkMode,
    pub handshake: bool,
    pub signed: bool,
    /// The names of its further headers.
    pub headers: Vec<String>,
    pub suspended: bool,
    pub suspended_because: Option<Suspension>,
    /// The id of the token that gave it.
    pub owner: Option<String>,
    pub state: SinkState,
    pub last_error: Option<String>,
    pub last_error_at: Option<String>,
    /// The end of the receiver's `Retry-After`.
    pub retry_at: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Suspension {
    /// The receiver answered 410.
    Gone,
    TokenRevoked,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubscriptionView {
    pub name: String,
    pub topic: String,
    pub mode: Mode,
    pub topology: String,
    pub start: String,
    pub filters: Box<RawValue>,
    pub ordered: bool,
    pub ack_timeout_ms: u64,
    pub max_attempts: u32,
    pub backoff_ms: Vec<u64>,
    pub max_in_flight: u32,
    pub subscriber_idle_ms: u64,
    pub sink: Option<SinkView>,
    pub subscribers: usize,
    /// Stored events that are not settled, summed over the cursors. `null` while a partition's end is unknown.
    pub lag: Option<u64>,
    pub dead_letters: u64,
    /// Events that have used up their attempts, and whose dead letters are not written yet.
    pub exhausted: u64,
    /// Events settled because their `expirytime` had passed.
    pub expired: u64,
    /// Events that retention dropped before they were settled.
    pub dropped: u64,
    /// Unsettled events that were open when a consumer was lost or fell silent.
    pub suspects: u64,
    /// Events passed over because a filter raised an error on them.
    pub filter_errors: u64,
    pub last_filter_error: Option<String>,
    pub cursors: Vec<CursorView>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CursorView {
    pub subscriber: Option<String>,
    pub partition: PartitionId,
    /// Every event below it is settled.
    pub offset: Offset,
    pub end_offset: Option<Offset>,
    pub lag: Option<u64>,
    pub epoch: Epoch,
    /// The node with the lease.
    pub holder: Option<NodeId>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SubscriberRequest {
    pub filters: Option<Box<RawValue>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubscriberView {
    pub id: String,
    pub filters: Box<RawValue>,
    /// The node that it is attached to now.
    pub node: Option<NodeId>,
    /// It has been idle past `subscriber_idle_ms`, and holds no events back from retention.
    pub dormant: bool,
    pub lag: Option<u64>,
    pub cursors: Vec<CursorView>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PullRequest {
    /// Needed by `broadcast` and `multicast`; ignored by `load_balance`.
    pub subscriber: Option<String>,
    /// The most events to return; 100 by default.
    pub max: Option<u32>,
    /// How long to wait for the first one; 0 by default.
    pub wait_ms: Option<u64>,
}

/// A pull for the partitions that one core leads.
#[derive(Clone, Copy, Debug)]
pub struct LedPull {
    pub max_events: u32,
    pub max_bytes: usize,
    pub wait: std::time::Duration,
    /// Tells the consumers of one host apart.
    pub consumer: u64,
}

/// Where else the client of a stream attaches. It matters only for `load_balance`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reach {
    /// Nowhere, so it is redirected to a holder.
    #[default]
    OneNode,
    /// At every node that leads a partition, so it waits here for leases.
    EveryNode,
    /// At every core that leads a partition, so it is served by the core that it asks.
    EveryCore,
}

#[derive(Clone, Debug, Default)]
pub struct AttachRequest {
    /// Needed by `broadcast` and `multicast`; ignored by `load_balance`.
    pub subscriber: Option<String>,
    pub reach: Reach,
    /// The most deliveries that it may have open. Without this its window follows how fast it settles them.
    pub prefetch: Option<u32>,
}

/// The body of an ack, a nack, an extend or a release. A nack reads `delay_ms` and `reason`, and a release `delay_ms`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SettleRequest {
    pub delivery_ids: Vec<String>,
    pub delay_ms: Option<u64>,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SettleStatus {
    /// Of the current epoch, and durable.
    Ok,
    /// Of an older epoch. Nothing changed.
    Stale,
    /// Not a delivery of this subscription.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SettleResult {
    pub delivery_id: String,
    pub status: SettleStatus,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SettleAnswer {
    pub results: Vec<SettleResult>,
}

/// Has either `to` or `offsets`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SeekRequest {
    /// `earliest`, `latest` or an RFC 3339 time.
    pub to: Option<String>,
    pub offsets: Option<BTreeMap<PartitionId, Offset>>,
    /// Moves this subscriber alone.
    pub subscriber: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SeekAnswer {
    pub cursors: Vec<CursorView>,
}

/// One page of dead letters; the fields of the query string.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DeadLetterQuery {
    pub subscriber: Option<String>,
    /// Only those whose event has this `id`.
    pub event_id: Option<String>,
    #[serde(default)]
    pub order: DeadLetterOrder,
    /// The `next` of the page before.
    pub after: Option<String>,
    /// 100 by default.
    pub max: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeadLetterOrder {
    /// By subscriber, partition and offset.
    #[default]
    Offset,
    Newest,
}

impl FromStr for DeadLetterOrder {
    type Err = Problem;

    fn from_str(text: &str) -> Result<DeadLetterOrder, Problem> {
        match text {
            "offset" => Ok(DeadLetterOrder::Offset),
            "newest" => Ok(DeadLetterOrder::Newest),
            _ => Err(Problem::invalid("order must be \"offset\" or \"newest\"")),
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct DeadLetter {
    pub partition: PartitionId,
    pub offset: Offset,
    pub attempts: u32,
    pub reason: String,
    pub subscriber: Option<String>,
    /// When it became a dead letter, in RFC 3339.
    pub time: String,
    #[serde(serialize_with = "event_as_json")]
    pub event: Event,
}

pub fn event_as_json<S: Serializer>(event: &Event, serializer: S) -> Result<S::Ok, S::Error> {
    use serde::ser::Error;
    let mut json = Vec::new();
    weirline_record::json::write_event_verbatim(event.view(), &mut json);
    serde_json::from_slice::<&RawValue>(&json).map_err(S::Error::custom)?.serialize(serializer)
}

#[derive(Clone, Debug, Serialize)]
pub struct DeadLetterPage {
    pub dead_letters: Vec<DeadLetter>,
    /// Present while there are more.
    pub next: Option<String>,
}

/// Which dead letters to replay or purge: those that match every field given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeadLetterSelection {
    pub subscriber: Option<String>,
    pub partition: Option<PartitionId>,
    pub offsets: Option<Vec<Offset>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplayAnswer {
    pub replayed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PurgeAnswer {
    pub purged: u64,
}
