//! Compressed blocks, from a producer to each kind of reader.

use weirline_client::Compression;
use weirline_record::{Batch, BatchBuilder, Compressor, KafkaBatchBuilder, KafkaFields, ProducerId};
use weirline_wire::{Attach, ClientFrame, Code, Reach, Reads, ServerFrame};

use super::raw::*;
use super::*;

fn batch(numbers: std::ops::Range<u64>, data_bytes: usize) -> Batch {
    let mut batch = BatchBuilder::new().compressed(&Compressor::new(Compression::Lz4));
    numbers.for_each(|number| batch.push(numbered(number, data_bytes).view()));
    batch.finish(ProducerId(0), 0)
}

/// Its one block names the wrong codec, under checksums that are right.
fn unreadable(numbers: std::ops::Range<u64>) -> Vec<u8> {
    let mut bytes = batch(numbers, 500).bytes().to_vec();
    bytes[Batch::HEADER_BYTES + 10] = Compression::Zstd as u8;
    for at in [Batch::HEADER_BYTES, 4] {
        let checksum = crc32fast::hash(&bytes[at + 4..]);
        bytes[at..at + 4].copy_from_slice(&checksum.to_le_bytes());
    }
    bytes
}

async fn store(node: &Node, batches: impl IntoIterator<Item = Vec<u8>>) {
    let (mut raw, topic) = Raw::greeted(node).await;
    for batch in batches {
        let answer = raw.ask(&publish_frame(topic, 0, batch)).await;
        assert!(matches!(answer, ServerFrame::Published { .. }), "{answer:?}");
    }
}

/// What a new subscription sends first to a client that reads so.
async fn first_frame(node: &Node, name: &str, settings: Value, reads: Reads) -> ServerFrame {
    node.put(&format!("{TOPIC}/subscriptions/{name}"), settings).expect(201);
    let (first, _) = Raw::greeted(node).await;
    let mut raw = Raw::open(&first.connection).await;
    let attach =
        Attach { topic: "t".into(), subscription: name.into(), subscriber: None, reach: Reach::OneNode, reads };
    assert!(matches!(raw.ask(&encode(&ClientFrame::Attach(attach))).await, ServerFrame::Attached { .. }));
    raw.ask(&encode(&ClientFrame::Credit { events: 100, bytes: 1 << 20 })).await
}

#[test]
fn compressed_events_are_stored_small_and_come_back_as_they_were_sent() {
    run(async {
        let node = Node::start();
        let client = prepare(&node, json!({"partitions": 1, "dedup_window_ms": 600_000}), json!({})).await;
        let events = Vec::from_iter((0..600).map(|number| numbered(number, 2_000)));
        for (compression, sent) in [(Compression::Lz4, 0..300), (Compression::Zstd, 290..600)] {
            let options = ProducerOptions { compression, deadline: DEADLINE, ..Default::default() };
            let producer = client.producer("t", options).await.unwrap();
            let receipts = producer.send_all(events[sent.clone()].iter().map(Event::view)).await.unwrap();
            receipts.wait().await.unwrap();
            let positions = receipts.map(|receipt| receipt.try_result().unwrap().unwrap());
            let expected = sent.clone().map(|number| (number, sent.start > 0 && number < 300));
            assert!(positions.map(|position| (position.offset.0 as usize, position.duplicate)).eq(expected));
        }
        let stored_bytes = node.get(TOPIC).expect(200)["partition_states"][0]["stored_bytes"].as_u64().unwrap();
        assert!(stored_bytes < 600 * 2_000 / 4, "{stored_bytes} bytes are stored");
        let deliveries = take_and_ack(&mut consumer(&client, ConsumerOptions::default()).await, 600).await;
        assert!(deliveries.into_iter().map(Delivery::into_raw).eq(events));
    });
}

#[test]
fn a_client_is_sent_the_producers_block_only_if_it_reads_blocks_and_may_have_all_of_it() {
    run(async {
        let node = Node::start();
        prepare_plain(&node, 1).await;
        let sent = batch(0..1, 2_000);
        store(&node, [sent.bytes().to_vec(), batch(1..4, 2_000).bytes().to_vec()]).await;
        let (all, blocks) = (json!({"start": "earliest"}), Reads { batch_version: 2, least_credit: 1 });
        match first_frame(&node, "new", all.clone(), blocks).await {
            ServerFrame::Block { block, .. } => assert_eq!(block, sent.bytes()[Batch::HEADER_BYTES..]),
            other => panic!("{other:?} is no block"),
        }
        let one = json!({"start": "earliest", "filters": [{"exact": {"id": "2"}}]});
        for (name, settings, reads, number) in [("old", all, Reads::default(), 0), ("choosy", one, blocks, 2)] {
            match first_frame(&node, name, settings, reads).await {
                ServerFrame::Run { events, .. } => assert_eq!(events, numbered(number, 2_000).into()),
                other => panic!("{other:?} is no run"),
            }
        }
    });
}

#[test]
fn a_block_that_cannot_be_opened_is_dead_lettered_and_skipped_and_its_neighbours_arrive() {
    run(async {
        let node = Node::start();
        let client = prepare_plain(&node, 1).await;
        let pulled = format!("{TOPIC}/subscriptions/pulled");
        node.put(&pulled, json!({})).expect(201);
        let old = batch(3..4, 500).to_version_1().unwrap();
        store(&node, [batch(0..1, 500).bytes().to_vec(), unreadable(1..3), old.bytes().to_vec()]).await;

        let mut consumer = consumer(&client, ConsumerOptions::default()).await;
        assert_eq!(Vec::from_iter(take_and_ack(&mut consumer, 2).await.iter().map(number_of)), [0, 3]);
        let answer = node.post(&format!("{pulled}/pull"), json!({"max": 2, "wait_ms": 10_000})).expect(200);
        assert_eq!([&answer["deliveries"][0]["offset"], &answer["deliveries"][1]["offset"]], [0, 3]);
        for subscription in [SUBSCRIPTION, &pulled] {
            let letters = weirline_e2e::wait_for("both letters", || {
                let letters = node.get(&format!("{subscription}/dead-letters")).expect(200)["dead_letters"].take();
                letters.get(1).is_some().then_some(letters)
            });
            assert!(letters[1]["reason"].as_str().unwrap().contains("compressed with zstd"), "{letters}");
            assert_eq!((&letters[1]["event"]["id"], letters[1]["event"].get("data_base64")), (&json!("2"), None));
        }

        let page = node.get(&format!("{TOPIC}/partitions/0/events")).expect(200);
        assert_eq!(
            [&page["events"][1]["offset"], &page["unreadable"][0]["from"], &page["unreadable"][0]["to"]],
            [3, 1, 3]
        );
    });
}

#[test]
fn limits_hold_against_compressed_batches_and_leave_room_for_the_largest_event() {
    run(async {
        let node = Node::builder().settings("[limits]\nevent_bytes = 4000\nbatch_bytes = 4032").start();
        let producer = producer(&prepare_plain(&node, 1).await).await;
        let (mut raw, topic) = Raw::greeted(&node).await;
        let mut records = KafkaBatchBuilder::with_capacity(0, &Limits::default());
        records.push_event(numbered(0, 1).view(), KafkaFields { timestamp_ms: 0, key: None, headers: &[] }).unwrap();
        for (batch, code, cause) in [
            (batch(0..10, 1_000), Code::TooLarge, "limits.batch_bytes"),
            (records.finish(ProducerId(0), 0), Code::InvalidEvent, "Kafka"),
        ] {
            raw.refused(&publish_frame(topic, 0, batch.into_bytes()), code, cause).await;
        }
        let mut noise = vec![0; 4_000 - numbered(0, 0).bytes().len()];
        fastrand::fill(&mut noise);
        let largest = numbered(0, noise.len());
        producer.send_raw(largest.view().with_data(&noise).unwrap()).await.unwrap().await.unwrap();
    });
}

#[test]
fn events_that_are_sent_together_each_have_their_own_result() {
    run(async {
        let node = Node::start();
        let topic = json!({"partitions": 1, "required_attributes": ["partitionkey"]});
        let producer = producer(&prepare(&node, topic, json!({})).await).await;
        let keyless = EventBuilder::new("x", "/tests", "test.happened").build(&Limits::default()).unwrap();
        let events = [numbered(0, 1_000), keyless, numbered(1, 1_000)];
        let receipts = producer.send_all(events.iter().map(Event::view)).await.unwrap();
        assert_eq!(receipts.wait().await.unwrap_err().cause().code(), Some(Code::InvalidEvent));
        let offsets = receipts.map(|receipt| receipt.try_result().unwrap().ok().map(|position| position.offset.0));
        assert_eq!(Vec::from_iter(offsets), [Some(0), None, Some(1)]);
    });
}
