//! The `consumer` protocol: a partition moves only once it has been given up.

use weirline_groups::{Assignment, GroupError, Heartbeat, Identity, JOINING, Kind, LEAVING, Phase, STEPPING_OUT};
use weirline_sim::World;

use super::client::{Client, PARTITIONS, REBALANCE, SESSION, at, beat, join, place, put_topic, run, who, world};

const ALL: usize = PARTITIONS as usize;

/// The member's epoch and assignment afterwards.
#[track_caller]
fn send(world: &World, client: &Client, beat: Heartbeat) -> (i32, Assignment) {
    let answer = run(world, client.heartbeat(beat)).unwrap();
    (answer.epoch, answer.assignment.unwrap_or_default())
}

fn owning(member: &str, (epoch, owned): &(i32, Assignment)) -> Heartbeat {
    Heartbeat { owned: Some(owned.clone()), ..beat(member, *epoch) }
}

#[test]
fn partition_goes_to_a_new_member_only_once_given_up_also_across_a_change_of_coordinator() {
    let world = world(1, 3);
    let client = Client::new(&world, "g");
    let (all, waiting) = (send(&world, &client, beat("a", JOINING)), send(&world, &client, beat("b", JOINING)));
    assert_eq!((all.1.len(), waiting.1.len()), (ALL, 0));
    let kept = send(&world, &client, owning("a", &all));
    assert_eq!((kept.0, kept.1.len()), (all.0, ALL / 2));

    world.node(client.coordinator.get().unwrap().node.0).crash();
    assert_eq!(send(&world, &client, owning("a", &all)), kept);
    assert_eq!(send(&world, &client, owning("b", &waiting)), waiting);
    assert_eq!(run(&world, client.describe()).unwrap().phase(), Phase::Reconciling);
    assert_eq!(run(&world, client.commit("a", all.0, place("t", 5), at(1))), Ok(()));
    let moved_on = send(&world, &client, owning("a", &kept));
    assert_eq!(moved_on, (waiting.0, kept.1.clone()));
    assert_eq!(send(&world, &client, owning("b", &waiting)).1, &all.1 - &kept.1);
    assert_eq!(run(&world, client.describe()).unwrap().phase(), Phase::Stable);

    assert_eq!(run(&world, client.commit("a", all.0, place("t", 5), at(2))), Err(GroupError::StaleEpoch));
    assert_eq!(send(&world, &client, owning("a", &kept)), moved_on, "its last answer may have been lost");
    assert_eq!(run(&world, client.heartbeat(owning("a", &all))).unwrap_err(), GroupError::FencedEpoch);
    send(&world, &client, beat("b", LEAVING));
    assert_eq!(send(&world, &client, owning("a", &moved_on)).1, all.1);
}

#[test]
fn member_that_keeps_what_it_must_give_up_is_removed_at_its_rebalance_timeout() {
    let world = world(2, 1);
    let client = Client::new(&world, "g");
    let (all, mut heir) = (send(&world, &client, beat("a", JOINING)), send(&world, &client, beat("b", JOINING)));
    let began = world.now();
    while run(&world, client.heartbeat(owning("a", &all))).is_ok() {
        assert!(heir.1.is_empty() && world.now() - began < REBALANCE * 2);
        heir = send(&world, &client, owning("b", &heir));
        world.run_for(SESSION / 10);
    }
    assert!(world.now() - began >= REBALANCE);
    assert_eq!(send(&world, &client, owning("b", &heir)).1, all.1);
    assert_eq!(run(&world, client.commit("a", all.0, place("t", 0), at(1))), Err(GroupError::UnknownMember));
}

#[test]
fn static_member_keeps_its_partitions_while_it_restarts_and_no_longer_than_its_session() {
    let world = world(3, 1);
    let client = Client::new(&world, "g");
    let as_static = |member: &str, epoch| Heartbeat {
        who: Identity { instance: Some("i".into()), ..who(member) },
        ..beat(member, epoch)
    };
    let all = send(&world, &client, as_static("a", JOINING));
    assert_eq!(run(&world, client.heartbeat(as_static("b", JOINING))).unwrap_err(), GroupError::UnreleasedInstance);
    send(&world, &client, as_static("a", STEPPING_OUT));
    assert_eq!(send(&world, &client, as_static("b", JOINING)), all);
    assert_eq!(run(&world, client.heartbeat(as_static("a", all.0))).unwrap_err(), GroupError::FencedInstance);
    send(&world, &client, as_static("b", STEPPING_OUT));
    world.run_for(SESSION * 2);
    assert_eq!(send(&world, &client, beat("c", JOINING)).1, all.1);
}

#[test]
fn pattern_follows_topics_as_they_come_and_go() {
    let world = world(4, 1);
    let client = Client::new(&world, "g");
    let matching = |pattern: &str| Heartbeat { topics: None, pattern: Some(pattern.into()), ..beat("a", JOINING) };
    assert!(matches!(run(&world, client.heartbeat(matching("a)|(b"))), Err(GroupError::InvalidPattern(_))));
    let odd = Heartbeat { assignor: Some("random".into()), ..beat("a", JOINING) };
    assert_eq!(run(&world, client.heartbeat(odd)).unwrap_err(), GroupError::UnsupportedAssignor);

    let first = send(&world, &client, matching("t|u"));
    ["u", "tu"].into_iter().for_each(|name| put_topic(&world, name));
    let both = send(&world, &client, Heartbeat { topics: None, ..owning("a", &first) });
    assert_eq!((first.1.len(), both.1.len()), (ALL, 2 * ALL));
    world.call(1, 0, async |broker, context| broker.topics().delete(&context, "t").await).unwrap();
    world.run_for(SESSION / 10);
    assert_eq!(send(&world, &client, Heartbeat { topics: None, ..owning("a", &both) }).1, &both.1 - &first.1);
}

#[test]
fn new_topic_is_shared_at_once_among_members_with_one_pattern() {
    let world = world(6, 1);
    let client = Client::new(&world, "g");
    let matching = |member, epoch| Heartbeat { topics: None, pattern: Some("u".into()), ..beat(member, epoch) };
    let epochs = ["a", "b"].map(|member| (member, send(&world, &client, matching(member, JOINING)).0));
    put_topic(&world, "u");
    assert_eq!(epochs.map(|(member, epoch)| send(&world, &client, matching(member, epoch)).1.len()), [ALL / 2; 2]);
}

#[test]
fn group_changes_its_protocol_only_while_empty_and_keeps_its_commits() {
    let world = world(5, 1);
    let client = Client::new(&world, "g");
    let joined = run(&world, client.enter(join(""))).unwrap();
    run(&world, client.commit(&joined.member, joined.generation, place("t", 0), at(3))).unwrap();
    assert_eq!(run(&world, client.heartbeat(beat("a", JOINING))).unwrap_err(), GroupError::OtherKind(Kind::Classic));
    run(&world, client.leave(who(&joined.member))).unwrap();
    assert!(send(&world, &client, beat("a", JOINING)).0 > joined.generation);
    assert_eq!(run(&world, client.join(join(""))).unwrap_err(), GroupError::OtherKind(Kind::Consumer));
    assert_eq!(run(&world, client.commits()), Ok(vec![(place("t", 0), at(3))]));
}

#[test]
fn added_partitions_are_assigned_and_read_from_their_first_event_by_a_group_that_was_there() {
    let world = world(9, 3);
    let (client, newcomer) = (Client::new(&world, "g"), Client::new(&world, "later"));
    let before = send(&world, &client, beat("a", JOINING));
    crate::engine::calls::put_topic(&world, 1, serde_json::json!({"partitions": PARTITIONS + 2})).unwrap();
    world.run_for(SESSION / 10);
    assert_eq!(send(&world, &client, owning("a", &before)).1.len(), ALL + 2);
    send(&world, &newcomer, beat("a", JOINING));
    world.node(client.coordinator.get().unwrap().node.0).crash();
    let start = |client: &Client, partition| {
        let fetched = client.ask(async move |groups, context, group| {
            groups.offsets.fetch(&context, group, None, &[place("t", partition)]).await?.remove(0)
        });
        run(&world, fetched).unwrap().map(|committed| committed.offset)
    };
    assert_eq!([start(&client, 0), start(&client, PARTITIONS), start(&newcomer, PARTITIONS)], [None, Some(0), None]);
}
