//! Finds the keys in which two settings files differ. It gives no value, since some are secrets.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};

use crate::config::read_text;

/// Keys that name a file whose content is read only at the start.
const READ_AT_START: [&str; 2] = ["webhooks.ca_file", "otlp.ca_file"];

/// Each `table.key` of a file, with its value.
pub(super) struct Written(BTreeMap<String, String>);

impl Written {
    pub(super) fn of(file: &Table) -> Written {
        let entry = |key: String, value: &Value| {
            let path = value.as_str().filter(|_| READ_AT_START.contains(&key.as_str()));
            let content = path.and_then(|path| read_text("a file", path.as_ref()).ok());
            (key, content.unwrap_or_else(|| value.to_string()))
        };
        let tables = file.iter().filter_map(|(name, table)| Some((name, table.as_table()?)));
        let entries =
            tables.flat_map(|(name, table)| table.iter().map(move |(key, value)| (format!("{name}.{key}"), value)));
        Written(entries.map(|(key, value)| entry(key, value)).collect())
    }

    pub(super) fn changes_to(&self, new: &Written) -> impl Iterator<Item = String> + use<> {
        let keys = self.0.keys().chain(new.0.keys()).filter(|&key| self.0.get(key) != new.0.get(key));
        keys.cloned().collect::<BTreeSet<_>>().into_iter()
    }
}
