//! Small commits, which whole nodes keep in their journals until the segments have them.

use std::time::Duration;

use serde_json::json;
use weirline_broker::Code;
use weirline_sim::World;

use super::calls::*;
use crate::delivery::client::{Client, events};

fn publish_each(world: &World, node: u32, count: usize) -> Vec<String> {
    let ids = Vec::from_iter((0..count).map(|number| format!("event-{number:03}")));
    ids.iter().for_each(|id| drop(publish(world, node, vec![event(id)]).unwrap()));
    ids
}

fn journals(world: &World, node: u32) -> Vec<std::path::PathBuf> {
    let paths = world.node(node).disk().files().into_iter().map(|(path, _)| path);
    paths.filter(|path| path.extension() == Some("journal".as_ref())).collect()
}

fn flip_in_journal(world: &World, node: u32, id: &str) {
    let (disk, path) = (world.node(node).disk(), journals(world, node).remove(0));
    let at = disk.content(&path).unwrap().windows(id.len()).position(|window| window == id.as_bytes());
    assert!(disk.flip_bit(&path, at.unwrap() as u64, 0));
}

#[test]
fn journals_are_replayed_on_any_number_of_cores_and_a_clean_stop_leaves_none() {
    for (before, after) in [(3, 1), (1, 3), (3, 2)] {
        let world = World::builder(1).cores(before).start();
        put_topic(&world, 1, json!({"partitions": 4})).unwrap();
        let (ids, old) = (publish_each(&world, 1, 20), journals(&world, 1));
        world.node(1).crash();
        world.node(1).configure(|settings| settings.cores = after);
        world.node(1).start();
        world.wait_until_ready();
        let mut stored = stored_ids(&world, 1);
        stored.sort();
        assert_eq!((stored, old.len()), (ids, before.into()));
        assert!(journals(&world, 1).iter().all(|path| !old.contains(path)));
        world.stop(1);
        assert!(journals(&world, 1).is_empty());
    }
}

#[test]
fn lone_node_whose_journal_is_damaged_does_not_go_on_without_its_events() {
    let world = World::builder(2).start();
    put_topic(&world, 1, json!({"partitions": 1})).unwrap();
    let ids = publish_each(&world, 1, 6);
    world.node(1).crash();
    flip_in_journal(&world, 1, &ids[3]);
    for _ in 0..2 {
        world.node(1).start();
        world.run_for(Duration::from_secs(10));
        let problem = publish(&world, 1, vec![event("refused")]).unwrap_err().problem;
        assert!(problem.code == Code::Fenced && problem.detail.contains(".journal is damaged"), "{problem}");
        world.node(1).crash();
    }
}

#[test]
fn event_lost_from_the_journal_of_a_while_b_lags_and_c_is_down_is_waited_for() {
    for flipped in [2, 3] {
        let world = World::builder(3).nodes(3).start();
        put_topic(&world, 1, json!({"partitions": 1})).unwrap();
        publish(&world, 1, vec![event("first")]).unwrap();
        let a = leader(&world, 1);
        let (b, c) = (a % 3 + 1, (a + 1) % 3 + 1);
        eventually(&world, "three replicas in sync", || topic(&world, a).partition_states[0].in_step.len() == 3);
        world.node(b).crash();
        let ids = publish_each(&world, a, 4);
        [a, c].into_iter().for_each(|node| world.node(node).crash());
        flip_in_journal(&world, a, &ids[flipped]);

        [a, b].into_iter().for_each(|node| world.node(node).start());
        world.run_for(Duration::from_secs(20));
        publish(&world, b, vec![event("refused")]).unwrap_err();
        world.restart(c);
        eventually(&world, "three replicas in sync", || topic(&world, a).partition_states[0].in_step.len() == 3);
        assert_eq!(stored_ids(&world, a)[1..], ids);
    }
}

#[test]
fn ack_shares_a_sync_with_the_next_publish() {
    const EVENTS: u32 = 300;
    let world = World::builder(4).settings(|settings| settings.storage.journal_bytes = 4 << 20).start();
    world.node(1).set_disk_latency(Duration::from_micros(100));
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    let _stream = client.stream(|_| {});
    world.run_for(Duration::from_secs(1));
    let before = world.node(1).disk().counts().syncs;
    for number in 0..EVENTS {
        client.publish(events(number..number + 1, "e"));
        world.run_for(Duration::from_micros(800));
    }
    let syncs = world.node(1).disk().counts().syncs - before;
    assert!(syncs < u64::from(EVENTS) * 13 / 10, "{syncs} syncs");
    eventually(&world, "every ack", || client.view().lag == Some(0));
}
