//! Asking the leaders about all that one tenant has. The number of requests follows the cores, and hardly the topics.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join;
use weirline_broker::Broker;
use weirline_broker::delivery::Backlog;
use weirline_broker::service::{GroupId, LogState};
use weirline_groups::{GroupView, Lags};
use weirline_record::{SubscriptionId, TenantId};

/// For the partitions' leaders, and again for the cursor groups'.
const PATIENCE: Duration = Duration::from_secs(2);

/// What a silent node would have told is missing.
pub(crate) struct Figures {
    pub logs: BTreeMap<GroupId, LogState>,
    pub backlogs: BTreeMap<SubscriptionId, Backlog>,
    /// Kafka's groups, by topic.
    pub groups: BTreeMap<String, Vec<GroupView>>,
    pub has_all_groups: bool,
    pub is_over_quota: bool,
}

impl Figures {
    pub async fn gather(broker: &Broker, lags: &Lags, tenant: TenantId) -> Figures {
        let logs = broker.logs().inventory(tenant, PATIENCE).await;
        let kept = |log: GroupId| logs.get(&log).map(|state| state.start_offset..state.end_offset);
        // Dead letters can be counted without a partition's leader.
        let asked = |log: GroupId| (log, kept(log).map_or(0..0, |kept| kept.start.0..kept.end.0));
        let partitions =
            broker.control().state().topics.of_tenant(tenant).flat_map(|it| it.groups()).map(asked).collect();
        let (backlogs, (views, has_all_groups)) =
            join(broker.fates().backlogs(partitions, PATIENCE), lags.of_tenant(tenant, PATIENCE)).await;

        let mut groups = BTreeMap::<String, Vec<GroupView>>::new();
        for mut view in views {
            let topic = broker.control().state().topics.named(tenant, &view.topic).cloned();
            view.measure(|partition| kept(topic.as_ref()?.group(partition)));
            groups.entry(view.topic.clone()).or_default().push(view);
        }
        let is_over_quota = broker.access().quotas.spent_storage_quota(tenant).is_some();
        Figures { logs, backlogs, groups, has_all_groups, is_over_quota }
    }
}
