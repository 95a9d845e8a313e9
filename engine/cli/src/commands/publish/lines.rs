//! Takes plain text in pieces, and gives an event for each line that is not empty. LF, CRLF and CR all end a line.

use anyhow::{Context, ensure};
use weirline_record::file::NOT_TEXT;
use weirline_record::{Event, Limits};

use crate::compose::Composer;

pub struct LineReader {
    composer: Composer,
    key_delimiter: Option<String>,
    limits: Limits,
    /// The start of a line whose end has not come.
    pending: Vec<u8>,
    lines_ended: u64,
    after_carriage_return: bool,
}

impl LineReader {
    pub fn new(composer: Composer, key_delimiter: Option<String>, limits: Limits) -> LineReader {
        LineReader {
            composer,
            key_delimiter,
            limits,
            pending: Vec::new(),
            lines_ended: 0,
            after_carriage_return: false,
        }
    }

    /// Adds the events that `piece` completes, each with its line. An empty piece ends the input.
    pub fn read(&mut self, piece: &[u8], events: &mut Vec<(Event, u64)>) -> anyhow::Result<()> {
        let piece = if piece.is_empty() { b"\n" } else { piece };
        for part in piece.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            if std::mem::replace(&mut self.after_carriage_return, part.ends_with(b"\r")) && part == b"\n" {
                continue;
            }
            let (line, has_ended) = (self.lines_ended + 1, matches!(part, [.., b'\n' | b'\r']));
            self.pending.extend_from_slice(&part[..part.len() - usize::from(has_ended)]);
            let most = self.limits.event_bytes;
            ensure!(
                self.pending.len() <= most,
                "line {line}: it is over the limit of {most} bytes (limits.event_bytes)"
            );
            if has_ended {
                events.extend(self.event().with_context(|| format!("line {line}"))?.map(|event| (event, line)));
                self.pending.clear();
                self.lines_ended = line;
            }
        }
        Ok(())
    }

    fn event(&self) -> anyhow::Result<Option<Event>> {
        let text = str::from_utf8(&self.pending).ok().filter(|text| !text.contains('\0')).context(NOT_TEXT)?;
        // Files that were joined have a byte order mark at each joint, and on Windows an end mark.
        let text = text.trim_start_matches('\u{feff}');
        if matches!(text, "" | "\u{1a}") {
            return Ok(None);
        }
        let split = |delimiter: &str| {
            text.split_once(delimiter)
                .with_context(|| format!("it has no {delimiter:?} after its key (--key-delimiter)"))
        };
        let (key, data) = self.key_delimiter.as_deref().map(split).transpose()?.unzip();
        self.composer.event(data.unwrap_or(text).as_bytes(), key, &self.limits).map(Some)
    }
}
