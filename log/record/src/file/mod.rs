//! Reads JSON events from a file as it was really saved: one a line, pretty-printed one after another, or in arrays;
//! with any line ends.
//!
//! The caller does the reading, and gives UTF-8. Memory is bounded by one event's text, and the result does not depend on how the input
//! is cut into pieces.

mod scan;

use thiserror::Error;

use self::scan::{Lines, ObjectScan};
use crate::error::excerpt;
use crate::{Event, EventError, Limits, json};

const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();
/// Starts each value of an RFC 7464 sequence, as `jq --seq` writes.
const RECORD_SEPARATOR: u8 = 0x1E;
/// Ends a file that `copy` joined on Windows.
const END_OF_FILE_MARK: u8 = 0x1A;
/// How much of the text at a syntax error is quoted. A line can be far too long to search by eye.
const NEAR_BYTES: usize = 24;
/// How much of a line that is no event is waited for.
const STRAY_BYTES: usize = 256;

/// What to tell someone whose file cannot be decoded.
pub const NOT_TEXT: &str =
    "the input is neither UTF-8, nor UTF-16 with a byte order mark; decompress it, or save it as UTF-8";

/// Why reading stopped. Every event before it has been returned.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("line {line}: {cause}")]
pub struct FileError {
    /// Where the bad event starts, from 1.
    pub line: u64,
    pub cause: String,
}

/// Takes a file in pieces and gives its events.
pub struct FileReader {
    limits: Limits,
    text: Vec<u8>,
    /// How much of `text` is done with. `lines` has counted that far.
    used: usize,
    lines: Lines,
    object: ObjectScan,
    /// The line of the `[` of the open array.
    array_line: Option<u64>,
    has_ended: bool,
}

impl FileReader {
    pub fn new(limits: Limits) -> FileReader {
        FileReader {
            limits,
            text: Vec::new(),
            used: 0,
            lines: Lines::default(),
            object: ObjectScan::default(),
            array_line: None,
            has_ended: false,
        }
    }

    /// Adds the next piece. An empty one ends the input, as it does for `Read`.
    pub fn push(&mut self, piece: &[u8]) {
        if self.has_ended {
            return;
        }
        self.text.drain(..std::mem::take(&mut self.used));
        self.text.extend_from_slice(piece);
        self.has_ended = piece.is_empty();
    }

    /// The next event and the line it starts on, or `None` until more is pushed. An error is final.
    pub fn next_event(&mut self) -> Result<Option<(Event, u64)>, FileError> {
        loop {
            let rest = &self.text[self.used..];
            let skipped = match *rest {
                [] => return self.check_end().map(|()| None),
                [b'{', ..] => return self.read_object(),
                [b' ' | b'\t' | b'\n' | b'\r' | b',' | RECORD_SEPARATOR | END_OF_FILE_MARK, ..] => 1,
                [b'[', ..] if self.array_line.is_none() => {
                    self.array_line = Some(self.lines.current());
                    1
                }
                [b']', ..] if self.array_line.take().is_some() => 1,
                // Files that were joined have one at each joint.
                _ if rest.starts_with(BYTE_ORDER_MARK) => BYTE_ORDER_MARK.len(),
                // It may be the start of a mark, and otherwise the error should quote more than a piece of a word.
                _ if !self.has_ended && rest.len() < STRAY_BYTES && first_line(rest) == rest => return Ok(None),
                // With its end, so that a last byte that is no character does not pass for one cut short.
                _ if end_of_text(&rest[..rest.len().min(first_line(rest).len() + 1)]).is_some() => {
                    return Err(self.fault(NOT_TEXT.to_owned()));
                }
                _ => return Err(self.fault(format!("expected a JSON object, found {:?}", excerpt(first_line(rest))))),
            };
            self.skip(skipped);
        }
    }

    fn read_object(&mut self) -> Result<Option<(Event, u64)>, FileError> {
        let rest = &self.text[self.used..];
        let limit = self.limits.batch_bytes;
        let is_whole = self.object.advance(&rest[..rest.len().min(limit)]);
        if !is_whole {
            if rest.len() > limit {
                return Err(
                    self.fault(format!("the event's text is over the limit of {limit} bytes (limits.batch_bytes)"))
                );
            }
            if !self.has_ended {
                return Ok(None);
            }
        }
        let text = &rest[..std::mem::take(&mut self.object).length];
        let event = json::parse_event(text, &self.limits).map_err(|error| self.fault(self.describe(error, text)))?;
        let line = self.lines.current();
        self.skip(text.len());
        Ok(Some((event, line)))
    }

    /// Says where in the file, rather than in the event, the JSON goes wrong.
    fn describe(&self, error: EventError, text: &[u8]) -> String {
        let EventError::Json { cause, line, column } = error else { return error.to_string() };
        let (cause, at) = match end_of_text(text) {
            Some(at) => (NOT_TEXT.to_owned(), at),
            None => {
                let earlier_lines = text.split_inclusive(|&byte| byte == b'\n').take(line.saturating_sub(1));
                let at = earlier_lines.map(<[u8]>::len).sum::<usize>() + column - 1;
                let at = at.min(text.trim_ascii_end().len());
                let near = match first_line(&text[at..]) {
                    // The parser points at the last character of a line that was cut.
                    [] | [_] => String::new(),
                    rest => format!(", at `{}`", String::from_utf8_lossy(&rest[..rest.len().min(NEAR_BYTES)])),
                };
                (format!("the event is not valid JSON: {cause}{near}"), at)
            }
        };
        match self.lines.passing(&text[..at]).current() {
            line if line == self.lines.current() => cause,
            line => format!("{cause} (on line {line})"),
        }
    }

    fn check_end(&self) -> Result<(), FileError> {
        match self.array_line {
            Some(line) if self.has_ended => {
                Err(self.fault(format!("the input ends inside the array that starts on line {line}")))
            }
            _ => Ok(()),
        }
    }

    fn skip(&mut self, bytes: usize) {
        self.lines = self.lines.passing(&self.text[self.used..self.used + bytes]);
        self.used += bytes;
    }

    fn fault(&self, cause: String) -> FileError {
        FileError { line: self.lines.current(), cause }
    }
}

/// The first byte that no text has, if there is one. A character that is only cut short does not count.
pub fn end_of_text(bytes: &[u8]) -> Option<usize> {
    let invalid = str::from_utf8(bytes).err().filter(|bad| bad.error_len().is_some()).map(|bad| bad.valid_up_to());
    invalid.into_iter().chain(memchr::memchr(0, bytes)).min()
}

fn first_line(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr2(b'\n', b'\r', text).unwrap_or(text.len())]
}
