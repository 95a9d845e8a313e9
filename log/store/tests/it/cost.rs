//! What a log costs, counted in operations, bytes and descriptors.

use weirline_store::sim::SimDisk;
use weirline_store::{Log, LogPosition, Options, Pool};

use crate::support::*;

#[test]
fn opening_reads_the_same_for_a_log_ten_times_as_large() {
    let [small, large] = [2, 20].map(|segments| {
        let mut fixture = Fixture::new(64 << 10);
        fixture.commit_many(7 * segments + 3, 2, 3000);
        let before = fixture.disk.counts();
        fixture.restart();
        (fixture.disk.counts().read_bytes - before.read_bytes, fixture.disk.counts().operations - before.operations)
    });
    assert_eq!(small, large);
}

#[test]
fn opening_after_a_clean_close_writes_nothing() {
    let fixture = Fixture::filled();
    fixture.close();
    let before = fixture.disk.counts().operations;
    assert!(!open(&fixture.disk, &fixture.options).unwrap().1.created);
    assert_eq!(fixture.disk.counts().operations, before);
}

#[test]
fn with_upkeep_a_flush_is_one_write_even_across_a_seal() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit_many(1, 1, 20_000);
    for _ in 0..150 {
        let before = fixture.disk.counts().operations;
        fixture.commit(1, 20_000);
        assert_eq!(fixture.disk.counts().operations - before, 2, "a write and its sync");
        fixture.upkeep();
    }
    assert_eq!(fixture.log.segments().len(), 3);
}

#[test]
fn space_is_allocated_in_growing_steps() {
    let mut fixture = Fixture::new(128 << 20);
    let mut sizes = Vec::new();
    for _ in 0..200 {
        fixture.commit_many(1, 1, 20_000);
        sizes.push(fixture.disk.used_bytes());
    }
    sizes.dedup();
    assert!(
        sizes[0] < 128 << 10 && sizes.len() < 20 && sizes[sizes.len() - 1] < 2 * fixture.log.stored_bytes(),
        "{sizes:?}"
    );
}

#[test]
fn idle_logs_at_rest_hold_no_descriptor_or_space() {
    let (disk, pool) = (SimDisk::new(1), Pool::default());
    let logs = Vec::from_iter((0..50).map(|number| {
        let options = Options { pool: pool.clone(), ..Options::default() };
        let (log, _) = block_on(Log::open(disk.handle(), &directory().join(number.to_string()), options)).unwrap();
        log.append(&entry_after(LogPosition::default(), 1, 100)).unwrap();
        block_on(log.flush()).unwrap();
        log
    }));
    assert_eq!(disk.counts().open_files, 50);
    assert!(disk.used_bytes() < 50 * (96 << 10));
    logs.iter().for_each(|log| block_on(log.rest()).unwrap());
    assert_eq!((disk.counts().open_files, disk.used_bytes()), (0, 50 * 4 * BLOCK));
}

#[test]
fn pool_bounds_its_readers() {
    let pool = Pool::new(2);
    let mut fixture = Fixture::with(SimDisk::new(1), Options { pool, ..options(64 << 10) });
    fixture.commit_many(6, 1, 300_000);
    block_on(fixture.log.rest()).unwrap();
    read_all(&fixture.log);
    assert_eq!(fixture.disk.counts().open_files, 2);
}
