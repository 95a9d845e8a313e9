//! Making settlements durable. A core has one metadata entry under way at a time, and gathers into the next whatever
//! its feeds learn meanwhile, so the cost follows the commit rate and not the event rate.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::Future;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use weirline_control::delivery::{Command, CursorWrite, Outcome, Refusal, SubscriberKey};
use weirline_core::{Retry, unexpected};

use super::reads::{DEAD_LETTER_LOG, fetch};
use super::{Feed, SharedFeed, out_of_touch, shutting_down};
use crate::Problem;
use crate::delivery::dispatcher::Burial;
use crate::delivery::{DeliveryRange, SettleStatus, Settlement};
use crate::shard::Shard;

/// No further feed is added to an entry that has this many ranges.
const ENTRY_RANGES: usize = 16_384;
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// How long the answer to a last nack waits for its dead letter, so that a listing made after it shows the letter.
const BURIAL_PATIENCE: Duration = Duration::from_secs(2);
const BURIAL_READ_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Writer {
    /// The feeds with something to write, oldest first.
    queue: RefCell<VecDeque<SharedFeed>>,
    pub running: Cell<bool>,
}

/// A settlement that waits for its feed's next write.
pub(super) struct Confirmation {
    ranges: Vec<DeliveryRange>,
    statuses: Vec<SettleStatus>,
    settlement: Settlement,
    answer: oneshot::Sender<Result<Vec<SettleStatus>, Problem>>,
}

/// Applies a settlement now, and gives each range's status once that is durable.
pub fn settle(
    shard: &Rc<Shard>,
    key: SubscriberKey,
    ranges: Vec<DeliveryRange>,
    settlement: Settlement,
) -> impl Future<Output = Result<Vec<SettleStatus>, Problem>> + use<> {
    let (answer, answered) = oneshot::channel();
    let nacked = if let Settlement::Nack { .. } = settlement { ranges.clone() } else { Vec::new() };
    let feed = shard.feed(key).and_then(|feed| {
        feed.borrow_mut().settle(shard, ranges, &settlement, answer)?;
        Ok(feed)
    });
    let runtime = shard.runtime.clone();
    async move {
        let feed = feed?;
        let statuses = answered.await.unwrap_or_else(|_| Err(shutting_down()))?;
        let buried = feed.borrow().buried.clone();
        let done = || !nacked.iter().any(|range| feed.borrow().dispatcher.is_burying(range));
        runtime.timeout(BURIAL_PATIENCE, buried.until(done)).await;
        Ok(statuses)
    }
}

impl Feed {
    fn settle(
        &mut self,
        shard: &Shard,
        ranges: Vec<DeliveryRange>,
        settlement: &Settlement,
        answer: oneshot::Sender<Result<Vec<SettleStatus>, Problem>>,
    ) -> Result<(), Problem> {
        // A write is fenced by its epoch wherever it commits. An extend writes nothing, so it needs a valid lease.
        if self.leases.session.is_none() || (*settlement == Settlement::Extend && shard.session().is_none()) {
            return Err(out_of_touch());
        }
        let now = shard.clocks();
        let status = |range: &DeliveryRange| {
            if range.cursor.key() != self.key {
                return SettleStatus::Unknown;
            }
            self.dispatcher.settle(range, settlement, now)
        };
        let statuses: Vec<_> = ranges.iter().map(status).collect();
        if *settlement == Settlement::Extend || !statuses.contains(&SettleStatus::Ok) {
            let _ = answer.send(Ok(statuses));
        } else {
            self.confirmations.push(Confirmation { ranges, statuses, settlement: settlement.clone(), answer });
        }
        Ok(())
    }
}

pub(super) fn enlist(shard: &Rc<Shard>, feed: &SharedFeed) {
    let writer = &shard.feeds.writer;
    writer.queue.borrow_mut().push_back(feed.clone());
    if !writer.running.replace(true) {
        shard.runtime.spawn(write_all(shard.clone()));
    }
}

/// One feed's part of an entry.
struct Share {
    feed: SharedFeed,
    writes: Vec<CursorWrite>,
    confirmations: Vec<Confirmation>,
}

async fn write_all(shard: Rc<Shard>) {
    loop {
        let shares = gather(&shard);
        if shares.is_empty() {
            return shard.feeds.writer.running.set(false);
        }
        let writes: Vec<_> = shares.iter().flat_map(|share| share.writes.iter().cloned()).collect();
        let ((taken, is_repeat), failure) = match commit(&shard, writes).await {
            Ok(committed) => (committed, None),
            Err(problem) => (Default::default(), Some(problem)),
        };
        let mut taken = taken.into_iter();
        for share in shares {
            finish(&shard, share, &mut taken, is_repeat, failure.as_ref());
        }
        if failure.is_some() {
            shard.runtime.sleep(RETRY_DELAY).await;
        }
    }
}

/// Whether each write was taken, and whether the entry may have committed once before.
async fn commit(shard: &Rc<Shard>, writes: Vec<CursorWrite>) -> Result<(Vec<bool>, bool), Problem> {
    if writes.is_empty() {
        return Ok(Default::default());
    }
    match shard
        .propose_noting_repeat(weirline_control::Command::Delivery(Command::Write(writes)), Retry::Always)
        .await?
    {
        (weirline_control::Outcome::Delivery(Outcome::Written(taken)), is_repeat) => Ok((taken, is_repeat)),
        _ => unexpected(),
    }
}

fn gather(shard: &Shard) -> Vec<Share> {
    let (writer, now) = (&shard.feeds.writer, shard.clocks());
    let (mut shares, mut ranges) = (Vec::new(), 0);
    while ranges < ENTRY_RANGES
        && let Some(shared) = writer.queue.borrow_mut().pop_front()
    {
        let mut feed = shared.borrow_mut();
        feed.enlisted = false;
        let (writes, confirmations) = (feed.dispatcher.take_writes(now), std::mem::take(&mut feed.confirmations));
        ranges += writes.iter().map(|write| write.settled.len() + write.failed.len()).sum::<usize>();
        drop(feed);
        shares.push(Share { feed: shared, writes, confirmations });
    }
    shares
}

fn finish(
    shard: &Shard,
    share: Share,
    taken: &mut impl Iterator<Item = bool>,
    is_repeat: bool,
    failure: Option<&Problem>,
) {
    let mut feed = share.feed.borrow_mut();
    let mut durable = BTreeMap::new();
    for write in &share.writes {
        let taken = taken.next() == Some(true);
        feed.dispatcher.written(write, taken);
        shard.counters.fenced_writes.add((!taken && failure.is_none()).into());
        if taken {
            durable.insert((write.cursor.partition, write.lane), write.epoch);
            shard.feeds.count(|totals| {
                totals.expired += write.expired;
                totals.dropped += write.dropped;
            });
        }
    }
    // A refused write means a new epoch. Taking that in now keeps the write from being tried again.
    feed.refresh(shard);
    feed.wake.notify();
    for Confirmation { ranges, mut statuses, settlement, answer } in share.confirmations {
        if let Some(problem) = failure {
            let _ = answer.send(Err(problem.clone()));
            continue;
        }
        let mut is_fenced = false;
        for (range, status) in ranges.iter().zip(&mut statuses).filter(|(_, status)| **status == SettleStatus::Ok) {
            let written = range.positions().and_then(|(lane, _)| durable.get(&(range.cursor.partition, lane)));
            if written == Some(&range.cursor.epoch) {
                shard.feeds.count(|totals| match settlement {
                    Settlement::Ack => totals.acked += u64::from(range.count),
                    Settlement::Nack { .. } => totals.nacked += u64::from(range.count),
                    Settlement::Extend | Settlement::Release { .. } => {}
                });
            } else {
                (*status, is_fenced) = (SettleStatus::Stale, true);
            }
        }
        // `stale` promises that nothing changed, but the first commit may have come before the new epoch.
        let doubt = || Problem::unavailable("the lease was lost before the settlement was confirmed");
        let _ = answer.send(if is_fenced && is_repeat { Err(doubt().with_unknown_outcome()) } else { Ok(statuses) });
    }
}

/// Takes one burial through its steps.
pub(super) async fn bury(shard: Rc<Shard>, feed: SharedFeed, mut burial: Burial) {
    let group = feed.borrow().group(burial.cursor.partition);
    let steps = async {
        // Appending for a cursor that is full would only fill the log with copies that nothing points to.
        if shard.state().delivery.cursor(burial.cursor).is_some_and(|cursor| !cursor.has_room_for(burial.lane)) {
            return Err(Refusal::TooManyDeadLetters.into());
        }
        let page = fetch(&shard, group, (burial.cursor, burial.lane), burial.from, BURIAL_READ_BYTES, true).await?;
        if burial.follows_failure {
            shard.catch_up().await?;
            if let Some(stored) = shard.state().delivery.cursor(burial.cursor) {
                feed.borrow_mut().dispatcher.adopt_recorded_letters(&burial, stored);
            }
        }
        let Some(batch) = feed.borrow_mut().dispatcher.burial_batch(&mut burial, page) else { return Ok(0) };
        let stored_at = shard.append(DEAD_LETTER_LOG, batch).await?.offset;
        match shard.propose_delivery(burial.command(stored_at, shard.runtime.wall_ms())).await? {
            Outcome::Count(recorded) => Ok(recorded),
            outcome => Err(Problem::from_outcome(outcome)),
        }
    };
    let result = steps.await;
    let mut feed = feed.borrow_mut();
    match (&result, std::mem::replace(&mut feed.burial_failed, result.is_err())) {
        (Ok(recorded), _) => shard.feeds.count(|totals| totals.dead_lettered += recorded),
        (Err(problem), false) => tracing::warn!("dead letters of {} wait: {problem}", shard.name_of(group)),
        (Err(_), true) => {}
    }
    feed.dispatcher.end_burial(&burial, result.is_ok(), shard.clocks());
    feed.buried.notify();
    feed.wake.notify();
}
