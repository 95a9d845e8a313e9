//! The work of an ack does not grow with the cluster. Two CPUs cannot time 288 cores, so it is counted.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use weirline_broker::delivery::{AttachRequest, Reach, SettleStatus, Settlement};
use weirline_record::{Address, EventBuilder, Limits, PartitionId, partition_for_key};
use weirline_sim::World;

use super::client::Client;
use super::cores::holders_and_leaders;

/// Each core is sent one batch in each period.
const BATCH: u64 = 4;
const PERIOD: Duration = Duration::from_millis(20);
const ROUNDS: u64 = 25;

/// Entries applied, messages taken in, and their bytes.
type Work = [f64; 3];

fn work_of(world: &World, core: Address) -> Work {
    let broker = world.node(core.node.0).broker(core.core.0).unwrap();
    let (inside, traffic) = (broker.inspect(), world.traffic(core));
    let replicated: u64 = inside.groups().iter().map(|(_, group)| group.applied_index()).sum();
    [replicated + inside.metadata().applied_index, traffic.messages, traffic.bytes].map(|count| count as f64)
}

/// Gives the count of its confirmed acks.
fn consume(world: &World, core: Address) -> Rc<Cell<u64>> {
    let acks = Rc::new(Cell::new(0));
    let counted = acks.clone();
    world.spawn_on(core.node.0, core.core.0, async move |broker, context| {
        let request = AttachRequest { reach: Reach::EveryCore, ..AttachRequest::default() };
        let consumer = broker.consumers().attach(&context, "t", "s", request).await.unwrap();
        loop {
            let deliveries = consumer.next(100, usize::MAX).await.unwrap();
            let ranges = deliveries.runs.iter().map(|run| run.range).collect();
            let statuses = consumer.settle(ranges, Settlement::Ack).await.unwrap();
            assert!(statuses.iter().all(|&status| status == SettleStatus::Ok));
            counted.update(|acks| acks + deliveries.count() as u64);
        }
    });
    acks
}

fn produce(world: &World, core: Address, key: String) {
    world.spawn_on(core.node.0, core.core.0, async move |broker, context| {
        for round in 0..ROUNDS {
            let event = |at| {
                let id = format!("{round}-{at}");
                EventBuilder::new(&id, "/test", "e").attribute("partitionkey", &*key).build(&Limits::default()).unwrap()
            };
            let pause = broker.runtime().sleep(PERIOD);
            broker.publisher().publish(&context, "t", (0..BATCH).map(event).collect()).await.unwrap();
            pause.await;
        }
    });
}

/// For each ack, on the mean core and on the busiest.
fn work_for_an_ack(nodes: u32, cores: u16) -> [Work; 2] {
    let (world, partitions) = (World::builder(1).nodes(nodes).cores(cores).start(), nodes * u32::from(cores));
    Client::new(&world, json!({"partitions": partitions}), json!({}));
    world.run_for(Duration::from_secs(1));
    let leaders: Vec<Address> = holders_and_leaders(&world).1.into_iter().map(Option::unwrap).collect();
    assert_eq!(std::collections::BTreeSet::from_iter(&leaders).len(), leaders.len(), "each core leads one partition");

    let acks: Vec<_> = leaders.iter().map(|&core| consume(&world, core)).collect();
    world.run_for(Duration::from_secs(2));
    let before: Vec<Work> = leaders.iter().map(|&core| work_of(&world, core)).collect();
    for (&core, partition) in leaders.iter().zip((0..).map(PartitionId)) {
        let mut keys = (1_000_000..).map(|number: u32| number.to_string());
        produce(&world, core, keys.find(|key| partition_for_key(key, partitions) == partition).unwrap());
    }
    world.run_for(PERIOD * (ROUNDS as u32 + 1));
    assert!(acks.iter().all(|acks| acks.get() == ROUNDS * BATCH), "each core delivers its partition: {acks:?}");

    let (mut mean, mut most) = (Work::default(), Work::default());
    for (&core, before) in leaders.iter().zip(before) {
        for (at, after) in work_of(&world, core).into_iter().enumerate() {
            let each = (after - before[at]) / (ROUNDS * BATCH) as f64;
            (mean[at], most[at]) = (mean[at] + each / f64::from(partitions), each.max(most[at]));
        }
    }
    println!("{nodes} nodes of {cores} cores: entries, messages, bytes {mean:.2?}, and on the busiest core {most:.2?}");
    [mean, most]
}

fn assert_level_up_to(nodes: u32, cores: u16) {
    let (small, large) = (work_for_an_ack(3, 2), work_for_an_ack(nodes, cores));
    for (small, large) in small.as_flattened().iter().zip(large.as_flattened()) {
        assert!(*large < small * 1.5, "{small} grew to {large}");
    }
}

#[test]
fn a_core_does_as_much_for_an_ack_among_40_cores_as_among_6() {
    assert_level_up_to(5, 8);
}

#[test]
#[ignore = "two minutes in an unoptimised build"]
fn a_core_does_as_much_for_an_ack_among_288_cores_as_among_6() {
    assert_level_up_to(9, 32);
}
