//! A run of the archive. The input edits a sound one. While the checksums are left to fail, it must give what was written
//! or nothing. With the index's checksum made to match, or with any bytes inside a sound block, nothing may panic.

#![no_main]

use weirline_archive::{BlockInfo, Run, RunError, RunIndex, RunWriter, StoredBatch};
use weirline_fuzz::sample_event;
use weirline_record::{BatchBuilder, Offset, ProducerId};

fn read(bytes: Vec<u8>) -> Result<Vec<StoredBatch>, RunError> {
    let run = Run::decode(bytes.into())?;
    let _ = (run.index.events(), run.index.plain_bytes(), run.index.block_at(Offset(7)), run.index.block_at_time(7));
    Ok(run.blocks().collect::<Result<Vec<_>, _>>()?.concat())
}

fn edited(mut bytes: Vec<u8>, changes: &[(u16, u8)]) -> Vec<u8> {
    let length = bytes.len();
    changes.iter().for_each(|&(at, mask)| bytes[usize::from(at) % length] ^= mask);
    bytes
}

libfuzzer_sys::fuzz_target!(|changes: Vec<(u16, u8)>| {
    let mut builder = BatchBuilder::new();
    builder.push(sample_event().view());
    let (batch, mut writer) = (builder.finish(ProducerId(0), 0), RunWriter::new(Offset(2), 200));
    let batches = [3, 4, 9, 20].map(|at| StoredBatch { offset: Offset(at), stored_ms: at, batch: batch.clone() });
    batches.iter().for_each(|stored| writer.push(stored));
    let run = writer.finish(Offset(30));

    let mut bytes = edited(run.bytes.to_vec(), &changes);
    assert!(read(bytes.clone()).ok().is_none_or(|read| read == batches));
    if let Some(length) = RunIndex::length(&bytes).ok().filter(|&length| length <= bytes.len()) {
        let checksum = crc32fast::hash(&bytes[12..length]);
        bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
        let _ = read(bytes);
    }

    let block = run.index.blocks[0].clone();
    let plain = zstd::decode_all(&run.bytes[block.bytes.start as usize..block.bytes.end as usize]).unwrap();
    let packed = zstd::encode_all(&edited(plain, &changes)[..], 1).unwrap();
    let _ = BlockInfo { bytes: 0..packed.len() as u64, checksum: crc32fast::hash(&packed), ..block }.unpack(&packed);
});
