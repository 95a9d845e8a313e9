//! One tenant's publish latency, alone and while another floods the same core far past its quota.

use serde_json::json;
use weirline_e2e::wait_until;

use crate::rig::{ADMIN, TOPIC, figure, over_http, over_quic, quartiles, secured_node, tenant};

const ROUNDS: usize = 7;
const STEADY: &str = "--rate 2000 --seconds 2";
const QUOTA_EVENTS_PER_S: u64 = 2000;
/// Connections, and the events of a request.
const HTTP_FLOOD: (usize, usize) = (32, 32);
const TARGET: f64 = 2.0;

pub fn measure() -> bool {
    let node = secured_node();
    let steady = tenant(&node, "steady", json!({}));
    // A tenant for each flood, so that none starts with the debt of the one before.
    let flooder = |name: String| {
        let token = tenant(&node, &name, json!({"publish_events_per_s": QUOTA_EVENTS_PER_S}));
        node.with_token(&token).put(TOPIC, json!({"partitions": 1})).expect(201);
        (name, token)
    };
    let p99 = || figure(over_quic(&node, &steady, STEADY), "p99_ms");
    let p99_once_limited = |name: &str| {
        let series = format!("weirline_quota_refusals_total{{tenant=\"{name}\"");
        wait_until("the flood to meet its quota", || node.with_token(ADMIN).get("/metrics").text().contains(&series));
        p99()
    };
    node.with_token(&steady).put(TOPIC, json!({"partitions": 1})).expect(201);
    p99();

    let mut requests = [0, 0];
    let round = |round| {
        let (alone, (name, token)) = (p99(), flooder(format!("http-{round}")));
        let (http, [stored, refused]) = over_http(&node, &token, HTTP_FLOOD, || p99_once_limited(&name));
        requests = [requests[0] + stored, requests[1] + refused];
        let (name, token) = flooder(format!("quic-{round}"));
        let mut flood = over_quic(&node, &token, "--seconds 60 --producers 4");
        let quic = p99_once_limited(&name);
        assert_eq!(flood.status(), None, "the flood ended early: {}", flood.stderr());
        [alone, http, quic]
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(round));
    let median = |column: usize| quartiles(rounds.iter().map(|round| round[column]))[1];
    println!("p99 of a steady tenant, in {ROUNDS} rounds (target: a ratio under {TARGET})");
    println!("{:<22} {:>6.2} ms", "alone", median(0));
    let ratios = [(1, "beside an HTTP flood"), (2, "beside a QUIC flood")].map(|(column, name)| {
        let [low, ratio, high] = quartiles(rounds.iter().map(|round| round[column] / round[0]));
        println!("{name:<22} {:>6.2} ms   ratio {ratio:.2} (quartiles {low:.2}, {high:.2})", median(column));
        ratio
    });
    println!("of the HTTP flood's requests, {} were stored and {} refused", requests[0], requests[1]);
    ratios.iter().all(|&ratio| ratio < TARGET)
}
