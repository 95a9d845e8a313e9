//! Whole nodes whose disks go bad or fill up.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;
use weirline_broker::{Code, Settings};
use weirline_control::TopicKind;
use weirline_replica::{Group, GroupId};
use weirline_sim::World;

use super::calls::*;

const MARKED: &str = "the-marked-event";

/// The segment and the byte where a node has the marked event, if it has it whole.
fn marked_place(world: &World, node: u32) -> Option<(PathBuf, u64)> {
    let disk = world.node(node).disk();
    let mut segments = disk.files().into_iter().filter(|(path, _)| path.to_string_lossy().contains("partitions/2-0-"));
    segments.find_map(|(path, _)| {
        let at = disk.content(&path)?.windows(MARKED.len()).position(|window| window == MARKED.as_bytes())?;
        (path.extension()? == "log").then_some((path, at as u64))
    })
}

/// A node's replica of the topic's one partition.
fn replica(world: &World, node: u32) -> Option<Group> {
    let broker = world.node(node).broker(0)?;
    let has_events =
        |id: &GroupId| broker.inspect().metadata().topics.get(id.topic).is_some_and(|it| it.kind == TopicKind::Events);
    broker.inspect().groups().into_iter().find(|(id, _)| has_events(id)).map(|(_, group)| group)
}

#[test]
fn entry_damaged_on_a_while_b_lags_and_c_is_down_is_waited_for_and_not_truncated() {
    // With nothing after it, the damaged entry looks like a torn write.
    for later in [&["later", "latest"][..], &[]] {
        let world = World::builder(1).nodes(3).settings(|settings| settings.storage.journal_bytes = 0).start();
        put_topic(&world, 1, json!({"partitions": 1})).unwrap();
        publish(&world, 1, vec![event("first")]).unwrap();
        let a = leader(&world, 1);
        let (b, c) = (a % 3 + 1, (a + 1) % 3 + 1);
        eventually(&world, "three replicas in step", || topic(&world, a).partition_states[0].in_step.len() == 3);
        world.node(b).crash();
        for id in [&[MARKED], later].concat() {
            publish(&world, a, vec![event(id)]).unwrap();
        }
        let last_index = replica(&world, a).unwrap().status().last_index;
        [a, c].into_iter().for_each(|node| world.node(node).crash());
        let (path, byte) = marked_place(&world, a).unwrap();
        assert!(world.node(a).disk().flip_bit(&path, byte, 0));

        [a, b].into_iter().for_each(|node| world.node(node).start());
        let is_led = || [a, b].into_iter().any(|node| replica(&world, node).is_some_and(|it| it.leader().is_some()));
        assert!(!world.run_until(Duration::from_secs(60), is_led));
        // The two are a majority, and the metadata works: only this partition waits.
        put_topic(&world, b, json!({"retention_ms": 3_600_000})).unwrap();
        publish(&world, b, vec![event("refused")]).unwrap_err();
        assert_eq!((marked_place(&world, a), marked_place(&world, b)), (None, None));
        if !later.is_empty() {
            assert_eq!(replica(&world, a).unwrap().status().last_index, last_index);
        }

        world.restart(c);
        eventually(&world, "both to have the entry", || [a, b].iter().all(|&it| marked_place(&world, it).is_some()));
        assert_eq!(stored_ids(&world, a), [&["first", MARKED], later].concat());
    }
}

#[test]
fn only_copy_of_the_last_write_before_a_crash_is_cut_for_damage_until_a_start_has_opened_its_log() {
    for has_opened in [false, true] {
        // Without a journal, the last write is in the segment.
        let world = World::builder(1).settings(|settings| settings.storage.journal_bytes = 0).start();
        put_topic(&world, 1, json!({"partitions": 1})).unwrap();
        ["first", MARKED].into_iter().for_each(|id| drop(publish(&world, 1, vec![event(id)]).unwrap()));
        let node = world.node(1);
        node.crash();
        node.start();
        world.wait_for("the start", || if has_opened { node.is_ready() } else { is_replaying(&world) });
        world.stop(1);
        let (path, byte) = marked_place(&world, 1).unwrap();
        assert!(node.disk().flip_bit(&path, byte, 0));

        world.restart(1);
        assert_eq!(bytes_in(&world, 1, ".cut") == 0, has_opened);
        if has_opened {
            assert_eq!(publish(&world, 1, vec![event("next")]).unwrap_err().problem.code, Code::Fenced);
        } else {
            assert_eq!(stored_ids(&world, 1), ["first"]);
        }
    }
}

fn is_replaying(world: &World) -> bool {
    world.node(1).broker(0).unwrap().inspect().metadata().applied_index > 0
}

#[test]
fn full_disk_refuses_publishes_keeps_the_metadata_going_and_resumes() {
    let world = World::builder(2).settings(|settings| settings.raft.reserve_bytes = 8 << 20).start();
    put_topic(&world, 1, json!({"partitions": 1})).unwrap();
    publish(&world, 1, vec![event("before")]).unwrap();
    let disk = world.node(1).disk();
    disk.set_capacity(Some(disk.used_bytes()));
    world.run_for(Duration::from_secs(1));

    let large = || vec![sized_event("large", 500_000)];
    assert_eq!(publish(&world, 1, large()).unwrap_err().problem.code, Code::DiskFull);
    // These take more than the metadata log can have allocated ahead.
    for retention_ms in 3_600_000..3_600_100 {
        put_topic(&world, 1, json!({"retention_ms": retention_ms})).unwrap();
    }
    assert_eq!(stored_ids(&world, 1), ["before"]);

    disk.set_capacity(None);
    world.run_for(Duration::from_secs(1));
    assert_eq!(publish(&world, 1, large()).unwrap()[0].offset.0, 1);
}

#[test]
fn founder_whose_first_metadata_entries_are_damaged_gets_them_from_the_others() {
    // The cluster's name is in the first entry, before any other member is named, and the attribute in a late one.
    for places in [&["simulated"][..], &["lateattribute"], &["simulated", "lateattribute"]] {
        let world = World::builder(3).nodes(3).start();
        put_topic(&world, 1, json!({"partitions": 1})).unwrap();
        publish(&world, 1, vec![event("first")]).unwrap();
        for attributes in [json!(["lateattribute"]), json!([])] {
            put_topic(&world, 1, json!({"required_attributes": attributes})).unwrap();
        }
        world.node(1).crash();
        let (disk, path) = (world.node(1).disk(), PathBuf::from("/data/metadata/000000000001-0.log"));
        for place in places {
            let at = disk.content(&path).unwrap().windows(place.len()).position(|window| window == place.as_bytes());
            assert!(disk.flip_bit(&path, at.unwrap() as u64, 0));
        }
        world.node(1).start();
        world.wait_until_ready();
        assert_eq!(stored_ids(&world, 1), ["first"]);
    }
}

/// Three nodes with two directories each, and a topic with one replica of each partition, in both directories.
fn with_two_directories() -> World {
    let directories = |settings: &mut Settings| settings.data_dirs = vec!["/first".into(), "/second".into()];
    let world = World::builder(4).nodes(3).settings(directories).start();
    put_topic(&world, 1, json!({"partitions": 6, "replicas": 1})).unwrap();
    (0..30).for_each(|n| drop(publish(&world, 1, vec![event(&n.to_string())]).unwrap()));
    world.stop(2);
    assert!(bytes_in(&world, 2, "/second/partitions/2-") > 0);
    world
}

#[test]
fn directories_in_another_order_are_refused_and_lose_nothing() {
    let world = with_two_directories();
    world.node(2).configure(|settings| settings.data_dirs.reverse());
    world.node(2).start();
    world.wait_for("the node to give up", || !world.node(2).is_up());
    assert!(format!("{:?}", world.node(2).exit()).contains("/first holds the node's identity"));
    world.node(2).configure(|settings| settings.data_dirs.reverse());
    world.restart(2);
    assert_eq!(stored_ids(&world, 1).len(), 30);
}

#[test]
fn only_copy_in_a_second_directory_is_kept_when_the_first_is_lost() {
    let world = with_two_directories();
    let before = bytes_in(&world, 2, "/second/partitions/2-");
    let old_files = world.node(2).disk().files();
    world.node(2).configure(|settings| settings.data_dirs[0] = "/new".into());
    world.restart(2);
    let mut files = world.node(2).disk().files();
    files.retain(|file| file.0.to_string_lossy().starts_with("/second/partitions/2-") && old_files.contains(file));
    assert_eq!(files.iter().map(|(_, bytes)| bytes).sum::<u64>(), before);
}
