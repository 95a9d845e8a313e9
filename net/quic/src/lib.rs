//! The QUIC adapter: it turns the frames of `weirline-wire` into calls on a core's engine, and the answers back.
//!
//! It holds no state beyond its connections, and every buffer of a connection has a bound.

#![forbid(unsafe_code)]

mod connection;
mod consume;
mod incoming;
mod link;
mod publish;
mod replies;
mod server;
mod settings;
mod share;
pub mod translate;

pub use link::dial_source;
pub use server::serve;
pub use settings::Settings;
pub use weirline_wire::ALPN;
