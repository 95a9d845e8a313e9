//! Whether every member is up and every replica caught up: what an operator waits for before stopping the next node.
//!
//! Only a log's leader knows how far its followers are, so every live node is asked about the logs that it leads. The
//! metadata log and the internal topics count like any other.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weirline_meta::{Member, Standing, placement};
use weirline_record::{Address, NodeId};
use weirline_replica::{GroupId, ReplicaId};

use super::NodeState;
use crate::rpc::{Request, Response};
use crate::shard::{FIRST_CORE, Shard};
use crate::{Context, Engine, Problem, Rule};

/// How long a node has to say what it leads.
const PATIENCE: Duration = Duration::from_secs(2);
const LISTED_CAUSES: usize = 20;

#[derive(Clone, Debug, Serialize)]
pub struct ClusterHealth {
    /// Every member answers, every replica is caught up, and none is moving.
    pub healthy: bool,
    /// The first few, those about nodes first.
    pub causes: Vec<String>,
    /// The sum of the terms of the logs that have a leader. Each election raises it.
    pub terms: u64,
    pub nodes: Vec<NodeHealth>,
}

#[derive(Clone, Debug, Serialize)]
pub struct NodeHealth {
    pub id: NodeId,
    pub state: NodeState,
    pub answered: bool,
    pub metadata_voter: bool,
    /// The logs that it leads.
    pub leads: usize,
    /// Its replicas that are silent or behind their leader.
    pub lagging_replicas: usize,
    /// The cursors that it holds, of all tenants.
    pub leases: usize,
    /// It was asked to give up its work, others lead all of its logs, and none of them is moving.
    pub drained: bool,
}

/// One log, as its leader sees it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Led {
    group: GroupId,
    term: u64,
    leader: NodeId,
    voters: Vec<ReplicaId>,
    in_step: Vec<ReplicaId>,
}

struct Findings {
    nodes: BTreeMap<NodeId, NodeHealth>,
    causes: Vec<String>,
    unlisted: usize,
}

impl Findings {
    fn add(&mut self, cause: impl FnOnce() -> String) {
        if self.causes.len() < LISTED_CAUSES {
            self.causes.push(cause());
        } else {
            self.unlisted += 1;
        }
    }

    fn change(&mut self, node: NodeId, change: impl FnOnce(&mut NodeHealth)) {
        if let Some(node) = self.nodes.get_mut(&node) {
            change(node);
        }
    }

    /// Takes in one log, which should have `replicas`.
    fn add_log(&mut self, name: impl Fn() -> String, led: Option<&Led>, replicas: &[ReplicaId], moving: bool) {
        for replica in replicas.iter().filter(|_| moving || led.is_none()) {
            self.change(replica.node, |node| node.drained = false);
        }
        let Some(led) = led else { return self.add(|| format!("{} has no leader", name())) };
        self.change(led.leader, |node| (node.leads, node.drained) = (node.leads + 1, false));
        if moving {
            self.add(|| format!("{} is moving", name()));
        }
        for replica in replicas.iter().filter(|replica| !led.in_step.contains(replica)) {
            self.change(replica.node, |node| node.lagging_replicas += 1);
            // A node that is away has been named once already.
            if !moving && self.nodes.get(&replica.node).is_some_and(|node| node.answered) {
                self.add(|| format!("node {} is behind on {}", replica.node, name()));
            }
        }
    }
}

impl Shard {
    /// The logs that this node leads.
    pub(crate) async fn serve_survey(self: &Rc<Self>) -> Result<Vec<Led>, Problem> {
        if !self.is_ready() {
            return Err(Problem::unavailable("the node is not ready"));
        }
        let cores = self.on_all_cores(|shard| async move { shard.led_here() }).await;
        Ok(cores.into_iter().flatten().collect())
    }

    fn led_here(&self) -> Vec<Led> {
        let partitions = self.partitions.groups().into_iter().map(|(_, group)| group);
        let led = partitions.chain(self.metadata.host.group().cloned()).filter(|group| group.is_ready_leader());
        led.map(|group| {
            let (status, leader) = (group.status(), self.address.node);
            Led { group: group.id(), term: group.term(), leader, voters: status.voters, in_step: status.in_step }
        })
        .collect()
    }

    /// The nodes that answered, and what the newest leader of each log says.
    async fn survey(self: &Rc<Self>) -> (BTreeSet<NodeId>, BTreeMap<GroupId, Led>) {
        let live = self.state().live_nodes();
        let ask = |&node: &NodeId| self.call_within(Address { node, core: FIRST_CORE }, Request::Survey, PATIENCE);
        let (mut answered, mut all) = (BTreeSet::new(), Vec::new());
        for (&node, answer) in live.iter().zip(join_all(live.iter().map(ask)).await) {
            if let Ok(Response::Surveyed(led)) = answer {
                answered.insert(node);
                all.extend(led);
            }
        }
        all.sort_by_key(|led| led.term);
        let mut newest = BTreeMap::new();
        newest.extend(all.into_iter().map(|led| (led.group, led)));
        (answered, newest)
    }

    fn judge(&self, answered: &BTreeSet<NodeId>, led: &BTreeMap<GroupId, Led>) -> ClusterHealth {
        let state = self.state();
        let metadata = led.get(&GroupId::METADATA);
        let voters = metadata.map_or(&[][..], |led| &led.voters);
        let describe = |member: &Member| NodeHealth {
            id: member.id,
            state: NodeState::of(member),
            answered: answered.contains(&member.id),
            metadata_voter: voters.contains(&member.metadata_replica()),
            leads: 0,
            lagging_replicas: 0,
            leases: 0,
            drained: member.standing != Standing::Active,
        };
        let nodes = state.members.values().map(|member| (member.id, describe(member))).collect();
        let mut findings = Findings { nodes, causes: Vec::new(), unlisted: 0 };
        for member in state.members.values() {
            let trouble = match (member.standing, member.session) {
                (Standing::Removing, _) => "is being removed",
                (_, None) => "is down",
                _ if !answered.contains(&member.id) => "does not answer, or is not ready",
                _ => continue,
            };
            findings.add(|| format!("node {} {trouble}", member.id));
        }

        let (wanted, learners) = placement::metadata_members(&state, voters);
        let moving = BTreeSet::from_iter(&wanted) != BTreeSet::from_iter(voters);
        findings.add_log(|| self.name_of(GroupId::METADATA), metadata, &[wanted, learners].concat(), moving);
        let due: BTreeSet<GroupId> = placement::moves(&state).into_iter().map(|(group, ..)| group).collect();
        for (group, _, partition) in state.topics.partitions() {
            let replicas: Vec<ReplicaId> = partition.holders().map(|replica| replica.id).collect();
            let moving = partition.moving || due.contains(&group);
            findings.add_log(|| self.name_of(group), led.get(&group), &replicas, moving);
        }

        for lease in state.delivery.cursors().filter_map(|cursor| cursor.lease) {
            findings.change(lease.node, |node| node.leases += 1);
        }
        let Findings { nodes, mut causes, unlisted } = findings;
        causes.extend((unlisted > 0).then(|| format!("and {unlisted} more")));
        let terms = led.values().map(|led| led.term).sum();
        ClusterHealth { healthy: causes.is_empty(), causes, terms, nodes: nodes.into_values().collect() }
    }
}

impl Engine {
    /// Asks every live node, and so takes a few seconds if one is silent. It answers in a metadata outage too.
    pub async fn cluster_health(&self, context: &Context) -> Result<ClusterHealth, Problem> {
        self.shard.permit(context, Rule::Operator)?;
        self.shard.try_catch_up().await?;
        let (answered, led) = self.shard.survey().await;
        Ok(self.shard.judge(&answered, &led))
    }
}
