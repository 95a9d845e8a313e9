//! The options of `weirline subscription` that make it a webhook.

use serde_json::Value;

use crate::output::cell;
use crate::values;

#[derive(clap::Args)]
#[group(id = "webhook")]
pub struct Options {
    /// POST each event to this URL; with the options below it replaces the whole sink, and resumes a suspended one
    #[arg(long, value_name = "URL")]
    sink: Option<String>,
    /// The form of the requests [default: binary]
    #[arg(long, value_name = "MODE", requires = "sink", value_parser = ["binary", "structured", "data"])]
    sink_mode: Option<String>,
    /// Sign the requests by Standard Webhooks, with a secret such as whsec_<base64>
    #[arg(long, value_name = "SECRET", env = "WEIRLINE_SINK_SECRET", hide_env_values = true)]
    sink_secret: Option<String>,
    /// A header to send with each request, such as 'Authorization: Bearer ...'; repeatable
    #[arg(long, value_name = "HEADER", requires = "sink")]
    sink_header: Vec<String>,
    /// Ask the receiver for its consent first, with an OPTIONS request
    #[arg(long, requires = "sink")]
    sink_handshake: bool,
    /// Remove the sink
    #[arg(long, conflicts_with = "sink")]
    no_sink: bool,
}

impl Options {
    /// The request's `sink`, if it is to change.
    pub fn body(self) -> Option<Value> {
        if self.no_sink {
            return Some(Value::Null);
        }
        // The server refuses a line that is no header, and unlike a usage error it does not repeat the credential.
        let headers = self.sink_header.iter().map(|line| line.split_once(':').unwrap_or(("", "")));
        Some(values::given([
            ("url", Some(self.sink?.into())),
            ("mode", self.sink_mode.map(Value::from)),
            ("secret", self.sink_secret.map(Value::from)),
            ("headers", Some(headers.map(|(name, value)| (name.trim(), value.trim())).collect())),
            ("handshake", Some(self.sink_handshake.into())),
        ]))
    }
}

/// A subscription's `sink`, on one line.
pub fn describe(sink: &Value) -> String {
    if sink.is_null() {
        return cell(sink);
    }
    let traits = ["signed", "handshake", "suspended"].into_iter().filter(|name| sink[name] == true);
    let traits: String = traits.map(|name| format!(", {name}")).collect();
    format!("{} ({}{traits})", cell(&sink["url"]), cell(&sink["mode"]))
}
