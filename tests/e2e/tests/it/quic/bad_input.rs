use futures_util::FutureExt;
use weirline_record::{BatchBuilder, ProducerId};
use weirline_wire::{Attach, ClientFrame, Code, Header, ServerFrame};

use super::raw::*;
use super::*;

fn batch(events: &[Event], producer: u64, sequence: u64) -> Vec<u8> {
    let mut batch = BatchBuilder::new();
    events.iter().for_each(|event| batch.push(event.view()));
    batch.finish(ProducerId(producer), sequence).bytes().to_vec()
}

fn header(kind: u8, length: usize) -> Vec<u8> {
    Header { kind, length }.encode().to_vec()
}

#[test]
fn a_bad_frame_ends_its_own_connection_with_the_cause_and_no_other() {
    run(async {
        let node = Node::start();
        let producer = producer(&prepare_plain(&node, 1).await).await;
        publish(&producer, 0..1).await;
        let credit = encode(&ClientFrame::Credit { events: 1, bytes: 1 });
        for (bytes, code, cause) in [
            (vec![2, 1, 0, 0, 0, 0, 0, 0], Code::UnsupportedVersion, "version 2"),
            (credit.clone(), Code::BadFrame, "must start with a hello"),
            (header(ClientFrame::HELLO, 1 << 20), Code::TooLarge, "a hello"),
            ([header(ClientFrame::HELLO, 3), vec![1, 0, 255]].concat(), Code::BadFrame, "UTF-8"),
        ] {
            Raw::connect(&node).await.refused_after(&bytes, code, cause).await;
        }
        for (bytes, code, cause) in [
            (header(99, 0), Code::BadFrame, "kind 99"),
            (vec![1, 3, 1, 0, 0, 0, 0, 0], Code::BadFrame, "reserved"),
            (hello(), Code::BadFrame, "out of place"),
            (credit, Code::BadFrame, "out of place"),
            ([header(ClientFrame::PUBLISH, 2), vec![1, 1]].concat(), Code::BadFrame, "ends inside"),
            (header(ClientFrame::PUBLISH, u32::MAX as usize), Code::TooLarge, "limits.batch_bytes"),
            (header(ClientFrame::LOOKUP, 1 << 20), Code::TooLarge, "131072"),
        ] {
            Raw::greeted(&node).await.0.refused_after(&bytes, code, cause).await;
        }
        publish(&producer, 1..2).await;
        assert_eq!(stored_events(&node), 2);
    });
}

#[test]
fn a_bad_batch_or_consumer_stream_fails_alone() {
    run(async {
        let node = Node::builder().settings("[limits]\nevent_bytes = 2000").start();
        prepare_plain(&node, 1).await;
        let (mut raw, topic) = Raw::greeted(&node).await;
        let good = batch(&[numbered(0, 10)], 9, 0);
        let damaged = [&good[..good.len() - 1], &[255]].concat();
        let without_id = [&[20, 0, 0, 0, 1, 0, 0, 0, 20][..], &[0; 11]].concat();
        let invalid = weirline_record::Events::trusted(without_id.into(), 1).into_iter();
        let invalid = Vec::from_iter([numbered(0, 1)].into_iter().chain(invalid));
        for (partition, batch, code, cause) in [
            (0, damaged, Code::InvalidEvent, "checksum"),
            (0, [&[3], &good[1..]].concat(), Code::InvalidEvent, "version 3"),
            (0, batch(&invalid, 0, 0), Code::InvalidEvent, "event 1"),
            (0, batch(&[numbered(0, 2000)], 0, 0), Code::TooLarge, "limits.event_bytes"),
            (0, batch(&[numbered(0, 1)], 9, 5), Code::UnknownProducer, "producer"),
            (1, good.clone(), Code::InvalidRequest, "no partition 1"),
        ] {
            assert_eq!(raw.refused(&publish_frame(topic, partition, batch), code, cause).await, 7);
        }
        Raw::open(&raw.connection).await.refused(&hello(), Code::BadFrame, "must start with an attach").await;
        let mut consumer = Raw::open(&raw.connection).await;
        let attach = Attach {
            topic: "t".into(),
            subscription: "s".into(),
            subscriber: None,
            reach: weirline_wire::Reach::OneNode,
            reads: Default::default(),
        };
        assert_eq!(consumer.ask(&encode(&ClientFrame::Attach(attach))).await, ServerFrame::Attached { shared: true });
        consumer.refused(&header(ClientFrame::PUBLISH, 1 << 20), Code::TooLarge, "131072").await;

        let stored = raw.ask(&publish_frame(topic, 0, good.clone())).await;
        assert!(matches!(stored, ServerFrame::Published { request: 7, .. }), "{stored:?}");
        assert_eq!((raw.ask(&publish_frame(topic, 0, good)).await, stored_events(&node)), (stored, 1));
    });
}

#[test]
fn a_stalled_sender_gives_the_publish_memory_back() {
    run(async {
        let node = Node::builder()
            .settings("[storage]\npublish_memory_bytes = 1000000\n[quic]\nbody_timeout_ms = 1000")
            .start();
        let producer = producer(&prepare_plain(&node, 1).await).await;
        let (stalled, _) = Raw::greeted(&node).await;
        stalled.refused_after(&header(ClientFrame::PUBLISH, 1_000_000), Code::TooSlow, "quic.body_timeout_ms").await;
        publish(&producer, 0..1).await;
    });
}

#[test]
fn a_sender_that_reads_no_answers_holds_up_nobody_else() {
    run(async {
        let node = Node::builder().settings("[storage]\npublish_memory_bytes = 10000").start();
        let producer = producer(&prepare_plain(&node, 1).await).await;
        let (mut deaf, topic) = Raw::greeted(&node).await;
        // The refusals are longer than these frames, and soon fill the client's stream window.
        let frames = publish_frame(topic, 0, vec![1]).repeat(1000);
        let mut written = 0;
        while tokio::time::timeout(std::time::Duration::from_secs(2), deaf.send.write_all(&frames)).await.is_ok() {
            written += frames.len();
            assert!(written < 8 << 20, "the server reads on, although its answers pile up");
        }
        publish(&producer, 0..1).await;
    });
}

#[test]
fn connections_are_limited_before_and_after_their_hello() {
    run(async {
        let node = Node::builder().settings("[quic]\nhandshakes = 2\nconnections = 1\nhello_timeout_ms = 4000").start();
        node.put(TOPIC, json!({ "partitions": 1 })).expect(201);
        let _only = Raw::greeted(&node).await;
        let mute = [Raw::handshake(&node).await.unwrap(), Raw::handshake(&node).await.unwrap()];
        assert!(Raw::handshake(&node).await.unwrap_err().to_string().contains("refused"));
        let _first_stream = mute[0].open_bi().await.unwrap();
        assert!(mute[0].open_bi().now_or_never().is_none() && mute[0].open_uni().now_or_never().is_none());
        for connection in &mute {
            assert_closed(connection, Code::TooSlow).await;
        }
        Raw::connect(&node).await.refused_after(&hello(), Code::Unavailable, "quic.connections").await;
    });
}
