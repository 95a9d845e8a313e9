//! The path of an entry from proposal to reader.

use bytes::Bytes;
use weirline_record::Offset;
use weirline_replica::{LeadershipLost, OpenError, ProposeError, ReadError};

use crate::cluster::{Cluster, GROUP, SEGMENT_BYTES, ms, partition, payload};
use crate::world::POISON;

#[test]
fn committed_entries_reach_every_replica_without_a_disk_read() {
    let mut cluster = Cluster::of(3);
    cluster.publish(30, 9000);
    cluster.assert_whole(&[1, 2, 3]);
    assert_eq!([1, 2, 3].map(|node| cluster.stats(node).disk_reads), [0; 3]);
    assert_eq!(cluster.group(2).propose(payload(0, 1), 1), Err(ProposeError::NotLeader));
}

#[test]
fn nothing_is_committed_or_readable_until_a_majority_has_synced() {
    let cluster = Cluster::of(3);
    cluster.run_for(ms(200));
    [2, 3].iter().for_each(|node| cluster.nodes[node].disk_delay.set(ms(400)));
    let leader = cluster.group(1);
    let proposal = leader.propose(payload(0, 10), 1).unwrap();
    let outcome = cluster.watch(leader.committed(proposal.index, proposal.term));
    cluster.run_for(ms(390));
    assert_eq!(*outcome.borrow(), None);
    assert_eq!([1, 2, 3].map(|node| cluster.read_all(node).len()), [0; 3]);
    cluster.run_until("it commits", |_| *outcome.borrow() == Some(Ok(())));
}

#[test]
fn sole_voter_acknowledges_only_after_its_sync() {
    let cluster = Cluster::of(1);
    cluster.nodes[&1].disk_delay.set(ms(100));
    let proposal = cluster.group(1).propose(payload(0, 10), 1).unwrap();
    assert!(cluster.run_until("it applies", |it| it.group(1).applied_index() == proposal.index) >= ms(100));
}

#[test]
fn leader_and_followers_write_at_the_same_time() {
    let [alone, replicated] = [1, 3].map(|voters| {
        let mut cluster = Cluster::of(voters);
        cluster.run_for(ms(200));
        cluster.nodes.values().for_each(|node| node.disk_delay.set(ms(100)));
        let started = cluster.executor.now();
        cluster.publish(1, 10);
        cluster.executor.now() - started
    });
    assert!(replicated < alone + ms(5), "{alone:?} {replicated:?}");
}

#[test]
fn proposals_made_together_share_their_syncs() {
    let cluster = Cluster::of(1);
    let (group, syncs) = (cluster.group(1), cluster.stats(1).syncs);
    let proposals: Vec<_> = (0..100).map(|number| group.propose(payload(number, 100), 3).unwrap()).collect();
    assert!(proposals.iter().zip(0..).all(|(proposal, number)| proposal.offset == Offset(3 * number)));
    cluster.block_on(group.committed(proposals[99].index, proposals[99].term)).unwrap();
    assert_eq!(cluster.stats(1).syncs - syncs, 1);
}

#[test]
fn payload_is_shared_with_packets_and_readers() {
    let mut cluster = Cluster::of(3);
    cluster.network.tap.replace(Some(Vec::new()));
    cluster.publish(1, 5000);
    let address = cluster.published[0].as_ptr();
    cluster.assert_whole(&[2, 3]);
    let sent = cluster.network.tap.take().unwrap();
    assert_eq!(sent.iter().flat_map(|(_, _, parts)| parts).filter(|part| part.as_ptr() == address).count(), 2);
    assert_eq!(cluster.read_all(1)[0].data.as_ptr(), address);
}

#[test]
fn read_starts_at_the_entry_that_holds_the_offset_from_cache_and_disk_alike() {
    for tail_cache_bytes in [0, 1 << 20] {
        let mut cluster = Cluster::empty(1);
        cluster.settings.tail_cache_bytes = tail_cache_bytes;
        let cluster = cluster.founded(1);
        let group = cluster.group(1);
        for (number, events) in [(0, 5), (1, 0), (2, 5), (3, 5)] {
            group.propose(payload(number, 1000), events).unwrap();
        }
        cluster.run_until("all is applied", |_| group.end_offset() == Offset(15));
        let read = |from, max_bytes| {
            let group = group.clone();
            let entries = cluster.block_on(async move { group.read(Offset(from), max_bytes).await }).unwrap();
            entries.iter().map(|entry| entry.offset.0).collect::<Vec<_>>()
        };
        assert_eq!(read(4, 1 << 20), [0, 5, 10]);
        assert_eq!(read(5, 1), [5]);
        assert_eq!(read(15, 1 << 20), [0; 0]);
    }
}

#[test]
fn tail_cache_of_all_groups_stays_within_one_budget() {
    let mut cluster = Cluster::empty(1);
    cluster.settings.tail_cache_bytes = 50_000;
    let mut cluster = cluster.founded(1);
    cluster.publish(4, 10_000);
    cluster.found(partition(1), &[1]);
    let other = cluster.nodes[&1].groups[&partition(1)].0.clone();
    cluster.run_until("it leads", |_| other.is_ready_leader());
    assert!((0..4).all(|number| other.propose(payload(number, 10_000), 1).is_ok()));
    cluster.run_until("all is applied", |_| other.end_offset() == Offset(4));
    assert!((40_000..=50_000).contains(&cluster.stats(1).cache_bytes));
    cluster.assert_whole(&[1]);
    assert!(cluster.stats(1).disk_reads > 0);
    cluster.block_on(async move { other.destroy().await });
    assert_eq!((cluster.stats(1).cache_bytes, cluster.stats(1).groups), (0, 1));
    assert!(cluster.files(1).iter().all(|(path, _)| !path.starts_with("/data/1")));
}

#[test]
fn timestamps_never_go_back_when_the_clock_or_the_leader_does() {
    let mut cluster = Cluster::of(3);
    cluster.nodes[&1].wall_offset_ms.update(|offset| offset + 60_000);
    cluster.publish(1, 10);
    cluster.nodes[&1].wall_offset_ms.update(|offset| offset - 60_000);
    cluster.publish(1, 10);
    (1..=3).for_each(|node| cluster.crash(node));
    (2..=3).for_each(|node| cluster.start(node));
    cluster.publish(1, 10);
    let leader = cluster.await_leader();
    let times: Vec<_> = cluster.read_all(leader).iter().map(|entry| entry.timestamp_ms).collect();
    assert_eq!(times, [times[0]; 3]);
    let group = cluster.group(leader);
    let found =
        cluster.block_on(async move { [group.offset_at_time(times[0]).await, group.offset_at_time(u64::MAX).await] });
    assert_eq!(found, [Ok(Offset(0)), Ok(Offset(3))]);
}

#[test]
fn restart_replays_only_what_follows_the_last_checkpoint() {
    let mut cluster = Cluster::of(1);
    cluster.publish(100, 10_000);
    cluster.run_for(ms(500));
    let state = cluster.ledger(1).state.get();
    cluster.crash(1);
    cluster.start(1);
    cluster.await_leader();
    assert_eq!(cluster.ledger(1).state.get(), state);
    assert!(cluster.ledger(1).applies.get() <= SEGMENT_BYTES / 10_000);
    cluster.assert_whole(&[1]);
}

#[test]
fn offsets_go_on_after_everything_has_expired() {
    let mut cluster = Cluster::of(1);
    cluster.publish(20, 10_000);
    let group = cluster.group(1);
    group.roll();
    cluster.run_for(ms(200));
    let changes = cluster.ledger(1).changes.get();
    let read = cluster.block_on(async move {
        group.drop_before(Offset(20)).await;
        group.read(Offset(19), 1).await
    });
    assert_eq!(read, Err(ReadError::BelowStart(Offset(20))));
    assert!(cluster.ledger(1).changes.get() > changes);
    cluster.crash(1);
    cluster.start(1);
    cluster.publish(1, 10);
    assert_eq!(cluster.read_all(1)[0].offset, Offset(20));
}

#[test]
fn compacting_log_stays_small() {
    let mut cluster = Cluster::empty(1);
    cluster.compact = true;
    let mut cluster = cluster.founded(1);
    let group = cluster.group(1);
    for number in 0..150 {
        let proposal = group.propose(payload(number, 10_000), 0).unwrap();
        cluster.block_on(group.committed(proposal.index, proposal.term)).unwrap();
    }
    cluster.run_for(ms(500));
    assert!(group.segments().len() <= 3);
    let state = cluster.ledger(1).state.get();
    cluster.crash(1);
    cluster.start(1);
    cluster.await_leader();
    assert_eq!(cluster.ledger(1).state.get(), state);
}

#[test]
fn concurrent_read_indexes_share_a_round_and_need_a_majority() {
    let mut cluster = Cluster::of(3);
    cluster.publish(3, 10);
    cluster.run_for(ms(3000));
    let ask = |node| {
        let group = cluster.group(node);
        cluster.watch(async move { group.read_index().await })
    };
    let packets = cluster.network.packets.get();
    let answers: Vec<_> = (0..50).map(|_| ask(1)).collect();
    cluster.run_until("all are answered", |_| answers.iter().all(|answer| answer.borrow().is_some()));
    assert!(answers.iter().all(|answer| *answer.borrow() == Some(Ok(cluster.group(1).applied_index()))));
    assert!(cluster.network.packets.get() - packets <= 8);

    cluster.isolate(1);
    for answer in [ask(1), ask(2)] {
        cluster.run_until("it is answered", |_| answer.borrow().is_some());
        assert_eq!(answer.take(), Some(Err(LeadershipLost)));
    }
}

#[test]
fn entry_that_the_machine_refuses_fences_the_replica() {
    let cluster = Cluster::of(1);
    let group = cluster.group(1);
    let proposal = group.propose(Bytes::from_static(POISON), 1).unwrap();
    assert_eq!(cluster.block_on(group.committed(proposal.index, proposal.term)), Err(LeadershipLost));
    assert!(group.fault().unwrap().contains("poison"));
    assert_eq!(group.end_offset(), Offset(0));
}

#[test]
fn group_opens_once_at_a_time_and_closing_fails_its_waiters() {
    let mut cluster = Cluster::of(3);
    assert!(matches!(cluster.open(1, GROUP, None), Err(OpenError::AlreadyOpen(_))));
    assert!(matches!(cluster.open(1, partition(1), Some(Vec::new())), Err(OpenError::Invalid(_))));
    cluster.isolate(1);
    let group = cluster.group(1);
    let proposal = group.propose(payload(0, 10), 1).unwrap();
    let waiter = group.committed(proposal.index, proposal.term);
    cluster.block_on(async move { group.close().await });
    assert_eq!(cluster.block_on(waiter), Err(LeadershipLost));
    assert_eq!(cluster.group(1).propose(payload(0, 10), 1), Err(ProposeError::NotLeader));
    cluster.open(1, GROUP, None).unwrap();
}
