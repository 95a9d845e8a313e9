//! What an operator sees of the cluster.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use weirline_control::{Member, SYSTEM_TENANT, Topic, Topology, Versions, placement};
use weirline_core::{Core, Problem, base_url};
use weirline_partition::Room;
use weirline_record::{NodeId, TenantId};
use weirline_replica::GroupId;

use crate::survey::{NodeState, Survey};

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Cluster")]
pub struct ClusterStatus {
    pub name: String,
    pub id: String,
    pub topology: Topology,
    /// What the members have agreed to send and store.
    pub format_version: u8,
    /// The node that answered.
    pub node: NodeId,
    /// Null unless a majority has just confirmed it.
    pub metadata_leader: Option<NodeId>,
    pub nodes: Vec<NodeStatus>,
    /// Partitions whose replicas are on their way to other nodes, or about to be. Not known without a metadata leader.
    pub moving_partitions: Option<usize>,
    /// Partitions with a replica that is not live, still being filled, or missing. Not known without a metadata leader.
    pub under_replicated_partitions: Option<usize>,
    /// Partitions that are known to refuse publishes for want of space: in their topic, their quota or on their disk.
    pub full_partitions: usize,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Node")]
pub struct NodeStatus {
    pub id: NodeId,
    /// `host:port`.
    pub http: String,
    /// The base URL of its HTTP API.
    pub url: String,
    /// `host:port` of core 0; core k is at port + k.
    pub quic: String,
    pub cores: u16,
    /// The pin of its QUIC certificate, in hex.
    pub certificate_sha256: String,
    pub version: String,
    /// The range of format versions that its build handles.
    pub format_versions: Versions,
    /// `unknown`: it does not answer, and no majority has declared it down.
    pub state: NodeState,
    /// It has just answered, and no majority has declared it down.
    pub live: bool,
    /// The partitions of users' topics that it leads, if that is known.
    pub leaders: Option<usize>,
    /// Those that it holds.
    pub replicas: usize,
}

impl ClusterStatus {
    pub(crate) fn of(
        core: &Core,
        survey: &Survey,
        is_seen: impl Fn(&Topic) -> bool,
        spent_quota: impl Fn(TenantId) -> Option<u64>,
    ) -> Result<ClusterStatus, Problem> {
        let state = core.view.state();
        let cluster = state.cluster.as_ref().ok_or_else(|| Problem::unavailable("the node is still starting"))?;
        let describe = |member: &Member| NodeStatus {
            id: member.id,
            http: member.profile.http.clone(),
            url: base_url(&member.profile),
            quic: member.profile.quic.clone(),
            cores: member.profile.cores,
            certificate_sha256: member.profile.certificate_sha256.clone(),
            version: member.profile.version.clone(),
            format_versions: member.profile.format_versions,
            state: survey.state_of(member),
            live: survey.is_live(member),
            leaders: survey.accounts_for(member).then_some(0),
            replicas: 0,
        };
        let mut nodes: BTreeMap<NodeId, NodeStatus> = state.members.values().map(|m| (m.id, describe(m))).collect();
        // Counted at once, or a drain would look finished until the controller takes its first step.
        let due: BTreeSet<GroupId> = placement::moves(&state).into_iter().map(|(group, ..)| group).collect();
        let (mut moving, mut under_replicated, mut full_partitions) = (0, 0, 0);
        for (group, topic, partition) in state.topics.partitions().filter(|(_, topic, _)| is_seen(topic)) {
            let whole = partition.replicas.iter().all(|r| r.filled && nodes.get(&r.id.node).is_some_and(|n| n.live));
            let (wanted, led) = (state.members.len().min(topic.settings.replicas as usize), survey.led.get(&group));
            moving += usize::from(partition.moving || due.contains(&group));
            under_replicated += usize::from(!whole || partition.replicas.len() < wanted);
            let is_full = led.is_some_and(|led| led.room != Room::Enough) || spent_quota(topic.tenant).is_some();
            full_partitions += usize::from(is_full);
            for holder in partition.holders().filter(|_| topic.tenant != SYSTEM_TENANT) {
                if let Some(node) = nodes.get_mut(&holder.id.node) {
                    let leads = led.is_some_and(|led| led.leader == node.id);
                    node.replicas += 1;
                    node.leaders = node.leaders.map(|count| count + usize::from(leads));
                }
            }
        }
        Ok(ClusterStatus {
            name: cluster.name.clone(),
            id: format!("{:016x}", cluster.id),
            topology: cluster.topology,
            format_version: cluster.format_version,
            node: core.address.node,
            metadata_leader: survey.metadata_leader,
            nodes: nodes.into_values().collect(),
            moving_partitions: survey.is_in_touch().then_some(moving),
            under_replicated_partitions: survey.is_in_touch().then_some(under_replicated),
            full_partitions,
        })
    }
}
