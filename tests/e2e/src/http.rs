//! A blocking client for a node's HTTP interface. It follows a 307 with the same method, headers and body.

use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request};

use crate::{DEADLINE, wait_for};

const MAX_REDIRECTS: usize = 5;

/// Requests to one node. Clones can be sent to other threads.
#[derive(Clone)]
pub struct Http {
    agent: ureq::Agent,
    base: String,
    token: Option<String>,
    follow: bool,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Response {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The body as JSON; `null` if it is empty.
    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_slice(&self.body) {
            Err(error) if !self.body.is_empty() => panic!("{error} in the {} answer {}", self.status, self.text()),
            result => result.unwrap_or_default(),
        }
    }

    /// Asserts the status, and returns the body as JSON.
    #[track_caller]
    pub fn expect(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text());
        self.json()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

impl Http {
    /// A client for `base`, such as `http://127.0.0.1:7680`.
    pub fn new(base: impl Into<String>) -> Http {
        Http::with_tls(base, Default::default())
    }

    /// The same, for a `base` that starts with `https`.
    pub fn with_tls(base: impl Into<String>, tls: ureq::tls::TlsConfig) -> Http {
        Http::with_buffers(base, tls, 128 << 10)
    }

    /// A client for many requests whose headers are short. Each connection zeroes its buffers, which at their usual
    /// size is most of what an unoptimised request costs.
    pub fn light(base: impl Into<String>) -> Http {
        Http::with_buffers(base, Default::default(), 8 << 10)
    }

    fn with_buffers(base: impl Into<String>, tls: ureq::tls::TlsConfig, bytes: usize) -> Http {
        let config = ureq::Agent::config_builder().tls_config(tls).input_buffer_size(bytes).output_buffer_size(bytes);
        let config = config.http_status_as_error(false).max_redirects(0).proxy(None);
        // A kept connection would be dead after a restart, and fail the next request.
        let agent = config.max_idle_connections(0).timeout_global(Some(DEADLINE)).build().into();
        Http { agent, base: base.into(), token: None, follow: true }
    }

    pub fn with_token(&self, token: &str) -> Http {
        Http { token: Some(token.into()), ..self.clone() }
    }

    /// A client that hands a 307 to its caller.
    pub fn without_redirects(&self) -> Http {
        Http { follow: false, ..self.clone() }
    }

    /// Any request. It fails only if no answer arrives, as when the node is down.
    pub fn try_send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Response, ureq::Error> {
        let mut url = format!("{}{path}", self.base);
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::builder().method(method).uri(&url);
            for (name, value) in headers {
                request = request.header(*name, *value);
            }
            if let Some(token) = &self.token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let (head, mut content) = match method {
                "GET" | "HEAD" | "DELETE" if body.is_empty() => self.agent.run(request.body(())?)?.into_parts(),
                _ => self.agent.run(request.body(body)?)?.into_parts(),
            };
            let body = content.with_config().limit(u64::MAX).read_to_vec()?;
            let response = Response { status: head.status.as_u16(), headers: head.headers, body };
            match response.header("location") {
                Some(location) if self.follow && response.status == 307 => url = location.into(),
                _ => return Ok(response),
            }
        }
        Err(ureq::Error::TooManyRedirects)
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Response {
        match self.try_send(method, path, headers, body) {
            Ok(response) => response,
            Err(error) => panic!("{method} {}{path}: {error}", self.base),
        }
    }

    pub fn try_json(&self, method: &str, path: &str, body: &Value) -> Result<Response, ureq::Error> {
        self.try_send(method, path, &[("content-type", "application/json")], body.to_string().as_bytes())
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        self.send("GET", path, &[], b"")
    }

    #[track_caller]
    pub fn delete(&self, path: &str) -> Response {
        self.send("DELETE", path, &[], b"")
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: Value) -> Response {
        self.send("PUT", path, &[("content-type", "application/json")], body.to_string().as_bytes())
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Response {
        self.send("POST", path, &[("content-type", "application/json")], body.to_string().as_bytes())
    }

    /// Whether `/readyz` answers 200.
    pub fn is_ready(&self) -> bool {
        self.try_send("GET", "/readyz", &[], b"").is_ok_and(|response| response.status == 200)
    }

    /// Publishes `events` as one batch, once.
    pub fn try_publish(&self, topic: &str, events: &[Value]) -> Result<Response, ureq::Error> {
        let headers = [("content-type", "application/cloudevents-batch+json")];
        self.try_send("POST", &format!("/v1/topics/{topic}/events"), &headers, json!(events).to_string().as_bytes())
    }

    /// Publishes `events` as one batch, which must succeed, and returns a result for each.
    #[track_caller]
    pub fn publish(&self, topic: &str, events: &[Value]) -> Vec<Value> {
        list(self.try_publish(topic, events).unwrap().expect(200), "results")
    }

    /// Pulls and acks until `count` deliveries have come, and returns them in order. It rides out a 503 on a pull.
    #[track_caller]
    pub fn consume(&self, topic: &str, subscription: &str, count: usize) -> Vec<Value> {
        let path = format!("/v1/topics/{topic}/subscriptions/{subscription}");
        let mut all = Vec::new();
        wait_for(&format!("{count} deliveries from {path}"), || {
            while all.len() < count {
                let request = json!({ "subscriber": "harness", "max": (count - all.len()).min(500), "wait_ms": 1000 });
                let response = Some(self.post(&format!("{path}/pull"), request)).filter(|it| it.status != 503)?;
                let deliveries = Some(list(response.expect(200), "deliveries")).filter(|it| !it.is_empty())?;
                let ids: Vec<_> = deliveries.iter().map(|delivery| &delivery["delivery_id"]).collect();
                let acked =
                    list(self.post(&format!("{path}/ack"), json!({ "delivery_ids": ids })).expect(200), "results");
                assert!(acked.iter().all(|result| result["status"] == "ok"), "{acked:?}");
                all.extend(deliveries);
            }
            Some(())
        });
        all
    }
}

#[track_caller]
fn list(mut answer: Value, field: &str) -> Vec<Value> {
    match answer[field].take() {
        Value::Array(items) => items,
        _ => panic!("no list {field:?} in {answer}"),
    }
}
