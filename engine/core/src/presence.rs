//! What each core knows of its own node's place in the cluster. The first core decides it and tells the others.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use weirline_runtime::{Runtime, Signal};

use crate::{Problem, Settings, View};

/// The stages of a node's life, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Reading its identity.
    Booting,
    Starting,
    Serving,
    Leaving,
    Stopped,
}

pub struct Presence {
    settings: Rc<Settings>,
    runtime: Rc<dyn Runtime>,
    view: Rc<View>,
    phase: Cell<Phase>,
    /// A node that is stopped while it starts passes over [`Phase::Serving`].
    has_started: Cell<bool>,
    cluster_id: Cell<Option<u64>>,
    /// The session, and the moment up to which it is surely valid.
    lease: Cell<Option<(u64, Duration)>>,
    /// The phase changed, or the session began, ended or was renewed after a lapse.
    pub changed: Signal,
}

impl Presence {
    pub(crate) fn new(settings: &Rc<Settings>, runtime: &Rc<dyn Runtime>, view: &Rc<View>) -> Rc<Presence> {
        let presence = Rc::new(Presence {
            settings: settings.clone(),
            runtime: runtime.clone(),
            view: view.clone(),
            phase: Cell::new(Phase::Booting),
            has_started: Cell::default(),
            cluster_id: Cell::default(),
            lease: Cell::default(),
            changed: Signal::default(),
        });
        view.on_change(&presence, |presence, change| {
            if change.sessions {
                presence.changed.notify();
            }
        });
        presence
    }

    pub fn phase(&self) -> Phase {
        self.phase.get()
    }

    pub fn cluster_id(&self) -> Option<u64> {
        self.cluster_id.get()
    }

    /// An error until the identity has been read: a node that does not know yet must not pass for an empty one.
    pub(crate) fn has_joined(&self) -> Result<bool, Problem> {
        if self.phase() == Phase::Booting {
            return Err(Problem::unavailable("the node is still starting"));
        }
        Ok(self.cluster_id.get().is_some())
    }

    /// Whether this core has applied all that was committed before this boot.
    pub fn has_started(&self) -> bool {
        self.has_started.get()
    }

    /// Whether the node is shutting down.
    pub fn is_leaving(&self) -> bool {
        self.phase() >= Phase::Leaving
    }

    /// The node's session, if it has been renewed in time by this node's own clock. Leases belong to it.
    pub fn session(&self) -> Option<u64> {
        let (session, valid_until) = self.lease.get()?;
        let recorded = self.view.state().members.get(&self.settings.node)?.session;
        (self.runtime.now() < valid_until && recorded == Some(session)).then_some(session)
    }

    pub fn is_ready(&self) -> bool {
        self.phase() == Phase::Serving && self.session().is_some()
    }

    pub async fn reached(&self, phase: Phase) {
        self.changed.until(|| self.phase() >= phase).await;
    }

    /// Holds a request back while the node starts, for as long as the request timeout. None gets through before
    /// that: the control state is still an earlier boot's, with leases on cores that this one may not have.
    pub async fn serving(&self) -> Result<(), Problem> {
        let started = self.runtime.timeout(self.settings.timing.request_timeout(), self.reached(Phase::Serving));
        match started.await {
            Some(()) if self.has_started() => Ok(()),
            Some(()) => Err(Problem::unavailable("the node is stopping")),
            None => Err(Problem::unavailable("the node is still starting")),
        }
    }

    /// The phase never goes back.
    pub fn advance(&self, phase: Phase) {
        self.phase.update(|now| now.max(phase));
        self.has_started.update(|has| has || phase == Phase::Serving);
        self.changed.notify();
    }

    pub fn set_cluster_id(&self, id: u64) {
        self.cluster_id.set(Some(id));
    }

    /// Notes a renewal that was granted.
    pub fn extend_session(&self, session: u64, valid_until: Duration) {
        let before = self.session();
        self.lease.update(|lease| lease.max(Some((session, valid_until))));
        if self.session() != before {
            self.changed.notify();
        }
    }

    pub fn drop_session(&self) {
        self.lease.set(None);
        self.changed.notify();
    }
}
