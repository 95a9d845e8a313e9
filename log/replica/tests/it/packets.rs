//! Bad input from the network.

use bytes::Bytes;
use weirline_record::{Address, CoreId, NodeId};
use weirline_replica::{Packet, PacketError};

use crate::cluster::{Cluster, ms};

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
    if let Ok(packet) = Packet::decode(bytes.into()) {
        cluster.nodes[&to].hub.as_ref().unwrap().receive(Address { node: NodeId(from), core: CoreId(0) }, packet);
    }
}

#[test]
fn packets_survive_encoding_and_no_prefix_or_extension_of_one_decodes() {
    for (_, _, bytes) in traffic().1 {
        assert_eq!(Packet::decode(bytes.clone().into()).unwrap().encode().concat(), bytes);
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
fn garbled_packets_never_cause_a_panic() {
    for seed in 0..40 {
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
            decoded += usize::from(Packet::decode(bytes.clone().into()).is_ok());
            deliver(&cluster, from, to, bytes);
            cluster.run_for(ms(random.u64(..10)));
        }
        assert!(decoded > 30);
    }
}
