//! The receiving side: connections from other nodes' cores.
//!
//! Invariant: once a sender's newer connection has spoken, its older ones deliver nothing more. That keeps a lane in
//! order across a reconnection.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use quinn::{Connection, Endpoint, Incoming, RecvStream};
use weirline_io::{Queue, spawn_in, timeout, yield_if_needed};

use super::Lane;
use super::frame::{Decoder, FrameError, HELLO_BYTES, read_hello};

/// In and out, on one core. Further ones are refused.
const MAX_CONNECTIONS: usize = 16_384;
/// Handshakes under way on one core. Further ones are refused.
pub(super) const MAX_HANDSHAKES: usize = 1024;
/// Beyond this many a sender must prove its address, so that forged ones cannot take the remaining places.
pub(super) const UNPROVEN_HANDSHAKES: usize = 64;
const CHUNKS_PER_READ: usize = 32;
const CLOSE_PROTOCOL_ERROR: u32 = 1;

struct Inbound {
    deliver: Box<dyn Fn(Bytes)>,
    handshakes: Cell<usize>,
    handshake_limit: Duration,
    /// For each sender, the number of its newest connection that has spoken.
    newest: RefCell<HashMap<SocketAddr, u64>>,
}

/// One connection, numbered in order of arrival.
struct Source {
    inbound: Rc<Inbound>,
    connection: Connection,
    address: SocketAddr,
    number: u64,
}

/// Hands every arriving frame to `deliver`, until the endpoint is closed.
pub(super) async fn accept(endpoint: Endpoint, handshake_limit: Duration, deliver: Box<dyn Fn(Bytes)>) {
    let inbound = Rc::new(Inbound { deliver, handshakes: Cell::new(0), handshake_limit, newest: RefCell::default() });
    for number in 0.. {
        match endpoint.accept().await {
            None => return,
            Some(incoming) if endpoint.open_connections() >= MAX_CONNECTIONS => incoming.refuse(),
            Some(incoming) if inbound.handshakes.get() >= MAX_HANDSHAKES => incoming.refuse(),
            Some(incoming)
                if inbound.handshakes.get() >= UNPROVEN_HANDSHAKES && !incoming.remote_address_validated() =>
            {
                incoming.retry().unwrap_or_else(|error| error.into_incoming().refuse());
            }
            Some(incoming) => {
                inbound.handshakes.update(|count| count + 1);
                spawn_in(Queue::Consensus, serve(inbound.clone(), incoming, number));
            }
        }
        yield_if_needed().await;
    }
}

async fn serve(inbound: Rc<Inbound>, incoming: Incoming, number: u64) {
    let address = incoming.remote_address();
    let handshake = timeout(inbound.handshake_limit, incoming.into_future()).await;
    inbound.handshakes.update(|count| count - 1);
    let connection = match handshake.unwrap_or(Err(quinn::ConnectionError::TimedOut)) {
        Ok(connection) => connection,
        Err(error) => return tracing::debug!(%address, ?error, "a peer's handshake failed"),
    };
    let source = Rc::new(Source { inbound, connection, address, number });
    while let Ok(mut stream) = source.connection.accept_uni().await {
        let source = source.clone();
        spawn_in(Queue::Consensus, async move {
            let mut hello = [0; HELLO_BYTES];
            if stream.read_exact(&mut hello).await.is_err() {
                return;
            }
            match read_hello(hello) {
                Ok(Lane::Control) => source.read(stream).await,
                Ok(Lane::Bulk) => spawn_in(Queue::Data, source.read(stream)),
                Err(error) => source.refuse(&error),
            }
        });
    }
}

impl Source {
    async fn read(self: Rc<Self>, mut stream: RecvStream) {
        let (mut decoder, mut chunks) = (Decoder::default(), [const { Bytes::new() }; CHUNKS_PER_READ]);
        while let Ok(Some(count)) = stream.read_chunks(&mut chunks).await {
            if !self.is_newest() {
                return self.connection.close(0u32.into(), b"replaced by a newer connection");
            }
            for chunk in chunks[..count].iter_mut().map(std::mem::take) {
                let mut input = &chunk[..];
                while let Some(frame) = decoder.next(&mut input).transpose() {
                    match frame {
                        Ok(frame) => (self.inbound.deliver)(frame),
                        Err(error) => return self.refuse(&error),
                    }
                }
            }
            yield_if_needed().await;
        }
    }

    fn is_newest(&self) -> bool {
        let mut all = self.inbound.newest.borrow_mut();
        let newest = all.entry(self.address).or_default();
        *newest = self.number.max(*newest);
        *newest == self.number
    }

    /// The sender logs the reason.
    fn refuse(&self, error: &FrameError) {
        tracing::debug!(address = %self.address, %error, "refused a peer's stream");
        self.connection.close(CLOSE_PROTOCOL_ERROR.into(), error.to_string().as_bytes());
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        let mut all = self.inbound.newest.borrow_mut();
        if all.get(&self.address) == Some(&self.number) {
            all.remove(&self.address);
        }
    }
}
