//! How a node with an empty disk comes into a cluster.
//!
//! The seed with the lowest id founds the cluster, alone, and only when every other seed says that it has joined none.
//! Every other node asks a member to admit it, and starts as a learner. So a wiped node never starts a second cluster
//! beside the first, and never votes with a memory that it has lost.
//!
//! A request can arrive long after its sender was wiped again. So it names the last admission that its sender had heard
//! of, and has no effect on a member that was admitted later.

use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weirline_control::{Command, Disk, Outcome, Profile, Refusal, Topology};
use weirline_core::{Core, FIRST_CORE, Probe, Probed, Problem, Request, StartError};
use weirline_record::{Address, NodeId};

use crate::identity::{Identity, Membership};
use crate::{ClusterSettings, Settings};

const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(100);
/// How many rounds of waiting pass between two lines in the log.
const ROUNDS_A_REMINDER: u64 = 20;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Applicant {
    node: NodeId,
    disk: Disk,
    profile: Profile,
    name: String,
    topology: Topology,
    /// The latest incarnation that the seeds had told it of.
    seen: u32,
}

impl Request for Applicant {
    const NAME: &'static str = "cluster.join";
    const OPEN_TO_STRANGERS: bool = true;
    type Response = JoinAnswer;
}

#[derive(Serialize, Deserialize)]
pub(crate) enum JoinAnswer {
    Admitted { cluster_id: u64, incarnation: u32 },
    Refused(String),
}

/// Says how a node's settings differ from what its cluster has recorded, if they do.
pub(crate) fn disagreement(recorded: (&str, Topology), name: &str, topology: Topology) -> Option<String> {
    if recorded.0 != name {
        return Some(format!("the cluster's name is {:?}, but this node's cluster.name is {name:?}", recorded.0));
    }
    (recorded.1 != topology).then(|| {
        format!("the cluster's topology is \"{}\", but this node's cluster.topology is \"{topology}\"", recorded.1)
    })
}

/// Founds or joins a cluster, waiting for as long as it takes. A node that `has_partitions` founds none.
pub(crate) async fn enter(
    core: &Core,
    settings: &Settings,
    identity: &Identity,
    has_partitions: bool,
) -> Result<Membership, StartError> {
    let ClusterSettings { name, seeds, topology } = settings.cluster.clone();
    let node = identity.node;
    let membership = |cluster_id, incarnation, founder| Membership {
        cluster_id,
        name: name.clone(),
        topology,
        incarnation,
        founder,
        log_created: false,
    };
    let others: Vec<Address> =
        seeds.keys().filter(|&&seed| seed != node).map(|&node| Address { node, core: FIRST_CORE }).collect();
    for round in 1.. {
        let answers = join_all(others.iter().map(|&seed| core.peers.call_within(seed, Probe, PROBE_TIMEOUT))).await;
        let those = |wanted: Option<bool>| -> Vec<Address> {
            let joined = answers.iter().map(|answer| match answer {
                Ok(Probed { joined, .. }) => Some(*joined),
                _ => None,
            });
            others.iter().zip(joined).filter(|(_, joined)| *joined == wanted).map(|(&seed, _)| seed).collect()
        };
        let (members, silent) = (those(Some(true)), those(None));
        let waiting_for = if !members.is_empty() {
            let sponsor = members[round as usize % members.len()];
            let incarnations = answers.iter().filter_map(|answer| match answer {
                Ok(Probed { last_incarnation, .. }) => Some(*last_incarnation),
                _ => None,
            });
            let (disk, profile, seen) = (identity.disk, settings.profile.clone(), incarnations.max().unwrap_or(0));
            let applicant = Applicant { node, disk, profile, name: name.clone(), topology, seen };
            match core.peers.call(sponsor, applicant).await {
                Ok(JoinAnswer::Admitted { cluster_id, incarnation }) => {
                    return Ok(membership(cluster_id, incarnation, false));
                }
                Ok(JoinAnswer::Refused(cause)) => return Err(StartError::Refused(cause)),
                Err(problem) => format!("admission: {}", problem.detail),
            }
        } else if silent.is_empty() && seeds.keys().next() == Some(&node) && !has_partitions {
            return Ok(membership(core.runtime.random(), 1, true));
        } else if silent.is_empty() {
            "a seed that has joined the cluster".to_owned()
        } else {
            format!("the seeds {:?} to answer", silent.iter().map(|seed| seed.node.0).collect::<Vec<_>>())
        };
        if round % ROUNDS_A_REMINDER == 2 {
            tracing::info!("waiting for {waiting_for}");
        }
        core.runtime.sleep(PAUSE).await;
    }
    unreachable!("the rounds do not end")
}

/// A wiped node can be admitted only by a leader, and the election may be waiting to hear what that node holds.
fn note_empty_disk(core: &Core, node: NodeId, disk: Disk, seen: u32) {
    let is_known = core.view.state().members.get(&node).is_some_and(|member| member.disk == disk);
    let Some(group) = core.control_log.group() else { return };
    if !is_known {
        let lost = group.status().voters.into_iter().filter(|id| id.node == node && id.incarnation <= seen);
        lost.for_each(|id| group.stop_waiting_for(id));
    }
}

pub(crate) async fn serve(core: &Core, settings: &Settings, applicant: Applicant) -> Result<JoinAnswer, Problem> {
    let Applicant { node, disk, profile, name, topology, seen } = applicant;
    if name == settings.cluster.name {
        note_empty_disk(core, node, disk, seen);
    }
    let cluster =
        core.view.state().cluster.clone().ok_or_else(|| Problem::unavailable("the node is still starting"))?;
    if let Some(cause) = disagreement((&cluster.name, cluster.topology), &name, topology) {
        return Ok(JoinAnswer::Refused(cause));
    }
    // An applicant asks again and again while its predecessor's session lasts; that need not fill the log.
    if core.view.state().members.get(&node).is_some_and(|member| member.disk != disk && member.session.is_some()) {
        return Err(Refusal::NodeInUse(node).into());
    }
    match core.control.propose_for_outcome(Command::Join { node, disk, profile, seen: Some(seen) }).await? {
        Outcome::Joined { incarnation } => Ok(JoinAnswer::Admitted { cluster_id: cluster.id, incarnation }),
        Outcome::Refused(refusal @ (Refusal::NodeInUse(_) | Refusal::Outdated)) => Err(refusal.into()),
        Outcome::Refused(refusal) => Ok(JoinAnswer::Refused(refusal.to_string())),
        _ => weirline_core::unexpected(),
    }
}
