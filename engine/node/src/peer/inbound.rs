//! The receiving side: connections from other nodes' cores.
//!
//! Invariant: once a sender's newer connection has said hello, its older ones deliver nothing more. That keeps a lane
//! in order across a reconnection.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select;
use weirline_core::{FrameDecoder, Pieces};
use weirline_io::{
    Queue, Shutdown, Stranger, Strangers, TcpListener, TcpStream, TlsReader, TlsWriter, accept_tls, sleep, spawn_in,
    timeout,
};
use weirline_runtime::Signal;

use super::hello::{Hello, REFUSAL};
use super::{Lane, PeerSettings};

/// Senders and lanes on one core. Further ones are refused.
const MAX_CONNECTIONS: usize = 16_384;
/// Handshakes under way on one core. For a further one the oldest makes way, so that strangers keep no peer out.
pub(super) const MAX_HANDSHAKES: usize = 256;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

struct Inbound {
    deliver: Box<dyn Fn(Pieces)>,
    tls: Arc<rustls::ServerConfig>,
    /// For each sender and lane, the newest connection that has said hello: its number in order of arrival, and the way
    /// to end it.
    newest: RefCell<HashMap<(u64, Lane), (u64, Shutdown)>>,
}

/// Hands every arriving frame to `deliver`. The connections last until `closed` is triggered.
pub(super) async fn accept(
    listener: &TcpListener,
    settings: &PeerSettings,
    closed: &Shutdown,
    deliver: Box<dyn Fn(Pieces)>,
) {
    let (tls, handshakes) = (settings.server.clone(), Strangers::default());
    let inbound = Rc::new(Inbound { deliver, tls, newest: RefCell::default() });
    for number in 0.. {
        let ((socket, address), ending) = (listener.accept().await, Shutdown::new());
        if handshakes.count() == MAX_HANDSHAKES {
            handshakes.evict_oldest();
        }
        let stranger = handshakes.enter(ending.clone());
        let (inbound, closed) = (inbound.clone(), closed.clone());
        spawn_in(Queue::Consensus, async move {
            if let Some(Err(error)) = closed.until(inbound.serve(socket, number, ending, stranger)).await {
                tracing::debug!(%address, %error, "a peer's connection ended");
            }
        });
    }
}

impl Inbound {
    async fn serve(&self, socket: TcpStream, number: u64, ending: Shutdown, stranger: Stranger) -> io::Result<()> {
        let greeted = ending.until(timeout(HANDSHAKE_LIMIT, self.greet(socket))).await;
        drop(stranger);
        let (hello, mut reader, mut writer) = greeted.flatten().ok_or(io::ErrorKind::TimedOut)??;
        let sender = (hello.sender, hello.lane);
        if let Err(cause) = self.take_place(sender, number, &ending) {
            return Err(refuse(&mut writer, cause).await);
        }
        let (read_bytes, has_read) = (Cell::new(0), Signal::default());
        let frames = pin!(self.read(&mut reader, &read_bytes, &has_read));
        let receipts = pin!(send_receipts(&mut writer, hello.receipt_every, &read_bytes, &has_read));
        let ended = ending.until(select(frames, receipts)).await;
        let mut newest = self.newest.borrow_mut();
        if newest.get(&sender).is_some_and(|(newest, _)| *newest == number) {
            newest.remove(&sender);
        }
        ended.map_or(Ok(()), |ended| ended.factor_first().0.map(|never| match never {}))
    }

    async fn greet(&self, socket: TcpStream) -> io::Result<(Hello, TlsReader, TlsWriter)> {
        let (mut reader, mut writer) = accept_tls(socket, self.tls.clone()).await?;
        match Hello::read_start(reader.read_array().await?) {
            Ok(lane) => Ok((Hello::read_rest(lane, reader.read_array().await?), reader, writer)),
            Err(error) => Err(refuse(&mut writer, &error.to_string()).await),
        }
    }

    fn take_place(&self, sender: (u64, Lane), number: u64, ending: &Shutdown) -> Result<(), &'static str> {
        let mut newest = self.newest.borrow_mut();
        match newest.get(&sender) {
            Some((newer, _)) if *newer > number => return Err("a newer connection has taken its place"),
            Some((_, older)) => older.trigger(),
            None if newest.len() >= MAX_CONNECTIONS => return Err("the receiving core has too many connections"),
            None => {}
        }
        newest.insert(sender, (number, ending.clone()));
        Ok(())
    }

    async fn read(&self, reader: &mut TlsReader, read_bytes: &Cell<u64>, has_read: &Signal) -> io::Result<Infallible> {
        let mut decoder = FrameDecoder::default();
        loop {
            let mut input = reader.peek().await?;
            let length = input.len();
            while let Some(frame) = decoder.next(&mut input).map_err(io::Error::other)? {
                (self.deliver)(frame);
            }
            reader.consume(length);
            read_bytes.update(|bytes| bytes + length as u64);
            has_read.notify();
        }
    }
}

/// The first answers the hello. An idle connection carries none, and the first bytes after a pause get one at once.
async fn send_receipts(
    writer: &mut TlsWriter,
    every: Duration,
    read_bytes: &Cell<u64>,
    has_read: &Signal,
) -> io::Result<Infallible> {
    loop {
        let told = read_bytes.get();
        writer.write(&told.to_le_bytes()).await?;
        writer.flush().await?;
        sleep(every).await;
        has_read.until(|| read_bytes.get() != told).await;
    }
}

/// The sender logs the reason.
async fn refuse(writer: &mut TlsWriter, cause: &str) -> io::Error {
    if writer.write(&[&REFUSAL.to_le_bytes(), cause.as_bytes()].concat()).await.is_ok() {
        let _ = writer.flush().await;
    }
    io::Error::other(cause.to_owned())
}
