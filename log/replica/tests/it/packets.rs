//! Bad input from the network.

use std::collections::BTreeSet;

use bytes::Bytes;
use weirline_record::{Address, CoreId, NodeId};
use weirline_replica::{Packet, PacketError};

use crate::cluster::{Cluster, GROUP, ms, payload};

/// Every packet of a founding, some entries, a hand-over and a sleep: sender, receiver and bytes.
fn traffic() -> (Cluster, Vec<(u32, u32, Vec<u8>)>) {
    let cluster = Cluster::empty(1);
    cluster.network.tap.replace(Some(Vec::new()));
    let mut cluster = cluster.founded(3);
    cluster.publish(3, 10);
    cluster.run_for(ms(200));
    cluster.group(1).transfer_leader(cluster.id(2));
    cluster.run_for(ms(1300));
    let packets = cluster.network.tap.take().unwrap();
    (cluster, packets.into_iter().map(|(from, to, parts)| (from, to, parts.concat())).collect())
}

fn deliver(cluster: &Cluster, from: u32, to: u32, bytes: Vec<u8>) {
    if let Ok(packet) = Packet::decode(&bytes[..]) {
        cluster.nodes[&to].manager.as_ref().unwrap().receive(Address { node: NodeId(from), core: CoreId(0) }, packet);
    }
}

#[test]
fn packets_survive_encoding_and_no_prefix_or_extension_of_one_decodes() {
    for (_, _, bytes) in traffic().1 {
        assert_eq!(Packet::decode(&bytes[..]).unwrap().encode().concat(), bytes);
        let longer = Bytes::from([&bytes[..], &[0]].concat());
        for length in (0..bytes.len()).chain([longer.len()]) {
            assert_eq!(Packet::decode(longer.slice(..length)).unwrap_err(), PacketError::Malformed);
        }
    }
}

#[test]
fn newer_packet_version_is_named() {
    assert_eq!(Packet::decode(Bytes::from_static(&[9, 0, 0, 0, 0])).unwrap_err(), PacketError::Version(9));
}

#[test]
fn replayed_and_misdelivered_packets_change_nothing() {
    let (mut cluster, packets) = traffic();
    let term = cluster.group(2).term();
    for (from, _, bytes) in packets.iter().rev() {
        (1..=3).for_each(|to| deliver(&cluster, *from, to, bytes.clone()));
        cluster.run_for(ms(1));
    }
    cluster.publish(1, 10);
    cluster.assert_whole(&[1, 2, 3]);
    assert_eq!(cluster.group(2).term(), term);
    assert!(cluster.stats(1).messages_dropped > 0);
}

#[test]
fn no_follower_stores_an_entry_that_has_changed_since_it_was_summed_and_its_leader_gives_way() {
    let mut cluster = Cluster::of(3);
    cluster.publish(1, 10);
    cluster.assert_whole(&[1, 2, 3]);
    let (leader, data) = (cluster.await_leader(), payload(1, 10));
    let others = Vec::from_iter((1..=3).filter(|&node| node != leader));
    cluster.group(leader).propose_summed(data.clone(), 1, crc32fast::hash(&data) ^ 1).unwrap();
    cluster.run_until("the leader is fenced", |cluster| cluster.group(leader).fault().is_some());
    assert!(cluster.group(leader).fault().unwrap().contains("changed in memory"));
    assert_eq!(Vec::from_iter(others.iter().map(|&node| cluster.group(node).next_offset().0)), [1, 1]);
    cluster.await_leader();
    cluster.publish(1, 10);
    cluster.assert_whole(&others);
}

#[test]
fn garbled_packets_never_cause_a_panic() {
    for seed in 0..20 {
        let (cluster, packets) = traffic();
        // A garbled packet can still be a well-formed lie, so the machines' own checks are off.
        (1..=3).for_each(|node| cluster.ledger(node).checks.set(false));
        let mut random = fastrand::Rng::with_seed(seed);
        let mut decoded = 0;
        for _ in 0..300 {
            let (from, to, mut bytes) = random.choice(&packets).unwrap().clone();
            for _ in 0..random.usize(1..4) {
                let position = random.usize(5..bytes.len());
                bytes[position] = if random.bool() { random.u8(..12) } else { random.u8(..) };
            }
            decoded += usize::from(Packet::decode(&bytes[..]).is_ok());
            deliver(&cluster, from, to, bytes);
            cluster.run_for(ms(random.u64(..10)));
        }
        assert!(decoded > 30);
    }
}

const APPEND: u64 = 0;
const APPENDED: u64 = 1;
const VOTE_REPLY: u64 = 6;
const TAKE_OVER: u64 = 7;
/// How many numbers follow each kind of message.
const FIELDS: [usize; 19] = [4, 3, 5, 4, 6, 6, 5, 1, 4, 0, 1, 4, 3, 1, 3, 2, 2, 2, 3];

/// Delivers a message written out by hand. An entry is its index, term, kind and offset, and has one event.
fn forge(cluster: &Cluster, from: u32, to: u32, body: &[u64], entries: &[[u64; 4]]) -> bool {
    let (no_ping, messages) = (0, 1);
    let mut numbers = vec![no_ping, messages, GROUP.topic.0, GROUP.partition.0.into(), from.into(), 1, to.into(), 1];
    numbers.extend(body);
    numbers.push(entries.len() as u64);
    entries.iter().for_each(|entry| numbers.extend(entry.iter().chain(&[1, 0, 0, 0])));
    numbers.push(0);
    let header = numbers.iter().fold(Vec::new(), |header, number| postcard::to_extend(number, header).unwrap());
    let bytes = [&[1][..], &(header.len() as u32).to_le_bytes(), &header].concat();
    let decodes = Packet::decode(&bytes[..]).is_ok();
    deliver(cluster, from, to, bytes);
    decodes
}

#[test]
fn messages_that_no_replica_could_have_sent_are_dropped() {
    let mut cluster = Cluster::of(3);
    cluster.publish(1, 10);
    cluster.run_for(ms(200));
    let (term, last) = (cluster.group(1).term(), cluster.group(1).status().last_index);
    let append = [APPEND, term, term, last, last];
    for entry in [[last + 2, term, 0, 1], [last + 1, term + 1, 0, 1], [last + 1, term, 2, 1], [last + 1, term, 0, 9]] {
        assert!(forge(&cluster, 1, 2, &append, &[entry]));
    }
    assert!(forge(&cluster, 1, 2, &[APPEND, term, 0, last + 9, last + 9], &[]));
    assert!(forge(&cluster, 1, 2, &[APPEND, u64::MAX, term, last, last], &[]));
    for follower in [2, 3] {
        assert!(forge(&cluster, follower, 1, &[APPENDED, term, last + 1, last], &[]));
    }
    assert_eq!((cluster.group(2).status().last_index, cluster.group(2).term()), (last, term));

    cluster.isolate(1);
    let proposal = cluster.group(1).propose(payload(9, 10), 1).unwrap();
    assert!(cluster.block_on(cluster.group(1).committed(proposal.index, term)).is_err());
    cluster.heal();
    cluster.assert_whole(&[2]);
}

#[test]
fn vote_that_comes_before_its_request_makes_no_leader() {
    let cluster = Cluster::of(3);
    cluster.run_for(ms(200));
    let term = cluster.group(1).term();
    cluster.nodes[&2].disk_delay.set(ms(300));
    cluster.group(1).propose(payload(0, 10), 1).unwrap();
    cluster.run_for(ms(20));
    assert!(forge(&cluster, 1, 2, &[TAKE_OVER, term], &[]));
    assert!(forge(&cluster, 3, 2, &[VOTE_REPLY, term + 1, 0, 1, 0, 0], &[]));
    assert_eq!((cluster.group(2).term(), cluster.group(2).leader()), (term + 1, None));
}

#[test]
fn random_messages_of_every_kind_never_cause_a_panic() {
    let mut kinds = BTreeSet::new();
    for seed in 0..25 {
        let mut cluster = Cluster::empty(seed).founded(3);
        cluster.publish(2, 10);
        (1..=3).for_each(|node| cluster.ledger(node).checks.set(false));
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..500 {
            let (from, to, kind) = (random.u32(1..=4), random.u32(1..=3), random.usize(..FIELDS.len()));
            let (term, last) = (cluster.group(to).term(), cluster.group(to).status().last_index);
            let mut number = || random.choice([0, 0, 1, 1, 2, term, term, term + 1, last, last + 1, u64::MAX]).unwrap();
            let body: Vec<_> = [kind as u64].into_iter().chain((0..FIELDS[kind]).map(|_| number())).collect();
            let entry = [number(), number(), 0, number()];
            if forge(&cluster, from, to, &body, &[entry][..random.usize(..2)]) {
                kinds.insert(kind);
            }
            cluster.run_for(ms(random.u64(..3)));
        }
    }
    assert_eq!(kinds.len(), FIELDS.len());
}
