//! A consumer's books: the runs that wait for the application, and each connection's credit. No I/O.
//!
//! What a node has been allowed and what it has sent but the application has not taken never exceed the prefetch
//! limits, nor, together with what was taken, `max_events`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use weirline_record::{Block, BlockError};
use weirline_wire::{ClientFrame, DeliveryRange, Gap, Outbox, Settlement, TopicPartition};

use super::delivery::LinkId;
use super::settle::{Confirmation, Settlements};
use super::{ConsumerOptions, DeliveryId};
use crate::Error;

/// Beyond this many untaken gaps, a new one widens its partition's last.
const MOST_GAPS: usize = 4096;
/// The least time between two extends of the runs that wait.
const VOUCH_PERIOD: Duration = Duration::from_millis(500);

pub(super) struct Run {
    pub link: LinkId,
    pub range: DeliveryRange,
    /// Opened only when the application gets to them.
    pub events: Block,
    /// In a subscription over many topics.
    pub source: Option<Arc<TopicPartition>>,
}

/// The books of one connection.
#[derive(Default)]
pub(super) struct Link {
    pub wake: Arc<Notify>,
    pub attached: bool,
    /// Granted and not yet taken by the application, whether still at the server or waiting here.
    lent_events: u64,
    /// Below zero when a server's last event was larger than the rest of its credit.
    lent_bytes: i64,
    /// The part of `lent_events` that has not arrived.
    unused_events: u64,
    /// Delivered, taken by the application and not settled, as far as counting tells.
    held_events: u64,
    /// The application has taken a run since it last waited for one.
    was_fed: bool,
    /// The application waits for more while it holds deliveries, and the node has yet to hear of it.
    is_hungry: bool,
    /// The consumer closes while the application holds nothing of this node's, which has yet to hear of it.
    is_leaving: bool,
}

pub(super) struct State {
    pub options: ConsumerOptions,
    pub links: BTreeMap<LinkId, Link>,
    pub settlements: Settlements,
    /// Each with its topic, if the subscription has many.
    pub gaps: Vec<(Option<String>, Gap)>,
    /// Set once nothing more is taken or settled.
    pub ended: Option<Error>,
    pub reader: Option<Waker>,
    runs: VecDeque<Run>,
    vouched_at: Option<Instant>,
    /// Events that the application may still take.
    remaining: u64,
}

impl State {
    pub fn new(options: ConsumerOptions) -> State {
        State {
            remaining: options.max_events.unwrap_or(u64::MAX),
            options,
            links: BTreeMap::new(),
            settlements: Settlements::default(),
            gaps: Vec::new(),
            ended: None,
            reader: None,
            runs: VecDeque::new(),
            vouched_at: None,
        }
    }

    pub fn is_spent(&self) -> bool {
        self.remaining == 0
    }

    pub fn wake_links(&self) {
        self.links.values().for_each(|link| link.wake.notify_one());
    }

    /// The credit worth sending now: half a window or more, or the last of `max_events`.
    fn credit_due(&self, link: &Link) -> Option<(u32, u32)> {
        let (window_events, window_bytes) = (u64::from(self.options.prefetch_events), self.options.prefetch_bytes);
        let allowed = window_events.min(self.remaining);
        let events = allowed.saturating_sub(link.lent_events);
        let bytes = (i64::from(window_bytes) - link.lent_bytes).clamp(0, u32::MAX.into());
        let due = (events > 0 && events * 2 >= allowed) || (bytes > 0 && bytes * 2 >= window_bytes.into());
        let is_wanted = self.options.read_ahead || self.reader.is_some();
        (due && is_wanted && allowed > 0 && self.ended.is_none()).then_some((events as u32, bytes as u32))
    }

    /// Writes the frames that the connection should send, and tells when those that it holds back are due.
    pub fn fill(&mut self, id: LinkId, now: Instant, outbox: &mut Outbox) -> Option<Instant> {
        if self.links.get_mut(&id).is_some_and(|link| std::mem::take(&mut link.is_leaving)) {
            ClientFrame::Leave.encode(outbox);
        }
        // Any node can tell that a delivery of a node which has gone is stale.
        let is_attached = |node| self.links.keys().any(|link| link.node == node);
        let stands_in =
            |maker: LinkId| !self.links.contains_key(&maker) && (maker.node == id.node || !is_attached(maker.node));
        let serves = |maker| maker == id || stands_in(maker);
        let credit = self.links.get(&id).and_then(|link| self.credit_due(link));
        let is_quiet = credit.is_none() && self.ended.is_none() && self.links.get(&id).is_some_and(|it| !it.is_hungry);
        let held_until = self.settlements.can_wait(id, serves, now).filter(|_| is_quiet);
        if held_until.is_none() {
            self.settlements.fill(id, serves, now, outbox);
        }
        if let (Some((events, bytes)), Some(link)) = (credit, self.links.get_mut(&id)) {
            link.lent_events += u64::from(events);
            link.unused_events += u64::from(events);
            link.lent_bytes += i64::from(bytes);
            ClientFrame::Credit { events, bytes }.encode(outbox);
        }
        if self.links.get_mut(&id).is_some_and(|link| std::mem::take(&mut link.is_hungry)) {
            ClientFrame::Credit { events: 0, bytes: 0 }.encode(outbox);
        }
        held_until
    }

    /// Notes that the application waits for a delivery. If it holds others meanwhile, it works in parallel or gathers
    /// a batch, which a node cannot tell from a slow application unless it is told.
    pub fn starve(&mut self) {
        for link in self.links.values_mut() {
            if std::mem::take(&mut link.was_fed) && link.held_events > 0 {
                link.is_hungry = true;
                link.wake.notify_one();
            }
        }
    }

    /// Queues a settlement, and gives its confirmation.
    pub fn settle(&mut self, id: DeliveryId, settlement: Settlement) -> Confirmation {
        if let Some(link) = self.links.get_mut(&id.link).filter(|_| settlement != Settlement::Extend) {
            link.held_events = link.held_events.saturating_sub(id.range.count.into());
        }
        let sender = self.links.get(&id.link).map(|link| &link.wake);
        let (confirmation, is_new) = self.settlements.push(id, settlement, sender);
        if is_new {
            self.wake_links();
        }
        confirmation
    }

    /// Passes the application's progress on to the nodes whose deliveries wait behind another node's. Each sees only its
    /// own settlements, and would take the wait for a hang.
    pub fn vouch(&mut self, now: impl FnOnce() -> Instant) {
        if self.links.len() < 2 || self.runs.is_empty() {
            return;
        }
        let now = now();
        if self.vouched_at.is_none_or(|at| now >= at + VOUCH_PERIOD) {
            self.vouched_at = Some(now);
            self.prefetched().into_iter().for_each(|id| drop(self.settle(id, Settlement::Extend)));
        }
    }

    /// Hands back what the application never saw: the rest of its `current` run, and those that wait.
    pub fn release_unread(&mut self, current: Option<DeliveryId>) {
        if self.ended.is_none() {
            let release = |state: &mut State, id| drop(state.settle(id, Settlement::Release { delay_ms: None }));
            current.into_iter().for_each(|id| release(self, id));
            // Releases cannot name the deliveries that are on their way, or that the node sends in their place.
            self.links.values_mut().for_each(|link| link.is_leaving = link.held_events == 0);
            self.prefetched().into_iter().for_each(|id| release(self, id));
        }
    }

    pub fn receive(&mut self, run: Run) -> Result<(), Error> {
        if run.events.count() != run.range.count {
            return Err(Error::Protocol("a block has not as many events as its range".to_owned()));
        }
        let Some(link) = self.links.get_mut(&run.link) else { return Ok(()) };
        let unused = link.unused_events.checked_sub(run.range.count.into());
        link.unused_events = unused.ok_or_else(|| Error::Protocol("deliveries exceed their credit".to_owned()))?;
        self.runs.push_back(run);
        self.wake_reader();
        Ok(())
    }

    pub fn receive_gap(&mut self, topic: Option<String>, gap: Gap) {
        tracing::warn!(topic = topic.as_deref(), partition = %gap.partition, from = %gap.from, to = %gap.to, "retention dropped unsettled events");
        let is_full = self.gaps.len() >= MOST_GAPS;
        match self.gaps.iter_mut().rev().find(|last| (&last.0, last.1.partition) == (&topic, gap.partition)) {
            Some((_, last)) if is_full || last.to == gap.from => {
                (last.from, last.to) = (last.from.min(gap.from), last.to.max(gap.to));
            }
            _ => self.gaps.push((topic, gap)),
        }
    }

    /// The runs that the application has yet to take.
    pub fn prefetched(&self) -> Vec<DeliveryId> {
        self.runs.iter().map(|run| DeliveryId { link: run.link, range: run.range }).collect()
    }

    /// Hands the next run to the application, and tells whether that made credit due.
    pub fn take(&mut self) -> Option<(Run, bool)> {
        let run = self.runs.pop_front()?;
        self.remaining -= u64::from(run.range.count);
        let link = self.links.get_mut(&run.link).expect("a lost link's runs are dropped with it");
        link.lent_events -= u64::from(run.range.count);
        link.held_events += u64::from(run.range.count);
        link.was_fed = true;
        link.lent_bytes -= run.events.size() as i64;
        let link = &self.links[&run.link];
        let due = self.credit_due(link).is_some();
        if due {
            link.wake.notify_one();
        }
        Some((run, due))
    }

    /// Hands back a run that was taken and cannot be opened. The node then opens it itself, and if that fails too, its
    /// events become dead letters.
    pub fn refuse(&mut self, id: DeliveryId, cause: BlockError) {
        tracing::warn!(partition = %id.range.cursor.partition, offset = %id.range.offset, "a delivery is refused: {cause}");
        self.remaining += u64::from(id.range.count);
        drop(self.settle(id, Settlement::Nack { delay_ms: Some(0), reason: Some(cause.to_string()) }));
        self.wake_links();
    }

    /// The node has handed on this connection's deliveries, so those that still wait here would only be duplicates.
    pub fn link_lost(&mut self, id: LinkId, now: Instant) {
        self.links.remove(&id);
        self.runs.retain(|run| run.link != id);
        self.settlements.link_lost(id, now);
        self.wake_links();
    }

    /// Takes no more deliveries or settlements. Those already made are still sent.
    pub fn end(&mut self, why: Error) {
        self.ended.get_or_insert(why);
        self.wake_reader();
        self.wake_links();
    }

    fn wake_reader(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }
}
