//! `weirline backup` and `weirline restore`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use serde_json::{Value, json};
use weirline_e2e::{Cluster, Finished, Http, Node, wait_for, wait_until};

use crate::support::*;

const FAILING: &str = "/v1/topics/t/subscriptions/failing";

fn with_file(node: &Node, command: &str, file: &Path) -> Finished {
    let arguments: Vec<&str> = command.split(' ').chain(file.to_str()).collect();
    node.cli(&arguments, b"")
}

fn cursors(node: &Http, subscription: &str) -> Vec<u64> {
    let view = node.get(subscription).expect(200);
    list(&view["cursors"]).iter().map(|cursor| cursor["offset"].as_u64().unwrap()).collect()
}

#[test]
fn backup_of_one_node_restores_onto_three_with_offsets_times_cursors_and_dead_letters() {
    let old = Node::start();
    old.put(TOPIC, json!({"partitions": 1, "dedup_window_ms": 3_600_000})).expect(201);
    old.put("/v1/topics/brief", json!({"partitions": 1, "retention_ms": 1})).expect(201);
    old.put(SUBSCRIPTION, json!({})).expect(201);
    old.put(FAILING, json!({"mode": "broadcast", "max_attempts": 1})).expect(201);
    publish_each(&old, "brief", 0..3, 10);
    publish_each(&old, "t", 0..3, 10);
    wait_until("the brief topic to expire", || stored(&old, "brief", 0).is_empty());
    settle(&old, FAILING, "nack", list(&pull(&old, FAILING, 1)["deliveries"]));
    wait_until("the dead letter", || old.get(FAILING).expect(200)["dead_letters"] == 1);
    let letters = old.get(&format!("{FAILING}/dead-letters")).expect(200);
    publish_each(&old, "t", 3..6, 900_000);
    let open = pull(&old, SUBSCRIPTION, 3)["deliveries"].take();
    assert_eq!(settle(&old, SUBSCRIPTION, "ack", &[open[0].clone(), open[2].clone()]), ["ok", "ok"]);

    let file = old.scratch().join("backup.tar");
    let summary: Value = with_file(&old, "backup --json", &file).success().parse().unwrap();
    assert_eq!((&summary["events"], &summary["subscriptions"]), (&json!(6), &json!(2)));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);

    let mut new = Cluster::start(3);
    // A cluster that has been tried out is still fit, though a node was away when the trial's topic was deleted.
    new[1].put("/v1/topics/trial", json!({"partitions": 1})).expect(201);
    publish_each(&new[1], "trial", 50..51, 10);
    with_file(&new[2], "restore", &file).assert_fails(1, &["no topics", "trial"]);
    new[3].stop();
    new[1].delete("/v1/topics/trial").expect(204);
    assert!(with_file(&new[2], "restore", &file).success().starts_with("Restored 2 topics with 6 events"));
    new.restart_all();

    let node = &new[3];
    assert_eq!(stored(node, "t", 0), stored(&old, "t", 0));
    assert_eq!(node.get(&format!("{FAILING}/dead-letters")).expect(200), letters);
    assert_eq!(settle(node, SUBSCRIPTION, "ack", &[open[1].clone()]), ["stale"]);
    assert_eq!(ids(&node.consume("t", "s", 4)), [1, 3, 4, 5]);
    assert_eq!(node.publish("brief", &[sized(3, 10)])[0]["offset"], 3);
    assert_eq!(node.publish("t", &[sized(2, 10)])[0], json!({"partition": 0, "offset": 2, "duplicate": true}));
    // Every event was stored before the backup was taken, and long before it was restored.
    node.post(&format!("{SUBSCRIPTION}/seek"), json!({"to": summary["taken"]})).expect(200);
    assert_eq!(cursors(node, SUBSCRIPTION), [6]);
    wait_until("the trial's events to go", || new.nodes().iter().all(|node| find(node, 50).is_none()));
}

#[test]
fn backup_has_45_000_dead_letters_with_long_reasons() {
    let (old, reason) = (Node::start(), "r".repeat(1_000));
    old.put(TOPIC, json!({"partitions": 1})).expect(201);
    old.put(SUBSCRIPTION, json!({"max_attempts": 1})).expect(201);
    for first in (0..45_000).step_by(5_000) {
        old.publish("t", &Vec::from_iter((first..first + 5_000).map(|id| sized(id, 0))));
    }
    wait_until("every event to be a dead letter", || {
        let pulled = old.post(&format!("{SUBSCRIPTION}/pull"), json!({"max": 10_000, "wait_ms": 500})).expect(200);
        let failed: Vec<_> = list(&pulled["deliveries"]).iter().map(|it| &it["delivery_id"]).collect();
        if !failed.is_empty() {
            old.post(&format!("{SUBSCRIPTION}/nack"), json!({"delivery_ids": failed, "reason": reason})).expect(200);
        }
        old.get(SUBSCRIPTION).expect(200)["dead_letters"] == 45_000
    });
    old.post(&format!("{SUBSCRIPTION}/dead-letters/purge"), json!({"offsets": [0]})).expect(200);

    let (file, new) = (old.scratch().join("backup.tar"), Node::start());
    with_file(&old, "backup", &file).success();
    with_file(&new, "restore", &file).success();
    assert_eq!(new.get(SUBSCRIPTION).expect(200)["dead_letters"], 44_999);
    for (query, id) in [("max=1", 1), ("max=1&order=newest", 44_999), ("event_id=30000", 30_000)] {
        let path = format!("{SUBSCRIPTION}/dead-letters?{query}");
        let page = wait_for("the index", || Some(new.get(&path)).filter(|it| it.status != 503)).expect(200);
        assert_eq!((ids(list(&page["dead_letters"])), &page["dead_letters"][0]["reason"]), (vec![id], &json!(reason)));
    }
}

#[test]
fn backup_of_a_cluster_under_load_has_what_was_confirmed_and_no_cursor_ahead_of_its_log() {
    let old = Cluster::start(3);
    old[1].put(TOPIC, json!({"partitions": 3})).expect(201);
    old[1].put(SUBSCRIPTION, json!({})).expect(201);
    let (file, done, settled) = (old[1].scratch().join("backup.tar"), AtomicBool::new(false), AtomicU64::new(0));
    let client = Http::clone(&old[1]);
    let (confirmed, backup) = std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            while !done.load(Relaxed) {
                let next = settled.load(Relaxed);
                client.publish("t", &Vec::from_iter((next..next + 5).map(|id| sized(id, 100))));
                client.consume("t", "s", 5);
                settled.store(next + 5, Relaxed);
            }
        });
        wait_until("some load", || settled.load(Relaxed) >= 20 || load.is_finished());
        let outcome = (settled.load(Relaxed), with_file(&old[2], "backup", &file));
        done.store(true, Relaxed);
        outcome
    });
    backup.success();

    let new = Node::start();
    with_file(&new, "restore", &file).success();
    let (cursors, mut restored) = (cursors(&new, SUBSCRIPTION), Vec::new());
    for partition in 0..3 {
        let events = stored(&new, "t", partition);
        assert!(cursors[partition as usize] <= events.len() as u64);
        assert!(stored(&old[1], "t", partition).starts_with(&events));
        restored.extend(ids(&events));
    }
    assert!((0..confirmed).all(|id| restored.contains(&id)) && cursors.iter().sum::<u64>() >= confirmed);
}

#[test]
fn bad_backup_file_changes_nothing_and_an_interrupted_restore_goes_on() {
    let (old, mut new) = (Node::start(), Node::start());
    old.put(TOPIC, json!({"partitions": 1})).expect(201);
    publish_each(&old, "t", 0..3, 1000);
    let (file, bad) = (old.scratch().join("backup.tar"), old.scratch().join("bad.tar"));
    with_file(&old, "backup", &file).success();
    with_file(&old, "backup", &file).assert_fails(1, &["exists", "--force"]);
    with_file(&old, "backup --force", &file).success();
    assert!(with_file(&old, "restore --check", &file).success().contains("1 topic with 3 events"));

    let bytes = fs::read(&file).unwrap();
    // Where a member's content starts, and its size, which its header gives in octal.
    let member = |mark: &[u8]| {
        let at = bytes.windows(8).position(|window| window == mark).unwrap();
        (at, usize::from_str_radix(str::from_utf8(&bytes[at - 388..at - 377]).unwrap(), 8).unwrap())
    };
    let ((piece, piece_bytes), (snapshot, snapshot_bytes)) = (member(b"WEIRPIEC"), member(b"WEIRSNAP"));
    let flipped = |at: usize| [&bytes[..at], &[bytes[at] ^ 1], &bytes[at + 1..]].concat();
    let cases = [
        (flipped(piece + piece_bytes / 2), "checksum"),
        (flipped(snapshot + 20), "checksum"),
        (bytes[..piece + piece_bytes / 2].to_vec(), "cut short"),
        (bytes[..snapshot - 512].to_vec(), "cut short"),
        (bytes[snapshot - 512..].to_vec(), "lacks events of partition 0"),
        (Vec::new(), "not a Weirline backup"),
        (b"{}\n".to_vec(), "not a Weirline backup"),
    ];
    for (content, cause) in cases {
        fs::write(&bad, content).unwrap();
        with_file(&new, "restore", &bad).assert_fails(1, &["bad.tar", cause]);
    }

    let (piece, snapshot) = (&bytes[piece..][..piece_bytes], &bytes[snapshot..][..snapshot_bytes]);
    let step = |node: &Node, name: &str, body: &[u8]| node.send("POST", &format!("/v1/restore/{name}"), &[], body);
    step(&new, "pieces", piece).expect(409);
    step(&new, "begin", piece).expect(400);
    step(&new, "begin", snapshot).expect(204);
    assert!(step(&new, "finish", snapshot).expect(409)["detail"].as_str().unwrap().contains("ends at offset 0"));
    step(&new, "pieces", piece).expect(204);
    new.restart();
    assert_eq!((new.get(TOPIC).status, new.put(TOPIC, json!({})).status), (404, 503));
    with_file(&old, "backup --force", &bad).success();
    with_file(&new, "restore", &bad).assert_fails(1, &["another backup"]);
    with_file(&new, "restore", &file).success();
    assert_eq!(stored(&new, "t", 0), stored(&old, "t", 0));
}

#[test]
fn backup_needs_the_admin_token_and_carries_tenants_and_their_tokens() {
    const ADMIN: &str = "0123456789abcdef0123456789abcdef";
    let scratch = tempfile::tempdir().unwrap();
    let (token_file, file) = (scratch.path().join("admin.token"), scratch.path().join("backup.tar"));
    fs::write(&token_file, ADMIN).unwrap();
    let [old, new] =
        [(); 2].map(|()| Node::builder().settings(&format!("[auth]\nadmin_token_file = {token_file:?}")).start());
    let token_in = |node: &Node, tenant: &str| {
        let (admin, path) = (node.with_token(ADMIN), format!("/v1/tenants/{tenant}"));
        admin.put(&path, json!({})).expect(201);
        let grants = json!({"grants": [{"topics": "*", "actions": ["publish", "consume", "manage"]}]});
        admin.post(&format!("{path}/tokens"), grants).json()["token"].as_str().unwrap().to_owned()
    };
    let (token, stranger) = (token_in(&old, "acme"), token_in(&new, "other"));
    old.with_token(&token).put(TOPIC, json!({"partitions": 1})).expect(201);
    publish_each(&old.with_token(&token), "t", 0..2, 10);

    with_file(&old, &format!("backup --token {token}"), &file).assert_fails(1, &["403"]);
    assert!(files(scratch.path(), "backup").is_empty());
    with_file(&old, &format!("backup --token {ADMIN}"), &file).success();
    with_file(&new, &format!("restore --token {stranger}"), &file).assert_fails(1, &["403"]);
    with_file(&new, &format!("restore --token {ADMIN}"), &file).success();
    new.cli(&["restore", "--resume", "--token", ADMIN], b"").success();
    assert_eq!(ids(&stored(&new.with_token(&token), "t", 0)), [0, 1]);
    assert_eq!((new.with_token(&stranger).get(TOPIC).status, new.with_token(ADMIN).get(TOPIC).status), (401, 404));
}
