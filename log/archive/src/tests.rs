//! Runs give back what went in and nothing else, and a list reaches all of its runs.

use std::collections::BTreeMap;

use bytes::Bytes;
use weirline_record::*;

use crate::*;

fn event(number: u64) -> Event {
    let (id, data) = (number.to_string(), format!("order {number} ").repeat(80));
    EventBuilder::new(&id, "/shop", "sold").data(Data::Bytes(data.as_bytes())).build(&Limits::FORMAT).unwrap()
}

fn batch(compression: Compression, count: u64) -> Batch {
    let mut builder = BatchBuilder::new().compressed(&Compressor::new(compression));
    (0..count).for_each(|number| builder.push(event(number).view()));
    builder.finish(ProducerId(7), count)
}

/// Its checksums are right, and its data does not decompress.
fn unopenable() -> Batch {
    let mut bytes = batch(Compression::Zstd, 2).bytes().to_vec();
    bytes[Batch::HEADER_BYTES + 28] ^= 0xff;
    for at in [Batch::HEADER_BYTES, 4] {
        let checksum = crc32fast::hash(&bytes[at + 4..]);
        bytes[at..at + 4].copy_from_slice(&checksum.to_le_bytes());
    }
    let batch = Batch::validate(bytes.into(), &Limits::FORMAT).unwrap();
    assert!(batch.blocks().all(|block| block.open().is_err()));
    batch
}

/// Batches of every kind, with offsets left out between some, and a clock that steps back once.
fn every_kind() -> Vec<StoredBatch> {
    let mut kafka = KafkaBatchBuilder::with_capacity(0, &Limits::FORMAT);
    kafka.push_event(event(1).view(), KafkaFields { timestamp_ms: -5, key: Some(b"\xff"), headers: b"h" }).unwrap();
    let first_version = batch(Compression::None, 2).to_version_1().unwrap();
    let batches = Compression::ALL.map(|compression| batch(compression, 3)).into_iter();
    let places = [(12, 100), (15, 200), (40, 150), (43, 300), (1 << 40, 400), ((1 << 40) + 2, 400)];
    let batches = batches.chain([kafka.finish(ProducerId(0), 0), first_version, unopenable()]).zip(places);
    batches.map(|(batch, (offset, stored_ms))| StoredBatch { offset: Offset(offset), stored_ms, batch }).collect()
}

fn run_of(batches: &[StoredBatch], block_bytes: usize) -> Run {
    let mut writer = RunWriter::new(Offset(10), block_bytes);
    batches.iter().for_each(|stored| writer.push(stored));
    writer.finish(Offset(1 << 41))
}

fn read(bytes: &[u8]) -> Result<Vec<StoredBatch>, RunError> {
    Ok(Run::decode(Bytes::copy_from_slice(bytes))?.blocks().collect::<Result<Vec<_>, _>>()?.concat())
}

#[test]
fn every_kind_of_batch_comes_back_the_same_with_its_offset_and_time() {
    let batches = every_kind();
    for block_bytes in [1, 3_000, crate::BLOCK_BYTES] {
        let run = run_of(&batches, block_bytes);
        assert_eq!(read(&[&run.bytes[..], &[0; 99]].concat()).unwrap(), batches);
        assert_eq!(RunIndex::decode(&run.bytes[..RunIndex::length(&run.bytes).unwrap()]).unwrap(), run.index);
        assert_eq!((run.index.events(), run.index.newest_ms(), run.index.bytes()), (14, 400, run.bytes.len() as u64));
    }
    let empty = run_of(&[], 1);
    assert_eq!((read(&empty.bytes), empty.index.offsets), (Ok(Vec::new()), Offset(10)..Offset(1 << 41)));
}

#[test]
fn index_finds_the_block_of_an_offset_and_of_a_time() {
    let index = run_of(&every_kind(), 1).index;
    let blocks = [10, 14, 15, 18, 44, (1 << 40) + 4].map(|offset| index.block_at(Offset(offset)));
    assert_eq!(blocks, [Some(0), Some(0), Some(1), Some(2), Some(4), None]);
    assert_eq!([0, 101, 201, 401].map(|ms| index.block_at_time(ms)), [Some(0), Some(1), Some(3), None]);
}

#[test]
fn every_flipped_bit_and_every_cut_of_a_run_is_refused() {
    let bytes = run_of(&every_kind(), 3_000).bytes;
    for at in 0..bytes.len() {
        let mut flipped = bytes.to_vec();
        flipped[at] ^= 1 << (at % 8);
        assert!(matches!(read(&flipped), Err(RunError::Damaged(_))), "flipped at {at}");
        assert!(matches!(read(&bytes[..at]), Err(RunError::Damaged(_))), "cut at {at}");
    }
}

#[test]
fn newer_run_is_refused_by_its_version() {
    let mut bytes = run_of(&[], 1).bytes.to_vec();
    bytes[16] = 2;
    let checksum = crc32fast::hash(&bytes[12..]);
    bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
    assert_eq!(read(&bytes), Err(RunError::Version(2)));
}

fn next_run(list: &RunList) -> RunRef {
    RunRef::of_run(&RunWriter::new(list.end(), 1).finish(list.end() + 1).index, list, 0)
}

#[test]
fn change_for_another_revision_does_nothing() {
    let mut list = RunList::default();
    let run = next_run(&list);
    let late = list.append(run.clone());
    assert_eq!(ObjectName::parse(&format!("{}#1", run.name())), Some(ObjectName { start: Offset(0), revision: 0 }));
    assert!(list.apply(list.trim(Offset(0))));
    assert!(!list.apply(late));
    assert!(list.entries().is_empty());
}

/// The first offsets of the runs below `entries`.
fn reached(entries: &[RunRef], pages: &BTreeMap<String, Bytes>) -> Vec<u64> {
    let of = |entry: &RunRef| match entry.is_page() {
        true => {
            let below = entry.decode_page(&pages[&entry.name()]).unwrap();
            assert_eq!(entry.objects(), 1 + below.iter().map(RunRef::objects).sum::<u64>());
            reached(&below, pages)
        }
        false => vec![entry.offsets.start.0],
    };
    entries.iter().flat_map(of).collect()
}

#[test]
fn list_stays_short_and_reaches_every_run_while_retention_follows() {
    let (mut list, mut pages, mut random) =
        (RunList::default(), BTreeMap::<String, Bytes>::new(), fastrand::Rng::with_seed(1));
    let mut floor = Offset(0);
    for end in 1..=8_000u64 {
        assert!(list.apply(list.append(next_run(&list))));
        if random.u8(..20) == 0 {
            floor = Offset(end.saturating_sub(5_000));
        }
        loop {
            let splice = if list.reaching(floor).len() < list.entries().len() {
                list.trim(floor)
            } else if let Some(page) = list.to_unfold() {
                list.unfold(page.decode_page(&pages[&page.name()]).unwrap())
            } else if let Some((page, bytes, splice)) = list.fold(0) {
                pages.insert(page.name(), bytes);
                splice
            } else {
                break;
            };
            assert!(list.apply(splice));
        }
        assert!(list.entries().len() <= 128, "{} entries for {end} runs", list.entries().len());
    }
    assert_eq!(reached(list.entries(), &pages), Vec::from_iter(floor.0..8_000));
    assert!(pages.len() < 8_000 / 8, "{} pages were written", pages.len());
}
