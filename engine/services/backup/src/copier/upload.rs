//! Adds one backup to a place where backups are kept: its chunks, then its snapshot, and last its manifest.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use weirline_record::Offset;

use super::folder::Folder;
use super::layout::{BACKUPS, EVENTS, Listed, UNFINISHED, chunk_name, events_name, snapshot_name};
use super::lock::Lock;
use super::{Backup, Chunks, Error, Every, Manifest, Target};
use crate::{GroupId, Outline};

const PUTS_AT_ONCE: usize = 8;
/// An interrupted backup loses this much work at most.
const SAVE_INTERVAL_MS: u64 = 30_000;

pub(super) struct Upload<'a> {
    folder: &'a Folder,
    lock: &'a mut Lock,
    /// It uses no earlier backup's chunks.
    is_full: bool,
    puts: FuturesUnordered<LocalBoxFuture<'static, Result<(), Error>>>,
    saves: Every,
}

impl<'a> Upload<'a> {
    pub fn new(folder: &'a Folder, lock: &'a mut Lock, is_full: bool) -> Upload<'a> {
        let saves = Every::new(SAVE_INTERVAL_MS, &*folder.host);
        Upload { folder, lock, is_full, puts: FuturesUnordered::new(), saves }
    }

    async fn wait_for_puts(&mut self, most_left: usize) -> Result<(), Error> {
        while self.puts.len() > most_left {
            self.puts.next().await.transpose()?;
        }
        // This starts those that are new.
        while let Some(Some(done)) = self.puts.next().now_or_never() {
            done?;
        }
        Ok(())
    }

    /// The cluster's last backup, or else the one that it was restored from. Pruning would take a stranger's backups
    /// for older ones of this cluster, and an empty cluster's would push out those that it is to be restored from.
    ///
    /// If a cluster and one that was restored from it both go on adding, the original keeps the place.
    async fn parent(&self, listed: &[Listed], outline: &Outline) -> Result<Option<Manifest>, Error> {
        let (mut own, mut strangers) = (None, Vec::<Outline>::new());
        for &backup in listed.iter().rev() {
            match Manifest::decode(&self.folder.get(&backup.name()).await?) {
                Ok(found) if found.outline.cluster_id == outline.cluster_id => {
                    strangers.retain(|stranger| stranger.restored_from != Some(backup.id));
                    own.get_or_insert(found);
                    if strangers.is_empty() {
                        return Ok(own);
                    }
                }
                Ok(found) if own.is_none() && outline.restored_from == Some(backup.id) => return Ok(Some(found)),
                Ok(found) if own.is_none() => strangers.push(Outline { topics: Vec::new(), ..found.outline }),
                Ok(_) => {}
                Err(error) => self.folder.host.note(&format!("backup {} cannot be used: {error}", backup.number)),
            }
        }
        let Some(Outline { cluster, .. }) = strangers.first() else { return Ok(None) };
        let relation = if own.is_some() { "newer than this one's" } else { "and this one was not restored from them" };
        Err(Error::Failed(format!(
            "{} has the backups of another cluster ({cluster:?}), {relation}; name another place",
            self.folder.name
        )))
    }
}

impl Target for Upload<'_> {
    async fn earlier(&mut self, outline: &Outline) -> Result<(u64, Chunks), Error> {
        let listed = Listed::all(self.folder).await?;
        let parent = self.parent(&listed, outline).await?;
        let has_unfinished = self.folder.list(BACKUPS).await?.iter().any(|(name, _)| name == UNFINISHED);
        let unfinished = if has_unfinished { Manifest::decode(&self.folder.get(UNFINISHED).await?).ok() } else { None };
        // Its manifest may yet arrive, and must not pass for a later one.
        let used = listed.last().map(|last| last.number).max(unfinished.as_ref().map(|found| found.number));
        let number = used.map_or(1, |used| used + 1);
        // A full one goes on only with what no finished backup has.
        let shunned = parent.iter().filter(|_| self.is_full).flat_map(Manifest::all_chunks);
        let shunned = BTreeSet::from_iter(shunned.map(|(_, chunk)| chunk.id));
        let unfinished = unfinished.filter(|found| found.outline.cluster_id == outline.cluster_id);
        let newest = unfinished.into_iter().chain(parent).max_by_key(|found| found.number);
        let mut chunks = newest.map(|found| found.chunks).unwrap_or_default();
        let stored = BTreeMap::from_iter(self.folder.list(EVENTS).await?);
        for (&group, own) in &mut chunks {
            own.retain(|chunk| {
                !shunned.contains(&chunk.id) && stored.get(&chunk_name(group, chunk)) == Some(&chunk.bytes)
            });
        }
        Ok((number, chunks))
    }

    async fn put(&mut self, group: GroupId, from: Offset, packed: Bytes) -> Result<u64, Error> {
        let (folder, id) = (self.folder.clone(), self.folder.host.random());
        self.puts.push(Box::pin(async move { folder.put(&events_name(group, from, id), packed).await }));
        self.wait_for_puts(PUTS_AT_ONCE).await.map(|()| id)
    }

    async fn pass(&mut self, unfinished: &Manifest) -> Result<(), Error> {
        self.lock.keep().await?;
        if self.saves.is_due(&*self.folder.host) {
            self.wait_for_puts(0).await?;
            self.folder.put(UNFINISHED, unfinished.encode()).await?;
        }
        Ok(())
    }

    async fn finish(&mut self, backup: &Backup) -> Result<(), Error> {
        let id = backup.manifest.outline.id;
        self.folder.put(&snapshot_name(id), backup.snapshot.clone()).await?;
        self.wait_for_puts(0).await?;
        // If the next write fails and arrives later all the same, this has kept its chunks from being pruned.
        let manifest = backup.manifest.encode();
        self.folder.put(UNFINISHED, manifest.clone()).await?;
        self.lock.check().await?;
        let name = Listed { number: backup.manifest.number, id }.name();
        self.folder.put(&name, manifest).await?;
        if let Err(error) = self.lock.check().await {
            let _ = self.folder.delete(&name).await;
            return Err(error);
        }
        // One that stays names only what the newest backup does.
        let _ = self.folder.delete(UNFINISHED).await;
        Ok(())
    }
}
