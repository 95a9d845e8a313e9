//! Counts one core's answers. The labels come from the route table and the statuses, never from a request.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use http::StatusCode;
use weirline_broker::Broker;

#[derive(Default)]
pub(crate) struct Tally(RefCell<BTreeMap<(StatusCode, &'static str), u64>>);

impl Tally {
    /// A tally that appears in the node's metrics.
    pub(crate) fn reported_by(broker: &Broker) -> Rc<Tally> {
        let tally = Rc::new(Tally::default());
        let reported = tally.clone();
        broker.metrics().add(move |out| {
            let family = out.counter("http_answers", "Answers to HTTP requests that matched a route");
            for ((status, operation), count) in reported.0.borrow().iter() {
                family.with(&[("operation", operation), ("status", status.as_str())], *count);
            }
        });
        tally
    }

    pub(crate) fn count(&self, operation: &'static str, status: StatusCode) {
        tracing::debug!(operation, status = status.as_u16(), "answered");
        *self.0.borrow_mut().entry((status, operation)).or_default() += 1;
    }
}
