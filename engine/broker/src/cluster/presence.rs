//! What each core knows of its own node's place in the cluster. Core 0 decides it and tells the others.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use super::session::Watch;
use super::survey::SharedSurvey;
use crate::Problem;
use crate::shard::Shard;
use crate::signal::Signal;

/// The stages of a node's life, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// Reading its identity.
    #[default]
    Booting,
    Starting,
    Serving,
    Leaving,
    Stopped,
}

#[derive(Default)]
pub(crate) struct Presence {
    pub(super) phase: Cell<Phase>,
    pub(super) cluster_id: Cell<Option<u64>>,
    /// The session, and the moment up to which it is surely valid.
    pub(super) lease: Cell<Option<(u64, Duration)>>,
    /// Set once the node has given up its session for good.
    pub(super) resigned: Cell<bool>,
    /// The phase changed, or the session began, ended or was renewed after a lapse.
    pub(crate) changed: Signal,
    /// Used by the metadata leader alone.
    pub(super) watch: RefCell<Watch>,
    pub(super) survey: SharedSurvey,
}

impl Presence {
    pub(crate) fn cluster_id(&self) -> Option<u64> {
        self.cluster_id.get()
    }

    /// An error until the identity has been read: a node that does not know yet must not pass for an empty one.
    pub(crate) fn has_joined(&self) -> Result<bool, Problem> {
        if self.phase.get() == Phase::Booting {
            return Err(Problem::unavailable("the node is still starting"));
        }
        Ok(self.cluster_id.get().is_some())
    }

    /// Whether this core has applied all that was committed before this boot.
    pub(crate) fn has_started(&self) -> bool {
        self.phase.get() >= Phase::Serving
    }

    /// Whether the node is shutting down.
    pub(crate) fn is_leaving(&self) -> bool {
        self.phase.get() >= Phase::Leaving
    }

    pub(super) fn advance(&self, phase: Phase) {
        self.phase.update(|now| now.max(phase));
        self.changed.notify();
    }

    pub(super) async fn reached(&self, phase: Phase) {
        self.changed.until(|| self.phase.get() >= phase).await;
    }
}

impl Shard {
    /// The node's session, if it has been renewed in time by this node's own clock. Leases belong to it.
    pub(crate) fn session(&self) -> Option<u64> {
        let (session, valid_until) = self.presence.lease.get()?;
        let recorded = self.state().members.get(&self.address.node)?.session;
        (self.runtime.now() < valid_until && recorded == Some(session)).then_some(session)
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.presence.phase.get() == Phase::Serving && self.session().is_some()
    }

    /// Holds a request back while the node starts, for as long as the request timeout.
    pub(crate) async fn serving(&self) -> Result<(), Problem> {
        let started =
            self.runtime.timeout(self.settings.timing.request_timeout(), self.presence.reached(Phase::Serving));
        started.await.ok_or_else(|| Problem::unavailable("the node is still starting"))
    }
}
