//! What the trace says of events that were settled other than by an ack.

use std::time::Duration;

use serde_json::{Value, json};
use weirline_record::time::format_rfc3339;
use weirline_record::{Event, EventBuilder, Limits};
use weirline_sim::World;

use super::client::{Client, NACK, parse, ranges};

fn step(number: u32, event_type: &str, attributes: &[(&str, &str)]) -> Event {
    let id = number.to_string();
    let builder = EventBuilder::new(&id, "/test", event_type).attribute("correlationid", "flow");
    let builder = attributes.iter().fold(builder, |builder, &(name, value)| builder.attribute(name, value));
    builder.build(&Limits::default()).unwrap()
}

fn only(event_type: &str) -> Value {
    json!({"filters": [{"exact": {"type": event_type}}]})
}

/// For each event, the outcome of its first delivery or, if that has none, its state.
fn outcomes(client: Client) -> Vec<String> {
    client.world.run_for(Duration::from_millis(200));
    let services = client.world.node(1).services(0).unwrap();
    let trace =
        json!(client.call(async move |_, context| services.tracer.trace(&context, "flow", None).await).unwrap());
    let outcome = |event: &Value| {
        let delivery = &event["deliveries"][0];
        assert_eq!(delivery["state"] == "settled", delivery["outcome"].is_string(), "{delivery}");
        delivery["outcome"].as_str().or(delivery["state"].as_str()).unwrap().to_owned()
    };
    trace["events"].as_array().unwrap().iter().map(outcome).collect()
}

#[test]
fn trace_tells_acked_expired_purged_and_skipped_events_apart_after_a_restart() {
    let world = World::builder(1).start();
    let client = Client { name: "late", ..Client::new(&world, json!({"partitions": 1}), json!({})) };
    client.publish(vec![step(0, "t", &[])]);
    client.put(json!({"start": "latest", "max_attempts": 1})).unwrap();
    let now_ms = client.call(async |broker, _| broker.runtime().wall_ms());
    let expiring = |number, at_ms| step(number, "t", &[("expirytime", &format_rfc3339(at_ms))]);
    client.publish(vec![expiring(1, now_ms), expiring(2, now_ms + 2_000)]);
    client.publish((3..9).map(|number| step(number, "t", &[])).collect());
    let got = ranges(&client.pull());
    client.ack(&[got[1], got[5]]);
    client.settle(&got[2..4], NACK).unwrap();
    let selection = parse(json!({"offsets": [4]}));
    client
        .call(async move |broker, context| broker.dead_letters().purge(&context, "t", "late", selection).await)
        .unwrap();
    client.replay(json!({}));
    client.consume();
    world.run_for(Duration::from_secs(3));
    client.seek(json!({"offsets": {"0": 8}})).unwrap();
    let expected = ["skipped", "expired", "expired", "acked", "purged", "acked", "skipped", "acked", "waiting"];
    assert_eq!(outcomes(client), expected);
    world.restart(1);
    assert_eq!(outcomes(client), expected);

    client.seek(json!({"offsets": {"0": 4}})).unwrap();
    assert_eq!(outcomes(client)[3..], ["acked", "waiting", "waiting", "waiting", "waiting", "waiting"]);
    client.consume();
    assert_eq!(outcomes(client)[3..], ["acked"; 6]);
}

#[test]
fn an_edit_of_the_filters_does_not_change_what_the_trace_says_of_earlier_events() {
    for is_subscribers in [false, true] {
        let world = World::builder(2).start();
        let client = Client::new(&world, json!({"partitions": 1}), json!({"mode": "multicast"})).named("a");
        let edit = |wanted| match is_subscribers {
            true => drop(client.put_subscriber(only(wanted)).unwrap()),
            false => drop(client.put(only(wanted)).unwrap()),
        };
        for (first, wanted, delivered) in [(0, "even", 0), (2, "odd", 3)] {
            edit(wanted);
            client.publish(vec![step(first, "even", &[]), step(first + 1, "odd", &[])]);
            assert_eq!(client.consume(), [delivered]);
        }
        client.publish(vec![step(4, "odd", &[]), step(5, "new", &[])]);
        edit("new");
        assert_eq!(outcomes(client), ["acked", "filtered", "filtered", "acked", "filtered", "waiting"]);
    }
}

/// A stuck key with more events behind it than are kept in memory, of the types `even` and `odd` in turn.
fn with_parked_events(world: &World) -> Client<'_> {
    let client = Client::new(world, json!({"partitions": 1}), json!({"ordered": true, "backoff_ms": [5_000]}));
    let keyed = |number| step(number, ["even", "odd"][number as usize % 2], &[("partitionkey", "stuck")]);
    client.publish((0..300).map(keyed).chain([step(300, "odd", &[])]).collect());
    let got = ranges(&client.pull());
    client.settle(&got[..1], NACK).unwrap();
    client.ack(&got[1..]);
    assert_eq!(outcomes(client)[298..], ["waiting", "waiting", "acked"]);
    client
}

#[test]
fn parked_events_are_traced_by_the_filters_that_judged_them_in_the_end() {
    let world = World::builder(3).start();
    let client = with_parked_events(&world);
    client.put(only("even")).unwrap();
    while client.view().lag != Some(0) {
        client.ack(&ranges(&client.try_pull(10, 6_000).unwrap()));
    }
    client.put(only("none")).unwrap();
    let outcomes = outcomes(client);
    assert_eq!((&outcomes[1][..], &outcomes[298..]), ("acked", &["acked", "filtered", "acked"].map(String::from)[..]));
}

#[test]
fn parked_events_that_a_seek_passes_are_skipped() {
    let world = World::builder(4).start();
    let client = with_parked_events(&world);
    client.seek(json!({"to": "latest"})).unwrap();
    assert_eq!(outcomes(client), [vec!["skipped"; 300], vec!["acked"]].concat());
}

#[test]
fn trace_gives_the_last_reason_of_a_delivery_that_is_retrying_after_a_restart() {
    let world = World::builder(9).start();
    let client = Client::new(&world, json!({"partitions": 1}), json!({"backoff_ms": [0, 3_600_000]}));
    client.publish(vec![step(0, "t", &[])]);
    for reason in ["first", "second"] {
        let nack = weirline_broker::delivery::Settlement::Nack { delay_ms: None, reason: Some(reason.into()) };
        client.settle(&ranges(&client.try_pull(1, 1_000).unwrap()), nack).unwrap();
    }
    world.restart(1);
    let tracer = world.node(1).services(0).unwrap().tracer;
    let trace = json!(client.call(async move |_, context| tracer.trace(&context, "flow", None).await).unwrap());
    let delivery = &trace["events"][0]["deliveries"][0];
    assert_eq!(json!([delivery["state"], delivery["attempts"], delivery["reason"]]), json!(["retrying", 2, "second"]));
}
