//! The real disk, clock and sockets, on glommio.
//!
//! This is the only crate that names glommio, io-uring or memmap2. A *core* is a thread started by [`spawn_core`] or
//! [`block_on`]; whatever waits or spawns here works only on one, and stays on the one that made it.

mod blocking;
mod cpus;
mod disk;
mod executor;
mod mailbox;
mod net;
mod preflight;
pub mod probe;
mod readiness;
mod shutdown;
mod store;
mod timer;
mod watchdog;

pub use blocking::off_core;
pub use cpus::{allowed_cpus, pin_thread, usable_cpu_count};
pub use disk::RealDisk;
pub use executor::{EXECUTOR_LOG_FILTER, block_on, runtime, spawn, spawn_core, spawn_in, yield_if_needed};
pub use mailbox::{Inbox, Mailbox, mailbox};
pub use net::{
    HyperTimer, QuicSettings, Stranger, Strangers, Stream, TcpListener, TcpStream, TlsReader, TlsWriter, accept_tls,
    bind_tcp, bind_tcp_range, bind_udp, bind_udp_range, connect_tls, crypto_provider, resolve,
};
pub use preflight::{DirectoryLock, PreflightError, check_process};
pub use shutdown::Shutdown;
pub use store::RealStore;
pub use timer::{Sleep, sleep, timeout};
pub use weirline_runtime::Queue;
pub use weirline_store::{ALIGNED_ENTRY_BYTES, Buffer};
