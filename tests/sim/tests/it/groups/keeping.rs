//! How long commits are kept, what deletes them, and how they show.

use std::time::Duration;

use weirline_backup::Restores;
use weirline_groups::{Committed, GroupError, GroupView, Join, Phase};
use weirline_sim::World;

use super::client::{Client, PARTITIONS, at, builder, join, place, put_topic, run, who, world};
use crate::support::{create_topic, publish};

/// How many groups and commits all replicas hold.
fn stored(world: &World) -> (usize, usize) {
    let brokers =
        world.nodes().into_iter().flat_map(|node| (0..node.cores()).filter_map(move |core| node.broker(core)));
    let replicas = brokers.flat_map(|broker| broker.inspect().cursor_groups().replicas());
    let commits: Vec<_> =
        replicas.flat_map(|it| Vec::from_iter(it.state().groups.all().map(|it| it.1.commits.len()))).collect();
    (commits.len(), commits.iter().sum())
}

fn views(world: &World, client: &Client, topic: &'static str) -> Vec<GroupView> {
    run(world, client.ask(async move |groups, context, _| Ok(groups.lags.of_topic(&context, topic).await?))).unwrap()
}

#[test]
fn group_shows_with_its_lag_in_the_list_and_once_in_the_metrics() {
    let world = builder(1, 3);
    create_topic(&world, "t");
    for id in 0..5 {
        publish(&world, 1, "t", &id.to_string()).unwrap();
    }
    let client = Client::new(&world, "a \"g\"");
    let joined = run(&world, client.enter(join(""))).unwrap();
    assert_eq!(Vec::from_iter(views(&world, &client, "t").iter().map(|it| (it.members, it.lag))), [(1, None)]);
    for (offset, lag) in [(9, 0), (2, 3)] {
        run(&world, client.commit(&joined.member, joined.generation, place("t", 0), at(offset))).unwrap();
        assert_eq!(views(&world, &client, "t")[0].lag, Some(lag));
    }
    let scrape = |node| world.call(node, 0, async |broker, context| broker.metrics().scrape(&context).await).unwrap();
    let text: String = (1..=3).map(scrape).collect();
    assert_eq!(
        Vec::from_iter(text.lines().filter(|line| line.starts_with("weirline_group_"))),
        [
            r#"weirline_group_lag_events{tenant="default",topic="t",group="a \"g\""} 3"#,
            r#"weirline_group_members{tenant="default",group="a \"g\""} 1"#
        ]
    );
}

#[test]
fn group_does_not_hold_back_retention() {
    let world = builder(2, 1);
    let request = serde_json::from_value(serde_json::json!({"partitions": 1, "retention_ms": 1000})).unwrap();
    world.call(1, 0, async |broker, context| broker.topics().put(&context, "t", request).await).unwrap();
    let client = Client::new(&world, "g");
    run(&world, client.commit("", -1, place("t", 0), at(0))).unwrap();
    publish(&world, 1, "t", "old").unwrap();
    assert_eq!(views(&world, &client, "t")[0].lag, Some(1));
    world.run_for(Duration::from_secs(15));
    assert_eq!(views(&world, &client, "t")[0].lag, Some(0));
}

#[test]
fn commits_go_with_their_topic_and_a_group_only_while_it_is_empty() {
    let world = world(3, 1);
    put_topic(&world, "u");
    let client = Client::new(&world, "g");
    let joined = run(&world, client.enter(Join { session_timeout_ms: 60_000, ..join("") })).unwrap();
    let commit = |place, committed| run(&world, client.commit(&joined.member, joined.generation, place, committed));
    for place in [place("t", 0), place("u", 0), place("u", 1)] {
        commit(place, at(1)).unwrap();
    }
    assert_eq!(commit(place("t", PARTITIONS), at(1)), Err(GroupError::UnknownPartition));
    assert_eq!(
        commit(place("t", 1), Committed { metadata: "x".repeat(4097), ..at(1) }),
        Err(GroupError::MetadataTooLarge)
    );
    let deleted = client.ask(async |groups, context, group| {
        groups.offsets.delete(&context, group, &[place("t", 0), place("u", 0)]).await
    });
    assert_eq!(run(&world, deleted), Ok(vec![Err(GroupError::Subscribed), Ok(())]));
    assert_eq!(stored(&world), (1, 2));

    world.call(1, 0, async |broker, context| broker.topics().delete(&context, "u").await).unwrap();
    put_topic(&world, "u");
    assert_eq!(run(&world, client.commits()), Ok(vec![(place("t", 0), at(1))]));
    world.wait_for("the topic's commits to be forgotten", || stored(&world) == (1, 1));
    assert_eq!(run(&world, client.delete()), Err(GroupError::NotEmpty));
    run(&world, client.leave(who(&joined.member))).unwrap();
    assert_eq!((run(&world, client.delete()), run(&world, client.delete())), (Ok(()), Err(GroupError::NotFound)));
    run(&world, client.commit("", -1, place("t", 2), at(2))).unwrap();
    assert_eq!(run(&world, client.commits()), Ok(vec![(place("t", 2), at(2))]));
    world.wait_for("the first group to be forgotten", || stored(&world) == (1, 1));
}

#[test]
fn empty_group_expires_by_the_time_that_the_cluster_has_run() {
    let world = world(4, 1);
    let [empty, occupied] = ["empty", "occupied"].map(|name| Client::new(&world, name));
    for client in [&empty, &occupied] {
        run(&world, client.commit("", -1, place("t", 0), at(1))).unwrap();
    }
    run(&world, occupied.enter(Join { session_timeout_ms: 1_800_000, ..join("") })).unwrap();
    world.stop(1);
    world.run_for(Duration::from_secs(3600));
    world.restart(1);
    world.node(1).step_wall_clock(3_600_000);
    world.run_for(Duration::from_secs(38));
    assert_eq!(stored(&world), (2, 2));
    world.wait_for("the empty group to expire", || stored(&world) == (1, 1));
    assert_eq!(run(&world, empty.describe()), Err(GroupError::NotFound));
    assert_eq!(run(&world, occupied.commits()).unwrap().len(), 1);
}

#[test]
fn restore_brings_the_commits_and_neither_the_members_nor_the_leader_epochs() {
    let old = world(5, 1);
    let client = Client::new(&old, "g");
    let joined = run(&old, client.enter(join(""))).unwrap();
    run(&old, client.commit(&joined.member, joined.generation, place("t", 3), at(0))).unwrap();
    let backups = old.node(1).services(0).unwrap().backups;
    let snapshot = old.call(1, 0, async move |_, context| backups.snapshot(&context, None).await.unwrap());
    drop((client, old));

    let new = builder(6, 3);
    let early = Client::new(&new, "early");
    run(&new, early.enter(join(""))).unwrap();
    new.call(1, 0, async move |broker, context| {
        Restores::new(&broker).begin(&context, snapshot.clone()).await.unwrap();
        Restores::new(&broker).finish(&context, snapshot).await.unwrap();
    });
    // What a restore holds does not expire either.
    new.run_for(Duration::from_secs(60));
    let client = Client::new(&new, "g");
    assert_eq!(run(&new, client.commits()), Ok(vec![(place("t", 3), Committed { leader_epoch: None, ..at(0) })]));
    assert_eq!(run(&new, client.describe()).unwrap().header.phase, Phase::Empty);
    assert_eq!(run(&new, client.renew(who(&joined.member), joined.generation)), Err(GroupError::UnknownMember));
    assert_eq!(run(&new, early.describe()), Err(GroupError::NotFound));
    assert!(run(&new, client.enter(join(""))).unwrap().generation > joined.generation);
}
