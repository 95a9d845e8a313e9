//! A link in a manifest. Its token cannot be read back, so it is never exported, and a file without it keeps it.

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;
use weirline_services::links::checked_servers;

use super::schema::unknown;
use super::{Settings, sink};
use crate::values;

/// Those that a view shows.
pub const SHOWN: [&str; 4] = ["server", "topics", "ca", "tenant"];

/// In the spelling of a view, and with a token written as `${NAME}` taken from that variable.
pub fn checked(mut link: Settings) -> anyhow::Result<Settings> {
    let known = || SHOWN.into_iter().chain(["token"]);
    for (key, value) in &link {
        ensure!(known().any(|known| known == key), unknown(key, known()));
        ensure!(value.is_string() || value.is_null(), "{key} must be text; put it in quotes");
    }
    let pattern =
        link.get("topics").and_then(Value::as_str).context("it needs topics, a pattern such as 'orders.*'")?;
    values::name_or_pattern(pattern).map_err(|rule| anyhow!("topics: {rule}"))?;
    let server =
        link.get("server").and_then(Value::as_str).context("it needs server, the URL of a node of the source")?;
    // The server has the last word on private addresses.
    let servers = checked_servers(server, true).map_err(|problem| anyhow!(problem.detail))?;
    link.insert("server".into(), servers.join(",").into());
    link.get_mut("token").filter(|token| !token.is_null()).map_or(Ok(()), sink::fill_in).context("token")?;
    Ok(link)
}

/// A view as a file has it.
pub fn exported(view: &Settings) -> Settings {
    let shown = view.iter().filter(|(name, value)| SHOWN.contains(&name.as_str()) && !value.is_null());
    shown.map(|(name, value)| (name.clone(), value.clone())).collect()
}

pub fn has_state(view: &Settings, state: &str) -> bool {
    view.get("state").is_some_and(|own| own == state)
}

/// Whether a link keeps this topic or subscription, so that no file does.
pub fn is_linked(view: &Settings) -> bool {
    view.contains_key("link")
}
