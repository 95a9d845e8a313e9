use std::os::unix::fs::MetadataExt;

use weirline_io::{DirectoryLock, PreflightError, RealDisk};
use weirline_store::{BLOCK_BYTES, Buffer, Disk};

use crate::on_core;

#[test]
fn files_bypass_the_page_cache_and_allocation_takes_space() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("file");
    on_core(async {
        let disk = RealDisk::new(None).unwrap();
        let file = disk.create(&path).await.unwrap();
        file.allocate(1 << 20).await.unwrap();
        assert!(std::fs::metadata(&path).unwrap().blocks() * 512 >= 1 << 20);

        let mut descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        let ours =
            descriptors.find(|entry| std::fs::read_link(entry.path()).is_ok_and(|target| target == path)).unwrap();
        let details = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", ours.file_name().display())).unwrap();
        let flags = details.lines().find_map(|line| line.strip_prefix("flags:")).unwrap().trim();
        assert_ne!(i32::from_str_radix(flags, 8).unwrap() & libc::O_DIRECT, 0);
    });
}

#[test]
fn reads_use_the_same_memory_again() {
    let directory = tempfile::tempdir().unwrap();
    on_core(async {
        let file = RealDisk::new(None).unwrap().create(&directory.path().join("file")).await.unwrap();
        file.write_synced(0, vec![Buffer::padded(b"first").freeze(), Buffer::padded(b"second").freeze()])
            .await
            .unwrap();
        let start = file.read(0, 100_000).await.unwrap().as_ptr();
        let _other = vec![0u8; 100_000];
        assert_eq!(file.read(0, 100_000).await.unwrap().as_ptr(), start);
        assert_eq!(file.read(BLOCK_BYTES as u64 + 1, 5).await.unwrap(), "econd");
    });
}

#[test]
fn the_directory_stays_locked_for_as_long_as_a_disk_could_write() {
    let directory = tempfile::tempdir().unwrap();
    on_core(async {
        let lock = DirectoryLock::acquire(directory.path()).unwrap();
        let _disk = RealDisk::new(Some(&lock)).unwrap();
        drop(lock);
        assert!(matches!(DirectoryLock::acquire(directory.path()), Err(PreflightError::DirectoryInUse { .. })));
    });
}

#[test]
fn the_real_disk_passes_the_conformance_kit() {
    let directory = tempfile::tempdir().unwrap();
    on_core(async {
        weirline_store::conformance::run(std::rc::Rc::new(RealDisk::new(None).unwrap()), directory.path())
            .await
            .unwrap()
    });
}
