//! Reading a cursor's replays as pages: dead letters from their log, and ranges from the partition itself.
//!
//! A page has only one kind, and steps over no generation that is still to go out.

use weirline_core::Problem;
use weirline_cursors::{Letters, ReplayedRange};
use weirline_record::{Offset, SubscriptionId};
use weirline_replica::GroupId;

use crate::dispatcher::{Page, Piece};
use crate::letters::read_letters;
use crate::pages::read_existing;
use crate::parts::Parts;

const LETTERS_PER_READ: usize = 1_024;

pub(super) async fn read_replays(
    parts: &Parts,
    (subscription, log): (SubscriptionId, GroupId),
    letters: &Letters,
    from: u64,
    max_bytes: usize,
) -> Result<Page, Problem> {
    let (end, range) = (letters.next_generation(), letters.ranges(from..u64::MAX).next());
    let until = range.as_ref().map_or(end, |range| range.generations.start);
    let replays = letters.replays(from..until).flat_map(|(run, first)| run.zip((first.stored_at.0..).map(Offset)));
    let replays: Vec<(u64, Offset)> = replays.take(LETTERS_PER_READ).collect();
    if let Some(range) = range.filter(|_| replays.is_empty()) {
        let page = read_existing(parts, log, range.offset.0, max_bytes).await?;
        return Ok(Page { end, ..as_generations(page, &range) });
    }
    let records = read_letters(parts, subscription, replays.iter().map(|&(_, at)| at), max_bytes).await?;
    let mut page = Page { end, searched: end, ..Page::default() };
    for ((position, _), record) in replays.into_iter().zip(records) {
        page.searched = position + 1;
        if let Some(record) = record {
            page.pieces.push(Piece { position, offset: record.offset, events: record.into_block()?, stored_ms: None });
        }
    }
    Ok(page)
}

/// What a page of the partition has of `range`, with generations in place of its offsets.
fn as_generations(page: Page, range: &ReplayedRange) -> Page {
    let ReplayedRange { generations, offset: Offset(first), .. } = range;
    let last = first + (generations.end - generations.start);
    let generation = |offset: u64| generations.start + (offset.clamp(*first, last) - first);
    let searched = page.start.max(page.searched).max(page.pieces.last().map_or(0, Piece::end));
    let holes = page.holes.iter().map(|hole| generation(hole.start)..generation(hole.end));
    let holes = holes.filter(|hole| !hole.is_empty()).collect();
    let shifted = page.pieces.into_iter().filter_map(|mut piece| {
        piece.skip_to(page.start.max(*first));
        let count = last.saturating_sub(piece.position).min(piece.events.count().into()) as u32;
        let events = piece.events.split_to(count);
        (count > 0).then(|| Piece {
            position: generation(piece.position),
            offset: piece.offset,
            events,
            stored_ms: None,
        })
    });
    Page { pieces: shifted.collect(), searched: generation(searched), holes, ..Page::default() }
}
