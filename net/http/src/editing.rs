//! Reading something, editing it and writing it back: its `ETag`, `If-Match`, and a PUT of what a GET gave.
//!
//! The OpenAPI document says which members are settings, so a new field needs nothing here. The tag covers those alone:
//! lag and usage change all the time, and must fail nobody's edit.

use std::collections::BTreeMap;

use http::header::{ETAG, IF_MATCH, IF_NONE_MATCH};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use weirline_broker::{Code, Problem, Resource};

use crate::answer::Answer;
use crate::call::Call;
use crate::fault::{Fault, Kind};
use crate::openapi::{members_of, request_schema};
use crate::route::{Effect, Route};

/// An object's members as text, since a filter may nest more deeply than a parsed value can.
type Members = BTreeMap<String, Box<RawValue>>;

/// `object` without the members that `schema` marks as read-only. `None` if it has none, or is no object.
pub(crate) fn settings_in(object: &[u8], schema: &Value) -> Option<Box<RawValue>> {
    let (known, mut members) = (members_of(schema)?, serde_json::from_slice::<Members>(object).ok()?);
    let mut is_changed = false;
    members.retain(|name, text| {
        let schema = known.get(name).unwrap_or(&Value::Null);
        if let Some(settings) = settings_in(text.get().as_bytes(), schema) {
            (*text, is_changed) = (settings, true);
        }
        is_changed |= schema["readOnly"] == true;
        schema["readOnly"] != true
    });
    to_raw_value(&members).ok().filter(|_| is_changed)
}

fn tag_of(route: &Route, answer: &Answer) -> Option<String> {
    let (shown, schema) = (answer.body().bytes(), request_schema(route.sibling("PUT")?));
    // An agent's settings are its card, and an event type's its schema. The document lists the members of neither.
    let whole = || {
        let mut members = serde_json::from_slice::<Members>(shown).ok()?;
        members.remove("card").or_else(|| members.remove("schema"))
    };
    let settings = settings_in(shown, schema).or_else(whole)?;
    Some(format!("\"{:016x}\"", xxhash_rust::xxh3::xxh3_64(settings.get().as_bytes())))
}

/// Runs a call's handler if its conditions hold, and tags the answer.
pub(crate) async fn serve(call: &mut Call) -> Result<Answer, Fault> {
    let (route, headers) = (call.route, &call.head.headers);
    if route.effect != Effect::Reads && (headers.contains_key(IF_MATCH) || headers.contains_key(IF_NONE_MATCH)) {
        Box::pin(check_conditions(call)).await?;
    }
    let mut answer = (route.handler)(call).await?;
    if let Some(tag) = route.has_settings().then(|| tag_of(route, &answer)).flatten() {
        answer.headers_mut().insert(ETAG, HeaderValue::from_str(&tag).expect("a tag is plain ASCII"));
    }
    Ok(answer)
}

/// Judges the headers by the settings as they are now, and has the engine refuse the change if another comes between.
async fn check_conditions(call: &mut Call) -> Result<(), Fault> {
    let route = call.route;
    let Some((resource, get)) = resource_of(call).zip(route.sibling("GET")) else {
        return Err(Fault::new(Kind::InvalidParameter, "this route takes neither If-Match nor If-None-Match"));
    };
    call.context = Some(call.broker().access().unless_changed(call.context(), resource).await?);
    let tag = match (get.handler)(call).await {
        Ok(answer) => tag_of(route, &answer),
        Err(fault) if fault.status() == 404 => None,
        Err(fault) => return Err(fault),
    };
    let headers = &call.head.headers;
    let detail = match &tag {
        None if headers.contains_key(IF_MATCH) => "If-Match was given, and there is no such thing",
        Some(tag) if headers.contains_key(IF_MATCH) && !lists(headers, IF_MATCH, tag) => {
            "the settings no longer have the ETag of If-Match, which includes its quotes; read them again"
        }
        Some(tag) if lists(headers, IF_NONE_MATCH, tag) || lists(headers, IF_NONE_MATCH, &format!("W/{tag}")) => {
            "it exists, and If-None-Match was given"
        }
        _ => return Ok(()),
    };
    Err(Problem::new(Code::PreconditionFailed, detail).into())
}

fn lists(headers: &HeaderMap, header: HeaderName, tag: &str) -> bool {
    let mut given = headers.get_all(header).iter().flat_map(|list| list.to_str().unwrap_or_default().split(','));
    given.any(|one| [tag, "*"].contains(&one.trim()))
}

fn resource_of(call: &Call) -> Option<Resource> {
    let last = call.route.parameters().last().filter(|_| call.route.is_conditional())?;
    let (name, topic) = (call.name(last).into_owned(), || call.topic().into_owned());
    Some(match last {
        "tenant" => Resource::Tenant(name),
        "topic" => Resource::Topic(name),
        "subscription" => Resource::Subscription { topic: topic(), name },
        "id" => Resource::Subscriber { topic: topic(), subscription: call.subscription().into_owned(), name },
        "agent" => Resource::Agent(name),
        "event_type" => Resource::Schema { topic: topic(), event_type: name },
        "link" => Resource::Link(name),
        _ => return None,
    })
}
