//! The journal of one core and device: the small commits of all its logs share one synced write.
//!
//! A log keeps those entries in memory too, and later gives them to its segment in one dense write. So the journal is
//! read only after a crash, and a commit that it cannot take, for whatever reason, simply goes to the segment.

mod format;
mod linger;
mod replay;
mod ring;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::{Either, LocalBoxFuture, join, select};
use futures_util::lock::Mutex;
use futures_util::{StreamExt, stream};
use weirline_runtime::Signal;

use self::format::Content;
pub(crate) use self::format::{Commit, Link};
use self::linger::Linger;
pub use self::replay::{OldJournals, Replays};
pub(crate) use self::replay::{Replay, path_beside};
pub(crate) use self::ring::{MAX_COMMIT_BYTES, Member, Membership};
use self::ring::{MIN_BLOCKS, Ring};
use crate::error::optional;
use crate::format::BLOCK;
use crate::{Disk, manifest};

const WRITTEN_OUT_AT_ONCE: usize = 32;
/// No new file is made while logs that have failed still need this many old ones.
const MAX_RETIRED: usize = 3;
/// A file takes at most this part of the free space above the reserve.
const SHARE_OF_FREE_SPACE: u64 = 16;
const RETRY: Duration = Duration::from_secs(1);

/// How a journal is run. None of it is stored.
#[derive(Clone, Default)]
pub struct JournalOptions {
    /// The size of its file, and the most that its logs keep in memory for it. With 0 it takes no commit.
    pub bytes: u64,
    /// Free space that it leaves to others.
    pub reserve_bytes: u64,
    /// Random bits for the names of its files.
    pub seed: u64,
    pub replays: Replays,
}

/// What a journal has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct JournalCounts {
    pub writes: u64,
    pub commits: u64,
}

/// A handle to a journal, for [`crate::Options::journal`]. It takes commits while [`Journal::run`] runs.
#[derive(Clone)]
pub struct Journal(Rc<Shared>);

struct Shared {
    disk: Rc<dyn Disk>,
    folder: PathBuf,
    options: JournalOptions,
    random: RefCell<fastrand::Rng>,
    current: RefCell<Option<Rc<Ring>>>,
    retired: RefCell<Vec<Rc<Ring>>>,
    /// At most one for each log.
    waiting: RefCell<VecDeque<Waiter>>,
    arrived: Signal,
    chore_is_due: Signal,
    is_closed: Cell<bool>,
    writing: Mutex<()>,
    tending: Mutex<()>,
    counts: Cell<JournalCounts>,
}

struct Waiter {
    membership: Membership,
    member: Weak<dyn Member>,
    is_patient: bool,
    /// Dropped if the commit is not made.
    synced: oneshot::Sender<()>,
}

type Taken = (Rc<dyn Member>, oneshot::Sender<()>);
type Pause<'a> = &'a dyn Fn(Duration) -> LocalBoxFuture<'static, ()>;

impl Journal {
    /// A journal for logs that lie two levels below `data_dir`.
    pub fn new(disk: Rc<dyn Disk>, data_dir: &Path, options: JournalOptions) -> Journal {
        Journal(Rc::new(Shared {
            disk,
            folder: data_dir.join(replay::FOLDER),
            random: RefCell::new(fastrand::Rng::with_seed(options.seed)),
            options,
            current: RefCell::default(),
            retired: RefCell::default(),
            waiting: RefCell::default(),
            arrived: Signal::default(),
            chore_is_due: Signal::default(),
            is_closed: Cell::new(false),
            writing: Mutex::new(()),
            tending: Mutex::new(()),
            counts: Cell::default(),
        }))
    }

    /// Does the journal's work until it is closed. `pause` sleeps, and with no time lets other tasks run.
    pub async fn run(&self, pause: impl Fn(Duration) -> LocalBoxFuture<'static, ()>) {
        if self.0.options.bytes > 0 {
            join(self.write_commits(&pause), self.tend(&pause)).await;
        }
    }

    /// Has every log write out what it has here, and deletes the files that none needs.
    pub async fn close(&self) {
        self.0.is_closed.set(true);
        self.0.arrived.notify();
        let _tending = self.0.tending.lock().await;
        self.retire();
        self.drain_retired().await;
    }

    pub fn counts(&self) -> JournalCounts {
        self.0.counts.get()
    }

    pub(crate) fn replays(&self) -> &Replays {
        &self.0.options.replays
    }

    fn current(&self) -> Option<Rc<Ring>> {
        self.0.current.borrow().clone()
    }

    pub(crate) fn join(&self, member: Weak<dyn Member>, directory: &Path) -> Option<Membership> {
        Some(self.current()?.join(member, directory))
    }

    /// Makes durable what `member` has queued by the time that a write starts. False if it must do so itself.
    pub(crate) async fn commit(&self, membership: Membership, member: Rc<dyn Member>, is_patient: bool) -> bool {
        let is_taken = |bytes| !self.0.is_closed.get() && membership.ring.takes(membership.link.key, bytes);
        if !member.commit_bytes().is_some_and(is_taken) {
            return false;
        }
        let (member, (synced, outcome)) = (Rc::downgrade(&member), oneshot::channel());
        self.0.waiting.borrow_mut().push_back(Waiter { membership, member, is_patient, synced });
        self.0.arrived.notify();
        outcome.await.is_ok()
    }

    /// Ends once the file of `link` can be read: a log that is opened again needs it to stand still.
    pub(crate) async fn stop_writing_to(&self, link: Link) {
        if self.current().is_some_and(|ring| ring.id == link.file) {
            self.retire();
        }
        if self.0.retired.borrow().iter().any(|ring| ring.id == link.file) {
            drop(self.0.writing.lock().await);
        }
    }

    fn retire(&self) {
        if let Some(ring) = self.0.current.take() {
            ring.is_retired.set(true);
            self.0.retired.borrow_mut().push(ring);
        }
        self.0.chore_is_due.notify();
    }

    async fn write_commits(&self, pause: Pause<'_>) {
        let Shared { waiting, arrived, is_closed, .. } = &*self.0;
        let is_hurried = || waiting.borrow().iter().any(|waiter| !waiter.is_patient);
        let mut linger = Linger::default();
        loop {
            arrived.until(|| is_closed.get() || !waiting.borrow().is_empty()).await;
            if is_closed.get() {
                return drop(waiting.take());
            }
            if !is_hurried() && linger.should_wait() {
                let joined = pin!(arrived.until(is_hurried));
                linger.note_wait(matches!(select(joined, pause(linger::LONGEST_WAIT)).await, Either::Left(_)));
            }
            linger.note_write(!is_hurried());
            self.write_next().await;
            // The logs that were just answered may have more. Without them, two busy logs would take turns.
            if !waiting.borrow().is_empty() {
                pause(Duration::ZERO).await;
            }
        }
    }

    async fn write_next(&self) {
        let _writing = self.0.writing.lock().await;
        let Some(ring) = self.current() else { return drop(self.0.waiting.take()) };
        let (content, taken) = self.gather(&ring);
        if taken.is_empty() {
            return;
        }
        let outcome = ring.write(&content).await;
        let JournalCounts { writes, commits } = self.counts();
        self.0.counts.set(JournalCounts { writes: writes + 1, commits: commits + taken.len() as u64 });
        for (member, synced) in taken {
            member.finish_commit(outcome.is_ok());
            if outcome.is_ok() {
                let _ = synced.send(());
            }
        }
        match outcome {
            Ok(()) if ring.is_crowded() => self.0.chore_is_due.notify(),
            Ok(()) => {}
            Err(error) => {
                tracing::warn!(file = %ring.path.display(), %error, "a journal write failed; its logs write for themselves");
                if !ring.is_retired.get() {
                    self.retire();
                }
            }
        }
    }

    /// Takes as many of the waiting commits as one write holds.
    fn gather(&self, ring: &Ring) -> (Content, Vec<Taken>) {
        let (mut content, mut taken, room_bytes) = (Content::default(), Vec::new(), ring.room_bytes());
        let mut waiting = self.0.waiting.borrow_mut();
        while let Some(waiter) = waiting.pop_front() {
            let Link { file, key, .. } = waiter.membership.link;
            let is_wanted = file == ring.id && !waiter.synced.is_canceled();
            let Some(member) = waiter.member.upgrade().filter(|_| is_wanted) else { continue };
            let Some(bytes) = member.commit_bytes().filter(|bytes| ring.takes(key, *bytes)) else { continue };
            if content.bytes() + bytes > room_bytes {
                waiting.push_front(waiter);
                break;
            }
            ring.hold(key, bytes);
            content.push(key, member.start_commit());
            taken.push((member, waiter.synced));
        }
        (content, taken)
    }

    /// Keeps a file ready, and room in it. Commits never wait for this.
    async fn tend(&self, pause: Pause<'_>) {
        while !self.0.is_closed.get() {
            let is_due = self.0.chore_is_due.listen();
            let is_unfinished = {
                let _tending = self.0.tending.lock().await;
                self.make_room().await;
                let had_retired = !self.0.retired.borrow().is_empty();
                self.drain_retired().await;
                if self.current().is_none() && self.0.retired.borrow().len() < MAX_RETIRED && !self.0.is_closed.get() {
                    let created =
                        self.create().await.inspect_err(|error| tracing::debug!(%error, "no journal was made"));
                    self.0.current.replace(created.ok().map(Rc::new));
                }
                had_retired || self.current().is_none()
            };
            if is_unfinished {
                select(is_due, pause(RETRY)).await;
            } else {
                is_due.await;
            }
        }
    }

    async fn make_room(&self) {
        let Some(ring) = self.current().filter(|ring| ring.is_crowded()) else { return };
        let outcomes = stream::iter(ring.members_with_old_commits()).map(write_out);
        let outcomes: Vec<bool> = outcomes.buffer_unordered(WRITTEN_OUT_AT_ONCE).collect().await;
        // A log that has failed needs its commits until it is opened again, so the others move to a new file.
        if outcomes.contains(&false) {
            self.retire();
        }
    }

    async fn drain_retired(&self) {
        let (disk, retired) = (&*self.0.disk, self.0.retired.borrow().clone());
        for ring in &retired {
            let drain = |(key, member, directory): (u64, Weak<dyn Member>, PathBuf)| async move {
                let is_free = |links: Vec<Link>| links.iter().all(|link| (link.file, link.key) != (ring.id, key));
                if !write_out(member).await && manifest::links(disk, &directory).await.is_ok_and(is_free) {
                    ring.remove(key);
                }
            };
            stream::iter(ring.members()).for_each_concurrent(WRITTEN_OUT_AT_ONCE, drain).await;
            if !ring.has_members() && optional(disk.remove(&ring.path).await).is_ok() {
                self.0.retired.borrow_mut().retain(|other| other.id != ring.id);
                // If a power cut brings the file back, the next start deletes it.
                let _ = disk.sync_directory(&self.0.folder).await;
            }
        }
    }

    async fn create(&self) -> io::Result<Ring> {
        let Shared { disk, folder, options, random, .. } = &*self.0;
        disk.create_directory(folder).await?;
        let most = disk.free_bytes(folder).await?.saturating_sub(options.reserve_bytes) / SHARE_OF_FREE_SPACE / BLOCK;
        if most < MIN_BLOCKS {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let (id, blocks) = (random.borrow_mut().u64(..), (options.bytes / BLOCK).clamp(MIN_BLOCKS, most));
        let path = folder.join(replay::file_name(id));
        let file = disk.create(&path).await?;
        let prepared = async {
            file.allocate(blocks * BLOCK).await?;
            file.sync().await?;
            disk.sync_directory(folder).await
        };
        if let Err(error) = prepared.await {
            // The first error is the one to report; the next start deletes a leftover.
            let _ = disk.remove(&path).await;
            return Err(error);
        }
        Ok(Ring::new(id, path, blocks, file))
    }
}

/// False if the log has failed or is gone.
async fn write_out(member: Weak<dyn Member>) -> bool {
    let Some(member) = member.upgrade() else { return false };
    member.write_out().await.is_ok()
}
