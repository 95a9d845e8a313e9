//! Storage on a real node, over time and over size: `soak` and `restart`. Name one, or both run.
//!
//! The node's data goes below `TMPDIR`. Each exits with a failure if what should stay level does not.

mod probe;
mod restart;
mod soak;

use std::process::ExitCode;

/// A number from the environment. Under `cargo test`, which only checks that a benchmark runs, it is `small`.
fn setting(name: &str, default: u64, small: u64) -> u64 {
    match std::env::var(name) {
        Ok(text) => text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")),
        Err(_) if is_measuring() => default,
        Err(_) => small,
    }
}

fn is_measuring() -> bool {
    std::env::args().any(|argument| argument == "--bench")
}

fn main() -> ExitCode {
    let names: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let is_chosen = |name: &str| names.is_empty() || names.iter().any(|chosen| chosen == name);
    let restart_is_flat = !is_chosen("restart") || restart::run();
    let soak_is_level = !is_chosen("soak") || soak::run();
    ExitCode::from(u8::from(is_measuring() && !(restart_is_flat && soak_is_level)))
}
