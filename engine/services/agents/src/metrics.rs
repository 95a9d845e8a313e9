//! The agents' metrics. Every node reports the figures of the cluster.

use weirline_broker::Report;
use weirline_broker::service::tenant_name;
use weirline_control::agents::name_of;

use super::store::Store;

pub(crate) fn report(store: &Store, out: &mut Report) {
    if !store.broker.control().is_first_core() {
        return;
    }
    let state = store.state();
    let agents = || state.agents.iter().filter_map(|(topic, agent)| Some((state.topics.get(topic)?, agent)));
    let family = out.gauge("agent_unfinished_tasks", "Tasks of an agent that are in no terminal state");
    for (topic, agent) in agents() {
        let tenant = tenant_name(&state, topic.tenant);
        family.with(&[("tenant", &tenant), ("agent", name_of(topic))], agent.unfinished() as u64);
    }
    let family = out.gauge("agent_worker_nodes", "Nodes at which a worker of an agent is attached or pulling");
    for (topic, _) in agents() {
        let tenant = tenant_name(&state, topic.tenant);
        family.with(&[("tenant", &tenant), ("agent", name_of(topic))], store.worker_nodes(topic).len() as u64);
    }
}
