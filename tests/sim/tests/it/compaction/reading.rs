//! Subscriptions, lag, seeks and backups over the holes that compaction leaves.

use weirline_archive::sim::SimStore;
use weirline_backup::copier;
use weirline_record::time::format_rfc3339;
use weirline_sim::copier::Copier;

use super::*;
use crate::delivery::client::{NACK, numbers, ranges};
use crate::delivery::replays;

/// Pulls and acks until the lag is 0, and gives the ids in the order in which they came.
#[track_caller]
fn drain(client: Client<'_>) -> Vec<u32> {
    let mut given = Vec::new();
    eventually(client.world, "the subscription to settle everything", || {
        let deliveries = client.try_pull(40, 100).unwrap();
        assert!(deliveries.gaps.is_empty(), "a hole is told as a gap: {:?}", deliveries.gaps);
        client.ack(&ranges(&deliveries));
        given.extend(numbers(&deliveries));
        client.view().lag == Some(0)
    });
    given
}

#[test]
fn new_subscription_gets_the_survivors_with_a_true_lag_and_no_gap_to_the_very_end() {
    for ordered in [false, true] {
        let world = compacted(1, json!({"delete_retention_ms": 0}));
        let last = write(&world, 0..1_000, scattered(300));
        publish(&world, 1, [value(1_000, 777), deletion(1_001, 777)]);
        await_ids(&world, 1, &last);
        let client = subscribe(&world, json!({"start": "earliest", "ordered": ordered}));
        assert_eq!(client.view().lag, Some(last.len() as u64));
        assert_eq!(drain(client), last);
        eventually(&world, "the cursor to pass the last hole", || {
            client.pull();
            json!(client.view().cursors)[0]["offset"] == 1_002
        });
        assert_eq!(client.view().dropped, 0);
        client.seek(json!({"offsets": {"0": 500}})).unwrap();
        assert_eq!(drain(client), Vec::from_iter(last.iter().copied().filter(|&id| id >= 500)));
    }
}

#[test]
fn survivor_that_is_handed_back_comes_again_after_a_crash() {
    let world = compacted(1, json!({}));
    let last = write(&world, 0..200, scattered(30));
    await_ids(&world, 1, &last);
    let client = subscribe(&world, json!({"start": "earliest", "backoff_ms": [2_000]}));
    let given = ranges(&client.try_pull(10, 1_000).unwrap());
    client.settle(&given[..3], NACK).unwrap();
    client.ack(&given[3..]);
    world.restart(1);
    let mut again = drain(client);
    again.sort_unstable();
    assert_eq!(again, [&last[..3], &last[given.len()..]].concat());
}

#[test]
fn seek_by_time_finds_the_first_survivor() {
    let world = compacted(1, json!({}));
    write(&world, 0..20, |id| id % 10);
    world.run_for(SECOND);
    let between = world.call(1, 0, async |broker, _| broker.runtime().wall_ms());
    write(&world, 20..40, |id| id % 5);
    await_ids(&world, 1, &[15, 16, 17, 18, 19, 35, 36, 37, 38, 39]);
    let client = subscribe(&world, json!({"start": format_rfc3339(between)}));
    assert_eq!(drain(client), [35, 36, 37, 38, 39]);
}

#[test]
fn second_backup_brings_no_deleted_key_back_and_a_restore_keeps_the_holes() {
    let (world, store) = (compacted(1, json!({"delete_retention_ms": 0})), SimStore::new(1));
    let back_up = || {
        let copier = Copier::new(&world).alone();
        let repository = copier.repository(&store);
        world.finish(world.spawn(async move { repository.add(&copier, false).await.map(drop) })).unwrap().unwrap();
    };
    let mut last = write(&world, 0..600, scattered(200));
    await_ids(&world, 1, &last);
    back_up();
    let deleted = scattered(200)(last.remove(0));
    publish(&world, 1, [deletion(600, deleted)]);
    await_ids(&world, 1, &last);
    back_up();

    let copy = super::world(1);
    let (copier, before) = (Copier::new(&copy), try_stored(&world, 1).unwrap());
    let repository = copier.repository(&store);
    let restore = async move { copier::restore(&copier, &repository, &repository.open(None).await?).await };
    copy.finish(copy.spawn(restore)).unwrap().unwrap();
    assert_eq!(try_stored(&copy, 1).unwrap(), before);
    assert_eq!([deleted, scattered(200)(last[0])].map(|key| get(&copy, 1, key)), [None, Some(last[0])]);
    assert_eq!(drain(subscribe(&copy, json!({"start": "earliest"}))), last);
    assert_eq!(publish(&copy, 1, [value(601, 1)])[0].offset, Offset(601));
}

#[test]
fn trace_and_the_look_up_by_id_find_the_survivors_of_a_batch_that_was_cut() {
    let world = compacted(1, json!({}));
    let in_flow = |id: u32, key: u32| {
        EventBuilder::from(value(id, key).view()).attribute("correlationid", "flow").build(&Limits::default()).unwrap()
    };
    let sought = || {
        let tracer = world.node(1).services(0).unwrap().tracer;
        world.call(1, 0, async move |broker, context| {
            let trace = json!(tracer.trace(&context, "flow", None).await.unwrap());
            let offsets = trace["events"].as_array().unwrap().iter().map(|event| event["offset"].as_u64().unwrap());
            let mut found = Vec::new();
            for id in ["0", "1", "3"] {
                found.push(broker.finder().find(&context, "t", id, None).await.unwrap().events.len());
            }
            (std::collections::BTreeSet::from_iter(offsets), found)
        })
    };
    publish(&world, 1, [in_flow(0, 1), in_flow(1, 2), in_flow(2, 1), in_flow(3, 3), in_flow(4, 1)]);
    await_ids(&world, 1, &[1, 3, 4]);
    assert_eq!(sought(), ([1, 3, 4].into(), vec![0, 1, 1]));
    publish(&world, 1, [in_flow(5, 2)]);
    await_ids(&world, 1, &[3, 4, 5]);
    world.restart(1);
    assert_eq!(sought(), ([3, 4, 5].into(), vec![0, 0, 1]));
}

#[test]
fn replay_gets_the_survivors_and_no_pass_takes_one_from_under_it() {
    let world = compacted(1, json!({}));
    let client = subscribe(&world, json!({"ordered": true}));
    let last = write(&world, 0..400, scattered(100));
    drain(client);
    await_ids(&world, 1, &last);
    replays::start(client, json!({"from": "earliest"})).unwrap();
    publish(&world, 1, (0..100).map(|key| value(400 + key, key)));
    world.run_for(SECOND * 10);
    let mut given = drain(client);
    given.sort_unstable();
    assert_eq!((given, client.view().dropped), (Vec::from_iter(last.into_iter().chain(400..500)), 0));
    await_ids(&world, 1, &Vec::from_iter(400..500));
}
