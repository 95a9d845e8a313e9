//! More partitions, from the request to the last report.

use weirline_record::partition_for_key;

use super::*;

fn ask_for(state: &mut State, name: &str, partitions: u32, asked_ms: Option<u64>) -> Outcome {
    let placement = placement::for_new_topic(state, partitions, 1);
    let change = TopicChange { partitions: Some(partitions), asked_ms, ..TopicChange::default() };
    apply(state, Command::PutTopic { tenant: DEFAULT_TENANT, name: name.into(), change, placement })
}

fn report(state: &mut State, topic: TopicId, mark: GrowthMark, partition: u32, end: u64) {
    let step = GrowthStep::Report { leader: NodeId(1), ends: vec![(PartitionId(partition), Offset(end), 1)], at_ms: 5 };
    apply(state, Command::Grow { topic, mark, step });
}

fn begin(state: &mut State, topic: TopicId, partitions: u32) -> GrowthMark {
    let name = state.topics.get(topic).unwrap().name.to_string();
    ask_for(state, &name, partitions, Some(1));
    state.topics.growing(topic).unwrap().mark
}

#[test]
fn partitions_appear_with_the_last_report_and_a_key_is_looked_for_on_both_sides() {
    let mut state = cluster(1);
    let id = create(&mut state, "t", 2, 1);
    let mark = begin(&mut state, id, 3);
    report(&mut state, id, mark, 0, 10);
    assert_eq!((state.topics.get(id).unwrap().partition_count(), mark.is_open(&state, id)), (2, true));
    report(&mut state, id, mark, 1, 20);
    let topic = state.topics.get(id).unwrap();
    assert_eq!((topic.partition_count(), mark.is_open(&state, id)), (3, false));
    assert_eq!(topic.growths, [Growth { ends: vec![Offset(10), Offset(20)], at_ms: 5 }]);
    let is_moved = |key: &String| [2, 3].map(|count| partition_for_key(key, count).0) == [1, 0];
    let key = (0..).map(|key: u32| key.to_string()).find(is_moved).unwrap();
    let homes = [(PartitionId(0), Offset(10)..Offset(u64::MAX)), (PartitionId(1), Offset(0)..Offset(20))];
    assert_eq!(topic.homes_of_key(key.as_bytes()), homes);
}

#[test]
fn reports_of_a_cancelled_attempt_count_for_no_other() {
    let mut state = cluster(1);
    let topic = create(&mut state, "t", 2, 1);
    let mark = begin(&mut state, topic, 4);
    report(&mut state, topic, mark, 0, 10);
    apply(&mut state, Command::Grow { topic, mark, step: GrowthStep::Cancel { reported: 0 } });
    assert!(mark.is_open(&state, topic), "it has got further since");
    apply(&mut state, Command::Grow { topic, mark, step: GrowthStep::Cancel { reported: 1 } });
    let next = begin(&mut state, topic, 4);
    report(&mut state, topic, mark, 0, 10);
    report(&mut state, topic, next, 1, 20);
    assert_eq!(state.topics.get(topic).unwrap().partition_count(), 2);
}

#[test]
fn count_never_falls_and_an_entry_of_format_1_never_raises_it() {
    let mut state = cluster(1);
    let topic = create(&mut state, "t", 2, 1);
    assert!(matches!(ask_for(&mut state, "t", 1, Some(1)), Outcome::Refused(Refusal::FewerPartitions(2))));
    assert!(matches!(ask_for(&mut state, "t", 3, None), Outcome::Refused(_)));
    begin(&mut state, topic, 3);
    assert!(matches!(ask_for(&mut state, "t", 4, Some(1)), Outcome::Refused(Refusal::Growing(3))));
}

#[test]
fn partitions_that_are_on_their_way_count_against_the_quota() {
    let mut state = cluster(1);
    let quotas = BTreeMap::from([(Quota::Partitions, Some(6))]);
    apply(&mut state, Command::Tenants(TenantCommand::Put { name: "default".into(), quotas }));
    let topic = create(&mut state, "t", 1, 1);
    create(&mut state, "u", 1, 1);
    begin(&mut state, topic, 4);
    for (name, partitions) in [("u", 3), ("new", 2)] {
        let outcome = ask_for(&mut state, name, partitions, Some(1));
        assert!(matches!(outcome, Outcome::Refused(Refusal::Quota(_))), "{name}: {outcome:?}");
    }
}
