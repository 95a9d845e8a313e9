//! `--exec`: runs a command for each event, and settles the event by its exit status.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use weirline_client::Delivery;

use super::{KEEP_ALIVE, Session};
use crate::output;

/// A terminal signals the command and this process together, and the command's end may be seen first.
const SIGNAL_LAG: Duration = Duration::from_millis(500);
/// The shell's statuses for a command that it cannot run, or cannot find.
const NOT_RUN: [i32; 2] = [126, 127];

pub async fn run(session: &mut Session<'_>, command: &str) -> anyhow::Result<()> {
    let mut has_succeeded = false;
    while let Some(delivery) = session.next().await? {
        let id = delivery.id();
        let status = run_once(session, command, &delivery).await;
        let status = status.inspect_err(|_| drop(session.consumer.release(id, None)))?;
        if status.success() {
            has_succeeded = true;
            drop(session.consumer.ack(id));
        } else if was_stopped(session, status).await {
            drop(session.consumer.release(id, None));
        } else if has_lost_reader() {
            // The command shares our stdout, and would fail on every event from here on.
            drop(session.consumer.release(id, None));
            break;
        } else if !has_succeeded && status.code().is_some_and(|code| NOT_RUN.contains(&code)) {
            // A slip in the command would otherwise turn every event into a dead letter.
            drop(session.consumer.release(id, None));
            bail!("the shell cannot run the command of --exec ({status})");
        } else {
            let reason = format!("the command failed ({status})");
            let (partition, offset, attempt) = (delivery.partition(), delivery.offset(), delivery.attempt());
            let topic = delivery.topic().map(|topic| format!("topic {topic}, ")).unwrap_or_default();
            output::note(&format!(
                "warning: {topic}partition {partition}, offset {offset}, attempt {attempt}: {reason}"
            ));
            drop(session.consumer.nack(id, None, Some(&reason)));
        }
    }
    Ok(())
}

async fn run_once(session: &Session<'_>, command: &str, delivery: &Delivery) -> anyhow::Result<ExitStatus> {
    let mut line = Vec::new();
    session.write_line(delivery, &mut line);
    let child = Command::new("/bin/sh").args(["-c", command]).stdin(Stdio::piped()).spawn();
    let mut child = child.context("cannot start /bin/sh")?;
    let stdin = child.stdin.take();
    // The command need not read it. Its status alone counts.
    tokio::task::spawn_blocking(move || stdin.map(|mut stdin| stdin.write_all(&line)));
    let mut ending = tokio::task::spawn_blocking(move || child.wait());
    loop {
        match tokio::time::timeout(KEEP_ALIVE, &mut ending).await {
            Ok(status) => return status?.context("cannot wait for the command"),
            Err(_) => session.keep_alive(&[delivery.id()]),
        }
    }
}

fn has_lost_reader() -> bool {
    let mut stdout = libc::pollfd { fd: libc::STDOUT_FILENO, events: 0, revents: 0 };
    // SAFETY: it is given one entry, which outlives the call.
    unsafe { libc::poll(&raw mut stdout, 1, 0) };
    stdout.revents & (libc::POLLERR | libc::POLLHUP) != 0
}

/// A failure after a request to stop is no evidence against the event.
async fn was_stopped(session: &mut Session<'_>, status: ExitStatus) -> bool {
    let signal = status.signal().or(status.code().map(|code| code - 128));
    if matches!(signal, Some(libc::SIGINT | libc::SIGTERM)) {
        let _ = tokio::time::timeout(SIGNAL_LAG, session.interrupt.wait()).await;
    }
    session.interrupt.has_come()
}
