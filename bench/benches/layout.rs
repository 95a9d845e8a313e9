//! The measurement behind the layout: one shared file against a file for each of 256 partitions, and one synced write
//! against a write and a sync. Direct writes into allocated space, from one core, with one in flight for each file.

mod support;

use std::path::Path;
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::join_all;
use weirline_store::{Buffer, DiskFile};

#[derive(Clone, Copy)]
struct Case {
    files: usize,
    write_bytes: usize,
    separate_sync: bool,
}

const CASES: [Case; 5] = [
    Case { files: 1, write_bytes: 4 << 20, separate_sync: false },
    Case { files: 256, write_bytes: 64 << 10, separate_sync: false },
    Case { files: 256, write_bytes: 128 << 10, separate_sync: false },
    Case { files: 256, write_bytes: 64 << 10, separate_sync: true },
    Case { files: 256, write_bytes: 128 << 10, separate_sync: true },
];

async fn fill(file: &dyn DiskFile, data: Bytes, case: Case, file_bytes: u64) {
    for position in (0..file_bytes).step_by(case.write_bytes) {
        let result = match case.separate_sync {
            true => file.write(position, vec![data.clone()]).await,
            false => file.write_synced(position, vec![data.clone()]).await,
        };
        result.expect("the write succeeds");
        if case.separate_sync {
            file.sync().await.expect("the sync succeeds");
        }
    }
}

/// The MB a second, and the processor's seconds for each GB.
async fn measure(directory: &Path, case: Case, total_bytes: u64) -> (f64, f64) {
    let (disk, file_bytes) = (support::disk(), total_bytes / case.files as u64);
    let mut data = vec![0; case.write_bytes];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let mut files = Vec::new();
    for number in 0..case.files {
        let file = disk.create(&directory.join(number.to_string())).await.expect("a new file");
        file.allocate(file_bytes).await.expect("free space");
        file.sync().await.expect("the sync succeeds");
        files.push((file, Buffer::padded(&data).freeze()));
    }
    let (start, cpu_start) = (Instant::now(), support::cpu_time());
    join_all(files.into_iter().map(async |(file, buffer)| fill(&*file, buffer, case, file_bytes).await)).await;
    let (seconds, cpu_seconds) = (start.elapsed().as_secs_f64(), (support::cpu_time() - cpu_start).as_secs_f64());
    (total_bytes as f64 / 1e6 / seconds, cpu_seconds / (total_bytes as f64 / 1e9))
}

fn main() {
    let (rounds, total_bytes) = if support::is_measuring() { (5, 1 << 30) } else { (1, 32 << 20) };
    // The cases take turns, so that a slow spell of the disk falls on all of them.
    let mut results = CASES.map(|_| Vec::new());
    for _ in 0..rounds {
        for (case, results) in CASES.into_iter().zip(&mut results) {
            let directory = support::scratch();
            results.push(weirline_io::block_on(measure(directory.path(), case, total_bytes)));
        }
    }
    results.iter_mut().for_each(|results| results.sort_by(|one, other| one.0.total_cmp(&other.0)));
    println!("| Files | Write | Commit | MB/s, median | Lowest to highest | Of one file | CPU s/GB |");
    println!("|---|---|---|---|---|---|---|");
    for (case, runs) in CASES.iter().zip(&results) {
        let ((rate, cpu), lowest, highest) = (runs[rounds / 2], runs[0].0, runs[rounds - 1].0);
        let (files, kib, share) = (case.files, case.write_bytes >> 10, 100.0 * rate / results[0][rounds / 2].0);
        let commit = if case.separate_sync { "write, then sync" } else { "synced write" };
        println!(
            "| {files} | {kib} KiB | {commit} | {rate:.0} | {lowest:.0} to {highest:.0} | {share:.0}% | {cpu:.2} |"
        );
    }
}
