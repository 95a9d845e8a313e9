//! Pruning, and commands that meet in one store.

use weirline_backup::planted::SKIP_LOCK_CHECK;

use super::*;

const ONE: Keep = Keep { newest: 1, within_ms: 0 };

#[test]
fn pruning_deletes_what_only_old_backups_have_and_no_file_of_the_users() {
    let (old, store) = source(json!({}));
    publish(&old, "t", 10..60, 2_000);
    back_up(&old, &store);
    old.call(1, 0, async |broker, context| broker.topics().purge(&context, "t").await).unwrap();
    old.run_for(SECOND * 100);
    for ids in [60..62, 62..64] {
        publish(&old, "t", ids, 10);
        back_up(&old, &store);
    }
    store.set_object("events/notes.txt", Some("mine".into()));
    let copier = Copier::new(&old);
    let pruned = prune(&old, &copier, &store, Keep { newest: 0, within_ms: 50_000 }).unwrap();
    assert!((pruned.backups, pruned.kept) == (1, 2) && pruned.bytes > 100_000, "{pruned:?}");
    old.run_for(SECOND * 100);
    assert_eq!(prune(&old, &copier, &store, Keep { newest: 0, within_ms: 50_000 }).unwrap().kept, 1);

    assert!(store.objects().contains_key("events/notes.txt"));
    store.set_object("events/notes.txt", None);
    assert_eq!(audited(&old, &store), Ok(()));
    assert_eq!(ids(&restored(&store, None), "t"), [60, 61, 62, 63]);
}

#[test]
fn nothing_is_pruned_while_a_kept_backup_cannot_be_read() {
    let (old, store) = source(json!({}));
    (0..2).for_each(|_| drop(back_up(&old, &store)));
    let newest = store.objects().into_keys().rfind(|name| name.starts_with("backups/")).unwrap();
    store.set_object(&newest, Some("damaged".into()));
    let before = store.objects();
    let error = prune(&old, &Copier::new(&old), &store, ONE).unwrap_err().to_string();
    assert!(error.contains(&newest) && store.objects() == before, "{error}");
    assert_eq!(back_up(&old, &store).added_bytes, 0, "the backup before it still serves");
}

#[test]
fn cluster_that_was_not_restored_from_a_store_cannot_add_to_it() {
    let (old, store) = source(json!({}));
    back_up(&old, &store);
    let empty = world(2);
    let error = empty.finish(start_backup(&empty, Copier::new(&empty), &store)).unwrap().unwrap_err();
    assert!(error.to_string().contains("another cluster"), "{error}");
    assert_eq!(audited(&old, &store), Ok(()));
}

#[test]
fn original_keeps_a_store_that_its_restored_copy_has_added_to() {
    let (old, store) = source(json!({}));
    back_up(&old, &store);
    let copy = restored(&store, None);
    back_up(&old, &store);
    back_up(&copy, &store);
    back_up(&old, &store);
    let error = copy.finish(start_backup(&copy, Copier::new(&copy).alone(), &store)).unwrap().unwrap_err();
    assert!(error.to_string().contains("newer than this one's"), "{error}");
    assert_eq!(back_up(&old, &store).number, 5);
}

#[test]
fn files_of_the_user_s_that_look_like_locks_stay() {
    let (old, store) = source(json!({}));
    let names = ["locks/2024-05-01.txt", "locks/door#1"];
    names.iter().for_each(|name| store.set_object(name, Some("mine".into())));
    back_up(&old, &store);
    prune(&old, &Copier::new(&old).alone(), &store, ONE).unwrap();
    assert!(names.iter().all(|name| store.objects().contains_key(*name)));
}

/// A backup stalls between two topics, and a prune takes it for dead. Gives whether it succeeds, and the store's audit.
fn backup_that_is_taken_for_dead() -> (bool, Result<(), String>) {
    let (old, store) = source(json!({}));
    let backup = start_backup(&old, stalling(&old, SECOND * 20), &store);
    old.run_for(SECOND * 35);
    let error = prune(&old, &Copier::new(&old), &store, ONE).unwrap_err();
    assert!(error.to_string().contains("is in use"), "{error}");
    prune(&old, &Copier::new(&old).alone(), &store, ONE).unwrap();
    let is_stored = old.finish(backup).unwrap().is_ok();
    store.set_object("backups/unfinished", None);
    prune(&old, &Copier::new(&old).alone(), &store, ONE).unwrap();
    (is_stored, audited(&old, &store))
}

#[test]
fn backup_whose_lock_was_taken_over_fails_and_leaves_no_broken_one() {
    assert_eq!(backup_that_is_taken_for_dead(), (false, Ok(())));
    SKIP_LOCK_CHECK.set(true);
    let planted = backup_that_is_taken_for_dead();
    SKIP_LOCK_CHECK.set(false);
    assert!(matches!(&planted, (true, Err(cause)) if cause.contains("is broken")), "{planted:?}");
}
