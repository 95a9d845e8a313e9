//! Runs Weirline, its ceilings and its peers in turn. `bench/compare` builds and starts it.
//!
//! It is an example because `cargo install --git` must find only one package with a binary.

use clap::Parser;

fn main() -> anyhow::Result<()> {
    weirline_bench::compare::run(&weirline_bench::compare::Arguments::parse())
}
