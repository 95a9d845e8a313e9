//! Tiering: a partition's sealed events are copied to an object store as runs, and later leave the disks.
//!
//! The leader writes a run, reads it back, and has the control group add it to the partition's list. A replica deletes
//! a segment only when that has committed, and when it has found the run in the store for itself. Nothing that publishes
//! waits for any of this.

mod cache;
mod claim;
mod extent;
mod keeper;
mod read;
mod report;
mod store;
mod sweep;
mod trouble;
mod upload;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use weirline_archive::{ObjectStore, RunIndex, RunList, RunRef, Splice, StoredBatch};
use weirline_control::{Command, Outcome, State};
use weirline_core::Core;
use weirline_record::Offset;
use weirline_replica::GroupId;

use self::cache::Cache;
use self::claim::Claimant;
pub use self::extent::kept_bytes;
pub(crate) use self::extent::{bytes_from, first_stored, kept_segments, released, seal_after_ms};
pub(crate) use self::keeper::start;
pub(crate) use self::read::{offset_at_time, read, without_events};
pub use self::report::archive_problems;
pub(crate) use self::report::report;
use self::store::{Failure, Store};
use self::sweep::Schedule;
use self::trouble::{ReadTrouble, Trouble};
use crate::Settings;

/// Deliberate bugs, for proving that the checks find them. All are off by default.
#[cfg(feature = "planted-faults")]
pub mod planted {
    use std::cell::Cell;

    thread_local! {
        /// A run is committed without being read back.
        pub static TRUST_WRITTEN_RUNS: Cell<bool> = const { Cell::new(false) };
        /// A replica deletes what the list has, without looking in the store.
        pub static TRUST_LISTED_RUNS: Cell<bool> = const { Cell::new(false) };
    }
}

/// One core's way to the object store.
pub(crate) struct Archive {
    core: Rc<Core>,
    store: Rc<Store>,
    claimant: Rc<Claimant>,
    pages: Rc<Cache<Rc<[RunRef]>>>,
    indexes: Rc<Cache<Rc<RunIndex>>>,
    blocks: Rc<Cache<Rc<[StoredBatch]>>>,
    /// The first core looks for the folders of partitions that are gone.
    folder_sweeps: Schedule,
    folder_trouble: Trouble,
}

impl Archive {
    pub(crate) fn new(core: &Rc<Core>, store: Option<Rc<dyn ObjectStore>>, settings: &Settings) -> Rc<Archive> {
        let (runtime, eighth) = (&core.runtime, settings.archive_cache_bytes / 8);
        let store = Store::new(runtime, store);
        Rc::new(Archive {
            core: core.clone(),
            claimant: Claimant::new(core, &store, settings.site, Duration::from_millis(settings.archive_claim_ms)),
            store,
            pages: Cache::new(runtime, eighth / 2),
            indexes: Cache::new(runtime, eighth / 2),
            blocks: Cache::new(runtime, 7 * eighth),
            folder_sweeps: Schedule::default(),
            folder_trouble: Trouble::default(),
        })
    }

    pub(crate) fn has_store(&self) -> bool {
        self.store.exists()
    }

    fn runs_of(&self, group: GroupId) -> Option<Runs> {
        Runs::of(&self.core.view.state(), group)
    }

    /// Fails unless the list is still that of `runs`. Otherwise an object that is missing may rightly have been deleted.
    async fn confirm(&self, runs: &Runs) -> Result<(), Failure> {
        self.core.control.catch_up().await.map_err(|_| Failure::NoAgreement)?;
        let is_same = |now: Runs| (now.founder, now.list.revision()) == (runs.founder, runs.list.revision());
        if self.runs_of(runs.group).is_some_and(is_same) { Ok(()) } else { Err(Failure::Outdated) }
    }

    /// Changes the list. After [`Failure::Outdated`] the change will never be made, and after any other it may yet be.
    async fn commit(&self, runs: &Runs, splice: Splice) -> Result<(), Failure> {
        let command = Command::ChangeRuns { group: runs.group, founder: runs.founder, splice };
        match self.core.control.propose_for_outcome(command).await {
            Ok(Outcome::Done) => Ok(()),
            Ok(_) => Err(Failure::Outdated),
            Err(_) => Err(Failure::NoAgreement),
        }
    }
}

/// A partition's runs, as the control state had them at one moment.
#[derive(Clone)]
struct Runs {
    group: GroupId,
    founder: u32,
    folder: Rc<str>,
    list: RunList,
    floor: Offset,
}

/// Clusters that are given one prefix keep apart by their random ids.
fn cluster_folder(state: &State) -> Option<String> {
    Some(format!("{:016x}", state.cluster.as_ref()?.id))
}

impl Runs {
    fn of(state: &State, group: GroupId) -> Option<Runs> {
        let partition = state.topics.partition(group)?;
        let founder = partition.founder();
        let folder = format!("{}/{}-{}-{founder}", cluster_folder(state)?, group.topic, group.partition).into();
        Some(Runs { group, founder, folder, list: partition.archive.clone(), floor: partition.floor })
    }

    fn path(&self, object: &RunRef) -> String {
        format!("{}/{}", self.folder, object.name())
    }

    /// The first offset that is kept and not archived.
    fn next(&self) -> Offset {
        self.list.end().max(self.floor)
    }
}

/// How one replica's tiering stands.
#[derive(Default)]
pub(crate) struct Watch {
    /// This node has found the runs below it in the store.
    checked: Cell<Offset>,
    /// The last term in which the replica led.
    term: Cell<u64>,
    sweeps: Schedule,
    /// The first listed object that the last sweep did not find.
    lost: RefCell<Option<String>>,
    /// Since when there have been at least so many bytes to archive.
    backlog: Cell<Option<(Duration, u64)>>,
    checking: Trouble,
    tidying: Trouble,
    uploading: Trouble,
    sweeping: Trouble,
    reading: ReadTrouble,
}
