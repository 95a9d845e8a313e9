//! QUIC frames and error codes.
