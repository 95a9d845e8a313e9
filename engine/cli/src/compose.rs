//! Makes events from plain data and the flags that give their attributes, for `publish` and `request`.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde::de::IgnoredAny;
use weirline_record::time::format_rfc3339;
use weirline_record::{Data, Event, EventBuilder, Limits};

use crate::{text, values};

/// Unless another is given.
pub const SOURCE: &str = "/weirline/cli";
/// No node takes a larger event.
pub const MOST_DATA_BYTES: usize = 32 << 20;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Events from plain data")]
#[command(group = clap::ArgGroup::new("one_event").args(["data", "data_file", "no_data"]))]
pub struct Composer {
    /// The events' type. With it the input is plain data, and not CloudEvents
    #[arg(long = "type", short = 't', value_name = "TYPE")]
    pub event_type: Option<String>,
    /// The data of one event, in place of any input
    #[arg(
        long,
        short,
        value_name = "TEXT",
        requires = "event_type",
        conflicts_with = "file",
        allow_hyphen_values = true
    )]
    data: Option<String>,
    /// A file whose bytes are the data of one event; - is the standard input
    #[arg(long, value_name = "FILE", requires = "event_type", conflicts_with = "file")]
    data_file: Option<PathBuf>,
    /// One event without data, which deletes its key in a compacted topic
    #[arg(long, requires = "event_type", conflicts_with = "file")]
    no_data: bool,
    /// The events' source [default: /weirline/cli]
    #[arg(long, requires = "event_type")]
    source: Option<String>,
    /// The partitionkey; events with one key stay in order
    #[arg(long, short, requires = "event_type")]
    key: Option<String>,
    /// The events' subject
    #[arg(long, requires = "event_type")]
    subject: Option<String>,
    /// The id of the one event [default: a random UUID]
    #[arg(long, requires = "one_event")]
    id: Option<String>,
    /// Another attribute, such as correlationid=order-7; repeatable
    #[arg(long, short, visible_alias = "attr", value_name = "NAME=VALUE", value_parser = attribute, requires = "event_type")]
    attribute: Vec<(String, String)>,
    /// The data's media type [default: application/json for a JSON object or array, and otherwise text/plain]
    #[arg(long, value_name = "TYPE", requires = "event_type")]
    content_type: Option<String>,
}

fn attribute(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("give a name and a value, such as correlationid=order-7")?;
    let name = name.trim().to_ascii_lowercase();
    match name.as_str() {
        "id" | "type" | "source" | "data" => Err(format!("give that with --{name}")),
        "datacontenttype" => Err("give that with --content-type".to_owned()),
        _ => Ok((name, value.to_owned())),
    }
}

impl Composer {
    /// The data of the one event that the flags ask for, if they do.
    pub fn given_data(&self) -> anyhow::Result<Option<Vec<u8>>> {
        if self.no_data {
            return Ok(Some(Vec::new()));
        }
        let Some(path) = &self.data_file else { return Ok(self.data.clone().map(String::into_bytes)) };
        let (name, file) = text::open(path)?;
        text::read_bytes(file, MOST_DATA_BYTES).map(Some).with_context(|| format!("cannot read {name}"))
    }

    /// An event of now. `key` replaces that of the flag.
    pub fn event(&self, data: &[u8], key: Option<&str>, limits: &Limits) -> anyhow::Result<Event> {
        let (id, time) = (self.id.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string()), values::now_ms());
        let (source, time) = (self.source.as_deref().unwrap_or(SOURCE), format_rfc3339(time));
        let (media_type, data) = self.typed(data)?;
        let mut event = EventBuilder::new(&id, source, self.event_type.as_deref().unwrap_or_default())
            .attribute("time", time.as_str())
            .data(data);
        let attributes = self.attribute.iter().map(|(name, value)| (name.as_str(), Some(value.as_str())));
        let named = [
            ("datacontenttype", (data != Data::Absent).then_some(media_type)),
            ("subject", self.subject.as_deref()),
            ("partitionkey", key.or(self.key.as_deref())),
        ];
        for (name, value) in attributes.chain(named).filter_map(|(name, value)| Some((name, value?))) {
            event = event.attribute(name, value);
        }
        Ok(event.build(limits)?)
    }

    /// A lone number or word stays text, or `007` and `42` would arrive as different kinds of thing.
    fn typed<'a>(&'a self, data: &'a [u8]) -> anyhow::Result<(&'a str, Data<'a>)> {
        let (trimmed, is_text) = (data.trim_ascii(), str::from_utf8(data).is_ok());
        let is_json = || is_text && serde_json::from_slice::<IgnoredAny>(trimmed).is_ok();
        let declares_json = |declared: &str| {
            let essence = declared.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
            essence.ends_with("/json") || essence.ends_with("+json")
        };
        Ok(match self.content_type.as_deref() {
            _ if self.no_data => ("", Data::Absent),
            Some(declared) if declares_json(declared) => {
                ensure!(is_json(), "the data is not JSON, as --content-type says that it is");
                (declared, Data::Json(trimmed))
            }
            Some(declared) => (declared, Data::Bytes(data)),
            None if matches!(trimmed, [b'{' | b'[', ..]) && is_json() => ("application/json", Data::Json(trimmed)),
            None => (if is_text { "text/plain" } else { "application/octet-stream" }, Data::Bytes(data)),
        })
    }
}
