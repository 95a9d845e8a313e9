//! Writes a run by merging sorted streams of ids, from memory, other runs or another replica, a few pages at a time.

use std::io;
use std::path::Path;
use std::vec::IntoIter;

use bytes::BufMut;
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{StreamExt, TryStreamExt};
use weirline_store::{BLOCK_BYTES, Buffer, DiskFile};

use super::filter::{Filter, place_of};
use super::run::{CONTENT_BYTES, Header, ID_BYTES, PAGE_IDS, PAGES_AT_ONCE, UNFINISHED_EXTENSION, page_checksum};
use super::{SEARCHED_VERSIONS, Seen, Windows};

/// The most ids that are sorted in one go, so that the core is not held up.
const SORTED_AT_ONCE: usize = 1 << 14;

/// Ids in the order of [`Seen::rank`], in pieces.
pub(super) type Source<'a> = LocalBoxStream<'a, io::Result<Vec<Seen>>>;

/// Sources for ids in any order. `pause` is awaited before each is sorted.
pub(super) fn in_memory<'a, F: Future<Output = ()> + 'a>(ids: &'a [Seen], pause: impl Fn() -> F) -> Vec<Source<'a>> {
    let source = |ids: &'a [Seen]| {
        let paused = pause();
        let sorted = async move {
            paused.await;
            let mut ids = ids.to_vec();
            ids.sort_unstable_by_key(Seen::rank);
            Ok(ids)
        };
        stream::once(sorted).boxed_local()
    };
    ids.chunks(SORTED_AT_ONCE).map(source).collect()
}

/// Consecutive pages on their way to the file.
struct Pages<'a> {
    file: &'a dyn DiskFile,
    salt: u64,
    next: u64,
    unwritten: Vec<u8>,
}

impl Pages<'_> {
    async fn push(&mut self, parts: [&[u8]; 2]) -> io::Result<()> {
        let start = self.unwritten.len();
        parts.iter().for_each(|part| self.unwritten.put_slice(part));
        self.unwritten.put_bytes(0, start + CONTENT_BYTES - self.unwritten.len());
        let checksum = page_checksum(&self.unwritten[start..], self.salt, self.next);
        self.unwritten.put_slice(&checksum);
        self.next += 1;
        if self.unwritten.len() == PAGES_AT_ONCE as usize * BLOCK_BYTES { self.flush().await } else { Ok(()) }
    }

    async fn push_ids(&mut self, ids: &mut Vec<u8>) -> io::Result<()> {
        self.push([&((ids.len() / ID_BYTES) as u64).to_le_bytes(), ids]).await?;
        ids.clear();
        Ok(())
    }

    async fn flush(&mut self) -> io::Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        let buffer = Buffer::padded(&self.unwritten);
        self.unwritten.clear();
        self.file.write(self.next * BLOCK_BYTES as u64 - buffer.len() as u64, vec![buffer.freeze()]).await
    }
}

/// A source, and what is left of its latest piece.
struct Input<'a>(Source<'a>, IntoIter<Seen>);

impl Input<'_> {
    /// False at its end.
    async fn refill(&mut self) -> io::Result<bool> {
        while self.1.as_slice().is_empty() {
            let Some(piece) = self.0.try_next().await? else { return Ok(false) };
            self.1 = piece.into_iter();
        }
        Ok(true)
    }
}

async fn fill(file: &dyn DiskFile, header: &mut Header, sources: Vec<Source<'_>>) -> io::Result<Filter> {
    let mut inputs = Vec::new();
    for source in sources {
        let mut input = Input(source, IntoIter::default());
        if input.refill().await? {
            inputs.push(input);
        }
    }
    let (first, home_pages) = (header.first_id_page(), header.home_pages());
    let mut pages = Pages { file, salt: header.salt, next: first, unwritten: Vec::new() };
    let (mut filter, mut page) = (Filter::for_ids(header.capacity), Vec::new());
    let (mut last, mut versions) = (None::<Seen>, 0);
    while let Some(at) = (0..inputs.len()).min_by_key(|&at| inputs[at].1.as_slice()[0].rank()) {
        let seen = inputs[at].1.next().expect("an input is never left empty");
        if inputs[at].1.as_slice().is_empty() && !inputs[at].refill().await? {
            drop(inputs.swap_remove(at));
        }
        if !header.offsets.contains(&seen.offset.0) || last.is_some_and(|last| last.rank() == seen.rank()) {
            continue;
        }
        versions = if last.is_some_and(|last| last.identity == seen.identity) { versions + 1 } else { 1 };
        last = Some(seen);
        if versions > SEARCHED_VERSIONS {
            continue;
        }
        while page.len() == PAGE_IDS * ID_BYTES || pages.next - first < place_of(seen.identity, home_pages) {
            pages.push_ids(&mut page).await?;
        }
        seen.encode(&mut page);
        filter.insert(seen.identity);
        header.ids += 1;
    }
    pages.push_ids(&mut page).await?;
    pages.flush().await?;
    header.pages = pages.next - first;

    pages.next = 0;
    pages.push([&header.encode(), &[]]).await?;
    for bits in filter.0.chunks(CONTENT_BYTES) {
        pages.push([bits, &[]]).await?;
    }
    pages.flush().await?;
    Ok(filter)
}

/// Writes those ids of `sources` that lie in the header's offsets, durably, and completes the header. The file gets
/// its name only once it is whole, and if it is still wanted. It leaves `headroom_bytes` free beyond the reserve.
pub(super) async fn write(
    windows: &Windows,
    directory: &Path,
    header: &mut Header,
    sources: Vec<Source<'_>>,
    headroom_bytes: u64,
    is_wanted: impl Fn() -> bool,
) -> io::Result<Filter> {
    let (disk, bytes) = (&*windows.disk, (header.first_id_page() + header.home_pages()) * BLOCK_BYTES as u64);
    if disk.free_bytes(directory).await? < windows.limits.reserve_bytes + headroom_bytes + bytes {
        return Err(io::ErrorKind::StorageFull.into());
    }
    let unfinished = directory.join(format!("{:016x}{UNFINISHED_EXTENSION}", header.salt));
    let path = directory.join(header.name());
    let written = async {
        let file = disk.create(&unfinished).await?;
        file.allocate(bytes).await?;
        let filter = fill(&*file, header, sources).await?;
        file.sync().await?;
        if !is_wanted() {
            return Err(io::Error::other("its replica has closed"));
        }
        disk.rename(&unfinished, &path).await?;
        disk.sync_directory(directory).await?;
        Ok(filter)
    };
    let written = written.await;
    if written.is_err() {
        // One that stays is dealt with at the next start.
        let _ = (disk.remove(&unfinished).await, disk.remove(&path).await);
    }
    written
}
