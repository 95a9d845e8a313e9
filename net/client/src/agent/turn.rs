//! One message of a task, and the reports that answer it. Parts and messages are A2A's JSON.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use weirline_record::{Data, EventBuilder};

use super::Shared;
use crate::{Code, Delivery, Error, PublishError};

/// How a turn ends. The text is the agent's message to the client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Completed,
    /// Completes the task. If the agent has reported nothing else, a client that waits gets the message and no task.
    Reply(String),
    InputRequired(String),
    AuthRequired(String),
    /// For good, without a retry.
    Failed(String),
    Rejected(String),
}

/// A part that holds text.
pub fn text_part(text: &str) -> Value {
    json!({"text": text})
}

pub(super) fn path_segment(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    text.bytes().map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

/// Publishes for one run: one delivery of one message.
pub(super) struct Reporter {
    shared: Arc<Shared>,
    delivery: Delivery,
    run: String,
}

impl Reporter {
    pub(super) fn new(shared: Arc<Shared>, delivery: Delivery) -> Reporter {
        Reporter { shared, delivery, run: random_id() }
    }

    fn message_id(&self) -> &str {
        self.delivery.raw().id()
    }

    fn attribute(&self, name: &str) -> &str {
        self.delivery.raw().text(name).unwrap_or_default()
    }

    /// GETs the task's resource, or one below it.
    async fn ask<T: DeserializeOwned>(&self, below: &str) -> Result<T, Error> {
        let Shared { cluster, name, .. } = &*self.shared;
        let path = format!("/v1/agents/{name}/tasks/{}{below}", path_segment(self.attribute("partitionkey")));
        cluster.patiently(|| cluster.get(&path)).await
    }

    pub(super) async fn is_wanted(&self) -> Result<bool, Error> {
        #[derive(Deserialize)]
        struct Record {
            turn: Option<String>,
        }
        match self.ask::<Record>("").await {
            Ok(record) => Ok(record.turn.as_deref() == Some(self.message_id())),
            Err(error) if error.code() == Some(Code::NotFound) => Ok(false),
            Err(error) => Err(error),
        }
    }

    async fn report(&self, event_type: &str, data: Value) -> Result<(), PublishError> {
        let Shared { producer, name, .. } = &*self.shared;
        let (id, source, data) = (random_id(), format!("/agents/{name}"), data.to_string());
        let mut builder = EventBuilder::new(&id, &source, event_type)
            .attribute("causationid", self.message_id())
            .attribute("runid", &self.run)
            .attribute("datacontenttype", "application/json");
        for (name, value) in self.delivery.raw().attributes() {
            if ["partitionkey", "correlationid", "traceparent", "tracestate"].contains(&name) {
                builder = builder.attribute(name, value);
            }
        }
        let event = builder.data(Data::Json(data.as_bytes())).build(&producer.limits());
        let event = event.map_err(|error| PublishError::Rejected(Error::InvalidEvent(error.to_string())))?;
        producer.send_raw(event.view()).await?.await.map(drop)
    }

    async fn status(&self, state: &str, text: Option<&str>) -> Result<(), PublishError> {
        let message = text.map(|text| json!({"parts": [text_part(text)]}));
        self.report("a2a.status", json!({"state": state, "message": message})).await
    }

    pub(super) async fn end(&self, ending: Ending) -> Result<(), PublishError> {
        let (state, text) = match ending {
            Ending::Reply(text) => return self.report("a2a.reply", json!({"parts": [text_part(&text)]})).await,
            Ending::Completed => ("TASK_STATE_COMPLETED", None),
            Ending::InputRequired(text) => ("TASK_STATE_INPUT_REQUIRED", Some(text)),
            Ending::AuthRequired(text) => ("TASK_STATE_AUTH_REQUIRED", Some(text)),
            Ending::Failed(text) => ("TASK_STATE_FAILED", Some(text)),
            Ending::Rejected(text) => ("TASK_STATE_REJECTED", Some(text)),
        };
        self.status(state, text.as_deref()).await
    }
}

fn random_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

/// A client's message, and the means to answer it. Each report is durable when its call returns.
#[derive(Clone)]
pub struct Turn {
    reporter: Arc<Reporter>,
    input: Value,
}

impl Turn {
    pub(super) fn new(reporter: Arc<Reporter>) -> Result<Turn, String> {
        let input = serde_json::from_slice(reporter.delivery.raw().data().bytes());
        Ok(Turn { input: input.map_err(|error| format!("the message cannot be read: {error}"))?, reporter })
    }

    pub fn task_id(&self) -> &str {
        self.reporter.attribute("partitionkey")
    }

    pub fn context_id(&self) -> &str {
        self.reporter.attribute("correlationid")
    }

    /// Who sent the message. Clients choose context ids, so keep what you remember of a context under this too.
    pub fn principal(&self) -> &str {
        self.reporter.attribute("principal")
    }

    /// The event, and its attempt.
    pub fn delivery(&self) -> &Delivery {
        &self.reporter.delivery
    }

    /// The `message`, with the client's `metadata`, `acceptedOutputModes` and `extensions` if it gave any.
    pub fn input(&self) -> &Value {
        &self.input
    }

    /// The text parts of the message, a line each.
    pub fn text(&self) -> String {
        let parts = self.input["message"]["parts"].as_array().into_iter().flatten();
        parts.filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n")
    }

    /// Fetches the task with its `history` and `artifacts`, whichever workers had its earlier turns.
    pub async fn task(&self) -> Result<Value, Error> {
        self.reporter.ask("/content").await
    }

    /// Says that work is under way.
    pub async fn working(&self, text: Option<&str>) -> Result<(), PublishError> {
        self.reporter.status("TASK_STATE_WORKING", text).await
    }

    /// Adds a whole artifact, in place of any with this id.
    pub async fn artifact(&self, id: &str, parts: Vec<Value>) -> Result<(), PublishError> {
        self.chunk(id, parts, false, true).await
    }

    /// Begins an artifact, or with `append` adds to it.
    pub async fn chunk(&self, id: &str, parts: Vec<Value>, append: bool, last: bool) -> Result<(), PublishError> {
        self.raw_chunk(json!({"artifactId": id, "parts": parts}), append, last).await
    }

    /// As [`Turn::chunk`], for an artifact in A2A's JSON, which may also have a `name`, a `description` and `metadata`.
    pub async fn raw_chunk(&self, artifact: Value, append: bool, last: bool) -> Result<(), PublishError> {
        self.reporter.report("a2a.artifact", json!({"artifact": artifact, "append": append, "lastChunk": last})).await
    }
}
