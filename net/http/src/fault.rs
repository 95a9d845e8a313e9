//! Errors as RFC 9457 problem documents: the engine's, and the few that only HTTP can have.

use http::header::{LOCATION, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderName, HeaderValue, StatusCode, Uri};
use serde::Serialize;
use serde_json::value::RawValue;
use weirline_broker::{Code, Problem, Stored};

use crate::answer::{self, Answer};

pub(crate) const MEDIA_TYPE: &str = "application/problem+json";

/// A detail may quote a request, but stays short whatever was sent.
const DETAIL_BYTES: usize = 1024;

/// What the adapter refuses by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    MalformedRequest,
    InvalidBody,
    InvalidParameter,
    ForeignOrigin,
    NoSuchRoute,
    NoSuchKey,
    MethodNotAllowed,
    RequestTimeout,
    BodyTooLarge,
    HeadersTooLarge,
    TooManyConnections,
    Overloaded,
}

impl Kind {
    const ALL: [Kind; 12] = [
        Kind::MalformedRequest,
        Kind::InvalidBody,
        Kind::InvalidParameter,
        Kind::ForeignOrigin,
        Kind::NoSuchRoute,
        Kind::NoSuchKey,
        Kind::MethodNotAllowed,
        Kind::RequestTimeout,
        Kind::BodyTooLarge,
        Kind::HeadersTooLarge,
        Kind::TooManyConnections,
        Kind::Overloaded,
    ];

    fn code_and_status(self) -> (&'static str, u16) {
        match self {
            Kind::InvalidBody | Kind::InvalidParameter => code_and_status(Code::Invalid),
            Kind::BodyTooLarge => code_and_status(Code::TooLarge),
            Kind::MalformedRequest => ("malformed_request", 400),
            Kind::ForeignOrigin => ("foreign_origin", 403),
            Kind::NoSuchRoute => ("no_such_route", 404),
            Kind::NoSuchKey => ("no_such_key", 404),
            Kind::MethodNotAllowed => ("method_not_allowed", 405),
            Kind::RequestTimeout => ("request_timeout", 408),
            Kind::HeadersTooLarge => ("headers_too_large", 431),
            Kind::TooManyConnections => ("too_many_connections", 503),
            Kind::Overloaded => ("overloaded", 503),
        }
    }
}

fn code_and_status(code: Code) -> (&'static str, u16) {
    (code.name(), code.http_status())
}

pub(crate) fn title_of(status: u16) -> &'static str {
    StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason()).unwrap_or("Error")
}

/// Every code that a problem can carry, with its status.
pub(crate) fn codes() -> std::collections::BTreeSet<(&'static str, u16)> {
    Code::ALL.iter().copied().map(code_and_status).chain(Kind::ALL.map(Kind::code_and_status)).collect()
}

/// What became of an event that is durable.
#[derive(Serialize, schemars::JsonSchema)]
#[serde(untagged)]
pub(crate) enum Published {
    Stored(Stored),
    /// It waits for its `deliverafter`.
    Scheduled {
        scheduled: bool,
        /// The dedup window knew it.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        duplicate: bool,
    },
}

impl From<Stored> for Published {
    fn from(stored: Stored) -> Published {
        let Stored { scheduled, duplicate, .. } = stored;
        if scheduled { Published::Scheduled { scheduled, duplicate } } else { Published::Stored(stored) }
    }
}

/// A failed event has only its code. A detail for each could make the answer larger than the request.
#[derive(Serialize, schemars::JsonSchema)]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub(crate) enum EventOutcome {
    Stored(Published),
    Rejected { code: &'static str },
    Unknown { code: &'static str },
}

/// An error, by RFC 9457.
#[derive(Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Problem")]
pub(crate) struct Document {
    /// The status in words.
    title: &'static str,
    status: u16,
    /// Stable: match on this.
    code: &'static str,
    /// The cause, for a person.
    detail: String,
    /// The position of the event at fault, from 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<u32>,
    /// Where to repeat a redirected request.
    #[serde(skip_serializing_if = "Option::is_none")]
    location: Option<String>,
    /// Of a failed publish. Nothing of a `rejected` one will ever appear. A request that got no reply is `stored`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = ["rejected", "unknown", "partial", "stored"]))]
    outcome: Option<&'static str>,
    /// With `unknown` and `partial`: one for each event, in order.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Vec<EventOutcome>>")]
    results: Option<Box<RawValue>>,
}

/// A request's failure.
#[derive(Debug)]
pub(crate) struct Fault {
    document: Box<Document>,
    headers: Vec<(HeaderName, HeaderValue)>,
}

impl Fault {
    pub(crate) fn new(kind: Kind, detail: impl Into<String>) -> Fault {
        let fault = Fault::of(kind.code_and_status(), detail.into());
        if fault.document.status == 503 { fault.with_header(RETRY_AFTER, "1") } else { fault }
    }

    fn of((code, status): (&'static str, u16), mut detail: String) -> Fault {
        if detail.len() > DETAIL_BYTES {
            // The end is kept: it says what was expected.
            let cut = detail.floor_char_boundary(DETAIL_BYTES / 2)
                ..detail.ceil_char_boundary(detail.len() - DETAIL_BYTES / 2);
            detail.replace_range(cut, "...");
        }
        let title = title_of(status);
        let document =
            Document { title, status, code, detail, index: None, location: None, outcome: None, results: None };
        Fault { document: Box::new(document), headers: Vec::new() }
    }

    /// A value that no header can hold is left out.
    pub(crate) fn with_header(mut self, name: HeaderName, value: &str) -> Fault {
        self.headers.extend(HeaderValue::from_str(value).ok().map(|value| (name, value)));
        self
    }

    /// Says what became of a publish, and of each of its events if they differ or may differ.
    pub(crate) fn with_outcome(mut self, outcome: &'static str, results: Option<Box<RawValue>>) -> Fault {
        (self.document.outcome, self.document.results) = (Some(outcome), results);
        self
    }

    /// A publish that failed before it reached the engine stored nothing.
    pub(crate) fn rejected_unless_stated(mut self) -> Fault {
        self.document.outcome.get_or_insert("rejected");
        self
    }

    /// Completes a redirect, which names a node, with the request's own path and query.
    pub(crate) fn located(mut self, target: &Uri) -> Fault {
        let Some(location) = &mut self.document.location else { return self };
        location.push_str(target.path_and_query().map_or("/", |path| path.as_str()));
        let location = location.clone();
        self.with_header(LOCATION, &location)
    }

    pub(crate) fn status(&self) -> u16 {
        self.document.status
    }

    pub(crate) fn document(&self) -> &Document {
        &self.document
    }

    #[cfg(test)]
    pub(crate) fn detail(&self) -> &str {
        &self.document.detail
    }

    fn body(&self) -> Vec<u8> {
        let mut json = Vec::new();
        answer::write_json(&self.document, &mut json);
        json.push(b'\n');
        json
    }

    pub(crate) fn into_answer(self) -> Answer {
        let mut answer = answer::whole(MEDIA_TYPE, self.body());
        *answer.status_mut() = StatusCode::from_u16(self.document.status).expect("every code has a valid status");
        answer.headers_mut().extend(self.headers.into_iter().map(|(name, value)| (Some(name), value)));
        answer
    }

    /// The whole response, for a connection on which hyper has no request to answer.
    pub(crate) fn into_last_words(self) -> Vec<u8> {
        let (body, Document { status, title, .. }) = (self.body(), &*self.document);
        let mut response = format!(
            "HTTP/1.1 {status} {title}\r\nconnection: close\r\ncontent-type: {MEDIA_TYPE}\r\ncontent-length: {}\r\n",
            body.len()
        )
        .into_bytes();
        for (name, value) in &self.headers {
            response.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        [&response, b"\r\n".as_slice(), &body].concat()
    }
}

impl From<Problem> for Fault {
    fn from(problem: Problem) -> Fault {
        let retry_after = problem.retry_after();
        let mut fault = Fault::of(code_and_status(problem.code), problem.detail);
        fault.document.index = problem.event_index;
        fault.document.location = problem.redirect.map(|redirect| redirect.url);
        if let Some(wait) = retry_after {
            fault = fault.with_header(RETRY_AFTER, &wait.as_millis().div_ceil(1000).max(1).to_string());
        }
        if problem.code == Code::Unauthenticated {
            fault = fault.with_header(WWW_AUTHENTICATE, "Bearer");
        }
        fault
    }
}

/// A client's text as it appears in a detail: quoted, escaped and short.
pub(crate) fn excerpt(text: &[u8]) -> String {
    let shown = String::from_utf8_lossy(&text[..text.len().min(200)]);
    format!("{shown:?}{}", if text.len() > 200 { "..." } else { "" })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use weirline_broker::Redirect;
    use weirline_record::NodeId;

    use super::*;

    #[test]
    fn redirect_keeps_the_path_and_query() {
        let mut problem = Problem::new(Code::Redirect, "elsewhere");
        problem.redirect = Some(Box::new(Redirect { node: NodeId(2), url: "https://b.test:7680".to_owned() }));
        let answer = Fault::from(problem).located(&"/v1/a%20b?subscriber=c".parse().unwrap()).into_answer();
        assert_eq!(answer.status(), 307);
        assert_eq!(answer.headers()[LOCATION], "https://b.test:7680/v1/a%20b?subscriber=c");
    }

    #[test]
    fn retry_after_is_rounded_up_to_whole_seconds() {
        for (ms, seconds) in [(0, "1"), (1000, "1"), (1001, "2")] {
            let problem = Problem::new(Code::Quota, "slow down").with_retry_after(Duration::from_millis(ms));
            assert_eq!(Fault::from(problem).into_answer().headers()[RETRY_AFTER], seconds);
        }
    }

    #[test]
    fn long_detail_keeps_its_start_and_end() {
        let fault = Fault::new(Kind::InvalidBody, format!("found {}, expected a list", "é".repeat(100_000)));
        assert!(fault.detail().len() <= DETAIL_BYTES + 3);
        assert!(fault.detail().starts_with("found é") && fault.detail().ends_with("é, expected a list"));
    }

    #[test]
    fn manual_lists_every_code_with_its_status() {
        let manual = include_str!("../../../docs/http.md");
        for (code, status) in codes() {
            let listed = |row: &str| row.starts_with(&format!("| {status} |")) && row.contains(&format!("`{code}`"));
            assert!(manual.lines().any(listed), "docs/http.md lacks {status} {code}");
        }
    }
}
