//! Drives one HTTP/2 connection, under the same limits and deadlines as one of HTTP/1.1.
//!
//! Invariant: a request's work belongs to its connection, which does not end before it. So the drain at shutdown, and
//! the limit on connections, hold for that work too.

mod exchange;
mod places;
mod socket;

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, join};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use h2::Reason;
use h2::server::{Builder, Connection};
use weirline_io::{Stream, timeout};

pub(crate) use self::exchange::Incoming;
pub(crate) use self::places::ExtraRequests;
use self::places::Usher;
use self::socket::{Progress, Socket};
use crate::application::Application;
use crate::client::Client;
use crate::connection::{Alarm, BUFFER_BYTES};
use crate::fault::Fault;
use crate::settings::{Settings, duration};
use crate::socket::close;

/// What a client of HTTP/2 sends first, with or without TLS.
pub(crate) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// The requests that one connection may have open.
const STREAMS: u32 = 100;
/// h2 counts 32 bytes more for each header, and its own refusal names no cause. This leaves room for ours.
const HEADER_SLACK_BYTES: usize = 16 << 10;
/// What h2 may spend on keeping track of very short pieces of bodies.
const FRAMING_BYTES: usize = 1 << 20;
/// The most of one answer that is queued for the socket.
const SEND_BUFFER_BYTES: usize = 64 << 10;

fn builder(settings: &Settings) -> Builder {
    let mut builder = Builder::new();
    builder
        .max_concurrent_streams(STREAMS)
        .max_header_list_size(
            u32::try_from(settings.header_bytes.saturating_add(HEADER_SLACK_BYTES)).unwrap_or(u32::MAX),
        )
        .initial_window_size(BUFFER_BYTES as u32)
        // With less, bodies that wait for memory could fill the window and hold up the ones that have it.
        .initial_connection_window_size(STREAMS * BUFFER_BYTES as u32)
        .data_frame_budget(FRAMING_BYTES)
        .max_send_buffer_size(SEND_BUFFER_BYTES);
    builder
}

/// Answers the first requests with `fault`, and closes. The preface has been read.
pub(crate) async fn refuse(settings: &Settings, mut stream: Stream, fault: impl Fn() -> Fault) {
    let progress = Progress::default();
    let refusing = async {
        let mut connection = builder(settings).handshake(Socket::new(&mut stream, &progress)).await.ok()?;
        let mut accept = |context: &mut Context<'_>| {
            progress.begin_turn();
            while let Some(Ok((request, respond))) = std::task::ready!(connection.poll_accept(context)) {
                exchange::refuse(&request, respond, fault());
                connection.graceful_shutdown();
            }
            Poll::Ready(Some(()))
        };
        poll_fn(&mut accept).await
    };
    timeout(duration(settings.header_timeout_ms), refusing).await;
    close(stream, &[], true).await;
}

/// The preface has been read.
pub(crate) async fn serve(application: &Rc<Application>, mut stream: Stream, client: &Rc<Client>) {
    let (settings, progress) = (&application.settings, Progress::default());
    let handshake = builder(settings).handshake(Socket::new(&mut stream, &progress));
    let Some(Ok(connection)) = timeout(duration(settings.header_timeout_ms), handshake).await else { return };
    let mut driver = Driver {
        application,
        usher: Usher::new(application, client),
        progress: &progress,
        connection,
        exchanges: FuturesUnordered::new(),
        own_place: Rc::new(()),
        idle_since: Instant::now(),
        stopped_at: None,
    };
    let linger = driver.run().await;
    let exchanges = std::mem::take(&mut driver.exchanges);
    // This tells each exchange that its client has left.
    drop(driver);
    join(close(stream, &[], linger), exchanges.count()).await;
}

struct Driver<'a> {
    application: &'a Rc<Application>,
    usher: Rc<Usher>,
    progress: &'a Progress,
    connection: Connection<Socket<'a>, Bytes>,
    exchanges: FuturesUnordered<LocalBoxFuture<'static, ()>>,
    /// One exchange at a time holds a copy of this, and needs no place among the [`ExtraRequests`].
    own_place: Rc<()>,
    /// When the last exchange ended.
    idle_since: Instant,
    stopped_at: Option<Instant>,
}

impl Driver<'_> {
    /// Serves until the connection is to be closed, and says whether an answer may still be on its way.
    async fn run(&mut self) -> bool {
        let (mut stopping, mut alarm) = (self.application.shutdown.wait(), Alarm::default());
        let closed = poll_fn(|context| {
            if self.stopped_at.is_none() && stopping.poll_unpin(context).is_ready() {
                self.stopped_at = Some(Instant::now());
                self.connection.graceful_shutdown();
            }
            match self.poll_closed(context) {
                Poll::Ready(()) => Poll::Ready(true),
                Poll::Pending => alarm.poll(context, self.deadline()).map(|()| false),
            }
        })
        .await;
        if !closed {
            // This names the last request that was taken, so the client knows that any later one is safe to repeat.
            self.connection.abrupt_shutdown(Reason::NO_ERROR);
            let _ = poll_fn(|context| Poll::Ready(self.connection.poll_closed(context))).await;
        }
        self.stopped_at.map_or(closed, |stopped_at| self.idle_since >= stopped_at)
    }

    fn poll_closed(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.progress.begin_turn();
        loop {
            while let Poll::Ready(Some(())) = self.exchanges.poll_next_unpin(context) {
                self.idle_since = Instant::now();
            }
            match std::task::ready!(self.connection.poll_accept(context)) {
                Some(Ok((request, respond))) => self.begin(request, respond),
                Some(Err(error)) => {
                    tracing::debug!(%error, "an HTTP/2 connection failed");
                    return Poll::Ready(());
                }
                None => return Poll::Ready(()),
            }
        }
    }

    fn begin(&mut self, request: http::Request<h2::RecvStream>, respond: h2::server::SendResponse<Bytes>) {
        let own = (Rc::strong_count(&self.own_place) == 1).then(|| self.own_place.clone());
        let place = own.is_none().then(|| self.usher.hold(request.headers()));
        match exchange::check_head(&request, &self.application.settings).and(place.transpose()) {
            Ok(place) => {
                let exchange = exchange::begin(self.usher.clone(), place, request, respond);
                self.exchanges.push(exchange.map(|()| drop(own)).boxed_local());
            }
            Err(fault) => exchange::refuse(&request, respond, fault),
        }
    }

    /// When to give up on the client. A request that is being handled has deadlines of its own.
    fn deadline(&self) -> Option<Instant> {
        let settings = &self.application.settings;
        let idle = duration(settings.idle_timeout_ms);
        let waiting = match self.progress.write_blocked_since.get() {
            Some(since) => Some(since + idle),
            // A client that is not reading would never confirm the end, so a stop does not wait for that.
            None => self.exchanges.is_empty().then(|| self.stopped_at.unwrap_or(self.idle_since + idle)),
        };
        let head = self.progress.head_since.get().map(|since| since + duration(settings.header_timeout_ms));
        waiting.into_iter().chain(head).min()
    }
}
