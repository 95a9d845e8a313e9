//! What leaves the disk, and what a producer and a consumer see of it.

use serde_json::json;
use weirline_e2e::{Node, wait_for, wait_until};

use crate::support::*;

#[test]
fn age_goes_by_the_brokers_clock_spares_unsettled_events_and_never_restarts_offsets() {
    let mut node = Node::start();
    for topic in [TOPIC, "/v1/topics/witness"] {
        node.put(topic, json!({"partitions": 1, "retention_ms": 300})).expect(201);
    }
    node.put("/v1/topics/kept", json!({"partitions": 1, "retention_ms": 3_600_000})).expect(201);
    node.put(SUBSCRIPTION, json!({})).expect(201);
    let dated = |id, time: &str| {
        let mut event = sized(id, 10);
        event["time"] = time.into();
        event
    };
    node.publish("kept", &[dated(0, "1999-01-01T00:00:00Z")]);
    node.publish("t", &[dated(0, "2999-01-01T00:00:00Z"), dated(1, "1999-01-01T00:00:00Z")]);
    node.publish("witness", &[dated(0, "2999-01-01T00:00:00Z")]);
    wait_until("an event that nobody needs to expire", || stored(&node, "witness", 0).is_empty());
    assert_eq!((stored(&node, "kept", 0).len(), bounds(&node)), (1, (0, 2)));

    assert_eq!(ids(&node.consume("t", "s", 2)), [0, 1]);
    wait_until("settled events to leave the disk", || bounds(&node) == (2, 2) && find(&node, 1).is_none());
    node.restart();
    assert_eq!(bounds(&node), (2, 2));
    assert_eq!(node.publish("t", &[sized(2, 10)])[0]["offset"], 2);
    assert_eq!(ids(&node.consume("t", "s", 1)), [2]);
}

#[test]
fn topic_at_its_size_limit_rejects_until_its_events_are_settled() {
    let node = Node::start();
    for (limit, event_bytes) in [(1, 10), (100_000, 10_000), (3_000_000, 200_000)] {
        node.put(TOPIC, json!({"partitions": 1, "retention_bytes": limit})).expect(201);
        node.put(SUBSCRIPTION, json!({})).expect(201);
        let answers = (0..100).map(|id| (id, node.try_publish("t", &[sized(id, event_bytes)]).unwrap()));
        let (taken, refusal) = { answers }.find(|(_, answer)| answer.status != 200).expect("a refusal");
        let problem = refusal.expect(507);
        assert_eq!((&problem["code"], &problem["outcome"]), (&json!("topic_full"), &json!("rejected")));
        let taken_bytes = taken * event_bytes as u64;
        assert!((limit / 2..=limit + event_bytes as u64).contains(&taken_bytes), "{taken_bytes} of {limit}");

        assert_eq!(ids(&node.consume("t", "s", taken as usize)), Vec::from_iter(0..taken));
        assert_eq!(node.publish("t", &[sized(taken, event_bytes)])[0]["offset"], taken);
        node.delete(TOPIC).expect(204);
    }
}

#[test]
fn topic_that_drops_its_oldest_stays_within_its_limit_and_reports_the_gap() {
    for (limit, event_bytes) in [(1, 10), (100_000, 10_000), (1_000_000, 100_000)] {
        let node = Node::start();
        node.put(TOPIC, json!({"partitions": 1, "retention_bytes": limit, "on_full": "drop_oldest"})).expect(201);
        node.put(SUBSCRIPTION, json!({})).expect(201);
        publish_each(&node, "t", 0..40, event_bytes);
        let mut end = 40;
        let start = wait_for("the oldest events to go", || {
            let state = first_partition(&node);
            let is_within = state["stored_bytes"].as_u64()? <= limit * 3 / 2 + 2 * event_bytes as u64 + 16_384;
            // A segment that was sealed late is long, and stays until later ones fill the limit.
            if !is_within {
                publish_each(&node, "t", end..end + 1, event_bytes);
                end += 1;
            }
            state["start_offset"].as_u64().filter(|_| is_within)
        });
        // Small events share their blocks, so the same few blocks can hold many.
        let kept = if event_bytes < 1_000 { end - 1 } else { 20 };
        assert!((end - kept..end).contains(&start), "{start} with a limit of {limit}");
        let answer = pull(&node, SUBSCRIPTION, 100);
        let to = answer["gaps"][0]["to"].as_u64().unwrap();
        assert!(to >= start && answer["gaps"][0]["from"] == 0, "{}", answer["gaps"]);
        wait_until("the gap's metric", || metric(&node, "weirline_gap_events_total") >= to);
    }
}

#[test]
fn deleted_topic_gives_back_its_space_and_its_descriptors() {
    let mut node = Node::builder().settings(SMALL_SEGMENTS).start();
    node.put(TOPIC, json!({"partitions": 4})).expect(201);
    node.put(SUBSCRIPTION, json!({})).expect(201);
    publish_each(&node, "t", 0..20, 50_000);
    (0..4).for_each(|partition| drop(stored(&node, "t", partition)));
    pull(&node, SUBSCRIPTION, 5);
    let (partitions, process) = (node.data_dir().join("partitions"), node.process().id());
    assert!(disk_bytes(&partitions) > 1_000_000);
    node.delete(TOPIC).expect(204);
    wait_until("the space", || disk_bytes(&partitions) < 300_000);
    wait_until("the descriptors", || {
        let open = std::fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten();
        !open.flat_map(|it| std::fs::read_link(it.path())).any(|it| it.to_string_lossy().ends_with(".log (deleted)"))
    });
}
