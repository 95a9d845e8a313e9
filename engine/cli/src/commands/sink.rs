//! The options of `weirline subscription` that make it a webhook, and a sink as the command shows it.

use anyhow::{Context, ensure};
use serde_json::Value;
use weirline_broker::delivery::sink_origin;

use crate::admin::{Admin, status_of};
use crate::output::{cell, items};
use crate::values;

const SECRET_VARIABLE: &str = "WEIRLINE_SINK_SECRET";

#[derive(clap::Args, Default, PartialEq)]
#[group(id = "webhook")]
pub struct Options {
    /// POST each event to this URL. A sink keeps the settings that are not given, and a suspended one resumes
    #[arg(long, value_name = "URL")]
    sink: Option<String>,
    /// The form of the requests [default: binary]
    #[arg(long, value_name = "MODE", value_parser = ["binary", "structured", "data"])]
    sink_mode: Option<String>,
    /// Sign the requests by Standard Webhooks, with a secret such as whsec_<base64> [with --sink, default:
    /// $WEIRLINE_SINK_SECRET]
    #[arg(long, value_name = "SECRET")]
    sink_secret: Option<String>,
    /// Stop signing the requests
    #[arg(long, conflicts_with = "sink_secret")]
    no_sink_secret: bool,
    /// A header to send with each request, such as 'Authorization: Bearer ...'; repeatable, and replaces all before
    #[arg(long, value_name = "HEADER")]
    sink_header: Vec<String>,
    /// Remove the sink's headers
    #[arg(long, conflicts_with = "sink_header")]
    no_sink_headers: bool,
    /// Ask the receiver for its consent first, with an OPTIONS request
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    sink_handshake: Option<bool>,
    /// Remove the sink
    #[arg(long, conflicts_with_all = [
        "sink", "sink_mode", "sink_secret", "no_sink_secret", "sink_header", "no_sink_headers", "sink_handshake",
    ])]
    no_sink: bool,
}

impl Options {
    /// The request's `sink`, if the subscription at `path` is to get another.
    pub fn body(self, admin: &Admin, path: &str) -> anyhow::Result<Option<Value>> {
        if self.no_sink || self == Options::default() {
            return Ok(self.no_sink.then_some(Value::Null));
        }
        let old = match admin.get(path) {
            Err(error) if status_of(&error) == Some(404) => Value::Null,
            answer => answer?.json()?["sink"].take(),
        };
        let inherited = self.sink.as_ref().and_then(|_| std::env::var(SECRET_VARIABLE).ok());
        let url = self.sink.as_deref().or(old["url"].as_str());
        let url = url.context("the subscription has no sink to change; give one with --sink URL")?;
        let gives_headers = self.no_sink_headers || !self.sink_header.is_empty();
        // A URL without an origin is left to the server, which says what is wrong with it.
        let moves = sink_origin(url).is_some_and(|new| Some(new) != old["url"].as_str().and_then(sink_origin));
        ensure!(
            gives_headers || !moves || items(&old["headers"]).is_empty(),
            "the sink's headers ({}) may hold credentials, and the new URL has another origin; give them again with \
             --sink-header, or drop them with --no-sink-headers",
            cell(&old["headers"])
        );
        // The server refuses a line that is no header, and unlike a usage error it does not repeat the credential.
        let headers = self.sink_header.iter().map(|line| line.split_once(':').unwrap_or(("", "")));
        let kept = |name: &str| Some(old[name].clone()).filter(|value| !value.is_null());
        let secret = self.sink_secret.or(inherited).map(Value::from);
        Ok(Some(values::given([
            ("url", Some(url.into())),
            ("mode", self.sink_mode.map(Value::from).or_else(|| kept("mode"))),
            ("secret", if self.no_sink_secret { Some(Value::Null) } else { secret }),
            ("headers", gives_headers.then(|| headers.map(|(name, value)| (name.trim(), value.trim())).collect())),
            ("handshake", self.sink_handshake.map(Value::from).or_else(|| kept("handshake"))),
        ])))
    }
}

/// A subscription's `sink`, as labelled lines.
pub fn describe(sink: &Value) -> Vec<(&'static str, String)> {
    if sink.is_null() {
        return vec![("Sink", cell(sink))];
    }
    let traits = ["signed", "handshake", "suspended"].into_iter().filter(|name| sink[name] == true);
    let traits: String = traits.map(|name| format!(", {name}")).collect();
    let meaning = match (sink["state"].as_str(), sink["suspended_because"].as_str(), sink["retry_at"].as_str()) {
        (_, Some("token_revoked"), _) => {
            format!(": token {} was revoked; take it over with `subscription update --sink URL`", cell(&sink["owner"]))
        }
        (_, Some("secrets_missing"), _) => {
            ": a link brought it without its secrets; give it again with `subscription update --sink URL`".to_owned()
        }
        (_, Some(_), _) => ": it answered 410; resume it with `subscription update --sink URL`".to_owned(),
        (Some("held"), ..) => ": until `weirline restore --resume`, or on a mirror `weirline link promote`".to_owned(),
        (_, _, Some(time)) => format!(": it asked for no request until {time}"),
        (Some("paused"), ..) => ": events wait, and it is probed until it answers".to_owned(),
        _ => String::new(),
    };
    let error = sink["last_error"].as_str().map(|error| format!("{error} (at {})", cell(&sink["last_error_at"])));
    vec![
        ("Sink", format!("{} ({}{traits})", cell(&sink["url"]), cell(&sink["mode"]))),
        ("Sink headers", cell(&sink["headers"])),
        ("Sink state", cell(&sink["state"]) + &meaning),
        ("Last error", cell(&error.into())),
    ]
}
