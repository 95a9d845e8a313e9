//! Prints events to stdout, and acks each once its whole line has left.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::{FutureExt, StreamExt};
use weirline_client::DeliveryId;

use super::pipe::{Pipe, Progress};
use super::{KEEP_ALIVE, Session};
use crate::output;

/// Deliveries that are ready together are written to a file together, up to about this size.
const WRITE_BYTES: usize = 64 << 10;
/// How long a line that has been begun may take after a signal, so that the output ends with a whole one.
const WRITE_GRACE: Duration = Duration::from_secs(2);

pub async fn run(session: &mut Session<'_>) -> anyhow::Result<()> {
    // Not `io::stdout()`, which buffers, and reports a write to a bad descriptor as done.
    let stdout = Arc::new(File::from(io::stdout().as_fd().try_clone_to_owned().context("cannot use stdout")?));
    let pipe = Pipe::new(&stdout).context("cannot use stdout")?;
    while let Some(first) = session.next().await? {
        let (mut lines, mut ids, mut failure) = (Vec::new(), vec![first.id()], None);
        session.write_line(&first, &mut lines);
        while pipe.is_none() && failure.is_none() && lines.len() < WRITE_BYTES {
            match session.consumer.next().now_or_never().flatten() {
                Some(Ok(delivery)) => {
                    session.write_line(&delivery, &mut lines);
                    ids.push(delivery.id());
                }
                Some(Err(error)) => failure = Some(error),
                None => break,
            }
        }
        let has_left = match &pipe {
            Some(pipe) => pass(session, pipe, &lines, &ids),
            None => write(session, stdout.clone(), lines, &ids).await,
        };
        if !matches!(has_left, Ok(true)) {
            ids.into_iter().for_each(|id| drop(session.consumer.release(id, None)));
            return has_left.map(drop);
        }
        ids.into_iter().for_each(|id| drop(session.consumer.ack(id)));
        failure.map_or(Ok(()), Err)?;
    }
    Ok(())
}

/// Whether the reader took the line. If not, it has left, or was still stalled a while after a signal.
fn pass(session: &Session<'_>, pipe: &Pipe, mut line: &[u8], ids: &[DeliveryId]) -> anyhow::Result<bool> {
    let mut stall = Stall::default();
    loop {
        match pipe.pass(&mut line, KEEP_ALIVE).context("cannot write to stdout")? {
            Progress::Taken => return Ok(true),
            Progress::Waiting if stall.may_go_on(session, ids) => {}
            Progress::Waiting | Progress::ReaderLeft => return Ok(false),
        }
    }
}

/// The same for what is no pipe. A terminal can stall too.
async fn write(session: &Session<'_>, stdout: Arc<File>, lines: Vec<u8>, ids: &[DeliveryId]) -> anyhow::Result<bool> {
    let (mut writing, mut stall) =
        (tokio::task::spawn_blocking(move || (&*stdout).write_all(&lines)), Stall::default());
    loop {
        match tokio::time::timeout(KEEP_ALIVE, &mut writing).await {
            Ok(written) => return output::reader_remains(written?),
            Err(_) if stall.may_go_on(session, ids) => {}
            Err(_) => return Ok(false),
        }
    }
}

#[derive(Default)]
struct Stall {
    signalled: Option<Instant>,
}

impl Stall {
    /// Keeps the deliveries alive, since a reader that has not seen an event says nothing against it.
    fn may_go_on(&mut self, session: &Session<'_>, ids: &[DeliveryId]) -> bool {
        session.keep_alive(ids);
        !session.interrupt.has_come() || self.signalled.get_or_insert_with(Instant::now).elapsed() < WRITE_GRACE
    }
}
