//! Bodies that no Rust type is serialised for: those that are written around an event's own bytes, and those that
//! another specification defines. The types here only describe them.

#![expect(dead_code, reason = "they are never made")]

use schemars::JsonSchema;
use serde_json::{Map, Value};
use weirline_broker::Unreadable;
use weirline_broker::delivery::GapView;
use weirline_record::{Event, Offset, PartitionId};

#[derive(JsonSchema)]
pub(crate) struct Status {
    #[schemars(extend("enum" = ["ok", "ready"]))]
    status: String,
}

#[derive(JsonSchema)]
pub(crate) struct PublishAnswer {
    /// One for each event, in order.
    results: Vec<crate::fault::Published>,
}

#[derive(JsonSchema)]
pub(crate) struct EventPage {
    events: Vec<StoredEvent>,
    /// The `offset` of the next page.
    next_offset: Offset,
    /// The events that the page passes over.
    #[schemars(skip_serializing_if = "Vec::is_empty")]
    unreadable: Vec<Unreadable>,
}

#[derive(JsonSchema)]
struct StoredEvent {
    offset: Offset,
    /// By the clock of the partition's leader.
    #[schemars(extend("format" = "date-time"))]
    stored_at: String,
    event: Event,
}

#[derive(JsonSchema)]
pub(crate) struct KeyEvent {
    event: Event,
    partition: PartitionId,
    offset: Offset,
    /// By the clock of the partition's leader.
    #[schemars(extend("format" = "date-time"))]
    stored_at: String,
}

#[derive(JsonSchema)]
pub(crate) struct PullAnswer {
    deliveries: Vec<Delivery>,
    #[schemars(skip_serializing_if = "Vec::is_empty")]
    gaps: Vec<GapView<'static>>,
}

#[derive(JsonSchema)]
struct Delivery {
    /// Opaque, and never reused.
    delivery_id: String,
    #[schemars(range(min = 1))]
    attempt: u32,
    /// In a subscription over many topics.
    #[schemars(skip_serializing_if = "Option::is_none")]
    topic: Option<String>,
    partition: PartitionId,
    offset: Offset,
    event: Event,
}

/// An OpenAPI 3.1 document.
#[derive(JsonSchema)]
pub(crate) struct OpenApi(Map<String, Value>);

/// An agent card of A2A 1.0. In a PUT, an omitted field takes its default in a new agent, and otherwise keeps its
/// value; `null` takes it back to its default. An agent as a GET gives it stands for its `card`.
#[derive(JsonSchema)]
pub(crate) struct AgentCard(Map<String, Value>);

/// A JSON Schema, by default of draft 2020-12. It can refer only to parts of itself.
#[derive(JsonSchema)]
pub(crate) struct SchemaDocument(Map<String, Value>);

/// A task of A2A 1.0, with its history and artifacts.
#[derive(JsonSchema)]
pub(crate) struct Task(Map<String, Value>);

/// A JSON-RPC 2.0 request or response of A2A 1.0. A streaming method answers with Server-Sent Events, one response each.
#[derive(JsonSchema)]
pub(crate) struct JsonRpc(Map<String, Value>);
