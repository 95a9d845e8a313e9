//! When a core takes leases, and when it hands them on.
//!
//! A core with live consumers records a consumer session, which takes every cursor that nobody else is using. From
//! then on only the holder moves a cursor, after its open deliveries have finished, so leases do not bounce. A core
//! whose consumers are gone closes its session but keeps the leases until another asks, so late acks still count.
//!
//! A cursor belongs on the core that leads its partition, if that has consumers. But one core gathers all the cursors of
//! its node for a consumer that is attached there alone, and while suspects have to be told apart.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::delivery::{Command, Demand, Lease, Mode, Outcome, Presence, Subscriber};
use weirline_core::Core;
use weirline_cursors::SubscriberKey;
use weirline_record::{Address, Epoch, NodeId, PartitionId};

use super::layout::Layout;
use super::{Sessions, SharedSession};
use crate::dispatcher::Dispatcher;

/// How often to compare leases with leaders, while another core has consumers too.
const REVIEW_PERIOD: Duration = Duration::from_millis(250);
/// How long a core leaves the other cores' partitions alone after a consumer has come that attaches to them all.
const ARRIVAL_TIME: Duration = Duration::from_millis(250);
/// How long suspects and pulls wait for the node's other cursors.
const GATHER_PATIENCE: Duration = Duration::from_secs(1);
/// How long a partition with consumers here is paused for a handoff, and how long until the next try if that was not
/// enough for its open deliveries to finish.
const HANDOFF_PATIENCE: Duration = Duration::from_secs(3);
const HANDOFF_RESPITE: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// What the consumers of a session call for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Need {
    pub is_live: bool,
    pub whole_node: bool,
    /// They cannot take events of a partition that another core leads, so this one gathers nothing.
    pub led_only: bool,
}

#[derive(Default)]
pub(super) struct Leases {
    /// The revision of the subscriber that the fields of this paragraph were taken from.
    pub revision: Option<u64>,
    /// The latest session that this boot is known to have had.
    pub session: Option<u64>,
    /// The core to send consumers to, if this one holds nothing and can get nothing.
    pub elsewhere: Option<Address>,
    /// Another core of this node holds a cursor.
    pub shares_node: bool,
    pub peer_has_suspects: bool,
    presence: Option<Presence>,
    has_peers: bool,
    /// The subscriber is live elsewhere, so a session here would be refused.
    is_barred: bool,

    /// What the last review went by: the need, whether there were suspects, and their last turn.
    reviewed: (Need, bool, u64),
    review_at: Option<Duration>,
    /// The cursors to ask for.
    claims: Vec<PartitionId>,
    /// The paused partitions, and who is to have each.
    handoffs: BTreeMap<PartitionId, (Epoch, Address)>,
    handoffs_since: Duration,
    respite_until: Duration,
    arriving_until: Duration,
    gathering_until: Option<Duration>,

    proposing: bool,
    retry_at: Duration,
}

impl Leases {
    pub fn is_current(&self, subscriber: &Subscriber, session: Option<u64>) -> bool {
        self.revision == Some(subscriber.revision) && (session.is_none() || session == self.session)
    }

    /// Whether the control state has no consumer session of this core, and none is on its way.
    pub fn is_absent(&self) -> bool {
        self.presence.is_none() && !self.proposing
    }

    pub fn is_claiming(&self) -> bool {
        !self.claims.is_empty()
    }

    pub fn is_gathering(&self, now: Duration) -> bool {
        self.gathering_until.is_some_and(|until| now < until)
    }

    /// A suspect's failure tells nothing while its consumer gets events from another core too.
    pub fn holds_suspects_back(&self, now: Duration) -> bool {
        self.reviewed.1 && self.is_gathering(now)
    }

    /// Whether the dispatcher holds some of the subscriber's cursors, and not all.
    pub fn has_others(&self, layout: &Layout, dispatcher: &Dispatcher) -> bool {
        (1..layout.partitions().len() as u64).contains(&dispatcher.held_count())
    }

    pub fn review_soon(&mut self) {
        self.review_at = Some(Duration::ZERO);
    }

    /// Gives the lease under which this core holds cursors.
    ///
    /// A session that has merely not been renewed in time keeps its cursors: it may be renewed yet, and their open
    /// deliveries must not be made a second time under the same names.
    pub fn follow(&mut self, me: Address, subscriber: &Subscriber, session: Option<u64>, mode: Mode) -> Option<Lease> {
        (self.revision, self.session) = (Some(subscriber.revision), session.or(self.session));
        self.presence = subscriber.sessions.get(&me).copied();
        let peers = || subscriber.live_cores().filter(|&(core, _)| core != me);
        self.has_peers = peers().next().is_some();
        self.peer_has_suspects = peers().any(|(_, demand)| demand.has_suspects);
        let rival = subscriber.sessions.keys().copied().find(|&core| mode.is_sticky() && core != me);
        let holders = || subscriber.assignments.iter().filter_map(|assignment| assignment.holder());
        self.shares_node = holders().any(|holder| holder.node == me.node && holder != me);
        let can_have =
            subscriber.assignments.iter().any(|it| it.holder() == Some(me) || subscriber.is_free_for(it, me));
        let holder = holders().min_by_key(|&holder| (holder.node != me.node, subscriber.demand_at(holder).is_none()));
        (self.elsewhere, self.is_barred) = (rival.or(holder.filter(|_| !can_have)), rival.is_some());
        self.review_soon();
        self.session.map(|session| Lease { holder: me, session })
    }

    /// Decides which cursors to ask for and which to hand on, and pauses those.
    pub fn review(
        &mut self,
        core: &Core,
        (key, layout): (SubscriberKey, &Layout),
        dispatcher: &mut Dispatcher,
        need: Need,
        now: Duration,
    ) {
        let facts = (need, dispatcher.has_suspects(), dispatcher.last_suspect_turn());
        if facts == self.reviewed && self.review_at.is_none_or(|at| now < at) {
            return;
        }
        let (state, me) = (core.view.state(), core.address);
        let Some(subscriber) = state.delivery.subscriber(key) else { return };
        let gathers = self.keep_time(facts, now);
        let is_arriving = now < self.arriving_until && !gathers;
        let leader_of = |partition| {
            let log = layout.log(partition);
            state.address_of(log, core.leaders.leader_of(log)?)
        };
        let claimable = subscriber.cursors().filter(|&(partition, assignment)| {
            // The core that held it may have suspects, and is about to be attached to again.
            let can_wait =
                || assignment.holder().is_some_and(|it| it.node == me.node) || leader_of(partition) != Some(me);
            let is_wanted = need.is_live && (!need.led_only || leader_of(partition) == Some(me));
            is_wanted && !self.is_barred && subscriber.is_free_for(assignment, me) && !(is_arriving && can_wait())
        });
        self.claims = claimable.map(|(partition, _)| partition).collect();
        let mut heirs = Heirs::new(subscriber, me, (need.is_live, gathers));
        self.handoffs.clear();
        for partition in dispatcher.held().collect::<Vec<_>>() {
            let may_hand_off = self.has_peers && (!need.is_live || need.led_only || now >= self.respite_until);
            let heir = may_hand_off.then(|| heirs.of(partition, leader_of(partition))).flatten();
            self.handoffs.extend(heir.zip(dispatcher.epoch(partition)).map(|(heir, epoch)| (partition, (epoch, heir))));
            let is_foreign = (is_arriving || need.led_only) && leader_of(partition) != Some(me);
            dispatcher.pause(partition, heir.is_some() || is_foreign);
        }
        let periodic =
            (need.led_only || (self.has_peers && dispatcher.held_count() > 0)).then_some(now + REVIEW_PERIOD);
        self.review_at = periodic.into_iter().chain(is_arriving.then_some(self.arriving_until)).min();
    }

    /// Starts and ends the waits, and says whether this core wants all the cursors of its node.
    fn keep_time(&mut self, facts: (Need, bool, u64), now: Duration) -> bool {
        let ((before, _, turn_before), (need, has_suspects, turn)) =
            (std::mem::replace(&mut self.reviewed, facts), facts);
        if need.is_live && !before.is_live {
            self.arriving_until = now + ARRIVAL_TIME;
        }
        // A delivery has just ended in silence, which is the moment to try again.
        let is_new = turn != turn_before || need != before;
        if self.handoffs.is_empty() || is_new {
            self.handoffs_since = now;
        } else if need.is_live && now >= self.handoffs_since + HANDOFF_PATIENCE {
            self.respite_until = now + HANDOFF_RESPITE;
        }
        if is_new {
            (self.respite_until, self.gathering_until) = (Duration::ZERO, None);
        }
        let gathers = need.is_live && !need.led_only && (need.whole_node || has_suspects);
        self.gathering_until =
            (gathers && self.shares_node).then(|| self.gathering_until.unwrap_or(now + GATHER_PATIENCE));
        gathers
    }

    /// The next change of session or lease, if one is needed. The caller must [`propose`] it.
    pub fn next_command(
        &mut self,
        core: &Core,
        key: SubscriberKey,
        dispatcher: &Dispatcher,
        need: Need,
        now: Duration,
    ) -> Option<Command> {
        if self.proposing || now < self.retry_at {
            return None;
        }
        let Some(session) = core.presence.session() else {
            self.retry_at = now + RETRY_DELAY;
            return None;
        };
        // Suspects are news only to other cores, so a lone one spares the control group their coming and going.
        let has_suspects = self.has_peers && !need.led_only && dispatcher.has_suspects();
        let demand = Demand { whole_node: need.whole_node, has_suspects };
        let presence = match self.presence {
            _ if need.is_live && !self.is_barred => Some(Presence::Live(demand)),
            Some(_) if !dispatcher.is_quiet() => Some(Presence::Finishing),
            _ => None,
        };
        let claims = if need.is_live { self.claims.clone() } else { Vec::new() };
        let command = if presence != self.presence || !claims.is_empty() {
            Some(Command::Attend { key, lease: Lease { holder: core.address, session }, presence, claims })
        } else {
            let ready = self.handoffs.iter().filter(|&(&partition, _)| dispatcher.is_quiet_at(partition));
            let cursors: Vec<_> = ready.map(|(&partition, &(epoch, heir))| (partition, epoch, heir)).collect();
            (!cursors.is_empty()).then_some(Command::Transfer { key, cursors })
        };
        self.proposing = command.is_some();
        command
    }

    /// When there may be more to do without a new input.
    pub fn next_at(&self, now: Duration) -> Option<Duration> {
        [self.review_at, Some(self.retry_at), self.gathering_until].into_iter().flatten().filter(|&at| now < at).min()
    }
}

/// Who should have the cursors that one core holds.
struct Heirs<'a> {
    subscriber: &'a Subscriber,
    me: Address,
    is_live: bool,
    /// By node, as far as they have been looked up.
    gatherers: BTreeMap<NodeId, Option<Address>>,
    peers: Vec<Address>,
}

impl Heirs<'_> {
    fn new(subscriber: &Subscriber, me: Address, (is_live, gathers): (bool, bool)) -> Heirs<'_> {
        let peers = subscriber.live_cores().map(|(core, _)| core).filter(|&core| core != me).collect();
        // This core knows of its own demand before the control group does.
        let here = subscriber.gatherer_on(me.node).filter(|&core| core != me || is_live).or(gathers.then_some(me));
        Heirs { subscriber, me, is_live, gatherers: BTreeMap::from([(me.node, here)]), peers }
    }

    /// A cursor belongs with its log's leader if that has consumers, and else wherever there are some.
    fn of(&mut self, partition: PartitionId, leader: Option<Address>) -> Option<Address> {
        let (me, is_live) = (self.me, self.is_live);
        let at_leader = leader.and_then(|leader| {
            let has_consumers = if leader == me { is_live } else { self.peers.contains(&leader) };
            self.gatherer_on(leader.node).or(has_consumers.then_some(leader))
        });
        let any = || self.peers.get((partition.0 as usize).checked_rem(self.peers.len())?).copied();
        let nearest = at_leader.or_else(|| if is_live { Some(me) } else { any() })?;
        Some(self.gatherer_on(nearest.node).unwrap_or(nearest)).filter(|&heir| heir != me)
    }

    fn gatherer_on(&mut self, node: NodeId) -> Option<Address> {
        *self.gatherers.entry(node).or_insert_with(|| self.subscriber.gatherer_on(node))
    }
}

/// The outcome is read from the control state, like that of any other core's command.
pub(super) async fn propose(sessions: Rc<Sessions>, session: SharedSession, command: Command) {
    let outcome = sessions.parts.propose(command, None).await;
    let mut session = session.borrow_mut();
    session.leases.proposing = false;
    if !matches!(outcome, Ok(Outcome::Done)) {
        session.leases.retry_at = sessions.parts.core.runtime.now() + RETRY_DELAY;
    }
    session.wake.notify();
}
