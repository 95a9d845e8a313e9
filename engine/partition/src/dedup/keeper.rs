//! The slow work on a core's windows, in three tasks, so that none waits for another: one writes recent ids to runs and
//! deletes what has expired, one merges runs, and one fills holes. They sleep while no topic has a window.

use std::cmp::Reverse;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use weirline_core::{Core, Report};

use super::run::Run;
use super::window::RunPlan;
use super::writer::{Source, in_memory};
use super::{RECENT_ID_BYTES, Seen, Window, WindowLimits, Windows, rebuild};
use crate::replicas::{Replica, Replicas};

pub(super) const INTERVAL: Duration = Duration::from_millis(500);
const MERGE_RETRY: Duration = Duration::from_secs(10);
const WINDOWS_AT_ONCE: usize = 4;
/// The most ids that go from memory into one run.
pub(super) const FLUSHED_IDS: usize = 1 << 17;
/// Runs are merged when that makes the oldest of them this many times larger.
const GROWTH: u64 = 4;
/// The limits of one merge, which bound its memory.
const MERGED_RUNS: usize = 16;
const MERGED_IDS: u64 = 1 << 23;
/// A merge can wait, so it leaves this much space for events.
const MERGE_HEADROOM_BYTES: u64 = 64 << 20;
/// Ids expire by the times in the log. This node's own clock, which may be wrong, deletes them this much later.
const CLOCK_MARGIN_MS: u64 = 60 * 60 * 1000;

pub(crate) fn start(core: &Rc<Core>, replicas: &Rc<Replicas>, windows: &Rc<Windows>) {
    let limits = windows.limits;
    repeat(core, replicas, windows, async move |core, replicas| flush_all(core, limits, replicas).await);
    repeat(core, replicas, windows, async |core, replicas| {
        let mut has_merged = false;
        for replica in replicas {
            has_merged |= merge(core, replica).await;
        }
        has_merged
    });
    repeat(core, replicas, windows, async |core, replicas| {
        any_of(replicas.iter().map(|replica| rebuild::fill_a_hole(core, replica))).await
    });
}

/// Spawns a task. `round` says whether it got anything done, and then runs again at once.
fn repeat(
    core: &Rc<Core>,
    replicas: &Rc<Replicas>,
    windows: &Windows,
    round: impl AsyncFn(&Core, &[Rc<Replica>]) -> bool + 'static,
) {
    let (core, replicas, wake) = (core.clone(), replicas.clone(), windows.wake.clone());
    core.runtime.clone().spawn(async move {
        loop {
            let (woken, in_use) = (wake.listen(), with_windows(&replicas));
            if in_use.is_empty() {
                woken.await;
                continue;
            }
            let has_worked = round(&core, &in_use).await;
            drop(in_use);
            core.runtime.yield_now().await;
            if !has_worked {
                core.runtime.timeout(INTERVAL * replicas.slowdown(), woken).await;
            }
        }
    });
}

async fn any_of(steps: impl Iterator<Item = impl Future<Output = bool>>) -> bool {
    stream::iter(steps).buffer_unordered(WINDOWS_AT_ONCE).fold(false, async |any, worked| any | worked).await
}

fn with_windows(replicas: &Replicas) -> Vec<Rc<Replica>> {
    let mut replicas = replicas.all_open();
    replicas.retain(|replica| replica.machine.window.is_in_use());
    replicas
}

pub(super) fn plan(core: &Core, replica: &Replica, offsets: Range<u64>, most_ids: u64) -> RunPlan {
    let keeps_filter = replica.group.is_ready_leader();
    RunPlan { offsets, most_ids, salt: core.runtime.random(), headroom_bytes: 0, keeps_filter }
}

pub(super) async fn write_ids(core: &Core, replica: &Replica, offsets: Range<u64>, ids: &[Seen]) -> bool {
    let (window, sources) = (&replica.machine.window, in_memory(ids, || core.runtime.yield_now()));
    window.note_write(window.add_run(plan(core, replica, offsets, ids.len() as u64), sources).await)
}

async fn flush_all(core: &Core, limits: WindowLimits, replicas: &[Rc<Replica>]) -> bool {
    for replica in replicas {
        expire(core, replica).await;
    }
    let size = |replica: &Replica| replica.machine.window.recent.borrow().len();
    let mut largest_first: Vec<&Rc<Replica>> = replicas.iter().collect();
    largest_first.sort_by_cached_key(|replica| Reverse(size(replica)));
    let mut left: usize = replicas.iter().map(|replica| size(replica)).sum();
    largest_first.retain(|replica| {
        let (recent, ids) = (replica.machine.window.recent.borrow(), size(replica));
        // One that has overflowed takes no more ids until it is empty.
        let is_due = ids >= limits.recent_ids
            || left * RECENT_ID_BYTES > limits.memory_bytes / 4
            || recent.held().end < recent.offsets().end;
        left -= if is_due { ids } else { 0 };
        is_due && ids > 0
    });
    any_of(largest_first.into_iter().map(|replica| flush(core, replica))).await
}

async fn expire(core: &Core, replica: &Replica) {
    let Some(topic) = core.view.state().topics.get(replica.id.topic).cloned() else { return };
    let (window, window_ms) = (&replica.machine.window, topic.settings.dedup_window_ms);
    let floor = {
        let mut recent = window.recent.borrow_mut();
        let since_ms = core.runtime.wall_ms().saturating_sub(window_ms.saturating_add(CLOCK_MARGIN_MS));
        recent.expire(if window_ms == 0 { u64::MAX } else { since_ms });
        recent.shrink();
        if window_ms == 0 { u64::MAX } else { recent.offsets().start }
    };
    // What could not be written has expired.
    if window.recent.borrow().offsets().is_empty() {
        window.write_failure.take();
    }
    if !replica.group.is_ready_leader() {
        window.runs.borrow().iter().for_each(|run| drop(run.filter.take()));
    }
    window.prune(floor).await;
}

/// Moves a replica's oldest recent ids to a run.
async fn flush(core: &Core, replica: &Replica) -> bool {
    let window = &replica.machine.window;
    if core.runtime.now() < window.retries.flush_at.get() {
        return false;
    }
    let (offsets, ids) = {
        let mut recent = window.recent.borrow_mut();
        // After a restart the newest entries are applied a second time.
        let (held, runs) = (recent.held(), window.runs.borrow());
        let filed = runs.iter().map(|run| &run.header.offsets);
        recent.release_below(filed.fold(held.start, |at, it| if it.contains(&at) { it.end.min(held.end) } else { at }));
        // A copy, because they must be found, and more may come, while the file is written.
        let mut ids: Vec<Seen> = recent.ids().take(FLUSHED_IDS + 1).collect();
        let next = (ids.len() > FLUSHED_IDS).then(|| ids.pop()).flatten();
        (recent.held().start..next.map_or(held.end, |next| next.offset.0), ids)
    };
    if !ids.is_empty() {
        if !write_ids(core, replica, offsets.clone(), &ids).await {
            window.retries.flush_at.set(core.runtime.now() + INTERVAL);
            return false;
        }
        // Unless a peer's checkpoint has taken their place meanwhile.
        if window.recent.borrow().held().start >= offsets.start {
            window.recent.borrow_mut().release_below(offsets.end);
        }
    }
    window.progress.notify();
    window.wake_keeper();
    true
}

/// The first stretch of adjoining runs that is worth merging, from each one's offsets and number of ids.
pub(super) fn stretch_to_merge(runs: &[(Range<u64>, u64)]) -> Option<Range<usize>> {
    (0..runs.len()).find_map(|first| {
        let (oldest, mut end) = (runs[first].1, first + 1);
        let mut ids = oldest;
        while let Some((next, more)) = runs.get(end)
            && next.start <= runs[end - 1].0.end
            && end - first < MERGED_RUNS
            && ids + more <= MERGED_IDS
        {
            (ids, end) = (ids + more, end + 1);
        }
        (end > first + 1 && ids >= oldest * GROWTH).then_some(first..end)
    })
}

pub(super) fn ids_of<'a>(window: &'a Window, run: &'a Rc<Run>) -> Source<'a> {
    let next = move |page: Option<u64>| async move {
        let Some(page) = page else { return Ok(None) };
        window.scan(run, page).await.map(Some)
    };
    stream::try_unfold(Some(0), next).boxed_local()
}

async fn merge(core: &Core, replica: &Replica) -> bool {
    let window = &replica.machine.window;
    let floor = window.recent.borrow().offsets().start;
    window.prune(floor).await;
    let runs = window.runs.borrow().clone();
    let sizes: Vec<_> = runs.iter().map(|run| (run.header.offsets.clone(), run.header.ids)).collect();
    let Some(stretch) = stretch_to_merge(&sizes).filter(|_| core.runtime.now() >= window.retries.merge_at.get()) else {
        return false;
    };
    let (runs, sizes) = (&runs[stretch.clone()], &sizes[stretch]);
    let end = sizes.iter().map(|(offsets, _)| offsets.end).fold(floor, u64::max);
    let plan = plan(core, replica, sizes[0].0.start.max(floor)..end, sizes.iter().map(|(_, ids)| ids).sum());
    let plan = RunPlan { headroom_bytes: MERGE_HEADROOM_BYTES, ..plan };
    if let Err(error) = window.add_run(plan, runs.iter().map(|run| ids_of(window, run)).collect()).await {
        tracing::debug!(group = %replica.id, %error, "files of the dedup index were not merged");
        window.retries.merge_at.set(core.runtime.now() + MERGE_RETRY);
        return false;
    }
    window.supersede(runs);
    window.prune(floor).await;
    true
}

pub(crate) fn report(core: &Core, replicas: &Replicas, windows: &Windows, out: &mut Report) {
    let (mut file_bytes, mut recent_ids, mut incomplete) = (0, 0, 0);
    for replica in with_windows(replicas) {
        let window = &replica.machine.window;
        file_bytes += window.runs.borrow().iter().map(|run| run.header.file_bytes()).sum::<u64>();
        recent_ids += window.recent.borrow().len();
        incomplete += u64::from(replica.dedup_hole(core).is_some());
    }
    out.gauge("dedup_index_file_bytes", "The size of the dedup index's files").add(file_bytes);
    out.gauge("dedup_memory_bytes", "Memory held by the dedup index's filters and newest ids")
        .add((windows.filter_bytes.get() + recent_ids * RECENT_ID_BYTES) as u64);
    out.gauge("dedup_rebuilding_replicas", "Replicas that are rebuilding a part of their dedup index").add(incomplete);
    out.counter("dedup_forgotten_early", "Events whose ids a dedup window lost, with no copy to rebuild them from")
        .add(windows.forgotten_events.get());
    out.counter("dedup_page_reads", "Pages of the dedup index read for publishes").add(windows.page_reads.get());
    out.counter("dedup_rebuilt_events", "Events whose ids were reread from a log or copied from a replica")
        .add(windows.rebuilt_events.get());
    out.counter("dedup_discarded_files", "Dedup index files that could not be read, and are rebuilt")
        .add(windows.discarded_files.get());
}
