//! Taking a backup during the storm, and restoring it into another cluster during a storm of its own.
//!
//! Each step is repeated, at any node, until it succeeds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use weirline_backup::{Backups, Fit, GroupId, Piece, Planner, Restores, Snapshot, Step};
use weirline_broker::Code;

use super::recovery::{ask, demand};
use super::stage::{Stage, topic_name};
use crate::history::History;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// The longest rest between two steps, in which the cluster moves on.
const STEP_PAUSE: Duration = Duration::from_millis(60);

#[derive(Clone, Default)]
pub(super) struct Backup {
    snapshot: Bytes,
    pieces: Vec<(GroupId, Bytes)>,
    /// From the request for the snapshot to its answer.
    taken: Range<Duration>,
}

impl Backup {
    fn snapshot(&self) -> Snapshot {
        Snapshot::decode(&self.snapshot).expect("a node's snapshot can be read")
    }

    /// What of `history` must hold after a restore.
    pub(super) fn past(&self, history: &History) -> History {
        let (snapshot, mut ends) = (self.snapshot(), BTreeMap::new());
        for (group, topic, copy) in snapshot.partitions() {
            let number = (0..history.topics.len()).find(|&number| topic_name(number) == topic.name);
            ends.extend(number.map(|number| ((number, group.partition.0), copy.end.0)));
        }
        crate::history::backup::as_of_backup(history, self.taken.clone(), &ends)
    }
}

/// Begins at any moment of the storm, and leaves the backup on the stage.
pub(super) async fn take(stage: Rc<Stage>) {
    let random = &mut stage.cluster.random();
    stage.rest(random, stage.plan.duration).await;
    let (mut planner, mut backup) = (Planner::default(), Backup::default());
    loop {
        let step = planner.next_step();
        tracing::debug!("the backup's next step is {step:?}");
        let done = match step {
            Step::Snapshot => {
                let began = stage.now();
                let answer =
                    ask(&stage, random, async |_, broker, context| Backups::new(&broker).snapshot(&context).await);
                answer.await.map(|snapshot| {
                    stage.count("backups: snapshots");
                    (backup.snapshot, backup.taken) = (snapshot, began..stage.now());
                    planner.begin_round(&backup.snapshot());
                })
            }
            Step::Piece(group, offsets) => {
                let answer = ask(&stage, random, async move |_, broker, context| {
                    match Backups::new(&broker).export(&context, group, offsets).await {
                        Err(problem) if problem.code == Code::NotFound => Ok(None),
                        answer => answer.map(Some),
                    }
                });
                answer.await.map(|encoded| match encoded {
                    Some(encoded) if Piece::decode(&encoded).is_ok_and(|piece| planner.add(&piece)) => {
                        backup.pieces.push((group, encoded));
                    }
                    Some(_) => stage.fail(format!("a node sent another piece of {group} than was asked for")),
                    None => planner.note_deletion(),
                })
            }
            Step::End(Fit::Whole) => return drop(stage.backup.replace(Some(backup))),
            Step::End(fit) => {
                (planner, backup) = Default::default();
                Err(format!("it is {fit:?}"))
            }
        };
        if let Err(complaint) = done {
            tracing::debug!("a step of the backup failed: {complaint}");
            stage.count("backups: failed steps");
            stage.cluster.sleep(RETRY_PAUSE).await;
        }
        stage.rest(random, STEP_PAUSE).await;
    }
}

pub(super) async fn restore(stage: &Rc<Stage>, random: &mut Rng, backup: &Backup) -> Result<(), String> {
    stage.sinks.are_held.set(true);
    let begin = async || {
        let snapshot = backup.snapshot.clone();
        ask(stage, random, async move |_, broker, context| Restores::new(&broker).begin(&context, &snapshot).await)
            .await
    };
    demand(stage, "the restore begins", begin).await?;

    let wanted: BTreeSet<GroupId> = backup.snapshot().partitions().map(|(group, ..)| group).collect();
    for (_, piece) in backup.pieces.iter().filter(|(group, _)| wanted.contains(group)) {
        stage.rest(random, STEP_PAUSE).await;
        let import = async || {
            let piece = piece.clone();
            ask(stage, random, async move |_, broker, context| Restores::new(&broker).import(&context, piece).await)
                .await
        };
        demand(stage, "a piece is restored", import).await?;
    }

    let finish = async || {
        let snapshot = backup.snapshot.clone();
        ask(stage, random, async move |_, broker, context| Restores::new(&broker).finish(&context, &snapshot).await)
            .await
    };
    demand(stage, "the restore finishes", finish).await?;

    stage.rest(random, STEP_PAUSE * 5).await;
    stage.sinks.are_held.set(false);
    let resume = async || {
        ask(stage, random, async |_, broker, context| Restores::new(&broker).resume(&context).await.map(drop)).await
    };
    demand(stage, "the hold ends", resume).await?;
    stage.count("backups: restored");
    Ok(())
}
