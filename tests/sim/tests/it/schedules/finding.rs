//! Finding stored events by their `id`.

use super::*;

fn from(source: &str, id: &str) -> Event {
    EventBuilder::new(id, source, "made").data(Data::Bytes(&[7; 100])).build(&Limits::default()).unwrap()
}

/// Events whose ids are their numbers, 200 a batch.
fn fill(world: &World, numbers: std::ops::Range<u64>) {
    for first in numbers.step_by(200) {
        publish(world, (first..first + 200).map(|number| from(SOURCE, &number.to_string())).collect());
    }
}

/// The offsets.
#[track_caller]
fn find(world: &World, node: u32, id: &'static str, source: Option<&'static str>) -> Vec<u64> {
    let found = world.call(node, 0, async move |broker, context| broker.finder().find(&context, "t", id, source).await);
    let found = found.unwrap();
    assert!(!found.truncated && found.events.iter().all(|it| it.event.view().id() == id), "{found:?}");
    found.events.iter().map(|it| it.offset.0).collect()
}

#[track_caller]
fn metric(world: &World, name: &str) -> u64 {
    let text = world.call(1, 0, async |broker, context| broker.metrics().scrape(&context).await).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix("weirline_")?.strip_prefix(name)?.strip_prefix(' '));
    value.unwrap().parse().unwrap()
}

fn world_that_indexes(events_per_s: u64) -> World {
    let world = World::builder(1).settings(move |it| {
        (it.storage.id_index_events_per_s, it.storage.dedup_events) = (events_per_s, 300);
        (it.observability.trace_index, it.observability.trace_file_entries) = (false, 150);
    });
    let world = world.start();
    put_topic(&world, json!({"partitions": 1}));
    world
}

#[test]
fn every_event_with_an_id_is_found_without_rereading_the_log_until_it_is_purged() {
    let world = world_that_indexes(400_000);
    fill(&world, 0..2_000);
    publish(&world, [vec![from("/other", "7")], vec![from(SOURCE, "7"); 20]].concat());
    let all = Vec::from_iter([7].into_iter().chain(2_000..2_021));
    assert_eq!((find(&world, 1, "7", None), find(&world, 1, "7", Some("/other"))), (all.clone(), vec![2_000]));
    assert_eq!((find(&world, 1, "2000", None), find(&world, 1, "8", Some("/other"))), (vec![], vec![]));
    assert_eq!(metric(&world, "id_rebuilt_events_total"), 0);
    world.run_for(SECOND * 3);
    assert!(metric(&world, "id_index_file_bytes") > 0);
    world.restart(1);
    assert_eq!(find(&world, 1, "7", None), all);
    assert!(metric(&world, "id_rebuilt_events_total") < 300);
    world.call(1, 0, async |broker, context| broker.topics().purge(&context, "t").await).unwrap();
    publish(&world, vec![from(SOURCE, "7")]);
    assert_eq!(find(&world, 1, "7", None), [2_021]);
}

#[test]
fn busy_core_indexes_nothing_until_it_is_calm_or_is_asked() {
    let world = world_that_indexes(500);
    fill(&world, 0..2_000);
    assert_eq!(metric(&world, "id_unindexed_events"), 1_600);
    world.run_for(SECOND * 10);
    assert_eq!(metric(&world, "id_unindexed_events"), 0);
    fill(&world, 2_000..4_000);
    assert_eq!(find(&world, 1, "3999", None), [3_999]);
    fill(&world, 4_000..6_000);
    assert_eq!(metric(&world, "id_unindexed_events"), 0, "a partition that is searched is kept up");
}

#[test]
fn dedup_window_answers_for_its_own_events_and_the_id_index_for_the_earlier() {
    let world = world_that_indexes(0);
    put_topic(&world, json!({"dedup_window_ms": 60_000}));
    fill(&world, 0..1_000);
    world.run_for(SECOND * 2);
    assert_eq!([find(&world, 1, "3", Some(SOURCE)), find(&world, 1, "999", Some(SOURCE))], [[3], [999]]);
    assert_eq!(metric(&world, "id_rebuilt_events_total"), 0);
    step_clocks(&world, 600_000);
    fill(&world, 0..200);
    assert_eq!(find(&world, 1, "3", Some(SOURCE)), [3, 1_003]);
}

#[test]
fn new_leader_finds_what_the_old_one_acknowledged() {
    let world = world_of(2, 3, 1 << 20);
    fill(&world, 0..400);
    for node in 1..=3 {
        world.node(node).crash();
        assert_eq!(find(&world, node % 3 + 1, "399", Some(SOURCE)), [399]);
        world.restart(node);
    }
}
