//! Version 1 of the batch, and what the versions share: what is built is read back, and what is damaged is refused.

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use weirline_record::*;

use crate::support::*;

fn batch_of(events: &[Event]) -> Batch {
    in_blocks(events, Compression::None).to_version_1().unwrap()
}

fn events_of(batch: &Batch) -> Events {
    batch.blocks().next().unwrap_or_default().open().unwrap()
}

/// As a faulty producer would send it: wrong content under a right checksum.
fn resealed(mut bytes: Vec<u8>) -> Bytes {
    let checksum = crc32fast::hash(&bytes[8..]);
    bytes[4..8].copy_from_slice(&checksum.to_le_bytes());
    bytes.into()
}

fn example() -> Event {
    let builder = EventBuilder::new("1", "/shop", "sold").attribute("partitionkey", "k").attribute("count", 2);
    builder.data(Data::Json(b"{}")).build(&Limits::default()).unwrap()
}

#[test]
fn the_documented_examples_have_the_documented_bytes() {
    let page = include_str!("../../../../docs/batch-format.md");
    let documented = |place| -> Vec<u8> {
        let dump = page.split("```text\n").nth(place).unwrap().split("```").next().unwrap();
        let digits = dump.lines().flat_map(|row| row.split("  ").next().unwrap().split(' '));
        digits.map(|pair| u8::from_str_radix(pair, 16).unwrap()).collect()
    };
    let second = EventBuilder::from(example().view()).attribute("id", "2").build(&Limits::default()).unwrap();
    assert_eq!(in_blocks(&[example(), second], Compression::None).bytes()[..], documented(1));
    assert_eq!(batch_of(&[example()]).bytes()[..], documented(2));
}

#[test]
fn an_empty_batch_is_valid() {
    let batch = Batch::validate(batch_of(&[]).into_bytes(), &Limits::default()).unwrap();
    assert_eq!((batch.count(), batch.iter().count(), batch.bytes().len()), (0, 0, Batch::HEADER_BYTES));
}

#[test]
fn every_flipped_bit_and_every_cut_is_refused() {
    let bytes = batch_of(&[example(), example()]).into_bytes();
    for bit in 0..bytes.len() * 8 {
        let mut damaged = bytes.to_vec();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(Batch::validate(damaged.into(), &Limits::default()).is_err(), "bit {bit}");
    }
    for length in 0..bytes.len() {
        assert!(Batch::trusted(bytes.slice(..length)).is_err(), "{length} bytes");
    }
}

#[test]
fn a_newer_batch_version_is_named_whatever_its_length() {
    assert_eq!(Batch::trusted(Bytes::from_static(&[3, 0])), Err(BatchError::Version(3)));
}

#[test]
fn a_wrong_field_under_a_right_checksum_is_refused_with_its_cause() {
    let second = Batch::HEADER_BYTES + example().bytes().len();
    let (table, text) = (second + 20, second + 28);
    let cases = [
        (12, 1, "bytes follow the last of its 1 events"),
        (12, 3, "event 2: the event is cut short"),
        (second, 0, "event 1: the event is cut short"),
        (second + 4, 2, "event 1: event format version 2 is not supported"),
        (second + 5, 0, "event 1: the event has data but"),
        (second + 5, 4, "event 1: the data kind"),
        (second + 8, 200, "event 1: the attribute lengths"),
        (second + 8, 58, "event 1: the attribute lengths"),
        (second + 18, 1, "event 1: the event header's reserved bytes"),
        (table + 1, 2, "event 1: attribute \"count\" is a Boolean"),
        (table + 1, 3, "event 1: attribute \"count\" has a type"),
        (text, 0xFF, "event 1: attribute \"id\" is not valid UTF-8"),
        (text + 10, b'C', "event 1: attribute \"Count\" must be named"),
        (text + 10, b'z', "event 1: attribute \"partitionkey\" is out of order"),
        (text + 15, b'}', "event 1: attribute \"count\" must be a whole number"),
    ];
    for (position, byte, expected) in cases {
        let mut bytes = batch_of(&[example(), example()]).bytes().to_vec();
        bytes[position] = byte;
        let error = Batch::validate(resealed(bytes), &Limits::default()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error:?} lacks {expected:?}");
    }
}

#[test]
fn an_encoded_event_cannot_hold_a_name_twice() {
    for (placeholder, repeat) in [("ab", "aa"), ("ie", "id")] {
        let event = minimal().attribute("aa", "").attribute(placeholder, "").build(&Limits::default()).unwrap();
        let bytes = [event.bytes().strip_suffix(placeholder.as_bytes()).unwrap(), repeat.as_bytes()].concat();
        let error = Event::validate(bytes.into(), &Limits::default()).unwrap_err();
        assert!(error.to_string().contains("given twice"), "{error}");
    }
}

#[test]
fn an_event_with_bytes_after_it_is_refused() {
    let bytes = [&example().bytes()[..], b"x"].concat();
    assert!(Event::validate(bytes.into(), &Limits::default()).is_err());
}

#[test]
fn events_share_the_bytes_of_their_batch() {
    let batch = batch_of(&[example(), example()]);
    let second = events_of(&batch).slice(1..2).into_iter().next().unwrap();
    assert_eq!(second.bytes().as_ptr_range().end, batch.bytes().as_ptr_range().end);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_built_batch_validates_and_gives_back_its_events(events in vec(event(), 0..5)) {
        let batch = Batch::validate(batch_of(&events).into_bytes(), &Limits::default()).unwrap();
        prop_assert_eq!((batch.producer(), batch.sequence(), batch.count()), (ProducerId(7), 3, events.len() as u32));
        prop_assert_eq!(events_of(&batch).into_iter().collect::<Vec<_>>(), events);

        let again = Batch::validate(batch.with_sequence(ProducerId(9), 4).into_bytes(), &Limits::default()).unwrap();
        prop_assert_eq!((again.producer(), again.sequence(), events_of(&again)), (ProducerId(9), 4, events_of(&batch)));
    }

    #[test]
    fn a_slice_holds_the_events_of_its_range(events in vec(event(), 0..5), start in 0..7u32, end in 0..7u32) {
        let slice = events_of(&batch_of(&events)).slice(start..end);
        let expected: Vec<_> = events.into_iter().take(end as usize).skip(start as usize).collect();
        let slice = Events::validate(slice.encoded(), slice.count(), &Limits::default()).unwrap();
        prop_assert_eq!(slice.into_iter().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn whatever_validates_is_written_as_json_that_parses(event in event(), edits in edits()) {
        let bytes = Bytes::from(edited(event.bytes(), &edits));
        match Event::validate(bytes.clone(), &Limits::default()) {
            Ok(event) => {
                let again = parse(&line(&event)).unwrap();
                prop_assert!(again.view().attributes().eq(event.view().attributes()));
                prop_assert_eq!(EventBuilder::from(event.view()).build(&Limits::default()).unwrap(), event);
            }
            // Trusting such bytes is a fault of the caller, but must not take a node down.
            Err(_) => Events::trusted(bytes, 1).iter().for_each(|event| json::write_event(event, &mut Vec::new())),
        }
    }
}
