//! Storing published events in a partition's schedule log, which is made for the first of them.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_control::{Command, Outcome};
use weirline_core::{Core, Problem, Request, Retry, unexpected};
use weirline_record::{Batch, BatchBuilder, Offset, PartitionId};
use weirline_replica::GroupId;
use weirline_runtime::Signal;

use super::Record;
use super::record::identity_of;
use crate::dedup::{Key, Lookup};
use crate::machine::NO_PRODUCER;
use crate::replicas::Replica;
use crate::{Appended, Appender, Dedup, repair};

/// Publishes wait, for a while, once this much has been stored since the scheduler last began to read. Otherwise a
/// flood of them could leave it so far behind that releases are late.
const UNREAD_BYTES: usize = 4 << 20;
const UNREAD_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Unread {
    bytes: Cell<usize>,
    taken: Signal,
}

impl Unread {
    pub(super) fn take(&self) {
        self.bytes.set(0);
        self.taken.notify();
    }
}

/// To a schedule log's leader. It may be sent again.
#[derive(Clone, Serialize, Deserialize)]
struct Store {
    log: GroupId,
    /// The offsets below this count as released. A copy of the log can end sooner, and must not give them out again.
    used: Offset,
    /// One for each batch.
    dedups: Vec<Dedup>,
    #[serde(skip)]
    batches: Vec<Bytes>,
}

impl Request for Store {
    const NAME: &'static str = "partition.schedule";
    /// For each event of each batch, whether the dedup window knew it.
    type Response = Vec<Vec<bool>>;

    fn payload(&mut self) -> Option<&mut Vec<Bytes>> {
        Some(&mut self.batches)
    }
}

pub(super) fn register(appender: &Rc<Appender>) {
    appender.core.peers.handle(appender, |appender, request: Store| async move { store(&appender, request).await });
}

pub(super) async fn send(
    core: &Core,
    group: GroupId,
    used: Offset,
    batches: Vec<(Dedup, Batch)>,
) -> Result<Vec<Vec<bool>>, Problem> {
    let known = core.view.state().topics.partition(group).and_then(|partition| partition.schedule_log);
    let topic = match known {
        Some(topic) => topic,
        None => match core.control.propose_with(Command::OpenScheduleLog(group), Retry::Always).await? {
            Outcome::Topic { topic, .. } => topic,
            _ => return unexpected(),
        },
    };
    let log = GroupId { topic, partition: PartitionId(0) };
    let (dedups, batches) = batches.into_iter().map(|(dedup, batch)| (dedup, batch.into_bytes())).unzip();
    core.leaders.call(log, Store { log, used, dedups, batches }, Retry::Always).await
}

async fn store(appender: &Rc<Appender>, request: Store) -> Result<Vec<Vec<bool>>, Problem> {
    let Store { log, used, dedups, batches } = request;
    let (core, machine) = (&*appender.core, appender.replicas.led_and_current(log)?.machine.clone());
    core.runtime
        .timeout(UNREAD_PATIENCE, machine.unread.taken.until(|| machine.unread.bytes.get() < UNREAD_BYTES))
        .await;
    machine.unread.bytes.update(|bytes| bytes + batches.iter().map(Bytes::len).sum::<usize>());
    let replica = appender.replicas.led_and_current(log)?;
    repair::skip_to(core, &replica, used)?;
    let mut appends = Vec::with_capacity(batches.len());
    for (bytes, dedup) in batches.into_iter().zip(dedups) {
        let batch = Batch::trusted(bytes)?;
        appends.push((appender.append(log, batch.clone(), dedup)?, batch));
    }
    let mut duplicates = Vec::with_capacity(appends.len());
    for (append, batch) in appends {
        duplicates.push(store_cancelled_again(core, &replica, &batch, append.committed().await?).await?);
    }
    Ok(duplicates)
}

/// An event is no duplicate of one that was cancelled. Says which are left as duplicates.
async fn store_cancelled_again(
    core: &Core,
    replica: &Replica,
    batch: &Batch,
    appended: Appended,
) -> Result<Vec<bool>, Problem> {
    let mut duplicates = Vec::from_iter((0..batch.count() as usize).map(|index| appended.position(index).1));
    if !duplicates.contains(&true) {
        return Ok(duplicates);
    }
    let (mut dropped, mut freed) = (Vec::new(), BatchBuilder::new());
    let mut indexes = 0..;
    for block in batch.blocks() {
        for (stored, index) in block.open()?.iter().zip(indexes.by_ref()).filter(|&(_, index)| duplicates[index]) {
            if let Record::Published { event, .. } = Record::decode(stored)? {
                freed.push(Record::Freed(identity_of(&event)).encode().view());
                dropped.push((index, stored.to_event()));
            }
        }
    }
    // The last record of an identity says whether it is free.
    let freed = Key::all_of(&freed.finish(NO_PRODUCER, 0), Dedup::Content);
    let keys = Vec::from_iter(freed.iter().flat_map(|&key| [key, key.without_content()]));
    let (window, mut lookup) = (&replica.machine.window, Lookup::default());
    while !window.is_answered(&keys, &lookup) {
        let searched = window.search(&keys, &mut lookup).await;
        searched.map_err(|error| Problem::unavailable(format!("the dedup index cannot be read: {error}")))?;
    }
    let (mut again, mut taken) = (BatchBuilder::new(), BTreeSet::new());
    for ((index, stored), key) in dropped.into_iter().zip(freed) {
        let last = window.find(key.without_content(), 0, &lookup);
        if last.is_some() && last == window.find(key, 0, &lookup) && taken.insert(last) {
            again.push(stored.view());
            duplicates[index] = false;
        }
    }
    if !again.is_empty() {
        let (events, bytes) = (again.count(), again.finish(NO_PRODUCER, 0).into_bytes());
        let proposal = replica.group.propose(bytes, events).map_err(|error| core.leaders.refusal(replica.id, error))?;
        replica.group.committed(proposal.index, proposal.term).await.map_err(|_| replica.unconfirmed(core))?;
    }
    Ok(duplicates)
}
