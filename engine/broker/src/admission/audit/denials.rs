//! Records of refused requests. They are limited in rate; those beyond it are counted, and the count is recorded.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};
use weirline_record::{BatchBuilder, Event};
use weirline_runtime::Signal;

use super::{Heading, Stream, append};
use crate::admission::context::{Caller, Origin};
use crate::shard::Shard;
use crate::{Code, Problem};

/// What may wait on each core. A record beyond it is counted instead.
const QUEUE_BYTES: usize = 2 << 20;
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// Denials are gathered for this long, since each write takes a whole block.
const GATHER: Duration = Duration::from_millis(250);

/// The denials of one kind.
#[derive(Default)]
pub(crate) struct Tally {
    total: Cell<u64>,
    /// A second, and the denials in it.
    recent: Cell<(u64, u64)>,
    unrecorded: Cell<u64>,
}

impl Tally {
    pub(crate) fn total(&self) -> u64 {
        self.total.get()
    }

    /// Counts a denial, and says whether it is within the rate.
    fn count(&self, second: u64, limit: u64) -> bool {
        self.total.update(|total| total + 1);
        self.recent.update(|(then, count)| (second, if then == second { count + 1 } else { 1 }));
        self.recent.get().1 <= limit
    }
}

/// One core's denials, and the records of them that are on their way.
#[derive(Default)]
pub(crate) struct Denials {
    pub unauthenticated: Tally,
    pub forbidden: Tally,
    pub dropped: Cell<u64>,
    queue: RefCell<VecDeque<Event>>,
    bytes: Cell<usize>,
    changed: Signal,
}

pub(super) async fn write(shard: Rc<Shard>) {
    let denials = &shard.admission.denials;
    let tallies = [(Code::Unauthenticated, &denials.unauthenticated), (Code::Forbidden, &denials.forbidden)];
    let owes_count = || tallies.iter().any(|(_, tally)| tally.unrecorded.get() > 0);
    loop {
        denials.changed.until(|| !denials.queue.borrow().is_empty() || owes_count()).await;
        shard.runtime.sleep(GATHER).await;
        for (code, count) in tallies.map(|(code, tally)| (code, tally.unrecorded.take())) {
            if count > 0 {
                enqueue(&shard, "denials.skipped", &json!({"code": code.name(), "count": count}));
            }
        }
        let (count, bytes) = (denials.queue.borrow().len(), denials.bytes.get());
        let mut batch = BatchBuilder::with_capacity(bytes);
        denials.queue.borrow().iter().for_each(|event| batch.push(event.view()));
        if append(&shard, Stream::Denials, batch).await.is_ok() {
            denials.queue.borrow_mut().drain(..count);
            denials.bytes.update(|queued| queued - bytes);
        } else {
            shard.runtime.sleep(RETRY_DELAY).await;
        }
    }
}

fn enqueue(shard: &Shard, action: &str, data: &Value) {
    let (denials, runtime) = (&shard.admission.denials, &shard.runtime);
    let id = &format!("{:016x}{:016x}", runtime.random(), runtime.random());
    let (node, time_ms) = (shard.address.node, runtime.wall_ms());
    match (Heading { id, node, time_ms, action, subject: None, traceparent: None }).with_data(data) {
        Ok(event) if denials.bytes.get() + event.bytes().len() <= QUEUE_BYTES => {
            denials.bytes.update(|bytes| bytes + event.bytes().len());
            denials.queue.borrow_mut().push_back(event);
            denials.changed.notify();
        }
        _ => denials.dropped.update(|dropped| dropped + 1),
    }
}

impl Shard {
    /// Counts and records a denial, and gives it back.
    pub(in crate::admission) fn deny(&self, caller: Option<&Caller>, origin: Origin, problem: Problem) -> Problem {
        let denials = &self.admission.denials;
        let tally = if problem.code == Code::Forbidden { &denials.forbidden } else { &denials.unauthenticated };
        let within_rate = tally.count(self.runtime.now().as_secs(), self.settings.audit.denials_per_s);
        if self.audits() && within_rate {
            let data = json!({
                "code": problem.code.name(),
                "detail": problem.detail,
                "tenant": caller.map(|caller| &caller.tenant_name),
                "principal": caller.map(|caller| caller.principal.to_string()),
                "address": origin.address,
                "operation": origin.operation,
            });
            enqueue(self, "denied", &data);
        } else if self.audits() {
            tally.unrecorded.update(|count| count + 1);
            denials.changed.notify();
        }
        problem
    }
}
