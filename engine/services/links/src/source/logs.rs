//! Reading one log for a link: whether the mirror's copy is of this log, and then its batches as they are.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, Shared};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use weirline_broker::service::schedule::needed_by_checkpoint;
use weirline_broker::service::{GroupId, core_endpoint};
use weirline_broker::{Broker, Problem};
use weirline_control::Topic;
use weirline_control::links::History;
use weirline_record::{BatchBuilder, Offset, ProducerId, TopicId};

use super::{Caller, failed};
use crate::channel::Endpoint;
use crate::protocol::{Answer, Events, Follow, Position, fingerprint};

const READ_BYTES: usize = 512 << 10;
/// How long a quiet log goes without a look at who leads it.
const QUIET: Duration = Duration::from_secs(5);
/// The wait after a read that met a replica which is behind.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// The logs of a topic's scheduled events that ask within this time share one look at its partitions.
const GATHERED: Duration = Duration::from_millis(100);
const ASKED_AT_ONCE: usize = 64;

type Look = Shared<LocalBoxFuture<'static, Result<Vec<Offset>, Problem>>>;

/// For each topic, the next look at its ends, and when that begins.
#[derive(Default)]
pub(super) struct Ends(RefCell<BTreeMap<TopicId, (Duration, Look)>>);

impl Ends {
    /// Ends that cover every event acknowledged before the call.
    fn of(&self, broker: &Broker, topic: TopicId) -> Look {
        let (mut looks, now) = (self.0.borrow_mut(), broker.runtime().now());
        looks.retain(|_, (begins_at, _)| now < *begins_at);
        let look = |broker: Broker| async move {
            broker.runtime().sleep(GATHERED).await;
            // The topic may have grown.
            broker.control().catch_up().await?;
            let topic: Option<Rc<Topic>> = broker.control().state().topics.get(topic).cloned();
            let ends =
                stream::iter(topic.iter().flat_map(|it| it.groups())).map(|log| broker.logs().confirmed_end(log));
            ends.buffered(ASKED_AT_ONCE).try_collect().await
        };
        looks.entry(topic).or_insert_with(|| (now + GATHERED, look(broker.clone()).boxed_local().shared())).1.clone()
    }
}

/// Says how the logs differ, if they do. `must_know` also objects if the mirror's last event cannot be compared.
pub(super) async fn compare(caller: &Caller<'_>, at: &Position, must_know: bool) -> Result<Option<Answer>, Problem> {
    let (logs, Position { history, log, end, last }) = (caller.broker.logs(), at.clone());
    if caller.owner(history, log.topic).is_err() {
        caller.broker.control().catch_up().await?;
        caller.owner(history, log.topic)?;
    }
    let (Some(before), name) = (end.0.checked_sub(1).map(Offset), logs.name_of(log)) else { return Ok(None) };
    let floor = caller.broker.control().state().topics.partition(log).map(|partition| partition.floor);
    let Some(floor) = floor else { return Ok(Some(Answer::Diverged(format!("{name} does not exist at the source")))) };
    let own_end = logs.confirmed_end(log).await?.max(floor);
    let cause = match (last, fingerprint(&logs.read_latest(log, before, 1).await?, before)) {
        _ if own_end < end => format!("{name} ends at offset {own_end} at the source, and at {end} here"),
        (Some(theirs), Some(ours)) if theirs == ours => return Ok(None),
        (Some(_), Some(_)) => format!("{name} has another event at offset {before} at the source than here"),
        _ if must_know => {
            format!("{name} cannot be compared, since one side no longer has the event at offset {before}")
        }
        _ => return Ok(None),
    };
    Ok(Some(Answer::Diverged(cause)))
}

/// A log that is being followed.
pub(super) struct Tail {
    history: History,
    log: GroupId,
    position: Offset,
    growths: usize,
    may_move: bool,
    /// In a log of scheduled events: the scheduler's batches below this offset may go to a mirror that has these ends.
    cleared: (Offset, Vec<Offset>),
    /// Such a batch waits, and the log was seen to end here.
    uncleared: Option<Offset>,
}

impl Tail {
    /// An error is the last answer.
    pub async fn open(caller: &Caller<'_>, follow: Follow) -> Result<(Tail, bool), Answer> {
        let Follow { from, growths, may_move } = follow;
        let tail = Tail {
            history: from.history,
            log: from.log,
            position: from.end,
            growths: growths as usize,
            may_move,
            cleared: Default::default(),
            uncleared: None,
        };
        if caller.owner(tail.history, tail.log.topic).is_ok() {
            tail.check_place(caller)?;
        }
        Box::pin(compare(caller, &from, false)).await.map_err(failed)?.map_or(Ok((tail, false)), Err)
    }

    /// Says whether there is something to read.
    pub async fn wait(mut self, caller: &Caller<'_>) -> Result<(Tail, bool), Answer> {
        let topic = caller.owner(self.history, self.log.topic).map_err(failed)?;
        self.check_place(caller)?;
        if let Some(end) = self.uncleared.take() {
            self.cleared = (end, caller.ends.of(caller.broker, topic).await.map_err(failed)?);
            return Ok((self, true));
        }
        // The mirror asks anew once it has had the growth.
        if self.position >= self.limit(caller) {
            caller.broker.runtime().sleep(QUIET).await;
            return Ok((self, false));
        }
        let has_grown = caller.broker.logs().follow(self.log, self.position).grown(QUIET).await.is_some();
        Ok((self, has_grown))
    }

    pub async fn read(mut self, caller: &Caller<'_>) -> Result<(Tail, Option<(Answer, Vec<Bytes>)>), Problem> {
        let from = self.position;
        let chunk = caller.broker.logs().read(self.log, from, READ_BYTES).await?;
        // A restore may have given the id to another topic meanwhile.
        let is_internal = caller.owner(self.history, self.log.topic)? != self.log.topic;
        let (limit, first) = (self.limit(caller), chunk.batches.first().map(|stored| stored.offset));
        let start = first.map_or(chunk.start_offset, |first| first.min(chunk.start_offset)).max(from);
        let mut events = Events { from, start, next: start, batches: Vec::new(), after: Vec::new() };
        let (mut parts, mut reach) = (Vec::new(), chunk.next_offset.min(limit));
        for stored in chunk.batches.iter().take_while(|stored| stored.offset < limit) {
            events.next = stored.offset.max(from);
            // It names records that the mirror may never have had. A later one does not.
            let is_outdated = needed_by_checkpoint(&stored.batch).is_some_and(|needed| needed < chunk.start_offset);
            if is_internal && stored.batch.producer().is_scheduler() && !is_outdated {
                if stored.offset >= self.cleared.0 {
                    (self.uncleared, reach) = (Some(chunk.end_offset), stored.offset);
                    break;
                }
                events.after.clone_from(&self.cleared.1);
            }
            let batch = match stored.offset < from {
                true => BatchBuilder::retain(&stored.batch, |index| stored.offset + index.into() >= from)?,
                false if is_outdated => stored.batch.with_sequence(ProducerId(0), 0),
                false => stored.batch.clone(),
            };
            events.batches.push((events.next, stored.stored_ms, batch.bytes().len() as u32));
            events.next = events.next + batch.count().into();
            parts.push(batch.into_bytes());
        }
        events.next = events.next.max(reach);
        self.position = events.next;
        if events.next == from {
            if self.uncleared.is_none() {
                caller.broker.runtime().sleep(RETRY_DELAY).await;
            }
            return Ok((self, None));
        }
        Ok((self, Some((Answer::Events(events), parts))))
    }

    /// Where the partition ended at the first growth that the mirror has not had.
    fn limit(&self, caller: &Caller<'_>) -> Offset {
        let state = caller.broker.control().state();
        let growth = state.topics.get(self.log.topic).and_then(|topic| topic.growths.get(self.growths));
        growth.map_or(Offset(u64::MAX), |it| it.ends.get(self.log.partition.0 as usize).copied().unwrap_or_default())
    }

    /// Sends the link to the core that leads the log, where a read needs no further hop.
    fn check_place(&self, caller: &Caller<'_>) -> Result<(), Answer> {
        let (control, leader) = (caller.broker.control(), caller.broker.logs().leading_core(self.log));
        let state = control.state();
        let leader = leader.filter(|&it| self.may_move && it != control.address() && state.is_live(it.node));
        let endpoint = leader.and_then(|leader| {
            let profile = &state.members.get(&leader.node)?.profile;
            Some(Endpoint {
                address: core_endpoint(&profile.quic, leader.core)?,
                pin: profile.certificate_sha256.clone(),
            })
        });
        endpoint.map_or(Ok(()), |endpoint| Err(Answer::Moved(endpoint)))
    }
}
