//! `weirline bench` against the cluster: with a follower that stops, and flat out.

use std::time::Duration;

use serde_json::{Value, json};
use weirline_e2e::{Cluster, Node, Process, wait_until};

use crate::clients::{await_healthy, insist};

const TOPIC: &str = "/v1/topics/bench";
/// The shortest silence that starts an election. A publish that waited for the follower would take longer.
const STALL: Duration = Duration::from_millis(700);

/// A cluster whose topic keeps little, so that the run needs little disk.
fn start() -> Cluster {
    let cluster = Cluster::start(3);
    insist(&cluster[1], "PUT", TOPIC, &json!({ "retention_bytes": 512u64 << 20, "on_full": "drop_oldest" }));
    cluster
}

fn load(node: &Node, flags: &str) -> Process {
    let arguments: Vec<&str> = ["bench", "--json", "--keyed"].into_iter().chain(flags.split(' ')).collect();
    Process::start(node.command(&arguments))
}

/// Prints a finished run, and gives its longest latency.
fn report(label: &str, mut load: Process) -> Duration {
    let report: Value = serde_json::from_str(&load.finish().success()).unwrap();
    let [rate, p50, p99, max] = ["mb_per_s", "p50_ms", "p99_ms", "max_ms"].map(|name| report[name].as_f64().unwrap());
    println!("{label:<28} {rate:>6.1} MB/s   p50 {p50:>7.1} ms   p99 {p99:>7.1} ms   max {max:>7.1} ms");
    Duration::from_secs_f64(max / 1e3)
}

fn stored_events(node: &Node) -> u64 {
    let topic = insist(node, "GET", TOPIC, &Value::Null);
    topic["partition_states"].as_array().unwrap().iter().filter_map(|state| state["end_offset"].as_u64()).sum()
}

/// The rate is high enough to fill every queue and window towards the stopped node.
pub fn stopped_follower() -> bool {
    const STEADY: &str = "--seconds 8 --rate 20000";
    let mut cluster = start();
    // Drained, it leads nothing, and with no other node to take its replicas it follows everything.
    cluster[1].cli(&["cluster", "drain", "3", "--wait"], b"").success();
    report("all up", load(&cluster[1], STEADY));

    let before = stored_events(&cluster[1]);
    let running = load(&cluster[1], STEADY);
    wait_until("the load to be under way", || stored_events(&cluster[1]) > before + 20_000);
    cluster[3].pause();
    let longest = report("SIGSTOP after a second", running);
    cluster[3].resume();
    let longest = longest.max(report("while it catches up", load(&cluster[1], STEADY)));
    await_healthy(&cluster[1]);
    println!("the longest publish took {longest:.0?} (target: under {STALL:?})");
    longest < STALL
}

pub fn elections() -> bool {
    let cluster = start();
    let terms = || await_healthy(&cluster[1])["terms"].as_u64().unwrap();
    // A new topic moves the leaders of others, and each hand-over is a term too.
    let mut before = 0;
    while std::mem::replace(&mut before, terms()) != before {
        std::thread::sleep(Duration::from_secs(2));
    }
    report("publishing", load(&cluster[1], "--seconds 15 --producers 4"));
    report("publishing and consuming", load(&cluster[1], "--seconds 10 --producers 2 --scenario end-to-end"));
    let elections = terms() - before;
    let expiries: usize = cluster.nodes().iter().map(|node| node.log().matches("is silent").count()).sum();
    println!("{elections} elections and {expiries} expired sessions (target 0)");
    elections == 0 && expiries == 0
}
