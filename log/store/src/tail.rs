//! Reading the writes that came after the manifest, and telling a torn write from damage.
//!
//! A write starts only when the one before it is synced, and says so in its header and its trailer. So bad bytes with
//! a later header or trailer after them were synced: they are damage, and are never cut. Only bad bytes with neither
//! after them can be a torn write.

use std::io;
use std::ops::Range;
use std::path::Path;

use crate::catalog::{Catalog, Spare};
use crate::error::optional;
use crate::format::{self, BLOCK, Place, Record, TRAILER_BYTES, Trailer, WriteHeader, padded_bytes};
use crate::names::{Name, SegmentId};
use crate::scan::{Found, SWEEP_BYTES, Scanner, Window};
use crate::{BLOCK_BYTES, Cause, Damage, Disk, LogPosition};

/// What follows the last complete write.
#[derive(Default)]
pub(crate) struct Tail {
    /// Whether any write was found that the manifest does not know.
    pub advanced: bool,
    /// Whether some of those could not be read.
    pub has_holes: bool,
    /// The bytes that are not zero and belong to no complete write.
    pub torn: Vec<(SegmentId, Range<u64>)>,
    pub torn_header: Option<WriteHeader>,
    /// Set if synced writes are gone, and nothing says what they held.
    pub lost: Option<Damage>,
    /// False if the replay stopped at damage that it could not pass, with good writes after it.
    pub reached_the_end: bool,
    /// The latest trailer among the torn bytes.
    trailer: Option<(SegmentId, Trailer)>,
    /// A file too short for the writes that may have gone into it.
    short: Option<Damage>,
}

impl Tail {
    pub fn torn_end(&self) -> Option<LogPosition> {
        self.torn_header.as_ref().map(|header| header.after)
    }

    /// Whether nothing that was found speaks of a write after this one.
    fn may_end_with(&self, id: SegmentId, header: &WriteHeader) -> bool {
        let is_earlier =
            |(segment, trailer): (SegmentId, Trailer)| (segment, trailer.synced_bytes) <= (id, header.synced_bytes);
        self.short.is_none() && (self.lost.is_none() || self.reached_the_end) && self.trailer.is_none_or(is_earlier)
    }

    fn tear(&mut self, id: SegmentId, bytes: Range<u64>) {
        match self.torn.last_mut() {
            Some((last, range)) if *last == id => range.end = bytes.end,
            _ => self.torn.push((id, bytes)),
        }
    }
}

/// Brings `catalog` up to the last complete write in its open segment and then in the `later` ones.
pub(crate) async fn replay(
    disk: &dyn Disk,
    directory: &Path,
    catalog: &mut Catalog,
    later: &[Spare],
) -> io::Result<Tail> {
    let mut tail = Tail::default();
    let open = Spare { id: catalog.open().id, salt: catalog.open().salt };
    for segment in std::iter::once(&open).chain(later) {
        if tail.lost.is_none() {
            replay_segment(disk, directory, catalog, *segment, &mut tail).await?;
        }
    }
    tail.reached_the_end = tail.lost.is_none();
    if let Some((id, trailer)) = tail.trailer {
        step_to_trailer(directory, catalog, (id, trailer.synced_bytes), &mut tail);
    }
    // Keeping a term or a vote that was never acknowledged is harmless; forgetting one that was is not.
    let in_header = tail.torn_header.as_ref().map(|header| (header.hard_state.term, header.hard_state.vote));
    for (term, vote) in in_header.into_iter().chain(tail.trailer.map(|(_, trailer)| (trailer.term, trailer.vote))) {
        (catalog.hard_state.term, catalog.hard_state.vote) = (term, vote);
    }
    tail.lost = tail.lost.take().or(tail.short.clone());
    Ok(tail)
}

async fn replay_segment(
    disk: &dyn Disk,
    directory: &Path,
    catalog: &mut Catalog,
    segment: Spare,
    tail: &mut Tail,
) -> io::Result<()> {
    let Spare { id, salt } = segment;
    let path = Name::Segment(id).within(directory);
    let file = optional(disk.open(&path).await)?;
    let size = match &file {
        Some(file) => file.size().await?,
        None => 0,
    };
    let mut window = Window::new(file, size, SWEEP_BYTES).strict();
    let mut position = if catalog.open().id == id { catalog.open().bytes.max(BLOCK) } else { BLOCK };
    let mut written_bytes = position;
    if catalog.open().id != id && format::salt_of(id, &window.take(0, BLOCK_BYTES).await?)? != Some(salt) {
        tail.tear(id, 0..BLOCK.min(size));
    }
    while position < size {
        let block = window.at_least(position, BLOCK_BYTES).await?;
        let block = &block[..block.len().min(BLOCK_BYTES)];
        let Some(header) = WriteHeader::decode(Place { salt, position }, block)? else {
            if !format::is_zero(block) {
                tail.tear(id, position..position + block.len() as u64);
                let at = BLOCK_BYTES - TRAILER_BYTES;
                let place = Place { salt, position: position + at as u64 };
                let trailer = Trailer::decode(place, block.get(at..).unwrap_or_default())?;
                tail.trailer = trailer.map(|trailer| (id, trailer)).or(tail.trailer);
            }
            position += BLOCK;
            continue;
        };
        if !step_to_header(catalog, segment, &header, tail) {
            tail.lost =
                Some(Damage::at(Name::Segment(catalog.open().id).within(directory), catalog.open().bytes, Cause::Tail));
            return Ok(());
        }
        written_bytes = position + padded_bytes(header.content_bytes);
        match read_write(&mut window, salt, position..written_bytes).await? {
            Some(records) => {
                catalog.apply(&header, &records);
                tail.advanced = true;
            }
            None => {
                tail.tear(id, position..written_bytes.min(size));
                tail.torn_header = Some(header);
            }
        }
        position = written_bytes;
    }
    // A block is always allocated beyond a write before it starts, so a file that ends sooner has been cut short.
    if size < written_bytes + BLOCK {
        tail.short.get_or_insert(Damage::at(path, size, Cause::Tail));
    }
    Ok(())
}

/// Looks in the open segment for a last write that landed in the wrong place. Its own place shows nothing, so only the
/// stray header tells that it is missing, and that all before it was synced.
pub(crate) async fn find_misplaced(
    disk: &dyn Disk,
    directory: &Path,
    catalog: &mut Catalog,
    tail: &mut Tail,
) -> io::Result<()> {
    let open = catalog.open();
    let (segment, synced_bytes) = (Spare { id: open.id, salt: open.salt }, open.bytes);
    // It spoils what it lands on, so only a segment with damage needs to be searched from its start.
    let start = if tail.has_holes || !open.damage.is_empty() { 0 } else { synced_bytes };
    let end = tail.torn.iter().find(|(id, _)| *id == segment.id).map_or(synced_bytes, |(_, bytes)| bytes.end);
    let path = Name::Segment(segment.id).within(directory);
    let mut window = Window::new(optional(disk.open(&path).await)?, end, SWEEP_BYTES);
    for position in (start..end).step_by(BLOCK_BYTES) {
        let header = WriteHeader::decode_anywhere(segment.salt, window.at_least(position, BLOCK_BYTES).await?)?;
        let Some(header) = header.filter(|header| tail.may_end_with(segment.id, header)) else { continue };
        if header.synced_bytes > catalog.open().bytes && !step_to_header(catalog, segment, &header, tail) {
            tail.lost = Some(Damage::at(path.clone(), synced_bytes, Cause::Tail));
        }
        if header.synced_bytes == catalog.open().bytes && tail.torn.is_empty() {
            tail.tear(segment.id, position..position + padded_bytes(header.content_bytes));
            (catalog.hard_state.term, catalog.hard_state.vote) = (header.hard_state.term, header.hard_state.vote);
            tail.torn_header = Some(header);
        }
    }
    Ok(())
}

/// The records of the write that fills `bytes`, if all of it is sound.
async fn read_write(window: &mut Window, salt: u64, bytes: Range<u64>) -> io::Result<Option<Vec<(u64, Record)>>> {
    let mut scanner = Scanner::new(salt, bytes.start, bytes.end);
    let mut records = Vec::new();
    loop {
        match scanner.next(window).await? {
            Some((_, Found::Write)) => {}
            Some((position, Found::Record(record))) if window.data(position, &record).await?.is_some() => {
                records.push((position - bytes.start, record));
            }
            Some((_, Found::EndOfWrite)) => return Ok(Some(records)),
            _ => return Ok(None),
        }
    }
}

/// Takes everything before this header as synced. False if what that held cannot be worked out.
fn step_to_header(catalog: &mut Catalog, segment: Spare, header: &WriteHeader, tail: &mut Tail) -> bool {
    if !catalog.bridge(&header.before) {
        return false;
    }
    let mut skipped = false;
    if catalog.open().id != segment.id {
        let previous = catalog.open_mut();
        // A repaired segment has a size of its own, which later headers do not know.
        if previous.bytes < header.previous_bytes && previous.id.revision == 0 {
            (previous.bytes, skipped) = (header.previous_bytes, true);
        }
        catalog.roll(segment, BLOCK);
        catalog.open_mut().start = header.segment_start;
    }
    let open = catalog.open_mut();
    if open.bytes.max(BLOCK) != header.synced_bytes {
        (open.newest_ms, skipped) = (open.newest_ms.max(header.newest_ms), true);
    }
    open.bytes = header.synced_bytes;
    *tail = Tail { advanced: tail.advanced || skipped, has_holes: tail.has_holes || skipped, ..Tail::default() };
    true
}

/// Deals with a trailer whose write started at `start`, where no header was found.
fn step_to_trailer(directory: &Path, catalog: &mut Catalog, start: (SegmentId, u64), tail: &mut Tail) {
    let (open, synced_bytes) = (catalog.open().id, catalog.open().bytes.max(BLOCK));
    let follows = |end: u64| if start.0 == open { start.1 == end } else { start.1 == BLOCK };
    let Some(header) = tail.torn_header.take() else {
        if !follows(synced_bytes) {
            tail.lost.get_or_insert(Damage::at(Name::Segment(open).within(directory), synced_bytes, Cause::Tail));
        }
        return;
    };
    // The write with the good header was synced after all. Its entries are known if they simply continue the term.
    let (last, end) = (catalog.history.end(), synced_bytes + padded_bytes(header.content_bytes));
    if follows(end) && header.after.term == last.term && header.after.index >= last.index {
        catalog.history.extend(header.after);
        catalog.apply(&header, &[]);
        (tail.advanced, tail.has_holes) = (true, true);
        tail.torn.retain_mut(|(id, bytes)| {
            bytes.start = if *id == open { end } else { bytes.start };
            !bytes.is_empty()
        });
    } else {
        tail.lost.get_or_insert(Damage::at(Name::Segment(open).within(directory), synced_bytes, Cause::Tail));
    }
}
