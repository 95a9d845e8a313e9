//! Request and reply. The node does the waiting and the matching, so each is one HTTP call to any node.

use std::io::ErrorKind;
use std::time::Duration;

use serde_json::Value;
use weirline_record::http::STRUCTURED_TYPE;
use weirline_record::{Event, EventBuilder, EventRef, Limits, json};
use weirline_wire::{Code, Failure};

use crate::admin::topic_path;
use crate::cluster::Cluster;
use crate::discovery::{Discovery, on_thread};
use crate::{Error, PublishError};

const CONNECT_LIMIT: Duration = Duration::from_secs(2);
/// For storing an event, which may have to ride out an election or make the reply topic.
const STORE_LIMIT: Duration = Duration::from_secs(30);
const ANSWER_LIMIT_BYTES: u64 = 256 << 20;
/// What a reply takes from its request, unless it has its own.
const INHERITED: [&str; 3] = ["tenantid", "organizationid", "correlationid"];

/// Why a request has no reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    /// The request is not stored, or may not be.
    #[error(transparent)]
    Publish(#[from] PublishError),
    /// The request is stored and may yet be acted on, but its reply will be dropped. Most often [`Error::Timeout`].
    #[error("no reply: {0}")]
    Unanswered(Error),
}

pub(crate) async fn request(
    cluster: &Cluster,
    topic: &str,
    event: EventRef<'_>,
    timeout: Duration,
) -> Result<Event, RequestError> {
    let route = format!("requests?timeout_ms={}", timeout.as_millis());
    let reply = post(cluster, topic, &route, event, timeout.min(Duration::from_secs(3600)) + STORE_LIMIT).await?;
    json::parse_event(&reply, &Limits::FORMAT)
        .map_err(|error| RequestError::Unanswered(Error::Protocol(error.to_string())))
}

pub(crate) async fn reply(cluster: &Cluster, request: EventRef<'_>, reply: EventRef<'_>) -> Result<(), PublishError> {
    let invalid = |cause: String| PublishError::Rejected(Error::InvalidEvent(cause));
    let topic = request.text("replyto").ok_or_else(|| invalid("the request has no replyto attribute".into()))?;
    let mut builder = EventBuilder::from(reply).attribute("causationid", request.id());
    for name in INHERITED {
        if let (None, Some(value)) = (reply.attribute(name), request.attribute(name)) {
            builder = builder.attribute(name, value);
        }
    }
    let reply = builder.build(&Limits::FORMAT).map_err(|error| invalid(error.to_string()))?;
    match post(cluster, topic, "events", reply.view(), STORE_LIMIT).await {
        Ok(_) => Ok(()),
        Err(RequestError::Publish(error)) => Err(error),
        Err(RequestError::Unanswered(cause)) => Err(PublishError::Unknown(cause)),
    }
}

/// Tries the nodes in turn, for as long as it is certain that none has stored the event.
async fn post(
    cluster: &Cluster,
    topic: &str,
    route: &str,
    event: EventRef<'_>,
    limit: Duration,
) -> Result<Vec<u8>, RequestError> {
    let path = format!("{}/{route}", topic_path(topic).map_err(PublishError::Rejected)?);
    let mut body = Vec::new();
    json::write_event_verbatim(event, &mut body);
    let (http, servers) = (cluster.discovery.clone(), cluster.servers());
    let answer = on_thread(move || {
        let mut answer = Err(PublishError::Rejected(Error::Closed).into());
        for server in servers {
            answer = post_once(&http, &server, &path, &body, limit);
            let is_down = |cause: &Error| cause.is_transient() && cause.code() != Some(Code::QuotaExceeded);
            if !matches!(&answer, Err(RequestError::Publish(PublishError::Rejected(cause))) if is_down(cause)) {
                break;
            }
        }
        answer
    });
    answer.await.map_err(PublishError::Rejected)?
}

fn post_once(
    http: &Discovery,
    server: &str,
    path: &str,
    body: &[u8],
    limit: Duration,
) -> Result<Vec<u8>, RequestError> {
    let failed = |error: ureq::Error| {
        let unsent = match &error {
            ureq::Error::Io(cause) => matches!(
                cause.kind(),
                ErrorKind::ConnectionRefused | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable
            ),
            ureq::Error::Timeout(step) => matches!(step, ureq::Timeout::Resolve | ureq::Timeout::Connect),
            other => matches!(other, ureq::Error::HostNotFound | ureq::Error::ConnectionFailed),
        };
        let cause = Error::Unreachable(format!("no answer from {server}: {error}"));
        if unsent { PublishError::Rejected(cause) } else { PublishError::Unknown(cause) }
    };
    let request = http.authorized(http.agent.post(format!("{server}{path}"))).content_type(STRUCTURED_TYPE);
    let request = request.config().timeout_connect(Some(CONNECT_LIMIT)).timeout_global(Some(limit)).build();
    let mut response = request.send(body).map_err(failed)?;
    let answer = response.body_mut().with_config().limit(ANSWER_LIMIT_BYTES).read_to_vec().map_err(failed)?;
    match response.status().as_u16() {
        200 => Ok(answer),
        status => Err(refusal(status, &serde_json::from_slice(&answer).unwrap_or_default())),
    }
}

/// The error that an HTTP answer with this status and problem document stands for.
pub(crate) fn cause_of(status: u16, problem: &Value) -> Error {
    let detail = problem["detail"].as_str().map_or_else(|| format!("the server answered {status}"), str::to_owned);
    match Code::ALL.iter().find(|code| problem["code"] == code.name()) {
        Some(&code) => Error::Server(Failure::new(code, detail)),
        None if status == 504 => Error::Timeout(detail),
        None if status >= 500 => Error::Server(Failure::new(Code::Unavailable, detail)),
        None if status == 400 => Error::Server(Failure::new(Code::InvalidRequest, detail)),
        None if status == 409 => Error::Server(Failure::new(Code::Conflict, detail)),
        None => Error::Protocol(detail),
    }
}

fn refusal(status: u16, problem: &Value) -> RequestError {
    let cause = cause_of(status, problem);
    match problem["outcome"].as_str() {
        Some("stored") => RequestError::Unanswered(cause),
        Some("rejected") => PublishError::Rejected(cause).into(),
        _ => PublishError::Unknown(cause).into(),
    }
}
