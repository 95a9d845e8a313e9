//! ConsumerGroupHeartbeat and ShareGroupHeartbeat.

use std::collections::BTreeSet;

use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, ShareGroupHeartbeatRequest,
    ShareGroupHeartbeatResponse, TopicName, consumer_group_heartbeat_request, consumer_group_heartbeat_response,
    share_group_heartbeat_response,
};
use weirline_groups::{Assignment, Heartbeat};
use weirline_record::{PartitionId, TopicId};

use super::{client, code_of, identity, message_of};
use crate::brokers;
use crate::call::Call;

pub(super) fn by_topic(assignment: &Assignment) -> Vec<(TopicId, Vec<i32>)> {
    let all = Vec::from_iter(assignment);
    let topics = all.chunk_by(|one, next| one.0 == next.0);
    topics.map(|places| (places[0].0, places.iter().map(|(_, partition)| partition.0 as i32).collect())).collect()
}

fn names(topics: Vec<TopicName>) -> BTreeSet<String> {
    topics.iter().map(|topic| topic.to_string()).collect()
}

fn owned(call: &Call<'_>, topics: Vec<consumer_group_heartbeat_request::TopicPartitions>) -> Assignment {
    let known = topics.into_iter().filter_map(|it| Some((brokers::topic_id(call.broker, it.topic_id)?, it.partitions)));
    known.flat_map(|(topic, all)| all.into_iter().map(move |index| (topic, PartitionId(index as u32)))).collect()
}

pub(crate) async fn consumer_heartbeat(
    call: &Call<'_>,
    request: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    use consumer_group_heartbeat_response::{Assignment, TopicPartitions};
    let beat = Heartbeat {
        who: identity(&request.member_id, &request.instance_id),
        client: client(call),
        epoch: request.member_epoch,
        rack: request.rack_id.map(|it| it.to_string()),
        rebalance_timeout_ms: request.rebalance_timeout_ms.try_into().ok(),
        topics: request.subscribed_topic_names.map(names),
        pattern: request.subscribed_topic_regex.map(|it| it.to_string()),
        assignor: request.server_assignor.map(|it| it.to_string()),
        owned: request.topic_partitions.map(|topics| owned(call, topics)),
    };
    let answer = call.services.groups.members.heartbeat(call.context, &request.group_id, beat).await;
    let response = ConsumerGroupHeartbeatResponse::default().with_error_code(code_of(&answer));
    let response = response.with_error_message(message_of(&answer));
    let Ok(answer) = answer else { return response };
    let assignment = answer.assignment.map(|assignment| {
        let topics = by_topic(&assignment).into_iter().map(|(topic, partitions)| {
            TopicPartitions::default()
                .with_topic_id(brokers::topic_uuid(call.broker, topic))
                .with_partitions(partitions)
        });
        Assignment::default().with_topic_partitions(topics.collect())
    });
    response
        .with_member_id(Some(answer.member.into()))
        .with_member_epoch(answer.epoch)
        .with_heartbeat_interval_ms(answer.interval_ms as i32)
        .with_assignment(assignment)
}

pub(crate) async fn share_heartbeat(
    call: &Call<'_>,
    request: ShareGroupHeartbeatRequest,
) -> ShareGroupHeartbeatResponse {
    use share_group_heartbeat_response::{Assignment, TopicPartitions};
    let beat = Heartbeat {
        who: identity(&request.member_id, &None),
        client: client(call),
        epoch: request.member_epoch,
        rack: request.rack_id.map(|it| it.to_string()),
        topics: request.subscribed_topic_names.map(names),
        ..Heartbeat::default()
    };
    let answer = call.services.groups.members.share_heartbeat(call.context, &request.group_id, beat).await;
    let response = ShareGroupHeartbeatResponse::default().with_error_code(code_of(&answer));
    let response = response.with_error_message(message_of(&answer));
    let Ok(answer) = answer else { return response };
    let assignment = answer.assignment.map(|assignment| {
        let topics = by_topic(&assignment).into_iter().map(|(topic, partitions)| {
            TopicPartitions::default()
                .with_topic_id(brokers::topic_uuid(call.broker, topic))
                .with_partitions(partitions)
        });
        Assignment::default().with_topic_partitions(topics.collect())
    });
    response
        .with_member_id(Some(answer.member.into()))
        .with_member_epoch(answer.epoch)
        .with_heartbeat_interval_ms(answer.interval_ms as i32)
        .with_assignment(assignment)
}
