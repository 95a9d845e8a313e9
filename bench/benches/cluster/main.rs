//! A cluster of three processes with default settings: failover, a stopped follower, full load and idle partitions.
//!
//! `cargo bench -p weirline-bench --bench cluster [-- PART...]` runs all parts, or those named. It prints each figure
//! beside its target, and fails if one is missed.

// The clients of the fault scenarios, so that a failover is judged as well as timed.
#[allow(dead_code, unused_imports, reason = "the scenarios use more of them")]
#[path = "../../../tests/e2e/tests/cluster/clients/mod.rs"]
mod clients;
mod failover;
mod idle;
mod load;

use std::process::ExitCode;

/// Each part prints its figures, and says whether they meet its targets.
type Part = (&'static str, fn() -> bool);

const PARTS: [Part; 4] = [
    ("failover", failover::measure),
    ("stopped-follower", load::stopped_follower),
    ("full-load", load::elections),
    ("idle", idle::measure),
];

fn main() -> ExitCode {
    let named: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if let Some(unknown) = named.iter().find(|name| PARTS.iter().all(|(part, _)| part != name)) {
        eprintln!("there is no part {unknown:?}; the parts are {}", PARTS.map(|(part, _)| part).join(", "));
        return ExitCode::from(2);
    }
    let mut all_met = true;
    for (name, measure) in PARTS.iter().filter(|(part, _)| named.is_empty() || named.iter().any(|name| name == part)) {
        println!("== {name}");
        let met = measure();
        println!("{}\n", if met { "met" } else { "MISSED" });
        all_met &= met;
    }
    if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
