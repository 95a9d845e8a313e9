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
use weirline_core::{Core, FIRST_CORE, Request};
use weirline_partition::{Replicas, Room, archive_problems, lacking_runs};
use weirline_record::{Address, NodeId};
use weirline_replica::{GroupId, ReplicaId};
use weirline_runtime::Siblings;

/// Clients ask for the members when they connect, so a silent one must not hold them up for long.
const SHARED_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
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
pub(crate) struct Led {
    pub group: GroupId,
    pub term: u64,
    pub leader: NodeId,
    pub voters: Vec<ReplicaId>,
    pub in_sync: Vec<ReplicaId>,
    pub room: Room,
}

/// What one node says of itself.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct NodeReport {
    pub ready: bool,
    /// The data directories that are down to their reserve.
    pub full_directories: Vec<String>,
    /// The first reason why it cannot use the archive, and how many there are.
    pub archive_problem: Option<(String, usize)>,
    /// The partitions of which it has yet to copy compacted events.
    pub lacking_runs: Vec<GroupId>,
    led: Vec<Led>,
}

pub(crate) struct Survey {
    /// The leader that a majority has just confirmed. Without one, this node's metadata may be out of date.
    pub metadata_leader: Option<NodeId>,
    /// Of the nodes that answered.
    pub reports: BTreeMap<NodeId, NodeReport>,
    /// What the newest leader of each log says.
    pub led: BTreeMap<GroupId, Led>,
}

impl Survey {
    pub fn is_in_touch(&self) -> bool {
        self.metadata_leader.is_some()
    }

    pub fn is_down(&self, member: &Member) -> bool {
        self.is_in_touch() && member.session.is_none()
    }

    pub fn is_live(&self, member: &Member) -> bool {
        self.reports.contains_key(&member.id) && !self.is_down(member)
    }

    /// Whether the survey tells what `member` leads.
    pub fn accounts_for(&self, member: &Member) -> bool {
        self.is_live(member) || self.is_down(member)
    }

    pub fn state_of(&self, member: &Member) -> NodeState {
        match member.standing {
            Standing::Removing => NodeState::Removing,
            _ if self.is_down(member) => NodeState::Down,
            _ if !self.is_live(member) => NodeState::Unknown,
            Standing::Draining => NodeState::Draining,
            Standing::Active => NodeState::Up,
        }
    }
}

/// To a node's first core: which logs does it lead, and who keeps up?
#[derive(Clone, Serialize, Deserialize)]
struct Describe;

impl Request for Describe {
    const NAME: &'static str = "cluster.describe";
    type Response = NodeReport;
}

pub(crate) struct Surveyor {
    core: Rc<Core>,
    replicas: Rc<Replicas>,
    siblings: Siblings<Surveyor>,
    running: RefCell<Option<WeakShared<LocalBoxFuture<'static, Rc<Survey>>>>>,
}

impl Surveyor {
    pub fn new(core: &Rc<Core>, replicas: &Rc<Replicas>) -> Rc<Surveyor> {
        let surveyor = Rc::new_cyclic(|me| Surveyor {
            core: core.clone(),
            replicas: replicas.clone(),
            siblings: core.cores.siblings(me),
            running: RefCell::default(),
        });
        core.peers.handle(&surveyor, |surveyor, Describe| async move { Ok(surveyor.describe_node().await) });
        surveyor
    }

    /// All who ask while a survey is under way on this core share it, so callers cannot flood the other nodes.
    pub async fn shared(&self) -> Rc<Survey> {
        let running = self.running.borrow().as_ref().and_then(WeakShared::upgrade).filter(|it| it.peek().is_none());
        let survey = running.unwrap_or_else(|| {
            let this = self.siblings.own();
            async move { Rc::new(this.take(SHARED_PATIENCE).await) }.boxed_local().shared()
        });
        self.running.replace(survey.downgrade());
        survey.await
    }

    /// Gives each node, and the control leader, `patience` to answer.
    pub async fn take(&self, patience: Duration) -> Survey {
        let me = self.core.address.node;
        let worth_asking = |in_touch: bool| -> Vec<NodeId> {
            let may_be_up = |member: &&Member| !in_touch || member.session.is_some() || member.id == me;
            self.core.view.state().members.values().filter(may_be_up).map(|member| member.id).collect()
        };
        let ask = async |nodes: &[NodeId]| {
            let answers = join_all(nodes.iter().map(async |&node| {
                Some((
                    node,
                    self.core.peers.call_within(Address { node, core: FIRST_CORE }, Describe, patience).await.ok()?,
                ))
            }));
            answers.await.into_iter().flatten().collect::<BTreeMap<_, _>>()
        };
        let asked = worth_asking(self.core.presence.session().is_some());
        let (caught_up, mut reports) =
            join(self.core.runtime.timeout(patience, self.core.control.catch_up()), ask(&asked)).await;
        let metadata_leader =
            caught_up.and_then(Result::ok).and_then(|()| self.core.leaders.leader_of(GroupId::METADATA));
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

    async fn describe_node(&self) -> NodeReport {
        let cores = self.siblings.on_all(|there| async move { there.led_here() }).await;
        let full_directories = self.replicas.full_directories().iter().map(|it| it.display().to_string()).collect();
        let problems = self.siblings.on_all(|there| async move { archive_problems(&there.replicas) }).await.concat();
        let lacking = self.siblings.on_all(|there| async move { lacking_runs(&there.replicas) }).await.concat();
        NodeReport {
            lacking_runs: lacking,
            archive_problem: problems.first().map(|first| (first.clone(), problems.len())),
            ready: self.core.presence.is_ready(),
            full_directories,
            led: cores.into_iter().flatten().collect(),
        }
    }

    fn led_here(&self) -> Vec<Led> {
        let partitions = self.replicas.groups().into_iter().map(|(_, group)| group);
        let led = partitions.chain(self.core.control_log.group().cloned()).filter(|group| group.is_ready_leader());
        led.map(|group| {
            let (status, leader, room) = (group.status(), self.core.address.node, self.replicas.room(&group));
            Led { group: group.id(), term: group.term(), leader, voters: status.voters, in_sync: status.in_sync, room }
        })
        .collect()
    }
}
