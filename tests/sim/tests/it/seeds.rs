//! Fixed seeds, and the proof that a run depends on its seed alone.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use weirline_sim::swarm::{Fault, Plan, run};

const SEEDS: Range<u64> = 0..24;

#[track_caller]
pub fn passes(plan: &Plan) {
    assert_eq!(run(plan).problems(), [""; 0], "{plan:?}");
}

#[test]
fn even_seeds_keep_every_promise() {
    SEEDS.step_by(2).for_each(|seed| passes(&Plan::from_seed(seed)));
}

#[test]
fn odd_seeds_keep_every_promise() {
    SEEDS.skip(1).step_by(2).for_each(|seed| passes(&Plan::from_seed(seed)));
}

#[test]
fn seeds_whose_topics_all_deduplicate_and_expire_store_no_repeat() {
    // With a number in this variable, so many seeds are run.
    let count = std::env::var("WEIRLINE_DEDUP_SEEDS").map_or(4, |count| count.parse().unwrap());
    for mut plan in (1_000..1_000 + count).map(Plan::from_seed) {
        for topic in &mut plan.topics {
            (topic.deduplicates, topic.retention_ms) = (true, Some(500));
        }
        println!("seed {}", plan.seed);
        passes(&plan);
    }
}

#[test]
fn seeds_with_a_subscription_over_many_topics_lose_nothing_of_it_or_its_replays() {
    // With a number in this variable, so many seeds are run.
    let count = std::env::var("WEIRLINE_WILDCARD_SEEDS").map_or(2, |count| count.parse().unwrap());
    for plan in (2_000..).map(Plan::from_seed).filter(|plan| plan.wildcards).take(count) {
        let report = run(&plan);
        println!("seed {}: {:?}", plan.seed, Vec::from_iter(report.tally.iter().filter(|it| it.0.starts_with("many"))));
        assert_eq!(report.problems(), [""; 0], "{plan:?}");
    }
}

#[test]
fn seeds_with_a_growing_topic_store_each_event_once_and_keep_each_key_s_order() {
    // With a number in this variable, so many seeds are run.
    let count = std::env::var("WEIRLINE_GROWTH_SEEDS").map_or(1, |count| count.parse().unwrap());
    for plan in (3_000..).map(Plan::from_seed).filter(|plan| plan.grows).take(count) {
        let report = run(&plan);
        println!("seed {}: {:?}", plan.seed, Vec::from_iter(report.tally.iter().filter(|it| it.0.starts_with("grow"))));
        assert_eq!(report.problems(), [""; 0], "{plan:?}");
    }
}

#[test]
fn seeds_with_a_link_leave_the_mirror_as_its_source_is() {
    // With a number in this variable, so many seeds are run.
    let count = std::env::var("WEIRLINE_LINK_SEEDS").map_or(2, |count| count.parse().unwrap());
    for plan in (4_000..).map(Plan::from_seed).filter(Plan::has_link).take(count) {
        println!("seed {}", plan.seed);
        passes(&plan);
    }
}

#[test]
fn fixed_seeds_have_every_fault_and_cluster_size() {
    let plans: Vec<Plan> = SEEDS.map(Plan::from_seed).collect();
    let faults: BTreeSet<Fault> = plans.iter().flat_map(|plan| plan.faults.clone()).collect();
    assert_eq!(faults, Fault::ALL.into());
    assert_eq!(plans.iter().map(|plan| plan.cores.len()).collect::<BTreeSet<_>>(), [1, 3, 5].into());
    assert!(
        [Plan::has_sink, Plan::has_backup, Plan::has_tiering, Plan::forgets_producers]
            .iter()
            .all(|has| plans.iter().any(has))
    );
}

#[test]
fn seed_replays_to_the_same_trace_hash() {
    let rich = (0..).map(Plan::from_seed).find(|plan| plan.has_sink() && plan.has_backup()).unwrap();
    let (faults, duration) = (Vec::from(Fault::ALL), Duration::from_secs(3));
    let plan = Plan { cores: vec![2, 1, 3], victim: 1, faults, duration, ..rich };
    let other = Plan { seed: plan.seed + 1, ..plan.clone() };
    let first = run(&plan).trace_hash;
    // Another thread has other keys for std's hash maps, and other addresses.
    let again = std::thread::spawn(move || run(&plan).trace_hash).join().unwrap();
    assert_eq!(first, again);
    assert_ne!(first, run(&other).trace_hash);
}

#[test]
fn seeds_with_backups_keep_each_one_sound_and_restore_the_last() {
    // With a number in this variable, so many seeds are run.
    let count = std::env::var("WEIRLINE_BACKUP_SEEDS").map_or(1, |count| count.parse().unwrap());
    // Waiting for an archive to settle takes minutes of a seed.
    let is_brief = |plan: &Plan| plan.topics.iter().all(|topic| topic.local_retention_ms.is_none());
    for plan in (5_000..).map(Plan::from_seed).filter(|plan| plan.has_backup() && is_brief(plan)).take(count) {
        let report = run(&plan);
        println!("seed {}: {:?}", plan.seed, Vec::from_iter(report.tally.iter().filter(|it| it.0.starts_with("back"))));
        assert_eq!(report.problems(), [""; 0], "{plan:?}");
    }
}
