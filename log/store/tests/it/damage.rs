//! Damage to what was acknowledged: it is never served, always named, and can be repaired.

use bytes::Bytes;
use weirline_record::Offset;
use weirline_store::{Cause, Entry, OpenError, ReadError, WriteError};

use crate::support::*;

#[test]
fn read_stops_at_damage_names_it_and_works_around_it() {
    for index in [4, 47] {
        let mut fixture = Fixture::filled();
        let path = fixture.flip_in(index);
        assert!(read_all(&fixture.log) == fixture.range(1..index));
        let damage = fixture.damage_at(index);
        let offsets = Offset(2 * index - 2)..Offset(2 * index);
        assert_eq!((&damage.file, &damage.entries, &damage.offsets), (&path, &(index..index + 1), &offsets));
        assert!(damage.to_string().contains(&format!("{} is damaged at byte {}", path.display(), damage.position)));
        assert!(matches!(block_on(fixture.log.read_from(offsets.start + 1, 99, 1)), Err(ReadError::Damaged(_))));
        assert!(block_on(fixture.log.read(index + 1..53, usize::MAX)).unwrap() == fixture.range(index + 1..53));
        fixture.commit(1, 100);
        fixture.repair();
        fixture.commit(1, 100);
        fixture.assert_sound();
        fixture.restart();
        fixture.assert_sound();
    }
}

#[test]
fn every_byte_of_a_segment_is_covered_by_a_check() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit(2, 40);
    fixture.close();
    let (path, _) = fixture.find(1);
    let verify = || block_on(weirline_store::offline::verify(fixture.disk.handle(), directory())).unwrap().damage;
    let is_padding = |byte: &u64| (60..4096).contains(byte) || (4700..8100).contains(byte);
    for byte in (0..2 * BLOCK).filter(|byte| !is_padding(byte) || byte % 97 == 0) {
        fixture.disk.flip_bit(&path, byte, byte as u8);
        assert_eq!(verify().len(), 1, "a flip at byte {byte}");
        fixture.disk.flip_bit(&path, byte, byte as u8);
    }
    assert_eq!(verify(), []);
}

#[test]
fn scrub_finds_damage_that_nothing_has_read_in_bounded_steps() {
    let fixture = Fixture::filled();
    [4, 20, 47].into_iter().for_each(|index| drop(fixture.flip_in(index)));
    loop {
        let before = fixture.disk.counts().read_bytes;
        let step = block_on(fixture.log.scrub(8192)).unwrap();
        assert!(step.bytes < 16_384 && fixture.disk.counts().read_bytes - before <= 40_960);
        if step.finished_pass {
            break;
        }
    }
    assert_eq!(fixture.damaged_entries(), [4, 20, 47]);
}

#[test]
fn scrub_repairs_alone_what_cost_no_entry() {
    let fixture = Fixture::filled();
    fixture.log.checkpoint(9, Bytes::from_static(b"state"));
    fixture.upkeep();
    let (segment, header) = fixture.find_write(3);
    fixture.disk.flip_bit(&segment, header + 20, 0);
    for path in [&fixture.files(".index")[1], &fixture.files(".checkpoint")[0], &fixture.files("manifest-b")[0]] {
        fixture.disk.flip_bit(path, 26, 0);
    }
    let report = block_on(weirline_store::offline::verify(fixture.disk.handle(), directory())).unwrap();
    let causes: Vec<_> = report.damage.iter().map(|damage| damage.cause).collect();
    assert_eq!(causes, [Cause::Copy, Cause::Checksum, Cause::Index, Cause::Copy]);
    for _ in 0..2 {
        scrub_all(&fixture.log);
        fixture.upkeep();
    }
    fixture.assert_sound();
}

#[test]
fn missing_or_truncated_sealed_segment_is_found_at_open_and_repaired() {
    for (kept_bytes, cause, lost) in [(None, Cause::Missing, 15..29), (Some(5 * BLOCK + 100), Cause::Truncated, 19..29)]
    {
        let mut fixture = Fixture::filled();
        let (path, _) = fixture.find(20);
        match kept_bytes {
            Some(bytes) => fixture.cut_file(&path, bytes),
            None => fixture.remove_file(&path),
        }
        fixture.restart();
        let found: Vec<_> =
            fixture.log.damage().into_iter().map(|damage| (damage.file, damage.cause, damage.entries)).collect();
        assert_eq!(found, [(path, cause, lost)]);
        assert_eq!(fixture.log.term(20), Some(1));
        fixture.repair();
        fixture.assert_sound();
    }
}

#[test]
fn open_segment_lost_after_a_clean_close_is_repaired() {
    for is_missing in [true, false] {
        let mut fixture = Fixture::filled();
        fixture.close();
        let (path, _) = fixture.find(52);
        if is_missing {
            fixture.remove_file(&path)
        } else {
            fixture.cut_file(&path, 100)
        }
        fixture.restart();
        assert_eq!(fixture.damaged_entries(), Vec::from_iter(43..53));
        fixture.commit(1, 100);
        fixture.restart();
        fixture.repair();
        fixture.assert_sound();
    }
}

#[test]
fn unreadable_block_is_damage_that_can_be_repaired() {
    let fixture = Fixture::filled();
    let (path, position) = fixture.find(5);
    fixture.disk.make_unreadable(&path, position).unwrap();
    assert_eq!(fixture.damage_at(5).entries, 5..7);
    fixture.repair();
    fixture.assert_sound();
}

#[test]
fn repair_may_come_in_parts() {
    let mut fixture = Fixture::filled();
    fixture.remove_file(&fixture.find(20).0);
    fixture.restart();
    block_on(fixture.log.repair(fixture.range(18..21))).unwrap();
    fixture.restart();
    scrub_all(&fixture.log);
    assert_eq!(fixture.damaged_entries(), Vec::from_iter((15..18).chain(21..29)));
    fixture.repair();
    fixture.assert_sound();
}

#[test]
fn repair_takes_no_entry_that_is_not_the_logs_own() {
    let fixture = Fixture::filled();
    fixture.flip_in(4);
    fixture.damage_at(4);
    let (good, files) = (fixture.entries[3].clone(), fixture.disk.files());
    block_on(fixture.log.repair(&[Entry { term: 2, ..good.clone() }])).unwrap();
    for wrong in [Entry { offset: good.offset + 1, ..good.clone() }, Entry { events: 3, ..good }] {
        assert!(matches!(block_on(fixture.log.repair(&[wrong])), Err(WriteError::Invalid(_))));
    }
    assert_eq!((fixture.damaged_entries(), fixture.disk.files()), (vec![4], files));
}

#[test]
fn repair_that_does_not_read_back_is_not_used() {
    let fixture = Fixture::filled();
    fixture.flip_in(4);
    fixture.damage_at(4);
    let disk = fixture.disk.clone();
    fixture.disk.set_latency(move |operation| {
        if operation == weirline_store::sim::Operation::Sync {
            disk.flip_bit(&directory().join("000000000001-1.log"), 5000, 0);
            disk.set_latency(|_| Box::pin(async {}));
        }
        Box::pin(async {})
    });
    assert!(matches!(block_on(fixture.log.repair(&fixture.entries)), Err(WriteError::Invalid(_))));
    assert_eq!(fixture.damaged_entries(), [4]);
}

#[test]
fn truncation_clears_the_damage_that_it_replaces() {
    let mut fixture = Fixture::filled();
    fixture.flip_in(50);
    fixture.damage_at(50);
    fixture.entries.truncate(48);
    fixture.term = 2;
    fixture.commit(4, 100);
    assert!(fixture.damaged_entries().is_empty() && read_all(&fixture.log) == fixture.entries);
}

#[test]
fn bad_or_missing_index_is_rebuilt_by_a_read() {
    let mut fixture = Fixture::filled();
    let indexes = fixture.files(".index");
    let sound = [0, 1, 2].map(|at| fixture.disk.content(&indexes[at]).unwrap());
    fixture.disk.flip_bit(&indexes[0], 66, 1);
    fixture.remove_file(&indexes[1]);
    fixture.overwrite(&indexes[2], 0, &sound[0]);
    fixture.restart();
    assert!(read_all(&fixture.log) == fixture.entries);
    fixture.upkeep();
    assert_eq!([0, 1, 2].map(|at| fixture.disk.content(&indexes[at]).unwrap()), sound);
}

#[test]
fn checkpoint_survives_one_bad_copy_and_reports_two() {
    let mut fixture = Fixture::filled();
    fixture.log.checkpoint(30, Bytes::from_static(b"state"));
    fixture.upkeep();
    let path = fixture.files(".checkpoint").remove(0);
    fixture.disk.flip_bit(&path, 33, 0);
    assert_eq!(fixture.restart().checkpoint.unwrap().unwrap().state, "state");
    fixture.disk.flip_bit(&path, BLOCK + 33, 0);
    let damage = fixture.restart().checkpoint.unwrap_err();
    assert_eq!((damage.file, damage.cause), (path, Cause::Checkpoint));
    assert!(fixture.log.wants_checkpoint(30));
    fixture.log.checkpoint(30, Bytes::from_static(b"again"));
    fixture.upkeep();
    fixture.assert_sound();
    fixture.remove_file(&fixture.files(".checkpoint")[0]);
    assert_eq!(fixture.restart().checkpoint.unwrap_err().cause, Cause::Checkpoint);
}

#[test]
fn log_survives_one_bad_manifest_and_is_not_taken_for_new_without_both() {
    let mut fixture = Fixture::filled();
    for name in ["manifest-a", "manifest-b"] {
        fixture.remove_file(&directory().join(name));
        fixture.restart();
        fixture.assert_sound();
    }
    ["manifest-a", "manifest-b"].into_iter().for_each(|name| fixture.remove_file(&directory().join(name)));
    assert!(matches!(fixture.try_restart(), Err(OpenError::Damaged(damage)) if damage.cause == Cause::Manifest));
    assert_eq!(fixture.files(".index").len(), 3);
}

#[test]
fn only_good_manifest_is_overwritten_last() {
    for cut in 0..24 {
        let mut fixture = Fixture::with(weirline_store::sim::SimDisk::new(cut), options(8 << 10));
        (0..30).for_each(|_| fixture.commit(1, 100));
        fixture.close();
        fixture.disk.flip_bit(&directory().join("manifest-b"), 30, 0);
        fixture.disk.crash_after(1 + cut % 3);
        assert!(open(&fixture.disk, &fixture.options).is_err());
        fixture.restart();
        assert_eq!(fixture.log.last_index(), 30);
    }
}

#[test]
fn outdated_manifest_cuts_nothing() {
    for (writes, opens) in [(1, true), (20, false)] {
        let mut fixture = Fixture::filled();
        block_on(fixture.log.rest()).unwrap();
        let old = fixture.disk.content(&directory().join("manifest-a")).unwrap();
        fixture.commit_many(writes, 2, 3000);
        ["manifest-a", "manifest-b"].into_iter().for_each(|name| fixture.overwrite(&directory().join(name), 0, &old));
        match fixture.try_restart() {
            Ok(_) if opens => fixture.assert_sound(),
            Err(OpenError::Damaged(damage)) if !opens => assert_eq!(damage.cause, Cause::Manifest),
            other => panic!("after {writes} writes: {other:?}"),
        }
    }
}
