//! A store that is down, slow, forgetful or wrong, and leaders that come and go.

use std::cell::Cell;
use std::thread::LocalKey;

use weirline_archive::sim::StoreFaults;
use weirline_broker::Code;
use weirline_broker::planted_in_tiering::{TRUST_LISTED_RUNS, TRUST_WRITTEN_RUNS};
use weirline_sim::swarm::Plan;

use super::*;

const DOWN: StoreFaults = StoreFaults { fail: 1.0, ..SOUND };
const SOUND: StoreFaults =
    StoreFaults { fail: 0.0, stall: 0.0, lose_answer: 0.0, arrive_late: 0.0, damage_write: 0.0, damage_read: 0.0 };

#[test]
fn store_with_any_one_fault_stops_no_publish_loses_nothing_and_shows_in_the_health() {
    let each = [
        DOWN,
        StoreFaults { stall: 2.0, ..SOUND },
        StoreFaults { lose_answer: 1.0, ..SOUND },
        StoreFaults { arrive_late: 1.0, ..SOUND },
        StoreFaults { damage_write: 1.0, ..SOUND },
        StoreFaults { damage_read: 1.0, ..SOUND },
    ];
    for (faults, seed) in each.into_iter().zip(1..) {
        println!("{faults:?}");
        let (world, store) = tiered(seed, 1, json!({}));
        store.set_faults(faults);
        fill(&world, 1, 0..6, 20_000);
        await_cause(&world, 1, "node 1 cannot use the archive");
        assert!(health(&world, 1).in_sync);
        if faults.stall == 0.0 {
            assert!(metric(&world, 1, "archive_pending_bytes") > 0);
            assert_eq!((log_start(&world, 1), browse(&world, 1).unwrap().len()), (Some(0), 6));
        }
        store.heal();
        await_leaving(&world, &[1], 6);
        await_tidy(&world, 1, &store);
        eventually(&world, "health", || health(&world, 1).healthy);
        assert_eq!((browse(&world, 1).unwrap(), metric(&world, 1, "archive_problems")), (Vec::from_iter(0..6), 0));
    }
}

#[test]
fn disk_that_fills_while_the_store_is_down_empties_when_it_is_back() {
    let store = SimStore::new(1);
    let builder = World::builder(1).archive(&store);
    let world = builder.settings(|settings| settings.raft.reserve_bytes = 8 << 20).start();
    put_topic(&world, 1, json!({"partitions": 1, "local_retention_ms": 3_600_000})).unwrap();
    store.set_faults(DOWN);
    let disk = world.node(1).disk();
    disk.set_capacity(Some(disk.used_bytes() + (14 << 20)));
    let refusal = (0..200).find_map(|number| publish(&world, 1, vec![numbered(number, 100_000)]).err()).unwrap();
    assert_eq!(refusal.problem.code, Code::DiskFull);
    world.run_for(Duration::from_secs(5));
    store.heal();
    eventually(&world, "room", || !topic(&world, 1).partition_states[0].full && log_start(&world, 1) > Some(0));
    world.run_for(Duration::from_secs(2));
    let end = topic(&world, 1).partition_states[0].end_offset.unwrap().0;
    fill(&world, 1, end..end + 1, 100_000);
    assert_eq!(browse(&world, 1).unwrap(), Vec::from_iter(0..=end));
}

#[test]
fn leader_that_is_deposed_while_it_writes_overwrites_nothing_and_leaves_nothing() {
    for seed in 1..=4 {
        let (world, store) = tiered(seed, 3, json!({}));
        let old = leader(&world, 1);
        let others = [old % 3 + 1, (old + 1) % 3 + 1];
        world.run_for(Duration::from_secs(1));
        let before = metric(&world, old, "archive_requests_total{operation=\"put\"}");
        store.set_faults(StoreFaults { stall: 2.0, ..SOUND });
        fill(&world, old, 0..2, 20_000);
        eventually(&world, "a write", || metric(&world, old, "archive_requests_total{operation=\"put\"}") > before);
        world.node(old).pause();
        store.heal();
        world.run_for(Duration::from_secs(5));
        fill(&world, others[0], 2..4, 20_000);
        await_leaving(&world, &others, 4);
        let committed = runs(&store);
        world.node(old).resume();
        world.run_for(Duration::from_secs(45));
        await_leaving(&world, &[old], 4);
        await_tidy(&world, old, &store);
        assert!(runs(&store).iter().all(|(name, bytes)| committed.get(name) == Some(bytes)));
        assert_eq!((store.counts().overwrites, browse(&world, old).unwrap()), (0, Vec::from_iter(0..4)));
    }
}

#[test]
fn run_that_the_store_has_lost_is_written_again_before_its_events_leave_the_disks() {
    let (world, store) = tiered(1, 3, json!({"local_retention_ms": 20_000}));
    fill(&world, 1, 0..6, 20_000);
    eventually(&world, "the runs", || partition(&world, 1).1.archive.end().0 == 6);
    runs(&store).keys().for_each(|name| store.set_object(name, None));
    await_leaving(&world, &[1, 2, 3], 6);
    assert_eq!(browse(&world, 1).unwrap(), Vec::from_iter(0..6));
}

#[test]
fn sweep_writes_again_what_the_store_has_lost_or_names_it_before_anybody_reads() {
    let (world, store) = tiered(1, 1, json!({}));
    fill(&world, 1, 0..2, 40_000);
    await_leaving(&world, &[1], 2);
    let (name, bytes) = runs(&store).pop_first().unwrap();
    put_topic(&world, 1, json!({"local_retention_ms": 3_600_000})).unwrap();
    fill(&world, 1, 2..5, 40_000);
    eventually(&world, "a run of events that are still on the disk", || partition(&world, 1).1.archive.end().0 > 2);
    let all = runs(&store);
    [&name, all.keys().next_back().unwrap()].into_iter().for_each(|name| store.set_object(name, None));
    world.restart(1);
    await_cause(&world, 1, &format!("the store has no {name}"));
    store.set_object(&name, Some(bytes));
    eventually(&world, "health", || health(&world, 1).healthy);
    let now = runs(&store);
    assert!(all.iter().all(|(name, bytes)| now.get(name) == Some(bytes)));
}

#[test]
fn events_that_are_dated_ahead_of_the_clock_are_archived_all_the_same() {
    let (world, _store) = tiered(1, 1, json!({}));
    world.node(1).step_wall_clock(3_600_000);
    fill(&world, 1, 0..2, 100);
    world.node(1).step_wall_clock(-3_600_000);
    eventually(&world, "the run", || partition(&world, 1).1.archive.end().0 == 2);
}

fn with_and_without<T>(bug: &'static LocalKey<Cell<bool>>, scenario: impl Fn() -> T) -> [T; 2] {
    [true, false].map(|is_on| {
        bug.set(is_on);
        scenario()
    })
}

#[test]
fn committing_a_run_without_reading_it_back_loses_events() {
    let is_whole = || {
        let (world, store) = tiered(1, 1, json!({}));
        store.set_faults(StoreFaults { damage_write: 1.0, ..SOUND });
        fill(&world, 1, 0..12, 40_000);
        world.run_for(Duration::from_secs(10));
        store.heal();
        world.run_for(Duration::from_secs(20));
        log_start(&world, 1) == Some(12) && browse(&world, 1).is_ok_and(|numbers| numbers.len() == 12)
    };
    assert_eq!(with_and_without(&TRUST_WRITTEN_RUNS, is_whole), [false, true]);
}

#[test]
fn nodes_that_each_have_a_store_of_their_own_keep_their_copies_and_say_so() {
    let outlives_the_leader = || {
        let world = World::builder(1).nodes(3).build();
        for node in world.nodes() {
            node.set_archive(Some(SimStore::new(1)));
            node.start();
        }
        world.wait_until_ready();
        put_topic(&world, 1, json!({"partitions": 1, "local_retention_ms": 0})).unwrap();
        let first = leader(&world, 1);
        let other = first % 3 + 1;
        fill(&world, first, 0..4, 100);
        await_leaving(&world, &[first], 4);
        world.run_for(Duration::from_secs(5));
        let is_told = health(&world, other).causes.iter().any(|cause| cause.contains("must be given the same store"));
        world.node(first).crash();
        world.run_for(Duration::from_secs(5));
        (is_told, browse(&world, other).is_ok_and(|numbers| numbers.len() == 4))
    };
    assert_eq!(with_and_without(&TRUST_LISTED_RUNS, outlives_the_leader), [(false, false), (true, true)]);
}

#[test]
fn seeds_whose_topics_are_all_tiered_in_a_bad_store_keep_every_promise() {
    // With two numbers in this variable, such as 100..120, those seeds are run.
    let seeds = std::env::var("WEIRLINE_TIERING_SEEDS").unwrap_or_else(|_| "0..12".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    let plans = (first.parse::<u64>().unwrap()..end.parse().unwrap()).map(|seed| Plan::from_seed(2_000 + seed));
    for plan in plans.filter(|plan| plan.topics.iter().all(|topic| topic.local_retention_ms.is_some())) {
        println!("seed {}", plan.seed);
        crate::seeds::passes(&Plan { store_faults: 0.08, ..plan });
    }
}
