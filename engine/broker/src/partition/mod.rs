//! The partition replicas that one core owns.

mod append;
mod copy;
mod correlation;
mod dedup;
mod host;
mod leadership;
mod ledger;
mod mending;
mod metrics;
mod producers;
mod queue;
mod read;
mod retention;
mod room;
mod scrub;
mod space;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use weirline_replica::{Group, GroupId, ReplicaId};
use weirline_runtime::Signal;

pub use self::append::Appended;
pub(crate) use self::correlation::{Found, Indexes, Place, report as report_index};
pub use self::dedup::Dedup;
pub(crate) use self::dedup::{IdsAnswer, IdsRequest, WindowLimits, Windows, report as report_dedup, serve_ids};
pub(crate) use self::host::{any_stored, close, start};
pub(crate) use self::leadership::hand_over;
use self::ledger::Ledger;
pub(crate) use self::metrics::report;
pub(crate) use self::read::{Chunk, LogState, RawChunk, StoredBatch};
pub(crate) use self::room::{Room, name_holders};
use crate::Problem;
use crate::shard::Shard;

#[derive(Default)]
pub(crate) struct Partitions {
    held: RefCell<BTreeMap<GroupId, Held>>,
    /// Held while replicas are opened or deleted, so that closing waits for it.
    busy: Cell<bool>,
    idle: Signal,
    /// The groups whose leader or members have changed since they were last looked at.
    changed_groups: RefCell<BTreeSet<GroupId>>,
    changed: Signal,
    /// A partition with a size limit has grown enough to be looked at before its turn.
    grown: Signal,
    /// The data directories that are down to their reserve.
    full_directories: RefCell<BTreeSet<PathBuf>>,
}

struct Held {
    id: ReplicaId,
    directory: PathBuf,
    /// The cause, if it could not be opened.
    replica: Result<Rc<Replica>, String>,
    /// It could not be opened, and trying again will not help.
    is_lost: bool,
}

impl Held {
    fn data_dir(&self) -> Option<&Path> {
        self.directory.ancestors().nth(2)
    }
}

pub(crate) struct Replica {
    id: GroupId,
    group: Group,
    ledger: Rc<Ledger>,
    limits: retention::Watch,
}

impl Partitions {
    /// How many times longer a chore that visits every replica rests, so that idle ones cost little however many there are.
    pub(crate) fn slowdown(&self) -> u32 {
        (1 + self.held.borrow().len() / 200).min(8) as u32
    }

    pub(crate) fn full_directories(&self) -> BTreeSet<PathBuf> {
        self.full_directories.borrow().clone()
    }

    fn is_on_full_disk(&self, group: GroupId) -> bool {
        let is_full = |directory| self.full_directories.borrow().contains(directory);
        self.held.borrow().get(&group).and_then(Held::data_dir).is_some_and(is_full)
    }

    fn open_replicas(&self) -> Vec<Rc<Replica>> {
        self.held.borrow().values().filter_map(|held| held.replica.clone().ok()).collect()
    }

    /// The Raft groups of this core's replicas.
    pub(crate) fn groups(&self) -> Vec<(GroupId, Group)> {
        self.open_replicas().iter().map(|replica| (replica.id, replica.group.clone())).collect()
    }
}

impl Shard {
    /// This core's replica of `group`.
    fn replica(&self, group: GroupId) -> Result<Rc<Replica>, Problem> {
        match self.partitions.held.borrow().get(&group) {
            Some(held) => held.replica.clone().map_err(|cause| self.leaders.fenced(group, &cause)),
            None => Err(self.leaders.not_leader(group)),
        }
    }

    /// This core's replica of `group`, if it leads and knows all that its predecessors committed.
    fn led_replica(&self, group: GroupId) -> Result<Rc<Replica>, Problem> {
        let replica = self.replica(group)?;
        if replica.group.is_ready_leader() {
            return Ok(replica);
        }
        Err(replica
            .group
            .fault()
            .map_or_else(|| self.leaders.not_leader(group), |cause| self.leaders.fenced(group, &cause)))
    }
}
