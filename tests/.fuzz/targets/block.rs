//! A block of version 2, as a node validates it and as a consumer opens it. The input edits a sound block, whose
//! lengths and checksums are then made to fit, or nothing would get past them.

#![no_main]

use weirline_fuzz::{LIMITS, check_event, sample_event};
use weirline_record::*;

const BLOCK: usize = Batch::HEADER_BYTES;

fn sound(choice: u8) -> Batch {
    let sample = sample_event();
    let event = |number: i32| {
        let builder = EventBuilder::from(sample.view()).attribute("n", number / 2);
        builder.data(Data::Bytes(&[7; 200])).build(&LIMITS).expect("the sample is valid")
    };
    let events = [0, 1, 2, 3].map(event);
    let Some(&compression) = Compression::ALL.get(usize::from(choice % 4)) else {
        let (mut batch, fields) = (
            KafkaBatchBuilder::with_capacity(0, &LIMITS),
            KafkaFields { timestamp_ms: 5, key: Some(b"k"), headers: b"h" },
        );
        events.iter().for_each(|event| batch.push_event(event.view(), fields).expect("the sample is valid"));
        return batch.finish(ProducerId(0), 0);
    };
    let mut batch = BatchBuilder::new().compressed(&Compressor::new(compression));
    events.iter().for_each(|event| batch.push(event.view()));
    batch.finish(ProducerId(0), 0)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, edits)) = input.split_first() else { return };
    let mut bytes = sound(choice).bytes().to_vec();
    for &[low, high, byte] in edits.as_chunks().0 {
        let at = BLOCK + 8 + usize::from(u16::from_le_bytes([low, high])) % (bytes.len() - BLOCK - 8);
        bytes[at] = byte;
    }
    bytes.copy_within(BLOCK + 8..BLOCK + 10, 12);
    for at in [BLOCK, 4] {
        let checksum = crc32fast::hash(&bytes[at + 4..]);
        bytes[at..at + 4].copy_from_slice(&checksum.to_le_bytes());
    }
    let bytes = bytes::Bytes::from(bytes);
    let is_valid = Batch::validate(bytes.clone(), &LIMITS).is_ok();
    let Ok(mut block) = Block::trusted(bytes.slice(BLOCK..)) else { return assert!(!is_valid) };
    block.may_have("expirytime");
    block.split_to((choice / 64).into());
    match block.open() {
        Ok(events) if is_valid => {
            events.iter().for_each(check_event);
            Events::validate(events.encoded(), events.count(), &LIMITS).expect("a valid block has valid events");
        }
        Ok(events) => events.iter().take(16).for_each(|event| {
            event.kafka();
            json::write_event(event, &mut Vec::new());
        }),
        Err(cause) => block.iter().take(16).for_each(|event| drop(event.without_data(&cause))),
    }
});
