//! Version 2 of the batch: what is built is read back, and no limit is passed by sharing or compressing.

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use weirline_record::*;

use crate::support::*;

/// Where the first block starts.
const BLOCK: usize = Batch::HEADER_BYTES;

fn with_data(number: usize, data: &[u8]) -> Event {
    let id = format!("{number:016}");
    EventBuilder::new(&id, "/weirline/bench", "dev.weirline.bench")
        .data(Data::Binary(data))
        .build(&Limits::FORMAT)
        .unwrap()
}

fn zeros(count: usize, bytes: usize) -> Vec<Event> {
    (0..count).map(|number| with_data(number, &vec![0; bytes])).collect()
}

fn noise(count: usize, bytes: usize) -> Vec<Event> {
    let (mut random, mut data) = (fastrand::Rng::with_seed(1), vec![0; bytes]);
    let event = |number| {
        random.fill(&mut data);
        with_data(number, &data)
    };
    (0..count).map(event).collect()
}

fn opened(batch: &Batch) -> Vec<Event> {
    batch.blocks().flat_map(|block| block.open().unwrap()).collect()
}

/// A batch of one block as a faulty producer would send it: wrong content under right checksums.
fn resealed(mut bytes: Vec<u8>) -> Bytes {
    for (at, from) in [(BLOCK, BLOCK + 4), (4, 8)] {
        let checksum = crc32fast::hash(&bytes[from..]);
        bytes[at..at + 4].copy_from_slice(&checksum.to_le_bytes());
    }
    bytes.into()
}

fn forged(batch: &Batch, at: usize, with: &[u8]) -> Bytes {
    let mut bytes = batch.bytes().to_vec();
    bytes[at..at + with.len()].copy_from_slice(with);
    resealed(bytes)
}

#[track_caller]
fn assert_refused(bytes: Bytes, limits: &Limits, expected: &str) {
    let error = Batch::validate(bytes, limits).unwrap_err().to_string();
    assert!(error.contains(expected), "{error:?} lacks {expected:?}");
}

/// Events drawn from a few, so that neighbours share some attributes and not others.
fn related_events() -> impl Strategy<Value = Vec<Event>> {
    let variant = (any::<prop::sample::Index>(), prop::option::of(0..3), 0..4usize);
    (vec(event(), 1..3), vec(variant, 0..12)).prop_map(|(models, variants)| {
        let vary = |(model, number, data): (prop::sample::Index, Option<i32>, usize)| {
            let (builder, text) = (EventBuilder::from(model.get(&models).view()), "text ".repeat(data * 60));
            let builder = if data > 1 { builder.data(Data::Bytes(text.as_bytes())) } else { builder };
            number.into_iter().fold(builder, |it, number| it.attribute("n", number)).build(&Limits::default()).unwrap()
        };
        variants.into_iter().map(vary).collect()
    })
}

fn compression() -> impl Strategy<Value = Compression> {
    prop::sample::select(&Compression::ALL[..])
}

#[test]
fn small_events_take_little_more_than_their_data_and_ids() {
    let events = noise(1_000, 128);
    assert_eq!(events[0].bytes().len(), 197);
    assert!(in_blocks(&events, Compression::Lz4).bytes().len() < 1_000 * 148);
    assert_eq!(in_blocks(&events[..1], Compression::Lz4).bytes().len(), 253);
}

#[test]
fn a_batch_of_many_blocks_gives_back_its_events() {
    let events = [zeros(600, 10), noise(5, 50_000), zeros(1, 1_040_000), zeros(3, 50_000)].concat();
    for compression in Compression::ALL {
        let batch = Batch::validate(in_blocks(&events, compression).into_bytes(), &Limits::default()).unwrap();
        assert_eq!(batch.blocks().map(|block| block.count()).collect::<Vec<_>>(), [256, 256, 90, 2, 1, 1, 2, 1]);
        assert_eq!(batch.blocks().next().unwrap().compression(), compression);
        assert!(opened(&batch) == events);
    }
}

#[test]
fn every_flipped_bit_is_refused_at_ingress_and_a_flipped_block_is_not_opened() {
    let bytes = in_blocks(&zeros(2, 300), Compression::Lz4).into_bytes();
    for bit in 0..bytes.len() * 8 {
        let mut damaged = bytes.to_vec();
        damaged[bit / 8] ^= 1 << (bit % 8);
        let damaged = Bytes::from(damaged);
        assert!(Batch::validate(damaged.clone(), &Limits::default()).is_err(), "bit {bit}");
        if let Ok(block) = Block::trusted(damaged.slice(BLOCK..)) {
            assert_eq!(block.open().err(), (bit / 8 >= BLOCK).then_some(BlockError::Checksum), "bit {bit}");
        }
    }
}

#[test]
fn a_bit_that_flips_in_memory_does_not_become_valid() {
    let batch = in_blocks(&noise(3, 100), Compression::None);
    let mut bytes = batch.bytes().to_vec();
    bytes[100] ^= 1;
    let flipped = Batch::trusted(bytes.into()).unwrap();
    assert_eq!(
        (flipped.checksum(), batch.checksum()),
        (crc32fast::hash(batch.bytes()), crc32fast::hash(batch.bytes()))
    );
    for copy in [flipped.with_sequence(ProducerId(1), 1), BatchBuilder::retain(&flipped, |_| true).unwrap()] {
        assert!(matches!(Batch::validate(copy.into_bytes(), &Limits::default()), Err(BatchError::Checksum { .. })));
    }
    assert_eq!(BatchBuilder::retain(&flipped, |index| index > 0), Err(BlockError::Checksum));
}

#[test]
fn limits_count_what_is_compressed_or_shared_in_full() {
    let limits = Limits { event_bytes: 5_000, batch_bytes: 20_000, ..Limits::default() };
    let subject = "s".repeat(4_000);
    let wordy = minimal().attribute("subject", &subject).build(&limits).unwrap();
    for (events, expected) in [
        ([zeros(2, 10), zeros(1, 5_000)].concat(), "event 2: the event's size in bytes is 5069"),
        (zeros(5, 4_000), "the batch is 20377 bytes"),
        (vec![wordy; 5], "limits.batch_bytes"),
    ] {
        let batch = in_blocks(&events, Compression::Zstd);
        assert!(batch.bytes().len() < 4_500);
        assert_refused(batch.into_bytes(), &limits, expected);
    }
}

#[test]
fn a_wrong_field_under_right_checksums_is_refused_with_its_cause() {
    let timed = |id, time| minimal().attribute("id", id).attribute("time", time).data(Data::Bytes(b"ab"));
    let events = [("1", "2026-01-01T00:00:01Z"), ("2", "2026-01-01T00:00:02Z"), ("3", "2026-01-01T00:00:03Z")];
    let batch = in_blocks(&events.map(|(id, time)| timed(id, time).build(&Limits::FORMAT).unwrap()), Compression::None);
    let (shape, last_row) = (BLOCK + 28 + 6, batch.bytes().len() - 24);
    let cases: [(usize, &[u8], &str); 19] = [
        (12, &[2], "its blocks do not add up to its count"),
        (BLOCK + 4, &[255], "a block is cut short"),
        (BLOCK + 8, &[0], "a block has no events"),
        (BLOCK + 10, &[3], "a block's compression"),
        (BLOCK + 11, &[2], "flags that this build does not know"),
        (BLOCK + 12, &[100], "event 1: its shape or its row does not fit"),
        (BLOCK + 12, &[255], "do not add up to its header"),
        (BLOCK + 12, &[0, 0, 32], "opens to over 1 MiB"),
        (BLOCK + 16, &[5], "its lengths are wrong"),
        (shape, &[0], "event 0: its shape"),
        (shape + 4, &[2], "event 0: its shape"),
        (shape + 6, &[1], "event 0: its shape"),
        (shape + 14, &[3], "event 0: attribute \"time\" has a type"),
        (shape + 17, b"\n", "event 0: attribute \"source\" must not contain a control"),
        (last_row, &[8], "event 2: the event has data but"),
        (last_row, &[5], "do not add up to its header"),
        (last_row + 2, &[255], "event 2: attribute \"id\" is not valid UTF-8"),
        (last_row + 3, &[21], "event 2: its shape or its row"),
        (last_row + 4, b"x", "event 2: attribute \"time\" must be an RFC 3339 time"),
    ];
    for (at, with, expected) in cases {
        assert_refused(forged(&batch, at, with), &Limits::default(), expected);
    }
}

#[test]
fn data_that_opens_to_another_size_than_stated_is_stored_but_not_opened() {
    for compression in [Compression::Lz4, Compression::Zstd] {
        let of = |bytes| in_blocks(&zeros(1, bytes), compression).bytes().to_vec();
        let data_end = |batch: &[u8]| BLOCK + usize::from(u16::from_le_bytes([batch[BLOCK + 20], batch[BLOCK + 21]]));
        for (stated, real) in [(1_000, 1_001), (1_001, 1_000)] {
            let (mut bytes, other) = (of(stated), of(real));
            let data = BLOCK + 28..data_end(&other);
            assert_eq!(data.end, data_end(&bytes));
            bytes[data.clone()].copy_from_slice(&other[data]);
            let batch = Batch::validate(resealed(bytes), &Limits::default()).unwrap();
            let failure = batch.blocks().next().unwrap().open().unwrap_err();
            assert_eq!(failure, BlockError::Data { compression, bytes: stated as u32 });
            assert_eq!(batch.iter().next().unwrap().without_data(&failure).view().source(), "/weirline/bench");
        }
    }
}

#[test]
fn a_compressor_stops_trying_on_noise_and_takes_up_text_again() {
    let (compressor, noise) = (Compressor::new(Compression::Zstd), noise(16, 60_000));
    let stored_bytes = |events: &[Event]| {
        let mut batch = BatchBuilder::new().compressed(&compressor);
        events.iter().for_each(|event| batch.push(event.view()));
        batch.finish(ProducerId(0), 0).bytes().len()
    };
    let sent: usize = (0..50).map(|_| stored_bytes(&noise)).sum();
    assert!(compressor.tried_bytes() < sent / 30, "{} of {sent} were tried", compressor.tried_bytes());
    let text = zeros(16, 60_000);
    assert!((0..40).any(|_| stored_bytes(&text) < 10_000));
}

#[test]
fn plain_data_is_read_where_it_lies() {
    let batch = in_blocks(&noise(2, 100), Compression::Lz4);
    let second = batch.blocks().next().unwrap().open().unwrap().into_shared().nth(1).unwrap();
    assert!(batch.bytes().as_ptr_range().contains(&second.view().data().bytes().as_ptr()));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_built_batch_validates_and_gives_back_its_events(events in related_events(), compression in compression()) {
        let renumbered = in_blocks(&events, compression).with_sequence(ProducerId(9), 4);
        let batch = Batch::validate(renumbered.into_bytes(), &Limits::default()).unwrap();
        prop_assert_eq!((batch.producer(), batch.sequence(), batch.count()), (ProducerId(9), 4, events.len() as u32));
        prop_assert_eq!(batch.size(), batch.to_version_1().unwrap().bytes().len());
        prop_assert_eq!(batch.checksum(), crc32fast::hash(batch.bytes()));
        for (head, event) in batch.iter().zip(events.iter().map(Event::view)) {
            prop_assert_eq!((head.size(), head.data_bytes()), (event.size(), event.data().bytes().len()));
            for (name, value) in event.attributes() {
                prop_assert_eq!(head.attribute(name), Some(value));
            }
            prop_assert!(event.text("n").is_none() || batch.may_have("n"));
        }
        prop_assert_eq!(opened(&batch), events);
    }

    #[test]
    fn a_part_of_a_block_holds_its_own_events(events in related_events(), compression in compression(), cut in 0..13u32) {
        let mut rest = in_blocks(&events, compression).blocks().next().unwrap_or_default();
        let front = rest.split_to(cut).open().unwrap();
        let rest = rest.open_beside(&front).unwrap();
        prop_assert_eq!(front.size() + rest.size(), events.iter().map(|event| event.bytes().len()).sum::<usize>());
        prop_assert_eq!(Events::validate(rest.encoded(), rest.count(), &Limits::default()).unwrap(), rest.clone());
        prop_assert_eq!(front.into_iter().chain(rest).collect::<Vec<_>>(), events);
    }

    #[test]
    fn retaining_keeps_exactly_the_chosen_events(events in related_events(), compression in compression(), chosen: u16) {
        let events = [zeros(250, 3), events, zeros(260, 3)].concat();
        let keeps = |index: u32| !(248..264).contains(&index) || chosen >> (index - 248) & 1 == 1;
        let kept = BatchBuilder::retain(&in_blocks(&events, compression), keeps).unwrap();
        let expected = events.into_iter().zip(0..).filter(|(_, index)| keeps(*index)).map(|(event, _)| event);
        prop_assert!(expected.eq(opened(&Batch::validate(kept.into_bytes(), &Limits::default()).unwrap())));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1_000, ..seeded() })]

    #[test]
    fn whatever_validates_holds_valid_events(events in related_events(), compression in compression(), edits in edits()) {
        prop_assume!(!events.is_empty());
        let bytes = resealed(edited(in_blocks(&events, compression).bytes(), &edits));
        let is_valid = Batch::validate(bytes.clone(), &Limits::default()).is_ok();
        // Trusting other bytes is a fault of the caller, but must not take a node down.
        for block in Batch::trusted(bytes).iter().flat_map(Batch::blocks) {
            prop_assert_eq!(block.iter().count() as u32, block.count());
            for event in block.open().into_iter().flatten() {
                prop_assert!(Event::validate(event.into_bytes(), &Limits::default()).is_ok() || !is_valid);
            }
        }
    }
}
