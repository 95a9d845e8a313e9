//! Turns a file's bytes into UTF-8, whichever Unicode encoding it was saved in.
//!
//! JSON starts with an ASCII character, so without a byte order mark the zero bytes around it tell the encoding.

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    /// UTF-16 or UTF-32.
    Wide {
        unit_bytes: usize,
        big_endian: bool,
    },
}

/// A byte order mark is passed on, as U+FEFF. UTF-8 is passed on unchecked.
#[derive(Default)]
pub(super) struct Decoder {
    encoding: Option<Encoding>,
    /// The start of a character whose rest has not come yet.
    pending: Vec<u8>,
}

impl Decoder {
    /// Appends all that precedes a fault to `out`. `last` says that no more input will come.
    pub fn decode(&mut self, input: &[u8], last: bool, out: &mut Vec<u8>) -> Result<(), &'static str> {
        if let Some(Encoding::Utf8) = self.encoding {
            out.extend_from_slice(input);
            return Ok(());
        }
        self.pending.extend_from_slice(input);
        let encoding = match self.encoding {
            Some(encoding) => encoding,
            None if self.pending.len() < 4 && !last => return Ok(()),
            None => *self.encoding.insert(detect(&self.pending)?),
        };
        let Encoding::Wide { unit_bytes, big_endian } = encoding else {
            out.append(&mut self.pending);
            return Ok(());
        };
        let unit_at = |at: usize| {
            let bytes = self.pending.get(at..at + unit_bytes)?.iter();
            let shift_in = |unit: u32, &byte: &u8| unit << 8 | u32::from(byte);
            Some(if big_endian { bytes.fold(0, shift_in) } else { bytes.rfold(0, shift_in) })
        };
        let mut used = 0;
        while let Some(first) = unit_at(used) {
            let (code, units) = match (first, unit_at(used + unit_bytes)) {
                (0xD800..0xDC00, None) => break,
                (0xD800..0xDC00, Some(second @ 0xDC00..0xE000)) => {
                    (0x10000 + ((first - 0xD800) << 10) + (second - 0xDC00), 2)
                }
                _ => (first, 1),
            };
            let character = char::from_u32(code).ok_or("the text is not valid UTF-16 or UTF-32")?;
            out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
            used += units * unit_bytes;
        }
        self.pending.drain(..used);
        // A shell may have added a one-byte line end to wide text.
        if last && !self.pending.trim_ascii().is_empty() {
            return Err("the input ends in the middle of a character");
        }
        Ok(())
    }
}

fn detect(start: &[u8]) -> Result<Encoding, &'static str> {
    let wide = |unit_bytes, big_endian| Ok(Encoding::Wide { unit_bytes, big_endian });
    match start {
        [0x1F, 0x8B, ..] | [0x28, 0xB5, 0x2F, 0xFD, ..] | [b'P', b'K', 3, 4, ..] => {
            Err("the input is compressed; decompress it first")
        }
        [0xFF, 0xFE, 0, 0, ..] | [1..=0xFF, 0, 0, 0, ..] => wide(4, false),
        [0, 0, ..] => wide(4, true),
        [0xFF, 0xFE, ..] | [_, 0, ..] => wide(2, false),
        [0xFE, 0xFF, ..] | [0, _, ..] => wide(2, true),
        _ => Ok(Encoding::Utf8),
    }
}
