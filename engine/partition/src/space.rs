//! A full disk, as the partitions meet it.
//!
//! A log knows only what it took itself. So each core keeps its replicas told what their devices have left, and a
//! publish is refused before it is accepted, whoever filled the disk.

use std::rc::Rc;
use std::time::Duration;

use weirline_core::{Core, FIRST_CORE};

use crate::replicas::Replicas;

const INTERVAL: Duration = Duration::from_millis(250);
/// More than a device can write between two rounds, even slow ones.
const PLENTY_BYTES: u64 = 32 << 30;

pub(crate) fn start(core: &Rc<Core>, replicas: &Rc<Replicas>) {
    core.runtime.spawn(watch(core.clone(), replicas.clone()));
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
