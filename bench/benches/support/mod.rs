//! What the storage benchmarks share: batches of events, and a log on the real disk, driven as a node drives it.

// Each benchmark is a crate of its own, and uses only a part of this.
#![allow(dead_code)]

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join;
use tempfile::TempDir;
use weirline_io::RealDisk;
use weirline_record::{Batch, BatchBuilder, Data, EventBuilder, Limits, ProducerId};
use weirline_store::{Disk, Entry, Log, Options};

/// The bytes of data in an event, and the events in a batch.
pub const SHAPES: [(usize, usize); 8] =
    [(128, 1), (128, 64), (128, 1024), (1024, 1), (1024, 64), (1024, 512), (16 << 10, 1), (16 << 10, 32)];

pub fn shape_name((data_bytes, events): (usize, usize)) -> String {
    format!("{events} x {data_bytes} B")
}

/// False when `cargo test` runs a benchmark once to see that it works; it should then stay small.
pub fn is_measuring() -> bool {
    std::env::args().any(|argument| argument == "--bench")
}

pub fn batch((data_bytes, events): (usize, usize)) -> Batch {
    let (mut random, mut data) = (fastrand::Rng::with_seed(1), vec![0; data_bytes]);
    let mut batch = BatchBuilder::new();
    for number in 0..events {
        random.fill(&mut data);
        let id = format!("{number:016}");
        let event = EventBuilder::new(&id, "/bench", "bench.event").data(Data::Bytes(&data));
        batch.push(event.build(&Limits::default()).expect("a valid event").view());
    }
    batch.finish(ProducerId(0), 0)
}

/// A directory in `WEIRLINE_BENCH_DIRECTORY`, or else in the build directory: `/tmp` is often memory.
pub fn scratch() -> TempDir {
    let parent = std::env::var_os("WEIRLINE_BENCH_DIRECTORY").map_or(env!("CARGO_TARGET_TMPDIR").into(), PathBuf::from);
    tempfile::tempdir_in(parent).expect("a scratch directory")
}

pub fn disk() -> Rc<dyn Disk> {
    Rc::new(RealDisk::new(None).expect("io_uring"))
}

pub async fn open(disk: Rc<dyn Disk>, directory: &Path) -> Log {
    Log::open(disk, directory, Options::default()).await.expect("the log opens").0
}

pub fn append(log: &Log, batch: &Batch) {
    let end = log.end();
    let (index, events, data) = (end.index + 1, batch.count(), batch.bytes().clone());
    let entry =
        Entry { index, term: 1, kind: 0, offset: end.offset, events, timestamp_ms: index, data, checksum: None };
    log.append(&entry).expect("the entry follows on");
}

/// Stores `batch` this many times, in commits of 4 MiB. Each fills while the last is written, with upkeep beside them.
pub async fn ingest(log: &Log, batch: &Batch, count: u64) {
    let for_each_commit = ((4 << 20) / batch.bytes().len()).max(1) as u64;
    let (mut left, keeping) = (count, Rc::new(Cell::new(false)));
    while left > 0 || log.needs_flush() {
        let next = left.min(for_each_commit);
        left -= next;
        let fill = async {
            // Lets the write reach the device first.
            weirline_io::runtime().yield_now().await;
            (0..next).for_each(|_| append(log, batch));
        };
        join(log.flush(), fill).await.0.expect("the write succeeds");
        if log.needs_upkeep() && !keeping.replace(true) {
            let (log, keeping) = (log.clone(), keeping.clone());
            weirline_io::spawn(async move {
                log.upkeep().await.expect("upkeep succeeds");
                keeping.set(false);
            });
        }
    }
    while keeping.get() {
        weirline_io::sleep(Duration::from_micros(100)).await;
    }
}

/// The processor time of this process, with the kernel's I/O workers.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid to write.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
