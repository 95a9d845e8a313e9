//! The names of the objects in a place where backups are kept. No name is used twice, but [`UNFINISHED`].

use weirline_record::Offset;

use super::folder::Folder;
use super::{Chunk, Error, Manifest};
use crate::GroupId;

/// The manifests. A backup exists once its manifest does.
pub(super) const BACKUPS: &str = "backups";
pub(super) const SNAPSHOTS: &str = "snapshots";
/// The chunks.
pub(super) const EVENTS: &str = "events";
pub(super) const LOCKS: &str = "locks";
/// The manifest of a backup that is under way or was interrupted, as far as it has got.
pub(super) const UNFINISHED: &str = "backups/unfinished";

/// What a manifest's name says.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Listed {
    pub number: u64,
    pub id: u64,
}

impl Listed {
    pub fn name(self) -> String {
        format!("{BACKUPS}/{:010}-{:016x}", self.number, self.id)
    }

    fn parse(name: &str) -> Option<Listed> {
        let (number, id) = name.rsplit_once('/')?.1.split_once('-')?;
        let listed = Listed { number: number.parse().ok()?, id: u64::from_str_radix(id, 16).ok()? };
        Some(listed).filter(|listed| listed.name() == name)
    }

    /// The oldest first.
    pub async fn all(folder: &Folder) -> Result<Vec<Listed>, Error> {
        Ok(folder.list(BACKUPS).await?.iter().filter_map(|(name, _)| Listed::parse(name)).collect())
    }

    pub async fn read(self, folder: &Folder) -> Result<Manifest, Error> {
        let unusable = |error| Error::Failed(format!("{} cannot be used: {error}", folder.path(&self.name())));
        Manifest::decode(&folder.get(&self.name()).await?).map_err(unusable)
    }
}

pub(super) fn snapshot_name(id: u64) -> String {
    format!("{SNAPSHOTS}/{id:016x}")
}

pub(super) fn events_name(GroupId { topic, partition }: GroupId, from: Offset, id: u64) -> String {
    format!("{EVENTS}/{topic}-{partition}-{:020}-{id:016x}", from.0)
}

pub(super) fn chunk_name(group: GroupId, chunk: &Chunk) -> String {
    events_name(group, chunk.offsets.start, chunk.id)
}

pub(super) fn is_id(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether it goes unless a backup needs it: a chunk, a snapshot, or what an interrupted write has left. A user's own
/// files in the same place are left alone.
pub(super) fn is_prunable(name: &str) -> bool {
    if let Some((meant, _)) = name.split_once('#') {
        return is_prunable(meant) || Listed::parse(meant).is_some() || super::lock::parse(meant).is_some();
    }

    match name.split_once('/').map(|(folder, rest)| (folder, Vec::from_iter(rest.split('-')))) {
        Some((SNAPSHOTS, parts)) => matches!(parts[..], [id] if is_id(id)),
        Some((EVENTS, parts)) => matches!(parts[..], [_, _, from, id] if from.len() == 20 && is_id(id)),
        _ => name == UNFINISHED,
    }
}
