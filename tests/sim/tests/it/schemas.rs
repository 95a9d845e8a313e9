//! Every core of every node holds publishes to a topic's schemas.

use serde_json::{Value, json};
use weirline_broker::{Action, Code, Problem, PublishOutcome, SchemaOptions};
use weirline_record::{BatchBuilder, Data, Event, EventBuilder, Limits, Offset, PartitionId, ProducerId};
use weirline_sim::World;

use crate::engine::calls::{publish, put_topic, stored_ids};

fn start(nodes: u32) -> World {
    let world = World::builder(1).nodes(nodes).cores(if nodes > 1 { 2 } else { 1 }).start();
    put_topic(&world, 1, json!({"partitions": 1})).unwrap();
    put(&world, order_schema(), SchemaOptions::default()).unwrap();
    world
}

fn order_schema() -> Value {
    json!({"type": "object", "required": ["total"], "properties": {"total": {"type": "number", "minimum": 0}}})
}

/// Gives the version.
fn put(world: &World, schema: Value, options: SchemaOptions) -> Result<u32, Problem> {
    world.call(1, 0, async move |broker, context| {
        Ok(broker.schemas().put(&context, "t", "order", schema.to_string().as_bytes(), options).await?.0.version)
    })
}

fn typed(id: &str, event_type: &str, data: &Value) -> Event {
    let text = data.to_string();
    EventBuilder::new(id, "/test", event_type).data(Data::Json(text.as_bytes())).build(&Limits::default()).unwrap()
}

fn order(id: &str, total: i64) -> Event {
    typed(id, "order", &json!({"total": total}))
}

#[test]
fn request_with_one_bad_event_is_refused_whole_on_every_node_also_after_a_restart() {
    let world = start(3);
    world.restart(3);
    for node in 1..=3 {
        let failure = publish(&world, node, vec![order("good", 1), order("bad", -1)]).unwrap_err();
        let Problem { code, event_index, detail, .. } = failure.problem;
        assert_eq!((failure.outcome, code, event_index), (PublishOutcome::Rejected, Code::InvalidEvent, Some(1)));
        assert!(["/total", "minimum", "version 1"].iter().all(|part| detail.contains(part)), "{detail}");
    }
    publish(&world, 2, vec![order("good", 1), typed("other", "refund", &json!("anything"))]).unwrap();
    assert_eq!(stored_ids(&world, 1), ["good", "other"]);
}

#[test]
fn narrower_schema_needs_force_and_a_deleted_one_holds_no_more() {
    let (world, mut narrower) = (start(1), order_schema());
    narrower["properties"]["total"]["minimum"] = 10.into();
    assert_eq!(put(&world, order_schema(), SchemaOptions::default()).unwrap(), 1);
    assert_eq!(put(&world, narrower.clone(), SchemaOptions::default()).unwrap_err().code, Code::Conflict);
    assert_eq!(put(&world, narrower.clone(), SchemaOptions { force: true, dry_run: true }).unwrap(), 2);
    publish(&world, 1, vec![order("before", 5)]).unwrap();
    assert_eq!(put(&world, narrower, SchemaOptions { force: true, dry_run: false }).unwrap(), 2);
    assert!(publish(&world, 1, vec![order("during", 5)]).unwrap_err().problem.detail.contains("version 2"));
    world.call(1, 0, async |broker, context| broker.schemas().delete(&context, "t", "order").await).unwrap();
    publish(&world, 1, vec![order("after", -1)]).unwrap();
    assert_eq!(stored_ids(&world, 1), ["before", "after"]);
}

#[test]
fn event_without_data_is_null_unless_it_deletes_a_key() {
    let world = start(1);
    let bare = || EventBuilder::new("a", "/test", "order").attribute("partitionkey", "k").build(&Limits::default());
    assert_eq!(publish(&world, 1, vec![bare().unwrap()]).unwrap_err().problem.code, Code::InvalidEvent);
    put_topic(&world, 1, json!({"compact": true})).unwrap();
    publish(&world, 1, vec![bare().unwrap()]).unwrap();
}

/// Sends a producer's batches without waiting between them.
fn send_all(world: &World, batches: Vec<(u64, Vec<Event>)>) -> Vec<Result<Offset, Code>> {
    world.call(1, 0, async |broker, context| {
        let topic = broker.publisher().route(&context, "t", Action::Publish).await.unwrap().id;
        let send = |(sequence, events): (u64, Vec<Event>)| {
            let mut builder = BatchBuilder::new();
            events.iter().for_each(|event| builder.push(event.view()));
            let batch = builder.finish(ProducerId(9), sequence).into_bytes();
            broker.publisher().publish_batch(&context, topic, PartitionId(0), batch)
        };
        let answers = futures_util::future::join_all(batches.into_iter().map(send)).await;
        answers.into_iter().map(|answer| answer.map(|it| it.offset).map_err(|problem| problem.code)).collect()
    })
}

#[test]
fn batch_that_takes_long_to_check_is_not_overtaken_by_its_producer_s_next() {
    let world = start(1);
    let large = typed("large", "order", &json!({"total": 1, "lines": vec![1; 100_000]}));
    let batches = vec![(0, vec![large]), (1, vec![typed("free", "refund", &json!(1))]), (2, vec![order("small", 1)])];
    assert_eq!(send_all(&world, batches), [Ok(Offset(0)), Ok(Offset(1)), Ok(Offset(2))]);
}
