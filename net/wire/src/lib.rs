//! The frames and error codes of Weirline's QUIC protocol, shared by the server and the SDK. No I/O.
//!
//! `docs/wire-protocol.md` is the specification. Kind and error numbers are never reused.

#![forbid(unsafe_code)]

mod client_frame;
#[cfg(feature = "crypto")]
mod crypto;
mod deliver;
mod failure;
mod fields;
mod header;
mod outbox;
#[cfg(feature = "crypto")]
mod pin;
mod publish;
mod reader;
mod server_frame;

pub use client_frame::ClientFrame;
#[cfg(feature = "crypto")]
pub use crypto::crypto_provider;
pub use deliver::{Attach, Cursor, DeliveryRange, Gap, Reach, Reads, Settlement, Status, TopicPartition};
pub use failure::{Code, Failure};
pub use header::{Header, VERSION, WireError};
pub use outbox::Outbox;
#[cfg(feature = "crypto")]
pub use pin::pinned;
pub use publish::{Grown, Placement, Route, Target, Welcome, Window};
pub use reader::{FrameReader, ReadError, Source};
pub use server_frame::ServerFrame;

/// The protocol's name in the TLS handshake.
pub const ALPN: &[u8] = b"weirline";

/// A leader recognises a repeat of this many of a producer's latest batches, so no more may be unanswered.
pub const REPEAT_WINDOW_BATCHES: usize = 32;

/// The kind of a frame of a link between clusters, in either direction. Its body is that service's own.
pub const LINK_FRAME: u8 = 64;

/// The longest body of a hello.
pub const HELLO_BYTES: usize = 16 * 1024;

/// The longest body of any other client frame but a publish.
pub const CONTROL_BYTES: usize = 128 * 1024;

/// So many ranges fit in one settle frame, whatever its reason.
pub const SETTLE_RANGES: usize = 1024;
