//! Records of refused requests. They are limited in rate; those beyond it are counted, and the count is recorded.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};
use weirline_core::{Code, Core, Problem, Report};
use weirline_record::{BatchBuilder, Event};
use weirline_runtime::Signal;

use super::trail::{Heading, Stream, Trail};
use crate::context::{Caller, Origin};

/// What may wait on each core. A record beyond it is counted instead.
const QUEUE_BYTES: usize = 2 << 20;
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// Denials are gathered for this long, since each write takes a whole block.
const GATHER: Duration = Duration::from_millis(250);

/// The denials of one kind.
#[derive(Default)]
struct Tally {
    total: Cell<u64>,
    /// A second, and the denials in it.
    recent: Cell<(u64, u64)>,
    unrecorded: Cell<u64>,
}

impl Tally {
    /// Counts a denial, and says whether it is within the rate.
    fn count(&self, second: u64, limit: u64) -> bool {
        self.total.update(|total| total + 1);
        self.recent.update(|(then, count)| (second, if then == second { count + 1 } else { 1 }));
        self.recent.get().1 <= limit
    }
}

/// One core's denials, and the records of them that are on their way.
pub(super) struct Denials {
    core: Rc<Core>,
    /// `None` on a node that does not audit, and only counts.
    recorded_per_s: Option<u64>,
    unauthenticated: Tally,
    forbidden: Tally,
    dropped: Cell<u64>,
    queue: RefCell<VecDeque<Event>>,
    bytes: Cell<usize>,
    changed: Signal,
}

impl Denials {
    pub fn new(core: &Rc<Core>, recorded_per_s: Option<u64>) -> Denials {
        Denials {
            core: core.clone(),
            recorded_per_s,
            unauthenticated: Tally::default(),
            forbidden: Tally::default(),
            dropped: Cell::new(0),
            queue: RefCell::default(),
            bytes: Cell::new(0),
            changed: Signal::default(),
        }
    }

    pub fn add(&self, caller: Option<&Caller>, origin: Origin, problem: &Problem) {
        let tally = if problem.code == Code::Forbidden { &self.forbidden } else { &self.unauthenticated };
        if tally.count(self.core.runtime.now().as_secs(), self.recorded_per_s.unwrap_or(0)) {
            let data = json!({
                "code": problem.code.name(),
                "detail": problem.detail,
                "tenant": caller.map(|caller| &caller.tenant_name),
                "principal": caller.map(|caller| caller.principal.to_string()),
                "address": origin.address,
                "operation": origin.operation,
            });
            self.enqueue("denied", &data);
        } else if self.recorded_per_s.is_some() {
            tally.unrecorded.update(|count| count + 1);
            self.changed.notify();
        }
    }

    pub fn report(&self, out: &mut Report) {
        let family = out.counter("denials", "Requests refused for their credential or their grants");
        family.with(&[("reason", "unauthenticated")], self.unauthenticated.total.get());
        family.with(&[("reason", "forbidden")], self.forbidden.total.get());
        out.counter("audit_dropped", "Denials that did not fit in the audit trail's queue").add(self.dropped.get());
    }

    pub async fn write(self: Rc<Self>, trail: Rc<Trail>) {
        let tallies = [(Code::Unauthenticated, &self.unauthenticated), (Code::Forbidden, &self.forbidden)];
        let owes_count = || tallies.iter().any(|(_, tally)| tally.unrecorded.get() > 0);
        loop {
            self.changed.until(|| !self.queue.borrow().is_empty() || owes_count()).await;
            self.core.runtime.sleep(GATHER).await;
            for (code, count) in tallies.map(|(code, tally)| (code, tally.unrecorded.take())) {
                if count > 0 {
                    self.enqueue("denials.skipped", &json!({"code": code.name(), "count": count}));
                }
            }
            let (count, bytes) = (self.queue.borrow().len(), self.bytes.get());
            let mut batch = BatchBuilder::with_capacity(bytes);
            self.queue.borrow().iter().for_each(|event| batch.push(event.view()));
            if trail.append(Stream::Denials, batch).await.is_ok() {
                self.queue.borrow_mut().drain(..count);
                self.bytes.update(|queued| queued - bytes);
            } else {
                self.core.runtime.sleep(RETRY_DELAY).await;
            }
        }
    }

    fn enqueue(&self, action: &str, data: &Value) {
        let runtime = &self.core.runtime;
        let id = &format!("{:016x}{:016x}", runtime.random(), runtime.random());
        let (node, time_ms) = (self.core.address.node, runtime.wall_ms());
        match (Heading { id, node, time_ms, action, subject: None, traceparent: None }).with_data(data) {
            Ok(event) if self.bytes.get() + event.bytes().len() <= QUEUE_BYTES => {
                self.bytes.update(|bytes| bytes + event.bytes().len());
                self.queue.borrow_mut().push_back(event);
                self.changed.notify();
            }
            _ => self.dropped.update(|dropped| dropped + 1),
        }
    }
}
