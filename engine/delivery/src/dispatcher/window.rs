//! Events that were read and have yet to go out: the only payloads that a dispatcher holds.

use std::collections::VecDeque;
use std::ops::Range;

use weirline_record::{Events, Offset};

/// Events at consecutive positions of a lane.
#[derive(Clone, Debug)]
pub struct Piece {
    pub position: u64,
    /// Of the first event in its own partition. It differs from `position` only for a replay.
    pub offset: Offset,
    pub events: Events,
    /// When they were appended. A replay has no such time.
    pub stored_ms: Option<u64>,
}

impl Piece {
    pub fn end(&self) -> u64 {
        self.position + u64::from(self.events.count())
    }

    /// Drops the events before `position`.
    pub fn skip_to(&mut self, position: u64) {
        let count = position.saturating_sub(self.position).min(self.events.count().into());
        let skipped = self.events.split_to(count as u32);
        self.position += u64::from(skipped.count());
        self.offset = self.offset + u64::from(skipped.count());
    }

    /// Removes and returns the first `count` events, whose length is known to be `bytes`.
    pub(super) fn split_to(&mut self, count: u32, bytes: usize) -> Piece {
        let (all, rest) = (self.events.bytes(), self.events.count() - count);
        let front = Piece { events: Events::trusted(all.slice(..bytes), count), ..*self };
        *self = Piece {
            position: front.end(),
            offset: front.offset + u64::from(count),
            events: Events::trusted(all.slice(bytes..), rest),
            stored_ms: front.stored_ms,
        };
        front
    }
}

/// What a read found. A position that it steps over no longer exists.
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
}

#[derive(Default)]
pub(super) struct Window {
    pieces: VecDeque<Piece>,
    bytes: usize,
}

impl Window {
    pub fn bytes(&self) -> usize {
        self.bytes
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
                self.bytes += piece.events.bytes().len();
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
            self.bytes -= front.events.bytes().len();
            front.skip_to(position);
            self.bytes += front.events.bytes().len();
            if front.events.is_empty() {
                self.pieces.pop_front();
            }
        }
    }

    fn find(&self, position: u64) -> Option<&Piece> {
        let index = self.pieces.partition_point(|piece| piece.end() <= position);
        self.pieces.get(index).filter(|piece| piece.position <= position)
    }
}
