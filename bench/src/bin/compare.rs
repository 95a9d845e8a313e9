//! Runs Weirline, its ceilings and its peers in turn. `bench/compare` builds and starts it.

use clap::Parser;

fn main() -> anyhow::Result<()> {
    weirline_bench::compare::run(&weirline_bench::compare::Arguments::parse())
}
