//! Deleting a log that is not open. A manifest marks it as destroyed first, so a crash leaves the whole log or none.

use std::io;
use std::path::Path;

use crate::catalog::{Catalog, Phase, Spare};
use crate::error::optional;
use crate::names::{MANIFESTS, Name, SegmentId};
use crate::{Disk, LogPosition, OpenError, files, manifest};

pub(super) async fn remove(disk: &dyn Disk, directory: &Path) -> io::Result<()> {
    if !clear(disk, directory).await? {
        return Ok(());
    }
    match disk.remove_directory(directory).await {
        // Files that are not the log's are left to their owner.
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
        Err(error) => Err(error),
        Ok(()) => disk.sync_directory(files::parent(directory)).await,
    }
}

/// Marks a log as destroyed and deletes its files, the manifests last. False if there is no such directory.
pub(super) async fn clear(disk: &dyn Disk, directory: &Path) -> io::Result<bool> {
    let Some(entries) = optional(disk.list(directory).await)? else { return Ok(false) };
    match manifest::read(disk, directory).await {
        Ok(Some(stored)) => {
            let mut tombstone =
                Catalog::new(LogPosition::default(), Spare { id: SegmentId { number: 0, revision: 0 }, salt: 0 });
            (tombstone.generation, tombstone.phase) = (stored.catalog.generation + 1, Phase::Destroyed);
            manifest::write(disk, directory, manifest::encode(&tombstone), stored.behind.unwrap_or(0)).await?;
        }
        Ok(None) => {}
        Err(OpenError::Io(error)) => return Err(error),
        Err(other) => return Err(io::Error::other(other)),
    }
    let is_data = |name: &str| Name::parse(name).is_some() || Name::is_temporary(name);
    let (data, other): (Vec<_>, Vec<_>) = entries.into_iter().map(|entry| entry.name).partition(|name| is_data(name));
    let manifests: Vec<_> = other.into_iter().filter(|name| MANIFESTS.contains(&name.as_str())).collect();
    for names in [data, manifests].into_iter().filter(|names| !names.is_empty()) {
        for name in names {
            disk.remove(&directory.join(name)).await?;
        }
        disk.sync_directory(directory).await?;
    }
    Ok(true)
}
