//! What an operator sees of the cluster, and asks of its members.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use weirline_meta::{Command, Member, SYSTEM_TENANT, Standing, Topology, Versions, placement};
use weirline_record::NodeId;
use weirline_replica::GroupId;

use crate::problem::Redirect;
use crate::shard::Shard;
use crate::{Code, Context, Engine, Problem, Rule};

#[derive(Clone, Debug, Serialize)]
pub struct ClusterStatus {
    pub name: String,
    pub id: String,
    pub topology: Topology,
    /// What the members have agreed to send and store.
    pub format_version: u8,
    /// The node that answered.
    pub node: NodeId,
    pub metadata_leader: Option<NodeId>,
    pub nodes: Vec<NodeStatus>,
    /// Partitions whose replicas are on their way to other nodes, or about to be.
    pub moving_partitions: usize,
    /// Partitions with a replica that is down, still being filled, or missing.
    pub under_replicated_partitions: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Up,
    Down,
    Draining,
    Removing,
}

impl NodeState {
    pub(super) fn of(member: &Member) -> NodeState {
        match (member.standing, member.session) {
            (Standing::Removing, _) => NodeState::Removing,
            (_, None) => NodeState::Down,
            (Standing::Draining, _) => NodeState::Draining,
            (Standing::Active, _) => NodeState::Up,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct NodeStatus {
    pub id: NodeId,
    /// `host:port`.
    pub http: String,
    pub url: String,
    /// `host:port` of core 0; core k is at port + k.
    pub quic: String,
    pub cores: u16,
    pub certificate_sha256: String,
    pub version: String,
    pub format_versions: Versions,
    pub state: NodeState,
    /// Whether its session is being renewed, whatever its state.
    pub live: bool,
    /// The partitions of users' topics that it leads, and that it holds.
    pub leaders: usize,
    pub replicas: usize,
}

fn url_of(member: &Member) -> String {
    format!("{}://{}", if member.profile.https { "https" } else { "http" }, member.profile.http)
}

impl Shard {
    /// Sends the caller to `node`.
    pub(crate) fn redirect(&self, node: NodeId, detail: impl Into<String>) -> Problem {
        let Some(url) = self.state().members.get(&node).map(url_of) else { return Problem::unavailable(detail) };
        let mut problem = Problem::new(Code::Redirect, detail);
        problem.redirect = Some(Box::new(Redirect { node, url }));
        problem
    }

    fn cluster_status(&self) -> Result<ClusterStatus, Problem> {
        let state = self.state();
        let cluster = state.cluster.as_ref().ok_or_else(|| Problem::unavailable("the node is still starting"))?;
        let describe = |member: &Member| NodeStatus {
            id: member.id,
            http: member.profile.http.clone(),
            url: url_of(member),
            quic: member.profile.quic.clone(),
            cores: member.profile.cores,
            certificate_sha256: member.profile.certificate_sha256.clone(),
            version: member.profile.version.clone(),
            format_versions: member.profile.format_versions,
            state: NodeState::of(member),
            live: member.session.is_some(),
            leaders: 0,
            replicas: 0,
        };
        let mut nodes: BTreeMap<NodeId, NodeStatus> = state.members.values().map(|m| (m.id, describe(m))).collect();
        // Counted at once, or a drain would look finished until the metadata leader takes its first step.
        let due: BTreeSet<GroupId> = placement::moves(&state).into_iter().map(|(group, ..)| group).collect();
        let (mut moving_partitions, mut under_replicated_partitions) = (0, 0);
        for (group, topic, partition) in state.topics.partitions() {
            let whole = partition.replicas.iter().all(|r| r.filled && nodes.get(&r.id.node).is_some_and(|n| n.live));
            let wanted = state.members.len().min(topic.settings.replicas as usize);
            moving_partitions += usize::from(partition.moving || due.contains(&group));
            under_replicated_partitions += usize::from(!whole || partition.replicas.len() < wanted);
            for holder in partition.holders().filter(|_| topic.tenant != SYSTEM_TENANT) {
                if let Some(node) = nodes.get_mut(&holder.id.node) {
                    node.replicas += 1;
                    node.leaders += usize::from(self.leader_of(group) == Some(node.id));
                }
            }
        }
        Ok(ClusterStatus {
            name: cluster.name.clone(),
            id: format!("{:016x}", cluster.id),
            topology: cluster.topology,
            format_version: cluster.format_version,
            node: self.address.node,
            metadata_leader: self.leader_of(GroupId::METADATA),
            nodes: nodes.into_values().collect(),
            moving_partitions,
            under_replicated_partitions,
        })
    }
}

impl Engine {
    /// The cluster as this core knows it. It asks no other node, so it answers in a metadata outage too.
    pub async fn cluster(&self, context: &Context) -> Result<ClusterStatus, Problem> {
        self.shard.permit(context, Rule::Admitted)?;
        self.shard.serving().await?;
        let mut status = self.shard.cluster_status()?;
        // The counts tell of every tenant's topics.
        if !context.is_monitor() {
            (status.moving_partitions, status.under_replicated_partitions) = (0, 0);
            status.nodes.iter_mut().for_each(|node| (node.leaders, node.replicas) = (0, 0));
        }
        Ok(status)
    }

    /// Starts to move a node's leadership away, and each of its replicas that another node can take.
    pub async fn drain_node(&self, context: &Context, node: NodeId) -> Result<ClusterStatus, Problem> {
        self.set_standing(context, node, Standing::Draining).await
    }

    /// Ends a drain or a removal, so that the node is given work again.
    pub async fn resume_node(&self, context: &Context, node: NodeId) -> Result<ClusterStatus, Problem> {
        self.set_standing(context, node, Standing::Active).await
    }

    /// Starts to move everything off a node, up or down. It leaves the list once it holds nothing.
    pub async fn remove_node(&self, context: &Context, node: NodeId) -> Result<ClusterStatus, Problem> {
        self.set_standing(context, node, Standing::Removing).await
    }

    async fn set_standing(
        &self,
        context: &Context,
        node: NodeId,
        standing: Standing,
    ) -> Result<ClusterStatus, Problem> {
        self.shard.permit(context, Rule::Operator)?;
        self.shard.serving().await?;
        let details = serde_json::json!({"standing": format!("{standing:?}").to_lowercase()});
        let record = self.shard.record_of(context, "node.updated", &node.to_string(), details);
        self.shard.propose(Command::SetStanding { node, standing }.audited(record)).await?;
        self.shard.cluster_status()
    }
}
