//! A group is its tenant's, within the caller's grants and the tenant's quotas.

use bytes::Bytes;
use serde_json::{Value, from_value, json};
use weirline_broker::{Code, Credentials};
use weirline_groups::{GroupError, Heartbeat, JOINING, Join};
use weirline_sim::World;

use super::client::{Client, at, beat, join, place, run, who, world};

/// With the tenant `acme`, which has the topics `t` and `u`.
fn acme(seed: u64, quotas: Value) -> World {
    let (world, request) = (world(seed, 1), from_value(json!({"quotas": quotas})).unwrap());
    world.call(1, 0, async |broker, operator| {
        broker.access().tenants().put(&operator, "acme", request).await.unwrap();
        let context = broker.access().enter_tenant(operator, "acme", None).await.unwrap();
        for name in ["t", "u"] {
            broker.topics().put(&context, name, from_value(json!({"partitions": 1})).unwrap()).await.unwrap();
        }
    });
    world
}

fn holder(world: &World, group: &'static str, grant: Value) -> Client {
    let request = from_value(json!({"grants": [grant]})).unwrap();
    let made =
        world.call(1, 0, async |broker, operator| broker.access().tokens().issue(&operator, "acme", request).await);
    Client { token: made.unwrap().token, ..Client::new(world, group) }
}

fn consumer_of(world: &World, group: &'static str, topics: &str) -> Client {
    holder(world, group, json!({"topics": topics, "actions": ["consume"]}))
}

#[track_caller]
fn code<T: std::fmt::Debug>(answer: Result<T, GroupError>) -> Code {
    match answer {
        Err(GroupError::Problem(problem)) => problem.code,
        other => panic!("{other:?}"),
    }
}

fn listed(world: &World, client: &Client) -> usize {
    run(world, client.ask(async |groups, context, _| groups.directory.list(&context).await)).unwrap().len()
}

#[test]
fn grants_on_another_topic_or_name_do_not_reach_a_group() {
    let world = acme(1, json!({}));
    let owner = consumer_of(&world, "g", "t");
    let joined = run(&world, owner.enter(Join { session_timeout_ms: 60_000, ..join("") })).unwrap();
    let commit = |topic| run(&world, owner.commit(&joined.member, joined.generation, place(topic, 0), at(1)));
    assert!(matches!((commit("t"), commit("u")), (Ok(()), Err(GroupError::TopicForbidden(_)))));
    assert_eq!(code(run(&world, owner.delete())), Code::Forbidden);

    let neighbour = holder(&world, "g", json!({"topics": "u", "actions": ["consume", "subscribe"]}));
    let limited = holder(&world, "g", json!({"topics": "t", "subscriptions": "other*", "actions": ["consume"]}));
    for stranger in [&neighbour, &limited] {
        stranger.coordinator.set(owner.coordinator.get());
        assert_eq!(code(run(&world, stranger.join(join("")))), Code::Forbidden);
        assert_eq!(code(run(&world, stranger.describe())), Code::Forbidden);
        assert_eq!(listed(&world, stranger), 0);
    }
    assert_eq!((listed(&world, &owner), run(&world, neighbour.commits())), (1, Ok(Vec::new())));
    assert_eq!(run(&world, Client::new(&world, "g").describe()), Err(GroupError::NotFound), "it is another tenant's");
    run(&world, owner.leave(who(&joined.member))).unwrap();
    assert_eq!(code(run(&world, neighbour.delete())), Code::Forbidden);
    assert_eq!(code(run(&world, neighbour.join(join("")))), Code::Forbidden, "its commits still say whose it is");
    assert_eq!(code(run(&world, neighbour.commit("", -1, place("u", 0), at(1)))), Code::Forbidden);

    let elsewhere = consumer_of(&world, "h", "u");
    assert!(matches!(run(&world, elsewhere.heartbeat(beat("a", JOINING))), Err(GroupError::TopicForbidden(_))));
    let everything = Heartbeat { topics: None, pattern: Some(".*".into()), ..beat("a", JOINING) };
    assert_eq!(run(&world, elsewhere.heartbeat(everything)).unwrap().assignment.unwrap().len(), 1);
}

#[test]
fn group_counts_as_a_subscription_and_goes_with_its_tenant() {
    let world = acme(2, json!({"subscriptions": 1}));
    run(&world, consumer_of(&world, "g", "*").commit("", -1, place("t", 0), at(1))).unwrap();
    assert_eq!(code(run(&world, consumer_of(&world, "h", "*").join(join("")))), Code::Quota);
    world.call(1, 0, async |broker, _| {
        let operator = broker.access().admit(Credentials::default()).unwrap();
        let context = broker.access().enter_tenant(operator.clone(), "acme", None).await.unwrap();
        let refused = broker.subscriptions().put(&context, "t", "s", Default::default()).await;
        assert_eq!(refused.unwrap_err().code, Code::Quota);
        for name in ["t", "u"] {
            broker.topics().delete(&context, name).await.unwrap();
        }
        broker.access().tenants().delete(&operator, "acme").await.unwrap();
        assert_eq!(broker.inspect().metadata().consumer_groups.all().count(), 0);
    });
}

#[test]
fn tenant_that_fills_its_room_is_refused_and_leaves_others_theirs() {
    let world = acme(3, json!({}));
    let client = consumer_of(&world, "g", "*");
    let joined = run(&world, client.join(Join { session_timeout_ms: 60_000, ..join("") })).unwrap();
    let heavy = |bytes| Join { protocols: vec![("range".into(), Bytes::from(vec![0; bytes]))], ..join("") };
    assert_eq!(code(run(&world, client.join(heavy(1 << 20)))), Code::Invalid);
    let all_the_room = vec![(joined.member.clone(), Bytes::from(vec![0; 32 << 20]))];
    assert_eq!(run(&world, client.sync(&joined, all_the_room)).map(drop), Err(GroupError::NoRoom));
    run(&world, Client::new(&world, "g").enter(heavy(1000))).unwrap();
}
