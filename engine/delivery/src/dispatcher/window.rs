//! Events that were read and have yet to go out: the only payloads that a dispatcher holds.

use std::collections::VecDeque;
use std::ops::Range;

use weirline_record::{Block, BlockError, Events, Offset};

/// Events of one block, at consecutive positions of a lane.
#[derive(Clone, Debug)]
pub struct Piece {
    pub position: u64,
    /// Of the first event in its own partition. It differs from `position` only for a replay.
    pub offset: Offset,
    pub events: Block,
    /// When they were appended. A replay has no such time.
    pub stored_ms: Option<u64>,
}

impl Piece {
    pub fn end(&self) -> u64 {
        self.position + u64::from(self.events.count())
    }

    /// Drops the events before `position`.
    pub fn skip_to(&mut self, position: u64) {
        if position > self.position {
            self.split_to((position - self.position).min(self.events.count().into()) as u32);
        }
    }

    /// Removes and returns the first `count` events.
    pub(super) fn split_to(&mut self, count: u32) -> Piece {
        let front = Piece { events: self.events.split_to(count), ..*self };
        (self.position, self.offset) = (front.end(), front.offset + u64::from(count));
        front
    }
}

/// What a read found. A position that it steps over is a hole, or is lost.
#[derive(Clone, Debug, Default)]
pub struct Page {
    /// In order. The first may begin before the position asked for.
    pub pieces: Vec<Piece>,
    /// Nothing is kept below it.
    pub start: u64,
    /// The next position to be given.
    pub end: u64,
    /// How far the read looked, where that is past its last piece.
    pub searched: u64,
    /// The positions that compaction has emptied, in order. Nothing is lost with them.
    pub holes: Vec<Range<u64>>,
}

impl Page {
    /// As if the read had stopped at `limit`.
    pub fn up_to(self, limit: u64) -> Page {
        let Page { mut pieces, start, end, searched, mut holes } = self;
        holes.retain(|hole| hole.start < limit);
        holes.iter_mut().for_each(|hole| hole.end = hole.end.min(limit));
        pieces.retain(|piece| piece.position < limit);
        if let Some(last) = pieces.last_mut().filter(|last| last.end() > limit) {
            *last = last.split_to((limit - last.position) as u32);
        }
        Page { pieces, start, end, searched: searched.min(limit), holes }
    }
}

#[derive(Default)]
pub(super) struct Window {
    pieces: VecDeque<Piece>,
    bytes: usize,
    /// The block that was opened last, since it may go out in many parts.
    opened: Option<Events>,
}

impl Window {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// With what has been opened.
    pub fn held_bytes(&self) -> usize {
        self.bytes + self.opened.as_ref().map_or(0, Events::opened_bytes)
    }

    pub fn open(&mut self, block: &Block) -> Result<Events, BlockError> {
        let events = self.opened.as_ref().map_or_else(|| block.open(), |opened| block.open_beside(opened))?;
        Ok(self.opened.insert(events).clone())
    }

    /// From the first position held to just past the last.
    pub fn range(&self) -> Option<Range<u64>> {
        Some(self.pieces.front()?.position..self.pieces.back()?.end())
    }

    /// Adds whatever of `pieces` lies from `from` on and past what it holds.
    pub fn extend(&mut self, pieces: Vec<Piece>, from: u64) {
        for mut piece in pieces {
            piece.skip_to(self.range().map_or(from, |held| held.end.max(from)));
            if !piece.events.is_empty() {
                self.bytes += piece.events.held_bytes();
                self.pieces.push_back(piece);
            }
        }
    }

    pub fn holds(&self, position: u64) -> bool {
        self.find(position).is_some()
    }

    /// The events from `position` to the end of their piece.
    pub fn from(&self, position: u64) -> Option<Piece> {
        let mut piece = self.find(position)?.clone();
        piece.skip_to(position);
        Some(piece)
    }

    pub fn drop_before(&mut self, position: u64) {
        while let Some(front) = self.pieces.front_mut().filter(|front| front.position < position) {
            self.bytes -= front.events.held_bytes();
            front.skip_to(position);
            self.bytes += front.events.held_bytes();
            if front.events.is_empty() {
                self.pieces.pop_front();
                self.opened = None;
            }
        }
    }

    fn find(&self, position: u64) -> Option<&Piece> {
        let index = self.pieces.partition_point(|piece| piece.end() <= position);
        self.pieces.get(index).filter(|piece| piece.position <= position)
    }
}
