//! Crashes, elections, clock steps and restores lose no scheduled event, and double none.

use weirline_archive::sim::SimStore;
use weirline_backup::copier;
use weirline_broker::service::schedule::planted::{FORGET_RELEASES, TRUST_FIRST_ATTEMPT};
use weirline_record::NodeId;
use weirline_sim::copier::Copier;
use weirline_sim::swarm::{Fault, Plan, SchedulePlan};

use super::*;

/// What enters the topic when the node crashes in this disk operation of a publish and its release.
fn with_crash_in(operation: u32) -> Vec<u64> {
    let world = world_of(u64::from(operation), 1, 1 << 20);
    // So that the log exists, and the crash meets the publish itself.
    publish(&world, vec![timer(9, now_ms(&world) + HOUR_MS)]);
    world.run_for(SECOND * 5);
    let events = vec![timer(0, 1), timer(1, now_ms(&world) + 300), timer(2, now_ms(&world) + 400)];
    world.node(1).crash_in_disk_operation(operation);
    let answer = world.finish(start_publish(&world, 1, events.clone(), Some(1)));
    world.run_for(SECOND);
    world.node(1).defuse();
    world.restart(1);
    if !matches!(answer, Some(Ok(_))) {
        world.finish(start_publish(&world, 1, events, Some(1))).unwrap().unwrap();
    }
    world.run_for(SECOND * 2);
    released(&world)
}

const OPERATIONS: std::ops::Range<u32> = 0..14;

#[test]
fn crash_at_any_point_of_a_publish_and_its_release_stores_each_event_once() {
    for operation in OPERATIONS {
        assert_eq!(with_crash_in(operation), [0, 1, 2], "with a crash in operation {operation}");
    }
}

#[test]
fn trusting_a_first_attempt_loses_an_event_and_forgetting_a_release_doubles_one() {
    TRUST_FIRST_ATTEMPT.set(true);
    assert!(OPERATIONS.map(with_crash_in).any(|released| released == [0]));
    TRUST_FIRST_ATTEMPT.set(false);
    FORGET_RELEASES.set(true);
    assert!(OPERATIONS.rev().map(with_crash_in).any(|released| released.len() > 3));
    FORGET_RELEASES.set(false);
}

#[test]
fn clock_that_steps_ahead_and_back_releases_no_later_event_early_and_none_late() {
    for has_checkpoint in [true, false] {
        let world = world_of(1, 1, 1 << 20);
        publish(&world, vec![timer(0, now_ms(&world) + HOUR_MS), timer(1, now_ms(&world) + 9 * HOUR_MS)]);
        step_clocks(&world, 2 * HOUR_MS as i64);
        world.run_for(SECOND * if has_checkpoint { 4 } else { 1 });
        step_clocks(&world, -2 * HOUR_MS as i64);
        publish(&world, vec![timer(2, now_ms(&world) + 20_000), timer(3, now_ms(&world) + HOUR_MS / 2)]);
        world.restart(1);
        world.run_for(SECOND);
        assert_eq!((released(&world), cancel(&world, 0)), (vec![0], Err(Code::NotFound)));
        // Without one, the released event is listed until its time comes again.
        if has_checkpoint {
            assert_eq!(waiting(&world), [2, 3, 1]);
        }
        world.run_for(SECOND * 20);
        assert_eq!(released(&world), [0, 2]);
        step_clocks(&world, 2 * HOUR_MS as i64);
        world.run_for(SECOND);
        assert_eq!((released(&world), waiting(&world)), (vec![0, 2, 3], vec![1]));
    }
}

#[test]
fn partition_whose_leader_s_clock_is_far_behind_holds_up_no_listing() {
    let world = world_of(3, 3, 1 << 20);
    publish(&world, (0..5).map(|number| timer(number, now_ms(&world) + HOUR_MS)).collect());
    world.run_for(SECOND * 2);
    let first = world.node(1).broker(0).unwrap();
    let log = world.call(1, 0, async |broker, _| {
        let log = broker.control().state().topics.all().find(|topic| topic.name == "t/scheduled/0").unwrap().clone();
        let moved = (log.group(PartitionId(0)), log.partitions[0].version, [2, 1, 3].map(NodeId).to_vec());
        broker.control().propose(weirline_control::Command::Reassign(vec![moved])).await.unwrap();
        log.group(PartitionId(0))
    });
    world.run_for(SECOND * 5);
    world.node(2).step_wall_clock(2 * HOUR_MS as i64);
    world.run_for(SECOND);
    let began = world.now();
    assert_eq!(waiting_in(&world, "t", 1).len(), 5);
    assert!(world.now() - began < SECOND, "{:?}", world.now() - began);
    assert_eq!(first.logs().leading_core(log).map(|at| at.node), Some(NodeId(2)));
    world.node(1).step_wall_clock(2 * HOUR_MS as i64);
    world.run_for(SECOND * 2);
    assert_eq!(waiting(&world), [0; 0]);
}

#[test]
fn leader_that_is_cut_off_does_not_release_what_its_successor_has_cancelled() {
    let world = world_of(2, 3, 1 << 20);
    let due_ms = now_ms(&world) + 10_000;
    publish(&world, (0..3).map(|number| timer(number, due_ms)).collect());
    world.run_for(SECOND * 2);
    let view = world.call(1, 0, async |broker, context| broker.topics().get(&context, "t").await).unwrap();
    let leader = view.partition_states[0].leader.unwrap().0;
    let other = leader % 3 + 1;
    world.node(leader).pause();
    world.run_for(SECOND * 5);
    assert_eq!(cancel_at(&world, other, 1), Ok(1));
    world.run_for(SECOND * 4);
    assert!(matches!(entered(&world, other, "t", 0)[..], [(0, 0..1_000), (2, 0..1_000)]));
    world.node(leader).resume();
    world.run_for(SECOND * 10);
    assert_eq!((released(&world), waiting(&world)), (vec![0, 2], vec![]));
}

#[test]
fn backup_has_what_waits_and_knows_what_was_released_just_before_it() {
    let (world, store) = (world_of(3, 1, 8 << 10), SimStore::new(1));
    let due_ms = now_ms(&world) + 2_000;
    publish(&world, (0..100).map(|number| timer(number, due_ms + number / 50 * HOUR_MS)).collect());
    assert_eq!(cancel(&world, 99), Ok(1));
    world.run_for(Duration::from_millis(due_ms + 100 - now_ms(&world)));
    let source = Copier::new(&world);
    let repository = source.repository(&store);
    world.finish(world.spawn(async move { repository.add(&source, false).await })).unwrap().unwrap();

    let (target, began_ms) = (World::builder(4).start(), now_ms(&world));
    step_clocks(&target, began_ms as i64 - now_ms(&target) as i64);
    let whole = Copier::new(&target);
    let repository = whole.repository(&store);
    let restore = async move {
        copier::restore(&whole, &repository, &repository.open(None).await?).await?;
        copier::restore_topic(&whole, &repository, &repository.open(None).await?, ("t", "u")).await
    };
    target.finish(target.spawn(restore)).unwrap().unwrap();
    target.run_for(SECOND * 3);
    for topic in ["t", "u"] {
        assert_eq!(waiting_in(&target, topic, 20), Vec::from_iter(50..99), "{topic}");
    }
    step_clocks(&target, HOUR_MS as i64);
    target.run_for(SECOND * 2);
    for topic in ["t", "u"] {
        let numbers = entered(&target, 1, topic, 0).into_iter().map(|(number, _)| number);
        assert_eq!(Vec::from_iter(numbers), Vec::from_iter(0..99), "{topic}");
    }
}

#[test]
fn seeds_with_scheduled_events_under_crashes_and_clock_steps_lose_and_double_none() {
    // With a range in this variable, such as `0..50`, those seeds are run.
    let seeds = std::env::var("WEIRLINE_SCHEDULE_SEEDS").unwrap_or("0..3".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let mut plan = Plan::from_seed(22_000 + seed);
        plan.schedules = Some(SchedulePlan::new(&mut fastrand::Rng::with_seed(seed).fork()));
        plan.faults.extend([Fault::Crash, Fault::CrashInWrite, Fault::ClockStep]);
        plan.topics.truncate(1);
        plan.restore_cores.clear();
        plan.mirror_cores.clear();
        println!("seed {seed}");
        crate::seeds::passes(&plan);
    }
}
