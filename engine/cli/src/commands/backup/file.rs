//! A backup in one file: a tar archive of packed pieces, and last the snapshot that they belong to.
//!
//! Every member has its own version and checksum. A piece takes the place of earlier ones with the same offsets. A file
//! that lacks a piece or the snapshot does not pass for a backup.

use std::fs::{self, File, OpenOptions};
use std::io::{BufReader, BufWriter, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use weirline_backup::copier::{Backup, Chunk, Chunks, Error, Manifest, Source, Target};
use weirline_backup::{GroupId, MAX_PIECE_BYTES, MAX_SNAPSHOT_BYTES, Outline, Snapshot, decode_piece};
use weirline_record::Offset;

const SNAPSHOT: &str = "snapshot";

/// Writes under a temporary name, so that a file with the real one is always whole.
pub struct Writer {
    archive: tar::Builder<BufWriter<File>>,
    partial: PathBuf,
    path: PathBuf,
}

impl Writer {
    pub fn create(path: &Path) -> anyhow::Result<Writer> {
        let partial = path.with_added_extension("partial");
        let _ = fs::remove_file(&partial);
        // It holds every tenant's events, and the secrets of webhooks.
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&partial);
        let file = file.with_context(|| format!("cannot create {}", partial.display()))?;
        Ok(Writer { archive: tar::Builder::new(BufWriter::new(file)), partial, path: path.to_owned() })
    }

    /// A later backup to the same name takes the temporary one over.
    fn owns_partial(&self) -> bool {
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        let own = self.archive.get_ref().get_ref().metadata().map(identity).ok();
        own.is_some() && own == fs::metadata(&self.partial).map(identity).ok()
    }

    fn add(&mut self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o600);
        let added = self.archive.append_data(&mut header, name, bytes);
        added.map_err(|error| Error::Failed(format!("cannot write {}: {error}", self.partial.display())))
    }
}

impl Target for Writer {
    async fn earlier(&mut self, _: &Outline) -> Result<(u64, Chunks), Error> {
        Ok((0, Chunks::new()))
    }

    /// A reader finds the chunks by itself, so they need no ids.
    async fn put(&mut self, GroupId { topic, partition }: GroupId, from: Offset, packed: Bytes) -> Result<u64, Error> {
        self.add(&format!("partitions/{topic}-{partition}/{:020}", from.0), &packed).map(|()| 0)
    }

    async fn finish(&mut self, backup: &Backup) -> Result<(), Error> {
        self.add(SNAPSHOT, &backup.snapshot)?;
        let mut store = || {
            self.archive.finish()?;
            std::io::Write::flush(self.archive.get_mut())?;
            self.archive.get_ref().get_ref().sync_all()?;
            if !self.owns_partial() {
                return Err(std::io::Error::other("another backup is writing the same file"));
            }
            fs::rename(&self.partial, &self.path)?;
            File::open(std::path::absolute(&self.path)?.parent().unwrap_or(Path::new("/")))?.sync_all()
        };
        store().map_err(|error| Error::Failed(format!("cannot write {}: {error}", self.path.display())))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.owns_partial() {
            let _ = fs::remove_file(&self.partial);
        }
    }
}

/// A chunk's id is its position in the file.
pub struct Reader {
    file: File,
    path: PathBuf,
}

impl Reader {
    /// Checks the whole file.
    pub fn open(path: &Path) -> anyhow::Result<(Reader, Backup)> {
        let shown = path.display();
        let file = File::open(path).with_context(|| format!("cannot read {shown}"))?;
        let is_file = file.metadata()?.is_file();
        ensure!(is_file, "{shown} is not a file; a backup is read twice, so it cannot come from a pipe");
        let backup = read(&file, path)?;
        backup.manifest.check_whole().map_err(|cause| anyhow!("{shown} {cause}"))?;
        Ok((Reader { file, path: path.to_owned() }, backup))
    }
}

impl Source for Reader {
    fn name_of(&self, _: GroupId, chunk: &Chunk) -> String {
        format!("byte {} of {}", chunk.id, self.path.display())
    }

    async fn get(&self, group: GroupId, chunk: &Chunk) -> Result<Bytes, Error> {
        let mut bytes = vec![0; chunk.bytes as usize];
        let read = self.file.read_exact_at(&mut bytes, chunk.id);
        read.map_err(|error| Error::Failed(format!("cannot read {}: {error}", self.name_of(group, chunk))))?;
        Ok(bytes.into())
    }
}

fn read(file: &File, path: &Path) -> anyhow::Result<Backup> {
    let (shown, mut archive, mut found) = (path.display(), tar::Archive::new(BufReader::new(file)), Chunks::new());
    for (index, entry) in archive.entries()?.enumerate() {
        // The library's own words would quote the bytes that it found.
        let Ok(mut entry) = entry else {
            ensure!(index > 0, "{shown} is not a Weirline backup; if it is compressed, unpack it first");
            bail!("{shown} is damaged or cut short after member {index}");
        };
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let bad = || format!("{shown} cannot be used: member {name:?}");
        let (mut bytes, most) = (Vec::new(), if name == SNAPSHOT { MAX_SNAPSHOT_BYTES } else { MAX_PIECE_BYTES });
        entry.by_ref().take(most as u64).read_to_end(&mut bytes).with_context(bad)?;
        ensure!(bytes.len() as u64 == entry.size(), "{} is cut short, or is no part of a backup", bad());
        if name != SNAPSHOT {
            let piece = decode_piece(&bytes).with_context(bad)?;
            add(found.entry(piece.group).or_default(), Chunk::of(&piece, entry.raw_file_position(), entry.size()));
            continue;
        }
        let outline = Snapshot::decode(&bytes).with_context(bad)?.outline;
        // The file also has what was deleted while it was written.
        let chunks = Chunks::from_iter(outline.partitions().map(|(group, _, copy)| {
            let mut own = found.remove(&group).unwrap_or_default();
            own.retain(|chunk| chunk.offsets.end > copy.offsets.start && chunk.offsets.start < copy.offsets.end);
            (group, own)
        }));
        let manifest = Manifest { number: 0, outline, chunks, snapshot_bytes: entry.size(), added_bytes: 0 };
        return Ok(Backup { manifest, snapshot: bytes.into() });
    }
    bail!("{shown} is cut short, or is not a Weirline backup: it has no snapshot")
}

fn add(chunks: &mut Vec<Chunk>, new: Chunk) {
    let first = chunks.partition_point(|chunk| chunk.offsets.end <= new.offsets.start);
    let count = chunks[first..].partition_point(|chunk| chunk.offsets.start < new.offsets.end);
    chunks.splice(first..first + count, [new]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backup_whose_file_another_has_taken_over_fails_and_leaves_that_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("b.tar");
        let (first, second) = (Writer::create(&path).unwrap(), Writer::create(&path).unwrap());
        assert_eq!((first.owns_partial(), second.owns_partial()), (false, true));
        drop(first);
        assert!(second.partial.exists());
    }
}
