//! Metadata and DescribeCluster: the brokers, and who leads each partition. Any core answers, from what it knows.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, DescribeClusterResponse, MetadataRequest, MetadataResponse, TopicName,
};
use weirline_broker::{AUDIT_TOPIC, Action, Code, TopicInfo};
use weirline_io::yield_if_needed;
use weirline_record::PartitionId;

use crate::admin;
use crate::brokers::{self, Endpoint, Finder};
use crate::call::Call;
use crate::errors::{self, Refusal};

/// The topics that one request may make. The client is told to ask again for the others.
const CREATED_AT_ONCE: usize = 8;
/// Kafka's operations, as bits: describe, describe configs and idempotent write.
const CLUSTER_OPERATIONS: i32 = 1 << 8 | 1 << 10 | 1 << 12;
/// Read; write; describe and describe configs; create, delete, alter and alter configs.
const TOPIC_OPERATIONS: [(Action, i32); 4] = [
    (Action::Consume, 1 << 3),
    (Action::Publish, 1 << 4),
    (Action::Describe, 1 << 8 | 1 << 10),
    (Action::Manage, 1 << 5 | 1 << 6 | 1 << 7 | 1 << 11),
];
const BROKER_ENDPOINTS: i8 = 1;

pub(crate) async fn metadata(call: &Call<'_>, request: MetadataRequest) -> MetadataResponse {
    // Version 0 has no null list, and asks for all topics with an empty one.
    let found = match request.topics.filter(|topics| call.version > 0 || !topics.is_empty()) {
        Some(asked) => find(call, asked, request.allow_auto_topic_creation).await,
        None => {
            call.broker.directory().catch_up().await;
            call.broker.directory().topics(call.context).into_iter().map(Ok).collect()
        }
    };
    // Nothing waits from here on, so every leader that is named is among the brokers.
    let endpoints = brokers::all(call.broker);
    let described = |topic: TopicInfo| describe(call, &topic, &endpoints, request.include_topic_authorized_operations);
    let topics = found.into_iter().map(|topic| topic.map_or_else(|refused| *refused, described)).collect();
    let mut response = MetadataResponse::default()
        .with_cluster_id(Some(brokers::cluster_id(call.broker)))
        .with_controller_id(controller(&endpoints))
        .with_topics(topics);
    let listed = |Endpoint { id, host, port }| {
        MetadataResponseBroker::default().with_node_id(id).with_host(host).with_port(port)
    };
    response.brokers = endpoints.into_iter().map(listed).collect();
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = CLUSTER_OPERATIONS;
    }
    response
}

pub(crate) async fn describe_cluster(call: &Call<'_>, request: DescribeClusterRequest) -> DescribeClusterResponse {
    let endpoints = brokers::all(call.broker);
    let mut response = DescribeClusterResponse::default()
        .with_cluster_id(brokers::cluster_id(call.broker))
        .with_controller_id(controller(&endpoints));
    if request.endpoint_type != BROKER_ENDPOINTS {
        return response
            .with_error_code(ResponseError::MismatchedEndpointType.code())
            .with_error_message(Some(errors::text("Weirline has brokers, and no controller endpoints")));
    }
    let listed = |Endpoint { id, host, port }| {
        DescribeClusterBroker::default().with_broker_id(id).with_host(host).with_port(port)
    };
    response.brokers = endpoints.into_iter().map(listed).collect();
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = CLUSTER_OPERATIONS;
    }
    response
}

/// Every broker takes what Kafka sends to its controller.
fn controller(endpoints: &[Endpoint]) -> BrokerId {
    endpoints.first().map_or(BrokerId(-1), |first| first.id)
}

async fn find(
    call: &Call<'_>,
    asked: Vec<MetadataRequestTopic>,
    may_create: bool,
) -> Vec<Result<TopicInfo, Box<MetadataResponseTopic>>> {
    let (mut finder, mut found) = (Finder::new(call, Action::Describe), Vec::new());
    let (mut seen, mut created) = (BTreeSet::new(), 0);
    for MetadataRequestTopic { name, topic_id, .. } in asked {
        let given = name.clone().unwrap_or_default();
        let topic_id = if given.is_empty() { topic_id } else { Default::default() };
        if !seen.insert((given.clone(), topic_id)) {
            continue;
        }
        let mut topic = finder.find(&given, topic_id).await;
        if topic.as_ref().is_err_and(|refusal| refusal.error == ResponseError::UnknownTopicOrPartition)
            && may_create
            && call.settings.auto_create_topics
            && call.context.may(Action::Manage, &given)
        {
            created += 1;
            topic = match created <= CREATED_AT_ONCE {
                true => create(call, &mut finder, &given).await,
                false => Err(Refusal::new(ResponseError::LeaderNotAvailable, "")),
            };
        }
        found.push(topic.map_err(|Refusal { error, .. }| {
            let error =
                if error == ResponseError::NotLeaderOrFollower { ResponseError::LeaderNotAvailable } else { error };
            let name = if call.version < 12 { Some(given) } else { name };
            MetadataResponseTopic::default()
                .with_name(name)
                .with_topic_id(topic_id)
                .with_error_code(error.code())
                .into()
        }));
        yield_if_needed().await;
    }
    found
}

async fn create(call: &Call<'_>, finder: &mut Finder<'_>, name: &TopicName) -> Result<TopicInfo, Refusal> {
    let created = call.broker.topics().create(call.context, name, admin::new_topic()).await;
    match (created, finder.named(name).await) {
        (_, Ok(topic)) => Ok(topic),
        (Err(problem), _) if !matches!(problem.code, Code::Unavailable | Code::Timeout) => {
            call.server.warn(format_args!("a Kafka client's topic {name:?} cannot be made: {problem}"));
            Err(Refusal::new(ResponseError::UnknownTopicOrPartition, problem.detail))
        }
        _ => Err(Refusal::new(ResponseError::LeaderNotAvailable, "")),
    }
}

fn describe(
    call: &Call<'_>,
    topic: &TopicInfo,
    endpoints: &[Endpoint],
    with_operations: bool,
) -> MetadataResponseTopic {
    let partitions =
        (0..topic.partitions()).map(|index| describe_partition(call, topic, PartitionId(index), endpoints));
    let mut described = MetadataResponseTopic::default()
        .with_name(Some(TopicName(topic.name().to_owned().into())))
        .with_topic_id(brokers::topic_uuid(call.broker, topic.id()))
        .with_is_internal(topic.name() == AUDIT_TOPIC)
        .with_partitions(partitions.collect());
    if with_operations {
        let granted = TOPIC_OPERATIONS.iter().filter(|(action, _)| call.context.may(*action, topic.name()));
        described.topic_authorized_operations = granted.map(|(_, bits)| bits).sum();
    }
    described
}

fn describe_partition(
    call: &Call<'_>,
    topic: &TopicInfo,
    partition: PartitionId,
    endpoints: &[Endpoint],
) -> MetadataResponsePartition {
    let directory = call.broker.directory();
    let is_up = |id: &BrokerId| endpoints.binary_search_by_key(id, |endpoint| endpoint.id).is_ok();
    let mut described = MetadataResponsePartition::default().with_partition_index(partition.0 as i32);
    for (address, is_filled) in directory.replicas(topic, partition) {
        let id = brokers::id_of(address);
        described.replica_nodes.push(id);
        described.isr_nodes.extend(Some(id).filter(|id| is_filled && is_up(id)));
        described.offline_replicas.extend(Some(id).filter(|id| !is_up(id)));
    }
    let leader = directory.leader(topic, partition);
    described.leader_epoch = leader.map_or(-1, |leader| brokers::epoch(leader.epoch));
    described.leader_id = leader.map(|leader| brokers::id_of(leader.address)).filter(is_up).unwrap_or(BrokerId(-1));
    if described.leader_id.0 < 0 {
        described.error_code = ResponseError::LeaderNotAvailable.code();
        if let Some(leader) = leader.filter(|leader| directory.kafka_listener(leader.address).is_none()) {
            let node = leader.address.node;
            call.server
                .warn(format_args!("Kafka clients cannot reach what node {node} leads: it needs node.kafka too"));
        }
    }
    described
}
