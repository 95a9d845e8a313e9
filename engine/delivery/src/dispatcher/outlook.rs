//! What a track could deliver next, and what it has to read for that. It changes nothing.

use weirline_cursors::Suspicion;
use weirline_record::KeyHash;

use super::READ_AHEAD_BYTES;
use super::supply::Source;
use super::track::Track;

/// This part of the backlog may wait for its dead letters. Each range keeps a reason, which no quota counts.
const EXHAUSTED_SHARE: usize = 16;

pub(super) struct Outlook<'a> {
    pub track: &'a Track,
    pub ordered: bool,
    pub backlog_limit: usize,
}

impl Outlook<'_> {
    /// Whether retries or fresh events wait, and are at hand or about to be.
    pub fn is_pending(&self) -> bool {
        let waits = |source| self.waits(source);
        !self.track.paused
            && !self.track.supply.is_late()
            && (waits(Source::Retries) || waits(Source::Fresh) || self.track.is_unparking())
    }

    /// Whether there may be events that have not been looked at, and can be.
    pub fn has_fresh(&self) -> bool {
        self.may_advance() && self.track.end.is_none_or(|end| self.track.scanned() < end)
    }

    /// The suspect whose turn it is, and whether it is at hand.
    pub fn next_suspect(&self) -> Option<(Suspicion, bool)> {
        let (suspicion, position) = self.due_suspect().filter(|_| !self.track.paused)?;
        let is_at_hand = self.is_at_hand(Source::Suspects, position);
        (is_at_hand || !self.track.supply.is_late()).then_some((suspicion, is_at_hand))
    }

    /// Whether its next suspect needs a read that has not begun.
    pub fn wants_suspect(&self) -> bool {
        !self.track.supply[Source::Suspects].reading && matches!(self.next_suspect(), Some((_, false)))
    }

    /// Where a scan would deliver from. A source that has read nothing yet keeps its turn: otherwise a
    /// consumer that asks seldom would only ever get what is read first.
    pub fn next_source(&self) -> Option<Source> {
        if !self.track.paused && self.lost_parked().is_some() {
            return Some(Source::Parked);
        }
        let is_ready = |source| match source {
            Source::Fresh => self.may_advance() && self.is_at_hand(source, self.track.scanned()),
            _ => self.servable_retry().is_some(),
        };
        let has_put_back = self.put_back().is_some();
        let first = if has_put_back { Source::Retries } else { self.track.supply.turn };
        if self.track.paused || is_ready(first) {
            return Some(first).filter(|_| !self.track.paused);
        }
        let is_coming = (has_put_back || self.track.supply[first].window.bytes() == 0) && !self.track.supply.is_late();
        Some(first.rival()).filter(|&rival| is_ready(rival) && !(is_coming && self.waits(first)))
    }

    pub fn wanted_read(&self) -> Option<(Source, u64)> {
        let wanted = |source: Source| {
            let position = match source {
                _ if self.track.paused || self.track.supply[source].reading => return None,
                Source::Suspects => self.due_suspect()?.1,
                Source::Retries => self.next_retry()?,
                Source::Parked => self.track.parking.next_hungry(self.track.scanned())?.0,
                Source::Fresh => {
                    let from = self.track.read_ahead_from();
                    let room = self.track.supply[source].window.bytes() < READ_AHEAD_BYTES && self.may_advance();
                    return (room && self.track.end.is_none_or(|end| from < end)).then_some((source, from));
                }
            };
            (!self.is_at_hand(source, position)).then_some((source, position))
        };
        let first = self.put_back().map_or(self.track.supply.turn, |_| Source::Retries);
        [Source::Suspects, first, Source::Parked, first.rival()].into_iter().find_map(wanted)
    }

    /// Recovered failures and parked keys never stop the scan, which has to pass them before they can go on.
    pub fn may_advance(&self) -> bool {
        let parked = if self.track.parking.may_begin_at(self.track.scanned()) { self.track.parking.len() } else { 0 };
        let exhausted = self.track.spans.exhausted_ranges() * EXHAUSTED_SHARE;
        let backlog = self.track.spans.map().len().max(self.track.keys.len()).max(parked).max(exhausted);
        self.track.next < self.track.recovered_end || backlog < self.backlog_limit
    }

    pub fn waits(&self, source: Source) -> bool {
        if source == Source::Fresh { self.has_fresh() } else { self.next_retry().is_some() }
    }

    fn is_at_hand(&self, source: Source, position: u64) -> bool {
        self.track.supply[source].window.holds(position) || self.track.gone.contains(position)
    }

    /// In an ordered track nothing past `next` may go out: the keys before it are not known yet.
    fn first_due(&self, from: u64) -> Option<u64> {
        self.track.spans.first_due(from).filter(|&due| !self.ordered || due < self.track.next)
    }

    pub fn due_suspect(&self) -> Option<(Suspicion, u64)> {
        self.track.spans.first_suspect().filter(|&(_, due)| !self.ordered || due < self.track.next)
    }

    pub fn put_back(&self) -> Option<u64> {
        self.track.spans.first_put_back().filter(|&due| !self.ordered || due < self.track.next)
    }

    pub fn next_retry(&self) -> Option<u64> {
        let first = self.first_due(0)?;
        self.put_back().or_else(|| self.first_due(self.track.supply.retry_from)).or(Some(first))
    }

    /// A retry that needs no read: the next, or else one that can go while that is being read.
    pub fn servable_retry(&self) -> Option<u64> {
        let at_hand = |&due: &u64| self.is_at_hand(Source::Retries, due);
        let held = || self.first_due(self.track.supply[Source::Retries].window.range()?.start).filter(at_hand);
        Some(self.next_retry()?).filter(at_hand).or_else(|| held().filter(|_| self.put_back().is_none()))
    }

    /// The hungry key whose turn it is, if the log no longer has the place where its events begin.
    pub fn lost_parked(&self) -> Option<(u64, KeyHash)> {
        self.track.parking.next_hungry(self.track.scanned()).filter(|&(from, _)| self.track.gone.contains(from))
    }
}
