//! Backups in a directory, and what they keep of each kind of topic.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

use serde_json::{Value, json};
use weirline_e2e::{Finished, Node, event, wait_for, wait_until};
use weirline_record::time::format_rfc3339;

use crate::support::*;

/// `PLACE` among the words is a directory beside `home`.
fn command(node: &Node, home: &Node, words: &str) -> Finished {
    let place = format!("{}/my backups/", home.scratch().display());
    node.cli(&Vec::from_iter(words.split(' ').map(|word| if word == "PLACE" { place.as_str() } else { word })), b"")
}

#[track_caller]
fn answer(node: &Node, home: &Node, words: &str) -> Value {
    command(node, home, &format!("{words} --json")).success().parse().unwrap()
}

#[test]
fn directory_gets_compressed_increments_is_pruned_and_says_what_is_damaged() {
    let node = Node::start();
    let (run, place) = (|words: &str| answer(&node, &node, words), node.scratch().join("my backups"));
    node.put(TOPIC, json!({"partitions": 1})).expect(201);
    publish_each(&node, "t", 0..10, 100_000);
    for words in ["restore PLACE", "backup PLACE --prune --keep 1"] {
        command(&node, &node, words).assert_fails(1, &["has no backups"]);
    }
    assert!(run("backup PLACE")["bytes"].as_u64().unwrap() < 20_000);
    let first = files(&place.join("events"), "");
    publish_each(&node, "t", 10..11, 10);
    assert!(command(&node, &node, "backup PLACE").success().contains("Backup 2 takes"));
    assert_eq!(files(&place.join("events"), "").len(), first.len() + 1);
    assert!(files(&place, "").iter().all(|file| file.metadata().unwrap().permissions().mode() & 0o077 == 0));
    assert_eq!(run("restore PLACE --check --backup 1")["events"], 10);
    assert!(metric(&node, "weirline_backup_last_stored_timestamp_seconds") > 0);

    flip(&(first[0].clone(), 20));
    let name = first[0].file_name().unwrap().to_str().unwrap();
    command(&node, &node, "restore PLACE --check").assert_fails(1, &[name, "checksum"]);
    command(&node, &node, "restore PLACE --topic t --as copy").assert_fails(1, &[name, "delete topic \"copy\""]);
    fs::write(first[0].with_file_name(format!("{name}#1")), "what a killed write left").unwrap();
    assert_eq!(run("backup PLACE --full --keep 1")["pruned"]["backups"], 2);
    assert_eq!((files(&place, "").len(), list(&run("backup PLACE --list")["backups"]).len()), (3, 1));
    command(&node, &node, "restore PLACE --backup 1").assert_fails(1, &["has no backup 1"]);

    command(&node, &node, "restore PLACE --topic t --as copy").assert_fails(1, &["unfinished"]);
    node.delete("/v1/topics/copy").expect(204);
    let events = stored(&node, "t", 0);
    node.delete(TOPIC).expect(204);
    assert_eq!(run("backup PLACE")["events"], 0);
    assert_eq!(run("restore PLACE --topic t --as copy")["events"], 11);
    assert_eq!(stored(&node, "copy", 0), events);
    node.cli(&["backup", "typo", "--keep", "1"], b"").assert_fails(1, &["no directory", "typo/"]);
}

fn keyed(id: u64, key: &str, has_data: bool) -> Value {
    let mut event = event(id, key);
    event.as_object_mut().unwrap().retain(|name, _| has_data || name != "data");
    event
}

#[test]
fn key_that_compaction_has_deleted_since_the_last_backup_does_not_come_back() {
    let (old, new) = (Node::builder().settings(SMALL_SEGMENTS).start(), Node::start());
    let settings = json!({"partitions": 1, "compact": true, "compact_after_ms": 0, "delete_retention_ms": 0});
    old.put(TOPIC, settings).expect(201);
    old.publish("t", &[keyed(0, "gone", true), keyed(1, "kept", true), keyed(2, "changed", true)]);
    answer(&old, &old, "backup PLACE");
    old.publish("t", &[keyed(3, "gone", false), keyed(4, "changed", true)]);
    wait_until("compaction to drop the deletion", || ids(&stored(&old, "t", 0)) == [1, 4]);
    old.publish("t", &[keyed(5, "new", true)]);
    assert_eq!(answer(&old, &old, "backup PLACE")["events"], 3);

    answer(&new, &old, "restore PLACE");
    assert_eq!(stored(&new, "t", 0), stored(&old, "t", 0));
    let get = |key| wait_for("the key", || Some(new.get(&format!("{TOPIC}/keys/{key}"))).filter(|it| it.status != 503));
    assert_eq!((get("gone").status, get("changed").expect(200)["offset"].clone()), (404, json!(4)));
    new.put(SUBSCRIPTION, json!({"start": "earliest"})).expect(201);
    let pulled = pull(&new, SUBSCRIPTION, 10);
    assert!(pulled["gaps"].as_array().is_none_or(Vec::is_empty), "a hole is no gap: {pulled}");
}

#[test]
fn grown_and_mirrored_topics_schemas_scheduled_events_and_patterns_survive() {
    const PATTERN: &str = "/v1/subscriptions/all";
    let (far, old, new) = (Node::start(), Node::start(), Node::start());
    far.put("/v1/topics/far", json!({"partitions": 1})).expect(201);
    publish_each(&far, "far", 100..102, 10);
    old.put("/v1/links/up", json!({"server": far.url(), "topics": "far"})).expect(201);
    old.put(TOPIC, json!({"partitions": 1})).expect(201);
    old.put(PATTERN, json!({"topics": "t*"})).expect(201);
    publish_each(&old, "t", 0..2, 10);
    let first =
        wait_for("both deliveries", || Some(pull(&old, PATTERN, 2)).filter(|it| list(&it["deliveries"]).len() == 2));
    assert_eq!(settle(&old, PATTERN, "ack", list(&first["deliveries"])), ["ok", "ok"]);
    old.put(TOPIC, json!({"partitions": 2})).expect(200);
    publish_each(&old, "t", 2..3, 10);
    let mut later = sized(3, 10);
    later["deliverafter"] =
        format_rfc3339(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 + 86_400_000).into();
    assert_eq!(old.publish("t", &[later])[0]["scheduled"], true);
    assert!(old.put(&format!("{TOPIC}/schemas/test.happened"), json!({"type": "string"})).status < 300);
    wait_until("the mirror", || old.get("/v1/topics/far").status == 200 && stored(&old, "far", 0).len() == 2);
    answer(&old, &old, "backup PLACE");
    old.delete("/v1/links/up").expect(204);

    answer(&new, &old, "restore PLACE");
    answer(&new, &old, "restore PLACE --topic t --as t2");
    for name in ["t", "t2"] {
        let ask = |node: &Node, topic: &str, rest: &str| {
            let path = format!("/v1/topics/{topic}{rest}");
            wait_for(&path, || Some(node.get(&path)).filter(|it| it.status != 503)).expect(200)
        };
        for (rest, member) in [("", "growths"), ("/schemas", "schemas"), ("/scheduled", "events")] {
            let restored = ask(&new, name, rest)[member].take();
            assert_eq!((list(&restored).len(), &restored), (1, &ask(&old, "t", rest)[member]), "{name}{rest}");
        }
        assert_eq!([0, 1].map(|at| stored(&new, name, at)), [0, 1].map(|at| stored(&old, "t", at)));
        assert!(new.try_publish(name, &[event(9, "an object, against the schema")]).unwrap().status >= 400);
    }
    assert_eq!(new.get(PATTERN).expect(200)["lag"], 1, "the copy's events are not owed to the pattern");
    assert_eq!(ids(list(&pull(&new, PATTERN, 10)["deliveries"])), [2]);

    publish_each(&far, "far", 102..103, 10);
    assert_eq!((&new.get("/v1/links/up").expect(200)["state"], stored(&new, "far", 0).len()), (&json!("held"), 2));
    new.cli(&["restore", "--resume"], b"").success();
    wait_until("the link to go on", || ids(&stored(&new, "far", 0)) == [100, 101, 102]);
}
