//! The end of the log after a crash: what is cut, what is reported, and what is refused.

use weirline_store::{Cause, HardState, OpenError};

use crate::support::*;

/// Six writes of two blocks each, with two entries in each, all in the open segment.
fn six_writes() -> Fixture {
    let mut fixture = Fixture::new(1 << 20);
    (0..6).for_each(|_| fixture.commit(2, 3000));
    fixture
}

#[track_caller]
fn assert_tail_lost(fixture: &mut Fixture) {
    let before = fixture.disk.files();
    match fixture.try_restart() {
        Err(OpenError::Damaged(damage)) => assert_eq!(damage.cause, Cause::Tail),
        other => panic!("the log should not open, but gave {other:?}"),
    }
    assert_eq!(fixture.disk.files(), before);
}

#[test]
fn bad_last_write_is_cut_kept_aside_and_reported_until_settled() {
    let mut fixture = six_writes();
    let (path, start) = fixture.find_write(11);
    fixture.flip_in(12);
    let cut_bytes = fixture.disk.content(&path).unwrap()[start as usize..][..2 * BLOCK as usize].to_vec();
    fixture.restart();
    let torn_tail = fixture.log.torn_tail().unwrap();
    assert_eq!((&torn_tail.file, torn_tail.position, torn_tail.after_index), (&path, start, 10));
    assert_eq!(torn_tail.last, Some(fixture.entries[11].end()));
    assert_eq!(fixture.disk.content(torn_tail.kept_in.as_ref().unwrap()).unwrap(), cut_bytes);
    fixture.entries.truncate(10);
    fixture.commit(1, 10);
    fixture.restart();
    assert_eq!(fixture.log.torn_tail(), Some(torn_tail));
    block_on(fixture.log.settle_torn_tail()).unwrap();
    fixture.restart();
    assert_eq!(fixture.log.torn_tail(), None);
    fixture.assert_sound();
}

#[test]
fn cut_bytes_never_come_back() {
    for seed in 0..8 {
        let mut fixture = Fixture::with(weirline_store::sim::SimDisk::new(seed), options(1 << 20));
        fixture.commit(1, 100);
        fixture.commit(4, 9000);
        fixture.flip_in(2);
        fixture.restart();
        fixture.restart();
        block_on(fixture.log.settle_torn_tail()).unwrap();
        fixture.entries.truncate(1);
        fixture.commit(1, 100);
        fixture.restart();
        assert_eq!(fixture.log.torn_tail(), None);
        fixture.assert_sound();
    }
}

#[test]
fn after_a_clean_close_a_bad_last_write_is_damage_and_not_a_torn_tail() {
    let mut fixture = six_writes();
    fixture.close();
    fixture.flip_in(12);
    fixture.restart();
    assert_eq!((fixture.log.torn_tail(), fixture.log.last_index(), fixture.damaged_entries()), (None, 12, vec![12]));
}

#[test]
fn entries_that_survived_one_recovery_are_never_cut_by_the_next() {
    let mut fixture = six_writes();
    fixture.restart();
    fixture.flip_in(12);
    fixture.restart();
    assert_eq!((fixture.log.torn_tail(), fixture.damaged_entries()), (None, vec![12]));
}

#[test]
fn bad_write_with_a_later_one_is_never_cut() {
    let mut fixture = six_writes();
    let path = fixture.flip_in(10);
    let (_, position) = fixture.find(10);
    fixture.restart();
    let damage = fixture.damage_at(10);
    assert_eq!((damage.file, damage.position, damage.entries), (path, position - 56, 10..11));
    assert_eq!((fixture.log.torn_tail(), fixture.log.last_index()), (None, 12));
}

#[test]
fn trailer_of_a_torn_write_proves_that_the_one_before_was_synced() {
    let mut fixture = six_writes();
    let (path, last) = fixture.find_write(11);
    fixture.flip_in(10);
    fixture.overwrite(&path, last, &[0; 4096]);
    fixture.restart();
    assert_eq!((fixture.log.last_index(), fixture.damaged_entries()), (10, vec![10]));
    assert_eq!(fixture.log.torn_tail().unwrap().position, last);
}

#[test]
fn synced_write_that_nothing_describes_keeps_the_log_shut() {
    let mut fixture = six_writes();
    let (path, start) = fixture.find_write(9);
    fixture.overwrite(&path, start, &[0; 3 * 4096]);
    assert_tail_lost(&mut fixture);
}

#[test]
fn truncated_or_missing_open_segment_keeps_the_log_shut() {
    for kept_blocks in [None, Some(0), Some(9), Some(10), Some(13)] {
        let mut fixture = six_writes();
        let (path, _) = fixture.find(1);
        match kept_blocks {
            Some(blocks) => fixture.cut_file(&path, blocks * BLOCK),
            None => fixture.remove_file(&path),
        }
        assert_tail_lost(&mut fixture);
    }
}

#[test]
fn missing_next_segment_keeps_the_log_shut() {
    let mut fixture = Fixture::new(32 << 10);
    (0..4).for_each(|_| fixture.commit(2, 3000));
    fixture.remove_file(&fixture.find(8).0);
    assert_tail_lost(&mut fixture);
}

#[test]
fn unreadable_tail_is_an_error_and_not_a_cut() {
    let mut fixture = six_writes();
    let (path, position) = fixture.find(12);
    fixture.disk.make_unreadable(&path, position).unwrap();
    assert!(matches!(fixture.try_restart(), Err(OpenError::Io(_))));
}

#[test]
fn vote_survives_the_loss_of_the_whole_last_write() {
    let mut fixture = six_writes();
    let hard_state = HardState { term: 5, vote: 3, commit: 0 };
    fixture.log.set_hard_state(hard_state);
    block_on(fixture.log.flush()).unwrap();
    fixture.overwrite(&fixture.find(1).0, fixture.log.stored_bytes() - BLOCK, &[0; 4096]);
    fixture.restart();
    assert_eq!(fixture.log.hard_state(), hard_state);
}

#[test]
fn terms_and_truncations_inside_lost_writes_are_worked_out() {
    let mut fixture = six_writes();
    let (path, start) = (fixture.find(1).0, fixture.log.stored_bytes());
    for (term, kept) in [(2, 7), (4, 8)] {
        fixture.term = term;
        fixture.entries.truncate(kept);
        fixture.commit(2, 100);
    }
    fixture.commit(1, 100);
    fixture.overwrite(&path, start, &[0; 2 * 4096]);
    fixture.restart();
    let terms: Vec<_> = (7..=12).map(|index| fixture.log.term(index)).collect();
    assert_eq!(terms, [Some(1), Some(2), Some(4), Some(4), Some(4), None]);
    assert_eq!(fixture.damaged_entries(), [8, 9, 10]);
    fixture.repair();
    fixture.assert_sound();
}

#[test]
fn lost_writes_on_both_sides_of_a_seal_are_named_in_both_files() {
    let mut fixture = Fixture::new(32 << 10);
    (0..5).for_each(|_| fixture.commit(2, 3000));
    let lost = [fixture.find_write(5), fixture.find_write(7)];
    lost.iter().for_each(|(path, start)| fixture.overwrite(path, *start, &[0; 2 * 4096]));
    fixture.restart();
    let found: Vec<_> = fixture.log.damage().into_iter().map(|damage| (damage.file, damage.entries)).collect();
    assert_eq!(found, [(lost[0].0.clone(), 5..7), (lost[1].0.clone(), 7..9)]);
    fixture.repair();
    fixture.assert_sound();
}

#[test]
fn write_from_another_segment_is_not_valid_at_the_same_position() {
    let mut fixture = Fixture::new(32 << 10);
    fixture.commit_many(4, 2, 3000);
    let ((old, position), (new, _)) = (fixture.find_write(3), fixture.find(7));
    let stale = fixture.disk.content(&old).unwrap();
    fixture.overwrite(&new, position, &stale[position as usize..][..2 * 4096]);
    fixture.restart();
    assert_eq!(fixture.log.torn_tail().map(|torn_tail| (torn_tail.after_index, torn_tail.last)), Some((8, None)));
    fixture.assert_sound();
}
