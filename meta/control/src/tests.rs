//! Members, topics and placement, through commands alone.

mod growth;

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use weirline_record::{NodeId, Offset, PartitionId, TopicId};
use weirline_replica::GroupId;

use crate::*;

fn apply(state: &mut State, command: Command) -> Outcome {
    state.apply_entry(state.applied_index + 1, Entry::decode(&Entry::from(command).encode()).unwrap())
}

fn disk(number: u32) -> Disk {
    Disk { partitions: number.into(), metadata: number.into() }
}

fn register(state: &mut State, node: u32, disk: Disk, boot: u64) -> Outcome {
    apply(
        state,
        Command::Register { node: NodeId(node), disk, boot, profile: Profile { cores: 2, ..Profile::default() } },
    )
}

fn join(state: &mut State, node: u32, disk: Disk) -> Outcome {
    apply(state, Command::Join { node: NodeId(node), disk, profile: Profile::default(), seen: None })
}

fn add(state: &mut State, node: u32) {
    join(state, node, disk(node));
    register(state, node, disk(node), 1);
}

fn silence(state: &mut State, node: u32) {
    let session = state.members[&NodeId(node)].session.unwrap();
    apply(state, Command::EndSession { node: NodeId(node), session });
}

fn cluster(nodes: u32) -> State {
    let mut state = State::default();
    (1..=nodes).for_each(|node| add(&mut state, node));
    apply(&mut state, Command::Form);
    state
}

fn create(state: &mut State, name: &str, partitions: u32, replicas: u32) -> TopicId {
    let placement = placement::for_new_topic(state, partitions, replicas);
    let change = TopicChange::default();
    match apply(state, Command::PutTopic { tenant: DEFAULT_TENANT, name: name.into(), change, placement }) {
        Outcome::Topic { topic, created: true } => topic,
        other => panic!("{other:?}"),
    }
}

fn first(topic: TopicId) -> GroupId {
    GroupId { topic, partition: PartitionId(0) }
}

/// Carries out every move, and gives how many there were.
fn balance(state: &mut State) -> usize {
    let mut total = 0;
    for _ in 0..200 {
        let moving = state.topics.partitions().filter(|(_, _, p)| p.moving).map(|(group, _, p)| (group, p.version));
        let settled = Command::Settled(moving.collect());
        apply(state, settled);
        let moves = placement::moves(state);
        if moves.is_empty() {
            return total;
        }
        total += moves.len();
        apply(state, Command::Reassign(moves));
    }
    panic!("the moves do not end");
}

/// How many partitions each node leads and holds.
fn loads(state: &State) -> BTreeMap<u32, (usize, usize)> {
    let mut loads: BTreeMap<u32, (usize, usize)> = state.members.keys().map(|node| (node.0, (0, 0))).collect();
    let partitions = state.topics.of_tenant(DEFAULT_TENANT).flat_map(|topic| &topic.partitions);
    for (rank, node) in partitions.flat_map(|partition| partition.nodes().into_iter().enumerate()) {
        let load = loads.get_mut(&node.0).unwrap();
        *load = (load.0 + usize::from(rank == 0), load.1 + 1);
    }
    loads
}

#[test]
fn restart_ends_the_old_session_and_a_late_registration_changes_nothing() {
    let mut state = cluster(1);
    let before = state.members[&NodeId(1)].session.unwrap();
    let Outcome::Registered { session } = register(&mut state, 1, disk(1), 2) else { panic!() };
    assert!(session > before);
    assert!(matches!(register(&mut state, 1, disk(1), 1), Outcome::Refused(Refusal::EarlierBoot(_))));
    apply(&mut state, Command::EndSession { node: NodeId(1), session: before });
    assert_eq!(state.members[&NodeId(1)].session, Some(session));
}

#[test]
fn wiped_node_gets_new_raft_ids_and_its_old_disk_cannot_return() {
    let mut state = cluster(3);
    let group = first(create(&mut state, "a", 1, 3));
    let ids = |state: &State| {
        (
            state.members[&NodeId(2)].incarnation,
            state.topics.partition(group).unwrap().replica_on(NodeId(2)).unwrap().id,
        )
    };
    let before = ids(&state);
    assert!(matches!(join(&mut state, 2, disk(22)), Outcome::Refused(Refusal::NodeInUse(_))));
    silence(&mut state, 2);
    join(&mut state, 2, disk(22));
    let after = ids(&state);
    assert!(after.0 != before.0 && after.1 != before.1);
    assert!(!state.topics.partition(group).unwrap().founders.contains(&after.1));
    assert!(matches!(register(&mut state, 2, disk(2), 9), Outcome::Refused(Refusal::NodeGone(_))));
    assert!(matches!(join(&mut state, 2, disk(2)), Outcome::Refused(Refusal::NodeGone(_))));
}

#[test]
fn node_that_lost_only_its_metadata_keeps_its_partitions() {
    let mut state = cluster(3);
    let group = first(create(&mut state, "a", 1, 3));
    let before = state.topics.partition(group).cloned();
    silence(&mut state, 2);
    assert!(matches!(join(&mut state, 2, Disk { metadata: 22, ..disk(2) }), Outcome::Joined { incarnation: 4 }));
    assert_eq!(state.topics.partition(group).cloned(), before);
}

#[test]
fn replica_is_retired_only_once_its_move_has_settled() {
    let mut state = cluster(2);
    let group = first(create(&mut state, "a", 1, 1));
    let old = state.topics.partition(group).unwrap().clone();
    let other = NodeId(3 - old.nodes()[0].0);
    apply(&mut state, Command::Reassign(vec![(group, old.version, vec![other])]));
    apply(&mut state, Command::Settled(vec![(group, old.version)]));
    assert!(!state.topics.has_retired(group, 1));
    apply(&mut state, Command::Settled(vec![(group, old.version + 1)]));
    assert_eq!([1, 2, 3].map(|incarnation| state.topics.has_retired(group, incarnation)), [true, false, false]);
}

#[test]
fn name_made_again_is_another_topic_and_an_unheard_topic_is_not_retired() {
    let mut state = cluster(1);
    let old = create(&mut state, "a", 1, 1);
    apply(&mut state, Command::DeleteTopic { topic: old });
    let new = create(&mut state, "a", 1, 1);
    let unheard = TopicId(new.0 + 1);
    assert_eq!([old, new, unheard].map(|topic| state.topics.has_retired(first(topic), 1)), [true, false, false]);
}

#[test]
fn floor_that_was_asked_for_before_a_restores_hold_began_deletes_nothing() {
    let mut saved = cluster(1);
    let group = first(create(&mut saved, "a", 1, 1));
    let topics = saved.topics.all().map(|topic| (topic.as_ref().clone(), vec![vec![NodeId(1)]])).collect();
    let mut state = cluster(1);
    apply(&mut state, Command::Restore(RestoreStep::Begin { backup: 1, topics, last_id: group.topic }));
    let (backup, epoch) = (1, weirline_record::Epoch(9));
    let finish = RestoreStep::Finish { backup, state: saved.encode(), floors: Vec::new(), epoch, hold: true };
    assert!(matches!(apply(&mut state, Command::Restore(finish)), Outcome::Done));
    apply(&mut state, Command::RaiseLogStarts(vec![LogStart { group, offset: Offset(9), seen: Some(0) }]));
    assert_eq!(state.topics.partition(group).unwrap().floor, Offset(0));
}

#[test]
fn cursor_group_that_a_restore_removes_is_retired_also_once_another_has_its_number() {
    let (saved, mut state) = (cluster(1), cluster(1));
    let topic = create(&mut state, "a", 2, 1);
    let group = first(state.topics.cursors().unwrap().id);
    let old = state.topics.partition(group).unwrap().replicas[0].id.incarnation;
    apply(&mut state, Command::DeleteTopic { topic });
    let topics = saved.topics.all().map(|topic| (topic.as_ref().clone(), Vec::new())).collect();
    apply(&mut state, Command::Restore(RestoreStep::Begin { backup: 1, topics, last_id: group.topic }));
    let (backup, epoch) = (1, weirline_record::Epoch(9));
    let finish = RestoreStep::Finish { backup, state: saved.encode(), floors: Vec::new(), epoch, hold: false };
    assert!(matches!(apply(&mut state, Command::Restore(finish)), Outcome::Done));
    let lagging = state.clone();
    create(&mut state, "b", 2, 1);
    let new = state.topics.partition(group).unwrap().replicas[0].id.incarnation;
    for topics in [&lagging.topics, &state.topics] {
        assert_eq!((topics.has_retired(group, old), topics.has_retired(group, new)), (true, false));
    }
}

#[test]
fn floor_and_leader_never_go_back() {
    let mut state = cluster(3);
    let group = first(create(&mut state, "a", 1, 3));
    let starts = [(9, Some(0)), (4, None)].map(|(offset, seen)| LogStart { group, offset: Offset(offset), seen });
    apply(&mut state, Command::RaiseLogStarts(starts.to_vec()));
    apply(&mut state, Command::Leaders(vec![(group, NodeId(2), 5), (group, NodeId(3), 4)]));
    let partition = state.topics.partition(group).unwrap();
    assert_eq!((partition.floor, partition.leader), (Offset(9), Some((NodeId(2), 5))));
}

#[test]
fn leaders_spread_over_nodes_and_cores() {
    let mut state = cluster(2);
    let topic = create(&mut state, "a", 8, 2);
    let mut led = BTreeMap::new();
    for (group, _, partition) in state.topics.partitions().filter(|(group, _, _)| group.topic == topic) {
        *led.entry(state.address_of(group, partition.nodes()[0]).unwrap()).or_insert(0) += 1;
    }
    assert_eq!(Vec::from_iter(led.into_values()), [2; 4]);
}

#[test]
fn drained_node_leads_nothing_and_keeps_replicas_that_have_nowhere_to_go() {
    let mut state = cluster(3);
    create(&mut state, "a", 12, 3);
    apply(&mut state, Command::SetStanding { node: NodeId(1), standing: Standing::Draining });
    balance(&mut state);
    assert_eq!(Vec::from_iter(loads(&state).into_values()), [(0, 12), (6, 12), (6, 12)]);
    add(&mut state, 4);
    balance(&mut state);
    assert_eq!(Vec::from_iter(loads(&state).into_values()), [(0, 0), (4, 12), (4, 12), (4, 12)]);
}

#[test]
fn removed_node_is_forgotten_only_when_it_holds_nothing() {
    let mut state = cluster(3);
    create(&mut state, "a", 4, 3);
    apply(&mut state, Command::SetStanding { node: NodeId(3), standing: Standing::Removing });
    assert!(matches!(apply(&mut state, Command::Forget { node: NodeId(3) }), Outcome::Refused(_)));
    balance(&mut state);
    assert!(matches!(apply(&mut state, Command::Forget { node: NodeId(3) }), Outcome::Done));
    assert_eq!(Vec::from_iter(loads(&state)), [(1, (2, 4)), (2, (2, 4))]);
}

#[test]
fn added_node_gets_leaders_of_users_partitions() {
    let mut state = cluster(3);
    create(&mut state, "a", 6, 3);
    add(&mut state, 4);
    balance(&mut state);
    assert!(loads(&state).values().all(|load| (1..=2).contains(&load.0)), "{:?}", loads(&state));
}

#[test]
fn topic_made_during_a_drain_has_every_replica_and_an_active_leader() {
    let mut state = cluster(3);
    for node in [1, 2].map(NodeId) {
        apply(&mut state, Command::SetStanding { node, standing: Standing::Draining });
    }
    assert_eq!(placement::for_new_topic(&state, 1, 3), [[3, 1, 2].map(NodeId)]);
    assert_eq!(placement::for_new_topic(&state, 1, 1), [[NodeId(3)]]);
}

#[test]
fn node_that_is_short_of_space_gets_a_replica_only_where_no_other_could() {
    let mut state = cluster(4);
    for (node, bytes) in [(1, 1000), (2, 100), (3, 900), (4, 800)] {
        apply(&mut state, Command::SetFreeSpace { node: NodeId(node), bytes });
    }
    create(&mut state, "three", 6, 3);
    assert_eq!((balance(&mut state), loads(&state)[&2]), (0, (0, 0)));
    create(&mut state, "four", 2, 4);
    assert_eq!(loads(&state)[&2].1, 2);
    apply(&mut state, Command::SetFreeSpace { node: NodeId(2), bytes: 300 });
    balance(&mut state);
    assert!(loads(&state).values().all(|&(_, held)| (6..=7).contains(&held)), "{:?}", loads(&state));
}

#[test]
fn last_active_node_cannot_be_drained() {
    let outcome = apply(&mut cluster(1), Command::SetStanding { node: NodeId(1), standing: Standing::Draining });
    assert!(matches!(outcome, Outcome::Refused(Refusal::LastNode(_))));
}

#[test]
fn node_that_is_down_keeps_its_replicas() {
    let mut state = cluster(4);
    create(&mut state, "a", 8, 3);
    balance(&mut state);
    silence(&mut state, 2);
    assert_eq!(balance(&mut state), 0);
}

#[test]
fn three_or_five_members_vote_on_metadata() {
    let voters = |nodes| placement::metadata_members(&cluster(nodes), &[]).0.len();
    assert_eq!([1, 2, 3, 4, 5, 6].map(voters), [1, 2, 3, 3, 5, 5]);
}

#[test]
fn five_voters_that_become_three_leave_out_the_one_that_is_down() {
    let mut state = cluster(5);
    let (five, _) = placement::metadata_members(&state, &[]);
    silence(&mut state, 1);
    apply(&mut state, Command::SetStanding { node: NodeId(5), standing: Standing::Removing });
    let (three, _) = placement::metadata_members(&state, &five);
    assert!(three.iter().map(|voter| voter.node.0).eq([2, 3, 4]));
}

#[test]
fn snapshot_round_trips_and_a_newer_format_is_refused() {
    let mut state = cluster(3);
    create(&mut state, "a", 4, 2);
    let mut bytes = state.encode().to_vec();
    assert_eq!(State::decode(&bytes).unwrap().encode(), bytes);
    bytes[0] += 1;
    assert_eq!(State::decode(&bytes).unwrap_err(), DecodeError::Newer(FORMAT_VERSION + 1));
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn adding_nodes_ends_with_even_replicas(
        nodes in 3u32..5,
        added in 1u32..3,
        topics in prop::collection::vec((1u32..20, 1u32..4), 1..4),
    ) {
        let mut state = cluster(nodes);
        for (at, &(partitions, replicas)) in topics.iter().enumerate() {
            create(&mut state, &at.to_string(), partitions, replicas);
        }
        (1..=added).for_each(|more| add(&mut state, nodes + more));
        balance(&mut state);
        let held = Vec::from_iter(loads(&state).into_values().map(|load| load.1));
        prop_assert!(held.iter().max().unwrap() - held.iter().min().unwrap() <= 1, "{held:?}");
        prop_assert!(state.topics.partitions().all(|(_, topic, p)| p.replicas.len() as u32 == topic.settings.replicas));
    }
}

#[test]
fn each_core_that_leads_partitions_has_one_cursor_group_of_three_that_stays_put() {
    let mut state = cluster(4);
    let topics = [create(&mut state, "a", 16, 3), create(&mut state, "b", 16, 1)];
    balance(&mut state);
    assert_eq!(state.topics.cursors().unwrap().partitions.len(), 8);
    for group in topics.iter().flat_map(|&topic| state.topics.get(topic).unwrap().groups()) {
        let cursors = state.topics.cursor_group_of(group).unwrap();
        let leader = |of| state.address_of(of, state.topics.partition(of).unwrap().founders[0].node);
        let placed = state.topics.partition(cursors).unwrap();
        assert_eq!((placed.replicas.len(), placed.replicas[0].id), (3, placed.founders[0]));
        assert!(leader(group).is_none_or(|address| Some(address) == leader(cursors)));
    }
}

#[test]
fn a_dead_letter_log_is_made_once_and_goes_with_its_subscription_or_topic() {
    for deletes_topic in [false, true] {
        let mut state = cluster(3);
        let (topic, change) = (create(&mut state, "a", 2, 1), Default::default());
        let put =
            delivery::Command::PutSubscription { topic, name: "s".into(), change, start: Vec::new(), not_before_ms: 0 };
        apply(&mut state, Command::Delivery(put));
        let id = state.delivery.named(topic, "s").unwrap().id;
        (0..2).for_each(|_| drop(apply(&mut state, Command::OpenLetterLog(id))));
        let log = state.delivery.subscription(id).unwrap().letter_log.unwrap();
        assert_eq!((log, state.topics.partition(first(log)).unwrap().replicas.len()), (state.topics.last_id(), 3));
        let subscription = Command::Delivery(delivery::Command::DeleteSubscription(id));
        apply(&mut state, if deletes_topic { Command::DeleteTopic { topic } } else { subscription });
        assert!(state.topics.get(log).is_none() && state.topics.has_retired(first(log), 1));
    }
}

#[test]
fn sink_that_commits_after_the_revocation_of_its_token_is_suspended() {
    let mut state = cluster(1);
    let topic = create(&mut state, "t", 1, 1);
    let sink = delivery::Sink { owner: Some(TokenId(7)), ..delivery::Sink::default() };
    let change = delivery::ConfigChange { sink: Some(Some(sink)), ..Default::default() };
    let put =
        delivery::Command::PutSubscription { topic, name: "s".into(), change, start: Vec::new(), not_before_ms: 0 };
    apply(&mut state, Command::Delivery(put));
    assert_eq!(state.delivery.named(topic, "s").unwrap().sink_state(), Some(delivery::SinkState::Suspended));
}

#[test]
fn new_topic_visits_as_little_beside_30_000_partitions_as_beside_300() {
    let visits = |topics: u32| {
        let mut state = cluster(3);
        for name in 0..topics {
            create(&mut state, &name.to_string(), 10, 3);
        }
        balance(&mut state);
        let before = state.topics.visits();
        create(&mut state, "new", 8, 3);
        assert_eq!(state.counted(DEFAULT_TENANT, Quota::Partitions), Some(u64::from(topics) * 10 + 8));
        assert_eq!(state.counted(DEFAULT_TENANT, Quota::Topics), Some(u64::from(topics) + 1));
        let is_internal = |topic| state.topics.get(topic).unwrap().tenant == SYSTEM_TENANT;
        assert!(placement::moves(&state).iter().all(|(group, ..)| is_internal(group.topic)));
        assert!(!state.topics.are_settled());
        state.topics.visits() - before
    };
    assert_eq!(visits(3_000), visits(30));
}

#[test]
fn changes_name_the_partitions_whose_replicas_changed_and_no_others() {
    let mut state = cluster(3);
    let (kept, deleted) = (first(create(&mut state, "a", 2, 1)), create(&mut state, "b", 1, 1));
    state.topics.take_changes();
    let mut after = |command| {
        apply(&mut state, command);
        state.topics.take_changes()
    };
    let placed = |group| Changes { placed: vec![group], led: Vec::new() };
    assert_eq!(after(Command::Leaders(vec![(kept, NodeId(1), 2)])), Changes { placed: Vec::new(), led: vec![kept] });
    assert_eq!(after(Command::Reassign(vec![(kept, 1, vec![NodeId(2), NodeId(3)])])), placed(kept));
    assert_eq!(after(Command::Settled(vec![(kept, 2)])), placed(kept));
    assert_eq!(after(Command::DeleteTopic { topic: deleted }), placed(first(deleted)));
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn running_sums_decide_as_a_walk_over_all_partitions_does(
        steps in prop::collection::vec((0..10, 1u32..6, 1u32..5), 1..25),
    ) {
        let mut state = cluster(2);
        for (at, (step, node, replicas)) in steps.into_iter().enumerate() {
            let last = state.topics.of_tenant(DEFAULT_TENANT).last().map(|topic| (topic.id, topic.name.clone()));
            match (step, last) {
                (0, _) => add(&mut state, node),
                (1, _) if state.is_live(NodeId(node)) => silence(&mut state, node),
                (2, _) => {
                    let standing = [Standing::Active, Standing::Draining, Standing::Removing][replicas as usize % 3];
                    apply(&mut state, Command::SetStanding { node: NodeId(node), standing });
                }
                (3, Some((topic, _))) => drop(apply(&mut state, Command::DeleteTopic { topic })),
                (4, Some((_, name))) => {
                    let change = TopicChange { replicas: Some(replicas), ..TopicChange::default() };
                    apply(&mut state, Command::PutTopic { tenant: DEFAULT_TENANT, name, change, placement: Vec::new() });
                }
                (5, _) => drop(join(&mut state, node, disk(100 + at as u32))),
                (6 | 7, _) => drop(balance(&mut state)),
                _ => drop(create(&mut state, &at.to_string(), node, replicas)),
            }
            let recounted = State::decode(&state.encode()).unwrap();
            prop_assert_eq!(&*state.topics.census(), &*recounted.topics.census());
            let mut moves = placement::moves(&state);
            moves.sort();
            prop_assert_eq!(moves, placement::moves_among(&state, state.topics.all()));
        }
    }
}
