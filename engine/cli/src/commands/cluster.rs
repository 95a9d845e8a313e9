//! `weirline cluster`: see the members, leases and lag, and take a node out of service.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use serde_json::{Value, json};

use super::subscription;
use crate::admin::{Admin, Answer, Problem};
use crate::connection::Connection;
use crate::output::{self, cell, counted, items};
use crate::values;

const CLUSTER: &str = "/v1/cluster";
const POLL_PAUSE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the members with their leaders and leases, and each subscription's lag
    Status,
    /// Move leadership off a node, and each replica that another node can take
    Drain(Departure),
    /// Move everything off a node, up or down, and drop it from the cluster
    Remove(Departure),
    /// End a drain or a removal, so that the node is given work again
    Resume {
        /// The node's id
        node: u32,
    },
}

#[derive(clap::Args)]
struct Departure {
    /// The node's id
    node: u32,
    /// Return once the move is done, and fail if that takes longer than this
    #[arg(long, value_name = "DURATION", value_parser = values::duration_ms, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "1h")]
    wait: Option<u64>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&arguments.connection)?;
    match arguments.action {
        Action::Status => {
            let status = gather(&admin)?;
            output::print(&if arguments.connection.json { status.to_string() } else { describe(&status) })
        }
        Action::Drain(departure) => {
            let answer = admin.post(&format!("{CLUSTER}/nodes/{}/drain", departure.node), &json!({}))?;
            let is_drained = |cluster: &Value, node: &Value| node["leaders"] == 0 && cluster["moving_partitions"] == 0;
            follow(&admin, answer, departure, ["being drained", "drained"], is_drained)
        }
        Action::Remove(departure) => {
            let answer = admin.delete(&format!("{CLUSTER}/nodes/{}", departure.node))?;
            follow(&admin, answer, departure, ["being removed", "removed"], |_, node| node.is_null())
        }
        Action::Resume { node } => {
            let answer = admin.post(&format!("{CLUSTER}/nodes/{node}/resume"), &json!({}))?;
            admin.print(&answer, |_| format!("Node {node} is given work again"))
        }
    }
}

/// `is_done` is given the cluster and the node's entry in it, or `null` if there is none.
fn follow(
    admin: &Admin,
    mut answer: Answer,
    Departure { node, wait }: Departure,
    [begun, done]: [&str; 2],
    is_done: impl Fn(&Value, &Value) -> bool,
) -> anyhow::Result<()> {
    let Some(wait_ms) = wait else {
        return admin.print(&answer, |_| format!("Node {node} is {begun}; follow it with `weirline cluster status`"));
    };
    let started = Instant::now();
    loop {
        let cluster = answer.json()?;
        let entry = items(&cluster["nodes"]).iter().find(|entry| entry["id"] == node).unwrap_or(&Value::Null);
        if is_done(&cluster, entry) {
            return admin.print(&answer, |_| format!("Node {node} is {done}"));
        }
        ensure!(entry["state"] != "up", "node {node} has been resumed");
        if started.elapsed() >= Duration::from_millis(wait_ms) {
            let (leaders, replicas) = (&entry["leaders"], &entry["replicas"]);
            bail!("node {node} is still {begun}: it leads {leaders} partitions and holds {replicas}; the move goes on");
        }
        std::thread::sleep(POLL_PAUSE);
        answer = admin.get(CLUSTER)?;
    }
}

/// The cluster, with the tenant's `subscriptions` and each node's number of `leases` on their cursors.
fn gather(admin: &Admin) -> anyhow::Result<Value> {
    let mut status = Value::Object(admin.get(CLUSTER)?.parse()?);
    // The members matter most in an outage, which is when the rest cannot be had.
    let listed =
        subscriptions(admin).inspect_err(|error| output::note(&format!("warning: no leases or lag: {error:#}")));
    let Ok(listed) = listed else { return Ok(status) };
    let mut leases = BTreeMap::<u64, u64>::new();
    for holder in listed.iter().flat_map(|view| items(&view["cursors"])).filter_map(|cursor| cursor["holder"].as_u64())
    {
        *leases.entry(holder).or_default() += 1;
    }
    for node in status["nodes"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        let held = node.get("id").and_then(Value::as_u64).and_then(|id| leases.get(&id));
        node.insert("leases".to_owned(), held.copied().unwrap_or(0).into());
    }
    status["subscriptions"] = listed.into();
    Ok(status)
}

fn subscriptions(admin: &Admin) -> anyhow::Result<Vec<Value>> {
    let mut all = Vec::new();
    for topic in items(&admin.get("/v1/topics")?.json()?["topics"]) {
        match admin.get(&subscription::collection(&cell(&topic["name"]))) {
            // Deleted since it was listed.
            Err(error) if error.downcast_ref::<Problem>().is_some_and(|problem| problem.status == 404) => {}
            answer => all.extend_from_slice(items(&answer?.json()?["subscriptions"])),
        }
    }
    Ok(all)
}

fn describe(status: &Value) -> String {
    let partitions = |member: &str| counted(status[member].as_u64().unwrap_or(0), "partition");
    let mut sections = vec![
        output::properties([
            ("Cluster", cell(&status["name"])),
            ("Topology", cell(&status["topology"])),
            ("Metadata leader", cell(&status["metadata_leader"])),
            ("Under-replicated", partitions("under_replicated_partitions")),
            ("Moving", partitions("moving_partitions")),
        ]),
        output::table_of(
            ["id", "state", "http", "quic", "cores", "leaders", "replicas", "leases", "version"],
            &status["nodes"],
        ),
    ];
    if !items(&status["subscriptions"]).is_empty() {
        sections.push(output::table_of(["topic", "name", "mode", "lag", "dead_letters"], &status["subscriptions"]));
    }
    sections.join("\n\n")
}
