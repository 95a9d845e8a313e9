//! Opening: making what inspection found durable. A log opens at rest, so a clean one is not written to at all.
//!
//! The one step that counts is the manifest. Before it nothing has changed that recovery reads, and after it the cut
//! and its doubt are on record together, so a second crash finds either the same torn write or the same doubt.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::rc::Rc;

use futures_util::lock::Mutex;

use super::{Inner, Log, Options, Recovery, State, lifecycle};
use crate::catalog::{Catalog, Phase, Spare, StoredDoubt};
use crate::error::{is_shortage, optional};
use crate::inspect::{self, Inspection};
use crate::names::{Name, SegmentId};
use crate::scan::read_what_is_left;
use crate::{Buffer, Damage, Disk, OpenError, Tip, files, manifest};

/// How many files of cut bytes a log keeps. Older ones are deleted.
const KEPT_CUTS: usize = 8;

impl Log {
    /// Whether `directory` holds a log, sound or not.
    pub async fn exists(disk: &dyn Disk, directory: &Path) -> io::Result<bool> {
        match manifest::read(disk, directory).await {
            Ok(Some(stored)) => Ok(stored.catalog.phase != Phase::Destroyed),
            Ok(None) => Ok(!inspect::list(disk, directory).await?.is_empty()),
            Err(OpenError::Io(error)) => Err(error),
            Err(_) => Ok(true),
        }
    }

    /// The damage that would keep the log in `directory` from opening. It changes nothing.
    pub async fn fatal_damage(disk: &dyn Disk, directory: &Path) -> Result<Option<Damage>, OpenError> {
        match inspect::inspect(disk, directory, false).await {
            Err(OpenError::Damaged(damage)) => Ok(Some(damage)),
            other => Ok(other?.and_then(|inspection| inspection.lost)),
        }
    }

    /// Opens the log in `directory`, or makes an empty one. No other [`Log`] may be using the directory.
    pub async fn open(disk: Rc<dyn Disk>, directory: &Path, options: Options) -> Result<(Log, Recovery), OpenError> {
        let (catalog, created) = match inspect::inspect(&*disk, directory, false).await? {
            Some(Inspection { lost: Some(damage), .. }) => return Err(OpenError::Damaged(damage)),
            Some(inspection) => (Log::recover(&*disk, directory, inspection).await?, false),
            None => (create(&*disk, directory, options.seed).await?, true),
        };
        let log = Log::over(disk, directory, options, catalog);
        if log.disk().capabilities().reports_free_space {
            let free_bytes = log.disk().free_bytes(directory).await?;
            log.note_free_space(free_bytes);
        }
        let checkpoint = log.load_checkpoint().await?;
        Ok((log, Recovery { created, checkpoint }))
    }

    /// A log over a catalog that is taken as it is.
    pub(crate) fn over(disk: Rc<dyn Disk>, directory: &Path, options: Options, catalog: Catalog) -> Log {
        let state = State {
            history: catalog.history.clone(),
            hard_state: catalog.hard_state,
            unsynced: VecDeque::new(),
            pending: VecDeque::new(),
            queued_mark: 0,
            synced_mark: 0,
            open_file: None,
            spare_file: None,
            in_flight_bytes: None,
            first_manifest: 0,
            recent_bytes: 0,
            free_bytes: u64::MAX,
            upkeep_waits: false,
            next_checkpoint: None,
            checkpoint_damage: None,
            scrub: Default::default(),
            random: fastrand::Rng::with_seed(options.seed),
            stopped: None,
            catalog,
        };
        Log(Rc::new(Inner {
            disk,
            directory: directory.to_owned(),
            key: options.pool.next_log(),
            options,
            state: RefCell::new(state),
            writing: Mutex::new(()),
            keeping: Mutex::new(()),
            surveying: Mutex::new(()),
        }))
    }

    /// Cuts the torn write, brings the manifest up to date, and deletes what an interrupted step left behind.
    pub(crate) async fn recover(disk: &dyn Disk, directory: &Path, inspection: Inspection) -> io::Result<Catalog> {
        let doubt = inspection.new_doubt();
        let Inspection { mut catalog, tail, changed, behind, .. } = inspection;
        if changed {
            // A process that died may have left writes that can be read but are not yet durable.
            for segment in catalog.segments.iter().filter(|segment| segment.points.is_some()) {
                if let Some(file) = optional(disk.open(&Name::Segment(segment.id).within(directory)).await)? {
                    file.sync().await?;
                }
            }
            catalog.generation += 1;
            if let Some(doubt) = doubt {
                let kept = keep_aside(disk, directory, &tail.torn, catalog.generation).await?;
                let doubt = StoredDoubt { kept_generation: kept.then_some(catalog.generation), ..doubt };
                catalog.doubt = Some(catalog.doubt.map_or(doubt, |earlier| merge(earlier, doubt)));
            }
            (catalog.phase, catalog.spare) = (Phase::Resting, None);
            manifest::write(disk, directory, manifest::encode(&catalog), behind.unwrap_or(0)).await?;
        }
        tidy(disk, directory, &catalog).await?;
        Ok(catalog)
    }
}

/// A second cut before the first is settled: the doubt then covers both.
fn merge(earlier: StoredDoubt, later: StoredDoubt) -> StoredDoubt {
    let both = earlier.last.zip(later.last);
    let last = both.map(|(one, other)| std::cmp::max_by_key(one, other, |tip| (tip.term, tip.index)));
    StoredDoubt { after_index: earlier.after_index.min(later.after_index), last, ..later }
}

async fn create(disk: &dyn Disk, directory: &Path, seed: u64) -> io::Result<Catalog> {
    lifecycle::clear(disk, directory).await?;
    disk.create_directory(directory).await?;
    let first = Spare { id: SegmentId { number: 1, revision: 0 }, salt: fastrand::Rng::with_seed(!seed).u64(..) };
    let catalog = Catalog::new(Tip::default(), first);
    manifest::write(disk, directory, manifest::encode(&catalog), 0).await?;
    Ok(catalog)
}

/// Copies torn bytes to a file of their own. False if there is no room: a full disk must not keep a log shut, since
/// only an open log can drop segments.
async fn keep_aside(
    disk: &dyn Disk,
    directory: &Path,
    torn: &[(SegmentId, std::ops::Range<u64>)],
    generation: u64,
) -> io::Result<bool> {
    let mut parts = Vec::new();
    for (id, bytes) in torn {
        let file = disk.open(&Name::Segment(*id).within(directory)).await?;
        parts.push(Buffer::padded(&read_what_is_left(&*file, bytes.start, (bytes.end - bytes.start) as usize).await?));
    }
    match files::replace(disk, &Name::Cut(generation).within(directory), parts).await {
        Ok(()) => Ok(true),
        Err(error) if is_shortage(&error) => Ok(false),
        Err(error) => Err(error),
    }
}

async fn tidy(disk: &dyn Disk, directory: &Path, catalog: &Catalog) -> io::Result<()> {
    let mut cuts = 0;
    for entry in disk.list(directory).await?.iter().rev() {
        let path = directory.join(&entry.name);
        let is_stray = match Name::parse(&entry.name) {
            Some(Name::Cut(_)) => {
                cuts += 1;
                cuts > KEPT_CUTS
            }
            Some(name @ Name::Segment(id)) if catalog.needs(name) => {
                let bytes = catalog.find(id).map_or(entry.bytes, |at| catalog.segments[at].bytes);
                if entry.bytes > bytes {
                    disk.open(&path).await?.truncate(bytes).await?;
                }
                false
            }
            Some(name) => !catalog.needs(name),
            None => Name::is_temporary(&entry.name),
        };
        if is_stray {
            disk.remove(&path).await?;
        }
    }
    Ok(())
}
