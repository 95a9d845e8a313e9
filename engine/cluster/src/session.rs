//! A node's own session: registered with the control leader, renewed by heartbeats, and given up when it leaves.
//!
//! Renewals run in the consensus queue, so that load costs no node its session.

use std::cell::Cell;
use std::rc::Rc;

use futures_channel::oneshot;
use weirline_control::{Command, Outcome, Profile, Refusal};
use weirline_core::{Core, Retry, StartError};
use weirline_replica::GroupId;
use weirline_runtime::{Queue, Siblings};

use crate::identity::Identity;
use crate::liveness::{Renew, Renewal};

pub(crate) struct Session {
    core: Rc<Core>,
    siblings: Siblings<Session>,
    /// Set once the node has given up its session for good.
    resigned: Cell<bool>,
}

impl Session {
    pub fn new(core: &Rc<Core>) -> Rc<Session> {
        Rc::new_cyclic(|me| Session {
            core: core.clone(),
            siblings: core.cores.siblings(me),
            resigned: Cell::new(false),
        })
    }

    /// Keeps a session for as long as the node runs. It ends only if the cluster has no place for the node.
    pub async fn keep(&self, identity: &Identity, profile: &Profile) -> StartError {
        let core = &self.core;
        loop {
            core.presence.changed.until(|| !core.presence.is_leaving()).await;
            core.peers.greet_moved_seeds();
            let (node, disk, boot) = (identity.node, identity.disk, identity.boot);
            let register = Command::Register { node, disk, boot, profile: profile.clone() };
            let session = match core.control.propose_for_outcome(register).await {
                Ok(Outcome::Registered { session }) => session,
                Ok(Outcome::Refused(Refusal::EarlierBoot(_))) => {
                    let cause = "this data directory is an old copy: the node has run since. Empty it to join again";
                    return StartError::Refused(cause.into());
                }
                Ok(Outcome::Refused(refusal)) => return StartError::Refused(refusal.to_string()),
                outcome => {
                    let cause = outcome.err().map_or(String::new(), |problem| problem.detail);
                    tracing::info!("waiting for the metadata leader: {cause}");
                    core.runtime.sleep(core.settings.timing.heartbeat()).await;
                    continue;
                }
            };
            let (renewing, stopped) = oneshot::channel();
            core.runtime.spawn_in(Queue::Consensus, Box::pin(self.siblings.own().beat(session, renewing)));
            let _ = stopped.await;
            if !core.presence.is_leaving() {
                tracing::warn!("this node was silent for too long, and its leases have gone to others");
            }
        }
    }

    /// Stops using the session on every core, then ends it, so that others take over without waiting for its expiry.
    pub async fn resign(&self) {
        self.resigned.set(true);
        if self.core.presence.session().is_none() {
            return;
        }
        self.siblings.on_all(|there| async move { there.core.presence.drop_session() }).await;
        let node = self.core.address.node;
        let session = self.core.view.state().members.get(&node).and_then(|member| member.session);
        if let Some(session) = session
            && let Err(problem) = self.core.control.propose(Command::EndSession { node, session }).await
        {
            tracing::warn!("could not end this node's session, so it will expire: {problem}");
        }
    }

    /// Renews `session` until it is over, or nobody waits at the other end of `renewing`.
    async fn beat(self: Rc<Self>, session: u64, renewing: oneshot::Sender<()>) {
        let ended = Rc::new(Cell::new(false));
        while !ended.get() && !self.resigned.get() && !renewing.is_canceled() {
            // Each renewal runs by itself, so that one sent to a dead leader does not hold up the next.
            let (this, ended) = (self.clone(), ended.clone());
            let renewal = async move { ended.set(this.renew(session).await == Some(Renewal::Ended) || ended.get()) };
            self.core.runtime.spawn_in(Queue::Consensus, Box::pin(renewal));
            self.core.runtime.sleep(self.core.settings.timing.heartbeat()).await;
        }
    }

    async fn renew(&self, session: u64) -> Option<Renewal> {
        let (core, lease) = (&self.core, self.core.settings.timing.lease());
        let (request, valid_until) = (Renew { node: core.address.node, session }, core.runtime.now() + lease);
        let renewal = core.leaders.call_within(GroupId::METADATA, request, Retry::Always, lease).await.ok()?;
        if renewal == Renewal::Granted && !self.resigned.get() {
            self.siblings.tell_all(move |there| there.core.presence.extend_session(session, valid_until));
        }
        Some(renewal)
    }
}
