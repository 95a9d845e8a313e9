//! The task that does a core's tiering, a step for each replica in turn.
//!
//! Each chore fails and pauses by itself, so a store that cannot list, or has lost one object, holds up nothing else.

use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use weirline_archive::RunRef;
use weirline_core::FIRST_CORE;

use super::read::{find, load_index, load_page};
use super::store::Failure;
use super::{Archive, extent, sweep, upload};
use crate::replicas::{Replica, Replicas};

const INTERVAL: Duration = Duration::from_millis(250);
/// Each may hold a run twice over in memory, and keep a thread busy.
const AT_ONCE: usize = 2;

pub(crate) fn start(replicas: &Rc<Replicas>) {
    let (core, archive) = (&replicas.core, &replicas.archive);
    if archive.has_store() {
        core.runtime.spawn(keep(replicas.clone()));
        if core.address.core == FIRST_CORE {
            core.runtime.spawn(archive.claimant.clone().keep());
            core.runtime.spawn(sweep::sweep_folders(archive.clone()));
        }
    }
}

/// The open replicas of the topics that have, or may have, anything in the store.
pub(super) fn tiered(replicas: &Replicas) -> Vec<Rc<Replica>> {
    let (state, mut open) = (replicas.core.view.state(), replicas.all_open());
    open.retain(|replica| state.topics.get(replica.id.topic).is_some_and(|topic| topic.settings.was_tiered));
    open
}

async fn keep(replicas: Rc<Replicas>) {
    let (core, archive) = (&replicas.core, &replicas.archive);
    while !core.presence.is_leaving() {
        let tiered = tiered(&replicas);
        let visits = stream::iter(&tiered).map(|replica| visit(&replicas, replica)).buffer_unordered(AT_ONCE);
        let has_worked = visits.fold(false, |any, has_worked| std::future::ready(any || has_worked)).await;
        let rest = INTERVAL * if tiered.is_empty() { 4 } else { 1 } * replicas.slowdown();
        drop(tiered);
        archive.pages.drop_idle();
        archive.indexes.drop_idle();
        archive.blocks.drop_idle();
        if has_worked { core.runtime.yield_now().await } else { core.runtime.sleep(rest).await }
    }
}

/// Says whether anything was done, so that there may be more.
async fn visit(replicas: &Replicas, replica: &Replica) -> bool {
    let (core, archive, watch) = (&replicas.core, &replicas.archive, &replica.tiering);
    if core.presence.is_leaving() {
        return false;
    }
    let mut has_worked = watch.checking.attempt(core, check(replicas, replica)).await;
    if !replica.group.is_ready_leader() {
        [&watch.tidying, &watch.uploading, &watch.sweeping].into_iter().for_each(|trouble| trouble.clear());
        watch.backlog.set(None);
        watch.lost.take();
        return has_worked;
    }
    if watch.term.replace(replica.group.term()) != replica.group.term() {
        // The last leader may have left a run that it did not commit, or still be writing one.
        watch.sweeps.hasten(core.runtime.now());
    }
    has_worked |= watch.sweeping.attempt(core, sweep::sweep_partition(archive, replica)).await;
    has_worked |= watch.tidying.attempt(core, tidy(archive, replica)).await;
    has_worked | watch.uploading.attempt(core, upload::upload_next(archive, replica)).await
}

/// Looks in this node's store for the next run whose events are due to leave its disk.
async fn check(replicas: &Replicas, replica: &Replica) -> Result<bool, Failure> {
    let (archive, checked) = (&replicas.archive, &replica.tiering.checked);
    let (Some(runs), Some(due)) = (archive.runs_of(replica.id), extent::due_to_leave(replicas, replica)) else {
        return Ok(false);
    };
    let from = checked.get().max(runs.floor).max(replica.group.start_offset());
    if from >= due.min(runs.list.end()) {
        return Ok(false);
    }
    #[cfg(feature = "planted-faults")]
    if super::planted::TRUST_LISTED_RUNS.get() {
        checked.set(runs.list.end());
        return Ok(true);
    }
    let Some(run) = find(archive, &runs, |entry| entry.offsets.end > from).await? else { return Ok(false) };
    if let Err(failure) = load_index(&archive.store, &runs.path(&run), &run).await {
        // If followers did this too, each would fill a store that only it can see, and nobody would be told.
        let may_restore = matches!(failure, Failure::Missing(_)) && replica.group.is_ready_leader();
        if !(may_restore && upload::restore(archive, replica, &runs, &run).await?) {
            return Err(failure);
        }
    }
    checked.set(run.offsets.end);
    Ok(true)
}

/// Makes one change that keeps the list short, or that lets retention go on.
async fn tidy(archive: &Archive, replica: &Replica) -> Result<bool, Failure> {
    let Some(runs) = archive.runs_of(replica.id) else { return Ok(false) };
    let (list, runtime) = (&runs.list, &archive.core.runtime);
    let expired = &list.entries()[..list.entries().len() - list.reaching(runs.floor).len()];
    let (splice, unlisted) = if !expired.is_empty() {
        (list.trim(runs.floor), expired)
    } else if let Some(page) = list.to_unfold() {
        (list.unfold(load_page(&archive.store, &runs.path(page), page).await?), std::slice::from_ref(page))
    } else if list.can_fold()
        && let Some((page, bytes, splice)) = list.fold(runtime.random())
    {
        return upload::add(archive, replica, &runs, (&page, bytes), splice).await.map(|()| true);
    } else {
        return Ok(false);
    };
    let outcome = async {
        archive.commit(&runs, splice).await?;
        sweep::delete_all(archive, &runs.folder, unlisted.iter().map(RunRef::name)).await
    };
    let outcome = outcome.await;
    // What lies below a page is found by a sweep.
    if outcome.is_err() || expired.iter().any(RunRef::is_page) {
        replica.tiering.sweeps.hasten(runtime.now());
    }
    outcome.map(|()| true)
}
