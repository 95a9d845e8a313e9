//! The limits of a read, and retention.

use bytes::Bytes;
use weirline_record::Offset;
use weirline_store::{Entry, ReadError};

use crate::support::*;

#[test]
fn read_keeps_to_its_range_and_size_but_gives_at_least_one_entry() {
    let mut fixture = Fixture::filled();
    fixture.append(4, 3000);
    for (indexes, max_bytes, expected) in [
        (5..9, usize::MAX, 5..9),
        (5..9, 0, 5..6),
        (13..99, 9000, 13..16),
        (13..99, 8999, 13..15),
        (51..99, 12_000, 51..55),
        (55..99, usize::MAX, 55..57),
        (57..99, usize::MAX, 57..57),
    ] {
        assert!(
            block_on(fixture.log.read(indexes, max_bytes)).unwrap() == fixture.range(expected.clone()),
            "{expected:?}"
        );
    }
}

#[test]
fn every_entry_is_found_through_the_sparse_index_with_a_short_read() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit_many(12, 10, 20_000);
    fixture.restart();
    for entry in &fixture.entries {
        let before = fixture.disk.counts().read_bytes;
        assert!(block_on(fixture.log.read_from(entry.offset + 1, u64::MAX, 1)).unwrap() == [entry.clone()]);
        assert_eq!(block_on(fixture.log.offset_at_time(entry.timestamp_ms - 3)).unwrap(), entry.offset);
        assert!(fixture.disk.counts().read_bytes - before < 700_000);
    }
}

#[test]
fn retention_drops_whole_segments_and_never_passes_the_checkpoint() {
    let fixture = Fixture::filled();
    let drop_before = |offset| block_on(fixture.log.drop_before(Offset(offset))).map(|()| fixture.log.base().offset.0);
    assert_eq!(drop_before(1000), Ok(0));
    fixture.log.checkpoint(30, Bytes::new());
    assert_eq!([27, 55, 1000].map(drop_before), [Ok(0), Ok(28), Ok(56)]);
    assert_eq!((fixture.files(".index").len(), fixture.log.term(27), fixture.log.term(28)), (1, None, Some(1)));
    let below = block_on(fixture.log.read_from(Offset(55), u64::MAX, 1));
    assert!(matches!(below, Err(ReadError::BelowStart(base)) if base == fixture.entries[27].end()));
    assert!(matches!(block_on(fixture.log.read(28..30, 1)), Err(ReadError::BelowStart(_))));
    assert_eq!(block_on(fixture.log.offset_at_time(0)).unwrap(), Offset(56));
    fixture.assert_sound();
}

#[test]
fn offsets_go_on_when_everything_has_expired() {
    let mut fixture = Fixture::filled();
    block_on(fixture.log.roll()).unwrap();
    fixture.log.checkpoint(52, Bytes::new());
    block_on(fixture.log.drop_before(Offset(104))).unwrap();
    fixture.restart();
    assert_eq!((fixture.log.base(), fixture.log.end()), (fixture.entries[51].end(), fixture.entries[51].end()));
    fixture.commit(1, 10);
    assert_eq!(read_all(&fixture.log)[0].offset, Offset(104));
}

#[test]
fn segments_give_their_offsets_and_newest_time() {
    let mut fixture = Fixture::filled();
    fixture.restart();
    let segments = fixture.log.segments();
    let found: Vec<_> =
        segments.iter().map(|it| (it.start_offset.0, it.end_offset.0, it.newest_ms, it.sealed)).collect();
    assert_eq!(found, [(0, 28, 1140, true), (28, 56, 1280, true), (56, 84, 1420, true), (84, 104, 1520, false)]);
}

#[test]
fn seek_by_time_ignores_entries_that_an_unsynced_truncation_replaced() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit(6, 70_000);
    let late = Entry { timestamp_ms: 5000, ..entry_after(fixture.entries[1].end(), 2, 10) };
    fixture.log.append(&late).unwrap();
    assert_eq!(block_on(fixture.log.offset_at_time(1055)).unwrap(), late.offset);
}
