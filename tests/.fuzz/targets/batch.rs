//! Batch validation. The header is made to fit the input, or nothing would get past the checksum.

#![no_main]

use bytes::Bytes;
use weirline_fuzz::{LIMITS, check_event};
use weirline_record::Batch;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = Batch::validate(Bytes::copy_from_slice(input), &LIMITS);

    let Some((&count, events)) = input.split_first() else { return };
    let length = (Batch::HEADER_BYTES + events.len()) as u32;
    let covered = [&length.to_le_bytes()[..], &u32::from(count).to_le_bytes(), &[0; 16], events].concat();
    let bytes = [&[1, 0, 0, 0][..], &crc32fast::hash(&covered).to_le_bytes(), &covered].concat();
    if let Ok(batch) = Batch::validate(bytes.into(), &LIMITS) {
        assert_eq!(batch.iter().count(), usize::from(count));
        batch.blocks().for_each(|block| block.open().expect("version 1 is plain").iter().for_each(check_event));
    }
});
