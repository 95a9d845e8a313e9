//! A table: one immutable file with the last event of each key in a range of offsets, sorted by the keys' digests.
//!
//! Digests are spread evenly, so a search guesses the page and needs nothing in memory. The name has the number of pages,
//! and each page a checksum that depends on its file and its place, so nothing can be missed unnoticed.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};
use weirline_record::{KeyDigest, Offset};
use weirline_store::{BLOCK_BYTES, Disk, DiskFile};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::files::TABLE_EXTENSION;

const VERSION: u32 = 1;
/// The rest of a page is its checksum.
const CONTENT_BYTES: usize = BLOCK_BYTES - 8;
/// They follow the version and their number, and take 24 bytes each.
pub(super) const PAGE_KEYS: usize = (CONTENT_BYTES - 8) / 24;
/// After this many, a search halves what is left, so that keys which crowd together cannot make it long.
const GUESSES: u32 = 4;

/// A key's last event, as far as one table knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Latest {
    pub(super) digest: KeyDigest,
    pub(super) offset: Offset,
    pub(super) is_deletion: bool,
}

/// A page with `keys`, of which there are 1 to [`PAGE_KEYS`].
pub(super) fn encode_page(keys: &[Latest], salt: u64, number: u64) -> Vec<u8> {
    let mut page = Vec::with_capacity(BLOCK_BYTES);
    page.put_u32_le(VERSION);
    page.put_u32_le(keys.len() as u32);
    for key in keys {
        page.put_u128_le(key.digest.0);
        page.put_u64_le(key.offset.0 << 1 | u64::from(key.is_deletion));
    }
    page.resize(CONTENT_BYTES, 0);
    page.put_u64_le(xxh3_64_with_seed(&page, salt.wrapping_add(number)));
    page
}

fn decode_content(mut content: &[u8]) -> Result<Vec<Latest>, String> {
    let (version, count) = (content.get_u32_le(), content.get_u32_le() as usize);
    if version != VERSION {
        return Err(format!("it has format version {version}, and this build reads {VERSION}"));
    }
    if !(1..=PAGE_KEYS).contains(&count) {
        return Err(format!("a page claims {count} keys"));
    }
    let mut key = || {
        let (digest, place) = (KeyDigest(content.get_u128_le()), content.get_u64_le());
        Latest { digest, offset: Offset(place >> 1), is_deletion: place & 1 == 1 }
    };
    Ok((0..count).map(|_| key()).collect())
}

/// The page of a key index that `bytes` decode to whatever their checksum is, encoded again. For a fuzzer.
pub fn recode_key_page(bytes: &[u8]) -> Option<Vec<u8>> {
    Some(encode_page(&decode_content(bytes.get(..CONTENT_BYTES)?).ok()?, 0, 0))
}

pub(super) struct Table {
    pub(super) path: PathBuf,
    /// Empty for one that a pass sorts with.
    pub(super) offsets: Range<Offset>,
    pub(super) pages: u64,
    salt: u64,
    /// It could not be read, and the indexer will make it anew.
    pub(super) is_damaged: Cell<bool>,
    pub(super) is_merging: Cell<bool>,
}

impl Table {
    pub(super) fn name(offsets: &Range<Offset>, pages: u64, salt: u64) -> String {
        format!("{:012}-{:012}-{pages}-{salt:016x}{TABLE_EXTENSION}", offsets.start.0, offsets.end.0)
    }

    /// The table in this file, if its name is that of one. It is checked as it is read.
    pub(super) fn at(path: &Path) -> Option<Table> {
        let mut fields = path.file_name()?.to_str()?.strip_suffix(TABLE_EXTENSION)?.split('-');
        let mut number = |radix| u64::from_str_radix(fields.next()?, radix).ok();
        let (offsets, pages, salt) = (Offset(number(10)?)..Offset(number(10)?), number(10)?, number(16)?);
        let (is_damaged, is_merging) = Default::default();
        Some(Table { path: path.to_owned(), offsets, pages, salt, is_damaged, is_merging })
    }

    /// Anything but a shortage of descriptors or memory counts as damage.
    fn failed(&self, error: io::Error) -> io::Error {
        const SHORTAGES: [i32; 3] = [12, 23, 24];
        if error.raw_os_error().is_none_or(|code| !SHORTAGES.contains(&code)) {
            self.is_damaged.set(true);
        }
        io::Error::new(error.kind(), format!("{}: {error}", self.path.display()))
    }

    /// No descriptor is kept between uses, so any number of tables costs none.
    pub(super) async fn open(&self, disk: &dyn Disk) -> io::Result<std::rc::Rc<dyn DiskFile>> {
        disk.open(&self.path).await.map_err(|error| self.failed(error))
    }

    pub(super) async fn read(&self, file: &dyn DiskFile, pages: Range<u64>) -> io::Result<Vec<Latest>> {
        let damaged = |cause: String| self.failed(io::Error::new(io::ErrorKind::InvalidData, cause));
        let length = (pages.end - pages.start) as usize * BLOCK_BYTES;
        let bytes = file.read(pages.start * BLOCK_BYTES as u64, length).await.map_err(|error| self.failed(error))?;
        if bytes.len() < length {
            return Err(damaged("it ends early".to_owned()));
        }
        let mut keys = Vec::with_capacity(length / BLOCK_BYTES * PAGE_KEYS);
        for (page, number) in bytes.chunks(BLOCK_BYTES).zip(pages) {
            let (content, checksum) = page.split_at(CONTENT_BYTES);
            if checksum != xxh3_64_with_seed(content, self.salt.wrapping_add(number)).to_le_bytes() {
                return Err(damaged(format!("its page {number} fails its checksum")));
            }
            keys.extend(decode_content(content).map_err(damaged)?);
        }
        Ok(keys)
    }

    /// What it has for each of `digests`, which are sorted.
    pub(super) async fn find(&self, disk: &dyn Disk, digests: &[KeyDigest]) -> io::Result<Vec<Option<Latest>>> {
        let (file, mut found) = (self.open(disk).await?, Vec::with_capacity(digests.len()));
        let (mut number, mut page) = (0, Vec::<Latest>::new());
        // The pages that may have the digest, each end with the nearest digest beyond it.
        let mut low = (0, 0);
        for &digest in digests {
            let (mut high, mut probes) = ((self.pages, u128::MAX), 0);
            found.push(loop {
                match page.first().zip(page.last()) {
                    Some((first, _)) if digest < first.digest => high = high.min((number, first.digest.0)),
                    Some((_, last)) if digest > last.digest => low = low.max((number + 1, last.digest.0)),
                    Some(_) => break page.binary_search_by_key(&digest, |key| key.digest).ok().map(|at| page[at]),
                    None => {}
                }
                if low.0 >= high.0 {
                    break None;
                }
                let (pages, part, whole) = (high.0 - low.0, (digest.0 - low.1) >> 64, (high.1 - low.1) >> 64);
                let guess = (part * u128::from(pages) / (whole + 1)) as u64;
                (number, probes) = (low.0 + if probes < GUESSES { guess } else { pages / 2 }, probes + 1);
                page = self.read(&*file, number..number + 1).await?;
            });
        }
        Ok(found)
    }
}
