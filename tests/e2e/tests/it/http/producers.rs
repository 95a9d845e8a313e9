//! Publishes with a producer id and a sequence, which may be repeated through any node.

use serde_json::{Value, json};
use weirline_e2e::{Cluster, Node, Response, event, wait_for};

use super::api::assert_problem;
use super::{Api, BATCH, EVENTS, TOPIC};

fn publish(api: &Api, sequence: u64, events: &[Value]) -> Response {
    api.send(
        "POST",
        &format!("{EVENTS}?producer=p&sequence={sequence}"),
        &[BATCH],
        json!(events).to_string().as_bytes(),
    )
}

fn stored_events(api: &Api) -> u64 {
    let ends = |topic: Value| topic["partition_states"].as_array()?.iter().map(|it| it["end_offset"].as_u64()).sum();
    wait_for("every partition's leader", || ends(api.get(TOPIC)))
}

#[test]
fn repeat_through_any_node_gets_the_first_positions_also_after_a_kill() {
    let mut cluster = Cluster::start(3);
    let apis = [1, 2, 3].map(|id| Api::new(&cluster[id]));
    apis[0].json("PUT", TOPIC, json!({"partitions": 6})).expect(201);
    // Each request reaches some partitions and not others, and has an event without a key.
    let request = |sequence: u64| {
        let mut events: Vec<_> = (0..4).map(|at| event(sequence * 4 + at, &format!("k{}", sequence + at))).collect();
        events[0]["partitionkey"] = Value::Null;
        events
    };
    let answer = |api: &Api, sequence| {
        let stored = || Some(publish(api, sequence, &request(sequence))).filter(|it| it.status != 503);
        wait_for("a leader", stored).expect(200)
    };
    let first: Vec<_> = (0..12).map(|sequence| answer(&apis[0], sequence)).collect();
    let keyless_partition = |answer: &Value| answer["results"][0]["partition"].clone();
    assert!(first.iter().any(|other| keyless_partition(other) != keyless_partition(&first[0])));

    assert_eq!(answer(&apis[1], 11), first[11]);
    cluster[1].kill();
    for (sequence, first) in (0..).zip(&first) {
        assert_eq!(&answer(&apis[1 + sequence as usize % 2], sequence), first);
    }
    assert_eq!(stored_events(&apis[2]), 48);
}

#[test]
fn sequence_that_is_reused_for_other_events_or_comes_late_is_refused() {
    let node = Node::start();
    let api = Api::new(&node);
    api.json("PUT", TOPIC, json!({"partitions": 1})).expect(201);
    for sequence in [10, 20] {
        publish(&api, sequence, &[event(sequence, "k")]).expect(200);
    }
    let refused = [(20, "for other events", "rejected"), (15, "past 15", "rejected"), (5, "past 5", "unknown")];
    for (sequence, detail, outcome) in refused {
        let problem = assert_problem(&publish(&api, sequence, &[event("new", "k")]), 409, "out_of_sequence", detail);
        assert_eq!(problem["outcome"], outcome);
    }
    let long = format!("producer={}&sequence=1", "p".repeat(129));
    let invalid = [
        ("producer=p", "together"),
        ("sequence=1", "together"),
        ("producer=p&sequence=8796093022208", "at most 8796093022207"),
        (&long, "128 bytes"),
    ];
    for (query, detail) in invalid {
        let response = api.send("POST", &format!("{EVENTS}?{query}"), &[BATCH], b"[]");
        assert_problem(&response, 400, "invalid_request", detail);
    }
    assert_eq!(stored_events(&api), 2);
}

#[test]
fn repeat_of_a_forgotten_producer_is_refused_and_a_wrong_clock_turns_nobody_away_for_long() {
    let node = Node::builder().settings("[storage]\nproducers = 1").start();
    let api = Api::new(&node);
    api.json("PUT", TOPIC, json!({"partitions": 1})).expect(201);
    let now_ms = || std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let send = |producer: &str, sequence: u64| {
        let target = format!("{EVENTS}?producer={producer}&sequence={sequence}");
        api.send("POST", &target, &[BATCH], json!([event(producer, "k")]).to_string().as_bytes())
    };
    let first_ms = now_ms();
    send("first", first_ms).expect(200);
    send("ahead", 2 * first_ms).expect(200);
    assert_problem(&send("first", first_ms), 409, "unknown_producer", "forgotten");
    send("counting", 0).expect(200);
    send("later", now_ms() + 6000).expect(200);
    assert_eq!(stored_events(&api), 4);
}
