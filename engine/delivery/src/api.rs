//! The requests and answers of subscriptions, seeks and dead letters, in the JSON shapes of the HTTP API.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use weirline_control::delivery::Config;
pub use weirline_control::delivery::{Mode, Sink, SinkError, SinkHealth, SinkMode, SinkState};
use weirline_core::Problem;
use weirline_record::{Epoch, Event, NodeId, Offset, PartitionId};

use crate::bounds::{BACKOFF_STEPS, LONGEST_WAIT_MS, MOST_ATTEMPTS, SETTLE_RANGES};
use crate::filter_schema::FilterSchema;

/// Creates or updates a subscription. An omitted field takes its default, or keeps its value.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubscriptionRequest {
    /// `load_balance` by default. It cannot change.
    #[schemars(extend("x-fixed" = true))]
    pub mode: Option<Mode>,
    /// `earliest`, `latest` or an RFC 3339 time. `earliest` by default.
    pub start: Option<String>,
    /// Every one must match.
    #[schemars(with = "Option<Vec<FilterSchema>>")]
    pub filters: Option<Box<RawValue>>,
    /// While an event is open, later ones with its `partitionkey` wait.
    pub ordered: Option<bool>,
    /// 30000 by default.
    #[schemars(range(min = 1, max = LONGEST_WAIT_MS))]
    pub ack_timeout_ms: Option<u64>,
    /// After these an event is a dead letter. 6 by default.
    #[schemars(range(min = 1, max = MOST_ATTEMPTS))]
    pub max_attempts: Option<u32>,
    /// The waits between attempts; the last repeats.
    #[schemars(length(max = BACKOFF_STEPS), inner(range(max = LONGEST_WAIT_MS)))]
    pub backoff_ms: Option<Vec<u64>>,
    /// The most open deliveries.
    #[schemars(range(min = 1))]
    pub max_in_flight: Option<u32>,
    /// An idle subscriber is removed after this. 7 days by default.
    #[schemars(range(min = 1))]
    pub subscriber_idle_ms: Option<u64>,
    /// Makes it a webhook. It replaces the sink, and ends its suspension; `null` removes it.
    #[serde(default, deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub sink: Option<Option<SinkRequest>>,
    /// Only for `/v1/subscriptions`: a topic's name, in which each `*` stands for any run of characters. It cannot change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^[A-Za-z0-9*][A-Za-z0-9._*-]{0,199}$"), extend("x-fixed" = true))]
    pub topics: Option<String>,
}

impl SubscriptionRequest {
    /// What a new subscription gets for each field that is omitted.
    pub fn defaults() -> SubscriptionRequest {
        let config = Config::default();
        SubscriptionRequest {
            mode: Some(config.mode),
            start: Some(crate::views::start_text(config.start)),
            filters: RawValue::from_string(config.filters).ok(),
            ordered: Some(config.ordered),
            ack_timeout_ms: Some(config.ack_timeout_ms),
            max_attempts: Some(config.max_attempts),
            backoff_ms: Some(config.backoff_ms),
            max_in_flight: Some(config.max_in_flight),
            subscriber_idle_ms: Some(config.subscriber_idle_ms),
            sink: Some(None),
            topics: None,
        }
    }
}

/// Tells a `null` from an omitted field.
pub fn given<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// Replaces the sink, and ends its suspension. What cannot be read back is kept if it is omitted: the secret always,
/// and the headers for the same origin. `null` removes either.
#[derive(Clone, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SinkRequest {
    pub url: String,
    /// Signs each request. It is never shown. If omitted it is kept; `null` removes it.
    #[serde(default, deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    #[schemars(extend("writeOnly" = true))]
    pub secret: Option<Option<String>>,
    pub mode: Option<SinkMode>,
    /// Asks the receiver for its consent, with OPTIONS.
    pub handshake: Option<bool>,
    /// Sent with each request. Their values are never shown. If omitted they are kept for a URL of the same origin, and
    /// dropped for another.
    #[serde(default, deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub headers: Option<Option<SinkHeaders>>,
    /// As a GET shows it. A sink that comes back unchanged with this is left as it is, so a suspension goes on.
    pub suspended: Option<bool>,
}

#[derive(Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
pub enum SinkHeaders {
    Values(BTreeMap<String, String>),
    /// Those of the sink's present headers to keep, as a GET shows them.
    Names(Vec<String>),
}

impl std::fmt::Debug for SinkRequest {
    /// Leaves the secret out, so that it cannot reach a log.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SinkRequest").field("url", &self.url).finish_non_exhaustive()
    }
}

/// A sink as it is shown: without its secret.
#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Sink")]
pub struct SinkView {
    /// Only its origin, for a caller who may not change the subscription.
    pub url: String,
    pub mode: SinkMode,
    pub handshake: bool,
    pub signed: bool,
    /// The names of its further headers.
    pub headers: Vec<String>,
    /// Give the sink again to resume.
    pub suspended: bool,
    pub suspended_because: Option<Suspension>,
    /// The id of the token that gave it.
    pub owner: Option<String>,
    pub state: SinkState,
    /// Why a request last failed.
    pub last_error: Option<String>,
    /// When, in RFC 3339, to within a minute.
    pub last_error_at: Option<String>,
    /// The end of the receiver's `Retry-After`.
    pub retry_at: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Suspension {
    /// The receiver answered 410.
    Gone,
    TokenRevoked,
    /// A link brought it, and the link's token was not told its secret, headers or URL.
    SecretsMissing,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Subscription")]
pub struct SubscriptionView {
    pub name: String,
    /// Its topic, or the pattern of its topics.
    pub topic: String,
    /// The pattern, if it is over many topics.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topics: Option<String>,
    /// The topics that the pattern matches now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub matched_topics: Option<Vec<String>>,
    /// The link that moves its cursors: one here that mirrors them, or another cluster's that it keeps events for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link: Option<String>,
    pub mode: Mode,
    pub topology: String,
    pub start: String,
    #[schemars(with = "Vec<FilterSchema>")]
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Cursor")]
pub struct CursorView {
    pub subscriber: Option<String>,
    /// In a subscription over many topics.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,

    pub partition: PartitionId,
    /// Every event below it is settled.
    pub offset: Offset,
    pub end_offset: Option<Offset>,
    pub lag: Option<u64>,
    pub epoch: Epoch,
    /// The node with the lease.
    pub holder: Option<NodeId>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubscriberRequest {
    /// For `multicast` only.
    #[schemars(with = "Option<Vec<FilterSchema>>")]
    pub filters: Option<Box<RawValue>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Subscriber")]
pub struct SubscriberView {
    pub id: String,
    #[schemars(with = "Vec<FilterSchema>")]
    pub filters: Box<RawValue>,
    /// The node that it is attached to now.
    pub node: Option<NodeId>,
    /// It has been idle past `subscriber_idle_ms`, and holds no events back from retention.
    pub dormant: bool,
    pub lag: Option<u64>,
    pub cursors: Vec<CursorView>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PullRequest {
    /// Needed by `broadcast` and `multicast`. A first pull creates it.
    pub subscriber: Option<String>,
    /// 100 by default. More than 10000 acts as 10000.
    #[schemars(range(min = 1))]
    pub max: Option<u32>,
    /// How long to wait for the first event. 0 by default; more than 300000 acts as 300000.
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
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SettleRequest {
    #[schemars(length(max = SETTLE_RANGES))]
    pub delivery_ids: Vec<String>,
    /// For a nack: replaces the backoff. For a release: the wait, which is otherwise none.
    #[schemars(range(max = LONGEST_WAIT_MS))]
    pub delay_ms: Option<u64>,
    /// For a nack: kept if the event becomes a dead letter.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SettleStatus {
    /// Of the current epoch, and durable.
    Ok,
    /// Of an older epoch. Nothing changed.
    Stale,
    /// Not a delivery of this subscription.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct SettleResult {
    pub delivery_id: String,
    pub status: SettleStatus,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct SettleAnswer {
    pub results: Vec<SettleResult>,
}

/// Has either `to` or `offsets`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SeekRequest {
    /// `earliest`, `latest` or an RFC 3339 time.
    pub to: Option<String>,
    /// An offset for each partition to move.
    pub offsets: Option<BTreeMap<PartitionId, Offset>>,
    /// Moves this subscriber alone.
    pub subscriber: Option<String>,
    /// Moves the cursors in this topic alone. With many topics, `offsets` needs it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct SeekAnswer {
    pub cursors: Vec<CursorView>,
}

/// One page of dead letters; the fields of the query string.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DeadLetterQuery {
    pub subscriber: Option<String>,
    /// Only those whose event has this `id`.
    pub event_id: Option<String>,
    /// Only those with this text in the reason, an attribute or the data, in either case.
    pub search: Option<String>,
    /// Only those with this headline of a reason.
    pub reason: Option<String>,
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
    Oldest,
}

impl FromStr for DeadLetterOrder {
    type Err = Problem;

    fn from_str(text: &str) -> Result<DeadLetterOrder, Problem> {
        match text {
            "offset" => Ok(DeadLetterOrder::Offset),
            "newest" => Ok(DeadLetterOrder::Newest),
            "oldest" => Ok(DeadLetterOrder::Oldest),
            _ => Err(Problem::invalid("order must be \"offset\", \"newest\" or \"oldest\"")),
        }
    }
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct DeadLetter {
    /// Rises with each dead letter of the subscription. An event that fails again after a replay gets a new one.
    pub sequence: u64,
    /// In a subscription over many topics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,

    pub partition: PartitionId,
    pub offset: Offset,
    pub attempts: u32,
    pub reason: String,
    pub subscriber: Option<String>,
    /// When it became a dead letter, in RFC 3339.
    #[schemars(extend("format" = "date-time"))]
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

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct DeadLetterPage {
    pub dead_letters: Vec<DeadLetter>,
    /// Present while there may be more. A search that has read its share ends the page early, even with none found.
    pub next: Option<String>,
}

/// The newest dead letters, grouped by the headlines of their reasons.
#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct DeadLetterReasons {
    /// All dead letters of the subscription, or of the subscriber.
    pub total: u64,
    /// The newest so many were read: those from `from_sequence` up to, but not including, `until_sequence`.
    pub read: u64,
    pub from_sequence: u64,
    pub until_sequence: u64,
    /// Those among them that match the search.
    pub matched: u64,
    /// The 50 commonest among those.
    pub reasons: Vec<ReasonCount>,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct ReasonCount {
    /// The headline: the first line of the reason, or the last of a Python traceback.
    pub reason: String,
    pub count: u64,
    #[schemars(extend("format" = "date-time"))]
    pub last_time: String,
}

/// Which dead letters to replay or purge: those that match every field given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeadLetterSelection {
    pub subscriber: Option<String>,
    /// With many topics, `partition` and `offsets` need it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    pub partition: Option<PartitionId>,
    pub offsets: Option<Vec<Offset>>,
    /// Text in the reason, an attribute or the data, in either case.
    pub search: Option<String>,
    /// The headline of the reason.
    pub reason: Option<String>,
    /// The least `sequence`.
    pub from_sequence: Option<u64>,
    /// Only those with a lower `sequence`, which leaves out any that came after a look.
    pub until_sequence: Option<u64>,
    /// If more than so many match, none is taken, and the answer is 409.
    pub at_most: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct ReplayAnswer {
    pub replayed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct PurgeAnswer {
    pub purged: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConsumerKind {
    /// Over QUIC, or Server-Sent Events.
    Stream,
    /// All who pull from one host with one credential.
    Pull,
    /// The node's own sender to the sink.
    Webhook,
}
