//! The codecs, through their public interface.

mod batch;
mod hash;
mod http;
mod json;
mod peer;
mod rules;
mod support;
mod time;
