//! The control leader's side of sessions: it grants renewals, and ends the session of a node that has gone silent.
//!
//! A node counts its lease from when it *sent* a renewal that was granted. The leader counts the longer expiry from
//! when it *received* one, or from its own election, and grants none without a majority's word that it still leads.
//! So a node has stopped delivering before its leases go to another. Cursors are safe without this, by their epochs.
//!
//! The previous leader is the exception. Its renewals needed its own leadership, so its silence counts from before the
//! election, and its death costs little more time than a follower's.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_control::Command;
use weirline_core::{Core, Problem, Request};
use weirline_record::NodeId;
use weirline_replica::Group;
use weirline_runtime::Queue;

/// The longest that the watch sleeps. A much longer sleep shows that the leader itself was not listening.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// To the control leader.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Renew {
    pub node: NodeId,
    pub session: u64,
}

impl Request for Renew {
    const NAME: &'static str = "cluster.renew";
    const QUEUE: Queue = Queue::Consensus;
    type Response = Renewal;
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Renewal {
    Granted,
    /// The session is over. The node registers again.
    Ended,
}

/// When each session expires; `None` once its end has been decided.
type Deadlines = BTreeMap<u64, Option<Duration>>;

#[derive(Default)]
struct Watch {
    /// The one in which this node leads, or last did.
    term: u64,
    deadlines: Deadlines,
    /// The last other node that has led since.
    previous_leader: Option<NodeId>,
}

pub(crate) struct Liveness {
    core: Rc<Core>,
    watch: RefCell<Watch>,
}

impl Liveness {
    pub fn new(core: &Rc<Core>) -> Rc<Liveness> {
        let liveness = Rc::new(Liveness { core: core.clone(), watch: RefCell::default() });
        core.peers.handle(&liveness, |liveness, renew| async move { liveness.serve(renew).await });
        liveness
    }

    /// Ends silent members' sessions whenever this node leads the control `group`.
    pub async fn watch(self: Rc<Self>, group: Group) {
        let core = &self.core;
        while !core.presence.is_leaving() {
            while !group.is_ready_leader() {
                if let Some(leader) = group.leader().filter(|leader| leader.node != core.address.node) {
                    self.watch.borrow_mut().previous_leader = Some(leader.node);
                }
                core.control_log.changed.listen().await;
            }
            let (expired, next_deadline) = self.expire(group.term());
            let before = core.runtime.now();
            for (node, session) in expired {
                tracing::warn!("node {node} is silent; its leases go to others");
                if let Err(problem) = core.control.propose(Command::EndSession { node, session }).await {
                    tracing::debug!("could not end the session of node {node}, and will try again: {problem}");
                }
            }
            let left = next_deadline.map_or(WATCH_INTERVAL, |deadline| deadline.saturating_sub(core.runtime.now()));
            core.runtime.sleep(left.min(WATCH_INTERVAL)).await;
            if core.runtime.now() - before > core.settings.timing.expiry() / 2 {
                // Every live session gets its full time again.
                self.watch.borrow_mut().deadlines.retain(|_, deadline| deadline.is_none());
            }
        }
    }

    async fn serve(&self, Renew { node, session }: Renew) -> Result<Renewal, Problem> {
        let core = &self.core;
        let term = core.control_log.led()?.term();
        let is_current = || core.view.state().members.get(&node).is_some_and(|member| member.session == Some(session));
        let live = is_current()
            && self.in_term(term, |deadlines| {
                let deadline = deadlines.entry(session).or_insert(Some(Duration::ZERO));
                deadline.as_mut().map(|deadline| *deadline = self.full_deadline()).is_some()
            });
        // Entries are applied in the data queue, which load may hold up. None that waits there matters here: a session
        // begins with an answer that this leader gives after applying it, and its expiry is marked in the watch first.
        core.control_log.confirm_leadership().await?;
        match (live, is_current()) {
            (true, true) if core.control_log.led()?.term() == term => Ok(Renewal::Granted),
            (_, false) => Ok(Renewal::Ended),
            _ => Err(Problem::unavailable("the session is about to end")),
        }
    }

    /// The sessions that have been silent for too long, and when the next may have been. From now on none of them is
    /// renewed in this term.
    fn expire(&self, term: u64) -> (Vec<(NodeId, u64)>, Option<Duration>) {
        let (now, state) = (self.core.runtime.now(), self.core.view.state());
        let others = state.members.values().filter(|member| member.id != self.core.address.node);
        let mut sessions: Vec<(NodeId, u64)> = others.filter_map(|member| Some((member.id, member.session?))).collect();
        self.in_term(term, |deadlines| {
            deadlines.retain(|known, _| sessions.iter().any(|(_, session)| session == known));
            sessions.retain(|&(_, session)| {
                let deadline = deadlines.entry(session).or_insert(Some(self.full_deadline()));
                deadline.take_if(|deadline| now >= *deadline);
                deadline.is_none()
            });
            (sessions, deadlines.values().flatten().min().copied())
        })
    }

    fn in_term<T>(&self, term: u64, work: impl FnOnce(&mut Deadlines) -> T) -> T {
        let mut watch = self.watch.borrow_mut();
        if watch.term != term {
            let inherited = watch.previous_leader.and_then(|node| {
                let session = self.core.view.state().members.get(&node)?.session?;
                Some((session, Some(self.deadline_of_previous_leader(node)?)))
            });
            *watch = Watch { term, deadlines: inherited.into_iter().collect(), previous_leader: None };
        }
        work(&mut watch.deadlines)
    }

    fn full_deadline(&self) -> Duration {
        self.core.runtime.now() + self.core.settings.timing.expiry()
    }

    fn deadline_of_previous_leader(&self, node: NodeId) -> Option<Duration> {
        let (timing, raft) = (&self.core.settings.timing, &self.core.settings.raft);
        // Another voter may have heard it for longer than this node did, but voted only an election timeout later.
        let lease_left = timing.lease().saturating_sub(raft.tick * raft.election_ticks);
        Some((self.core.peers.last_heard(node)? + timing.expiry()).max(self.core.runtime.now() + lease_left))
    }
}
