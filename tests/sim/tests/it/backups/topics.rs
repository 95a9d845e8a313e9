//! The restore of one topic into a running cluster.

use weirline_backup::Renumbering;
use weirline_broker::Code;
use weirline_broker::delivery::Settlement;

use super::*;
use crate::delivery::client::{Client, NACK, events, numbers, ranges};
use crate::delivery::replays;

fn start_restore(
    world: &World,
    copier: Copier,
    store: &SimStore,
    names: (&'static str, &'static str),
) -> Task<Result<Renumbering, Error>> {
    let repository = copier.repository(store);
    world.spawn(async move { copier::restore_topic(&copier, &repository, &repository.open(None).await?, names).await })
}

fn restore(world: &World, store: &SimStore, names: (&'static str, &'static str)) -> Result<Renumbering, String> {
    world.finish(start_restore(world, Copier::new(world), store, names)).unwrap().map_err(|error| error.to_string())
}

/// Until a pull has waited in vain. Gives the events' numbers.
fn settle_all(client: Client<'_>, settlement: Settlement) -> Vec<u32> {
    let mut all = Vec::new();
    for _ in 0..10 {
        let deliveries = client.try_pull(100, 1_000).unwrap();
        if deliveries.runs.is_empty() {
            break;
        }
        client.settle(&ranges(&deliveries), settlement.clone()).unwrap();
        all.extend(numbers(&deliveries));
    }
    all.sort_unstable();
    all
}

#[test]
fn deleted_topic_comes_back_with_its_cursors_and_dead_letters_through_a_crash() {
    let (world, store) = (World::builder(1).nodes(3).cores(2).start(), SimStore::new(1));
    put_topic(&world, "other", json!({"partitions": 1}));
    let client = Client::new(&world, json!({"partitions": 4}), json!({"max_attempts": 1}));
    client.publish(events(0..20, "made"));
    assert_eq!(settle_all(client, Settlement::Ack).len(), 20);
    client.publish(events(20..23, "made"));
    assert_eq!((settle_all(client, NACK), client.view().dead_letters), (vec![20, 21, 22], 3));
    client.publish(events(23..30, "made"));
    let (before, letters) = (stored(&world, "t"), json!(client.dead_letters()));
    back_up(&world, &store);
    assert!(restore(&world, &store, ("t", "t")).unwrap_err().contains("--as"));
    delete_topic(&world, "t");

    let is_finish = |call: &Call| matches!(call, Call::FinishTopic { .. });
    let restoring = start_restore(&world, resting(&world, SECOND * 20, is_finish), &store, ("t", "t"));
    world.run_for(SECOND * 5);
    publish(&world, "other", 0..1, 10);
    let early =
        client.call(async |broker, context| broker.publisher().publish(&context, "t", events(0..1, "made")).await);
    assert!(early.is_err());
    assert_eq!(client.put(json!({})).map(drop).unwrap_err().code, Code::Conflict);
    (1..=3).for_each(|node| world.restart(node));
    world.finish(restoring).unwrap().unwrap();

    assert_eq!((stored(&world, "t"), json!(client.dead_letters())), (before, letters));
    // Long enough for the cursor groups to forget what they take for deleted.
    world.run_for(SECOND * 5);
    assert_eq!(settle_all(client, Settlement::Ack), Vec::from_iter(23..30));
    assert_eq!((client.replay(json!({})), ids(&world, "other")), (3, vec![0]));
}

#[test]
fn copy_of_a_topic_keeps_old_events_until_it_is_resumed_and_leaves_the_original_alone() {
    let (world, store) = source(json!({"retention_ms": 5_000}));
    back_up(&world, &store);
    world.run_for(SECOND * 10);
    publish(&world, "t", 10..11, 10);
    restore(&world, &store, ("t", "old")).unwrap();
    assert_eq!(ids(&world, "t"), [10]);
    world.run_for(SECOND * 10);
    assert_eq!((ids(&world, "old"), ids(&world, "t")), (Vec::from_iter(0..10), vec![]));

    let restores = world.node(1).services(0).unwrap().restores;
    let released = world.call(1, 0, async move |_, context| restores.resume(&context).await).unwrap();
    assert_eq!(Vec::from_iter(released.retention.iter().map(|it| it.topic.as_str())), ["old"]);
    world.run_for(SECOND * 10);
    assert!(ids(&world, "old").is_empty());
}

#[test]
fn deleting_a_topic_ends_its_restore_and_an_unknown_one_is_named() {
    let (world, store) = source(json!({}));
    back_up(&world, &store);
    assert!(restore(&world, &store, ("typo", "copy")).unwrap_err().contains("no topic \"typo\""));
    let is_import = |call: &Call| matches!(call, Call::Import(_));
    let restoring = start_restore(&world, resting(&world, SECOND * 5, is_import), &store, ("t", "copy"));
    world.run_for(SECOND * 2);
    delete_topic(&world, "copy");
    assert!(world.finish(restoring).unwrap().is_err());
    assert!(world.call(1, 0, async |broker, _| broker.control().state().topic_restores.is_empty()));
    restore(&world, &store, ("t", "copy")).unwrap();
    assert_eq!(stored(&world, "copy"), stored(&world, "t"));
}

#[test]
fn replays_and_subscriptions_over_many_topics_go_on_from_a_backup() {
    let (world, store) = (world(1), SimStore::new(1));
    let own = Client::new(&world, json!({"partitions": 1}), json!({}));
    let many = Client::over(&world, "t*", json!({"max_attempts": 1}));
    put_topic(&world, "t2", json!({"partitions": 2}));
    own.publish(events(0..10, "made"));
    assert_eq!((own.consume().len(), many.consume().len()), (10, 10));
    publish(&world, "t2", 10..12, 10);
    assert_eq!(settle_all(many, NACK), [10, 11]);
    for client in [own, many] {
        replays::start(client, json!({"from": "earliest", "topic": "t"})).unwrap();
        client.ack(&ranges(&client.try_pull(4, 1_000).unwrap()));
    }
    publish(&world, "t2", 12..13, 10);
    back_up(&world, &store);

    let other = restored(&store, None);
    let there = Client { world: &other, ..many };
    put_topic(&other, "t3", json!({"partitions": 1}));
    publish(&other, "t3", 13..14, 10);
    assert_eq!(there.replay(json!({})), 2);
    assert_eq!(settle_all(there, Settlement::Ack), Vec::from_iter(4..14));

    restore(&world, &store, ("t", "t.again")).unwrap();
    assert_eq!(settle_all(Client { topic: "t.again", ..own }, Settlement::Ack), Vec::from_iter(4..10));
    publish(&world, "t.again", 20..21, 10);
    assert_eq!(settle_all(many, Settlement::Ack), [4, 5, 6, 7, 8, 9, 12, 20]);
}

#[test]
fn newest_backup_with_a_topic_is_that_of_its_tenant() {
    let (old, store) = source(json!({}));
    back_up(&old, &store);
    delete_topic(&old, "t");
    back_up(&old, &store);
    let repository = Copier::new(&old).repository(&store);
    let found = old.spawn(async move {
        [repository.newest_with("default", "t").await.unwrap(), repository.newest_with("other", "t").await.unwrap()]
    });
    assert_eq!(old.finish(found), Some([Some(1), None]));
}
