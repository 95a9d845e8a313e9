//! Folds the agents' topics into the task store. The core that leads a partition follows it.
//!
//! That choice only saves work. A follower keeps no state, and the store refuses a stretch of the log that does not begin
//! where it stands, so it does no harm if two follow at once or one dies at any point.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::select;
use weirline_control::agents::{Command, Refusal};
use weirline_core::{Retry, unexpected};
use weirline_record::{Offset, TopicId};
use weirline_replica::GroupId;

use super::content::events_of;
use super::{chores, events};
use crate::Problem;
use crate::shard::Shard;

const READ_BYTES: usize = 256 << 10;
const EVENTS_PER_ENTRY: usize = 1024;
/// How long a follower waits before it looks again whether it still leads.
pub(super) const ROUND: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Called on each core.
pub(crate) fn start(shard: &Rc<Shard>) {
    shard.runtime.spawn(announce_changes(shard.clone()));
    shard.runtime.spawn(supervise(shard.clone()));
}

/// Spares all who wait for a task from being woken by every entry of the metadata log.
async fn announce_changes(shard: Rc<Shard>) {
    loop {
        let seen = shard.state().agents.revision();
        shard.agents_changed.notify();
        shard.core.view.applied.until(|| shard.state().agents.revision() != seen).await;
    }
}

async fn supervise(shard: Rc<Shard>) {
    let running = Rc::new(RefCell::new(BTreeSet::new()));
    while !shard.presence.is_leaving() {
        let (moved, made) = (shard.leaders.changed.listen(), shard.state().agents.made());
        for group in partitions_of_agents(&shard) {
            if shard.follows(group) && running.borrow_mut().insert(group) {
                let (shard, running) = (shard.clone(), running.clone());
                shard.runtime.clone().spawn(async move {
                    select(pin!(follow(&shard, group)), pin!(chores::run(&shard, group))).await;
                    running.borrow_mut().remove(&group);
                });
            }
        }
        select(moved, pin!(shard.agents_changed.until(|| shard.state().agents.made() != made))).await;
    }
}

fn partitions_of_agents(shard: &Shard) -> Vec<GroupId> {
    let state = shard.state();
    state.agents.iter().filter_map(|(topic, _)| state.topics.get(topic)).flat_map(|topic| topic.groups()).collect()
}

async fn follow(shard: &Rc<Shard>, group: GroupId) {
    while let Some(from) = shard.followed(group).filter(|_| shard.follows(group)) {
        if shard.wait_for_events(group, from, ROUND).await > from
            && let Err(problem) = advance(shard, group, from).await
        {
            tracing::debug!(%problem, "the task store could not follow a partition");
            shard.runtime.sleep(RETRY_DELAY).await;
        }
        shard.runtime.yield_now().await;
    }
}

async fn advance(shard: &Rc<Shard>, group: GroupId, from: Offset) -> Result<(), Problem> {
    let chunk = shard.read(group, from, READ_BYTES).await?;
    let (mut to, mut steps) = (from.max(chunk.start_offset), Vec::new());
    let first = to;
    for (offset, event) in events_of(&chunk).filter(|(offset, _)| *offset >= first).take(EVENTS_PER_ENTRY) {
        steps.extend(events::step(offset, event.view()));
        to = offset + 1;
    }
    if to == from {
        return Err(Problem::unavailable("this node's replica is behind"));
    }
    let command = Command::Follow { partition: group.partition, from, to, time_ms: shard.runtime.wall_ms(), steps };
    shard.keep_books(group.topic, command).await
}

impl Shard {
    /// Whether this core should follow a partition of an agent.
    pub(super) fn follows(&self, group: GroupId) -> bool {
        !self.presence.is_leaving()
            && self.leader_of(group) == Some(self.address.node)
            && self.state().address_of(group, self.address.node) == Some(self.address)
    }

    /// `None` if the agent is gone.
    pub(super) fn followed(&self, group: GroupId) -> Option<Offset> {
        self.state().agents.ledger(group).map(|ledger| ledger.followed)
    }

    pub(super) async fn propose_to_agent(
        self: &Rc<Self>,
        topic: TopicId,
        command: Command,
        retry: Retry,
    ) -> Result<Result<(), Refusal>, Problem> {
        match self.propose_with(weirline_control::Command::Agent(topic, command), retry).await? {
            weirline_control::Outcome::Agent(outcome) => Ok(outcome),
            _ => unexpected(),
        }
    }

    /// Commits a command that does no harm if it comes twice, late, or after its agent has gone.
    pub(super) async fn keep_books(self: &Rc<Self>, topic: TopicId, command: Command) -> Result<(), Problem> {
        self.propose_to_agent(topic, command, Retry::Always).await.map(drop)
    }
}
