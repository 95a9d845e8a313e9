//! Sockets on a core: TCP with optional TLS for hyper, TLS between nodes, and UDP for QUIC.

mod bind;
mod quic;
mod read_ahead;
mod strangers;
mod stream;
mod tcp;
mod tls;

pub(crate) use bind::UDP_BUFFER_BYTES;
pub use bind::{bind_tcp, bind_tcp_range, bind_udp, bind_udp_range};
pub use quic::QuicSettings;
pub use strangers::{Stranger, Strangers};
pub use stream::{HyperTimer, Stream};
pub use tcp::{TcpListener, TcpStream, resolve};
pub use tls::{TlsReader, TlsWriter, accept_tls, connect_tls};
pub use weirline_wire::crypto_provider;
