//! What the node tells about itself beyond the engine's metrics: stalls of its cores, and spans for a collector.

mod exporter;
mod otlp;

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use weirline_broker::{Broker, Histogram};
use weirline_io::{sleep, spawn};
use weirline_record::CoreId;

pub(crate) use self::exporter::Exporter;
use crate::logging;

const PROBE_EVERY: Duration = Duration::from_millis(50);
/// A probe that is this late counts as a stall.
const STALL: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Delays {
    all: Histogram,
    stalls: Cell<u64>,
}

/// Call it once on each core.
pub(crate) fn start(broker: &Broker, core: CoreId, exporter: Option<&Exporter>) {
    let delays = Rc::new(Delays::default());
    spawn(probe(delays.clone()));
    broker.metrics().add(move |out| {
        out.histogram("executor_delay_seconds", "How late a core runs a task that is due", &delays.all);
        out.counter("executor_stalls", "Times that a core ran a task over 100 ms late").add(delays.stalls.get());
    });
    if let Some(exporter) = exporter {
        exporter.attach(broker);
    }
    if core == CoreId(0) {
        broker.metrics().add(|out| {
            out.counter("dropped_log_lines", "Log lines lost because stderr was read too slowly")
                .add(logging::dropped());
            exporter::report(out);
        });
    }
}

/// It waits in the data queue, so it is as late as a request would be.
async fn probe(delays: Rc<Delays>) {
    loop {
        let due = Instant::now() + PROBE_EVERY;
        sleep(PROBE_EVERY).await;
        let late = due.elapsed();
        delays.all.observe(late);
        delays.stalls.update(|stalls| stalls + u64::from(late > STALL));
    }
}
