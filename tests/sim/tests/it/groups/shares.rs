//! Share groups: their subscriptions, and pulls that get only what their core leads.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{from_value, json};
use weirline_broker::Code;
use weirline_broker::delivery::{DeliveryRange, LedPull, Settlement, SubscriptionView};
use weirline_groups::{GroupError, HeartbeatAnswer, JOINING, Kind, LEAVING};
use weirline_sim::World;

use super::client::{Client, PARTITIONS, at, beat, place, run, world};
use crate::delivery::cores::holders_and_leaders;
use crate::support::event;

fn heartbeat(world: &World, client: &Client, member: &str, epoch: i32) -> Result<HeartbeatAnswer, GroupError> {
    let beat = beat(member, epoch);
    run(
        world,
        client.ask(async move |groups, context, group| groups.members.share_heartbeat(&context, group, beat).await),
    )
}

fn subscription(world: &World) -> Result<SubscriptionView, Code> {
    world.call(1, 0, async |broker, context| broker.subscriptions().get(&context, "t", "s").await).map_err(|it| it.code)
}

/// One at a time, so that they spread over the partitions.
fn publish(world: &World, count: u32) {
    world.call(1, 0, async move |broker, context| {
        for id in 0..count {
            broker.publisher().publish(&context, "t", vec![event(&id.to_string())]).await.unwrap();
        }
    });
}

fn pull(world: &World, core: u16) -> Vec<DeliveryRange> {
    let request = LedPull { max_events: 100, max_bytes: 1 << 20, wait: Duration::from_millis(500), consumer: 1 };
    let pulled = world.call(1, core, async move |broker, context| {
        broker.consumers().pull_led(&context, "t", "s", request).await.unwrap().keep()
    });
    pulled.runs.iter().map(|run| run.range).collect()
}

fn settle(world: &World, ranges: Vec<DeliveryRange>, settlement: Settlement) {
    world
        .call(1, 0, async |broker, context| broker.consumers().settle(&context, "t", "s", ranges, settlement).await)
        .unwrap();
}

#[test]
fn share_group_is_a_subscription_from_the_end_of_the_log_until_it_is_deleted() {
    let world = world(1, 1);
    let client = Client::new(&world, "s");
    publish(&world, 3);
    for member in ["a", "b"] {
        assert_eq!(heartbeat(&world, &client, member, JOINING).unwrap().assignment.unwrap().len(), PARTITIONS as usize);
    }
    publish(&world, 1);
    assert_eq!(subscription(&world).unwrap().lag, Some(1));
    assert_eq!(run(&world, client.commit("", -1, place("t", 0), at(0))), Err(GroupError::OtherKind(Kind::Share)));
    ["a", "b"].into_iter().for_each(|member| drop(heartbeat(&world, &client, member, LEAVING).unwrap()));
    run(&world, client.delete()).unwrap();
    assert_eq!(subscription(&world).unwrap_err(), Code::NotFound);

    let request = from_value(json!({"mode": "broadcast"})).unwrap();
    world.call(1, 0, async |broker, context| broker.subscriptions().put(&context, "t", "s", request).await).unwrap();
    assert!(
        matches!(heartbeat(&world, &client, "a", JOINING), Err(GroupError::Problem(it)) if it.code == Code::Conflict)
    );
    heartbeat(&world, &client, "a", LEAVING).unwrap();
    run(&world, client.delete()).unwrap();
    assert!(subscription(&world).is_ok(), "that one was never the group's");
}

#[test]
fn each_core_gives_only_its_own_partitions_even_of_suspects_and_a_reject_makes_a_dead_letter_at_once() {
    let world = world(2, 1);
    let request = from_value(json!({"ack_timeout_ms": 1000, "max_in_flight": 100, "backoff_ms": [10]})).unwrap();
    world.call(1, 0, async |broker, context| broker.subscriptions().put(&context, "t", "s", request).await).unwrap();
    publish(&world, 24);
    // Another kind of consumer has left all cursors on one core.
    let held =
        world.call(1, 0, async |broker, context| broker.consumers().pull(&context, "t", "s", Default::default()).await);
    settle(&world, held.unwrap().runs.iter().map(|run| run.range).collect(), Settlement::Release { delay_ms: None });
    world.run_for(Duration::from_secs(4));

    let (leaders, mut rejected) = (holders_and_leaders(&world).1, BTreeSet::new());
    for (turn, core) in (0..200).zip([0, 1].into_iter().cycle()) {
        let ranges = pull(&world, core);
        for range in &ranges {
            assert_eq!(leaders[range.cursor.partition.0 as usize].unwrap().core.0, core);
        }
        // The first deliveries time out.
        if turn >= 4 {
            rejected
                .extend(ranges.iter().flat_map(|it| (0..it.count).map(|at| (it.cursor.partition, it.at(at).offset))));
            settle(&world, ranges, Settlement::Reject);
        }
        if rejected.len() == 24 {
            break;
        }
    }
    let view = subscription(&world).unwrap();
    assert_eq!((view.dead_letters, view.lag), (24, Some(0)));
}
