//! One partition's batches, from the open one to the oldest unanswered. No I/O, and the time is passed in.
//!
//! Batches are sent, resent and completed in order. A batch that may already be stored keeps its producer id and
//! sequence for as long as it is retried, which is what makes a retry harmless.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weirline_record::{
    Batch, BatchBuilder, Compressor, EventRef, PartitionId, ProducerId, first_sequence, suggested_start,
};
use weirline_wire::{Code, Failure, Placement, REPEAT_WINDOW_BATCHES};

use super::moved::Unsent;
use super::receipt::{Outcome, Receipt, Rest, Verdict};
use super::{Due, Random, WallClock};
use crate::{Error, PublishError};

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const LONGEST_BACKOFF: Duration = Duration::from_millis(160);
/// Each event that is taken out of a batch costs a resend. A batch with more bad ones than this is rejected whole.
const MOST_TAKEN_OUT: usize = 32;

/// What the partitions of one producer share.
pub(super) struct Common {
    /// Event bytes accepted and not yet completed.
    pub buffered_bytes: usize,
    /// The first failure since the last flush.
    pub first_failure: Option<PublishError>,
    /// An answer suggested that the partition has moved.
    pub route_stale: bool,
    pub random: Random,
    pub wall_ms: WallClock,
    pub compressor: Compressor,
}

impl Common {
    fn fresh_producer(&mut self) -> ProducerId {
        ProducerId((self.random)().max(1))
    }
}

struct Open {
    builder: BatchBuilder,
    event_bytes: usize,
    outcome: Arc<Outcome>,
    since: Instant,
}

struct Sealed {
    batch: Batch,
    event_bytes: usize,
    outcome: Arc<Outcome>,
    since: Instant,
    request: u64,
    answer: Option<Result<Placement, Failure>>,
    /// An earlier attempt may have been stored.
    maybe_stored: bool,
    /// As in [`Verdict`].
    taken_out: Vec<(u32, PublishError)>,
}

impl Sealed {
    fn resolve(self, rest: Result<Placement, PublishError>) {
        self.outcome.resolve(Verdict { refused: self.taken_out, rest: rest.map_or_else(Rest::Failed, Rest::Stored) });
    }

    /// Takes out the one event that `failure` is about, so that its neighbours do not share its fate. The batch keeps
    /// its sequence, which a refusal does not use up. Says whether it did.
    fn take_out(&mut self, failure: &Failure, limit_bytes: usize, common: &mut Common) -> bool {
        let can_spare = !self.maybe_stored && self.batch.count() > 1 && self.taken_out.len() < MOST_TAKEN_OUT;
        let Some(index) = refused_event(failure).filter(|&index| can_spare && index < self.batch.count()) else {
            return false;
        };
        let Ok(others) = BatchBuilder::retain(&self.batch, |at| at != index) else { return false };
        self.batch = within(others, limit_bytes);
        let error = PublishError::Rejected(Error::Server(failure.clone()));
        common.first_failure.get_or_insert_with(|| error.clone());
        self.taken_out.push((index, error));
        true
    }
}

/// Events that share nothing take a few bytes more in a block than by themselves, which a limit may not have.
fn within(batch: Batch, limit_bytes: usize) -> Batch {
    if batch.bytes().len() > limit_bytes { batch.to_version_1().unwrap_or(batch) } else { batch }
}

/// The index of the event that a refusal names.
fn refused_event(failure: &Failure) -> Option<u32> {
    failure.detail.strip_prefix("event ")?.split_once(": ")?.0.parse().ok()
}

pub(super) struct Partition {
    id: PartitionId,
    producer: ProducerId,
    next_sequence: u64,
    /// The sequence starts with the first event, since a start that has grown old is refused.
    has_begun: bool,
    open: Option<Open>,
    sealed: VecDeque<Sealed>,
    /// How many of `sealed`, from the front, were sent in the current round.
    sent: usize,
    /// How many of those were refused. A refusal ends the round: nothing is sent until all are answered.
    refused: usize,
    /// The size of the last batch, as the best guess for the next.
    capacity_hint: usize,
    /// The server's, for a batch.
    pub limit_bytes: usize,
    backoff: Duration,
    not_before: Option<Instant>,
    last_refusal: Option<Failure>,
    /// Its events are about to be shared out anew, so it sends only what may be stored already.
    pub is_winding_up: bool,
}

impl Partition {
    pub fn new(id: PartitionId, common: &mut Common) -> Partition {
        Partition {
            id,
            producer: common.fresh_producer(),
            next_sequence: 0,
            has_begun: false,
            open: None,
            sealed: VecDeque::new(),
            sent: 0,
            refused: 0,
            capacity_hint: 0,
            limit_bytes: usize::MAX,
            backoff: FIRST_BACKOFF,
            not_before: None,
            last_refusal: None,
            is_winding_up: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_none() && self.sealed.is_empty()
    }

    /// The event bytes in the open batch; 0 if there is none.
    pub fn open_bytes(&self) -> usize {
        self.open.as_ref().map_or(0, |open| open.event_bytes)
    }

    /// Adds an event, and gives its batch's outcome and its index there. `now` is called only when this opens a batch.
    #[inline]
    pub fn push(
        &mut self,
        event: EventRef<'_>,
        now: impl FnOnce() -> Instant,
        common: &mut Common,
    ) -> (&Arc<Outcome>, u32) {
        if !self.has_begun {
            (self.next_sequence, self.has_begun) = (first_sequence((common.wall_ms)()), true);
        }
        let open = self.open.get_or_insert_with(|| Open {
            builder: BatchBuilder::with_capacity(self.capacity_hint.max(event.size())).compressed(&common.compressor),
            event_bytes: 0,
            outcome: Arc::default(),
            since: now(),
        });
        open.builder.push(event);
        open.event_bytes += event.size();
        common.buffered_bytes += event.size();
        (&open.outcome, open.builder.count() - 1)
    }

    pub fn seal(&mut self) {
        let Some(Open { builder, event_bytes, outcome, since }) = self.open.take() else { return };
        self.capacity_hint = builder.len() + builder.len() / 8;
        let batch = within(builder.finish(self.producer, self.next_sequence), self.limit_bytes);
        self.next_sequence += 1;
        self.sealed.push_back(Sealed {
            batch,
            event_bytes,
            outcome,
            since,
            request: 0,
            answer: None,
            maybe_stored: false,
            taken_out: Vec::new(),
        });
    }

    /// A receipt that resolves after every sealed batch.
    pub fn last_receipt(&self) -> Option<Receipt> {
        self.sealed.back().map(|sealed| Receipt::new(&sealed.outcome, self.id, 0))
    }

    /// An open batch lingers only behind one in flight, so an idle producer adds no delay.
    pub fn due(&self, now: Instant, linger: Duration) -> Due {
        // After a refusal one batch tries first, so that a node in trouble is not sent the whole window each time.
        let most_in_flight = if self.last_refusal.is_some() { 1 } else { REPEAT_WINDOW_BATCHES };
        if self.refused > 0 || self.sent >= most_in_flight || (self.is_winding_up && !self.has_doubt_from(self.sent)) {
            return Due::Never;
        }
        let ready_at = match &self.open {
            _ if self.sent < self.sealed.len() => now,
            Some(_) if self.sent == 0 => now,
            Some(open) => open.since + linger,
            None => return Due::Never,
        };
        let at = self.not_before.map_or(ready_at, |pause| pause.max(ready_at));
        if at <= now { Due::Now } else { Due::At(at) }
    }

    fn has_doubt_from(&self, first: usize) -> bool {
        self.sealed.iter().skip(first).any(|sealed| sealed.maybe_stored)
    }

    /// Whether none of its batches is stored or on its way.
    pub fn is_wound_up(&self) -> bool {
        self.sent == 0 && !self.has_doubt_from(0)
    }

    /// Gives up its batches once it is wound up, and begins again under a new id.
    pub fn take_unsent(&mut self, common: &mut Common) -> Vec<Unsent> {
        self.seal();
        let fresh = Partition { limit_bytes: self.limit_bytes, ..Partition::new(self.id, common) };
        let unsent = |Sealed { batch, event_bytes, outcome, since, taken_out, .. }| {
            common.buffered_bytes -= event_bytes;
            Unsent { batch, since, outcome, refused: taken_out }
        };
        std::mem::replace(self, fresh).sealed.into_iter().map(unsent).collect()
    }

    /// About the size of the batch that [`Partition::send`] would give.
    pub fn next_bytes(&self) -> usize {
        match self.sealed.get(self.sent) {
            Some(sealed) => sealed.batch.bytes().len(),
            None => self.open.as_ref().map_or(0, |open| open.builder.len()),
        }
    }

    /// Takes the next batch, which must be due. An open batch is sealed only here or when full, so it grows for as
    /// long as the connection is busy.
    pub fn send(&mut self, request: u64) -> Batch {
        if self.sent == self.sealed.len() {
            self.seal();
        }
        let sealed = &mut self.sealed[self.sent];
        sealed.request = request;
        self.sent += 1;
        sealed.batch.clone()
    }

    pub fn answer(&mut self, request: u64, answer: Result<Placement, Failure>, now: Instant, common: &mut Common) {
        let Some(sealed) = self.sealed.iter_mut().take(self.sent).find(|sealed| sealed.request == request) else {
            return;
        };
        let answer = match answer {
            Ok(placement) if !placement.covers(sealed.batch.count()) => {
                Err(Failure::new(Code::BadFrame, "the answer has the wrong number of positions").unknown())
            }
            answer => answer,
        };
        self.refused += usize::from(answer.is_err());
        sealed.answer = Some(answer);
        self.advance(now, common);
    }

    fn advance(&mut self, now: Instant, common: &mut Common) {
        while let Some(mut sealed) = self.sealed.pop_front_if(|sealed| matches!(sealed.answer, Some(Ok(_)))) {
            self.sent -= 1;
            common.buffered_bytes -= sealed.event_bytes;
            if let Some(Ok(placement)) = sealed.answer.take() {
                sealed.resolve(Ok(placement));
            }
            (self.backoff, self.not_before, self.last_refusal) = (FIRST_BACKOFF, None, None);
        }
        if self.refused == 0 || self.sealed.iter().take(self.sent).any(|sealed| sealed.answer.is_none()) {
            return;
        }
        // The later refusals are only the consequence of the first.
        let Some(Err(failure)) = self.sealed[0].answer.clone() else { return };
        self.rewind();
        let out_of_sequence = matches!(failure.code, Code::OutOfSequence | Code::UnknownProducer);
        if out_of_sequence {
            // The leader cannot tell us any more whether it has these, and under a new id it would store them again.
            while self.sealed.iter().any(|sealed| sealed.maybe_stored) {
                self.fail_front(Error::Server(failure.clone()), common);
            }
        } else if failure.code == Code::Misrouted {
            // The leader has no attempt of this batch, and so none of those after it.
            self.sealed.iter_mut().for_each(|sealed| sealed.maybe_stored = false);
            common.route_stale = true;
        } else if !failure.code.is_transient() {
            if self.sealed[0].take_out(&failure, self.limit_bytes, common) {
                // It goes again at once, and alone.
                self.last_refusal = Some(failure);
                return;
            }
            self.fail_front(Error::Server(failure), common);
            return self.renumber_if_safe(None, common);
        } else {
            common.route_stale |= failure.code != Code::QuotaExceeded;
        }
        if out_of_sequence {
            let start = (failure.code == Code::UnknownProducer).then(|| suggested_start(&failure.detail));
            self.renumber_if_safe(start, common);
        }
        let asked = if failure.code == Code::QuotaExceeded { failure.retry_after_ms } else { 0 };
        self.not_before = Some(now + self.backoff.max(Duration::from_millis(asked.into())));
        self.backoff = (self.backoff * 2).min(LONGEST_BACKOFF);
        self.last_refusal = Some(failure);
    }

    /// Ends the round: whatever was sent will be sent again.
    pub fn rewind(&mut self) {
        for sealed in self.sealed.iter_mut().take(self.sent) {
            sealed.maybe_stored |= sealed.answer.take().is_none_or(|answer| may_be_stored(&answer));
        }
        (self.sent, self.refused, self.not_before) = (0, 0, None);
    }

    /// Fails the batches that are older than `deadline`. `obstacle` names what the connection last ran into.
    pub fn expire(&mut self, now: Instant, deadline: Duration, obstacle: impl Fn() -> String, common: &mut Common) {
        let is_late = |since: Instant| now.saturating_duration_since(since) >= deadline;
        if self.open.as_ref().is_some_and(|open| is_late(open.since)) {
            self.seal();
        }
        let before = self.sealed.len();
        while self.sealed.front().is_some_and(|sealed| is_late(sealed.since)) {
            let obstacle = self.last_refusal.as_ref().map_or_else(&obstacle, Failure::to_string);
            self.fail_front(Error::Timeout(format!("partition {}, after {deadline:?}: {obstacle}", self.id)), common);
        }
        if self.sealed.len() < before {
            self.advance(now, common);
            self.renumber_if_safe(None, common);
        }
    }

    pub fn fail_all(&mut self, cause: &Error, common: &mut Common) {
        self.seal();
        while !self.sealed.is_empty() {
            self.fail_front(cause.clone(), common);
        }
        self.renumber_if_safe(None, common);
    }

    fn fail_front(&mut self, cause: Error, common: &mut Common) {
        let Some(mut sealed) = self.sealed.pop_front() else { return };
        common.buffered_bytes -= sealed.event_bytes;
        if self.sent > 0 {
            self.sent -= 1;
            self.refused -= usize::from(matches!(sealed.answer, Some(Err(_))));
            sealed.maybe_stored |= sealed.answer.as_ref().is_none_or(may_be_stored);
        }
        if let Some(Ok(placement)) = sealed.answer.take() {
            return sealed.resolve(Ok(placement));
        }
        let error = if sealed.maybe_stored { PublishError::Unknown(cause) } else { PublishError::Rejected(cause) };
        common.first_failure.get_or_insert_with(|| error.clone());
        sealed.resolve(Err(error));
    }

    /// A failed batch leaves a hole in the sequence, so the rest start again under a new id, unless one of them
    /// might be stored under the old. `start` is the first sequence, if the leader has named one.
    fn renumber_if_safe(&mut self, start: Option<u64>, common: &mut Common) {
        if self.sent > 0 || self.sealed.iter().any(|sealed| sealed.maybe_stored) {
            return;
        }
        self.producer = common.fresh_producer();
        self.has_begun = !self.is_empty();
        self.next_sequence = start.unwrap_or_else(|| first_sequence((common.wall_ms)()));
        for sealed in &mut self.sealed {
            sealed.batch = sealed.batch.with_sequence(self.producer, self.next_sequence);
            self.next_sequence += 1;
        }
    }
}

fn may_be_stored(answer: &Result<Placement, Failure>) -> bool {
    answer.as_ref().err().is_none_or(|failure| failure.outcome_unknown)
}
