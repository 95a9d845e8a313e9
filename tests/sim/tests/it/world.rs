//! The world's own faults do what they say.

use std::time::Duration;

use weirline_record::{Data, EventBuilder, Limits};
use weirline_sim::{Exit, Weather, World};

use crate::support::{create_topic, publish, stored_ids};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn crash_ends_the_tasks_of_a_node_and_keeps_what_it_synced() {
    let world = World::builder(1).cores(2).start();
    create_topic(&world, "orders");
    publish(&world, 1, "orders", "a").unwrap();
    let sleeper = world.spawn_on(1, 1, async |broker, _| broker.runtime().sleep(SECOND).await);
    world.restart(1);
    assert_eq!(world.finish(sleeper), None);
    assert_eq!(stored_ids(&world, 1, "orders"), ["a"]);
    world.stop(1);
    assert!(matches!(world.node(1).exit(), Some(Exit::Stopped)));
}

#[test]
fn paused_node_runs_nothing_while_its_clock_runs_on() {
    let world = World::builder(2).start();
    let sleeper = world.spawn_on(1, 0, async |broker, _| {
        let before = broker.runtime().now();
        broker.runtime().sleep(SECOND).await;
        broker.runtime().now() - before
    });
    world.run_for(SECOND / 2);
    world.node(1).pause();
    world.run_for(SECOND * 5);
    world.node(1).resume();
    assert_eq!(world.finish(sleeper), Some(SECOND * 11 / 2));
}

#[test]
fn fast_clock_ends_a_sleep_early() {
    let world = World::builder(3).start();
    world.node(1).set_drift(250_000);
    let before = world.now();
    world.call(1, 0, async |broker, _| broker.runtime().sleep(SECOND).await);
    assert_eq!((world.now() - before).as_millis(), 800);
}

#[test]
fn node_that_is_split_off_stores_nothing_until_it_is_healed() {
    let world = World::builder(4).nodes(3).cores(2).start();
    create_topic(&world, "orders");
    world.split(&[1]);
    world.run_for(SECOND * 5);
    assert!(publish(&world, 1, "orders", "a").is_err());
    publish(&world, 2, "orders", "b").unwrap();
    world.heal();
    world.wait_until_ready();
    publish(&world, 1, "orders", "c").unwrap();
    assert_eq!(stored_ids(&world, 3, "orders"), ["b", "c"]);
}

#[test]
fn loss_of_every_frame_ends_the_sessions() {
    let world = World::builder(5).nodes(3).start();
    world.set_weather(Weather { loss: 1.0, ..Weather::default() });
    world.run_for(SECOND * 5);
    assert!(world.nodes().iter().all(|node| !node.is_ready()));
}

/// Publishes at ten times what the links carry, and gives the number of frames that found no room.
fn overflows_on_narrow_links(window_bytes: usize) -> u64 {
    const BYTES_PER_S: u32 = 100_000;
    let builder = World::builder(7).nodes(3).peer_queue_bytes(16 << 10);
    let world = builder.settings(move |settings| settings.raft.window_bytes = window_bytes).start();
    create_topic(&world, "orders");
    world.set_bandwidth(Some(BYTES_PER_S.into()));
    let began = world.now();
    let publish = |number: u32| {
        world.run_for(SECOND / 100);
        let (id, data) = (number.to_string(), [0; BYTES_PER_S as usize / 10]);
        let event = EventBuilder::new(&id, "/scenario", "step").data(Data::Bytes(&data)).build(&Limits::default());
        world.spawn_on(1, 0, async |broker, context| {
            broker.publisher().publish(&context, "orders", vec![event.unwrap()]).await
        })
    };
    for task in Vec::from_iter((0..10).map(publish)) {
        world.finish(task).unwrap().unwrap();
        assert!(world.nodes().iter().all(|node| node.is_ready()));
    }
    assert!(world.now() - began >= SECOND);
    assert_eq!(stored_ids(&world, 2, "orders").len(), 10);
    world.overflows()
}

#[test]
fn narrow_links_overflow_their_queues_and_still_carry_every_event_and_heartbeat() {
    assert!(overflows_on_narrow_links(1 << 20) > 0);
}

#[test]
fn leader_whose_window_fits_the_queue_loses_no_frame_on_narrow_links() {
    assert_eq!(overflows_on_narrow_links(8 << 10), 0);
}

#[test]
fn wiped_node_starts_with_an_empty_disk_and_rejoins() {
    let world = World::builder(6).nodes(3).start();
    create_topic(&world, "orders");
    publish(&world, 1, "orders", "a").unwrap();
    world.node(1).wipe();
    assert_eq!(world.node(1).disk().files(), []);
    world.restart(1);
    assert_eq!(stored_ids(&world, 1, "orders"), ["a"]);
}
