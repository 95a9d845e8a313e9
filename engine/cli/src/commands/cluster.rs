//! `weirline cluster`: see the members, leases and lag, wait for health, and take a node out of service.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use serde_json::{Value, json};
use weirline_broker::delivery::MANY_TOPICS;

use super::subscription;
use crate::admin::{Admin, Answer, Problem};
use crate::connection::Connection;
use crate::output::{self, cell, counted, items};
use crate::values;

const CLUSTER: &str = "/v1/cluster";
const HEALTH: &str = "/v1/cluster/health";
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
    #[command(visible_aliases = ["describe", "info"])]
    Status,
    /// Wait until every node is up and every replica is caught up, so that one node can be stopped
    Wait {
        /// Fail, naming what is missing, after this long
        #[arg(long, value_name = "DURATION", value_parser = values::duration_ms, default_value = "10m")]
        timeout: u64,
    },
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
    let connection = &arguments.connection;
    let admin = Admin::new(connection)?;
    match arguments.action {
        Action::Status => {
            let status = gather(&admin)?;
            output::print(&if connection.json { status.to_string() } else { describe(&status) })
        }
        Action::Wait { timeout } => {
            // A full topic or disk is no reason to keep a node from stopping.
            let is_in_sync = |health: &Value| Ok(health["healthy"] == true || health["in_sync"] == true);
            let answer = await_health(&admin, timeout, "the cluster is not healthy", is_in_sync)?;
            causes(&answer.json()?).iter().for_each(|cause| output::note(&format!("warning: {cause}")));
            admin.print(&answer, |_| "Every node is up, and every replica is caught up".to_owned())
        }
        Action::Drain(departure) => {
            let answer = admin.post(&format!("{CLUSTER}/nodes/{}/drain", departure.node), &json!({}))?;
            follow(connection, answer, departure, ["being drained", "drained"], |node| node["drained"] == true)
        }
        Action::Remove(departure) => {
            let answer = admin.delete(&format!("{CLUSTER}/nodes/{}", departure.node))?;
            follow(connection, answer, departure, ["being removed", "removed"], Value::is_null)
        }
        Action::Resume { node } => {
            let answer = admin.post(&format!("{CLUSTER}/nodes/{node}/resume"), &json!({}))?;
            admin.print(&answer, |_| format!("Node {node} is given work again"))
        }
    }
}

/// `is_done` is given the node's health, or `null` if it is no member.
fn follow(
    connection: &Connection,
    answer: Answer,
    Departure { node, wait }: Departure,
    [begun, done]: [&str; 2],
    is_done: impl Fn(&Value) -> bool,
) -> anyhow::Result<()> {
    let admin = Admin::new(connection)?;
    let Some(wait_ms) = wait else {
        return admin.print(&answer, |_| format!("Node {node} is {begun}; follow it with `weirline cluster status`"));
    };
    // A node stops once it has been removed, so it cannot be the one to say so.
    let cluster = answer.json()?;
    let other = items(&cluster["nodes"]).iter().find(|other| other["state"] == "up");
    let admin = match other.filter(|_| cluster["node"] == node && entry(&cluster, node)["state"] == "removing") {
        Some(other) => Admin::new(&connection.at(cell(&other["url"])))?,
        None => admin,
    };
    await_health(&admin, wait_ms, &format!("node {node} is still {begun}, and the move goes on"), |health| {
        ensure!(entry(health, node)["state"] != "up", "node {node} has been resumed");
        Ok(is_done(entry(health, node)))
    })?;
    admin.print(&admin.get(CLUSTER)?, |_| format!("Node {node} is {done}"))
}

/// What a report says about `node`; `null` if nothing.
fn entry(report: &Value, node: impl Into<Value>) -> &Value {
    let node = node.into();
    items(&report["nodes"]).iter().find(|entry| entry["id"] == node).unwrap_or(&Value::Null)
}

/// Asks until `is_reached`. A node that is away or starting is asked again; only a refusal is final.
fn await_health(
    admin: &Admin,
    limit_ms: u64,
    failure: &str,
    is_reached: impl Fn(&Value) -> anyhow::Result<bool>,
) -> anyhow::Result<Answer> {
    let started = Instant::now();
    loop {
        let obstacle = match admin.get(HEALTH) {
            Ok(answer) => match answer.json()? {
                health if is_reached(&health)? => return Ok(answer),
                health => causes(&health).join("; "),
            },
            Err(error) if error.downcast_ref::<Problem>().is_some_and(|problem| problem.status < 500) => {
                return Err(error);
            }
            Err(error) => format!("{error:#}"),
        };
        if started.elapsed() >= Duration::from_millis(limit_ms) {
            bail!("{failure}{}{obstacle}", if obstacle.is_empty() { "" } else { ": " });
        }
        std::thread::sleep(POLL_PAUSE);
    }
}

fn causes(health: &Value) -> Vec<String> {
    items(&health["causes"]).iter().map(cell).collect()
}

/// The cluster, with its health and the tenant's `subscriptions`. The members matter most in an outage, which is when
/// the rest may not be had.
fn gather(admin: &Admin) -> anyhow::Result<Value> {
    let mut status = Value::Object(admin.get(CLUSTER)?.parse()?);
    let health = admin.get(HEALTH).and_then(|answer| answer.json());
    let health = health.inspect_err(|error| output::note(&format!("warning: no health or leases: {error:#}")));
    let health = health.unwrap_or_default();
    for node in status["nodes"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        let entry = entry(&health, node.get("id").cloned());
        for member in ["leases", "lagging_replicas", "metadata_voter", "drained"] {
            node.insert(member.to_owned(), entry[member].clone());
        }
    }
    for member in ["healthy", "in_sync", "causes"] {
        status[member] = health[member].clone();
    }
    match subscriptions(admin) {
        Ok(listed) => status["subscriptions"] = listed.into(),
        Err(error) => output::note(&format!("warning: no subscriptions: {error:#}")),
    }
    Ok(status)
}

fn subscriptions(admin: &Admin) -> anyhow::Result<Vec<Value>> {
    let mut all = Vec::new();
    let topics = admin.get("/v1/topics")?.json()?;
    for topic in items(&topics["topics"]).iter().map(|topic| cell(&topic["name"])).chain([MANY_TOPICS.to_owned()]) {
        match admin.get(&subscription::collection(&topic)) {
            // Deleted since it was listed, or the server is too old for patterns.
            Err(error) if error.downcast_ref::<Problem>().is_some_and(|problem| problem.status == 404) => {}
            answer => all.extend_from_slice(items(&answer?.json()?["subscriptions"])),
        }
    }
    Ok(all)
}

fn describe(status: &Value) -> String {
    let known = |value: &Value| if value.is_null() { "unknown".to_owned() } else { cell(value) };
    let partitions =
        |member: &str| status[member].as_u64().map_or("unknown".into(), |count| counted(count, "partition"));
    let member = |node: &Value| {
        let members =
            ["id", "state", "http", "quic", "cores", "leaders", "replicas", "leases", "lagging_replicas", "version"];
        members.map(|member| {
            if member == "state" && node["drained"] == true && node[member] == "draining" {
                "drained".into()
            } else {
                cell(&node[member])
            }
        })
    };
    let mut sections = vec![
        output::properties([
            ("Cluster", cell(&status["name"])),
            ("Topology", cell(&status["topology"])),
            ("Healthy", known(&status["healthy"])),
            ("Metadata leader", known(&status["metadata_leader"])),
            ("Under-replicated", partitions("under_replicated_partitions")),
            ("Moving", partitions("moving_partitions")),
            ("Full", partitions("full_partitions")),
        ]),
        output::table(
            ["id", "state", "http", "quic", "cores", "leaders", "replicas", "leases", "lagging", "version"],
            items(&status["nodes"]).iter().map(member),
        ),
    ];
    if !items(&status["subscriptions"]).is_empty() {
        let rows = items(&status["subscriptions"]).iter().map(subscription_row);
        sections.push(output::table(["topic", "name", "mode", "lag", "dead_letters", "held_by"], rows));
    }
    if status["healthy"] == false {
        sections.push(output::table(["not healthy because"], causes(status).into_iter().map(|cause| [cause])));
    }
    sections.join("\n\n")
}

fn subscription_row(view: &Value) -> [String; 6] {
    let holders: BTreeSet<u64> =
        items(&view["cursors"]).iter().filter_map(|cursor| cursor["holder"].as_u64()).collect();
    [&view["topic"], &view["name"], &view["mode"], &view["lag"], &view["dead_letters"], &json!(holders)].map(cell)
}
