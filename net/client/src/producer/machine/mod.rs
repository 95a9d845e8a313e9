//! A producer's logic, with no I/O: which partition an event goes to, which batch each connection sends next, when to
//! connect again and when to look up the route. Time and randomness are passed in, so the simulator drives it too.
//!
//! A driver has one task that calls [`Machine::tick`], and one for each link. Each is woken when it has more to do.
//! A partition has batches in flight on at most one link, and a link stays within the window that its server gave.
//!
//! When the topic grows, events go on to their old partitions until none of those has a batch in doubt. Then all that are
//! not stored are shared out anew. A key's events are in one partition until then, so they keep their order.

mod link;
mod moved;
mod partition;
mod receipt;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use weirline_record::{Compressor, EventRef, KeyHasher, NodeId, PartitionId, TopicId, partition_for_identity};
use weirline_wire::{ClientFrame, Code, Failure, Outbox, Placement, Route, Target, Window};

use self::link::Link;
pub use self::link::LinkId;
use self::moved::{Moved, Moves, Unsent};
use self::partition::{Common, Partition};
use self::receipt::Outcome;
pub use self::receipt::{Position, Receipt, Receipts};
use super::ProducerOptions;
use crate::{Error, PublishError};

/// A link takes this much at a time, so that the open batches behind it go on growing.
const WRITE_BYTES: usize = 512 * 1024;
const TICK: Duration = Duration::from_millis(50);
/// From the end of one lookup to the start of the next.
const LOOKUP_PAUSE: Duration = Duration::from_millis(25);

/// The source of producer ids and of jitter.
pub type Random = Box<dyn FnMut() -> u64 + Send>;

/// Milliseconds since 1970, which sequences start from.
pub type WallClock = Box<dyn Fn() -> u64 + Send>;

/// When there is something to do.
#[derive(Debug, PartialEq, Eq)]
pub enum Due {
    Now,
    At(Instant),
    /// Not before another event or answer arrives.
    Never,
}

/// What [`Machine::tick`] asks of its driver.
#[derive(Debug, PartialEq, Eq)]
pub struct Tick {
    /// Look the route up, at these nodes last, and give the result to [`Machine::route_found`].
    pub lookup: Option<Vec<NodeId>>,
    /// When to tick again, unless it is woken first.
    pub again_at: Option<Instant>,
}

/// A partition, and its place on a link.
struct Assignment {
    partition: Partition,
    link: Option<LinkId>,
    /// It is in its link's `ready`.
    queued: bool,
    /// Its earliest entry in its link's `timers`.
    timer: Option<Instant>,
}

impl Assignment {
    fn new(partition: Partition) -> Assignment {
        Assignment { partition, link: None, queued: false, timer: None }
    }
}

pub struct Machine {
    topic: TopicId,
    topic_name: String,
    options: ProducerOptions,
    common: Common,
    links: BTreeMap<LinkId, Link>,
    assignments: Vec<Assignment>,
    by_identity: bool,
    /// That of the first route, so that this producer's events stay in order if the topic's is changed.
    key_hash: KeyHasher,
    /// The partition that takes keyless events until its batch is sealed.
    keyless: usize,
    /// The route to share the events out by, once every partition is wound up.
    next_route: Option<Route>,
    moves: Moves,
    /// A partition has never been seen with a leader, as a new one at first.
    lacks_leader: bool,
    next_number: u64,
    /// `None` while a lookup is under way.
    next_lookup: Option<Instant>,
    /// Set once no more events are taken.
    closed: Option<Error>,
    ticker: Waker,
    ticker_asleep: bool,
}

impl Machine {
    /// `ticker` wakes the task that calls [`Machine::tick`].
    pub fn new(
        topic: &str,
        route: &Route,
        options: ProducerOptions,
        random: Random,
        wall_ms: WallClock,
        ticker: Waker,
        now: Instant,
    ) -> Machine {
        let compressor = Compressor::new(options.compression);
        let mut common =
            Common { buffered_bytes: 0, first_failure: None, route_stale: false, random, wall_ms, compressor };
        let count = route.leaders.len() as u32;
        let assignment = |id| Assignment::new(Partition::new(PartitionId(id), &mut common));
        let mut machine = Machine {
            topic: route.topic,
            topic_name: topic.to_owned(),
            options,
            links: BTreeMap::new(),
            assignments: (0..count).map(assignment).collect(),
            by_identity: route.by_identity,
            key_hash: route.key_hash,
            keyless: ((common.random)() % u64::from(count)) as usize,
            common,
            next_route: None,
            moves: Moves::default(),
            lacks_leader: false,
            next_number: 1,
            next_lookup: Some(now),
            closed: None,
            ticker,
            ticker_asleep: false,
        };
        machine.follow(route, now);
        machine
    }

    /// Takes note of the most bytes that the server allows a batch.
    pub fn limit_batches(&mut self, bytes: usize) {
        self.assignments.iter_mut().for_each(|assigned| assigned.partition.limit_bytes = bytes);
    }

    #[inline]
    pub fn has_room(&self, bytes: usize) -> bool {
        self.common.buffered_bytes == 0 || self.common.buffered_bytes + bytes <= self.options.buffer_bytes
    }

    /// Why no more events may be offered.
    pub fn closed(&self) -> Option<&Error> {
        self.closed.as_ref()
    }

    /// What has been accepted is still sent.
    pub fn close(&mut self) {
        self.closed.get_or_insert(Error::Closed);
        self.ticker.wake_by_ref();
    }

    /// Whether it is closed, and every event has its result.
    pub fn is_finished(&self) -> bool {
        self.closed.is_some() && self.common.buffered_bytes == 0
    }

    /// The first failure since the last call.
    pub fn take_failure(&mut self) -> Option<PublishError> {
        self.common.first_failure.take()
    }

    /// Adds an event to its partition's batch. If that is full it is sealed instead, and the error is its size.
    ///
    /// The caller then yields, and offers the event again. A batch that was opened first would leave during that
    /// pause, with one event in it. Most events do not read the clock.
    pub fn offer(&mut self, event: EventRef<'_>, now: impl Fn() -> Instant) -> Result<Receipt, usize> {
        self.place(event, now, Receipt::new)
    }

    /// As [`Machine::offer`], with the receipt added to `receipts`.
    #[inline]
    pub fn offer_among(
        &mut self,
        event: EventRef<'_>,
        now: impl Fn() -> Instant,
        receipts: &mut Receipts,
    ) -> Result<(), usize> {
        self.place(event, now, |outcome, partition, index| receipts.push(outcome, partition, index))
    }

    #[inline]
    fn place<R>(
        &mut self,
        event: EventRef<'_>,
        now: impl Fn() -> Instant,
        receipt: impl FnOnce(&Arc<Outcome>, PartitionId, u32) -> R,
    ) -> Result<R, usize> {
        let count = self.assignments.len() as u32;
        let keyed = match event.partition_key() {
            Some(key) => Some(self.key_hash.partition(key.as_bytes(), count)),
            None if self.by_identity => Some(partition_for_identity(event.source(), event.id(), count)),
            None => None,
        };
        let index = keyed.map_or(self.keyless, |partition| partition.0 as usize);
        let open_bytes = self.assignments[index].partition.open_bytes();
        if open_bytes > 0 && open_bytes + event.size() > self.options.batch_bytes {
            self.seal(index, now());
            return Err(open_bytes);
        }
        let (outcome, place) = self.assignments[index].partition.push(event, &now, &mut self.common);
        let receipt = receipt(outcome, PartitionId(index as u32), place);
        if open_bytes == 0 {
            self.schedule(index, now());
        }
        if std::mem::take(&mut self.ticker_asleep) {
            self.ticker.wake_by_ref();
        }
        Ok(receipt)
    }

    fn seal(&mut self, index: usize, now: Instant) {
        self.assignments[index].partition.seal();
        self.schedule(index, now);
        if index == self.keyless {
            self.move_keyless(now);
        }
    }

    /// Moves on to the next partition, passing over those whose leader is missing or in doubt.
    fn move_keyless(&mut self, now: Instant) {
        let count = self.assignments.len();
        let is_healthy = |index: &usize| {
            let link = self.assignments[*index].link.and_then(|id| self.links.get(&id));
            link.is_some_and(|link| link.last_error.is_none() && !link.is_suspect(now))
        };
        let next = (1..=count).map(|step| (self.keyless + step) % count).find(is_healthy);
        self.keyless = next.unwrap_or((self.keyless + 1) % count);
    }

    /// Seals every open batch, and gives receipts that resolve after everything accepted so far.
    pub fn flush(&mut self, now: Instant) -> Vec<Receipt> {
        for index in 0..self.assignments.len() {
            if self.assignments[index].partition.open_bytes() > 0 {
                self.seal(index, now);
            }
        }
        let last = self.assignments.iter().filter_map(|assigned| assigned.partition.last_receipt());
        last.chain(self.moves.last_receipts()).collect()
    }

    fn schedule(&mut self, index: usize, now: Instant) {
        let assigned = &mut self.assignments[index];
        let Some(link) = assigned.link.and_then(|id| self.links.get_mut(&id)).filter(|_| !assigned.queued) else {
            return;
        };
        match assigned.partition.due(now, self.options.linger) {
            Due::Now => {
                assigned.queued = true;
                link.ready.push_back(index);
            }
            Due::At(at) if assigned.timer.is_none_or(|timer| at < timer) => {
                assigned.timer = Some(at);
                link.timers.push(Reverse((at, index)));
            }
            Due::At(_) | Due::Never => return,
        }
        link.waker.wake_by_ref();
    }

    /// Writes the link's next frames, and tells when to call again unless the link is woken first.
    pub fn fill(&mut self, id: LinkId, window: Window, now: Instant, outbox: &mut Outbox) -> Option<Instant> {
        while let Some(&Reverse((at, index))) = self.links.get(&id)?.timers.peek().filter(|timer| timer.0.0 <= now) {
            self.links.get_mut(&id)?.timers.pop();
            if self.assignments[index].timer == Some(at) {
                self.assignments[index].timer = None;
                self.schedule(index, now);
            }
        }
        while outbox.len() < WRITE_BYTES {
            let link = self.links.get_mut(&id)?;
            let Some(&index) = link.ready.front() else { break };
            let assigned = &mut self.assignments[index];
            if assigned.partition.due(now, self.options.linger) == Due::Now {
                let bytes = assigned.partition.next_bytes();
                if !window.admits(link.in_flight.len(), link.in_flight_bytes, bytes) {
                    // Nothing can go before an answer comes, and that wakes the link.
                    return None;
                }
                let request = self.next_number;
                self.next_number += 1;
                let was_open = assigned.partition.open_bytes() > 0;
                let batch = assigned.partition.send(request);
                let (may_schedule, batch) = (batch.may_have(weirline_record::DELIVER_AFTER), batch.into_bytes());
                link.in_flight.insert(request, (index, batch.len()));
                link.in_flight_bytes += batch.len();
                let partition = PartitionId(index as u32);
                ClientFrame::Publish { request, topic: self.topic, partition, batch, may_schedule }.encode(outbox);
                if index == self.keyless && was_open && assigned.partition.open_bytes() == 0 {
                    self.move_keyless(now);
                }
            }
            self.links.get_mut(&id)?.ready.pop_front();
            self.assignments[index].queued = false;
            self.schedule(index, now);
        }
        self.links.get(&id)?.timers.peek().map(|timer| timer.0.0)
    }

    pub fn answer(&mut self, id: LinkId, request: u64, answer: Result<Placement, Failure>, now: Instant) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let Some((index, bytes)) = link.in_flight.remove(&request) else { return };
        link.in_flight_bytes -= bytes;
        link.quiet_since = None;
        link.backoff.reset();
        if !link.ready.is_empty() {
            link.waker.wake_by_ref();
        }
        let grown = answer.as_ref().ok().and_then(|placement| placement.grown.as_ref());
        self.common.route_stale |=
            grown.is_some_and(|it| it.partitions as usize > self.partitions() || self.lacks_leader);
        self.assignments[index].partition.answer(request, answer, now, &mut self.common);
        self.schedule(index, now);
        self.share_out(now);
        if self.common.route_stale {
            self.ticker.wake_by_ref();
        }
    }

    /// Each of these needs a task, which ends once its link is no longer among them.
    pub fn links(&self) -> impl Iterator<Item = (LinkId, &Target)> {
        self.links.iter().map(|(id, link)| (*id, &link.target))
    }

    /// `waker` is woken when [`Machine::connect_due`] or [`Machine::fill`] may have news for the link.
    pub fn watch_link(&mut self, id: LinkId, waker: Waker) {
        if let Some(link) = self.links.get_mut(&id) {
            link.waker = waker;
        }
    }

    /// When a link that has no connection is to make one.
    pub fn connect_due(&self, id: LinkId, now: Instant) -> Due {
        self.links.get(&id).map_or(Due::Never, |link| link.connect_due(now))
    }

    /// Asks every link to connect.
    pub fn want_links(&mut self) {
        for link in self.links.values_mut().filter(|link| !link.connected) {
            link.wanted = true;
            link.waker.wake_by_ref();
        }
    }

    /// Whether a link that was asked to connect has neither done so nor failed.
    pub fn is_connecting(&self) -> bool {
        self.links.values().any(|link| link.wanted)
    }

    pub fn link_connected(&mut self, id: LinkId) {
        if let Some(link) = self.links.get_mut(&id) {
            (link.last_error, link.connected, link.wanted) = (None, true, false);
        }
    }

    /// The link's connection broke or could not be made. Its batches go again, unless that would be in vain.
    pub fn link_failed(&mut self, id: LinkId, error: Error, now: Instant) {
        let Some(link) = self.links.get_mut(&id) else { return };
        link.fail(error.clone(), now, (self.common.random)());
        for index in 0..self.assignments.len() {
            let assigned = &mut self.assignments[index];
            if assigned.link == Some(id) {
                (assigned.queued, assigned.timer) = (false, None);
                assigned.partition.rewind();
                if !error.is_transient() {
                    assigned.partition.fail_all(&error, &mut self.common);
                }
                self.schedule(index, now);
            }
        }
        self.moves.resolve();
        self.common.route_stale = true;
        self.ticker.wake_by_ref();
    }

    /// Ends the lookup that a tick asked for. Tick again after it, since the links may have changed.
    pub fn route_found(&mut self, found: Result<Route, Error>, now: Instant) {
        self.next_lookup = Some(now + LOOKUP_PAUSE);
        match found {
            Ok(route) if route.topic == self.topic => {
                let is_new = route.leaders.len() > self.assignments.len() || (route.by_identity && !self.by_identity);
                self.follow(&route, now);
                if is_new && route.leaders.len() >= self.partitions() {
                    self.assignments.iter_mut().for_each(|assigned| assigned.partition.is_winding_up = true);
                    self.next_route = Some(route);
                    self.share_out(now);
                }
            }
            Ok(_) => {
                let detail = format!("topic {:?} was deleted and made again; it needs a new producer", self.topic_name);
                let error = Error::Server(Failure::new(Code::NotFound, detail));
                self.fail_all(&error);
                self.closed = Some(error);
            }
            Err(error) if error.is_transient() => tracing::debug!(%error, "no node gave a route"),
            Err(error) => self.fail_all(&error),
        }
    }

    /// The most that the topic is known to have.
    fn partitions(&self) -> usize {
        self.next_route.as_ref().map_or(self.assignments.len(), |route| route.leaders.len())
    }

    /// Goes over to the next route, if there is one and no batch is in doubt.
    fn share_out(&mut self, now: Instant) {
        let is_wound_up = |assigned: &Assignment| assigned.partition.is_wound_up();
        if let Some(route) = self.next_route.take_if(|_| self.assignments.iter().all(is_wound_up)) {
            let take = |assigned: &mut Assignment| assigned.partition.take_unsent(&mut self.common);
            let unsent: Vec<Vec<Unsent>> = self.assignments.iter_mut().map(take).collect();
            let limit_bytes = self.assignments[0].partition.limit_bytes;
            for id in self.assignments.len()..route.leaders.len() {
                self.assignments.push(Assignment::new(Partition::new(PartitionId(id as u32), &mut self.common)));
            }
            self.limit_batches(limit_bytes);
            // The old partitions may have moved since that route was found.
            let mut leaders = route.leaders;
            leaders[..unsent.len()].fill(None);
            self.follow(&Route { leaders, ..route }, now);
            for batches in unsent {
                let moved = batches.into_iter().map(|unsent| self.offer_again(unsent)).collect();
                self.moves.add(moved);
            }
            (0..self.assignments.len()).for_each(|index| self.schedule(index, now));
            self.ticker.wake_by_ref();
        }
        self.moves.resolve();
    }

    /// The events keep their deadline.
    fn offer_again(&mut self, unsent: Unsent) -> Moved {
        let mut receipts = VecDeque::with_capacity(unsent.batch.count() as usize);
        for block in unsent.batch.blocks() {
            for event in block.open().expect("this producer has built it").iter() {
                // A keyless event may find a full batch in each partition. Every refusal seals one.
                receipts.push_back(loop {
                    if let Ok(receipt) = self.offer(event, || unsent.since) {
                        break receipt;
                    }
                });
            }
        }
        Moved::new(unsent, receipts)
    }

    /// Moves partitions to their leaders. One without a known leader stays where it is.
    fn follow(&mut self, route: &Route, now: Instant) {
        self.by_identity = route.by_identity;
        for (index, leader) in route.leaders.iter().enumerate().take(self.assignments.len()) {
            let Some(leader) = leader else { continue };
            let id = self.link_to(leader);
            let assigned = &mut self.assignments[index];
            let old = assigned.link.replace(id);
            if old == Some(id) {
                continue;
            }
            if let Some(old) = old.and_then(|old| self.links.get_mut(&old)) {
                old.ready.retain(|queued| *queued != index);
                old.timers.retain(|timer| timer.0.1 != index);
            }
            (assigned.queued, assigned.timer) = (false, None);
            assigned.partition.rewind();
            self.schedule(index, now);
        }
        self.lacks_leader = self.assignments.iter().any(|assigned| assigned.link.is_none());
        self.links.retain(|id, _| self.assignments.iter().any(|assigned| assigned.link == Some(*id)));
    }

    fn link_to(&mut self, target: &Target) -> LinkId {
        if let Some((id, _)) = self.links.iter().find(|(_, link)| link.target == *target) {
            return *id;
        }
        let id = LinkId(self.next_number);
        self.next_number += 1;
        self.links.insert(id, Link::new(target.clone()));
        id
    }

    /// Applies the deadlines, and decides whether the route is in doubt. `nodes` is the size of the cluster.
    pub fn tick(&mut self, now: Instant, nodes: usize) -> Tick {
        self.expire(now);
        self.share_out(now);
        for link in self.links.values_mut() {
            link.quiet_since = link.has_work().then(|| link.quiet_since.unwrap_or(now));
        }
        let suspects: Vec<_> =
            self.links.values().filter(|link| link.is_suspect(now)).map(|link| link.target.node).collect();
        // On a lone node, silence cannot mean that the leader has moved.
        let doubted = self.common.route_stale || (!suspects.is_empty() && nodes > 1);
        let looks_up = self.next_lookup.take_if(|at| doubted && *at <= now).is_some();
        self.common.route_stale &= !looks_up;
        self.ticker_asleep = self.common.buffered_bytes == 0;
        Tick { lookup: looks_up.then_some(suspects), again_at: (!self.ticker_asleep).then(|| now + TICK) }
    }

    fn expire(&mut self, now: Instant) {
        for index in 0..self.assignments.len() {
            let assigned = &mut self.assignments[index];
            if assigned.partition.is_empty() {
                continue;
            }
            let link = assigned.link.and_then(|id| self.links.get(&id));
            self.common.route_stale |= link.is_none();
            let obstacle = || match link {
                Some(Link { last_error: Some(error), .. }) => error.to_string(),
                Some(link) => format!("no answer from {}", link.target),
                None => "it has no leader".to_owned(),
            };
            assigned.partition.expire(now, self.options.deadline, obstacle, &mut self.common);
            self.schedule(index, now);
        }
    }

    pub fn fail_all(&mut self, cause: &Error) {
        for assigned in &mut self.assignments {
            assigned.partition.fail_all(cause, &mut self.common);
        }
        self.moves.resolve();
    }
}
