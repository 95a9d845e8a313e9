//! Scheduled events and look-ups by `id`, through HTTP, the SDK and the command line.

use std::time::SystemTime;

use serde_json::{Value, json};
use weirline_client::{Client, ClientOptions, Code, Compression, ProducerOptions};
use weirline_e2e::{DEADLINE, Finished, Node, event, wait_until};
use weirline_record::time::{format_rfc3339, parse_rfc3339_ms};
use weirline_record::{DELIVER_AFTER, Data, EventBuilder, Limits};

const FAR: &str = "2999-01-01T00:00:00Z";

fn from_now(ms: u64) -> String {
    format_rfc3339(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 + ms)
}

fn later(id: &str, time: &str) -> Value {
    let mut event = event(id, id);
    event[DELIVER_AFTER] = json!(time);
    event
}

#[track_caller]
fn cli(node: &Node, line: &str) -> Finished {
    node.cli(&line.split(' ').collect::<Vec<_>>(), b"")
}

#[test]
fn event_scheduled_over_http_outlives_its_node_and_enters_once() {
    let mut node = Node::builder().cores(2).start();
    node.put("/v1/topics/t", json!({"partitions": 2})).expect(201);
    node.put("/v1/topics/t/subscriptions/s", json!({})).expect(201);
    let due = from_now(5_000);
    let results =
        node.publish("t", &[later("soon", &due), later("a b&c/é", FAR), later("now", "2020-01-01T00:00:00Z")]);
    assert_eq!(results[..2], [json!({"scheduled": true}), json!({"scheduled": true})]);
    assert_eq!(results[2]["offset"], 0);
    let refused = node.try_publish("t", &[event("x", "k"), later("y", "tomorrow")]).unwrap().expect(400);
    assert!(refused["detail"].as_str().unwrap().contains("event 1: attribute \"deliverafter\""), "{refused}");
    node.restart();

    let deliveries = node.consume("t", "s", 2);
    assert!(deliveries.iter().all(|it| it["attempt"] == 1), "{deliveries:?}");
    let found = node.get("/v1/topics/t/events?id=soon&source=/tests").expect(200);
    assert_eq!((found["events"].as_array().unwrap().len(), &found["events"][0]["event"]), (1, &later("soon", &due)));
    assert!(parse_rfc3339_ms(found["events"][0]["stored_at"].as_str().unwrap()) >= parse_rfc3339_ms(&due));
    assert_eq!(node.get("/v1/topics/t/events?id=x").expect(200)["events"], json!([]));
    for incomplete in ["events?source=/tests", "scheduled?id=soon", "scheduled?after=1", "scheduled?max=0"] {
        node.get(&format!("/v1/topics/t/{incomplete}")).expect(400);
    }
    let listed = node.get("/v1/topics/t/scheduled").expect(200);
    assert_eq!((&listed["count"], &listed["events"][0]["event"]), (&json!(1), &later("a b&c/é", FAR)));
    wait_until("the gauge", || {
        node.get("/metrics").text().contains("scheduled_events{tenant=\"default\",topic=\"t\"} 1\n")
    });
    node.delete("/v1/topics/t/scheduled?id=soon").expect(400);
    node.delete("/v1/topics/t/scheduled?source=/tests&id=soon").expect(404);
    assert_eq!(node.delete("/v1/topics/t/scheduled?source=/tests&id=a+b%26c/%C3%A9").expect(200)["cancelled"], 1);
}

#[test]
fn sdk_schedules_a_part_of_a_compressed_batch_and_lists_cancels_and_finds() {
    let node = Node::start();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    runtime.block_on(async {
        let options = ClientOptions { connect_timeout: DEADLINE, ..ClientOptions::new(node.url()) };
        let client = Client::connect(options).await.unwrap();
        client.create_topic("t", &json!({"partitions": 1})).await.unwrap();
        let options = ProducerOptions { compression: Compression::Zstd, deadline: DEADLINE, ..Default::default() };
        let (producer, mut receipts) = (client.producer("t", options).await.unwrap(), Vec::new());
        for number in 0..300u32 {
            let (id, data) = (number.to_string(), number.to_string().repeat(50));
            let event = EventBuilder::new(&id, "/tests", "t").data(Data::Bytes(data.as_bytes()));
            let event = if number.is_multiple_of(2) { event.attribute(DELIVER_AFTER, FAR) } else { event };
            receipts.push(producer.send_raw(event.build(&Limits::FORMAT).unwrap().view()).await.unwrap());
        }
        for (receipt, number) in receipts.into_iter().zip(0u64..) {
            let position = receipt.await.unwrap();
            let expected = if number.is_multiple_of(2) { (true, 0) } else { (false, number / 2) };
            assert_eq!((position.scheduled, position.offset.0), expected, "{number}");
        }
        assert_eq!(client.cancel_scheduled("t", "/tests", "0").await, Ok(true));
        assert_eq!(client.cancel_scheduled("t", "/tests", "0").await, Ok(false));
        assert_eq!(client.cancel_scheduled("typo", "/tests", "2").await.unwrap_err().code(), Some(Code::NotFound));
        let first = client.scheduled("t", None).await.unwrap();
        let second = client.scheduled("t", first.next.as_deref()).await.unwrap();
        let ids = first.events.iter().chain(&second.events).map(|it| it.event.view().id().parse::<u32>().unwrap());
        assert_eq!((Vec::from_iter(ids), first.count, second.next), (Vec::from_iter((2..300).step_by(2)), 149, None));
        let found = client.find("t", "299", None).await.unwrap().events;
        assert_eq!((found[0].offset.0, found[0].event.view().data().bytes()), (149, "299".repeat(50).as_bytes()));
    });
}

#[test]
fn command_line_schedules_lists_cancels_and_finds() {
    let node = Node::start();
    cli(&node, "topic create t").success();
    let said = cli(&node, "publish t --type unpaid --id order-1 --data x --deliver-after 15m").success();
    assert!(said.contains("(1 scheduled)"), "{said}");
    let line = event("order-2", "k").to_string();
    node.cli(&["publish", "t", "--deliver-after", FAR], line.as_bytes()).success();
    cli(&node, "publish t --type unpaid --id order-3 --data x --deliver-after 1ms").success();
    cli(&node, "publish t --type unpaid --data x --deliver-after soon").assert_fails(2, &["such as 15m"]);

    wait_until("the third to enter", || cli(&node, "scheduled list t").success().lines().count() == 3);
    let listed = cli(&node, "scheduled list t").success();
    assert!(listed.find("order-1") < listed.find("order-2") && listed.contains("/weirline/cli"), "{listed}");
    assert!(cli(&node, "find t --id order-3").success().contains("\"type\":\"unpaid\""));
    cli(&node, "find t --id order-1").assert_fails(1, &["no event", "order-1"]);
    assert_eq!(cli(&node, "scheduled cancel t --id order-1").success().trim(), "Cancelled 1 scheduled event");
    cli(&node, "scheduled cancel t --id order-2").assert_fails(1, &["nothing is scheduled"]);
    let left: Value = serde_json::from_str(&cli(&node, "scheduled list t --json").success()).unwrap();
    assert_eq!((&left["count"], &left["events"][0]["event"]["id"]), (&json!(1), &json!("order-2")));
}
