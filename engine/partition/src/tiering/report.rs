//! What a core says of the archive, in the cluster's health and in its metrics.

use std::time::Duration;

use weirline_core::{Report, tenant_name};

use super::keeper::tiered;
use super::store::Failure;
use super::upload::pending_bytes;
use crate::replicas::{Replica, Replicas};

/// A backlog that has only grown for this long will not clear by itself.
const BEHIND_AFTER: Duration = Duration::from_secs(300);

fn problem_of(replicas: &Replicas, replica: &Replica) -> Option<String> {
    let (archive, watch, now) = (&replicas.archive, &replica.tiering, replicas.core.runtime.now());
    let runs = archive.runs_of(replica.id)?;
    if !archive.has_store() {
        let is_on = replicas.core.view.state().topics.get(replica.id.topic)?.settings.local_retention_ms.is_some();
        return (is_on || !runs.list.reaching(runs.floor).is_empty()).then(|| Failure::NoStore.to_string());
    }
    let chores = [&watch.uploading, &watch.checking, &watch.tidying, &watch.sweeping];
    let lost = || watch.lost.borrow().clone().map(|name| Failure::Missing(name).to_string());
    let behind = || {
        let (since, before) = watch.backlog.get()?;
        let pending = pending_bytes(replica, &runs);
        (now > since + BEHIND_AFTER && pending > before)
            .then(|| format!("events come faster than the store takes them, and {pending} bytes wait"))
    };
    let failing = chores.into_iter().find_map(|trouble| trouble.cause());
    failing.or_else(lost).or_else(|| watch.reading.cause(now)).or_else(behind)
}

/// Why this core cannot use the archive as it should: first what concerns the store as a whole, then each partition.
pub fn archive_problems(replicas: &Replicas) -> Vec<String> {
    let archive = &replicas.archive;
    let slow = archive.store.slowness().map(|time| format!("the store has not answered for {} s", time.as_secs()));
    let of_replica = |replica: std::rc::Rc<Replica>| {
        problem_of(replicas, &replica)
            .map(|cause| format!("for {}, {cause}", replicas.core.leaders.name_of(replica.id)))
    };
    let of_replicas = tiered(replicas).into_iter().filter_map(of_replica);
    slow.into_iter()
        .chain(archive.folder_trouble.cause().or_else(|| archive.claimant.trouble.cause()))
        .chain(of_replicas)
        .collect()
}

pub(crate) fn report(replicas: &Replicas, out: &mut Report) {
    let (archive, state) = (&replicas.archive, replicas.core.view.state());
    archive.store.report(out);
    out.gauge("archive_problems", "Reasons why this node cannot use the archive as it should")
        .add(archive_problems(replicas).len() as u64);
    out.gauge("archive_cache_bytes", "The most memory that what was read from the archive can be holding")
        .add((archive.pages.bytes() + archive.indexes.bytes() + archive.blocks.bytes()) as u64);
    let (mut stored, mut pending) = (Vec::new(), Vec::new());
    for replica in tiered(replicas).into_iter().filter(|replica| replica.group.is_ready_leader()) {
        let (Some(topic), Some(runs)) = (state.topics.get(replica.id.topic), archive.runs_of(replica.id)) else {
            continue;
        };
        stored.push((topic, runs.list.bytes_from(runs.floor)));
        pending.push((topic, topic.settings.local_retention_ms.map_or(0, |_| pending_bytes(&replica, &runs))));
    }
    for (name, help, values) in [
        ("archive_stored_bytes", "Bytes in the archive of the partitions of a topic that this node leads", stored),
        ("archive_pending_bytes", "Their sealed bytes that are not archived yet", pending),
    ] {
        let family = out.gauge(name, help);
        for (topic, bytes) in values {
            family.with(&[("tenant", &tenant_name(&state, topic.tenant)), ("topic", &topic.name)], bytes);
        }
    }
}
