//! The source dies at any moment of a storm, and the mirror is promoted.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use fastrand::Rng;
use weirline_broker::delivery::Settlement;
use weirline_sim::{Cluster, Conditions};

use super::*;
use crate::delivery::client::{NACK, events};

/// One event in so many is nacked every time.
const POISON: u32 = 7;

#[derive(Default)]
struct Record {
    last_id: Cell<u32>,
    /// With its partition and offset, unless it was scheduled.
    acknowledged: RefCell<BTreeMap<u32, Option<(u32, u64)>>>,
    due_s: RefCell<BTreeMap<u32, u64>>,
    /// A consumer has tried to ack them.
    handled: RefCell<BTreeSet<u32>>,
}

/// Starts a publish or a pull on any node.
fn act(cluster: &Cluster, random: &mut Rng, record: &Rc<Record>, may_publish: bool) {
    let (node, record) = (random.u32(1..=cluster.nodes().len() as u32), record.clone());
    if may_publish && random.bool() {
        record.last_id.update(|id| id + 1);
        let (id, due_s) = (record.last_id.get(), cluster.now().as_secs() + random.u64(1..6));
        let event = if random.u8(..3) == 0 {
            record.due_s.borrow_mut().insert(id, due_s);
            vec![scheduled(id, due_s)]
        } else {
            events(id..id + 1, "e")
        };
        cluster.spawn_on(node, 0, async move |broker, context| {
            if let Ok(stored) = broker.publisher().publish(&context, "t", event).await {
                let place = (!stored[0].scheduled).then_some((stored[0].partition.0, stored[0].offset.0));
                record.acknowledged.borrow_mut().insert(id, place);
            }
        });
        return;
    }
    cluster.spawn_on(node, 0, async move |broker, context| {
        let deliveries = broker.consumers().pull(&context, "t", "s", parse(json!({"max": 20}))).await?;
        for (range, event) in deliveries.runs.iter().flat_map(|run| run.iter()) {
            let id: u32 = event.id().parse().unwrap();
            let is_poison = id.is_multiple_of(POISON);
            record.handled.borrow_mut().extend((!is_poison).then_some(id));
            let settlement = if is_poison { NACK } else { Settlement::Ack };
            broker.consumers().settle(&context, "t", "s", vec![range], settlement).await?;
        }
        Ok::<(), Problem>(())
    });
}

fn mend(worlds: [&World; 2]) {
    worlds[0].wan().heal();
    worlds.iter().flat_map(|world| world.nodes()).for_each(|node| node.start());
}

fn trouble(worlds: [&World; 2], random: &mut Rng) {
    let nodes = worlds[random.usize(..2)].nodes();
    let node = random.choice(nodes).unwrap();
    match random.u8(..8) {
        0 => worlds[0].wan().cut(),
        1 | 2 => node.crash(),
        3 | 4 => worlds[0].wan().set_conditions(Conditions {
            latency: Duration::from_millis(random.u64(1..200)),
            bytes_per_s: 1 << random.u8(11..20),
            breaking: random.f64() / 20.0,
            ..Conditions::default()
        }),
        _ => mend(worlds),
    }
}

fn play(seed: u64) {
    let random = &mut Rng::with_seed(seed);
    let east = World::builder(seed).nodes(if random.bool() { 1 } else { 3 }).cores(1).start();
    let west = World::builder(seed).nodes(if random.bool() { 1 } else { 3 }).cores(1).beside(&east).start();
    east.wan().name(EAST, &east);
    let terms = json!({"max_attempts": 2, "backoff_ms": [50], "ack_timeout_ms": 1_000, "ordered": random.bool()});
    let (client, record) = (Client::new(&east, json!({"partitions": 2}), terms), Rc::<Record>::default());
    put_link(&west, EAST, "t");
    catch_up(&west);
    let (steps, is_whole) = (random.u32(100..300), seed.is_multiple_of(2));
    let grows_at = random.u32(..steps * 2);
    for step in 0..steps {
        act(&east, random, &record, true);
        if random.u8(..15) == 0 {
            trouble([&east, &west], random);
        }
        if step == grows_at {
            let request = parse(json!({"partitions": 3}));
            east.spawn_on(1, 0, async |broker, context| broker.topics().put(&context, "t", request).await.is_ok());
        }
        east.run_for(Duration::from_millis(40));
    }
    mend([&east, &west]);
    if is_whole {
        east.wan().set_conditions(Conditions::default());
        east.wait_until_ready();
        west.wait_until_ready();
        // Publishes that are still under way must end, and the link must see that.
        east.run_for(SECOND * 12);
        catch_up(&west);
    }
    east.nodes().iter().for_each(|node| node.crash());
    west.wait_until_ready();
    promote(&west);

    // Whatever was scheduled comes due, and new events get the offsets that were lost.
    let mirrored = at(&west, client);
    west.run_for(SECOND * 8);
    mirrored.publish(events(10_000..10_020, "e"));
    let give_up_at = west.now() + SECOND * 60;
    while mirrored.view().lag != Some(0) {
        assert!(west.now() < give_up_at, "{:?}", mirrored.view());
        act(&west, random, &record, false);
        west.run_for(SECOND / 10);
    }
    check(&record, &kept(&west, "t"), mirrored, is_whole);
}

fn check(record: &Record, kept: &[Kept], client: Client<'_>, is_whole: bool) {
    let letters = BTreeSet::from_iter(client.dead_letters().iter().map(|it| it.event.view().id().to_owned()));
    let (acknowledged, mut seen, mut ends) = (record.acknowledged.borrow(), BTreeSet::new(), BTreeMap::new());
    for event in kept {
        let (id, end) = (event.id.parse::<u32>().unwrap(), ends.entry(event.partition).or_insert(0));
        assert_eq!(std::mem::replace(end, event.offset + 1), event.offset, "there is a gap before {event:?}");
        assert!(seen.insert(id), "{event:?} is there twice");
        let place = acknowledged.get(&id).copied().flatten();
        assert!(place.is_none_or(|place| place == (event.partition, event.offset)), "{event:?} was at {place:?}");
        let due_ms = record.due_s.borrow().get(&id).copied().map(wall_ms);
        assert!(Some(event.stored_ms) >= due_ms, "{event:?} came before {due_ms:?}");
        assert!(record.handled.borrow().contains(&id) || letters.contains(&event.id), "no consumer had {event:?}");
    }
    let lost = Vec::from_iter(acknowledged.keys().filter(|id| !seen.contains(*id)));
    println!("{} events, {} dead letters, and {} that were not mirrored", kept.len(), letters.len(), lost.len());
    assert!(lost.is_empty() || !is_whole, "the link had no lag, and {lost:?} are lost");
}

#[test]
fn after_a_storm_and_a_promotion_no_mirrored_event_is_missed_doubled_or_early() {
    // With a number in this variable, so many seeds are run.
    for seed in 0..std::env::var("WEIRLINE_LINK_SEEDS").map_or(4, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        play(seed);
    }
}
