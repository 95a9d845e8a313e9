//! Sockets on a core: TCP with optional TLS for hyper, and UDP for quinn.

mod bind;
mod quic;
mod stream;
mod tcp;
mod udp;

pub(crate) use bind::UDP_BUFFER_BYTES;
pub use bind::{bind_tcp, bind_udp, bind_udp_range};
pub use quic::QuicSettings;
pub use stream::{HyperTimer, Stream};
pub use tcp::{TcpListener, TcpStream, resolve};
pub use weirline_wire::crypto_provider;
