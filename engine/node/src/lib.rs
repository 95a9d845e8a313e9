//! Settings and wiring of a node: from a file and flags to an engine, two adapters and a peer transport on each core.

mod banner;
mod config;
mod cores;
mod links;
mod local_cluster;
mod logging;
mod network;
mod outline;
mod peer;
mod reload;
mod serve;
mod signals;
mod site;
mod sockets;
mod systemd;
mod telemetry;
mod tls;
pub mod units;
mod watched;

use std::io;
use std::path::PathBuf;

pub use config::{Flags, Listen};
pub use local_cluster::serve_local_cluster;
pub use logging::LogFormat;
pub use outline::Outline;
pub use serve::serve;
pub use signals::StopRequests;
pub use tls::issue::{CertificateOrder, issue_certificates};

/// Why a node did not start, or stopped by itself.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    /// Settings that cannot work. The text names them.
    #[error("{0}")]
    Settings(String),
    /// A file that the settings name, or that the node keeps, cannot be used.
    #[error("{what} {path:?}: {cause}")]
    File { what: &'static str, path: PathBuf, cause: String },
    #[error(transparent)]
    Preflight(#[from] weirline_io::PreflightError),
    #[error(transparent)]
    Broker(#[from] weirline_broker::StartError),
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    /// It stopped, but not by draining.
    #[error("{0}")]
    Abrupt(String),
}

impl NodeError {
    fn file(what: &'static str, path: &std::path::Path, cause: impl ToString) -> NodeError {
        NodeError::File { what, path: path.into(), cause: cause.to_string() }
    }

    fn system(action: &'static str) -> impl FnOnce(io::Error) -> NodeError {
        move |cause| NodeError::System { action, cause }
    }
}
