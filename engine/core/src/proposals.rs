//! What the leader of a group of commands does: it commits one and hands back its outcome, and confirms reads.
//!
//! The control log and the cursor groups share it. Each passes `led`, which gives its group while this core leads it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_replica::{Group, GroupId, ProposeError};
use weirline_runtime::{Runtime, Signal};

use crate::{Leaders, Problem};

/// How long a proposal that finds the disk full waits for the reserve to be handed over.
const RESERVE_PATIENCE: Duration = Duration::from_millis(1500);
const ROOM_PAUSE: Duration = Duration::from_millis(25);
/// Raft's own entries reach no machine, so no signal tells of them.
const APPLY_POLL: Duration = Duration::from_millis(5);

pub struct Proposals<Outcome> {
    id: GroupId,
    runtime: Rc<dyn Runtime>,
    leaders: Rc<Leaders>,
    /// By log index, for the proposals that somebody waits for.
    outcomes: RefCell<BTreeMap<u64, Option<Outcome>>>,
}

/// A place for the outcome of the entry at an index.
struct Awaited<'a, Outcome>(&'a Proposals<Outcome>, u64);

impl<Outcome> Drop for Awaited<'_, Outcome> {
    fn drop(&mut self) {
        self.0.outcomes.borrow_mut().remove(&self.1);
    }
}

impl<Outcome> Proposals<Outcome> {
    pub fn new(id: GroupId, runtime: &Rc<dyn Runtime>, leaders: &Rc<Leaders>) -> Proposals<Outcome> {
        Proposals { id, runtime: runtime.clone(), leaders: leaders.clone(), outcomes: RefCell::default() }
    }

    /// The group's machine calls it for each command.
    pub fn applied(&self, index: u64, outcome: Outcome) {
        if let Some(place) = self.outcomes.borrow_mut().get_mut(&index) {
            *place = Some(outcome);
        }
    }

    /// Gives the command's index and outcome, once it is applied here.
    pub async fn commit<'a>(
        &self,
        led: impl Fn() -> Result<&'a Group, Problem>,
        command: Bytes,
    ) -> Result<(u64, Outcome), Problem> {
        let deadline = self.runtime.now() + RESERVE_PATIENCE;
        let (group, proposal) = loop {
            let group = led()?;
            match group.propose(command.clone(), 0) {
                Err(ProposeError::DiskFull) if self.runtime.now() < deadline => self.runtime.sleep(ROOM_PAUSE).await,
                other => break (group, other.map_err(|error| self.leaders.refusal(self.id, error))?),
            }
        };
        let awaited = Awaited(self, proposal.index);
        self.outcomes.borrow_mut().insert(awaited.1, None);
        let committed = group.committed(proposal.index, proposal.term).await;
        let outcome = self.outcomes.borrow_mut().remove(&awaited.1).flatten().filter(|_| committed.is_ok());
        Ok((proposal.index, outcome.ok_or_else(|| self.leaders.deposed(self.id))?))
    }

    /// The commit index, once a majority has said that this core still leads. It needs only the consensus queue.
    pub async fn confirm_leadership(&self, group: &Group) -> Result<u64, Problem> {
        group.read_index().await.map_err(|_| self.leaders.not_leader(self.id))
    }

    /// Ends once the machine has every command that was committed before the call. It raises `applied` at each.
    pub async fn confirm_state<'a>(
        &self,
        led: impl Fn() -> Result<&'a Group, Problem>,
        applied: &Signal,
    ) -> Result<(), Problem> {
        let group = led()?;
        let index = self.confirm_leadership(group).await?;
        while group.applied_index() < index {
            led()?;
            self.runtime.timeout(APPLY_POLL, applied.listen()).await;
        }
        Ok(())
    }
}
