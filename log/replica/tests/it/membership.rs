//! Working towards a goal.

use std::path::Path;

use weirline_store::{HardState, Log, Options};

use crate::cluster::{Cluster, ms};

fn aim_at(cluster: &Cluster, voters: &[u32], learners: &[u32]) {
    for node in cluster.running() {
        cluster.group(node).set_members(cluster.ids(voters), cluster.ids(learners));
    }
}

#[track_caller]
fn reach(cluster: &Cluster, voters: &[u32], learners: &[u32]) {
    aim_at(cluster, voters, learners);
    cluster.run_until("the goal is reached", |it| {
        let mut statuses = voters.iter().chain(learners).map(|&node| it.group(node).status());
        statuses.all(|status| status.voters == it.ids(voters) && status.learners == it.ids(learners))
    });
}

#[test]
fn group_grows_moves_to_other_nodes_and_shrinks_with_its_events() {
    let mut cluster = Cluster::of(1);
    cluster.publish(5, 100);
    (2..=6).for_each(|node| cluster.start(node));
    for (voters, learners) in [(&[1, 2, 3][..], &[][..]), (&[4, 5, 6], &[1]), (&[1], &[])] {
        reach(&cluster, voters, learners);
        cluster.publish(5, 100);
        cluster.assert_whole(&[voters, learners].concat());
    }
}

#[test]
fn wiped_node_replaces_its_former_self() {
    let mut cluster = Cluster::of(3);
    cluster.publish(5, 100);
    cluster.wipe(3);
    cluster.start(3);
    cluster.run_for(ms(2000));
    assert_eq!(cluster.group(3).term(), 0, "what is sent to the old incarnation is ignored");
    aim_at(&cluster, &[1, 2, 3], &[]);
    cluster.run_until("it votes", |it| {
        let voters = it.group(1).status().voters;
        assert!(voters.len() <= 3, "the dead voter goes before its successor is promoted");
        voters == it.ids(&[1, 2, 3])
    });
    cluster.run_for(ms(200));
    cluster.crash(1);
    cluster.publish(1, 100);
    cluster.assert_whole(&[2, 3]);
}

#[test]
fn survivor_of_two_voters_goes_on_with_the_third_whose_promotion_never_committed() {
    let mut cluster = Cluster::of(2);
    cluster.start(3);
    reach(&cluster, &[1, 2], &[3]);
    cluster.publish(5, 100);
    cluster.run_for(ms(200));
    let (lost, last_index) = (cluster.id(2), cluster.group(1).status().last_index);
    aim_at(&cluster, &[1, 2, 3], &[]);
    cluster.run_until("the promotion is proposed", |it| it.group(1).status().last_index > last_index);
    cluster.wipe(2);
    cluster.run_until("the leader has stepped down", |it| it.group(1).leader().is_none());
    assert_eq!(cluster.group(1).status().learners, cluster.ids(&[3]));

    let survivor = cluster.group(1);
    assert!(cluster.block_on(async move { survivor.outlive(lost).await }));
    cluster.publish(1, 100);
    cluster.assert_whole(&[1, 3]);
}

#[test]
fn voter_stays_until_its_successor_has_caught_up() {
    let mut cluster = Cluster::of(3);
    cluster.boot(4);
    aim_at(&cluster, &[1, 2, 4], &[]);
    cluster.run_for(ms(5000));
    let status = cluster.group(1).status();
    assert_eq!((status.voters, status.learners), (cluster.ids(&[1, 2, 3]), cluster.ids(&[4])));
    cluster.crash(4);
    cluster.start(4);
    reach(&cluster, &[1, 2, 4], &[]);
}

#[test]
fn live_voter_is_not_removed_while_the_majority_needs_it() {
    let mut cluster = Cluster::of(3);
    cluster.crash(2);
    cluster.run_for(ms(2000));
    aim_at(&cluster, &[1, 2], &[]);
    cluster.run_for(ms(5000));
    cluster.publish(1, 10);
    assert_eq!(cluster.group(1).status().voters.len(), 3);
    cluster.start(2);
    reach(&cluster, &[1, 2], &[]);
}

#[test]
fn removed_voter_that_runs_on_keeps_nobody_awake() {
    let cluster = Cluster::of(3);
    cluster.isolate(3);
    reach(&cluster, &[1, 2], &[]);
    cluster.heal();
    cluster.run_for(ms(3000));
    assert!(!cluster.executor.run(ms(5000), || [1, 2].iter().any(|&node| !cluster.group(node).status().asleep)));
}

#[test]
fn members_survive_a_restart_of_every_node() {
    let mut cluster = Cluster::of(3);
    cluster.start(4);
    reach(&cluster, &[2, 3, 4], &[]);
    cluster.publish(1, 10);
    cluster.assert_whole(&[2, 3, 4]);
    (1..=4).for_each(|node| cluster.stop(node));
    (3..=4).for_each(|node| cluster.start(node));
    cluster.publish(1, 10);
    cluster.assert_whole(&[3, 4]);
}

#[test]
fn replica_whose_stored_commit_index_lags_does_not_campaign_among_long_gone_members() {
    let mut cluster = Cluster::of(1);
    (2..=3).for_each(|node| cluster.start(node));
    reach(&cluster, &[1, 2, 3], &[]);
    cluster.stop(1);
    let disk = cluster.nodes[&1].disk.handle();
    cluster.block_on(async move {
        let (log, _) = Log::open(disk, Path::new("/data/0"), Options::default()).await.unwrap();
        log.set_hard_state(HardState { commit: 1, ..log.hard_state() });
        log.close().await.unwrap();
    });
    cluster.isolate(1);
    cluster.start(1);
    assert!(!cluster.executor.run(ms(5000), || cluster.group(1).leader().is_some()));
}

#[test]
fn change_does_not_rest_on_a_voter_that_died_a_moment_ago() {
    let mut cluster = Cluster::of(3);
    cluster.run_for(ms(3000));
    cluster.crash(2);
    aim_at(&cluster, &[1, 2], &[]);
    cluster.run_for(ms(5000));
    assert_eq!(cluster.group(1).status().voters.len(), 3);
    cluster.publish(1, 10);
}
