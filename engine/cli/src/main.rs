//! The `weirline` command. Data goes to stdout, progress and errors to stderr.
//!
//! The exit status is 0 when done, 1 on failure and 2 for wrong usage.

mod commands;
mod connection;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A durable CloudEvents broker.
#[derive(Parser)]
#[command(name = "weirline", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a completion script for a shell
    Completions(commands::completions::Arguments),
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Completions(arguments) => commands::completions::run(arguments),
    }
}

fn main() -> ExitCode {
    match run(Arguments::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // With stderr closed there is nobody to tell, and `eprintln!` would panic.
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
