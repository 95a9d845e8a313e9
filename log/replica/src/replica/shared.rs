//! A replica's life: opening it, sharing it among its tasks, and ending them before its log is closed.

use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::rc::{Rc, Weak};

use futures_channel::{mpsc, oneshot};
use futures_util::StreamExt;
use futures_util::lock::Mutex;
use raft::{Config, Raft, RaftState, eraftpb};
use weirline_store::{Disk, Entry, HardState, Log, Options, ReadError, offline};

use super::{Replica, doubt::Doubt, election::Election, repair::Repair};
use crate::checkpoint::{Checkpoint, Summary};
use crate::error::OpenError;
use crate::group::{GroupSpec, Machine};
use crate::hub::Hub;
use crate::ids::GroupId;
use crate::members::Members;
use crate::signal::Signal;
use crate::storage::Storage;
use crate::{entry, tasks};

/// Messages with entries that a follower may leave unanswered before the leader waits for it.
const MESSAGES_IN_FLIGHT: usize = 64;

#[derive(Default)]
pub(crate) struct Signals {
    pub driver: Signal,
    pub writer: Signal,
    pub upkeep: Signal,
}

impl Signals {
    pub fn raise_all(&self) {
        self.driver.raise();
        self.writer.raise();
        self.upkeep.raise();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Close,
    Destroy,
}

pub(crate) struct Shared {
    pub id: GroupId,
    pub hub: Rc<Hub>,
    pub log: Log,
    pub signals: Rc<Signals>,
    pub compact: bool,
    disk: Rc<dyn Disk>,
    directory: PathBuf,
    replica: RefCell<Replica>,
    /// Each task holds a clone, so the channel ends when the last task does. `None` once the replica is closing.
    task_token: RefCell<Option<mpsc::UnboundedSender<Infallible>>>,
    /// `None` once the log is closed.
    tasks_ended: Mutex<Option<mpsc::UnboundedReceiver<Infallible>>>,
}

impl Shared {
    pub async fn open(hub: Rc<Hub>, spec: GroupSpec, machine: Rc<dyn Machine>) -> Result<Rc<Shared>, OpenError> {
        let founders = spec.bootstrap.clone().map(|voters| Members::new(voters, Vec::new()));
        if !spec.replica.is_valid() || spec.replica.node != hub.address.node {
            return Err(OpenError::Invalid("a replica belongs to its hub's node, and nodes count from 1"));
        }
        if founders.as_ref().is_some_and(|founders| !founders.is_valid()) {
            return Err(OpenError::Invalid("a group needs at least one first voter, and nodes count from 1"));
        }
        let options = Options {
            segment_bytes: spec.segment_bytes,
            reserve_bytes: if spec.compact { 0 } else { hub.settings.reserve_bytes },
            hoped_free_bytes: if spec.compact { hub.settings.reserve_bytes / 64 } else { 0 },
            seed: hub.runtime.random(),
            pool: hub.pool.clone(),
        };
        let (log, recovery) = Log::open(spec.disk.clone(), &spec.directory, options).await?;

        let mut summary = Summary { tip: Default::default(), timestamp_ms: 0, members: Members::default() };
        let mut lost_checkpoint = None;
        match recovery.checkpoint {
            Ok(Some(stored)) => {
                let checkpoint = Checkpoint::decode(stored.state).map_err(OpenError::Checkpoint)?;
                machine.restore(checkpoint.summary.tip.index, checkpoint.machine).map_err(OpenError::Checkpoint)?;
                summary = checkpoint.summary;
            }
            Ok(None) => {}
            Err(damage) => lost_checkpoint = Some(damage.to_string()),
        }
        // While the log still starts at its first entry, a replay stands in for a lost checkpoint.
        let missing = || format!("{} has no checkpoint for the start of its log", spec.directory.display());
        let lost_checkpoint = (summary.tip.index < log.base().index).then(|| lost_checkpoint.unwrap_or_else(missing));

        give_up_missing_entries(&spec, &log, &summary).await?;
        recover_commit_index(&log, summary.tip.index, hub.settings.message_bytes).await?;
        let founders = founders.filter(|_| log.last_index() == 0);
        let (token, tasks_ended) = mpsc::unbounded();
        let signals = Rc::new(Signals::default());
        let shared = Rc::new_cyclic(|shared| {
            let mut replica = Replica::new(&hub, &spec, &log, summary, shared.clone(), signals.clone());
            replica.repair = Repair::new(lost_checkpoint);
            Shared {
                id: spec.id,
                hub,
                log,
                signals,
                compact: spec.compact,
                disk: spec.disk.clone(),
                directory: spec.directory.clone(),
                replica: RefCell::new(replica),
                task_token: RefCell::new(Some(token)),
                tasks_ended: Mutex::new(Some(tasks_ended)),
            }
        });
        shared.with(|replica| {
            if let Some(founders) = founders {
                replica.found(founders, spec.bootstrap.iter().flatten().next() == Some(&spec.replica));
            }
            replica.review_damage();
        });
        shared.spawn(|shared| tasks::drive(shared, machine.clone()));
        shared.spawn(|shared| tasks::write(shared, machine));
        shared.spawn(tasks::keep_up);
        shared.signals.raise_all();
        Ok(shared)
    }

    pub fn replica(&self) -> Ref<'_, Replica> {
        self.replica.borrow()
    }

    /// Every change to the replica goes through here, so that the hub always knows whether it needs ticks.
    pub fn with<R>(&self, change: impl FnOnce(&mut Replica) -> R) -> R {
        let mut replica = self.replica.borrow_mut();
        let result = change(&mut replica);
        replica.enrol_for_ticks();
        result
    }

    /// Runs `job` as a task that closing waits for. After closing has begun it does not run.
    pub fn spawn<F: Future<Output = ()> + 'static>(self: &Rc<Self>, job: impl FnOnce(Rc<Shared>) -> F) {
        let Some(token) = self.task_token.borrow().clone() else { return };
        let job = job(self.clone());
        self.hub.runtime.spawn(async move {
            job.await;
            drop(token);
        });
    }

    /// Runs `job` to its end even if the caller stops waiting, as the store requires of whatever changes files.
    pub async fn finish<F: Future + 'static>(self: &Rc<Self>, job: impl FnOnce(Rc<Shared>) -> F) -> Option<F::Output> {
        let (sender, receiver) = oneshot::channel();
        self.spawn(|shared| {
            let job = job(shared);
            async move { drop(sender.send(job.await)) }
        });
        receiver.await.ok()
    }

    pub async fn end(self: &Rc<Self>, ending: Ending) {
        self.with(Replica::close);
        self.task_token.take();
        let (shared, (sender, receiver)) = (self.clone(), oneshot::channel::<()>());
        self.hub.runtime.spawn(async move {
            shared.end_log(ending).await;
            drop(sender);
        });
        receiver.await.ok();
    }

    async fn end_log(&self, ending: Ending) {
        let mut tasks_ended = self.tasks_ended.lock().await;
        let was_open = tasks_ended.is_some();
        if let Some(mut tasks) = tasks_ended.take() {
            tasks.next().await;
        }
        let outcome = match (ending, was_open) {
            (Ending::Close, false) => Ok(()),
            (Ending::Close, true) => self.log.close().await.map_err(|error| error.to_string()),
            (Ending::Destroy, true) => self.log.destroy().await.map_err(|error| error.to_string()),
            (Ending::Destroy, false) => Log::remove(&*self.disk, &self.directory).await.map_err(|it| it.to_string()),
        };
        if let Err(error) = outcome {
            tracing::warn!(group = %self.id, %error, "the log did not close cleanly");
        }
        if was_open {
            self.hub.forget(self.id);
        }
    }
}

/// A replica does not lead while its log ends before its checkpoint, and waits for a leader to send the rest. A sole
/// voter is left so only by an offline repair, and would wait for ever.
async fn give_up_missing_entries(spec: &GroupSpec, log: &Log, summary: &Summary) -> Result<(), OpenError> {
    let (last, end) = (log.tip(), summary.tip);
    let is_short = last.index < end.index && last.term <= end.term && last.offset <= end.offset;
    if is_short && summary.members.voters == [spec.replica].into() {
        tracing::warn!(
            group = %spec.id, from = %last.offset, to = %end.offset,
            "the log ends before its checkpoint and there is no other voter; the events between count as lost"
        );
        offline::give_up_through(&*spec.disk, log, end).await?;
    }
    Ok(())
}

/// The stored commit index may lag. A leader proposes a change of members only when the one before is committed,
/// so all but the last in the log are. Without this, a replica could campaign among members two changes old, whose
/// majority need not overlap the current one.
async fn recover_commit_index(log: &Log, checkpoint_index: u64, read_bytes: usize) -> Result<(), OpenError> {
    let mut next = log.hard_state().commit.max(checkpoint_index).max(log.base().index) + 1;
    let mut last_change = None;
    while next <= log.last_index() {
        let entries = match log.read(next..log.last_index() + 1, read_bytes).await {
            Ok(entries) => entries,
            Err(ReadError::Damaged(_)) => Vec::new(),
            Err(error) => return Err(OpenError::Read(error.into())),
        };
        for change in entries.iter().filter(|entry| entry.kind == entry::MEMBERS) {
            if let Some(commit) = last_change.replace(change.index) {
                log.set_hard_state(HardState { commit, ..log.hard_state() });
            }
        }
        next = entries.last().map_or(next, |last| last.index) + 1;
    }
    Ok(())
}

impl Replica {
    fn new(
        hub: &Rc<Hub>,
        spec: &GroupSpec,
        log: &Log,
        summary: Summary,
        shared: Weak<Shared>,
        signals: Rc<Signals>,
    ) -> Replica {
        let Summary { tip: machine_tip, timestamp_ms, members } = summary;
        let (base, last) = (log.base(), log.tip());
        let HardState { term, vote, commit } = log.hard_state();
        let checkpointed = if log.term(machine_tip.index) == Some(machine_tip.term) { machine_tip } else { base };
        let commit = commit.clamp(checkpointed.index, last.index);
        let hard_state = eraftpb::HardState { term: term.max(last.term), vote, commit, ..Default::default() };
        let config = Config {
            id: spec.replica.raft_id(),
            election_tick: hub.settings.election_ticks as usize,
            heartbeat_tick: hub.settings.heartbeat_ticks as usize,
            applied: checkpointed.index.max(base.index),
            max_size_per_msg: hub.settings.message_bytes as u64,
            max_inflight_msgs: MESSAGES_IN_FLIGHT,
            check_quorum: true,
            pre_vote: true,
            // The driver tells the followers, once for many acknowledgements and together with new entries.
            skip_bcast_commit: true,
            ..Default::default()
        };
        let initial = RaftState::new(hard_state, members.conf_state());
        let storage = Storage { hub: hub.clone(), group: spec.id, log: log.clone(), initial, staged: Vec::new() };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        Replica {
            group: spec.id,
            id: spec.replica,
            hub: hub.clone(),
            log: log.clone(),
            shared,
            signals,
            raft: Raft::new(&config, storage, &logger).expect("the settings are normalised and the members checked"),
            members,
            members_are_new: false,
            goal: None,
            peers: BTreeMap::new(),
            applied: checkpointed,
            machine_tip,
            newest_ms: log.newest_ms().max(timestamp_ms),
            office: None,
            durability: Default::default(),
            election: Election::new(hub),
            sleep: Default::default(),
            doubt: log.torn_tail().map(|cut| Doubt::new(hub.runtime.random(), &cut)),
            repair: Repair::new(None),
            transfer: Default::default(),
            roll_wanted: false,
            fence: None,
            closed: false,
            noticed: Default::default(),
        }
    }

    /// Starts a new log. Every founder writes the same first entry, so it is committed from the start, and a
    /// replica that begins empty learns the founders from it.
    fn found(&mut self, founders: Members, campaigns: bool) {
        let first = Entry { index: 1, term: 1, kind: entry::MEMBERS, data: founders.encode(), ..Default::default() };
        self.raft.become_follower(self.raft.term.max(1), raft::INVALID_ID);
        self.raft.raft_log.append(&[entry::to_raft(&first)]);
        self.raft.raft_log.commit_to(1);
        self.adopt_members(founders);
        if campaigns {
            self.election.be_eager();
        }
    }
}
