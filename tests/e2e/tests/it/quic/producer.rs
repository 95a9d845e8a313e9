use std::time::Duration;

use weirline_client::cloudevents::{EventBuilder as _, EventBuilderV10};
use weirline_client::{Code, Error, PublishError};
use weirline_record::{BatchBuilder, ProducerId, partition_for_key};

use super::*;

#[test]
fn events_come_back_unchanged_and_in_order_from_two_cores() {
    run(async {
        let node = Node::builder().cores(2).start();
        let client = prepare_plain(&node, 4).await;
        let producer = producer(&client).await;
        let size = |number| if number % 1000 == 7 { 1_000_000 } else { number as usize % 300 };
        let mut receipts = Vec::new();
        for number in 0..3000 {
            receipts.push(producer.send_raw(numbered(number, size(number)).view()).await.unwrap());
        }
        producer.close().await.unwrap();
        assert_eq!(producer.send_raw(numbered(0, 0).view()).await.unwrap_err(), PublishError::Rejected(Error::Closed));

        let deliveries = take_and_ack(&mut consumer(&client, Default::default()).await, 3000).await;
        assert_keys_in_order(&deliveries);
        for delivery in deliveries {
            let number = number_of(&delivery);
            let position = receipts[number as usize].try_result().unwrap().unwrap();
            assert_eq!((position.partition, position.offset), (delivery.partition(), delivery.offset()));
            assert_eq!(position.partition, partition_for_key(delivery.raw().partition_key().unwrap(), 4));
            assert_eq!(delivery.into_raw(), numbered(number, size(number)));
        }
    });
}

#[test]
fn a_batch_is_spread_by_key_and_its_receipts_come_in_its_order() {
    run(async {
        let node = Node::start();
        let client = prepare_plain(&node, 4).await;
        let mut batch = BatchBuilder::new();
        (0..40).for_each(|number| batch.push(numbered(number, 10).view()));
        let producer = producer(&client).await;
        let receipts = producer.send_batch(&batch.finish(ProducerId(0), 0)).await.unwrap();
        producer.flush().await.unwrap();
        for delivery in take(&mut consumer(&client, Default::default()).await, 40).await {
            let position = receipts[number_of(&delivery) as usize].try_result().unwrap().unwrap();
            assert_eq!((position.partition, position.offset), (delivery.partition(), delivery.offset()));
            assert_eq!(position.partition, partition_for_key(delivery.raw().partition_key().unwrap(), 4));
        }
    });
}

#[test]
fn a_cloudevents_sdk_event_is_the_same_over_http_and_in_the_sdk() {
    run(async {
        let node = Node::start();
        let client = prepare_plain(&node, 1).await;
        let event = EventBuilderV10::new().id("1").source("/s").ty("t").time("2024-01-02T03:04:05Z").extension("n", 7);
        let event = event.data("application/json", json!({ "a": [1, "é"] })).build().unwrap();
        producer(&client).await.publish(&event).await.unwrap();
        let browsed = node.get(&format!("{TOPIC}/partitions/0/events?offset=0")).expect(200);
        assert_eq!(browsed["events"][0]["event"], serde_json::to_value(&event).unwrap());
        assert_eq!(take(&mut consumer(&client, Default::default()).await, 1).await[0].event().unwrap(), event);
    });
}

#[test]
fn a_keyless_duplicate_meets_its_original_whichever_way_that_came() {
    run(async {
        let node = Node::start();
        let client = prepare(&node, json!({ "partitions": 4, "dedup_window_ms": 600_000 }), json!({})).await;
        let event = |id: u32| json!({ "specversion": "1.0", "id": id.to_string(), "source": "/s", "type": "t" });
        let first = node.publish("t", &Vec::from_iter((0..10).map(event)));
        let producer = producer(&client).await;
        let mut receipts = Vec::new();
        for id in 0..20 {
            receipts.push(producer.send(&serde_json::from_value(event(id)).unwrap()).await.unwrap());
        }
        for (id, receipt) in receipts.into_iter().enumerate() {
            let position = receipt.await.unwrap();
            assert_eq!(position.duplicate, id < 10);
            if let Some(first) = first.get(id) {
                assert_eq!(json!([position.partition, position.offset]), json!([first["partition"], first["offset"]]));
            }
        }
        assert_eq!(stored_events(&node), 20);
    });
}

#[test]
fn a_rejected_event_names_its_cause_and_the_producer_goes_on() {
    run(async {
        let node = Node::start();
        let client =
            prepare(&node, json!({ "partitions": 1, "required_attributes": ["partitionkey"] }), json!({})).await;
        let options = ProducerOptions { batch_bytes: 1, ..Default::default() };
        let producer = client.producer("t", options).await.unwrap();
        let oversized = producer.send_raw(numbered(0, 1 << 20).view()).await.unwrap_err();
        assert!(matches!(&oversized, PublishError::Rejected(Error::InvalidEvent(cause)) if cause.contains("limit")));

        let keyless = EventBuilder::new("x", "/s", "t").build(&Limits::default()).unwrap();
        let mut receipts = Vec::new();
        for event in [numbered(1, 1), keyless, numbered(2, 1), numbered(3, 1)] {
            receipts.push(producer.send_raw(event.view()).await.unwrap());
        }
        let error = producer.flush().await.unwrap_err();
        assert!(matches!(error, PublishError::Rejected(_)) && error.to_string().contains("partitionkey"), "{error}");
        let offsets = receipts.iter().map(|receipt| receipt.try_result().unwrap().ok().map(|it| it.offset.0));
        assert_eq!(Vec::from_iter(offsets), [Some(0), None, Some(1), Some(2)]);
        assert_eq!(producer.flush().await, Ok(()));
    });
}

#[test]
fn an_event_that_the_server_refuses_takes_none_of_its_batch_with_it() {
    run(async {
        let node = Node::start();
        let client =
            prepare(&node, json!({ "partitions": 1, "required_attributes": ["partitionkey"] }), json!({})).await;
        let producer = client.producer("t", ProducerOptions { batch_bytes: 2000, ..Default::default() }).await.unwrap();
        let keyless = EventBuilder::new("x", "/s", "t").build(&Limits::default()).unwrap();
        let is_bad = |number| number % 10 < 2 || number == 199;
        let mut receipts = Vec::new();
        for number in 0..200 {
            let event = if is_bad(number) { keyless.clone() } else { numbered(number, 1) };
            receipts.push((number, producer.send_raw(event.view()).await.unwrap()));
        }
        assert!(matches!(producer.flush().await, Err(PublishError::Rejected(_))));
        let mut offsets = 0..;
        for (number, receipt) in receipts {
            let offset = receipt.await.map(|position| position.offset.0);
            match offset {
                Err(PublishError::Rejected(cause)) if is_bad(number) => {
                    assert!(cause.to_string().contains("partitionkey"))
                }
                _ => assert_eq!(offset, Ok(offsets.next().unwrap()), "event {number}"),
            }
        }
        assert_eq!((offsets.start, stored_events(&node)), (159, 159));
    });
}

#[test]
fn a_crowd_of_producers_gets_through_a_small_handshake_limit() {
    run(async {
        let node = Node::builder().settings("[quic]\nhandshakes = 16").start();
        let client = prepare_plain(&node, 2).await;
        let one = async |number| publish(&producer(&client).await, number..number + 1).await;
        futures_util::future::join_all((0..100).map(one)).await;
        assert_eq!(stored_events(&node), 100);
    });
}

#[test]
fn a_missing_or_remade_topic_is_not_found() {
    run(async {
        let node = Node::start();
        let client = prepare_plain(&node, 1).await;
        assert_eq!(client.producer("other", Default::default()).await.err().unwrap().code(), Some(Code::NotFound));
        let producer = producer(&client).await;
        publish(&producer, 0..1).await;
        node.delete(TOPIC).expect(204);
        node.put(TOPIC, json!({ "partitions": 1 })).expect(201);
        let error = producer.send_raw(numbered(1, 1).view()).await.unwrap().await.unwrap_err();
        assert_eq!((error.cause().code(), stored_events(&node)), (Some(Code::NotFound), 0));
    });
}

#[test]
fn with_the_node_paused_the_buffer_is_bounded_and_the_deadline_says_unknown() {
    run(async {
        let mut node = Node::start();
        let client = prepare_plain(&node, 1).await;
        let options = ProducerOptions { buffer_bytes: 1500, deadline: Duration::from_secs(4), ..Default::default() };
        let producer = client.producer("t", options).await.unwrap();
        publish(&producer, 0..1).await;
        node.pause();
        let first = producer.send_raw(numbered(1, 1000).view()).await.unwrap();
        let second = producer.send_raw(numbered(2, 1000).view()).await.unwrap();
        assert!(matches!(first.try_result(), Some(Err(PublishError::Unknown(Error::Timeout(_))))), "{first:?}");
        node.resume();
        second.await.unwrap();
    });
}

#[test]
fn a_graceful_stop_under_load_exits_cleanly_and_the_producer_carries_on_after_it() {
    run(async {
        let mut node = Node::start();
        let client = prepare_plain(&node, 2).await;
        let (producer, mut consumer) = (producer(&client).await, consumer(&client, Default::default()).await);
        publish(&producer, 0..10).await;
        take_and_ack(&mut consumer, 10).await;
        for number in 10..3000 {
            producer.send_raw(numbered(number, 1000).view()).await.unwrap();
        }
        node.stop();
        assert!(!node.log().contains("did not drain"), "{}", node.log());
        node.restart();
        producer.close().await.unwrap();
        assert_eq!(stored_events(&node), 3000);
    });
}

#[test]
fn a_token_and_a_ca_file_are_both_checked() {
    run(async {
        let mut node = Node::builder().build();
        let path = |name: &str| node.scratch().join(name);
        let [certificate, key, stranger, token] = ["node.pem", "node.key", "stranger.pem", "token"].map(path);
        let made = || rcgen::generate_simple_self_signed([node.quic_address().ip().to_string()]).unwrap();
        let own = made();
        std::fs::write(&certificate, own.cert.pem()).unwrap();
        std::fs::write(&key, own.signing_key.serialize_pem()).unwrap();
        std::fs::write(&stranger, made().cert.pem()).unwrap();
        std::fs::write(&token, "a-long-enough-test-token-0123456789").unwrap();
        let tables = format!(
            "[tls]\ncertificate_file = {certificate:?}\nkey_file = {key:?}\n[auth]\nadmin_token_file = {token:?}"
        );
        node.reconfigure(|node| node.settings(&tables));
        node.launch();

        let (server, token) = (format!("https://{}", node.http_address()), std::fs::read_to_string(token).unwrap());
        let create =
            ["topic", "create", "t", "--server", &server, "--token", &token, "--ca", certificate.to_str().unwrap()];
        weirline_e2e::wait_until("the topic", || node.cli(&create, b"").status.success());
        let good = ClientOptions { token: Some(token), ca_file: Some(certificate), ..ClientOptions::new(server) };
        publish(&producer(&Client::connect(good.clone()).await.unwrap()).await, 0..1).await;

        let wrong_token = Client::connect(ClientOptions { token: Some("wrong".into()), ..good.clone() }).await;
        assert_eq!(wrong_token.err().unwrap().code(), Some(Code::Unauthenticated));
        let wrong_ca = Client::connect(ClientOptions { ca_file: Some(stranger), ..good }).await.err().unwrap();
        assert!(wrong_ca.to_string().contains("certificate"), "{wrong_ca}");
        raw::Raw::connect(&node).await.refused_after(&raw::hello(), Code::Unauthenticated, "token").await;
    });
}

#[test]
fn a_certificate_that_does_not_match_its_pin_is_not_trusted() {
    run(async {
        let node = Node::start();
        prepare_plain(&node, 1).await;
        let mut listing = node.get("/v1/cluster").expect(200);
        let stand_in = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = format!("http://{}", stand_in.local_addr().unwrap());
        listing["nodes"][0]["certificate_sha256"] = "00".repeat(32).into();
        listing["nodes"][0]["http"] = server.clone().into();
        tokio::spawn(async move {
            use tokio::io::AsyncWriteExt;
            while let Ok((mut stream, _)) = stand_in.accept().await {
                let answer =
                    format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{listing}", listing.to_string().len());
                let _ = stream.write_all(answer.as_bytes()).await;
                let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
            }
        });
        let options = ClientOptions { connect_timeout: Duration::from_secs(5), ..ClientOptions::new(server) };
        let error = Client::connect(options).await.unwrap().producer("t", Default::default()).await.err().unwrap();
        assert!(error.to_string().contains("the pin is 0000"), "{error}");
    });
}
