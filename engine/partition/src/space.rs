//! A full disk, as the partitions meet it.
//!
//! A log knows only what it took itself. So each core keeps its replicas told what their devices have left, and a
//! publish is refused before it is accepted, whoever filled the disk. What is left also decides where new replicas go.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::{Command, placement};
use weirline_core::{Core, FIRST_CORE};

use crate::replicas::Replicas;

const INTERVAL: Duration = Duration::from_millis(250);
/// More than a device can write between two rounds, even slow ones.
const PLENTY_BYTES: u64 = 32 << 30;
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) fn start(core: &Rc<Core>, replicas: &Rc<Replicas>) {
    core.runtime.spawn(watch(core.clone(), replicas.clone()));
    if core.address.core == FIRST_CORE {
        core.runtime.spawn(report(core.clone()));
    }
}

/// What a data directory has above its reserve. One that cannot tell has nothing.
async fn room_in(core: &Core, data_dir: &Path) -> u64 {
    core.disk.free_bytes(data_dir).await.unwrap_or(0).saturating_sub(core.settings.raft.reserve_bytes)
}

async fn rooms(core: &Core) -> Vec<u64> {
    futures_util::future::join_all(core.settings.data_dirs.iter().map(|data_dir| room_in(core, data_dir))).await
}

/// The data directory for a new replica: the one whose turn it is, or the roomiest if that one is short of space.
pub(crate) async fn choose_directory(core: &Core, in_turn: usize) -> usize {
    let rooms = rooms(core).await;
    match placement::is_short_of_space(rooms[in_turn], rooms.iter().copied()) {
        true => (0..rooms.len()).max_by_key(|&place| rooms[place]).unwrap_or(in_turn),
        false => in_turn,
    }
}

/// Keeps the node's free space in the metadata, roughly, so that a steady disk costs no entries.
async fn report(core: Rc<Core>) {
    while !core.presence.is_leaving() {
        core.runtime.sleep(REPORT_INTERVAL).await;
        let node = core.address.node;
        let known = {
            let state = core.view.state();
            let has_use = state.members.len() > 1 && !state.is_migrating() && core.presence.is_ready();
            state.members.get(&node).filter(|_| has_use).map(|member| member.free_bytes)
        };
        let Some(known) = known else { continue };
        let bytes = rooms(&core).await.into_iter().fold(0, u64::saturating_add);
        if known.is_none_or(|known| known.abs_diff(bytes) > known.max(core.settings.raft.reserve_bytes) / 8)
            && let Err(problem) = core.control.propose(Command::SetFreeSpace { node, bytes }).await
        {
            tracing::debug!("cannot report the free space: {problem}");
        }
    }
}

async fn watch(core: Rc<Core>, replicas: Rc<Replicas>) {
    let mut has_plenty = false;
    while !core.presence.is_leaving() {
        core.runtime.sleep(INTERVAL * if has_plenty { replicas.slowdown() } else { 1 }).await;
        has_plenty = true;
        for data_dir in &core.settings.data_dirs {
            let Ok(free_bytes) = core.disk.free_bytes(data_dir).await else { continue };
            let held = replicas.held.borrow();
            let here = held.values().filter(|held| held.data_dir() == Some(data_dir));
            here.flat_map(|held| &held.replica).for_each(|replica| replica.group.note_free_space(free_bytes));

            let reserve_bytes = core.settings.raft.reserve_bytes;
            has_plenty &= free_bytes.saturating_sub(reserve_bytes) > PLENTY_BYTES;
            // The margin keeps a disk that hovers at the limit from filling the log.
            let mut full = replicas.full_directories.borrow_mut();
            let is_full = free_bytes <= reserve_bytes + reserve_bytes / if full.contains(data_dir) { 8 } else { 64 };
            // In short segments a cursor group's own compaction gives back as much as it takes.
            let here = held.values().filter(|held| is_full && held.data_dir() == Some(data_dir));
            for replica in here.flat_map(|held| &held.replica) {
                let holds_cursors =
                    core.view.state().topics.cursors().is_some_and(|topic| topic.id == replica.id.topic);
                if holds_cursors && replica.group.segments().last().is_some_and(|open| open.bytes > reserve_bytes / 256)
                {
                    replica.group.roll();
                }
            }
            let changed = if is_full { full.insert(data_dir.clone()) } else { full.remove(data_dir) };
            if changed && core.address.core == FIRST_CORE {
                let directory = data_dir.display();
                match is_full {
                    true => {
                        tracing::warn!(%directory, free_bytes, "the disk is down to its reserve; publishes get 507")
                    }
                    false => tracing::info!(%directory, free_bytes, "the disk has room again"),
                }
            }
        }
    }
}
