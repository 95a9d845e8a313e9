//! One QUIC connection to one core, past its hello, and the two halves of a stream of frames on it.

use weirline_transport::{Connection, ConnectionError, RecvStream, SendStream};
use weirline_wire::{ClientFrame, Code, Failure, FrameReader, Outbox, ReadError, ServerFrame, Welcome};

use crate::Error;

/// No frame of a server is longer than its batch limit and this.
const FRAME_ALLOWANCE_BYTES: usize = 16 * 1024 * 1024;

/// What a connection is for. Each producer and consumer has its own, so that none waits behind another's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Lookup,
    Publish,
    Consume,
}

/// A connection with its first stream. Dropping all its parts closes it.
pub(crate) struct Session {
    pub connection: Connection,
    pub sender: Sender,
    pub receiver: Receiver,
    pub welcome: Welcome,
}

impl Session {
    pub async fn greet(connection: Connection, hello: &ClientFrame) -> Result<Session, Error> {
        let (mut sender, mut receiver) = open_stream(&connection, 0).await?;
        sender.send(hello).await?;
        match receiver.receive().await? {
            ServerFrame::Welcome(welcome) => {
                receiver.frame_limit += welcome.limits.batch_bytes;
                Ok(Session { connection, sender, receiver, welcome })
            }
            other => Err(unexpected(&other)),
        }
    }
}

pub(crate) async fn open_stream(connection: &Connection, batch_bytes: usize) -> Result<(Sender, Receiver), Error> {
    let (send, receive) = connection.open_stream().await.map_err(|error| lapsed(lost(connection, error)))?;
    let sender = Sender { stream: send, outbox: Outbox::default(), connection: connection.clone() };
    let reader = FrameReader::new(receive);
    Ok((sender, Receiver { reader, frame_limit: batch_bytes + FRAME_ALLOWANCE_BYTES, connection: connection.clone() }))
}

pub(crate) struct Sender {
    stream: SendStream,
    pub outbox: Outbox,
    connection: Connection,
}

impl Sender {
    /// Writes the outbox. If cancelled, the stream must not be used again.
    pub async fn flush(&mut self) -> Result<(), Error> {
        let mut chunks = self.outbox.take();
        self.stream.write(&mut chunks).await.map_err(|error| lapsed(lost(&self.connection, error)))
    }

    pub async fn send(&mut self, frame: &ClientFrame) -> Result<(), Error> {
        frame.encode(&mut self.outbox);
        self.flush().await
    }

    pub fn finish(&mut self) {
        self.stream.finish();
    }
}

pub(crate) struct Receiver {
    reader: FrameReader<RecvStream>,
    frame_limit: usize,
    connection: Connection,
}

impl Receiver {
    /// The next frame. A failure of the whole stream, and its end, are errors. Cancel-safe.
    pub async fn next(&mut self) -> Result<ServerFrame, Error> {
        match self.receive().await.map_err(lapsed)? {
            ServerFrame::Failed { failure, .. } if failure.code == Code::Unauthenticated => {
                Err(lapsed(Error::Server(failure)))
            }
            frame => Ok(frame),
        }
    }

    async fn receive(&mut self) -> Result<ServerFrame, Error> {
        let broken = |error| match error {
            ReadError::Wire(error) => Error::from(error),
            ReadError::Source(error) => lost(&self.connection, error),
        };
        let Some(header) = self.reader.header().await.map_err(broken)? else {
            return Err(lost(&self.connection, "the server ended the stream"));
        };
        let header = header.within(self.frame_limit, "a server's frame")?;
        match ServerFrame::decode(header.kind, self.reader.body(header).await.map_err(broken)?)? {
            ServerFrame::Failed { request: 0, failure } => Err(Error::Server(failure)),
            frame => Ok(frame),
        }
    }
}

/// A credential that ends after its hello may have a successor, so this counts as a lost connection. If it has none,
/// the next hello is refused, and that is final.
fn lapsed(error: Error) -> Error {
    if error.code() == Some(Code::Unauthenticated) { Error::Unreachable(error.to_string()) } else { error }
}

/// Prefers the reason that the server gave when it closed the connection.
fn lost(connection: &Connection, error: impl std::fmt::Display) -> Error {
    let address = connection.remote_address();
    match connection.close_reason() {
        Some(ConnectionError::ApplicationClosed(close)) if close.error_code.into_inner() != 0 => {
            let code = Code::from_number(u16::try_from(close.error_code.into_inner()).unwrap_or(u16::MAX));
            Error::Server(Failure::new(code, String::from_utf8_lossy(&close.reason)))
        }
        Some(reason) => Error::Unreachable(format!("the connection to {address} was lost: {reason}")),
        None => Error::Unreachable(format!("the connection to {address} was lost: {error}")),
    }
}

pub(crate) fn unexpected(frame: &ServerFrame) -> Error {
    Error::Protocol(format!("a frame of kind {} is out of place", frame.kind()))
}
