//! A disk that fills.

use bytes::Bytes;
use weirline_record::Offset;
use weirline_store::sim::SimDisk;
use weirline_store::{Options, WriteError};

use crate::support::*;

#[test]
fn log_says_no_before_it_accepts_and_leaves_the_reserve() {
    let disk = SimDisk::new(1);
    disk.set_capacity(Some(2 << 20));
    let mut fixture = Fixture::with(disk, Options { reserve_bytes: 1 << 20, ..options(128 << 10) });
    while fixture.log.has_room(10_000) {
        fixture.commit(1, 10_000);
        assert!(matches!(block_on(fixture.log.upkeep()), Ok(()) | Err(WriteError::Full)));
    }
    assert!((900 << 10..1100 << 10).contains(&fixture.disk.used_bytes()), "{}", fixture.disk.used_bytes());
    assert_eq!(block_on(fixture.log.reserve(100_000)), Err(WriteError::Full));
    assert!(!fixture.log.needs_upkeep());
    fixture.disk.set_capacity(Some(3 << 20));
    block_on(fixture.log.reserve(100_000)).unwrap();
    assert!(fixture.log.has_room(100_000));
    fixture.assert_sound();
}

#[test]
fn accepted_entries_use_only_half_of_the_reserve() {
    let mut fixture = Fixture::with(SimDisk::new(1), Options { reserve_bytes: 1 << 20, ..options(8 << 20) });
    fixture.disk.set_capacity(Some(1 << 20));
    fixture.commit(1, 400_000);
    fixture.append(1, 200_000);
    assert_eq!(block_on(fixture.log.flush()), Err(WriteError::Full));
}

#[test]
fn flush_on_a_disk_that_others_filled_loses_nothing_and_resumes() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit(1, 10);
    fixture.disk.set_capacity(Some(0));
    fixture.append(3, 100_000);
    assert_eq!(block_on(fixture.log.flush()), Err(WriteError::Full));
    assert!(!fixture.log.has_room(1) && fixture.log.fault().is_none() && fixture.log.synced_index() == 1);
    fixture.disk.set_capacity(None);
    fixture.commit(1, 10);
    fixture.restart();
    fixture.assert_sound();
}

#[test]
fn wholly_full_disk_still_recovers_reads_drops_and_closes() {
    let mut fixture = Fixture::filled();
    fixture.log.checkpoint(52 - 2, Bytes::new());
    fixture.upkeep();
    fixture.commit(1, 100);
    fixture.flip_in(53);
    fixture.entries.pop();
    fixture.disk.set_capacity(Some(0));
    fixture.restart();
    assert_eq!(fixture.log.torn_tail().map(|torn_tail| torn_tail.kept_in), Some(None));
    block_on(fixture.log.roll()).unwrap();
    block_on(fixture.log.drop_before(Offset(84))).unwrap();
    fixture.close();
    assert_eq!(fixture.files(".log").len(), 1);
    fixture.assert_sound();
}

#[test]
fn upkeep_that_finds_no_room_stops_asking_until_there_is_some() {
    let fixture = Fixture::filled();
    fixture.disk.set_capacity(Some(0));
    fixture.log.checkpoint(9, Bytes::new());
    assert_eq!(block_on(fixture.log.upkeep()), Err(WriteError::Full));
    assert!(!fixture.log.needs_upkeep());
    fixture.disk.set_capacity(None);
    block_on(fixture.log.reserve(1)).unwrap();
    fixture.upkeep();
    assert_eq!(fixture.log.checkpoint_index(), 9);
}

#[test]
fn write_of_one_block_may_use_most_of_the_reserve() {
    let mut fixture = Fixture::with(SimDisk::new(1), Options { reserve_bytes: 1 << 20, ..options(8 << 20) });
    fixture.disk.set_capacity(Some(128 << 10));
    fixture.commit(1, 0);
    assert!(!fixture.log.has_room(10_000));
    fixture.assert_sound();
}

#[test]
fn log_that_is_told_of_free_space_refuses_and_accepts_at_once() {
    let fixture = Fixture::with(SimDisk::new(1), Options { reserve_bytes: 1 << 20, ..options(8 << 20) });
    fixture.log.note_free_space(1 << 20);
    assert!(!fixture.log.has_room(1));
    fixture.log.note_free_space(2 << 20);
    assert!(fixture.log.has_room(1));
}

#[test]
fn damaged_checkpoint_lets_no_segment_go_until_it_is_replaced() {
    let mut fixture = Fixture::filled();
    fixture.log.checkpoint(40, Bytes::new());
    fixture.upkeep();
    fixture.cut_file(&fixture.files(".checkpoint")[0], 0);
    assert!(fixture.restart().checkpoint.is_err());
    block_on(fixture.log.drop_through(40)).unwrap();
    assert_eq!(fixture.log.first_index(), 1);
    fixture.log.checkpoint(40, Bytes::new());
    block_on(fixture.log.drop_through(40)).unwrap();
    assert!(fixture.log.first_index() > 1);
}
