//! Reads and parses the input on a thread of its own, a bounded distance ahead of the sender.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::mpsc;
use weirline_record::file::FileReader;
use weirline_record::{Event, Limits};

use crate::output;

const READ_BYTES: usize = 256 << 10;
const PIECES_AHEAD: usize = 4;

/// The events of one read, each with its line.
type Piece = Vec<(Event, u64)>;
/// An error is the last item, and follows every event before the fault.
pub type Pieces = mpsc::Receiver<anyhow::Result<Piece>>;

pub struct Input {
    pub name: String,
    file: File,
    progress: ProgressBar,
}

impl Input {
    pub fn open(path: &Path) -> anyhow::Result<Input> {
        let (name, opened) = match path.to_str() {
            Some("-") => ("stdin".to_owned(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
            _ => (path.display().to_string(), File::open(path)),
        };
        let file = opened.with_context(|| format!("cannot open {name}"))?;
        let metadata = file.metadata().with_context(|| format!("cannot open {name}"))?;
        ensure!(!metadata.is_dir(), "{name} is a directory; name a file of events");

        // The library draws only if stderr is a terminal.
        let (progress, template) = if file.is_terminal() {
            output::note("Reading events from the terminal; end with Ctrl-D");
            (ProgressBar::hidden(), "")
        } else if metadata.is_file() {
            (ProgressBar::new(metadata.len()), "{wide_bar} {bytes}/{total_bytes}, {msg}, {eta} left")
        } else {
            (ProgressBar::no_length(), "{spinner} {bytes} read, {msg}")
        };
        let progress =
            progress.with_style(ProgressStyle::with_template(template)?).with_finish(ProgressFinish::AndClear);
        Ok(Input { name, file, progress })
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

    fn read_into(mut self, sender: &mpsc::Sender<anyhow::Result<Piece>>, limits: Limits) -> anyhow::Result<()> {
        let mut reader = FileReader::new(limits);
        let mut buffer = vec![0; READ_BYTES];
        loop {
            let length = match self.file.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.context("cannot read")?,
            };
            self.progress.inc(length as u64);
            reader.push(&buffer[..length]);
            let mut piece = Piece::new();
            let parsed = std::iter::from_fn(|| reader.next_event().transpose())
                .try_for_each(|found| found.map(|event| piece.push(event)));
            if sender.blocking_send(Ok(piece)).is_err() || parsed.is_err() || length == 0 {
                return Ok(parsed?);
            }
        }
    }
}
