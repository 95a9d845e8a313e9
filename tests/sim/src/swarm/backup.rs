//! Taking and pruning backups during the storm, in a store with faults of its own, and restoring the last one into
//! another cluster during another storm.
//!
//! Each command is repeated until it succeeds, and some are killed on the way.

use std::collections::BTreeMap;
use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{Either, select};
use weirline_archive::sim::{SimStore, StoreFaults};
use weirline_backup::copier::{self, Error, Keep};
use weirline_backup::{Outline, Restores};

use super::link::delete_holds;
use super::plan::pick;
use super::recovery::{ask, demand};
use super::stage::{Stage, topic_name};
use crate::copier::{Copier, audit};
use crate::history::History;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// The longest rest between two steps, in which the cluster moves on.
const STEP_PAUSE: Duration = Duration::from_millis(60);
const KILLED_WITHIN: Duration = Duration::from_secs(1);
const FAULT_CHANCES: [f64; 3] = [0.0, 0.005, 0.03];

pub(super) struct Backup {
    store: SimStore,
    outline: Outline,
    /// From the request for the snapshot to its answer.
    taken: Range<Duration>,
}

impl Backup {
    /// What of `history` must hold after a restore.
    pub(super) fn past(&self, history: &History) -> History {
        let mut ends = BTreeMap::new();
        for (group, topic, copy) in self.outline.partitions() {
            let number = (0..history.topics.len()).find(|&number| topic_name(number) == topic.name);
            ends.extend(number.map(|number| ((number, group.partition.0), copy.offsets.end.0)));
        }
        crate::history::backup::as_of_backup(history, self.taken.clone(), &ends)
    }
}

/// One that rests before each call, and ends the store's faults with the storm.
fn copier_of(stage: &Rc<Stage>, store: &SimStore) -> Copier {
    let (own, store, mut random) = (stage.clone(), store.clone(), stage.cluster.random());
    Copier::new(&stage.cluster).alone().before_call(move |_| {
        if !own.is_stormy() {
            store.heal();
        }
        Box::pin(own.cluster.sleep(STEP_PAUSE.mul_f64(random.f64())))
    })
}

async fn until_done<T>(
    stage: &Stage,
    store: &SimStore,
    random: &mut Rng,
    what: &str,
    command: impl AsyncFn() -> Result<T, Error>,
) -> T {
    loop {
        let is_killed = stage.is_stormy() && random.u8(..4) == 0;
        let life = if is_killed { KILLED_WITHIN.mul_f64(random.f64()) } else { Duration::from_secs(1_000) };
        match select(pin!(command()), pin!(stage.cluster.sleep(life))).await {
            Either::Left((Ok(done), _)) => return done,
            Either::Left((Err(error), _)) => {
                tracing::info!("a command that {what} has failed: {error}");
                stage.count(format!("backups: failed while it {what}"));
            }
            Either::Right(_) => stage.count(format!("backups: killed while it {what}")),
        }
        if !stage.is_stormy() {
            store.heal();
        }
        stage.cluster.sleep(RETRY_PAUSE).await;
    }
}

/// Takes up to three, at any moments of the storm, and leaves the last on the stage.
pub(super) async fn take(stage: Rc<Stage>) {
    let random = &mut stage.cluster.random();
    let store = SimStore::new(random.u64(..));
    store.set_faults(StoreFaults::all(pick(random, &FAULT_CHANCES)));
    let (copier, count) = (copier_of(&stage, &store), random.u32(1..=3));
    let (repository, keep) = (copier.repository(&store), Keep { newest: random.u64(1..=2), within_ms: 0 });
    for turn in 1..=count {
        stage.rest(random, stage.plan.duration / count).await;
        let is_last = turn == count || !stage.is_stormy();
        let add = async || repository.add(&copier, false).await;
        let manifest = until_done(&stage, &store, random, "copies", add).await;
        stage.count("backups: taken");
        let backup = Backup { store: store.clone(), outline: manifest.outline, taken: copier.snapshot_taken() };
        stage.backup.replace(Some(backup));
        if is_last {
            break;
        }
        until_done(&stage, &store, random, "prunes", async || repository.prune(keep).await).await;
    }
    store.heal();
    // Pruning spares what it names until the next backup, and the audit counts only what finished ones need.
    store.set_object("backups/unfinished", None);
    until_done(&stage, &store, random, "prunes", async || repository.prune(keep).await).await;
    if let Err(complaint) = audit(&copier, &store).await {
        stage.fail(complaint);
    }
}

pub(super) async fn restore(stage: &Rc<Stage>, random: &mut Rng, backup: &Backup) -> Result<(), String> {
    stage.sinks.are_held.set(true);
    backup.store.set_faults(StoreFaults::all(pick(random, &FAULT_CHANCES)));
    let copier = copier_of(stage, &backup.store);
    let repository = copier.repository(&backup.store);
    let restore = async || {
        let restored = async { copier::restore(&copier, &repository, &repository.open(None).await?).await }.await;
        restored.map_err(|error| error.to_string())
    };
    demand(stage, "the restore finishes", restore).await?;

    stage.rest(random, STEP_PAUSE * 5).await;
    stage.sinks.are_held.set(false);
    let resume = async || {
        ask(stage, random, async |_, broker, context| Restores::new(&broker).resume(&context).await.map(drop)).await
    };
    demand(stage, "the hold ends", resume).await?;
    let unlink = async || ask(stage, random, async |_, broker, context| delete_holds(&broker, &context).await).await;
    demand(stage, "nothing is kept for a link", unlink).await?;
    stage.count("backups: restored");
    Ok(())
}
