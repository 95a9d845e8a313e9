use std::collections::BTreeSet;
use std::time::Instant;

use weirline_e2e::{Cluster, wait_for};

use super::kills::{Load, assert_log_matches};
use super::*;

type Step = fn(&mut Node);

fn leader_of_first_partition(node: &Node) -> u32 {
    wait_for("a leader", || node.get(TOPIC).json()["partition_states"][0]["leader"].as_u64()) as u32
}

/// Acks until each of `numbers` has come at least once.
async fn receive_all(consumer: &mut Consumer, numbers: std::ops::Range<u64>) {
    let mut missing = BTreeSet::from_iter(numbers);
    while !missing.is_empty() {
        let delivery = take(consumer, 1).await.remove(0);
        missing.remove(&number_of(&delivery));
        consumer.ack(delivery.id());
    }
    consumer.flush().await.unwrap();
}

#[test]
fn a_producer_follows_the_leader_through_a_kill_a_pause_and_a_stop() {
    run(async {
        let mut cluster = Cluster::start(3);
        cluster[1].put(TOPIC, json!({ "partitions": 3 })).expect(201);
        let first = leader_of_first_partition(&cluster[1]);
        // The only server that the client is told of is the first to die.
        let client = Client::connect(options(&cluster[first])).await.unwrap();
        let load = Load::start(&client).await;
        let faults: [(&str, Step, Step); 3] = [
            ("kill", Node::kill, Node::restart),
            ("pause", Node::pause, Node::resume),
            ("stop", Node::stop, Node::restart),
        ];
        for (name, fault, mend) in faults {
            load.progress().await;
            let leader = leader_of_first_partition(&cluster[1]);
            let struck = Instant::now();
            fault(&mut cluster[leader]);
            load.progress().await;
            eprintln!("publishing resumed {:?} after the {name}", struck.elapsed());
            mend(&mut cluster[leader]);
            cluster[leader].wait_ready();
        }
        let positions = load.finish().await;
        weirline_e2e::wait_until("node 1 to catch up", || stored_events(&cluster[1]) >= positions.len() as u64);
        assert_log_matches(&cluster[1], &client, &positions).await;
    });
}

#[test]
fn consumers_of_both_topologies_carry_on_when_their_node_is_killed() {
    run(async {
        let mut cluster = Cluster::start(3);
        let client = prepare_plain(&cluster[1], 1).await;
        cluster[1].put(&format!("{TOPIC}/subscriptions/all"), json!({ "mode": "broadcast" })).expect(201);
        let named = ConsumerOptions { subscriber: Some("a".into()), settle_deadline: DEADLINE, ..Default::default() };
        let mut consumers =
            [consumer(&client, Default::default()).await, client.consumer("t", "all", named).await.unwrap()];
        let producer = producer(&client).await;
        publish(&producer, 0..100).await;
        for consumer in &mut consumers {
            receive_all(consumer, 0..100).await;
        }
        let leader = leader_of_first_partition(&cluster[1]);
        let struck = Instant::now();
        cluster[leader].kill();
        publish(&producer, 100..200).await;
        for consumer in &mut consumers {
            let next = take_and_ack(consumer, 1).await.remove(0);
            eprintln!("delivery resumed {:?} after the kill", struck.elapsed());
            assert_eq!(number_of(&next), 100, "confirmed acks outlive their node");
            receive_all(consumer, 101..200).await;
        }
    });
}

#[test]
fn a_consumer_reaches_every_leader_and_a_subscriber_is_redirected_to_its_node() {
    run(async {
        let cluster = Cluster::start(3);
        let client = prepare_plain(&cluster[1], 6).await;
        let producer = producer(&client).await;
        publish(&producer, 0..200).await;
        receive_all(&mut consumer(&client, Default::default()).await, 0..200).await;

        cluster[1].put(&format!("{TOPIC}/subscriptions/all"), json!({ "mode": "broadcast" })).expect(201);
        let mut twins = Vec::new();
        // Each starts at a random leader, so nearly always some start at another node than the first.
        for turn in 0..8 {
            let options = ConsumerOptions { subscriber: Some("a".into()), max_events: Some(25), ..Default::default() };
            twins.push(client.consumer("t", "all", options).await.unwrap());
            let deliveries = take_and_ack(&mut twins[turn], 25).await;
            assert!(deliveries.iter().all(|delivery| delivery.attempt() == 1));
        }
    });
}
