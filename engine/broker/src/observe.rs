//! What the data path tells metrics and spans. Unless spans are on, the cost is for each batch and not for each event.

use std::rc::Rc;
use std::time::Duration;

use weirline_core::{Core, Histogram, tenant_name};
use weirline_delivery::Run;
use weirline_partition::{Appender, Commit};
use weirline_record::{Block, SubscriptionId};
use weirline_replica::GroupId;

use crate::spans::{Occasion, Span, Spans, Step};

pub(crate) struct Observer {
    core: Rc<Core>,
    is_detailed: bool,
    spans: Spans,
    pub delivery_latency: Histogram,
}

impl Observer {
    pub fn new(core: &Rc<Core>, is_detailed: bool) -> Rc<Observer> {
        Rc::new(Observer {
            core: core.clone(),
            is_detailed,
            spans: Spans::default(),
            delivery_latency: Histogram::default(),
        })
    }

    pub fn export_spans(self: &Rc<Self>, appender: &Appender, ratio: f64, sink: impl Fn(Span) + 'static) {
        self.spans.export(ratio, sink);
        let observer = self.clone();
        appender.observe_commits(move |commit| observer.committed(commit));
    }

    fn committed(&self, Commit { group, batch, offset, duration, failure }: Commit<'_>) {
        let step = Step::Store { failure: failure.map(|problem| problem.code.name()) };
        self.spans.emit(batch.iter(), offset, || self.occasion(group, step.clone(), duration));
    }

    /// `None` for an internal topic, whose events are copies.
    fn occasion(&self, group: GroupId, step: Step, duration: Duration) -> Option<Occasion> {
        let state = self.core.view.state();
        let topic = state.topics.get(group.topic).filter(|topic| topic.tenant != weirline_control::SYSTEM_TENANT)?;
        let (tenant, end_ms) = (tenant_name(&state, topic.tenant), self.core.runtime.wall_ms());
        Some(Occasion { step, tenant, topic: topic.name.clone(), partition: group.partition, end_ms, duration })
    }
}

impl weirline_delivery::Observer for Observer {
    fn delivered(&self, subscription: SubscriptionId, runs: &[Run<Block>]) {
        if runs.is_empty() || !(self.is_detailed || self.spans.are_wanted()) {
            return;
        }
        let now_ms = self.core.runtime.wall_ms();
        for Run { range, events, stored_ms } in runs {
            let waited = stored_ms.map(|stored_ms| Duration::from_millis(now_ms.saturating_sub(stored_ms)));
            if let Some(waited) = waited.filter(|_| self.is_detailed && range.attempt == 1) {
                self.delivery_latency.observe_times(waited, range.count.into());
            }
            self.spans.emit(events.iter(), range.offset, || {
                let state = self.core.view.state();
                let found = state.delivery.subscription(subscription)?;
                let (subscription, group) = (found.name.clone(), found.log(range.cursor.partition)?);
                self.occasion(group, Step::Deliver { subscription, attempt: range.attempt }, waited.unwrap_or_default())
            });
        }
    }
}
