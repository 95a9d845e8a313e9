//! What a backup copies, and what keeps it free of gaps.

use weirline_archive::sim::StoreFaults;
use weirline_backup::planted::TRUST_EARLIER_CHUNKS;
use weirline_control::{Command, delivery};

use super::*;

#[test]
fn second_backup_stores_only_what_is_new_and_each_restores_by_itself() {
    let (old, store) = source(json!({}));
    publish(&old, "t", 10..110, 2_000);
    let first = back_up(&old, &store);
    let written = store.counts().written_bytes;
    publish(&old, "t", 110..115, 2_000);
    let second = back_up(&old, &store);
    assert!(first.added_bytes > 200_000 && (10_000..11_000).contains(&second.added_bytes), "{first:?} {second:?}");
    assert!(store.counts().written_bytes - written < 14_000);
    assert_eq!((back_up(&old, &store).added_bytes, second.number), (0, 2));

    assert_eq!(ids(&restored(&store, Some(1)), "t"), Vec::from_iter(0..110));
    let new = restored(&store, None);
    assert_eq!(stored(&new, "t"), stored(&old, "t"));
    assert_eq!(back_up(&new, &store).added_bytes, 0, "a restored cluster goes on from its backup");
}

#[test]
fn retention_waits_for_a_running_backup_and_not_for_a_dead_one() {
    let (old, store) = source(json!({"retention_ms": 2_000}));
    let backup = start_backup(&old, resting(&old, SECOND * 20, is_export), &store);
    old.run_for(SECOND * 15);
    assert_eq!(ids(&old, "t").len(), 10);
    old.finish(backup).unwrap().unwrap();
    assert_eq!(ids(&restored(&store, None), "t"), Vec::from_iter(0..10));
    old.run_for(SECOND * 3);
    assert!(ids(&old, "t").is_empty());

    publish(&old, "t", 10..20, 10);
    let backup = start_backup(&old, resting(&old, SECOND * 50, is_export), &store);
    old.run_for(SECOND * 45);
    assert!(ids(&old, "t").is_empty());
    // It wakes up, finds its events gone, and takes a snapshot that does not promise them.
    let outline = old.finish(backup).unwrap().unwrap().outline;
    let (.., copy) = outline.partitions().find(|(_, topic, _)| topic.name == "t").unwrap();
    assert_eq!(copy.offsets, Offset(20)..Offset(20));
    let new = restored(&store, None);
    publish(&new, "t", 20..21, 10);
    assert_eq!(stored(&new, "t"), [(20, 20)]);
}

#[test]
fn purge_and_deletion_during_a_backup_leave_no_gap() {
    let (old, store) = source(json!({}));
    put_topic(&old, "brief", json!({"partitions": 1}));
    publish(&old, "brief", 0..3, 10);
    let backup = start_backup(&old, resting(&old, SECOND * 4, is_export), &store);
    old.run_for(SECOND * 2);
    old.call(1, 0, async |broker, context| broker.topics().purge(&context, "t").await).unwrap();
    delete_topic(&old, "brief");
    publish(&old, "t", 10..12, 10);
    let outline = old.finish(backup).unwrap().unwrap().outline;
    assert!(outline.topics.iter().all(|topic| topic.name != "brief"));
    assert_eq!(stored(&restored(&store, None), "t"), [(10, 10), (11, 11)]);
}

/// The ids in a backup of a cluster that has gone back to an earlier backup, and has given offsets out again.
fn backup_of_a_second_history() -> Vec<u64> {
    let (world, store) = source(json!({}));
    back_up(&world, &store);
    publish(&world, "t", 10..12, 10);
    back_up(&world, &store);
    delete_topic(&world, "t");
    restore_into(&world, &store, Some(1));
    publish(&world, "t", 20..22, 10);
    publish(&world, "t", 22..23, 10);
    back_up(&world, &store);
    ids(&restored(&store, None), "t").split_off(9)
}

#[test]
fn events_of_another_history_at_the_same_offsets_are_not_used_again() {
    assert_eq!(backup_of_a_second_history(), [9, 20, 21, 22]);
    TRUST_EARLIER_CHUNKS.set(true);
    let planted = backup_of_a_second_history();
    TRUST_EARLIER_CHUNKS.set(false);
    assert_eq!(planted, [9, 10, 11, 22]);
}

#[test]
fn interrupted_backup_goes_on_and_a_chunk_that_has_gone_is_copied_again() {
    let (old, store) = source(json!({}));
    publish(&old, "t", 10..60, 2_000);
    drop(start_backup(&old, stalling(&old, SECOND * 100_000), &store));
    old.run_for(SECOND * 35);
    assert!(back_up(&old, &store).added_bytes < 1_000);

    let (largest, _) = store.objects().into_iter().max_by_key(|(_, bytes)| bytes.len()).unwrap();
    store.set_object(&largest, None);
    assert!(back_up(&old, &store).added_bytes > 100_000);
    let new = restored(&store, None);
    assert_eq!((ids(&new, "t"), ids(&new, "u")), (Vec::from_iter(0..60), Vec::from_iter(0..5)));
}

#[test]
fn interrupted_full_backup_goes_on_and_uses_nothing_of_a_finished_one() {
    let (old, store) = source(json!({}));
    publish(&old, "t", 10..60, 2_000);
    let first = back_up(&old, &store);
    let start = |copier: Copier| {
        let repository = copier.repository(&store);
        old.spawn(async move { repository.add(&copier, true).await })
    };
    drop(start(stalling(&old, SECOND * 100_000)));
    old.run_for(SECOND * 35);
    let full = old.finish(start(Copier::new(&old).alone())).unwrap().unwrap();
    assert!(full.added_bytes < 1_000, "{}", full.added_bytes);
    assert!(full.all_chunks().all(|(_, chunk)| first.all_chunks().all(|(_, earlier)| earlier.id != chunk.id)));
}

#[test]
fn backup_that_succeeds_is_sound_whatever_the_store_does() {
    let (old, store) = source(json!({}));
    let (mut stored_whole, keep) = (0, Keep { newest: 2, within_ms: 0 });
    for turn in 1..=30 {
        publish(&old, "t", turn * 10..turn * 10 + 10, 10);
        store.set_faults(StoreFaults::all(0.04));
        let outcome = old.finish(start_backup(&old, Copier::new(&old).alone(), &store)).unwrap();
        stored_whole += u32::from(outcome.is_ok());
        let _ = prune(&old, &Copier::new(&old).alone(), &store, keep);
    }
    store.heal();
    back_up(&old, &store);
    assert_eq!(prune(&old, &Copier::new(&old).alone(), &store, keep).unwrap().kept, 2);
    assert_eq!(audited(&old, &store), Ok(()));
    assert!(stored_whole >= 10, "only {stored_whole} succeeded");
    assert_eq!(ids(&restored(&store, None), "t"), Vec::from_iter(0..310));
}

#[test]
fn metadata_beyond_the_size_of_an_entry_is_backed_up_and_restored() {
    const SUBSCRIPTIONS: usize = 50;
    // Each new segment would bring a checkpoint of all of it.
    let roomy = |seed| World::builder(seed).cores(1).settings(|it| it.storage.segment_bytes = 128 << 20).start();
    let (old, new, store) = (roomy(1), roomy(2), SimStore::new(1));
    put_topic(&old, "t", json!({"partitions": 1}));
    old.call(1, 0, async |broker, context| {
        broker.schemas().put(&context, "t", "order", b"{}", Default::default()).await.unwrap();
        let topic = broker.control().state().topics.named(context.tenant(), "t").unwrap().id;
        for number in 0..SUBSCRIPTIONS {
            let change =
                delivery::ConfigChange { filters: Some(format!("[{}]", " ".repeat(1 << 20))), ..Default::default() };
            let (name, start) = (number.to_string(), Vec::new());
            let put = delivery::Command::PutSubscription { topic, name, change, start, not_before_ms: 0 };
            broker.control().propose(Command::Delivery(put)).await.unwrap();
        }
    });
    assert!(back_up(&old, &store).snapshot_bytes < 100_000);
    restore_into(&new, &store, None);
    let sizes = new.call(1, 0, async |broker, _| {
        Vec::from_iter(broker.control().state().delivery.subscriptions().map(|it| it.config.filters.len()))
    });
    assert_eq!(sizes, [(1 << 20) + 2; SUBSCRIPTIONS]);
    let state = new.node(1).broker(0).unwrap().inspect().metadata().clone();
    assert!(state.topics.all().any(|topic| topic.schemas.contains_key("order")));
}
