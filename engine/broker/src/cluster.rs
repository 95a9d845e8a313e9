//! What a caller may see of the cluster, and what an operator asks of its members.

use std::rc::Rc;

use weirline_access::{Access, Action, Context, Rule};
use weirline_cluster::{Cluster, ClusterHealth, ClusterStatus};
use weirline_control::{Command, Standing, Topic};
use weirline_core::{Core, Problem};
use weirline_record::NodeId;

/// The cluster, as far as a caller may see and change it.
pub struct ClusterAdmin {
    core: Rc<Core>,
    access: Rc<Access>,
    cluster: Rc<Cluster>,
}

impl ClusterAdmin {
    pub(crate) fn new(core: &Rc<Core>, access: &Rc<Access>, cluster: &Rc<Cluster>) -> ClusterAdmin {
        ClusterAdmin { core: core.clone(), access: access.clone(), cluster: cluster.clone() }
    }

    /// Asks the other nodes, and so takes a second or two if one is silent. It answers in a metadata outage too.
    pub async fn status(&self, context: &Context) -> Result<ClusterStatus, Problem> {
        self.access.permit(context, Rule::Admitted)?;
        self.core.presence.serving().await?;
        self.status_for(context).await
    }

    /// Asks every node, and so takes a few seconds if one is silent. It answers in a metadata outage too.
    pub async fn health(&self, context: &Context) -> Result<ClusterHealth, Problem> {
        self.access.permit(context, Rule::Operator)?;
        self.core.presence.serving().await?;
        Ok(self.cluster.health(|tenant| self.access.quotas.spent_storage_quota(tenant)).await)
    }

    /// Starts to move a node's leadership away, and each of its replicas that another node can take.
    pub async fn drain(&self, context: &Context, node: NodeId) -> Result<ClusterStatus, Problem> {
        self.set_standing(context, node, Standing::Draining).await
    }

    /// Ends a drain or a removal, so that the node is given work again.
    pub async fn resume(&self, context: &Context, node: NodeId) -> Result<ClusterStatus, Problem> {
        self.set_standing(context, node, Standing::Active).await
    }

    /// Starts to move everything off a node, up or down. It leaves the list once it holds nothing.
    pub async fn remove(&self, context: &Context, node: NodeId) -> Result<ClusterStatus, Problem> {
        self.set_standing(context, node, Standing::Removing).await
    }

    async fn set_standing(
        &self,
        context: &Context,
        node: NodeId,
        standing: Standing,
    ) -> Result<ClusterStatus, Problem> {
        self.access.permit(context, Rule::Operator)?;
        self.core.presence.serving().await?;
        let details = serde_json::json!({"standing": format!("{standing:?}").to_lowercase()});
        let record = self.access.audit.record_of(context, "node.updated", &node.to_string(), details);
        self.core.control.propose(Command::SetStanding { node, standing }.audited(record)).await?;
        self.status_for(context).await
    }

    /// The counts cover the topics that the caller may see.
    async fn status_for(&self, context: &Context) -> Result<ClusterStatus, Problem> {
        let is_seen = |topic: &Topic| {
            context.is_monitor() || (topic.tenant == context.tenant() && context.may(Action::Describe, &topic.name))
        };
        self.cluster.status(is_seen, |tenant| self.access.quotas.spent_storage_quota(tenant)).await
    }
}
