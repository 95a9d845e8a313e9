//! The CPU time of nodes that each hold a replica of 1,000 partitions, all written to and then left alone, without
//! and with a consumer that waits for more.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use weirline_e2e::{Cluster, Process, wait_until};

use crate::clients::{await_healthy, insist};

const PARTITIONS: u32 = 1_000;
/// Longer than a group takes to fall asleep.
const SETTLE: Duration = Duration::from_secs(3);
const WINDOW: Duration = Duration::from_secs(6);
const TARGET_PERCENT: f64 = 5.0;

/// The time that a process's threads have spent on a CPU.
fn cpu_time(process: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let statistics = threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    statistics.map(|line| Duration::from_nanos(line.split(' ').next().unwrap().parse().unwrap())).sum()
}

/// Prints each node's share of a core, and gives the largest.
fn report(label: &str, cluster: &mut Cluster) -> f64 {
    let processes = [1, 2, 3].map(|node| cluster[node].process().id());
    std::thread::sleep(SETTLE);
    let (before, started) = (processes.map(cpu_time), Instant::now());
    std::thread::sleep(WINDOW);
    let used = [0, 1, 2].map(|at| cpu_time(processes[at]).saturating_sub(before[at]));
    let percent = used.map(|used| 100.0 * used.div_duration_f64(started.elapsed()));
    println!("{label:<18} {percent:.2?} % of a core");
    percent.into_iter().fold(0.0, f64::max)
}

pub fn measure() -> bool {
    let mut cluster = Cluster::start(3);
    report("no topic", &mut cluster);
    let started = Instant::now();
    insist(&cluster[1], "PUT", "/v1/topics/bench", &json!({ "partitions": PARTITIONS }));
    await_healthy(&cluster[1]);
    println!("making the topic took {:.1?}", started.elapsed());
    insist(&cluster[1], "PUT", "/v1/topics/bench/subscriptions/s", &json!({}));
    cluster[1].cli(&["bench", "--keyed", "--size", "100", "--rate", "1000", "--seconds", "2"], b"").success();
    await_healthy(&cluster[1]);
    let alone = report(&format!("{PARTITIONS} partitions"), &mut cluster);

    let _consumer = Process::start(cluster[1].command(&["consume", "bench", "--subscription", "s"]));
    wait_until("the consumer to catch up", || {
        insist(&cluster[1], "GET", "/v1/topics/bench/subscriptions/s", &Value::Null)["lag"] == 0
    });
    let busiest = alone.max(report("a waiting consumer", &mut cluster));
    println!("the busiest node used {busiest:.2}% (target: under {TARGET_PERCENT}%)");
    busiest < TARGET_PERCENT
}
