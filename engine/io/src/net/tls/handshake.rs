//! Drives rustls through a handshake. It is given one record at a time, so that it never takes one of the data.

use std::io;

use futures_util::{AsyncReadExt, AsyncWriteExt};
use rustls::unbuffered::{ConnectionState, EncodeTlsData, UnbufferedConnectionCommon, UnbufferedStatus};

use super::record::{HEADER_BYTES, MAX_BODY_BYTES, body_bytes};
use super::{closed, invalid};
use crate::TcpStream;

/// The most of an unfinished message that a stranger can make us hold.
const MAX_PENDING_BYTES: usize = 64 << 10;

/// rustls has this method for each side, and no trait that joins them.
type Process<Side> =
    for<'c, 'i> fn(&'c mut UnbufferedConnectionCommon<Side>, &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Side>;

pub(super) async fn run<Side>(
    tcp: &mut TcpStream,
    connection: &mut UnbufferedConnectionCommon<Side>,
    process: Process<Side>,
) -> io::Result<()> {
    let (mut input, mut output) = (Vec::new(), Vec::new());
    loop {
        let UnbufferedStatus { discard, state } = process(connection, &mut input);
        let is_waiting = match state {
            Ok(ConnectionState::EncodeTlsData(record)) => encode(record, &mut output).map(|()| false)?,
            Ok(ConnectionState::TransmitTlsData(flight)) => {
                tcp.write_all(&std::mem::take(&mut output)).await?;
                flight.done();
                false
            }
            Ok(ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_)) => true,
            Ok(_) => return Err(closed()),
            Err(error) => {
                // The alert tells the other end why.
                while connection.wants_write()
                    && let Ok(ConnectionState::EncodeTlsData(alert)) = process(connection, &mut input).state
                {
                    encode(alert, &mut output)?;
                }
                let _ = tcp.write_all(&output).await;
                return Err(invalid(error));
            }
        };
        input.drain(..discard);
        if is_waiting && !connection.is_handshaking() {
            return Ok(());
        } else if is_waiting {
            let read = read_record(tcp, &mut input).await;
            read.map_err(|error| if error.kind() == io::ErrorKind::UnexpectedEof { closed() } else { error })?;
        }
    }
}

fn encode<Side>(mut record: EncodeTlsData<'_, Side>, output: &mut Vec<u8>) -> io::Result<()> {
    let start = output.len();
    // A flight of the handshake can be several records in one.
    output.resize(start + MAX_PENDING_BYTES + MAX_BODY_BYTES, 0);
    let written = record.encode(&mut output[start..]).map_err(invalid)?;
    output.truncate(start + written);
    Ok(())
}

async fn read_record(tcp: &mut TcpStream, input: &mut Vec<u8>) -> io::Result<()> {
    let mut header = [0; HEADER_BYTES];
    tcp.read_exact(&mut header).await?;
    let start = input.len() + HEADER_BYTES;
    let end = start + body_bytes(header)?;
    if end > MAX_PENDING_BYTES {
        return Err(invalid("a message of the TLS handshake is too long"));
    }
    input.extend(header);
    input.resize(end, 0);
    tcp.read_exact(&mut input[start..]).await
}
