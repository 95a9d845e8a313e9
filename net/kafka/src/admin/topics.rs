//! CreateTopics, CreatePartitions and DeleteTopics.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse, DeleteTopicsRequest,
    DeleteTopicsResponse, TopicName,
};
use weirline_broker::{Action, TopicInfo, TopicRequest, TopicView};

use super::{new_topic, refusal, settings};
use crate::brokers::{self, Finder};
use crate::call::Call;
use crate::errors::Refusal;

pub(crate) async fn create_topics(call: &Call<'_>, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let (mut response, mut counts) = (CreateTopicsResponse::default(), BTreeMap::new());
    request.topics.iter().for_each(|asked| *counts.entry(&asked.name).or_insert(0) += 1);
    call.broker.directory().catch_up().await;
    for asked in &request.topics {
        let outcome = match counts.remove(&asked.name) {
            Some(1) => create(call, asked, request.validate_only).await,
            Some(_) => Err(Refusal::new(ResponseError::InvalidRequest, "the request names this topic twice")),
            None => continue,
        };
        let (code, message) = Refusal::told(&outcome);
        let mut result = CreatableTopicResult::default().with_name(asked.name.clone()).with_error_code(code);
        result.error_message = message;
        if let Ok(Some(topic)) = outcome {
            let view = TopicView::from(&topic);
            let listed = |config: settings::Config| {
                let listed = CreatableTopicConfigs::default().with_config_source(config.source);
                listed
                    .with_name(config.name.into())
                    .with_read_only(config.is_fixed)
                    .with_value(Some(config.value.into()))
            };
            result.configs = Some(settings::of_topic(call, &view).into_iter().map(listed).collect());
            result.topic_id = brokers::topic_uuid(call.broker, topic.id());
            (result.num_partitions, result.replication_factor) = (view.partitions as i32, view.replicas as i16);
        }
        response.topics.push(result);
    }
    response
}

async fn create(call: &Call<'_>, asked: &CreatableTopic, validate_only: bool) -> Result<Option<TopicInfo>, Refusal> {
    let (topics, name, mut finder) = (call.broker.topics(), &asked.name, Finder::caught_up(call, Action::Manage));
    let exists = || Refusal::new(ResponseError::TopicAlreadyExists, format!("the topic {name:?} exists already"));
    match finder.named(name).await {
        Ok(_) => return Err(exists()),
        Err(refusal) if refusal.error != ResponseError::UnknownTopicOrPartition => return Err(refusal),
        Err(_) => {}
    }
    if !asked.assignments.is_empty() {
        let detail = "Weirline places replicas itself; give a number of partitions and a replication factor";
        return Err(Refusal::new(ResponseError::InvalidReplicaAssignment, detail));
    }
    // Each is checked alone, so that its refusal gets its own code. Only -1 asks for the default.
    let given = |number: i32| (number != -1).then_some(number.max(0) as u32);
    let mut request = TopicRequest { partitions: given(asked.num_partitions), ..new_topic() };
    topics.validate(&request, None).map_err(|problem| refusal(problem, ResponseError::InvalidPartitions))?;
    request.replicas = given(asked.replication_factor.into());
    topics.validate(&request, None).map_err(|problem| refusal(problem, ResponseError::InvalidReplicationFactor))?;
    let partitions = request.partitions.unwrap_or(topics.default_partitions());
    for config in &asked.configs {
        settings::set(&mut request, partitions, &config.name, config.value.as_deref())?;
    }
    topics.validate(&request, None).map_err(|problem| refusal(problem, ResponseError::InvalidConfig))?;
    if validate_only {
        return Ok(None);
    }
    match topics.create(call.context, name, request).await {
        Ok(Some(_)) => Ok(finder.named(name).await.ok()),
        Ok(None) => Err(exists()),
        Err(problem) => Err(refusal(problem, ResponseError::InvalidConfig)),
    }
}

pub(crate) async fn create_partitions(call: &Call<'_>, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let mut response = CreatePartitionsResponse::default();
    call.broker.directory().catch_up().await;
    for asked in request.topics {
        let (code, message) = Refusal::told(&grow(call, &asked, request.validate_only).await);
        let result = CreatePartitionsTopicResult::default().with_name(asked.name);
        response.results.push(result.with_error_code(code).with_error_message(message));
    }
    response
}

async fn grow(call: &Call<'_>, asked: &CreatePartitionsTopic, validate_only: bool) -> Result<(), Refusal> {
    let (topics, topic) = (call.broker.topics(), Finder::caught_up(call, Action::Manage).named(&asked.name).await?);
    if asked.assignments.as_ref().is_some_and(|assignments| !assignments.is_empty()) {
        let detail = "Weirline places replicas itself; give only the number of partitions";
        return Err(Refusal::new(ResponseError::InvalidReplicaAssignment, detail));
    }
    let Some(count) = u32::try_from(asked.count).ok().filter(|&count| count > topic.partitions()) else {
        let detail = format!("the topic has {} partitions, and can only be given more", topic.partitions());
        return Err(Refusal::new(ResponseError::InvalidPartitions, detail));
    };
    let request = TopicRequest { partitions: Some(count), ..TopicRequest::default() };
    let refuse = |problem| refusal(problem, ResponseError::InvalidPartitions);
    topics.validate(&request, Some(&topic)).map_err(refuse)?;
    if !validate_only {
        topics.put(call.context, topic.name(), request).await.map_err(refuse)?;
    }
    Ok(())
}

pub(crate) async fn delete_topics(call: &Call<'_>, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let (mut finder, mut response) = (Finder::new(call, Action::Manage), DeleteTopicsResponse::default());
    let named = request.topic_names.into_iter().map(|name| (Some(name), Default::default()));
    for (name, uuid) in named.chain(request.topics.into_iter().map(|topic| (topic.name, topic.topic_id))) {
        let mut result = DeletableTopicResult::default().with_name(name.clone()).with_topic_id(uuid);
        let deleted = async {
            let topic = finder.find(&name.unwrap_or_default(), uuid).await?;
            result.name = Some(TopicName(topic.name().to_owned().into()));
            result.topic_id = brokers::topic_uuid(call.broker, topic.id());
            let deleted = call.broker.topics().delete(call.context, topic.name()).await;
            deleted.map_err(|problem| refusal(problem, ResponseError::InvalidTopicException))
        };
        let (code, message) = Refusal::told(&deleted.await);
        response.responses.push(result.with_error_code(code).with_error_message(message));
    }
    response
}
