//! What a pass keeps, what it removes, and when.

use weirline_broker::Code;
use weirline_broker::planted_in_compaction::COMPACT_UNSETTLED;
use weirline_sim::swarm::{CompactionPlan, Fault, Plan, run};

use super::*;
use crate::delivery::client::{NACK, numbers, ranges};

#[test]
fn each_keys_last_event_stays_with_its_offset_whatever_the_retention() {
    let world = compacted(1, json!({"retention_ms": 1, "retention_bytes": 1}));
    let last = write(&world, 0..1_500, scattered(400));
    await_ids(&world, 1, &last);
    world.run_for(SECOND * 5);
    world.restart(1);
    assert_eq!(try_stored(&world, 1).unwrap(), Vec::from_iter(last.iter().map(|&id| (u64::from(id), id))));
    assert!(last.iter().step_by(9).all(|&id| get(&world, 1, scattered(400)(id)) == Some(id)));
    assert_eq!(get(&world, 1, 400), None);
    let state = topic(&world, 1).partition_states.remove(0);
    assert_eq!([state.start_offset, state.compacted_offset], [0, 1_500].map(|it| Some(Offset(it))));
    assert!(state.stored_bytes < Some(100_000), "the log is still there: {state:?}");
    assert!(files(&world, 1, ".run").len() > 1 && files(&world, 1, ".keys").len() < 20);
    assert!(metric(&world, 1, "key_index_memory_bytes") < 16 * 64);
}

#[test]
fn deletion_stays_for_its_time_after_the_values_have_gone_and_empty_data_is_a_value() {
    let world = compacted(1, json!({"delete_retention_ms": 20_000}));
    let holder = subscribe(&world, json!({}));
    let (empty, null) = (with_data(4, 2, Data::Bytes(b"")), with_data(5, 3, Data::Json(b"null")));
    publish(&world, 1, [value(0, 1), value(1, 2), value(2, 3), deletion(3, 1), empty, null, deletion(6, 9)]);
    assert_eq!([1, 2, 3, 9].map(|key| get(&world, 1, key)), [None, Some(4), Some(5), None]);
    world.run_for(SECOND * 30);
    assert_eq!(holder.consume().len(), 7);
    await_ids(&world, 1, &[3, 4, 5, 6]);
    world.run_for(SECOND * 18);
    assert_eq!(ids(&world, 1), [3, 4, 5, 6], "their time counts from the pass");
    world.restart(1);
    await_ids(&world, 1, &[4, 5]);
    assert_eq!([1, 2, 9].map(|key| get(&world, 1, key)), [None, Some(4), None]);
    publish(&world, 1, [value(7, 1)]);
    assert_eq!(get(&world, 1, 1), Some(7));
}

#[test]
fn events_that_a_subscription_has_not_settled_stay() {
    let scenario = || {
        let world = compacted(1, json!({}));
        let client = subscribe(&world, json!({"backoff_ms": [20_000]}));
        write(&world, 0..100, |id| id % 5);
        write(&world, 100..200, |id| id % 5);
        let first = ranges(&client.try_pull(120, 1_000).unwrap());
        let (acked, nacked): (Vec<_>, Vec<_>) = first.iter().copied().partition(|range| range.offset.0 != 110);
        client.ack(&acked);
        client.settle(&nacked, NACK).unwrap();
        world.run_for(SECOND * 10);
        let held = ids(&world, 1);
        eventually(&world, "all to be settled", || (client.consume(), client.view().lag).1 == Some(0));
        await_ids(&world, 1, &[195, 196, 197, 198, 199]);
        held
    };
    let [sound, faulty] = without_and_with(&COMPACT_UNSETTLED, scenario);
    assert_eq!(sound, Vec::from_iter(100..200));
    assert!(!faulty.contains(&110));
}

#[test]
fn subscription_that_is_made_during_a_pass_loses_nothing_that_it_could_have_seen() {
    let mut lengths = std::collections::BTreeSet::new();
    for delay_ms in (0..2_400).step_by(300) {
        let world = compacted(1, json!({"compact": false}));
        write(&world, 0..400, |id| id % 300);
        world.node(1).set_disk_latency(Duration::from_millis(2));
        put(&world, json!({"compact": true})).unwrap();
        world.run_for(Duration::from_millis(delay_ms));
        let client = subscribe(&world, json!({"start": "earliest"}));
        let there = ids(&world, 1);
        world.run_for(SECOND * 5);
        assert_eq!(numbers(&client.try_pull(10_000, 1_000).unwrap()).first(), there.first(), "after {delay_ms}");
        assert_eq!(ids(&world, 1), there, "after {delay_ms}");
        lengths.insert(there.len());
    }
    assert!(lengths.contains(&400) && lengths.contains(&300), "{lengths:?}");
}

#[test]
fn young_events_are_left_alone() {
    let world = compacted(1, json!({"compact_after_ms": 10_000}));
    write(&world, 0..10, |_| 1);
    world.run_for(SECOND * 8);
    write(&world, 10..12, |_| 1);
    assert_eq!(ids(&world, 1).len(), 12);
    await_ids(&world, 1, &[10, 11]);
    await_ids(&world, 1, &[11]);
}

#[test]
fn topic_that_becomes_compacted_keeps_its_keyless_events_and_takes_no_more() {
    let world = compacted(1, json!({"compact": false}));
    let keyless = |id: &str| EventBuilder::new(id, "/test", "set").build(&Limits::default()).unwrap();
    publish(&world, 1, [keyless("0"), value(1, 1), keyless("2"), value(3, 1)]);
    assert_eq!(try_get(&world, 1, 1).unwrap_err().code, Code::Conflict);
    put(&world, json!({"compact": true})).unwrap();
    assert_eq!(get(&world, 1, 1), Some(3));
    await_ids(&world, 1, &[0, 2, 3]);
    let events = vec![value(4, 1), keyless("5")];
    let refused = world.call(1, 0, async |broker, context| broker.publisher().publish(&context, "t", events).await);
    let problem = refused.unwrap_err().problem;
    assert_eq!((problem.code, problem.event_index), (Code::InvalidEvent, Some(1)), "{problem}");
    assert!(put(&world, json!({"on_full": "drop_oldest"})).unwrap_err().detail.contains("expire_keys"));
}

#[test]
fn retention_reaches_the_runs_with_expire_keys_or_once_compaction_is_off() {
    for change in [json!({"expire_keys": true}), json!({"compact": false})] {
        let world = compacted(1, json!({"retention_ms": 20_000}));
        write(&world, 0..20, |id| id % 10);
        world.run_for(SECOND * 15);
        write(&world, 20..30, |id| id % 5);
        await_ids(&world, 1, &[15, 16, 17, 18, 19, 25, 26, 27, 28, 29]);
        put(&world, change).unwrap();
        await_ids(&world, 1, &[25, 26, 27, 28, 29]);
        await_ids(&world, 1, &[]);
        eventually(&world, "the runs to be deleted", || files(&world, 1, ".run").is_empty());
    }
}

#[test]
fn purge_and_deletion_of_the_topic_leave_no_key_and_no_file() {
    let world = compacted(1, json!({}));
    await_ids(&world, 1, &write(&world, 0..300, |id| id % 100));
    world.call(1, 0, async |broker, context| broker.topics().purge(&context, "t").await).unwrap();
    assert_eq!((get(&world, 1, 1), ids(&world, 1)), (None, Vec::new()));
    eventually(&world, "the runs to be deleted", || files(&world, 1, ".run").is_empty());
    await_ids(&world, 1, &write(&world, 300..400, |id| id % 50));
    write(&world, 400..900, |id| id);
    world.call(1, 0, async |broker, context| broker.topics().delete(&context, "t").await).unwrap();
    eventually(&world, "its files to go", || {
        [".run", ".keys", ".part"].iter().all(|it| files(&world, 1, it).is_empty())
    });
}

#[test]
fn runs_whose_keys_stay_the_same_are_not_written_again() {
    let world = compacted(1, json!({}));
    let mut last = write(&world, 0..1_000, |id| id);
    eventually(&world, "a pass", || topic(&world, 1).partition_states[0].compacted_offset == Some(Offset(1_000)));
    let before = metric(&world, 1, "compaction_written_bytes_total");
    last.pop();
    last.extend(write(&world, 1_000..1_010, |_| 999));
    await_ids(&world, 1, &last);
    assert!(metric(&world, 1, "compaction_written_bytes_total") - before < before / 2);
}

#[test]
fn partition_that_has_gone_quiet_is_compacted_soon() {
    let world = compacted(1, json!({"compact": false}));
    write(&world, 0..3_000, |id| id);
    put(&world, json!({"compact": true})).unwrap();
    eventually(&world, "a pass", || topic(&world, 1).partition_states[0].compacted_offset == Some(Offset(3_000)));
    write(&world, 3_000..3_600, |id| id % 3_000);
    world.run_for(SECOND * 10);
    assert_eq!(ids(&world, 1).len(), 3_000);
}

#[test]
fn seeds_with_a_compacted_topic_fit_the_model() {
    // With a range such as `0..100` in this variable, those seeds are run.
    let range = std::env::var("WEIRLINE_COMPACTION_SEEDS").unwrap_or("0..3".into());
    let [first, end] = <[&str; 2]>::from(range.split_once("..").unwrap()).map(|it| it.parse::<u64>().unwrap());
    for seed in first..end {
        let mut plan = Plan::from_seed(2_000 + seed);
        if plan.is_beyond_repair() {
            plan.faults.retain(|&fault| fault != Fault::BitFlip);
        }
        plan.topology = weirline_broker::Topology::Both;
        plan.topics.truncate(1);
        plan.compaction = Some(CompactionPlan::new(&mut fastrand::Rng::with_seed(seed).fork()));
        plan.pace = SECOND;
        let report = run(&plan);
        println!("seed {seed}: {:?}", Vec::from_iter(report.tally.iter().filter(|it| it.0.starts_with("compaction"))));
        assert_eq!(report.problems(), [""; 0], "{plan:?}");
    }
}
