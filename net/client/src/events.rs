//! Calls about single events, over HTTP: finding stored ones, and listing and cancelling scheduled ones.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use weirline_record::{Event, Limits, Offset, PartitionId, json};
use weirline_wire::Code;

use crate::cluster::Cluster;
use crate::{Error, admin};

/// How the refusal of a cancellation begins, unless it is the topic that is missing.
const NOT_SCHEDULED: &str = "nothing is scheduled";

/// The stored events that have one `id`.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct FoundEvents {
    /// The earliest first.
    pub events: Vec<FoundEvent>,
    /// There are more than one answer holds.
    pub truncated: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct FoundEvent {
    pub partition: PartitionId,
    pub offset: Offset,
    #[serde(deserialize_with = "event")]
    pub event: Event,
}

/// Some of a topic's scheduled events.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct ScheduledPage {
    /// The earliest first.
    pub events: Vec<ScheduledEvent>,
    /// All that wait, on any page.
    pub count: u64,
    /// The `after` of the next page, if there is one.
    pub next: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct ScheduledEvent {
    /// In UTC.
    pub deliver_after: String,
    #[serde(deserialize_with = "event")]
    pub event: Event,
}

fn event<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Event, D::Error> {
    let text = Box::<RawValue>::deserialize(deserializer)?;
    json::parse_event(text.get().as_bytes(), &Limits::FORMAT).map_err(serde::de::Error::custom)
}

/// The node takes an empty value for an absent one.
fn path(topic: &str, route: &str, query: &[(&str, &str)]) -> Result<String, Error> {
    let pair = |(name, value): &(&str, &str)| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
    Ok(format!("{}/{route}?{}", admin::topic_path(topic)?, Vec::from_iter(query.iter().map(pair)).join("&")))
}

pub(crate) async fn find(cluster: &Cluster, topic: &str, id: &str, source: Option<&str>) -> Result<FoundEvents, Error> {
    let path = path(topic, "events", &[("id", id), ("source", source.unwrap_or_default())])?;
    admin::get(cluster, &path).await
}

pub(crate) async fn scheduled(cluster: &Cluster, topic: &str, after: Option<&str>) -> Result<ScheduledPage, Error> {
    let path = path(topic, "scheduled", &[("after", after.unwrap_or_default())])?;
    admin::get(cluster, &path).await
}

pub(crate) async fn cancel(cluster: &Cluster, topic: &str, source: &str, id: &str) -> Result<bool, Error> {
    let path = path(topic, "scheduled", &[("source", source), ("id", id)])?;
    match admin::delete_existing(cluster, &path).await {
        Ok(()) => Ok(true),
        Err(Error::Server(it)) if it.code == Code::NotFound && it.detail.starts_with(NOT_SCHEDULED) => Ok(false),
        Err(error) => Err(error),
    }
}
