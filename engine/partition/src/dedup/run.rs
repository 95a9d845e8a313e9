//! A run: one immutable file with the ids of a range of offsets. `docs/disk-format.md` gives the bytes.
//!
//! Ids are sorted, and each lies in the page that its hash points to, or just after it. So a look-up reads one page and
//! needs no table in memory. Every page has a checksum that depends on its file and its place.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::{Buf, BufMut, Bytes};
use weirline_replica::GroupId;
use weirline_store::{BLOCK_BYTES, Disk, DiskFile};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::filter::{Filter, place_of};
use super::{Reserved, Seen, Windows};

const MAGIC: &[u8; 8] = b"WEIRDDUP";
const VERSION: u32 = 1;
const EXTENSION: &str = ".dedup";
pub(super) const UNFINISHED_EXTENSION: &str = ".dedup.tmp";
/// The rest of a page is its checksum.
pub(super) const CONTENT_BYTES: usize = BLOCK_BYTES - 8;
pub(super) const ID_BYTES: usize = 40;
pub(super) const PAGE_IDS: usize = (CONTENT_BYTES - 8) / ID_BYTES;
/// The ids for each page, on average. With so much room to spare, under one page in a hundred overflows.
const HOME_IDS: u64 = 80;
pub(super) const PAGES_AT_ONCE: u64 = 64;
/// For each core.
const OPEN_FILES: usize = 64;

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) group: GroupId,
    pub(super) offsets: Range<u64>,
    /// Random. It is in the file's name and seeds its checksums.
    pub(super) salt: u64,
    /// The number of ids that the file was laid out for.
    pub(super) capacity: u64,
    pub(super) ids: u64,
    /// The pages of ids.
    pub(super) pages: u64,
}

impl Header {
    pub(super) fn name(&self) -> String {
        format!("{:012}-{:012}-{:016x}{EXTENSION}", self.offsets.start, self.offsets.end, self.salt)
    }

    pub(super) fn home_pages(&self) -> u64 {
        self.capacity.div_ceil(HOME_IDS).max(1)
    }

    /// The header and the filter come before it.
    pub(super) fn first_id_page(&self) -> u64 {
        1 + Filter::bytes_for(self.capacity).div_ceil(CONTENT_BYTES) as u64
    }

    pub(super) fn file_bytes(&self) -> u64 {
        (self.first_id_page() + self.pages) * BLOCK_BYTES as u64
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u32_le(VERSION);
        bytes.put_u32_le(self.group.partition.0);
        let Header { group, offsets, salt, capacity, ids, pages } = self;
        for field in [group.topic.0, offsets.start, offsets.end, *salt, *capacity, *ids, *pages] {
            bytes.put_u64_le(field);
        }
        bytes
    }

    fn decode(page: &[u8], group: GroupId) -> io::Result<Header> {
        let whole = page.strip_prefix(MAGIC).filter(|_| page.len() == BLOCK_BYTES);
        let mut fields = whole.ok_or_else(|| damaged("it has no header".into()))?;
        let version = fields.get_u32_le();
        if version != VERSION {
            return Err(damaged(format!("it has format version {version}, and this build reads {VERSION}")));
        }
        let partition = fields.get_u32_le();
        let [topic, start, end, salt, capacity, ids, pages] = [(); 7].map(|()| fields.get_u64_le());
        check_page(page, salt, 0)?;
        if (topic, partition) != (group.topic.0, group.partition.0) {
            return Err(damaged("it is another partition's".into()));
        }
        Ok(Header { group, offsets: start..end, salt, capacity, ids, pages })
    }
}

fn damaged(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

pub(super) fn page_checksum(content: &[u8], salt: u64, number: u64) -> [u8; 8] {
    xxh3_64_with_seed(content, salt.wrapping_add(number)).to_le_bytes()
}

fn check_page(page: &[u8], salt: u64, number: u64) -> io::Result<()> {
    let (content, checksum) = page.split_at(CONTENT_BYTES);
    match checksum == page_checksum(content, salt, number) {
        true => Ok(()),
        false => Err(damaged(format!("its page {number} fails its checksum"))),
    }
}

/// The ids in a page, which starts with their number.
fn ids_in(mut page: &[u8]) -> &[u8] {
    let count = page.try_get_u64_le().unwrap_or(0) as usize;
    &page[..count.min(PAGE_IDS) * ID_BYTES]
}

/// The last identity of a page that is full, and so may have pushed ids to the next.
fn overflows_at(page: &[u8]) -> Option<u128> {
    Some(Seen::decode_all(ids_in(page).get((PAGE_IDS - 1) * ID_BYTES..)?).next()?.identity)
}

/// Whether `name` is a run's, finished or not.
pub(super) fn is_run(name: &str) -> bool {
    name.ends_with(EXTENSION) || name.ends_with(UNFINISHED_EXTENSION)
}

/// Deletes the runs, and the notes of repairs, in the directory of a replica that is no longer held.
pub(crate) async fn remove_all(disk: &dyn Disk, directory: &Path) {
    for entry in disk
        .list(directory)
        .await
        .unwrap_or_default()
        .iter()
        .filter(|entry| is_run(&entry.name) || weirline_store::offline::lost_offsets(&entry.name).is_some())
    {
        let _ = disk.remove(&directory.join(&entry.name)).await;
    }
}

pub(super) struct Run {
    pub(super) header: Header,
    pub(super) path: PathBuf,
    /// Its place in the order in which its window took up runs.
    pub(super) serial: Cell<u64>,
    /// Held only by a leader, and only while the core has memory for it.
    pub(super) filter: RefCell<Option<(Filter, Reserved)>>,
    file: RefCell<Option<Rc<dyn DiskFile>>>,
}

impl Run {
    pub(super) fn new(directory: &Path, header: Header) -> Run {
        let (serial, filter, file) = Default::default();
        Run { path: directory.join(header.name()), header, serial, filter, file }
    }

    /// Checks the header alone. The other pages are checked whenever they are read.
    pub(super) async fn load(disk: &dyn Disk, directory: &Path, name: &str, group: GroupId) -> io::Result<Run> {
        let page = disk.open(&directory.join(name)).await?.read(0, BLOCK_BYTES).await?;
        let header = Header::decode(&page, group)?;
        if header.name() != name {
            return Err(damaged("its header is another file's".into()));
        }
        Ok(Run::new(directory, header))
    }

    pub(super) async fn open(self: &Rc<Self>, windows: &Windows) -> io::Result<Rc<dyn DiskFile>> {
        if let Some(file) = self.file.borrow().clone() {
            return Ok(file);
        }
        let file = windows.disk.open(&self.path).await?;
        if self.file.replace(Some(file.clone())).is_none() {
            let mut opened = windows.opened.borrow_mut();
            opened.retain(|run| run.strong_count() > 0);
            opened.push_back(Rc::downgrade(self));
            if opened.len() > OPEN_FILES
                && let Some(oldest) = opened.pop_front().and_then(|run| run.upgrade())
            {
                oldest.file.take();
            }
        }
        Ok(file)
    }

    async fn read(self: &Rc<Self>, windows: &Windows, pages: Range<u64>) -> io::Result<Bytes> {
        let length = (pages.end - pages.start) as usize * BLOCK_BYTES;
        let bytes = self.open(windows).await?.read(pages.start * BLOCK_BYTES as u64, length).await?;
        if bytes.len() < length {
            return Err(damaged("it ends early".into()));
        }
        let mut numbered = bytes.chunks(BLOCK_BYTES).zip(pages);
        numbered.try_for_each(|(page, number)| check_page(page, self.header.salt, number))?;
        Ok(bytes)
    }

    /// The ids of some pages from `page` on, and the page to go on with.
    pub(super) async fn scan(self: &Rc<Self>, windows: &Windows, page: u64) -> io::Result<(Vec<Seen>, Option<u64>)> {
        let (first, pages) = (self.header.first_id_page(), self.header.pages);
        let end = pages.min(page.saturating_add(PAGES_AT_ONCE));
        let bytes = self.read(windows, first + page.min(end)..first + end).await?;
        let ids = bytes.chunks(BLOCK_BYTES).flat_map(|page| Seen::decode_all(ids_in(page))).collect();
        Ok((ids, (end < pages).then_some(end)))
    }

    pub(super) fn may_hold(&self, identity: u128) -> bool {
        self.filter.borrow().as_ref().is_none_or(|(filter, _)| filter.may_hold(identity))
    }

    /// Reads the filter, unless it is in memory or the core has no room for it.
    pub(super) async fn load_filter(self: &Rc<Self>, windows: &Windows) -> io::Result<()> {
        let (length, end) = (Filter::bytes_for(self.header.capacity), self.header.first_id_page());
        let is_wanted = self.filter.borrow().is_none();
        let Some(reserved) = is_wanted.then(|| windows.reserve(length)).flatten() else { return Ok(()) };
        let mut bits = Vec::with_capacity(length);
        for first in (1..end).step_by(PAGES_AT_ONCE as usize) {
            for page in self.read(windows, first..end.min(first + PAGES_AT_ONCE)).await?.chunks(BLOCK_BYTES) {
                bits.extend_from_slice(&page[..CONTENT_BYTES.min(length - bits.len())]);
            }
        }
        self.filter.replace(Some((Filter(bits), reserved)));
        Ok(())
    }

    async fn id_page(self: &Rc<Self>, windows: &Windows, page: u64) -> io::Result<Bytes> {
        if page >= self.header.pages {
            return Ok(Bytes::new());
        }
        windows.page_reads.add(1);
        let number = self.header.first_id_page() + page;
        self.read(windows, number..number + 1).await
    }

    /// The events with this identity, the newest first.
    pub(super) async fn versions(self: &Rc<Self>, windows: &Windows, identity: u128) -> io::Result<Vec<Seen>> {
        let is_too_early = |page: &[u8]| overflows_at(page).is_some_and(|last| last < identity);
        let mut at = place_of(identity, self.header.home_pages());
        let mut page = self.id_page(windows, at).await?;
        // Doubling and then halving keeps the reads few even where many ids crowd together.
        let (mut early, mut stride) = (at, 1);
        while is_too_early(&page) {
            (early, at, stride) = (at, at + stride, stride * 2);
            page = self.id_page(windows, at).await?;
        }
        while at > early + 1 {
            let middle = early.midpoint(at);
            match self.id_page(windows, middle).await? {
                probed if is_too_early(&probed) => early = middle,
                probed => (at, page) = (middle, probed),
            }
        }
        let mut versions = Vec::new();
        loop {
            versions.extend(Seen::decode_all(ids_in(&page)).filter(|seen| seen.identity == identity));
            if overflows_at(&page) != Some(identity) {
                return Ok(versions);
            }
            at += 1;
            page = self.id_page(windows, at).await?;
        }
    }
}
