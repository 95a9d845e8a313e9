//! The log, tested over the simulated disk.

#[test]
fn simulated_disk_conforms() {
    let disk = weirline_store::sim::SimDisk::new(1).handle();
    futures_lite::future::block_on(weirline_store::conformance::run(disk, "/kit".as_ref())).unwrap();
}
