//! Making, deleting, describing and configuring topics. The engine checks the grants and writes the audit trail.

mod configs;
mod settings;
mod share_settings;
mod topics;

pub(crate) use configs::{alter_configs, alter_configs_incrementally, describe_configs};
use kafka_protocol::ResponseError;
pub(crate) use topics::{create_partitions, create_topics, delete_topics};
use weirline_broker::{Code, Problem, TopicRequest};
use weirline_record::KeyHasher;

use crate::errors::Refusal;

/// What a topic that a Kafka client makes begins with. The hash is the one that most of them use.
pub(crate) fn new_topic() -> TopicRequest {
    TopicRequest { key_hash: Some(KeyHasher::Murmur2), ..TopicRequest::default() }
}

/// `invalid` is the code for a value that the engine refuses.
fn refusal(problem: Problem, invalid: ResponseError) -> Refusal {
    match problem.code {
        Code::Invalid => Refusal::new(invalid, problem.detail),
        Code::Unavailable | Code::NotLeader | Code::Timeout => {
            Refusal::new(ResponseError::RequestTimedOut, problem.detail)
        }
        _ => problem.into(),
    }
}
