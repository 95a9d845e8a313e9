//! One replica's window: its recent ids and its runs, what they cover, and looking a batch up in them.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use rustc_hash::FxHashMap;
use weirline_record::Offset;
use weirline_replica::GroupId;
use weirline_runtime::Signal;
use weirline_store::offline::lost_offsets;

use super::run::{Header, Run, UNFINISHED_EXTENSION, is_run};
use super::writer::{self, Source};
use super::{Key, Recent, SEARCHED_VERSIONS, Seen, Windows};

/// A leader takes no batch while this many times the limit of recent ids is unwritten, and any replica that is given
/// more than `OVERFLOW` times leaves a hole.
const BACKLOG: usize = 3;
const OVERFLOW: usize = 4;
const READS_AT_ONCE: usize = 32;

/// Why a leader cannot take a batch just now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    Hole,
    Backlog,
    DiskFull,
}

/// What the runs hold of some keys.
#[derive(Default)]
pub(crate) struct Lookup {
    found: FxHashMap<Key, Seen>,
    /// Every run up to this serial has been searched.
    searched: u64,
    pub(crate) elsewhere: crate::growth::Elsewhere,
}

/// When the keeper may try again what has failed.
#[derive(Default)]
pub(super) struct Retries {
    pub(super) flush_at: Cell<Duration>,
    pub(super) merge_at: Cell<Duration>,
    pub(super) rebuild_at: Cell<Duration>,
    pub(super) recover_at: Cell<Duration>,
    /// Since when a leader has waited for replicas that do not answer.
    pub(super) waiting_since: Cell<Option<Duration>>,
}

pub(crate) struct Window {
    pub(super) windows: Rc<Windows>,
    group: GroupId,
    /// Set from when the runs are loaded until the replica closes.
    directory: RefCell<Option<PathBuf>>,
    pub(crate) recent: RefCell<Recent>,
    /// By their first offset, and the longer first.
    pub(super) runs: RefCell<Vec<Rc<Run>>>,
    last_serial: Cell<u64>,
    /// Files that cover nothing any more.
    useless: RefCell<Vec<PathBuf>>,
    /// Holes that no replica could fill, and that publishes do not wait for.
    pub(super) lost: RefCell<Vec<Range<u64>>>,
    /// Offsets whose events a repair gave up. Such an event is no duplicate when it is sent again.
    repaired: RefCell<Vec<Range<u64>>>,
    /// Why the last file that was needed could not be written.
    pub(super) write_failure: Cell<Option<io::ErrorKind>>,
    pub(super) retries: Retries,
    /// An obstacle may have gone.
    pub(crate) progress: Signal,
}

/// Whether the process lacks memory, rights or descriptors, which says nothing against the file.
fn is_own_fault(error: &io::Error) -> bool {
    const TOO_MANY_FILES: [i32; 2] = [23, 24];
    matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied)
        || error.raw_os_error().is_some_and(|code| TOO_MANY_FILES.contains(&code))
}

impl Window {
    pub(crate) fn new(windows: Rc<Windows>, group: GroupId) -> Window {
        let (directory, recent, runs, last_serial, useless, lost, repaired, write_failure, retries, progress) =
            Default::default();
        Window {
            windows,
            group,
            directory,
            recent,
            runs,
            last_serial,
            useless,
            lost,
            repaired,
            write_failure,
            retries,
            progress,
        }
    }

    /// Takes up the runs in a replica's directory. Call it before the replica proposes anything.
    pub(crate) async fn load(&self, directory: &Path, log_end: Offset) -> io::Result<()> {
        let (disk, mut has_removed) = (&*self.windows.disk, false);
        let entries = disk.list(directory).await?;
        self.repaired.replace(entries.iter().filter_map(|entry| lost_offsets(&entry.name)).collect());
        for entry in entries.iter().filter(|entry| is_run(&entry.name)) {
            let path = directory.join(&entry.name);
            if !entry.name.ends_with(UNFINISHED_EXTENSION) {
                match Run::load(disk, directory, &entry.name, self.group).await {
                    Ok(run) if run.header.offsets.end <= log_end.0 => {
                        self.insert(run);
                        continue;
                    }
                    // The log has been cut since, so those offsets may be given to other events.
                    Ok(_) => {}
                    Err(error) if is_own_fault(&error) => return Err(error),
                    Err(error) => self.note_damage(&path, &error),
                }
            }
            has_removed = true;
            disk.remove(&path)
                .await
                .or_else(|it| if it.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(it) })?;
        }
        if has_removed {
            disk.sync_directory(directory).await?;
        }
        self.directory.replace(Some(directory.to_owned()));
        Ok(())
    }

    /// From now on it adds and deletes no file.
    pub(crate) fn close(&self) {
        self.directory.take();
        self.progress.notify();
    }

    pub(super) fn is_open(&self) -> bool {
        self.directory.borrow().is_some()
    }

    /// Whether the keeper has anything to look after.
    pub(super) fn is_in_use(&self) -> bool {
        !(self.recent.borrow().offsets().is_empty()
            && self.runs.borrow().is_empty()
            && self.useless.borrow().is_empty())
    }

    pub(crate) fn wake_keeper(&self) {
        if self.is_in_use() {
            self.windows.wake.notify();
        }
    }

    /// Starts again from a checkpoint. The runs stay true, since they hold only what has committed.
    pub(crate) fn restore(&self, recent: Recent) {
        self.recent.replace(recent.indexed());
        self.wake_keeper();
    }

    /// Takes the keys of an applied batch, each with its content.
    pub(crate) fn record(&self, keys: &[Key], first: Offset, time_ms: u64, window_ms: u64) {
        let (mut recent, limit) = (self.recent.borrow_mut(), self.windows.limits.recent_ids);
        let (was_empty, was_due) = (recent.offsets().is_empty(), recent.len() >= limit);
        recent.record(keys, first, time_ms, window_ms, limit.saturating_mul(OVERFLOW));
        recent.expire(time_ms.saturating_sub(window_ms));
        if was_empty || (!was_due && recent.len() >= limit) {
            self.windows.wake.notify();
        }
        self.progress.notify();
    }

    /// Tells a leader's window where the log ends, since a checkpoint can outlive the entries that it was made from.
    pub(crate) fn end_at(&self, log_end: Offset) {
        self.recent.borrow_mut().truncate(log_end.0);
    }

    /// Forgets all but the last `events`, whatever their age.
    pub(crate) fn keep_last(&self, events: usize) {
        let offsets = self.recent.borrow().offsets();
        self.recent.borrow_mut().raise_floor(offsets.end.saturating_sub(events as u64));
    }

    /// The first offsets in `within` that neither a run, the recent ids nor one of `others` covers.
    pub(super) fn first_hole(&self, within: Range<u64>, others: &[Range<u64>]) -> Option<Range<u64>> {
        let (runs, held) = (self.runs.borrow(), self.recent.borrow().held());
        let covers = || runs.iter().map(|run| &run.header.offsets).chain([&held]).chain(others);
        let mut start = within.start;
        loop {
            let reached = covers().fold(start, |at, cover| if cover.contains(&at) { cover.end } else { at });
            if reached >= within.end {
                return None;
            }
            if reached == start {
                let later = covers().filter(|cover| cover.start > start && !cover.is_empty());
                return Some(start..later.map(|cover| cover.start).fold(within.end, u64::min));
            }
            start = reached;
        }
    }

    /// The first hole that publishes wait for, among the events stored after `since_ms`.
    pub(crate) fn hole(&self, since_ms: u64) -> Option<Range<u64>> {
        self.first_hole(self.recent.borrow().offsets_since(since_ms), &self.lost.borrow())
    }

    /// The first offset of the log, from `start` on, that is still needed to fill a hole. None is while files cannot be
    /// written, because deleting the log may be what makes room.
    pub(crate) fn first_needed(&self, start: Offset, since_ms: u64) -> Option<Offset> {
        let offsets = self.recent.borrow().offsets_since(since_ms);
        let hole = self.first_hole(offsets.start.max(start.0)..offsets.end, &[])?;
        self.write_failure.get().is_none().then_some(Offset(hole.start))
    }

    /// What keeps a leader that has `proposed` ids in flight from taking more.
    pub(crate) fn obstacle(&self, since_ms: u64, proposed: usize) -> Option<Obstacle> {
        let most = self.windows.limits.recent_ids.saturating_mul(BACKLOG);
        let backlog = (self.recent.borrow().len() + proposed >= most).then_some(Obstacle::Backlog);
        let obstacle = self.hole(since_ms).map(|_| Obstacle::Hole).or(backlog)?;
        Some(if self.write_failure.get() == Some(io::ErrorKind::StorageFull) { Obstacle::DiskFull } else { obstacle })
    }

    /// Whether the filters alone rule `keys` out of every run that `lookup` has not searched.
    pub(crate) fn is_answered(&self, keys: &[Key], lookup: &Lookup) -> bool {
        let is_ruled_out = |run: &Rc<Run>| !keys.iter().any(|key| run.may_hold(key.identity));
        self.runs.borrow().iter().filter(|run| run.serial.get() > lookup.searched).all(is_ruled_out)
    }

    /// Reads what the runs hold of `keys`. A run that is damaged becomes a hole, so look for an obstacle afterwards.
    pub(crate) async fn search(&self, keys: &[Key], lookup: &mut Lookup) -> io::Result<()> {
        let (mut runs, searched) = (self.runs.borrow().clone(), self.last_serial.get());
        runs.retain(|run| run.serial.get() > lookup.searched);
        for run in std::mem::take(&mut runs) {
            let prepared = async {
                run.load_filter(&self.windows).await?;
                let is_read = keys.iter().any(|key| run.may_hold(key.identity));
                // Once, and not by each of the reads.
                if is_read {
                    run.open(&self.windows).await?;
                }
                Ok(is_read)
            };
            match prepared.await {
                Ok(is_read) => runs.extend(is_read.then_some(run)),
                Err(error) => self.discard(&run, error)?,
            }
        }
        let wanted = runs
            .iter()
            .flat_map(|run| keys.iter().filter(|key| run.may_hold(key.identity)).map(move |&key| (run, key)));
        let read = async |(run, key): (&Rc<Run>, Key)| match run.versions(&self.windows, key.identity).await {
            Ok(versions) => Ok(versions.into_iter().find(|seen| key.matches(seen)).map(|seen| (key, seen))),
            Err(error) => self.discard(run, error).map(|()| None),
        };
        let mut answers = stream::iter(wanted).map(read).buffer_unordered(READS_AT_ONCE);
        while let Some(answer) = answers.try_next().await? {
            let is_newest = |(key, seen): &(Key, Seen)| lookup.found.get(key).is_none_or(|it| it.offset < seen.offset);
            lookup.found.extend(answer.filter(is_newest));
        }
        lookup.searched = searched;
        Ok(())
    }

    /// Where the event was last stored, if that was after `since_ms`. `lookup` must have been answered for `key`.
    pub(crate) fn find(&self, key: Key, since_ms: u64, lookup: &Lookup) -> Option<Offset> {
        let places = self.recent.borrow().find(key).into_iter().chain(lookup.found.get(&key).copied());
        let is_kept = |offset: &Offset| !self.repaired.borrow().iter().any(|lost| lost.contains(&offset.0));
        places.filter(|seen| seen.time_ms > since_ms).map(|seen| seen.offset).filter(is_kept).max()
    }

    /// The offsets that the window covers, and every one of them that has this identity. `None` if it cannot tell.
    pub(crate) async fn offsets_of(&self, identity: u128) -> Option<(Range<u64>, Vec<u64>)> {
        let (covered, runs) = (self.recent.borrow().offsets(), self.runs.borrow().clone());
        if covered.is_empty() || self.first_hole(covered.clone(), &[]).is_some() {
            return None;
        }
        let mut found = Vec::from_iter(self.recent.borrow().versions(identity));
        for run in runs.iter().filter(|run| run.may_hold(identity)) {
            found.extend(run.versions(&self.windows, identity).await.ok()?);
        }
        (found.len() < SEARCHED_VERSIONS).then(|| (covered, found.iter().map(|seen| seen.offset.0).collect()))
    }

    fn insert(&self, run: Run) {
        self.last_serial.update(|serial| serial + 1);
        run.serial.set(self.last_serial.get());
        let mut runs = self.runs.borrow_mut();
        runs.push(Rc::new(run));
        runs.sort_by_key(|run| (run.header.offsets.start, !run.header.offsets.end));
    }

    fn note_damage(&self, path: &Path, error: &io::Error) {
        tracing::warn!(file = %path.display(), %error, "a file of the dedup index is rebuilt");
        self.windows.discarded_files.add(1);
    }

    /// Gives up a run that could not be read, unless the fault was the process's own.
    pub(super) fn discard(&self, run: &Rc<Run>, error: io::Error) -> io::Result<()> {
        if is_own_fault(&error) {
            return Err(error);
        }
        // If it is no longer among them, it has expired or a later run has its ids.
        if self.runs.borrow_mut().extract_if(.., |other| Rc::ptr_eq(other, run)).count() > 0 && self.is_open() {
            self.note_damage(&run.path, &error);
            self.useless.borrow_mut().push(run.path.clone());
            self.windows.wake.notify();
        }
        Ok(())
    }

    /// As [`Run::scan`], and it gives the run up if it is damaged.
    pub(super) async fn scan(&self, run: &Rc<Run>, page: u64) -> io::Result<(Vec<Seen>, Option<u64>)> {
        run.scan(&self.windows, page).await.or_else(|error| {
            self.discard(run, error)?;
            Err(io::Error::other(format!("{} cannot be read", run.path.display())))
        })
    }

    /// Lets go of runs whose ids a later one has.
    pub(super) fn supersede(&self, merged: &[Rc<Run>]) {
        self.runs.borrow_mut().retain(|run| !merged.iter().any(|other| Rc::ptr_eq(run, other)));
        self.useless.borrow_mut().extend(merged.iter().map(|run| run.path.clone()));
    }

    /// Deletes the runs that are damaged, that lie below `floor`, or that another holds too.
    pub(super) async fn prune(&self, floor: u64) {
        let mut reached = floor;
        self.runs.borrow_mut().retain(|run| {
            let is_useful = run.header.offsets.end > reached;
            reached = reached.max(run.header.offsets.end);
            self.useless.borrow_mut().extend((!is_useful).then(|| run.path.clone()));
            is_useful
        });
        self.lost.borrow_mut().retain(|lost| lost.end > floor);
        for path in self.useless.take().iter().filter(|_| self.is_open()) {
            // One that stays is found again at the next start.
            let _ = self.windows.disk.remove(path).await;
        }
    }

    /// Writes a run and takes it up.
    pub(super) async fn add_run(&self, plan: RunPlan, sources: Vec<Source<'_>>) -> io::Result<()> {
        let RunPlan { offsets, most_ids, salt, headroom_bytes, keeps_filter } = plan;
        let directory = self.directory.borrow().clone().ok_or_else(|| io::Error::other("its replica has closed"))?;
        let capacity = most_ids.min(offsets.end - offsets.start);
        let mut header = Header { group: self.group, offsets, salt, capacity, ids: 0, pages: 0 };
        let is_open = || self.is_open();
        let written = writer::write(&self.windows, &directory, &mut header, sources, headroom_bytes, is_open).await;
        if !is_open() {
            // If the replica was deleted meanwhile, this file may have kept its directory.
            let _ = self.windows.disk.remove_directory(&directory).await;
        }
        let (filter, run) = (written?, Run::new(&directory, header));
        let reserved = keeps_filter.then(|| self.windows.reserve(filter.0.len())).flatten();
        run.filter.replace(reserved.map(|reserved| (filter, reserved)));
        self.insert(run);
        self.progress.notify();
        Ok(())
    }

    /// Notes how the writing of a file that the window needs has ended, and says whether it worked.
    pub(super) fn note_write(&self, written: io::Result<()>) -> bool {
        let before = self.write_failure.replace(written.as_ref().err().map(io::Error::kind));
        if let (Err(error), None, Some(directory)) = (&written, before, &*self.directory.borrow()) {
            tracing::warn!(directory = %directory.display(), %error, "the dedup index cannot be written for now");
        }
        self.progress.notify();
        written.is_ok()
    }
}

pub(super) struct RunPlan {
    pub(super) offsets: Range<u64>,
    /// No fewer than its sources have.
    pub(super) most_ids: u64,
    pub(super) salt: u64,
    pub(super) headroom_bytes: u64,
    pub(super) keeps_filter: bool,
}
