//! One core's accept loop, and its drain.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use weirline_broker::Broker;
use weirline_io::{Shutdown, sleep, spawn, timeout, yield_if_needed};
use weirline_services::links::Links;
use weirline_transport::{Admission, Endpoint};
use weirline_wire::{Code, Failure};

use crate::share::Pool;
use crate::{Settings, connection};

/// Long enough for the packets that close the last connections to leave.
const GOODBYE: Duration = Duration::from_millis(100);

/// What a core's connections share.
pub(crate) struct Server {
    pub broker: Broker,
    pub links: Links,
    pub settings: Settings,
    pub shutdown: Shutdown,
    pub handshakes: Count,
    pub connections: Count,
    pub receive_memory: Pool,
    pub send_memory: Pool,
}

#[derive(Clone, Default)]
pub(crate) struct Count(Rc<Cell<usize>>);

/// One of a [`Count`], until it is dropped.
pub(crate) struct Counted(Rc<Cell<usize>>);

impl Count {
    pub fn get(&self) -> usize {
        self.0.get()
    }

    pub fn enter(&self) -> Counted {
        self.0.update(|count| count + 1);
        Counted(self.0.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

pub(crate) fn shutting_down() -> Failure {
    Failure::new(Code::ShuttingDown, "the node is shutting down")
}

/// Serves clients until `shutdown`, then answers what is in flight, within `settings.drain_ms`, and returns.
///
/// The endpoint must have been made with [`Settings::server_config`].
pub async fn serve(broker: Broker, links: Links, endpoint: Endpoint, shutdown: Shutdown, settings: Settings) {
    let connections = Count::default();
    let server = Rc::new(Server {
        broker,
        links,
        settings,
        shutdown,
        handshakes: Count::default(),
        receive_memory: Pool::new(settings.receive_memory_bytes, connections.clone()),
        send_memory: Pool::new(settings.send_memory_bytes, connections.clone()),
        connections,
    });
    while let Some(accepted) = server.shutdown.until(endpoint.accept(|| admit(&server))).await {
        if let Some(connection) = accepted {
            spawn(connection::run(server.clone(), connection, server.handshakes.enter()));
        }
        yield_if_needed().await;
    }
    endpoint.stop_listening();
    let drained = async {
        while server.connections.get() > 0 {
            sleep(Duration::from_millis(5)).await;
        }
    };
    if timeout(Duration::from_millis(settings.drain_ms), drained).await.is_none() {
        tracing::warn!(connections = server.connections.get(), "closing QUIC connections that did not drain in time");
    }
    let why = shutting_down();
    timeout(GOODBYE, endpoint.close(why.code.number().into(), why.detail.as_bytes())).await;
}

fn admit(server: &Server) -> Admission {
    match (server.handshakes.get(), server.settings.handshakes) {
        (open, limit) if open >= limit => Admission::Refuse,
        // Forged addresses must not be able to take the remaining places.
        (open, limit) if open > limit / 4 => Admission::Validate,
        _ => Admission::Accept,
    }
}
