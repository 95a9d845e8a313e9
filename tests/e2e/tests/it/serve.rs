//! A lone node's life: starting, what it prints, stopping, and coming back with other settings.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};
use weirline_e2e::{Http, Node, Process, event, run, wait_for, wait_until, weirline};

/// Events `first..end` over seven keys.
fn events(range: std::ops::Range<u32>) -> Vec<Value> {
    range.map(|id| event(id, &format!("key-{}", id % 7))).collect()
}

fn sorted_ids(deliveries: &[Value]) -> Vec<u32> {
    let mut ids: Vec<_> = deliveries.iter().map(|it| it["event"]["id"].as_str().unwrap().parse().unwrap()).collect();
    ids.sort_unstable();
    ids
}

fn make_topic_and_subscription(node: &Http) {
    node.put("/v1/topics/t", json!({})).expect(201);
    node.put("/v1/topics/t/subscriptions/s", json!({})).expect(201);
}

/// The first word after `label` in what `process` prints once it is ready.
fn printed(process: &Process, label: &str) -> String {
    let banner = wait_for("the banner", || Some(process.stdout()).filter(|text| text.contains("curl")));
    banner.split_once(label).unwrap().1.split_whitespace().next().unwrap().into()
}

#[test]
fn port_zero_picks_ports_that_are_printed_and_advertised() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = weirline(&["serve", "--http", "127.0.0.1:0", "--quic", "127.0.0.1:0", "--cores", "2"]);
    command.current_dir(&directory);
    let process = Process::start(command);
    let (url, quic) = (printed(&process, "HTTP"), printed(&process, "QUIC"));
    assert!(!quic.ends_with(":0"));
    assert_eq!(Http::new(&url).get("/v1/cluster").expect(200)["nodes"][0]["quic"], quic);
    assert!(directory.path().join("weirline-data").is_dir());

    Http::new(&url).put("/v1/topics/t", json!({})).expect(201);
    run(weirline(&["publish", "t", "--server", &url]), json!(events(0..20)).to_string().as_bytes()).success();
}

#[test]
fn the_printed_curl_line_publishes_an_event() {
    let mut node = Node::start();
    printed(node.process(), "HTTP");
    let banner = node.process().stdout();
    // A shell function stands in for curl, which a machine need not have, and reports the words that it was given.
    let script =
        format!("curl() {{ printf '%s\\n' \"$@\" --; }}\n{}", banner.lines().find(|it| it.contains("curl")).unwrap());
    let mut shell = Command::new("sh");
    shell.args(["-c", &script]);
    let words = run(shell, b"").success();
    let ["-X", "PUT", topic, "--", target, "-H", header, "-d", body, "--"] = words.lines().collect::<Vec<_>>()[..]
    else {
        panic!("unexpected words: {words}");
    };
    let anywhere = Http::new("");
    anywhere.send("PUT", topic, &[], b"").expect(201);
    let answer = anywhere.send("POST", target, &[header.split_once(": ").unwrap()], body.as_bytes()).expect(200);
    assert_eq!(answer["results"][0]["offset"], 0);
}

#[test]
fn sigterm_and_sigint_exit_0_and_keep_events_and_cursors() {
    let mut node = Node::builder().cores(2).start();
    make_topic_and_subscription(&node);
    for (round, signal) in [(0, libc::SIGTERM), (1, libc::SIGINT)] {
        let range = round * 40..round * 40 + 40;
        node.publish("t", &events(range.clone()));
        let mut deliveries = node.consume("t", "s", 15);
        node.process().signal(signal);
        node.process().finish().success();
        node.restart();
        deliveries.extend(node.consume("t", "s", 25));
        assert_eq!(sorted_ids(&deliveries), range.collect::<Vec<_>>());
    }
}

/// A publish of which the node has seen the head, and whose body is yet to be sent.
fn begin_publish(node: &Node) -> (TcpStream, String) {
    let body = event("late", "key").to_string();
    let mut stream = TcpStream::connect(node.http_address()).unwrap();
    stream.set_read_timeout(Some(weirline_e2e::DEADLINE)).unwrap();
    let head = "POST /v1/topics/t/events HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/cloudevents+json";
    write!(stream, "{head}\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
    let mut answer = [0; 25];
    stream.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 100 Continue\r\n\r\n");
    (stream, body)
}

const PATIENT: &str = "[http]\ndrain_ms = 600000\nbody_timeout_ms = 600000";

#[test]
fn a_publish_in_flight_at_sigterm_is_stored_and_answered() {
    let mut node = Node::builder().cores(2).settings(PATIENT).start();
    make_topic_and_subscription(&node);
    let (mut stream, body) = begin_publish(&node);
    node.process().signal(libc::SIGTERM);
    wait_until("the listeners to close", || TcpStream::connect(node.http_address()).is_err());

    stream.write_all(body.as_bytes()).unwrap();
    let answer = std::io::read_to_string(stream).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    node.process().finish().success();
    node.restart();
    assert_eq!(node.consume("t", "s", 1)[0]["event"]["id"], "late");
}

#[test]
fn a_second_signal_ends_a_drain_at_once() {
    let mut node = Node::builder().settings(PATIENT).start();
    make_topic_and_subscription(&node);
    let _held = begin_publish(&node);
    node.process().signal(libc::SIGTERM);
    node.process().wait_for_log("draining");
    node.process().signal(libc::SIGINT);
    node.process().finish().assert_fails(1, &["second signal"]);
}

#[test]
fn one_stop_request_that_arrives_twice_still_drains_and_a_later_one_does_not() {
    let mut node = Node::builder().settings(PATIENT).start();
    make_topic_and_subscription(&node);
    let (mut stream, body) = begin_publish(&node);
    let first = std::time::Instant::now();
    node.process().signal(libc::SIGTERM);
    // The kernel would merge the second signal with a first that is still pending.
    node.process().wait_for_log("draining");
    // On a machine that has stalled for longer, it would rightly count as another request.
    if first.elapsed().as_millis() < 500 {
        node.process().signal(libc::SIGTERM);
    }
    node.process().signal(libc::SIGHUP);
    stream.write_all(body.as_bytes()).unwrap();
    assert!(std::io::read_to_string(stream).unwrap().starts_with("HTTP/1.1 200"));
    node.process().finish().success();

    node.restart();
    let _held = begin_publish(&node);
    wait_until("a signal to count as another", || {
        node.process().signal(libc::SIGTERM);
        node.process().status().is_some()
    });
    node.process().finish().assert_fails(1, &["second signal"]);
}

#[test]
fn the_number_of_cores_can_change_between_restarts() {
    let mut node = Node::start();
    make_topic_and_subscription(&node);
    let mut deliveries = Vec::new();
    for (round, cores) in [(0, 3), (1, 2), (2, 1)] {
        node.publish("t", &events(round * 30..round * 30 + 30));
        deliveries.extend(node.consume("t", "s", 10));
        node.reconfigure(|node| node.cores(cores));
        node.restart();
        assert_eq!(node.get("/v1/cluster").expect(200)["nodes"][0]["cores"], cores);
    }
    deliveries.extend(node.consume("t", "s", 60));
    assert_eq!(sorted_ids(&deliveries), (0..90).collect::<Vec<_>>());
}

#[test]
fn the_certificate_pin_survives_a_restart_but_not_a_wipe() {
    let mut node = Node::start();
    let pin = |node: &Node| node.get("/v1/cluster").expect(200)["nodes"][0]["certificate_sha256"].clone();
    let first = pin(&node);
    assert_eq!(first.as_str().map(str::len), Some(64));
    node.restart();
    assert_eq!(pin(&node), first);
    node.wipe();
    node.restart();
    assert_ne!(pin(&node), first);
}

#[test]
fn limits_and_the_admin_token_come_from_the_file() {
    let mut node = Node::builder().settings("[limits]\nevent_bytes = 500\npartitions = 8").build();
    let token_file = node.scratch().join("token");
    std::fs::write(&token_file, "the-admin-token\n").unwrap();
    node.reconfigure(|node| node.settings(&format!("[auth]\nadmin_token_file = {token_file:?}")));
    node.restart();

    node.put("/v1/topics/t", json!({})).expect(401);
    let admin = node.with_token("the-admin-token");
    assert!(admin.put("/v1/topics/t", json!({ "partitions": 9 })).text().contains("limits.partitions"));
    admin.put("/v1/topics/t", json!({})).expect(201);
    let refusal = admin.try_publish("t", &[event("x".repeat(300), "key")]).unwrap();
    assert!(refusal.expect(413)["detail"].as_str().unwrap().contains("event_bytes"));
    printed(node.process(), "HTTP");
    assert!(!(node.log() + &node.process().stdout()).contains("the-admin-token"));
}

#[test]
fn the_json_log_is_one_object_a_line() {
    let mut node = Node::builder().argument("--log-format=json").start();
    node.stop();
    let lines: Vec<Value> = node.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines.last().unwrap()["message"], "stopped");
}
