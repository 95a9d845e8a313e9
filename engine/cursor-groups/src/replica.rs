//! One replica of a cursor group: its state, and what it does as the leader.

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::rc::Rc;

use bytes::Bytes;
use weirline_core::{Core, Problem, Proposals};
use weirline_cursors::{Command, Outcome, State};
use weirline_replica::{Entry, Group, GroupId, Machine};
use weirline_runtime::Signal;

pub struct Replica {
    pub id: GroupId,
    core: Rc<Core>,
    group: OnceCell<Group>,
    state: RefCell<State>,
    index: Cell<u64>,
    proposals: Proposals<Outcome>,
    /// The host's, for all its replicas.
    applied: Signal,
}

impl Replica {
    pub(crate) fn new(core: Rc<Core>, id: GroupId, applied: Signal) -> Replica {
        let ((group, state, index), proposals) = (Default::default(), Proposals::new(id, &core.runtime, &core.leaders));
        Replica { id, core, group, state, index, proposals, applied }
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
        self.proposals.commit(|| self.led(), command.encode()).await.map(|(_, outcome)| outcome)
    }

    /// Ends once the state has every command that was answered before the call.
    pub(crate) async fn confirm(&self) -> Result<(), Problem> {
        self.proposals.confirm_state(|| self.led(), &self.applied).await
    }
}

impl Machine for Replica {
    fn apply(&self, entry: &Entry) -> Result<(), String> {
        let command = Command::decode(&entry.data).map_err(|error| error.to_string())?;
        let outcome = self.state.borrow_mut().apply(command);
        self.proposals.applied(entry.index, outcome);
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
