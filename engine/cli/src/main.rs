//! The `weirline` command. Data goes to stdout, progress and errors to stderr.
//!
//! The exit status is 0 when done, 1 on failure and 2 for wrong usage.

mod admin;
mod change;
mod commands;
mod compose;
mod confirm;
mod connection;
mod contexts;
mod interrupt;
mod output;
mod spelling;
mod text;
mod values;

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
    /// Run a node, or a cluster on this machine
    Serve(commands::serve::Arguments),
    /// Create, list, show, update, purge and delete topics
    Topic(commands::topic::Arguments),
    /// Create, list, show, update, seek and delete subscriptions
    #[command(visible_alias = "sub")]
    Subscription(commands::subscription::Arguments),
    /// Set, list, show and delete the JSON Schemas of a topic's event types
    Schema(commands::schema::Arguments),
    /// Publish the events of a file, or lines of text as events, over QUIC
    #[command(visible_aliases = ["pub", "produce"])]
    Publish(commands::publish::Arguments),
    /// Print a subscription's events, one a line, over QUIC
    Consume(commands::consume::Arguments),
    /// Print a topic's events as they come, or from a time on, without a subscription
    Tail(commands::tail::Arguments),
    /// Print the stored events that have an id
    Find(commands::find::Arguments),
    /// List and cancel the events that wait for their deliverafter
    Scheduled(commands::scheduled::Arguments),
    /// Print the latest event of a key in a compacted topic
    Get(commands::get::Arguments),
    /// Publish a request, and print its reply
    #[command(visible_alias = "req")]
    Request(commands::request::Arguments),
    /// Print the topics, subscriptions, links, agents and tenants as YAML, without secrets
    Export(commands::export::Arguments),
    /// Make the cluster match a file such as `export` writes
    Apply(commands::apply::Arguments),
    /// Keep the servers and credentials of each cluster under a name
    #[command(visible_alias = "ctx")]
    Context(commands::context::Arguments),
    /// Publish the rows of a PostgreSQL outbox table
    Relay(commands::relay::Arguments),
    /// Measure throughput and latency, over QUIC
    Bench(commands::bench::Arguments),
    /// Work out the cores, disks, network and nodes that a workload needs
    Plan(commands::plan::Arguments),
    /// List, replay and purge dead letters
    Dlq(commands::dlq::Arguments),
    /// Deliver a range of time again to one subscription, without moving its cursors
    Replay(commands::replay::Arguments),
    /// Show a flow's events as a tree of causes, and what became of each
    Trace(commands::trace::Arguments),
    /// Create, list, show, update and delete A2A agents
    Agent(commands::agent::Arguments),
    /// Create, list, show, update, promote and delete links that mirror other clusters' topics here
    Link(commands::link::Arguments),
    /// Show the cluster, and drain or remove a node
    Cluster(commands::cluster::Arguments),
    /// Create, list, show, update and delete tenants, with their quotas
    Tenant(commands::tenant::Arguments),
    /// Create, list and revoke tokens
    Token(commands::token::Arguments),
    /// Make an authority, and certificates for nodes and clients
    Cert(commands::cert::Arguments),
    /// Copy a running node or cluster, with its cursors, to a directory, to S3 or to one file
    Backup(commands::backup::Arguments),
    /// Check a backup, and load it into a cluster that has no topics, or one topic into any
    Restore(commands::backup::restore::Arguments),
    /// Verify, dump and repair the logs of a stopped node
    Log(commands::log::Arguments),
    /// Check this host and its cluster, and say how to mend each finding
    Doctor(commands::doctor::Arguments),
    /// Print the range of format versions that this build can work beside, as JSON
    FormatVersions,
    /// Write the manual pages into a directory
    Man(commands::man::Arguments),
    /// Print a completion script for a shell
    Completions(commands::completions::Arguments),
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(arguments) => commands::serve::run(arguments),
        Command::Topic(arguments) => commands::topic::run(arguments),
        Command::Subscription(arguments) => commands::subscription::run(arguments),
        Command::Schema(arguments) => commands::schema::run(arguments),
        Command::Publish(arguments) => commands::publish::run(arguments),
        Command::Consume(arguments) => commands::consume::run(arguments),
        Command::Tail(arguments) => commands::tail::run(arguments),
        Command::Find(arguments) => commands::find::run(arguments),
        Command::Scheduled(arguments) => commands::scheduled::run(arguments),
        Command::Get(arguments) => commands::get::run(arguments),
        Command::Request(arguments) => commands::request::run(arguments),
        Command::Export(arguments) => commands::export::run(arguments),
        Command::Apply(arguments) => commands::apply::run(arguments),
        Command::Context(arguments) => commands::context::run(arguments),
        Command::Relay(arguments) => commands::relay::run(arguments),
        Command::Bench(arguments) => commands::bench::run(arguments),
        Command::Plan(arguments) => commands::plan::run(arguments),
        Command::Dlq(arguments) => commands::dlq::run(arguments),
        Command::Replay(arguments) => commands::replay::run(arguments),
        Command::Trace(arguments) => commands::trace::run(arguments),
        Command::Agent(arguments) => commands::agent::run(arguments),
        Command::Link(arguments) => commands::link::run(arguments),
        Command::Cluster(arguments) => commands::cluster::run(arguments),
        Command::Tenant(arguments) => commands::tenant::run(arguments),
        Command::Token(arguments) => commands::token::run(arguments),
        Command::Cert(arguments) => commands::cert::run(arguments),
        Command::Backup(arguments) => commands::backup::run(arguments),
        Command::Restore(arguments) => commands::backup::restore::run(arguments),
        Command::Log(arguments) => commands::log::run(arguments),
        Command::Doctor(arguments) => commands::doctor::run(arguments),
        Command::FormatVersions => output::print(&serde_json::json!(weirline_broker::Versions::THIS_BUILD).to_string()),
        Command::Man(arguments) => commands::man::run(arguments),
        Command::Completions(arguments) => commands::completions::run(arguments),
    }
}

fn main() -> ExitCode {
    match run(Arguments::parse_from(spelling::usual(std::env::args_os().collect())).command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_two_flags_of_a_command_collide() {
        super::Arguments::command().debug_assert();
    }
}
