//! `weirline log verify`, `dump` and `repair`.

use std::path::{Path, PathBuf};

use serde_json::Value;
use weirline_e2e::{Finished, Node, event, run, weirline};

use super::{cli, ids, node_with_subscription};

fn log(action: &str, directory: &Path) -> Finished {
    let mut command = weirline(&["log"]);
    command.args(action.split(' ')).arg(directory);
    run(command, b"")
}

/// Events 0 to 4, each written on its own.
fn node_with_events() -> Node {
    let node = node_with_subscription();
    for id in 0..5 {
        node.publish("t", &[event(id, &format!("marker-{id}"))]);
    }
    node
}

/// Flips a bit of the event with this id, and returns its file.
fn damage(directory: &Path, id: u64) -> Option<PathBuf> {
    let marker = format!("marker-{id}");
    std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).find_map(|path| {
        if path.is_dir() {
            return damage(&path, id);
        }
        let mut bytes = std::fs::read(&path).unwrap();
        let at = bytes.windows(marker.len()).position(|window| window == marker.as_bytes())?;
        bytes[at] ^= 1;
        std::fs::write(&path, bytes).unwrap();
        Some(path)
    })
}

#[test]
fn the_logs_of_a_killed_node_verify_and_dump() {
    let mut node = node_with_events();
    node.kill();
    let data = node.data_dir();
    assert!(log("verify", &data).success().contains("No damage"));
    assert_eq!(log("repair", &data).success(), "Nothing to repair\n");
    assert_eq!(ids(&log("dump --events", &data).success()), [0, 1, 2, 3, 4]);
    let events = |line: &str| line.parse::<Value>().unwrap()["events"].as_u64().unwrap();
    assert_eq!(log("dump", &data).success().lines().map(events).sum::<u64>(), 5);
}

#[test]
fn a_running_node_and_a_wrong_directory_are_refused() {
    let node = node_with_events();
    log("verify", &node.data_dir()).assert_fails(1, &["is in use"]);
    log("repair --yes", &node.data_dir().join("partitions")).assert_fails(1, &["is in use"]);
    log("verify", &node.scratch().join("absent")).assert_fails(1, &["cannot read", "absent"]);
    log("verify", tempfile::tempdir().unwrap().path()).assert_fails(1, &["holds no log"]);
}

#[test]
fn damage_is_named_and_given_up_only_when_that_is_accepted() {
    let mut node = node_with_events();
    node.stop();
    let data = node.data_dir();
    let file = damage(&data.join("partitions"), 2).unwrap();
    let damaged = std::fs::read(&file).unwrap();

    let verified = log("verify --json", &data);
    verified.assert_fails(1, &["damage in 1 of"]);
    assert!(verified.stdout.contains(file.to_str().unwrap()), "{}", verified.stdout);
    let dumped = log("dump --events", &data);
    dumped.assert_fails(1, &[file.to_str().unwrap()]);
    assert_eq!(ids(&dumped.stdout), [0, 1, 3, 4]);

    assert!(log("repair --dry-run", &data).success().contains("GIVES UP"));
    log("repair", &data).assert_fails(1, &["nothing was changed", "--yes"]);
    assert!(std::fs::read(&file).unwrap() == damaged);

    assert!(log("repair --yes", &data).success().ends_with("giving up 1 known event\n"));
    log("verify", &data).success();
    node.restart();
    let consumed = cli(&node, "consume t --subscription s --max 4");
    assert!(consumed.stderr.contains("no longer holds 1 event, from offset 2"), "{}", consumed.stderr);
    assert_eq!(ids(&consumed.success()), [0, 1, 3, 4]);
}
