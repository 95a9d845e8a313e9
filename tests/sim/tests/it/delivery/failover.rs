//! How soon delivery goes on after a node's death with default settings, and who must keep their session meanwhile.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use weirline_record::NodeId;
use weirline_runtime::Queue;
use weirline_sim::World;

use super::client::{Client, events};

const TARGET: Duration = Duration::from_secs(2);
const SEEDS: std::ops::Range<u64> = 0..8;

fn three_nodes(seed: u64) -> World {
    World::builder(seed).nodes(3).cores(2).start()
}

fn control_leader(world: &World, asked: u32) -> Option<u32> {
    let status = world.call(asked, 0, async |broker, context| broker.cluster().status(&context).await).unwrap();
    status.metadata_leader.map(|node| node.0)
}

/// As the control state of node `asked` has them.
fn sessions(world: &World, asked: u32) -> [Option<u64>; 3] {
    let broker = world.node(asked).broker(0).unwrap();
    [1, 2, 3].map(|node| broker.inspect().metadata().members[&NodeId(node)].session)
}

/// Kills a holder of cursors, and gives the time until events that were sent after that have come from every partition.
fn time_failover(seed: u64, kills_control_leader: bool) -> Duration {
    let world = three_nodes(seed);
    let leader = control_leader(&world, 1).unwrap();
    let victim = if kills_control_leader { leader } else { leader % 3 + 1 };
    let client = Client::new(&world, json!({"partitions": 6}), json!({})).at(victim % 3 + 1);
    let seen = Rc::new(RefCell::new(BTreeSet::new()));
    for node in 1..=3 {
        let seen = seen.clone();
        client.at(node).stream(move |number| seen.borrow_mut().extend([number]));
    }
    // Each seed strikes at another point between two renewals.
    world.run_for(Duration::from_millis(3_000 + seed * 37));
    assert!(client.holders().contains(&Some(victim)));
    let mut expected = sessions(&world, client.node);
    expected[victim as usize - 1] = None;

    let struck = world.now();
    world.node(victim).crash();
    client.publish(events(0..60, "e"));
    world.wait_for("every event to be delivered", || seen.borrow().len() == 60);
    let taken = world.now() - struck;
    world.run_for(TARGET);
    assert_eq!(sessions(&world, client.node), expected, "seed {seed}: the survivors keep their sessions");
    taken
}

#[test]
fn delivery_resumes_within_two_seconds_of_a_holders_death() {
    let times: Vec<_> = SEEDS.map(|seed| time_failover(seed, false)).collect();
    assert!(times.iter().all(|&taken| taken < TARGET), "{times:.2?}");
}

#[test]
fn delivery_resumes_within_two_seconds_also_when_the_holder_led_the_control_group() {
    let times: Vec<_> = SEEDS.map(|seed| time_failover(seed, true)).collect();
    assert!(times.iter().all(|&taken| taken < TARGET), "{times:.2?}");
}

#[test]
fn node_whose_data_queue_is_backed_up_keeps_its_session_and_costs_no_other_node_theirs() {
    let world = three_nodes(1);
    let before = sessions(&world, 1);
    let leader = control_leader(&world, 1).unwrap();
    let log = world.node(leader).broker(0).unwrap().inspect().groups().pop().unwrap().1;
    for node in 1..=3 {
        // The stall begins with an entry that the leader has committed, and has yet to apply.
        let commit_index = log.status().commit_index;
        world.spawn_on(leader, 0, async move |broker, context| {
            broker.topics().put(&context, &format!("t{node}"), Default::default()).await
        });
        world.wait_for("an entry to commit", || log.status().commit_index > commit_index);
        assert!(log.applied_index() < log.status().commit_index);
        world.node(node).stall(0, Queue::Data, 2 * TARGET);
        let lapsed = world.run_until(3 * TARGET, || world.nodes().iter().any(|node| !node.is_ready()));
        assert!(!lapsed, "a lease ran out while node {node} was loaded");
    }
    assert_eq!(sessions(&world, 1), before);
}

#[test]
fn control_leader_that_is_replaced_after_an_outage_of_all_keeps_its_session() {
    let mut replaced = 0;
    for seed in SEEDS {
        let world = three_nodes(seed);
        let (leader, before) = (control_leader(&world, 1), sessions(&world, 1));
        (1..=3).for_each(|node| world.split(&[node]));
        world.run_for(3 * TARGET);
        world.heal();
        world.run_for(2 * TARGET);
        replaced += usize::from(control_leader(&world, 1) != leader);
        assert_eq!(sessions(&world, 1), before, "seed {seed}");
    }
    assert!(replaced > 0);
}
