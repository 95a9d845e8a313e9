//! Which core holds a cursor, and what the cursor groups carry out for the control group.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::json;
use weirline_broker::Code;
use weirline_broker::delivery::{AttachRequest, DeliveryRange, Reach, SettleStatus, Settlement};
use weirline_control::DEFAULT_TENANT;
use weirline_record::{Address, NodeId};
use weirline_runtime::Queue;
use weirline_sim::{Task, World};

use super::client::{Client, NACK, events, numbers, parse, ranges};
use super::subscriptions::{large, start_offset};

const CORES: u16 = 4;

/// Each delivery's core and number.
type Seen = Rc<RefCell<Vec<(u16, u32)>>>;

/// The holder of each cursor of `s`, and the core that leads each partition.
pub fn holders_and_leaders(world: &World) -> (Vec<Option<Address>>, Vec<Option<Address>>) {
    let broker = world.node(1).broker(0).unwrap();
    let state = broker.inspect().metadata();
    let topic = state.topics.named(DEFAULT_TENANT, "t").unwrap();
    let subscriber = state.delivery.named(topic.id, "s").unwrap().subscribers.values().next().unwrap();
    let leaders = topic.groups().zip(&topic.partitions).map(|(group, it)| state.address_of(group, it.leader?.0));
    (subscriber.assignments.iter().map(|it| it.holder()).collect(), leaders.collect())
}

fn holding_cores(world: &World) -> usize {
    holders_and_leaders(world).0.into_iter().flatten().collect::<BTreeSet<_>>().len()
}

/// One life of a process that is attached at every core, as the SDK is. It handles one event at a time, for `work`
/// each, and dies of `poison` with whatever it has from any core.
fn process(world: &World, seen: &Seen, work: Duration, poison: Option<u32>) -> (Rc<Cell<bool>>, Vec<Task<()>>) {
    let (dead, busy) = (Rc::new(Cell::new(false)), Rc::new(futures_util::lock::Mutex::new(())));
    let stream = |core| {
        let (dead, busy, seen) = (dead.clone(), busy.clone(), seen.clone());
        world.spawn_on(1, core, async move |broker, context| {
            let request = AttachRequest { reach: Reach::EveryCore, ..AttachRequest::default() };
            let consumer = broker.consumers().attach(&context, "t", "s", request).await.unwrap();
            while !dead.get() {
                let next = broker.runtime().timeout(Duration::from_millis(20), consumer.next(100, usize::MAX));
                for run in next.await.map(Result::unwrap).unwrap_or_default().runs {
                    for (range, event) in run.iter() {
                        let (_turn, number) = (busy.lock().await, event.id().parse().unwrap());
                        if !dead.get() {
                            broker.runtime().sleep(work).await;
                            dead.set(dead.get() || poison == Some(number));
                        }
                        if !dead.get() {
                            seen.borrow_mut().push((core, number));
                            drop(consumer.settle(vec![range], Settlement::Ack));
                        }
                    }
                }
            }
        })
    };
    let streams = (0..CORES).map(stream).collect();
    (dead, streams)
}

fn one_node(seed: u64) -> World {
    World::builder(seed).cores(CORES).start()
}

#[test]
fn each_core_delivers_its_own_partitions_to_a_consumer_that_is_attached_at_all() {
    for was_pulled_before in [false, true] {
        let (world, seen) = (one_node(1), Seen::default());
        let client = Client::new(&world, json!({}), json!({}));
        if was_pulled_before {
            client.pull();
            world.run_for(Duration::from_secs(4));
        }
        client.publish(events(0..2_000, "e"));
        process(&world, &seen, Duration::ZERO, None);
        world.run_for(Duration::from_secs(1));
        let (holders, leaders) = holders_and_leaders(&world);
        assert_eq!((holders, seen.borrow().len(), client.view().lag), (leaders, 2_000, Some(0)));
        for core in 0..CORES {
            let share = seen.borrow().iter().filter(|&&(by, _)| by == core).count();
            assert!((400..600).contains(&share), "core {core} made {share} deliveries");
        }
    }
}

#[test]
fn a_lone_stream_gets_the_partitions_of_the_cores_that_its_client_never_reaches() {
    let world = one_node(2);
    let client = Client::new(&world, json!({}), json!({}));
    client.publish(events(0..100, "e"));
    let got = world.call(1, 3, async |broker, context| {
        let request = AttachRequest { reach: Reach::EveryCore, prefetch: Some(100), subscriber: None };
        let (consumer, mut got) = (broker.consumers().attach(&context, "t", "s", request).await.unwrap(), Vec::new());
        while got.len() < 100 {
            got.extend(numbers(&consumer.next(100, usize::MAX).await.unwrap()));
        }
        got
    });
    assert_eq!(got.into_iter().collect::<BTreeSet<_>>(), (0..100).collect());
}

#[test]
fn a_pull_takes_turns_at_every_partition_beside_a_spread_consumer_which_then_spreads_again() {
    let (world, seen) = (one_node(3), Seen::default());
    let client = Client::new(&world, json!({}), json!({}));
    process(&world, &seen, Duration::from_millis(20), None);
    world.run_for(Duration::from_secs(1));
    assert_eq!(holding_cores(&world), usize::from(CORES));
    assert!(client.pull().is_empty());
    client.publish(events(0..400, "e"));
    let pulled = client.pull();
    assert_eq!(pulled.runs.iter().map(|run| run.range.cursor.partition).collect::<BTreeSet<_>>().len(), 8);
    client.ack(&ranges(&pulled));
    world.run_for(Duration::from_secs(10));
    assert_eq!((holding_cores(&world), seen.borrow().len() + pulled.count()), (usize::from(CORES), 400));
}

#[test]
fn a_small_max_in_flight_holds_across_the_cores() {
    let world = one_node(4);
    let client = Client::new(&world, json!({}), json!({"max_in_flight": 1}));
    client.publish(events(0..100, "e"));
    let open = Rc::new(Cell::new(0));
    for core in 0..CORES {
        let open = open.clone();
        world.spawn_on(1, core, async move |broker, context| {
            let request = AttachRequest { reach: Reach::EveryCore, ..AttachRequest::default() };
            let consumer = broker.consumers().attach(&context, "t", "s", request).await.unwrap();
            while let Ok(deliveries) = consumer.next(100, usize::MAX).await {
                open.update(|open| open + deliveries.count());
            }
        });
    }
    world.run_for(Duration::from_secs(10));
    assert_eq!(open.get(), 1);
}

#[test]
fn poison_is_the_only_dead_letter_of_a_consumer_that_is_attached_at_every_core() {
    let cases = [(6, 10, 200, 1), (2, 10, 200, 2), (1, 10, 8, 3), (6, 1_500, 16, 4), (6, 0, 2_000, 5)];
    for (max_attempts, work_ms, count, seed) in cases {
        let (world, seen) = (one_node(seed), Seen::default());
        let client = Client::new(&world, json!({}), json!({"max_attempts": max_attempts}));
        client.publish(events(0..count, "e"));
        for _ in (0..30).take_while(|_| client.view().lag != Some(0)) {
            let (dead, streams) = process(&world, &seen, Duration::from_millis(work_ms), Some(0));
            world.run_until(Duration::from_secs(30), || dead.get() || seen.borrow().len() > 3 * count as usize);
            dead.set(true);
            streams.into_iter().for_each(|stream| world.finish(stream).unwrap());
            world.run_for(Duration::from_millis(100));
        }
        let dead: Vec<_> = client.dead_letters().iter().map(|letter| letter.event.view().id().to_owned()).collect();
        assert_eq!((dead, client.view().lag), (vec!["0".to_owned()], Some(0)), "with seed {seed}");
    }
}

#[test]
fn acks_write_nothing_to_the_control_group() {
    let (world, seen) = (one_node(5), Seen::default());
    let client = Client::new(&world, json!({}), json!({}));
    process(&world, &seen, Duration::from_millis(1), None);
    world.run_for(Duration::from_secs(2));
    let index = || world.node(1).broker(0).unwrap().inspect().metadata().applied_index;
    let before = index();
    client.publish(events(0..500, "e"));
    world.run_for(Duration::from_secs(2));
    assert_eq!((client.view().lag, index()), (Some(0), before));
}

#[test]
fn a_replay_is_carried_out_once_and_in_every_group_wherever_its_node_dies() {
    let (world, mut finished_by_recovery) = (World::builder(6).cores(2).start(), 0);
    let client = Client::new(&world, json!({"partitions": 2}), json!({"max_attempts": 1}));
    client.publish(events(0..6, "e"));
    client.settle(&ranges(&client.pull()), NACK).unwrap();
    for steps in (0..).step_by(3) {
        let mut replay = world.spawn_on(1, 0, async |broker, context| {
            broker.dead_letters().replay(&context, "t", "s", parse(json!({}))).await.unwrap().replayed
        });
        let crash_at = world.steps() + steps;
        world.wait_for("the step of the crash", || world.steps() >= crash_at);
        let answer = (&mut replay).now_or_never().flatten();
        world.restart(1);
        world.run_for(Duration::from_secs(3));
        let (letters, again) = (client.view().dead_letters, client.pull());
        assert!(matches!((answer, letters, again.count()), (None, 6, 0) | (None | Some(6), 0, 6)), "at step {steps}");
        finished_by_recovery += usize::from(answer.is_none() && letters == 0);
        client.settle(&ranges(&again), NACK).unwrap();
        if answer.is_some() {
            break;
        }
    }
    assert!(finished_by_recovery > 0);
}

/// Five nodes, of which the first holds the one partition of `t`. Gives the other two nodes of its cursor group.
fn with_a_group_that_can_lose_its_majority(world: &World, topic: serde_json::Value) -> (Client<'_>, Vec<u32>) {
    let client = Client::new(world, topic, json!({}));
    let broker = world.node(1).broker(0).unwrap();
    let nodes = broker.inspect().metadata().topics.cursors().unwrap().partitions[0].nodes();
    (client.at(nodes[0].0), nodes[1..].iter().map(|node| node.0).collect())
}

#[test]
fn without_its_cursor_group_a_partition_takes_events_and_keeps_them_and_no_ack_is_confirmed() {
    let world = World::builder(7).nodes(5).start();
    let topic = json!({"partitions": 1, "replicas": 1, "retention_ms": 1_000});
    let (client, others) = with_a_group_that_can_lose_its_majority(&world, topic);
    client.publish(large(0));
    let got = ranges(&client.pull());
    others.iter().for_each(|&node| world.node(node).crash());
    assert_eq!(client.settle(&got, Settlement::Ack).unwrap_err().code, Code::Unavailable);
    (1..4).for_each(|number| client.publish(large(number)));
    world.run_for(Duration::from_secs(10));
    assert_eq!((start_offset(client), client.view().lag), (0, Some(4)));
    others.iter().for_each(|&node| world.restart(node));
    assert_eq!(client.settle(&got, Settlement::Ack).unwrap(), [SettleStatus::Ok]);
    assert_eq!(client.consume(), [1, 2, 3]);
    world.run_for(Duration::from_secs(5));
    assert_eq!(start_offset(client), 4);
}

#[test]
fn a_full_topic_takes_events_again_as_soon_as_the_ack_is_confirmed() {
    let world = World::builder(8).nodes(3).start();
    let client = Client::new(&world, json!({"partitions": 1, "retention_bytes": 1_000_000}), json!({}));
    let publish = |number| {
        client.call(async move |broker, context| broker.publisher().publish(&context, "t", large(number)).await)
    };
    for _ in 0..3 {
        let refused = (0..100).find_map(|number| publish(number).err()).unwrap();
        assert_eq!(refused.problem.code, Code::TopicFull);
        while !client.consume().is_empty() {}
        publish(0).unwrap();
    }
}

#[test]
fn a_cursor_group_forgets_deleted_subscribers_and_subscriptions() {
    let world = World::builder(9).start();
    let client = Client::new(&world, json!({"partitions": 2}), json!({"mode": "broadcast"}));
    ["a", "b"].into_iter().for_each(|name| drop(client.named(name).pull()));
    let stored = || {
        world.run_for(Duration::from_secs(5));
        let replicas = world.node(1).broker(0).unwrap().inspect().cursor_groups().replicas();
        let state = replicas[0].state();
        (state.subscriptions.len(), state.cursors().count())
    };
    assert_eq!(stored(), (1, 4));
    client
        .call(async |broker, context| broker.subscriptions().delete_subscriber(&context, "t", "s", "a").await)
        .unwrap();
    assert_eq!(stored(), (1, 2));
    client.call(async |broker, context| broker.subscriptions().delete(&context, "t", "s").await).unwrap();
    assert_eq!(stored(), (0, 0));
}

/// Takes `count` events at one core, which so comes to hold every cursor, and leaves without settling them.
fn take_at(client: Client, count: usize) -> Vec<DeliveryRange> {
    client.call(async move |broker, context| {
        let request = AttachRequest { reach: Reach::EveryCore, prefetch: Some(1_000), subscriber: None };
        let (consumer, mut got) = (broker.consumers().attach(&context, "t", "s", request).await.unwrap(), Vec::new());
        while got.len() < count {
            got.extend(ranges(&consumer.next(count as _, usize::MAX).await.unwrap()));
        }
        got
    })
}

#[test]
fn ack_that_was_called_stale_is_not_taken_by_a_later_leader_that_has_not_heard_of_the_new_epoch() {
    let world = World::builder(1).nodes(3).cores(2).start();
    let client = Client::new(&world, json!({"partitions": 6}), json!({}));
    client.publish(events(0..60, "e"));
    let holder = Client { node: 3, core: 1, ..client };
    let got = take_at(holder, 60);
    // The holder's core runs on, and hears no more of the control group.
    world.node(3).stall(0, Queue::Consensus, Duration::from_secs(10));
    world.run_for(Duration::from_secs(4));

    let broker = world.node(3).broker(1).unwrap();
    let (range, id, replica, member) = {
        let (state, replicas) = (broker.inspect().metadata(), broker.inspect().groups());
        let topic = state.topics.named(DEFAULT_TENANT, "t").unwrap();
        let followed = got.iter().find_map(|range| {
            let id = state.topics.cursor_group_of(topic.group(range.cursor.partition))?;
            let (_, replica) = replicas.iter().find(|(own, replica)| *own == id && !replica.is_ready_leader())?;
            Some((*range, id, replica.clone(), state.topics.partition(id)?.replica_on(NodeId(3))?.id))
        });
        followed.unwrap()
    };
    assert_eq!(holder.settle(&[range], Settlement::Ack).unwrap(), [SettleStatus::Stale]);
    let leader = world.node(replica.leader().unwrap().node.0);
    let groups = (0..2).flat_map(|core| leader.broker(core).unwrap().inspect().groups());
    groups.filter(|(own, _)| *own == id).for_each(|(_, group)| group.transfer_leader(member));
    world.wait_for("the holder's core to lead the cursor's group", || replica.is_ready_leader());
    world.run_for(Duration::from_secs(10));
    assert_eq!(client.view().lag, Some(60));
}

#[test]
fn ack_that_finds_its_lease_on_a_core_that_the_node_no_longer_has_retires_nothing() {
    let world = World::builder(1).cores(CORES).start();
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    client.publish(events(0..1, "e"));
    let got = take_at(Client { core: CORES - 1, ..client }, 1);
    let node = world.node(1);
    node.crash();
    node.configure(|settings| settings.cores = 1);
    node.start();
    let names_lost_core = || {
        let broker = node.broker(0).unwrap();
        let state = broker.inspect().metadata();
        state.delivery.assignments().any(|it| it.holder().is_some_and(|holder| holder.core.0 == CORES - 1))
    };
    world.wait_for("the old lease to be read from the log", names_lost_core);
    // The ack waits for the start, and the stop ends that wait.
    let ack = client.start_settle(&got, Settlement::Ack);
    world.stop(1);
    assert_eq!(world.finish(ack).unwrap().unwrap_err().code, Code::Unavailable);
    world.restart(1);
    assert_eq!(client.consume(), [0]);
}
