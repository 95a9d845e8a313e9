//! The lists of all topics and subscriptions, and a topic's history.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};
use weirline_broker::{Broker, Context};
use weirline_record::{Data, Event, EventBuilder, Limits};
use weirline_services::overview::{HistoryQuery, ListQuery, Only, Sort};
use weirline_sim::World;

use crate::delivery::client::{Client, NACK, events, parse, ranges};

fn topics(world: &World, query: ListQuery) -> Value {
    let overview = world.node(1).services(0).unwrap().overview;
    json!(world.call(1, 0, async move |_, context| overview.topics(&context, query).await).unwrap())
}

fn subscriptions(world: &World, query: ListQuery) -> Value {
    let overview = world.node(1).services(0).unwrap().overview;
    json!(world.call(1, 0, async move |_, context| overview.subscriptions(&context, query).await).unwrap())
}

fn history(world: &World, query: HistoryQuery) -> Value {
    let overview = world.node(1).services(0).unwrap().overview;
    json!(world.call(1, 0, async move |_, context| overview.history(&context, "t", query).await).unwrap())
}

fn each(rows: &Value, pointer: &str) -> Vec<String> {
    rows.as_array().unwrap().iter().map(|row| row.pointer(pointer).unwrap().as_str().unwrap().to_owned()).collect()
}

fn add_idle_topics(world: &World, numbers: std::ops::Range<u32>) {
    world.call(1, 0, async move |broker, context| {
        for name in numbers.map(|number| format!("idle-{number:03}")) {
            broker.topics().put(&context, &name, parse(json!({"partitions": 1}))).await.unwrap();
            broker.subscriptions().put(&context, &name, "reader", parse(json!({}))).await.unwrap();
        }
    });
}

/// The topic `t`, whose subscription has a lag of 7 and 3 dead letters.
fn troubled(world: &World) -> Client<'_> {
    let client = Client::new(world, json!({"partitions": 3}), json!({"max_attempts": 1}));
    client.publish(events(0..3, "t"));
    while client.view().dead_letters < 3 {
        client.settle(&ranges(&client.try_pull(3, 200).unwrap()), NACK).unwrap();
    }
    client.publish(events(3..10, "t"));
    client
}

#[test]
fn worst_topic_comes_first_wherever_its_name_is_and_pages_cover_the_rest_once() {
    let world = World::builder(1).cores(2).start();
    add_idle_topics(&world, 0..30);
    troubled(&world);
    let first = topics(&world, ListQuery { max: Some(10), ..ListQuery::default() });
    let worst = &first["topics"][0];
    assert_eq!(
        json!([worst["topic"]["name"], worst["events"], worst["lag"], worst["dead_letters"]]),
        json!(["t", 10, 7, 3])
    );
    let page = |skip| {
        each(&topics(&world, ListQuery { skip, max: Some(10), ..ListQuery::default() })["topics"], "/topic/name")
    };
    assert_eq!([0, 10, 20, 30].into_iter().flat_map(page).collect::<BTreeSet<_>>().len(), 31);

    let found = topics(&world, ListQuery { search: Some("E-02".into()), sort: Sort::Name, ..ListQuery::default() });
    assert_eq!(
        json!([found["topics"][0]["topic"]["name"], found["matched"], found["total"]]),
        json!(["idle-020", 10, 31])
    );
    for only in [Only::Troubled, Only::DeadLetters] {
        let found = subscriptions(&world, ListQuery { only, ..ListQuery::default() });
        assert_eq!((each(&found["subscriptions"], "/name"), &found["total"]), (vec!["s".to_owned()], &json!(31)));
    }
}

#[test]
fn subscription_over_many_topics_has_one_row_and_counts_in_each_topic_for_its_share() {
    let world = World::builder(4).cores(2).start();
    add_idle_topics(&world, 0..2);
    troubled(&world);
    let put = async |broker: Broker, context: Context| {
        broker.subscriptions().put(&context, "*", "all", parse(json!({"topics": "*"}))).await
    };
    world.call(1, 0, put).unwrap();
    let found = subscriptions(&world, ListQuery { search: Some("all".into()), ..ListQuery::default() });
    assert_eq!(
        json!([found["matched"], found["subscriptions"][0]["topics"], found["subscriptions"][0]["lag"]]),
        json!([1, "*", 10])
    );
    let rows = topics(&world, ListQuery::default())["topics"].take();
    assert_eq!(json!([rows[0]["lag"], rows[1]["lag"], rows[1]["subscriptions"]]), json!([17, 0, 2]));
}

#[test]
fn figures_without_a_majority_are_unknown_and_not_zero() {
    let world = World::builder(2).nodes(3).start();
    let client = Client::new(&world, json!({"partitions": 3}), json!({}));
    client.publish(events(0..10, "t"));
    assert_eq!(topics(&world, ListQuery::default())["topics"][0]["lag"], 10);
    world.node(2).crash();
    world.node(3).crash();
    // Node 1 still takes itself for the leader of one.
    assert_eq!(topics(&world, ListQuery::default())["topics"][0]["unavailable_partitions"], 3);
    world.run_for(Duration::from_secs(10));
    let row = topics(&world, ListQuery::default())["topics"][0].take();
    let figures = ["unavailable_partitions", "events", "stored_bytes", "lag", "dead_letters"].map(|name| &row[name]);
    assert_eq!(json!(figures), json!([3, null, null, null, null]));
    assert_eq!(subscriptions(&world, ListQuery { only: Only::DeadLetters, ..ListQuery::default() })["matched"], 1);
    assert_eq!(history(&world, HistoryQuery::default())["gaps"].as_array().unwrap().len(), 3);
}

/// The ids on each page, from the newest or the oldest on. Each page is also reached again from the next.
fn walk(world: &World, query: HistoryQuery, backward: bool) -> Vec<Vec<String>> {
    let from = |edge: &Value, backward: bool| {
        let edge = edge.as_str().map(str::to_owned);
        let (before, after) = if backward { (edge, None) } else { (None, edge) };
        history(world, HistoryQuery { before, after, ..query.clone() })
    };
    let (ahead, behind, has_ahead) =
        if backward { ("older", "newer", "has_older") } else { ("newer", "older", "has_newer") };
    let (mut page, mut pages) = (from(&if backward { Value::Null } else { json!("0") }, backward), Vec::new());
    loop {
        pages.push(each(&page["events"], "/event/id"));
        if page[has_ahead] == false {
            return pages;
        }
        page = from(&page[ahead], backward);
        if query.search.is_none() {
            assert_eq!(Some(&each(&from(&page[behind], !backward)["events"], "/event/id")), pages.last());
        }
    }
}

#[test]
fn history_shows_each_event_once_in_either_direction_whatever_its_size() {
    let world = World::builder(3).cores(2).start();
    let client = Client::new(&world, json!({"partitions": 5}), json!({}));
    let (mut random, mut published) = (world.random(), 0_u32);
    for _ in 0..40 {
        let (count, bytes) = [(1, 300_000), (2, 300_000), (1, 10), (30, 10)][random.usize(..4)];
        let event = |number: u32| -> Event {
            let (id, data) = (number.to_string(), vec![b'x'; bytes]);
            let kind = if number.is_multiple_of(7) { "Rare" } else { "usual" };
            EventBuilder::new(&id, "/test", kind).data(Data::Bytes(&data)).build(&Limits::default()).unwrap()
        };
        client.publish((published..published + count).map(event).collect());
        published += count;
        world.run_for(Duration::from_millis(2));
    }
    for (search, backward) in [(None, true), (None, false), (Some("rARE"), true), (Some("rARE"), false)] {
        let query = HistoryQuery { search: search.map(Into::into), max: Some(25), ..HistoryQuery::default() };
        let mut seen: Vec<u32> = walk(&world, query, backward).concat().iter().map(|id| id.parse().unwrap()).collect();
        seen.sort_unstable();
        let expected = (0..published).filter(|number| search.is_none() || number.is_multiple_of(7));
        assert_eq!(seen, Vec::from_iter(expected), "{search:?}, {backward}");
    }
    client.publish(events(9_000..9_001, "t"));
    assert_eq!(history(&world, HistoryQuery::default())["events"][0]["event"]["id"], "9000");
}
