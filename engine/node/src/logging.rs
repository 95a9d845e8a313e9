//! The log, on stderr. A thread writes it, so that a slow reader never stalls a core; if that thread falls
//! [`QUEUE_LINES`] behind, lines are dropped and counted.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use tracing_subscriber::EnvFilter;

use crate::NodeError;

const FILTER_VARIABLE: &str = "WEIRLINE_LOG";
const QUEUE_LINES: usize = 4096;
const FLUSH_WAIT: Duration = Duration::from_secs(1);

static DROPPED: AtomicU64 = AtomicU64::new(0);
/// How many of those the log itself has owned up to.
static ADMITTED: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    /// One object a line.
    Json,
}

enum Item {
    Line(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

/// Dropping it waits, briefly, for the lines logged so far to be written.
pub(crate) struct Log(SyncSender<Item>);

pub(crate) fn start(format: LogFormat) -> Result<Log, NodeError> {
    let wanted = std::env::var(FILTER_VARIABLE).ok().filter(|text| !text.is_empty());
    let filter =
        EnvFilter::try_new(format!("{},{}", weirline_io::EXECUTOR_LOG_FILTER, wanted.as_deref().unwrap_or("info")))
            .map_err(|error| NodeError::Settings(format!("{FILTER_VARIABLE}: {error}; try `debug` or `warn`")))?;
    let (queue, items) = mpsc::sync_channel(QUEUE_LINES);
    let writer = std::thread::Builder::new().name("log".into());
    writer.spawn(|| items.into_iter().for_each(write)).map_err(NodeError::system("start the log"))?;

    let lines = queue.clone();
    let builder = tracing_subscriber::fmt().with_env_filter(filter).with_writer(move || Lines(lines.clone()));
    // It fails only if the program that embeds the node has a subscriber already, which then gets the lines.
    let _ = match format {
        LogFormat::Text => builder.with_ansi(io::stderr().is_terminal()).with_target(false).try_init(),
        LogFormat::Json => builder.json().flatten_event(true).with_thread_names(true).try_init(),
    };
    Ok(Log(queue))
}

fn write(item: Item) {
    match item {
        Item::Line(line) => drop(io::stderr().write_all(&one_line(&line))),
        Item::Flush(done) => drop(done),
    }
    let all = dropped();
    let dropped = all - ADMITTED.swap(all, Ordering::Relaxed);
    if dropped > 0 {
        tracing::warn!(dropped, "log lines were dropped, because stderr is read too slowly");
    }
}

pub(crate) fn dropped() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

/// A message may repeat a user's text, which must not pass for a further line of the log.
fn one_line(record: &[u8]) -> Vec<u8> {
    let mut line = Vec::with_capacity(record.len());
    for &byte in record.strip_suffix(b"\n").unwrap_or(record) {
        match byte {
            b'\n' | b'\r' => line.extend(byte.escape_ascii()),
            _ => line.push(byte),
        }
    }
    line.push(b'\n');
    line
}

struct Lines(SyncSender<Item>);

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.try_send(Item::Line(line.into())).is_err() {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let (done, written) = mpsc::channel();
        if self.0.try_send(Item::Flush(done)).is_ok() {
            let _ = written.recv_timeout(FLUSH_WAIT);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn record_with_line_breaks_stays_one_line() {
        assert_eq!(super::one_line(b"WARN a\r\nERROR b\n"), b"WARN a\\r\\nERROR b\n");
    }
}
