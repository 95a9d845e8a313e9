//! Reads a JSON body into a request, with errors that name the field and suggest the nearest valid name.

use serde::de::DeserializeOwned;

use crate::fault::{Fault, Kind};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub(crate) fn without_mark(body: &[u8]) -> &[u8] {
    body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body)
}

/// An empty body is `{}`.
pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Fault> {
    let body = without_mark(body);
    let body = match body.trim_ascii_start().first() {
        None => b"{}",
        Some(b'{') => body,
        // serde would take a list as the fields in order, and `[]` as a request to do the default.
        Some(_) => return Err(Fault::new(Kind::InvalidBody, "the body must be a JSON object")),
    };
    let mut deserializer = serde_json::Deserializer::from_slice(body);
    let request = serde_path_to_error::deserialize(&mut deserializer)
        .map_err(|error| explain(&error.path().to_string(), error.inner()))?;
    deserializer.end().map_err(|error| explain(".", &error))?;
    Ok(request)
}

fn explain(path: &str, error: &serde_json::Error) -> Fault {
    let message = error.to_string();
    if !error.is_data() {
        return Fault::new(Kind::InvalidBody, format!("the body is not valid JSON: {message}"));
    }
    let message = message.rsplit_once(" at line ").map_or(message.as_str(), |(message, _)| message);
    let detail = match (message.split_once("`, expected "), message.split_once(" `")) {
        (Some((found, expected)), Some((what @ ("unknown field" | "unknown variant"), _))) => {
            let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
            let name = found.get(what.len() + 2..).unwrap_or_default();
            match what {
                "unknown field" => format!("unknown field {path:?}; {}", advice(name, &known)),
                _ => format!("{path}: unknown value {name:?}; {}", advice(name, &known)),
            }
        }
        _ if message.ends_with("there are no fields") => format!("unknown field {path:?}; {}", advice(path, &[])),
        // What was found there may be a credential.
        _ if path.starts_with("sink.secret") || path.starts_with("sink.headers") => {
            format!("{path}: sink.secret must be a string, and sink.headers an object of strings")
        }
        _ if path == "." => in_plain_words(message),
        _ => format!("{path}: {}", in_plain_words(message)),
    };
    Fault::new(Kind::InvalidBody, detail)
}

fn in_plain_words(message: &str) -> String {
    let Some((found, expected)) = message.rsplit_once(", expected ") else { return message.to_owned() };
    let expected = match expected {
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number, 0 or more",
        "a sequence" => "a list",
        _ if expected == "a map" || expected.starts_with("struct ") => "an object",
        _ => expected,
    };
    format!("{found}, expected {expected}")
}

/// What to tell someone who wrote `name` where only `known` will do.
pub(crate) fn advice(name: &str, known: &[&str]) -> String {
    let name: String = name.chars().take(64).flat_map(char::to_lowercase).collect();
    let scored = known.iter().map(|candidate| (strsim::jaro_winkler(&name, candidate), candidate));
    match scored.max_by(|left, right| left.0.total_cmp(&right.0)) {
        None => "none is expected here".to_owned(),
        Some((score, nearest)) if score > 0.8 => format!("did you mean {nearest:?}?"),
        Some(_) => format!("expected one of: {}", known.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use weirline_broker::delivery::{SettleRequest, SubscriptionRequest};

    use super::*;

    #[test]
    fn empty_body_means_defaults() {
        for body in ["", " \r\n", "{}", "\u{feff}{}"] {
            assert!(parse::<SubscriptionRequest>(body.as_bytes()).unwrap().mode.is_none());
        }
        assert_eq!(parse::<SettleRequest>(b"").unwrap_err().detail(), "missing field `delivery_ids`");
    }

    #[test]
    fn refusal_names_the_field_and_the_nearest_valid_name() {
        let cases = [
            (r#"{"maxAttempts": 1}"#, r#"unknown field "maxAttempts"; did you mean "max_attempts"?"#),
            (r#"{"sink": {"secert": "x"}}"#, r#"unknown field "sink.secert"; did you mean "secret"?"#),
            (r#"{"zzz": 1}"#, r#"unknown field "zzz"; expected one of: mode, start, filters,"#),
            (r#"{"mode": "broadcst"}"#, r#"mode: unknown value "broadcst"; did you mean "broadcast"?"#),
            (r#"{"backoff_ms": [1, -2]}"#, "backoff_ms[1]: invalid value: integer `-2`, expected a whole number"),
            (r#"{"ordered": true, "ordered": false}"#, "duplicate field `ordered`"),
            (r#"{"ordered": tru}"#, "the body is not valid JSON: expected ident at line 1 column 16"),
            ("{} {}", "the body is not valid JSON: trailing characters"),
            ("[]", "the body must be a JSON object"),
            ("mode=broadcast", "the body must be a JSON object"),
        ];
        for (body, expected) in cases {
            let fault = parse::<SubscriptionRequest>(body.as_bytes()).unwrap_err();
            assert!(fault.detail().starts_with(expected), "{body} gave {}", fault.detail());
        }
    }
}
