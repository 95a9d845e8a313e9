//! The HTTP adapter. It translates requests into calls on the engine and its services, and keeps no state of its own.
//!
//! `server`, `connection` and `http2` own the sockets and their limits. `application` routes and admits a request by
//! the table in `routes`, and a handler under `resources` answers it. `outbound` is the client that carries webhooks.

#![forbid(unsafe_code)]

mod answer;
mod application;
mod call;
mod client;
mod connection;
mod editing;
mod encoding;
mod fault;
mod http2;
mod json;
mod mount;
pub mod openapi;
mod origin;
mod outbound;
mod resources;
mod route;
mod routes;
mod server;
mod settings;
mod socket;
mod tally;
mod unsent;
mod upload;

use std::rc::Rc;
use std::sync::Arc;

use weirline_broker::Broker;
use weirline_io::{Shutdown, TcpListener};
use weirline_services::Services;

pub use mount::{Mount, Mounted};
pub use outbound::{Authorities, WebhookClient, list_source};
pub use route::{Access, Content, Effect, Route};
pub use routes::ROUTES;
pub use settings::Settings;

/// Serves the API on this core. Once `shutdown` is triggered it accepts no more, ends waiting pulls and streams, and
/// returns when the requests in flight are answered. The engine must run until then.
pub async fn serve(
    broker: Broker,
    services: Services,
    listener: TcpListener,
    tls: Option<Arc<rustls::ServerConfig>>,
    shutdown: Shutdown,
    settings: Settings,
    mount: Mount,
) {
    let unsent = unsent::Unsent::reported_by(&broker, &settings);
    let tally = tally::Tally::reported_by(&broker);
    let extra_requests = http2::ExtraRequests::default();
    let application =
        application::Application { broker, services, settings, tls, shutdown, tally, mount, unsent, extra_requests };
    server::run(Rc::new(application), listener).await;
}
