//! `weirline consume`.

use std::fs::File;
use std::io::Read;
use std::process::{Child, Stdio};

use serde_json::{Value, json};
use weirline_e2e::{Node, Process, event, wait_until};

use super::{cli, finish, ids, lag, lines, node_with_subscription, signal};

const CONSUME: [&str; 4] = ["consume", "t", "--subscription", "s"];

fn node_with_events(count: u64) -> Node {
    let node = node_with_subscription();
    node.cli(&["publish", "t"], lines(0..count).as_bytes()).success();
    node
}

fn consumer_writing_to(node: &Node, stdout: impl Into<Stdio>) -> Child {
    node.command(&CONSUME).stdout(stdout).stderr(Stdio::piped()).spawn().unwrap()
}

#[test]
fn max_takes_and_acks_no_more_than_it_prints() {
    let node = node_with_events(10);
    assert_eq!(cli(&node, "consume t --subscription s --max 0").success(), "");
    assert_eq!(ids(&cli(&node, "consume t --subscription s --max 3").success()), [0, 1, 2]);
    assert_eq!(lag(&node), 7);

    let rest = cli(&node, "consume t --subscription s --max 7 --envelope").success();
    let expected = (3..10).map(|id| json!({ "partition": 0, "offset": id, "attempt": 1, "event": event(id, "key") }));
    assert_eq!(Vec::from_iter(rest.lines().map(|line| line.parse::<Value>().unwrap())), Vec::from_iter(expected));
}

#[test]
fn what_cannot_be_written_is_not_acked() {
    let node = node_with_events(5);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    // Another test's child holds a copy of the reader between its fork and its exec.
    wait_until("the pipe to break", || std::io::Write::write(&mut &writer, b" ").is_err());
    let finished = finish(consumer_writing_to(&node, writer));
    assert_eq!((finished.status.code(), finished.stderr.as_str()), (Some(0), ""));

    let full = File::options().write(true).open("/dev/full").unwrap();
    let read_only = File::open("/dev/null").unwrap();
    for stdout in [full, read_only] {
        finish(consumer_writing_to(&node, stdout)).assert_fails(1, &["cannot write to stdout"]);
    }
    assert_eq!(lag(&node), 5);
    let mut again = ids(&cli(&node, "consume t --subscription s --max 5").success());
    again.sort_unstable();
    assert_eq!(again, [0, 1, 2, 3, 4]);
}

#[test]
fn a_signal_ends_it_once_its_acks_are_durable() {
    let mut node = node_with_subscription();
    for stop in [libc::SIGINT, libc::SIGTERM] {
        let mut consumer = Process::start(node.command(&CONSUME));
        node.publish("t", &[event(1, "key"), event(2, "key")]);
        wait_until("two lines", || consumer.stdout().matches('\n').count() == 2);
        consumer.signal(stop);
        assert_eq!(ids(&consumer.finish().success()), [1, 2]);
        node.restart();
        assert_eq!(lag(&node), 0);
    }
}

#[test]
fn a_signal_ends_it_while_its_reader_is_stalled_and_acks_only_whole_lines() {
    let node = node_with_events(5000);
    let mut child = consumer_writing_to(&node, Stdio::piped());
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    signal(&child, libc::SIGINT);
    let whole_lines = finish(child).success().matches('\n').count() as u64;
    assert!(whole_lines < 5000 && 5000 - lag(&node) <= whole_lines);
}

#[test]
fn it_goes_on_after_a_restart() {
    let mut node = node_with_events(1);
    let consumer = Process::start(node.command(&CONSUME));
    wait_until("the first ack", || lag(&node) == 0);
    node.restart();
    node.publish("t", &[event(1, "key")]);
    wait_until("the second ack", || lag(&node) == 0);
    assert_eq!(ids(&consumer.stdout()), [0, 1]);
}

#[test]
fn each_broadcast_subscriber_gets_every_event() {
    let node = node_with_events(2);
    cli(&node, "subscription create t all --mode broadcast").success();
    for subscriber in ["a", "b"] {
        let printed = cli(&node, &format!("consume t --subscription all --subscriber {subscriber} --max 2")).success();
        assert_eq!(ids(&printed), [0, 1]);
    }
    cli(&node, "consume t --subscription all").assert_fails(1, &["subscriber"]);
    cli(&node, "consume t --subscription absent").assert_fails(1, &["absent"]);
}
