//! Spellings from other brokers' commands that the parser's aliases cannot express.

use std::ffi::OsString;

use clap::{Args, Command};

use crate::commands::subscription;
use crate::connection::Connection;

/// The command line in the form that the parser knows.
///
/// Connection flags may stand before the command. `sub` is `subscription` before one of its actions. Before a topic it
/// subscribes: as `consume` if a subscription is named, and otherwise as `tail`.
pub fn usual(mut words: Vec<OsString>) -> Vec<OsString> {
    let Some(rest) = words.get_mut(1..) else { return words };
    let flags = leading_flags(rest);
    if let Some(start) = rest.get_mut(..=flags) {
        start.rotate_right(1);
    }
    if let [command, rest @ ..] = rest
        && command == "sub"
    {
        let actions = subscription::Arguments::augment_args(Command::new("subscription"));
        let is_action = |word: &&OsString| {
            actions.find_subcommand(word).is_some() || ["help", "-h", "--help"].iter().any(|help| word == help)
        };
        if rest.get(leading_flags(rest)).is_some_and(|word| !is_action(&word)) {
            let has_name = rest.iter().any(|word| word.to_string_lossy().split('=').next() == Some("--subscription"));
            *command = if has_name { "consume" } else { "tail" }.into();
        }
    }
    words
}

/// How many words at the start are connection flags and their values.
fn leading_flags(words: &[OsString]) -> usize {
    let (connection, mut count) = (Connection::augment_args(Command::new("connection")), 0);
    while let Some(word) = words.get(count).and_then(|word| word.to_str()?.strip_prefix("--"))
        && let Some(flag) = connection.get_arguments().find(|flag| flag.get_long() == word.split('=').next())
    {
        count += if flag.get_action().takes_values() && !word.contains('=') { 2 } else { 1 };
    }
    count
}

#[cfg(test)]
mod tests {
    #[test]
    fn flags_may_lead_and_sub_means_what_follows_it() {
        for (typed, meant) in [
            ("w --context prod --json topic ls", "w topic --context prod --json ls"),
            ("w --server=a sub ls t", "w sub --server=a ls t"),
            ("w sub --tenant ls orders", "w tail --tenant ls orders"),
            ("w sub orders --subscription=s", "w consume orders --subscription=s"),
            ("w sub --help", "w sub --help"),
            ("w --version", "w --version"),
            ("w --server", "w --server"),
            ("w", "w"),
        ] {
            assert_eq!(super::usual(typed.split(' ').map(Into::into).collect()).join(" ".as_ref()), meant);
        }
    }
}
