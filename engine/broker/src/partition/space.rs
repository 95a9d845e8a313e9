//! A full disk, as the partitions meet it.
//!
//! A log knows only what it took itself. So each core keeps its replicas told what their devices have left, and a
//! publish is refused before it is accepted, whoever filled the disk.

use std::rc::Rc;
use std::time::Duration;

use weirline_replica::ProposeError;

use super::Replica;
use crate::Problem;
use crate::shard::{FIRST_CORE, Shard};

const INTERVAL: Duration = Duration::from_millis(250);
/// More than a device can write between two rounds, even slow ones.
const PLENTY_BYTES: u64 = 32 << 30;

pub(super) fn start(shard: &Rc<Shard>) {
    shard.runtime.spawn(watch(shard.clone()));
}

async fn watch(shard: Rc<Shard>) {
    let mut has_plenty = false;
    while !shard.presence.is_leaving() {
        shard.runtime.sleep(INTERVAL * if has_plenty { shard.partitions.slowdown() } else { 1 }).await;
        has_plenty = true;
        for data_dir in &shard.settings.data_dirs {
            let Ok(free_bytes) = shard.disk.free_bytes(data_dir).await else { continue };
            let held = shard.partitions.held.borrow();
            let here = held.values().filter(|held| held.data_dir() == Some(data_dir));
            here.flat_map(|held| &held.replica).for_each(|replica| replica.group.note_free_space(free_bytes));

            let reserve_bytes = shard.settings.hub.reserve_bytes;
            has_plenty &= free_bytes.saturating_sub(reserve_bytes) > PLENTY_BYTES;
            // The margin keeps a disk that hovers at the limit from filling the log.
            let mut full = shard.partitions.full_directories.borrow_mut();
            let is_full = free_bytes <= reserve_bytes + reserve_bytes / if full.contains(data_dir) { 8 } else { 64 };
            let changed = if is_full { full.insert(data_dir.clone()) } else { full.remove(data_dir) };
            if changed && shard.address.core == FIRST_CORE {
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

impl Shard {
    /// The answer for an entry that is in the leader's log, and whose fate the leader cannot wait for.
    pub(super) fn unconfirmed(&self, replica: &Replica) -> Problem {
        if replica.group.is_ready_leader() && replica.group.status().disk_full {
            return self.leaders.refusal(replica.id, ProposeError::DiskFull).with_unknown_outcome();
        }
        self.leaders.deposed(replica.id)
    }
}
