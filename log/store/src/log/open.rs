//! Opening: making what inspection found durable. A log opens at rest, so a clean one is not written to at all.
//!
//! The one step that counts is the manifest. Before it nothing has changed that recovery reads, and after it the cut
//! and the torn tail are on record together, so a second crash finds either the same torn write or its record. A journal's
//! entries overwrite the torn bytes, so they are written between two manifests.

use std::io;
use std::path::Path;

use super::remove;
use crate::catalog::{Catalog, Phase, Spare, StoredTornTail};
use crate::error::{is_shortage, optional};
use crate::inspect::Inspection;
use crate::names::{Name, SegmentId};
use crate::pending::{FinishedWrite, PendingWrite};
use crate::scan::read_what_is_left;
use crate::{Buffer, Disk, Entry, HardState, LogPosition, files, manifest};

/// How many files of cut bytes a log keeps. Older ones are deleted.
const KEPT_CUTS: usize = 8;

/// Cuts the torn write, brings the manifest up to date, and deletes what an interrupted step left behind.
pub(crate) async fn recover(disk: &dyn Disk, directory: &Path, inspection: Inspection) -> io::Result<Catalog> {
    let (torn_tail, hard_state) = (inspection.new_torn_tail(), inspection.hard_state());
    let Inspection { mut catalog, tail, changed, behind, replay, .. } = inspection;
    if changed {
        // A process that died may have left writes that can be read but are not yet durable.
        for segment in catalog.segments.iter().filter(|segment| segment.points.is_some()) {
            if let Some(file) = optional(disk.open(&Name::Segment(segment.id).within(directory)).await)? {
                file.sync().await?;
            }
        }
        catalog.generation += 1;
        if let Some(torn_tail) = torn_tail {
            let kept = !tail.torn.is_empty() && keep_aside(disk, directory, &tail.torn, catalog.generation).await?;
            let torn_tail = StoredTornTail { kept_generation: kept.then_some(catalog.generation), ..torn_tail };
            catalog.torn_tail = Some(torn_tail.merged_with(catalog.torn_tail));
        }
        catalog.spare = None;
        if !replay.entries.is_empty() {
            catalog.phase = Phase::Replaying;
            manifest::write(disk, directory, manifest::encode(&catalog), behind.unwrap_or(0)).await?;
            write_replayed(disk, directory, &mut catalog, replay.entries, hard_state).await?;
            catalog.generation += 1;
        }
        (catalog.phase, catalog.journal) = (Phase::Resting, None);
        manifest::write(disk, directory, manifest::encode(&catalog), behind.unwrap_or(0)).await?;
    }
    tidy(disk, directory, &catalog).await?;
    Ok(catalog)
}

/// Adds a journal's entries to the open segment, in the space that was allocated for them before they were journaled.
async fn write_replayed(
    disk: &dyn Disk,
    directory: &Path,
    catalog: &mut Catalog,
    entries: Vec<Entry>,
    hard_state: HardState,
) -> io::Result<()> {
    let mut write = PendingWrite::new(false);
    entries.into_iter().for_each(|entry| write.push(entry));
    let FinishedWrite { parts, header, records } = write.finish(catalog, hard_state);
    let path = Name::Segment(catalog.open().id).within(directory);
    // If the file has gone since, its earlier entries stay on record as damaged.
    let file = match optional(disk.open(&path).await)? {
        Some(file) => file,
        None => disk.create(&path).await?,
    };
    file.write_synced(header.synced_bytes, parts).await?;
    disk.sync_directory(directory).await?;
    catalog.apply(&header, &records);
    Ok(())
}

pub(super) async fn create(disk: &dyn Disk, directory: &Path, seed: u64) -> io::Result<Catalog> {
    remove::clear(disk, directory).await?;
    disk.create_directory(directory).await?;
    let first = Spare { id: SegmentId { number: 1, revision: 0 }, salt: fastrand::Rng::with_seed(!seed).u64(..) };
    let catalog = Catalog::new(LogPosition::default(), first);
    manifest::write(disk, directory, manifest::encode(&catalog), 0).await?;
    Ok(catalog)
}

/// Copies torn bytes to a file of their own. False if there is no room: a full disk must not keep a log shut, since
/// only an open log can drop segments.
async fn keep_aside(
    disk: &dyn Disk,
    directory: &Path,
    torn: &[(SegmentId, std::ops::Range<u64>)],
    generation: u64,
) -> io::Result<bool> {
    let mut parts = Vec::new();
    for (id, bytes) in torn {
        let file = disk.open(&Name::Segment(*id).within(directory)).await?;
        parts.push(
            Buffer::padded(&read_what_is_left(&*file, bytes.start, (bytes.end - bytes.start) as usize).await?).freeze(),
        );
    }
    match files::replace(disk, &Name::Cut(generation).within(directory), parts).await {
        Ok(()) => Ok(true),
        Err(error) if is_shortage(&error) => Ok(false),
        Err(error) => Err(error),
    }
}

async fn tidy(disk: &dyn Disk, directory: &Path, catalog: &Catalog) -> io::Result<()> {
    let mut cuts = 0;
    for entry in disk.list(directory).await?.iter().rev() {
        let path = directory.join(&entry.name);
        let is_stray = match Name::parse(&entry.name) {
            Some(Name::Cut(_)) => {
                cuts += 1;
                cuts > KEPT_CUTS
            }
            Some(name @ Name::Segment(id)) if catalog.needs(name) => {
                let bytes = catalog.find(id).map_or(entry.bytes, |at| catalog.segments[at].bytes);
                if entry.bytes > bytes {
                    disk.open(&path).await?.truncate(bytes).await?;
                }
                false
            }
            Some(name) => !catalog.needs(name),
            None => Name::is_temporary(&entry.name),
        };
        if is_stray {
            disk.remove(&path).await?;
        }
    }
    Ok(())
}
