//! Compaction: a partition's oldest events are rewritten into runs that keep each key's last event, with its offset.
//!
//! Every replica follows its log with a key index. The leader makes passes, which take from that index what to keep. The
//! control state lists the runs, and each replica has their files beside its log. `docs/disk-format.md` gives the bytes.

mod copies;
mod expiry;
mod files;
mod index;
mod indexer;
mod lookup;
mod merge;
mod pass;
mod plan;
#[cfg(feature = "planted-faults")]
pub mod planted;
mod runs;
mod survivors;
mod table;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use weirline_control::{Compacted, Partition};
use weirline_core::{Core, Counter, Report};
use weirline_record::Offset;
use weirline_replica::GroupId;
use weirline_runtime::Signal;

pub use self::copies::lacking_runs;
pub(crate) use self::expiry::expirable;
pub(crate) use self::files::remove_all;
use self::index::KeyIndex;
pub use self::lookup::{KeyEvent, latest_of_key};
use self::runs::RunFiles;
pub(crate) use self::runs::{offset_at_time, read};
pub use self::table::recode_key_page;
use crate::Settings;
use crate::replicas::{Replica, Replicas};

/// What a key that is in memory takes there.
const RECENT_KEY_BYTES: usize = 64;

/// What a core's replicas share. Its tasks sleep until a replica is enlisted.
#[derive(Default)]
pub(crate) struct Compactions {
    /// The replicas whose topics are compacted, or once were.
    enlisted: RefCell<BTreeSet<GroupId>>,
    /// A replica was enlisted, or somebody waits for an index.
    wake: Signal,
    merges: Cell<usize>,
    is_in_pass: Cell<bool>,
    passes: Counter,
    failures: Counter,
    written_bytes: Counter,
    removed_events: Counter,
    index_written_bytes: Counter,
}

impl Compactions {
    pub(crate) fn enlist(&self, group: GroupId) {
        if self.enlisted.borrow_mut().insert(group) {
            self.wake.notify();
        }
    }
}

/// What one replica has for compaction.
pub(crate) struct Local {
    directory: PathBuf,
    index: KeyIndex,
    runs: RunFiles,
    /// The end of the log, and when the leader first saw it there.
    grown: Cell<(Offset, Duration)>,
    next_look: Cell<Duration>,
    next_expiry: Cell<Duration>,
    /// The version of the placement whose replicas were seen to have all runs.
    supplied: Cell<Option<u32>>,
}

impl Local {
    pub(crate) fn new(directory: PathBuf) -> Local {
        let (index, runs, grown, next_look, next_expiry, supplied) = Default::default();
        Local { directory, index, runs, grown, next_look, next_expiry, supplied }
    }

    /// Takes up the key index that is on disk. It must come before the log grows.
    pub(crate) async fn load(&self, core: &Core, log_end: Offset) -> std::io::Result<()> {
        self.index.load(&*core.disk, &self.directory, log_end).await
    }

    /// Whether a move may end, as far as the runs go: the replicas that leave may be the last that have them.
    pub(crate) fn is_supplied(&self, partition: &Partition) -> bool {
        #[cfg(feature = "planted-faults")]
        if planted::SETTLE_WITHOUT_RUNS.get() {
            return true;
        }
        partition.compacted.runs.is_empty() || self.supplied.get() == Some(partition.version)
    }
}

/// This core's copy of a partition's list of runs.
pub(crate) fn list_of(core: &Core, group: GroupId) -> Arc<Compacted> {
    core.view.state().topics.partition(group).map(|partition| partition.compacted.clone()).unwrap_or_default()
}

pub(crate) fn version_of(core: &Core, group: GroupId) -> u64 {
    core.view.state().topics.partition(group).map_or(0, |partition| partition.compacted.version)
}

/// The oldest version of the list that a read at `from` may go by. An older one has events which, for a subscription
/// that was made since, might be there once and then be gone.
pub(crate) fn version_for(core: &Core, group: GroupId, from: Offset) -> u64 {
    let state = core.view.state();
    state.topics.partition(group).filter(|it| from < it.compacted.end).map_or(0, |it| it.compacted.version)
}

fn enlisted(replicas: &Replicas) -> Vec<Rc<Replica>> {
    let mut open = Vec::new();
    replicas.compactions.enlisted.borrow_mut().retain(|&group| replicas.get(group).map(|it| open.push(it)).is_ok());
    open
}

/// The enlisted replicas, once there are any. `None` when the node is leaving.
async fn await_enlisted(replicas: &Replicas) -> Option<Vec<Rc<Replica>>> {
    replicas.compactions.wake.until(|| !replicas.compactions.enlisted.borrow().is_empty()).await;
    (!replicas.core.presence.is_leaving()).then(|| enlisted(replicas))
}

/// False once a replica has closed, when its directory may be deleted or be another's.
fn is_held(replicas: &Replicas, replica: &Replica) -> bool {
    !replicas.core.presence.is_leaving()
        && replicas.get(replica.id).is_ok_and(|held| Rc::ptr_eq(&held.machine, &replica.machine))
}

pub(crate) fn register(core: &Core, replicas: &Rc<Replicas>) {
    runs::register(core, replicas);
    copies::register(core, replicas);
    lookup::register(core, replicas);
}

pub(crate) fn start(core: &Core, replicas: &Rc<Replicas>, settings: Settings) {
    core.runtime.spawn(indexer::keep(replicas.clone(), settings.compaction_keys));
    core.runtime.spawn(copies::keep(replicas.clone(), settings.scrub_bytes_per_s));
    core.runtime.spawn(plan::keep(replicas.clone(), settings));
}

pub(crate) fn report(replicas: &Replicas, out: &mut Report) {
    let (mut run_bytes, mut missing, mut backlog, mut file_bytes, mut recent) = (0, 0, 0, 0, 0);
    for replica in enlisted(replicas) {
        let (list, local) = (list_of(&replicas.core, replica.id), &replica.compaction);
        run_bytes += list.bytes();
        missing += local.runs.missing(&list).count() as u64;
        (file_bytes, recent) = (file_bytes + local.index.file_bytes(), recent + local.index.recent_keys());
        let is_on = replicas.core.view.state().topics.get(replica.id.topic).is_some_and(|it| it.settings.compact);
        if is_on && replica.group.is_ready_leader() {
            backlog +=
                replica.group.end_offset().0.saturating_sub(list.end.max(replica.start_offset(&replicas.core)).0);
        }
    }
    let shared = &replicas.compactions;
    out.counter("compaction_passes", "Passes of compaction that this node has finished").add(shared.passes.get());
    out.gauge("compaction_running_passes", "Passes of compaction that are under way")
        .add(shared.is_in_pass.get().into());
    out.counter("compaction_failures", "Passes of compaction that failed, and are tried again")
        .add(shared.failures.get());
    out.counter("compaction_written_bytes", "Bytes of runs that this node's passes have written")
        .add(shared.written_bytes.get());
    out.counter("compaction_removed_events", "Events that this node's passes have removed")
        .add(shared.removed_events.get());
    out.gauge("compaction_run_bytes", "Bytes in the runs of this node's compacted replicas").add(run_bytes);
    out.gauge("compaction_missing_runs", "Runs that this node has yet to copy, or whose copy is damaged").add(missing);
    out.gauge("compaction_backlog_events", "Events that no pass has seen, in the partitions that this node leads")
        .add(backlog);
    out.gauge("key_index_file_bytes", "The size of the key indexes' files").add(file_bytes);
    out.gauge("key_index_memory_bytes", "About the memory of the keys that are not yet in files")
        .add((recent * RECENT_KEY_BYTES) as u64);
    out.counter("key_index_written_bytes", "Bytes written to the key indexes' files, and to sort what a pass keeps")
        .add(shared.index_written_bytes.get());
}
