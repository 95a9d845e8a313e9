//! Working out what a log's directory holds, without changing it. Opening and the offline tools both start here.
//!
//! It reads the manifest, the listing and the unsealed segments. A sealed segment is read only if its size is wrong.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::Buf;

use crate::catalog::{Catalog, JournalCut, Phase, Spare, StoredCheckpoint, StoredTornTail};
use crate::error::optional;
use crate::files::{self, FileError};
use crate::format::{self, BLOCK, Place, VERSION, WriteHeader};
use crate::journal::Replay;
use crate::names::{MANIFESTS, Name};
use crate::scan::{SWEEP_BYTES, Window};
use crate::survey::Survey;
use crate::tail::{self, Tail};
use crate::{
    BLOCK_BYTES, Cause, Checkpoint, Damage, Disk, Entry, HardState, LogPosition, OpenError, Replays, manifest,
};

/// The log's own files in a directory, with their sizes.
pub(crate) type Listing = BTreeMap<Name, u64>;

pub(crate) struct Inspection {
    pub catalog: Catalog,
    pub tail: Tail,
    /// Whether the catalog differs from what both manifests hold.
    pub changed: bool,
    /// The manifest that is older or bad.
    pub behind: Option<usize>,
    pub bad_copy: Option<Damage>,
    /// Damage that hides the log's state. The catalog is then the best that can be made of what is left.
    pub lost: Option<Damage>,
    /// Empty until [`Inspection::read_journal`].
    pub replay: Replay,
}

impl Inspection {
    /// Looks in the journal that the manifest names for what follows the segments.
    pub async fn read_journal(&mut self, disk: &dyn Disk, directory: &Path, replays: &Replays) -> io::Result<()> {
        if let Some(link) = self.catalog.journal.filter(|_| self.lost.is_none()) {
            self.replay = replays.replay(disk, directory, link, self.catalog.history.end()).await?;
        }
        Ok(())
    }

    pub fn end(&self) -> LogPosition {
        self.replay.entries.last().map_or(self.catalog.history.end(), Entry::end)
    }

    pub fn hard_state(&self) -> HardState {
        HardState { commit: self.catalog.hard_state.commit.max(self.replay.commit_index), ..self.catalog.hard_state }
    }

    /// The record that cutting the torn writes, of the segment and of the journal, would leave.
    pub fn new_torn_tail(&self) -> Option<StoredTornTail> {
        let after_index = self.end().index;
        let cut = |segment, position, last, journal| StoredTornTail {
            segment,
            position,
            after_index,
            last,
            kept_generation: None,
            journal,
        };
        let in_segment = self.tail.torn.first().map(|(id, bytes)| cut(*id, bytes.start, self.tail.torn_end(), None));
        let Some((link, doubt)) = self.catalog.journal.zip(self.replay.doubt.as_ref()) else { return in_segment };
        let journal = Some(JournalCut { file: link.file, is_damage: doubt.is_damage });
        Some(cut(self.catalog.open().id, doubt.byte, doubt.last, journal).merged_with(in_segment))
    }
}

pub(crate) async fn list(disk: &dyn Disk, directory: &Path) -> io::Result<Listing> {
    let entries = optional(disk.list(directory).await)?.unwrap_or_default();
    Ok(entries.iter().filter_map(|entry| Some((Name::parse(&entry.name)?, entry.bytes))).collect())
}

/// `None` if the directory holds no log. With `salvage`, a lost manifest is rebuilt from all the segments.
pub(crate) async fn inspect(disk: &dyn Disk, directory: &Path, salvage: bool) -> Result<Option<Inspection>, OpenError> {
    let listing = list(disk, directory).await?;
    let stored = match manifest::read(disk, directory).await? {
        Some(stored) if stored.catalog.phase == Phase::Destroyed => return Ok(None),
        Some(stored) if !is_outdated(disk, directory, &stored.catalog, &listing).await? => stored,
        None if listing.is_empty() => return Ok(None),
        _ => {
            let damage = Damage::at(directory.join(MANIFESTS[0]), 0, Cause::Manifest);
            return if salvage {
                rebuild(disk, directory, &listing, damage).await.map(Some)
            } else {
                Err(OpenError::Damaged(damage))
            };
        }
    };
    let manifest::Stored { mut catalog, behind, is_bad } = stored;
    let first_unsealed = catalog.sealed().len();
    for at in 0..=first_unsealed {
        let segment = &catalog.segments[at];
        if at == first_unsealed || listing.get(&Name::Segment(segment.id)).is_none_or(|size| *size < segment.bytes) {
            survey(disk, directory, &mut catalog, at).await?;
        }
    }
    let spare = catalog.spare;
    let mut tail = match catalog.phase {
        Phase::Replaying => Tail::default(),
        _ => tail::replay(disk, directory, &mut catalog, spare.as_slice()).await?,
    };
    if catalog.phase == Phase::Resting && !tail.advanced {
        tail = Tail::default();
    }
    if catalog.phase == Phase::Writing {
        tail::find_misplaced(disk, directory, &mut catalog, &mut tail).await?;
    }
    if tail.has_holes {
        for at in first_unsealed..catalog.segments.len() {
            survey(disk, directory, &mut catalog, at).await?;
        }
    }
    let changed = behind.is_some() || catalog.phase != Phase::Resting || tail.advanced;
    let bad_copy = behind.filter(|_| is_bad).map(|copy| Damage::at(directory.join(MANIFESTS[copy]), 0, Cause::Copy));
    Ok(Some(Inspection { catalog, lost: tail.lost.take(), tail, changed, behind, bad_copy, replay: Replay::default() }))
}

async fn survey(disk: &dyn Disk, directory: &Path, catalog: &mut Catalog, at: usize) -> io::Result<()> {
    let survey = Survey::whole(disk, directory, catalog.extent(at)).await?;
    let segment = &mut catalog.segments[at];
    segment.newest_ms = segment.newest_ms.max(survey.newest_ms);
    segment.points = Some(Rc::new(survey.points));
    segment.damage = survey.damage;
    Ok(())
}

/// Whether a segment that the manifest has never heard of holds writes: then a later manifest has been lost.
async fn is_outdated(disk: &dyn Disk, directory: &Path, catalog: &Catalog, listing: &Listing) -> io::Result<bool> {
    for name in listing.keys() {
        let Name::Segment(id) = *name else { continue };
        if id.number >= catalog.next_number {
            let file = disk.open(&name.within(directory)).await?;
            let Some(salt) = format::salt_of(id, &file.read(0, BLOCK_BYTES).await?)? else { continue };
            if WriteHeader::decode(Place { salt, position: BLOCK }, &file.read(BLOCK, BLOCK_BYTES).await?)?.is_some() {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Makes a catalog from the segments alone.
async fn rebuild(
    disk: &dyn Disk,
    directory: &Path,
    listing: &Listing,
    damage: Damage,
) -> Result<Inspection, OpenError> {
    let mut segments: Vec<Spare> = Vec::new();
    let mut first_header = None;
    for (name, size) in listing {
        let Name::Segment(id) = *name else { continue };
        // Of two revisions the later may be unfinished; the earlier is deleted only once the later is in use.
        if segments.last().is_some_and(|last| last.id.number == id.number) {
            continue;
        }
        let mut window = Window::new(Some(disk.open(&name.within(directory)).await?), *size, SWEEP_BYTES);
        let Some(salt) = format::salt_of(id, &window.take(0, BLOCK_BYTES).await?)? else {
            // Without its salt a segment cannot be read, and going on would delete it.
            match format::is_zero(&window.take(BLOCK, SWEEP_BYTES).await?) {
                true => continue,
                false => return Err(OpenError::Damaged(damage)),
            }
        };
        for position in (BLOCK..*size).step_by(BLOCK_BYTES) {
            if first_header.is_some() {
                break;
            }
            first_header =
                WriteHeader::decode(Place { salt, position }, window.at_least(position, BLOCK_BYTES).await?)?;
        }
        if first_header.is_some() {
            segments.push(Spare { id, salt });
        }
    }
    let Some(header) = first_header else { return Err(OpenError::Damaged(damage)) };
    let mut catalog = Catalog::new(header.before[0], segments[0]);
    header.before.iter().for_each(|end| catalog.history.extend(*end));
    catalog.open_mut().start = header.segment_start;
    let tail = tail::replay(disk, directory, &mut catalog, &segments[1..]).await?;
    if tail.lost.is_some() && !tail.reached_the_end {
        return Err(OpenError::Damaged(damage));
    }
    for at in 0..catalog.segments.len() {
        survey(disk, directory, &mut catalog, at).await?;
    }
    for name in listing.keys() {
        match *name {
            Name::Segment(id) | Name::Index(id) => catalog.next_number = catalog.next_number.max(id.number + 1),
            Name::Cut(generation) => catalog.generation = catalog.generation.max(generation),
            Name::Checkpoint(generation) => {
                catalog.generation = catalog.generation.max(generation);
                if let Ok((checkpoint, _)) = read_checkpoint(disk, directory, generation).await? {
                    catalog.checkpoint = Some(StoredCheckpoint { generation, index: checkpoint.index });
                }
            }
        }
    }
    if catalog.checkpoint.is_none() && listing.keys().any(|name| matches!(name, Name::Checkpoint(_))) {
        return Err(OpenError::Damaged(damage));
    }
    Ok(Inspection {
        catalog,
        tail,
        changed: true,
        behind: None,
        bad_copy: None,
        lost: Some(damage),
        replay: Replay::default(),
    })
}

/// A stored checkpoint and, if one of its copies is bad, that damage; or the damage that makes it unreadable.
pub(crate) async fn read_checkpoint(
    disk: &dyn Disk,
    directory: &Path,
    generation: u64,
) -> Result<Result<(Checkpoint, Option<Damage>), Damage>, OpenError> {
    let path = Name::Checkpoint(generation).within(directory);
    match files::read_copies(disk, &path, VERSION).await {
        Ok(Some(mut copies)) if copies.content.len() >= 8 => {
            let checkpoint = Checkpoint { index: copies.content.get_u64_le(), state: copies.content };
            Ok(Ok((checkpoint, copies.bad_at.map(|position| Damage::at(path, position, Cause::Copy)))))
        }
        Ok(_) | Err(FileError::Damaged { .. }) => Ok(Err(Damage::at(path, 0, Cause::Checkpoint))),
        Err(error) => Err(error.into()),
    }
}
