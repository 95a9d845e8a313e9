//! The manifest on disk: two files with the same content, overwritten one after the other.
//!
//! A crash tears at most one, and nothing relies on a manifest before both hold it. Overwriting takes no new space, so
//! a log on a full disk can still recover and drop segments.

use std::io;
use std::path::Path;

use bytes::Bytes;

use crate::catalog::{Catalog, JournalCut};
use crate::error::optional;
use crate::format::VERSION;
use crate::journal::Link;
use crate::names::MANIFESTS;
use crate::{Disk, OpenError, files};

/// Of a manifest that speaks of a journal, after the catalog. Any other is written as version 1.
const JOURNAL_VERSION: u32 = 2;

pub(crate) struct Stored {
    pub catalog: Catalog,
    /// The copy that is older or bad, if they differ.
    pub behind: Option<usize>,
    pub is_bad: bool,
}

async fn read_copies(disk: &dyn Disk, directory: &Path) -> Result<[Option<Catalog>; 2], OpenError> {
    let mut copies = [None, None];
    for (name, copy) in MANIFESTS.iter().zip(&mut copies) {
        let file = directory.join(name);
        let Some(bytes) = files::read_whole(disk, &file).await? else { continue };
        let Some((version, content)) = files::unframe(&bytes) else { continue };
        if version > JOURNAL_VERSION {
            return Err(OpenError::Newer { file, version });
        }
        *copy = decode(version, &content).filter(|catalog| !catalog.segments.is_empty());
    }
    Ok(copies)
}

fn decode(version: u32, content: &[u8]) -> Option<Catalog> {
    let (mut catalog, rest) = postcard::take_from_bytes::<Catalog>(content).ok()?;
    if version == JOURNAL_VERSION {
        let cut: Option<JournalCut>;
        (catalog.journal, cut) = postcard::from_bytes(rest).ok()?;
        catalog.torn_tail.iter_mut().for_each(|torn_tail| torn_tail.journal = cut);
    }
    Some(catalog)
}

/// The journals that either copy names: one that is being written may be newer than what a crash would leave.
pub(crate) async fn links(disk: &dyn Disk, directory: &Path) -> io::Result<Vec<Link>> {
    let copies = read_copies(disk, directory).await.map_err(io::Error::other)?;
    Ok(copies.iter().flatten().filter_map(|catalog| catalog.journal).collect())
}

/// The newer of the good copies.
pub(crate) async fn read(disk: &dyn Disk, directory: &Path) -> Result<Option<Stored>, OpenError> {
    let mut copies = read_copies(disk, directory).await?;
    let is_bad = copies.iter().any(Option::is_none);
    let [first, second] = copies.each_ref().map(|copy| copy.as_ref().map(|catalog| catalog.generation));
    let newer = usize::from(second > first);
    let behind = (first != second).then_some(1 - newer);
    Ok(copies[newer].take().map(|catalog| Stored { catalog, behind, is_bad }))
}

pub(crate) fn encode(catalog: &Catalog) -> Bytes {
    let (version, content) = match (catalog.journal, catalog.torn_tail.and_then(|torn_tail| torn_tail.journal)) {
        (None, None) => (VERSION, postcard::to_stdvec(catalog)),
        journal => (JOURNAL_VERSION, postcard::to_stdvec(&(catalog, journal))),
    };
    files::frame(version, &[&content.expect("a catalog is plain numbers")])
}

/// Writes both copies, starting with `first`: the only good one must be the last to be overwritten.
pub(crate) async fn write(disk: &dyn Disk, directory: &Path, encoded: Bytes, first: usize) -> io::Result<()> {
    let mut copies = Vec::new();
    let mut grew = false;
    for name in [MANIFESTS[first], MANIFESTS[1 - first]] {
        let path = directory.join(name);
        let file = match optional(disk.open(&path).await)? {
            Some(file) => file,
            None => disk.create(&path).await?,
        };
        if file.size().await? < encoded.len() as u64 {
            file.allocate(encoded.len() as u64).await?;
            grew = true;
        }
        copies.push(file);
    }
    if grew {
        disk.sync_directory(directory).await?;
    }
    for file in copies {
        // Whatever its kind, an error here may have left half a manifest: it must not pass for a mere shortage.
        file.write_synced(0, vec![encoded.clone()]).await.map_err(io::Error::other)?;
    }
    Ok(())
}
