//! The node's replica of the metadata log, on core 0, and what it does as the leader.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use weirline_control::audit::{IdleSubscribers, Removal};
use weirline_control::{Entry, Outcome, State};
use weirline_replica::{Group, GroupId, GroupSpec, Machine, OpenError, ProposeError, ReplicaId};

use crate::Problem;
use crate::shard::Shard;
use crate::signal::Signal;

const SEGMENT_BYTES: u64 = 8 << 20;
/// How long a proposal that finds the disk full waits for the reserve to be handed over.
const RESERVE_PATIENCE: Duration = Duration::from_millis(1500);
const ROOM_PAUSE: Duration = Duration::from_millis(25);
const NAMES_PER_LINE: usize = 100;

#[derive(Default)]
pub(crate) struct Host {
    group: OnceCell<Group>,
    /// By log index, for the proposals that somebody waits for.
    outcomes: RefCell<BTreeMap<u64, Option<Outcome>>>,
    /// The group's leader, term or members changed.
    pub(crate) changed: Signal,
}

impl Host {
    pub(crate) fn group(&self) -> Option<&Group> {
        self.group.get()
    }
}

/// A place for the outcome of the entry at an index.
struct Awaited<'a>(&'a Host, u64);

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.outcomes.borrow_mut().remove(&self.1);
    }
}

fn log_removal(Removal { tenant, subscription, subscribers }: Removal) {
    for names in subscribers.chunks(NAMES_PER_LINE).map(|names| names.join(", ")) {
        tracing::warn!("removed idle subscribers of {subscription} in tenant {tenant} (subscriber_idle_ms): {names}");
    }
}

struct MetadataMachine(Weak<Shard>);

impl Machine for MetadataMachine {
    fn apply(&self, entry: &weirline_store::Entry) -> Result<(), String> {
        let Some(shard) = self.0.upgrade() else { return Ok(()) };
        let (index, entry) = (entry.index, Entry::decode(&entry.data).map_err(|error| error.to_string())?);
        if index <= shard.state().applied_index {
            return Ok(());
        }
        for core in shard.cores().skip(1) {
            let entry = entry.clone();
            shard.send_job(core, move |shard| drop(shard.apply_entry(index, entry)));
        }
        // What a node replays at its start is no news.
        let idle = shard.presence.has_started().then(|| IdleSubscribers::before(&entry.command, &shard.state()));
        let outcome = shard.apply_entry(index, entry);
        idle.flatten().into_iter().flat_map(|idle| idle.removed_from(&shard.state())).for_each(log_removal);
        if let Some(place) = shard.metadata.host.outcomes.borrow_mut().get_mut(&index) {
            *place = Some(outcome);
        }
        Ok(())
    }

    fn checkpoint(&self) -> Bytes {
        self.0.upgrade().expect("a replica runs only while its shard does").state().encode()
    }

    fn restore(&self, _index: u64, bytes: Bytes) -> Result<(), String> {
        let Some(shard) = self.0.upgrade().filter(|_| !bytes.is_empty()) else { return Ok(()) };
        let state = State::decode(&bytes).map_err(|error| error.to_string())?;
        for core in shard.cores().skip(1) {
            let bytes = bytes.clone();
            shard.send_job(core, move |shard| shard.restore_state(State::decode(&bytes).expect("core 0 decoded it")));
        }
        shard.restore_state(state);
        Ok(())
    }

    fn changed(&self) {
        if let Some(shard) = self.0.upgrade() {
            shard.announce_metadata_leader();
        }
    }
}

impl Shard {
    pub(crate) fn metadata_directory(&self) -> PathBuf {
        self.settings.data_dirs[0].join("metadata")
    }

    /// Opens the replica. A founder starts the group as its only voter.
    pub(crate) async fn open_metadata(self: &Rc<Self>, replica: ReplicaId, founder: bool) -> Result<(), OpenError> {
        let spec = GroupSpec {
            id: GroupId::METADATA,
            replica,
            disk: self.disk.clone(),
            directory: self.metadata_directory(),
            segment_bytes: SEGMENT_BYTES.min(self.settings.storage.segment_bytes),
            bootstrap: founder.then(|| vec![replica]),
            compact: true,
        };
        let group = self.hub.open(spec, Rc::new(MetadataMachine(Rc::downgrade(self)))).await?;
        assert!(self.metadata.host.group.set(group).is_ok(), "the metadata log is opened once");
        self.announce_metadata_leader();
        Ok(())
    }

    fn announce_metadata_leader(self: &Rc<Self>) {
        let Some(group) = self.metadata.host.group() else { return };
        if let Some(leader) = group.leader() {
            let term = group.term();
            self.tell_all_cores(move |shard| shard.leaders.learn(GroupId::METADATA, leader.node, term));
        }
        self.metadata.host.changed.notify();
    }

    /// The metadata group, if this core leads it.
    pub(crate) fn led_metadata(&self) -> Result<&Group, Problem> {
        let group = self.metadata.host.group().filter(|group| group.is_ready_leader());
        group.ok_or_else(|| self.not_leader(GroupId::METADATA))
    }

    pub(crate) async fn serve_proposal(&self, command: Bytes) -> Result<(u64, Outcome), Problem> {
        self.led_metadata()?;
        // An entry that cannot be applied would stop every replica.
        Entry::decode(&command).map_err(|error| Problem::invalid(error.to_string()))?;
        let deadline = self.runtime.now() + RESERVE_PATIENCE;
        let (group, proposal) = loop {
            let group = self.led_metadata()?;
            match group.propose(command.clone(), 0) {
                Err(ProposeError::DiskFull) if self.runtime.now() < deadline => self.runtime.sleep(ROOM_PAUSE).await,
                other => break (group, other.map_err(|error| self.refusal(GroupId::METADATA, error))?),
            }
        };
        let awaited = Awaited(&self.metadata.host, proposal.index);
        awaited.0.outcomes.borrow_mut().insert(proposal.index, None);
        let committed = group.committed(proposal.index, proposal.term).await;
        let outcome = awaited.0.outcomes.borrow_mut().remove(&proposal.index).flatten().filter(|_| committed.is_ok());
        Ok((proposal.index, outcome.ok_or_else(|| self.deposed(GroupId::METADATA))?))
    }

    /// The index of the last command, once a majority has confirmed that this core still leads.
    pub(crate) async fn serve_latest_index(&self) -> Result<u64, Problem> {
        let group = self.led_metadata()?;
        let index = group.read_index().await.map_err(|_| self.not_leader(GroupId::METADATA))?;
        while group.applied_index() < index {
            self.led_metadata()?;
            // Raft's own entries reach no machine, so no signal tells of them.
            self.runtime.timeout(Duration::from_millis(5), self.metadata.applied.listen()).await;
        }
        Ok(self.state().applied_index)
    }
}
