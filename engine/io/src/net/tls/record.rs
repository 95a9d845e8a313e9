//! The protection of a record (RFC 8446, section 5.2), and the keys that the two halves of a connection draw on.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::TcpStream;

use rustls::kernel::KernelConnection;
use rustls::quic::{Algorithm, PacketKey};
use rustls::{ConnectionTrafficSecrets, Error, SupportedCipherSuite};

use super::invalid;

pub(super) const HEADER_BYTES: usize = 5;
pub(super) const MAX_CONTENT_BYTES: usize = 16 << 10;
pub(super) const MAX_BODY_BYTES: usize = MAX_CONTENT_BYTES + 256;
/// What follows the content: its type and the tag.
pub(super) const TRAILER_BYTES: usize = 1 + TAG_BYTES;
const TAG_BYTES: usize = 16;

pub(super) const ALERT: u8 = 21;
pub(super) const HANDSHAKE: u8 = 22;
pub(super) const DATA: u8 = 23;
/// The handshake's message that its sender now uses its next key, but for the byte that asks the same of the receiver.
pub(super) const KEY_UPDATE: [u8; 4] = [24, 0, 0, 1];

/// The number of the next record, and the secrets that protect it.
type Secrets = (u64, ConnectionTrafficSecrets);

/// rustls's key schedule, of either side.
pub(super) trait Schedule {
    fn suite(&self) -> SupportedCipherSuite;
    fn next_sending(&mut self) -> Result<Secrets, Error>;
    fn next_receiving(&mut self) -> Result<Secrets, Error>;
}

impl<Side> Schedule for KernelConnection<Side> {
    fn suite(&self) -> SupportedCipherSuite {
        self.negotiated_cipher_suite()
    }

    fn next_sending(&mut self) -> Result<Secrets, Error> {
        self.update_tx_secret()
    }

    fn next_receiving(&mut self) -> Result<Secrets, Error> {
        self.update_rx_secret()
    }
}

pub(super) struct Session {
    pub socket: TcpStream,
    /// The other end has asked us to change our key.
    pub owes_update: Cell<bool>,
    schedule: RefCell<Box<dyn Schedule>>,
    /// QUIC seals a packet just as TLS does a record, and this is where the provider offers to do it in place.
    cipher: &'static dyn Algorithm,
    records_for_a_key: u64,
}

impl Session {
    pub fn new(socket: TcpStream, schedule: impl Schedule + 'static) -> io::Result<Session> {
        let suite = schedule.suite().tls13().ok_or_else(|| invalid("it does not speak TLS 1.3"))?;
        Ok(Session {
            socket,
            owes_update: Cell::new(false),
            schedule: RefCell::new(Box::new(schedule)),
            cipher: suite.quic.ok_or_else(|| invalid("the cipher cannot work in place"))?,
            records_for_a_key: suite.common.confidentiality_limit,
        })
    }

    pub fn key(&self, (next, secrets): Secrets) -> io::Result<Key> {
        use ConnectionTrafficSecrets::{Aes128Gcm, Aes256Gcm, Chacha20Poly1305};
        let (Aes128Gcm { key, iv } | Aes256Gcm { key, iv } | Chacha20Poly1305 { key, iv }) = secrets else {
            return Err(invalid("the cipher is unknown"));
        };
        Ok(Key { cipher: self.cipher.packet_key(key, iv), next, limit: self.records_for_a_key })
    }

    pub fn next_sending_key(&self) -> io::Result<Key> {
        self.key(self.schedule.borrow_mut().next_sending().map_err(invalid)?)
    }

    pub fn next_receiving_key(&self) -> io::Result<Key> {
        self.key(self.schedule.borrow_mut().next_receiving().map_err(invalid)?)
    }
}

/// One direction's key. No record's number is used twice.
pub(super) struct Key {
    cipher: Box<dyn PacketKey>,
    next: u64,
    limit: u64,
}

impl Key {
    /// Whether it may seal just one more record, which must announce the next key.
    pub fn is_worn(&self) -> bool {
        self.next + 1 >= self.limit
    }

    /// `record` is the content, with room for the header before it and for the trailer behind.
    pub fn seal(&mut self, record: &mut [u8], kind: u8) -> io::Result<()> {
        let (header, body) = record.split_at_mut(HEADER_BYTES);
        let [high, low] = (body.len() as u16).to_be_bytes();
        header.copy_from_slice(&[DATA, 3, 3, high, low]);
        let (plain, tag) = body.split_at_mut(body.len() - TAG_BYTES);
        plain[plain.len() - 1] = kind;
        self.next += 1;
        tag.copy_from_slice(self.cipher.encrypt_in_place(self.next - 1, header, plain).map_err(invalid)?.as_ref());
        Ok(())
    }

    /// Leaves the content just behind the header, and gives its type and its length.
    pub fn open(&mut self, record: &mut [u8]) -> io::Result<(u8, usize)> {
        let (header, body) = record.split_at_mut(HEADER_BYTES);
        let plain = self.cipher.decrypt_in_place(self.next, header, body).map_err(invalid)?;
        self.next += 1;
        let length = plain.iter().rposition(|&byte| byte != 0).ok_or_else(|| invalid("a TLS record has no type"))?;
        Ok((plain[length], length))
    }
}

pub(super) fn body_bytes([_, version, _, high, low]: [u8; HEADER_BYTES]) -> io::Result<usize> {
    let bytes = usize::from(u16::from_be_bytes([high, low]));
    if version == 3 && bytes <= MAX_BODY_BYTES { Ok(bytes) } else { Err(invalid("it does not speak TLS")) }
}
