//! A log on a simulated disk, with the entries that it should hold.

use std::cell::RefCell;
use std::future::{Future, poll_fn};
use std::ops::Range;
use std::path::{Path, PathBuf};

use futures_util::future::LocalBoxFuture;
use weirline_store::sim::SimDisk;
use weirline_store::{
    Damage, Entry, Journal, JournalOptions, Log, LogPosition, OpenError, Options, ReadError, Recovery,
};

pub const BLOCK: u64 = 4096;

pub fn directory() -> &'static Path {
    Path::new("/data/log")
}

pub fn options(segment_bytes: u64) -> Options {
    Options { segment_bytes, ..Options::default() }
}

thread_local! {
    /// The work of the journal that was started last.
    static JOURNAL: RefCell<Option<LocalBoxFuture<'static, ()>>> = const { RefCell::new(None) };
}

/// Runs `future`, and the journal beside it.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    futures_lite::future::block_on(poll_fn(|context| {
        JOURNAL.with_borrow_mut(|journal| journal.take_if(|work| work.as_mut().poll(context).is_ready()));
        future.as_mut().poll(context)
    }))
}

/// A journal of the smallest size, for this boot.
pub fn start_journal(disk: &SimDisk) -> Journal {
    let options = JournalOptions { bytes: 1, seed: disk.counts().operations, ..JournalOptions::default() };
    let journal = Journal::new(disk.handle(), Path::new("/"), options);
    let running = journal.clone();
    JOURNAL.set(Some(Box::pin(async move {
        running.run(|time| Box::pin(pause(1 + time.as_millis().min(30) as u32))).await
    })));
    block_on(pause(1));
    journal
}

/// Options with which each [`open`] starts a journal.
pub fn journaled(options: Options) -> Options {
    let stand_in = Journal::new(SimDisk::new(0).handle(), Path::new("/"), JournalOptions::default());
    Options { journal: Some(stand_in), ..options }
}

pub fn open(disk: &SimDisk, options: &Options) -> Result<(Log, Recovery), OpenError> {
    let (handle, journal) = (disk.handle(), options.journal.as_ref().map(|_| start_journal(disk)));
    block_on(Log::open(handle, directory(), Options { journal, ..options.clone() }))
}

/// The entry after `end`, with two events, and data that no other entry has.
pub fn entry_after(end: LogPosition, term: u64, data_bytes: usize) -> Entry {
    let index = end.index + 1;
    let mut data = format!("<entry {index} of term {term}>").repeat(data_bytes / 19 + 1).into_bytes();
    data.truncate(data_bytes);
    Entry {
        index,
        term,
        kind: 1,
        offset: end.offset,
        events: 2,
        timestamp_ms: 1000 + 10 * index,
        data: data.into(),
        checksum: None,
    }
}

pub fn read_all(log: &Log) -> Vec<Entry> {
    block_on(log.read(log.first_index()..u64::MAX, usize::MAX)).unwrap()
}

pub fn scrub_all(log: &Log) {
    while !block_on(log.scrub(20_000)).unwrap().finished_pass {}
}

/// Makes every operation of the disk wait for a few polls, so that the tasks of a join interleave.
pub fn add_latency(disk: &SimDisk, seed: u64) {
    let random = RefCell::new(fastrand::Rng::with_seed(seed));
    disk.set_latency(move |_| Box::pin(pause(random.borrow_mut().u32(1..5))));
}

pub async fn pause(polls: u32) {
    for _ in 0..polls {
        futures_lite::future::yield_now().await;
    }
}

pub fn poll_once<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    block_on(futures_lite::future::poll_once(future))
}

pub struct Fixture {
    pub disk: SimDisk,
    pub options: Options,
    pub log: Log,
    /// Every entry from index 1.
    pub entries: Vec<Entry>,
    pub term: u64,
}

impl Fixture {
    pub fn new(segment_bytes: u64) -> Fixture {
        Fixture::with(SimDisk::new(1), options(segment_bytes))
    }

    pub fn with(disk: SimDisk, options: Options) -> Fixture {
        let (log, _) = open(&disk, &options).unwrap();
        Fixture { disk, options, log, entries: Vec::new(), term: 1 }
    }

    /// Several sealed segments and a part-filled open one, with two entries in each two-block write.
    pub fn filled() -> Fixture {
        let mut fixture = Fixture::new(64 << 10);
        fixture.commit_many(26, 2, 3000);
        fixture
    }

    pub fn append(&mut self, count: usize, data_bytes: usize) {
        for _ in 0..count {
            let entry = entry_after(self.entries.last().map(Entry::end).unwrap_or_default(), self.term, data_bytes);
            self.log.append(&entry).unwrap();
            self.entries.push(entry);
        }
    }

    pub fn commit(&mut self, count: usize, data_bytes: usize) {
        self.append(count, data_bytes);
        block_on(self.log.flush()).unwrap();
    }

    /// Commits as a node does, with upkeep between the writes.
    pub fn commit_many(&mut self, writes: usize, count: usize, data_bytes: usize) {
        for _ in 0..writes {
            self.commit(count, data_bytes);
            self.upkeep();
        }
    }

    pub fn upkeep(&self) {
        while self.log.needs_upkeep() {
            block_on(self.log.upkeep()).unwrap();
        }
    }

    pub fn close(&self) {
        block_on(self.log.close()).unwrap();
    }

    pub fn try_restart(&mut self) -> Result<Recovery, OpenError> {
        self.disk.crash();
        let (log, recovery) = open(&self.disk, &self.options)?;
        self.log = log;
        Ok(recovery)
    }

    pub fn restart(&mut self) -> Recovery {
        self.try_restart().unwrap()
    }

    pub fn files(&self, suffix: &str) -> Vec<PathBuf> {
        let paths = self.disk.files().into_iter().map(|(path, _)| path);
        paths.filter(|path| path.to_string_lossy().ends_with(suffix)).collect()
    }

    /// The file and position of an entry's data.
    pub fn find(&self, index: u64) -> (PathBuf, u64) {
        let label = &self.entries[index as usize - 1].data[..20];
        let search = |path: PathBuf| Some((memchr::memmem::find(&self.disk.content(&path)?, label)? as u64, path));
        self.files(".log").into_iter().find_map(search).map(|(position, path)| (path, position)).unwrap()
    }

    /// The file and position of the write that starts with this entry.
    pub fn find_write(&self, index: u64) -> (PathBuf, u64) {
        let (path, position) = self.find(index);
        (path, position / BLOCK * BLOCK)
    }

    pub fn flip_in(&self, index: u64) -> PathBuf {
        let (path, position) = self.find(index);
        assert!(self.disk.flip_bit(&path, position + 30, 2));
        path
    }

    pub fn overwrite(&self, path: &Path, position: u64, bytes: &[u8]) {
        let file = block_on(self.disk.handle().open(path)).unwrap();
        block_on(file.write_synced(position, vec![weirline_store::Buffer::padded(bytes).freeze()])).unwrap();
    }

    pub fn cut_file(&self, path: &Path, size: u64) {
        let file = block_on(self.disk.handle().open(path)).unwrap();
        block_on(file.truncate(size)).unwrap();
        block_on(file.sync()).unwrap();
    }

    pub fn remove_file(&self, path: &Path) {
        block_on(self.disk.handle().remove(path)).unwrap();
        block_on(self.disk.handle().sync_directory(directory())).unwrap();
    }

    pub fn damaged_entries(&self) -> Vec<u64> {
        self.log.damage().into_iter().flat_map(|damage| damage.entries).collect()
    }

    pub fn damage_at(&self, index: u64) -> Damage {
        match block_on(self.log.read(index..index + 1, 1)) {
            Err(ReadError::Damaged(damage)) => damage,
            other => panic!("entry {index} should be damaged, not {other:?}"),
        }
    }

    pub fn range(&self, indexes: Range<u64>) -> &[Entry] {
        &self.entries[indexes.start as usize - 1..indexes.end as usize - 1]
    }

    /// Repairs as a replica does: with just the entries that the log asks for.
    pub fn repair(&self) {
        let wanted: Vec<Entry> =
            self.damaged_entries().iter().map(|index| self.entries[*index as usize - 1].clone()).collect();
        block_on(self.log.repair(&wanted)).unwrap();
    }

    /// Every entry reads back, and a check of every byte finds nothing.
    #[track_caller]
    pub fn assert_sound(&self) {
        assert!(read_all(&self.log) == self.entries[self.log.base().index as usize..], "the entries differ");
        assert_eq!(self.log.damage(), []);
        assert_eq!(block_on(weirline_store::offline::verify(self.disk.handle(), directory())).unwrap().damage, []);
    }
}
