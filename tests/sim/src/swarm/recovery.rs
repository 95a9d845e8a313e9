//! What a cluster must do by itself once the faults have ended, each within a bound of virtual time.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::select;
use weirline_broker::{Broker, Context, Problem};
use weirline_control::{DEFAULT_TENANT, Standing};
use weirline_record::{Batch, NodeId, Offset};
use weirline_replica::GroupId;

use super::faults::Nemesis;
use super::operator::{list_dead_letters, scan};
use super::producers::{key_in, publish};
use super::sinks;
use super::stage::{Draft, Stage, found, topic_name};
use super::tiering;
use crate::history::Place;
use crate::world::{Exit, Node, Task};

/// How long each step may take.
const BOUND: Duration = Duration::from_secs(40);
/// The default retries alone take 31 s, and a paused sink may first wait 15 s for its probe.
const SINK_BOUND: Duration = Duration::from_secs(70);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Repeats `attempt` until it succeeds. Past the bound, gives its last complaint.
pub(super) async fn demand(
    stage: &Stage,
    what: &str,
    attempt: impl AsyncFnMut() -> Result<(), String>,
) -> Result<(), String> {
    demand_within(BOUND, stage, what, attempt).await
}

pub(super) async fn demand_within(
    bound: Duration,
    stage: &Stage,
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<(), String>,
) -> Result<(), String> {
    let deadline = stage.now() + bound;
    tracing::info!("demanding that {what}");
    while let Err(complaint) = attempt().await {
        if stage.now() > deadline {
            return Err(format!("waited in vain until {what}: {complaint}"));
        }
        stage.cluster.sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Makes a request at any core, with each way of failing as a complaint.
pub(super) async fn ask<T: 'static>(
    stage: &Rc<Stage>,
    random: &mut Rng,
    request: impl AsyncFnOnce(Rc<Stage>, Broker, Context) -> Result<T, Problem> + 'static,
) -> Result<T, String> {
    let at = stage.core_near(random, None);
    let answer = stage.call(at, request).await.ok_or_else(|| format!("node {} does not answer", at.node))?;
    answer.map_err(|problem| format!("node {} says: {problem}", at.node))
}

fn partitions(stage: &Stage) -> Vec<(usize, u32)> {
    let topics = stage.plan.topics.iter().enumerate();
    topics.flat_map(|(topic, plan)| (0..plan.partitions).map(move |partition| (topic, partition))).collect()
}

fn staying(stage: &Stage, nemesis: &Nemesis) -> Vec<Rc<Node>> {
    let mut nodes = stage.cluster.nodes();
    nodes.retain(|node| nemesis.leaver.get().is_none_or(|(leaver, _)| leaver != node.id()));
    nodes
}

pub(super) fn all_ready(stage: &Stage, nemesis: &Nemesis) -> Result<(), String> {
    match staying(stage, nemesis).iter().find(|node| !node.is_ready()).map(|node| (node.id(), node.exit())) {
        Some((node, Some(Exit::Failed(error)))) => Err(format!("node {node} fails: {error}")),
        Some((node, _)) => Err(format!("node {node} is not")),
        None => Ok(()),
    }
}

pub(super) async fn recover(stage: &Rc<Stage>, nemesis: &Nemesis, clients: Vec<Task<()>>) -> Result<(), String> {
    let operator = async {
        loop {
            stage.cluster.sleep(BOUND / 4).await;
            nemesis.start_awaited_leaver_empty();
        }
    };
    select(pin!(make_demands(stage, nemesis, clients)), pin!(operator)).await.factor_first().0
}

/// For whoever replays a seed that has failed.
pub(super) fn log_replicas(stage: &Stage) {
    for broker in stage.cluster.nodes().iter().flat_map(|node| (0..).map_while(|core| node.broker(core))) {
        for (id, group) in broker.inspect().groups() {
            let (at, name) = (broker.control().address(), broker.logs().name_of(id));
            let placed = broker
                .inspect()
                .metadata()
                .topics
                .partition(id)
                .map(|it| (it.leader, it.replicas.clone(), it.leaving.clone()));
            let (term, leader, status) = (group.term(), group.leader(), group.status());
            tracing::debug!(
                "{id}, {name}, at {at:?}: in term {term} it follows {leader:?}, with {status:?} and {placed:?}"
            );
        }
    }
}

async fn make_demands(stage: &Rc<Stage>, nemesis: &Nemesis, mut clients: Vec<Task<()>>) -> Result<(), String> {
    let random = &mut stage.cluster.random();
    demand(stage, "every node is ready", async || all_ready(stage, nemesis)).await?;
    for (topic, partition) in partitions(stage) {
        let attempt = async || {
            let draft = Draft { topic, key: Some(key_in(stage, topic, partition, 0)), follows: None, valid: true };
            let events = vec![stage.new_event(random, draft).1];
            publish(stage, random, topic, events).await.then_some(()).ok_or(format!("{topic}/{partition} does not"))
        };
        demand(stage, "every partition takes an event", attempt).await?;
    }
    let finished = async || {
        clients.retain_mut(|client| client.now_or_never().is_none());
        clients.is_empty().then_some(()).ok_or("one does not".to_owned())
    };
    demand(stage, "the SDK's producers and any backup finish", finished).await?;
    demand(stage, "the cluster is whole", async || is_whole(stage, nemesis, random).await).await?;
    demand(stage, "every subscriber has settled everything", async || is_drained(stage, random).await).await?;
    stage.history.borrow_mut().drained = true;
    for sink in 0..stage.sinks.count() {
        let conclude =
            async move |stage: Rc<Stage>, broker, context| sinks::conclude(&stage, &broker, &context, sink).await;
        let attempt = async || ask(stage, random, conclude).await?;
        demand_within(SINK_BOUND, stage, "every sink has settled everything", attempt).await?;
    }
    if stage.plan.has_tiering() {
        let attempt = async || tiering::read_archive(stage);
        demand_within(tiering::BOUND, stage, "the archive has every event and nothing else", attempt).await?;
    }
    demand(stage, "every replica has every event", async || compare_replicas(stage, nemesis).await).await
}

/// With damage to the only copy, whatever is still served must be right.
pub(super) async fn salvage(stage: &Rc<Stage>, nemesis: &Nemesis) {
    let random = &mut stage.cluster.random();
    for _ in 0..30 {
        if all_ready(stage, nemesis).is_err() {
            stage.cluster.sleep(POLL_INTERVAL).await;
        }
    }
    for (topic, partition) in partitions(stage) {
        let scanned =
            ask(stage, random, async move |s, broker, context| scan(&s, &broker, &context, topic, partition).await);
        stage.count(if scanned.await.is_ok() { "damaged nodes: served" } else { "damaged nodes: fenced" });
    }
}

/// Whether the members are the nodes that should be, all at work, and no replica is still moving.
async fn is_whole(stage: &Rc<Stage>, nemesis: &Nemesis, random: &mut Rng) -> Result<(), String> {
    all_ready(stage, nemesis)?;
    let nodes = staying(stage, nemesis);
    let broker = nodes[random.usize(..nodes.len())].broker(0).expect("it is ready");
    let standings: Vec<(NodeId, Standing)> =
        broker.inspect().metadata().members.values().map(|m| (m.id, m.standing)).collect();
    for (id, standing) in standings {
        if nodes.iter().all(|node| node.id() != id) {
            if standing != Standing::Removing {
                ask(stage, random, async move |_, broker, context| broker.cluster().remove(&context, id).await).await?;
            }
            return Err(format!("node {id} is still a member"));
        } else if standing != Standing::Active {
            nemesis.resume_drained(id, random).await;
            return Err(format!("node {id} is still {standing:?}"));
        }
    }
    if let Some((leaver, _)) = nemesis.leaver.get() {
        nemesis.leaver.set(Some((leaver, true)));
        stage.cluster.node(leaver.0).crash();
    }
    let state = broker.inspect().metadata();
    let Some((group, _, partition)) = state.topics.partitions().find(|(_, _, partition)| partition.moving) else {
        return Ok(());
    };
    let brokers = nodes.iter().flat_map(|node| (0..).map_while(|core| node.broker(core)));
    let replicas = brokers.flat_map(|broker| broker.inspect().groups()).filter(|(id, _)| *id == group);
    let views: Vec<_> = replicas.map(|(_, replica)| (replica.leader(), replica.status())).collect();
    Err(format!("{group} is still moving: {partition:?}; its replicas say {views:?}"))
}

/// Scans the partitions and lists the dead letters at a moment when every cursor is at its partition's end.
async fn is_drained(stage: &Rc<Stage>, random: &mut Rng) -> Result<(), String> {
    let at_rest = |ends: &[((usize, u32), u64)]| {
        let observed = stage.observed.borrow();
        for (cursor, seen) in &observed.cursors {
            let partition = (stage.audiences[cursor.subscriber].topic, cursor.partition);
            if let Some((_, end)) = ends.iter().find(|&&(other, end)| other == partition && end != seen.floor) {
                return Err(format!("the end is {end}, but {seen:?}"));
            }
        }
        if observed.open_replays > 0 {
            Err("replays are open".to_owned())
        } else {
            Ok(stage.history.borrow().cursors.len())
        }
    };
    let mut ends = Vec::new();
    for topic in 0..stage.plan.topics.len() {
        let view =
            ask(stage, random, async move |_, broker, context| broker.topics().get(&context, &topic_name(topic)).await);
        for state in view.await?.partition_states {
            ends.push(((topic, state.partition.0), state.end_offset.ok_or(state.problem.unwrap_or_default())?.0));
        }
    }
    let changes = at_rest(&ends)?;
    for subscriber in 0..stage.audiences.len() {
        let listed = ask(stage, random, async move |stage, broker, context| {
            let audience = &stage.audiences[subscriber];
            let view =
                broker.subscriptions().get(&context, &topic_name(audience.topic), &audience.subscription).await?;
            stage.history.borrow_mut().subscribers[subscriber].dropped = view.dropped;
            list_dead_letters(&stage, &broker, &context, subscriber).await
        });
        listed.await?;
    }
    for &mut ((topic, partition), ref mut end) in &mut ends {
        *end = ask(stage, random, async move |s, broker, context| scan(&s, &broker, &context, topic, partition).await)
            .await?;
    }
    if at_rest(&ends)? == changes { Ok(()) } else { Err("the cursors still move".into()) }
}

/// Reads each replica's own copy into the history, where it must agree with all else that was seen.
async fn compare_replicas(stage: &Rc<Stage>, nemesis: &Nemesis) -> Result<(), String> {
    all_ready(stage, nemesis)?;
    for node in staying(stage, nemesis) {
        for core in 0..node.cores() {
            let (stage, id) = (stage.clone(), node.id());
            let read = stage
                .clone()
                .cluster
                .spawn_on(id.0, core, async move |broker, _| read_replicas(&stage, &broker, id, core).await);
            read.await.unwrap_or(Err("it went down".into())).map_err(|cause| format!("on node {id}, {cause}"))?;
        }
    }
    Ok(())
}

async fn read_replicas(stage: &Stage, broker: &Broker, node: NodeId, core: u16) -> Result<(), String> {
    let groups = broker.inspect().groups();
    if let Some((id, group)) = groups.iter().find(|(_, group)| group.fault().is_some() || group.status().recovering) {
        return Err(format!("{id} is not sound: {:?}, {:?}", group.fault(), group.status()));
    }
    for (topic, partition) in partitions(stage) {
        let (id, home, floor) = {
            let state = broker.inspect().metadata();
            let named = state.topics.named(DEFAULT_TENANT, &topic_name(topic)).ok_or("a topic is missing")?;
            let id = GroupId { topic: named.id, partition: weirline_record::PartitionId(partition) };
            (id, state.address_of(id, node), state.topics.partition(id).map_or(Offset(0), |it| it.floor))
        };
        if home.is_none_or(|home| home.core.0 != core) {
            continue;
        }
        let (_, group) = groups.iter().find(|(held, _)| *held == id).ok_or(format!("{id} is not open"))?;
        let is_of = |start: &Place| (start.topic, start.partition) == (topic, partition);
        let scanned = {
            let history = stage.history.borrow();
            let scan = history.scans.iter().rfind(|scan| is_of(&scan.start)).expect("it was scanned");
            Offset(scan.start.offset)..Offset(history.scanned_end(topic, partition))
        };
        // Damage below the floor is served to nobody, and cannot be repaired once the peers have deleted their copies.
        let (mut from, end) = (group.start_offset().max(floor), scanned.end);
        let archived = broker.inspect().metadata().topics.partition(id).map_or(Offset(0), |it| it.archive.end());
        if group.end_offset() < end || (from > archived && !stage.history.borrow().topics[topic].expires) {
            return Err(format!(
                "{id} has {from} to {}, and not up to {end}: {:?}",
                group.end_offset(),
                group.status()
            ));
        }
        tracing::debug!("reading {id} from {from} to {end}");
        while from < end {
            for entry in group.read(from, 1 << 20).await.map_err(|error| format!("{id}: {error}"))? {
                from = entry.offset + entry.events.into();
                // A restore leaves a hole for what had expired. Nothing is served from there.
                if entry.data.is_empty() && from <= scanned.start {
                    continue;
                }
                let batch = Batch::trusted(entry.data).map_err(|error| format!("{id}: {error}"))?;
                let mut places = (entry.offset.0..).map(|offset| Place { topic, partition, offset });
                for block in batch.blocks() {
                    let events = block.open().map_err(|error| format!("{id}: {error}"))?;
                    let reads = events.iter().zip(&mut places).map(|(event, place)| (place, found(event)));
                    stage.history.borrow_mut().reads.extend(reads);
                }
            }
        }
    }
    Ok(())
}
