//! Segment recovery. The input says which bits of a stored log to flip. Whatever the log then serves must be what was
//! written, both when it is opened and after an offline repair.

#![no_main]

use std::path::Path;

use weirline_record::Offset;
use weirline_store::sim::SimDisk;
use weirline_store::{Entry, Log, Options, offline};

const DIRECTORY: &str = "/log";
const ENTRIES: u64 = 9;

fn entry(index: u64) -> Entry {
    let data = vec![index as u8; index as usize * 700].into();
    Entry {
        index,
        term: 1 + index / 4,
        kind: 0,
        offset: Offset(index - 1),
        events: 1,
        timestamp_ms: index,
        data,
        checksum: None,
    }
}

/// Two sealed segments, an open one and a checkpoint, left as a crash leaves them.
async fn write_log(disk: &SimDisk) {
    let (log, _) = Log::open(disk.handle(), Path::new(DIRECTORY), Options::default()).await.unwrap();
    for index in 1..=ENTRIES {
        log.append(&entry(index)).unwrap();
        log.flush().await.unwrap();
        if index < ENTRIES && index.is_multiple_of(3) {
            log.roll().await.unwrap();
            log.checkpoint(index, "state".into());
            log.upkeep().await.unwrap();
        }
    }
    disk.crash();
}

async fn check_served(disk: &SimDisk) {
    if let Ok((log, _)) = Log::open(disk.handle(), Path::new(DIRECTORY), Options::default()).await {
        assert!(log.last_index() <= ENTRIES);
        for index in log.first_index()..=log.last_index() {
            for served in log.read(index..index + 1, 1 << 20).await.unwrap_or_default() {
                assert!(served.kind == Entry::LOST || served == entry(index));
            }
        }
    }
    disk.crash();
}

libfuzzer_sys::fuzz_target!(|flips: Vec<(u8, u16, u8)>| {
    futures_lite::future::block_on(async {
        let disk = SimDisk::new(0);
        write_log(&disk).await;
        let files = disk.files();
        for (file, byte, bit) in flips {
            let (path, size) = &files[usize::from(file) % files.len()];
            disk.flip_bit(path, u64::from(byte) % size.max(&1), bit % 8);
        }
        check_served(&disk).await;
        if let Ok(plan) = offline::plan_repair(disk.handle(), Path::new(DIRECTORY)).await {
            offline::repair(disk.handle(), &plan).await.expect("a plan can be carried out");
            check_served(&disk).await;
        }
    });
});
