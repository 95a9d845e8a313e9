//! Serving an agent's card, and holding calls to what it declares.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, ETAG, IF_NONE_MATCH, VARY};
use http::{HeaderValue, Request, Response, StatusCode};
use serde_json::{Value, json};
use weirline_agents::{Card, Part};
use xxhash_rust::xxh3::xxh3_64;

use crate::envelope::{VERSION, essence};
use crate::error::{Error, Kind};
use crate::{Body, answer};

const WELL_KNOWN: &str = ".well-known/agent-card.json";

pub(crate) fn serve(mut card: Card, request: &Request<Bytes>, needs_token: bool) -> Response<Body> {
    // Any change would break a signature.
    if items(card.get("signatures")).next().is_none() {
        complete(&mut card, request, needs_token);
    }
    let json = Value::Object(card).to_string().into_bytes();
    let tag = format!("\"{:016x}\"", xxh3_64(&json));
    let known = request.headers().get(IF_NONE_MATCH).and_then(|tags| tags.to_str().ok()).unwrap_or_default();
    let mut response = answer::whole(json);
    if known.contains(&tag) {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
        *response.body_mut() = stream::empty().boxed_local();
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    let headers = response.headers_mut();
    headers.insert(ETAG, tag.try_into().expect("quotes and hexadecimal digits"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("private, max-age=60"));
    // These say whose agent of this name it is.
    headers.insert(VARY, HeaderValue::from_static("authorization, weirline-tenant"));
    response
}

/// Tells the client to call the agent the way that it reached the card.
fn complete(card: &mut Card, request: &Request<Bytes>, needs_token: bool) {
    let uri = request.uri().to_string();
    let url = uri.split(WELL_KNOWN).next();
    let interfaces = json!([{"url": url, "protocolBinding": "JSONRPC", "protocolVersion": VERSION}]);
    card.insert("supportedInterfaces".to_owned(), interfaces);
    if needs_token && !card.contains_key("securitySchemes") {
        card.insert("securitySchemes".to_owned(), json!({"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}}));
        card.insert("securityRequirements".to_owned(), json!([{"schemes": {"bearer": {"list": []}}}]));
    }
}

fn items(list: Option<&Value>) -> impl Iterator<Item = &Value> {
    list.and_then(Value::as_array).into_iter().flatten()
}

fn capability<'a>(card: &'a Card, name: &str) -> Option<&'a Value> {
    card.get("capabilities")?.get(name)
}

pub(crate) fn declares(card: &Card, name: &str) -> bool {
    capability(card, name) == Some(&Value::Bool(true))
}

pub(crate) fn check_extensions(card: &Card, asked: &[String]) -> Result<(), Error> {
    let required = items(capability(card, "extensions")).filter(|extension| extension["required"] == true);
    match required.map(|extension| &extension["uri"]).find(|uri| asked.iter().all(|asked| *uri != asked)) {
        Some(uri) => Err(Kind::ExtensionRequired.because(format!("the header A2A-Extensions must name {uri}"))),
        None => Ok(()),
    }
}

/// A part that names its media type must have one that the agent, or one of its skills, takes.
pub(crate) fn check_media_types(card: &Card, parts: &[Part]) -> Result<(), Error> {
    let of_skills = items(card.get("skills")).flat_map(|skill| items(skill.get("inputModes")));
    let modes: Vec<_> =
        items(card.get("defaultInputModes")).chain(of_skills).filter_map(Value::as_str).map(essence).collect();
    let is_taken = |given: &String| {
        let family = |mode: &String| mode.strip_suffix('*').is_some_and(|family| given.starts_with(family));
        given.is_empty() || modes.iter().any(|mode| mode == given || mode == "*/*" || family(mode))
    };
    match parts.iter().filter_map(|part| part.media_type.as_deref()).map(essence).find(|given| !is_taken(given)) {
        Some(given) => {
            Err(Kind::ContentTypeNotSupported.because(format!("the agent takes {}, not {given:?}", modes.join(", "))))
        }
        None => Ok(()),
    }
}
