//! What a peer connection carries beside frames: the sender's hello, and the receiver's receipts or its refusal.
//!
//! The first seven bytes of a hello are the same in every release. Numbers are little-endian.

use std::time::Duration;

use weirline_broker::{Lane, Versions};

pub(super) const START_BYTES: usize = 7;
pub(super) const REST_BYTES: usize = 10;
/// A receipt is the number of bytes of frames that have been read. This one is followed by why no more will be.
pub(super) const REFUSAL: u64 = u64::MAX;
const MAGIC: &[u8; 4] = b"WLPR";
const OURS: Versions = Versions::THIS_BUILD;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum HelloError {
    #[error("the connection does not start with a Weirline peer hello")]
    NotAPeer,
    #[error("peer protocol {0} is not spoken by the receiving node, which has {OURS}; upgrade the older one")]
    Version(Versions),
    #[error("there is no lane {0}")]
    Lane(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    pub lane: Lane,
    /// The same on all connections that stand in for each other, also after a restart.
    pub sender: u64,
    /// How often the sender wants a receipt while frames arrive.
    pub receipt_every: Duration,
}

impl Hello {
    pub(super) fn encode(&self) -> Vec<u8> {
        let start = [OURS.oldest, OURS.newest - OURS.oldest, u8::from(self.lane == Lane::Bulk)];
        let receipt_ms = u16::try_from(self.receipt_every.as_millis()).unwrap_or(u16::MAX);
        [&MAGIC[..], &start, &self.sender.to_le_bytes(), &receipt_ms.to_le_bytes()].concat()
    }

    pub(super) fn read_start(start: [u8; START_BYTES]) -> Result<Lane, HelloError> {
        let [magic @ .., oldest, newer, lane] = start;
        let theirs = Versions { oldest, newest: oldest.saturating_add(newer) };
        match lane {
            _ if magic != *MAGIC => Err(HelloError::NotAPeer),
            _ if !theirs.overlaps(OURS) => Err(HelloError::Version(theirs)),
            0 => Ok(Lane::Control),
            1 => Ok(Lane::Bulk),
            lane => Err(HelloError::Lane(lane)),
        }
    }

    pub(super) fn read_rest(lane: Lane, [sender @ .., low, high]: [u8; REST_BYTES]) -> Hello {
        let receipt_every = Duration::from_millis(u16::from_le_bytes([low, high]).into());
        Hello { lane, sender: u64::from_le_bytes(sender), receipt_every }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_comes_back() {
        let hello =
            Hello { lane: Lane::Bulk, sender: 0x0102_0304_0506_0708, receipt_every: Duration::from_millis(250) };
        let bytes = hello.encode();
        let lane = Hello::read_start(*bytes.first_chunk().unwrap()).unwrap();
        assert_eq!(Hello::read_rest(lane, bytes[START_BYTES..].try_into().unwrap()), hello);
    }

    #[test]
    fn a_newer_release_that_still_speaks_our_version_is_heard() {
        assert_eq!(Hello::read_start(*b"WLPR\x01\x02\0"), Ok(Lane::Control));
    }

    #[test]
    fn a_hello_of_another_version_or_protocol_is_refused() {
        assert_eq!(Hello::read_start(*b"WLPR\x03\0\0"), Err(HelloError::Version(Versions { oldest: 3, newest: 3 })));
        assert_eq!(Hello::read_start(*b"WLPR\x02\0\x09"), Err(HelloError::Lane(9)));
        assert_eq!(Hello::read_start(*b"GET / H"), Err(HelloError::NotAPeer));
    }
}
