//! The `[webhooks]` table of a node's file.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// As written. The engine is given what it comes to, and the senders ask the engine.
    pub allow_private_targets: Option<bool>,
    /// The name that requests give as their `WebHook-Request-Origin`.
    pub origin: String,
    /// Requests in flight to one sink.
    pub concurrency: usize,
    /// Each core's connections. Past it, a sink still gets one.
    pub connections: usize,
    /// Authorities to trust beside the system's. They are given to the HTTP client.
    pub ca_file: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            allow_private_targets: None,
            origin: "weirline".to_owned(),
            concurrency: 16,
            connections: 1024,
            ca_file: None,
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<(), String> {
        let in_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-.".contains(&byte);
        if !(1..=253).contains(&self.origin.len()) || !self.origin.bytes().all(in_name) {
            return Err("webhooks.origin must be a DNS name, such as events.example.com".into());
        }
        if !(1..=1024).contains(&self.concurrency) {
            return Err("webhooks.concurrency must be from 1 to 1024".into());
        }
        Ok(())
    }
}
