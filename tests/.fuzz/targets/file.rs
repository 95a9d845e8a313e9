//! The reader behind `weirline publish`: it finds the same events however the input is cut.

#![no_main]

use weirline_fuzz::LIMITS;
use weirline_record::Event;
use weirline_record::file::FileReader;

/// The events with their lines, and the line of the fault.
fn read(input: &[u8], piece_bytes: usize) -> (Vec<(Event, u64)>, Option<u64>) {
    let mut reader = FileReader::new(LIMITS);
    let mut events = Vec::new();
    for piece in input.chunks(piece_bytes).chain([&[][..]]) {
        reader.push(piece);
        while let Some(found) = reader.next_event().transpose() {
            match found {
                Ok(event) => events.push(event),
                Err(error) => return (events, Some(error.line)),
            }
        }
    }
    (events, None)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| assert_eq!(read(input, usize::MAX), read(input, 1 + input.len() % 7)));
