//! Keeps each replica's run files in line with its partition's list: it copies those that are missing or damaged,
//! deletes those that can never be listed again, and rereads the others now and then.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use serde::{Deserialize, Serialize};
use weirline_control::{CompactedRun, Partition};
use weirline_core::{Core, Problem, Request};
use weirline_record::{NodeId, Offset};
use weirline_replica::{GroupId, ReplicaId};
use weirline_runtime::Signal;

use super::files::{self, Sink};
use super::runs::{Source, blocks_within, file_name, id_of};
use super::{await_enlisted, enlisted, list_of};
use crate::replicas::{Replica, Replicas};

const INTERVAL: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// How long a directory goes unlisted while its list stays the same, and the scrub rests after a replica's last run.
const REST: Duration = Duration::from_secs(30);
const COPY_LIMIT: Duration = Duration::from_secs(60);
const READ_BYTES: usize = 4 << 20;
/// The runs' part of the scrub's pace, which comes on top of the logs'.
const SCRUB_SHARE: usize = 4;
/// The time that a replica outside the majority has to copy a new run, before it counts as behind.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Copying {
    /// A replica copies one run at a time.
    is_busy: Cell<bool>,
    idle: Signal,
    /// The version of the list for which the directory was last listed, and when.
    listed: Cell<Option<(u64, Duration)>>,
    retry_at: Cell<Duration>,
    /// When it was last seen to have every run.
    whole_at: Cell<Option<Duration>>,
    /// The offset that the scrub goes on at, and when.
    scrub: Cell<(Offset, Duration)>,
}

struct Busy<'a>(&'a Copying);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.is_busy.set(false);
        self.0.idle.notify();
    }
}

async fn busy(copying: &Copying) -> Busy<'_> {
    copying.idle.until(|| !copying.is_busy.get()).await;
    copying.is_busy.set(true);
    Busy(copying)
}

/// To a replica: copy this run, which is about to be listed, and answer once it is durable.
#[derive(Clone, Serialize, Deserialize)]
struct TakeRun {
    group: GroupId,
    replica: ReplicaId,
    run: CompactedRun,
}

impl Request for TakeRun {
    const NAME: &'static str = "compaction.take_run";
    type Response = ();
}

/// To a replica: whether it has every run of the list with this version, or of a later one.
#[derive(Clone, Serialize, Deserialize)]
struct HasRuns {
    group: GroupId,
    replica: ReplicaId,
    version: u64,
}

impl Request for HasRuns {
    const NAME: &'static str = "compaction.has_runs";
    type Response = bool;
}

fn find(replicas: &Replicas, group: GroupId, id: ReplicaId) -> Result<Rc<Replica>, Problem> {
    let replica = replicas.get(group)?;
    if replica.member == id { Ok(replica) } else { Err(replicas.core.leaders.not_leader(group)) }
}

pub(super) fn register(core: &Core, replicas: &Rc<Replicas>) {
    core.peers.handle(replicas, |replicas, TakeRun { group, replica, run }| async move {
        let replica = find(&replicas, group, replica)?;
        copy(&replicas, &replica, &run).await
    });
    core.peers.handle(replicas, |replicas, HasRuns { group, replica, version }| async move {
        let (replica, list) = (find(&replicas, group, replica)?, list_of(&replicas.core, group));
        let has_all = replica.compaction.runs.missing(&list).next().is_none();
        Ok(list.version >= version && has_all)
    });
}

async fn copy(replicas: &Replicas, replica: &Replica, run: &CompactedRun) -> Result<(), Problem> {
    let (core, files) = (&*replicas.core, &replica.compaction.runs);
    let _busy = busy(&files.copying).await;
    if files.has(run.id) {
        return Ok(());
    }
    let list = list_of(core, replica.id);
    if run.id.version < list.version && !list.runs.contains(run) {
        return Err(Problem::unavailable("the run is no longer wanted"));
    }
    let source = Source { core, replica, run };
    let (index, head) = source.head().await?;
    let fill = async |sink: &mut Sink<'_>| -> io::Result<String> {
        if !list.runs.contains(run) {
            sink.use_reserve();
        }
        sink.push(&head).await?;
        let mut left = &index.blocks[..];
        while !left.is_empty() {
            let blocks = blocks_within(left, READ_BYTES);
            for packed in source.packed(blocks).await.map_err(io::Error::other)? {
                sink.push(&packed).await?;
            }
            left = &left[blocks.len()..];
        }
        Ok(file_name(run.id))
    };
    let created = files::create(replicas, replica, fill).await;
    created.map_err(|error| Problem::unavailable(format!("node {} cannot copy a run: {error}", core.address.node)))?;
    files.note_written(run.id);
    Ok(())
}

/// Ends once a majority of the partition's replicas has `run`, which the caller's has. The others copy it later.
pub(super) async fn spread(
    core: &Core,
    own: &Replica,
    partition: &Partition,
    run: &CompactedRun,
) -> Result<(), Problem> {
    #[cfg(feature = "planted-faults")]
    if super::planted::LIST_BEFORE_COPYING.get() {
        return Ok(());
    }
    let group = own.id;
    let ask = async |replica: ReplicaId| {
        if replica == own.member {
            return Ok(());
        }
        let to = core.view.state().address_of(group, replica.node).ok_or_else(|| core.leaders.not_leader(group))?;
        core.peers.call_within(to, TakeRun { group, replica, run: run.clone() }, COPY_LIMIT).await
    };
    let mut answers: FuturesUnordered<_> = partition.replicas.iter().map(|replica| ask(replica.id)).collect();
    let (mut lacking, mut failure) = (partition.replicas.len() / 2 + 1, core.leaders.not_leader(group));
    while lacking > 0 {
        match answers.next().await {
            Some(Ok(())) => lacking -= 1,
            Some(Err(problem)) => failure = problem,
            None => return Err(failure),
        }
    }
    Ok(())
}

pub(super) async fn keep(replicas: Rc<Replicas>, scrub_bytes_per_s: usize) {
    let (core, mut scrub_at, mut turn) = (&replicas.core, Duration::ZERO, 0);
    while let Some(enlisted) = await_enlisted(&replicas).await {
        let mut has_copied = false;
        for replica in &enlisted {
            let retry_at = &replica.compaction.runs.copying.retry_at;
            if core.runtime.now() >= retry_at.get() {
                match tend(&replicas, replica).await {
                    Ok(copied) => has_copied |= copied,
                    Err(problem) => {
                        tracing::debug!(%problem, "a replica's runs cannot be brought in line for now");
                        retry_at.set(core.runtime.now() + RETRY_DELAY);
                    }
                }
            }
            check_supply(core, replica).await;
        }
        let is_due = |replica: &&Rc<Replica>| replica.compaction.runs.copying.scrub.get().1 <= core.runtime.now();
        turn = (turn + 1) % enlisted.len().max(1);
        if scrub_bytes_per_s > 0
            && core.runtime.now() >= scrub_at
            && let Some(replica) = enlisted[turn..].iter().chain(&enlisted).find(is_due)
        {
            let bytes = scrub(core, replica).await * SCRUB_SHARE;
            scrub_at = core.runtime.now() + Duration::from_secs_f64(bytes as f64 / scrub_bytes_per_s as f64);
        }
        drop(enlisted);
        match has_copied {
            true => core.runtime.yield_now().await,
            false => core.runtime.sleep(INTERVAL * replicas.slowdown()).await,
        }
    }
}

/// Says whether it has copied a run.
async fn tend(replicas: &Replicas, replica: &Replica) -> Result<bool, Problem> {
    let (core, files) = (&replicas.core, &replica.compaction.runs);
    let (list, now) = (list_of(core, replica.id), core.runtime.now());
    if files.copying.listed.get().is_none_or(|(version, at)| version != list.version || now > at + REST) {
        let (directory, _busy) = (&replica.compaction.directory, busy(&files.copying).await);
        let known = files.present.borrow().clone();
        let entries = core.disk.list(directory).await.map_err(|error| Problem::unavailable(error.to_string()))?;
        let found = std::collections::BTreeSet::from_iter(entries.iter().filter_map(|entry| id_of(&entry.name)));
        let listed = std::collections::BTreeSet::from_iter(list.runs.iter().map(|run| run.id));
        // A crash may have come between a file's renaming and the sync of its directory.
        if !found.is_subset(&known) {
            core.disk.sync_directory(directory).await.map_err(|error| Problem::unavailable(error.to_string()))?;
        }
        files.present.borrow_mut().retain(|id| found.contains(id) || !known.contains(id));
        for id in found {
            if id.version >= list.version || listed.contains(&id) {
                files.present.borrow_mut().insert(id);
            } else if core.disk.remove(&directory.join(file_name(id))).await.is_ok() {
                files.present.borrow_mut().remove(&id);
                files.damaged.borrow_mut().remove(&id);
            }
        }
        files.copying.listed.set(Some((list.version, now)));
    }
    // One that no replica can give must not keep the others from being copied.
    let missing = Vec::from_iter(files.missing(&list));
    if missing.is_empty() {
        files.copying.whole_at.set(Some(now));
        return Ok(false);
    }
    copy(replicas, replica, missing[core.runtime.random() as usize % missing.len()]).await.map(|()| true)
}

/// This core's replicas that lack compacted events, which their logs do not show.
pub fn lacking_runs(replicas: &Replicas) -> Vec<GroupId> {
    let (core, grace) = (&replicas.core, GRACE * replicas.slowdown());
    let lacks = |replica: &Rc<Replica>| {
        let (files, list) = (&replica.compaction.runs, list_of(core, replica.id));
        files.copying.whole_at.get().is_none_or(|at| core.runtime.now() > at + grace)
            && files.missing(&list).next().is_some()
    };
    enlisted(replicas).into_iter().filter(lacks).map(|replica| replica.id).collect()
}

/// The leader of a partition that is moving learns whether its new replicas, and a majority of all, have the runs.
async fn check_supply(core: &Core, own: &Replica) {
    let is_open = |partition: &&Partition| partition.moving && !own.compaction.is_supplied(partition);
    let partition = core.view.state().topics.partition(own.id).filter(is_open).cloned();
    let Some(partition) = partition.filter(|_| own.group.is_ready_leader()) else { return };
    let (group, version) = (own.id, partition.compacted.version);
    let address_of = |node: NodeId| {
        let state = core.view.state();
        state.address_of(group, node).filter(|_| state.is_live(node))
    };
    let has_runs = async |replica: ReplicaId| {
        let Some(to) = address_of(replica.node) else { return false };
        core.peers.call_within(to, HasRuns { group, replica, version }, RETRY_DELAY).await.unwrap_or(false)
    };
    let answers = join_all(partition.replicas.iter().map(|replica| has_runs(replica.id))).await;
    let are_new_ones_whole = partition.replicas.iter().zip(&answers).all(|(replica, &has)| has || replica.filled);
    if are_new_ones_whole && answers.iter().filter(|&&has| has).count() > answers.len() / 2 {
        own.compaction.supplied.set(Some(partition.version));
    }
}

/// Reads some more of a replica's runs, which notes any damage, and says how many bytes that was.
async fn scrub(core: &Core, replica: &Replica) -> usize {
    let (list, place) = (list_of(core, replica.id), &replica.compaction.runs.copying.scrub);
    let from = place.get().0;
    let Some(run) = list.runs_from(from).first() else {
        place.set((Offset(0), core.runtime.now() + REST));
        return 0;
    };
    place.set((run.offsets.end, Duration::ZERO));
    let source = Source { core, replica, run };
    if replica.compaction.runs.has(run.id)
        && let Ok((index, head)) = source.head().await
        && let Some(at) = index.block_at(from)
    {
        let blocks = blocks_within(&index.blocks[at..], READ_BYTES / 4);
        place.set((blocks[blocks.len() - 1].end, Duration::ZERO));
        return head.len() + source.packed(blocks).await.unwrap_or_default().iter().map(|it| it.len()).sum::<usize>();
    }
    0
}
