//! What the data path tells metrics and spans. Unless spans are on, the cost is for each batch and not for each event.

use std::rc::Weak;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_core::tenant_name;
use weirline_partition::Commit;
use weirline_record::{SubscriptionId, TopicId};
use weirline_replica::GroupId;

use crate::delivery::{Observer, Run};
use crate::shard::Shard;
use crate::spans::{Occasion, Step};

/// The table `[observability]`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Observability {
    /// Whether publishes and deliveries are timed, and counted by topic.
    pub detailed_metrics: bool,
    /// Whether this node indexes events by `correlationid`. Without it, the partitions that it leads cannot be traced.
    pub trace_index: bool,
    /// Each core's memory for index entries that are not yet in a file.
    pub trace_memory_bytes: usize,
    /// The entries that a partition gathers before it writes them to a file.
    pub trace_file_entries: usize,
}

impl Default for Observability {
    fn default() -> Observability {
        Observability {
            detailed_metrics: true,
            trace_index: true,
            trace_memory_bytes: 64 << 20,
            trace_file_entries: 1 << 17,
        }
    }
}

pub(crate) struct Deliveries(pub(crate) Weak<Shard>);

impl Observer for Deliveries {
    fn delivered(&self, topic: TopicId, subscription: SubscriptionId, runs: &[Run]) {
        if let Some(shard) = self.0.upgrade() {
            shard.observe_deliveries(topic, subscription, runs);
        }
    }
}

impl Shard {
    pub(crate) fn observe_commit(&self, Commit { group, batch, offset, duration, failure }: Commit<'_>) {
        let step = Step::Store { failure: failure.map(|problem| problem.code.name()) };
        self.spans.emit(batch.iter(), offset, || self.occasion(group, step.clone(), duration));
    }

    pub(crate) fn observe_deliveries(&self, topic: TopicId, subscription: SubscriptionId, runs: &[Run]) {
        let detailed = self.settings.observability.detailed_metrics;
        if runs.is_empty() || !(detailed || self.spans.are_wanted()) {
            return;
        }
        let now_ms = self.runtime.wall_ms();
        for Run { range, events, stored_ms } in runs {
            let waited = stored_ms.map(|stored_ms| Duration::from_millis(now_ms.saturating_sub(stored_ms)));
            if let Some(waited) = waited.filter(|_| detailed && range.attempt == 1) {
                self.counters.delivery_latency.observe_times(waited, range.count.into());
            }
            self.spans.emit(events.iter(), range.offset, || {
                let subscription = self.state().delivery.subscription(subscription)?.name.clone();
                let group = GroupId { topic, partition: range.cursor.partition };
                self.occasion(group, Step::Deliver { subscription, attempt: range.attempt }, waited.unwrap_or_default())
            });
        }
    }

    /// `None` for an internal topic, whose events are copies.
    fn occasion(&self, group: GroupId, step: Step, duration: Duration) -> Option<Occasion> {
        let state = self.state();
        let topic = state.topics.get(group.topic).filter(|topic| topic.tenant != weirline_control::SYSTEM_TENANT)?;
        let (tenant, end_ms) = (tenant_name(&state, topic.tenant), self.runtime.wall_ms());
        Some(Occasion { step, tenant, topic: topic.name.clone(), partition: group.partition, end_ms, duration })
    }
}
