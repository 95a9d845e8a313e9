//! Reads and parses the input on a thread of its own, a bounded distance ahead of the sender.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, anyhow};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::mpsc;
use weirline_record::file::{FileReader, NOT_TEXT};
use weirline_record::{Event, Limits};

use super::Arguments;
use super::lines::LineReader;
use crate::compose::Composer;
use crate::{output, text};

const READ_BYTES: usize = 256 << 10;
const PIECES_AHEAD: usize = 4;
/// Short lines make far more bytes of events than they have themselves.
const READ_LINES_BYTES: usize = 16 << 10;

/// The events of one read, each with its line.
type Piece = Vec<(Event, u64)>;
type Sender = mpsc::Sender<anyhow::Result<Piece>>;
/// An error is the last item, and follows every event before the fault.
pub type Pieces = mpsc::Receiver<anyhow::Result<Piece>>;

enum Source {
    Events(File),
    Lines { file: File, key_delimiter: Option<String> },
    Given { data: Vec<u8>, count: u64 },
}

pub struct Input {
    pub name: String,
    source: Source,
    composer: Composer,
    progress: ProgressBar,
}

impl Input {
    pub fn open(arguments: &Arguments) -> anyhow::Result<Input> {
        let composer = arguments.composer.clone();
        if let Some(data) = composer.given_data()? {
            let source = Source::Given { data, count: arguments.count.unwrap_or(1) };
            return Ok(Input { name: "the data".to_owned(), source, composer, progress: ProgressBar::hidden() });
        }
        let (name, file) = text::open(arguments.file.as_deref().unwrap_or(Path::new("-")))
            .map_err(|error| anyhow!("{error:#}; to publish some text itself, give --type TYPE --data TEXT"))?;
        let metadata = file.metadata().with_context(|| format!("cannot open {name}"))?;

        // The library draws only if stderr is a terminal.
        let (progress, template) = if file.is_terminal() {
            output::note("Reading from the terminal; end with Ctrl-D");
            (ProgressBar::hidden(), "")
        } else if metadata.is_file() {
            (ProgressBar::new(metadata.len()), "{wide_bar} {bytes}/{total_bytes}, {msg}, {eta} left")
        } else {
            (ProgressBar::no_length(), "{spinner} {bytes} read, {msg}")
        };
        let progress =
            progress.with_style(ProgressStyle::with_template(template)?).with_finish(ProgressFinish::AndClear);
        let source = match composer.event_type {
            Some(_) => Source::Lines { file, key_delimiter: arguments.key_delimiter.clone() },
            None => Source::Events(file),
        };
        Ok(Input { name, source, composer, progress })
    }

    pub fn progress_bar(&self) -> ProgressBar {
        self.progress.clone()
    }

    /// The thread ends with the input, or at its next piece once the receiver is dropped.
    pub fn read(self, limits: Limits) -> anyhow::Result<Pieces> {
        let (sender, receiver) = mpsc::channel(PIECES_AHEAD);
        let read = move || {
            if let Err(fault) = self.read_into(&sender, limits) {
                let _ = sender.blocking_send(Err(fault));
            }
        };
        std::thread::Builder::new().name("input".to_owned()).spawn(read).context("cannot start a thread")?;
        Ok(receiver)
    }

    fn read_into(self, sender: &Sender, limits: Limits) -> anyhow::Result<()> {
        match self.source {
            Source::Events(file) => {
                let (mut reader, mut has_begun) = (FileReader::new(limits), false);
                pass_on(self.progress.wrap_read(file), READ_BYTES, sender, |bytes, piece| {
                    reader.push(bytes);
                    let parsed = std::iter::from_fn(|| reader.next_event().transpose())
                        .try_for_each(|found| found.map(|event| piece.push(event)));
                    has_begun |= !piece.is_empty();
                    let advice = "; if the lines are plain data and not CloudEvents, give --type";
                    parsed.map_err(|fault| {
                        // For broken JSON or another encoding, that flag is no cure.
                        let is_plain = !has_begun && fault.cause != NOT_TEXT && !fault.cause.contains("not valid JSON");
                        anyhow!("{fault}{}", if is_plain { advice } else { "" })
                    })
                })
            }
            Source::Lines { file, key_delimiter } => {
                let mut reader = LineReader::new(self.composer, key_delimiter, limits);
                pass_on(self.progress.wrap_read(file), READ_LINES_BYTES, sender, |bytes, piece| {
                    reader.read(bytes, piece)
                })
            }
            Source::Given { data, count } => {
                for number in 1..=count {
                    if sender.blocking_send(Ok(vec![(self.composer.event(&data, None, &limits)?, number)])).is_err() {
                        break;
                    }
                }
                Ok(())
            }
        }
    }
}

/// Sends what `parse` makes of each read, and of the empty one at the end.
fn pass_on(
    file: impl Read,
    read_bytes: usize,
    sender: &Sender,
    mut parse: impl FnMut(&[u8], &mut Piece) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (mut text, mut buffer) = (text::decoded(file), vec![0; read_bytes]);
    loop {
        let length = match text.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            read => read.context("cannot read")?,
        };
        let mut piece = Piece::new();
        let parsed = parse(&buffer[..length], &mut piece);
        if sender.blocking_send(Ok(piece)).is_err() || parsed.is_err() || length == 0 {
            return parsed;
        }
    }
}
