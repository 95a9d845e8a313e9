//! One file of the trace index or the id index: a header that says where each bucket of hashes starts, then pages of entries.
//!
//! A look-up reads a page or two, whatever the file's size. The header and each page have a checksum, and a page's
//! depends on the header's, so nothing that is torn or out of place passes. `docs/disk-format.md` gives the bytes.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::{Buf, BufMut};
use weirline_store::{BLOCK_BYTES, Buffer, Disk, DiskFile};

use super::Subject;

const MAGIC: &[u8; 8] = b"WEIRTRCE";
const VERSION: u32 = 1;
/// The magic and the checksum, which covers the rest of the header.
const CHECKED_FROM: usize = 12;
const FIXED_HEADER_BYTES: usize = 36;
/// The last eight bytes of a page are its checksum.
const PAGE_ENTRIES: usize = BLOCK_BYTES / 8 - 1;
const BUCKET_ENTRIES: usize = 256;
const PAGES_A_READ: usize = 256;
/// How many entries are handled between two yields.
const STRIDE: usize = 1 << 15;
/// The most entries that a merge gathers, which bounds its memory.
pub(super) const MOST_ENTRIES: usize = 1 << 21;

pub(super) struct IndexFile {
    pub path: PathBuf,
    pub offsets: Range<u64>,
    pub bytes: u64,
    /// It covers nothing any more, and the keeper will delete it.
    pub damaged: Cell<bool>,
    pub opened: RefCell<Option<Rc<Opened>>>,
}

pub(super) struct Opened {
    file: Rc<dyn DiskFile>,
    checksum: u32,
    bucket_bits: u32,
    /// The first entry of each bucket, and last the number of entries.
    starts: Vec<u32>,
}

fn bucket_bits_for(entries: usize) -> u32 {
    (entries / BUCKET_ENTRIES).next_power_of_two().ilog2()
}

fn header_bytes(bucket_bits: u32) -> usize {
    (FIXED_HEADER_BYTES + 4 * ((1 << bucket_bits) + 1)).next_multiple_of(BLOCK_BYTES)
}

fn bucket_of(hash: u32, bucket_bits: u32) -> usize {
    (u64::from(hash) >> (32 - bucket_bits)) as usize
}

fn page_checksum(header_checksum: u32, number: usize, entries: &[u8]) -> [u8; 8] {
    let mut hasher = crc32fast::Hasher::new_with_initial(header_checksum ^ number as u32);
    hasher.update(entries);
    u64::from(hasher.finalize()).to_le_bytes()
}

fn damaged(cause: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.into())
}

/// The bytes of a file. Entries of one bucket keep their order. `pause` is awaited now and then.
async fn encode(offsets: &Range<u64>, entries: &[u64], pause: impl AsyncFn()) -> Buffer {
    let bits = bucket_bits_for(entries.len());
    let bucket = |entry: u64| bucket_of((entry >> 32) as u32, bits);
    let mut starts = vec![0u32; (1 << bits) + 1];
    for stride in entries.chunks(STRIDE) {
        stride.iter().for_each(|&entry| starts[bucket(entry) + 1] += 1);
        pause().await;
    }
    (1..starts.len()).for_each(|at| starts[at] += starts[at - 1]);

    let mut header = Vec::with_capacity(header_bytes(bits));
    header.put_slice(MAGIC);
    header.put_u32_le(0);
    header.put_u32_le(VERSION);
    header.put_u64_le(offsets.start);
    header.put_u64_le(offsets.end);
    header.put_u32_le(bits);
    starts.iter().for_each(|&start| header.put_u32_le(start));
    header.resize(header_bytes(bits), 0);
    let checksum = crc32fast::hash(&header[CHECKED_FROM..]);
    header[MAGIC.len()..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());

    let page_bytes = entries.len().div_ceil(PAGE_ENTRIES) * BLOCK_BYTES;
    let mut buffer = Buffer::with_capacity(header.len() + page_bytes);
    buffer.extend_from_slice(&header);
    buffer.extend_with_zeros(page_bytes);
    let pages = &mut buffer[header.len()..];
    for stride in entries.chunks(STRIDE) {
        let (slots, _) = pages.as_chunks_mut::<8>();
        for &entry in stride {
            let next = &mut starts[bucket(entry)];
            slots[*next as usize + *next as usize / PAGE_ENTRIES] = entry.to_le_bytes();
            *next += 1;
        }
        pause().await;
    }
    for (number, page) in pages.chunks_mut(BLOCK_BYTES).enumerate() {
        let (entries, end) = page.split_at_mut(PAGE_ENTRIES * 8);
        end.copy_from_slice(&page_checksum(checksum, number, entries));
    }
    buffer
}

impl IndexFile {
    fn new(directory: &Path, subject: Subject, offsets: Range<u64>, bytes: u64) -> IndexFile {
        let path = directory.join(format!("{:012}-{:012}.{}", offsets.start, offsets.end, subject.name()));
        IndexFile { path, offsets, bytes, damaged: Cell::new(false), opened: RefCell::new(None) }
    }

    /// The file with this name, if it is one of ours. It is checked when it is first read.
    pub fn named(directory: &Path, subject: Subject, name: &str, bytes: u64) -> Option<IndexFile> {
        let (first, end) = name.strip_suffix(subject.name())?.strip_suffix('.')?.split_once('-')?;
        let file = IndexFile::new(directory, subject, first.parse().ok()?..end.parse().ok()?, bytes);
        (file.path == directory.join(name) && !file.offsets.is_empty()).then_some(file)
    }

    /// A crash may leave a part of it, which fails its checksums.
    pub async fn write(
        disk: &dyn Disk,
        (directory, subject): (&Path, Subject),
        offsets: Range<u64>,
        entries: &[u64],
        pause: impl AsyncFn(),
    ) -> io::Result<IndexFile> {
        let buffer = encode(&offsets, entries, pause).await;
        let written = IndexFile::new(directory, subject, offsets, buffer.len() as u64);
        let file = disk.create(&written.path).await?;
        let outcome = async {
            file.allocate(written.bytes).await?;
            file.write(0, vec![buffer.freeze()]).await?;
            file.sync().await
        };
        if let Err(error) = outcome.await {
            let _ = disk.remove(&written.path).await;
            return Err(error);
        }
        Ok(written)
    }

    /// At least the number of its entries.
    pub fn weight(&self) -> usize {
        (self.bytes / 8) as usize
    }

    pub async fn open(&self, disk: &dyn Disk) -> io::Result<Opened> {
        let file = disk.open(&self.path).await?;
        let bytes = file.read(0, header_bytes(bucket_bits_for(self.weight().min(1 << 28)))).await?;
        let mut fields = bytes
            .strip_prefix(MAGIC)
            .filter(|_| bytes.len() >= BLOCK_BYTES)
            .ok_or_else(|| damaged("it has no header"))?;
        let (checksum, version) = (fields.get_u32_le(), fields.get_u32_le());
        if version != VERSION {
            return Err(damaged(format!("it has format version {version}, and this build reads {VERSION}")));
        }
        let (offsets, bucket_bits) = (fields.get_u64_le()..fields.get_u64_le(), fields.get_u32_le());
        let checked = (bucket_bits < 24).then(|| bytes.get(CHECKED_FROM..header_bytes(bucket_bits))).flatten();
        if checked.is_none_or(|checked| crc32fast::hash(checked) != checksum) || offsets != self.offsets {
            return Err(damaged("its header fails its checksum, or is another file's"));
        }
        let starts = (0..=1 << bucket_bits).map(|_: u32| fields.get_u32_le()).collect();
        Ok(Opened { file, checksum, bucket_bits, starts })
    }
}

impl Opened {
    pub fn all(&self) -> Range<usize> {
        0..self.starts[self.starts.len() - 1] as usize
    }

    /// The entries among which those of `hash` are.
    pub fn bucket(&self, hash: u32) -> Range<usize> {
        let bucket = bucket_of(hash, self.bucket_bits);
        self.starts[bucket] as usize..self.starts[bucket + 1] as usize
    }

    /// Moves the first of the `wanted` entries to `out`, as many as one read gives.
    pub async fn read(&self, wanted: &mut Range<usize>, out: &mut Vec<u64>) -> io::Result<()> {
        let first = wanted.start / PAGE_ENTRIES;
        let count = (wanted.end.div_ceil(PAGE_ENTRIES) - first).min(PAGES_A_READ);
        let position = header_bytes(self.bucket_bits) + first * BLOCK_BYTES;
        let bytes = self.file.read(position as u64, count * BLOCK_BYTES).await?;
        if bytes.len() < count * BLOCK_BYTES {
            return Err(damaged("it ends early"));
        }
        for (page, number) in bytes.chunks(BLOCK_BYTES).zip(first..) {
            let (entries, checksum) = page.split_at(PAGE_ENTRIES * 8);
            if checksum != page_checksum(self.checksum, number, entries) {
                return Err(damaged(format!("its page {number} fails its checksum")));
            }
            let (base, end) = (number * PAGE_ENTRIES, wanted.end.min((number + 1) * PAGE_ENTRIES));
            out.extend(
                entries.as_chunks::<8>().0[wanted.start - base..end - base].iter().map(|it| u64::from_le_bytes(*it)),
            );
            wanted.start = end;
        }
        Ok(())
    }
}
