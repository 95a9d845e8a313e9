//! TLS 1.3 for bulk traffic between two ends of our own: one copy of a byte on each side, and few system calls.
//!
//! rustls makes the handshake and derives every key. The records are framed here, as a kernel would, since rustls
//! copies each twice and allocates for it. The other end must send no session ticket. An idle connection has no buffer.

mod handshake;
mod reader;
mod record;
mod writer;

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::server::UnbufferedServerConnection;
use rustls::{ClientConfig, ExtractedSecrets, ServerConfig};

pub use self::reader::TlsReader;
use self::record::{Schedule, Session};
pub use self::writer::TlsWriter;
use super::TcpStream;

/// The most that one system call moves. It fits a processor's second cache, so the copy and the cipher stay there.
const BUFFER_BYTES: usize = 256 << 10;

/// The server's side of a handshake. `config` must enable the extraction of secrets. The caller sets the deadline.
pub async fn accept_tls(mut tcp: TcpStream, config: Arc<ServerConfig>) -> io::Result<(TlsReader, TlsWriter)> {
    let mut connection = UnbufferedServerConnection::new(config).map_err(invalid)?;
    handshake::run(&mut tcp, &mut *connection, |connection, input| connection.process_tls_records(input)).await?;
    let (secrets, schedule) = connection.dangerous_into_kernel_connection().map_err(invalid)?;
    split(tcp, secrets, schedule)
}

/// The client's side of a handshake with `host`. Otherwise as [`accept_tls`].
pub async fn connect_tls(
    mut tcp: TcpStream,
    config: Arc<ClientConfig>,
    host: &str,
) -> io::Result<(TlsReader, TlsWriter)> {
    let name = ServerName::try_from(host.to_owned()).map_err(invalid)?;
    let mut connection = UnbufferedClientConnection::new(config, name).map_err(invalid)?;
    handshake::run(&mut tcp, &mut *connection, |connection, input| connection.process_tls_records(input)).await?;
    let (secrets, schedule) = connection.dangerous_into_kernel_connection().map_err(invalid)?;
    split(tcp, secrets, schedule)
}

fn split(
    tcp: TcpStream,
    secrets: ExtractedSecrets,
    schedule: impl Schedule + 'static,
) -> io::Result<(TlsReader, TlsWriter)> {
    let (readable, writable, socket) = tcp.into_parts();
    let session = Rc::new(Session::new(socket, schedule)?);
    let (opening, sealing) = (session.key(secrets.rx)?, session.key(secrets.tx)?);
    Ok((TlsReader::new(readable, session.clone(), opening), TlsWriter::new(writable, session, sealing)))
}

fn invalid(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection")
}
