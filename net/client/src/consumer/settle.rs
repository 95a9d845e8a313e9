//! Settlements, from the call to the confirmation. No I/O.
//!
//! Calls of one kind for one node are gathered into a group, which is one frame. A group is kept until it is
//! confirmed, and sent again after a broken connection: a settlement names its attempt, so a repeat is harmless.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use weirline_wire::{ClientFrame, DeliveryRange, Failure, Outbox, SETTLE_RANGES, Settlement, Status};

use super::delivery::{DeliveryId, LinkId};
use super::gather::{LONGEST_WAIT, MOST_EVENTS, Pace};
use crate::Error;
use crate::once::Once;

/// With this many groups unconfirmed on a connection, later calls gather instead of going at once.
/// A new stream's window opens in about ten groups, which must not have to wait for a slow disk.
const GATHER_BEHIND_GROUPS: usize = 16;
const MOST_GROUPS_IN_FLIGHT: usize = 128;
/// How far back a call looks for a group to join.
const JOIN_SEARCH_GROUPS: usize = 16;
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// What the calls of one group share.
#[derive(Debug, Default)]
pub(super) struct Outcome {
    pub result: Once<Result<Vec<Status>, Error>>,
    is_awaited: AtomicBool,
    /// Wakes the connection that sends the group.
    sender: Option<Arc<Notify>>,
}

impl Outcome {
    /// Ends the group's wait for company.
    pub fn hurry(&self) {
        if !self.is_awaited.swap(true, Ordering::Relaxed) {
            self.sender.iter().for_each(|sender| sender.notify_one());
        }
    }
}

/// Resolves once the settlement is durable, or has failed. Dropping it does not withdraw the settlement.
#[derive(Debug)]
pub struct Confirmation {
    outcome: Arc<Outcome>,
    index: usize,
    waiter: Option<usize>,
}

impl Confirmation {
    pub(super) fn failed(error: Error) -> Confirmation {
        let outcome = Arc::<Outcome>::default();
        outcome.result.resolve(Err(error));
        Confirmation { outcome, index: 0, waiter: None }
    }
}

impl Future for Confirmation {
    type Output = Result<Status, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Confirmation { outcome, index, waiter } = self.get_mut();
        let own_part = |result: &Result<Vec<Status>, Error>| Ok(result.as_ref().map_err(Clone::clone)?[*index]);
        outcome.hurry();
        outcome.result.poll(context, waiter).map(own_part)
    }
}

/// What a flush found, for the settlements since the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flushed {
    /// Deliveries whose ack or nack changed nothing, mostly because the cursor had moved to another node or boot.
    /// Their events may come again.
    pub stale: u64,
}

#[derive(PartialEq)]
enum Stage {
    /// Never sent, so it still takes calls.
    Open,
    Sent {
        via: LinkId,
        request: u64,
    },
    Again {
        at: Instant,
        obstacle: Option<Failure>,
    },
}

struct Group {
    link: LinkId,
    settlement: Settlement,
    ranges: Vec<DeliveryRange>,
    events: u64,
    outcome: Arc<Outcome>,
    since: Instant,
    stage: Stage,
}

#[derive(Default)]
pub(super) struct Settlements {
    /// Oldest first.
    groups: VecDeque<Group>,
    last_request: u64,
    paces: BTreeMap<LinkId, Pace>,
    flushed: Flushed,
    first_failure: Option<Error>,
}

impl Settlements {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Adds a call, and tells whether it began a group.
    pub fn push(
        &mut self,
        id: DeliveryId,
        settlement: Settlement,
        sender: Option<&Arc<Notify>>,
    ) -> (Confirmation, bool) {
        let takes = |group: &&mut Group| {
            (group.link, &group.settlement, &group.stage) == (id.link, &settlement, &Stage::Open)
                && group.ranges.len() < SETTLE_RANGES
        };
        if let Some(group) = self.groups.iter_mut().rev().take(JOIN_SEARCH_GROUPS).find(takes) {
            if !group.ranges.last_mut().is_some_and(|last| last.absorb(&id.range)) {
                group.ranges.push(id.range);
            }
            group.events += u64::from(id.range.count);
            if group.events == MOST_EVENTS {
                group.outcome.hurry();
            }
            let index = group.ranges.len() - 1;
            return (Confirmation { outcome: group.outcome.clone(), index, waiter: None }, false);
        }
        let outcome = Arc::new(Outcome { sender: sender.cloned(), ..Outcome::default() });
        self.groups.push_back(Group {
            link: id.link,
            settlement,
            ranges: vec![id.range],
            events: id.range.count.into(),
            outcome: outcome.clone(),
            since: Instant::now(),
            stage: Stage::Open,
        });
        (Confirmation { outcome, index: 0, waiter: None }, true)
    }

    /// Until when all that `via` has to send can wait: one group of acks that is small, and that nobody awaits.
    pub fn can_wait(&self, via: LinkId, serves: impl Fn(LinkId) -> bool, now: Instant) -> Option<Instant> {
        let is_unsent = |group: &&Group| !matches!(group.stage, Stage::Sent { .. }) && serves(group.link);
        let mut unsent = self.groups.iter().filter(is_unsent);
        let (group, None) = (unsent.next()?, unsent.next()) else { return None };
        let may_wait = (group.link, &group.settlement, &group.stage) == (via, &Settlement::Ack, &Stage::Open)
            && group.events < MOST_EVENTS
            && !group.outcome.is_awaited.load(Ordering::Relaxed)
            && self.paces.get(&via).is_some_and(|pace| pace.lets_acks_wait(now));
        Some(group.since + LONGEST_WAIT).filter(|&until| may_wait && now < until)
    }

    /// Notes what the node says with its answer to `request`, which must not have been taken yet.
    pub fn note_pace(&mut self, via: LinkId, request: u64, may_gather: bool, now: Instant) {
        let group = self.groups.iter().find(|group| group.stage == Stage::Sent { via, request });
        let acked = group.filter(|group| group.settlement == Settlement::Ack).map_or(0, |group| group.events);
        self.paces.entry(via).or_default().note(acked, may_gather, now);
    }

    /// Writes the groups that the connection to `via` should send: those whose node `serves` picks.
    pub fn fill(&mut self, via: LinkId, serves: impl Fn(LinkId) -> bool, now: Instant, outbox: &mut Outbox) {
        let is_in_flight = |group: &&Group| matches!(group.stage, Stage::Sent { via: id, .. } if id == via);
        let in_flight = self.groups.iter().filter(is_in_flight).count();
        if in_flight >= GATHER_BEHIND_GROUPS {
            return;
        }
        let is_due = |group: &&mut Group| match group.stage {
            Stage::Open => serves(group.link),
            Stage::Again { at, .. } => at <= now && serves(group.link),
            Stage::Sent { .. } => false,
        };
        for group in self.groups.iter_mut().filter(is_due).take(MOST_GROUPS_IN_FLIGHT - in_flight) {
            self.last_request += 1;
            let request = self.last_request;
            group.stage = Stage::Sent { via, request };
            ClientFrame::Settle { request, settlement: group.settlement.clone(), ranges: group.ranges.clone() }
                .encode(outbox);
        }
    }

    pub fn answer(&mut self, via: LinkId, request: u64, answer: Result<Vec<Status>, Failure>, now: Instant) {
        let Some(place) = self.groups.iter().position(|group| group.stage == Stage::Sent { via, request }) else {
            return;
        };
        let result = match answer {
            Ok(statuses) if statuses.len() == self.groups[place].ranges.len() => Ok(statuses),
            Ok(_) => Err(Error::Protocol("a confirmation has the wrong number of statuses".to_owned())),
            Err(failure) if failure.code.is_transient() => {
                self.groups[place].stage = Stage::Again { at: now + RETRY_AFTER, obstacle: Some(failure) };
                return;
            }
            Err(failure) => Err(Error::Server(failure)),
        };
        if let Some(group) = self.groups.remove(place) {
            self.complete(group, result);
        }
    }

    fn complete(&mut self, group: Group, result: Result<Vec<Status>, Error>) {
        match &result {
            Ok(_) if matches!(group.settlement, Settlement::Extend | Settlement::Release { .. }) => {}
            Ok(statuses) => {
                let stale = group.ranges.iter().zip(statuses).filter(|(_, status)| **status != Status::Ok);
                self.flushed.stale += stale.map(|(range, _)| u64::from(range.count)).sum::<u64>();
            }
            Err(error) => drop(self.first_failure.get_or_insert_with(|| error.clone())),
        }
        group.outcome.result.resolve(result);
    }

    pub fn link_lost(&mut self, id: LinkId, now: Instant) {
        self.paces.remove(&id);
        for group in &mut self.groups {
            if matches!(group.stage, Stage::Sent { via, .. } if via == id) {
                group.stage = Stage::Again { at: now, obstacle: None };
            }
        }
    }

    pub fn expire(&mut self, now: Instant, deadline: Duration) {
        while let Some(group) = self.groups.pop_front_if(|group| now.saturating_duration_since(group.since) >= deadline)
        {
            let obstacle = match &group.stage {
                Stage::Again { obstacle: Some(failure), .. } => failure.to_string(),
                _ => format!("no answer from node {}", group.link.node),
            };
            let error = Error::Timeout(format!("a settlement is unconfirmed after {deadline:?}: {obstacle}"));
            self.complete(group, Err(error));
        }
    }

    pub fn fail_all(&mut self, error: &Error) {
        while let Some(group) = self.groups.pop_front() {
            self.complete(group, Err(error.clone()));
        }
    }

    pub fn outcomes(&self) -> Vec<Arc<Outcome>> {
        self.groups.iter().map(|group| group.outcome.clone()).collect()
    }

    /// What has happened since the last call.
    pub fn take_summary(&mut self) -> Result<Flushed, Error> {
        let flushed = std::mem::take(&mut self.flushed);
        self.first_failure.take().map_or(Ok(flushed), Err)
    }
}
