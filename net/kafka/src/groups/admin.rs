//! ListGroups, DeleteGroups, and the three requests that describe groups.

use std::collections::BTreeSet;

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DeleteGroupsRequest, DeleteGroupsResponse,
    DescribeGroupsRequest, DescribeGroupsResponse, GroupId, ListGroupsRequest, ListGroupsResponse,
    ShareGroupDescribeRequest, ShareGroupDescribeResponse, TopicName, consumer_group_describe_response,
    describe_groups_response, share_group_describe_response,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;
use weirline_broker::{Action, Problem};
use weirline_groups::{Assignment, Description, GroupError, Kind, Member, Phase};

use super::assigned::by_topic;
use super::{code_of, message_of};
use crate::brokers;
use crate::call::Call;

/// The members that one answer describes. A further group is told to ask again.
const DESCRIBED_BYTES: usize = 16 << 20;
/// The numbers of Kafka's operations Read, Delete and Describe.
const OPERATIONS: [(Action, u32); 3] = [(Action::Consume, 3), (Action::Subscribe, 6), (Action::Inspect, 8)];
const NOT_ASKED: i32 = i32::MIN;
const CONSUMER_MEMBER: i8 = 1;

fn state_of(phase: Phase) -> StrBytes {
    StrBytes::from_static_str(match phase {
        Phase::Empty => "Empty",
        Phase::PreparingRebalance => "PreparingRebalance",
        Phase::CompletingRebalance => "CompletingRebalance",
        Phase::Reconciling => "Reconciling",
        Phase::Stable => "Stable",
        Phase::Dead => "Dead",
    })
}

fn operations(call: &Call<'_>, group: &str, are_asked: bool) -> i32 {
    let allowed = OPERATIONS.into_iter().filter(|&(action, _)| call.context.may_in_group(action, group));
    if are_asked { allowed.map(|(_, number)| 1 << number).sum() } else { NOT_ASKED }
}

fn topic_names(member: &Member) -> Vec<TopicName> {
    member.topics.iter().map(|name| TopicName(name.clone().into())).collect()
}

fn named(call: &Call<'_>, group: &Description, assignment: &Assignment) -> Vec<(Uuid, TopicName, Vec<i32>)> {
    let topics = by_topic(assignment).into_iter().filter_map(|(topic, partitions)| {
        Some((brokers::topic_uuid(call.broker, topic), TopicName(group.topics.get(&topic)?.clone().into()), partitions))
    });
    topics.collect()
}

async fn described(
    call: &Call<'_>,
    names: Vec<GroupId>,
    kind: Kind,
) -> Vec<(GroupId, Result<Description, GroupError>)> {
    let (mut groups, mut bytes) = (Vec::new(), 0);
    for name in names {
        let group = match bytes {
            ..DESCRIBED_BYTES => call.services.groups.directory.describe(call.context, &name).await,
            _ => Err(Problem::unavailable("the answer is full; ask for this group again").into()),
        };
        bytes += group.iter().flat_map(|it| it.membership.members.values()).map(Member::bytes).sum::<usize>();
        let group = group.and_then(|group| match group.membership.header.kind {
            found if found == kind => Ok(group),
            found => Err(GroupError::OtherKind(found)),
        });
        groups.push((name, group));
    }
    groups
}

pub(crate) async fn list(call: &Call<'_>, request: ListGroupsRequest) -> ListGroupsResponse {
    let [states, kinds] = [request.states_filter, request.types_filter]
        .map(|filter| BTreeSet::from_iter(filter.iter().map(|name| name.to_ascii_lowercase())));
    let admits =
        |filter: &BTreeSet<String>, name: &str| filter.is_empty() || filter.contains(&name.to_ascii_lowercase());
    let listed = call.services.groups.directory.list(call.context).await;
    let response = ListGroupsResponse::default().with_error_code(code_of(&listed));
    let wanted = listed
        .into_iter()
        .flatten()
        .filter(|it| admits(&states, &state_of(it.phase)) && admits(&kinds, it.kind.name()));
    let groups = wanted.map(|group| {
        ListedGroup::default()
            .with_group_id(GroupId(group.name.into()))
            .with_protocol_type(group.protocol_type.into())
            .with_group_state(state_of(group.phase))
            .with_group_type(StrBytes::from_static_str(group.kind.name()))
    });
    response.with_groups(groups.collect())
}

pub(crate) async fn delete(call: &Call<'_>, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let mut results = Vec::new();
    for name in request.groups_names {
        let deleted = call.services.groups.directory.delete(call.context, &name).await;
        results.push(DeletableGroupResult::default().with_group_id(name).with_error_code(code_of(&deleted)));
    }
    DeleteGroupsResponse::default().with_results(results)
}

pub(crate) async fn describe(call: &Call<'_>, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    use describe_groups_response::{DescribedGroup, DescribedGroupMember};
    let groups = described(call, request.groups, Kind::Classic).await.into_iter().map(|(name, group)| {
        let response = DescribedGroup::default()
            .with_authorized_operations(operations(call, &name, request.include_authorized_operations))
            .with_group_id(name)
            .with_group_state(state_of(Phase::Dead));
        let membership = match group {
            Ok(group) => group.membership,
            Err(GroupError::NotFound | GroupError::OtherKind(_)) if call.version < 6 => return response,
            Err(_) if call.version < 6 => return response.with_error_code(code_of(&group)),
            Err(_) => return response.with_error_code(code_of(&group)).with_error_message(message_of(&group)),
        };
        // During a rebalance the members' bytes are of no one protocol or generation.
        let protocol = membership.header.assignor.filter(|_| membership.header.phase == Phase::Stable);
        let members = membership.members.into_iter().map(|(id, member)| {
            let chosen = member.classic.protocols.into_iter().find(|(name, _)| Some(name) == protocol.as_ref());
            let (metadata, assignment) =
                chosen.map(|(_, bytes)| (bytes, member.classic.assignment)).unwrap_or_default();
            DescribedGroupMember::default()
                .with_member_id(id.into())
                .with_group_instance_id(member.instance.map(StrBytes::from))
                .with_client_id(member.client_id.into())
                .with_client_host(member.host.into())
                .with_member_metadata(metadata)
                .with_member_assignment(assignment)
        });
        response
            .with_members(members.collect())
            .with_group_state(state_of(membership.header.phase))
            .with_protocol_type(membership.header.protocol_type.into())
            .with_protocol_data(protocol.unwrap_or_default().into())
    });
    DescribeGroupsResponse::default().with_groups(groups.collect())
}

pub(crate) async fn describe_consumers(
    call: &Call<'_>,
    request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    use consumer_group_describe_response::{Assignment, DescribedGroup, Member, TopicPartitions};
    let groups = described(call, request.group_ids, Kind::Consumer).await.into_iter().map(|(name, group)| {
        let response = DescribedGroup::default()
            .with_authorized_operations(operations(call, &name, request.include_authorized_operations))
            .with_group_id(name)
            .with_error_code(code_of(&group))
            .with_error_message(message_of(&group));
        let Ok(group) = group else { return response };
        let assignment = |partitions| {
            let topics = named(call, &group, partitions).into_iter().map(|(id, name, partitions)| {
                TopicPartitions::default().with_topic_id(id).with_topic_name(name).with_partitions(partitions)
            });
            Assignment::default().with_topic_partitions(topics.collect())
        };
        let members = group.membership.members.iter().map(|(id, member)| {
            Member::default()
                .with_member_id(id.clone().into())
                .with_instance_id(member.instance.clone().map(StrBytes::from))
                .with_rack_id(member.assigned.rack.clone().map(StrBytes::from))
                .with_member_epoch(member.assigned.epoch)
                .with_client_id(member.client_id.clone().into())
                .with_client_host(member.host.clone().into())
                .with_subscribed_topic_names(topic_names(member))
                .with_subscribed_topic_regex(member.assigned.pattern.clone().map(StrBytes::from))
                .with_assignment(assignment(&member.assigned.owned))
                .with_target_assignment(assignment(&member.assigned.target))
                .with_member_type(CONSUMER_MEMBER)
        });
        let header = &group.membership.header;
        response
            .with_group_state(state_of(group.membership.phase()))
            .with_group_epoch(header.generation)
            .with_assignment_epoch(header.generation)
            .with_assignor_name(header.assignor.clone().unwrap_or_default().into())
            .with_members(members.collect())
    });
    ConsumerGroupDescribeResponse::default().with_groups(groups.collect())
}

pub(crate) async fn describe_shares(call: &Call<'_>, request: ShareGroupDescribeRequest) -> ShareGroupDescribeResponse {
    use share_group_describe_response::{Assignment, DescribedGroup, Member, TopicPartitions};
    let groups = described(call, request.group_ids, Kind::Share).await.into_iter().map(|(name, group)| {
        let response = DescribedGroup::default()
            .with_authorized_operations(operations(call, &name, request.include_authorized_operations))
            .with_group_id(name)
            .with_error_code(code_of(&group))
            .with_error_message(message_of(&group));
        let Ok(group) = group else { return response };
        let members = group.membership.members.iter().map(|(id, member)| {
            let topics = named(call, &group, &member.assigned.owned).into_iter().map(|(id, name, partitions)| {
                TopicPartitions::default().with_topic_id(id).with_topic_name(name).with_partitions(partitions)
            });
            Member::default()
                .with_member_id(id.clone().into())
                .with_rack_id(member.assigned.rack.clone().map(StrBytes::from))
                .with_member_epoch(member.assigned.epoch)
                .with_client_id(member.client_id.clone().into())
                .with_client_host(member.host.clone().into())
                .with_subscribed_topic_names(topic_names(member))
                .with_assignment(Assignment::default().with_topic_partitions(topics.collect()))
        });
        response
            .with_group_state(state_of(group.membership.phase()))
            .with_group_epoch(group.membership.header.generation)
            .with_assignment_epoch(group.membership.header.generation)
            .with_assignor_name(StrBytes::from_static_str("simple"))
            .with_members(members.collect())
    });
    ShareGroupDescribeResponse::default().with_groups(groups.collect())
}
