//! A partition's leader in a backup and in a restore: it gives out pieces of its log, and takes them in.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_control::Refusal;
use weirline_core::{Code, Core, Problem, Request, Retry};
use weirline_record::{Batch, Limits, Offset};
use weirline_replica::{GroupId, ReadError};

use crate::machine::NO_PRODUCER;
use crate::piece::{Piece, Span};
use crate::replicas::Replicas;

const PIECE_BYTES: usize = 2 << 20;
const PROPOSALS_A_TURN: usize = 64;

/// To a partition's leader: the next piece of a backup.
#[derive(Clone, Serialize, Deserialize)]
struct Export {
    group: GroupId,
    wanted: Range<Offset>,
}

impl Request for Export {
    const NAME: &'static str = "partition.export";
    type Response = Encoded;

    fn response_payload(piece: &mut Encoded) -> Option<&mut Vec<Bytes>> {
        Some(&mut piece.0)
    }
}

/// A [`Piece`], in one part.
#[derive(Serialize, Deserialize)]
struct Encoded(#[serde(skip)] Vec<Bytes>);

/// To a partition's leader: an encoded [`Piece`], in one part.
#[derive(Clone, Serialize, Deserialize)]
struct Import(#[serde(skip)] Vec<Bytes>);

impl Request for Import {
    const NAME: &'static str = "partition.import";
    type Response = ();

    fn payload(&mut self) -> Option<&mut Vec<Bytes>> {
        Some(&mut self.0)
    }
}

pub struct Copier {
    core: Rc<Core>,
    replicas: Rc<Replicas>,
}

impl Copier {
    pub(crate) fn new(core: &Rc<Core>, replicas: &Rc<Replicas>) -> Rc<Copier> {
        let copier = Rc::new(Copier { core: core.clone(), replicas: replicas.clone() });
        core.peers.handle(&copier, |copier, Export { group, wanted }| async move {
            Ok(Encoded(vec![copier.export_here(group, wanted).await?.encode()]))
        });
        core.peers.handle(&copier, |copier, Import(mut piece)| async move {
            copier.import_here(&piece.pop().unwrap_or_default()).await
        });
        copier
    }

    /// An encoded [`Piece`] with the first part of `wanted`, from the partition's leader.
    pub async fn export(&self, group: GroupId, wanted: Range<Offset>) -> Result<Bytes, Problem> {
        let Encoded(mut piece) = self.core.leaders.call(group, Export { group, wanted }, Retry::Always).await?;
        Ok(piece.pop().unwrap_or_default())
    }

    /// Stores an encoded [`Piece`] of `group` on a majority. A partition's pieces must come in order.
    pub async fn import(&self, group: GroupId, piece: Bytes) -> Result<(), Problem> {
        self.core.leaders.call(group, Import(vec![piece]), Retry::Always).await
    }

    /// The first part of `wanted`, which begins and ends between two entries.
    async fn export_here(&self, group: GroupId, wanted: Range<Offset>) -> Result<Piece, Problem> {
        let replica = self.replicas.led(group)?;
        if wanted.end > replica.group.end_offset() {
            let detail = format!("{} has not reached offset {} here", self.core.leaders.name_of(group), wanted.end);
            return Err(Problem::unavailable(detail));
        }
        let mut from = wanted.start.max(replica.start_offset(&self.core));
        let entries = loop {
            match replica.group.read(from, PIECE_BYTES).await {
                Err(ReadError::BelowStart(start)) if start > from => from = start,
                other => break other.map_err(|error| replica.unreadable(&self.core, &error))?,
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
    async fn import_here(&self, encoded: &[u8]) -> Result<(), Problem> {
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
                self.core.runtime.yield_now().await;
            }
        }
        let replica = self.replicas.led_and_current(group)?;
        let is_durable = || replica.group.end_offset() >= end;
        let is_over = replica.machine.grew.until(|| is_durable() || !replica.group.is_ready_leader());
        self.core.runtime.timeout(self.core.settings.timing.request_timeout(), is_over).await;
        if is_durable() { Ok(()) } else { Err(replica.unconfirmed(&self.core)) }
    }

    async fn import_part(
        &self,
        group: GroupId,
        offsets: Range<Offset>,
        stored_ms: u64,
        batch: Bytes,
    ) -> Result<(), Problem> {
        loop {
            if !self.core.view.state().is_filling(group.topic) {
                return Err(Problem::unavailable("this node knows of no restore or migration that is under way"));
            }
            let replica = self.replicas.led_and_current(group)?;
            let next = replica.group.next_offset();
            if next >= offsets.end {
                return Ok(());
            }
            if next < offsets.start || (next > offsets.start && !batch.is_empty()) {
                let name = self.core.leaders.name_of(group);
                let detail = format!("{name} goes on at offset {next}, and the piece at {}", offsets.start);
                return Err(Refusal::CannotRestore(detail).into());
            }
            // An entry counts its events in 32 bits, so a long hole takes several.
            let events = u32::try_from(offsets.end.0 - next.0).unwrap_or(u32::MAX);
            let data = if batch.is_empty() { Bytes::new() } else { without_producer(&batch, events)? };
            replica
                .group
                .propose_dated(data, events, stored_ms)
                .map_err(|error| self.core.leaders.refusal(group, error))?;
            if next + u64::from(events) < offsets.end {
                self.core.runtime.yield_now().await;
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
