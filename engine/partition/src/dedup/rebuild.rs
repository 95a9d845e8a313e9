//! Fills a window's holes: from the replica's own log, and from other replicas where retention has deleted that.

use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use weirline_core::{Core, Problem, Request};
use weirline_record::{Batch, Offset};
use weirline_replica::{GroupId, ReplicaId};

use super::keeper::{FLUSHED_IDS, INTERVAL, plan, write_ids};
use super::{Dedup, Key, Seen};
use crate::replicas::{Replica, Replicas};

const READ_BYTES: usize = 1 << 20;
/// The most of the log that is read for one run.
const LOG_BYTES: usize = 64 << 20;
/// The most ids that a replica sends from its memory in one answer.
const SENT_IDS: usize = 1 << 13;
const CALL_LIMIT: Duration = Duration::from_secs(2);
/// How long a leader keeps publishes waiting for ids that only a replica that does not answer may have.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often the replicas are asked again for ids that were given up.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(30);

/// Asks a replica for the ids from `offset` on.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct IdsRequest {
    group: GroupId,
    /// After a restore, the same group may be another topic's on a node that is behind.
    replica: ReplicaId,
    offset: u64,
    /// To go on with a run: its salt, and a page.
    next: Option<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
enum IdsAnswer {
    /// Some of the `count` ids of the offsets up to `end`, in the order of a run. Earlier ids may be among them.
    Ids {
        end: u64,
        count: u64,
        #[serde(skip)]
        ids: Vec<Bytes>,
        next: Option<(u64, u64)>,
    },
    /// It has no ids below `end`, and no log to read them from.
    Lacking { end: u64 },
}

impl Request for IdsRequest {
    const NAME: &'static str = "partition.dedup_ids";
    type Response = IdsAnswer;

    fn response_payload(answer: &mut IdsAnswer) -> Option<&mut Vec<Bytes>> {
        if let IdsAnswer::Ids { ids, .. } = answer { Some(ids) } else { None }
    }
}

pub(crate) fn register(core: &Core, replicas: &Rc<Replicas>) {
    core.peers.handle(replicas, |replicas, request| async move { serve_ids(&replicas, request).await });
}

async fn serve_ids(replicas: &Replicas, request: IdsRequest) -> Result<IdsAnswer, Problem> {
    let IdsRequest { group, offset, next, .. } = request;
    let not_now = || Problem::unavailable(format!("{} cannot give its ids now", replicas.core.leaders.name_of(group)));
    let replica = replicas.get(group).ok().filter(|held| held.member == request.replica).ok_or_else(not_now)?;
    let window = &replica.machine.window;
    let answer = |end, count, ids: &[Seen], next| {
        let mut bytes = Vec::new();
        ids.iter().for_each(|seen| seen.encode(&mut bytes));
        IdsAnswer::Ids { end, count, ids: vec![bytes.into()], next }
    };

    let runs = window.runs.borrow().clone();
    let mut covering = runs.iter().filter(|run| run.header.offsets.contains(&offset));
    if let Some(run) = covering.find(|run| next.is_none_or(|(salt, _)| salt == run.header.salt)) {
        let (ids, page) = window.scan(run, next.map_or(0, |(_, page)| page)).await.map_err(|_| not_now())?;
        return Ok(answer(run.header.offsets.end, run.header.ids, &ids, page.map(|page| (run.header.salt, page))));
    }
    let recent = window.recent.borrow();
    let (held, Range { start: floor, end }) = (recent.held(), recent.offsets());
    if next.is_some() {
        Err(not_now())
    } else if held.contains(&offset) {
        let mut ids: Vec<Seen> = recent.ids().skip_while(|seen| seen.offset.0 < offset).take(SENT_IDS + 1).collect();
        let end = (ids.len() > SENT_IDS).then(|| ids.pop()).flatten().map_or(held.end, |next| next.offset.0);
        ids.sort_unstable_by_key(Seen::rank);
        Ok(answer(end, ids.len() as u64, &ids, None))
    } else if offset < floor.min(replica.group.end_offset().0) || offset < end.min(replica.group.start_offset().0) {
        let limit = floor.max(end.min(replica.group.start_offset().0));
        Ok(IdsAnswer::Lacking { end: window.first_hole(offset..limit, &[]).map_or(limit, |hole| hole.end) })
    } else {
        // It has yet to apply them, or to read them from its log.
        Err(not_now())
    }
}

/// Fills a part of a replica's first hole, and says whether it did.
pub(super) async fn fill_a_hole(core: &Core, replica: &Replica) -> bool {
    let (window, now) = (&replica.machine.window, core.runtime.now());
    let retries = &window.retries;
    let Some(hole) = replica.dedup_hole(core) else {
        retries.waiting_since.take();
        return now >= retries.recover_at.get() && recover(core, replica).await;
    };
    if now < retries.rebuild_at.get() {
        return false;
    }
    let Offset(start) = replica.group.start_offset();
    let has_filled = if hole.start >= start {
        read_log(core, replica, hole).await
    } else {
        let hole = hole.start..hole.end.min(start);
        let copied = copy(core, replica, hole.clone()).await;
        let is_waited_for = copied == Copied::NotNow && replica.group.is_ready_leader();
        let waiting_since = is_waited_for.then(|| retries.waiting_since.get().unwrap_or(now));
        retries.waiting_since.set(waiting_since);
        // A replica that is still replaying its log may find that those ids have left the window.
        let is_current =
            replica.group.is_ready_leader() || replica.group.applied_index() >= replica.group.status().commit_index;
        match copied {
            Copied::Some => true,
            Copied::NobodyHas { end } => is_current && give_up(core, replica, hole.start..end),
            Copied::NotNow if waiting_since.is_some_and(|since| now >= since + PATIENCE) => {
                give_up(core, replica, hole)
            }
            Copied::NotNow | Copied::NotWritten => false,
        }
    };
    if !has_filled {
        retries.rebuild_at.set(core.runtime.now() + INTERVAL / 2);
    }
    has_filled
}

fn give_up(core: &Core, replica: &Replica, offsets: Range<u64>) -> bool {
    let (window, Range { start, end }) = (&replica.machine.window, offsets.clone());
    tracing::warn!(
        "{} has lost the ids of offsets {start} to {} from its dedup window, so their repeats may be stored again",
        core.leaders.name_of(replica.id),
        end - 1
    );
    window.windows.forgotten_events.add(end - start);
    window.lost.borrow_mut().push(offsets);
    window.retries.recover_at.set(core.runtime.now() + RECOVERY_INTERVAL);
    window.progress.notify();
    true
}

/// Asks again for what was given up, since a replica that has it may have returned.
async fn recover(core: &Core, replica: &Replica) -> bool {
    let window = &replica.machine.window;
    let (lost, live) = (window.lost.borrow().clone(), window.recent.borrow().offsets());
    for lost in lost {
        if let Some(hole) = window.first_hole(lost.start.max(live.start)..lost.end, &[])
            && copy(core, replica, hole).await == Copied::Some
        {
            return true;
        }
    }
    window.retries.recover_at.set(core.runtime.now() + RECOVERY_INTERVAL);
    false
}

async fn read_log(core: &Core, replica: &Replica, hole: Range<u64>) -> bool {
    let (mut ids, mut reached, mut bytes) = (Vec::new(), hole.start, 0);
    while reached < hole.end && ids.len() < FLUSHED_IDS && bytes < LOG_BYTES {
        // The log repairs its own damage, and what is not applied yet will be.
        let entries = replica.group.read(Offset(reached), READ_BYTES).await.unwrap_or_default();
        if entries.is_empty() {
            break;
        }
        for entry in entries.iter().take_while(|entry| entry.offset.0 < hole.end) {
            // An entry that a repair gave up is no batch.
            if let Ok(batch) = Batch::trusted(entry.data.clone()) {
                let stored = |(key, at): (Key, u64)| key.stored(entry.offset + at, entry.timestamp_ms);
                ids.extend(Key::all_of(&batch, Dedup::Content).into_iter().zip(0..).map(stored));
                bytes += batch.size().saturating_sub(entry.data.len());
            }
            bytes += entry.data.len();
        }
        reached = entries[entries.len() - 1].end_offset().0.min(hole.end);
        core.runtime.yield_now().await;
    }
    let has_written = reached > hole.start && write_ids(core, replica, hole.start..reached, &ids).await;
    replica.machine.window.windows.rebuilt_events.add(if has_written { reached - hole.start } else { 0 });
    has_written
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Copied {
    Some,
    /// Every other replica has said that it lacks the ids below `end`.
    NobodyHas {
        end: u64,
    },
    /// One that may have them did not give them.
    NotNow,
    NotWritten,
}

async fn ask(core: &Core, request: IdsRequest) -> Result<IdsAnswer, Problem> {
    let node = request.replica.node;
    let to = core.view.state().address_of(request.group, node).filter(|_| core.view.state().is_live(node));
    let to = to.ok_or_else(|| Problem::unavailable(format!("node {node} is down")))?;
    core.peers.call_within(to, request, CALL_LIMIT).await
}

/// Copies the start of `hole` from the first replica that has it.
async fn copy(core: &Core, replica: &Replica, hole: Range<u64>) -> Copied {
    let (window, group, mine) = (&replica.machine.window, replica.id, replica.member);
    let others: Vec<ReplicaId> = match core.view.state().topics.partition(group) {
        Some(partition) if !partition.has_retired(mine.incarnation) => {
            partition.holders().map(|holder| holder.id).filter(|&id| id != mine).collect()
        }
        _ => return Copied::NotNow,
    };
    let mut lacking_below = Some(hole.end);
    for other in others {
        let request = IdsRequest { group, replica: other, offset: hole.start, next: None };
        let (end, count, first, next) = match ask(core, request).await {
            Ok(IdsAnswer::Ids { end, count, ids, next }) if end > hole.start => (end.min(hole.end), count, ids, next),
            Ok(IdsAnswer::Lacking { end }) if end > hole.start => {
                lacking_below = lacking_below.map(|below| below.min(end));
                continue;
            }
            _ => {
                lacking_below = None;
                continue;
            }
        };
        let rest = stream::try_unfold(next, async |next| {
            if next.is_none() {
                return Ok(None);
            }
            match ask(core, IdsRequest { next, ..request }).await {
                Ok(IdsAnswer::Ids { ids, next, .. }) => Ok(Some((ids, next))),
                _ => Err(io::Error::from(io::ErrorKind::ConnectionAborted)),
            }
        });
        let pieces = stream::iter([Ok(first)]).chain(rest);
        let source = pieces
            .map(|piece| piece.map(|ids| ids.iter().flat_map(|part| Seen::decode_all(part)).collect()))
            .boxed_local();
        let written = window.add_run(plan(core, replica, hole.start..end, count), vec![source]).await;
        if written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionAborted) {
            lacking_below = None;
        } else if window.note_write(written) {
            window.windows.rebuilt_events.add(end - hole.start);
            return Copied::Some;
        } else {
            return Copied::NotWritten;
        }
    }
    lacking_below.map_or(Copied::NotNow, |end| Copied::NobodyHas { end })
}
