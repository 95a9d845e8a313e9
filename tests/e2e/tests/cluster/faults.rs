//! Faults under load, in each topology. A scenario shows that its fault bit, that the clients made progress through it
//! or after it, and that the whole history keeps the promises.
//!
//! The owner that a fault strikes holds the HTTP consumers' cursors, and some or all of the SDK's.

use serde_json::{Value, json};
use weirline_e2e::wait_until;

use crate::clients::{TOPIC, Via, await_health, await_healthy, insist};
use crate::stage::Stage;

macro_rules! in_each_topology {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            #[ignore = "needs root; run by the system suite"]
            fn sticky_local_pull() {
                super::$scenario("sticky_local_pull");
            }

            #[test]
            #[ignore = "needs root; run by the system suite"]
            fn partition_owned_pull() {
                super::$scenario("partition_owned_pull");
            }
        }
    )*};
}

in_each_topology!(
    metadata_outage_stops_delivery_but_not_publishing,
    split_moves_the_cursors_to_the_majority_and_heals,
    crashed_owner_is_replaced_and_returns,
    owner_paused_past_its_lease_retires_nothing,
    stopping_owner_hands_over_without_an_expiry,
    cluster_grows_to_five_then_drains_and_removes_a_node,
    death_of_all_nodes_at_once_starts_new_epochs,
    wiped_owner_rejoins_and_can_stand_in_for_another,
);

fn nodes_where(health: &Value, wanted: impl Fn(&Value) -> bool) -> Vec<u32> {
    let nodes = health["nodes"].as_array().unwrap().iter().filter(|node| wanted(node));
    nodes.map(|node| node["id"].as_u64().unwrap() as u32).collect()
}

/// Of four nodes three vote on the metadata. Each voter gets a side of its own, and the fourth node joins one of them.
fn metadata_outage_stops_delivery_but_not_publishing(topology: &str) {
    let stage = Stage::start(topology, 4);
    let health = await_healthy(&stage.cluster[1]);
    let [voters, learners] = [true, false].map(|votes| nodes_where(&health, |node| node["metadata_voter"] == votes));
    let pair = [voters[2], learners[0]];
    let topic = insist(&stage.cluster[1], "GET", TOPIC, &Value::Null);
    let has_majority = |partition: &u32| {
        let replicas = topic["partition_states"][*partition as usize]["replicas"].as_array().unwrap();
        pair.iter().all(|node| replicas.contains(&json!(node)))
    };
    let writable: Vec<u32> = (0..stage.clients.record.plan.partitions).filter(has_majority).collect();
    assert!(!writable.is_empty(), "{topic}");

    let owner = stage.owner();
    stage.network.split(&[&voters[..1], &voters[1..2], &pair]);
    wait_until("every lease to run out", || stage.cluster.nodes().iter().all(|node| !node.is_ready()));
    let (record, holder) = (&stage.clients.record, stage.at(owner.node));
    let mark = record.mark();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // Only the pair can have a majority of the cursor's group.
            let ack = holder.ack(Via::Http, std::slice::from_ref(&owner.open));
            assert!(ack == Err(Some(503)) || (pair.contains(&owner.node) && ack == Ok(vec![json!("ok")])), "{ack:?}");
        });
        scope.spawn(|| assert_eq!(holder.pull(Via::Http, 1).err(), Some(Some(503))));
        stage.cluster[pair[0]].put("/v1/topics/another", json!({})).expect(503);
    });
    for via in Via::BOTH {
        wait_until("publishing in the outage", || record.published_since(mark, via).keys().eq(&writable));
    }
    assert!(Via::BOTH.iter().all(|&via| record.delivered_since(mark, via, false).is_empty()));

    assert!(stage.network.heal() > 0);
    stage.recover(1);
    stage.judge(1);
}

fn split_moves_the_cursors_to_the_majority_and_heals(topology: &str) {
    let stage = Stage::start(topology, 3);
    let owner = stage.owner();
    let alone = stage.at(owner.node);
    stage.network.split(&[&[owner.node]]);
    std::thread::scope(|scope| {
        // It is sent while the node still takes itself for the holder.
        let ack = scope.spawn(|| alone.ack(Via::Http, std::slice::from_ref(&owner.open)));
        stage.await_succession(&owner);
        stage.progress("in the split");
        assert!(!stage.cluster[owner.node].is_ready());
        assert_eq!(alone.pull(Via::Http, 1).err(), Some(Some(503)));
        let ack = ack.join().unwrap();
        assert!(!ack.as_ref().is_ok_and(|statuses| statuses[0] == "ok"), "{ack:?}");
    });
    assert!(stage.network.heal() > 0);
    owner.assert_ack_is_stale(&alone);
    stage.recover(owner.node);
    stage.judge(1);
}

fn crashed_owner_is_replaced_and_returns(topology: &str) {
    let mut stage = Stage::start(topology, 3);
    let owner = stage.owner();
    stage.cluster[owner.node].kill();
    stage.await_succession(&owner);
    stage.progress("after the crash");
    assert!(stage.expiries_of(owner.node) > 0);
    stage.restart(owner.node);
    owner.assert_ack_is_stale(&stage.at(owner.node));
    stage.recover(owner.node);
    stage.judge(1);
}

fn owner_paused_past_its_lease_retires_nothing(topology: &str) {
    let mut stage = Stage::start(topology, 3);
    let owner = stage.owner();
    let sleeper = stage.at(owner.node);
    stage.cluster[owner.node].pause();
    stage.await_succession(&owner);
    std::thread::scope(|scope| {
        // It waits in the node's socket, and is among the first things that the node sees when it wakes.
        scope.spawn(|| owner.assert_ack_is_stale(&sleeper));
        stage.progress("in the pause");
        stage.cluster[owner.node].resume();
    });
    stage.cluster[owner.node].process().wait_for_log("silent for too long");
    stage.recover(owner.node);
    stage.judge(1);
}

fn stopping_owner_hands_over_without_an_expiry(topology: &str) {
    let mut stage = Stage::start(topology, 3);
    let owner = stage.owner();
    let expiries = stage.expiries_of(owner.node);
    stage.cluster[owner.node].stop();
    stage.await_succession(&owner);
    stage.progress("after the stop");
    assert_eq!(stage.expiries_of(owner.node), expiries);
    stage.restart(owner.node);
    stage.recover(owner.node);
    stage.judge(1);
}

fn cluster_grows_to_five_then_drains_and_removes_a_node(topology: &str) {
    let mut stage = Stage::start(topology, 3);
    let added = [stage.add(), stage.add()];
    let health = stage.recover(added[1]);
    assert_eq!(nodes_where(&health, |node| node["metadata_voter"] == true), [1, 2, 3, 4, 5]);
    let members = insist(&stage.cluster[added[1]], "GET", "/v1/cluster", &Value::Null);
    assert_eq!(nodes_where(&members, |node| node["replicas"].as_u64() >= Some(2)), [1, 2, 3, 4, 5], "{members}");

    let leaver = stage.owner().node;
    let (witness, path) = (stage.beside(leaver), format!("/v1/cluster/nodes/{leaver}"));
    insist(&stage.cluster[witness], "POST", &format!("{path}/drain"), &Value::Null);
    await_health(&stage.cluster[witness], "the drain", |health| {
        nodes_where(health, |node| node["drained"] == true) == [leaver]
    });
    let members = insist(&stage.cluster[witness], "GET", "/v1/cluster", &Value::Null);
    assert_eq!(nodes_where(&members, |node| node["replicas"] == 0), [leaver]);
    stage.progress("after the drain");

    insist(&stage.cluster[witness], "DELETE", &path, &Value::Null);
    stage.cluster[leaver].process().finish().assert_fails(1, &["removed"]);
    let health = stage.recover(witness);
    assert_eq!(nodes_where(&health, |node| node["metadata_voter"] == true).len(), 3);
    stage.judge(witness);
}

fn death_of_all_nodes_at_once_starts_new_epochs(topology: &str) {
    let mut stage = Stage::start(topology, 3);
    let epochs = |stage: &Stage| Via::BOTH.map(|via| stage.cursors(1, via)).concat().into_iter().map(|seen| seen.epoch);
    let (owner, before) = (stage.owner(), epochs(&stage));
    (1..=3).for_each(|node| stage.cluster[node].process().signal(libc::SIGKILL));
    stage.cluster.kill_all();
    (1..=3).for_each(|node| stage.launch(node));
    stage.recover(1);
    assert!(epochs(&stage).zip(before).all(|(now, before)| now > before));
    owner.assert_ack_is_stale(&stage.at(owner.node));
    stage.judge(1);
}

fn wiped_owner_rejoins_and_can_stand_in_for_another(topology: &str) {
    let mut stage = Stage::start(topology, 3);
    let owner = stage.owner();
    stage.cluster[owner.node].wipe();
    stage.restart(owner.node);
    stage.recover(owner.node);
    // From here on there is no majority without what the wiped node has copied.
    let other = stage.beside(owner.node);
    stage.cluster[other].kill();
    stage.progress("with the wiped node in the majority");
    wait_until("the other node to be missed", || stage.expiries_of(other) > 0);
    stage.judge(owner.node);
}
