//! What leaves the store, and when.

use weirline_broker::Code;

use super::*;
use crate::delivery::client::{Client, parse};

#[test]
fn hundreds_of_runs_make_a_short_list_which_retention_and_a_purge_empty_with_the_store() {
    let (world, store) = tiered(1, 1, json!({}));
    put_topic(&world, 1, json!({"retention_ms": null})).unwrap();
    for number in 0..320 {
        fill(&world, 1, number..number + 1, 33_000);
        world.run_for(Duration::from_millis(20));
    }
    await_leaving(&world, &[1], 320);
    await_tidy(&world, 1, &store);
    let list = partition(&world, 1).1.archive;
    assert!(list.entries().len() < 50 && list.entries().iter().any(|entry| entry.level == 2), "{list:?}");
    world.restart(1);
    assert_eq!(browse(&world, 1).unwrap(), Vec::from_iter(0..320));

    put_topic(&world, 1, json!({"retention_bytes": 200 * 33_000})).unwrap();
    eventually(&world, "retention", || partition(&world, 1).1.floor.0 >= 119);
    world.run_for(Duration::from_secs(5));
    await_tidy(&world, 1, &store);
    let floor = partition(&world, 1).1.floor.0;
    assert!(floor <= 123, "{floor}");
    assert_eq!(browse(&world, 1).unwrap(), Vec::from_iter(floor..320));

    world.call(1, 0, async |broker, context| broker.topics().purge(&context, "t").await.unwrap());
    eventually(&world, "an empty store", || runs(&store).is_empty());
    fill(&world, 1, 320..321, 100);
    await_leaving(&world, &[1], 321);
    assert_eq!(browse(&world, 1).unwrap(), [320]);
}

#[test]
fn age_takes_runs_only_when_their_events_are_settled() {
    let (world, store) = tiered(2, 3, json!({"retention_ms": 10_000}));
    let client = Client::new(&world, json!({}), json!({}));
    fill(&world, 1, 0..6, 20_000);
    await_leaving(&world, &[1, 2, 3], 6);
    world.run_for(Duration::from_secs(20));
    let mut numbers = Vec::new();
    eventually(&world, "the deliveries", || {
        numbers.extend(client.consume());
        numbers.len() == 6
    });
    eventually(&world, "an empty store", || runs(&store).is_empty());
    assert_eq!(topic(&world, 1).partition_states[0].start_offset, Some(Offset(6)));
}

#[test]
fn archived_bytes_count_towards_the_size_limit_and_the_quota() {
    let (world, _store) = tiered(3, 1, json!({"retention_bytes": 400_000}));
    Client::new(&world, json!({}), json!({}));
    for number in 0..10 {
        fill(&world, 1, number..number + 1, 40_000);
        await_leaving(&world, &[1], number + 1);
    }
    let refusal = || publish(&world, 1, vec![numbered(10, 100)]).unwrap_err().problem.code;
    assert_eq!(refusal(), Code::TopicFull);
    put_topic(&world, 1, json!({"retention_bytes": null})).unwrap();
    let request = parse(json!({"quotas": {"stored_bytes": 390_000}}));
    world
        .call(1, 0, async |broker, context| broker.access().tenants().put(&context, "default", request).await.map(drop))
        .unwrap();
    world.run_for(Duration::from_secs(5));
    assert_eq!(refusal(), Code::Quota);
    assert!((400_000..410_000).contains(&metric(&world, 1, "archive_stored_bytes")));
}

#[test]
fn deleted_topic_leaves_nothing_although_the_store_was_down_and_every_node_crashed() {
    let (world, store) = tiered(4, 3, json!({}));
    fill(&world, 1, 0..6, 20_000);
    await_leaving(&world, &[1, 2, 3], 6);
    store.set_faults(weirline_archive::sim::StoreFaults { fail: 1.0, ..Default::default() });
    world.call(1, 0, async |broker, context| broker.topics().delete(&context, "t").await.unwrap());
    world.nodes().iter().for_each(|node| node.crash());
    store.heal();
    assert!(!runs(&store).is_empty());
    world.nodes().iter().for_each(|node| node.start());
    eventually(&world, "an empty store", || runs(&store).is_empty());
}

#[test]
fn two_clusters_with_one_prefix_leave_each_other_alone() {
    let (first, store) = tiered(5, 1, json!({}));
    fill(&first, 1, 0..4, 20_000);
    await_leaving(&first, &[1], 4);
    let own = runs(&store);

    // Its topic has the same id, and its runs the same offsets.
    let second = tiered_in(&store, 6, 1, json!({}));
    assert_eq!(partition(&second, 1).0, partition(&first, 1).0);
    fill(&second, 1, 0..6, 15_000);
    await_leaving(&second, &[1], 6);
    assert_eq!(browse(&second, 1).unwrap(), Vec::from_iter(0..6));
    second.call(1, 0, async |broker, context| broker.topics().delete(&context, "t").await.unwrap());
    second.run_for(Duration::from_secs(20));
    assert!(runs(&store) == own, "{:?}", runs(&store).keys());
    assert_eq!(browse(&first, 1).unwrap(), Vec::from_iter(0..4));
}
