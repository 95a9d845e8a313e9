//! The requests and answers of replays, in the JSON shapes of the HTTP API.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use weirline_control::delivery::{Replay, ReplayStage, Subscription};
use weirline_record::time::format_rfc3339;

use crate::filter_schema::FilterSchema;
use crate::views::{json, start_text};

/// Delivers the events that were stored from one time up to another again. No cursor moves.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReplayRequest {
    /// `earliest` or an RFC 3339 time, by the broker's clock.
    pub from: String,
    /// The same or `latest`, which is the default. Events from this time on are left out, as are those yet to come.
    pub to: Option<String>,
    /// Every one must match, and so must the subscription's.
    #[schemars(with = "Option<Vec<FilterSchema>>")]
    pub filters: Option<Box<RawValue>>,
    /// Only for this subscriber.
    pub subscriber: Option<String>,
    /// Only from this topic, in a subscription over many.
    pub topic: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReplayState {
    Running,
    Done,
    Cancelled,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Replay")]
pub struct ReplayView {
    pub id: u64,
    pub state: ReplayState,
    pub from: String,
    pub to: String,
    #[schemars(with = "Vec<FilterSchema>")]
    pub filters: Box<RawValue>,
    pub subscriber: Option<String>,
    pub topic: Option<String>,
    /// The events that were stored in the range, before any filter, summed over the subscribers.
    pub events: u64,
    /// Those of them that are neither settled nor passed over.
    pub remaining: u64,
    #[schemars(extend("format" = "date-time"))]
    pub created_at: String,
}

impl ReplayView {
    /// `unsettled` is what the cursor groups say, if they were asked.
    pub(super) fn of(subscription: &Subscription, replay: &Replay, unsettled: Option<u64>) -> ReplayView {
        let (state, remaining) = match (replay.stage, unsettled.unwrap_or(replay.events)) {
            (ReplayStage::Cancelling | ReplayStage::Cancelled, _) => (ReplayState::Cancelled, replay.unsettled),
            (ReplayStage::Done, _) | (_, 0) => (ReplayState::Done, 0),
            (_, remaining) => (ReplayState::Running, remaining),
        };
        let plan = &replay.plan;
        ReplayView {
            id: replay.id,
            state,
            from: start_text(plan.from),
            to: start_text(plan.to),
            filters: json(&plan.filters),
            subscriber: plan.subscriber.and_then(|id| subscription.subscribers.get(&id)?.name.clone()),
            topic: plan.topic.clone(),
            events: replay.events,
            remaining,
            created_at: format_rfc3339(plan.created_ms),
        }
    }
}
