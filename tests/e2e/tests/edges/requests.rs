//! Request and reply, with a replier that is a plain HTTP client, and in the SDK.

use std::thread;
use std::time::Duration;

use cloudevents::AttributesReader;
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use weirline_client::{Client, ClientOptions, Code, ConsumerOptions, Error, PublishError, RequestError};
use weirline_e2e::{Cluster, DEADLINE, Http, Node, Response, event, wait_for};

use crate::{HOOK, TOPIC, secured, subscribe, token};

fn ask(node: &Http, request: &Value, timeout_ms: u64) -> Response {
    let headers = [("content-type", "application/cloudevents+json")];
    node.send("POST", &format!("{TOPIC}/requests?timeout_ms={timeout_ms}"), &headers, request.to_string().as_bytes())
}

fn take(node: &Http, count: usize) -> Vec<Value> {
    node.consume("orders", "hook", count).into_iter().map(|mut delivery| delivery["event"].take()).collect()
}

fn reply(node: &Http, request: &Value, id: &str) -> Value {
    let mut reply = event(id, "key");
    reply["causationid"] = request["id"].clone();
    node.publish(request["replyto"].as_str().unwrap(), &[reply.clone()]);
    reply
}

fn with(mut event: Value, name: &str, value: &str) -> Value {
    event[name] = json!(value);
    event
}

#[test]
fn requests_on_every_node_get_their_own_replies_with_no_set_up() {
    let cluster = Cluster::start(3);
    subscribe(&cluster[1], json!({}));
    thread::scope(|scope| {
        for number in 0..12 {
            let node: &Http = &cluster[number % 3 + 1];
            scope.spawn(move || {
                let answer = ask(node, &event(number, "k"), 80_000);
                assert_eq!(answer.expect(200)["id"], format!("re {number}"));
                assert_eq!(answer.header("content-type"), Some("application/cloudevents+json"));
            });
        }
        for request in take(&cluster[2], 12).iter().rev() {
            let id = request["id"].as_str().unwrap();
            assert_eq!(*request, with(event(id, "k"), "replyto", "orders.replies"));
            reply(&cluster[3], request, &format!("re {id}"));
            reply(&cluster[3], request, "a second reply");
        }
    });
}

#[test]
fn late_reply_is_dropped_and_answers_no_later_request_of_its_id() {
    let node = Node::start();
    let http: &Http = &node;
    subscribe(&node, json!({}));
    node.put("/v1/topics/inbox", json!({"partitions": 3})).expect(201);
    let request = with(event("1", "k"), "replyto", "inbox");
    let problem = ask(&node, &request, 50).expect(504);
    assert_eq!((&problem["code"], &problem["outcome"]), (&json!("timeout"), &json!("stored")));

    thread::scope(|scope| {
        let waiting = scope.spawn(|| ask(http, &with(event("2", "k"), "replyto", "inbox"), 80_000));
        let requests = take(http, 2);
        reply(http, &requests[0], "late");
        let again = scope.spawn(|| ask(http, &request, 80_000));
        let timely = reply(http, &take(http, 1)[0], "timely");
        assert_eq!(again.join().unwrap().expect(200), timely);
        reply(http, &requests[1], "other");
        assert_eq!(waiting.join().unwrap().expect(200)["id"], "other");
    });
}

#[test]
fn id_that_another_source_has_used_is_refused_on_every_node_and_after_a_restart() {
    let mut cluster = Cluster::start(3);
    subscribe(&cluster[1], json!({}));
    let from = |source| with(event("1", "k"), "source", source);
    let assert_taken = |answer: Response| {
        let problem = answer.expect(409);
        assert!(problem["outcome"] == "rejected" && problem["detail"].as_str().unwrap().contains("orders.replies"));
    };
    thread::scope(|scope| {
        let first: &Http = &cluster[1];
        let asking = scope.spawn(|| ask(first, &from("/ann"), 80_000));
        let request = take(&cluster[3], 1).remove(0);
        assert_taken(ask(&cluster[2], &from("/bob"), 80_000));
        let sent = reply(&cluster[3], &request, "for ann");
        assert_eq!(asking.join().unwrap().expect(200), sent);
    });
    cluster.kill_all();
    cluster.restart_all();
    let insist =
        |source| wait_for("an answer", || Some(ask(&cluster[3], &from(source), 1)).filter(|it| it.status != 503));
    assert_taken(insist("/bob"));
    insist("/ann").expect(504);
}

#[test]
fn id_belongs_to_one_principal_and_one_topic_of_requests_for_each_reply_topic() {
    let (_node, admin) = secured();
    subscribe(&admin, json!({}));
    for topic in ["inbox", "refunds"] {
        admin.put(&format!("/v1/topics/{topic}"), json!({"partitions": 1})).expect(201);
    }
    let [ann, bob] = [(); 2].map(|()| token(&admin, "*", &["publish", "consume"]));
    ask(&bob, &with(event(1, "k"), "tenantid", "other"), 1).expect(403);
    ask(&ann, &event(1, "k"), 1).expect(504);
    ask(&bob, &event(1, "k"), 1).expect(409);
    admin.delete("/v1/topics/orders.replies").expect(204);
    ask(&bob, &event(1, "k"), 1).expect(409);
    let elsewhere = with(event(1, "k"), "replyto", "inbox");
    ask(&bob, &elsewhere, 1).expect(504);
    let headers = [("content-type", "application/cloudevents+json")];
    bob.send("POST", "/v1/topics/refunds/requests?timeout_ms=1", &headers, elsewhere.to_string().as_bytes())
        .expect(409);
}

#[test]
fn ordinary_event_shares_no_id_with_a_request_unless_it_passes_that_request_on() {
    let (_node, admin) = secured();
    subscribe(&admin, json!({}));
    admin.put("/v1/topics/refunds", json!({"partitions": 1})).expect(201);
    let [ann, bob] = [(); 2].map(|()| token(&admin, "*", &["publish"]));
    let router = token(&admin, "*", &["publish", "consume"]);
    let addressed = |id| with(event(id, "k"), "replyto", "orders.replies");
    thread::scope(|scope| {
        let asking = scope.spawn(|| ask(&ann, &event(1, "k"), 80_000));
        let request = take(&router, 1).remove(0);
        for (publisher, source) in [(&bob, request["source"].as_str().unwrap()), (&ann, "/other"), (&router, "/other")]
        {
            let events = [addressed(9), with(addressed(1), "source", source)];
            let problem = publisher.try_publish("orders", &events).unwrap().expect(409);
            assert_eq!((&problem["index"], &problem["outcome"]), (&json!(1), &json!("rejected")));
        }
        router.publish("refunds", std::slice::from_ref(&request));
        // A reply that copies its request, id and all.
        let echo = with(with(request, "source", "/replier"), "causationid", "1");
        router.publish("orders.replies", std::slice::from_ref(&echo));
        assert_eq!(asking.join().unwrap().expect(200), echo);
    });

    bob.publish("orders", &[addressed(2), addressed(2)]);
    ann.publish("refunds", &[with(addressed(2), "source", "/other"), with(event(1, "k"), "replyto", "not a topic")]);
    ask(&ann, &event(2, "k"), 1).expect(409);
    let elsewhere = |id| with(event(id, "k"), "replyto", "inbox");
    bob.publish("orders", &(0..5000).map(elsewhere).collect::<Vec<_>>());
}

#[test]
fn bad_request_is_refused_by_name_and_stores_nothing() {
    let node = Node::start();
    subscribe(&node, json!({}));
    let batch = [("content-type", "application/cloudevents-batch+json")];
    for (answer, status, cause) in [
        (ask(&node, &event(1, "k"), 0), 400, "timeout_ms"),
        (ask(&node, &event(1, "k"), 300_001), 400, "timeout_ms"),
        (ask(&node, &with(event(1, "k"), "replyto", "absent"), 10), 404, "replyto"),
        (ask(&node, &with(event(1, "k"), "replyto", "a/b"), 10), 400, "replyto"),
        (node.send("POST", &format!("{TOPIC}/requests"), &batch, b"[]"), 400, "one event"),
    ] {
        let problem = answer.expect(status);
        assert!(problem["detail"].as_str().unwrap().contains(cause) && problem["outcome"] == "rejected", "{problem}");
    }
    assert_eq!(node.get(HOOK).json()["lag"], 0);
}

#[test]
fn waiting_requests_leave_the_publish_memory_to_their_replies() {
    let settings = "[limits]\nbatch_bytes = 1048576\n[storage]\npublish_memory_bytes = 2097152";
    let node = Node::builder().settings(settings).start();
    let http: &Http = &node;
    subscribe(http, json!({}));
    thread::scope(|scope| {
        for id in 0..4 {
            scope.spawn(move || ask(http, &with(event(id, "k"), "data", &"x".repeat(900_000)), 80_000).expect(200));
        }
        take(http, 4).iter().for_each(|request| drop(reply(http, request, "done")));
    });
}

#[test]
fn requester_reads_no_topic_but_the_requests_own_reply_topic_without_a_grant() {
    let (_node, admin) = secured();
    subscribe(&admin, json!({}));
    admin.put("/v1/topics/private", json!({"partitions": 1})).expect(201);
    let requester = token(&admin, "orders", &["publish"]);
    let replier = token(&admin, "orders*", &["publish", "consume"]);
    ask(&token(&admin, "orders", &["consume"]), &event(1, "k"), 10).expect(403);
    for topic in ["private", "absent"] {
        ask(&requester, &with(event(1, "k"), "replyto", topic), 10).expect(403);
    }
    thread::scope(|scope| {
        let asking = scope.spawn(|| ask(&requester, &event(2, "k"), 80_000));
        let sent = reply(&replier, &take(&replier, 1)[0], "yes");
        assert_eq!(asking.join().unwrap().expect(200), sent);
    });
    requester.get("/v1/topics/orders.replies/partitions/0/events").expect(403);
}

#[tokio::test]
async fn sdk_asks_and_replies_and_tells_unanswered_from_rejected() {
    let node = Node::start();
    subscribe(&node, json!({}));
    let never_started = Node::builder().build();
    let servers = vec![never_started.url(), node.url()];
    let client = Client::connect(ClientOptions { servers, ..ClientOptions::default() }).await.unwrap();
    let typed = |event| serde_json::from_value::<cloudevents::Event>(event).unwrap();
    let question = typed(with(event("1", "k"), "correlationid", "flow"));
    let answer = async {
        let mut consumer = client.consumer("orders", "hook", ConsumerOptions::default()).await.unwrap();
        let request = consumer.try_next().await.unwrap().unwrap();
        client.reply(request.raw(), &typed(event("yes", "k"))).await.unwrap();
    };
    let reply = tokio::join!(client.request("orders", &question, DEADLINE), answer).0.unwrap();
    assert_eq!((reply.id(), reply.extension("correlationid").unwrap().to_string()), ("yes", "flow".to_owned()));

    let unanswered = client.request("orders", &question, Duration::from_millis(20)).await;
    assert!(matches!(unanswered, Err(RequestError::Unanswered(Error::Timeout(_)))), "{unanswered:?}");
    for (topic, code) in [("absent", Code::NotFound), ("orders/subscriptions/hook/pull#", Code::InvalidRequest)] {
        let refused = client.request(topic, &question, DEADLINE).await;
        assert!(
            matches!(&refused, Err(RequestError::Publish(PublishError::Rejected(it))) if it.code() == Some(code)),
            "{refused:?}"
        );
    }
}

#[tokio::test]
async fn producer_loses_only_the_event_with_a_requests_id_and_keeps_its_order() {
    let node = Node::start();
    subscribe(&node, json!({}));
    ask(&node, &with(event(30, "k"), "source", "/ann"), 1).expect(504);
    let client =
        Client::connect(ClientOptions { servers: vec![node.url()], ..ClientOptions::default() }).await.unwrap();
    let producer = client.producer("orders", Default::default()).await.unwrap();
    let mut receipts = Vec::new();
    for id in 0..60 {
        let event = if id % 10 == 0 { with(event(id, "k"), "replyto", "orders.replies") } else { event(id, "k") };
        receipts.push(producer.send(&serde_json::from_value(event).unwrap()).await.unwrap());
        tokio::task::yield_now().await;
    }
    for (id, receipt) in receipts.into_iter().enumerate() {
        match receipt.await {
            Err(PublishError::Rejected(error)) => assert_eq!((id, error.code()), (30, Some(Code::Conflict))),
            stored => assert!(stored.is_ok() && id != 30, "{id}: {stored:?}"),
        }
    }
    let ids: Vec<u32> = take(&node, 60)[1..].iter().map(|it| it["id"].as_str().unwrap().parse().unwrap()).collect();
    assert!(ids.iter().copied().eq((0..60).filter(|&id| id != 30)), "{ids:?}");
}
