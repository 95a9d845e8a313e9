//! Opens and deletes this core's replicas as the metadata assigns them.
//!
//! A replica lives in `partitions/<topic id>-<partition>-<incarnation>` of one of the data directories. The name has
//! no core in it, so the number of cores can change between restarts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use futures_util::{StreamExt, stream};
use weirline_core::StartError;
use weirline_record::{PartitionId, TopicId};
use weirline_replica::{GroupId, GroupSpec, OpenError, ReplicaId};
use weirline_store::Log;

use super::ledger::Ledger;
use super::mending::{self, Mending};
use super::{Held, Replica, correlation, dedup, leadership, retention, scrub, space};
use crate::shard::{FIRST_CORE, Shard};

pub(super) const OPENED_AT_ONCE: usize = 16;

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
    let mut assigned = shard.core.view.placed.listen();
    let mut found = BTreeSet::new();
    for (group, incarnation, directory) in stored(shard).await? {
        // The next topic would get that id, and with it these events. Only core 0 is never behind another core.
        if shard.address.core == FIRST_CORE && group.topic > shard.state().topics.last_id() {
            let cause = "it belongs to a topic that the metadata has never had; move it out of the data directory";
            return Err(StartError::storage(&directory, cause));
        }
        if !shard.state().topics.has_retired(group, incarnation) {
            found.insert(directory);
        } else if shard.address.core != FIRST_CORE {
            continue;
        } else if shard.state().topics.partition(group).is_some_and(|it| it.holders().all(|held| !held.filled)) {
            // The node has lost its first directory, and with it the right to use this one.
            tracing::error!(
                "{} may be the last copy of {}, and is kept; `weirline log dump --events` reads it",
                directory.display(),
                shard.name_of(group)
            );
        } else {
            remove(shard, &directory).await;
        }
    }
    leadership::start(shard);
    reconcile(shard, Some(&found)).await;
    retention::start(shard);
    correlation::start(shard);
    dedup::start(shard);
    scrub::start(shard);
    space::start(shard);
    let shard = shard.clone();
    shard.runtime.clone().spawn(async move {
        let mut mending = Mending::default();
        while !shard.presence.is_leaving() {
            if shard.runtime.timeout(mending::INTERVAL, &mut assigned).await.is_some() {
                assigned = shard.core.view.placed.listen();
                reconcile(&shard, None).await;
            }
            mending.take_turn(&shard).await;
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
    replicas.iter().for_each(|replica| replica.ledger.window.close());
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
            replica.ledger.window.close();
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

async fn remove(shard: &Shard, directory: &Path) {
    correlation::remove(shard, directory).await;
    dedup::remove_all(&*shard.disk, directory).await;
    match Log::remove(&*shard.disk, directory).await {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            tracing::warn!("cannot delete {}, until the next start: {error}", directory.display());
        }
        _ => {}
    }
}

pub(super) async fn open(shard: &Rc<Shard>, group: GroupId, found: Option<&BTreeSet<PathBuf>>) {
    let Some((spec, begun)) = plan(shard, group, found).filter(|_| !shard.presence.is_leaving()) else { return };
    let (id, directory): (ReplicaId, PathBuf) = (spec.replica, spec.directory.clone());
    let ledger = Rc::new(Ledger::new(shard, group));
    // An empty log under the old id would vote as if it had never promised anything, or give out offset 0 again.
    let opened = if begun && found.is_some() && !Log::exists(&*shard.disk, &directory).await.unwrap_or(true) {
        Err((format!("its log is missing from {}", directory.display()), true))
    } else {
        let is_damage = |error: &OpenError| matches!(error, OpenError::Store(weirline_store::OpenError::Damaged(_)));
        shard.hub.open(spec, ledger.clone()).await.map_err(|error| (error.to_string(), is_damage(&error)))
    };
    let is_lost = matches!(opened, Err((_, true)));
    let mut opened = opened.map_err(|(cause, _)| cause);
    if let Ok(group) = &opened {
        let log_end = group.next_offset();
        if let Err(error) = ledger.window.load(&directory, log_end).await {
            group.close().await;
            opened = Err(format!("its dedup index in {} cannot be opened: {error}", directory.display()));
        }
    }
    if let Err(cause) = &opened
        && !shard.partitions.held.borrow().contains_key(&group)
    {
        tracing::error!("cannot open {}: {cause}", shard.name_of(group));
    }
    if let Ok(group) = &opened {
        ledger.index.load(shard, &directory, group).await;
        ledger.window.wake_keeper();
    }
    let replica =
        opened.map(|opened| Rc::new(Replica { id: group, group: opened, ledger, limits: Default::default() }));
    shard.partitions.held.borrow_mut().insert(group, Held { id, directory, replica, is_lost });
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
    Some((spec, replica.begun))
}
