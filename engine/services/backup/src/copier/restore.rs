//! Sends a backup to a cluster: all of it, or one topic.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use weirline_record::Offset;

use super::{Call, Chunk, Cluster, Error, Manifest};
use crate::{GroupId, PartitionCopy, Piece, Renumbering, decode_piece, pack_piece};

const FETCHED_AT_ONCE: usize = 4;

/// All of a backup but its events.
#[derive(Clone)]
pub struct Backup {
    pub manifest: Manifest,
    /// An encoded [`Snapshot`](crate::Snapshot).
    pub snapshot: Bytes,
}

/// Where a backup's events come from.
pub trait Source {
    /// For a person to read.
    fn name_of(&self, group: GroupId, chunk: &Chunk) -> String;
    fn get(&self, group: GroupId, chunk: &Chunk) -> impl Future<Output = Result<Bytes, Error>>;
}

async fn fetch(source: &impl Source, group: GroupId, chunk: &Chunk) -> Result<(Piece, Bytes), Error> {
    let bytes = source.get(group, chunk).await?;
    let unusable = |cause: String| Error::Failed(format!("{} cannot be used: {cause}", source.name_of(group, chunk)));
    match decode_piece(&bytes) {
        Ok(piece) if piece.group == group && chunk.offsets == (piece.from..piece.end()) => Ok((piece, bytes)),
        Ok(_) => Err(unusable("it has other events than its backup says".into())),
        Err(error) => Err(unusable(error.to_string())),
    }
}

/// Reads every chunk.
pub async fn check(source: &impl Source, manifest: &Manifest) -> Result<(), Error> {
    let fetched = stream::iter(manifest.all_chunks()).map(|(group, chunk)| fetch(source, group, chunk));
    fetched.buffered(FETCHED_AT_ONCE).map_ok(drop).try_collect().await
}

pub async fn restore(cluster: &impl Cluster, source: &impl Source, backup: &Backup) -> Result<(), Error> {
    cluster.call(Call::Begin(backup.snapshot.clone())).await?;
    let rest = async {
        for (group, _, copy) in backup.manifest.outline.partitions() {
            fill(cluster, source, &backup.manifest, (group, copy), group).await?;
        }
        cluster.call(Call::Finish(backup.snapshot.clone())).await.map(drop)
    };
    rest.await.map_err(|error| error.within("the restore is unfinished, and goes on if this command is run again"))
}

/// Restores `topic` as `name`.
pub async fn restore_topic(
    cluster: &impl Cluster,
    source: &impl Source,
    backup: &Backup,
    (topic, name): (&str, &str),
) -> Result<Renumbering, Error> {
    let begin = Call::BeginTopic { snapshot: backup.snapshot.clone(), topic: topic.to_owned(), name: name.to_owned() };
    let places = Renumbering::decode(&cluster.call(begin).await?);
    let places = places.map_err(|error| Error::Failed(format!("the server's answer is unusable: {error}")))?;
    let rest = async {
        for (group, _, copy) in backup.manifest.outline.partitions() {
            if let Some(&topic) = places.logs.get(&group.topic) {
                fill(cluster, source, &backup.manifest, (group, copy), GroupId { topic, ..group }).await?;
            }
        }
        cluster.call(Call::FinishTopic { snapshot: backup.snapshot.clone(), topic: places.topic }).await
    };
    let advice = format!("the restore is unfinished; run this command again, or delete topic {name:?}");
    rest.await.map_err(|error| error.within(advice))?;
    Ok(places)
}

/// Copies a partition of the backup into the log `into`.
async fn fill(
    cluster: &impl Cluster,
    source: &impl Source,
    manifest: &Manifest,
    (group, copy): (GroupId, &PartitionCopy),
    into: GroupId,
) -> Result<(), Error> {
    let chunks = manifest.chunks_of(group);
    let expired = chunks.first().map_or(copy.offsets.end, |first| first.offsets.start).0;
    if expired > 0 {
        cluster.call(Call::Import(Piece { group: into, from: Offset(0), expired, spans: Vec::new() }.encode())).await?;
    }
    let mut fetched = stream::iter(chunks).map(|chunk| fetch(source, group, chunk)).buffered(FETCHED_AT_ONCE);
    while let Some((piece, bytes)) = fetched.try_next().await? {
        let bytes = if into == group { bytes } else { pack_piece(&Piece { group: into, ..piece }) };
        cluster.call(Call::Import(bytes)).await?;
    }
    Ok(())
}
