//! A second cluster that mirrors the topics through the storm, over a bad link and with crashes of its own.
//!
//! Its cursors must never be ahead of its events. At the end it must have what the source has, and is promoted.

use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{Either, select};
use weirline_broker::{Broker, Context, Problem};
use weirline_control::delivery::Role;
use weirline_services::Services;
use weirline_services::links::{LinkRequest, LinkState};

use super::compaction;
use super::operator::all_letters;
use super::plan::{Fault, Plan, one_in, pick};
use super::recovery::{ask, demand};
use super::stage::{Stage, topic_name};
use crate::history::{Found, Place};
use crate::mirror::{Kept, cursor_ahead, read_topic};
use crate::world::{Cluster, Conditions, World};

const NAME: &str = "east";
const SOURCE: &str = "https://east.example.com";
/// A promotion may take 3 s.
const PATIENCE: Duration = Duration::from_secs(5);
const CHECKED_EVERY: Duration = Duration::from_millis(300);

/// With numbers of its own, so that the rest of a seed's plan is the same with a link and without.
pub(super) fn draw(plan: &mut Plan) {
    let random = &mut Rng::with_seed(plan.seed ^ u64::from_le_bytes(*b"mirrored")).fork();
    if one_in(random, 6) {
        plan.mirror_cores = (0..pick(random, &[1, 1, 3])).map(|_| random.u16(1..=2)).collect();
    }
}

/// The cluster that receives, with all its nodes started.
pub(super) fn build(source: &World, plan: &Plan) -> World {
    let own = Plan { cores: plan.mirror_cores.clone(), ..plan.clone() };
    let builder = World::builder(plan.seed).nodes(own.cores.len() as u32).topology(plan.topology).beside(source);
    let world = builder.settings(move |settings| own.apply(settings)).build();
    world.wan().name(SOURCE, source);
    world.nodes().iter().for_each(|node| node.start());
    world
}

/// A restored cluster keeps events for the links of the lost one, until its operator says that they are gone.
pub(super) async fn delete_holds(broker: &Broker, context: &Context) -> Result<(), Problem> {
    broker.control().catch_up().await?;
    let holds: Vec<(String, String)> = {
        let state = broker.control().state();
        let holds = state.delivery.subscriptions().filter(|found| found.role == Role::Hold);
        holds.filter_map(|found| Some((state.topics.get(found.topic)?.name.clone(), found.name.clone()))).collect()
    };
    for (topic, name) in holds {
        broker.subscriptions().delete(context, &topic, &name).await?;
    }
    Ok(())
}

#[derive(Clone)]
pub(super) struct Mirror {
    pub stage: Rc<Stage>,
    pub cluster: Cluster,
}

impl Mirror {
    async fn ask<T: 'static>(
        &self,
        random: &mut Rng,
        request: impl AsyncFnOnce(Broker, Services, Context) -> Result<T, Problem> + 'static,
    ) -> Result<T, String> {
        let node = random.choice(self.cluster.nodes()).expect("it has nodes");
        let core = random.u16(..node.cores().max(1));
        let services = node.services(core).ok_or("a node of the mirror is down")?;
        let task =
            self.cluster.spawn_on(node.id().0, core, async |broker, context| request(broker, services, context).await);
        match select(task, pin!(self.cluster.sleep(PATIENCE))).await {
            Either::Left((Some(answer), _)) => answer.map_err(|problem| format!("the mirror says: {problem}")),
            _ => Err("the mirror does not answer".into()),
        }
    }

    /// Makes the link at some moment of the storm, and troubles it until that is over.
    pub async fn play(self) {
        let (stage, random) = (&self.stage, &mut self.stage.cluster.random());
        stage.rest(random, stage.plan.duration / 2).await;
        let put = async || {
            let request = LinkRequest { server: Some(SOURCE.into()), topics: Some("*".into()), ..Default::default() };
            let put =
                self.ask(random, async |_, services, context| services.links.admin.put(&context, NAME, request).await);
            put.await.map(drop)
        };
        if let Err(failure) = demand(stage, "a link is made", put).await {
            return stage.fail(failure);
        }
        stage.cluster.spawn(self.clone().watch_cursors());
        while stage.is_stormy() {
            self.trouble(random);
            stage.rest(random, stage.plan.respite).await;
        }
        self.cluster.wan().set_conditions(Conditions::default());
        self.mend();
    }

    fn mend(&self) {
        self.cluster.wan().heal();
        self.cluster.heal();
        for node in self.cluster.nodes() {
            node.defuse();
            node.start();
        }
    }

    fn trouble(&self, random: &mut Rng) {
        let (wan, node) = (self.cluster.wan(), random.choice(self.cluster.nodes()).expect("it has nodes"));
        match random.u8(..10) {
            0 => wan.cut(),
            1 => node.crash(),
            2 => node.crash_in_disk_operation(random.u32(..20)),
            3 => self.cluster.split(&[node.id().0]),
            4..=5 => wan.set_conditions(Conditions {
                latency: Duration::from_millis(pick(random, &[1, 20, 150])),
                bytes_per_s: pick(random, &[8 << 10, 100 << 10, 1 << 30]),
                window_bytes: pick(random, &[1 << 10, 8 << 20]),
                breaking: pick(random, &[0.0, 0.01, 0.05]),
            }),
            _ => self.mend(),
        }
    }

    async fn watch_cursors(self) {
        let (stage, random) = (&self.stage, &mut self.stage.cluster.random());
        while stage.is_stormy() {
            let audience = &stage.audiences[random.usize(..stage.audiences.len())];
            let (topic, name) = (topic_name(audience.topic), audience.subscription.clone());
            let ahead =
                self.ask(random, async move |broker, _, context| cursor_ahead(&broker, &context, &topic, &name).await);
            if let Ok(Some(failure)) = ahead.await {
                return stage.fail(failure);
            }
            stage.rest(random, CHECKED_EVERY).await;
        }
    }

    /// Once the source's subscribers have settled everything.
    pub async fn conclude(&self) -> Result<(), String> {
        let (stage, random) = (&self.stage, &mut self.stage.cluster.random());
        demand(stage, "the mirror has all that the source has", async || self.compare(random, false).await).await?;
        let promote = async || {
            self.ask(random, async |_, services, context| services.links.admin.promote(&context, NAME).await.map(drop))
                .await
        };
        demand(stage, "the link is promoted", promote).await?;
        demand(stage, "the promoted topics are as they were", async || self.compare(random, true).await).await?;
        stage.count("links: promoted");
        Ok(())
    }

    async fn compare(&self, random: &mut Rng, is_promoted: bool) -> Result<(), String> {
        let stage = &self.stage;
        // A crash in a disk operation may have come late.
        self.mend();
        let link =
            self.ask(random, async |_, services, context| services.links.admin.get(&context, NAME).await).await?;
        if !is_promoted && (link.state, link.lag_events) != (LinkState::Running, Some(0)) {
            return Err(format!("{link:?}"));
        }
        for topic in 0..stage.plan.topics.len() {
            let (ours, theirs) = self.read_both(random, &topic_name(topic)).await?;
            self.compare_events(topic, (&ours[..], &theirs[..]), is_promoted)?;
        }
        if stage.plan.compaction.is_some() {
            let (ours, theirs) = self.read_both(random, compaction::TOPIC).await?;
            // Events from a clock that was ahead are not old enough at the mirror.
            let may_have_more = stage.plan.has(Fault::ClockStep) && theirs.iter().all(|kept| ours.contains(kept));
            if ours != theirs && !may_have_more {
                return Err(format!("compaction has left {ours:?} at the mirror, and {theirs:?} at the source"));
            }
        }
        for audience in &stage.audiences {
            let place = (audience.topic, audience.subscription.clone(), audience.name.clone());
            let standing = async move |broker: Broker, context: Context| {
                let (topic, subscription, subscriber) = place;
                let letters = all_letters(&broker, &context, topic, &subscription, subscriber).await?;
                let view = broker.subscriptions().get(&context, &topic_name(topic), &subscription).await?;
                let cursors = view.cursors.into_iter().map(|it| ((it.subscriber, it.partition), it.offset));
                Ok::<_, Problem>(format!("{:?} and the letters {letters:?}", BTreeMap::from_iter(cursors)))
            };
            let again = standing.clone();
            let ours = self.ask(random, async |broker, _, context| standing(broker, context).await).await?;
            let theirs = ask(stage, random, async |_, broker, context| again(broker, context).await).await?;
            if ours != theirs {
                return Err(format!("{} has {ours} at the mirror, and {theirs} at the source", audience.subscription));
            }
        }
        Ok(())
    }

    async fn read_both(&self, random: &mut Rng, topic: &str) -> Result<(Vec<Kept>, Vec<Kept>), String> {
        let [one, other] = [topic; 2].map(str::to_owned);
        let ours = self.ask(random, async move |broker, _, context| read_topic(&broker, &context, &one).await).await?;
        let theirs = async move |_, broker: Broker, context: Context| read_topic(&broker, &context, &other).await;
        Ok((ours, ask(&self.stage, random, theirs).await?))
    }

    /// The mirror may keep events for longer. Those go into the history, where they must agree with all that was seen.
    fn compare_events(
        &self,
        topic: usize,
        (ours, theirs): (&[Kept], &[Kept]),
        is_promoted: bool,
    ) -> Result<(), String> {
        let place = |kept: &Kept| (kept.partition, kept.offset);
        let mut history = self.stage.history.borrow_mut();
        let (expires, drops_oldest) = (history.topics[topic].expires, history.topics[topic].drops_oldest);
        let here = BTreeMap::from_iter(ours.iter().map(|kept| (place(kept), kept)));
        // Once it is promoted, it deletes by its own clock and its own segments.
        let differs = |kept: &&Kept| here.get(&place(kept)).map_or(!(is_promoted && expires), |own| own != kept);
        if let Some(kept) = theirs.iter().find(differs) {
            return Err(format!("the source has {kept:?}, and the mirror {:?}", here.get(&place(kept))));
        }
        let is_gap = |pair: &&[Kept]| pair[0].partition == pair[1].partition && pair[0].offset + 1 != pair[1].offset;
        match ours.windows(2).find(is_gap) {
            Some(pair) if !drops_oldest => return Err(format!("the mirror has nothing between {pair:?}")),
            _ if !expires && ours.len() != theirs.len() => return Err("the mirror has more than its source".into()),
            _ => {}
        }
        history.reads.extend(ours.iter().map(|kept| {
            let found = Found { event: kept.id.parse().unwrap_or(usize::MAX), digest: kept.digest };
            (Place { topic, partition: kept.partition, offset: kept.offset }, found)
        }));
        Ok(())
    }
}
