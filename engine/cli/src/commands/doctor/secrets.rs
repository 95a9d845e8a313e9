//! Keeps secrets out of a support bundle.
//!
//! A text in the settings is kept only under a key that is known to be harmless, so a setting that is added later, or
//! a secret under a mistyped key, is hidden too. Whatever was hidden there is also struck from every other file.

use toml::{Table, Value};

const HIDDEN: &str = "[hidden]";
const HARMLESS_KEYS: &[&str] =
    &["data_dir", "http", "quic", "kafka", "peer", "advertise", "name", "topology", "seeds", "allowed_hosts"];
/// A shorter text would be struck out of unrelated words.
const SHORTEST_STRUCK_BYTES: usize = 6;

pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn new(tokens: &[&str]) -> Secrets {
        Secrets(tokens.iter().map(|&token| token.to_owned()).collect())
    }

    /// The settings without their comments and secrets. Of a file that is not TOML nothing is safe to show.
    pub fn take_from_settings(&mut self, text: &str) -> String {
        let Ok(mut table) = text.trim_start_matches('\u{feff}').parse::<Table>() else {
            return "# The file is left out, because it is not valid TOML.\n".into();
        };
        table.iter_mut().for_each(|(key, value)| self.take_from(key, value));
        table.to_string()
    }

    fn take_from(&mut self, key: &str, value: &mut Value) {
        match value {
            Value::Table(table) if key != "seeds" => {
                table.iter_mut().for_each(|(key, value)| self.take_from(key, value))
            }
            Value::Array(values) => values.iter_mut().for_each(|value| self.take_from(key, value)),
            Value::String(text) if !HARMLESS_KEYS.contains(&key) && !key.ends_with("_file") => {
                self.0.push(std::mem::replace(text, HIDDEN.into()));
            }
            _ => {}
        }
    }

    pub fn strike_from(&self, text: &str) -> String {
        let kept: String = text.split_inclusive('\n').filter(|line| !quotes_the_settings(line)).collect();
        let secrets = self.0.iter().filter(|secret| secret.len() >= SHORTEST_STRUCK_BYTES);
        secrets.fold(kept, |text, secret| text.replace(secret, HIDDEN))
    }
}

/// An error in the settings shows the line at fault, as in `3 | token = "..."`.
fn quotes_the_settings(line: &str) -> bool {
    line.split_once(" | ").is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok())
}
