//! One term of this core as a cursor group's leader, for a part that works only where the state is.

use std::cell::Ref;
use std::rc::Rc;

use weirline_core::Problem;
use weirline_cursors::{Command, Outcome, State};
use weirline_replica::GroupId;

use crate::{Host, Replica};

#[derive(Clone)]
pub struct Leadership {
    replica: Rc<Replica>,
    term: u64,
}

impl Leadership {
    /// `None` unless this core leads `group` and knows all that its predecessors committed.
    pub fn of(host: &Host, group: GroupId) -> Option<Leadership> {
        host.replicas.get(group).ok().and_then(Leadership::at)
    }

    pub fn all(host: &Host) -> Vec<Leadership> {
        host.replicas().into_iter().filter_map(Leadership::at).collect()
    }

    fn at(replica: Rc<Replica>) -> Option<Leadership> {
        let term = replica.led().ok()?.term();
        Some(Leadership { replica, term })
    }

    pub fn group(&self) -> GroupId {
        self.replica.id
    }

    /// For a moment it may still say so of a term that the other replicas have left.
    pub fn lasts(&self) -> bool {
        self.replica.led().is_ok_and(|group| group.term() == self.term)
    }

    /// Never hold it across an `await`.
    pub fn state(&self) -> Ref<'_, State> {
        self.replica.state()
    }

    /// It is proposed once, and perhaps in a later term of this core.
    pub async fn commit(&self, command: &Command) -> Result<Outcome, Problem> {
        self.replica.commit(command).await
    }
}
