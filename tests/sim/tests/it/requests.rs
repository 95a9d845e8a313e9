//! Who may use a request's id, as time passes and claims are dropped.

use futures_util::future::join_all;
use weirline_broker::{Action, Code, Context};
use weirline_record::{BatchBuilder, Event, EventBuilder, Limits, Offset, PartitionId, ProducerId};
use weirline_requests::Requests;
use weirline_sim::World;

use crate::support::{create_topic, event, stored_ids};

const DAY_MS: i64 = 86_400_000;

fn from(source: &str) -> Event {
    EventBuilder::new("1", source, "asked").attribute("replyto", "t.replies").build(&Limits::default()).unwrap()
}

async fn ask_at(requests: &Requests, context: &Context, source: &str) -> Result<(), Code> {
    requests.send(context, "t", from(source), None).await.map(drop).map_err(|failure| failure.problem.code)
}

fn ask(world: &World, source: &'static str) -> Result<(), Code> {
    let requests = world.node(1).services(0).unwrap().requests;
    world.call(1, 0, async move |_, context| ask_at(&requests, &context, source).await)
}

fn world_where_ann_has_asked() -> World {
    // Without a journal each claim takes a block, so that far fewer reach retention's limit.
    let world = World::builder(1).settings(|settings| settings.storage.journal_bytes = 0).start();
    create_topic(&world, "t");
    ask(&world, "/ann").unwrap();
    world
}

#[test]
fn repeat_renews_its_id_and_an_id_that_has_expired_is_free() {
    let world = world_where_ann_has_asked();
    let ask_after = |days, source| {
        world.node(1).step_wall_clock(days * DAY_MS);
        ask(&world, source)
    };
    assert_eq!(ask_after(6, "/ann"), Ok(()));
    assert_eq!(ask_after(6, "/bob"), Err(Code::Conflict));
    assert_eq!([ask_after(2, "/bob"), ask_after(0, "/bob")], [Ok(()), Ok(())]);
    assert_eq!(ask_after(0, "/ann"), Err(Code::Conflict));
}

#[test]
fn oldest_ids_are_given_up_at_the_limit_and_their_index_stops_growing() {
    const LIMIT_IDS: u64 = 8_192;
    let builder = World::builder(1);
    let world =
        builder.settings(|it| (it.storage.internal_dedup_events, it.storage.dedup_events) = (4_096, 512)).start();
    create_topic(&world, "t");
    ask(&world, "/ann").unwrap();
    let claim = |ids: std::ops::Range<u64>| {
        for first in ids.step_by(512) {
            let asking = |id: u64| {
                let id = format!("other-{id}");
                EventBuilder::new(&id, "/cy", "asked").attribute("replyto", "r").build(&Limits::default()).unwrap()
            };
            let events = (first..first + 512).map(asking).collect();
            world.call(1, 0, async |broker, context| broker.publisher().publish(&context, "t", events).await).unwrap();
            world.run_for(std::time::Duration::from_millis(100));
        }
    };
    claim(0..LIMIT_IDS * 3 / 4);
    assert_eq!(ask(&world, "/bob"), Err(Code::Conflict));
    claim(LIMIT_IDS..LIMIT_IDS * 5);
    assert_eq!(ask(&world, "/dee"), Ok(()));
    let files = world.node(1).disk().files();
    let index = files.iter().filter(|(path, _)| path.extension() == Some("dedup".as_ref()));
    let bytes: u64 = index.map(|(_, bytes)| bytes).sum();
    assert!((1..2 * 110 * LIMIT_IDS).contains(&bytes), "{bytes}");
}

#[test]
fn id_stays_its_callers_after_retention_has_dropped_the_claim() {
    let world = world_where_ann_has_asked();
    // Passing a request on takes its stored claim, so this tells when that has gone.
    let is_stored = || {
        world.call(1, 0, async |broker, context| {
            broker.publisher().publish(&context, "t", vec![from("/ann")]).await.is_ok()
        })
    };
    for round in 0.. {
        if !is_stored() {
            break;
        }
        assert!(round < 40, "the claim should have gone");
        // Each is a commit of its own, in the partition of the claim.
        let requests = world.node(1).services(0).unwrap().requests;
        world.call(1, 0, async move |_, context| {
            for _ in 0..1000 {
                assert_eq!(ask_at(&requests, &context, "/bob").await, Err(Code::Conflict));
            }
        });
    }
    assert_eq!(
        [ask(&world, "/bob"), ask(&world, "/ann"), ask(&world, "/bob")].map(|it| it.is_ok()),
        [false, true, false]
    );
}

#[test]
fn batch_that_waits_for_its_claims_is_not_overtaken_by_its_producers_next() {
    let world = World::builder(1).start();
    create_topic(&world, "t");
    let offsets = world.call(1, 0, async |broker, context| {
        let topic = broker.publisher().route(&context, "t", Action::Publish).await.unwrap().id;
        let send = |(event, sequence): (Event, u64)| {
            let mut batch = BatchBuilder::new();
            batch.push(event.view());
            broker.publisher().publish_batch(
                &context,
                topic,
                PartitionId(0),
                batch.finish(ProducerId(7), sequence).into_bytes(),
            )
        };
        let answers = join_all([from("/bob"), event("a"), from("/cy"), event("b")].into_iter().zip(0..).map(send));
        answers.await.into_iter().map(|answer| answer.unwrap().offset).collect::<Vec<_>>()
    });
    assert_eq!(offsets, [0, 1, 2, 3].map(Offset));
    assert_eq!(stored_ids(&world, 1, "t"), ["1", "a", "1", "b"]);
    assert_eq!(ask(&world, "/ann"), Err(Code::Conflict));
}
