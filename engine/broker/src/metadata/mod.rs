//! This core's copy of the metadata, and how it is changed.
//!
//! Core 0 hosts the node's replica of the log and passes each committed entry on to the other cores, so that every core
//! reads its own copy without a lock. A copy may lag, but it never goes back.

mod damage;
mod host;
mod reserve;

use std::cell::{Ref, RefCell};
use std::rc::Rc;

use weirline_control::{Command, Entry, Outcome, Refusal, State};
use weirline_replica::GroupId;

pub(crate) use self::host::Host;
use crate::Problem;
use crate::rpc::{Request, Response, Retry, unexpected};
use crate::shard::Shard;
use crate::signal::Signal;

#[derive(Default)]
pub(crate) struct Metadata {
    state: RefCell<State>,
    /// After each applied command or snapshot.
    pub(crate) applied: Signal,
    /// Used on core 0 alone.
    pub(crate) host: Host,
}

impl Shard {
    /// Never hold this across an `await`.
    pub(crate) fn state(&self) -> Ref<'_, State> {
        self.metadata.state.borrow()
    }

    /// Commits `command`, and returns once this core has applied it. A refusal is an error. After an error with an
    /// unknown outcome the command may still commit, once, at any later time.
    pub(crate) async fn propose(self: &Rc<Self>, command: impl Into<Entry>) -> Result<Outcome, Problem> {
        self.propose_with(command, Retry::IfRefused).await
    }

    /// As [`Shard::propose`], for a caller that tells one refusal from another. No other gives a refusal as an outcome.
    pub(crate) async fn propose_for_outcome(self: &Rc<Self>, command: impl Into<Entry>) -> Result<Outcome, Problem> {
        self.commit_entry(command.into(), Retry::IfRefused).await.map(|(outcome, _)| outcome)
    }

    /// With [`Retry::Always`] the command rides out a change of leader, and may commit more than once.
    pub(crate) async fn propose_with(
        self: &Rc<Self>,
        command: impl Into<Entry>,
        retry: Retry,
    ) -> Result<Outcome, Problem> {
        self.propose_noting_repeat(command, retry).await.map(|(outcome, _)| outcome)
    }

    /// Also tells whether the command may have committed before, with an outcome that nobody heard.
    pub(crate) async fn propose_noting_repeat(
        self: &Rc<Self>,
        command: impl Into<Entry>,
        retry: Retry,
    ) -> Result<(Outcome, bool), Problem> {
        match self.commit_entry(command.into(), retry).await? {
            (Outcome::Refused(refusal), false) => Err(refusal.into()),
            (Outcome::Refused(refusal), true) => Err(Problem::from(refusal).with_unknown_outcome()),
            answer => Ok(answer),
        }
    }

    async fn commit_entry(self: &Rc<Self>, entry: Entry, retry: Retry) -> Result<(Outcome, bool), Problem> {
        let (request, limit) = (Request::Propose(entry.encode()), self.settings.timing.request_timeout());
        let (response, is_repeat) = self.follow_leader(GroupId::METADATA, request, retry, limit).await?;
        let Response::Proposed { index, outcome } = response else { return unexpected() };
        if let Outcome::Refused(Refusal::Quota(exceeded)) = outcome {
            return Err(self.exceeded(exceeded));
        }
        if !matches!(outcome, Outcome::Refused(_)) {
            self.applied(index).await.map_err(Problem::with_unknown_outcome)?;
            if !entry.records.is_empty() {
                self.await_audit_trail().await;
            }
        }
        Ok((outcome, is_repeat))
    }

    /// Returns once this core has applied every command that was answered, on any node, before the call.
    pub(crate) async fn catch_up(self: &Rc<Self>) -> Result<(), Problem> {
        match self.call_leader(GroupId::METADATA, Request::LatestIndex, Retry::Always).await {
            Ok(Response::Index(index)) => self.applied(index).await,
            Ok(_) => unexpected(),
            // Nothing was asked to change, so the caller's own outcome is not in doubt.
            Err(problem) => Err(Problem::new(problem.code, problem.detail)),
        }
    }

    async fn applied(&self, index: u64) -> Result<(), Problem> {
        let reached = self.metadata.applied.until(|| self.state().applied_index >= index);
        let reached = self.runtime.timeout(self.settings.timing.request_timeout(), reached).await;
        reached.ok_or_else(|| Problem::unavailable("this node is behind the metadata log"))
    }

    fn apply_entry(self: &Rc<Self>, index: u64, entry: Entry) -> Outcome {
        let command = &entry.command;
        let placement = command.changes_placement();
        let leaders = placement || matches!(command, Command::Leaders(_));
        let sessions =
            matches!(command, Command::Register { .. } | Command::EndSession { .. } | Command::Forget { .. });
        let outcome = self.metadata.state.borrow_mut().apply_entry(index, entry);
        self.announce(placement, leaders, sessions);
        outcome
    }

    fn restore_state(self: &Rc<Self>, state: State) {
        if state.applied_index > self.state().applied_index {
            *self.metadata.state.borrow_mut() = state;
            self.announce(true, true, true);
        }
    }

    fn announce(&self, placement: bool, leaders: bool, sessions: bool) {
        if sessions {
            self.prefer_recorded_addresses();
        }
        let signals = [
            (placement, &self.partitions.assigned),
            (leaders, &self.leaders.changed),
            (sessions, &self.presence.changed),
        ];
        signals.into_iter().filter(|(changed, _)| *changed).for_each(|(_, signal)| signal.notify());
        self.notice_tenants();
        self.metadata.applied.notify();
    }
}
