//! The simulated disk does the harm that it claims to, and the conformance kit can tell.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;

use weirline_store::sim::{Faults, SECTOR_BYTES, SimDisk};
use weirline_store::{Buffer, Capabilities, conformance};

use crate::support::*;

/// Whether each sector survived, after a synced write of one block and an unsynced write of the next.
fn sectors_after(seed: u64, harm: impl Fn(&SimDisk, &dyn weirline_store::DiskFile)) -> Vec<bool> {
    let (device, path) = (SimDisk::new(seed), Path::new("/file"));
    let disk = device.handle();
    let file = block_on(disk.create(path)).unwrap();
    block_on(file.allocate(2 * BLOCK)).unwrap();
    block_on(file.sync()).unwrap();
    block_on(disk.sync_directory(Path::new("/"))).unwrap();
    block_on(file.write(BLOCK, vec![Buffer::padded(&[1; 4096]).freeze()])).unwrap();
    block_on(file.write_synced(0, vec![Buffer::padded(&[1; 4096]).freeze()])).unwrap();
    harm(&device, &*file);
    device.content(path).unwrap().chunks(SECTOR_BYTES).map(|sector| sector == [1; SECTOR_BYTES]).collect()
}

#[test]
fn simulated_disk_conforms() {
    let device = SimDisk::new(1);
    add_latency(&device, 1);
    block_on(conformance::run(device.handle(), Path::new("/kit"))).unwrap();
}

#[test]
fn kit_names_the_promise_that_a_back_end_breaks() {
    let device = SimDisk::new(1);
    device.set_faults(Faults { misdirected_write: 1.0, ..Faults::default() });
    let failure = block_on(conformance::run(device.handle(), Path::new("/kit"))).unwrap_err();
    assert!(failure.starts_with("round_trip: broken promise"), "{failure}");
}

#[test]
fn missing_capability_is_named() {
    let all = Capabilities { durable: true, direct: true, allocates: true, reports_free_space: true };
    assert_eq!(SimDisk::new(1).handle().capabilities().require(all), Ok(()));
    let refusal = Capabilities { direct: false, ..all }.require(all);
    assert_eq!(refusal, Err("this storage back end cannot bypass the page cache".to_owned()));
}

#[test]
fn crash_keeps_synced_writes_and_loses_keeps_or_tears_the_rest() {
    let outcomes: BTreeSet<_> = (0..40).map(|seed| sectors_after(seed, |device, _| device.crash())).collect();
    assert!(outcomes.iter().all(|sectors| sectors[..8] == [true; 8]));
    let kept: BTreeSet<_> = outcomes.iter().map(|sectors| sectors[8..].iter().filter(|kept| **kept).count()).collect();
    assert!(kept.contains(&0) && kept.contains(&8) && kept.len() > 4, "{kept:?}");
    assert_eq!(outcomes, (0..40).map(|seed| sectors_after(seed, |device, _| device.crash())).collect());
}

#[test]
fn sync_after_a_failed_one_succeeds_and_brings_nothing_back() {
    let fail_then_sync = |device: &SimDisk, file: &dyn weirline_store::DiskFile| {
        device.set_faults(Faults { failed_sync: 1.0, ..Faults::default() });
        assert!(block_on(file.sync()).is_err());
        device.set_faults(Faults::default());
        block_on(file.sync()).unwrap();
    };
    assert!((0..10).any(|seed| sectors_after(seed, fail_then_sync).contains(&false)));
}

#[test]
fn name_is_at_risk_until_its_directory_is_synced() {
    let survives = |seed, synced| {
        let device = SimDisk::new(seed);
        block_on(device.handle().create(Path::new("/file"))).unwrap();
        if synced {
            block_on(device.handle().sync_directory(Path::new("/"))).unwrap();
        }
        device.crash();
        !device.files().is_empty()
    };
    assert!((0..20).all(|seed| survives(seed, true)));
    assert_eq!((0..20).map(|seed| survives(seed, false)).collect::<BTreeSet<_>>().len(), 2);
}

#[test]
fn handles_and_operations_from_before_a_crash_are_dead() {
    let device = SimDisk::new(1);
    let disk = device.handle();
    let file = block_on(disk.create(Path::new("/file"))).unwrap();
    add_latency(&device, 1);
    let mut write = file.write_synced(0, vec![Buffer::padded(&[1]).freeze()]);
    assert!(poll_once(&mut write).is_none());
    device.crash();
    assert!(block_on(write).is_err() && block_on(file.read(0, 1)).is_err());
    assert!(block_on(disk.create(Path::new("/other"))).is_err());
    assert_eq!(device.used_bytes(), 0);
}

#[test]
fn capacity_stops_growth_but_not_writes_into_allocated_space() {
    let device = SimDisk::new(1);
    device.set_capacity(Some(BLOCK));
    let file = block_on(device.handle().create(Path::new("/file"))).unwrap();
    block_on(file.allocate(BLOCK)).unwrap();
    let write =
        |position| block_on(file.write(position, vec![Buffer::padded(&[1]).freeze()])).map_err(|error| error.kind());
    assert_eq!([0, BLOCK, 1].map(write), [Ok(()), Err(ErrorKind::StorageFull), Err(ErrorKind::InvalidInput)]);
    assert_eq!(block_on(file.allocate(2 * BLOCK)).unwrap_err().kind(), ErrorKind::StorageFull);
}
