//! The checks that every [`Disk`] back end must pass: each promise of the traits, then a log's life on top of them.
//!
//! What a back end declares in its [`crate::Capabilities`] is checked as far as it can be seen without cutting the power.

use std::io::ErrorKind;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::join_all;
use weirline_record::Offset;

use crate::format::BLOCK;
use crate::{BLOCK_BYTES, Buffer, Disk, Entry, HardState, Log, MAX_WRITE_BUFFERS, Options, files};

type Outcome = Result<(), Box<dyn std::error::Error>>;

macro_rules! require {
    ($condition:expr, $promise:literal) => {
        if !$condition {
            return Err(concat!("broken promise: ", $promise).into());
        }
    };
}

/// Runs every check in new directories below `directory`. The error names the check and the promise that failed.
pub async fn run(disk: Rc<dyn Disk>, directory: &Path) -> Result<(), String> {
    macro_rules! check {
        ($($name:ident),*) => {$(
            let place = directory.join(stringify!($name));
            let outcome = async {
                disk.create_directory(&place).await?;
                $name(&disk, &place).await
            };
            outcome.await.map_err(|error| format!("{}: {error}", stringify!($name)))?;
        )*};
    }
    check!(round_trip, many_writes, sizes, names, directories, small_files, log_life);
    Ok(())
}

fn pattern(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn blocks(bytes: &[u8]) -> Bytes {
    Buffer::padded(bytes).freeze()
}

fn is_not_found<T>(result: std::io::Result<T>) -> bool {
    result.is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

async fn round_trip(disk: &Rc<dyn Disk>, place: &Path) -> Outcome {
    let (path, bytes) = (place.join("file"), pattern(5 * BLOCK_BYTES, 1));
    let file = disk.create(&path).await?;
    let parts = vec![blocks(&bytes[..BLOCK_BYTES]), blocks(&bytes[BLOCK_BYTES..3 * BLOCK_BYTES])];
    file.write_synced(0, parts).await?;
    let unaligned = blocks(&bytes).slice(1..=BLOCK_BYTES);
    require!(file.write(0, vec![unaligned]).await.is_err(), "a write from unaligned memory is refused");
    file.write(3 * BLOCK, vec![blocks(&bytes[3 * BLOCK_BYTES..])]).await?;
    file.sync().await?;
    let file = disk.open(&path).await?;
    for (position, length) in [(0, bytes.len()), (1, 1), (4095, 2), (4096, 4096), (777, 9999), (100, 0)] {
        require!(file.read(position as u64, length).await? == bytes[position..][..length], "a read needs no alignment");
    }
    require!(file.read(5 * BLOCK - 10, 9000).await? == bytes[bytes.len() - 10..], "a read stops at the end");
    require!(file.read(9 * BLOCK + 1, 10).await?.is_empty(), "a read past the end is empty");
    let mapped = disk.map(&path).await?;
    disk.remove(&path).await?;
    require!(mapped == bytes, "a map holds the whole file, and outlives it");
    require!(file.read(0, 10).await? == bytes[..10], "a handle outlives its file's name");
    disk.create(&path).await?;
    require!(disk.map(&path).await?.is_empty(), "an empty file can be mapped");
    Ok(())
}

async fn many_writes(disk: &Rc<dyn Disk>, place: &Path) -> Outcome {
    let file = disk.create(&place.join("file")).await?;
    let bytes = pattern(MAX_WRITE_BUFFERS * BLOCK_BYTES, 2);
    file.write_synced(0, bytes.chunks(BLOCK_BYTES).map(blocks).collect()).await?;
    require!(file.read(0, bytes.len()).await? == bytes, "a write takes the most buffers allowed");
    let bytes = pattern(16 * BLOCK_BYTES, 3);
    let write = |(number, block): (usize, &[u8])| file.write_synced(number as u64 * BLOCK, vec![blocks(block)]);
    for result in join_all(bytes.chunks(BLOCK_BYTES).enumerate().map(write)).await {
        result?;
    }
    require!(file.read(0, bytes.len()).await? == bytes, "several writes may be in progress at once");
    Ok(())
}

async fn sizes(disk: &Rc<dyn Disk>, place: &Path) -> Outcome {
    let (path, bytes) = (place.join("file"), pattern(2 * BLOCK_BYTES, 4));
    let file = disk.create(&path).await?;
    file.write_synced(0, vec![blocks(&bytes)]).await?;
    file.allocate(8 * BLOCK).await?;
    file.allocate(4 * BLOCK).await?;
    require!(file.size().await? == 8 * BLOCK, "allocating grows a file and never shrinks it");
    require!(file.read(0, bytes.len()).await? == bytes, "allocating keeps the content");
    file.truncate(BLOCK).await?;
    require!(file.size().await? == BLOCK, "truncating sets the size");
    file.allocate(4 * BLOCK).await?;
    require!(file.read(BLOCK, 1 << 20).await? == vec![0; 3 * BLOCK_BYTES], "allocated bytes read as zeros");
    require!(disk.create(&path).await?.size().await? == 0, "creating empties an existing file");
    if disk.capabilities().reports_free_space {
        require!(disk.free_bytes(place).await? > 0, "a disk that takes writes has free space");
    }
    Ok(())
}

async fn names(disk: &Rc<dyn Disk>, place: &Path) -> Outcome {
    let (first, second) = (place.join("first"), place.join("second"));
    require!(is_not_found(disk.open(&first).await), "opening a missing file is NotFound");
    require!(is_not_found(disk.map(&first).await), "mapping a missing file is NotFound");
    require!(is_not_found(disk.remove(&first).await), "removing a missing file is NotFound");
    require!(is_not_found(disk.rename(&first, &second).await), "renaming a missing file is NotFound");
    disk.create(&first).await?.allocate(BLOCK).await?;
    disk.create(&second).await?;
    disk.rename(&first, &second).await?;
    disk.sync_directory(place).await?;
    require!(is_not_found(disk.open(&first).await), "renaming takes the old name away");
    require!(disk.open(&second).await?.size().await? == BLOCK, "renaming replaces the target");
    Ok(())
}

async fn directories(disk: &Rc<dyn Disk>, place: &Path) -> Outcome {
    let (outer, inner) = (place.join("b"), place.join("b/inner"));
    require!(is_not_found(disk.list(&outer).await), "listing a missing directory is NotFound");
    require!(is_not_found(disk.create(&inner).await), "creating in a missing directory is NotFound");
    disk.create_directory(&inner).await?;
    disk.create_directory(&inner).await?;
    disk.create(&place.join("c")).await?.allocate(2 * BLOCK).await?;
    disk.create(&place.join("a")).await?;
    let listed = disk.list(place).await?;
    let kinds: Vec<_> = listed.iter().map(|entry| (entry.name.as_str(), entry.is_directory)).collect();
    require!(
        kinds == [("a", false), ("b", true), ("c", false)],
        "a listing is sorted, and tells files from directories"
    );
    require!(listed[2].bytes == 2 * BLOCK, "a listing gives sizes");
    let refused = disk.remove_directory(&outer).await;
    require!(refused.is_err_and(|error| error.kind() == ErrorKind::DirectoryNotEmpty), "only an empty directory goes");
    disk.remove_directory(&inner).await?;
    require!(disk.list(&outer).await?.is_empty(), "a removed directory is not listed");
    Ok(())
}

async fn small_files(disk: &Rc<dyn Disk>, place: &Path) -> Outcome {
    let path = place.join("file");
    for content in [pattern(10_000, 5), Vec::new()] {
        files::write_atomic(&**disk, &path, 3, &content).await?;
        require!(
            files::read_checked(&**disk, &path, 3).await? == Some((3, content.into())),
            "a small file is replaced whole"
        );
    }
    Ok(())
}

async fn log_life(disk: &Rc<dyn Disk>, place: &Path) -> Outcome {
    let directory = place.join("log");
    let options = Options { segment_bytes: 256 << 10, ..Options::default() };
    let entry = |index: u64| Entry {
        index,
        term: 1,
        kind: 0,
        offset: Offset(2 * (index - 1)),
        events: 2,
        timestamp_ms: 10 * index,
        // Some are small, and the others are written from where they are.
        data: blocks(&pattern(50_000, index)).slice(..10_000 + 999 * index as usize),
        checksum: None,
    };
    let entries: Vec<Entry> = (1..=40).map(entry).collect();
    let hard_state = HardState { term: 1, vote: 7, commit: 0 };
    let (log, _) = Log::open(disk.clone(), &directory, options.clone()).await?;
    log.set_hard_state(hard_state);
    for group in entries.chunks(5) {
        group.iter().try_for_each(|entry| log.append(entry))?;
        log.flush().await?;
        log.upkeep().await?;
    }
    drop(log);
    let (log, _) = Log::open(disk.clone(), &directory, options.clone()).await?;
    require!(log.torn_tail().is_none() && log.hard_state() == hard_state, "a log that was not closed recovers");
    require!(log.read(1..41, usize::MAX).await? == entries, "a log's entries survive a restart");
    require!(log.read_from(Offset(33), 40, 1).await? == entries[16..17], "a log seeks by offset");
    require!(log.offset_at_time(205).await? == Offset(40), "a log seeks by time");
    log.roll().await?;
    log.checkpoint(40, Bytes::from_static(b"state"));
    log.drop_before(Offset(80)).await?;
    log.close().await?;
    let (log, recovery) = Log::open(disk.clone(), &directory, options).await?;
    require!(log.base() == entries[39].end() && log.stored_bytes() == 0, "offsets go on when everything has expired");
    require!(
        recovery.checkpoint.is_ok_and(|stored| stored.is_some_and(|stored| stored.state == "state")),
        "a checkpoint survives"
    );
    log.destroy().await?;
    require!(disk.list(place).await?.is_empty(), "a destroyed log leaves nothing");
    Ok(())
}
