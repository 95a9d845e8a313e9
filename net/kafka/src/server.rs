//! One core's accept loop, what its connections share, and the drain at shutdown.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weirline_broker::{Broker, Budget, Report};
use weirline_io::{Shutdown, Strangers, TcpListener, spawn, timeout};
use weirline_services::Services;

use crate::records::Transcoder;
use crate::{Settings, connection};

/// A client that is refused tries again at once, so at most one refusal is a warning in this time.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Server {
    pub broker: Broker,
    pub services: Services,
    pub settings: Settings,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub shutdown: Shutdown,
    pub request_memory: Budget,
    pub fetch_memory: Budget,
    /// For stored batches, while a fetch reads them and copies their records.
    pub read_memory: Budget,
    pub transcoder: RefCell<Transcoder>,
    pub skipped_events: Cell<u64>,
    connections: Cell<usize>,
    requests: RefCell<BTreeMap<&'static str, u64>>,
    last_warning: Cell<Option<Instant>>,
}

impl Server {
    pub fn count_request(&self, api: &'static str) {
        *self.requests.borrow_mut().entry(api).or_default() += 1;
    }

    /// Logs what a client cannot be told, or may not show to its user.
    pub fn warn(&self, message: fmt::Arguments<'_>) {
        if self.last_warning.get().is_some_and(|last| last.elapsed() < WARNING_INTERVAL) {
            return tracing::debug!("{message}");
        }
        self.last_warning.set(Some(Instant::now()));
        tracing::warn!("{message}");
    }

    fn report(&self, out: &mut Report) {
        out.gauge("kafka_connections", "Open Kafka connections").add(self.connections.get() as u64);
        let memory =
            out.gauge("kafka_memory_bytes", "Memory held by Kafka requests other than produce, and by answers");
        memory.with(&[("use", "requests")], self.request_memory.used_bytes() as u64);
        memory.with(&[("use", "answers")], self.fetch_memory.used_bytes() as u64);
        out.counter("kafka_skipped_events", "Events that a Kafka fetch passed over because they cannot be read")
            .add(self.skipped_events.get());
        let requests = out.counter("kafka_requests", "Kafka requests");
        self.requests.borrow().iter().for_each(|(api, count)| requests.with(&[("api", api)], *count));
    }
}

/// Serves Kafka clients on this core. Once `shutdown` is triggered it accepts no more, ends waiting fetches, and returns
/// when the requests in flight are answered. The engine must run until then.
pub async fn serve(
    broker: Broker,
    services: Services,
    listener: TcpListener,
    tls: Option<Arc<rustls::ServerConfig>>,
    shutdown: Shutdown,
    settings: Settings,
) {
    let server = Rc::new(Server {
        request_memory: Budget::new(settings.request_memory_bytes),
        fetch_memory: Budget::new(settings.fetch_memory_bytes),
        read_memory: Budget::new(settings.fetch_memory_bytes.div_ceil(4)),
        broker,
        services,
        settings,
        tls,
        shutdown,
        transcoder: RefCell::default(),
        skipped_events: Cell::default(),
        connections: Cell::default(),
        requests: RefCell::default(),
        last_warning: Cell::default(),
    });
    let reported = Rc::downgrade(&server);
    server.broker.metrics().add(move |out| reported.upgrade().into_iter().for_each(|server| server.report(out)));

    let (strangers, drained, abandoned) = (Strangers::default(), Shutdown::new(), Shutdown::new());
    while let Some((tcp, address)) = server.shutdown.until(listener.accept()).await {
        let limit = server.settings.connections;
        if server.connections.get() >= limit && !strangers.evict_oldest() {
            server.warn(format_args!("refusing the Kafka client {address}: this core has {limit} (kafka.connections)"));
            continue;
        }
        server.connections.update(|count| count + 1);
        let evicted = Shutdown::new();
        let stranger = server.broker.access().authenticates().then(|| strangers.enter(evicted.clone()));
        let (server, drained, abandoned) = (server.clone(), drained.clone(), abandoned.clone());
        spawn(async move {
            abandoned.until(evicted.until(Box::pin(connection::serve(&server, tcp, address, stranger)))).await;
            server.connections.update(|count| count - 1);
            if server.shutdown.is_triggered() && server.connections.get() == 0 {
                drained.trigger();
            }
        });
    }
    drop(listener);
    let limit = Duration::from_millis(server.settings.drain_ms);
    if server.connections.get() > 0 && timeout(limit, drained.wait()).await.is_none() {
        tracing::warn!(
            connections = server.connections.get(),
            "closing Kafka connections that outlasted kafka.drain_ms"
        );
        abandoned.trigger();
        drained.wait().await;
    }
}
