//! Schemas, through HTTP, the SDK and the command line.

use serde_json::{Value, json};
use weirline_client::{ProducerOptions, PublishError};
use weirline_e2e::{Finished, Node, with_client};
use weirline_record::{Data, EventBuilder, Limits};

const SCHEMA: &str = "/v1/topics/t/schemas/order";

fn at_least(minimum: i64) -> Value {
    json!({"type": "object", "properties": {"total": {"type": "number", "minimum": minimum}}})
}

fn start() -> Node {
    let node = Node::start();
    node.put("/v1/topics/t", json!({"partitions": 1})).expect(201);
    node.put(SCHEMA, at_least(0)).expect(201);
    node
}

fn order(data: Value) -> Value {
    json!({"specversion": "1.0", "id": "1", "source": "/tests", "type": "order", "data": data})
}

fn cli(node: &Node, line: &str, input: &str) -> Finished {
    node.cli(&Vec::from_iter(line.split(' ')), input.as_bytes())
}

#[test]
fn http_names_the_event_the_path_and_the_rule_but_not_the_value() {
    let node = start();
    let events = [order(json!({"total": 1})), order(json!({"total": "a secret"}))];
    let refusal = node.try_publish("t", &events).unwrap().expect(400);
    assert_eq!(refusal["code"], "invalid_event");
    let text = refusal.to_string();
    assert!(
        text.contains("at /total") && text.contains("#/properties/total/type") && !text.contains("secret"),
        "{text}"
    );

    let binary = |body: &[u8]| {
        let headers = [("ce-specversion", "1.0"), ("ce-id", "2"), ("ce-source", "/tests"), ("ce-type", "order")];
        node.send("POST", "/v1/topics/t/events", &[&headers[..], &[("content-type", "text/plain")]].concat(), body)
    };
    assert!(binary(b"total: 1").expect(400).to_string().contains("not JSON"));
    assert_eq!(binary(br#"{"total": 1}"#).expect(200)["results"][0]["offset"], 0);
    assert!(node.get("/metrics").text().contains(r#"weirline_schema_refusals_total{tenant="default",topic="t"} 2"#));
}

#[test]
fn sdk_refuses_only_the_events_that_break_the_schema() {
    let node = start();
    with_client(node.url(), async |client| {
        let (producer, mut receipts) = (client.producer("t", ProducerOptions::default()).await.unwrap(), Vec::new());
        for total in [1, -1, 2, -2, 3] {
            let data = json!({"total": total}).to_string();
            let event = EventBuilder::new("1", "/tests", "order").data(Data::Json(data.as_bytes()));
            receipts.push(producer.send_raw(event.build(&Limits::default()).unwrap().view()).await.unwrap());
        }
        let mut offsets = Vec::new();
        for receipt in receipts {
            offsets.push(match receipt.await {
                Err(PublishError::Rejected(cause)) if cause.to_string().contains("/total") => None,
                result => Some(result.unwrap().offset.0),
            });
        }
        assert_eq!(offsets, [Some(0), None, Some(1), None, Some(2)]);
        client.set_schema("t", "order", &at_least(5), false).await.unwrap_err();
        assert_eq!(client.set_schema("t", "order", &at_least(5), true).await.unwrap()["version"], 2);
        client.delete_schema("t", "order").await.unwrap();
    });
    node.get(SCHEMA).expect(404);
}

#[test]
fn schema_that_reaches_outside_is_refused_and_data_that_costs_too_much_is_too() {
    let node = start();
    for reference in ["http://127.0.0.1:9/schema.json", "file:///schema.json", "other.json#/a"] {
        let refusal = node.put(&format!("{SCHEMA}?force=true"), json!({"$ref": reference})).expect(400);
        assert!(refusal["detail"].as_str().unwrap().contains("$ref"), "{refusal}");
    }
    node.put(&format!("{SCHEMA}?force=true"), json!({"uniqueItems": true})).expect(200);
    // These all round to a few floats, and are compared each with each.
    let alike = |count: u64| order(json!(Vec::from_iter((0..count).map(|at| (1 << 63) + at))));
    assert!(node.try_publish("t", &[alike(20_000)]).unwrap().expect(400).to_string().contains("too many steps"));
    node.publish("t", &[alike(500)]);
}

#[test]
fn command_line_sets_a_schema_and_export_carries_it_to_another_node() {
    let (node, other) = (start(), Node::start());
    let narrower = at_least(5).to_string();
    cli(&node, "schema set t order -f -", &narrower).assert_fails(1, &["not compatible with version 1", "--force"]);
    assert!(cli(&node, "schema set t order -f - --force", &narrower).success().contains("version 2"));
    cli(&node, "schema set t a/b:c -f -", "true").success();
    assert!(cli(&node, "schema list t", "").success().contains("a/b:c"));

    let exported = cli(&node, "export", "").success();
    cli(&other, "apply -f -", &exported).success();
    assert_eq!(cli(&other, "export", "").success(), exported);
    assert_eq!(other.get(SCHEMA).expect(200)["schema"], at_least(5));

    let file = json!({"topics": {"t": {"schemas": {"order": at_least(9)}}}}).to_string();
    cli(&other, "apply --prune -f -", &file).assert_fails(1, &["--force"]);
    assert_eq!(other.get("/v1/topics/t/schemas").expect(200)["schemas"].as_array().unwrap().len(), 2);
    cli(&other, "apply --prune --force -f -", &file).success();
    let left = json!([{"type": "order", "version": 2, "schema": at_least(9)}]);
    assert_eq!(other.get("/v1/topics/t/schemas").expect(200)["schemas"], left);
    cli(&other, "schema delete t order", "").success();
    cli(&other, "schema show t order", "").assert_fails(1, &["no schema"]);
}
