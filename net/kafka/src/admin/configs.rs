//! DescribeConfigs, and the two ways to alter them. Topics and share groups can be altered; a broker's settings are in
//! its node's file.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_response::{DescribeConfigsResourceResult, DescribeConfigsResult};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, TopicName, alter_configs_response,
    incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;
use weirline_broker::{Action, TopicRequest, TopicView};

use super::settings::{self, Config, RETENTION_BYTES, RETENTION_MS};
use super::{refusal, share_settings};
use crate::brokers::Finder;
use crate::call::Call;
use crate::errors::Refusal;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const GROUP: i8 = 32;
const SET: i8 = 0;
const DELETE: i8 = 1;

pub(crate) async fn describe_configs(call: &Call<'_>, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    // What was changed through another node must show.
    call.broker.directory().catch_up().await;
    let (mut finder, mut response) = (Finder::caught_up(call, Action::Describe), DescribeConfigsResponse::default());
    // A repeat would cost a hundred times what it takes to ask.
    let mut seen = BTreeSet::new();
    for asked in request.resources {
        let name = TopicName(asked.resource_name);
        if !seen.insert((asked.resource_type, Some(name.clone()).filter(|_| asked.resource_type != BROKER))) {
            continue;
        }
        let configs = match asked.resource_type {
            TOPIC => finder.named(&name).await.map(|topic| settings::of_topic(call, &TopicView::from(&topic))),
            BROKER => Ok(settings::of_broker(call)),
            GROUP => share_settings::describe(call, &name).await,
            _ => Err(Refusal::new(ResponseError::InvalidRequest, "only topics, groups and brokers have settings here")),
        };
        let keys = asked.configuration_keys.unwrap_or_default();
        let is_wanted = |config: &Config| keys.is_empty() || keys.iter().any(|key| *key == *config.name);
        let described = |config: Config| {
            DescribeConfigsResourceResult::default()
                .with_config_source(config.source)
                .with_config_type(config.kind())
                .with_documentation(None)
                .with_name(config.name.into())
                .with_read_only(config.is_fixed)
                .with_value(Some(config.value.into()))
        };
        let (code, message) = Refusal::told(&configs);
        let result = DescribeConfigsResult::default()
            .with_resource_type(asked.resource_type)
            .with_resource_name(name.0)
            .with_configs(configs.into_iter().flatten().filter(is_wanted).map(described).collect());
        response.results.push(result.with_error_code(code).with_error_message(message));
    }
    response
}

/// The limits of retention go back to their defaults if the request leaves them out. The other settings stay, so that a
/// compacted topic does not lose its keys by an omission.
pub(crate) async fn alter_configs(call: &Call<'_>, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let (mut finder, mut response) = (Finder::new(call, Action::Manage), AlterConfigsResponse::default());
    for asked in request.resources {
        let given = asked.configs.iter().map(|config| (SET, &*config.name, config.value.as_deref()));
        let left_out: &[&str] =
            if asked.resource_type == GROUP { &share_settings::NAMES } else { &[RETENTION_MS, RETENTION_BYTES] };
        let changes = left_out.iter().map(|&name| (DELETE, name, None)).chain(given);
        let resource = (asked.resource_type, &asked.resource_name);
        let (code, message) = Refusal::told(&alter(call, &mut finder, resource, changes, request.validate_only).await);
        let result = alter_configs_response::AlterConfigsResourceResponse::default()
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name);
        response.responses.push(result.with_error_code(code).with_error_message(message));
    }
    response
}

pub(crate) async fn alter_configs_incrementally(
    call: &Call<'_>,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let (mut finder, mut response) = (Finder::new(call, Action::Manage), IncrementalAlterConfigsResponse::default());
    for asked in request.resources {
        let changes = asked.configs.iter().map(|it| (it.config_operation, &*it.name, it.value.as_deref()));
        let resource = (asked.resource_type, &asked.resource_name);
        let (code, message) = Refusal::told(&alter(call, &mut finder, resource, changes, request.validate_only).await);
        let result = incremental_alter_configs_response::AlterConfigsResourceResponse::default()
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name);
        response.responses.push(result.with_error_code(code).with_error_message(message));
    }
    response
}

/// Each change is an operation, a setting's name and its value. All are made, or none.
async fn alter<'a>(
    call: &Call<'_>,
    finder: &mut Finder<'_>,
    (kind, name): (i8, &StrBytes),
    changes: impl Iterator<Item = (i8, &'a str, Option<&'a str>)>,
    validate_only: bool,
) -> Result<(), Refusal> {
    let change = |(operation, name, value): (i8, &'a str, Option<&'a str>)| match operation {
        SET | DELETE => Ok((name, value.filter(|_| operation == SET))),
        _ => Err(Refusal::new(
            ResponseError::InvalidConfig,
            "a setting cannot be added to or taken from; set or delete it",
        )),
    };
    if kind == GROUP {
        return share_settings::alter(call, name, changes.map(change).collect::<Result<_, _>>()?, validate_only).await;
    }
    if kind != TOPIC {
        let detail = "only a topic's or a group's settings can be altered here; a broker's are in its node's file";
        return Err(Refusal::new(ResponseError::InvalidRequest, detail));
    }
    let (topic, mut request) = (finder.named(&TopicName(name.clone())).await?, TopicRequest::default());
    for change in changes.map(change) {
        let (name, value) = change?;
        settings::set(&mut request, topic.partitions(), name, value)?;
    }
    let outcome = match validate_only {
        true => call.broker.topics().validate(&request, Some(&topic)),
        false => call.broker.topics().put(call.context, topic.name(), request).await.map(drop),
    };
    outcome.map_err(|problem| refusal(problem, ResponseError::InvalidConfig))
}
