//! Backups in a simulated store: what they copy, what they hold back, pruning, and restores.

mod pruning;
mod taking;
mod topics;

use std::ops::Range;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use serde_json::{Value, json};
use weirline_archive::sim::SimStore;
use weirline_backup::copier::{self, Call, Error, Keep, Manifest, Pruned};
use weirline_record::{Data, EventBuilder, Limits, Offset};
use weirline_sim::copier::{Copier, audit};
use weirline_sim::{Task, World};

use crate::delivery::client::parse;

const SECOND: Duration = Duration::from_secs(1);

fn world(seed: u64) -> World {
    World::builder(seed).cores(1).start()
}

#[track_caller]
fn put_topic(world: &World, name: &'static str, settings: Value) {
    world.call(1, 0, async move |broker, context| broker.topics().put(&context, name, parse(settings)).await).unwrap();
}

#[track_caller]
fn delete_topic(world: &World, name: &'static str) {
    world.call(1, 0, async move |broker, context| broker.topics().delete(&context, name).await).unwrap();
}

/// A node whose topic `t` has one partition, with these settings and 10 events, and an empty store.
fn source(mut settings: Value) -> (World, SimStore) {
    let world = world(1);
    settings["partitions"] = json!(1);
    put_topic(&world, "t", settings);
    publish(&world, "t", 0..10, 10);
    (world, SimStore::new(1))
}

/// In one batch. Their data cannot be compressed.
#[track_caller]
fn publish(world: &World, topic: &'static str, ids: Range<u64>, bytes: usize) {
    let event = |id: u64| {
        let (name, mut data) = (id.to_string(), vec![0; bytes]);
        fastrand::Rng::with_seed(id).fill(&mut data);
        EventBuilder::new(&name, "/test", "made").data(Data::Bytes(&data)).build(&Limits::default()).unwrap()
    };
    let events: Vec<_> = ids.map(event).collect();
    world.call(1, 0, async move |broker, context| broker.publisher().publish(&context, topic, events).await).unwrap();
}

/// The offset and the id of each event, partition by partition.
#[track_caller]
fn stored(world: &World, topic: &'static str) -> Vec<(u64, u64)> {
    world.call(1, 0, async move |broker, context| {
        broker.control().catch_up().await.unwrap();
        let groups = broker.control().state().topics.named(context.tenant(), topic).unwrap().groups();
        let mut found = Vec::new();
        for group in groups {
            let (mut from, end) = (Offset(0), broker.logs().confirmed_end(group).await.unwrap());
            while from < end {
                let chunk = broker.logs().read_latest(group, from, 1 << 20).await.unwrap();
                let events = chunk.events_from(from.max(chunk.start_offset));
                let events =
                    Vec::from_iter(events.map(|(at, event)| (at.0, event.unwrap().view().id().parse().unwrap())));
                from = events.last().map_or(end, |&(last, _)| Offset(last + 1));
                found.extend(events);
            }
        }
        found
    })
}

fn ids(world: &World, topic: &'static str) -> Vec<u64> {
    stored(world, topic).into_iter().map(|(_, id)| id).collect()
}

fn start_backup(world: &World, copier: Copier, store: &SimStore) -> Task<Result<Manifest, Error>> {
    let repository = copier.repository(store);
    world.spawn(async move { repository.add(&copier, false).await })
}

#[track_caller]
fn back_up(world: &World, store: &SimStore) -> Manifest {
    world.finish(start_backup(world, Copier::new(world).alone(), store)).unwrap().unwrap()
}

/// One that rests before the first call that is `chosen`.
fn resting(world: &World, rest: Duration, chosen: impl Fn(&Call) -> bool + 'static) -> Copier {
    let (cluster, mut rest) = (world.cluster(), Some(rest));
    Copier::new(world).before_call(move |call| -> LocalBoxFuture<'static, ()> {
        Box::pin(cluster.sleep(rest.take_if(|_| chosen(call)).unwrap_or_default()))
    })
}

/// Adds the topic `u`. The copier is slow enough in `t` to save its progress, and then stalls for `stall` in `u`.
fn stalling(world: &World, stall: Duration) -> Copier {
    put_topic(world, "u", json!({"partitions": 1}));
    publish(world, "u", 0..5, 10);
    let last = world.call(1, 0, async |broker, _| broker.control().state().topics.last_id());
    let (cluster, mut rests) = (world.cluster(), [SECOND * 31, stall]);
    Copier::new(world).before_call(move |call| {
        let rest = match call {
            Call::Export { group, .. } => std::mem::take(&mut rests[usize::from(group.topic == last)]),
            _ => Duration::ZERO,
        };
        Box::pin(cluster.sleep(rest))
    })
}

fn is_export(call: &Call) -> bool {
    matches!(call, Call::Export { .. })
}

#[track_caller]
fn restore_into(world: &World, store: &SimStore, number: Option<u64>) {
    let copier = Copier::new(world);
    let repository = copier.repository(store);
    let restore = async move { copier::restore(&copier, &repository, &repository.open(number).await?).await };
    world.finish(world.spawn(restore)).unwrap().unwrap();
}

/// A new node with the backup of this number, or the newest.
#[track_caller]
fn restored(store: &SimStore, number: Option<u64>) -> World {
    let world = world(99);
    restore_into(&world, store, number);
    world
}

fn prune(world: &World, copier: &Copier, store: &SimStore, keep: Keep) -> Result<Pruned, Error> {
    let repository = copier.repository(store);
    world.finish(world.spawn(async move { repository.prune(keep).await })).unwrap()
}

fn audited(world: &World, store: &SimStore) -> Result<(), String> {
    let (copier, store) = (Copier::new(world), store.clone());
    world.finish(world.spawn(async move { audit(&copier, &store).await })).unwrap()
}
