//! Which node holds a cursor, and what the others answer.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use weirline_broker::delivery::{SettleStatus, Settlement};
use weirline_broker::{Action, Code, Topology};
use weirline_record::{Data, EventBuilder, Limits, NodeId};
use weirline_sim::World;

use super::client::{Client, events, numbers, ranges, redirect};

const PAST_LINGER: Duration = Duration::from_secs(4);
const WORK: Duration = Duration::from_millis(300);

/// Each delivery's node and number.
type Seen = Rc<RefCell<Vec<(u32, u32)>>>;

fn three_nodes(seed: u64) -> World {
    World::builder(seed).nodes(3).cores(2).start()
}

fn stream_on(client: Client, nodes: &[u32]) -> Seen {
    let seen = Seen::default();
    for &node in nodes {
        let seen = seen.clone();
        client.at(node).stream(move |number| seen.borrow_mut().push((node, number)));
    }
    seen
}

fn distinct(seen: &Seen) -> usize {
    seen.borrow().iter().map(|&(_, number)| number).collect::<BTreeSet<_>>().len()
}

fn leaders(client: Client) -> Vec<Option<u32>> {
    let route =
        client.call(async |broker, context| broker.publisher().route(&context, "t", Action::Consume).await).unwrap();
    route.partitions.iter().map(|route| route.as_ref().map(|route| route.node.0)).collect()
}

#[test]
fn a_lone_consumer_on_any_node_gets_every_partition_at_once() {
    let world = three_nodes(1);
    let client = Client::new(&world, json!({"partitions": 6, "replicas": 1}), json!({}));
    for node in 1..=3 {
        client.publish(events(node * 100..node * 100 + 50, "e"));
        assert_eq!(client.at(node).consume(), (node * 100..node * 100 + 50).collect::<Vec<_>>());
        assert_eq!(client.holders(), [Some(node); 6]);
        world.run_for(PAST_LINGER);
    }
}

#[test]
fn a_holder_whose_disk_is_full_delivers_from_the_leaders_log() {
    let world = World::builder(1).nodes(3).settings(|settings| settings.raft.reserve_bytes = 64 << 20).start();
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    let leader = leaders(client)[0].unwrap();
    let follower = leader % 3 + 1;
    let seen = stream_on(client, &[follower]);
    world.node(follower).disk().set_capacity(Some(60 << 20));
    let data = vec![7; 200_000];
    for number in 0..30 {
        let event =
            EventBuilder::new(&number.to_string(), "/test", "e").data(Data::Binary(&data)).build(&Limits::FORMAT);
        client.at(leader).publish(vec![event.unwrap()]);
    }
    world.wait_for("every event to be delivered", || distinct(&seen) == 30);
    let topic = client.call(async |broker, context| broker.topics().get(&context, "t").await).unwrap();
    assert!(!topic.partition_states[0].in_step.contains(&NodeId(follower)));
}

#[test]
fn other_nodes_redirect_pulls_and_acks_to_the_holder_and_leases_stay_put() {
    for mode in ["load_balance", "broadcast"] {
        let world = three_nodes(2);
        let client = Client::new(&world, json!({"partitions": 3}), json!({"mode": mode})).named("a");
        client.publish(events(0..9, "e"));
        let got = ranges(&client.at(2).pull());
        let before = client.view().cursors;
        // Its consumer is no longer live, but may still be at work on what it took.
        world.run_for(PAST_LINGER);
        assert_eq!(redirect(client.at(3).try_pull(1, 0)), 2);
        assert_eq!(redirect(client.at(1).settle(&got, Settlement::Ack)), 2);
        assert_eq!(client.view().cursors, before);
        client.at(2).ack(&got);
        client.at(1).ack(&got);
        world.run_for(Duration::from_secs(1));
        assert!(client.at(3).pull().is_empty());
        assert_eq!(client.at(2).settle(&got[..1], Settlement::Ack).unwrap(), [SettleStatus::Stale]);
    }
}

#[test]
fn a_late_ack_counts_while_nobody_else_has_asked_for_the_cursor() {
    let world = three_nodes(3);
    let client = Client::new(&world, json!({"partitions": 1}), json!({"ack_timeout_ms": 100}));
    client.publish(events(0..1, "e"));
    let got = ranges(&client.pull());
    world.run_for(Duration::from_secs(60));
    client.ack(&got);
    assert_eq!(client.view().lag, Some(0));
}

#[test]
fn an_ack_that_committed_unheard_before_a_new_epoch_is_not_called_stale() {
    let world = three_nodes(3);
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    client.publish(events(0..1, "e"));
    let got = ranges(&client.at(3).pull());
    [1, 2].into_iter().for_each(|node| world.cut(node, 3));
    let ack = client.at(3).start_settle(&got, Settlement::Ack);
    world.run_for(Duration::from_millis(50));
    assert_eq!(client.view().cursors[0].offset.0, 1);
    client.seek(json!({"to": "latest"})).unwrap();
    world.heal();
    assert!(world.finish(ack).unwrap().unwrap_err().outcome_unknown());
}

#[test]
fn with_consumers_everywhere_each_cursor_goes_to_its_logs_leader_without_a_duplicate() {
    let world = three_nodes(4);
    let client = Client::new(&world, json!({"partitions": 6}), json!({}));
    client.publish(events(0..600, "e"));
    // Node 1 has every cursor, and a delivery open on each, when the others arrive.
    let seen = stream_on(Client { work: WORK, ..client }, &[1; 6]);
    world.run_for(WORK / 2);
    assert_eq!((client.holders(), seen.borrow().len()), (vec![Some(1); 6], 6));
    let later = stream_on(client, &[2, 3]);
    world.run_for(Duration::from_secs(4));
    assert!(!later.borrow().is_empty());
    seen.borrow_mut().extend(later.take());
    assert_eq!(client.holders(), leaders(client));
    assert_eq!((distinct(&seen), seen.borrow().len()), (600, 600));
}

#[test]
fn a_subscriber_that_is_live_on_one_node_cannot_attach_to_another() {
    let world = three_nodes(5);
    let client = Client::new(&world, json!({}), json!({"mode": "broadcast"})).named("a");
    stream_on(client, &[3]);
    world.run_for(Duration::from_secs(1));
    assert_eq!(redirect(world.finish(client.at(1).stream(drop)).unwrap()), 3);
}

#[test]
fn events_that_a_dead_holder_had_open_come_again_whichever_node_it_is() {
    for victim in 1..=3 {
        let world = three_nodes(6);
        let client = Client::new(&world, json!({"partitions": 6}), json!({})).at(victim % 3 + 1);
        let seen = stream_on(client, &[1, 2, 3]);
        world.run_for(Duration::from_secs(2));
        assert!(client.holders().contains(&Some(victim)));
        client.publish(events(0..600, "e"));
        world.node(victim).crash();
        assert!(distinct(&seen) < 600);
        assert!(world.run_until(Duration::from_secs(5), || seen.borrow().len() >= 600 && distinct(&seen) == 600));
        assert!(client.holders().iter().all(|holder| holder.is_some_and(|node| node != victim)));
    }
}

#[test]
fn a_node_that_shuts_down_lets_its_open_deliveries_finish_and_hands_its_cursors_on() {
    let world = three_nodes(7);
    let client = Client::new(&world, json!({"partitions": 6}), json!({}));
    let seen = stream_on(Client { work: WORK, ..client }, &[1, 2, 3]);
    world.run_for(Duration::from_secs(2));
    client.publish(events(0..60, "e"));
    world.wait_for("a delivery on node 3", || seen.borrow().iter().any(|&(node, _)| node == 3));
    world.node(3).begin_stop();
    world.run_for(Duration::from_secs(1));
    assert!(client.holders().iter().all(|holder| matches!(holder, Some(1 | 2))), "sooner than an expiry");
    world.run_for(Duration::from_secs(5));
    assert_eq!((distinct(&seen), seen.borrow().len()), (60, 60));
}

#[test]
fn an_owner_paused_past_its_lease_delivers_nothing_and_moves_no_cursor() {
    let world = three_nodes(8);
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    client.publish(events(0..2, "e"));
    let old = ranges(&client.at(3).try_pull(1, 0).unwrap());
    world.node(3).pause();
    world.run_for(Duration::from_secs(6));
    assert_eq!(numbers(&client.pull()), [0, 1]);
    let (pull, ack) = (client.at(3).start_pull(1, 0), client.at(3).start_settle(&old, Settlement::Ack));
    world.node(3).resume();
    assert!(world.finish(pull).unwrap().is_err());
    assert_ne!(world.finish(ack).unwrap(), Ok(vec![SettleStatus::Ok]));
    assert_eq!(client.view().lag, Some(2));
}

#[test]
fn a_subscription_whose_topology_is_off_is_refused() {
    for (topology, on, off) in [
        (Topology::StickyLocalPull, "multicast", "load_balance"),
        (Topology::PartitionOwnedPull, "load_balance", "broadcast"),
    ] {
        let world = World::builder(9).topology(topology).start();
        let client = Client::new(&world, json!({}), json!({"mode": on}));
        assert_eq!(client.put(json!({"max_attempts": 2})).unwrap().0.topology, topology.to_string());
        assert_eq!(Client { name: "other", ..client }.put(json!({"mode": off})).unwrap_err().code, Code::TopologyOff);
    }
}
