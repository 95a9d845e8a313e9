//! Carries a flow on: what a handler publishes names the event that it handles as its cause.

use weirline_record::{Event, EventBuilder, EventRef, Limits, Value};

use crate::{Delivery, Error, convert};

tokio::task_local! {
    static HANDLED: Delivery;
}

pub(super) fn within<F: Future>(delivery: Delivery, handler: F) -> impl Future<Output = F::Output> {
    HANDLED.scope(delivery, handler)
}

/// Encodes an event, in the flow of the delivery that this task handles, if there is one.
pub(crate) fn encode(event: &cloudevents::Event, limits: &Limits) -> Result<Event, Error> {
    let event = convert::to_raw(event, limits)?;
    HANDLED.try_with(|cause| caused_by(cause.raw(), event.view(), limits)).unwrap_or(Ok(event))
}

/// `event` with the `correlationid`, `causationid`, `traceparent` and `tracestate` that follow from `cause`, unless it
/// has its own. A cause without a `correlationid` starts a flow under its `id`.
pub fn caused_by(cause: EventRef<'_>, event: EventRef<'_>, limits: &Limits) -> Result<Event, Error> {
    let is_passed_on = (event.source(), event.id()) == (cause.source(), cause.id());
    let is_traced = event.attribute("traceparent").is_some();
    let inherited = [
        ("correlationid", cause.attribute("correlationid").or(Some(Value::String(cause.id())))),
        ("causationid", (!is_passed_on).then_some(Value::String(cause.id()))),
        ("traceparent", cause.attribute("traceparent")),
        ("tracestate", cause.attribute("tracestate").filter(|_| !is_traced)),
    ];
    let mut builder = EventBuilder::from(event);
    for (name, value) in inherited {
        if let (None, Some(value)) = (event.attribute(name), value) {
            builder = builder.attribute(name, value);
        }
    }
    builder.build(limits).map_err(|error| Error::InvalidEvent(error.to_string()))
}
