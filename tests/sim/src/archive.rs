//! Holds an object store against a cluster's lists of runs.

use std::collections::BTreeMap;

use bytes::Bytes;
use weirline_archive::sim::SimStore;
use weirline_archive::{Run, RunRef, StoredBatch};
use weirline_control::State;
use weirline_replica::GroupId;

/// Every partition's archived batches. It fails unless the store has all that the lists reach, whole and without a gap
/// above the floor, and nothing else of this cluster.
pub fn audit(state: &State, store: &SimStore) -> Result<BTreeMap<GroupId, Vec<StoredBatch>>, String> {
    let cluster = format!("{:016x}/", state.cluster.as_ref().ok_or("there is no cluster")?.id);
    let (mut objects, mut archived) = (store.objects(), BTreeMap::new());
    for (group, _, partition) in state.topics.partitions() {
        let folder = format!("{cluster}{}-{}-{}", group.topic, group.partition, partition.founder());
        let mut runs = Vec::new();
        take_runs(&mut objects, &folder, partition.archive.entries(), &mut runs)?;
        let (mut reached, mut batches) = (partition.floor, Vec::new());
        for run in runs {
            if !run.index.offsets.contains(&reached) {
                return Err(format!("{group} goes on at {reached}, and its next run has {:?}", run.index.offsets));
            }
            reached = run.index.offsets.end;
            for block in run.blocks() {
                batches.extend(block.map_err(|error| format!("a run of {group}: {error}"))?);
            }
        }
        archived.insert(group, batches);
    }
    match objects.keys().find(|name| name.starts_with(&cluster)) {
        Some(orphan) => Err(format!("no list reaches {orphan}")),
        None => Ok(archived),
    }
}

fn take_runs(
    objects: &mut BTreeMap<String, Bytes>,
    folder: &str,
    entries: &[RunRef],
    runs: &mut Vec<Run>,
) -> Result<(), String> {
    for entry in entries {
        let name = format!("{folder}/{}", entry.name());
        let bytes = objects.remove(&name).ok_or_else(|| format!("the store lacks {name}"))?;
        let unreadable = |error: weirline_archive::RunError| format!("{name}: {error}");
        if entry.is_page() {
            take_runs(objects, folder, &entry.decode_page(&bytes).map_err(unreadable)?, runs)?;
        } else {
            runs.push(Run::decode(bytes).map_err(unreadable)?);
        }
    }
    Ok(())
}
