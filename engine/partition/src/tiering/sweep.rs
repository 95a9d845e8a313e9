//! Deleting what nothing refers to: the objects that a partition's list does not reach, and the folders of partitions
//! that are gone. Both go by what the store lists, so they also find what a crash or a late write has left, and
//! what the store has lost.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use weirline_archive::{Listing, ObjectName, RunRef};
use weirline_record::{PartitionId, TopicId};
use weirline_replica::GroupId;
use weirline_runtime::Signal;

use super::read::{load_index, load_page};
use super::store::Failure;
use super::{Archive, Runs, cluster_folder, upload};
use crate::replicas::Replica;

const INTERVAL: Duration = Duration::from_secs(3_600);
/// A write that was given up may still arrive, so a sweep is repeated this long after there was reason for it.
const REPEATED_AFTER: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(120)];
const INTERVAL_WHILE_LOST: Duration = Duration::from_secs(30);
const RESTORED_A_SWEEP: usize = 16;
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const DELETED_AT_ONCE: usize = 16;

/// When to sweep. At first it is due.
#[derive(Default)]
pub(super) struct Schedule {
    due_at: Cell<Duration>,
    hastened_at: Cell<Duration>,
    hastenings: Cell<u64>,
    hastened: Signal,
}

impl Schedule {
    /// There may be something to find, now or a little later.
    pub fn hasten(&self, now: Duration) {
        self.due_at.set(now);
        self.hastened_at.set(now);
        self.hastenings.update(|count| count + 1);
        self.hastened.notify();
    }

    /// Runs `sweep` if it is due, and says whether it was. The sweep says whether it is complete.
    async fn run(&self, now: Duration, sweep: impl Future<Output = Result<bool, Failure>>) -> Result<bool, Failure> {
        if now < self.due_at.get() {
            return Ok(false);
        }
        let hastenings = self.hastenings.get();
        if sweep.await? && hastenings == self.hastenings.get() {
            let repeats = REPEATED_AFTER.map(|after| self.hastened_at.get() + after);
            self.due_at.set(repeats.into_iter().find(|&at| at > now).unwrap_or(now + INTERVAL));
        }
        Ok(true)
    }
}

/// Whatever else somebody has put in a folder is left alone.
fn ours(listing: Listing) -> Vec<(ObjectName, String)> {
    let names = listing.objects.into_iter().map(|(name, _)| name).chain(listing.unfinished);
    names.filter_map(|name| Some((ObjectName::parse(&name)?, name))).collect()
}

pub(super) async fn delete_all(
    archive: &Archive,
    folder: &str,
    names: impl Iterator<Item = String>,
) -> Result<(), Failure> {
    let mut names = names.peekable();
    if names.peek().is_some() {
        // So that those which begin together do not each look at the claims.
        archive.claimant.allow_deleting().await?;
    }
    let delete = |name: String| async move {
        archive.claimant.allow_deleting().await?;
        archive.store.delete(&format!("{folder}/{name}")).await
    };
    stream::iter(names).map(delete).buffer_unordered(DELETED_AT_ONCE).try_collect().await
}

/// Its caller is writing nothing for this partition meanwhile.
pub(super) async fn sweep_partition(archive: &Archive, replica: &Replica) -> Result<bool, Failure> {
    let (watch, now) = (&replica.tiering, archive.core.runtime.now());
    let has_swept = watch.sweeps.run(now, compare_with_list(archive, replica)).await?;
    if has_swept && watch.lost.borrow().is_some() {
        watch.sweeps.due_at.update(|at| at.min(archive.core.runtime.now() + INTERVAL_WHILE_LOST));
    }
    Ok(has_swept)
}

async fn compare_with_list(archive: &Archive, replica: &Replica) -> Result<bool, Failure> {
    let Some(runs) = archive.runs_of(replica.id) else { return Ok(true) };
    let mut objects = ours(archive.store.list(&runs.folder).await?);
    objects.sort_by_key(|(object, _)| object.start);
    let within = |page: &RunRef| {
        let before = |offset| objects.partition_point(|(object, _)| object.start < offset);
        &objects[before(page.offsets.start)..before(page.offsets.end)]
    };
    let (mut reached, mut entries, mut lost) = (BTreeSet::new(), runs.list.entries().to_vec(), Vec::new());
    while let Some(entry) = entries.pop() {
        let (name, found) = (entry.name(), within(&entry));
        let is_there = found.iter().any(|(_, other)| *other == name);
        reached.insert(name);
        if entry.is_page() && is_there && found.len() as u64 != entry.objects() {
            entries.extend(load_page(&archive.store, &runs.path(&entry), &entry).await?);
        } else if entry.is_page() {
            // With the right number of objects among its offsets, a page need not be read. One that is lost may be put back.
            reached.extend(found.iter().map(|(_, name)| name.clone()));
        }
        if !is_there && entry.offsets.end > runs.floor {
            lost.push(entry);
        }
    }
    let revision = runs.list.revision();
    let unlisted = objects.iter().filter(|(object, name)| object.revision < revision && !reached.contains(name));
    delete_all(archive, &runs.folder, unlisted.map(|(_, name)| name.clone())).await?;
    // One that was written for the present revision may yet be committed, until that revision is ended.
    let has_undecided = objects.iter().any(|(object, _)| object.revision == revision);
    if has_undecided {
        archive.commit(&runs, runs.list.trim(Default::default())).await?;
    }
    Ok(restore_lost(archive, replica, &runs, lost).await? && !has_undecided)
}

/// Writes again what the log still has, and notes the first of the rest for the operator. Says whether it got through.
async fn restore_lost(archive: &Archive, replica: &Replica, runs: &Runs, lost: Vec<RunRef>) -> Result<bool, Failure> {
    if !lost.is_empty() {
        archive.confirm(runs).await?;
    }
    let (mut restored, mut first) = (0, None);
    for object in lost {
        let path = runs.path(&object);
        if !object.is_page() && object.offsets.start >= replica.group.start_offset() {
            // Not every store's listing is up to date, and nothing that exists is ever written to.
            let is_back = match load_index(&archive.store, &path, &object).await {
                Err(Failure::Missing(_)) => upload::restore(archive, replica, runs, &object).await?,
                other => other.map(|_| true)?,
            };
            restored += usize::from(is_back);
            if restored == RESTORED_A_SWEEP {
                return Ok(false);
            } else if is_back {
                continue;
            }
        }
        // They come with the newest first.
        first = Some(path);
    }
    replica.tiering.lost.replace(first);
    Ok(true)
}

/// Runs on each node's first core. It also shows at a start whether the node can use the store.
pub(super) async fn sweep_folders(archive: Rc<Archive>) {
    let (core, sweeps) = (&archive.core, &archive.folder_sweeps);
    core.view.on_change(&archive, |archive, change| {
        let is_gone = |group: &GroupId| archive.core.view.state().topics.partition(*group).is_none();
        if change.placed.iter().any(is_gone) {
            archive.folder_sweeps.hasten(archive.core.runtime.now());
        }
    });
    // This node may have been down when a topic was deleted, and have crashed while it wrote one of its runs.
    sweeps.hasten(core.runtime.now());
    while !core.presence.is_leaving() {
        archive.folder_trouble.attempt(core, sweeps.run(core.runtime.now(), delete_folders(&archive))).await;
        let wait = sweeps.due_at.get().saturating_sub(core.runtime.now()).max(LOOK_INTERVAL);
        core.runtime.timeout(wait, sweeps.hastened.listen()).await;
    }
}

fn parse_folder(name: &str) -> Option<(GroupId, u32)> {
    let (topic, rest) = name.split_once('-')?;
    let (partition, founder) = rest.split_once('-')?;
    let group = GroupId { topic: TopicId(topic.parse().ok()?), partition: PartitionId(partition.parse().ok()?) };
    Some((group, founder.parse().ok()?))
}

async fn delete_folders(archive: &Archive) -> Result<bool, Failure> {
    let core = &archive.core;
    let Some(cluster) = cluster_folder(&core.view.state()) else { return Ok(false) };
    let mut folders = archive.store.list(&cluster).await?.folders;
    let is_abandoned = |name: &String| {
        let state = core.view.state();
        parse_folder(name).is_some_and(|(group, founder)| {
            let is_later = |now: &weirline_control::Partition| now.founder() > founder;
            state.topics.partition(group).map_or(group.topic <= state.topics.last_id(), is_later)
        })
    };
    if !folders.iter().any(is_abandoned) {
        return Ok(true);
    }
    // After this the core knows every partition that had written anything by the time of the listing.
    core.control.catch_up().await.map_err(|_| Failure::NoAgreement)?;
    folders.retain(is_abandoned);
    // Every node does this, so each begins somewhere else.
    let first = core.runtime.random() as usize % folders.len().max(1);
    folders.rotate_left(first);
    for folder in folders.iter().map(|name| format!("{cluster}/{name}")) {
        let objects = ours(archive.store.list(&folder).await?);
        delete_all(archive, &folder, objects.into_iter().map(|(_, name)| name)).await?;
    }
    Ok(true)
}
