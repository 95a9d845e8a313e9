//! The Rust SDK for Weirline.
