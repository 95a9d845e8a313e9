//! The replicas that this core holds, open or not.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use weirline_control::TopicKind;
use weirline_core::{Code, Core, Problem};
use weirline_record::Offset;
use weirline_replica::{Group, GroupId, ProposeError, ReadError, ReplicaId};
use weirline_runtime::Signal;

use crate::machine::PartitionMachine;
use crate::needs::KnownNeeds;
use crate::tiering::{self, Archive};
use crate::{Room, letter_retention, retention, room};

pub struct Replicas {
    pub(crate) core: Rc<Core>,
    pub(crate) archive: Rc<Archive>,
    pub(crate) compactions: crate::compaction::Compactions,
    pub(crate) held: RefCell<BTreeMap<GroupId, Held>>,
    /// The groups whose leader or members have changed since they were last looked at.
    pub(crate) changed_groups: RefCell<BTreeSet<GroupId>>,
    pub(crate) changed: Signal,
    /// A partition with a size limit has grown enough to be looked at before its turn.
    pub(crate) grown: Signal,
    /// The data directories that are down to their reserve.
    pub(crate) full_directories: RefCell<BTreeSet<PathBuf>>,
}

pub(crate) struct Held {
    pub(crate) id: ReplicaId,
    pub(crate) directory: PathBuf,
    /// The cause, if it could not be opened.
    pub(crate) replica: Result<Rc<Replica>, String>,
    /// It could not be opened, and trying again will not help.
    pub(crate) is_lost: bool,
}

impl Held {
    pub(crate) fn data_dir(&self) -> Option<&Path> {
        self.directory.ancestors().nth(2)
    }
}

/// An open replica.
pub(crate) struct Replica {
    pub(crate) id: GroupId,
    pub(crate) member: ReplicaId,
    pub(crate) group: Group,
    pub(crate) machine: Rc<PartitionMachine>,
    pub(crate) limits: retention::Watch,
    pub(crate) letters: letter_retention::Watch,
    pub(crate) needs: KnownNeeds,
    pub(crate) tiering: tiering::Watch,
    pub(crate) compaction: crate::compaction::Local,
}

impl Replica {
    /// The first offset that retention has not passed. Below the start of a log of events there may be runs.
    pub(crate) fn start_offset(&self, core: &Core) -> Offset {
        let state = core.view.state();
        let floor = state.topics.partition(self.id).map(|partition| partition.floor).unwrap_or_default();
        match state.topics.get(self.id.topic).is_some_and(|topic| topic.kind == TopicKind::Events) {
            true => floor,
            false => floor.max(self.group.start_offset()),
        }
    }

    pub(crate) fn unreadable(&self, core: &Core, error: &ReadError) -> Problem {
        let name = core.leaders.name_of(self.id);
        Problem::new(Code::Fenced, format!("{name} cannot be read on node {}: {error}", core.address.node))
    }

    /// The answer for an entry that is in the leader's log, and whose fate the leader cannot wait for.
    pub(crate) fn unconfirmed(&self, core: &Core) -> Problem {
        if self.group.is_ready_leader() && self.group.status().disk_full {
            return core.leaders.refusal(self.id, ProposeError::DiskFull).with_unknown_outcome();
        }
        core.leaders.deposed(self.id)
    }

    /// Events stored after this time are in the topic's window. None is, if it has no window.
    pub(crate) fn dedup_since_ms(&self, core: &Core) -> u64 {
        match core.view.state().topics.get(self.id.topic).map_or(0, |topic| topic.settings.dedup_window_ms) {
            0 => u64::MAX,
            window_ms => core.runtime.wall_ms().saturating_sub(window_ms),
        }
    }

    pub(crate) fn dedup_hole(&self, core: &Core) -> Option<Range<u64>> {
        self.machine.window.hole(self.dedup_since_ms(core))
    }

    pub(crate) async fn close(&self) {
        self.machine.grew.notify();
        self.machine.window.close();
        self.group.close().await;
    }
}

impl Replicas {
    pub(crate) fn new(core: &Rc<Core>, archive: Rc<Archive>) -> Rc<Replicas> {
        let (compactions, held, changed_groups, changed, grown, full_directories) = Default::default();
        Rc::new(Replicas {
            core: core.clone(),
            archive,
            compactions,
            held,
            changed_groups,
            changed,
            grown,
            full_directories,
        })
    }

    /// How many times longer a chore that visits every replica rests, so that idle ones cost little however many there are.
    pub fn slowdown(&self) -> u32 {
        (1 + self.held.borrow().len() / 200).min(8) as u32
    }

    /// The slowdown of a chore that must keep its pace while any replica is new or moving.
    pub fn slowdown_if_settled(&self) -> u32 {
        if self.core.view.state().topics.are_settled() { self.slowdown() } else { 1 }
    }

    /// Whether this node has been given an object store.
    pub fn has_archive(&self) -> bool {
        self.archive.has_store()
    }

    pub fn full_directories(&self) -> BTreeSet<PathBuf> {
        self.full_directories.borrow().clone()
    }

    /// Whether a group that this core leads has room for a publish.
    pub fn room(&self, group: &Group) -> Room {
        let is_full = |directory| self.full_directories.borrow().contains(directory);
        let is_on_full_disk = self.held.borrow().get(&group.id()).and_then(Held::data_dir).is_some_and(is_full);
        match self.get(group.id()).ok().and_then(|replica| room::held_by(&self.core.view.state(), &replica)) {
            Some(holders) => Room::HeldBy(holders),
            None if group.is_disk_full() || is_on_full_disk => Room::DiskFull,
            None => Room::Enough,
        }
    }

    /// The offsets that each partition keeps, of those that this core leads.
    pub fn led_ranges(&self) -> Vec<(GroupId, Range<Offset>)> {
        let led = self.all_open().into_iter().filter(|replica| replica.group.is_ready_leader());
        led.map(|replica| (replica.id, replica.start_offset(&self.core)..replica.group.end_offset())).collect()
    }

    /// The Raft groups of this core's replicas.
    pub fn groups(&self) -> Vec<(GroupId, Group)> {
        self.all_open().iter().map(|replica| (replica.id, replica.group.clone())).collect()
    }

    pub(crate) fn all_open(&self) -> Vec<Rc<Replica>> {
        self.held.borrow().values().filter_map(|held| held.replica.clone().ok()).collect()
    }

    /// This core's replica of `group`.
    pub(crate) fn get(&self, group: GroupId) -> Result<Rc<Replica>, Problem> {
        match self.held.borrow().get(&group) {
            Some(held) => held.replica.clone().map_err(|cause| self.core.leaders.fenced(group, &cause)),
            None => Err(self.core.leaders.not_leader(group)),
        }
    }

    /// This core's replica of `group`, if it leads and knows all that its predecessors committed.
    pub(crate) fn led(&self, group: GroupId) -> Result<Rc<Replica>, Problem> {
        let (replica, leaders) = (self.get(group)?, &self.core.leaders);
        if replica.group.is_ready_leader() {
            return Ok(replica);
        }
        Err(replica.group.fault().map_or_else(|| leaders.not_leader(group), |cause| leaders.fenced(group, &cause)))
    }

    /// As [`Replicas::led`], unless it is one that a restore has replaced and that is about to close.
    pub(crate) fn led_and_current(&self, group: GroupId) -> Result<Rc<Replica>, Problem> {
        let replica = self.led(group)?;
        let has_retired = |me: ReplicaId| self.core.view.state().topics.has_retired(group, me.incarnation);
        if replica.group.leader().is_none_or(has_retired) {
            Err(self.core.leaders.not_leader(group))
        } else {
            Ok(replica)
        }
    }

    pub(crate) fn note_change(&self, group: GroupId) {
        self.changed_groups.borrow_mut().insert(group);
        self.changed.notify();
    }
}
