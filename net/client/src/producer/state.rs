//! A producer's books: which partition an event goes to, and which batch each connection sends next. No I/O.
//!
//! A partition has batches in flight on at most one link, and a link stays within the window that its server gave.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use weirline_record::{EventRef, NodeId, PartitionId, TopicId, partition_for_identity, partition_for_key};
use weirline_wire::{ClientFrame, Failure, Outbox, Placement, Route, Target, Window};

use super::ProducerOptions;
use super::partition::{Due, Ledger, Partition};
use super::receipt::Receipt;
use crate::Error;

/// A link takes this much at a time, so that the open batches behind it go on growing.
const WRITE_BYTES: usize = 512 * 1024;
/// A leader that has answered nothing for this long is suspected, and other nodes are asked for the route.
const SUSPECT_AFTER: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LinkId(u64);

/// The books of one connection to one core.
pub(super) struct Link {
    pub target: Target,
    pub wake: Arc<Notify>,
    ready: VecDeque<usize>,
    timers: BinaryHeap<Reverse<(Instant, usize)>>,
    /// Request to partition and size.
    in_flight: BTreeMap<u64, (usize, usize)>,
    in_flight_bytes: usize,
    quiet_since: Option<Instant>,
    last_error: Option<Error>,
    connected: bool,
    /// It is to connect even without work.
    wanted: bool,
}

impl Link {
    /// Keyless events avoid a link that has failed, so it must find out by itself that its node is back.
    pub fn should_connect(&self) -> bool {
        self.wanted || self.has_work() || self.last_error.as_ref().is_some_and(Error::is_transient)
    }

    fn has_work(&self) -> bool {
        !(self.ready.is_empty() && self.timers.is_empty() && self.in_flight.is_empty())
    }

    fn is_suspect(&self, now: Instant) -> bool {
        self.quiet_since.is_some_and(|since| now.saturating_duration_since(since) >= SUSPECT_AFTER)
    }
}

struct Lane {
    partition: Partition,
    link: Option<LinkId>,
    /// It is in its link's `ready`.
    queued: bool,
    /// Its earliest entry in its link's `timers`.
    timer: Option<Instant>,
}

pub(super) struct State {
    pub topic: TopicId,
    pub ledger: Ledger,
    pub links: BTreeMap<LinkId, Link>,
    /// Set once no more events are taken.
    pub closed: Option<Error>,
    pub supervisor_asleep: bool,
    options: ProducerOptions,
    by_identity: bool,
    lanes: Vec<Lane>,
    /// The partition that takes keyless events until its batch is sealed.
    keyless: usize,
    next_number: u64,
}

impl State {
    pub fn new(route: &Route, options: ProducerOptions, now: Instant) -> State {
        let lane = |id| Lane { partition: Partition::new(PartitionId(id)), link: None, queued: false, timer: None };
        let mut state = State {
            topic: route.topic,
            ledger: Ledger::default(),
            links: BTreeMap::new(),
            closed: None,
            supervisor_asleep: false,
            options,
            by_identity: route.by_identity,
            lanes: (0..route.leaders.len() as u32).map(lane).collect(),
            keyless: fastrand::usize(..route.leaders.len()),
            next_number: 1,
        };
        state.follow(route, now);
        state
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.ledger.buffered_bytes == 0 || self.ledger.buffered_bytes + bytes <= self.options.buffer_bytes
    }

    /// Adds an event to its partition's batch. If that is full it is sealed instead, and the error is its size.
    ///
    /// The caller then yields, and offers the event again. A batch that was opened first would leave during that
    /// pause, with one event in it.
    pub fn offer(&mut self, event: EventRef<'_>) -> Result<Receipt, usize> {
        let count = self.lanes.len() as u32;
        let keyed = match event.partition_key() {
            Some(key) => Some(partition_for_key(key, count)),
            None if self.by_identity => Some(partition_for_identity(event.source(), event.id(), count)),
            None => None,
        };
        let index = keyed.map_or(self.keyless, |partition| partition.0 as usize);
        let open_bytes = self.lanes[index].partition.open_bytes();
        if open_bytes > 0 && open_bytes + event.encoded().len() > self.options.batch_bytes {
            self.seal(index, Instant::now());
            return Err(open_bytes);
        }
        let receipt = self.lanes[index].partition.push(event, Instant::now, &mut self.ledger);
        if open_bytes == 0 {
            self.schedule(index, Instant::now());
        }
        Ok(receipt)
    }

    fn seal(&mut self, index: usize, now: Instant) {
        self.lanes[index].partition.seal();
        self.schedule(index, now);
        if index == self.keyless {
            self.move_keyless(now);
        }
    }

    /// Moves on to the next partition, passing over those whose leader is missing or in doubt.
    fn move_keyless(&mut self, now: Instant) {
        let count = self.lanes.len();
        let is_healthy = |index: &usize| {
            let link = self.lanes[*index].link.and_then(|id| self.links.get(&id));
            link.is_some_and(|link| link.last_error.is_none() && !link.is_suspect(now))
        };
        let next = (1..=count).map(|step| (self.keyless + step) % count).find(is_healthy);
        self.keyless = next.unwrap_or((self.keyless + 1) % count);
    }

    /// Seals every open batch, and gives receipts that resolve after everything accepted so far.
    pub fn flush(&mut self, now: Instant) -> Vec<Receipt> {
        for index in 0..self.lanes.len() {
            if self.lanes[index].partition.open_bytes() > 0 {
                self.seal(index, now);
            }
        }
        self.lanes.iter().filter_map(|lane| lane.partition.last_receipt()).collect()
    }

    fn schedule(&mut self, index: usize, now: Instant) {
        let lane = &mut self.lanes[index];
        let Some(link) = lane.link.and_then(|id| self.links.get_mut(&id)).filter(|_| !lane.queued) else { return };
        match lane.partition.due(now, self.options.linger) {
            Due::Now => {
                lane.queued = true;
                link.ready.push_back(index);
            }
            Due::At(at) if lane.timer.is_none_or(|timer| at < timer) => {
                lane.timer = Some(at);
                link.timers.push(Reverse((at, index)));
            }
            Due::At(_) | Due::Never => return,
        }
        link.wake.notify_one();
    }

    /// Writes the link's next frames, and tells when to call again unless the link is woken first.
    pub fn fill(&mut self, id: LinkId, window: Window, now: Instant, outbox: &mut Outbox) -> Option<Instant> {
        while let Some(&Reverse((at, index))) = self.links.get(&id)?.timers.peek().filter(|timer| timer.0.0 <= now) {
            self.links.get_mut(&id)?.timers.pop();
            if self.lanes[index].timer == Some(at) {
                self.lanes[index].timer = None;
                self.schedule(index, now);
            }
        }
        while outbox.len() < WRITE_BYTES {
            let link = self.links.get_mut(&id)?;
            let Some(&index) = link.ready.front() else { break };
            let lane = &mut self.lanes[index];
            if lane.partition.due(now, self.options.linger) == Due::Now {
                let bytes = lane.partition.next_bytes();
                if !window.admits(link.in_flight.len(), link.in_flight_bytes, bytes) {
                    // Nothing can go before an answer comes, and that wakes the link.
                    return None;
                }
                let request = self.next_number;
                self.next_number += 1;
                let was_open = lane.partition.open_bytes() > 0;
                let batch = lane.partition.send(request).bytes().clone();
                link.in_flight.insert(request, (index, batch.len()));
                link.in_flight_bytes += batch.len();
                let partition = PartitionId(index as u32);
                ClientFrame::Publish { request, topic: self.topic, partition, batch }.encode(outbox);
                if index == self.keyless && was_open && lane.partition.open_bytes() == 0 {
                    self.move_keyless(now);
                }
            }
            self.links.get_mut(&id)?.ready.pop_front();
            self.lanes[index].queued = false;
            self.schedule(index, now);
        }
        self.links.get(&id)?.timers.peek().map(|timer| timer.0.0)
    }

    pub fn answer(&mut self, id: LinkId, request: u64, answer: Result<Placement, Failure>, now: Instant) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let Some((index, bytes)) = link.in_flight.remove(&request) else { return };
        link.in_flight_bytes -= bytes;
        link.quiet_since = None;
        if !link.ready.is_empty() {
            link.wake.notify_one();
        }
        self.lanes[index].partition.answer(request, answer, now, &mut self.ledger);
        self.schedule(index, now);
    }

    /// Asks every link to connect.
    pub fn want_links(&mut self) {
        for link in self.links.values_mut().filter(|link| !link.connected) {
            link.wanted = true;
            link.wake.notify_one();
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
        link.in_flight.clear();
        link.in_flight_bytes = 0;
        link.ready.clear();
        link.timers.clear();
        (link.last_error, link.connected, link.wanted) = (Some(error.clone()), false, false);
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            if lane.link == Some(id) {
                (lane.queued, lane.timer) = (false, None);
                lane.partition.rewind();
                if !error.is_transient() {
                    lane.partition.fail_all(&error, &mut self.ledger);
                }
                self.schedule(index, now);
            }
        }
        self.ledger.route_stale = true;
    }

    /// Moves partitions to their leaders. One without a known leader stays where it is.
    pub fn follow(&mut self, route: &Route, now: Instant) {
        self.by_identity = route.by_identity;
        for (index, leader) in route.leaders.iter().enumerate().take(self.lanes.len()) {
            let Some(leader) = leader else { continue };
            let id = self.link_to(leader);
            let lane = &mut self.lanes[index];
            let old = lane.link.replace(id);
            if old == Some(id) {
                continue;
            }
            if let Some(old) = old.and_then(|old| self.links.get_mut(&old)) {
                old.ready.retain(|queued| *queued != index);
                old.timers.retain(|timer| timer.0.1 != index);
            }
            (lane.queued, lane.timer) = (false, None);
            lane.partition.rewind();
            self.schedule(index, now);
        }
        self.links.retain(|id, _| self.lanes.iter().any(|lane| lane.link == Some(*id)));
    }

    fn link_to(&mut self, target: &Target) -> LinkId {
        if let Some((id, _)) = self.links.iter().find(|(_, link)| link.target == *target) {
            return *id;
        }
        let id = LinkId(self.next_number);
        self.next_number += 1;
        let link = Link {
            target: target.clone(),
            wake: Arc::default(),
            ready: VecDeque::new(),
            timers: BinaryHeap::new(),
            in_flight: BTreeMap::new(),
            in_flight_bytes: 0,
            quiet_since: None,
            last_error: None,
            connected: false,
            wanted: false,
        };
        self.links.insert(id, link);
        id
    }

    /// Applies the deadlines, and gives the nodes that have gone quiet.
    pub fn tick(&mut self, now: Instant) -> Vec<NodeId> {
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            if lane.partition.is_empty() {
                continue;
            }
            let link = lane.link.and_then(|id| self.links.get(&id));
            self.ledger.route_stale |= link.is_none();
            let obstacle = || match link {
                Some(Link { last_error: Some(error), .. }) => error.to_string(),
                Some(link) => format!("no answer from {}", link.target),
                None => "it has no leader".to_owned(),
            };
            lane.partition.expire(now, self.options.deadline, obstacle, &mut self.ledger);
            self.schedule(index, now);
        }
        for link in self.links.values_mut() {
            link.quiet_since = link.has_work().then(|| link.quiet_since.unwrap_or(now));
        }
        self.links.values().filter(|link| link.is_suspect(now)).map(|link| link.target.node).collect()
    }

    pub fn fail_all(&mut self, cause: &Error) {
        for lane in &mut self.lanes {
            lane.partition.fail_all(cause, &mut self.ledger);
        }
    }
}
