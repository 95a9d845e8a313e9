//! Appending, group commit and failed writes.

use std::pin::pin;

use bytes::Bytes;
use weirline_record::Offset;
use weirline_store::sim::Faults;
use weirline_store::{Checkpoint, Entry, HardState, LogPosition, MAX_ENTRY_BYTES, WriteError};

use crate::support::*;

#[test]
fn commit_is_one_synced_write_and_the_next_fills_meanwhile() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit(1, 10);
    add_latency(&fixture.disk, 1);
    let (before, log) = (fixture.disk.counts(), fixture.log.clone());
    fixture.append(20, 500);
    let mut flush = pin!(log.flush());
    assert_eq!(poll_once(&mut flush), None);
    fixture.append(30, 500);
    assert_eq!((log.synced_index(), log.last_index()), (1, 51));
    block_on(flush).unwrap();
    assert!(log.synced_index() == 21 && log.needs_flush());
    block_on(log.flush()).unwrap();
    let after = fixture.disk.counts();
    assert_eq!((after.writes - before.writes, after.syncs - before.syncs), (2, 2));
    assert!(log.synced_index() == 51 && !log.needs_flush());
}

#[test]
fn synced_blocks_are_never_written_again() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit(1, 100);
    let (path, _) = fixture.find(1);
    let mut synced = Vec::new();
    for round in 0..12 {
        fixture.term += 1;
        fixture.entries.truncate(1 + round / 2);
        fixture.commit(2, 100);
        if round % 4 == 3 {
            fixture.restart();
        }
        let content = fixture.disk.content(&path).unwrap();
        assert!(content.starts_with(&synced) && fixture.log.stored_bytes() > synced.len() as u64);
        synced = content[..fixture.log.stored_bytes() as usize].to_vec();
    }
    fixture.assert_sound();
}

#[test]
fn headers_may_lie_across_two_buffers() {
    let mut fixture = Fixture::new(16 << 20);
    for first_bytes in (65_100..65_200).step_by(9) {
        fixture.append(1, first_bytes);
        fixture.commit(1, 10);
    }
    fixture.restart();
    fixture.assert_sound();
}

#[test]
fn largest_entry_is_stored_whatever_the_segment_size() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit(1, MAX_ENTRY_BYTES);
    fixture.commit(1, 10);
    assert!(read_all(&fixture.log) == fixture.entries);
}

#[test]
fn entry_that_does_not_follow_on_is_refused_and_changes_nothing() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.term = 3;
    fixture.commit(3, 10);
    let next = entry_after(fixture.log.end(), 3, 10);
    for (wrong, cause) in [
        (Entry { index: 5, ..next.clone() }, "outside the log"),
        (Entry { index: 0, ..next.clone() }, "outside the log"),
        (Entry { term: 2, ..next.clone() }, "term 2"),
        (Entry { offset: Offset(7), ..next.clone() }, "offset 7"),
        (Entry { index: 2, offset: Offset(70), ..next.clone() }, "offset 70"),
        (Entry { data: vec![0; MAX_ENTRY_BYTES + 1].into(), ..next }, "the limit is"),
    ] {
        let refusal = fixture.log.append(&wrong);
        assert!(matches!(&refusal, Err(WriteError::Invalid(text)) if text.contains(cause)), "{refusal:?}");
    }
    assert!(!fixture.log.needs_flush());
    fixture.assert_sound();
}

#[test]
fn failed_write_or_sync_poisons_the_log() {
    for faults in [Faults { failed_write: 1.0, ..Faults::default() }, Faults { failed_sync: 1.0, ..Faults::default() }]
    {
        let mut fixture = Fixture::new(1 << 20);
        fixture.commit(1, 10);
        fixture.disk.set_faults(faults);
        fixture.append(1, 10);
        let failure = block_on(fixture.log.flush()).unwrap_err();
        fixture.disk.set_faults(Faults::default());
        let (log, before) = (&fixture.log, fixture.disk.counts().operations);
        assert_eq!(Some(failure.to_string()), log.fault());
        let later =
            [block_on(log.flush()), log.append(&fixture.entries[1]), block_on(log.upkeep()), block_on(log.close())];
        assert!(later.iter().all(|outcome| *outcome == Err(failure.clone())), "{later:?}");
        assert_eq!((log.synced_index(), fixture.disk.counts().operations), (1, before));
    }
}

#[test]
fn abandoned_flush_poisons_the_log() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit(1, 10);
    add_latency(&fixture.disk, 1);
    fixture.append(1, 10);
    assert_eq!(poll_once(&mut pin!(fixture.log.flush())), None);
    fixture.append(1, 10);
    assert!(matches!(block_on(fixture.log.flush()), Err(WriteError::Failed(_))));
}

#[test]
fn commit_index_alone_causes_no_write_and_is_stored_by_a_close() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit(3, 10);
    fixture.log.set_hard_state(HardState { commit: 2, ..HardState::default() });
    assert!(!fixture.log.needs_flush());
    fixture.close();
    assert_eq!(fixture.log.append(&fixture.entries[2]), Err(WriteError::Closed));
    fixture.restart();
    assert_eq!(fixture.log.hard_state().commit, 2);
}

#[test]
fn stored_commit_index_never_covers_an_entry_that_a_later_write_replaces() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit(1, 10);
    fixture.append(2, 200_000);
    fixture.entries.truncate(2);
    fixture.term = 2;
    fixture.append(1, 200_000);
    fixture.log.set_hard_state(HardState { commit: 3, ..HardState::default() });
    block_on(fixture.log.reserve(0)).unwrap();
    fixture.disk.crash_after(2);
    assert!(block_on(fixture.log.flush()).is_err());
    fixture.restart();
    assert_eq!((fixture.log.term(3), fixture.log.hard_state().commit), (Some(1), 0));
}

#[test]
fn entries_that_a_later_leader_brings_back_are_read_once() {
    let mut fixture = Fixture::new(32 << 10);
    fixture.commit_many(4, 2, 3000);
    let original = fixture.entries.clone();
    fixture.entries.truncate(3);
    fixture.term = 2;
    fixture.commit(1, 100);
    original[3..].iter().for_each(|entry| fixture.log.append(entry).unwrap());
    block_on(fixture.log.flush()).unwrap();
    fixture.entries = original;
    fixture.assert_sound();
    fixture.close();
    fixture.restart();
    fixture.assert_sound();
}

#[test]
fn checkpoint_waits_for_its_entries() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.append(2, 10);
    fixture.log.checkpoint(2, Bytes::from_static(b"state"));
    block_on(fixture.log.upkeep()).unwrap();
    assert_eq!(fixture.log.checkpoint_index(), 0);
    fixture.commit_many(1, 0, 0);
    assert_eq!(block_on(fixture.log.read_checkpoint()).unwrap().map(|checkpoint| checkpoint.index), Some(2));
}

#[test]
fn checkpoint_is_wanted_once_for_each_seal() {
    let fixture = Fixture::filled();
    assert_eq!([13, 14].map(|applied| fixture.log.wants_checkpoint(applied)), [false, true]);
    fixture.log.checkpoint(14, Bytes::new());
    assert_eq!([27, 28].map(|applied| fixture.log.wants_checkpoint(applied)), [false, true]);
}

#[test]
fn reset_replaces_everything_but_the_hard_state() {
    let mut fixture = Fixture::filled();
    fixture.append(3, 10);
    fixture.log.set_hard_state(HardState { term: 9, vote: 2, commit: 90 });
    let start = LogPosition { index: 90, term: 8, offset: Offset(500) };
    let checkpoint = Checkpoint { index: 95, state: Bytes::from_static(b"snapshot") };
    block_on(fixture.log.reset_with(start, checkpoint.clone())).unwrap();
    assert!(fixture.files(".log").is_empty() && !fixture.log.needs_flush());
    assert_eq!(fixture.restart().checkpoint, Ok(Some(checkpoint)));
    assert_eq!((fixture.log.base(), fixture.log.end()), (start, start));
    assert_eq!(fixture.log.hard_state(), HardState { term: 9, vote: 2, commit: 90 });
}

#[test]
fn entries_of_any_size_and_alignment_share_a_write_and_read_back() {
    let mut fixture = Fixture::new(1 << 20);
    for (bytes, shift) in
        [(100, 0), (40_000, 0), (65_536, 0), (32_768, 0), (40_000, 1), (32_767, 0), (36_808, 0), (32_768, 0)]
    {
        let entry = entry_after(fixture.log.end(), 1, bytes + shift);
        let entry =
            Entry { data: weirline_store::Buffer::padded(&entry.data).freeze().slice(shift..bytes + shift), ..entry };
        fixture.log.append(&entry).unwrap();
        fixture.entries.push(entry);
    }
    block_on(fixture.log.flush()).unwrap();
    fixture.restart();
    fixture.assert_sound();
    assert_eq!(fixture.find(2).1 % BLOCK, 0);
}

#[test]
fn given_checksum_is_stored_as_it_is_and_a_wrong_one_reads_as_damage() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit(1, 100);
    let checksum = crc32fast::hash(&fixture.entries[0].data);
    assert_eq!(read_all(&fixture.log)[0].checksum, Some(checksum));
    fixture.log.append(&Entry { checksum: Some(checksum), ..entry_after(fixture.log.end(), 1, 100) }).unwrap();
    block_on(fixture.log.flush()).unwrap();
    assert_eq!(fixture.damage_at(2).entries, 2..3);
}
