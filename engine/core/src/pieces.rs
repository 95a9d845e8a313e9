//! How frames are laid on a stream between nodes, with no I/O: a node's connections and the simulator's both use it.
//!
//! A frame travels in pieces. A large part is a piece by itself, and arrives in a block-aligned buffer of its own, from
//! which the log writes it uncopied. Smaller parts are joined. No part is ever split, so each can be shared as it is.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use weirline_store::{ALIGNED_ENTRY_BYTES, Buffer};

use crate::MAX_FRAME_BYTES;

/// Set in a piece's length if its frame has another.
const MORE: u32 = 1 << 31;
/// A length alone makes the receiver set aside no more than this.
const MAX_RESERVED_BYTES: usize = 64 << 20;
/// At least every other piece is large.
const MAX_PIECES: usize = 2 * MAX_FRAME_BYTES / ALIGNED_ENTRY_BYTES + 1;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a frame is over the limit of {MAX_FRAME_BYTES} bytes or of {MAX_PIECES} pieces")]
pub struct FrameTooLarge;

/// For each piece of a frame, the bytes that go before it and its parts.
pub fn cut_into_pieces(parts: &[Bytes]) -> impl Iterator<Item = ([u8; 4], &[Bytes])> {
    let pieces = parts.chunk_by(|one, next| one.len().max(next.len()) < ALIGNED_ENTRY_BYTES);
    let mut left = parts.len();
    pieces.chain(parts.is_empty().then_some(parts)).map(move |piece| {
        left -= piece.len();
        let length = piece.iter().map(Bytes::len).sum::<usize>() as u32;
        ((length | if left > 0 { MORE } else { 0 }).to_le_bytes(), piece)
    })
}

/// A frame that has arrived, or what is left of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pieces {
    /// Empty only if all are.
    first: Bytes,
    later: VecDeque<Bytes>,
}

impl Pieces {
    /// What is left of the first piece.
    pub fn first(&self) -> &Bytes {
        &self.first
    }

    fn push(&mut self, piece: Bytes) {
        if self.first.is_empty() {
            self.first = piece;
        } else if !piece.is_empty() {
            self.later.push_back(piece);
        }
    }

    fn take(&mut self, most_bytes: usize) -> Bytes {
        let taken = self.first.split_to(most_bytes.min(self.first.len()));
        if self.first.is_empty() {
            self.first = self.later.pop_front().unwrap_or_default();
        }
        taken
    }
}

impl From<Bytes> for Pieces {
    fn from(first: Bytes) -> Pieces {
        Pieces { first, later: VecDeque::new() }
    }
}

impl Buf for Pieces {
    fn remaining(&self) -> usize {
        self.first.len() + self.later.iter().map(Bytes::len).sum::<usize>()
    }

    fn chunk(&self) -> &[u8] {
        &self.first
    }

    fn advance(&mut self, mut bytes: usize) {
        while bytes > 0 {
            assert!(!self.first.is_empty(), "only what remains is taken");
            bytes -= self.take(bytes).len();
        }
    }

    /// Shares what lies within one piece.
    fn copy_to_bytes(&mut self, bytes: usize) -> Bytes {
        if bytes <= self.first.len() {
            return self.take(bytes);
        }
        let mut joined = BytesMut::with_capacity(bytes);
        joined.put(Buf::take(self, bytes));
        assert_eq!(joined.len(), bytes, "only what remains is taken");
        joined.freeze()
    }
}

/// Puts frames together from a stream's bytes, however those are cut.
#[derive(Default)]
pub struct FrameDecoder {
    frame: Pieces,
    frame_bytes: usize,
    frame_pieces: usize,
    /// The start of the next piece's length.
    length: Vec<u8>,
    arriving: Option<Arriving>,
}

struct Arriving {
    place: Place,
    missing_bytes: usize,
    is_last: bool,
}

enum Place {
    Plain(Vec<u8>),
    Aligned(Buffer),
}

impl FrameDecoder {
    /// Takes bytes from `input` until a frame is whole, or all of them.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<Pieces>, FrameTooLarge> {
        let mut take = |most_bytes: usize| input.split_off(..most_bytes.min(input.len())).unwrap_or_default();
        loop {
            let Some(piece) = &mut self.arriving else {
                self.length.extend_from_slice(take(size_of::<u32>() - self.length.len()));
                let Some(&length) = self.length.first_chunk() else { return Ok(None) };
                self.start_piece(u32::from_le_bytes(length))?;
                continue;
            };
            let bytes = take(piece.missing_bytes);
            piece.missing_bytes -= bytes.len();
            match &mut piece.place {
                Place::Plain(place) => place.extend_from_slice(bytes),
                Place::Aligned(place) => place.extend_from_slice(bytes),
            }
            let Some(piece) = self.arriving.take_if(|piece| piece.missing_bytes == 0) else { return Ok(None) };
            self.frame.push(match piece.place {
                Place::Plain(place) => place.into(),
                Place::Aligned(place) => place.freeze(),
            });
            if piece.is_last {
                (self.frame_bytes, self.frame_pieces) = (0, 0);
                return Ok(Some(std::mem::take(&mut self.frame)));
            }
        }
    }

    fn start_piece(&mut self, length: u32) -> Result<(), FrameTooLarge> {
        let bytes = (length & !MORE) as usize;
        self.length.clear();
        (self.frame_bytes, self.frame_pieces) = (self.frame_bytes + bytes, self.frame_pieces + 1);
        if self.frame_bytes > MAX_FRAME_BYTES || self.frame_pieces > MAX_PIECES {
            return Err(FrameTooLarge);
        }
        let place = match bytes {
            ALIGNED_ENTRY_BYTES..=MAX_RESERVED_BYTES => Place::Aligned(Buffer::with_capacity(bytes)),
            _ => Place::Plain(Vec::with_capacity(bytes.min(MAX_RESERVED_BYTES))),
        };
        self.arriving = Some(Arriving { place, missing_bytes: bytes, is_last: length & MORE == 0 });
        Ok(())
    }
}

/// The parts as they would arrive from a stream.
pub fn as_received(parts: &[Bytes]) -> Result<Pieces, FrameTooLarge> {
    let (mut decoder, mut frame) = (FrameDecoder::default(), None);
    for (length, parts) in cut_into_pieces(parts) {
        for mut input in std::iter::once(&length[..]).chain(parts.iter().map(|part| &part[..])) {
            frame = decoder.next(&mut input)?.or(frame);
        }
    }
    Ok(frame.expect("the last piece ends the frame"))
}

#[cfg(test)]
mod tests {
    use weirline_store::BLOCK_BYTES;

    use super::*;

    fn large(mark: u8) -> Bytes {
        vec![mark; ALIGNED_ENTRY_BYTES + usize::from(mark)].into()
    }

    #[test]
    fn frames_survive_every_way_of_cutting_the_stream() {
        let frames =
            [vec!["a".into(), large(7), Bytes::new(), large(0), "y".into(), "z".into()], vec![], vec![large(1)]];
        let pieces = frames.iter().flat_map(|parts| cut_into_pieces(parts));
        let stream: Vec<u8> = pieces.flat_map(|(length, parts)| [&length[..], &parts.concat()].concat()).collect();
        for step in (1..=12).chain([ALIGNED_ENTRY_BYTES, stream.len()]) {
            let (mut decoder, mut decoded) = (FrameDecoder::default(), Vec::new());
            for mut input in stream.chunks(step) {
                while let Some(mut frame) = decoder.next(&mut input).unwrap() {
                    decoded.push(frame.copy_to_bytes(frame.remaining()));
                }
            }
            assert!(decoded == frames.each_ref().map(|parts| parts.concat()), "in steps of {step}");
        }
    }

    #[test]
    fn each_large_part_arrives_where_the_log_can_write_it_uncopied() {
        let parts = ["head".into(), large(1), large(2), "small".into(), large(3)];
        let mut frame = as_received(&parts).unwrap();
        for part in parts {
            let (start, taken) = (frame.chunk().as_ptr(), frame.copy_to_bytes(part.len()));
            assert!(taken == part && taken.as_ptr() == start);
            assert!(part.len() < ALIGNED_ENTRY_BYTES || start.addr().is_multiple_of(BLOCK_BYTES));
        }
    }

    #[test]
    fn a_frame_of_too_many_bytes_or_pieces_is_refused_before_it_has_come() {
        let second_too_long = [&(MORE | 1).to_le_bytes()[..], b"x", &(MAX_FRAME_BYTES as u32).to_le_bytes()].concat();
        for stream in [vec![0xff; 4], second_too_long, MORE.to_le_bytes().repeat(MAX_PIECES + 1)] {
            assert_eq!(FrameDecoder::default().next(&mut &stream[..]), Err(FrameTooLarge));
        }
    }
}
