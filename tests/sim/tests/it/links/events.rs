//! What arrives at a mirror, and what the mirror may do before and after its promotion.

use std::collections::BTreeMap;

use weirline_broker::{Action, Code};
use weirline_record::{BatchBuilder, Compression, Compressor, PartitionId, ProducerId};
use weirline_services::schedules::Query;
use weirline_sim::Conditions;

use super::*;
use crate::delivery::client::events;
use crate::engine::calls::eventually;

#[test]
fn events_arrive_once_with_their_places_and_times_through_cuts_and_restarts() {
    let (east, west) = sites();
    west.node(1).step_wall_clock(-3_600_000);
    put_topic(&east, "t", json!({"partitions": 3})).unwrap();
    put_topic(&east, "other", json!({"partitions": 1})).unwrap();
    publish(&east, "t", events(0..50, "e")).unwrap();
    put_link(&west, EAST, "t*");
    let troubles: [&dyn Fn(); 4] =
        [&|| east.wan().cut(), &|| west.restart(1), &|| east.wan().heal(), &|| east.restart(1)];
    for (trouble, round) in troubles.into_iter().zip(1..) {
        east.run_for(SECOND * 2);
        publish(&east, "t", events(round * 50..round * 50 + 50, "e")).unwrap();
        trouble();
    }
    put_topic(&east, "t2", json!({"partitions": 2})).unwrap();
    publish(&east, "t2", events(0..5, "e")).unwrap();

    let view = catch_up(&west);
    assert_eq!(Vec::from_iter(view.mirrors.iter().map(|mirror| &*mirror.topic)), ["t", "t2"]);
    assert_eq!(ids(&west, "t"), Vec::from_iter(0..250));
    assert_eq!(kept(&west, "t"), kept(&east, "t"));
    assert_eq!(kept(&west, "t2"), kept(&east, "t2"));
}

#[test]
fn mirror_takes_nothing_of_its_own_until_it_is_promoted_and_then_knows_the_repeats() {
    let (east, west) = sites();
    put_topic(&east, "t", json!({"partitions": 1})).unwrap();
    // The second is no repeat at the source, so it is none at the mirror.
    (0..2).for_each(|_| drop(publish(&east, "t", events(0..2, "e")).unwrap()));
    put_topic(&east, "t", json!({"dedup_window_ms": 3_600_000})).unwrap();
    publish(&east, "t", events(2..3, "e")).unwrap();
    put_link(&west, EAST, "*");
    catch_up(&west);
    assert_eq!(ids(&west, "t"), [0, 0, 1, 1, 2]);
    let found = west.call(1, 0, async |broker, context| broker.finder().find(&context, "t", "1", None).await);
    assert_eq!(Vec::from_iter(found.unwrap().events.iter().map(|it| it.offset.0)), [1, 3]);

    let refused = publish(&west, "t", events(3..4, "e")).unwrap_err().problem;
    assert!(refused.detail.contains("is a mirror"), "{refused}");
    assert_eq!(put_topic(&west, "t", json!({"partitions": 2})).unwrap_err().code, Code::Conflict);
    assert_eq!(promote(&west).lag_events, Some(0));
    publish(&east, "t", events(9..10, "e")).unwrap();
    let stored = publish(&west, "t", events(2..4, "e")).unwrap();
    assert_eq!(Vec::from_iter(stored.iter().map(|it| (it.offset.0, it.duplicate))), [(4, true), (5, false)]);
    west.run_for(SECOND * 5);
    assert_eq!(ids(&west, "t"), [0, 0, 1, 1, 2, 3]);
}

#[test]
fn source_keeps_events_through_an_outage_and_lets_them_go_after_a_promotion() {
    let (east, west) = sites();
    put_topic(&east, "t", json!({"partitions": 1, "retention_ms": 1_000})).unwrap();
    put_link(&west, EAST, "t");
    catch_up(&west);
    east.wan().cut();
    publish(&east, "t", events(0..10, "e")).unwrap();
    east.run_for(SECOND * 100);
    let view = link(&west);
    assert!(view.state == LinkState::Failing && view.lag_seconds.unwrap() >= 100.0, "{view:?}");
    assert_eq!(ids(&east, "t").len(), 10);

    // It reads the mirror, which would otherwise delete them as soon as the source has.
    let reader = Client { world: &west, node: 1, core: 0, topic: "t", name: "s", subscriber: None, work: SECOND };
    reader.put(json!({"start": "earliest"})).unwrap();
    east.wan().heal();
    assert_eq!(catch_up(&west).lag_seconds, Some(0.0));
    eventually(&east, "the source to delete what is mirrored", || ids(&east, "t").is_empty());
    assert_eq!(reader.consume(), Vec::from_iter(0..10));

    promote(&west);
    publish(&east, "t", events(10..20, "e")).unwrap();
    eventually(&east, "the source to keep nothing for the link", || ids(&east, "t").is_empty());
    eventually(&west, "the link to be done", || link(&west).problem.is_none());
}

#[test]
fn slow_link_shows_its_lag_in_events_and_in_seconds() {
    let (east, west) = sites();
    put_topic(&east, "t", json!({"partitions": 1})).unwrap();
    put_link(&west, EAST, "t");
    catch_up(&west);
    east.wan().set_conditions(Conditions { bytes_per_s: 100_000, ..Conditions::default() });
    (0..40).for_each(|id| drop(publish(&east, "t", vec![heavy(id, 100_000)]).unwrap()));
    east.run_for(SECOND * 20);
    let (view, lacking) = (link(&west), 40 - ids(&west, "t").len() as u64);
    assert!((lacking..=lacking + 6).contains(&view.lag_events.unwrap()) && lacking >= 20, "{lacking}: {view:?}");
    assert!((18.0..22.0).contains(&view.lag_seconds.unwrap()), "{view:?}");
}

#[test]
fn far_link_is_bounded_by_its_window_and_carries_batches_compressed() {
    let east = World::builder(1).cores(1).start();
    east.wan().name(EAST, &east);
    let west = World::builder(1).cores(1).beside(&east).start();
    put_topic(&east, "t", json!({"partitions": 1})).unwrap();
    put_link(&west, EAST, "t");
    catch_up(&west);
    let latency = SECOND / 4;
    east.wan().set_conditions(Conditions { latency, window_bytes: 2 << 20, ..Conditions::default() });
    east.wan().cut();
    (0..160).for_each(|id| drop(publish(&east, "t", vec![heavy(id, 50 << 10)]).unwrap()));
    east.wan().heal();
    // Four windows take three round trips. A read for each round trip would take 16.
    east.run_for(latency * 9);
    assert_eq!(ids(&west, "t").len(), 160);

    let (before, text) = (east.wan().bytes(), vec![b'x'; 4_000]);
    let dull = |id: u32| {
        EventBuilder::new(&id.to_string(), "/test", "e").data(Data::Binary(&text)).build(&Limits::default()).unwrap()
    };
    let mut batch = BatchBuilder::new().compressed(&Compressor::new(Compression::Lz4));
    (160..260).for_each(|id| batch.push(dull(id).view()));
    let batch = batch.finish(ProducerId(0), 0).into_bytes();
    let sent = east.call(1, 0, async |broker, context| {
        let route = broker.publisher().route(&context, "t", Action::Publish).await?;
        broker.publisher().publish_batch(&context, route.id, PartitionId(0), batch).await
    });
    sent.unwrap();
    catch_up(&west);
    assert_eq!(ids(&west, "t").len(), 260);
    assert!(east.wan().bytes() - before < 40_000, "{} bytes for 400,000", east.wan().bytes() - before);
}

#[test]
fn added_partitions_follow_and_a_key_keeps_its_partition_after_the_promotion() {
    let (east, west) = sites();
    put_topic(&east, "t", json!({"partitions": 1})).unwrap();
    put_link(&west, EAST, "t");
    for (partitions, is_cut) in [(2, false), (3, true), (5, true)] {
        east.run_for(SECOND * 2);
        if is_cut {
            east.wan().cut();
        }
        publish(&east, "t", events(0..20, "e")).unwrap();
        put_topic(&east, "t", json!({"partitions": partitions})).unwrap();
    }
    let theirs = publish(&east, "t", events(0..20, "e")).unwrap();
    east.wan().heal();
    catch_up(&west);
    assert_eq!(kept(&west, "t"), kept(&east, "t"));

    promote(&west);
    let ours = publish(&west, "t", events(0..20, "e")).unwrap();
    let partitions = |stored: &[Stored]| Vec::from_iter(stored.iter().map(|it| it.partition.0));
    assert_eq!(partitions(&ours), partitions(&theirs));
    assert!(partitions(&ours).contains(&4));
}

#[test]
fn holes_of_compaction_follow_also_at_the_end_of_a_log() {
    let (east, west) = sites();
    let settings = json!({"partitions": 1, "compact": true, "compact_after_ms": 1_000, "delete_retention_ms": 1_000});
    put_topic(&east, "t", settings).unwrap();
    let set = |id: u32, key: &str, data: Data<'_>| {
        let id = id.to_string();
        let event = EventBuilder::new(&id, "/test", "set").attribute("partitionkey", key).data(data);
        publish(&east, "t", vec![event.build(&Limits::default()).unwrap()]).unwrap();
    };
    for (key, id) in ["a", "b", "a", "c", "b", "d"].into_iter().zip(0..) {
        set(id, key, Data::Binary(b"value"));
    }
    set(6, "d", Data::Absent);
    eventually(&east, "compaction", || ids(&east, "t") == [2, 3, 4]);
    put_link(&west, EAST, "t");
    catch_up(&west);
    assert_eq!(kept(&west, "t"), kept(&east, "t"));

    east.wan().cut();
    set(7, "a", Data::Absent);
    set(8, "c", Data::Binary(b"newer"));
    east.run_for(SECOND * 60);
    east.wan().heal();
    eventually(&west, "both to be compacted", || ids(&west, "t") == [4, 8] && ids(&east, "t") == [4, 8]);
    assert_eq!(kept(&west, "t"), kept(&east, "t"));
    let latest = |key: &'static str| {
        let found = west.call(1, 0, async move |broker, context| broker.keys().get(&context, "t", key).await);
        found.unwrap().map(|found| found.offset.0)
    };
    assert_eq!(["a", "b", "c", "d"].map(latest), [None, Some(4), Some(8), None]);
}

#[test]
fn scheduled_events_wait_at_the_mirror_and_enter_once_after_the_promotion() {
    let (east, west) = sites();
    put_topic(&east, "t", json!({"partitions": 2})).unwrap();
    put_link(&west, EAST, "t");
    let due = [(0, 20), (1, 20), (2, 60), (3, 60), (4, 100), (5, 100)];
    publish(&east, "t", due.map(|(id, due_s)| scheduled(id, due_s)).into()).unwrap();
    serve(&east, async |services, context| services.schedules.cancel(&context, "t", "/test", "5").await).unwrap();
    east.run_for(SECOND * 30);
    assert_eq!(ids(&west, "t"), [0, 1]);

    east.node(1).crash();
    west.run_for(SECOND * 40);
    assert_eq!(ids(&west, "t"), [0, 1], "a mirror releases nothing");
    promote(&west);
    west.run_for(SECOND * 5);
    assert_eq!(ids(&west, "t"), [0, 1, 2, 3]);
    let query = Query { identity: None, after: None, max: 10 };
    let page = serve(&west, async move |services, context| services.schedules.list(&context, "t", query).await);
    assert_eq!(page.unwrap().count, 1);
    west.run_for(SECOND * 40);
    assert_eq!(ids(&west, "t"), [0, 1, 2, 3, 4]);
    assert!(kept(&west, "t").iter().all(|kept| kept.stored_ms >= wall_ms(due[kept.id.parse::<usize>().unwrap()].1)));
}

#[test]
fn two_sites_mirror_each_others_topics_and_no_event_goes_round() {
    let (east, west) = sites();
    east.wan().name("https://west.example.com", &west);
    for (world, own) in [(&east, "east"), (&west, "west")] {
        for topic in [own, "both"] {
            put_topic(world, topic, json!({"partitions": 1})).unwrap();
        }
        publish(world, own, events(0..3, "e")).unwrap();
    }
    publish(&east, "both", events(0..1, "e")).unwrap();
    put_link(&west, EAST, "*");
    put_link(&east, "https://west.example.com", "*");
    for (world, other) in [(&east, "west"), (&west, "east")] {
        let view = catch_up(world);
        let problems = BTreeMap::from_iter(view.mirrors.iter().map(|it| (&*it.topic, it.problem.is_some())));
        assert_eq!(problems, [("both", true), (other, false)].into());
        assert_eq!([ids(world, "east"), ids(world, "west")], [[0, 1, 2]; 2]);
    }
    assert!(ids(&west, "both").is_empty());
}
