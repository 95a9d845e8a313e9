//! The events that tasks are made of: their types, their attributes and their data.
//!
//! `partitionkey` is the task, `correlationid` its context, and the `causationid` of a report is the message that it
//! answers. What a client says has a `principal`.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use weirline_broker::{Broker, Problem};
use weirline_control::agents::{Change, Mark, RunId, Step};
use weirline_record::time::format_rfc3339;
use weirline_record::{Data, Event, EventBuilder, EventRef, Offset};
use xxhash_rust::xxh3::xxh3_64;

use super::model::{check_id, check_metadata};
use super::{Artifact, Input, Message, TaskState, protojson};

/// What the workers' subscription lets through.
pub(super) const MESSAGE_PREFIX: &str = "a2a.message.";
pub(super) const FIRST_MESSAGE: &str = "a2a.message.first";
pub(super) const NEXT_MESSAGE: &str = "a2a.message.next";
pub(super) const CANCEL: &str = "a2a.cancel";
pub(super) const ABANDON: &str = "a2a.abandon";
const STATUS: &str = "a2a.status";
const ARTIFACT: &str = "a2a.artifact";
const REPLY: &str = "a2a.reply";

pub(super) const REQUIRED_ATTRIBUTES: [&str; 3] = ["partitionkey", "correlationid", "causationid"];
const PRINCIPAL: &str = "principal";
/// Of the events that the engine itself publishes.
pub(super) const SOURCE: &str = "/a2a";

/// The data of a status, a cancellation or an abandonment.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    #[serde(deserialize_with = "protojson::state")]
    pub state: TaskState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Message>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
pub(super) struct Chunk {
    pub artifact: Artifact,
    pub append: Option<bool>,
    #[serde(rename = "lastChunk", alias = "last_chunk")]
    pub last_chunk: Option<bool>,
    pub metadata: Option<Box<RawValue>>,
}

pub(super) enum Content {
    Input(Input),
    Report(Report),
    Chunk(Chunk),
    Reply(Message),
}

fn parse<T: DeserializeOwned>(event: EventRef<'_>) -> Result<T, String> {
    serde_json::from_slice(event.data().bytes()).map_err(|error| error.to_string())
}

/// An event's data, or what is wrong with it.
pub(super) fn content(event: EventRef<'_>) -> Result<Content, String> {
    match event.event_type() {
        FIRST_MESSAGE | NEXT_MESSAGE => {
            let input: Input = parse(event)?;
            input.check().map(|()| Content::Input(input))
        }
        STATUS | CANCEL | ABANDON => {
            let report: Report = parse(event)?;
            report.message.as_ref().map_or(Ok(()), Message::check)?;
            check_metadata("metadata", report.metadata.as_deref()).map(|()| Content::Report(report))
        }
        ARTIFACT => {
            let chunk: Chunk = parse(event)?;
            chunk.artifact.check()?;
            check_metadata("metadata", chunk.metadata.as_deref()).map(|()| Content::Chunk(chunk))
        }
        REPLY => {
            let message: Message = parse(event)?;
            message.check().map(|()| Content::Reply(message))
        }
        _ => Err(format!("its type must be {STATUS}, {ARTIFACT} or {REPLY}")),
    }
}

/// What the store is told about an event. `None` for one that is about no task.
pub(super) fn step(offset: Offset, event: EventRef<'_>) -> Option<Step> {
    let id = |name| event.text(name).filter(|id| check_id(name, id).is_ok());
    let task = id("partitionkey").filter(|_| event.event_type().starts_with("a2a."))?.into();
    let change = match (event.event_type(), content(event)) {
        (FIRST_MESSAGE, Ok(_)) => Change::Submit {
            context: id("correlationid")?.into(),
            turn: id("id")?.into(),
            principal: event.text(PRINCIPAL).map(Into::into),
        },
        (NEXT_MESSAGE, Ok(_)) => Change::Continue { turn: id("id")?.into() },
        (FIRST_MESSAGE | NEXT_MESSAGE, Err(_)) => return None,
        (CANCEL, _) => Change::Cancel,
        (ABANDON, _) => Change::Abandon { turn: id("causationid")?.into() },
        (_, content) => {
            let mark = match content {
                Ok(Content::Report(report)) => Mark::Status(report.state),
                Ok(Content::Chunk(_)) => Mark::Artifact,
                Ok(Content::Reply(_)) => Mark::Reply,
                Ok(Content::Input(_)) | Err(_) => Mark::Invalid,
            };
            let run = RunId(xxh3_64(event.text("runid").unwrap_or_default().as_bytes()));
            Change::Report { turn: id("causationid")?.into(), run, mark }
        }
    };
    Some(Step { offset, bytes: event.size().try_into().unwrap_or(u32::MAX), task, change })
}

/// The attributes that tie an event to its task.
#[derive(Default)]
pub(super) struct Envelope<'a> {
    pub id: &'a str,
    pub event_type: &'a str,
    pub task: &'a str,
    pub context: &'a str,
    pub cause: &'a str,
    pub traceparent: Option<&'a str>,
    pub principal: Option<&'a str>,
}

pub(super) fn task_event(broker: &Broker, envelope: &Envelope<'_>, data: &impl Serialize) -> Result<Event, Problem> {
    let data = serde_json::to_vec(data).expect("the model serialises to JSON");
    let time = format_rfc3339(broker.runtime().wall_ms());
    let mut builder = EventBuilder::new(envelope.id, SOURCE, envelope.event_type)
        .attribute("time", &time)
        .attribute("partitionkey", envelope.task)
        .attribute("correlationid", envelope.context)
        .attribute("causationid", envelope.cause)
        .attribute("datacontenttype", "application/json");
    for (name, value) in [("traceparent", envelope.traceparent), (PRINCIPAL, envelope.principal)] {
        if let Some(value) = value {
            builder = builder.attribute(name, value);
        }
    }
    Ok(builder.data(Data::Json(&data)).build(broker.limits())?)
}

/// A UUID of version 4. It is no secret: grants guard what it names.
pub(super) fn new_id(broker: &Broker) -> String {
    let (high, low) = (broker.runtime().random(), broker.runtime().random());
    let variant = 0x8000 | (low >> 48) & 0x3fff;
    let (first, second, third) = (high >> 32, (high >> 16) & 0xffff, high & 0xfff);
    format!("{first:08x}-{second:04x}-4{third:03x}-{variant:04x}-{:012x}", low & 0xffff_ffff_ffff)
}
