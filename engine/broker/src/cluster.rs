//! What a caller may see of the cluster, and what an operator asks of its members.

use weirline_cluster::{ClusterHealth, ClusterStatus};
use weirline_control::{Command, Standing, Topic};
use weirline_record::NodeId;

use crate::{Action, Context, Engine, Problem, Rule};

impl Engine {
    /// Asks the other nodes, and so takes a second or two if one is silent. It answers in a metadata outage too.
    pub async fn cluster(&self, context: &Context) -> Result<ClusterStatus, Problem> {
        self.shard.access.permit(context, Rule::Admitted)?;
        self.shard.core.presence.serving().await?;
        self.status_for(context).await
    }

    /// Asks every node, and so takes a few seconds if one is silent. It answers in a metadata outage too.
    pub async fn cluster_health(&self, context: &Context) -> Result<ClusterHealth, Problem> {
        self.shard.access.permit(context, Rule::Operator)?;
        self.shard.core.presence.serving().await?;
        Ok(self.shard.cluster.health(|tenant| self.shard.access.quotas.spent_storage_quota(tenant)).await)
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
        self.shard.access.permit(context, Rule::Operator)?;
        self.shard.core.presence.serving().await?;
        let details = serde_json::json!({"standing": format!("{standing:?}").to_lowercase()});
        let record = self.shard.access.audit.record_of(context, "node.updated", &node.to_string(), details);
        self.shard.core.control.propose(Command::SetStanding { node, standing }.audited(record)).await?;
        self.status_for(context).await
    }

    /// The counts cover the topics that the caller may see.
    async fn status_for(&self, context: &Context) -> Result<ClusterStatus, Problem> {
        let is_seen = |topic: &Topic| {
            context.is_monitor() || (topic.tenant == context.tenant() && context.may(Action::Describe, &topic.name))
        };
        self.shard.cluster.status(is_seen, |tenant| self.shard.access.quotas.spent_storage_quota(tenant)).await
    }
}
