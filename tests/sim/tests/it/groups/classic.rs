//! The classic protocol: generations, timeouts, static members, and a coordinator that moves.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join as both, join_all};
use weirline_groups::{GroupError, Identity, Join, Joined, Phase};
use weirline_sim::World;

use super::client::{Client, REBALANCE, SESSION, at, builder, join, place, run, who, world};

/// Each is assigned its own id. The leader comes first.
fn form(world: &World, client: &Client, joins: Vec<Join>) -> Vec<Joined> {
    let joined = run(world, join_all(joins.into_iter().map(|join| client.join(join))));
    let mut joined: Vec<Joined> = joined.into_iter().map(Result::unwrap).collect();
    joined.sort_by_key(|it| it.member != it.leader);
    let own = |(who, _): &(Identity, _)| (who.member.clone(), Bytes::from(who.member.clone()));
    let synced = run(world, join_all(joined.iter().map(|it| client.sync(it, it.members.iter().map(own).collect()))));
    for (joined, synced) in joined.iter().zip(synced) {
        assert_eq!(synced.unwrap(), joined.member);
    }
    joined
}

fn static_join(instance: &str) -> Join {
    Join { who: Identity { member: String::new(), instance: Some(instance.into()) }, ..join("") }
}

/// Sends heartbeats until one is refused.
async fn stay(client: &Client, joined: &Joined) -> GroupError {
    loop {
        match client.renew(who(&joined.member), joined.generation).await {
            Ok(()) => client.cluster.sleep(SESSION / 10).await,
            Err(error) => return error,
        }
    }
}

#[test]
fn members_that_start_together_share_one_generation_even_before_any_topic_exists() {
    let world = builder(1, 3);
    let joined = form(&world, &Client::new(&world, "g"), vec![join(""); 3]);
    assert!(joined.iter().all(|it| it.generation == joined[0].generation && it.leader == joined[0].member));
    assert_eq!(Vec::from_iter(joined.iter().map(|it| it.members.len())), [3, 0, 0]);
}

#[test]
fn group_takes_the_protocol_that_all_know_and_refuses_a_member_without_it() {
    let world = world(2, 1);
    let client = Client::new(&world, "g");
    let knowing =
        |names: &[&str]| Join { protocols: names.iter().map(|&it| (it.into(), Bytes::new())).collect(), ..join("") };
    let joined = form(&world, &client, vec![knowing(&["sticky", "range"]), knowing(&["range"])]);
    assert_eq!(joined[0].protocol, "range");
    for stranger in [knowing(&["sticky"]), Join { protocol_type: "connect".into(), ..join("") }] {
        assert_eq!(run(&world, client.join(stranger)).unwrap_err(), GroupError::InconsistentProtocol);
    }
    let hasty = Join { session_timeout_ms: 10, ..join("") };
    assert_eq!(run(&world, client.join(hasty)).unwrap_err(), GroupError::InvalidSessionTimeout);
    assert_eq!(run(&world, client.renew(who(&joined[0].member), joined[0].generation)), Ok(()));
}

#[test]
fn commit_counts_only_from_a_member_of_the_generation_that_has_been_assigned() {
    let world = world(3, 1);
    let client = Client::new(&world, "g");
    let first = form(&world, &client, vec![join("")]).remove(0);
    let commit =
        |member: &str, generation, offset| run(&world, client.commit(member, generation, place("t", 0), at(offset)));
    assert_eq!(commit("", -1, 1), Err(GroupError::UnknownMember));
    assert_eq!(commit("stranger", first.generation, 1), Err(GroupError::UnknownMember));

    let Err(GroupError::MemberIdRequired(id)) = run(&world, client.join(Join { takes_id_first: true, ..join("") }))
    else {
        panic!("it is told its id first");
    };
    let newcomer = client.clone();
    let second = world.spawn(async move { newcomer.join(join(&id)).await });
    assert_eq!(run(&world, stay(&client, &first)), GroupError::RebalanceInProgress);
    assert_eq!(commit(&first.member, first.generation, 2), Ok(()), "it commits before it gives its partitions up");
    let again = run(&world, client.join(join(&first.member))).unwrap();
    assert_eq!(world.finish(second).unwrap().unwrap().generation, first.generation + 1);
    assert_eq!(commit(&first.member, again.generation, 3), Err(GroupError::RebalanceInProgress));
    run(&world, client.sync(&again, Vec::new())).unwrap();
    assert_eq!(commit(&first.member, first.generation, 4), Err(GroupError::IllegalGeneration));
    assert_eq!(run(&world, client.commits()), Ok(vec![(place("t", 0), at(2))]));
}

#[test]
fn silent_member_goes_with_its_session_and_one_that_does_not_join_with_the_rebalance_timeout() {
    let world = world(4, 1);
    let client = Client::new(&world, "g");
    let (joined, began) = (form(&world, &client, vec![join(""); 3]), world.now());
    run(&world, both(stay(&client, &joined[0]), stay(&client, &joined[1])));
    assert!((SESSION - Duration::from_millis(100)..SESSION * 2).contains(&(world.now() - began)));

    let (stubborn, member, began) = (client.clone(), joined[1].clone(), world.now());
    let fate = world.spawn(async move {
        while stay(&stubborn, &member).await == GroupError::RebalanceInProgress {
            stubborn.cluster.sleep(SESSION / 10).await;
        }
    });
    let alone = run(&world, client.join(join(&joined[0].member))).unwrap();
    assert_eq!(alone.members.len(), 1);
    assert!(world.now() - began > REBALANCE - Duration::from_secs(1), "waiting in a join must not end a session");
    world.finish(fate);
}

#[test]
fn leader_that_never_assigns_is_removed_and_a_join_cuts_a_sync_short() {
    let world = world(5, 1);
    let client = Client::new(&world, "g");
    let (one, other) = run(&world, both(client.join(join("")), client.join(join(""))));
    let mut joined = [one.unwrap(), other.unwrap()];
    joined.sort_by_key(|it| it.member != it.leader);
    let (gone, waited) = run(&world, both(stay(&client, &joined[0]), client.sync(&joined[1], Vec::new())));
    assert_eq!((gone, waited), (GroupError::UnknownMember, Err(GroupError::RebalanceInProgress)));

    let (one, other) = run(
        &world,
        both(client.join(join("")), async {
            world.sleep(Duration::from_millis(100)).await;
            client.join(join(&joined[1].member)).await
        }),
    );
    let follower = [one, other].into_iter().map(Result::unwrap).find(|it| it.member != it.leader).unwrap();
    let newcomer = client.clone();
    drop(world.spawn(async move {
        newcomer.cluster.sleep(Duration::from_millis(100)).await;
        newcomer.join(join("")).await
    }));
    let began = world.now();
    assert_eq!(run(&world, client.sync(&follower, Vec::new())), Err(GroupError::RebalanceInProgress));
    assert!(world.now() - began < SESSION);
}

#[test]
fn static_member_restarts_without_a_rebalance_and_fences_its_former_self() {
    let world = world(6, 1);
    let client = Client::new(&world, "g");
    let joined = form(&world, &client, vec![static_join("a"), static_join("b")]);
    let mut former = joined[0].member.clone();
    for can_skip_assignment in [false, true] {
        let back = run(&world, client.join(Join { can_skip_assignment, ..static_join("a") })).unwrap();
        assert_eq!((back.generation, back.skips_assignment), (joined[0].generation, can_skip_assignment));
        assert_eq!(back.leader == back.member, can_skip_assignment);
        assert_eq!(run(&world, client.sync(&back, Vec::new())).unwrap(), joined[0].member);
        let zombie = Identity { member: std::mem::replace(&mut former, back.member), instance: Some("a".into()) };
        assert_eq!(run(&world, client.renew(zombie, back.generation)), Err(GroupError::FencedInstance));
    }
    assert_eq!(run(&world, client.renew(who(&joined[1].member), joined[1].generation)), Ok(()));
    run(&world, client.leave(static_join("a").who)).unwrap();
    assert_eq!(run(&world, stay(&client, &joined[1])), GroupError::RebalanceInProgress);
}

#[test]
fn new_coordinator_keeps_the_generation_and_the_commits_and_times_absent_members_out() {
    let world = world(7, 3);
    let client = Client::new(&world, "g");
    let patient = Join { session_timeout_ms: 10_000, ..join("") };
    let joined = form(&world, &client, vec![patient]).remove(0);
    run(&world, client.commit(&joined.member, joined.generation, place("t", 1), at(5))).unwrap();
    world.node(client.coordinator.get().unwrap().node.0).crash();
    assert_eq!(run(&world, client.sync(&joined, Vec::new())).unwrap(), joined.member);
    assert_eq!(run(&world, client.commits()), Ok(vec![(place("t", 1), at(5))]));

    world.nodes().iter().for_each(|node| node.crash());
    world.nodes().iter().for_each(|node| node.start());
    world.run_for(Duration::from_secs(16));
    assert_eq!(run(&world, client.describe()).unwrap().header.phase, Phase::Empty);
    assert_eq!(run(&world, client.commits()), Ok(vec![(place("t", 1), at(5))]));
}

#[test]
fn coordinator_that_was_cut_off_confirms_no_commit_of_the_generation_that_it_knew() {
    let world = world(8, 3);
    let client = Client::new(&world, "g");
    let zombie = form(&world, &client, vec![join("")]).remove(0);
    let old = client.coordinator.take().unwrap();
    world.node(old.node.0).pause();
    let heir = run(&world, client.enter(join(""))).unwrap();
    run(&world, client.commit(&heir.member, heir.generation, place("t", 0), at(9))).unwrap();

    world.split(&[old.node.0]);
    world.node(old.node.0).resume();
    let stale = Client { retries: false, ..Client::new(&world, "g") };
    stale.coordinator.set(Some(old));
    assert!(run(&world, stale.commit(&zombie.member, zombie.generation, place("t", 0), at(1))).is_err());
    world.heal();
    world.run_for(Duration::from_secs(1));
    assert_eq!(run(&world, client.commits()), Ok(vec![(place("t", 0), at(9))]));
}

#[test]
fn group_takes_a_thousand_members_and_no_more() {
    let world = world(9, 1);
    let client = Client::new(&world, "g");
    run(&world, client.commit("", -1, place("t", 0), at(0))).unwrap();
    let answers = run(
        &world,
        client.ask(async |groups, context, group| {
            Ok(join_all((0..1001).map(|_| groups.members.join(&context, group, join("")))).await)
        }),
    );
    let (joined, refused): (Vec<_>, Vec<_>) = answers.unwrap().into_iter().partition(Result::is_ok);
    assert_eq!(Vec::from_iter(refused.into_iter().map(Result::unwrap_err)), [GroupError::TooManyMembers]);
    assert_eq!(joined.into_iter().map(|it| it.unwrap().members.len()).sum::<usize>(), 1000);
}
