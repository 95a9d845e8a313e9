//! What a sink's answer means.

use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::{Response, StatusCode};
use weirline_broker::delivery::Sink;

use super::breaker::Trouble;

const EXCERPT_CHARACTERS: usize = 200;
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 60 * 60);
/// A shorter header value is no credential, and hiding it would garble the excerpt.
const SHORTEST_CREDENTIAL: usize = 4;

/// Why a request did not succeed.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// The sink has been retired.
    Gone,
    Attempt(Setback),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Setback {
    /// Holds nothing of the answer's body, which may repeat the event.
    pub cause: String,
    /// The start of the body.
    pub excerpt: String,
    /// The sink wants no request at all for this long.
    pub retry_after: Option<Duration>,
    /// `None` if the fault is the event's.
    pub trouble: Option<Trouble>,
}

impl Setback {
    /// For a dead letter.
    pub fn reason(&self) -> String {
        if self.excerpt.is_empty() { self.cause.clone() } else { format!("{}: {}", self.cause, self.excerpt) }
    }
}

impl Failure {
    pub fn unanswered(trouble: Option<Trouble>, cause: String) -> Failure {
        Failure::Attempt(Setback { cause, excerpt: String::new(), retry_after: None, trouble })
    }
}

type Answer = Response<Vec<u8>>;

pub(super) fn of_delivery(answer: &Answer, sink: &Sink, now_ms: u64) -> Result<(), Failure> {
    if answer.status().is_success() { Ok(()) } else { Err(failure("the sink answered", answer, sink, now_ms)) }
}

/// The least time between requests, if the sink consents. Only the header says so, whatever the status.
pub(super) fn of_handshake(answer: &Answer, sink: &Sink, origin: &str, now_ms: u64) -> Result<Duration, Failure> {
    let allowed = header(answer, "webhook-allowed-origin");
    if !allowed.is_some_and(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(origin)) {
        let lead = format!("the handshake failed: without WebHook-Allowed-Origin for {origin}, the sink answered");
        return Err(failure(&lead, answer, sink, now_ms));
    }
    let per_minute = header(answer, "webhook-allowed-rate").and_then(|rate| rate.parse().ok());
    Ok(per_minute.and_then(|rate| Duration::from_secs(60).checked_div(rate)).unwrap_or_default())
}

fn failure(lead: &str, answer: &Answer, sink: &Sink, now_ms: u64) -> Failure {
    let (status, now) = (answer.status(), SystemTime::UNIX_EPOCH + Duration::from_millis(now_ms));
    let retry_after = match status {
        StatusCode::GONE => return Failure::Gone,
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            header(answer, RETRY_AFTER.as_str()).and_then(|text| retry_after(text, now))
        }
        _ => None,
    };
    let trouble = match status.as_u16() {
        429 => Some(Trouble::Throttled),
        502..=504 => Some(Trouble::Unserved),
        _ => None,
    };
    let mut cause = format!("{lead} {}", status.as_u16());
    if status.is_redirection() {
        cause += ", and redirects are not followed";
    }
    Failure::Attempt(Setback { cause, excerpt: excerpt(answer.body(), sink), retry_after, trouble })
}

fn header<'a>(answer: &'a Answer, name: &str) -> Option<&'a str> {
    Some(answer.headers().get(name)?.to_str().ok()?.trim())
}

/// Seconds or a date. No wait at all leaves it to the backoff, so that the attempts are not used up at once.
fn retry_after(text: &str, now: SystemTime) -> Option<Duration> {
    let wait = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(now).ok()?,
    };
    Some(wait.min(LONGEST_PAUSE)).filter(|wait| !wait.is_zero())
}

/// One short line with nothing that a terminal would act on, and without the credentials that a sink may echo.
fn excerpt(body: &[u8], sink: &Sink) -> String {
    let mut text = String::from_utf8_lossy(body).into_owned();
    let secret = sink.secret.iter().map(|secret| secret.trim_start_matches("whsec_"));
    let tokens = sink.headers.values().flat_map(|value| value.split_whitespace());
    for credential in secret.chain(tokens).filter(|credential| credential.len() >= SHORTEST_CREDENTIAL) {
        text = text.replace(credential, "***");
    }
    let is_unseen = |c: char| {
        c.is_whitespace()
            || c.is_control()
            || matches!(c, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let words = text.split(is_unseen).filter(|word| !word.is_empty());
    let mut characters = words.flat_map(|word| [' '].into_iter().chain(word.chars())).skip(1);
    let shown: String = characters.by_ref().take(EXCERPT_CHARACTERS).collect();
    if characters.next().is_some() { shown + "..." } else { shown }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sink() -> Sink {
        let headers = [("authorization".to_owned(), "Token opensesame".to_owned())].into();
        let secret = Some("whsec_a2V5cw==".to_owned());
        Sink { secret, handshake: true, headers, ..Sink::default() }
    }

    #[test]
    fn excerpt_is_one_short_line_without_credentials() {
        let echoed = b"bad\r\n\x1b[2Jtoken opensesame\0\xe2\x80\xaefor a2V5cw== \xff";
        assert_eq!(excerpt(echoed, &sink()), "bad [2Jtoken *** for *** \u{fffd}");
        assert_eq!(excerpt("é".repeat(5_000).as_bytes(), &sink()), "é".repeat(200) + "...");
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_a_day() {
        let now = httpdate::parse_http_date("Mon, 01 Jan 2024 00:00:00 GMT").unwrap();
        for (text, seconds) in [
            ("7", Some(7)),
            ("Mon, 01 Jan 2024 00:01:30 GMT", Some(90)),
            ("18446744073709551615", Some(86_400)),
            ("Sun, 31 Dec 2023 00:00:00 GMT", None),
            ("0", None),
            ("-1", None),
            ("soon", None),
        ] {
            assert_eq!(retry_after(text, now), seconds.map(Duration::from_secs), "{text}");
        }
    }

    #[test]
    fn consent_is_the_allowed_origin_and_not_the_status() {
        let spacing_ms = |origin, rate| {
            let answer = Response::builder().header("webhook-allowed-origin", origin);
            let answer = answer.header("webhook-allowed-rate", rate).body(Vec::new()).unwrap();
            of_handshake(&answer, &sink(), "a.test", 0).ok().map(|spacing| spacing.as_millis())
        };
        assert_eq!(spacing_ms("A.test", "120"), Some(500));
        assert_eq!((spacing_ms("*", "*"), spacing_ms("*", "0")), (Some(0), Some(0)));
        assert_eq!(spacing_ms("b.test", "*"), None);
        assert!(of_handshake(&Response::new(Vec::new()), &sink(), "a.test", 0).is_err());
    }
}
