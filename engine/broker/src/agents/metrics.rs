//! The agents' metrics. Every node reports the figures of the cluster.

use weirline_core::{Report, tenant_name};

use super::manage::name_of;
use crate::shard::{FIRST_CORE, Shard};

pub(crate) fn report(shard: &Shard, out: &mut Report) {
    if shard.address.core != FIRST_CORE {
        return;
    }
    let state = shard.state();
    let agents = || state.agents.iter().filter_map(|(topic, agent)| Some((state.topics.get(topic)?, agent)));
    let family = out.gauge("agent_unfinished_tasks", "Tasks of an agent that are in no terminal state");
    for (topic, agent) in agents() {
        let tenant = tenant_name(&state, topic.tenant);
        family.with(&[("tenant", &tenant), ("agent", name_of(topic))], agent.unfinished() as u64);
    }
    let family = out.gauge("agent_worker_nodes", "Nodes at which a worker of an agent is attached or pulling");
    for (topic, _) in agents() {
        let tenant = tenant_name(&state, topic.tenant);
        family.with(&[("tenant", &tenant), ("agent", name_of(topic))], shard.worker_nodes(topic).len() as u64);
    }
}
