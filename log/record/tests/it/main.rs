//! The codecs, through their public interface.

mod batch;
mod file;
mod hash;
mod http;
mod json;
mod peer;
mod rules;
mod support;
mod time;
