//! The parameters of each method. As in ProtoJSON, a snake_case name is taken too, and an empty string is none.

use serde::Deserialize;
use serde_json::value::RawValue;
use weirline_agents::{Detail, Message, PushConfig, TaskId, TaskQuery, TaskState, protojson};
use weirline_record::time::parse_rfc3339_ms;

use crate::error::{Error, Kind};

const DEFAULT_PAGE_TASKS: usize = 50;
const PAGE_TASKS: usize = 100;

#[derive(Deserialize)]
pub(crate) struct Sending {
    pub message: Message,
    pub configuration: Option<Configuration>,
    pub metadata: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Configuration {
    #[serde(alias = "accepted_output_modes")]
    pub accepted_output_modes: Option<Vec<String>>,
    #[serde(alias = "task_push_notification_config")]
    pub task_push_notification_config: Option<PushConfig>,
    #[serde(default, alias = "history_length", deserialize_with = "protojson::count")]
    pub history_length: Option<usize>,
    #[serde(alias = "return_immediately")]
    pub return_immediately: Option<bool>,
}

/// Of a get, a cancel or a subscribe.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OneTask {
    pub id: TaskId,
    #[serde(default, alias = "history_length", deserialize_with = "protojson::count")]
    pub history_length: Option<usize>,
    pub metadata: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Listing {
    #[serde(alias = "context_id")]
    context_id: Option<String>,
    #[serde(default, deserialize_with = "protojson::optional_state")]
    status: Option<TaskState>,
    #[serde(default, alias = "page_size", deserialize_with = "protojson::count")]
    page_size: Option<usize>,
    #[serde(alias = "page_token")]
    page_token: Option<String>,
    #[serde(default, alias = "history_length", deserialize_with = "protojson::count")]
    history_length: Option<usize>,
    #[serde(alias = "status_timestamp_after")]
    status_timestamp_after: Option<String>,
    #[serde(alias = "include_artifacts")]
    include_artifacts: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OnePush {
    #[serde(alias = "task_id")]
    pub task_id: TaskId,
    pub id: String,
}

/// A task has so few that they are never paged.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AllPushes {
    #[serde(alias = "task_id")]
    pub task_id: TaskId,
}

impl Listing {
    pub(crate) fn into_query(self) -> Result<TaskQuery, Error> {
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let max = self.page_size.unwrap_or(DEFAULT_PAGE_TASKS);
        if !(1..=PAGE_TASKS).contains(&max) {
            return Err(Kind::InvalidParams.because(format!("pageSize must be from 1 to {PAGE_TASKS}")));
        }
        let since_ms = given(self.status_timestamp_after).map_or(Some(0), |time| parse_rfc3339_ms(&time));
        Ok(TaskQuery {
            context_id: given(self.context_id),
            state: self.status,
            since_ms: since_ms
                .ok_or_else(|| Kind::InvalidParams.because("statusTimestampAfter must be an RFC 3339 time"))?,
            after: given(self.page_token),
            max,
            detail: Detail { history: self.history_length, artifacts: self.include_artifacts.unwrap_or(false) },
        })
    }
}
