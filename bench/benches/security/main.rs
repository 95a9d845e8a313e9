//! What authentication and quotas cost, and how well a quota shields one tenant from another.
//!
//! `cargo bench -p weirline-bench --bench security [-- cost|flood]` prints each figure beside its target, and fails if
//! one is missed. Runs with and without the thing measured take turns, and a figure is the median of their ratios.

mod cost;
mod flood;
mod rig;

use std::process::ExitCode;

fn main() -> ExitCode {
    let named: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let met = match Vec::from_iter(named.iter().map(String::as_str))[..] {
        [] => cost::measure() & flood::measure(),
        ["cost"] => cost::measure(),
        ["flood"] => flood::measure(),
        _ => {
            eprintln!("name one part, cost or flood, or none for both");
            return ExitCode::from(2);
        }
    };
    println!("{}", if met { "met" } else { "MISSED" });
    if met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
