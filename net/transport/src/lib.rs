//! QUIC endpoints over quinn-proto, for a node's cores and for the SDK.
//!
//! One task drives a socket and all of its connections. Against quinn's own layer, that opens packets where the kernel
//! put them, fills the largest send that the kernel takes, and decides whose turn it is.

mod congestion;
mod connection;
mod driver;
mod endpoint;
mod kernel;
mod link;
mod mtu;
mod slots;
mod socket;
mod streams;
mod table;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use connection::Connection;
pub use driver::{Driver, Host};
pub use endpoint::{Admission, Endpoint};
pub use mtu::Mtu;
pub use quinn_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};
pub use quinn_proto::{
    ClientConfig, ConnectionError, ConnectionStats, EndpointConfig, HashedConnectionIdGenerator, ServerConfig,
    TransportConfig, VarInt,
};
pub use streams::{RecvStream, SendStream, StreamError};

/// Handles lock as they are dropped, which a panic also does.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
