//! A2A's messages, artifacts and tasks in their JSON form. As in ProtoJSON, a field is also read under its snake_case
//! name, and an unknown one is ignored. `data` and `metadata` keep their text.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use weirline_broker::delivery::given;

use super::{TaskId, TaskState, protojson};

/// The longest id of a task, context or message.
pub(super) const ID_BYTES: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Part {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// Base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raw: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub data: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filename: Option<String>,
    #[serde(alias = "media_type", skip_serializing_if = "Option::is_none")]
    pub media_type: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    #[serde(rename = "ROLE_USER")]
    User,
    #[serde(rename = "ROLE_AGENT")]
    Agent,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Message {
    #[serde(alias = "message_id", deserialize_with = "protojson::or_default")]
    pub message_id: String,
    #[serde(alias = "context_id", skip_serializing_if = "Option::is_none")]
    pub context_id: Option<String>,
    #[serde(alias = "task_id", skip_serializing_if = "Option::is_none")]
    pub task_id: Option<String>,
    #[serde(deserialize_with = "protojson::role")]
    pub role: Option<Role>,
    #[serde(deserialize_with = "protojson::parts")]
    pub parts: Vec<Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extensions: Option<Vec<String>>,
    #[serde(alias = "reference_task_ids", skip_serializing_if = "Option::is_none")]
    pub reference_task_ids: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Artifact {
    #[serde(alias = "artifact_id", deserialize_with = "protojson::or_default")]
    pub artifact_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    #[serde(deserialize_with = "protojson::parts")]
    pub parts: Vec<Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extensions: Option<Vec<String>>,
}

/// What a client sends, and a worker is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Input {
    pub message: Message,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub accepted_output_modes: Vec<String>,
    /// The URIs of the extensions that the client asks for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extensions: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Box<RawValue>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Status {
    pub state: TaskState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Message>,
    pub timestamp: String,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    pub id: TaskId,
    pub context_id: String,
    pub status: Status,
    /// `None` if they were not asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub artifacts: Option<Vec<Artifact>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Message>,
}

/// An item of a stream, the body of a push notification, or the answer to a message.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Update {
    Task(Task),
    Message(Message),
    StatusUpdate {
        task_id: TaskId,
        context_id: String,
        status: Status,
        #[serde(skip_serializing_if = "Option::is_none")]
        metadata: Option<Box<RawValue>>,
    },
    ArtifactUpdate {
        task_id: TaskId,
        context_id: String,
        artifact: Artifact,
        append: bool,
        last_chunk: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        metadata: Option<Box<RawValue>>,
    },
}

/// An id becomes an event's attribute, which cannot hold control characters.
pub(super) fn check_id(field: &str, id: &str) -> Result<(), String> {
    if id.is_empty() || id.len() > ID_BYTES || id.contains(char::is_control) {
        return Err(format!("{field} must be 1 to {ID_BYTES} bytes, without control characters"));
    }
    Ok(())
}

pub(super) fn check_metadata(field: &str, metadata: Option<&RawValue>) -> Result<(), String> {
    match metadata {
        Some(metadata) if !metadata.get().starts_with('{') => Err(format!("{field} must be an object")),
        _ => Ok(()),
    }
}

/// ProtoJSON takes either alphabet, with or without padding.
fn is_base64(text: &str) -> bool {
    let digits = text.trim_end_matches('=');
    digits.len() % 4 != 1 && digits.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/-_".contains(&byte))
}

fn check_parts(owner: &str, parts: &[Part]) -> Result<(), String> {
    if parts.is_empty() {
        return Err(format!("{owner}.parts must have at least one part"));
    }
    for (index, part) in parts.iter().enumerate() {
        let given = [part.text.is_some(), part.raw.is_some(), part.url.is_some(), part.data.is_some()];
        let checked = match &part.raw {
            _ if given.into_iter().filter(|&given| given).count() != 1 => {
                Err("it must have exactly one of text, raw, url and data".to_owned())
            }
            Some(raw) if !is_base64(raw) => Err("raw must be base64".to_owned()),
            _ => check_metadata("metadata", part.metadata.as_deref()),
        };
        checked.map_err(|cause| format!("{owner}.parts[{index}]: {cause}"))?;
    }
    Ok(())
}

impl Message {
    pub(super) fn of_text(text: String) -> Message {
        Message { parts: vec![Part { text: Some(text), ..Part::default() }], ..Message::default() }
    }

    /// Checks the content. A worker may leave the rest out.
    pub(super) fn check(&self) -> Result<(), String> {
        check_parts("message", &self.parts)?;
        check_metadata("message.metadata", self.metadata.as_deref())
    }
}

impl Artifact {
    pub(super) fn check(&self) -> Result<(), String> {
        check_id("artifact.artifactId", &self.artifact_id)?;
        check_parts("artifact", &self.parts)?;
        check_metadata("artifact.metadata", self.metadata.as_deref())
    }
}

impl Input {
    pub(super) fn check(&self) -> Result<(), String> {
        check_id("message.messageId", &self.message.message_id)?;
        self.message.role.ok_or("message.role must be given")?;
        self.message.check()?;
        check_metadata("metadata", self.metadata.as_deref())
    }
}
