//! The state of all of a tenant's partitions, for one request a core however many they are.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weirline_core::{Core, Request};
use weirline_record::{Address, CoreId, NodeId, TenantId};
use weirline_replica::GroupId;

use crate::serve::describe;
use crate::{LogState, Replicas};

/// Other tasks get a turn after so many partitions.
const AT_A_TIME: usize = 512;

/// To any core: which of this tenant's partitions does it lead, and in which terms?
#[derive(Clone, Serialize, Deserialize)]
struct DescribeLed(TenantId);

impl Request for DescribeLed {
    const NAME: &'static str = "partition.describe_led";
    type Response = Vec<(GroupId, u64, LogState)>;
}

pub(crate) fn register(core: &Core, replicas: &Rc<Replicas>) {
    core.peers
        .handle(replicas, |replicas, DescribeLed(tenant)| async move { Ok(describe_led(&replicas, tenant).await) });
}

async fn describe_led(replicas: &Replicas, tenant: TenantId) -> Vec<(GroupId, u64, LogState)> {
    let is_wanted =
        |group: GroupId| replicas.core.view.state().topics.get(group.topic).is_some_and(|it| it.tenant == tenant);
    let mut led = Vec::new();
    for some in replicas.all_open().chunks(AT_A_TIME) {
        for replica in some.iter().filter(|replica| replica.group.is_ready_leader() && is_wanted(replica.id)) {
            led.extend(describe(replicas, replica.id).ok().map(|state| (replica.id, replica.group.term(), state)));
        }
        replicas.core.runtime.yield_now().await;
    }
    led
}

/// A partition whose leader, or whose majority, does not answer within `patience` is left out.
pub async fn inventory(core: &Core, tenant: TenantId, patience: Duration) -> BTreeMap<GroupId, LogState> {
    let mut cores = Vec::new();
    // A node that is cut off cannot tell which of the others are down.
    let is_cut_off = core.presence.session().is_none();
    for member in core.view.state().members.values().filter(|member| is_cut_off || member.session.is_some()) {
        cores.extend((0..member.profile.cores).map(|at| Address { node: member.id, core: CoreId(at) }));
    }
    let answers = join_all(cores.iter().map(|&to| core.peers.call_within(to, DescribeLed(tenant), patience))).await;
    let answered: BTreeSet<NodeId> =
        cores.iter().zip(&answers).filter(|(_, answer)| answer.is_ok()).map(|(at, _)| at.node).collect();
    let mut led: Vec<_> = answers.into_iter().flatten().flatten().collect();
    // A leader takes a second to notice that its majority has gone.
    let state = core.view.state();
    led.retain(|&(group, ..)| {
        state.topics.partition(group).is_some_and(|partition| {
            let voters = || partition.holders().filter(|replica| replica.filled);
            voters().filter(|replica| answered.contains(&replica.id.node)).count() * 2 > voters().count()
        })
    });
    // Of two that take themselves for the leader, the later counts.
    led.sort_by_key(|&(_, term, _)| term);
    let mut states = BTreeMap::new();
    states.extend(led.into_iter().map(|(group, _, state)| (group, state)));
    states
}
