//! The JSON-RPC envelope, and the headers that say how to read it.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::Request;
use http::header::CONTENT_TYPE;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::error::{Error, Kind};

pub(crate) const VERSION: &str = "1.0";
const VERSION_PARAMETER: &str = "A2A-Version";
/// Each item of a stream repeats it.
const ID_BYTES: usize = 1024;

/// A request's `id` as it was written, or `None` if it could not be read.
#[derive(Default)]
pub(crate) struct Id(Option<Box<RawValue>>);

impl Id {
    pub(crate) fn success(&self, result: &impl Serialize) -> Vec<u8> {
        self.response("result", result)
    }

    pub(crate) fn failure(&self, error: &Error) -> Vec<u8> {
        self.response("error", &error.to_json())
    }

    fn response(&self, member: &str, value: &impl Serialize) -> Vec<u8> {
        let id = self.0.as_deref().map_or("null", RawValue::get);
        let mut text = format!(r#"{{"jsonrpc":"2.0","id":{id},"{member}":"#).into_bytes();
        serde_json::to_writer(&mut text, value).expect("the model serialises to JSON");
        text.push(b'}');
        text
    }
}

pub(crate) struct Call<'a> {
    pub method: String,
    params: Option<&'a RawValue>,
}

impl Call<'_> {
    pub(crate) fn params<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let text = match self.params.map_or("null", RawValue::get) {
            "null" => "{}",
            text if text.starts_with('{') => text,
            _ => return Err(Kind::InvalidParams.because("params must be an object")),
        };
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(|error| {
            let message = error.to_string();
            Kind::InvalidParams.because(message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause))
        })
    }
}

pub(crate) fn open(request: &Request<Bytes>) -> (Id, Result<Call<'_>, Error>) {
    let members = match check_media_type(request).and_then(|()| members(request.body())) {
        Ok(members) => members,
        Err(error) => return (Id::default(), Err(error)),
    };
    let is_id = |id: &&RawValue| id.get().len() <= ID_BYTES && !id.get().starts_with(['{', '[', 't', 'f']);
    let id = members.get("id").copied().filter(is_id);
    let text = |name: &str| members.get(name).and_then(|value| serde_json::from_str::<String>(value.get()).ok());
    let call = match (id, text("jsonrpc").as_deref(), text("method")) {
        (None, ..) => {
            Err(Kind::InvalidRequest.because(format!("id must be a number or a string of up to {ID_BYTES} bytes")))
        }
        (_, Some("2.0"), Some(method)) => {
            check_version(request).map(|()| Call { method, params: members.get("params").copied() })
        }
        (_, Some("2.0"), None) => Err(Kind::InvalidRequest.because("method must be a string")),
        _ => Err(Kind::InvalidRequest.because("jsonrpc must be \"2.0\"")),
    };
    (Id(id.map(ToOwned::to_owned)), call)
}

fn members(body: &[u8]) -> Result<BTreeMap<String, &RawValue>, Error> {
    let body = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body);
    serde_json::from_slice(body).map_err(|_| match serde_json::from_slice::<&RawValue>(body) {
        Ok(_) => Kind::InvalidRequest.because("the body must be one request object; there are no batches"),
        Err(error) => Kind::Parse.because(format!("the body is not valid JSON: {error}")),
    })
}

/// A media type without its parameters, in lower case.
pub(crate) fn essence(media_type: &str) -> String {
    media_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

fn check_media_type(request: &Request<Bytes>) -> Result<(), Error> {
    match request.headers().get(CONTENT_TYPE).map(|value| essence(value.to_str().unwrap_or_default())).as_deref() {
        None | Some("application/json" | "application/a2a+json") => Ok(()),
        Some(other) => {
            Err(Kind::ContentTypeNotSupported.because(format!("Content-Type must be application/json, not {other:?}")))
        }
    }
}

fn check_version(request: &Request<Bytes>) -> Result<(), Error> {
    let mut pairs = request.uri().query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
    let in_query = pairs.find(|(name, _)| *name == VERSION_PARAMETER).map(|(_, version)| version);
    let in_header = request.headers().get(VERSION_PARAMETER).and_then(|value| value.to_str().ok());
    // The protocol says that a request without a version is of 0.3, and that a patch number does not count.
    let asked = in_header.or(in_query).filter(|version| !version.is_empty()).unwrap_or("0.3");
    if asked.split('.').take(2).eq(VERSION.split('.')) {
        return Ok(());
    }
    let message = format!("A2A {asked:?} is not served here; send the header \"{VERSION_PARAMETER}: {VERSION}\"");
    Err(Kind::VersionNotSupported.because(message))
}
