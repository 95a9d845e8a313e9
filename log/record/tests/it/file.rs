//! Files of events, as they are really saved.

use proptest::collection::vec;
use proptest::prelude::*;
use weirline_record::file::{FileError, FileReader, NOT_TEXT};
use weirline_record::{Event, Limits};

use crate::support::*;

fn read_in_pieces(bytes: &[u8], piece_bytes: usize, limits: Limits) -> (Vec<(Event, u64)>, Option<FileError>) {
    let mut reader = FileReader::new(limits);
    let mut events = Vec::new();
    for piece in bytes.chunks(piece_bytes).chain([&[][..]]) {
        reader.push(piece);
        loop {
            match reader.next_event() {
                Ok(Some(found)) => events.push(found),
                Ok(None) => break,
                Err(error) => return (events, Some(error)),
            }
        }
    }
    (events, None)
}

/// The line of each event, and the error as text.
fn read(bytes: impl AsRef<[u8]>) -> (Vec<u64>, String) {
    let (events, error) = read_in_pieces(bytes.as_ref(), 4096, Limits::default());
    (events.iter().map(|(_, line)| *line).collect(), error.map(|error| error.to_string()).unwrap_or_default())
}

#[test]
fn each_layout_gives_its_events_with_their_lines() {
    let one = with(r#""data":{"a":["}\"{",{}]}"#);
    let pretty = with("\r\n\"data\": {\r\n}\r\n");
    let cases: [(String, &[u64]); 10] = [
        (String::new(), &[]),
        ("\u{FEFF}[ ]\n".to_owned(), &[]),
        (one.clone(), &[1]),
        (format!("\n{one}\r\n  \r\n{one}\r{one}\n\n"), &[2, 4, 5]),
        (format!("{one}{one}"), &[1, 1]),
        (format!("{pretty}\r\n{pretty}"), &[1, 5]),
        (format!("[\n{one},\n{pretty},\n]\n[{one}]"), &[2, 3, 8]),
        (format!("{one},\n{one},\n"), &[1, 2]),
        (format!("\u{FEFF}{one}\n\u{FEFF}{one}\n\x1A"), &[1, 2]),
        (format!("\x1E{one}\n\x1E{one}\n"), &[1, 2]),
    ];
    for (text, lines) in cases {
        assert_eq!(read(&text), (lines.to_vec(), String::new()), "{text}");
    }
}

#[test]
fn a_fault_is_reported_with_its_line_after_the_events_before_it() {
    let good = with(r#""a":1"#);
    let cases = [
        ("{\"id\":\"1\"}".to_owned(), "line 3: the required attribute \"specversion\" is missing"),
        ("done.\n".to_owned(), "line 3: expected a JSON object, found \"done.\""),
        ("]".to_owned(), "line 3: expected a JSON object, found \"]\""),
        ("[[]]".to_owned(), "line 3: expected a JSON object, found \"[]]\""),
        ("[\n".to_owned(), "line 4: the input ends inside the array that starts on line 3"),
        (
            "{\"id\":\"1\n".to_owned(),
            "line 3: the event is not valid JSON: control character (\\u0000-\\u001F) found while parsing a string",
        ),
        ("{\"id\":1\n".to_owned(), "line 3: the event is not valid JSON: EOF while parsing an object"),
        ("{\n\n\"id\":NaN\n}".to_owned(), "line 3: the event is not valid JSON: expected value, at `NaN` (on line 5)"),
        ("{\r\r\"id\":NaN\r}".to_owned(), "line 3: the event is not valid JSON: expected value, at `NaN` (on line 5)"),
    ];
    for (bad, expected) in cases {
        assert_eq!(read(format!("{good}\n{good}\n{bad}")), (vec![1, 2], expected.to_owned()));
    }
}

#[test]
fn text_in_another_encoding_is_refused_rather_than_guessed() {
    let good = with(r#""a":1"#);
    let latin: Vec<u8> = format!("{good}\n{}", with(r#""data":"café""#)).chars().map(|c| c as u8).collect();
    assert_eq!(read(latin), (vec![1], format!("line 2: {NOT_TEXT}")));

    let wide = |bytes: fn(u16) -> [u8; 2]| good.encode_utf16().flat_map(bytes).collect();
    for bytes in [wide(u16::to_le_bytes), wide(u16::to_be_bytes), vec![0x1F, 0x8B, 8, 0], b"caf\xE9\n".to_vec()] {
        assert_eq!(read(bytes), (vec![], format!("line 1: {NOT_TEXT}")));
    }
}

#[test]
fn an_event_or_a_cut_line_is_seen_before_the_input_ends() {
    let good = with(r#""a":1"#);
    for cut in ["{\"id\":\"1\n".to_owned(), format!("{{\"id\":1\n{good}")] {
        let mut reader = FileReader::new(Limits::default());
        reader.push(good.as_bytes());
        assert!(reader.next_event().unwrap().is_some());
        reader.push(cut.as_bytes());
        assert!(reader.next_event().is_err(), "{cut}");
    }
}

#[test]
fn an_endless_event_is_refused_at_the_limit() {
    let mut reader = FileReader::new(Limits { batch_bytes: 1000, ..Limits::default() });
    reader.push(format!("{{\"data\":\"{}", "x".repeat(1000)).as_bytes());
    assert!(reader.next_event().unwrap_err().cause.contains("limits.batch_bytes"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn events_survive_any_size_of_piece(
        events in vec(event(), 0..3), marked: bool, piece_bytes in 1..40usize,
    ) {
        let lines: String = events.iter().map(|event| line(event) + "\r\n").collect();
        let bytes = &format!("{}{lines}", if marked { "\u{FEFF}" } else { "" }).into_bytes();
        let expected: Vec<_> = events.into_iter().zip(1..).collect();
        prop_assert_eq!(read_in_pieces(bytes, piece_bytes, Limits::default()), (expected, None));
    }

    #[test]
    fn a_damaged_file_reads_the_same_in_pieces_as_whole(event in event(), edits in edits()) {
        let bytes = edited(format!("[{0},\n{0}]", line(&event)).as_bytes(), &edits);
        let [whole, pieces] = [bytes.len(), 3].map(|piece_bytes| {
            let (events, error) = read_in_pieces(&bytes, piece_bytes, Limits::default());
            (events, error.map(|error| error.line))
        });
        prop_assert_eq!(whole, pieces);
    }
}
