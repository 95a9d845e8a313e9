//! Appending to and reading from one log on the real disk. Every append is synced, and every read goes to the device.

mod support;

use std::cell::OnceCell;
use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use support::{SHAPES, shape_name};
use weirline_io::block_on;
use weirline_record::{Batch, Offset};
use weirline_store::Log;

/// The time that `work` takes on a new log, by the wall clock and on the processor.
fn on_new_log(batch: &Batch, work: impl AsyncFnOnce(&Log)) -> (Duration, Duration) {
    let directory = support::scratch();
    block_on(async {
        let log = support::open(support::disk(), directory.path()).await;
        support::ingest(&log, batch, 1).await;
        let (start, cpu_start) = (Instant::now(), support::cpu_time());
        work(&log).await;
        (start.elapsed(), support::cpu_time() - cpu_start)
    })
}

/// `append` is what the disk allows; `append_cpu` is what one core would allow if the disk kept up.
fn append(criterion: &mut Criterion) {
    for name in ["append", "append_cpu"] {
        let mut group = criterion.benchmark_group(name);
        group.sample_size(10).sampling_mode(SamplingMode::Flat);
        for shape in SHAPES {
            let batch = support::batch(shape);
            group.throughput(Throughput::Bytes(batch.bytes().len() as u64));
            group.bench_function(shape_name(shape), |bencher| {
                bencher.iter_custom(|count| {
                    let (wall, cpu) = on_new_log(&batch, async |log| support::ingest(log, &batch, count).await);
                    if name == "append" { wall } else { cpu }
                });
            });
        }
        group.finish();
    }
}

/// One batch in flight: the latency of a commit.
fn commit(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("commit");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    for shape in SHAPES {
        let batch = support::batch(shape);
        group.bench_function(shape_name(shape), |bencher| {
            bencher.iter_custom(|count| {
                let commits = async |log: &Log| {
                    for _ in 0..count {
                        support::append(log, &batch);
                        log.flush().await.expect("the write succeeds");
                    }
                };
                on_new_log(&batch, commits).0
            });
        });
    }
    group.finish();
}

/// `read` passes over a whole log, 1 MiB at a time; `seek` fetches one batch at a random offset.
fn read(criterion: &mut Criterion) {
    let log_bytes = if support::is_measuring() { 320 << 20 } else { 1 << 20 };
    for name in ["read", "seek"] {
        let mut group = criterion.benchmark_group(name);
        group.sample_size(10).sampling_mode(SamplingMode::Flat);
        for shape in SHAPES {
            let (batch, directory) = (support::batch(shape), OnceCell::new());
            let batches = log_bytes / batch.bytes().len() as u64;
            let fill = || {
                let directory = support::scratch();
                block_on(async {
                    let log = support::open(support::disk(), directory.path()).await;
                    support::ingest(&log, &batch, batches).await;
                    log.close().await.expect("the log closes");
                });
                directory
            };
            let bytes = batch.bytes().len() as u64;
            group.throughput(if name == "read" { Throughput::Bytes(batches * bytes) } else { Throughput::Elements(1) });
            group.bench_function(shape_name(shape), |bencher| {
                let directory = directory.get_or_init(fill);
                bencher.iter_custom(|count| {
                    block_on(async {
                        let log = support::open(support::disk(), directory.path()).await;
                        let (mut random, start) = (fastrand::Rng::with_seed(count), Instant::now());
                        for _ in 0..count {
                            if name == "read" { read_all(&log).await } else { seek(&log, &mut random).await }
                        }
                        start.elapsed()
                    })
                });
            });
        }
        group.finish();
    }
}

async fn read_all(log: &Log) {
    let mut from = Offset(0);
    while let Some(last) = log.read_from(from, u64::MAX, 1 << 20).await.expect("the log reads").last() {
        from = last.end_offset();
    }
    assert_eq!(from, log.end().offset);
}

async fn seek(log: &Log, random: &mut fastrand::Rng) {
    let from = Offset(random.u64(..log.end().offset.0));
    black_box(log.read_from(from, u64::MAX, 1).await.expect("the log reads"));
}

criterion_group!(benches, append, commit, read);
criterion_main!(benches);
