//! Files from a newer Weirline are refused as such, and today's format does not drift.

use std::path::Path;

use bytes::Bytes;
use weirline_store::files::{self, FileError};
use weirline_store::sim::SimDisk;
use weirline_store::{HardState, OpenError};

use crate::support::*;

/// Gives the frame at the start of a file version 3, with a checksum to match.
fn make_newer(fixture: &Fixture, path: &Path) {
    let mut bytes = fixture.disk.content(path).unwrap();
    let length = u64::from_le_bytes(bytes[16..24].try_into().unwrap()) as usize;
    bytes[12] = 3;
    let checksum = crc32fast::hash(&bytes[12..24 + length]);
    bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
    fixture.overwrite(path, 0, &bytes);
}

#[test]
fn newer_manifest_checkpoint_or_segment_is_refused_and_left_alone() {
    for suffix in ["manifest-a", "manifest-b", ".checkpoint", ".log"] {
        let mut fixture = Fixture::filled();
        fixture.log.checkpoint(1, Bytes::new());
        fixture.close();
        make_newer(&fixture, &fixture.files(suffix).pop().unwrap());
        let before = fixture.disk.counts().operations;
        let error = fixture.try_restart().unwrap_err();
        assert!(error.to_string().contains("format version 3, which needs a newer Weirline"), "{error}");
        assert_eq!(fixture.disk.counts().operations, before);
    }
}

#[test]
fn newer_record_is_refused_and_not_cut() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.commit(1, 100);
    let (path, data) = fixture.find(1);
    let (mut bytes, start) = (fixture.disk.content(&path).unwrap(), data as usize - 56);
    bytes[start + 3] = 3;
    let covered =
        [&bytes[36..44], &(start as u64).to_le_bytes(), &bytes[start..start + 4], &bytes[start + 8..start + 56]];
    let checksum = crc32fast::hash(&covered.concat());
    bytes[start + 4..start + 8].copy_from_slice(&checksum.to_le_bytes());
    fixture.overwrite(&path, 0, &bytes);
    assert!(matches!(fixture.try_restart(), Err(OpenError::Io(error)) if error.to_string().contains("version 3")));
}

#[test]
fn small_file_tells_newer_from_damaged_and_from_absent() {
    let (device, path) = (SimDisk::new(1), Path::new("/identity"));
    let disk = device.handle();
    let read = |newest| block_on(files::read_checked(&*disk, path, newest));
    assert!(matches!(read(2), Ok(None)));
    block_on(files::write_atomic(&*disk, path, 2, b"content")).unwrap();
    assert!(matches!(read(1), Err(FileError::Newer { version: 2, .. })));
    device.flip_bit(path, 13, 0);
    assert_eq!(read(2).unwrap(), Some((2, Bytes::from_static(b"content"))));
    device.flip_bit(path, BLOCK + 13, 0);
    assert!(matches!(read(2), Err(FileError::Damaged { .. })));
}

#[test]
fn small_file_is_old_or_new_after_a_crash_at_any_point() {
    for seed in 0..60 {
        let (device, path) = (SimDisk::new(seed), Path::new("/identity"));
        block_on(files::write_atomic(&*device.handle(), path, 1, &[1; 5000])).unwrap();
        device.crash_after(seed % 10);
        let finished = block_on(files::write_atomic(&*device.handle(), path, 1, &[2; 5000])).is_ok();
        device.crash();
        let (_, content) = block_on(files::read_checked(&*device.handle(), path, 1)).unwrap().unwrap();
        assert!(content == [2; 5000][..] || (content == [1; 5000][..] && !finished));
    }
}

/// If this fails, the bytes on disk have changed: that needs a new version, and `docs/disk-format.md` must follow.
#[test]
fn version_one_keeps_its_bytes() {
    let mut fixture = Fixture::new(1 << 20);
    fixture.log.set_hard_state(HardState { term: 1, vote: 2, commit: 0 });
    fixture.commit(2, 100);
    fixture.log.checkpoint(2, Bytes::from_static(b"state"));
    block_on(fixture.log.roll()).unwrap();
    fixture.close();
    let describe = |(path, _): (std::path::PathBuf, u64)| {
        format!(
            "{} {:08x}",
            path.file_name().unwrap().display(),
            crc32fast::hash(&fixture.disk.content(&path).unwrap())
        )
    };
    assert_eq!(
        Vec::from_iter(fixture.disk.files().into_iter().map(describe)),
        [
            "000000000001-0.index 19b5add8",
            "000000000001-0.log 0a17ed0d",
            "000000000004.checkpoint 3e72d077",
            "manifest-a 149673e9",
            "manifest-b 149673e9"
        ]
    );
}
