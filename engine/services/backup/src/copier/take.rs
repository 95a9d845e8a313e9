//! Takes a backup, and copies only what its target lacks.
//!
//! The cluster keeps what has yet to be copied. If a purge, a deletion or a lapse takes some away all the same, a newer
//! snapshot is taken and what has changed is copied. So a backup has no gap, or it fails.

use std::ops::Range;

use bytes::Bytes;
use weirline_control::Uncopied;
use weirline_record::Offset;

use super::manifest::fingerprint;
use super::{Backup, Call, Chunk, Chunks, Cluster, Error, Every, Host, Manifest};
use crate::{GroupId, Outline, PartitionCopy, Piece, Progress, Snapshot, pack_piece};

/// The most snapshots that one backup takes.
const ROUNDS: u32 = 5;
/// A chunk takes no further piece once it has this much, before it is packed.
const CHUNK_BYTES: usize = 4 << 20;
const REPORT_INTERVAL_MS: u64 = 5_000;

/// Where a backup goes.
pub trait Target {
    /// The new backup's number, and the chunks that it has of this cluster.
    fn earlier(&mut self, outline: &Outline) -> impl Future<Output = Result<(u64, Chunks), Error>>;
    /// Stores a packed piece, at the latest in [`Target::finish`], and gives the id of its chunk.
    fn put(&mut self, group: GroupId, from: Offset, packed: Bytes) -> impl Future<Output = Result<u64, Error>>;
    /// Called after each step, with all that is known so far.
    fn pass(&mut self, _unfinished: &Manifest) -> impl Future<Output = Result<(), Error>> {
        std::future::ready(Ok(()))
    }
    fn finish(&mut self, backup: &Backup) -> impl Future<Output = Result<(), Error>>;
}

pub async fn take(cluster: &impl Cluster, host: &dyn Host, target: &mut impl Target) -> Result<Manifest, Error> {
    let (mut earlier, mut rounds) = (None, 0);
    loop {
        let backup = host.random();
        let round =
            Round { cluster, host, backup, uncopied: Uncopied::new(), reports: Every::new(REPORT_INTERVAL_MS, host) };
        let outcome = round.run(target, &mut earlier).await;
        // If the cluster does not hear it, the backup lapses.
        let over = Progress { backup, uncopied: Uncopied::new(), is_stored: outcome.is_ok() };
        let _ = cluster.call(Call::Report(over.encode())).await;
        rounds += 1;
        match outcome {
            Err(Error::Gone(cause)) if rounds < ROUNDS => host.note(&format!("{cause}; taking a newer snapshot")),
            Err(Error::Gone(cause)) => {
                let advice = "try again when the deleting has stopped";
                return Err(Error::Failed(format!(
                    "each of {ROUNDS} attempts was overtaken; {advice}. The last: {cause}"
                )));
            }
            other => return other,
        }
    }
}

/// The work for one snapshot.
struct Round<'a, C> {
    cluster: &'a C,
    host: &'a dyn Host,
    backup: u64,
    uncopied: Uncopied,
    reports: Every,
}

impl<C: Cluster> Round<'_, C> {
    /// `earlier` has what the last round copied, and gets what this one has if it is overtaken.
    async fn run(mut self, target: &mut impl Target, earlier: &mut Option<Manifest>) -> Result<Manifest, Error> {
        let snapshot = self.cluster.call(Call::Snapshot(self.backup)).await?;
        let decoded =
            Snapshot::decode(&snapshot).map_err(|it| Error::Failed(format!("the snapshot is unusable: {it}")));
        let outline = decoded?.outline;
        let ((number, mut chunks), added_bytes) = match earlier.take() {
            Some(Manifest { number, chunks, added_bytes, .. }) => ((number, chunks), added_bytes),
            None => (target.earlier(&outline).await?, 0),
        };
        let mut usable = Chunks::new();
        for (group, _, copy) in outline.partitions() {
            let mut own = chunks.remove(&group).unwrap_or_default();
            own.retain(|it| {
                it.offsets.end > copy.offsets.start
                    && it.offsets.end <= copy.offsets.end
                    && it.rewrites == copy.rewrites.stamp(&it.offsets)
            });
            usable.insert(group, own);
            self.uncopied.insert(group, copy.offsets.start);
        }
        let snapshot_bytes = snapshot.len() as u64;
        let mut manifest = Manifest { number, outline: outline.clone(), chunks: usable, snapshot_bytes, added_bytes };

        let mut overtaken = None;
        for (group, topic, copy) in outline.partitions() {
            let copied = self.copy_partition(target, &mut manifest, group, copy).await;
            match copied.map_err(|error| error.within(format_args!("cannot copy topic {:?}", topic.name))) {
                // The other partitions go on, so that the next round is short.
                Err(gone @ Error::Gone(_)) => overtaken = Some(gone),
                other => other?,
            }
            self.uncopied.remove(&group);
        }
        if let Some(gone) = overtaken {
            *earlier = Some(manifest);
            return Err(gone);
        }
        manifest.check_whole().map_err(|cause| Error::Failed(format!("the backup {cause}")))?;
        let backup = Backup { manifest, snapshot };
        target.finish(&backup).await?;
        Ok(backup.manifest)
    }

    async fn copy_partition(
        &mut self,
        target: &mut impl Target,
        manifest: &mut Manifest,
        group: GroupId,
        copy: &PartitionCopy,
    ) -> Result<(), Error> {
        self.drop_foreign(group, copy, manifest.chunks.entry(group).or_default()).await?;
        let (mut at, mut from) = (0, copy.offsets.start);
        while from < copy.offsets.end {
            let next = manifest.chunks_of(group).get(at).map(|chunk| chunk.offsets.clone());
            from = match next {
                Some(next) if next.start <= from => next.end,
                _ => {
                    self.uncopied.insert(group, from);
                    let piece = self.gather(group, copy, from..next.map_or(copy.offsets.end, |it| it.start)).await?;
                    let packed = pack_piece(&piece);
                    let bytes = packed.len() as u64;
                    let chunk = Chunk::of(&piece, target.put(group, from, packed).await?, bytes);
                    let chunk = Chunk { rewrites: copy.rewrites.stamp(&chunk.offsets), ..chunk };
                    manifest.chunks.entry(group).or_default().insert(at, chunk);
                    manifest.added_bytes += bytes;
                    target.pass(manifest).await?;
                    piece.end()
                }
            };
            at += 1;
        }
        target.pass(manifest).await
    }

    /// Drops the chunks of another history, in which the same offsets named other events: after a restore, a repair, or
    /// the return of an old copy of the disks. Those that compaction has rewritten are known by their stamps.
    async fn drop_foreign(&mut self, group: GroupId, copy: &PartitionCopy, own: &mut Vec<Chunk>) -> Result<(), Error> {
        let is_stamped = |chunk: &Chunk| chunk.rewrites != 0;
        while own.pop_if(|chunk| !is_stamped(chunk) && chunk.last.is_none()).is_some() {}
        let Some((offsets, expected)) = own.last().filter(|it| !is_stamped(it)).and_then(|it| it.last.clone()) else {
            return Ok(());
        };
        let is_same = offsets.start >= copy.offsets.start
            && self.export(group, copy, offsets).await?.spans.first().map(fingerprint) == Some(expected);
        #[cfg(feature = "planted-faults")]
        let is_same = is_same || crate::planted::TRUST_EARLIER_CHUNKS.get();
        own.retain(|chunk| is_same || is_stamped(chunk));
        Ok(())
    }

    /// The first chunk of `wanted`.
    async fn gather(&mut self, group: GroupId, copy: &PartitionCopy, wanted: Range<Offset>) -> Result<Piece, Error> {
        let mut whole = Piece { group, from: wanted.start, expired: 0, spans: Vec::new() };
        let (mut from, mut bytes) = (wanted.start, 0);
        while from < wanted.end && bytes < CHUNK_BYTES {
            let piece = self.export(group, copy, from..wanted.end).await?;
            from = piece.end();
            bytes += piece.spans.iter().map(|span| span.batch.len() + size_of_val(span)).sum::<usize>();
            whole.spans.extend(piece.spans);
        }
        Ok(whole)
    }

    async fn export(&mut self, group: GroupId, copy: &PartitionCopy, offsets: Range<Offset>) -> Result<Piece, Error> {
        if self.reports.is_due(self.host) {
            let progress = Progress { backup: self.backup, uncopied: self.uncopied.clone(), is_stored: false };
            self.cluster.call(Call::Report(progress.encode())).await?;
        }
        let call = Call::Export { group, offsets: offsets.clone(), rewrites: copy.rewrites.stamp(&offsets) };
        let piece = Piece::decode(&self.cluster.call(call).await?);
        let piece = piece.map_err(|error| Error::Failed(format!("the server's piece is unusable: {error}")))?;
        if (piece.group, piece.from) != (group, offsets.start) || piece.end() == piece.from || piece.end() > offsets.end
        {
            return Err(Error::Failed("the server sent another piece than was asked for".into()));
        }
        match piece.expired {
            0 => Ok(piece),
            _ => Err(Error::Gone("events were deleted before they were copied".into())),
        }
    }
}
