//! Subscriptions at a mirror: their cursors and dead letters, and their consumers after a promotion.

use std::collections::BTreeSet;

use weirline_broker::delivery::Settlement;
use weirline_cursors::planted::COPY_CURSOR_PAST_END;
use weirline_sim::Conditions;

use super::*;
use crate::delivery::client::{NACK, events, numbers, ranges};
use crate::engine::calls::eventually;
use crate::groups::client as group;
use crate::planted::with_switch;

#[test]
fn consumers_go_on_where_they_were_with_their_dead_letters() {
    let (east, west) = sites();
    let client = Client::new(&east, json!({"partitions": 1}), json!({"max_attempts": 1, "ack_timeout_ms": 600_000}));
    put_link(&west, EAST, "t");
    client.publish(events(0..10, "e"));
    let pulled = ranges(&client.try_pull(7, 0).unwrap());
    client.ack(&[pulled[0], pulled[1], pulled[4]]);
    client.settle(&[pulled[2], pulled[5]], NACK).unwrap();
    catch_up(&west);

    let mirrored = at(&west, client);
    let refused = mirrored.try_pull(1, 0).map(drop).unwrap_err();
    assert!(refused.detail.contains("follows its source"), "{refused}");
    assert!(mirrored.seek(json!({"to": "latest"})).is_err());
    let letters = |client: Client<'_>| {
        Vec::from_iter(client.dead_letters().into_iter().map(|it| (it.offset.0, it.attempts, it.reason, it.time)))
    };
    assert_eq!((letters(mirrored), mirrored.view().lag), (letters(client), Some(5)));
    assert_eq!(letters(mirrored).len(), 2);

    east.node(1).crash();
    promote(&west);
    assert_eq!(mirrored.consume(), [3, 6, 7, 8, 9]);
    assert_eq!(mirrored.replay(json!({})), 2);
    assert_eq!(mirrored.consume(), [2, 5]);
    mirrored.publish(events(10..11, "e"));
    mirrored.settle(&ranges(&mirrored.pull()), NACK).unwrap();
    assert_eq!(Vec::from_iter(letters(mirrored).into_iter().map(|it| it.0)), [10]);
}

#[test]
fn subscribers_seeks_and_deletions_follow() {
    let (east, west) = sites();
    let client = Client::new(&east, json!({"partitions": 2}), json!({"mode": "broadcast"}));
    let (one, two, gone) = (client.named("one"), client.named("two"), Client { name: "gone", ..client });
    for subscriber in [one, two] {
        subscriber.put_subscriber(json!({})).unwrap();
    }
    gone.put(json!({})).unwrap();
    put_link(&west, EAST, "t");
    client.publish(events(0..10, "e"));
    assert_eq!([one.consume().len(), two.consume().len()], [10, 10]);
    catch_up(&west);

    client.seek(json!({"to": "earliest", "subscriber": "two"})).unwrap();
    client.call(async |broker, context| broker.subscriptions().delete(&context, "t", "gone").await).unwrap();
    client.publish(events(10..12, "e"));
    promote(&west);
    assert_eq!(at(&west, one).consume(), [10, 11]);
    assert_eq!(at(&west, two).consume(), Vec::from_iter(0..12));
    assert!(west.call(1, 0, async |broker, context| broker.subscriptions().get(&context, "t", "gone").await).is_err());
}

#[test]
fn subscription_over_many_topics_follows_and_takes_in_the_other_topics_at_the_promotion() {
    let (east, west) = sites();
    let client = Client::over(&east, "t*", json!({"max_attempts": 1}));
    Client { name: "wide", topic: "*", ..client }.put(json!({"topics": "*"})).unwrap();
    // In this order, the two clusters number the cursors differently.
    for (world, topic, first) in [(&east, "tz", 0), (&east, "t", 10), (&west, "t.own", 20)] {
        put_topic(world, topic, json!({"partitions": 2})).unwrap();
        publish(world, topic, events(first..first + 4, "e")).unwrap();
    }
    let pulled = client.pull();
    for (range, event) in pulled.runs.iter().flat_map(|run| run.iter()) {
        client.settle(&[range], if ["1", "12"].contains(&event.id()) { NACK } else { Settlement::Ack }).unwrap();
    }
    publish(&east, "tz", events(4..6, "e")).unwrap();
    put_link(&west, EAST, "t*");
    assert!(catch_up(&west).problem.unwrap().starts_with("1 of the source's subscriptions over many topics"));

    let mirrored = at(&west, client);
    let letters = |client: Client<'_>| {
        BTreeSet::from_iter(
            client.dead_letters().into_iter().map(|it| (it.topic, it.partition, it.offset, it.sequence)),
        )
    };
    eventually(&west, "the dead letters", || letters(mirrored).len() == 2);
    assert_eq!((letters(mirrored), mirrored.view().lag), (letters(client), Some(2)));
    assert!(mirrored.try_pull(1, 0).is_err() && mirrored.put(json!({"max_attempts": 2})).is_err());
    east.node(1).crash();
    promote(&west);
    assert_eq!(mirrored.consume(), [4, 5, 20, 21, 22, 23]);
    assert_eq!((mirrored.replay(json!({})), mirrored.consume()), (2, vec![1, 12]));
}

#[test]
fn sink_over_many_topics_is_sent_nothing_of_a_mirror_before_the_promotion() {
    let (east, west) = sites();
    let sink = json!({"url": "https://hook.example.com/in"});
    put_topic(&east, "t", json!({"partitions": 1})).unwrap();
    let early = Client::over(&west, "*", json!({"sink": sink}));
    let [reader, late] = ["reader", "late"].map(|name| Client { name, ..early });
    reader.put(json!({"topics": "*"})).unwrap();
    put_link(&west, EAST, "t");
    catch_up(&west);
    late.put(json!({"topics": "*", "sink": sink})).unwrap();
    let topics = || [early, late, reader].map(|client| client.view().matched_topics.unwrap().len());
    assert_eq!(topics(), [0, 0, 1]);
    assert!(reader.put(json!({"sink": sink})).unwrap_err().detail.contains("reads a mirror"));
    promote(&west);
    assert_eq!(topics(), [1, 1, 1]);
}

#[test]
fn commits_of_consumer_groups_follow_within_the_mirror_and_replace_none_made_there() {
    let (east, west) = sites();
    put_topic(&east, "t", json!({"partitions": 1})).unwrap();
    publish(&east, "t", events(0..10, "e")).unwrap();
    let commit = |world: &World, name, offset| {
        let client = group::Client::new(world, name);
        group::run(world, client.commit("", -1, group::place("t", 0), group::at(offset))).unwrap();
    };
    let committed = |name| {
        let found = group::run(&west, group::Client::new(&west, name).commits()).unwrap();
        found.into_iter().next().map(|(_, it)| (it.offset, it.leader_epoch, it.metadata))
    };
    commit(&east, "billing", 4);
    commit(&east, "eager", 99);
    commit(&east, "both", 1);
    put_link(&west, EAST, "t");
    catch_up(&west);
    assert_eq!(committed("billing"), Some((4, None, "at 4".into())));
    assert_eq!(committed("eager").unwrap().0, 10);

    commit(&west, "both", 2);
    commit(&east, "both", 8);
    commit(&east, "billing", 7);
    promote(&west);
    assert_eq!(["billing", "both"].map(|name| committed(name).unwrap().0), [7, 2]);
}

/// The source dies while its consumer is far ahead of the link. Gives what is consumed of five later events.
fn consumed_after_a_promotion_with_lag() -> Vec<u32> {
    let (east, west) = sites();
    let client = Client::new(&east, json!({"partitions": 1}), json!({}));
    put_link(&west, EAST, "t");
    catch_up(&west);
    east.wan().set_conditions(Conditions { bytes_per_s: 100_000, ..Conditions::default() });
    (0..20).for_each(|id| client.publish(vec![heavy(id, 100_000)]));
    while !client.consume().is_empty() {}
    east.run_for(SECOND * 8);
    east.node(1).crash();
    east.run_for(SECOND * 5);

    assert!(promote(&west).lag_events > Some(5));
    let mirrored = at(&west, client);
    mirrored.publish(events(100..105, "e"));
    let deliveries = mirrored.pull();
    mirrored.settle(&ranges(&deliveries), Settlement::Ack).unwrap();
    numbers(&deliveries).into_iter().filter(|&number| number >= 100).collect()
}

#[test]
fn cursor_is_never_ahead_of_the_events_so_none_is_skipped_after_a_promotion() {
    assert_eq!(consumed_after_a_promotion_with_lag(), Vec::from_iter(100..105));
    assert_eq!(with_switch(&COPY_CURSOR_PAST_END, consumed_after_a_promotion_with_lag), [0; 0]);
}

#[test]
fn subscription_over_another_pattern_does_not_give_way_to_the_source_s() {
    let (east, west) = sites();
    let theirs = Client::over(&east, "t*", json!({}));
    put_topic(&east, "t", json!({"partitions": 1})).unwrap();
    Client::over(&west, "payments*", json!({}));
    put_link(&west, EAST, "t*");
    eventually(&west, "the clash", || link(&west).problem.is_some_and(|it| it.contains("is in use here")));
    let state = west.node(1).broker(0).unwrap().inspect().metadata().clone();
    let kept = state.delivery.wildcard_named(weirline_control::DEFAULT_TENANT, theirs.name).unwrap();
    assert_eq!(&*kept.wildcard.as_ref().unwrap().pattern, "payments*");
}
