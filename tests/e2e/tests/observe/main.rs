//! Tracing, metrics, spans and logs, on real processes. The console has a system suite of its own.

mod index;
mod logs;
mod metrics;
mod spans;
mod trace;

use serde_json::{Value, json};
use weirline_e2e::{Http, wait_for};

/// An event of `flow`. An id like `b<a` makes an event `b` that `a` caused.
fn step(flow: &str, id: &str) -> Value {
    let (id, cause) = id.split_once('<').map_or((id, None), |(id, cause)| (id, Some(cause)));
    let mut event = weirline_e2e::event(id, id);
    event["correlationid"] = json!(flow);
    if let Some(cause) = cause {
        event["causationid"] = json!(cause);
    }
    event
}

/// The trace of `flow`, once it has no gaps.
#[track_caller]
fn whole_trace(node: &Http, flow: &str) -> Value {
    wait_for("a trace without gaps", || {
        let answer = Some(node.get(&format!("/v1/trace/{flow}"))).filter(|answer| answer.status != 503)?;
        Some(answer.expect(200)).filter(|trace| trace["gaps"] == json!([]))
    })
}

fn ids(trace: &Value) -> Vec<&str> {
    trace["events"].as_array().unwrap().iter().map(|traced| traced["event"]["id"].as_str().unwrap()).collect()
}

/// The value of one series, such as `ready` or `log_reads_total{from="disk"}`.
#[track_caller]
fn metric(node: &Http, series: &str) -> f64 {
    let (text, start) = (node.get("/metrics").text(), format!("weirline_{series} "));
    let value = text.lines().find_map(|line| line.strip_prefix(&start));
    value.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
}

/// Pulls one event and nacks it.
#[track_caller]
fn fail_once(node: &Http, subscription: &str, reason: &str) {
    let id = wait_for("a delivery", || {
        let pulled = node.post(&format!("{subscription}/pull"), json!({"max": 1, "wait_ms": 1000}));
        Some(pulled.json()["deliveries"][0]["delivery_id"].clone()).filter(Value::is_string)
    });
    let nacked = node.post(&format!("{subscription}/nack"), json!({"delivery_ids": [id], "reason": reason}));
    assert_eq!(nacked.expect(200)["results"][0]["status"], "ok");
}
