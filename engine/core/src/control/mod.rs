//! How the control state is changed: a command goes to the leader of the control log, and comes back as an entry.

mod damage;
mod log;
mod reserve;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::{Entry, Exceeded, Outcome, Refusal};
use weirline_replica::GroupId;
use weirline_runtime::Runtime;

pub use self::log::ControlLog;
use self::log::{LatestIndex, Propose};
pub use self::reserve::keep_reserve;
use crate::{Leaders, Presence, Problem, Retry, Settings, View};

/// How long the answer to a change waits for its audit record to be in the topic. The record is still written after that.
const RECORD_LIMIT: Duration = Duration::from_secs(2);
const LOOK_LIMIT: Duration = Duration::from_secs(1);

type QuotaHook = Box<dyn Fn(Exceeded)>;

pub struct Control {
    settings: Rc<Settings>,
    runtime: Rc<dyn Runtime>,
    view: Rc<View>,
    presence: Rc<Presence>,
    leaders: Rc<Leaders>,
    quota_hooks: RefCell<Vec<QuotaHook>>,
}

impl Control {
    pub(crate) fn new(
        settings: &Rc<Settings>,
        runtime: &Rc<dyn Runtime>,
        view: &Rc<View>,
        presence: &Rc<Presence>,
        leaders: &Rc<Leaders>,
    ) -> Rc<Control> {
        Rc::new(Control {
            settings: settings.clone(),
            runtime: runtime.clone(),
            view: view.clone(),
            presence: presence.clone(),
            leaders: leaders.clone(),
            quota_hooks: RefCell::default(),
        })
    }

    /// Calls `hook` when a quota refuses a command that this core proposed.
    pub fn on_quota_refusal<P: 'static>(&self, part: &Rc<P>, hook: impl Fn(&P, Exceeded) + 'static) {
        let part = Rc::downgrade(part);
        self.quota_hooks.borrow_mut().push(Box::new(move |exceeded| {
            if let Some(part) = part.upgrade() {
                hook(&part, exceeded);
            }
        }));
    }

    /// Commits `command`, and returns once this core has applied it. A refusal is an error. After an error with an
    /// unknown outcome the command may still commit, once, at any later time.
    pub async fn propose(&self, command: impl Into<Entry>) -> Result<Outcome, Problem> {
        self.propose_with(command, Retry::IfRefused).await
    }

    /// As [`Control::propose`], for a caller that tells one refusal from another. No other gives a refusal as an outcome.
    pub async fn propose_for_outcome(&self, command: impl Into<Entry>) -> Result<Outcome, Problem> {
        self.commit_entry(command.into(), Retry::IfRefused).await.map(|(outcome, _)| outcome)
    }

    /// With [`Retry::Always`] the command rides out a change of leader, and may commit more than once.
    pub async fn propose_with(&self, command: impl Into<Entry>, retry: Retry) -> Result<Outcome, Problem> {
        self.propose_noting_repeat(command, retry).await.map(|(outcome, _)| outcome)
    }

    /// Also tells whether the command may have committed before, with an outcome that nobody heard.
    pub async fn propose_noting_repeat(
        &self,
        command: impl Into<Entry>,
        retry: Retry,
    ) -> Result<(Outcome, bool), Problem> {
        match self.commit_entry(command.into(), retry).await? {
            (Outcome::Refused(refusal), false) => Err(refusal.into()),
            (Outcome::Refused(refusal), true) => Err(Problem::from(refusal).with_unknown_outcome()),
            answer => Ok(answer),
        }
    }

    async fn commit_entry(&self, entry: Entry, retry: Retry) -> Result<(Outcome, bool), Problem> {
        let (request, limit) = (Propose(entry.encode()), self.settings.timing.request_timeout());
        let ((index, outcome), is_repeat) =
            self.leaders.call_noting_repeat(GroupId::METADATA, request, retry, limit).await?;
        if let Outcome::Refused(Refusal::Quota(exceeded)) = outcome {
            self.quota_hooks.borrow().iter().for_each(|hook| hook(exceeded));
            return Err(exceeded.into());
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
    pub async fn catch_up(&self) -> Result<(), Problem> {
        match self.leaders.call(GroupId::METADATA, LatestIndex, Retry::Always).await {
            Ok(index) => self.applied(index).await,
            // Nothing was asked to change, so the caller's own outcome is not in doubt.
            Err(problem) => Err(Problem::new(problem.code, problem.detail)),
        }
    }

    /// Catches up if the leader answers soon. A look at the cluster should also work in an outage.
    pub async fn try_catch_up(&self) -> Result<(), Problem> {
        self.presence.serving().await?;
        if self.presence.session().is_some() {
            self.runtime.timeout(LOOK_LIMIT, self.catch_up()).await;
        }
        Ok(())
    }

    async fn applied(&self, index: u64) -> Result<(), Problem> {
        let reached = self.runtime.timeout(self.settings.timing.request_timeout(), self.view.reached(index)).await;
        reached.ok_or_else(|| Problem::unavailable("this node is behind the metadata log"))
    }

    /// Waits a while for the audit topic to have every record that this core knows of.
    pub async fn await_audit_trail(&self) {
        let end = self.view.state().audit.end();
        // No topic is written during a restore.
        let is_written = || self.view.state().audit.written() >= end || self.view.state().is_restoring();
        self.runtime.timeout(RECORD_LIMIT, self.view.applied.until(is_written)).await;
    }
}
