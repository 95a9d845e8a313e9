//! Reading a stretch of a log, be it a partition's or a subscription's dead letters, as a page.

use std::time::Duration;

use weirline_core::Problem;
use weirline_record::Offset;
use weirline_replica::GroupId;

use crate::dispatcher::{Page, Piece};
use crate::parts::Parts;

/// The longest wait for a replica to grow, before it is read again.
const GROWTH_PATIENCE: Duration = Duration::from_millis(250);

/// Waits for a replica that has not got as far as `from`.
pub(crate) async fn read_existing(parts: &Parts, log: GroupId, from: u64, max_bytes: usize) -> Result<Page, Problem> {
    let runtime = &parts.core.runtime;
    let give_up_at = runtime.now() + parts.core.settings.timing.request_timeout();
    loop {
        let page = read(parts, log, from, max_bytes).await?;
        if page.start > from || page.searched > from || !page.pieces.is_empty() || !page.holes.is_empty() {
            return Ok(page);
        }
        if runtime.now() >= give_up_at {
            return Err(Problem::unavailable(format!("the replica at hand has not reached offset {from}")));
        }
        parts.partitions.reader.follow(log, Offset(from.max(page.end))).grown(GROWTH_PATIENCE).await;
    }
}

pub(crate) async fn read(parts: &Parts, log: GroupId, from: u64, max_bytes: usize) -> Result<Page, Problem> {
    let chunk = parts.partitions.reader.read(log, Offset(from), max_bytes).await?;
    let piece = |(offset, stored_ms, events): (Offset, _, _)| Piece {
        position: offset.0,
        offset,
        events,
        stored_ms: Some(stored_ms),
    };
    // A chunk's start may be the end of a stretch that a repair gave up, with events still kept below it.
    let floor = parts.core.view.state().topics.partition(log).map_or(Offset(0), |partition| partition.floor);
    Ok(Page {
        pieces: chunk.blocks_from(Offset(from)).map(piece).collect(),
        start: floor.0,
        end: chunk.end_offset.0,
        searched: chunk.start_offset.0,
        holes: chunk.holes_from(Offset(from)).map(|hole| hole.start.0..hole.end.0).collect(),
    })
}
