//! A partition's leader in a backup and in a restore: it gives out pieces of its log, and takes them in.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_core::{Code, Core, Problem, Request, Retry};
use weirline_record::{Batch, BatchBuilder, Limits, Offset};
use weirline_replica::GroupId;
use weirline_store::Entry;

use crate::Intake;
use crate::history;
use crate::piece::{Piece, Rewrites, Span};
use crate::replicas::Replicas;

const PIECE_BYTES: usize = 2 << 20;
const PROPOSALS_A_TURN: usize = 64;

/// To a partition's leader: the next piece of a backup.
#[derive(Clone, Serialize, Deserialize)]
struct Export {
    group: GroupId,
    wanted: Range<Offset>,
    rewrites: Option<u64>,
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
        core.peers.handle(&copier, |copier, export: Export| async move {
            Ok(Encoded(vec![copier.export_checked(export).await?.encode()]))
        });
        core.peers.handle(&copier, |copier, Import(mut piece)| async move {
            copier.import_here(&piece.pop().unwrap_or_default()).await
        });
        copier
    }

    /// An encoded [`Piece`] with the first part of `wanted`, from the partition's leader.
    pub async fn export(&self, group: GroupId, wanted: Range<Offset>, rewrites: Option<u64>) -> Result<Bytes, Problem> {
        let Encoded(mut piece) =
            self.core.leaders.call(group, Export { group, wanted, rewrites }, Retry::Always).await?;
        Ok(piece.pop().unwrap_or_default())
    }

    /// Stores an encoded [`Piece`] of `group` on a majority. A partition's pieces must come in order.
    pub async fn import(&self, group: GroupId, piece: Bytes) -> Result<(), Problem> {
        self.core.leaders.call(group, Import(vec![piece]), Retry::Always).await
    }

    /// The first part of `wanted`.
    async fn export_here(&self, group: GroupId, wanted: Range<Offset>) -> Result<Piece, Problem> {
        let replica = self.replicas.led(group)?;
        if wanted.end > replica.group.end_offset() {
            let detail = format!("{} has not reached offset {} here", self.core.leaders.name_of(group), wanted.end);
            return Err(Problem::unavailable(detail));
        }
        let from = wanted.start.max(replica.start_offset(&self.core));
        let entries = history::read(&self.replicas, &replica, from, PIECE_BYTES).await?;
        // What retention takes during the read must not pass for events that were lost.
        let first = entries.first().map_or(wanted.end, |first| first.offset).max(replica.start_offset(&self.core));
        if first > wanted.start {
            let expired = first.min(wanted.end).0 - wanted.start.0;
            return Ok(Piece { group, from: wanted.start, expired, spans: Vec::new() });
        }
        let within = entries.into_iter().filter(|entry| entry.events > 0 && entry.offset < wanted.end);
        let spans = within.map(|entry| cut(entry, &wanted)).collect::<Result<_, _>>()?;
        Ok(Piece { group, from: wanted.start, expired: 0, spans })
    }

    /// The same, if `wanted` has that stamp of [`Rewrites`] before and after the read.
    async fn export_checked(&self, Export { group, wanted, rewrites }: Export) -> Result<Piece, Problem> {
        let is_same = || {
            let stamp = self.core.view.state().topics.partition(group).map(|it| Rewrites::of(it).stamp(&wanted));
            rewrites.zip(stamp).is_none_or(|(then, now)| then == now)
        };
        if !is_same() {
            self.core.control.catch_up().await?;
        }
        let was_same = is_same();
        let piece = self.export_here(group, wanted.clone()).await?;
        let changed = || Problem::new(Code::PreconditionFailed, "events were compacted before they were copied");
        if was_same && is_same() { Ok(piece) } else { Err(changed()) }
    }

    /// Appends what the log lacks of a piece, and ends once that is durable. So a piece may be sent again.
    async fn import_here(&self, encoded: &[u8]) -> Result<(), Problem> {
        let piece = Piece::decode(encoded)?;
        let (group, end) = (piece.group, piece.end());
        let intake = Intake::open(&self.replicas, group).await?;
        let mut start = piece.from + piece.expired;
        intake.push(piece.from..start, 0, None).await?;
        for (turn, Span { events, stored_ms, batch }) in piece.spans.into_iter().enumerate() {
            let batch = (!batch.is_empty()).then(|| Batch::validate(batch, &Limits::FORMAT)).transpose()?;
            intake.push(start..start + u64::from(events), stored_ms, batch.as_ref()).await?;
            start = start + u64::from(events);
            if (turn + 1).is_multiple_of(PROPOSALS_A_TURN) {
                self.core.runtime.yield_now().await;
            }
        }
        intake.durable(end).await
    }
}

/// The part of an entry that lies within `wanted`.
fn cut(entry: Entry, wanted: &Range<Offset>) -> Result<Span, Problem> {
    let index = |offset: Offset| offset.0.saturating_sub(entry.offset.0).min(entry.events.into()) as u32;
    let (kept, mut batch) = (index(wanted.start)..index(wanted.end), entry.data.clone());
    if kept != (0..entry.events) && !batch.is_empty() {
        let whole = Batch::trusted(batch.clone())?;
        if kept.start > 0 || kept.end < whole.count() {
            batch = BatchBuilder::retain(&whole, |at| kept.contains(&at))?.into_bytes();
        }
    }
    Ok(Span { events: kept.end - kept.start, stored_ms: entry.timestamp_ms, batch })
}
