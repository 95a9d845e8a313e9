//! Consumers that pull or attach, at any node, and are as careless as real ones until the storm is over.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use weirline_broker::delivery::{
    AttachRequest, Deliveries, DeliveryRange, PullRequest, Reach, SettleStatus, Settlement,
};
use weirline_broker::{Broker, Context, Problem};
use weirline_record::Address;

use super::plan::{one_in, pick};
use super::stage::{Phase, Stage, found, topic_name};
use crate::history::{Ack, Cursor, Delivery, DeliveryId, Gap, Outcome, Unheard};

const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Longer than a lease, so that some acks come in a later epoch.
const LONGEST_DAWDLE: Duration = Duration::from_secs(4);

/// What else is wrong with a consumer during the storm.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flaw {
    None,
    /// It works through each answer in turn, and takes a good part of the ack timeout for each event.
    Slow,
    /// It dies now and then, with all that it has just been given.
    Crashes,
    /// It dies whenever it is given poison.
    Poisoned,
}

/// One subscriber's client.
#[derive(Clone)]
struct Client {
    stage: Rc<Stage>,
    subscriber: usize,
    flaw: Flaw,
}

/// A request for deliveries, which is recorded if it is dropped before its answer.
struct Asking<'a>(&'a Client, Duration);

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        let Asking(Client { stage, subscriber, .. }, asked) = *self;
        stage.history.borrow_mut().unheard.push(Unheard { subscriber: *subscriber, asked, ended: stage.now() });
    }
}

/// What a consumer has decided about the deliveries that it has just been given.
#[derive(Default)]
struct Verdicts {
    acks: Vec<DeliveryRange>,
    late_acks: Vec<DeliveryRange>,
    nacks: Vec<DeliveryRange>,
    extends: Vec<DeliveryRange>,
    releases: Vec<DeliveryRange>,
}

pub(super) async fn consume(stage: Rc<Stage>, subscriber: usize) {
    let random = &mut stage.cluster.random();
    let flaw = pick(random, &[Flaw::None, Flaw::None, Flaw::Slow, Flaw::Crashes, Flaw::Poisoned]);
    let client = Client { stage: stage.clone(), subscriber, flaw };
    let (mut node, attaches) = (None, random.bool());
    while stage.phase.get() != Phase::Over {
        let wanders = stage.is_stormy() && one_in(random, 12);
        let at = stage.core_near(random, node.filter(|_| !wanders));
        let (client, mut own) = (client.clone(), random.fork());
        let answer = if attaches != one_in(random, 10) {
            let attached = async move |broker, context| client.attach(&mut own, at, broker, context).await;
            let task = stage.cluster.spawn_on(at.node.0, at.core.0, attached);
            // A client leaves a node that has gone silent, while the node believes that it is still there.
            let is_silent = async {
                while !stage.cluster.node(at.node.0).is_paused() {
                    stage.cluster.sleep(Duration::from_secs(1)).await;
                }
                None
            };
            futures_util::future::select(task, std::pin::pin!(is_silent)).await.factor_first().0
        } else {
            stage.call(at, async move |_, broker, context| client.pull(&mut own, at, broker, context).await).await
        };
        node = match answer {
            Some(Ok(())) => Some(at.node.0),
            Some(Err(problem)) => {
                tracing::debug!("subscriber {subscriber} was turned away at {}: {problem}", at.node);
                stage.count(format!("pulls: {}", problem.code.name()));
                problem.redirect.map(|redirect| redirect.node.0)
            }
            None => None,
        };
        let calm_and_served = !stage.is_stormy() && node == Some(at.node.0);
        stage.rest(random, if calm_and_served { RETRY_PAUSE / 20 } else { stage.plan.pace.min(RETRY_PAUSE) }).await;
    }
}

impl Client {
    /// The topic, the subscription and the subscriber.
    fn names(&self) -> (String, &str, Option<String>) {
        let audience = &self.stage.audiences[self.subscriber];
        (topic_name(audience.topic), &audience.subscription, audience.name.clone())
    }

    async fn pull(&self, random: &mut Rng, at: Address, broker: Broker, context: Context) -> Result<(), Problem> {
        let ((topic, subscription, subscriber), asked) = (self.names(), self.stage.now());
        let stormy = self.stage.is_stormy();
        let (max, wait_ms) =
            if stormy { (pick(random, &[1, 5, 100]), pick(random, &[0, 300, 1_000])) } else { (100, 1_000) };
        let request = PullRequest { subscriber, max: Some(max), wait_ms: Some(wait_ms) };
        let hang_up =
            if stormy && one_in(random, 15) { Duration::from_micros(random.u64(..3_000)) } else { Duration::MAX };
        let pull = self.ask(broker.consumers().pull(&context, &topic, subscription, request));
        let Some(answer) = broker.runtime().timeout(hang_up.min(Duration::from_secs(60)), pull).await else {
            return Ok(());
        };
        let Some(mut verdicts) = self.receive(random, at, asked, answer?) else { return Ok(()) };
        self.settle_later(random, at, LONGEST_DAWDLE, std::mem::take(&mut verdicts.late_acks), Settlement::Ack);
        for (ranges, settlement) in self.settlements(random, verdicts) {
            self.work(random).await;
            self.settle_later(random, at, Duration::from_millis(2), ranges, settlement);
        }
        Ok(())
    }

    async fn ask<T>(&self, request: impl Future<Output = T>) -> T {
        let asking = Asking(self, self.stage.now());
        let answer = request.await;
        std::mem::forget(asking);
        answer
    }

    fn has(&self, flaw: Flaw) -> bool {
        self.flaw == flaw && self.stage.is_stormy()
    }

    async fn work(&self, random: &mut Rng) {
        if self.has(Flaw::Slow) {
            let ack_timeout_ms = self.stage.audiences[self.subscriber].terms.ack_timeout_ms;
            self.stage.rest(random, Duration::from_millis(ack_timeout_ms / 2)).await;
        }
    }

    fn settlements(&self, random: &mut Rng, verdicts: Verdicts) -> Vec<(Vec<DeliveryRange>, Settlement)> {
        let Verdicts { acks, nacks, extends, releases, .. } = verdicts;
        let acks = acks.chunks(if self.has(Flaw::Slow) { 1 } else { usize::MAX });
        let mut all: Vec<_> = acks.map(|ranges| (ranges.to_vec(), Settlement::Ack)).collect();
        let release = Settlement::Release { delay_ms: random.bool().then(|| random.u64(..100)) };
        all.extend([(nacks, nack(random)), (extends, Settlement::Extend), (releases, release)]);
        all.retain(|(ranges, _)| !ranges.is_empty());
        all
    }

    /// Stays attached for a while, and then disconnects with whatever is open.
    async fn attach(&self, random: &mut Rng, at: Address, broker: Broker, context: Context) -> Result<(), Problem> {
        let (topic, subscription, subscriber) = self.names();
        let prefetch = pick(random, &[None, None, Some(3), Some(100)]);
        let request = AttachRequest {
            subscriber,
            reach: [Reach::OneNode, Reach::EveryNode, Reach::EveryCore][random.usize(..3)],
            prefetch,
        };
        let consumer = broker.consumers().attach(&context, &topic, subscription, request).await?;
        let takes_blocks = random.bool();
        let stay = async {
            loop {
                let asked = self.stage.now();
                let (max_events, max_bytes) = (pick(random, &[1, 5, 100]), pick(random, &[1, 1 << 20]));
                let deliveries = match takes_blocks {
                    true => self.ask(consumer.next_blocks(max_events, max_bytes)).await?.open()?,
                    false => self.ask(consumer.next(max_events, max_bytes)).await?,
                };
                let Some(mut verdicts) = self.receive(random, at, asked, deliveries) else { return Ok(()) };
                self.settle_later(random, at, LONGEST_DAWDLE, std::mem::take(&mut verdicts.late_acks), Settlement::Ack);
                for (ranges, settlement) in self.settlements(random, verdicts) {
                    self.work(random).await;
                    let (client, records) = (self.clone(), self.record(&ranges, &settlement));
                    let answer = consumer.settle(ranges, settlement);
                    broker.runtime().spawn(async move { client.record_answer(records, &answer.await) });
                }
                if self.stage.is_stormy() && random.bool() {
                    self.stage.rest(random, Duration::from_millis(20)).await;
                }
            }
        };
        let length = Duration::from_millis(self.stage.cluster.random().u64(100..4_000));
        broker.runtime().timeout(length, stay).await.unwrap_or(Ok(()))
    }

    fn id_of(&self, range: DeliveryRange) -> DeliveryId {
        let DeliveryRange { cursor, replay, offset, attempt, round, .. } = range;
        let own = Cursor { subscriber: self.subscriber, partition: cursor.partition.0 };
        DeliveryId { cursor: own, offset: offset.0, epoch: cursor.epoch.0, replay, attempt, round }
    }

    /// `None` if the consumer dies.
    fn receive(&self, random: &mut Rng, at: Address, asked: Duration, deliveries: Deliveries) -> Option<Verdicts> {
        let (stage, subscriber, mut verdicts) = (&self.stage, self.subscriber, Verdicts::default());
        let (process, mut history) = ((at.node.0, stage.cluster.node(at.node.0).boots()), stage.history.borrow_mut());
        for gap in deliveries.gaps {
            tracing::debug!("subscriber {subscriber} got {gap:?}");
            let cursor = Cursor { subscriber, partition: gap.partition.0 };
            history.gaps.push(Gap { cursor, offsets: gap.from.0..gap.to.0 });
        }
        let poison = stage.audiences[subscriber].habits.poison;
        let (mut ids, mut dies) = (Vec::new(), self.has(Flaw::Crashes) && one_in(random, 3));
        for (range, event) in deliveries.runs.iter().flat_map(|run| run.iter()) {
            let (id, found) = (self.id_of(range), found(event));
            tracing::debug!("got {id:?}");
            history.deliveries.push(Delivery { id, found, asked, received: stage.now(), process });
            // Half of the poison is cured by the time that it is replayed.
            let poisoned = found.event.checked_rem(poison) == Some(1) && (id.replay == 0 || found.event % 2 == 0);
            ids.push(id);
            dies |= poisoned && self.has(Flaw::Poisoned);
            match random.u32(..20) {
                _ if poisoned => verdicts.nacks.push(range),
                _ if !stage.is_stormy() => verdicts.acks.push(range),
                0 => {}
                1 => verdicts.extends.push(range),
                2 | 3 => verdicts.nacks.push(range),
                4 | 5 => verdicts.late_acks.push(range),
                6 => verdicts.releases.push(range),
                _ => verdicts.acks.push(range),
            }
        }
        if dies {
            history.abandoned.push(ids);
            return None;
        }
        if random.bool() {
            random.shuffle(&mut verdicts.acks);
        } else {
            verdicts.acks.dedup_by(|next, range| range.absorb(*next));
        }
        Some(verdicts)
    }

    /// Settles by request after any time up to `longest`, following redirects and trying again after a failure.
    fn settle_later(
        &self,
        random: &mut Rng,
        at: Address,
        longest: Duration,
        ranges: Vec<DeliveryRange>,
        settlement: Settlement,
    ) {
        if ranges.is_empty() {
            return;
        }
        let (client, mut random) = (self.clone(), random.fork());
        self.stage.cluster.spawn(async move {
            let (stage, random) = (&client.stage, &mut random);
            stage.rest(random, longest).await;
            let mut node = Some(at.node.0).filter(|_| !one_in(random, 8));
            for _ in 0..4 {
                let (client, ranges, settlement) = (client.clone(), ranges.clone(), settlement.clone());
                let core = stage.core_near(random, node);
                let request = stage.call(core, async move |_, broker, context| {
                    let ((topic, subscription, _), records) = (client.names(), client.record(&ranges, &settlement));
                    let answer = broker.consumers().settle(&context, &topic, subscription, ranges, settlement).await;
                    client.record_answer(records, &answer);
                    answer
                });
                node = match request.await {
                    Some(Ok(_)) if !one_in(random, 16) => return,
                    Some(Err(Problem { redirect: Some(redirect), .. })) => Some(redirect.node.0),
                    _ => {
                        stage.rest(random, RETRY_PAUSE).await;
                        None
                    }
                };
            }
        });
    }

    /// Records the acks that are about to be sent, and gives the records of each range.
    fn record(&self, ranges: &[DeliveryRange], settlement: &Settlement) -> Vec<std::ops::Range<usize>> {
        let (began, acks) = (self.stage.now(), &mut self.stage.history.borrow_mut().acks);
        let record = |range: &DeliveryRange| {
            tracing::debug!("{settlement:?} of {} from {:?}", range.count, self.id_of(*range));
            let (first, count) = (acks.len(), if *settlement == Settlement::Ack { range.count } else { 0 });
            acks.extend((0..count).map(|at| Ack { id: self.id_of(range.at(at)), began, outcome: Outcome::Unknown }));
            first..acks.len()
        };
        ranges.iter().map(record).collect()
    }

    fn record_answer(&self, records: Vec<std::ops::Range<usize>>, answer: &Result<Vec<SettleStatus>, Problem>) {
        for (records, status) in records.into_iter().zip(answer.iter().flatten()) {
            for ack in &mut self.stage.history.borrow_mut().acks[records] {
                tracing::debug!("{status:?} for the ack of {:?}", ack.id);
                ack.outcome = match status {
                    SettleStatus::Ok => Outcome::Done(self.stage.now(), ()),
                    SettleStatus::Stale => Outcome::Refused,
                    SettleStatus::Unknown => {
                        return self.stage.fail(format!("the engine does not know its own {ack:?}"));
                    }
                };
            }
        }
    }
}

fn nack(random: &mut Rng) -> Settlement {
    Settlement::Nack { delay_ms: one_in(random, 3).then(|| random.u64(..100)), reason: None }
}
