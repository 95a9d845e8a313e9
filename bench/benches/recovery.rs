//! Opening a log that was not closed: the cost should follow its unsealed tail, and not its size.
//!
//! `WEIRLINE_BENCH_GIB` lists the sizes to compare, `2,20` by default. The largest must fit on the disk.

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::OnceCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use tempfile::TempDir;
use weirline_io::block_on;

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn build(shape: (usize, usize), sealed_bytes: u64, tail_bytes: u64) -> TempDir {
    let scale = if support::is_measuring() { 1 } else { 1024 };
    let (directory, batch) = (support::scratch(), support::batch(shape));
    let batches = |bytes: u64| bytes / scale / batch.bytes().len() as u64;
    block_on(async {
        let log = support::open(support::disk(), directory.path()).await;
        support::ingest(&log, &batch, batches(sealed_bytes)).await;
        log.roll().await.expect("the segment is sealed");
        support::ingest(&log, &batch, batches(tail_bytes)).await;
        log.close().await.expect("the log closes");
    });
    directory
}

/// The time to open the log after one more write and no close, and the memory that it then holds.
fn recover(directory: &TempDir) -> (Duration, usize) {
    block_on(async {
        let disk = support::disk();
        let log = support::open(disk.clone(), directory.path()).await;
        support::append(&log, &support::batch((128, 1)));
        log.flush().await.expect("the write succeeds");
        drop(log);
        let start = Instant::now();
        let log = support::open(disk, directory.path()).await;
        let (elapsed, with_log) = (start.elapsed(), HEAP_BYTES.load(Relaxed));
        drop(log);
        (elapsed, with_log.saturating_sub(HEAP_BYTES.load(Relaxed)))
    })
}

fn recovery(criterion: &mut Criterion) {
    let sizes = std::env::var("WEIRLINE_BENCH_GIB").unwrap_or("2,20".into());
    let sizes = sizes.split(',').map(|size| size.parse::<u64>().expect("WEIRLINE_BENCH_GIB is a list like 2,20"));
    let by_size = sizes.map(|gib| (format!("log of {gib} GiB"), (1024, 64), gib << 30, 32 << 20));
    let by_tail = [1, 16, 96].map(|mib| (format!("tail of {mib} MiB"), (1024, 64), 0, mib << 20));
    let by_shape = support::SHAPES.map(|shape| (support::shape_name(shape), shape, 0, 32 << 20));
    let mut group = criterion.benchmark_group("recovery");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    for (name, shape, sealed_bytes, tail_bytes) in by_size.chain(by_tail).chain(by_shape) {
        let directory = OnceCell::new();
        group.bench_function(&name, |bencher| {
            let directory = directory.get_or_init(|| build(shape, sealed_bytes, tail_bytes));
            bencher.iter_custom(|count| (0..count).map(|_| recover(directory).0).sum());
        });
        if let Some(directory) = directory.get() {
            println!("recovery/{name}: the open log holds {} KiB of memory", recover(directory).1 >> 10);
        }
    }
    group.finish();
}

criterion_group!(benches, recovery);
criterion_main!(benches);
