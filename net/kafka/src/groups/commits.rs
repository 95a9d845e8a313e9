//! OffsetCommit, OffsetFetch and OffsetDelete.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat_n;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse, OffsetFetchRequest,
    OffsetFetchResponse, TopicName,
};
use weirline_groups::{Committed, GroupError, Place};
use weirline_record::PartitionId;

use super::{code_of, error_of, identity};
use crate::call::Call;

/// The commits that the groups of one OffsetFetch are answered with. A further group is told to ask again.
const FETCHED_BYTES: usize = 16 << 20;

/// A negative index becomes a partition that no topic has.
fn places(topic: &TopicName, indexes: impl Iterator<Item = i32>) -> impl Iterator<Item = Place> {
    let topic = Arc::<str>::from(topic.as_str());
    indexes.map(move |index| Place { topic: topic.clone(), partition: PartitionId(index as u32) })
}

/// One answer for each of `count` places, also when the request failed as a whole.
fn spread<T: Clone>(
    answers: Result<Vec<Result<T, GroupError>>, GroupError>,
    count: usize,
) -> impl Iterator<Item = Result<T, GroupError>> {
    let failure = answers.as_ref().err().cloned();
    answers.into_iter().flatten().chain(failure.into_iter().flat_map(move |error| repeat_n(Err(error), count)))
}

pub(crate) async fn commit(call: &Call<'_>, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let mut commits = Vec::new();
    for topic in &request.topics {
        let committed = topic.partitions.iter().map(|partition| Committed {
            offset: partition.committed_offset,
            leader_epoch: Some(partition.committed_leader_epoch).filter(|&epoch| epoch >= 0),
            metadata: partition.committed_metadata.as_deref().unwrap_or_default().to_owned(),
            is_copy: false,
        });
        commits.extend(places(&topic.name, topic.partitions.iter().map(|it| it.partition_index)).zip(committed));
    }
    let (who, count) = (identity(&request.member_id, &request.group_instance_id), commits.len());
    let claim = (&who, request.generation_id_or_member_epoch);
    let answers = call.services.groups.offsets.commit(call.context, &request.group_id, claim, commits).await;
    let mut codes = spread(answers, count).map(|answer| match answer {
        Err(GroupError::NoRoom) => ResponseError::InvalidCommitOffsetSize.code(),
        answer => code_of(&answer),
    });
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut codes).map(|(partition, code)| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(code)
        });
        OffsetCommitResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

fn fetched(index: i32, answer: Result<Option<Committed>, GroupError>) -> OffsetFetchResponsePartitions {
    let response =
        OffsetFetchResponsePartitions::default().with_partition_index(index).with_error_code(code_of(&answer));
    let committed = answer.ok().flatten().unwrap_or(Committed { offset: -1, ..Committed::default() });
    response
        .with_committed_offset(committed.offset)
        .with_committed_leader_epoch(committed.leader_epoch.unwrap_or(-1))
        .with_metadata(Some(committed.metadata.into()))
}

/// `wanted` is `None` for all. The group's error is also each partition's, which is where the first version has it.
async fn fetch_group(
    call: &Call<'_>,
    group: &str,
    member: Option<(&str, i32)>,
    wanted: Option<Vec<(TopicName, Vec<i32>)>>,
) -> OffsetFetchResponseGroup {
    let (offsets, response) = (&call.services.groups.offsets, OffsetFetchResponseGroup::default());
    let Some(mut wanted) = wanted else {
        let all = offsets.fetch_all(call.context, group, member).await;
        let topics = all.iter().flat_map(|all| all.chunk_by(|one, next| one.0.topic == next.0.topic)).map(|commits| {
            let partitions = commits.iter().map(|(place, it)| fetched(place.partition.0 as i32, Ok(Some(it.clone()))));
            let name = TopicName(commits[0].0.topic.to_string().into());
            OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions.collect())
        });
        return response.with_error_code(code_of(&all)).with_topics(topics.collect());
    };
    // Each is answered once, or a short request could ask for one commit's metadata a million times.
    let mut seen = BTreeMap::<_, BTreeSet<i32>>::new();
    for (topic, indexes) in &mut wanted {
        let seen = seen.entry(topic.clone()).or_default();
        indexes.retain(|&index| seen.insert(index));
    }
    let asked: Vec<_> = wanted.iter().flat_map(|(topic, indexes)| places(topic, indexes.iter().copied())).collect();
    let answers = offsets.fetch(call.context, group, member, &asked).await;
    let (response, mut answers) = (response.with_error_code(code_of(&answers)), spread(answers, asked.len()));
    let topics = wanted.into_iter().map(|(name, indexes)| {
        let partitions = indexes.into_iter().zip(&mut answers).map(|(index, answer)| fetched(index, answer));
        OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions.collect())
    });
    response.with_topics(topics.collect())
}

pub(crate) async fn fetch_commits(call: &Call<'_>, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let (mut response, mut bytes) = (OffsetFetchResponse::default(), 0);
    for group in request.groups {
        let wanted = group.topics.map(|all| all.into_iter().map(|it| (it.name, it.partition_indexes)).collect());
        let member = group
            .member_id
            .as_deref()
            .filter(|id| !id.is_empty() && group.member_epoch >= 0)
            .map(|id| (id, group.member_epoch));
        let answer = match bytes {
            ..FETCHED_BYTES => fetch_group(call, &group.group_id, member, wanted).await,
            _ => OffsetFetchResponseGroup::default().with_error_code(ResponseError::CoordinatorLoadInProgress.code()),
        };
        let partitions = answer.topics.iter().flat_map(|topic| &topic.partitions);
        bytes +=
            partitions.map(|it| size_of_val(it) + it.metadata.as_ref().map_or(0, |text| text.len())).sum::<usize>();
        response.groups.push(answer.with_group_id(group.group_id));
    }
    if call.version >= 8 {
        return response;
    }
    let wanted = request.topics.map(|all| all.into_iter().map(|it| (it.name, it.partition_indexes)).collect());
    let answer = fetch_group(call, &request.group_id, None, wanted).await;
    let topics = answer.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|it| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(it.partition_index)
                .with_committed_offset(it.committed_offset)
                .with_committed_leader_epoch(it.committed_leader_epoch)
                .with_metadata(it.metadata)
                .with_error_code(it.error_code)
        });
        OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
    });
    response.with_topics(topics.collect()).with_error_code(if call.version >= 2 { answer.error_code } else { 0 })
}

pub(crate) async fn delete_commits(call: &Call<'_>, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let topics = request.topics.iter();
    let asked: Vec<_> =
        topics.flat_map(|it| places(&it.name, it.partitions.iter().map(|it| it.partition_index))).collect();
    let mut answers = match call.services.groups.offsets.delete(call.context, &request.group_id, &asked).await {
        Ok(answers) => answers.into_iter(),
        Err(error) => return OffsetDeleteResponse::default().with_error_code(error_of(&error).code()),
    };
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut answers).map(|(partition, answer)| {
            let response = OffsetDeleteResponsePartition::default().with_partition_index(partition.partition_index);
            response.with_error_code(code_of(&answer))
        });
        OffsetDeleteResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
    });
    OffsetDeleteResponse::default().with_topics(topics.collect())
}
