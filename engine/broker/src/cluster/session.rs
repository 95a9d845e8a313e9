//! A node's session: renewed by heartbeats, and ended by the metadata leader when they stop.
//!
//! A node counts its lease from when it *sent* a renewal that was granted. The leader counts the longer expiry from
//! when it *received* one, or from its own election, and grants none without a majority's word that it still leads.
//! So a node has stopped delivering before its leases go to another. Cursors are safe without this, by their epochs.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_control::{Command, Outcome, Refusal};
use weirline_core::{Retry, StartError};
use weirline_record::NodeId;
use weirline_replica::GroupId;
use weirline_runtime::Queue;

use super::identity::Identity;
use crate::Problem;
use crate::rpc::{Request, Response};
use crate::shard::Shard;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Renewal {
    Granted,
    /// The session is over. The node registers again.
    Ended,
}

/// The metadata leader's view of who is alive, within one term.
#[derive(Default)]
pub(super) struct Watch {
    term: u64,
    /// When each session was last heard from; `None` once its end has been decided.
    heard: BTreeMap<u64, Option<Duration>>,
}

impl Watch {
    fn for_term(&mut self, term: u64) -> &mut BTreeMap<u64, Option<Duration>> {
        if self.term != term {
            *self = Watch { term, heard: BTreeMap::new() };
        }
        &mut self.heard
    }

    /// Gives every live session its full time again, after the leader itself was not listening.
    pub(super) fn forgive(&mut self) {
        self.heard.retain(|_, heard| heard.is_none());
    }
}

/// Keeps a session for as long as the node runs. It ends only if the cluster has no place for the node.
pub(super) async fn keep(shard: &Rc<Shard>, identity: &Identity) -> StartError {
    let timing = shard.settings.timing;
    loop {
        shard.presence.changed.until(|| !shard.presence.is_leaving()).await;
        shard.core.peers.greet_moved_seeds();
        let (node, disk, boot) = (identity.node, identity.disk, identity.boot);
        let register = Command::Register { node, disk, boot, profile: shard.settings.profile() };
        let session = match shard.propose_for_outcome(register).await {
            Ok(Outcome::Registered { session }) => session,
            Ok(Outcome::Refused(Refusal::EarlierBoot(_))) => {
                let cause = "this data directory is an old copy: the node has run since. Empty it to join again";
                return StartError::Refused(cause.into());
            }
            Ok(Outcome::Refused(refusal)) => return StartError::Refused(refusal.to_string()),
            outcome => {
                tracing::info!(
                    "waiting for the metadata leader: {}",
                    outcome.err().map_or(String::new(), |p| p.detail)
                );
                shard.runtime.sleep(timing.heartbeat()).await;
                continue;
            }
        };
        let ended = Rc::new(std::cell::Cell::new(false));
        while !ended.get() && !shard.standing.resigned.get() {
            // Each renewal runs by itself, so that one sent to a dead leader does not hold up the next.
            let (there, ended) = (shard.clone(), ended.clone());
            let renewal = async move { ended.set(renew(&there, session).await == Some(Renewal::Ended) || ended.get()) };
            shard.runtime.spawn_in(Queue::Consensus, Box::pin(renewal));
            shard.runtime.sleep(timing.heartbeat()).await;
        }
        if !shard.presence.is_leaving() {
            tracing::warn!("this node was silent for too long, and its leases have gone to others");
        }
    }
}

async fn renew(shard: &Rc<Shard>, session: u64) -> Option<Renewal> {
    let lease = shard.settings.timing.lease();
    let valid_until = shard.runtime.now() + lease;
    let request = Request::Renew { node: shard.address.node, session };
    let Ok(Response::Renewed(renewal)) =
        shard.call_leader_within(GroupId::METADATA, request, Retry::Always, lease).await
    else {
        return None;
    };
    if renewal == Renewal::Granted && !shard.standing.resigned.get() {
        shard.tell_all_cores(move |shard| shard.presence.extend_session(session, valid_until));
    }
    Some(renewal)
}

/// Stops using the session on every core, then ends it, so that others take over without waiting for its expiry.
pub(super) async fn resign(shard: &Rc<Shard>) {
    shard.standing.resigned.set(true);
    shard.on_all_cores(|shard| async move { shard.presence.drop_session() }).await;
    let node = shard.address.node;
    let session = shard.state().members.get(&node).and_then(|member| member.session);
    if let Some(session) = session
        && let Err(problem) = shard.propose(Command::EndSession { node, session }).await
    {
        tracing::warn!("could not end this node's session, so it will expire: {problem}");
    }
}

impl Shard {
    pub(crate) async fn serve_renewal(&self, node: NodeId, session: u64) -> Result<Renewal, Problem> {
        let term = self.led_metadata()?.term();
        let is_current = || self.state().members.get(&node).is_some_and(|member| member.session == Some(session));
        let mut live = is_current();
        if live {
            let mut watch = self.standing.watch.borrow_mut();
            let heard = watch.for_term(term).entry(session).or_insert(Some(Duration::ZERO));
            live = heard.as_mut().map(|heard| *heard = self.runtime.now()).is_some();
        }
        self.core.control_log.latest_index().await?;
        match (live, is_current()) {
            (true, true) if self.led_metadata()?.term() == term => Ok(Renewal::Granted),
            (_, false) => Ok(Renewal::Ended),
            _ => Err(Problem::unavailable("the session is about to end")),
        }
    }

    /// The sessions that have been silent for too long. From now on none of them is renewed in this term.
    pub(super) fn expired_sessions(&self, term: u64) -> Vec<(NodeId, u64)> {
        let (now, state, mut watch) = (self.runtime.now(), self.state(), self.standing.watch.borrow_mut());
        let others = state.members.values().filter(|member| member.id != self.address.node);
        let sessions: Vec<(NodeId, u64)> = others.filter_map(|member| Some((member.id, member.session?))).collect();
        let heard = watch.for_term(term);
        heard.retain(|known, _| sessions.iter().any(|(_, session)| session == known));
        let expired = |&(_, session): &(NodeId, u64)| {
            let heard = heard.entry(session).or_insert(Some(now));
            heard.take_if(|heard| now >= *heard + self.settings.timing.expiry());
            heard.is_none()
        };
        sessions.iter().copied().filter(expired).collect()
    }
}
