//! One replica of a cursor group: its state, and what it does as the leader.

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_core::{Core, Problem};
use weirline_cursors::{Command, Outcome, State};
use weirline_replica::{Entry, Group, GroupId, Machine, ProposeError};
use weirline_runtime::Signal;

/// How long a proposal that finds the disk full waits for the reserve to be handed over.
const RESERVE_PATIENCE: Duration = Duration::from_millis(1500);
const ROOM_PAUSE: Duration = Duration::from_millis(25);
/// Raft's own entries reach no machine, so no signal tells of them.
const APPLY_POLL: Duration = Duration::from_millis(5);

pub struct Replica {
    pub id: GroupId,
    core: Rc<Core>,
    group: OnceCell<Group>,
    state: RefCell<State>,
    index: Cell<u64>,
    /// By log index, for the proposals that somebody waits for.
    outcomes: RefCell<BTreeMap<u64, Option<Outcome>>>,
    /// The host's, for all its replicas.
    applied: Signal,
}

/// A place for the outcome of the entry at an index.
struct Awaited<'a>(&'a Replica, u64);

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.outcomes.borrow_mut().remove(&self.1);
    }
}

impl Replica {
    pub(crate) fn new(core: Rc<Core>, id: GroupId, applied: Signal) -> Replica {
        let (group, state, index, outcomes) = Default::default();
        Replica { id, core, group, state, index, outcomes, applied }
    }

    /// Gives it the Raft group that it is the machine of, once that has opened.
    pub fn attach(&self, group: Group) {
        self.group.get_or_init(|| group);
    }

    /// Never hold it across an `await`.
    pub fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    /// Of the last command that the state includes.
    pub fn index(&self) -> u64 {
        self.index.get()
    }

    /// Its group, if it leads and knows all that its predecessors committed.
    pub(crate) fn led(&self) -> Result<&Group, Problem> {
        let (leaders, group) = (&self.core.leaders, self.group.get());
        // One that a restore has replaced leads until it closes.
        let is_current = |group: &&Group| {
            group.leader().is_some_and(|me| !self.core.view.state().topics.has_retired(self.id, me.incarnation))
        };
        group.filter(|group| group.is_ready_leader()).filter(is_current).ok_or_else(|| {
            group.and_then(Group::fault).map_or_else(|| leaders.not_leader(self.id), |it| leaders.fenced(self.id, &it))
        })
    }

    pub(crate) async fn commit(&self, command: &Command) -> Result<Outcome, Problem> {
        let (runtime, entry) = (&self.core.runtime, command.encode());
        let deadline = runtime.now() + RESERVE_PATIENCE;
        let (group, proposal) = loop {
            let group = self.led()?;
            match group.propose(entry.clone(), 0) {
                Err(ProposeError::DiskFull) if runtime.now() < deadline => runtime.sleep(ROOM_PAUSE).await,
                other => break (group, other.map_err(|error| self.core.leaders.refusal(self.id, error))?),
            }
        };
        let awaited = Awaited(self, proposal.index);
        self.outcomes.borrow_mut().insert(awaited.1, None);
        let committed = group.committed(proposal.index, proposal.term).await;
        let outcome = self.outcomes.borrow_mut().remove(&awaited.1).flatten().filter(|_| committed.is_ok());
        outcome.ok_or_else(|| self.core.leaders.deposed(self.id))
    }

    /// Ends once the state has every command that was answered before the call.
    pub(crate) async fn confirm(&self) -> Result<(), Problem> {
        let group = self.led()?;
        let index = group.read_index().await.map_err(|_| self.core.leaders.not_leader(self.id))?;
        while group.applied_index() < index {
            self.led()?;
            self.core.runtime.timeout(APPLY_POLL, self.applied.listen()).await;
        }
        Ok(())
    }
}

impl Machine for Replica {
    fn apply(&self, entry: &Entry) -> Result<(), String> {
        let command = Command::decode(&entry.data).map_err(|error| error.to_string())?;
        let outcome = self.state.borrow_mut().apply(command);
        if let Some(place) = self.outcomes.borrow_mut().get_mut(&entry.index) {
            *place = Some(outcome);
        }
        self.index.set(entry.index);
        self.applied.notify();
        Ok(())
    }

    fn checkpoint(&self) -> Bytes {
        self.state().encode()
    }

    fn restore(&self, index: u64, bytes: Bytes) -> Result<(), String> {
        let state = if bytes.is_empty() { Ok(State::default()) } else { State::decode(&bytes) };
        self.state.replace(state.map_err(|error| error.to_string())?);
        self.index.set(index);
        self.applied.notify();
        Ok(())
    }

    fn changed(&self) {}
}
