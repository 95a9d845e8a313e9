//! One module for each command, with its `Arguments` and its `run`.

pub mod agent;
pub mod apply;
pub mod backup;
pub mod bench;
pub mod cert;
pub mod cluster;
pub mod completions;
pub mod consume;
pub mod context;
pub mod dlq;
pub mod doctor;
pub mod export;
pub mod log;
pub mod man;
mod manifest;
pub mod plan;
pub mod publish;
pub mod relay;
pub mod request;
pub mod serve;
mod sink;
pub mod subscription;
pub mod tail;
pub mod tenant;
pub mod token;
pub mod topic;
pub mod trace;
