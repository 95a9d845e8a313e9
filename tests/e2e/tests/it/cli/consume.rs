//! `weirline consume`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use serde_json::{Value, json};
use weirline_e2e::{Node, Process, event, wait_until};

use super::{cli, cli_json, finish, ids, lag, lines, node_with_subscription, signal};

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

/// The offset and attempt of each event that is left.
fn rest(node: &Node) -> Vec<(u64, u64)> {
    let printed = cli(node, &format!("consume t --subscription s --envelope --max {}", lag(node))).success();
    let number = |line: &str, name| line.parse::<Value>().unwrap()[name].as_u64().unwrap();
    let mut rest: Vec<_> = printed.lines().map(|line| (number(line, "offset"), number(line, "attempt"))).collect();
    rest.sort_unstable();
    rest
}

fn at_first_attempt(offsets: std::ops::Range<u64>) -> Vec<(u64, u64)> {
    offsets.map(|offset| (offset, 1)).collect()
}

#[test]
fn reader_that_takes_one_line_costs_one_event_and_no_attempt() {
    let node = node_with_events(200);
    cli(&node, "subscription update t s --max-attempts 1").success();
    let mut left = at_first_attempt(0..200);
    for round in 0..6 {
        let ends: (OwnedFd, OwnedFd) = match round % 2 {
            0 => std::io::pipe().map(|(reader, writer)| (reader.into(), writer.into())).unwrap(),
            _ => UnixStream::pair().map(|(reader, writer)| (reader.into(), writer.into())).unwrap(),
        };
        let consumer = consumer_writing_to(&node, ends.1);
        // As `head -1` does, it reads all that there is.
        let line = BufReader::new(File::from(ends.0)).lines().next().unwrap().unwrap();
        finish(consumer).success();
        assert_eq!(ids(&line), [left.remove(0).0]);
        assert_eq!(lag(&node), 199 - round);
    }
    assert_eq!(rest(&node), left);
}

/// Waits for several ack timeouts of `s`, by letting a delivery of another subscription time out.
fn outlast_the_ack_timeout(node: &Node) {
    cli(node, "subscription create t clock --ack-timeout 5s --max-in-flight 1 --backoff 1ms").success();
    for _ in 0..2 {
        let pulled = node.post("/v1/topics/t/subscriptions/clock/pull", json!({ "max": 1, "wait_ms": 60_000 }));
        assert_eq!(pulled.expect(200)["deliveries"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn stalled_reader_loses_no_event_to_the_ack_timeout() {
    let node = node_with_events(30);
    cli(&node, "subscription update t s --max-attempts 1 --ack-timeout 2s").success();
    let mut child = node.command(&CONSUME).args(["--max", "30"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(|line| ids(&line.unwrap())[0]);
    assert_eq!(Vec::from_iter(lines.by_ref().take(10)), Vec::from_iter(0..10));
    outlast_the_ack_timeout(&node);
    assert_eq!(lag(&node), 20);
    assert_eq!(Vec::from_iter(lines), Vec::from_iter(10..30));
    finish(child).success();
    assert_eq!((lag(&node), &cli_json(&node, "subscription show t s")["dead_letters"]), (0, &json!(0)));
}

fn exec(node: &Node, command: &str, more: &[&str]) -> std::process::Command {
    node.command(&[&CONSUME, &["--exec", command][..], more].concat())
}

#[test]
fn exec_acks_on_success_and_counts_an_attempt_on_failure() {
    let node = node_with_events(3);
    cli(&node, "subscription update t s --max-attempts 2").success();
    let mistyped = Process::start(exec(&node, "./no-such-program", &[])).finish();
    assert!(mistyped.status.code() == Some(1) && mistyped.stderr.contains("cannot run"), "{}", mistyped.stderr);
    assert_eq!(Process::start(exec(&node, " ", &[])).finish().status.code(), Some(2));

    let finished = Process::start(exec(&node, r#"grep -v '"id":"1"'"#, &["--max", "4"])).finish();
    assert!(finished.stderr.contains("offset 1, attempt 2: the command failed"), "{}", finished.stderr);
    assert_eq!(ids(&finished.success()), [0, 2]);
    wait_until("the dead letter", || lag(&node) == 0);
    let letters = cli_json(&node, "dlq list t s")["dead_letters"].take();
    assert_eq!((&letters[0]["offset"], &letters[1]), (&json!(1), &Value::Null));
    assert!(letters[0]["reason"].as_str().unwrap().contains("exit status: 1"));
}

#[test]
fn exec_ends_without_an_attempt_when_its_stdout_has_no_reader() {
    let node = node_with_events(3);
    cli(&node, "subscription update t s --max-attempts 1").success();
    let (_, writer) = std::io::pipe().unwrap();
    finish(exec(&node, "cat", &[]).stdout(writer).stderr(Stdio::piped()).spawn().unwrap()).success();
    assert_eq!(rest(&node), at_first_attempt(0..3));
}

#[test]
fn exec_keeps_its_one_event_alive_and_finishes_it_after_a_signal() {
    let (node, folder) = (node_with_events(3), tempfile::tempdir().unwrap());
    cli(&node, "subscription update t s --max-attempts 1 --ack-timeout 2s").success();
    let mut command = exec(&node, "cat; until [ -e done ] || ! [ -d \"$PWD\" ]; do sleep 0.05; done", &[]);
    command.current_dir(&folder);
    let mut consumer = Process::start(command);
    wait_until("the command to start", || !consumer.stdout().is_empty());
    outlast_the_ack_timeout(&node);
    assert_eq!(ids(&cli(&node, "consume t --subscription s --max 2").success()), [1, 2]);
    assert_eq!(lag(&node), 1);
    consumer.signal(libc::SIGTERM);
    File::create(folder.path().join("done")).unwrap();
    assert_eq!(ids(&consumer.finish().success()), [0]);
    assert_eq!((lag(&node), &cli_json(&node, "subscription show t s")["dead_letters"]), (0, &json!(0)));
}

#[test]
fn command_that_is_interrupted_with_its_consumer_costs_no_attempt() {
    let node = node_with_events(2);
    // As with Ctrl-C, both get the signal.
    Process::start(exec(&node, "kill -TERM $PPID $$", &[])).finish().success();
    assert_eq!(rest(&node), at_first_attempt(0..2));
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
