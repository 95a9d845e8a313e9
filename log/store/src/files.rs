//! Small files that are replaced as a whole, with a version and a checksum.
//!
//! A file holds its content twice, so that one bad block costs nothing. The frame around the content is the same in
//! every version, which is how a newer file is told from a damaged one.

use std::io;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut, Bytes};

use crate::error::optional;
use crate::scan::read_what_is_left;
use crate::{Buffer, Disk};

const MAGIC: &[u8; 8] = b"WEIRLINE";
const FRAME_HEADER_BYTES: usize = 24;
pub(crate) const TEMPORARY_SUFFIX: &str = ".tmp";

/// Why a small file was not read.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("{} is damaged: no copy in it passes its checksum", file.display())]
    Damaged { file: PathBuf },
    #[error("{} has format version {version}, which needs a newer Weirline", file.display())]
    Newer { file: PathBuf, version: u32 },
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// Replaces the file at `path`, durably. A crash leaves either the old content or the new.
pub async fn write_atomic(disk: &dyn Disk, path: &Path, version: u32, content: &[u8]) -> io::Result<()> {
    replace(disk, path, vec![frame(version, &[content]), frame(version, &[content])]).await
}

/// The version and content of a file from [`write_atomic`], or `None` if there is no file.
pub async fn read_checked(
    disk: &dyn Disk,
    path: &Path,
    newest_version: u32,
) -> Result<Option<(u32, Bytes)>, FileError> {
    Ok(read_copies(disk, path, newest_version).await?.map(|copies| (copies.version, copies.content)))
}

pub(crate) struct Copies {
    pub version: u32,
    pub content: Bytes,
    /// Where a bad copy starts, if there is one.
    pub bad_at: Option<u64>,
}

pub(crate) async fn read_copies(disk: &dyn Disk, path: &Path, newest: u32) -> Result<Option<Copies>, FileError> {
    let Some(bytes) = read_whole(disk, path).await? else { return Ok(None) };
    let half = bytes.len() / 2;
    let second = unframe(&bytes.slice(half..)).filter(|_| half > 0);
    let ((version, content), bad_at) = match (unframe(&bytes), second) {
        (Some(first), second) => (first, second.is_none().then_some(half as u64)),
        (None, Some(second)) => (second, Some(0)),
        (None, None) => return Err(FileError::Damaged { file: path.to_owned() }),
    };
    if version > newest {
        return Err(FileError::Newer { file: path.to_owned(), version });
    }
    Ok(Some(Copies { version, content, bad_at }))
}

pub(crate) async fn read_whole(disk: &dyn Disk, path: &Path) -> io::Result<Option<Bytes>> {
    let Some(file) = optional(disk.open(path).await)? else { return Ok(None) };
    let size = file.size().await?;
    read_what_is_left(&*file, 0, size as usize).await.map(Some)
}

/// Replaces the file at `path` with `parts`. Each is a write of its own, so that one stray write spoils only one.
pub(crate) async fn replace(disk: &dyn Disk, path: &Path, parts: Vec<Bytes>) -> io::Result<()> {
    let mut temporary = path.as_os_str().to_owned();
    temporary.push(TEMPORARY_SUFFIX);
    let temporary = PathBuf::from(temporary);
    let file = disk.create(&temporary).await?;
    let written = async {
        file.allocate(parts.iter().map(|part| part.len() as u64).sum()).await?;
        let mut position = 0;
        for part in parts {
            let length = part.len() as u64;
            file.write(position, vec![part]).await?;
            position += length;
        }
        file.sync().await
    };
    if let Err(error) = written.await {
        // The first error is the one to report; a leftover is replaced by the next attempt.
        let _ = disk.remove(&temporary).await;
        return Err(error);
    }
    disk.rename(&temporary, path).await?;
    disk.sync_directory(parent(path)).await
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// `parts`, joined, behind a header, in whole blocks.
pub(crate) fn frame(version: u32, parts: &[&[u8]]) -> Bytes {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    let mut header = [0; FRAME_HEADER_BYTES];
    let mut fields = &mut header[..];
    fields.put_slice(MAGIC);
    fields.put_u32_le(0);
    fields.put_u32_le(version);
    fields.put_u64_le(length as u64);
    let mut buffer = Buffer::with_capacity(FRAME_HEADER_BYTES + length);
    buffer.extend_from_slice(&header);
    parts.iter().for_each(|part| buffer.extend_from_slice(part));
    let checksum = crc32fast::hash(&buffer[12..]);
    buffer[8..12].copy_from_slice(&checksum.to_le_bytes());
    buffer.pad();
    buffer.freeze()
}

/// The version and content of the frame that `bytes` starts with.
pub(crate) fn unframe(bytes: &Bytes) -> Option<(u32, Bytes)> {
    let mut fields = bytes.get(..FRAME_HEADER_BYTES)?.strip_prefix(MAGIC)?;
    let (checksum, version, length) = (fields.get_u32_le(), fields.get_u32_le(), fields.get_u64_le());
    let end = usize::try_from(length).ok()?.checked_add(FRAME_HEADER_BYTES)?;
    (crc32fast::hash(bytes.get(12..end)?) == checksum).then(|| (version, bytes.slice(FRAME_HEADER_BYTES..end)))
}
