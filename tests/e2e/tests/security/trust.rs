//! The system's trust store, as the span exporter uses it.

use std::process::Command;

use weirline_e2e::{event, wait_until};

use super::mock::Mock;
use super::*;

/// Makes `authorities` all that the command finds in the system's store.
pub fn with_store(mut command: Command, node: &Node, authorities: &str) -> Command {
    let file = node.scratch().join("store.pem");
    std::fs::write(&file, authorities).unwrap();
    command.env("SSL_CERT_FILE", file).env_remove("SSL_CERT_DIR");
    command
}

#[test]
fn spans_go_to_a_collector_only_if_the_systems_store_has_its_authority() {
    let (collector, another) = (Mock::start("https"), Mock::start("https"));
    collector.set("/v1/traces", "200 OK", "{}");
    let mut node = Node::builder().settings(&format!("[otlp]\nendpoint = {:?}", collector.url)).build();
    let mut traced = event(1, "k");
    traced["traceparent"] = json!("00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01");
    let publish_trusting = |node: &mut Node, authority: &str| {
        node.launch_as(with_store(node.serve_command(), node, authority));
        node.wait_ready();
        node.put(TOPIC, json!({"partitions": 1}));
        node.publish("orders", std::slice::from_ref(&traced));
    };
    publish_trusting(&mut node, &another.authority);
    node.process().wait_for_log("invalid peer certificate");
    assert_eq!(collector.requests("/v1/traces"), [""; 0]);
    publish_trusting(&mut node, &collector.authority);
    wait_until("the span", || !collector.requests("/v1/traces").is_empty());
}
