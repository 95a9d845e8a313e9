//! The runs and the key index under crashes, damage, full disks and replicas that come and go.

use weirline_broker::Code;
use weirline_broker::planted_in_compaction::{LIST_BEFORE_COPYING, SETTLE_WITHOUT_RUNS};
use weirline_record::NodeId;

use super::*;
use crate::engine::calls::health;

fn leader(world: &World) -> u32 {
    topic(world, 1).partition_states[0].leader.unwrap().0
}

fn await_runs_on(world: &World, node: u32) {
    eventually(world, "a node to have every run", || {
        metric(world, node, "compaction_run_bytes") > 0 && metric(world, node, "compaction_missing_runs") == 0
    });
}

fn damage(world: &World, node: u32, ending: &str) {
    for (path, _) in files(world, node, ending) {
        assert!(world.node(node).disk().flip_bit(&path, 300, 1));
    }
}

#[test]
fn crash_in_any_disk_operation_loses_no_key() {
    let (world, key_of) = (compacted(1, json!({})), scattered(60));
    let mut last = BTreeMap::new();
    for round in 0..30 {
        let ids = round * 40..round * 40 + 40;
        write(&world, ids.clone(), &key_of);
        last.extend(ids.map(|id| (key_of(id), id)));
        world.node(1).crash_in_disk_operation(round * 5 + 1);
        world.run_for(SECOND * 2);
        world.node(1).defuse();
        world.restart(1);
        let key = key_of(round * 40);
        assert_eq!(get(&world, 1, key), last.get(&key).copied());
    }
    let mut expected = Vec::from_iter(last.into_values());
    expected.sort_unstable();
    await_ids(&world, 1, &expected);
    eventually(&world, "what was left over to go", || files(&world, 1, ".run").len() == 1);
}

#[test]
fn emptied_node_and_one_that_missed_a_deletion_get_the_runs_from_their_peers() {
    let world = compacted(3, json!({"delete_retention_ms": 0}));
    let mut last = write(&world, 0..600, |id| id % 300);
    await_ids(&world, 1, &last);
    await_runs_on(&world, 3);
    world.node(3).crash();
    publish(&world, 1, [deletion(600, 0)]);
    last.remove(0);
    await_ids(&world, 1, &last);
    world.restart(3);
    await_runs_on(&world, 3);
    for node in [2, 1] {
        world.node(node).crash();
        world.node(node).wipe();
        world.restart(node);
        await_runs_on(&world, node);
        let is_whole = || topic(&world, 3).partition_states[0].in_step.len() == 3;
        eventually(&world, "three replicas", is_whole);
        world.run_for(SECOND * 3);
    }
    world.node(3).crash();
    world.run_for(SECOND * 5);
    assert_eq!((ids(&world, 1), get(&world, 2, 0), get(&world, 2, 1)), (last, None, Some(301)));
}

#[test]
fn damaged_run_is_read_from_a_peer_and_replaced() {
    let world = compacted(3, json!({}));
    let last = write(&world, 0..600, |id| id % 300);
    await_ids(&world, 1, &last);
    (1..=3).for_each(|node| await_runs_on(&world, node));
    world.run_for(SECOND * 2);
    let contents =
        |node| Vec::from_iter(files(&world, node, ".run").iter().map(|it| world.node(node).disk().content(&it.0)));
    let (leader, sound) = (leader(&world), contents(1));
    // Only the scrub looks at the follower's.
    [leader, leader % 3 + 1].into_iter().for_each(|node| damage(&world, node, ".run"));
    assert_eq!(ids(&world, 1), last);
    eventually(&world, "the copies to be mended", || (1..=3).all(|node| contents(node) == sound));
}

#[test]
fn damage_to_the_only_copy_is_an_error_for_a_run_and_is_mended_for_the_index() {
    let world = compacted(1, json!({}));
    await_ids(&world, 1, &write(&world, 0..200, |id| id % 100));
    damage(&world, 1, ".keys");
    assert!((0..100).all(|key| get(&world, 1, key) == Some(key + 100)));
    damage(&world, 1, ".keys");
    write(&world, 200..210, |_| 0);
    await_ids(&world, 1, &Vec::from_iter((101..200).chain([209])));
    world.run_for(SECOND);
    damage(&world, 1, ".run");
    assert_eq!(try_stored(&world, 1).unwrap_err().code, Code::Fenced);
    assert_eq!(try_get(&world, 1, 1).unwrap_err().code, Code::Fenced);
    assert!(metric(&world, 1, "compaction_missing_runs") > 0);
    world.run_for(SECOND * 4);
    assert!(!health(&world, 1).in_sync);
}

#[test]
fn full_disk_puts_a_pass_off_and_keys_are_still_found() {
    let world = compacted(1, json!({"compact_after_ms": 5_000}));
    let last = write(&world, 0..200, |id| id % 100);
    world.run_for(SECOND);
    let disk = world.node(1).disk();
    disk.set_capacity(Some(disk.used_bytes() + (1 << 20)));
    eventually(&world, "a pass to fail", || metric(&world, 1, "compaction_failures_total") > 0);
    assert_eq!((ids(&world, 1).len(), get(&world, 1, 7)), (200, Some(107)));
    disk.set_capacity(None);
    await_ids(&world, 1, &last);
}

#[test]
fn pass_borrows_from_the_reserve_of_a_disk_that_refuses_publishes() {
    let world = World::builder(1).settings(|settings| settings.raft.reserve_bytes = 8 << 20).start();
    put(&world, json!({"partitions": 1, "compact": true, "compact_after_ms": 5_000})).unwrap();
    let last = write(&world, 0..200, |id| id % 100);
    let disk = world.node(1).disk();
    disk.set_capacity(Some(disk.used_bytes() + (11 << 19)));
    await_ids(&world, 1, &last);
}

#[test]
fn run_is_listed_only_once_a_majority_has_it() {
    let scenario = || {
        let world = compacted(3, json!({"compact_after_ms": 3_000}));
        write(&world, 0..100, |id| id % 50);
        let leader = leader(&world);
        let others = [leader % 3 + 1, (leader + 1) % 3 + 1];
        let is_listed = || {
            let broker = world.node(leader).broker(0).unwrap();
            let state = broker.inspect().metadata();
            state.topics.partitions().any(|(.., partition)| !partition.compacted.runs.is_empty())
        };
        world.wait_for("a run to be listed", is_listed);
        world.node(leader).crash();
        world.run_for(SECOND * 6);
        try_stored(&world, others[0]).is_ok_and(|stored| stored.len() == 50)
    };
    assert_eq!(without_and_with(&LIST_BEFORE_COPYING, scenario), [true, false]);
}

#[test]
fn replica_that_moves_is_deleted_only_once_its_successor_has_the_runs() {
    let scenario = || {
        let world = compacted(3, json!({"replicas": 1}));
        let last = write(&world, 0..1_000, |id| id);
        eventually(&world, "a pass", || topic(&world, 1).partition_states[0].compacted_offset == Some(Offset(1_000)));
        world.run_for(SECOND * 2);
        let old = leader(&world);
        let other = old % 3 + 1;
        world.set_bandwidth(Some(20_000));
        world.call(other, 0, async move |broker, context| broker.cluster().drain(&context, NodeId(old)).await).unwrap();
        eventually(&world, "the old replica to go", || files(&world, old, ".run").is_empty());
        world.set_bandwidth(None);
        world.run_for(SECOND * 2);
        try_stored(&world, other).is_ok_and(|stored| stored.len() == last.len())
    };
    assert_eq!(without_and_with(&SETTLE_WITHOUT_RUNS, scenario), [true, false]);
}
