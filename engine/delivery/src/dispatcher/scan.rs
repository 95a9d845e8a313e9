//! Turning a track's events into deliveries: what to do with each event that has been read.

use std::ops::Range;
use std::time::Duration;

use weirline_cursors::{Lane, Mark};
use weirline_filter::EvaluationError;
use weirline_record::{Attributes, BlockError, Compression, KeyHash, Offset};

use super::holders::Handout;
use super::order::Turn;
use super::outlook::Outlook;
use super::spans::{History, Phase, Span};
use super::supply::Source;
use super::track::Track;
use super::window::{Piece, Window};
use crate::{CursorRef, DeliveryRange, Gap, Run};

/// The most events judged between two looks at the limit on unsettled ranges.
const STRETCH_EVENTS: u64 = 4_096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Deliver { expiry_ms: Option<u64> },
    Block { expiry_ms: Option<u64> },
    Filtered,
    Parked,
    Expired,
    Unreadable(BlockError),
}

/// Consecutive events with one verdict.
struct Stretch {
    verdict: Verdict,
    count: u32,
}

impl Stretch {
    fn goes_out(&self) -> bool {
        matches!(self.verdict, Verdict::Deliver { .. })
    }
}

/// A track, while it has its turn at an order.
pub(super) struct Scan<'a> {
    pub track: &'a mut Track,
    pub turn: Turn<'a>,
}

impl Scan<'_> {
    fn outlook(&self) -> Outlook<'_> {
        Outlook { track: self.track, ordered: self.turn.policy.ordered, backlog_limit: self.turn.backlog_limit }
    }

    /// While retries and fresh events both wait, each gets half of the order, and they take turns to go first.
    pub fn fill(&mut self) {
        let share = self.turn.room().div_ceil(2);
        while self.turn.room() > 0
            && let Some(source) = self.outlook().next_source()
        {
            if source == Source::Parked {
                self.report_lost_parked();
                continue;
            }
            let is_contested = self.outlook().waits(source.rival());
            let held_back = if is_contested { self.turn.slots.saturating_sub(share) } else { 0 };
            self.turn.slots -= held_back;
            while self.turn.room() > 0
                && if source == Source::Fresh { self.advance_some() } else { self.retry_some() }
                && (source != Source::Fresh || self.outlook().put_back().is_none())
            {}
            self.turn.slots += held_back;
            self.track.supply.turn = if is_contested { source.rival() } else { Source::default() };
        }
        if self.track.spans.map().is_empty() {
            self.track.supply[Source::Retries].window = Window::default();
            self.track.supply[Source::Suspects].window = Window::default();
        }
    }

    /// Adds suspects of one span, which must be at hand.
    pub fn fill_with_suspects(&mut self) {
        if let Some((_, position)) = self.outlook().due_suspect() {
            self.deliver_again(Source::Suspects, position);
        }
    }

    fn retry_some(&mut self) -> bool {
        let Some(due) = self.outlook().servable_retry() else { return false };
        let is_next = self.outlook().put_back().is_none() && self.outlook().next_retry() == Some(due);
        let reached = self.deliver_again(Source::Retries, due);
        if is_next {
            self.track.supply.retry_from = reached;
        }
        true
    }

    /// Delivers from a due span that is at hand, and says where it stopped.
    fn deliver_again(&mut self, source: Source, due: u64) -> u64 {
        let (range, span) = self.track.spans.map().get(due).expect("a due position has its span");
        let (end, history) =
            (if self.turn.policy.ordered { range.end.min(self.track.next) } else { range.end }, span.history);
        if let Some(piece) = self.track.supply[source].window.from(due).filter(|_| !self.track.gone.contains(due)) {
            return self.judge(source, piece, end, Some(history));
        }
        let lost = due..end.min(self.track.gone.first_absent(due));
        self.report_gap(lost.clone());
        lost.end
    }

    fn advance_some(&mut self) -> bool {
        self.track.move_to(self.track.next);
        if !self.outlook().may_advance() {
            return false;
        }
        let next = self.track.next;
        let recovered = self.track.spans.map().get(next).map(|(range, _)| range.end);
        let until = recovered.unwrap_or_else(|| {
            let settled = self.track.settled.within(next..u64::MAX).next().map(|(range, ())| range.start);
            let failed = self.track.spans.map().within(next..u64::MAX).next().map(|(range, _)| range.start);
            settled.into_iter().chain(failed).min().unwrap_or(u64::MAX)
        });
        let reached = if self.track.gone.contains(next) {
            let end = until.min(self.track.gone.first_absent(next));
            if recovered.is_none() {
                self.report_gap(next..end);
            }
            end
        } else if let Some(piece) = self.track.supply[Source::Fresh].window.from(next) {
            if recovered.is_some() {
                self.queue_keys(&piece, until)
            } else {
                self.judge(Source::Fresh, piece, until, None)
            }
        } else {
            return false;
        };
        self.track.move_to(reached);
        true
    }

    /// Passes over events that failed in an earlier epoch, whose keys must wait for them.
    fn queue_keys(&mut self, piece: &Piece, until: u64) -> u64 {
        let end = until.min(piece.end());
        for (event, position) in piece.events.iter().zip(piece.position..end).filter(|_| self.turn.policy.ordered) {
            if let Some(key) = event.partition_key() {
                self.track.keys.push(position, KeyHash::of(key));
            }
        }
        end
    }

    /// Which offsets the key had is lost with the events, so the gap is all of their stretch.
    fn report_lost_parked(&mut self) {
        let Some((from, key)) = self.outlook().lost_parked() else { return };
        let (stretches, dropped) =
            self.track.parking.lose(key, self.track.gone.first_absent(from).min(self.track.scanned()));
        stretches.into_iter().for_each(|stretch| self.tell_gap(stretch));
        self.track.unwritten.dropped += dropped;
        self.track.unwritten.urgent = true;
    }

    /// Decides on the events of `piece` below `until`, as far as the order has room, and says where it stopped.
    /// `history` is `None` for events not seen before.
    fn judge(&mut self, source: Source, mut piece: Piece, until: u64, history: Option<History>) -> u64 {
        if history.is_none() && piece.stored_ms.is_some_and(|stored_ms| stored_ms < self.track.not_before_ms) {
            let end = until.min(piece.end());
            self.track.unwritten.marks.mark(piece.position..end, Mark::Skipped);
            self.track.skip(piece.position..end, self.turn.now);
            return end;
        }
        let room = self.turn.note_room();
        let is_unconditional = history.is_none() && piece.end() <= until && self.needs_no_look(&piece);
        let mut stretches = if is_unconditional && self.turn.fits_all(&piece.events) {
            self.turn.spend(piece.events.count(), piece.events.size());
            vec![Stretch { verdict: Verdict::Deliver { expiry_ms: None }, count: piece.events.count() }]
        } else if is_unconditional && self.turn.ends_before(&piece.events) {
            return piece.position;
        } else {
            self.look_at_each(&piece, until, history)
        };
        if history.is_none() {
            let end = piece.position + stretches.iter().map(|stretch| u64::from(stretch.count)).sum::<u64>();
            self.track.unwritten.marks.mark(piece.position..end, Mark::Judged(self.turn.policy.editions));
        }
        // A block that comes again is opened here too: its consumer may have failed to open it.
        let is_whole = |stretch: &Stretch| stretch.count == piece.events.count() && piece.events.whole().is_some();
        let takes_block = self.turn.order.takes_blocks && history.is_none() && self.track.lane == Lane::Log;
        let stays_closed = |stretch| takes_block && is_whole(stretch);
        if stretches.iter().any(|stretch| stretch.goes_out() && !stays_closed(stretch)) {
            match self.track.supply[source].window.open(&piece.events) {
                Ok(events) => piece.events = events.into(),
                Err(cause) => {
                    self.turn.restore(room);
                    stretches
                        .iter_mut()
                        .filter(|it| it.goes_out())
                        .for_each(|it| it.verdict = Verdict::Unreadable(cause));
                }
            }
        }
        for Stretch { verdict, count } in stretches {
            self.carry_out(verdict, piece.split_to(count), history.unwrap_or_default());
        }
        piece.position
    }

    /// Whether fresh events go out whatever their attributes are.
    fn needs_no_look(&self, piece: &Piece) -> bool {
        let policy = self.turn.policy;
        !(policy.has_filters() || policy.ordered || piece.events.may_have("expirytime"))
            && self.track.parking.is_empty()
            && self.track.ranges.is_empty()
    }

    fn look_at_each(&mut self, piece: &Piece, until: u64, history: Option<History>) -> Vec<Stretch> {
        let (mut stretches, mut error) = (Vec::<Stretch>::new(), None);
        let positions = piece.position..until.min(piece.position + STRETCH_EVENTS);
        for (event, position) in piece.events.iter().zip(positions) {
            let bytes = event.size();
            if !self.turn.fits(bytes) {
                break;
            }
            let verdict = self.verdict(event, position, history).unwrap_or_else(|raised| {
                self.track.unwritten.filter_errors.count += 1;
                error = Some(raised);
                Verdict::Filtered
            });
            if let Verdict::Deliver { .. } = verdict {
                self.turn.spend(1, bytes);
            }
            match stretches.last_mut().filter(|last| last.verdict == verdict) {
                Some(last) => last.count += 1,
                None => stretches.push(Stretch { verdict, count: 1 }),
            }
        }
        if let Some(error) = error {
            self.track.unwritten.filter_errors.last = Some(error.to_string().into());
        }
        stretches
    }

    /// A replayed dead letter matched once and was asked for by name, so it is neither filtered nor expires.
    fn verdict(
        &mut self,
        event: Attributes<'_>,
        position: u64,
        history: Option<History>,
    ) -> Result<Verdict, EvaluationError> {
        let (is_fresh, is_replay) = (history.is_none(), self.track.lane == Lane::Replay);
        let has_keys = is_fresh && (self.turn.policy.ordered || !self.track.parking.is_empty());
        let key = has_keys.then(|| event.partition_key().map(KeyHash::of)).flatten();
        // Also when `ordered` has been switched off: every event of a parked key's stretch must be parked.
        if let Some(key) = key.filter(|&key| self.track.parking.start_of(key).is_some_and(|from| from <= position)) {
            self.track.parking.park(key, position);
            return Ok(Verdict::Parked);
        }
        let range = self.track.ranges.get(position).map(|(_, &id)| id);
        let is_letter = is_replay && range.is_none();
        if let Some(id) = range.filter(|_| is_fresh)
            && !self.turn.policy.replay_wants(id, event)?
        {
            return Ok(Verdict::Filtered);
        }
        if is_fresh && !is_letter && !self.turn.policy.matches(event)? {
            return Ok(Verdict::Filtered);
        }
        let expiry_ms = event.expiry_ms().filter(|_| !is_letter);
        if expiry_ms.is_some_and(|expiry_ms| expiry_ms <= self.turn.now.wall_ms) {
            return Ok(Verdict::Expired);
        }
        if self.turn.policy.ordered {
            if let Some(key) = key {
                if !is_replay
                    && self.track.parking.may_begin_at(position)
                    && !self.track.keys.has_room(key, self.turn.backlog_limit)
                {
                    self.track.parking.park(key, position);
                    return Ok(Verdict::Parked);
                }
                self.track.keys.push(position, key);
            }
            if self.is_blocked(position, history.unwrap_or_default()) {
                return Ok(Verdict::Block { expiry_ms });
            }
        }
        Ok(Verdict::Deliver { expiry_ms })
    }

    fn is_blocked(&self, position: u64, history: History) -> bool {
        let is_held = |sibling: &Track| {
            self.track.keys.key_at(position).is_some_and(|key| sibling.holds_key(key, !history.is_empty()))
        };
        self.track.keys.is_blocked(position) || self.turn.sibling.is_some_and(is_held)
    }

    fn carry_out(&mut self, verdict: Verdict, piece: Piece, history: History) {
        let (range, now) = (piece.position..piece.end(), self.turn.now);
        let expires =
            |expiry_ms: Option<u64>| expiry_ms.map(|at| now.monotonic + Duration::from_millis(at - now.wall_ms));
        match verdict {
            Verdict::Filtered | Verdict::Parked => self.track.skip(range, now),
            Verdict::Expired => self.track.expire(range),
            Verdict::Unreadable(cause) => {
                let phase = Phase::Exhausted(cause.to_string().into());
                self.track.spans.set(range.clone(), Span { history: history.after(true, None), phase, expires: None });
                self.track.confirm(range);
            }
            Verdict::Block { expiry_ms } => {
                // What blocked it may have expired since the verdict, in an earlier stretch of the same piece.
                for position in range {
                    let phase = if self.is_blocked(position, history) { Phase::Blocked } else { Phase::Due };
                    self.track.spans.set(position..position + 1, Span { history, phase, expires: expires(expiry_ms) });
                }
            }
            Verdict::Deliver { expiry_ms } => {
                let sequence = self.turn.holder.hand(self.track.id(), range.clone(), now.monotonic);
                let handout = Handout { consumer: self.turn.order.consumer, sequence };
                let phase = Phase::Open { handout, deadline: now.monotonic + self.turn.policy.ack_timeout };
                self.track.spans.set(range, Span { history, phase, expires: expires(expiry_ms) });
                let cursor = CursorRef {
                    subscription: self.track.cursor.key.subscription,
                    subscriber: self.track.cursor.key.subscriber,
                    partition: self.track.cursor.partition,
                    epoch: self.track.epoch,
                };
                let replay = if self.track.lane == Lane::Replay { piece.position } else { 0 };
                let (offset, count) = (piece.offset, piece.events.count());
                let range = DeliveryRange {
                    cursor,
                    replay,
                    offset,
                    count,
                    attempt: history.failures + 1,
                    round: history.round,
                };
                // A few events must not keep all that their block opened to alive: the order has paid only for them.
                let is_part = piece.events.compression() != Compression::None && piece.events.whole().is_none();
                let copy = is_part.then(|| piece.events.open().ok()).flatten().map(|events| events.flattened().into());
                let mut rest = Run { range, events: copy.unwrap_or(piece.events), stored_ms: piece.stored_ms };
                // A range names one generation, so each replayed event is a run of its own.
                while replay > 0 && rest.range.count > 1 {
                    let first =
                        Run { range: rest.range.at(0), events: rest.events.split_to(1), stored_ms: rest.stored_ms };
                    self.turn.order.deliveries.runs.push(first);
                    let DeliveryRange { replay, offset, count, .. } = rest.range;
                    rest.range =
                        DeliveryRange { replay: replay + 1, offset: offset + 1, count: count - 1, ..rest.range };
                }
                self.turn.order.deliveries.runs.push(rest);
            }
        }
    }

    /// Lost events are settled only here, as a consumer is told of them.
    fn report_gap(&mut self, range: Range<u64>) {
        self.track.unwritten.dropped += range.end - range.start;
        self.track.retire(range.clone());
        if self.track.lane == Lane::Log {
            self.tell_gap(range);
        }
    }

    fn tell_gap(&mut self, range: Range<u64>) {
        let gap = Gap { partition: self.track.cursor.partition, from: Offset(range.start), to: Offset(range.end) };
        let gaps = &mut self.turn.order.deliveries.gaps;
        match gaps.last_mut().filter(|last| (last.partition, last.to) == (gap.partition, gap.from)) {
            Some(last) => last.to = gap.to,
            None => gaps.push(gap),
        }
    }
}
