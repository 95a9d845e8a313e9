//! Turning a track's events into deliveries: what to read, and what to do with each event read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use weirline_cursors::{Lane, Mark, Suspicion};
use weirline_filter::EvaluationError;
use weirline_record::{EventRef, KeyHash, Offset};

use super::holders::Handout;
use super::order::Turn;
use super::spans::{History, Phase, Span};
use super::supply::Source;
use super::track::Track;
use super::window::{Page, Piece, Window};
use super::{Policy, READ_AHEAD_BYTES, Read};
use crate::{CursorRef, DeliveryRange, Gap, Run};

/// The most events judged between two looks at the limit on unsettled ranges.
const STRETCH_EVENTS: u64 = 4_096;
/// This part of the backlog may wait for its dead letters. Each range keeps a reason, which no quota counts.
const EXHAUSTED_SHARE: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Deliver { expiry_ms: Option<u64> },
    Block { expiry_ms: Option<u64> },
    Filtered,
    Parked,
    Expired,
}

/// Consecutive events with one verdict.
struct Stretch {
    verdict: Verdict,
    count: u32,
    bytes: usize,
}

impl Track {
    /// Whether retries or fresh events wait, and are at hand or about to be.
    pub fn is_pending(&self, ordered: bool, backlog_limit: usize) -> bool {
        let waits = |source| self.waits(source, ordered, backlog_limit);
        !self.paused && !self.supply.is_late && (waits(Source::Retries) || waits(Source::Fresh) || self.is_unparking())
    }

    /// Whether there may be events that have not been looked at, and can be.
    pub fn has_fresh(&self, backlog_limit: usize) -> bool {
        self.may_advance(backlog_limit) && self.end.is_none_or(|end| self.settled.first_absent(self.next) < end)
    }

    /// The suspect whose turn it is, and whether it is at hand.
    pub fn next_suspect(&self, ordered: bool) -> Option<(Suspicion, bool)> {
        let (suspicion, position) = self.due_suspect(ordered).filter(|_| !self.paused)?;
        let is_at_hand = self.is_at_hand(Source::Suspects, position);
        (is_at_hand || !self.supply.is_late).then_some((suspicion, is_at_hand))
    }

    /// Whether its next suspect needs a read that has not begun.
    pub fn wants_suspect(&self, ordered: bool) -> bool {
        !self.supply[Source::Suspects].reading && matches!(self.next_suspect(ordered), Some((_, false)))
    }

    /// Where [`Track::fill`] would deliver from. A source that has read nothing yet keeps its turn: otherwise a
    /// consumer that asks seldom would only ever get what is read first.
    pub fn next_source(&self, ordered: bool, backlog_limit: usize) -> Option<Source> {
        if !self.paused && self.lost_parked().is_some() {
            return Some(Source::Parked);
        }
        let is_ready = |source| match source {
            Source::Fresh => {
                self.may_advance(backlog_limit) && self.is_at_hand(source, self.settled.first_absent(self.next))
            }
            _ => self.servable_retry(ordered).is_some(),
        };
        let has_put_back = self.put_back(ordered).is_some();
        let first = if has_put_back { Source::Retries } else { self.supply.turn };
        if self.paused || is_ready(first) {
            return Some(first).filter(|_| !self.paused);
        }
        let is_coming = (has_put_back || self.supply[first].window.bytes() == 0) && !self.supply.is_late;
        Some(first.rival())
            .filter(|&rival| is_ready(rival) && !(is_coming && self.waits(first, ordered, backlog_limit)))
    }

    /// While retries and fresh events both wait, each gets half of the order, and they take turns to go first.
    pub fn fill(&mut self, turn: &mut Turn) {
        let (ordered, share) = (turn.policy.ordered, turn.room().div_ceil(2));
        while turn.room() > 0
            && let Some(source) = self.next_source(ordered, turn.backlog_limit)
        {
            if source == Source::Parked {
                self.report_lost_parked(turn);
                continue;
            }
            let is_contested = self.waits(source.rival(), ordered, turn.backlog_limit);
            let held_back = if is_contested { turn.slots.saturating_sub(share) } else { 0 };
            turn.slots -= held_back;
            while turn.room() > 0
                && if source == Source::Fresh { self.advance_some(turn) } else { self.retry_some(turn) }
                && (source != Source::Fresh || self.put_back(ordered).is_none())
            {}
            turn.slots += held_back;
            self.supply.turn = if is_contested { source.rival() } else { Source::default() };
        }
        if self.spans.map().is_empty() {
            self.supply[Source::Retries].window = Window::default();
            self.supply[Source::Suspects].window = Window::default();
        }
    }

    /// Adds suspects of one span, which must be at hand.
    pub fn fill_with_suspects(&mut self, turn: &mut Turn) {
        if let Some((_, position)) = self.due_suspect(turn.policy.ordered) {
            self.deliver_again(Source::Suspects, position, turn);
        }
    }

    pub fn wanted_read(&self, ordered: bool, backlog_limit: usize) -> Option<(Source, u64)> {
        let wanted = |source: Source| {
            let position = match source {
                _ if self.paused || self.supply[source].reading => return None,
                Source::Suspects => self.due_suspect(ordered)?.1,
                Source::Retries => self.next_retry(ordered)?,
                Source::Parked => self.parking.next_hungry(self.scanned())?.0,
                Source::Fresh => {
                    let from = self.read_ahead_from();
                    let room = self.supply[source].window.bytes() < READ_AHEAD_BYTES && self.may_advance(backlog_limit);
                    return (room && self.end.is_none_or(|end| from < end)).then_some((source, from));
                }
            };
            (!self.is_at_hand(source, position)).then_some((source, position))
        };
        let first = self.put_back(ordered).map_or(self.supply.turn, |_| Source::Retries);
        [Source::Suspects, first, Source::Parked, first.rival()].into_iter().find_map(wanted)
    }

    pub fn take_page(&mut self, read: &Read, page: Page, policy: &Policy, backlog_limit: usize) {
        let Read { source, from, .. } = *read;
        self.note_page(from, &page);
        (self.supply[source].reading, self.supply.is_late) = (false, false);
        if source == Source::Parked {
            self.unpark(&page.pieces, policy, backlog_limit);
        } else if source != Source::Fresh {
            self.supply[source].window = Window::default();
            self.supply[source].window.extend(page.pieces, from);
        } else if from <= self.read_ahead_from() {
            // Otherwise the window was dropped meanwhile, and this page no longer follows on from it.
            self.supply[source].window.extend(page.pieces, self.settled.first_absent(self.next));
        }
    }

    /// Learns where the lane ends, and what it has lost.
    pub fn note_page(&mut self, from: u64, page: &Page) {
        self.end = self.end.max(Some(page.end));
        self.gone.insert(0..page.start);
        let mut expected = from;
        for piece in &page.pieces {
            self.gone.insert(expected..piece.position);
            expected = expected.max(piece.end());
        }
        self.gone.insert(expected..page.searched);
    }

    fn read_ahead_from(&self) -> u64 {
        let mut from = self.supply[Source::Fresh].window.range().map_or(self.next, |held| held.end.max(self.next));
        loop {
            match self.gone.first_absent(self.settled.first_absent(from)) {
                further if further > from => from = further,
                _ => return from,
            }
        }
    }

    /// Recovered failures and parked keys never stop the scan, which has to pass them before they can go on.
    fn may_advance(&self, backlog_limit: usize) -> bool {
        let parked = if self.parking.may_begin_at(self.scanned()) { self.parking.len() } else { 0 };
        let exhausted = self.spans.exhausted_ranges() * EXHAUSTED_SHARE;
        let backlog = self.spans.map().len().max(self.keys.len()).max(parked).max(exhausted);
        self.next < self.recovered_end || backlog < backlog_limit
    }

    fn waits(&self, source: Source, ordered: bool, backlog_limit: usize) -> bool {
        if source == Source::Fresh { self.has_fresh(backlog_limit) } else { self.next_retry(ordered).is_some() }
    }

    fn is_at_hand(&self, source: Source, position: u64) -> bool {
        self.supply[source].window.holds(position) || self.gone.contains(position)
    }

    /// In an ordered track nothing past `next` may go out: the keys before it are not known yet.
    fn first_due(&self, from: u64, ordered: bool) -> Option<u64> {
        self.spans.first_due(from).filter(|&due| !ordered || due < self.next)
    }

    fn due_suspect(&self, ordered: bool) -> Option<(Suspicion, u64)> {
        self.spans.first_suspect().filter(|&(_, due)| !ordered || due < self.next)
    }

    fn put_back(&self, ordered: bool) -> Option<u64> {
        self.spans.first_put_back().filter(|&due| !ordered || due < self.next)
    }

    fn next_retry(&self, ordered: bool) -> Option<u64> {
        let first = self.first_due(0, ordered)?;
        self.put_back(ordered).or_else(|| self.first_due(self.supply.retry_from, ordered)).or(Some(first))
    }

    /// A retry that needs no read: the next, or else one that can go while that is being read.
    fn servable_retry(&self, ordered: bool) -> Option<u64> {
        let at_hand = |&due: &u64| self.is_at_hand(Source::Retries, due);
        let held = || self.first_due(self.supply[Source::Retries].window.range()?.start, ordered).filter(at_hand);
        Some(self.next_retry(ordered)?).filter(at_hand).or_else(|| held().filter(|_| self.put_back(ordered).is_none()))
    }

    fn retry_some(&mut self, turn: &mut Turn) -> bool {
        let Some(due) = self.servable_retry(turn.policy.ordered) else { return false };
        let ordered = turn.policy.ordered;
        let is_next = self.put_back(ordered).is_none() && self.next_retry(ordered) == Some(due);
        let reached = self.deliver_again(Source::Retries, due, turn);
        if is_next {
            self.supply.retry_from = reached;
        }
        true
    }

    /// Delivers from a due span that is at hand, and says where it stopped.
    fn deliver_again(&mut self, source: Source, due: u64, turn: &mut Turn) -> u64 {
        let (range, span) = self.spans.map().get(due).expect("a due position has its span");
        let (end, history) = (if turn.policy.ordered { range.end.min(self.next) } else { range.end }, span.history);
        if let Some(piece) = self.supply[source].window.from(due).filter(|_| !self.gone.contains(due)) {
            return self.judge(piece, end, Some(history), turn);
        }
        let lost = due..end.min(self.gone.first_absent(due));
        self.report_gap(lost.clone(), turn);
        lost.end
    }

    fn advance_some(&mut self, turn: &mut Turn) -> bool {
        self.move_to(self.next);
        if !self.may_advance(turn.backlog_limit) {
            return false;
        }
        let next = self.next;
        let recovered = self.spans.map().get(next).map(|(range, _)| range.end);
        let until = recovered.unwrap_or_else(|| {
            let settled = self.settled.within(next..u64::MAX).next().map(|(range, ())| range.start);
            let failed = self.spans.map().within(next..u64::MAX).next().map(|(range, _)| range.start);
            settled.into_iter().chain(failed).min().unwrap_or(u64::MAX)
        });
        let reached = if self.gone.contains(next) {
            let end = until.min(self.gone.first_absent(next));
            if recovered.is_none() {
                self.report_gap(next..end, turn);
            }
            end
        } else if let Some(piece) = self.supply[Source::Fresh].window.from(next) {
            if recovered.is_some() {
                self.queue_keys(&piece, until, turn)
            } else {
                self.judge(piece, until, None, turn)
            }
        } else {
            return false;
        };
        self.move_to(reached);
        true
    }

    fn move_to(&mut self, position: u64) {
        self.next = self.settled.first_absent(position);
        self.supply[Source::Fresh].window.drop_before(self.next);
    }

    /// Passes over events that failed in an earlier epoch, whose keys must wait for them.
    fn queue_keys(&mut self, piece: &Piece, until: u64, turn: &Turn) -> u64 {
        let end = until.min(piece.end());
        for (event, position) in piece.events.iter().zip(piece.position..end).filter(|_| turn.policy.ordered) {
            if let Some(key) = event.partition_key() {
                self.keys.push(position, KeyHash::of(key));
            }
        }
        end
    }

    /// Moves parked events of `pieces` to their queues, for every key that has room and none parked before them.
    fn unpark(&mut self, pieces: &[Piece], policy: &Policy, backlog_limit: usize) {
        self.move_to(self.next);
        let Some(start) = pieces.first().map(|piece| piece.position) else { return };
        // For each key that was met, the first event that it had no room for.
        let (mut end, mut met) = (start, BTreeMap::new());
        for piece in pieces {
            if piece.position != end {
                break;
            }
            end = piece.end().min(self.next).max(end);
            let is_too_early = piece.stored_ms.is_some_and(|stored_ms| stored_ms < self.not_before_ms);
            for (event, position) in piece.events.iter().zip(piece.position..end) {
                let is_next = |key: &_| self.parking.start_of(*key).is_some_and(|it| (start..=position).contains(&it));
                let Some(key) = event.partition_key().map(KeyHash::of).filter(is_next) else { continue };
                let refused = met.entry(key).or_insert(None);
                if refused.is_some() || !self.keys.has_room(key, backlog_limit) {
                    refused.get_or_insert(position);
                } else if !is_too_early {
                    self.parking.unpark(key);
                    if policy.matches(event).unwrap_or_else(|error| self.note_filter_error(&error)) {
                        self.keys.push(position, key);
                        self.parking.reopen(position);
                    }
                }
            }
        }
        for key in self.parking.end_turn(start..end) {
            met.entry(key).or_insert(None);
        }
        for (key, refused) in met {
            let judged = self.parking.start_of(key).unwrap_or(end)..refused.unwrap_or(end);
            self.unwritten.marks.mark_key(key, judged, Mark::Judged(policy.editions));
            self.unwritten.dropped += self.parking.advance(key, refused.unwrap_or(end));
            self.parking.set_hungry(key, self.keys.is_low(key, backlog_limit));
        }
        self.unwritten.urgent |= self.parking.has_unwritten();
    }

    /// Returns the verdict that an error stands for.
    fn note_filter_error(&mut self, error: &EvaluationError) -> bool {
        self.unwritten.filter_errors.count += 1;
        self.unwritten.filter_errors.last = Some(error.to_string().into());
        false
    }

    /// The hungry key whose turn it is, if the log no longer has the place where its events begin.
    fn lost_parked(&self) -> Option<(u64, KeyHash)> {
        self.parking.next_hungry(self.scanned()).filter(|&(from, _)| self.gone.contains(from))
    }

    /// Which offsets the key had is lost with the events, so the gap is all of their stretch.
    fn report_lost_parked(&mut self, turn: &mut Turn) {
        let Some((from, key)) = self.lost_parked() else { return };
        let (stretches, dropped) = self.parking.lose(key, self.gone.first_absent(from).min(self.scanned()));
        stretches.into_iter().for_each(|stretch| self.tell_gap(stretch, turn));
        self.unwritten.dropped += dropped;
        self.unwritten.urgent = true;
    }

    /// Decides on the events of `piece` below `until`, as far as the order has room, and says where it stopped.
    /// `history` is `None` for events not seen before.
    fn judge(&mut self, mut piece: Piece, until: u64, history: Option<History>, turn: &mut Turn) -> u64 {
        if history.is_none() && piece.stored_ms.is_some_and(|stored_ms| stored_ms < self.not_before_ms) {
            let end = until.min(piece.end());
            self.unwritten.marks.mark(piece.position..end, Mark::Skipped);
            self.skip(piece.position..end, turn.now);
            return end;
        }
        let (mut stretches, mut error) = (Vec::<Stretch>::new(), None);
        let positions = piece.position..until.min(piece.position + STRETCH_EVENTS);
        for (event, position) in piece.events.iter().zip(positions) {
            let bytes = event.encoded().len();
            if !turn.fits(bytes) {
                break;
            }
            let verdict = self.verdict(event, position, history, turn).unwrap_or_else(|raised| {
                self.unwritten.filter_errors.count += 1;
                error = Some(raised);
                Verdict::Filtered
            });
            if let Verdict::Deliver { .. } = verdict {
                turn.spend(bytes);
            }
            match stretches.last_mut().filter(|last| last.verdict == verdict) {
                Some(last) => (last.count, last.bytes) = (last.count + 1, last.bytes + bytes),
                None => stretches.push(Stretch { verdict, count: 1, bytes }),
            }
        }
        if let Some(error) = error {
            self.unwritten.filter_errors.last = Some(error.to_string().into());
        }
        if history.is_none() {
            let end = piece.position + stretches.iter().map(|stretch| u64::from(stretch.count)).sum::<u64>();
            self.unwritten.marks.mark(piece.position..end, Mark::Judged(turn.policy.editions));
        }
        for Stretch { verdict, count, bytes } in stretches {
            self.carry_out(verdict, piece.split_to(count, bytes), history.unwrap_or_default(), turn);
        }
        piece.position
    }

    /// A replay is of an event that matched once and was asked for by name, so it is neither filtered nor expires.
    fn verdict(
        &mut self,
        event: EventRef<'_>,
        position: u64,
        history: Option<History>,
        turn: &Turn,
    ) -> Result<Verdict, EvaluationError> {
        let (is_fresh, is_replay) = (history.is_none(), self.lane == Lane::Replay);
        let has_keys = is_fresh && (turn.policy.ordered || !self.parking.is_empty());
        let key = has_keys.then(|| event.partition_key().map(KeyHash::of)).flatten();
        // Also when `ordered` has been switched off: every event of a parked key's stretch must be parked.
        if let Some(key) = key.filter(|&key| self.parking.start_of(key).is_some_and(|from| from <= position)) {
            self.parking.park(key, position);
            return Ok(Verdict::Parked);
        }
        if is_fresh && !is_replay && !turn.policy.matches(event)? {
            return Ok(Verdict::Filtered);
        }
        let expiry_ms = event.expiry_ms().filter(|_| !is_replay);
        if expiry_ms.is_some_and(|expiry_ms| expiry_ms <= turn.now.wall_ms) {
            return Ok(Verdict::Expired);
        }
        if turn.policy.ordered {
            if let Some(key) = key {
                if !is_replay && self.parking.may_begin_at(position) && !self.keys.has_room(key, turn.backlog_limit) {
                    self.parking.park(key, position);
                    return Ok(Verdict::Parked);
                }
                self.keys.push(position, key);
            }
            if self.is_blocked(position, history.unwrap_or_default(), turn) {
                return Ok(Verdict::Block { expiry_ms });
            }
        }
        Ok(Verdict::Deliver { expiry_ms })
    }

    fn is_blocked(&self, position: u64, history: History, turn: &Turn) -> bool {
        let is_held =
            |sibling: &Track| self.keys.key_at(position).is_some_and(|key| sibling.holds_key(key, !history.is_empty()));
        self.keys.is_blocked(position) || turn.sibling.is_some_and(is_held)
    }

    fn carry_out(&mut self, verdict: Verdict, piece: Piece, history: History, turn: &mut Turn) {
        let (range, now) = (piece.position..piece.end(), turn.now);
        let expires =
            |expiry_ms: Option<u64>| expiry_ms.map(|at| now.monotonic + Duration::from_millis(at - now.wall_ms));
        match verdict {
            Verdict::Filtered | Verdict::Parked => self.skip(range, now),
            Verdict::Expired => self.expire(range),
            Verdict::Block { expiry_ms } => {
                // What blocked it may have expired since the verdict, in an earlier stretch of the same piece.
                for position in range {
                    let phase = if self.is_blocked(position, history, turn) { Phase::Blocked } else { Phase::Due };
                    self.spans.set(position..position + 1, Span { history, phase, expires: expires(expiry_ms) });
                }
            }
            Verdict::Deliver { expiry_ms } => {
                let sequence = turn.holder.hand(self.id(), range.clone(), now.monotonic);
                let handout = Handout { consumer: turn.order.consumer, sequence };
                let phase = Phase::Open { handout, deadline: now.monotonic + turn.policy.ack_timeout };
                self.spans.set(range, Span { history, phase, expires: expires(expiry_ms) });
                let cursor = CursorRef {
                    subscription: self.cursor.key.subscription,
                    subscriber: self.cursor.key.subscriber,
                    partition: self.cursor.partition,
                    epoch: self.epoch,
                };
                let replay = if self.lane == Lane::Replay { piece.position } else { 0 };
                let (offset, count) = (piece.offset, piece.events.count());
                let range = DeliveryRange {
                    cursor,
                    replay,
                    offset,
                    count,
                    attempt: history.failures + 1,
                    round: history.round,
                };
                turn.order.deliveries.runs.push(Run { range, events: piece.events, stored_ms: piece.stored_ms });
            }
        }
    }

    /// Lost events are settled only here, as a consumer is told of them.
    fn report_gap(&mut self, range: Range<u64>, turn: &mut Turn) {
        self.unwritten.dropped += range.end - range.start;
        self.retire(range.clone());
        if self.lane == Lane::Log {
            self.tell_gap(range, turn);
        }
    }

    fn tell_gap(&self, range: Range<u64>, turn: &mut Turn) {
        let gap = Gap { partition: self.cursor.partition, from: Offset(range.start), to: Offset(range.end) };
        let gaps = &mut turn.order.deliveries.gaps;
        match gaps.last_mut().filter(|last| (last.partition, last.to) == (gap.partition, gap.from)) {
            Some(last) => last.to = gap.to,
            None => gaps.push(gap),
        }
    }
}
