//! What tracing costs, on the real binary with one core: a look-up as the log grows, and ingest with and without the
//! trace index and detailed metrics. Name `look-up` or `ingest` to run one part.

mod support;

use std::time::Instant;

use serde_json::{Value, json};
use weirline_e2e::{Node, NodeBuilder, event};

const FLOWS: usize = 20;
const FLOW_EVENTS: usize = 5;
const TOPIC: &str = "/v1/topics/bench";
const UNOBSERVED: &str = "[observability]\ntrace_index = false\ndetailed_metrics = false";

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn start(builder: NodeBuilder) -> Node {
    let node = builder.start();
    node.put(TOPIC, json!({})).expect(201);
    node
}

/// Runs `weirline bench`, with a `correlationid` on every event.
fn load(node: &Node, flags: &str) -> Value {
    let arguments: Vec<&str> = ["bench", "--correlated", "--json"].into_iter().chain(flags.split(' ')).collect();
    serde_json::from_str(&node.cli(&arguments, b"").success()).expect("a report")
}

fn stored(node: &Node) -> u64 {
    let topic = node.get(TOPIC).expect(200);
    topic["partition_states"].as_array().into_iter().flatten().filter_map(|state| state["end_offset"].as_u64()).sum()
}

fn grow_to(node: &Node, events: u64) {
    while let left @ 1000.. = events.saturating_sub(stored(node)) {
        let rate = events.clamp(1000, 500_000);
        load(node, &format!("--size 100 --rate {rate} --seconds {:.3}", left as f64 / rate as f64));
    }
}

/// The median time of a trace, in milliseconds.
fn time_traces(node: &Node, rounds: usize) -> f64 {
    let time = |flow: usize| {
        let started = Instant::now();
        let answer = node.get(&format!("/v1/trace/wanted-{}", flow % FLOWS));
        let taken = started.elapsed();
        let trace = answer.expect(200);
        assert_eq!((trace["events"].as_array().map(Vec::len), &trace["complete"]), (Some(FLOW_EVENTS), &json!(true)));
        taken.as_secs_f64() * 1e3
    };
    median((0..rounds * FLOWS).map(time).collect())
}

fn look_up(small: u64, rounds: usize) {
    let node = start(Node::builder());
    // The flows lie spread through the small log, so both sizes find the same events.
    for part in 1..=FLOW_EVENTS {
        for flow in 0..FLOWS {
            let mut event = event(part, &format!("{flow}-{part}"));
            (event["correlationid"], event["causationid"]) =
                (json!(format!("wanted-{flow}")), json!((part - 1).to_string()));
            node.publish("bench", &[event]);
        }
        grow_to(&node, small * part as u64 / FLOW_EVENTS as u64);
    }
    let (few, first) = (stored(&node), time_traces(&node, rounds));
    grow_to(&node, small * 10);
    let (many, second) = (stored(&node), time_traces(&node, rounds));
    println!("a trace among {few} events: {first:.2} ms; among {many}: {second:.2} ms; ratio {:.2}", second / first);
}

/// The seconds that a process's threads have run.
fn processor_time(process: u32) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).expect("a running process").flatten();
    let times = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    times.filter_map(|text| text.split(' ').next()?.parse::<f64>().ok()).sum::<f64>() / 1e9
}

/// Events a second, and the node's processor time for each, in nanoseconds.
fn ingest_once(builder: NodeBuilder, flags: &str) -> [f64; 2] {
    let mut node = start(builder);
    let before = processor_time(node.process().id());
    let report = load(&node, flags);
    let figure = |name: &str| report[name].as_f64().expect("a number");
    let used = processor_time(node.process().id()) - before;
    [figure("events") / figure("seconds"), used * 1e9 / stored(&node) as f64]
}

/// The two kinds of run take turns, and each pair gives a ratio, so that the machine's drift cancels.
fn ingest(size: usize, pairs: usize, pace: &str) {
    let flags = format!("--size {size} {pace}");
    let run = |observed: bool| ingest_once(Node::builder().settings(if observed { "" } else { UNOBSERVED }), &flags);
    let pair = |number: usize| {
        let (first, second) = (run(number.is_multiple_of(2)), run(!number.is_multiple_of(2)));
        if number.is_multiple_of(2) { (first, second) } else { (second, first) }
    };
    let pairs: Vec<_> = (0..pairs).map(pair).collect();
    for (at, name) in ["events a second", "ns of the node's processor time an event"].into_iter().enumerate() {
        let ratios: Vec<f64> = pairs.iter().map(|(with, without)| with[at] / without[at]).collect();
        let (with, without) = pairs.iter().map(|(with, without)| (with[at], without[at])).unzip();
        let (with, without, ratio) = (median(with), median(without), median(ratios.clone()));
        println!("{size} B, {name}: {with:.0} with, {without:.0} without; median ratio {ratio:.3} of {ratios:.2?}");
    }
}

fn main() {
    if !support::is_measuring() {
        look_up(1_000, 1);
        return ingest(100, 1, "--seconds 0.1 --rate 1000");
    }
    let parts: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wanted = |part: &str| parts.is_empty() || parts.iter().any(|named| named == part);
    if wanted("look-up") {
        look_up(1_000_000, 25);
    }
    if wanted("ingest") {
        ingest(1024, 9, "--seconds 2");
        ingest(100, 5, "--seconds 2");
    }
}
