//! The node's replica of the control log, on the first core, and what it does as the leader.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_control::audit::{IdleSubscribers, Removal};
use weirline_control::{Entry, Outcome};
use weirline_replica::{Group, GroupId, GroupManager, GroupSpec, Machine, OpenError, ReplicaId};
use weirline_runtime::{Runtime, Signal};
use weirline_store::Disk;

use super::damage;
use crate::{Leaders, Peers, Presence, Problem, Proposals, Request, Settings, StartError, View};

const SEGMENT_BYTES: u64 = 8 << 20;
const NAMES_PER_LINE: usize = 100;

/// To the leader: commit this encoded command. The answer has its index.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Propose(pub(super) Bytes);

impl Request for Propose {
    const NAME: &'static str = "control.propose";
    type Response = (u64, Outcome);
}

/// To the leader: how far must a core apply to have seen all that has been answered?
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct LatestIndex;

impl Request for LatestIndex {
    const NAME: &'static str = "control.latest_index";
    type Response = u64;
}

/// Every core has one, but only the first core opens it.
pub struct ControlLog {
    settings: Rc<Settings>,
    disk: Rc<dyn Disk>,
    group_manager: Rc<GroupManager>,
    view: Rc<View>,
    presence: Rc<Presence>,
    leaders: Rc<Leaders>,
    group: OnceCell<Group>,
    proposals: Proposals<Outcome>,
    /// The group's leader, term or members changed.
    pub changed: Signal,
}

fn log_removal(Removal { tenant, subscription, subscribers }: Removal) {
    for names in subscribers.chunks(NAMES_PER_LINE).map(|names| names.join(", ")) {
        tracing::warn!("removed idle subscribers of {subscription} in tenant {tenant} (subscriber_idle_ms): {names}");
    }
}

struct ControlMachine(Weak<ControlLog>);

impl Machine for ControlMachine {
    fn apply(&self, entry: &weirline_store::Entry) -> Result<(), String> {
        let Some(log) = self.0.upgrade() else { return Ok(()) };
        let (index, entry) = (entry.index, Entry::decode(&entry.data).map_err(|error| error.to_string())?);
        if index <= log.view.state().applied_index {
            return Ok(());
        }
        // What a node replays at its start is no news.
        let idle = log.presence.has_started().then(|| IdleSubscribers::before(&entry.command, &log.view.state()));
        let outcome = log.view.apply_on_all_cores(index, entry);
        idle.flatten().into_iter().flat_map(|idle| idle.removed_from(&log.view.state())).for_each(log_removal);
        log.proposals.applied(index, outcome);
        Ok(())
    }

    fn checkpoint(&self) -> Bytes {
        self.0.upgrade().expect("a replica runs only while its core does").view.state().encode()
    }

    fn restore(&self, _index: u64, bytes: Bytes) -> Result<(), String> {
        let Some(log) = self.0.upgrade().filter(|_| !bytes.is_empty()) else { return Ok(()) };
        log.view.restore_on_all_cores(bytes)
    }

    fn changed(&self) {
        if let Some(log) = self.0.upgrade() {
            log.announce_leader();
        }
    }
}

impl ControlLog {
    pub(crate) fn new(
        settings: &Rc<Settings>,
        runtime: &Rc<dyn Runtime>,
        disk: &Rc<dyn Disk>,
        view: &Rc<View>,
        presence: &Rc<Presence>,
        peers: &Peers,
        leaders: &Rc<Leaders>,
    ) -> Rc<ControlLog> {
        let log = Rc::new(ControlLog {
            settings: settings.clone(),

            disk: disk.clone(),
            group_manager: peers.group_manager().clone(),
            view: view.clone(),
            presence: presence.clone(),
            leaders: leaders.clone(),
            group: OnceCell::new(),
            proposals: Proposals::new(GroupId::METADATA, runtime, leaders),
            changed: Signal::default(),
        });
        peers.handle(&log, |log, Propose(command)| async move { log.commit(command).await });
        peers.handle(&log, |log, LatestIndex| async move { log.latest_index().await });
        log
    }

    pub fn group(&self) -> Option<&Group> {
        self.group.get()
    }

    pub fn directory(&self) -> PathBuf {
        self.settings.data_dirs[0].join("metadata")
    }

    /// Whether the log that this node once made is missing or will not open, so that it must join again for a copy.
    pub async fn must_be_copied(&self) -> Result<bool, StartError> {
        damage::must_be_copied(&self.settings, &*self.disk, &self.directory()).await
    }

    /// Ends when the replica has a fault that no peer can repair.
    pub async fn failure(&self, group: &Group) -> StartError {
        StartError::storage(&self.directory(), damage::lasting_fault(&self.settings, group, &self.changed).await)
    }

    /// Opens the replica. A founder starts the group as its only voter.
    pub async fn open(self: &Rc<Self>, replica: ReplicaId, founder: bool) -> Result<(), OpenError> {
        let spec = GroupSpec {
            id: GroupId::METADATA,
            replica,
            disk: self.disk.clone(),
            directory: self.directory(),
            segment_bytes: SEGMENT_BYTES.min(self.settings.segment_bytes),
            // It changes seldom, and so shares no other log's fate.
            journal: None,
            bootstrap: founder.then(|| vec![replica]),
            compact: true,
        };
        let group = self.group_manager.open(spec, Rc::new(ControlMachine(Rc::downgrade(self)))).await?;
        assert!(self.group.set(group).is_ok(), "the control log is opened once");
        self.announce_leader();
        Ok(())
    }

    fn announce_leader(&self) {
        let Some(group) = self.group() else { return };
        if let Some(leader) = group.leader() {
            self.leaders.announce(vec![(GroupId::METADATA, leader.node, group.term())]);
        }
        self.changed.notify();
    }

    /// The control group, if this core leads it.
    pub fn led(&self) -> Result<&Group, Problem> {
        let group = self.group().filter(|group| group.is_ready_leader());
        group.ok_or_else(|| self.leaders.not_leader(GroupId::METADATA))
    }

    async fn commit(&self, command: Bytes) -> Result<(u64, Outcome), Problem> {
        self.led()?;
        // An entry that cannot be applied would stop every replica.
        Entry::decode(&command).map_err(|error| Problem::invalid(error.to_string()))?;
        self.proposals.commit(|| self.led(), command).await
    }

    /// Ends once a majority has said that this core still leads. It waits for no entry to be applied.
    pub async fn confirm_leadership(&self) -> Result<(), Problem> {
        self.proposals.confirm_leadership(self.led()?).await.map(drop)
    }

    /// The index of the last command, once a majority has confirmed that this core still leads.
    async fn latest_index(&self) -> Result<u64, Problem> {
        self.proposals.confirm_state(|| self.led(), &self.view.applied).await?;
        Ok(self.view.state().applied_index)
    }
}
