//! What travels between two cores, and its encoding.
//!
//! A version byte, the header's length (`u32`, little endian), the header in postcard, then every payload as it
//! is. Encoding and decoding share the payloads' bytes and never copy them.

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};
use weirline_record::Offset;
use weirline_store::Entry;

use crate::ids::{GroupId, ReplicaId};
use crate::message::{Body, Message};

const VERSION: u8 = 1;
const PREFIX_BYTES: usize = 5;

/// Messages of any number of groups from one core to another, all for the same lane.
#[derive(Clone, Debug, Default)]
pub struct Packet {
    /// The digest of the groups that the sender believes to be asleep between the two cores.
    pub(crate) ping: Option<u64>,
    pub(crate) messages: Vec<Message>,
}

/// Why bytes are not a packet.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PacketError {
    #[error("replication packet has version {0}; this build reads version {VERSION}")]
    Version(u8),
    #[error("replication packet is cut short or malformed")]
    Malformed,
}

#[derive(Serialize, Deserialize)]
struct Header {
    ping: Option<u64>,
    messages: Vec<MessageHeader>,
}

#[derive(Serialize, Deserialize)]
struct MessageHeader {
    group: GroupId,
    from: ReplicaId,
    to: ReplicaId,
    body: Body,
    entries: Vec<EntryHeader>,
    data_bytes: usize,
}

#[derive(Serialize, Deserialize)]
struct EntryHeader {
    index: u64,
    term: u64,
    kind: u8,
    offset: Offset,
    events: u32,
    timestamp_ms: u64,
    checksum: Option<u32>,
    data_bytes: usize,
}

impl Packet {
    /// Whether the packet belongs on the lane for entries and checkpoints, and not on the one for control.
    pub fn is_bulk(&self) -> bool {
        self.messages.first().is_some_and(Message::is_bulk)
    }

    /// The parts that, joined, make the packet.
    pub fn encode(&self) -> Vec<Bytes> {
        let mut parts = vec![Bytes::new()];
        let mut share = |data: &Bytes| {
            if !data.is_empty() {
                parts.push(data.clone());
            }
            data.len()
        };
        let mut messages = Vec::with_capacity(self.messages.len());
        for &Message { group, from, to, body, ref entries, ref data } in &self.messages {
            let entries =
                entries.iter().map(|&Entry { index, term, kind, offset, events, timestamp_ms, ref data, checksum }| {
                    EntryHeader { index, term, kind, offset, events, timestamp_ms, checksum, data_bytes: share(data) }
                });
            let entries = entries.collect();
            messages.push(MessageHeader { group, from, to, body, entries, data_bytes: share(data) });
        }
        let mut prefix = Vec::with_capacity(128);
        prefix.resize(PREFIX_BYTES, VERSION);
        let mut head =
            postcard::to_extend(&Header { ping: self.ping, messages }, prefix).expect("a Vec takes any length");
        let header_bytes = (head.len() - PREFIX_BYTES) as u32;
        head[1..PREFIX_BYTES].copy_from_slice(&header_bytes.to_le_bytes());
        parts[0] = head.into();
        parts
    }

    pub fn decode(mut bytes: impl Buf) -> Result<Packet, PacketError> {
        match bytes.try_get_u8() {
            Ok(VERSION) => {}
            Ok(version) => return Err(PacketError::Version(version)),
            Err(_) => return Err(PacketError::Malformed),
        }
        let header_bytes = bytes.try_get_u32_le().map_err(|_| PacketError::Malformed)?;
        let mut take = |length: usize| match length {
            0 => Ok(Bytes::new()),
            _ if length <= bytes.chunk().len() || length <= bytes.remaining() => Ok(bytes.copy_to_bytes(length)),
            _ => Err(PacketError::Malformed),
        };
        let header: Header = postcard::from_bytes(&take(header_bytes as usize)?).map_err(|_| PacketError::Malformed)?;
        let mut messages = Vec::with_capacity(header.messages.len());
        for MessageHeader { group, from, to, body, entries: headers, data_bytes } in header.messages {
            let mut entries = Vec::with_capacity(headers.len());
            for EntryHeader { index, term, kind, offset, events, timestamp_ms, checksum, data_bytes } in headers {
                let data = take(data_bytes)?;
                entries.push(Entry { index, term, kind, offset, events, timestamp_ms, data, checksum });
            }
            messages.push(Message { group, from, to, body, entries, data: take(data_bytes)? });
        }
        if !bytes.has_remaining() { Ok(Packet { ping: header.ping, messages }) } else { Err(PacketError::Malformed) }
    }
}
