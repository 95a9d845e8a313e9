//! Looking at and repairing logs that no node has open. Only [`repair`] and [`give_up_through`] write anything.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fmt, io};

use weirline_record::Offset;

use crate::history::History;
use crate::inspect::{self, Inspection};
use crate::names::{MANIFESTS, Name};
use crate::scan::SWEEP_BYTES;
use crate::survey::Survey;
use crate::{
    Cause, Damage, Disk, Entry, HardState, Log, LogPosition, OpenError, Options, ReadError, Replays, TornTail,
    WriteError, files, index,
};

/// How many directories deep [`find_logs`] looks.
const MAX_DEPTH: usize = 8;
const LOST_EXTENSION: &str = ".lost";
const STAND_INS_IN_A_WRITE: u64 = 16_384;

/// Why an offline command did not finish.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} holds no log", .0.display())]
    NoLog(PathBuf),
    #[error("{0}; repair cannot help, so restore this log from a replica or a backup")]
    BeyondRepair(Damage),
    #[error("{} has changed since the plan was made", .0.display())]
    Changed(PathBuf),
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Write(#[from] WriteError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The logs in `directory` and below it, sorted. It may be a data directory or one log's own.
pub async fn find_logs(disk: &dyn Disk, directory: &Path) -> io::Result<Vec<PathBuf>> {
    let (mut logs, mut to_visit) = (Vec::new(), vec![(directory.to_owned(), 0)]);
    while let Some((directory, depth)) = to_visit.pop() {
        let entries = match disk.list(&directory).await {
            // A data directory that is a mount point has a `lost+found` that only root may read.
            Err(error)
                if depth > 0
                    && directory.ends_with("lost+found")
                    && error.kind() == io::ErrorKind::PermissionDenied =>
            {
                continue;
            }
            other => other?,
        };
        let is_ours = |name: &str| MANIFESTS.contains(&name) || Name::parse(name).is_some();
        if entries.iter().any(|entry| is_ours(&entry.name)) && Log::exists(disk, &directory).await? {
            logs.push(directory.clone());
        }
        let below = entries.iter().filter(|entry| entry.is_directory && depth < MAX_DEPTH);
        to_visit.extend(below.map(|entry| (directory.join(&entry.name), depth + 1)));
    }
    logs.sort();
    Ok(logs)
}

/// The disk that logs are on, and what has been read of their journals.
#[derive(Clone)]
pub struct Source {
    disk: Rc<dyn Disk>,
    replays: Replays,
}

impl Source {
    /// Reads each journal once, where a bare disk would have it read for each of `logs`.
    pub async fn of(disk: Rc<dyn Disk>, logs: &[PathBuf]) -> Source {
        let source = Source::from(disk);
        source.replays.read_ahead(&*source.disk, logs).await;
        source
    }
}

impl From<Rc<dyn Disk>> for Source {
    fn from(disk: Rc<dyn Disk>) -> Source {
        Source { disk, replays: Replays::default() }
    }
}

/// What [`verify`] found in one log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub directory: PathBuf,
    pub base: LogPosition,
    pub end: LogPosition,
    pub hard_state: HardState,
    pub checkpoint_index: Option<u64>,
    pub segments: usize,
    pub bytes: u64,
    pub damage: Vec<Damage>,
    /// A torn last write, which is what a crash normally leaves. It is not damage.
    pub torn_tail: Option<TornTail>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.damage.is_empty() { "sound" } else { "DAMAGED" };
        let (entries, events) = (self.end.index - self.base.index, self.end.offset.0 - self.base.offset.0);
        write!(
            f,
            "{}: {verdict}; {entries} entries, {events} events from offset {}",
            self.directory.display(),
            self.base.offset
        )?;
        write!(f, ", {} segments, {} bytes", self.segments, self.bytes)?;
        self.damage.iter().try_for_each(|damage| write!(f, "\n  {damage}"))?;
        self.torn_tail.iter().try_for_each(|torn_tail| write!(f, "\n  note: {torn_tail}"))
    }
}

async fn inspect(Source { disk, replays }: &Source, directory: &Path) -> Result<Inspection, Error> {
    let inspection = inspect::inspect(&**disk, directory, true).await?;
    let mut inspection = inspection.ok_or_else(|| Error::NoLog(directory.to_owned()))?;
    inspection.read_journal(&**disk, directory, replays).await?;
    Ok(inspection)
}

/// The torn tail that the log would have once it is opened.
fn torn_tail(inspection: &Inspection, directory: &Path) -> Option<TornTail> {
    let stored = inspection.catalog.torn_tail;
    inspection.new_torn_tail().map(|new| new.merged_with(stored)).or(stored).map(|it| it.describe(directory))
}

/// Checks every checksum of one log.
pub async fn verify(source: impl Into<Source>, directory: &Path) -> Result<Report, Error> {
    match examine(&source.into(), directory).await {
        Ok((report, _)) => Ok(report),
        Err(Error::Open(OpenError::Damaged(damage))) => {
            Ok(Report { directory: directory.to_owned(), damage: vec![damage], ..Report::default() })
        }
        Err(error) => Err(error),
    }
}

/// The report, and the inspection with every segment's damage in it.
async fn examine(source: &Source, directory: &Path) -> Result<(Report, Inspection), Error> {
    let (disk, mut inspection) = (&*source.disk, inspect(source, directory).await?);
    let (torn_tail, end, hard_state) = (torn_tail(&inspection, directory), inspection.end(), inspection.hard_state());
    let mut damage: Vec<Damage> = inspection.lost.iter().chain(&inspection.bad_copy).cloned().collect();
    damage.extend(torn_tail.as_ref().and_then(TornTail::damage));
    let catalog = &mut inspection.catalog;
    for at in 0..catalog.segments.len() {
        let extent = catalog.extent(at);
        let path = Name::Index(extent.id).within(directory);
        let index = files::read_whole(disk, &path).await?.filter(|_| extent.sealed);
        let is_index_bad = index.is_some_and(|file| index::from_file(&file, extent.salt, extent.bytes).is_none());
        let segment = &mut catalog.segments[at];
        if segment.points.is_none() {
            let survey = Survey::whole(disk, directory, extent).await?;
            segment.points = is_index_bad.then(|| Rc::new(survey.points));
            segment.damage = survey.damage;
        }
        damage.extend(segment.damage.iter().cloned());
        damage.extend(is_index_bad.then(|| Damage::at(path, 0, Cause::Index)));
    }
    if let Some(stored) = catalog.checkpoint {
        let read = inspect::read_checkpoint(disk, directory, stored.generation).await?;
        damage.extend(read.map_or_else(Some, |(_, bad_copy)| bad_copy));
    }
    let report = Report {
        directory: directory.to_owned(),
        base: catalog.base(),
        end,
        hard_state,
        checkpoint_index: catalog.checkpoint.map(|stored| stored.index),
        segments: catalog.segments.len(),
        bytes: catalog.segments.iter().map(|segment| segment.bytes).sum(),
        damage,
        torn_tail: torn_tail.filter(|torn_tail| !torn_tail.is_damage),
    };
    Ok((report, inspection))
}

/// One step of a dump.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Entry(Entry),
    /// Entries that cannot be read. The dump goes on after them.
    Damage(Damage),
}

/// A log's entries in order, with bounded memory.
pub struct Reader {
    log: Log,
    next_index: u64,
    ready: VecDeque<Entry>,
    lost: Option<Damage>,
}

impl Reader {
    pub async fn open(source: impl Into<Source>, directory: &Path) -> Result<Reader, Error> {
        let source = source.into();
        let inspection = inspect(&source, directory).await?;
        let (hard_state, in_journal) =
            (inspection.hard_state(), torn_tail(&inspection, directory).and_then(|it| it.damage()));
        let Inspection { catalog, lost, replay, .. } = inspection;
        let (log, lost) = (Log::over(source.disk, directory, Options::default(), catalog), lost.or(in_journal));
        // In memory only: nothing flushes this log.
        replay.entries.iter().try_for_each(|entry| log.append(entry))?;
        log.set_hard_state(hard_state);
        Ok(Reader { next_index: log.first_index(), log, ready: VecDeque::new(), lost })
    }

    pub fn hard_state(&self) -> HardState {
        self.log.hard_state()
    }

    pub async fn next(&mut self) -> Result<Option<Item>, Error> {
        if self.ready.is_empty() {
            match self.log.read(self.next_index..u64::MAX, SWEEP_BYTES).await {
                Ok(entries) => {
                    self.next_index += entries.len() as u64;
                    self.ready = entries.into();
                }
                Err(ReadError::Damaged(damage)) => {
                    self.next_index = damage.entries.end;
                    return Ok(Some(Item::Damage(damage)));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(self.ready.pop_front().map(Item::Entry).or_else(|| self.lost.take().map(Item::Damage)))
    }
}

/// What [`repair`] would do to one log. Its text is meant for the operator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub report: Report,
}

impl Plan {
    /// Whether there is nothing to repair.
    pub fn is_empty(&self) -> bool {
        self.report.damage.is_empty()
    }

    /// Whether the repair gives anything up, or may.
    pub fn loses_data(&self) -> bool {
        let loses = |damage: &Damage| {
            !damage.entries.is_empty() || matches!(damage.cause, Cause::Tail | Cause::Journal | Cause::Manifest)
        };
        self.report.damage.iter().any(loses)
    }

    /// How many events are known to be given up.
    pub fn lost_events(&self) -> u64 {
        self.report.damage.iter().map(|damage| damage.offsets.end.0 - damage.offsets.start.0).sum()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { directory, end, damage, checkpoint_index, .. } = &self.report;
        write!(
            f,
            "{}: {}",
            directory.display(),
            if damage.is_empty() { "nothing to repair" } else { "to be repaired" }
        )?;
        let (last_index, offset) = (end.index, end.offset);
        let ending = match checkpoint_index.filter(|index| *index > last_index) {
            Some(index) => format!(
                "the log will end at entry {last_index}; the events from offset {offset} up to entry {index}, which \
                 the checkpoint includes, will count as lost, and later offsets will be used anew"
            ),
            None => format!("the log will end at entry {last_index}, and offsets from {offset} will be used anew"),
        };
        for damage in damage {
            write!(f, "\n  {damage}\n    ")?;
            let (entries, events) =
                (damage.entries.end - damage.entries.start, damage.offsets.end.0 - damage.offsets.start.0);
            match damage.cause {
                Cause::Tail | Cause::Journal => write!(f, "GIVES UP whatever followed: {ending}"),
                Cause::Manifest => write!(
                    f,
                    "rebuilds it from the segments, and GIVES UP any that are missing at either end: {ending}"
                ),
                _ if entries > 0 => {
                    write!(f, "GIVES UP {entries} entries with {events} events; the others keep their offsets")
                }
                _ => write!(f, "writes it anew, and gives up nothing"),
            }?;
        }
        Ok(())
    }
}

async fn plan(source: &Source, directory: &Path) -> Result<(Plan, Inspection), Error> {
    let (report, inspection) = match examine(source, directory).await {
        Err(Error::Open(OpenError::Damaged(damage))) => return Err(Error::BeyondRepair(damage)),
        other => other?,
    };
    match report.damage.iter().find(|damage| damage.cause == Cause::Checkpoint) {
        Some(damage) => Err(Error::BeyondRepair(damage.clone())),
        None => Ok((Plan { report }, inspection)),
    }
}

/// Says what a repair would give up, and changes nothing.
pub async fn plan_repair(source: impl Into<Source>, directory: &Path) -> Result<Plan, Error> {
    Ok(plan(&source.into(), directory).await?.0)
}

/// Carries out a plan, unless the log has changed since. Entries that cannot be read become [`Entry::LOST`].
pub async fn repair(source: impl Into<Source>, agreed: &Plan) -> Result<(), Error> {
    let (source, directory) = (source.into(), &agreed.report.directory);
    let ((current, mut inspection), disk) = (plan(&source, directory).await?, source.disk);
    if current != *agreed {
        return Err(Error::Changed(directory.clone()));
    }
    if current.is_empty() {
        return Ok(());
    }
    // First, so that no crash leaves the events gone and this unsaid.
    for damage in
        current.report.damage.iter().filter(|it| !matches!(it.cause, Cause::Tail | Cause::Journal | Cause::Manifest))
    {
        note_lost(&*disk, directory, &damage.offsets).await?;
    }
    // What a journal has lost is now given up, and stays on record as a torn tail.
    inspection.replay.doubt.iter_mut().for_each(|doubt| doubt.is_damage = false);
    if let Some(cut) = inspection.catalog.torn_tail.as_mut().and_then(|torn_tail| torn_tail.journal.as_mut()) {
        (cut.is_damage, inspection.changed) = (false, true);
    }
    let catalog = crate::log::recover(&*disk, directory, inspection).await?;
    let (history, seed) = (catalog.history.clone(), catalog.open().salt);
    let gaps: Vec<_> = catalog.segments.iter().map(|segment| segment.damage.clone()).collect();
    let log = Log::over(disk, directory, Options { seed, ..Options::default() }, catalog);
    for gaps in gaps.iter().filter(|gaps| !gaps.is_empty()) {
        log.repair(&gaps.iter().flat_map(|gap| stand_ins(gap, &history)).collect::<Vec<_>>()).await?;
    }
    // Reading the checkpoint queues it to be stored again if a copy is bad.
    log.read_checkpoint().await?;
    log.upkeep().await?;
    Ok(log.close().await?)
}

/// Completes a repair that has left `log` shorter than its checkpoint, which was taken at `end`: the entries between
/// become [`Entry::LOST`]. Only the checkpoint's owner can tell that place, and that no peer has those entries.
pub async fn give_up_through(disk: &dyn Disk, log: &Log, end: LogPosition) -> Result<(), WriteError> {
    let noted = note_lost(disk, log.directory(), &(log.end().offset..end.offset)).await;
    noted.map_err(|error| WriteError::Failed(format!("{}: {error}", log.directory().display())))?;
    for index in log.last_index() + 1..=end.index {
        log.append(&stand_in(index, end.term, log.end().offset..end.offset))?;
        if index.is_multiple_of(STAND_INS_IN_A_WRITE) {
            log.flush().await?;
        }
    }
    log.flush().await
}

async fn note_lost(disk: &dyn Disk, directory: &Path, offsets: &Range<Offset>) -> io::Result<()> {
    let name = format!("{}-{}{LOST_EXTENSION}", offsets.start, offsets.end);
    if !offsets.is_empty() && !disk.list(directory).await?.iter().any(|entry| entry.name == name) {
        disk.create(&directory.join(name)).await?;
        disk.sync_directory(directory).await?;
    }
    Ok(())
}

/// The offsets that a repair gave up, if `name` is that of the empty file which it left in the log's directory to say so.
pub fn lost_offsets(name: &str) -> Option<Range<u64>> {
    let (start, end) = name.strip_suffix(LOST_EXTENSION)?.split_once('-')?;
    Some(start.parse().ok()?..end.parse().ok()?)
}

/// Empty entries with the indexes, the terms and the number of events that the lost ones had.
fn stand_ins<'a>(gap: &'a Damage, history: &'a History) -> impl Iterator<Item = Entry> + 'a {
    let mut offset = gap.offsets.start;
    gap.entries.clone().filter_map(move |index| {
        let end = history.end_of_term(index)?;
        let entry = stand_in(index, end.term, offset..end.offset.min(gap.offsets.end));
        offset = entry.end_offset();
        Some(entry)
    })
}

/// An empty entry that counts as many of `offsets` as one entry can.
fn stand_in(index: u64, term: u64, offsets: Range<Offset>) -> Entry {
    let events = u32::try_from(offsets.end.0.saturating_sub(offsets.start.0)).unwrap_or(u32::MAX);
    Entry { index, term, kind: Entry::LOST, offset: offsets.start, events, ..Entry::default() }
}
