//! The node's CPU time for an event: as a tenant with a token and every quota, against a node without authentication.
//!
//! CPU time is what bounds a core's ingest, and it varies far less than a rate that also depends on the disk.

use std::time::Duration;

use serde_json::json;
use weirline_e2e::Node;

use crate::rig::{TOPIC, figure, over_http, over_quic, quartiles, secured_node, tenant};

const PAIRS: usize = 15;
const RUN: Duration = Duration::from_millis(500);
const TARGET: f64 = 1.05;

/// Publishes flat out, and gives the number of events.
type Load = fn(&Node, &str) -> f64;

fn http(node: &Node, token: &str, connections: usize, batch: usize) -> f64 {
    let ((), [stored, refused]) = over_http(node, token, (connections, batch), || std::thread::sleep(RUN));
    assert_eq!(refused, 0, "the quotas should be out of reach");
    (stored * batch as u64) as f64
}

fn cpu_ns(node: &mut Node) -> u64 {
    let threads = std::fs::read_dir(format!("/proc/{}/task", node.process().id())).unwrap();
    let statistics = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    statistics.map(|text| text.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

fn ns_an_event(node: &mut Node, token: &str, load: Load) -> f64 {
    node.with_token(token).put(TOPIC, json!({"partitions": 1})).expect(201);
    let before = cpu_ns(node);
    let events = load(node, token);
    let spent = cpu_ns(node).saturating_sub(before);
    node.with_token(token).delete(TOPIC).expect(204);
    spent as f64 / events
}

pub fn measure() -> bool {
    let (mut open, mut secured, far) = (Node::start(), secured_node(), 1u64 << 40);
    let quotas = json!({
        "publish_events_per_s": far, "publish_bytes_per_s": far, "connections": far, "topics": far, "partitions": far,
        "subscriptions": far, "subscribers": far, "stored_bytes": far,
    });
    let token = tenant(&secured, "acme", quotas);
    let loads: [(&str, Load); 3] = [
        ("QUIC", |node, token| figure(over_quic(node, token, &format!("--seconds {}", RUN.as_secs_f64())), "events")),
        ("HTTP, batches of 100", |node, token| http(node, token, 8, 100)),
        ("HTTP, single events", |node, token| http(node, token, 64, 1)),
    ];
    println!("CPU time for an event of 1 KiB, in {PAIRS} pairs of runs (target: a ratio under {TARGET})");
    let ratios = loads.map(|(name, load)| {
        let mut pair = |turn: usize| {
            let mut sides = [(&mut open, "none", 0.0), (&mut secured, token.as_str(), 0.0)];
            for side in [turn % 2, 1 - turn % 2] {
                let (node, token, ns) = &mut sides[side];
                *ns = ns_an_event(node, token, load);
            }
            sides.map(|(.., ns)| ns)
        };
        // The first pair warms up.
        let pairs = Vec::from_iter((0..=PAIRS).map(&mut pair)).split_off(1);
        let [open, secured] = [0, 1].map(|side| quartiles(pairs.iter().map(|pair| pair[side]))[1]);
        let [low, ratio, high] = quartiles(pairs.iter().map(|[open, secured]| secured / open));
        println!("{name:<22} open {open:>6.0} ns   secured {secured:>6.0} ns   ratio {ratio:.3} (quartiles {low:.3}, {high:.3})");
        ratio
    });
    ratios.iter().all(|&ratio| ratio < TARGET)
}
