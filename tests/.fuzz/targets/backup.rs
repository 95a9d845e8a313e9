//! The parts of a backup. The input is put in a sound envelope, plain or in a zstd frame, so that it gets past the checksum.
//! Whatever decodes must be safe to look at, and must encode to bytes that come back unchanged.

#![no_main]

use bytes::Bytes;
use weirline_backup::copier::{Chunk, Manifest};
use weirline_backup::{Progress, Renumbering, Snapshot, decode_piece, pack_piece};
use weirline_broker::service::piece::seal;

fn plain(mark: &[u8; 8], body: &[u8]) -> Bytes {
    let checked = [&[1], body].concat();
    [&mark[..], &crc32fast::hash(&checked).to_le_bytes(), &checked].concat().into()
}

fn packed(mark: &[u8; 8], body: &[u8]) -> Bytes {
    seal(mark, 2, &Bytes::from(zstd::bulk::compress(body, 1).expect("zstd takes any bytes")))
}

fn check_stable(part: &[u8], recode: impl Fn(&[u8]) -> Option<Bytes>) {
    if let Some(once) = recode(part) {
        assert_eq!(recode(&once), Some(once));
    }
}

fn recode_piece(part: &[u8]) -> Option<Bytes> {
    let piece = decode_piece(part).ok()?;
    assert!(Chunk::of(&piece, 0, 0).offsets.end >= piece.from);
    Some(pack_piece(&piece))
}

fn recode_manifest(part: &[u8]) -> Option<Bytes> {
    let manifest = Manifest::decode(part).ok()?;
    if manifest.check_whole().is_ok() {
        manifest.outline.partitions().for_each(|(group, _, copy)| _ = manifest.events_in(group, copy));
    }
    Some(manifest.encode())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, body)) = input.split_first() else { return };
    let recode_snapshot = |part: &[u8]| Some(Snapshot::decode(part).ok()?.encode());
    match choice % 8 {
        0 => check_stable(&plain(b"WEIRPIEC", body), recode_piece),
        1 => check_stable(&packed(b"WEIRPIEC", body), recode_piece),
        2 => check_stable(&seal(b"WEIRPIEC", 2, &Bytes::copy_from_slice(body)), recode_piece),
        3 => check_stable(&plain(b"WEIRSNAP", body), recode_snapshot),
        4 => check_stable(&packed(b"WEIRSNAP", body), recode_snapshot),
        5 => check_stable(&packed(b"WEIRLIST", body), recode_manifest),
        6 => check_stable(&plain(b"WEIRLEFT", body), |part| Some(Progress::decode(part).ok()?.encode())),
        _ => check_stable(&plain(b"WEIRNUMB", body), |part| Some(Renumbering::decode(part).ok()?.encode())),
    }
});
