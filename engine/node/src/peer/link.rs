//! The sending side: a connection to one core of another node, made when there is something to send.
//!
//! Invariant: a frame is written at most once, so a lost connection loses frames but never repeats one.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use quinn::{Connection, Endpoint};
use weirline_core::Outbox;
use weirline_io::{resolve, sleep, timeout, yield_if_needed};

use super::frame::{Encoder, hello};
use super::{Lane, PeerSettings};

/// QUIC doubles its wait after each unanswered packet. Starting another attempt this often, while the earlier ones
/// go on, finds a returning peer quickly and still gives a slow one all the time it needs.
const ATTEMPT_EVERY: Duration = Duration::from_millis(500);
const MAX_ATTEMPTS: usize = 16;
/// A write that has had no acknowledgement for this many of those intervals starts the search for a new connection.
const SILENT_ROUNDS: u32 = 2;
/// Keeps a peer that accepts and then closes from being dialled in a tight loop.
const MIN_CONNECTION_LIFE: Duration = Duration::from_millis(250);
/// A connection that has lasted this long ends the trouble before it.
const SETTLED_AFTER: Duration = Duration::from_secs(1);
/// A link that has no connection and nothing to send is forgotten after this long.
const FORGET_AFTER: Duration = Duration::from_secs(60);
/// About how much is handed to a stream at once.
const WRITE_BYTES: usize = 1 << 20;

pub(super) struct Link {
    peer: String,
    outbox: RefCell<Outbox>,
    /// Where the outbox's time starts.
    opened: Instant,
    /// The task that waits for a frame, for each lane.
    writers: [Cell<Option<Waker>>; 2],
    patience: Duration,
    /// How often frames have been handed to a connection.
    writes: Cell<u64>,
    /// The last trouble that was logged, so that a peer that stays down is one line.
    trouble: RefCell<Option<String>>,
}

impl Link {
    pub(super) fn new(peer: &str, settings: &PeerSettings) -> Rc<Link> {
        Rc::new(Link {
            peer: peer.into(),
            outbox: RefCell::new(Outbox::new(settings.queue_bytes)),
            opened: Instant::now(),
            writers: Default::default(),
            patience: settings.quic.idle_timeout,
            writes: Cell::new(0),
            trouble: RefCell::default(),
        })
    }

    /// Queues a frame, and says whether there was room.
    pub(super) fn push(&self, lane: Lane, frame: Vec<Bytes>) -> bool {
        let taken = self.outbox.borrow_mut().push(lane, frame, self.opened.elapsed());
        self.writers[lane as usize].take().into_iter().for_each(Waker::wake);
        taken
    }

    pub(super) fn is_empty(&self) -> bool {
        [Lane::Control, Lane::Bulk].into_iter().all(|lane| !self.outbox.borrow().has_frames(lane))
    }

    /// Ends once a frame waits in the lane. For one task at a time.
    async fn filled(&self, lane: Lane) {
        poll_fn(|context| {
            if self.outbox.borrow().has_frames(lane) {
                return Poll::Ready(());
            }
            self.writers[lane as usize].set(Some(context.waker().clone()));
            Poll::Pending
        })
        .await
    }

    /// Carries frames until the link has been unused for a while. It ends only when it is empty.
    pub(super) async fn run(&self, endpoint: &Endpoint) {
        loop {
            let (control, bulk) = (pin!(self.filled(Lane::Control)), pin!(self.filled(Lane::Bulk)));
            if timeout(FORGET_AFTER, select(control, bulk)).await.is_none() {
                return;
            }
            let mut next = self.connect(endpoint, || !self.is_empty()).await;
            while let Some(connection) = next {
                let connected = Instant::now();
                next = self.carry(endpoint, connection).await;
                sleep(MIN_CONNECTION_LIFE.saturating_sub(connected.elapsed())).await;
            }
        }
    }

    /// Uses `connection` until it fails, or until another has been made in its place.
    async fn carry(&self, endpoint: &Endpoint, connection: Connection) -> Option<Connection> {
        let (control, bulk) = (self.write(&connection, Lane::Control), self.write(&connection, Lane::Bulk));
        let watch = async {
            if timeout(SETTLED_AFTER, connection.closed()).await.is_none() && self.trouble.take().is_some() {
                tracing::info!(peer = self.peer, "connected to a peer again");
            }
            connection.closed().await
        };
        let (control, bulk, watch) = (pin!(control), pin!(bulk), pin!(watch));
        let replacement = Box::pin(self.replace_when_silent(endpoint, &connection));
        if let Either::Right((fresh, _)) = select(select(select(control, bulk), watch), replacement).await {
            self.report("it was out of reach".into());
            return Some(fresh);
        }
        self.report(connection.close_reason().map_or("it stopped reading".into(), |reason| reason.to_string()));
        None
    }

    /// After a split, a connection may wait as long again before its next probe, while a new one gets through at once.
    /// A peer that was merely slow answers on the old one first, which then stays.
    async fn replace_when_silent(&self, endpoint: &Endpoint, connection: &Connection) -> Connection {
        let acknowledgements = || connection.stats().frame_rx.acks;
        loop {
            let (heard, writes) = (acknowledgements(), self.writes.get());
            let is_silent = || acknowledgements() == heard;
            let mut rounds = 0;
            while is_silent() && rounds <= SILENT_ROUNDS {
                sleep(ATTEMPT_EVERY).await;
                rounds += u32::from(self.writes.get() != writes);
            }
            if let Some(fresh) = self.connect(endpoint, is_silent).await.filter(|_| is_silent()) {
                return fresh;
            }
        }
    }

    fn report(&self, cause: String) {
        if self.trouble.replace(Some(cause.clone())).as_ref() != Some(&cause) {
            tracing::info!(peer = self.peer, ?cause, "no connection to a peer");
        }
    }

    /// Dials for as long as that `is_wanted`. Frames that have waited too long are dropped.
    async fn connect(&self, endpoint: &Endpoint, is_wanted: impl Fn() -> bool) -> Option<Connection> {
        let mut attempts = FuturesUnordered::new();
        for round in 0.. {
            self.outbox.borrow_mut().drop_older_than(self.patience, self.opened.elapsed());
            if !is_wanted() {
                break;
            }
            if attempts.len() < MAX_ATTEMPTS {
                attempts.push(dial(endpoint, &self.peer, round).boxed_local());
            }
            let mut next_round = sleep(ATTEMPT_EVERY);
            while let Either::Left((Some(result), _)) = select(attempts.next(), &mut next_round).await {
                match result {
                    Ok(connection) => return Some(connection),
                    Err(cause) => self.report(cause),
                }
            }
            next_round.await;
        }
        None
    }

    /// Writes one lane until the connection fails.
    async fn write(&self, connection: &Connection, lane: Lane) -> Option<()> {
        let mut stream = connection.open_uni().await.ok()?;
        stream.set_priority(i32::from(matches!(lane, Lane::Control))).ok()?;
        stream.write_all(&hello(lane)).await.ok()?;
        let mut encoder = Encoder::default();
        loop {
            self.filled(lane).await;
            self.outbox.borrow_mut().take(lane, WRITE_BYTES).for_each(|frame| encoder.push(frame));
            stream.write_all_chunks(&mut encoder.take()).await.ok()?;
            self.writes.update(|writes| writes + 1);
            yield_if_needed().await;
        }
    }
}

/// One attempt. The name is looked up each time, and successive rounds go through its addresses.
async fn dial(endpoint: &Endpoint, peer: &str, round: usize) -> Result<Connection, String> {
    let (host, port) = split_host_port(peer).ok_or("its address is not host:port")?;
    let local = endpoint.local_addr().map_err(|error| error.to_string())?;
    let mut addresses = resolve(host, port).await.map_err(|error| error.to_string())?;
    addresses
        .retain(|address| address.is_ipv4() == local.is_ipv4() || (local.is_ipv6() && local.ip().is_unspecified()));
    let index =
        round.checked_rem(addresses.len()).ok_or_else(|| format!("it has no address that {local} can reach"))?;
    let connecting = endpoint.connect(addresses[index], host).map_err(|error| error.to_string())?;
    connecting.await.map_err(|error| error.to_string())
}

/// The two halves of `host:port`, without the brackets of an IPv6 address.
pub(crate) fn split_host_port(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    let host = bracketed.or(Some(host).filter(|host| !host.contains(':')))?;
    rustls::pki_types::ServerName::try_from(host).ok()?;
    Some((host, port.parse().ok()?))
}
