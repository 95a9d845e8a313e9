//! One seeded run: clients and faults for a while, then calm, then the demand for progress and the history's checks.

mod backup;
mod compaction;
mod consumers;
mod faults;
mod growth;
mod link;
mod observer;
mod operator;
mod plan;
mod producers;
mod recovery;
mod schedules;
mod sdk;
mod sinks;
mod stage;
mod tiering;
mod wildcards;

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::Duration;

use weirline_archive::sim::{SimStore, StoreFaults};
use xxhash_rust::xxh3::Xxh3;

use self::backup::Backup;
pub use self::compaction::CompactionPlan;
use self::faults::Nemesis;
pub use self::plan::{Fault, Plan, SubscriberPlan, SubscriptionPlan, TopicPlan};
pub use self::schedules::SchedulePlan;
pub use self::sinks::SinkPlan;
use self::stage::{Phase, Stage};
use crate::history::{Breach, History, Violation};
use crate::world::{Cluster, Scene, World};

/// Far more than any run needs, whose every step has its own bound.
const LONGEST_RUN: Duration = Duration::from_secs(1_000);
/// Work that never ends, though the clock moves, shows as this many steps a second of the storm.
const MOST_STEPS_A_SECOND: u64 = 1_000_000;

/// The result of one run.
#[derive(Debug, Default)]
pub struct Report {
    pub violations: Vec<Violation>,
    /// Panics, missing progress, and other failures that are not in the history.
    pub failures: Vec<String>,
    /// Of every step, frame and answer.
    pub trace_hash: u64,
    pub virtual_time: Duration,
    /// How often each fault, and each notable answer, came up.
    pub tally: BTreeMap<String, u64>,
}

impl Report {
    /// Everything that went wrong, a line each. A run has passed if there is nothing.
    pub fn problems(&self) -> Vec<String> {
        self.violations.iter().map(Violation::to_string).chain(self.failures.iter().cloned()).collect()
    }

    pub fn shows(&self, breach: Breach) -> bool {
        self.violations.iter().any(|violation| violation.breach == breach)
    }
}

pub fn run(plan: &Plan) -> Report {
    catch_unwind(AssertUnwindSafe(|| play(plan))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let failure = format!("panic at {}: {}", Scene.to_string().trim_start(), text.unwrap_or("no message"));
        Report { failures: vec![failure], ..Report::default() }
    })
}

fn play(plan: &Plan) -> Report {
    let (mut report, history, backup) = play_cluster(plan, None);
    let Some(backup) = backup else { return report };
    let restore = Restore { past: backup.past(&history), backup, begins: report.virtual_time };
    let (Report { violations, failures, trace_hash, virtual_time, tally }, ..) =
        play_cluster(&plan.of_restore(), Some(restore));
    let mark = |text| format!("after a restore, {text}");
    report.violations.extend(violations.into_iter().map(|it| Violation { detail: mark(it.detail), ..it }));
    report.failures.extend(failures.into_iter().map(mark));
    tally.into_iter().for_each(|(what, count)| *report.tally.entry(what).or_default() += count);
    Report { trace_hash: report.trace_hash ^ trace_hash, virtual_time, ..report }
}

/// What the second cluster starts from.
struct Restore {
    backup: Backup,
    past: History,
    begins: Duration,
}

fn play_cluster(plan: &Plan, restore: Option<Restore>) -> (Report, History, Option<Backup>) {
    let own = plan.clone();
    let builder = World::builder(plan.seed).nodes(plan.cores.len() as u32).topology(plan.topology);
    let archive = SimStore::new(plan.seed);
    archive.set_faults(StoreFaults::all(plan.store_faults));
    let builder = if plan.has_tiering() { builder.archive(&archive) } else { builder };
    let builder = builder.peer_queue_bytes(plan.peer_queue_bytes);
    let world = builder.settings(move |settings| own.apply(settings)).build();
    let stage = Stage::new(world.cluster(), plan.clone(), archive);
    let backup = restore.map(|Restore { backup, past, begins }| {
        world.run_for(begins);
        stage.history.replace(past);
        backup
    });
    let other = plan.has_link().then(|| link::build(&world, plan));
    let mirror = other.as_ref().map(World::cluster);
    let (director, inherited) = (stage.clone(), Vec::from_iter(sizes(&stage.history.borrow())));
    world.spawn(async move {
        if let Err(failure) = direct(&director, backup, mirror).await {
            recovery::log_replicas(&director);
            director.fail(failure);
        }
        director.phase.set(Phase::Over);
    });
    let most_steps = plan.duration.as_secs().max(5) * MOST_STEPS_A_SECOND;
    world.run_until(LONGEST_RUN, || stage.phase.get() == Phase::Over || world.steps() > most_steps);
    if stage.phase.get() != Phase::Over {
        stage.fail(format!("the run has not ended after {} steps and {:?}", world.steps(), world.now()));
    }

    let (history, mut hasher) = (stage.history.take(), Xxh3::with_seed(world.trace_hash()));
    history.hash(&mut hasher);
    let mut tally = stage.tally.take();
    tally.extend(
        sizes(&history).zip(inherited).map(|((what, count), (_, old))| (what.to_owned(), (count - old) as u64)),
    );
    tally.insert("steps".into(), world.steps());
    tally.insert("frames dropped by full queues".into(), world.overflows());
    let (violations, failures) = (history.check(), stage.failures.take());
    let report = Report { violations, failures, trace_hash: hasher.finish(), virtual_time: world.now(), tally };
    (report, history, stage.backup.take())
}

async fn direct(stage: &Rc<Stage>, backup: Option<Backup>, mirror: Option<Cluster>) -> Result<(), String> {
    let (cluster, random) = (&stage.cluster, &mut stage.cluster.random());
    let nemesis = Nemesis::start(stage);
    recovery::demand(stage, "the cluster forms", async || recovery::all_ready(stage, &nemesis)).await?;
    if backup.is_none() {
        recovery::ask(stage, random, async |stage, broker, context| operator::set_up(&stage, &broker, &context).await)
            .await?;
    }
    let schedulers = schedules::set_up(stage, random).await?;
    let storm = cluster.spawn(storm(stage.clone(), nemesis.clone()));
    if let Some(backup) = backup {
        backup::restore(stage, random, &backup).await?;
    }

    let mut clients = schedulers;
    for topic in 0..stage.plan.topics.len() {
        cluster.spawn(producers::send_requests(stage.clone(), topic));
        clients.push(cluster.spawn(sdk::produce(stage.clone(), sdk::Destination::Planned(topic))));
    }
    for (subscriber, audience) in stage.audiences.iter().enumerate() {
        for _ in 0..audience.habits.consumers {
            cluster.spawn(consumers::consume(stage.clone(), subscriber));
        }
    }
    for sink in 0..stage.sinks.count() {
        cluster.spawn(sinks::change_moods(stage.clone(), sink));
    }
    cluster.spawn(operator::meddle(stage.clone()));
    if stage.plan.grows {
        clients.push(cluster.spawn(growth::play(stage.clone())));
    }
    if stage.plan.wildcards {
        clients.push(cluster.spawn(wildcards::play(stage.clone())));
    }
    if stage.plan.has_backup() {
        clients.push(cluster.spawn(backup::take(stage.clone())));
    }
    let mirror = mirror.map(|cluster| link::Mirror { stage: stage.clone(), cluster });
    clients.extend(mirror.clone().map(|mirror| cluster.spawn(mirror.play())));
    let keyed = stage.plan.compaction.clone().filter(|_| !stage.plan.is_beyond_repair());
    let keyed = keyed.map(|plan| cluster.spawn(compaction::play(stage.clone(), plan)));
    storm.await;

    if stage.plan.is_beyond_repair() {
        recovery::salvage(stage, &nemesis).await;
        return Ok(());
    }
    recovery::recover(stage, &nemesis, clients).await?;
    futures_util::future::OptionFuture::from(keyed).await;
    if let Some(mirror) = mirror {
        mirror.conclude().await?;
    }
    schedules::conclude(stage, random).await
}

async fn storm(stage: Rc<Stage>, nemesis: Rc<Nemesis>) {
    stage.cluster.spawn(nemesis.clone().rage());
    stage.cluster.sleep(stage.plan.duration).await;
    stage.phase.set(Phase::Calm);
    stage.archive.heal();
    nemesis.relent();
}

fn sizes(history: &History) -> impl Iterator<Item = (&'static str, usize)> {
    use crate::history::Outcome::{Done, Refused, Unknown};
    let (publishes, acks, deliveries) = (&history.publishes, &history.acks, &history.deliveries);
    [
        ("events acknowledged", publishes.iter().filter(|publish| matches!(publish.outcome, Done(..))).count()),
        ("events in doubt", publishes.iter().filter(|publish| publish.outcome == Unknown).count()),
        ("events rejected", publishes.iter().filter(|publish| publish.outcome == Refused).count()),
        ("deliveries", deliveries.len()),
        ("deliveries replayed", deliveries.iter().filter(|delivery| delivery.id.replay > 0).count()),
        ("acks confirmed", acks.iter().filter(|ack| matches!(ack.outcome, Done(..))).count()),
        ("acks stale", acks.iter().filter(|ack| ack.outcome == Refused).count()),
        ("dead letters listed", history.listings.iter().map(|listing| listing.letters.len()).sum()),
        ("webhooks: dead letters", history.sinks.iter().map(|sink| sink.letters.len()).sum()),
        ("gaps", history.gaps.len()),
        ("seeks", history.seeks.iter().filter(|seek| matches!(seek.outcome, Done(..))).count()),
        ("scans cut by retention", history.scans.iter().filter(|scan| scan.start.offset > 0).count()),
    ]
    .into_iter()
}
