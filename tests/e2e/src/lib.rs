//! A harness that runs the real `weirline` binary: single nodes, clusters and client commands.
//!
//! Every node has a loopback address and a directory of its own, so tests can run side by side. A node's log is
//! printed if its test fails, and no process outlives the test that started it.

mod binary;
mod cluster;
mod http;
mod node;
mod process;
mod subnet;

use std::time::{Duration, Instant};

pub use binary::binary;
pub use cluster::Cluster;
pub use http::{Http, Response};
pub use node::{Node, NodeBuilder};
pub use process::{Finished, Process, run, weirline};
pub use subnet::Subnet;

/// How long anything may take. It is generous because tests run on loaded machines.
pub const DEADLINE: Duration = Duration::from_secs(90);

/// Repeats `check` until it gives a value. Panics, naming `what`, at the deadline.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(started.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep((started.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(100)));
    }
}

/// Repeats `check` until it holds. Panics, naming `what`, at the deadline.
#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}

/// A small, valid CloudEvent with a `partitionkey`.
pub fn event(id: impl ToString, key: &str) -> serde_json::Value {
    let id = id.to_string();
    serde_json::json!({
        "specversion": "1.0", "id": id, "source": "/tests", "type": "test.happened",
        "partitionkey": key, "data": { "of": id },
    })
}

/// The harness blocks, so the runtime has a worker thread that keeps the SDK's own tasks running.
pub fn with_client(url: String, test: impl AsyncFnOnce(weirline_client::Client)) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let options =
        weirline_client::ClientOptions { connect_timeout: DEADLINE, ..weirline_client::ClientOptions::new(url) };
    let test = async { test(weirline_client::Client::connect(options).await.unwrap()).await };
    runtime.block_on(async { tokio::time::timeout(DEADLINE * 2, test).await.expect("the test should end") });
}
