//! The slow rereading of a core's logs, the metadata log among them, which finds damage before a reader does.
//!
//! Logs take a step each in turn, so that a long one holds up no other. One that has been read to its end rests for
//! ten times as long as that took, so that many short ones leave the time to the long.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use weirline_replica::{Group, GroupId};

use crate::shard::Shard;

const STEPS_A_SECOND: usize = 16;
const SMALLEST_STEP_BYTES: usize = 64 << 10;
const SHORTEST_REST: Duration = Duration::from_secs(20);
const LONGEST_REST: Duration = Duration::from_secs(60 * 60);
const IDLE_PAUSE: Duration = Duration::from_secs(1);

pub(super) fn start(shard: &Rc<Shard>) {
    if shard.settings.storage.scrub_bytes_per_s > 0 {
        shard.runtime.spawn(scrub(shard.clone()));
    }
}

fn find(shard: &Shard, id: GroupId) -> Option<Group> {
    match id {
        GroupId::METADATA => shard.core.control_log.group().cloned(),
        _ => Some(shard.replica(id).ok()?.group.clone()),
    }
}

async fn scrub(shard: Rc<Shard>) {
    let rate = shard.settings.storage.scrub_bytes_per_s;
    let step_bytes = (rate / STEPS_A_SECOND).max(SMALLEST_STEP_BYTES);
    let pause = Duration::from_secs_f64(step_bytes as f64 / rate as f64);
    // When each log's pass began, or will begin.
    let mut passes: BTreeMap<GroupId, Duration> = BTreeMap::new();
    while !shard.presence.is_leaving() {
        let now = shard.runtime.now();
        let ids: Vec<GroupId> = shard.partitions.held.borrow().keys().copied().chain([GroupId::METADATA]).collect();
        passes = ids.into_iter().map(|id| (id, passes.get(&id).copied().unwrap_or(now))).collect();
        let mut is_idle = true;
        for (&id, begun) in passes.iter_mut().filter(|(_, begun)| **begun <= now) {
            is_idle = false;
            shard.runtime.sleep(pause).await;
            let finished = match find(&shard, id) {
                Some(group) => group.scrub_step(step_bytes).await,
                None => true,
            };
            if finished {
                let now = shard.runtime.now();
                *begun = now + ((now - *begun) * 10).clamp(SHORTEST_REST, LONGEST_REST);
            }
        }
        if is_idle {
            shard.runtime.sleep(IDLE_PAUSE).await;
        }
    }
}
