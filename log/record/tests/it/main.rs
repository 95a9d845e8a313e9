//! The codecs, through their public interface.

mod batch;
mod blocks;
mod file;
mod hash;
mod http;
mod json;
mod kafka;
mod peer;
mod rules;
mod support;
mod time;
