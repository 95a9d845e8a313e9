//! What a handler is given with its request.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::net::SocketAddr;

use bytes::Bytes;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, StrBytes};
use weirline_broker::{Broker, Context, Reservation};
use weirline_io::Shutdown;
use weirline_services::Services;

use crate::Settings;
use crate::answer::Answer;
use crate::errors::Close;
use crate::groups::ShareSession;
use crate::pipelines::Pipelines;
use crate::request::Request;
use crate::server::Server;

/// A request or an answer up to this size is the connection's own, so a heartbeat never waits for memory.
pub(crate) const SMALL_BYTES: usize = 16 << 10;
/// Records shorter than this are copied into their answer, which is cheaper than one more part to write.
const CARRIED_BYTES: usize = 4 << 10;

/// What lasts from one request of a connection to the next.
pub(crate) struct Connection {
    pub address: SocketAddr,
    /// The client has closed its side.
    pub closed: Shutdown,
    /// Counts its fetches, so that each begins with another partition.
    pub fetches: Cell<usize>,
    pub share_session: Cell<Option<ShareSession>>,
    pub pipelines: Pipelines,
}

impl Connection {
    pub fn new(address: SocketAddr) -> Connection {
        let (fetches, share_session, pipelines) = Default::default();
        Connection { address, closed: Shutdown::new(), fetches, share_session, pipelines }
    }
}

pub(crate) struct Call<'a> {
    pub version: i16,
    pub client_id: StrBytes,
    pub context: &'a Context,
    pub broker: &'a Broker,
    pub services: &'a Services,
    pub settings: &'a Settings,
    pub connection: &'a Connection,
    pub server: &'a Server,
    memory: Cell<Option<Reservation>>,
    carried: RefCell<VecDeque<Bytes>>,
}

impl<'a> Call<'a> {
    pub fn new(server: &'a Server, connection: &'a Connection, context: &'a Context, request: &Request) -> Call<'a> {
        Call {
            version: request.version(),
            client_id: request.header.client_id.clone().unwrap_or_default(),
            context,
            broker: &server.broker,
            services: &server.services,
            settings: &server.settings,
            connection,
            server,
            memory: Cell::default(),
            carried: RefCell::default(),
        }
    }

    /// The output of `work`, or `None` once the client has closed the connection or the node is draining.
    pub async fn unless_interrupted<F: Future>(&self, work: F) -> Option<F::Output> {
        self.server.shutdown.until(self.connection.closed.until(work)).await.flatten()
    }

    /// Reserves from `least` to `most` bytes for the answer, in place of what it had, and says how many.
    pub async fn answer_memory(&self, least: usize, most: usize) -> usize {
        let mut memory = self.take_memory();
        let bytes = memory.reserve_portion(least, most).await;
        self.memory.set(Some(memory));
        bytes
    }

    /// For a handler that waits on, with nothing to send yet.
    pub fn release_answer_memory(&self) {
        self.memory.take();
    }

    /// Has `records` go to the socket uncopied. They must be in the response in the order of these calls.
    pub fn carry(&self, records: Bytes) -> Bytes {
        self.carried.borrow_mut().extend((records.len() >= CARRIED_BYTES).then(|| records.clone()));
        records
    }

    /// Decodes `request`, has `handler` answer it, and encodes that. `memory` covers the request's frame.
    pub async fn answer<R: Decodable, S: Encodable + HeaderVersion>(
        &self,
        mut request: Request,
        (mut memory, frame_bytes): (Reservation, usize),
        handler: impl AsyncFnOnce(&Call<'a>, R) -> S,
    ) -> Result<Answer, Close> {
        let mut again = request.clone();
        let mut decoded = request.decode()?;
        let bytes = frame_bytes + request.decoded_bytes();
        if bytes > SMALL_BYTES && !memory.try_resize(bytes) {
            drop(decoded);
            memory.resize(bytes).await;
            decoded = again.decode()?;
        }
        let response = handler(self, decoded).await;
        let mut answer = Answer::encode(request.header.correlation_id, self.version, &response, self.carried.take())?;
        drop(response);
        if answer.bytes() > SMALL_BYTES {
            let mut memory = self.take_memory();
            memory.resize(answer.bytes()).await;
            answer.memory = Some(memory);
        }
        Ok(answer)
    }

    fn take_memory(&self) -> Reservation {
        let payer = self.context.payer().map(|tenant| tenant.0);
        self.memory.take().unwrap_or_else(|| self.server.fetch_memory.open(payer))
    }
}
