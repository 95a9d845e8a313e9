//! Publishing, in the three modes of the CloudEvents HTTP binding. This is the adapter's hot path.
//!
//! All that can refuse a request without its body comes before the body is read.

use http::header::ALLOW;
use http::{HeaderMap, HeaderValue, StatusCode};
use serde_json::json;
use weirline_broker::{Action, Code, Dedup, Numbered, Problem, PublishFailure, PublishOutcome};
use weirline_record::Event;
use weirline_record::http::{DecodeError, decode};

use super::Outcome;
use crate::answer;
use crate::call::Call;
use crate::fault::{EventOutcome, Fault, Published};
use crate::upload::Limit;

pub(crate) async fn publish(call: &mut Call) -> Outcome {
    let dedup = match call.query("dedup").as_deref() {
        None | Some("id") => Dedup::Identity,
        Some("content") => Dedup::Content,
        Some(_) => return Err(Problem::new(Code::Invalid, "dedup must be id or content").into()),
    };
    let numbered = match (call.query("producer"), call.query_number("sequence")?) {
        (Some(producer), Some(sequence)) => Some(Numbered::new(&producer, sequence)?),
        (None, None) => None,
        _ => return Err(Problem::invalid("producer and sequence must be given together").into()),
    };
    let events = read_events(call).await?;
    let (publisher, topic) = (call.broker().publisher(), call.topic());
    let results = publisher.publish_numbered(call.context(), &topic, events, dedup, numbered).await.map_err(failed)?;
    if prefers_reply(&call.head.headers) {
        return Ok(answer::empty(StatusCode::ACCEPTED));
    }
    Ok(answer::list("results", &Vec::from_iter(results.into_iter().map(Published::from))))
}

pub(super) async fn read_events(call: &mut Call) -> Result<Vec<Event>, Fault> {
    call.broker().access().authorize(call.context(), &call.topic(), Action::Publish).await?;
    let limits = *call.broker().limits();
    let limit = Limit { bytes: limits.batch_bytes, setting: "limits.batch_bytes", always_reserve: true };
    let body = call.body(limit).await?;
    let headers = call.head.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
    Ok(decode(headers, &body, &limits).map_err(undecodable)?)
}

/// Whether `Prefer` has `reply`, by which Knative says that it takes the answer's body for an event.
fn prefers_reply(headers: &HeaderMap) -> bool {
    let preferences = headers.get_all("prefer").iter().flat_map(|list| list.to_str().unwrap_or_default().split(','));
    preferences.filter_map(|one| one.split([';', '=']).next()).any(|name| name.trim().eq_ignore_ascii_case("reply"))
}

/// The handshake of the CloudEvents webhook specification. The caller's credential is the consent, whatever its origin.
pub(crate) async fn consent(call: &mut Call) -> Outcome {
    call.broker().access().authorize(call.context(), &call.topic(), Action::Publish).await?;
    let mut answer = answer::json(&json!({"status": "ok"}));
    answer.headers_mut().insert(ALLOW, HeaderValue::from_static("POST, OPTIONS"));
    if let Some(origin) = call.head.headers.get("webhook-request-origin") {
        answer.headers_mut().insert("webhook-allowed-origin", origin.clone());
        // A tenant's quota is not a number of requests, and a 429 tells the sender of it.
        answer.headers_mut().insert("webhook-allowed-rate", HeaderValue::from_static("*"));
    }
    Ok(answer)
}

fn undecodable(error: DecodeError) -> Problem {
    let index = error.index();
    let mut problem = match error {
        DecodeError::Event(cause) => cause.into(),
        DecodeError::Batch(cause) => cause.into(),
        DecodeError::MediaType { .. } => Problem::new(Code::MediaType, error.to_string()),
    };
    problem.event_index = index;
    problem
}

pub(super) fn failed(failure: PublishFailure) -> Fault {
    let fault = Fault::from(failure.problem);
    let outcome = match failure.outcome {
        PublishOutcome::Rejected => return fault.with_outcome("rejected", None),
        PublishOutcome::Unknown => "unknown",
        PublishOutcome::Partial => "partial",
    };
    let results = failure.results.into_iter().map(|result| match result {
        Ok(stored) => EventOutcome::Stored(stored.into()),
        Err(problem) if problem.outcome_unknown() => EventOutcome::Unknown { code: problem.code.name() },
        Err(problem) => EventOutcome::Rejected { code: problem.code.name() },
    });
    fault.with_outcome(outcome, serde_json::value::to_raw_value(&results.collect::<Vec<_>>()).ok())
}
