//! The requests to one sink: the CloudEvents HTTP binding, its webhook headers, and Standard Webhooks signatures.

use aws_lc_rs::{digest, hmac};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, USER_AGENT};
use http::request::Builder;
use http::{Method, Request};
use url::{Position, Url};
use weirline_broker::TraceParent;
use weirline_broker::delivery::{DeliveryRange, Sink, SinkMode, signing_keys};
use weirline_record::EventRef;
use weirline_record::http::{STRUCTURED_TYPE, encode_binary};
use weirline_record::json::write_event_verbatim;

use super::verdict::Failure;

const AGENT: &str = concat!("weirline/", env!("CARGO_PKG_VERSION"));
const TRACE_HEADERS: [&str; 2] = ["traceparent", "tracestate"];
/// W3C Trace Context lets a longer header be dropped.
const TRACE_HEADER_BYTES: usize = 512;

pub(super) struct Messages {
    url: Url,
    sink: Sink,
    origin: String,
    keys: Vec<hmac::Key>,
}

impl Messages {
    pub fn new(url: Url, sink: &Sink, origin: &str) -> Messages {
        let keys = sink.secret.iter().flat_map(|secret| signing_keys(secret));
        let keys = keys.map(|key| hmac::Key::new(hmac::HMAC_SHA256, &key)).collect();
        Messages { url, sink: sink.clone(), origin: origin.to_owned(), keys }
    }

    pub fn handshake(&self) -> Result<Request<Bytes>, Failure> {
        finish(self.begin(Method::OPTIONS), Bytes::new())
    }

    pub fn delivery(
        &self,
        delivery: DeliveryRange,
        topic: Option<String>,
        event: EventRef<'_>,
        unix_s: u64,
    ) -> Result<Request<Bytes>, Failure> {
        let (headers, body) = encode(self.sink.mode, event);
        let mut request = self.begin(Method::POST).header(CONTENT_LENGTH, body.len());
        for (name, value) in headers {
            request = request.header(name, value);
        }
        if TRACE_HEADERS.iter().all(|name| !self.sink.headers.contains_key(*name)) {
            request = trace_headers(event).fold(request, |request, (name, value)| request.header(name, value));
        }
        if let Some(topic) = topic {
            request = request.header("webhook-topic", topic);
        }
        let id = message_id(delivery, event);
        if !self.keys.is_empty() {
            request = request.header("webhook-signature", self.signatures(&id, unix_s, &body));
        }
        request = request.header("webhook-id", id).header("webhook-timestamp", unix_s);
        finish(request.header("webhook-attempt", delivery.attempt), body)
    }

    fn begin(&self, method: Method) -> Builder {
        let mut request = Request::builder()
            .method(method)
            .uri(&self.url[Position::BeforePath..Position::AfterQuery])
            .header(HOST, &self.url[Position::BeforeHost..Position::AfterPort])
            .header("webhook-request-origin", &self.origin);
        if !self.sink.headers.contains_key(USER_AGENT.as_str()) {
            request = request.header(USER_AGENT, AGENT);
        }
        self.sink.headers.iter().fold(request, |request, (name, value)| request.header(name, value))
    }

    fn signatures(&self, id: &str, unix_s: u64, body: &[u8]) -> String {
        let sign = |key| {
            let mut context = hmac::Context::with_key(key);
            context.update(format!("{id}.{unix_s}.").as_bytes());
            context.update(body);
            format!("v1,{}", STANDARD.encode(context.sign()))
        };
        self.keys.iter().map(sign).collect::<Vec<_>>().join(" ")
    }
}

fn finish(request: Builder, body: Bytes) -> Result<Request<Bytes>, Failure> {
    request.body(body).map_err(|error| Failure::unanswered(None, format!("no HTTP request can be made of it: {error}")))
}

fn encode(mode: SinkMode, event: EventRef<'_>) -> (Vec<(String, String)>, Bytes) {
    if mode == SinkMode::Structured {
        let mut json = Vec::new();
        write_event_verbatim(event, &mut json);
        return (vec![(CONTENT_TYPE.to_string(), STRUCTURED_TYPE.to_owned())], json.into());
    }
    let (mut headers, body) = encode_binary(event);
    headers.retain(|(name, _)| mode == SinkMode::Binary || name == CONTENT_TYPE.as_str());
    if headers.iter().all(|(name, _)| name != CONTENT_TYPE.as_str()) {
        // Many servers refuse a POST without a type, and some refuse an empty body that claims to be JSON.
        let media_type = if body.is_empty() { "text/plain" } else { "application/octet-stream" };
        headers.push((CONTENT_TYPE.to_string(), media_type.to_owned()));
    }
    (headers, body)
}

/// The event's trace context, for receivers that look for it among the headers. None unless its parent is valid.
fn trace_headers(event: EventRef<'_>) -> impl Iterator<Item = (&'static str, &str)> {
    let fits = |text: &&str| text.len() <= TRACE_HEADER_BYTES && text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    let parent = event.text(TRACE_HEADERS[0]).filter(fits).filter(|text| TraceParent::parse(text).is_some());
    let state = parent.and(event.text(TRACE_HEADERS[1])).filter(fits);
    TRACE_HEADERS.into_iter().zip([parent, state]).filter_map(|(name, value)| Some((name, value?)))
}

/// The same for every attempt, node and epoch. The event's identity tells one cluster's position from another's.
fn message_id(delivery: DeliveryRange, event: EventRef<'_>) -> String {
    let DeliveryRange { cursor, offset, .. } = delivery;
    let name = format!("{} {} {offset} {} {}", cursor.subscription, cursor.partition, event.source(), event.id());
    format!("msg_{}", hex::encode(&digest::digest(&digest::SHA256, name.as_bytes()).as_ref()[..16]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signature_is_the_hmac_of_id_timestamp_and_body() {
        let url = "https://example.com/in";
        let sink = Sink { url: url.into(), secret: Some("whsec_a2V5cw==".to_owned()), ..Sink::default() };
        let messages = Messages::new(url.parse().unwrap(), &sink, "weirline");
        // printf 'msg_1.1700000000.{}' | openssl dgst -sha256 -hmac keys -binary | base64
        assert_eq!(
            messages.signatures("msg_1", 1_700_000_000, b"{}"),
            "v1,agf13NMjO23dH4AAwxMjydqCFYRDnfIgLQahUChuFkI="
        );
    }
}
