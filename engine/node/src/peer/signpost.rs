//! Answers on the UDP port that has the number of core 0's peer port, where nodes of 0.1.0 dial with QUIC.
//!
//! Such a node is told why it is refused, which it logs. `weirline doctor` gets an answer too, and so can tell a
//! firewall that passes only UDP from a node that is down. Nothing is kept, and no answer is larger than its question.

use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use rustls::quic::{Keys, Version};
use rustls::{CipherSuite, Side};
use weirline_broker::Versions;
use weirline_io::crypto_provider;

use super::hello::HelloError;

/// QUIC's first packet is at least this long (RFC 9000, section 14.1).
const FIRST_PACKET_BYTES: usize = 1200;
const QUIC_1: [u8; 4] = [0, 0, 0, 1];
/// The first byte of an Initial packet whose number has four bytes.
const INITIAL: u8 = 0xc3;
/// The frame that closes a connection, the code for a refusal, and that no frame was the cause.
const CONNECTION_REFUSED: [u8; 3] = [0x1c, 0x02, 0];
/// So that a flood costs next to nothing.
const PAUSE: Duration = Duration::from_millis(10);
const WARN_EVERY: Duration = Duration::from_secs(60);

/// Runs on a thread of its own until the process ends. The node works without it, so a port in use is no error.
pub(crate) fn start(address: SocketAddr) {
    let spawn = |socket| std::thread::Builder::new().name("signpost".into()).spawn(move || serve(&socket));
    if let Err(error) = UdpSocket::bind(address).and_then(spawn) {
        tracing::debug!(%address, %error, "nodes of 0.1.0 will not be told why they are not heard");
    }
}

fn serve(socket: &UdpSocket) {
    let (mut datagram, mut warned) = ([0; FIRST_PACKET_BYTES], None::<Instant>);
    loop {
        if let Ok((FIRST_PACKET_BYTES, from)) = socket.recv_from(&mut datagram)
            && let Some(answer) = answer(&datagram)
        {
            let _ = socket.send_to(&answer, from);
            if datagram[1..5] == QUIC_1 && warned.is_none_or(|at| at.elapsed() > WARN_EVERY) {
                warned = Some(Instant::now());
                tracing::warn!(%from, "refused a node of 0.1.0, which dials the peer port over UDP: {}", reason());
            }
        }
        std::thread::sleep(PAUSE);
    }
}

fn reason() -> String {
    HelloError::Version(Versions { oldest: 1, newest: 1 }).to_string()
}

fn answer(datagram: &[u8; FIRST_PACKET_BYTES]) -> Option<Vec<u8>> {
    // Each id comes after its length, and the answer has them the other way round.
    let (ours, rest) = datagram[5..].split_at(1 + usize::from(datagram[5]));
    let ids = [&rest[..=usize::from(rest[0])], ours].concat();
    match (datagram[0] >> 4, *datagram[1..].first_chunk()?) {
        (..0x8, _) | (_, [0, 0, 0, 0]) => None,
        (0x8 | 0xc, QUIC_1) => refusal(&ours[1..], &ids),
        (_, QUIC_1) => None,
        _ => Some([&[0xc0, 0, 0, 0, 0][..], &ids, &QUIC_1].concat()),
    }
}

/// An Initial packet that closes the connection. Its keys follow from the id that the client chose for us.
fn refusal(our_id: &[u8], ids: &[u8]) -> Option<Vec<u8>> {
    let provider = crypto_provider();
    let suite =
        provider.cipher_suites.iter().find(|it| it.suite() == CipherSuite::TLS13_AES_128_GCM_SHA256)?.tls13()?;
    let keys = Keys::initial(Version::V1, suite, suite.quic?, our_id, Side::Server).local;
    let (length, reason, number) = (|bytes: usize| (0x4000 | bytes as u16).to_be_bytes(), reason(), [0; 4]);
    let mut frame = [&CONNECTION_REFUSED[..], &length(reason.len()), reason.as_bytes()].concat();
    let rest_bytes = number.len() + frame.len() + keys.packet.tag_len();
    let mut header = [&[INITIAL][..], &QUIC_1, ids, &[0], &length(rest_bytes), &number].concat();
    let tag = keys.packet.encrypt_in_place(0, &header, &mut frame).ok()?;
    let (start, number) = header.split_last_chunk_mut::<4>()?;
    keys.header.encrypt_in_place(&frame[..keys.header.sample_len()], &mut start[0], number).ok()?;
    Some([&header[..], &frame, tag.as_ref()].concat())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use quinn_proto::crypto::rustls::QuicClientConfig;
    use quinn_proto::{ClientConfig, DatagramEvent, Endpoint, Event};

    use super::*;
    use crate::tls::Credentials;

    #[test]
    fn a_node_that_dials_with_quic_is_told_which_to_upgrade() {
        let tls = Credentials::self_signed(tempfile::tempdir().unwrap().path()).unwrap().peer_client();
        let config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
        let (mut endpoint, now) = (Endpoint::new(Arc::default(), None, true, None), Instant::now());
        let (address, mut sent) = (SocketAddr::from(([127, 0, 0, 1], 7900)), Vec::new());
        let (_, mut connection) = endpoint.connect(now, config, address, "node").unwrap();
        assert!(connection.poll_transmit(now, 1, &mut sent).is_some());
        let answer = answer(sent.first_chunk().unwrap()).unwrap();
        let heard = endpoint.handle(now, address, None, None, answer[..].into(), &mut Vec::new());
        let Some(DatagramEvent::ConnectionEvent(_, event)) = heard else { panic!("it is for no connection") };
        connection.handle_event(event);
        let Some(Event::ConnectionLost { reason }) = connection.poll() else { panic!("the connection goes on") };
        assert!(reason.to_string().contains("version 1 is not spoken by the receiving node"), "{reason}");
    }

    #[test]
    fn no_datagram_gets_a_larger_answer_and_another_version_is_told_ours() {
        let mut datagram = [0; FIRST_PACKET_BYTES];
        for (first, version, length) in (0..=255).flat_map(|first| [(first, 1, 255), (first, 9, 255), (first, 0, 0)]) {
            datagram.fill(length);
            datagram[..5].copy_from_slice(&[first, 0, 0, 0, version]);
            let answer = answer(&datagram).unwrap_or_default();
            assert!(answer.len() < FIRST_PACKET_BYTES);
            assert_eq!(answer.ends_with(&QUIC_1), version == 9 && first >= 0x80);
        }
    }
}
