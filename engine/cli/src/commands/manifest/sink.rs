//! A subscription's sink in a manifest. Its secret and its headers' values cannot be read back, so they are never
//! exported, and a file that leaves them out leaves them as they are. No message here repeats one, or a URL's path.

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};
use weirline_broker::delivery::sink_origin;

use super::Settings;
use super::schema::unknown;
use crate::output::{cell, items};

const KEYS: [&str; 5] = ["url", "mode", "handshake", "secret", "headers"];

/// With the defaults filled in, and each secret written as `${NAME}` taken from that variable.
pub fn checked(sink: &mut Settings) -> anyhow::Result<()> {
    if let Some(key) = sink.keys().find(|key| !KEYS.contains(&key.as_str())) {
        return Err(unknown(key, KEYS.into_iter()));
    }
    let origin = sink.get("url").and_then(Value::as_str).and_then(sink_origin);
    ensure!(origin.is_some_and(|origin| origin.starts_with("http")), "url must be an http or https URL");
    let mode = sink.entry("mode").or_insert("binary".into());
    ensure!(
        ["binary", "structured", "data"].iter().any(|known| mode == known),
        "mode must be binary, structured or data"
    );
    ensure!(sink.entry("handshake").or_insert(false.into()).is_boolean(), "handshake must be true or false");
    sink.get_mut("secret").filter(|secret| !secret.is_null()).map_or(Ok(()), fill_in).context("secret")?;
    match sink.get_mut("headers") {
        None | Some(Value::Null) => Ok(()),
        Some(Value::Object(headers)) => headers.values_mut().try_for_each(fill_in).context("headers"),
        Some(_) => bail!("headers must be a mapping of names to values"),
    }
}

pub fn fill_in(secret: &mut Value) -> anyhow::Result<()> {
    let (mut rest, mut filled) = (secret.as_str().context("it must be text; put it in quotes")?, String::new());
    while let Some((before, (name, after))) = rest.split_once("${").and_then(|(a, b)| Some((a, b.split_once('}')?))) {
        let value = std::env::var(name).ok().filter(|value| !value.is_empty());
        filled.extend([before, &value.with_context(|| format!("the variable {name} is not set"))?]);
        rest = after;
    }
    *secret = (filled + rest).into();
    Ok(())
}

/// A view's sink as a file has it.
pub fn exported(view: &Value) -> Value {
    let mut sink = json!({"url": view["url"], "mode": view["mode"], "handshake": view["handshake"]});
    sink.as_object_mut().into_iter().for_each(|sink| sink.retain(|_, value| *value != "binary" && *value != false));
    sink
}

pub fn has_secrets(view: &Value) -> bool {
    view["signed"] == true || !items(&view["headers"]).is_empty()
}

/// Whether the file gives a value that may or may not be the one in force.
pub fn gives_secrets(wanted: &Value) -> bool {
    wanted["secret"].is_string() || wanted["headers"].as_object().is_some_and(|headers| !headers.is_empty())
}

/// What can be told of the sink of `view`, and of the sink once `wanted` is applied. Neither holds a secret.
pub fn compared(view: &Value, wanted: &Value) -> anyhow::Result<[Value; 2]> {
    let origin = |sink: &Value| sink["url"].as_str().and_then(sink_origin).unwrap_or_default();
    let (old_origin, new_origin) = (origin(view), origin(wanted));
    let cut = |origin: &str| format!("{origin}/...");
    let old = json!({
        "url": cut(&old_origin), "mode": view["mode"], "handshake": view["handshake"], "signed": view["signed"],
        "headers": view["headers"],
    });
    let old = if view.is_null() { Value::Null } else { old };
    if wanted.is_null() {
        return Ok([old, Value::Null]);
    }
    let mut headers: Vec<String> = match wanted.get("headers") {
        Some(given) => given.as_object().into_iter().flatten().map(|(name, _)| name.to_ascii_lowercase()).collect(),
        None => items(&view["headers"]).iter().map(cell).collect(),
    };
    headers.sort();
    ensure!(
        wanted.get("headers").is_some() || headers.is_empty() || old_origin == new_origin,
        "the sink's headers ({}) may hold credentials, and its new URL has another origin; give them again under \
         headers, or drop them with `headers: {{}}`",
        headers.join(",")
    );
    let has_other_path = old_origin == new_origin && wanted["url"] != view["url"] && wanted["url"] != cut(&old_origin);
    let new = json!({
        "url": cut(&new_origin) + if has_other_path { " (changed)" } else { "" },
        "mode": wanted["mode"], "handshake": wanted["handshake"], "headers": headers,
        "signed": wanted.get("secret").map_or(view["signed"] == true, Value::is_string),
    });
    Ok([old, new])
}
