//! Whether the cluster is healthy, and whether it is in sync: what an operator waits for before stopping the next node.
//!
//! Only a log's leader knows how far its followers are, so every node is asked about the logs that it leads. The
//! control log and the internal topics count like any other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;
use weirline_control::{Member, Refusal, Standing, placement};
use weirline_core::{Core, tenant_name};
use weirline_partition::{Room, name_holders};
use weirline_record::{NodeId, TenantId};
use weirline_replica::{GroupId, ReplicaId};

use crate::survey::{Led, NodeState, Survey};

/// How long a node has to say what it leads.
pub(crate) const PATIENCE: Duration = Duration::from_secs(2);
const LISTED_CAUSES: usize = 20;

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct ClusterHealth {
    /// It is in sync, and nothing else needs the operator, such as publishes that are refused for want of space.
    pub healthy: bool,
    /// Every member answers, every replica is caught up, and none is moving.
    pub in_sync: bool,
    /// The first few, those about nodes first.
    pub causes: Vec<String>,
    /// The sum of the terms of the logs that have a leader. Each election raises it.
    pub terms: u64,
    pub nodes: Vec<NodeHealth>,
}

/// What is `null` is not known.
#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct NodeHealth {
    pub id: NodeId,
    pub state: NodeState,
    /// It answered, and is ready.
    pub answered: bool,
    pub metadata_voter: Option<bool>,
    /// The logs that it leads.
    pub leads: Option<usize>,
    /// Its replicas that are silent or behind their leader.
    pub lagging_replicas: Option<usize>,
    /// The cursors that it holds, of all tenants.
    pub leases: Option<usize>,
    /// It was asked to give up its work, others lead all of its logs, and none of them is moving.
    pub drained: bool,
}

struct Findings {
    nodes: BTreeMap<NodeId, NodeHealth>,
    in_sync: bool,
    causes: Vec<String>,
    unlisted: usize,
}

fn count_one(count: &mut Option<usize>) {
    *count = count.map(|count| count + 1);
}

impl Findings {
    /// A trouble that is no reason to keep a node from stopping. Its remedy may even be a restart or a new node.
    fn add(&mut self, cause: impl FnOnce() -> String) {
        if self.causes.len() < LISTED_CAUSES {
            self.causes.push(cause());
        } else {
            self.unlisted += 1;
        }
    }

    fn add_out_of_sync(&mut self, cause: impl FnOnce() -> String) {
        self.in_sync = false;
        self.add(cause);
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
        let Some(led) = led else {
            replicas.iter().for_each(|replica| self.change(replica.node, |node| node.lagging_replicas = None));
            return self.add_out_of_sync(|| format!("{} has no leader that this node can reach", name()));
        };
        self.change(led.leader, |node| {
            count_one(&mut node.leads);
            node.drained = false;
        });
        if moving {
            self.add_out_of_sync(|| format!("{} is moving", name()));
        }
        for replica in replicas.iter().filter(|replica| !led.in_sync.contains(replica)) {
            self.change(replica.node, |node| count_one(&mut node.lagging_replicas));
            // A node that is away has been named once already.
            if !moving && self.nodes.get(&replica.node).is_some_and(|node| node.answered) {
                self.add_out_of_sync(|| format!("node {} is behind on {}", replica.node, name()));
            }
        }
    }

    /// Takes in whatever makes publishes fail for want of space or descriptors.
    fn add_shortages(&mut self, core: &Core, survey: &Survey, spent_quota: impl Fn(TenantId) -> Option<u64>) {
        let state = core.view.state();
        let refuses = |node| survey.led.values().any(|led| led.leader == node && led.room == Room::DiskFull);
        for (&node, report) in &survey.reports {
            if !report.full_directories.is_empty() {
                let directories = report.full_directories.join(", ");
                self.add(|| format!("the disk of node {node} is full ({directories}), so it refuses publishes"));
            } else if refuses(node) {
                self.add(|| format!("node {node} refuses publishes for want of disk space or file descriptors"));
            }
        }
        for shortage in state.descriptor_shortages([]) {
            self.add(|| shortage.to_string());
        }
        for tenant in state.tenants.all() {
            if let Some(limit) = spent_quota(tenant.id) {
                let name = &tenant.name;
                self.add(|| {
                    format!("tenant {name:?} is at its stored_bytes quota of {limit}, so its publishes are refused")
                });
            }
        }
        for topic in state.topics.all() {
            let held = |group| survey.led.get(&group)?.room.holders();
            let full: Vec<_> = topic.groups().filter_map(held).collect();
            if !full.is_empty() {
                self.add(|| {
                    format!(
                        "topic {:?} of tenant {:?} is full, so publishes are refused in {} of its {} partitions: its \
                         retention_bytes are held by {}",
                        topic.name,
                        tenant_name(&state, topic.tenant),
                        full.len(),
                        topic.partition_count(),
                        name_holders(&state, full.iter().copied().flatten()),
                    )
                });
            }
        }
    }
}

pub(crate) fn judge(core: &Core, survey: &Survey, spent_quota: impl Fn(TenantId) -> Option<u64>) -> ClusterHealth {
    let (state, led) = (core.view.state(), &survey.led);
    let metadata = led.get(&GroupId::METADATA);
    let voters = metadata.map_or(&[][..], |led| &led.voters);
    let is_ready = |member: &Member| survey.reports.get(&member.id).is_some_and(|report| report.ready);
    let describe = |member: &Member| NodeHealth {
        id: member.id,
        state: survey.state_of(member),
        answered: is_ready(member),
        metadata_voter: metadata.map(|_| voters.contains(&member.metadata_replica())),
        leads: survey.accounts_for(member).then_some(0),
        lagging_replicas: Some(0),
        leases: survey.is_in_touch().then_some(0),
        drained: member.standing != Standing::Active,
    };
    let nodes = state.members.values().map(|member| (member.id, describe(member))).collect();
    let mut findings = Findings { nodes, in_sync: true, causes: Vec::new(), unlisted: 0 };
    for member in state.members.values() {
        let trouble = match survey.state_of(member) {
            NodeState::Removing => "is being removed",
            NodeState::Down => "is down",
            NodeState::Unknown => "does not answer",
            _ if !is_ready(member) => "is starting, stopping, or out of touch with the metadata leader",
            _ => continue,
        };
        findings.add_out_of_sync(|| format!("node {} {trouble}", member.id));
    }
    if state.is_restoring() {
        findings.add(|| Refusal::Restoring.to_string());
    } else if state.hold.is_some() {
        findings
            .add(|| "the sinks, retention and tokens of a restore are held until `weirline restore --resume`".into());
    }
    for topic in state.topic_restores.keys().filter_map(|&id| state.topics.get(id)) {
        findings.add(|| format!("the restore of topic {:?} is unfinished", topic.name));
    }
    findings.add_shortages(core, survey, spent_quota);
    for (node, report) in &survey.reports {
        for &group in &report.lacking_runs {
            findings
                .add_out_of_sync(|| format!("node {node} lacks compacted events of {}", core.leaders.name_of(group)));
        }
        if let Some((first, count)) = &report.archive_problem {
            let more = if *count > 1 { format!(" (and {} more)", count - 1) } else { String::new() };
            findings.add(|| format!("node {node} cannot use the archive: {first}{more}"));
        }
    }

    let (wanted, learners) = placement::metadata_members(&state, voters);
    let moving = BTreeSet::from_iter(&wanted) != BTreeSet::from_iter(voters);
    findings.add_log(|| core.leaders.name_of(GroupId::METADATA), metadata, &[wanted, learners].concat(), moving);
    let due: BTreeSet<GroupId> = placement::moves(&state).into_iter().map(|(group, ..)| group).collect();
    for (group, _, partition) in state.topics.partitions() {
        let replicas: Vec<ReplicaId> = partition.holders().map(|replica| replica.id).collect();
        let moving = partition.moving || due.contains(&group);
        findings.add_log(|| core.leaders.name_of(group), led.get(&group), &replicas, moving);
    }

    for lease in state.delivery.assignments().filter_map(|cursor| cursor.holder()) {
        findings.change(lease.node, |node| count_one(&mut node.leases));
    }
    let Findings { nodes, in_sync, mut causes, unlisted } = findings;
    causes.extend((unlisted > 0).then(|| format!("and {unlisted} more")));
    let terms = led.values().map(|led| led.term).sum();
    ClusterHealth { healthy: causes.is_empty(), in_sync, causes, terms, nodes: nodes.into_values().collect() }
}
