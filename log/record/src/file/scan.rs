//! Finds where a JSON object ends, and counts lines. It does not validate: the parser does that afterwards.

/// Follows brackets and strings across any number of reads.
#[derive(Default)]
pub(super) struct ObjectScan {
    /// Bytes of the object seen so far.
    pub length: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The last token was a whole value, so another value cannot start here.
    after_value: bool,
}

impl ObjectScan {
    /// Continues through `text`, which starts at the object's `{`. True once the object has ended, or is seen to be
    /// broken, so that a cut line in a live stream is reported without waiting for more input.
    pub fn advance(&mut self, text: &[u8]) -> bool {
        for &byte in &text[self.length..] {
            self.length += 1;
            if self.in_string {
                match byte {
                    b'\n' | b'\r' => return true,
                    _ if self.escaped => self.escaped = false,
                    b'\\' => self.escaped = true,
                    b'"' => self.in_string = false,
                    _ => {}
                }
                continue;
            }
            match byte {
                b' ' | b'\t' | b'\n' | b'\r' => continue,
                b'"' => self.in_string = true,
                b'{' | b'[' if self.after_value => return true,
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' if self.depth <= 1 => return true,
                b'}' | b']' => self.depth -= 1,
                _ => {}
            }
            self.after_value = !matches!(byte, b'{' | b'[' | b',' | b':');
        }
        false
    }
}

/// Counts line ends as an editor does: LF, CRLF, or CR alone.
#[derive(Clone, Copy, Default)]
pub(super) struct Lines {
    ended: u64,
    after_carriage_return: bool,
}

impl Lines {
    /// From 1.
    pub fn current(self) -> u64 {
        self.ended + 1
    }

    pub fn passing(mut self, text: &[u8]) -> Lines {
        for at in memchr::memchr2_iter(b'\n', b'\r', text) {
            let after_carriage_return = if at == 0 { self.after_carriage_return } else { text[at - 1] == b'\r' };
            self.ended += u64::from(text[at] == b'\r' || !after_carriage_return);
        }
        self.after_carriage_return = text.last().map_or(self.after_carriage_return, |&byte| byte == b'\r');
        self
    }
}
