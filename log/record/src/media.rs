//! What a media type says about how data can be shown in JSON.

use crate::EventRef;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Media {
    Json,
    /// Text that claims no encoding other than UTF-8.
    Text,
    Other,
}

impl Media {
    /// An event that declares no type holds JSON, as the JSON format implies.
    pub fn of(event: EventRef<'_>) -> Media {
        match event.text("datacontenttype") {
            None | Some("application/json") => Media::Json,
            Some(declared) => Media::parse(&declared.to_ascii_lowercase()),
        }
    }

    fn parse(declared: &str) -> Media {
        let (kind, subtype) = essence(declared).split_once('/').unwrap_or_default();
        let syntax = subtype.rsplit('+').next().unwrap_or(subtype);
        let charset = declared.split(';').skip(1).find_map(|parameter| parameter.trim().strip_prefix("charset="));
        match charset.map(|name| name.trim_matches('"')) {
            _ if syntax == "json" => Media::Json,
            Some("utf-8" | "utf8" | "us-ascii") => Media::Text,
            None if kind == "text" || matches!(syntax, "xml" | "yaml" | "x-www-form-urlencoded") => Media::Text,
            _ => Media::Other,
        }
    }
}

/// The type and subtype, without parameters.
pub(crate) fn essence(declared: &str) -> &str {
    declared.split(';').next().unwrap_or(declared).trim()
}
