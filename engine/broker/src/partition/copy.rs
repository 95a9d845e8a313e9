//! A partition's leader in a backup and in a restore: it gives out pieces of its log, and takes them in.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_control::Refusal;
use weirline_core::{Retry, unexpected};
use weirline_record::{Batch, Limits, Offset};
use weirline_replica::{GroupId, ReadError};

use super::Replica;
use super::ledger::NO_PRODUCER;
use crate::backup::{Piece, Span};
use crate::rpc::{Request, Response};
use crate::shard::Shard;
use crate::{Code, Problem};

const PIECE_BYTES: usize = 2 << 20;
const PROPOSALS_A_TURN: usize = 64;

impl Shard {
    /// An end that covers every event acknowledged before the call: a deposed leader cannot give one.
    pub(crate) async fn confirmed_end(self: &Rc<Self>, group: GroupId, limit: Duration) -> Result<Offset, Problem> {
        match self.call_leader_within(group, Request::ConfirmedEnd(group), Retry::Always, limit).await? {
            Response::Offset(end) => Ok(end),
            _ => unexpected(),
        }
    }

    pub(crate) async fn confirmed_end_here(&self, group: GroupId) -> Result<Offset, Problem> {
        let replica = self.current_leader(group)?;
        let index = replica.group.read_index().await.map_err(|_| self.leaders.not_leader(group))?;
        while replica.group.applied_index() < index {
            self.led_replica(group)?;
            // Raft's own entries reach no machine, so no signal tells of them.
            self.runtime.timeout(Duration::from_millis(5), replica.ledger.grew.listen()).await;
        }
        Ok(replica.group.end_offset())
    }

    /// The leader's replica, unless it is one that a restore has replaced and that is about to close.
    fn current_leader(&self, group: GroupId) -> Result<Rc<Replica>, Problem> {
        let replica = self.led_replica(group)?;
        let is_retired = replica.group.leader().is_none_or(|me| self.state().topics.has_retired(group, me.incarnation));
        if is_retired { Err(self.leaders.not_leader(group)) } else { Ok(replica) }
    }

    /// The first part of `wanted`, which begins and ends between two entries.
    pub(crate) async fn export_here(&self, group: GroupId, wanted: Range<Offset>) -> Result<Piece, Problem> {
        let replica = self.led_replica(group)?;
        if wanted.end > replica.group.end_offset() {
            let detail = format!("{} has not reached offset {} here", self.name_of(group), wanted.end);
            return Err(Problem::unavailable(detail));
        }
        let mut from = wanted.start.max(self.start_offset(&replica));
        let entries = loop {
            match replica.group.read(from, PIECE_BYTES).await {
                Err(ReadError::BelowStart(start)) if start > from => from = start,
                other => break other.map_err(|error| self.unreadable(group, &error))?,
            }
        };
        let first = entries.first().map_or(wanted.end, |first| first.offset.min(wanted.end));
        if first < wanted.start {
            return Err(Problem::invalid(format!("offset {} is within a batch", wanted.start)));
        }
        let spans = entries.into_iter().take_while(|entry| entry.offset < wanted.end).map(|entry| Span {
            events: entry.events,
            stored_ms: entry.timestamp_ms,
            batch: entry.data,
        });
        Ok(Piece { group, from: wanted.start, expired: first.0 - wanted.start.0, spans: spans.collect() })
    }

    /// Appends what the log lacks of a piece, and ends once that is durable. So a piece may be sent again.
    pub(crate) async fn import_here(&self, encoded: &[u8]) -> Result<Offset, Problem> {
        let piece = Piece::decode(encoded)?;
        let (group, end) = (piece.group, piece.end());
        let hole = (piece.from..piece.from + piece.expired, 0, Bytes::new());
        let mut parts = vec![hole];
        for Span { events, stored_ms, batch } in piece.spans {
            let start = parts[parts.len() - 1].0.end;
            parts.push((start..start + u64::from(events), stored_ms, batch));
        }
        for (turn, (offsets, stored_ms, batch)) in parts.into_iter().enumerate() {
            self.import_part(group, offsets, stored_ms, batch).await?;
            if (turn + 1).is_multiple_of(PROPOSALS_A_TURN) {
                self.runtime.yield_now().await;
            }
        }
        let replica = self.current_leader(group)?;
        let is_durable = || replica.group.end_offset() >= end;
        let is_over = replica.ledger.grew.until(|| is_durable() || !replica.group.is_ready_leader());
        self.runtime.timeout(self.settings.timing.request_timeout(), is_over).await;
        if is_durable() { Ok(end) } else { Err(self.unconfirmed(&replica)) }
    }

    async fn import_part(
        &self,
        group: GroupId,
        offsets: Range<Offset>,
        stored_ms: u64,
        batch: Bytes,
    ) -> Result<(), Problem> {
        loop {
            if !self.state().is_restoring() {
                return Err(Problem::unavailable("this node knows of no restore that is under way"));
            }
            let replica = self.current_leader(group)?;
            let next = replica.group.next_offset();
            if next >= offsets.end {
                return Ok(());
            }
            if next < offsets.start || (next > offsets.start && !batch.is_empty()) {
                let name = self.name_of(group);
                let detail = format!("{name} goes on at offset {next}, and the piece at {}", offsets.start);
                return Err(Refusal::CannotRestore(detail).into());
            }
            // An entry counts its events in 32 bits, so a long hole takes several.
            let events = u32::try_from(offsets.end.0 - next.0).unwrap_or(u32::MAX);
            let data = if batch.is_empty() { Bytes::new() } else { without_producer(&batch, events)? };
            replica.group.propose_dated(data, events, stored_ms).map_err(|error| self.leaders.refusal(group, error))?;
            if next + u64::from(events) < offsets.end {
                self.runtime.yield_now().await;
            }
        }
    }
}

/// A producer that outlives a restore is ahead of the log. If the log does not know it, it starts afresh.
fn without_producer(batch: &Bytes, events: u32) -> Result<Bytes, Problem> {
    let batch = Batch::validate(batch.clone(), &Limits::FORMAT)?;
    if batch.count() != events {
        return Err(Problem::new(Code::Invalid, format!("a batch of {} events stands for {events}", batch.count())));
    }
    Ok(batch.with_sequence(NO_PRODUCER, 0).into_bytes())
}
