//! The QUIC adapter.
