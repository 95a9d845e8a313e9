//! The journal's decoder and replay. The input changes bytes of a journal that a crash has left. While the checksums
//! are left to fail, a log must serve what was written or be in doubt. With checksums to match, nothing may panic.

#![no_main]

use std::path::Path;

use futures_lite::future::{block_on, or, pending, yield_now};
use weirline_record::Offset;
use weirline_store::sim::SimDisk;
use weirline_store::{BLOCK_BYTES, Buffer, Entry, Journal, JournalOptions, Log, Options};

const DIRECTORY: &str = "/logs/0";
const ENTRIES: u64 = 7;
const WRITTEN_BYTES: usize = 10 * BLOCK_BYTES;

fn entry(index: u64) -> Entry {
    let data = vec![index as u8; (index * index) as usize * 100].into();
    Entry { index, term: 1, offset: Offset(index - 1), events: 1, timestamp_ms: index, data, ..Entry::default() }
}

async fn write_log(disk: &SimDisk) {
    let journal = Journal::new(disk.handle(), Path::new("/"), JournalOptions { bytes: 1, ..Default::default() });
    let options = Options { journal: Some(journal.clone()), ..Options::default() };
    let writing = async {
        let (log, _) = Log::open(disk.handle(), Path::new(DIRECTORY), options).await.unwrap();
        for index in 1..=ENTRIES {
            log.append(&entry(index)).unwrap();
            log.flush().await.unwrap();
        }
    };
    or(journal.run(|time| if time.is_zero() { Box::pin(yield_now()) } else { Box::pin(pending()) }), writing).await;
    disk.crash();
}

fn seal(id: u64, block: &mut [u8]) {
    let end = BLOCK_BYTES.min(32 + usize::from(u16::from_le_bytes([block[28], block[29]])));
    let checksum = crc32fast::hash(&[&id.to_le_bytes(), &[0; 8], &block[..4], &block[8..end]].concat());
    block[4..8].copy_from_slice(&checksum.to_le_bytes());
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<(u16, u8)>)| {
    let (is_sealed, changes) = input;
    block_on(async {
        let disk = SimDisk::new(0);
        write_log(&disk).await;
        let (path, _) = disk.files().into_iter().find(|(path, _)| path.starts_with("/journals")).unwrap();
        let mut bytes = Buffer::padded(&disk.content(&path).unwrap()[..WRITTEN_BYTES]);
        changes.into_iter().for_each(|(at, mask)| bytes[usize::from(at) % WRITTEN_BYTES] ^= mask);
        if is_sealed {
            let id = u64::from_str_radix(path.file_stem().unwrap().to_str().unwrap(), 16).unwrap();
            bytes.chunks_mut(BLOCK_BYTES).for_each(|block| seal(id, block));
        }
        disk.handle().open(&path).await.unwrap().write_synced(0, vec![bytes.freeze()]).await.unwrap();

        let opened = Log::open(disk.handle(), Path::new(DIRECTORY), Options::default()).await;
        if !is_sealed {
            let (log, _) = opened.expect("a bad journal keeps no log shut");
            assert!(log.last_index() == ENTRIES || log.torn_tail().is_some());
            let served = log.read(1..u64::MAX, usize::MAX).await.unwrap();
            assert!(served.into_iter().eq((1..=log.last_index()).map(entry)));
        }
    });
});
