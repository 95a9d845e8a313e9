//! What readers see across the border between the runs and the log.

use weirline_broker::Code;

use super::*;
use crate::delivery::client::Client;
use crate::delivery::replays;

fn flow(world: &World, node: u32, id: &'static str) -> Vec<u64> {
    let group = partition(world, node).0;
    let found = world.call(node, 0, async move |broker, _| {
        broker.logs().find_flow(group, id, 1_000, Duration::from_secs(5)).await.unwrap()
    });
    assert_eq!(found.problem, None);
    found.places.iter().map(|place| place.offset.0).collect()
}

fn offset_at(world: &World, time_ms: u64) -> u64 {
    let at = world.call(1, 0, async move |broker, context| {
        broker.topics().offset_at(&context, "t", PartitionId(0), time_ms).await
    });
    at.unwrap().0
}

fn stored_ms(world: &World, offset: u64) -> u64 {
    let page = world.call(1, 0, async move |broker, context| {
        broker.topics().browse(&context, "t", PartitionId(0), Offset(offset), 1).await
    });
    page.unwrap().stored_ms[0]
}

fn consume(client: Client, count: usize) -> Vec<u32> {
    let mut numbers = Vec::new();
    eventually(client.world, "the deliveries", || {
        numbers.extend(client.consume());
        numbers.len() >= count
    });
    numbers
}

#[test]
fn offsets_times_subscriptions_and_traces_cross_the_border_also_after_a_restart() {
    let (world, store) = tiered(1, 3, json!({"local_retention_ms": 20_000}));
    let client = Client::new(&world, json!({}), json!({}));
    let mut times = Vec::new();
    for number in 0..40 {
        fill(&world, 1, number..number + 1, 4_000);
        times.push(stored_ms(&world, number));
        world.run_for(Duration::from_millis(10));
    }
    eventually(&world, "the runs", || partition(&world, 1).1.archive.end().0 == 40);
    assert_eq!([1, 2, 3].map(|node| log_start(&world, node)), [Some(0); 3], "they have not had their time");
    await_leaving(&world, &[1, 2, 3], 40);
    put_topic(&world, 1, json!({"local_retention_ms": 3_600_000})).unwrap();
    fill(&world, 1, 40..45, 4_000);
    let state = topic(&world, 1).partition_states.remove(0);
    assert_eq!((state.start_offset, state.local_start_offset), (Some(Offset(0)), Some(Offset(40))));
    assert_eq!(state.archived_bytes, Some(runs(&store).values().map(|bytes| bytes.len() as u64).sum()));

    for round in 0..2 {
        assert_eq!(browse(&world, 2).unwrap(), Vec::from_iter(0..45));
        assert!(
            times.iter().zip(0..).all(|(&ms, at)| (offset_at(&world, ms), offset_at(&world, ms + 1)) == (at, at + 1))
        );
        assert_eq!(flow(&world, 3, "flow-3"), [3, 13, 23, 33, 43]);
        let found = world.call(2, 0, async |broker, context| broker.finder().find(&context, "t", "7", None).await);
        assert_eq!(Vec::from_iter(found.unwrap().events.iter().map(|it| it.offset)), [Offset(7)]);
        assert_eq!(consume(client, 45 - 17 * round), Vec::from_iter(17 * round as u32..45));
        client.seek(json!({"offsets": {"0": 17}})).unwrap();
        world.nodes().iter().for_each(|node| node.crash());
        world.nodes().iter().for_each(|node| node.start());
        world.wait_until_ready();
        eventually(&world, "health", || health(&world, 1).healthy);
    }
}

#[test]
fn new_replica_copies_only_the_local_part_and_serves_the_rest() {
    let (world, store) = tiered(2, 3, json!({"dedup_window_ms": 3_600_000}));
    fill(&world, 1, 0..30, 100_000);
    await_leaving(&world, &[1, 2, 3], 30);
    let read_before = store.counts().read_bytes;
    for node in 1..=3 {
        world.node(node).wipe();
        world.restart(node);
        eventually(&world, "the copy", || health(&world, node).healthy);
        assert_eq!(log_start(&world, node), Some(30));
    }
    world.run_for(Duration::from_secs(20));
    assert_eq!(store.counts().read_bytes, read_before);
    assert_eq!(browse(&world, 1).unwrap(), Vec::from_iter(0..30));
    assert_eq!(flow(&world, 1, "flow-7"), [7, 17, 27]);
    let repeat = publish(&world, 1, vec![numbered(5, 100_000)]).unwrap()[0];
    assert_eq!((repeat.offset, repeat.duplicate), (Offset(5), true));
}

#[test]
fn damaged_run_is_an_error_that_names_it_and_never_a_gap() {
    let (world, store) = tiered(3, 1, json!({}));
    let client = Client::new(&world, json!({}), json!({}));
    fill(&world, 1, 0..3, 40_000);
    await_leaving(&world, &[1], 3);
    let (name, sound) = runs(&store).pop_first().unwrap();
    let mut flipped = sound.to_vec();
    flipped[sound.len() / 2] ^= 1;
    let another = runs(&store).pop_last().unwrap().1;
    for bytes in [Some(flipped.into()), Some(sound.slice(..sound.len() / 2)), Some(another), None] {
        store.set_object(&name, bytes);
        world.restart(1);
        let problem = browse(&world, 1).unwrap_err();
        assert!(problem.code == Code::Archive && problem.detail.contains(&name), "{problem}");
        await_cause(&world, 1, &name);
        assert!(client.consume().is_empty());
    }
    store.set_object(&name, Some(sound));
    assert_eq!(consume(client, 3), [0, 1, 2]);
    eventually(&world, "health", || health(&world, 1).healthy);
}

#[test]
fn switching_tiering_off_keeps_what_is_archived_and_adds_nothing() {
    let (world, store) = tiered(4, 1, json!({}));
    fill(&world, 1, 0..4, 40_000);
    await_leaving(&world, &[1], 4);
    put_topic(&world, 1, json!({"local_retention_ms": null})).unwrap();
    let archived = runs(&store);
    fill(&world, 1, 4..8, 40_000);
    world.run_for(Duration::from_secs(10));
    assert_eq!((runs(&store) == archived, log_start(&world, 1)), (true, Some(4)));
    assert_eq!(browse(&world, 1).unwrap(), Vec::from_iter(0..8));
}

#[test]
fn node_without_an_archive_refuses_the_setting_and_says_what_it_cannot_read() {
    let (world, _store) = tiered(5, 1, json!({}));
    fill(&world, 1, 0..2, 100);
    await_leaving(&world, &[1], 2);
    world.node(1).set_archive(None);
    world.restart(1);
    assert!(browse(&world, 1).unwrap_err().detail.contains("its settings have no [archive]"));
    await_cause(&world, 1, "its settings have no [archive]");
    put_topic(&world, 1, json!({"local_retention_ms": null})).unwrap();
    assert!(put_topic(&world, 1, json!({"local_retention_ms": 5})).unwrap_err().detail.contains("archive.url"));
}

#[test]
fn replay_reads_what_has_left_the_disks() {
    let (world, _store) = tiered(9, 1, json!({}));
    let client = Client::new(&world, json!({}), json!({"start": "latest"}));
    fill(&world, 1, 0..40, 4_000);
    consume(client, 40);
    await_leaving(&world, &[1], 20);
    replays::start(client, json!({"from": "earliest"})).unwrap();
    assert_eq!(consume(client, 40), Vec::from_iter(0..40));
}
