//! The sending side of one lane to one core of another node. It connects when there is something to send.
//!
//! Invariant: a frame is written at most once, so a lost connection loses frames but never repeats one.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{Either, select};
use weirline_core::{Outbox, cut_into_pieces};
use weirline_io::{TlsReader, TlsWriter, sleep, timeout, yield_if_needed};
use weirline_runtime::Signal;

use super::PeerSettings;
use super::dial::{Connection, Dialler};
use super::hello::REFUSAL;

/// Bytes that have had no receipt for this many rounds start the search for a new connection.
const SILENT_ROUNDS: u32 = 2;
/// Keeps a peer that accepts and then closes from being dialled in a tight loop.
const MIN_CONNECTION_LIFE: Duration = Duration::from_millis(250);
/// A link that has no connection and nothing to send is forgotten after this long.
const FORGET_AFTER: Duration = Duration::from_secs(60);
const SILENT: &str = "it was out of reach";

pub(super) struct Link {
    dialler: Dialler,
    outbox: RefCell<Outbox>,
    filled: Signal,
    /// Where the outbox's time starts.
    opened: Instant,
    patience: Duration,
}

/// The bytes of frames on one connection. The kernel's acknowledgements would not do: those also come from a process
/// that is stuck, and from a proxy.
#[derive(Default)]
struct Progress {
    written: Cell<u64>,
    received: Cell<u64>,
    wrote: Signal,
}

impl Link {
    pub(super) fn new(dialler: Dialler, settings: &PeerSettings) -> Link {
        let outbox = RefCell::new(Outbox::new(dialler.hello.lane, settings.queue_bytes));
        Link { dialler, outbox, filled: Signal::default(), opened: Instant::now(), patience: settings.timeout }
    }

    /// Queues a frame, and says whether there was room.
    pub(super) fn push(&self, frame: Vec<Bytes>) -> bool {
        self.filled.notify();
        self.outbox.borrow_mut().push(frame, self.opened.elapsed())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.outbox.borrow().is_empty()
    }

    /// Carries frames until the link has been unused for a while. It ends only when it is empty.
    pub(super) async fn run(&self) {
        while timeout(FORGET_AFTER, self.filled.until(|| !self.is_empty())).await.is_some() {
            let mut next = self.connect(|| !self.is_empty()).await;
            while let Some(connection) = next {
                let connected = Instant::now();
                next = self.carry(connection).await.map_err(|error| self.dialler.report(error.to_string())).ok();
                sleep(MIN_CONNECTION_LIFE.saturating_sub(connected.elapsed())).await;
            }
        }
    }

    /// Meanwhile the frames that have waited too long are dropped.
    async fn connect(&self, is_wanted: impl Fn() -> bool) -> Option<Connection> {
        let drop_stale = || self.outbox.borrow_mut().drop_older_than(self.patience, self.opened.elapsed());
        let is_wanted = || {
            drop_stale();
            is_wanted()
        };
        self.dialler.connect(is_wanted).await
    }

    /// Uses a connection until it fails, or until another has been made in its place.
    async fn carry(&self, (mut reader, mut writer): Connection) -> io::Result<Connection> {
        writer.write(&self.dialler.hello.encode()).await?;
        writer.flush().await?;
        // Once the hello is answered, no earlier connection delivers anything more.
        timeout(self.patience, read_receipt(&mut reader)).await.ok_or_else(|| io::Error::other(SILENT))??;
        self.dialler.report_recovery();
        let progress = Progress::default();
        let receipts = async {
            loop {
                progress.received.set(read_receipt(&mut reader).await?);
            }
        };
        let (receipts, frames) = (pin!(receipts), pin!(self.write(&mut writer, &progress)));
        match select(select(receipts, frames), Box::pin(self.replace_when_silent(&progress))).await {
            Either::Left((ended, _)) => ended.factor_first().0.map(|never| match never {}),
            Either::Right((fresh, _)) => fresh.inspect(|_| self.dialler.report(SILENT.into())),
        }
    }

    /// All that waits shares its records and its system calls.
    async fn write(&self, writer: &mut TlsWriter, progress: &Progress) -> io::Result<Infallible> {
        let next = || self.outbox.borrow_mut().pop();
        loop {
            self.filled.until(|| !self.is_empty()).await;
            while let Some(frame) = next() {
                for (length, parts) in cut_into_pieces(&frame) {
                    for bytes in std::iter::once(&length[..]).chain(parts.iter().map(|part| &part[..])) {
                        progress.written.update(|written| written + bytes.len() as u64);
                        progress.wrote.notify();
                        writer.write(bytes).await?;
                    }
                }
            }
            writer.flush().await?;
            yield_if_needed().await;
        }
    }

    /// After a split, a connection may wait as long again before its next packet, while a new one gets through at once.
    /// A peer that was merely slow answers on the old one first, which then stays.
    ///
    /// Time is counted in rounds that really ran, so that a stall of this core is not held against the peer.
    async fn replace_when_silent(&self, progress: &Progress) -> io::Result<Connection> {
        let round = self.dialler.hello.receipt_every * 2;
        loop {
            progress.wrote.until(|| progress.written.get() > progress.received.get()).await;
            let received = progress.received.get();
            let is_silent = || progress.received.get() == received;
            let stays_silent = async |rounds: u32| {
                for _ in (0..rounds).take_while(|_| is_silent()) {
                    sleep(round).await;
                }
                is_silent()
            };
            if !stays_silent(SILENT_ROUNDS).await {
                continue;
            }
            let last_rounds = stays_silent(self.patience.div_duration_f64(round) as u32 - SILENT_ROUNDS);
            match select(pin!(self.connect(is_silent)), pin!(last_rounds)).await {
                Either::Left((Some(fresh), _)) if is_silent() => return Ok(fresh),
                Either::Right((true, _)) => return Err(io::Error::other(SILENT)),
                _ => {}
            }
        }
    }
}

async fn read_receipt(reader: &mut TlsReader) -> io::Result<u64> {
    match u64::from_le_bytes(reader.read_array().await?) {
        REFUSAL => Err(io::Error::other(String::from_utf8_lossy(reader.peek().await?))),
        bytes => Ok(bytes),
    }
}
