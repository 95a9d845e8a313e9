//! `weirline topic`, `subscription`, `dlq` and `cluster`.

use std::fs::File;
use std::io::Write;
use std::os::fd::FromRawFd;
use std::process::Stdio;

use serde_json::json;
use weirline_e2e::{Cluster, Finished, Node, wait_for, wait_until};

use super::{cli, cli_json, finish, ids, lag, lines, node_with_subscription, words};

#[track_caller]
fn assert_has_line(text: &str, line: &str) {
    assert!(words(text).iter().any(|found| found.starts_with(line)), "no {line:?} in:\n{text}");
}

#[test]
fn a_topic_is_created_changed_shown_and_deleted() {
    let node = Node::start();
    let created = cli(&node, "topic create t --partitions 2 --retention 36h --required-attributes subject,time");
    assert_eq!(created.success(), "Created topic t with 2 partitions\n");
    assert!(cli(&node, "topic create t").success().contains("already exists"));
    cli(&node, "topic create t --partitions 1").assert_fails(1, &["409", "partitions"]);

    cli(&node, "topic update t --retention-bytes 10GiB --on-full drop_oldest").success();
    assert_has_line(&cli(&node, "topic list").success(), "t 2 1 36h 10GiB");
    let shown = cli(&node, "topic show t").success();
    for line in ["On full: drop_oldest", "Required attributes: subject,time", "1 1 1 0 0"] {
        assert_has_line(&shown, line);
    }
    let lifted = cli_json(&node, "topic update t --retention none --required-attributes=");
    assert_eq!((&lifted["retention_ms"], &lifted["required_attributes"]), (&json!(null), &json!([])));

    assert_eq!(cli_json(&node, "topic delete t"), json!({}));
    cli(&node, "topic update t --retention 1d").assert_fails(1, &["404"]);
    assert_eq!(cli_json(&node, "topic list"), json!({ "topics": [] }));
}

#[test]
fn a_subscription_is_created_changed_sought_and_deleted() {
    let node = node_with_subscription();
    node.cli(&["publish", "t"], lines(0..5).as_bytes()).success();
    assert_has_line(&cli(&node, "subscription list t").success(), "s load_balance 0 5 0");

    cli(&node, r#"subscription update t s --sql id<>'3' --filter {"prefix":{"type":"test"}} --ack-timeout 2m"#)
        .success();
    let view = cli_json(&node, "subscription show t s");
    assert_eq!(view["filters"], json!([{ "prefix": { "type": "test" } }, { "sql": "id<>'3'" }]));
    assert_has_line(&cli(&node, "subscription show t s").success(), "Ack timeout: 2m");

    assert_has_line(&cli(&node, "subscription seek t s --offsets 0=2").success(), "- 0 2 5 3");
    assert_eq!(ids(&cli(&node, "consume t --subscription s --max 2").success()), [2, 4]);
    cli(&node, "subscription seek t s --to earliest").success();
    assert_eq!(ids(&cli(&node, "consume t --subscription s --max 1").success()), [0]);

    cli(&node, "subscription create t bad --sql type=").assert_fails(1, &["400"]);
    cli(&node, "subscription delete t s").success();
    cli(&node, "subscription update t s --ordered").assert_fails(1, &["404"]);
}

#[test]
fn create_and_update_say_what_they_changed_and_that_start_moves_no_cursor() {
    let node = node_with_subscription();
    node.cli(&["publish", "t"], lines(0..2).as_bytes()).success();
    cli(&node, "consume t --subscription s --max 2").success();
    cli(&node, "tenant create acme").success();
    cli(&node, "agent create a --description old").success();
    let seek = "`weirline subscription seek t s --to earliest`";
    for (line, expected) in [
        ("subscription create t s --start earliest", &["exists; nothing changed\nNothing was rewound", seek][..]),
        ("subscription create t s --backoff 1ms --ack-timeout 2m", &["exists; ack_timeout changed from 30s to 2m\n"]),
        ("subscription update t s --sql id='1'", &["filters changed from none to", "do not come back"]),
        ("subscription update t s", &["t: nothing changed\n"]),
        ("topic create t --partitions 1", &["partition; nothing changed\n"]),
        ("topic update t --dedup-window 1h", &["dedup_window changed from", " to 1h\n", "stored before"]),
        ("tenant create acme --stored-bytes 1GiB", &["exists; stored_bytes changed from none to 1GiB\n"]),
        ("tenant update acme --stored-bytes 1GiB", &["nothing changed"]),
        ("agent create a", &["exists; nothing changed\n"]),
        ("agent update a --description new", &["description changed from old to new"]),
    ] {
        let said = cli(&node, line).success();
        assert!(expected.iter().all(|part| said.contains(part)), "{line} said: {said}");
    }
    assert!(cli(&node, "subscription create t s --start earliest --json").stderr.contains(seek));
    assert_eq!(lag(&node), 0);
}

/// Runs a command with a terminal as its stdin, on which `typed` has been typed.
fn on_terminal(node: &Node, line: &str, typed: &str) -> Finished {
    let (mut keyboard, mut terminal) = (0, 0);
    // SAFETY: the first two pointers are to live integers, and the others may be null.
    let status = unsafe {
        libc::openpty(&mut keyboard, &mut terminal, std::ptr::null_mut(), std::ptr::null(), std::ptr::null())
    };
    assert_eq!(status, 0);
    // SAFETY: both descriptors are new, and nothing else owns them.
    let [mut keyboard, terminal] = [keyboard, terminal].map(|descriptor| unsafe { File::from_raw_fd(descriptor) });
    keyboard.write_all(typed.as_bytes()).unwrap();
    let mut command = node.command(&line.split(' ').collect::<Vec<_>>());
    finish(command.stdin(terminal).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
}

#[test]
fn on_a_terminal_delete_asks_first_if_something_would_be_lost() {
    let node = node_with_subscription();
    for topic in ["t", "flagged", "scripted"] {
        cli(&node, &format!("topic create {topic} --partitions 1")).success();
        node.cli(&["publish", topic], lines(0..2).as_bytes()).success();
    }
    cli(&node, "subscription update t s --max-attempts 1").success();
    let pulled = node.post("/v1/topics/t/subscriptions/s/pull", json!({ "max": 1, "wait_ms": 60_000 })).expect(200);
    let nack = json!({ "delivery_ids": [pulled["deliveries"][0]["delivery_id"]] });
    node.post("/v1/topics/t/subscriptions/s/nack", nack).expect(200);
    wait_until("a dead letter", || cli_json(&node, "subscription show t s")["dead_letters"] == 1);

    for (line, loss) in [("subscription delete t s", "holds 1 dead letter"), ("topic delete t", "holds 2 events")] {
        for typed in ["no\n", "\n"] {
            let refused = on_terminal(&node, line, typed);
            assert!(refused.status.code() == Some(1) && refused.stderr.contains(loss), "{}", refused.stderr);
        }
        on_terminal(&node, line, "yes\n").success();
    }
    cli(&node, "topic create empty --partitions 1").success();
    on_terminal(&node, "topic delete empty", "no\n").success();
    on_terminal(&node, "topic delete flagged --yes", "no\n").success();
    cli(&node, "topic delete scripted").success();
    assert_eq!(cli_json(&node, "topic list"), json!({ "topics": [] }));
}

#[test]
fn dead_letters_are_listed_in_pages_purged_and_replayed() {
    let node = node_with_subscription();
    cli(&node, "subscription update t s --max-attempts 1").success();
    node.cli(&["publish", "t"], lines(0..120).as_bytes()).success();
    wait_until("every event to be a dead letter", || {
        let pulled = node.post("/v1/topics/t/subscriptions/s/pull", json!({})).expect(200);
        let failed: Vec<_> = pulled["deliveries"].as_array().unwrap().iter().map(|one| &one["delivery_id"]).collect();
        if !failed.is_empty() {
            let nack = json!({ "delivery_ids": failed, "reason": "no\u{1b}[2J stock" });
            node.post("/v1/topics/t/subscriptions/s/nack", nack).expect(200);
        }
        lag(&node) == 0
    });

    let first = cli_json(&node, "dlq list t s --max 110");
    assert_eq!(first["dead_letters"][109]["event"]["id"], "109");
    let rest = cli(&node, &format!("dlq list t s --after {}", first["next"].as_str().unwrap())).success();
    assert_eq!(rest.lines().count(), 11);
    assert!(words(&rest)[1].ends_with(r"test.happened 110 no\u{1b}[2J stock"), "{rest}");

    assert_eq!(cli_json(&node, "dlq list t s --newest --max 110")["dead_letters"][109]["event"]["id"], "10");
    let found = cli_json(&node, "dlq list t s --id 7");
    assert_eq!(found["dead_letters"], json!([cli_json(&node, "dlq show t s --partition 0 --offset 7")]));
    assert!(cli(&node, "dlq show t s --partition 0 --offset 7").success().contains(r#""id":"7""#));
    cli(&node, "dlq show t s --partition 0 --offset 120").assert_fails(1, &["404"]);

    assert_eq!(cli(&node, "dlq replay t s --partition 0 --offsets 7").success(), "Replayed 1 dead letter\n");
    assert_eq!(ids(&cli(&node, "consume t --subscription s --max 1").success()), [7]);
    assert_eq!(cli(&node, "dlq purge t s").success(), "Purged 119 dead letters\n");
}

#[test]
fn cluster_status_shows_members_leaders_leases_and_lag() {
    let node = node_with_subscription();
    node.cli(&["publish", "t"], lines(0..5).as_bytes()).success();
    wait_for("a lease", || {
        node.post("/v1/topics/t/subscriptions/s/pull", json!({ "max": 1 })).expect(200);
        let status = cli(&node, "cluster status").success();
        assert_has_line(&status, "t s load_balance 5 0");
        let member = format!("1 up {} {} 1 1 1 1 ", node.http_address(), node.quic_address());
        words(&status).into_iter().find(|line| line.starts_with(&member))
    });
    cli(&node, "cluster drain 9").assert_fails(1, &["404"]);
}

#[test]
fn a_node_is_drained_resumed_and_removed() {
    let cluster = Cluster::start(3);
    let first = &cluster[1];
    cli(first, "topic create t --partitions 3 --replicas 2").success();
    let drained = cli_json(first, "cluster drain 3 --wait=80s");
    assert_eq!((&drained["nodes"][2]["state"], &drained["nodes"][2]["replicas"]), (&json!("draining"), &json!(0)));
    assert_eq!(cli_json(first, "cluster resume 3")["nodes"][2]["state"], "up");
    assert_eq!(cli(first, "cluster remove 3 --wait=80s").success(), "Node 3 is removed\n");
    assert_eq!(cli_json(first, "cluster status")["nodes"].as_array().unwrap().len(), 2);
}
