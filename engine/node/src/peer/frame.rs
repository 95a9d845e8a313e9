//! What travels on a peer stream: one hello, then frames, each after its length.
//!
//! The hello is `WLPR` and three bytes: the sender's oldest format version, how many newer ones it handles, and the
//! lane. Numbers are little-endian.

use bytes::{BufMut, Bytes, BytesMut};
use weirline_broker::Versions;
use weirline_core::MAX_FRAME_BYTES;

use super::Lane;

pub(super) const HELLO_BYTES: usize = 7;
const MAGIC: &[u8; 4] = b"WLPR";
const OURS: Versions = Versions::THIS_BUILD;

/// A length alone makes the receiver set aside no more than this.
const MAX_RESERVED_BYTES: usize = 32 << 20;
/// Smaller parts are gathered, since QUIC searches its list of unacknowledged parts for each packet.
const SHARE_FROM_BYTES: usize = 1024;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum FrameError {
    #[error("the stream does not start with a Weirline peer hello")]
    NotAPeer,
    #[error("peer protocol {0} is not spoken by the receiving node, which has {OURS}; upgrade the older one")]
    Version(Versions),
    #[error("there is no lane {0}")]
    Lane(u8),
    #[error("a frame of {0} bytes is over the limit of {MAX_FRAME_BYTES}")]
    TooLarge(usize),
}

pub(super) fn hello(lane: Lane) -> Vec<u8> {
    [&MAGIC[..], &[OURS.oldest, OURS.newest - OURS.oldest, u8::from(matches!(lane, Lane::Bulk))]].concat()
}

pub(super) fn read_hello(hello: [u8; HELLO_BYTES]) -> Result<Lane, FrameError> {
    let [magic @ .., oldest, newer, lane] = hello;
    let theirs = Versions { oldest, newest: oldest.saturating_add(newer) };
    match lane {
        _ if magic != *MAGIC => Err(FrameError::NotAPeer),
        _ if !theirs.overlaps(OURS) => Err(FrameError::Version(theirs)),
        0 => Ok(Lane::Control),
        1 => Ok(Lane::Bulk),
        lane => Err(FrameError::Lane(lane)),
    }
}

/// Turns frames into chunks for a stream. Large parts are shared, not copied.
#[derive(Default)]
pub(super) struct Encoder {
    chunks: Vec<Bytes>,
    gathered: BytesMut,
}

impl Encoder {
    pub(super) fn push(&mut self, parts: Vec<Bytes>) {
        self.gathered.put_u32_le(parts.iter().map(Bytes::len).sum::<usize>() as u32);
        for part in parts {
            if part.len() < SHARE_FROM_BYTES {
                self.gathered.extend_from_slice(&part);
            } else {
                self.end_gathering();
                self.chunks.push(part);
            }
        }
    }

    pub(super) fn take(&mut self) -> Vec<Bytes> {
        self.end_gathering();
        std::mem::take(&mut self.chunks)
    }

    fn end_gathering(&mut self) {
        if !self.gathered.is_empty() {
            self.chunks.push(self.gathered.split().freeze());
        }
    }
}

/// Puts frames together from a stream's chunks, each in an allocation of its own.
#[derive(Default)]
pub(super) struct Decoder {
    /// Known once the length has been read; until then `partial` holds the start of the length.
    frame_bytes: Option<usize>,
    partial: Vec<u8>,
}

impl Decoder {
    /// Takes bytes from `input` until a frame is whole, or all of them.
    pub(super) fn next(&mut self, input: &mut &[u8]) -> Result<Option<Bytes>, FrameError> {
        loop {
            let wanted = self.frame_bytes.unwrap_or(size_of::<u32>());
            let (taken, rest) = input.split_at(input.len().min(wanted - self.partial.len()));
            self.partial.extend_from_slice(taken);
            *input = rest;
            if self.partial.len() < wanted {
                return Ok(None);
            }
            let whole = std::mem::take(&mut self.partial);
            if self.frame_bytes.take().is_some() {
                return Ok(Some(whole.into()));
            }
            let length = u32::from_le_bytes(whole.try_into().expect("four bytes were wanted")) as usize;
            if length > MAX_FRAME_BYTES {
                return Err(FrameError::TooLarge(length));
            }
            self.frame_bytes = Some(length);
            self.partial.reserve_exact(length.min(MAX_RESERVED_BYTES));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_every_way_of_cutting_the_stream() {
        let large = Bytes::from(vec![7; 2000]);
        let frames = [vec!["a".into(), large.clone(), "z".into()], vec![], vec!["last".into()]];
        let mut encoder = Encoder::default();
        frames.iter().for_each(|frame| encoder.push(frame.clone()));
        let chunks = encoder.take();
        assert!(chunks.iter().any(|chunk| chunk.as_ptr() == large.as_ptr()), "a large part is shared");

        let stream = chunks.concat();
        for step in 1..=stream.len() {
            let (mut decoder, mut decoded) = (Decoder::default(), Vec::new());
            for mut input in stream.chunks(step) {
                decoded.extend(std::iter::from_fn(|| decoder.next(&mut input).unwrap()));
            }
            assert_eq!(decoded, frames.each_ref().map(|parts| parts.concat()), "in steps of {step}");
        }
    }

    #[test]
    fn an_oversized_length_is_refused_before_anything_is_reserved() {
        assert_eq!(Decoder::default().next(&mut &[0xff; 4][..]), Err(FrameError::TooLarge(u32::MAX as usize)));
    }

    #[test]
    fn a_newer_release_that_still_speaks_our_version_is_heard() {
        assert!(matches!(read_hello(*b"WLPR\x01\x02\0"), Ok(Lane::Control)));
    }

    #[test]
    fn a_hello_of_another_version_or_protocol_is_refused() {
        assert!(matches!(read_hello(hello(Lane::Bulk).try_into().unwrap()), Ok(Lane::Bulk)));
        assert_eq!(read_hello(*b"WLPR\x03\0\0").err(), Some(FrameError::Version(Versions { oldest: 3, newest: 3 })));
        assert_eq!(read_hello(*b"WLPR\x02\0\x09").err(), Some(FrameError::Lane(9)));
        assert_eq!(read_hello(*b"GET / H").err(), Some(FrameError::NotAPeer));
    }
}
