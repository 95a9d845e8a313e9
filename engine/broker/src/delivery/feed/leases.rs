//! When a feed takes leases, and when it hands them on.
//!
//! A node with live consumers records a consumer session, which takes every cursor that nobody else is using. From
//! then on only the holder moves a cursor, after its open deliveries have finished, so leases do not bounce. A node
//! whose consumers are gone closes its session but keeps the leases until another asks, so late acks still count.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::delivery::{Command, Lease, Outcome, Presence, Subscriber};
use weirline_record::{Epoch, NodeId, PartitionId};

use super::{Feed, SharedFeed, Stage};
use crate::shard::Shard;

/// How often to compare leases with leaders, while another node has consumers too.
const REVIEW_PERIOD: Duration = Duration::from_millis(250);
/// How long a partition with consumers here is paused for a handoff, and how long until the next try if that was not
/// enough for its open deliveries to finish.
const HANDOFF_PATIENCE: Duration = Duration::from_secs(3);
const HANDOFF_RESPITE: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Leases {
    /// The revision of the subscriber that the fields below were taken from.
    pub revision: Option<u64>,
    /// The latest session that this boot is known to have had.
    pub session: Option<u64>,
    /// Whether some cursor would be given to this node if it asked.
    pub claimable: bool,
    /// The node to send consumers to, if this one holds nothing and can get nothing.
    pub elsewhere: Option<NodeId>,
    presence: Option<Presence>,
    /// The other nodes with live consumers.
    peers: Vec<NodeId>,
    proposing: bool,
    retry_at: Duration,
    /// The paused partitions, and who is to have each.
    handoffs: BTreeMap<PartitionId, (Epoch, NodeId)>,
    handoffs_since: Duration,
    review_at: Duration,
    respite_until: Duration,
}

impl Leases {
    pub fn is_current(&self, subscriber: &Subscriber, session: Option<u64>) -> bool {
        self.revision == Some(subscriber.revision) && (session.is_none() || session == self.session)
    }

    /// Whether the metadata has no consumer session of this node, and none is on its way.
    pub fn is_absent(&self) -> bool {
        self.presence.is_none() && !self.proposing
    }
}

impl Feed {
    /// A session that has merely not been renewed in time keeps its cursors: it may be renewed yet, and their open
    /// deliveries must not be made a second time under the same names.
    pub(super) fn follow_leases(&mut self, shard: &Shard, subscriber: &Subscriber, session: Option<u64>) {
        let (node, now) = (shard.address.node, shard.clocks());
        let leases = &mut self.leases;
        leases.revision = Some(subscriber.revision);
        leases.session = session.or(leases.session);
        let mine = leases.session.map(|session| Lease { node, session });
        for (cursor, partition) in subscriber.cursors.iter().zip((0..).map(PartitionId)) {
            if cursor.lease.is_some() && cursor.lease == mine {
                self.dispatcher.hold(partition, cursor, now);
            } else {
                self.dispatcher.release(partition);
            }
        }
        leases.handoffs.retain(|&partition, (epoch, _)| self.dispatcher.epoch(partition) == Some(*epoch));
        leases.presence = subscriber.sessions.get(&node).copied();
        let others = || subscriber.sessions.iter().filter(|&(&other, _)| other != node);
        leases.peers = others().filter(|&(_, &presence)| presence == Presence::Live).map(|(&peer, _)| peer).collect();
        let rival = others().next().map(|(&rival, _)| rival).filter(|_| self.config.mode.is_sticky());
        leases.claimable = rival.is_none() && subscriber.cursors.iter().any(|c| subscriber.is_free_for(c, node));
        let holders = || subscriber.cursors.iter().filter_map(|cursor| Some(cursor.lease?.node));
        let holder = holders().find(|holder| leases.peers.contains(holder)).or_else(|| holders().next());
        let empty_handed = !leases.claimable && holders().all(|holder| holder != node);
        leases.elsewhere = rival.or(holder.filter(|_| empty_handed));
    }

    /// Proposes the next change of session or lease, if one is needed, and says when to look again.
    pub(super) fn tend_leases(&mut self, shard: &Rc<Shard>, this: &SharedFeed, now: Duration) -> Option<Duration> {
        if self.leases.proposing || self.closed.is_some() || shard.feeds.stage.get() != Stage::Serving {
            return None;
        }
        let Some(session) = shard.session() else { return Some(now + RETRY_DELAY) };
        if now < self.leases.retry_at {
            return Some(self.leases.retry_at);
        }
        let live = self.is_live(now);
        // Consumers of a subscriber that is live elsewhere are turned away as they ask; a session would be refused.
        let barred = self.config.mode.is_sticky() && self.leases.elsewhere.is_some();
        let presence = match self.leases.presence {
            _ if live && !barred => Some(Presence::Live),
            Some(_) if !self.dispatcher.is_quiet() => Some(Presence::Finishing),
            _ => None,
        };
        let command = if presence != self.leases.presence || (live && self.leases.claimable) {
            Some(Command::Attend { key: self.key, lease: Lease { node: shard.address.node, session }, presence })
        } else {
            self.hand_off(shard, live, now)
        };
        if let Some(command) = command {
            self.leases.proposing = true;
            shard.runtime.spawn(propose(shard.clone(), this.clone(), command));
            return None;
        }
        let review = self.may_hand_off().then_some(self.leases.review_at);
        review.into_iter().chain(Some(self.linger_until).filter(|&until| now < until)).min()
    }

    fn may_hand_off(&self) -> bool {
        !self.leases.handoffs.is_empty() || (!self.leases.peers.is_empty() && self.dispatcher.held().next().is_some())
    }

    fn hand_off(&mut self, shard: &Shard, live: bool, now: Duration) -> Option<Command> {
        if self.may_hand_off() && now >= self.leases.review_at {
            self.review(shard, live, now);
        }
        let ready = self.leases.handoffs.iter().filter(|&(&partition, _)| self.dispatcher.is_quiet_at(partition));
        let cursors: Vec<_> = ready.map(|(&partition, &(epoch, heir))| (partition, epoch, heir)).collect();
        (!cursors.is_empty()).then_some(Command::Transfer { key: self.key, cursors })
    }

    /// A cursor belongs with its log's leader if that has consumers, and else wherever there are some.
    fn review(&mut self, shard: &Shard, live: bool, now: Duration) {
        self.leases.review_at = now + REVIEW_PERIOD;
        if self.leases.handoffs.is_empty() {
            self.leases.handoffs_since = now;
        } else if live && now >= self.leases.handoffs_since + HANDOFF_PATIENCE {
            self.leases.respite_until = now + HANDOFF_RESPITE;
        }
        let Leases { peers, respite_until, .. } = &self.leases;
        let heir = |partition: PartitionId| {
            let leader = shard.leader_of(self.group(partition)).filter(|leader| peers.contains(leader));
            if live {
                return leader.filter(|_| now >= *respite_until);
            }
            leader.or_else(|| peers.get((partition.0 as usize).checked_rem(peers.len())?).copied())
        };
        let handoff = |partition| Some((partition, (self.dispatcher.epoch(partition)?, heir(partition)?)));
        let handoffs: BTreeMap<_, _> = self.dispatcher.held().filter_map(handoff).collect();
        for &partition in self.leases.handoffs.keys().chain(handoffs.keys()) {
            self.dispatcher.pause(partition, handoffs.contains_key(&partition));
        }
        self.leases.handoffs = handoffs;
    }
}

/// The outcome is read from the metadata, like that of any other node's command.
async fn propose(shard: Rc<Shard>, feed: SharedFeed, command: Command) {
    let outcome = shard.propose_delivery(command).await;
    let mut feed = feed.borrow_mut();
    feed.leases.proposing = false;
    if !matches!(outcome, Ok(Outcome::Done)) {
        feed.leases.retry_at = shard.runtime.now() + RETRY_DELAY;
    }
    feed.wake.notify();
}
