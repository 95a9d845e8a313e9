//! Copying one log, on the core that leads its mirror. It always goes on from the end of that log, so nothing is lost
//! or stored twice, whatever breaks.

use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use weirline_broker::service::{GroupId, Intake, Retry};
use weirline_broker::{Broker, Code, Problem};
use weirline_control::links::{History, LinkCommand, LinkId};
use weirline_control::{Command, TopicKind};
use weirline_record::{Batch, BatchBuilder, Offset, PartitionId, ProducerId, TenantId, TopicId};

use super::connection::{Replies, Reply, out_of_place};
use super::pool::Pool;
use super::site::{Site, shown};
use crate::channel::Endpoint;
use crate::protocol::{Answer, Ask, Events, Follow, Position, fingerprint};

const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// Fewer failures in a row are what any election causes, and are not reported.
const REPORTED_FROM: u32 = 5;
/// A try that lasts this long has worked, even if no event came.
const FORGIVEN_AFTER: Duration = Duration::from_secs(30);
/// After so many tries in a row, as many stay with any node, since the source's leader may be out of reach.
const MOST_MOVES: u32 = 4;
/// How often a quiet copy checks that it still leads.
const QUIET: Duration = Duration::from_secs(1);
/// How long scheduled events wait for their topic's partitions while more arrive.
const BRIEF: Duration = Duration::from_millis(100);
const PROPOSALS_A_TURN: usize = 64;

/// What a copy is of. If any of it changes, the copy starts anew.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Tail {
    pub link: LinkId,
    pub tenant: TenantId,
    /// The mirrored topic of events, and the log, which may be an internal one.
    pub topic: TopicId,
    pub log: GroupId,
    pub history: History,
    pub source: TopicId,
    pub growths: u32,
    /// No event may name another tenant, as none that is published may.
    pub checks_tenant: bool,
}

/// Where a mirror's log ends. Offsets below its start count as stored, since no event will be given one.
pub(super) async fn end_of(broker: &Broker, log: GroupId) -> Result<Offset, Problem> {
    broker.logs().kept(log).await.map(|kept| kept.start.max(kept.end))
}

/// Where `log` ends, for a comparison with the source's log `source`.
pub(super) async fn position(
    broker: &Broker,
    log: GroupId,
    end: Offset,
    (history, source): (History, TopicId),
) -> Result<Position, Problem> {
    let last = match end.0.checked_sub(1).map(Offset) {
        Some(before) => fingerprint(&broker.logs().read_latest(log, before, 1).await?, before),
        None => None,
    };
    Ok(Position { history, log: GroupId { topic: source, ..log }, end, last })
}

/// Stops the link of `mirror`.
pub(super) async fn diverge(broker: &Broker, mirror: TopicId, history: History, cause: String) -> Result<(), Problem> {
    tracing::error!(?cause, "a link stops, because its source has diverged");
    let command = Command::Link(LinkCommand::Diverge { mirror, history, cause });
    broker.control().propose_with(command, Retry::Always).await.map(drop)
}

impl Tail {
    pub async fn run(self, site: Rc<Site>, pool: Rc<Pool>) {
        let (runtime, mut to, mut failures) = (site.broker.runtime(), None, 0u32);
        loop {
            let began = runtime.now();
            let outcome = self.follow(&site, &pool, to.take(), &mut failures).await;
            if runtime.now() > began + FORGIVEN_AFTER {
                failures = 0;
            }
            match outcome {
                Ok(leader) => to = leader,
                Err(problem) if failures >= REPORTED_FROM && problem.code != Code::NotLeader => {
                    site.tell_trouble(self.link, self.topic, shown(pool.remote(), &problem.detail)).await;
                }
                Err(problem) => tracing::debug!(%problem, "a link's copy of a log starts again"),
            }
            if to.is_none() || failures > 0 {
                let pause = LONGEST_PAUSE.min(SHORTEST_PAUSE * (1 << failures.min(8)));
                runtime.sleep(pause / 2 + pause / 2 * (runtime.random() % 256) as u32 / 256).await;
            }
            failures = failures.saturating_add(1);
        }
    }

    /// Copies until something changes. It gives the core to ask next, if the source names one.
    async fn follow(
        &self,
        site: &Site,
        pool: &Pool,
        to: Option<Endpoint>,
        failures: &mut u32,
    ) -> Result<Option<Endpoint>, Problem> {
        let broker = &site.broker;
        let intake = broker.logs().intake(self.log).await?;
        self.check_room(broker, &intake)?;
        let end = intake.next_offset();
        intake.durable(end).await?;
        let from = position(broker, self.log, end, (self.history, self.source)).await?;
        let may_move = to.is_some() || *failures % (2 * MOST_MOVES) < MOST_MOVES;
        let connection = pool.connection(to.as_ref()).await?;
        let mut replies = connection.ask(&Ask::Follow(Follow { from, growths: self.growths, may_move }));
        loop {
            let Some(reply) = broker.runtime().timeout(QUIET, replies.next()).await else {
                intake.check()?;
                continue;
            };
            match self.store(site, &intake, reply?, &mut replies).await? {
                None => *failures = 0,
                Some(Reply { answer: Answer::Moved(leader), .. }) => return Ok(Some(leader)),
                Some(Reply { answer: Answer::Diverged(cause), .. }) => {
                    return diverge(broker, self.log.topic, self.history, shown(pool.remote(), &cause))
                        .await
                        .map(|()| None);
                }
                Some(Reply { answer: Answer::Events(events), batches, .. }) => {
                    // The events that it waits for may be on their way behind it, and need its memory.
                    drop(replies);
                    while !self.has_reached(broker, &events.after, QUIET).await {
                        intake.check()?;
                    }
                    self.push(site, &intake, &events, batches).await?;
                    *failures = 0;
                    return Ok(to);
                }
                Some(_) => return out_of_place(),
            }
        }
    }

    /// Makes `first` durable, and with it all events that have arrived. It gives an answer of another kind, or events
    /// that must wait for the topic's partitions.
    async fn store(
        &self,
        site: &Site,
        intake: &Intake,
        first: Reply,
        replies: &mut Replies,
    ) -> Result<Option<Reply>, Problem> {
        let (mut next, mut pushed) = (Some(first), Vec::new());
        while let Some(mut reply) = next {
            let Answer::Events(events) = &reply.answer else { return Ok(Some(reply)) };
            if !self.has_reached(&site.broker, &events.after, BRIEF).await {
                reply.free_memory();
                return Ok(Some(reply));
            }
            self.check_room(&site.broker, intake)?;
            self.push(site, intake, events, std::mem::take(&mut reply.batches)).await?;
            pushed.push(reply);
            next = replies.next().now_or_never().transpose()?;
        }
        intake.durable(intake.next_offset()).await.map(|()| None)
    }

    async fn push(&self, site: &Site, intake: &Intake, events: &Events, batches: Vec<Batch>) -> Result<(), Problem> {
        if events.from != intake.next_offset() {
            return out_of_place();
        }
        if events.start > events.from {
            intake.push(events.from..events.start, 0, None).await?;
            self.note_loss(site, events);
        }
        let first = events.batches.first().map_or(events.next, |&(offset, ..)| offset);
        if first > events.start {
            intake.push(events.start..first, 0, Some(&BatchBuilder::new().finish(ProducerId(0), 0))).await?;
        }
        for (at, (batch, &(offset, stored_ms, length))) in batches.iter().zip(&events.batches).enumerate() {
            self.check_tenant(&site.broker, batch)?;
            let end = events.batches.get(at + 1).map_or(events.next, |&(next, ..)| next);
            intake.push(offset..end, stored_ms, Some(batch)).await?;
            let count = if self.log.topic == self.topic { batch.count() } else { 0 };
            site.count(self.link, |totals| {
                totals.events += u64::from(count);
                totals.bytes += u64::from(length);
            });
            if (at + 1).is_multiple_of(PROPOSALS_A_TURN) {
                site.broker.runtime().yield_now().await;
            }
        }
        Ok(())
    }

    /// Whether the topic's partitions come to have `ends` within about `limit`.
    async fn has_reached(&self, broker: &Broker, ends: &[Offset], limit: Duration) -> bool {
        for (partition, &end) in (0..).map(PartitionId).zip(ends) {
            let log = GroupId { topic: self.topic, partition };
            let start = broker.control().state().topics.partition(log).map(|partition| partition.floor);
            if end > start.unwrap_or_default()
                && broker.logs().follow(log, Offset(end.0 - 1)).grown(limit).await.is_none()
            {
                return false;
            }
        }
        true
    }

    /// What the source had deleted before the mirror was made is no loss.
    fn note_loss(&self, site: &Site, events: &Events) {
        let state = site.broker.control().state();
        let is_of_events = state.topics.get(self.log.topic).is_some_and(|topic| topic.kind == TopicKind::Events);
        let floor = state.topics.partition(self.log).map_or(events.start, |partition| partition.floor);
        let lost = events.start.0.saturating_sub(floor.max(events.from).0);
        if is_of_events && lost > 0 {
            let name = site.broker.logs().name_of(self.log);
            tracing::warn!(
                "the source deleted {lost} events of {name} before offset {}, which were not mirrored",
                events.start
            );
            site.count(self.link, |totals| totals.lost += lost);
        }
    }

    fn check_room(&self, broker: &Broker, intake: &Intake) -> Result<(), Problem> {
        match broker.access().quotas.spent_storage_quota(self.tenant) {
            Some(limit) => Err(Problem::new(
                Code::Quota,
                format!("the tenant's quota of {limit} is used up (quotas.stored_bytes)"),
            )),
            None => intake.check_room(),
        }
    }

    fn check_tenant(&self, broker: &Broker, batch: &Batch) -> Result<(), Problem> {
        if !self.checks_tenant || !batch.may_have("tenantid") {
            return Ok(());
        }
        let own = weirline_broker::service::tenant_name(&broker.control().state(), self.tenant);
        if batch.iter().any(|event| event.text("tenantid").is_some_and(|claimed| claimed != own)) {
            let detail =
                "an event's \"tenantid\" names another tenant, which only a link given by the operator may bring";
            return Err(Problem::new(Code::Forbidden, detail));
        }
        Ok(())
    }
}
