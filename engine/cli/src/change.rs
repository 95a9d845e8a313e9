//! What a `create` or an `update` did to something that existed, by comparing it before and after.

use serde_json::Value;

use crate::admin::{Admin, Answer};
use crate::output::cell;
use crate::values::{show_bytes, show_duration};

/// A longer value is not shown.
const SHOWN_BYTES: usize = 200;

pub struct Applied {
    pub answer: Answer,
    /// `null` if there was nothing to see.
    before: Value,
    given: Value,
}

impl Applied {
    pub fn create(admin: &Admin, path: &str, given: Value) -> anyhow::Result<Applied> {
        // The PUT reports any failure that matters.
        let before = admin.get(path).and_then(|view| view.json()).unwrap_or_default();
        Ok(Applied { answer: admin.put(path, &given)?, before, given })
    }

    pub fn update(admin: &Admin, path: &str, given: Value) -> anyhow::Result<Applied> {
        // The PUT alone would create something under a mistyped name.
        let before = admin.get(path)?.json()?;
        Ok(Applied { answer: admin.put(path, &given)?, before, given })
    }

    /// Whether the setting was given, and is not what it was.
    pub fn altered(&self, after: &Value, setting: &str) -> bool {
        self.given.get(setting).is_some() && self.before[setting] != after[setting]
    }

    /// For a view that has the given settings as its own members.
    pub fn of_settings(&self, after: &Value) -> String {
        self.describe(&self.before, after, &self.given)
    }

    /// For a view that has its settings, and nothing else, in one member.
    pub fn of_member(&self, after: &Value, member: &str) -> String {
        let (before, after) = (&self.before[member], &after[member]);
        let names = [before, after].into_iter().filter_map(Value::as_object).flatten();
        self.describe(before, after, &names.map(|(name, _)| (name.clone(), Value::Null)).collect())
    }

    fn describe(&self, before: &Value, after: &Value, names: &Value) -> String {
        let change = |name: &String| match [before, after].map(|view| shown(name, &view[name])) {
            // A view leaves out its secrets, and its URL may hold one.
            _ if name == "sink" => Some(format!("sink was {}", if after[name].is_null() { "removed" } else { "set" })),
            _ if self.before.is_null() => Some(format!("{name} was set")),
            _ if before[name] == after[name] => None,
            [old, new] if old.len().max(new.len()) > SHOWN_BYTES => Some(format!("{name} changed")),
            [old, new] => Some(format!("{} changed from {old} to {new}", name.trim_end_matches("_ms"))),
        };
        let changes: Vec<_> = names.as_object().into_iter().flat_map(|names| names.keys()).filter_map(change).collect();
        if changes.is_empty() { "nothing changed".to_owned() } else { crate::output::printable(&changes.join(", ")) }
    }
}

pub fn shown(name: &str, value: &Value) -> String {
    match value {
        Value::Null => "none".to_owned(),
        Value::Array(items) if items.is_empty() => "none".to_owned(),
        Value::Array(items) => items.iter().map(|item| shown(name, item)).collect::<Vec<_>>().join(","),
        Value::Number(_) if name.ends_with("_ms") => show_duration(value),
        Value::Number(_) if name.contains("bytes") => show_bytes(value),
        _ => cell(value),
    }
}
