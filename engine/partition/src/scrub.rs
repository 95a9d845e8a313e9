//! The slow rereading of a core's logs, the metadata log among them, which finds damage before a reader does.
//!
//! Logs take a step each in turn, so that a long one holds up no other. One that has been read to its end rests for
//! ten times as long as that took, so that many short ones leave the time to the long.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use weirline_core::Core;
use weirline_replica::{Group, GroupId};

use crate::replicas::Replicas;

const STEPS_A_SECOND: usize = 16;
const SMALLEST_STEP_BYTES: usize = 64 << 10;
const SHORTEST_REST: Duration = Duration::from_secs(20);
const LONGEST_REST: Duration = Duration::from_secs(60 * 60);
const IDLE_PAUSE: Duration = Duration::from_secs(1);

pub(crate) fn start(core: &Rc<Core>, replicas: &Rc<Replicas>, bytes_per_s: usize) {
    if bytes_per_s > 0 {
        core.runtime.spawn(scrub(core.clone(), replicas.clone(), bytes_per_s));
    }
}

fn find(core: &Core, replicas: &Replicas, id: GroupId) -> Option<Group> {
    match id {
        GroupId::METADATA => core.control_log.group().cloned(),
        _ => Some(replicas.get(id).ok()?.group.clone()),
    }
}

async fn scrub(core: Rc<Core>, replicas: Rc<Replicas>, bytes_per_s: usize) {
    let step_bytes = (bytes_per_s / STEPS_A_SECOND).max(SMALLEST_STEP_BYTES);
    let pause = Duration::from_secs_f64(step_bytes as f64 / bytes_per_s as f64);
    // When each log's pass began, or will begin.
    let mut passes: BTreeMap<GroupId, Duration> = BTreeMap::new();
    while !core.presence.is_leaving() {
        let now = core.runtime.now();
        let ids: Vec<GroupId> = replicas.held.borrow().keys().copied().chain([GroupId::METADATA]).collect();
        passes = ids.into_iter().map(|id| (id, passes.get(&id).copied().unwrap_or(now))).collect();
        let mut is_idle = true;
        for (&id, begun) in passes.iter_mut().filter(|(_, begun)| **begun <= now) {
            is_idle = false;
            core.runtime.sleep(pause).await;
            let finished = match find(&core, &replicas, id) {
                Some(group) => group.scrub_step(step_bytes).await,
                None => true,
            };
            if finished {
                let now = core.runtime.now();
                *begun = now + ((now - *begun) * 10).clamp(SHORTEST_REST, LONGEST_REST);
            }
        }
        if is_idle {
            core.runtime.sleep(IDLE_PAUSE).await;
        }
    }
}
