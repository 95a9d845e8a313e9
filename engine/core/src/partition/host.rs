//! Opens and deletes this core's replicas as the metadata assigns them.
//!
//! A replica lives in `partitions/<topic id>-<partition>-<incarnation>` of one of the data directories. The name has
//! no core in it, so the number of cores can change between restarts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use weirline_meta::Command;
use weirline_record::{PartitionId, TopicId};
use weirline_replica::{GroupId, GroupSpec, ReplicaId};
use weirline_store::Log;

use super::ledger::Ledger;
use super::{Held, Replica, correlation, leadership, retention};
use crate::cluster::StartError;
use crate::shard::{FIRST_CORE, Shard};

const OPENED_AT_ONCE: usize = 16;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

fn folder(data_dir: &Path) -> PathBuf {
    data_dir.join("partitions")
}

fn directory_name(group: GroupId, incarnation: u32) -> String {
    format!("{}-{}-{incarnation}", group.topic, group.partition)
}

fn parse_directory_name(name: &str) -> Option<(GroupId, u32)> {
    let (topic, rest) = name.split_once('-')?;
    let (partition, incarnation) = rest.split_once('-')?;
    let group = GroupId { topic: TopicId(topic.parse().ok()?), partition: PartitionId(partition.parse().ok()?) };
    Some((group, incarnation.parse().ok()?))
}

/// The directory of every replica that this node stores.
async fn stored(shard: &Shard) -> Result<Vec<(GroupId, u32, PathBuf)>, StartError> {
    let mut stored = Vec::new();
    for folder in shard.settings.data_dirs.iter().map(|data_dir| folder(data_dir)) {
        shard.disk.create_directory(&folder).await.map_err(|error| StartError::storage(&folder, error))?;
        for entry in shard.disk.list(&folder).await.map_err(|error| StartError::storage(&folder, error))? {
            if let Some((group, incarnation)) = parse_directory_name(&entry.name) {
                stored.push((group, incarnation, folder.join(entry.name)));
            }
        }
    }
    Ok(stored)
}

pub(crate) async fn any_stored(shard: &Shard) -> Result<bool, StartError> {
    Ok(!stored(shard).await?.is_empty())
}

/// Opens this core's replicas, and from then on follows the metadata. The core must have caught up with it.
pub(crate) async fn start(shard: &Rc<Shard>) -> Result<(), StartError> {
    let mut assigned = shard.partitions.assigned.listen();
    let mut found = BTreeSet::new();
    for (group, incarnation, directory) in stored(shard).await? {
        if !shard.state().topics.has_retired(group, incarnation) {
            found.insert(directory);
        } else if shard.address.core == FIRST_CORE {
            remove(shard, &directory).await;
        }
    }
    leadership::start(shard);
    reconcile(shard, Some(&found)).await;
    retention::start(shard);
    correlation::start(shard);
    let shard = shard.clone();
    shard.runtime.clone().spawn(async move {
        loop {
            let failures = shard.partitions.held.borrow().values().any(|held| held.replica.is_err());
            if !failures {
                assigned.await;
            } else if shard.runtime.timeout(RETRY_INTERVAL, assigned).await.is_none() {
                retry_failed(&shard).await;
            }
            assigned = shard.partitions.assigned.listen();
            reconcile(&shard, None).await;
        }
    });
    Ok(())
}

/// Closes every replica cleanly. None is opened afterwards, because the node is leaving.
pub(crate) async fn close(shard: &Rc<Shard>) {
    shard.partitions.idle.until(|| !shard.partitions.busy.get()).await;
    correlation::close(shard).await;
    let replicas = shard.partitions.open_replicas();
    shard.partitions.held.take();
    stream::iter(replicas)
        .for_each_concurrent(OPENED_AT_ONCE, |replica| async move { replica.group.close().await })
        .await;
}

/// `found` is what was on disk when the node started, given in the first round alone.
async fn reconcile(shard: &Rc<Shard>, found: Option<&BTreeSet<PathBuf>>) {
    if shard.presence.is_leaving() {
        return;
    }
    shard.partitions.busy.set(true);
    let is_retired = |group: &GroupId, held: &mut Held| shard.state().topics.has_retired(*group, held.id.incarnation);
    let retired: Vec<(GroupId, Held)> = shard.partitions.held.borrow_mut().extract_if(.., is_retired).collect();
    shard.leaders.retain(|group| !shard.state().topics.has_retired(group, u32::MAX));
    shard.relays.retain(|group| shard.state().topics.partition(group).is_some());
    let delete = |(_, held): (GroupId, Held)| async move {
        if let Ok(replica) = &held.replica {
            replica.ledger.grew.notify();
            replica.group.close().await;
        }
        remove(shard, &held.directory).await;
    };
    stream::iter(retired).for_each_concurrent(OPENED_AT_ONCE, delete).await;

    let missing: Vec<GroupId> = {
        let (state, held) = (shard.state(), shard.partitions.held.borrow());
        let groups = state.topics.partitions().map(|(group, _, _)| group).filter(|group| !held.contains_key(group));
        groups.filter(|&group| state.address_of(group, shard.address.node) == Some(shard.address)).collect()
    };
    stream::iter(missing).for_each_concurrent(OPENED_AT_ONCE, |group| open(shard, group, found)).await;
    shard.partitions.busy.set(false);
    shard.partitions.idle.notify();
}

/// Mends the replicas that could not be opened. One whose group has a leader elsewhere, and so a majority with every
/// committed event, is replaced by an empty one. Any other is tried again, since a full disk may have room by now.
async fn retry_failed(shard: &Rc<Shard>) {
    let failed: Vec<(GroupId, ReplicaId, PathBuf)> = {
        let held = shard.partitions.held.borrow();
        let failed = held.iter().filter(|(_, held)| held.replica.is_err());
        failed.map(|(&group, held)| (group, held.id, held.directory.clone())).collect()
    };
    shard.partitions.busy.set(true);
    let mend = |(group, replica, directory): (GroupId, ReplicaId, PathBuf)| async move {
        if shard.presence.is_leaving() || shard.state().topics.has_retired(group, replica.incarnation) {
            return;
        }
        open(shard, group, Some(&BTreeSet::from([directory]))).await;
        if shard.replica(group).is_err() && shard.describe(group, RETRY_INTERVAL).await.is_ok() {
            tracing::warn!("copying {} anew from its leader", shard.name_of(group));
            let _ = shard.propose(Command::ReplaceReplica { group, replica }).await;
        }
    };
    stream::iter(failed).for_each_concurrent(OPENED_AT_ONCE, mend).await;
    shard.partitions.busy.set(false);
    shard.partitions.idle.notify();
}

async fn remove(shard: &Shard, directory: &Path) {
    correlation::remove(shard, directory).await;
    match Log::remove(&*shard.disk, directory).await {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            tracing::warn!("cannot delete {}, until the next start: {error}", directory.display());
        }
        _ => {}
    }
}

async fn open(shard: &Rc<Shard>, group: GroupId, found: Option<&BTreeSet<PathBuf>>) {
    let Some((spec, begun)) = plan(shard, group, found).filter(|_| !shard.presence.is_leaving()) else { return };
    let (id, directory): (ReplicaId, PathBuf) = (spec.replica, spec.directory.clone());
    let ledger = Rc::new(Ledger::new(Rc::downgrade(shard), group));
    // An empty log under the old id would vote as if it had never promised anything, or give out offset 0 again.
    let opened = if begun && found.is_some() && !Log::exists(&*shard.disk, &directory).await.unwrap_or(true) {
        Err(format!("its log is missing from {}", directory.display()))
    } else {
        shard.hub.open(spec, ledger.clone()).await.map_err(|error| error.to_string())
    };
    if let Err(cause) = &opened
        && !shard.partitions.held.borrow().contains_key(&group)
    {
        tracing::error!("cannot open {}: {cause}", shard.name_of(group));
    }
    if let Ok(group) = &opened {
        ledger.index.load(shard, &directory, group).await;
    }
    let replica =
        opened.map(|opened| Rc::new(Replica { id: group, group: opened, ledger, limits: Default::default() }));
    shard.partitions.held.borrow_mut().insert(group, Held { id, directory, replica });
    shard.partitions.changed_groups.borrow_mut().insert(group);
    shard.partitions.changed.notify();
}

/// How to open this core's replica of `group`, and whether that replica may already have taken part in the group.
fn plan(shard: &Shard, group: GroupId, found: Option<&BTreeSet<PathBuf>>) -> Option<(GroupSpec, bool)> {
    let state = shard.state();
    let (topic, partition) = (state.topics.get(group.topic)?, state.topics.partition(group)?);
    let replica = partition.replica_on(shard.address.node)?;
    if state.address_of(group, shard.address.node) != Some(shard.address) {
        return None;
    }
    let name = directory_name(group, replica.id.incarnation);
    let mut places: Vec<PathBuf> =
        shard.settings.data_dirs.iter().map(|data_dir| folder(data_dir).join(&name)).collect();
    let existing = places.iter().position(|place| found.is_some_and(|found| found.contains(place)));
    // Slots go round the cores first; a core's own replicas then go round the devices.
    let spread = (replica.slot / u32::from(shard.settings.cores)) as usize + usize::from(shard.address.core.0);
    let segment_bytes = shard.settings.storage.segment_bytes;
    let spec = GroupSpec {
        id: group,
        replica: replica.id,
        disk: shard.disk.clone(),
        directory: places.swap_remove(existing.unwrap_or(spread % places.len())),
        segment_bytes: topic
            .partition_bytes()
            .map_or(segment_bytes, |limit| segment_bytes.min((limit / 4).max(1 << 20))),
        bootstrap: partition.founders.contains(&replica.id).then(|| partition.founders.clone()),
        compact: false,
    };
    Some((spec, replica.filled && partition.leader.is_some()))
}
