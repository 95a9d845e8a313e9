//! Asking the members, now, whether they are there and what they lead.
//!
//! A session in the metadata shows only that its node was alive a while ago, and without a majority nobody ends it. So
//! a node is called live only if it has just answered, and down only if a majority has just confirmed the metadata.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, WeakShared, join, join_all};
use serde::{Deserialize, Serialize};
use weirline_control::{Member, Standing};
use weirline_partition::Room;
use weirline_record::{Address, NodeId};
use weirline_replica::{GroupId, ReplicaId};

use crate::rpc::{Request, Response};
use crate::shard::{FIRST_CORE, Shard};

/// Clients ask for the members when they connect, so a silent one must not hold them up for long.
const SHARED_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Up,
    Down,
    Draining,
    Removing,
    /// It does not answer, and no majority has declared it down.
    Unknown,
}

/// One log, as its leader sees it.
#[derive(Serialize, Deserialize)]
pub(super) struct Led {
    pub(super) group: GroupId,
    pub(super) term: u64,
    pub(super) leader: NodeId,
    pub(super) voters: Vec<ReplicaId>,
    pub(super) in_step: Vec<ReplicaId>,
    pub(super) room: Room,
}

/// What one node says of itself.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct NodeReport {
    pub(super) ready: bool,
    /// The data directories that are down to their reserve.
    pub(super) full_directories: Vec<String>,
    led: Vec<Led>,
}

pub(super) struct Survey {
    /// The leader that a majority has just confirmed. Without one, this node's metadata may be out of date.
    pub(super) metadata_leader: Option<NodeId>,
    /// Of the nodes that answered.
    pub(super) reports: BTreeMap<NodeId, NodeReport>,
    /// What the newest leader of each log says.
    pub(super) led: BTreeMap<GroupId, Led>,
}

/// The survey that is under way on this core. All who ask meanwhile share it, so callers cannot flood the other nodes.
#[derive(Default)]
pub(super) struct SharedSurvey(RefCell<Option<WeakShared<LocalBoxFuture<'static, Rc<Survey>>>>>);

impl SharedSurvey {
    pub(super) async fn join(&self, shard: &Rc<Shard>) -> Rc<Survey> {
        let running = self.0.borrow().as_ref().and_then(WeakShared::upgrade).filter(|it| it.peek().is_none());
        let survey = running.unwrap_or_else(|| {
            let shard = shard.clone();
            async move { Rc::new(Survey::take(&shard, SHARED_PATIENCE).await) }.boxed_local().shared()
        });
        self.0.replace(survey.downgrade());
        survey.await
    }
}

impl Survey {
    /// Gives each node, and the metadata leader, `patience` to answer.
    pub(super) async fn take(shard: &Rc<Shard>, patience: Duration) -> Survey {
        let me = shard.address.node;
        let worth_asking = |in_touch: bool| -> Vec<NodeId> {
            let may_be_up = |member: &&Member| !in_touch || member.session.is_some() || member.id == me;
            shard.state().members.values().filter(may_be_up).map(|member| member.id).collect()
        };
        let ask = async |nodes: &[NodeId]| {
            let answers = join_all(nodes.iter().map(async |&node| {
                match shard.call_within(Address { node, core: FIRST_CORE }, Request::Survey, patience).await {
                    Ok(Response::Surveyed(report)) => Some((node, report)),
                    _ => None,
                }
            }));
            answers.await.into_iter().flatten().collect::<BTreeMap<_, _>>()
        };
        let asked = worth_asking(shard.session().is_some());
        let (caught_up, mut reports) = join(shard.runtime.timeout(patience, shard.catch_up()), ask(&asked)).await;
        let metadata_leader = caught_up.and_then(Result::ok).and_then(|()| shard.leader_of(GroupId::METADATA));
        let mut others = worth_asking(metadata_leader.is_some());
        others.retain(|node| !asked.contains(node));
        reports.extend(ask(&others).await);
        reports.entry(me).or_default();

        let mut all: Vec<Led> = reports.values_mut().flat_map(|report| std::mem::take(&mut report.led)).collect();
        // A leader takes a second to notice that its majority has gone.
        all.retain(|led| match led.group {
            GroupId::METADATA => metadata_leader.is_some(),
            _ => led.voters.iter().filter(|voter| reports.contains_key(&voter.node)).count() * 2 > led.voters.len(),
        });
        all.sort_by_key(|led| led.term);
        let mut led = BTreeMap::new();
        led.extend(all.into_iter().map(|led| (led.group, led)));
        Survey { metadata_leader, reports, led }
    }

    pub(super) fn is_in_touch(&self) -> bool {
        self.metadata_leader.is_some()
    }

    pub(super) fn is_down(&self, member: &Member) -> bool {
        self.is_in_touch() && member.session.is_none()
    }

    pub(super) fn is_live(&self, member: &Member) -> bool {
        self.reports.contains_key(&member.id) && !self.is_down(member)
    }

    /// Whether the survey tells what `member` leads.
    pub(super) fn accounts_for(&self, member: &Member) -> bool {
        self.is_live(member) || self.is_down(member)
    }

    pub(super) fn state_of(&self, member: &Member) -> NodeState {
        match member.standing {
            Standing::Removing => NodeState::Removing,
            _ if self.is_down(member) => NodeState::Down,
            _ if !self.is_live(member) => NodeState::Unknown,
            Standing::Draining => NodeState::Draining,
            Standing::Active => NodeState::Up,
        }
    }
}

impl NodeReport {
    pub(crate) async fn of(shard: &Rc<Shard>) -> NodeReport {
        let cores = shard.on_all_cores(|shard| async move { led_here(&shard) }).await;
        let full_directories =
            shard.partitions.replicas.full_directories().iter().map(|it| it.display().to_string()).collect();
        NodeReport { ready: shard.is_ready(), full_directories, led: cores.into_iter().flatten().collect() }
    }
}

fn led_here(shard: &Shard) -> Vec<Led> {
    let partitions = shard.partitions.replicas.groups().into_iter().map(|(_, group)| group);
    let led = partitions.chain(shard.core.control_log.group().cloned()).filter(|group| group.is_ready_leader());
    led.map(|group| {
        let (status, leader, room) = (group.status(), shard.address.node, shard.partitions.replicas.room(&group));
        Led { group: group.id(), term: group.term(), leader, voters: status.voters, in_step: status.in_step, room }
    })
    .collect()
}
