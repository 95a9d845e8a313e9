//! Verifying, dumping and repairing a log that no node has open.

use std::path::Path;

use bytes::Bytes;
use weirline_record::Offset;
use weirline_store::offline::{self, Error, Item, Plan, Reader};
use weirline_store::{Cause, Entry, HardState, Log, Options};

use crate::support::*;

fn plan(fixture: &Fixture) -> Plan {
    block_on(offline::plan_repair(fixture.disk.handle(), directory())).unwrap()
}

fn repair(fixture: &mut Fixture) -> Plan {
    let plan = plan(fixture);
    block_on(offline::repair(fixture.disk.handle(), &plan)).unwrap();
    assert_eq!(block_on(offline::verify(fixture.disk.handle(), directory())).unwrap().damage, []);
    fixture.restart();
    plan
}

fn dump(fixture: &Fixture) -> Vec<Item> {
    let mut reader = block_on(Reader::open(fixture.disk.handle(), directory())).unwrap();
    std::iter::from_fn(|| block_on(reader.next()).unwrap()).collect()
}

#[test]
fn logs_are_found_in_a_data_directory_or_in_their_own() {
    let fixture = Fixture::new(1 << 20);
    let (disk, other) = (fixture.disk.handle(), Path::new("/data/topics/7/0"));
    block_on(Log::open(disk.clone(), other, Options::default())).unwrap();
    assert_eq!(block_on(offline::find_logs(&*disk, Path::new("/data"))).unwrap(), [directory(), other]);
    assert_eq!(block_on(offline::find_logs(&*disk, other)).unwrap(), [other]);
    assert!(block_on(offline::find_logs(&*disk, Path::new("/nowhere"))).is_err());
    assert!(matches!(block_on(offline::verify(disk, Path::new("/data"))), Err(Error::NoLog(_))));
}

#[test]
fn verify_dump_and_plan_change_nothing_and_tell_a_torn_tail_from_damage() {
    let mut fixture = Fixture::filled();
    fixture.commit(1, 100);
    fixture.flip_in(53);
    fixture.flip_in(4);
    let before = fixture.disk.counts().operations;
    let report = block_on(offline::verify(fixture.disk.handle(), directory())).unwrap();
    assert_eq!((report.damage.len(), report.torn_tail.as_ref().map(|torn_tail| torn_tail.after_index)), (1, Some(52)));
    assert!(report.to_string().contains("entries 4 to 4 (offsets 6 to 7) cannot be read"), "{report}");
    let mut expected: Vec<_> = fixture.range(1..53).iter().cloned().map(Item::Entry).collect();
    expected[3] = Item::Damage(report.damage[0].clone());
    assert!(dump(&fixture) == expected);
    assert_eq!(plan(&fixture).report, report);
    assert_eq!(fixture.disk.counts().operations, before);
}

#[test]
fn repair_gives_up_only_what_its_plan_says_and_keeps_offsets() {
    let mut fixture = Fixture::new(64 << 10);
    for term in 1..=13 {
        fixture.term = term;
        fixture.commit_many(2, 2, 3000);
    }
    fixture.flip_in(47);
    fixture.remove_file(&fixture.find(20).0);
    let plan = repair(&mut fixture);
    assert!(plan.loses_data() && plan.lost_events() == 30);
    assert!(plan.to_string().contains("GIVES UP 14 entries with 28 events"), "{plan}");
    let (lost, kept): (Vec<_>, Vec<_>) =
        read_all(&fixture.log).into_iter().partition(|entry| entry.kind == Entry::LOST);
    let is_lost = |index: u64| (15..29).contains(&index) || index == 47;
    assert!(kept.iter().eq(fixture.entries.iter().filter(|entry| !is_lost(entry.index))));
    assert!(
        lost.iter().all(|entry| entry.data.is_empty() && entry.term == fixture.entries[entry.index as usize - 1].term)
    );
    assert_eq!((lost.len(), lost.iter().map(|entry| entry.events).sum::<u32>()), (15, 30));
    assert_eq!(fixture.log.end().offset, Offset(104));
}

#[test]
fn repair_of_indexes_and_copies_gives_up_nothing() {
    let mut fixture = Fixture::filled();
    fixture.log.checkpoint(9, Bytes::from_static(b"state"));
    fixture.close();
    assert!(plan(&fixture).is_empty());
    for suffix in [".index", ".checkpoint", "manifest-a", ".log"] {
        fixture.disk.flip_bit(&fixture.files(suffix)[0], 26, 0);
    }
    let plan = repair(&mut fixture);
    assert!(plan.report.damage.len() == 4 && !plan.loses_data());
    fixture.assert_sound();
}

#[test]
fn repair_accepts_a_truncated_tail_and_says_where_the_log_will_end() {
    let mut fixture = Fixture::new(1 << 20);
    (0..6).for_each(|_| fixture.commit(2, 3000));
    let (path, position) = fixture.find(9);
    fixture.cut_file(&path, position);
    let plan = repair(&mut fixture);
    assert!(plan.loses_data() && plan.to_string().contains("end at entry 8, and offsets from 16"), "{plan}");
    fixture.entries.truncate(8);
    fixture.commit(1, 10);
    fixture.assert_sound();
}

#[test]
fn repair_rebuilds_a_lost_manifest_from_the_segments() {
    let mut fixture = Fixture::filled();
    fixture.log.set_hard_state(HardState { term: 2, vote: 3, commit: 0 });
    fixture.entries.truncate(40);
    fixture.term = 2;
    fixture.commit_many(9, 2, 3000);
    fixture.flip_in(20);
    fixture.damage_at(20);
    fixture.repair();
    fixture.log.checkpoint(30, Bytes::from_static(b"state"));
    block_on(fixture.log.drop_through(14)).unwrap();
    ["manifest-a", "manifest-b"].into_iter().for_each(|name| fixture.remove_file(&directory().join(name)));
    assert_eq!(repair(&mut fixture).report.damage[0].cause, Cause::Manifest);
    assert_eq!((fixture.log.first_index(), fixture.log.hard_state().vote, fixture.log.checkpoint_index()), (15, 3, 30));
    fixture.commit_many(9, 2, 3000);
    fixture.assert_sound();
}

#[test]
fn repair_refuses_a_plan_that_no_longer_holds() {
    let fixture = Fixture::filled();
    fixture.flip_in(4);
    let agreed = plan(&fixture);
    fixture.flip_in(20);
    assert!(matches!(block_on(offline::repair(fixture.disk.handle(), &agreed)), Err(Error::Changed(_))));
}

#[test]
fn repair_does_not_invent_a_lost_checkpoint() {
    let fixture = Fixture::filled();
    fixture.log.checkpoint(9, Bytes::new());
    fixture.close();
    fixture.remove_file(&fixture.files(".checkpoint")[0]);
    let refusal = block_on(offline::plan_repair(fixture.disk.handle(), directory()));
    assert!(matches!(refusal, Err(Error::BeyondRepair(damage)) if damage.cause == Cause::Checkpoint));
}
