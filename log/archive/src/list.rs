//! A partition's list of the runs that it has in an object store.
//!
//! The list stays short however many runs there are: 16 neighbours are folded into a *page*, an object that lists them,
//! and pages into pages. It changes only by a [`Splice`] made for its present revision, and an object's name has the
//! revision that it was written for. So an object of an earlier revision that the list does not reach never will be
//! reached, and anyone may delete it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::Offset;

use crate::head::{self, MISMATCH, Mark, RunError};
use crate::run::RunIndex;

const PAGE_MARK: &Mark = b"WEIRPAGE";
const PAGE_ENTRIES: usize = 16;

/// One entry of a list or of a page: a run, or a page with all that lies below it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunRef {
    pub offsets: Range<Offset>,
    pub newest_ms: u64,
    /// Of its runs, as they are stored.
    pub bytes: u64,
    /// 0 for a run. A page is one above its entries.
    pub level: u8,
    /// Of the object's head, so that no other object passes for it.
    pub checksum: u32,
    revision: u64,
    /// Two leaders that write the same run at once give it different names.
    random: u64,
}

impl RunRef {
    /// For a run that is to join `list`.
    pub fn of_run(index: &RunIndex, list: &RunList, random: u64) -> RunRef {
        let (offsets, newest_ms, bytes) = (index.offsets.clone(), index.newest_ms(), index.bytes());
        RunRef { offsets, newest_ms, bytes, level: 0, checksum: index.checksum, revision: list.revision, random }
    }

    pub fn is_page(&self) -> bool {
        self.level > 0
    }

    /// How many objects it stands for, its own included.
    pub fn objects(&self) -> u64 {
        (0..self.level).fold(1, |below: u64, _| below.saturating_mul(PAGE_ENTRIES as u64).saturating_add(1))
    }

    /// Its object's name, in the partition's folder.
    pub fn name(&self) -> String {
        let kind = if self.is_page() { "page" } else { "run" };
        format!("{:020}-{}-{:016x}.{kind}", self.offsets.start.0, self.revision, self.random)
    }

    /// The entries of a page, from its object.
    pub fn decode_page(&self, bytes: &[u8]) -> Result<Vec<RunRef>, RunError> {
        let entries = head::decode(PAGE_MARK, bytes)?;
        if head::claims(PAGE_MARK, bytes)?.0 == self.checksum { Ok(entries) } else { Err(MISMATCH) }
    }
}

/// What a name from [`RunRef::name`] tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObjectName {
    pub start: Offset,
    pub revision: u64,
}

impl ObjectName {
    /// It also takes the name of an unfinished write. `None` for anything that is not ours.
    pub fn parse(name: &str) -> Option<ObjectName> {
        let (stem, kind) = name.split('#').next()?.split_once('.')?;
        let (start, rest) = stem.split_once('-').filter(|_| kind == "run" || kind == "page")?;
        Some(ObjectName { start: Offset(start.parse().ok()?), revision: rest.split_once('-')?.0.parse().ok()? })
    }
}

/// A change of the list that has `revision`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Splice {
    revision: u64,
    replaced: Range<usize>,
    with: Vec<RunRef>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunList {
    revision: u64,
    /// In the order of their offsets. Each begins where the one before ends, unless retention had passed that.
    entries: Arc<[RunRef]>,
}

impl RunList {
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn entries(&self) -> &[RunRef] {
        &self.entries
    }

    /// The entries that have `offset`, or a later one.
    pub fn reaching(&self, offset: Offset) -> &[RunRef] {
        &self.entries[self.entries.partition_point(|entry| entry.offsets.end <= offset)..]
    }

    /// The size of the entries [reaching](RunList::reaching) `offset`.
    pub fn bytes_from(&self, offset: Offset) -> u64 {
        self.reaching(offset).iter().map(|entry| entry.bytes).sum()
    }

    /// The offset after the last run, or 0.
    pub fn end(&self) -> Offset {
        self.entries.last().map_or(Offset(0), |last| last.offsets.end)
    }

    /// Says whether the change was made for this revision. If not, nothing happens.
    pub fn apply(&mut self, Splice { revision, replaced, with }: Splice) -> bool {
        let is_due = revision == self.revision && self.entries.get(replaced.clone()).is_some();
        if is_due {
            let (before, after) = (&self.entries[..replaced.start], &self.entries[replaced.end..]);
            *self = RunList { revision: revision + 1, entries: [before, &with[..], after].concat().into() };
        }
        is_due
    }

    fn splice(&self, replaced: Range<usize>, with: Vec<RunRef>) -> Splice {
        Splice { revision: self.revision, replaced, with }
    }

    pub fn append(&self, run: RunRef) -> Splice {
        self.splice(self.entries.len()..self.entries.len(), vec![run])
    }

    /// Takes out the entries that lie wholly below `floor`. Even if there is none, it ends the revision.
    pub fn trim(&self, floor: Offset) -> Splice {
        self.splice(0..self.entries.len() - self.reaching(floor).len(), Vec::new())
    }

    /// The first entry, if it is a page. It is then to be unfolded, so that retention can go run by run.
    pub fn to_unfold(&self) -> Option<&RunRef> {
        self.entries.first().filter(|first| first.is_page())
    }

    /// Puts the entries of the first page in its place.
    pub fn unfold(&self, entries: Vec<RunRef>) -> Splice {
        self.splice(0..1, entries)
    }

    /// If enough neighbours have one level: a page of them, its object, and the change that puts it in their place.
    pub fn fold(&self, random: u64) -> Option<(RunRef, Bytes, Splice)> {
        let at = self.foldable()?;
        let entries = &self.entries[at..at + PAGE_ENTRIES];
        let (bytes, checksum) = head::encode(PAGE_MARK, &entries);
        let page = RunRef {
            offsets: entries[0].offsets.start..entries[PAGE_ENTRIES - 1].offsets.end,
            newest_ms: entries.iter().map(|entry| entry.newest_ms).max()?,
            bytes: entries.iter().map(|entry| entry.bytes).sum(),
            level: entries[0].level + 1,
            checksum,
            revision: self.revision,
            random,
        };
        Some((page.clone(), bytes.into(), self.splice(at..at + PAGE_ENTRIES, vec![page])))
    }

    pub fn can_fold(&self) -> bool {
        self.foldable().is_some()
    }

    fn foldable(&self) -> Option<usize> {
        let is_level = |entries: &[RunRef]| entries.iter().all(|entry| entry.level == entries[0].level);
        // Not those at the front, which may just have been unfolded.
        Some(PAGE_ENTRIES + self.entries.get(PAGE_ENTRIES..)?.windows(PAGE_ENTRIES).position(is_level)?)
    }
}
