//! ListOffsets and OffsetForLeaderEpoch: places in a partition, from its leader.

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderPartition;
use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{
    ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};
use weirline_broker::{Action, PartitionLog, Problem, TopicInfo};
use weirline_record::Offset;

use crate::brokers::{self, Finder};
use crate::call::Call;
use crate::errors::{self, Refusal};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const HIGHEST_TIMESTAMP: i64 = -3;
/// The lower numbers ask about tiered storage. All of a log is local.
const EARLIEST_LOCAL: i64 = -4;
/// The partitions of a request that are asked together.
const AT_ONCE: usize = 64;

pub(crate) async fn list(call: &Call<'_>, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let (mut finder, mut response) = (Finder::new(call, Action::Describe), ListOffsetsResponse::default());
    for asked in request.topics {
        let (topic, mut partitions) = (finder.named(&asked.name).await, Vec::new());
        for some in asked.partitions.chunks(AT_ONCE) {
            partitions.extend(join_all(some.iter().map(|asked| list_one(call, &topic, asked))).await);
        }
        response.topics.push(ListOffsetsTopicResponse::default().with_name(asked.name).with_partitions(partitions));
    }
    response
}

async fn list_one(
    call: &Call<'_>,
    topic: &Result<TopicInfo, Refusal>,
    asked: &ListOffsetsPartition,
) -> ListOffsetsPartitionResponse {
    let answer = ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
    let log = match brokers::led_log(call, topic, asked.partition_index, asked.current_leader_epoch) {
        Ok(log) => log,
        Err(error) => return answer.with_error_code(error.code()),
    };
    match call.unless_interrupted(place(&log, asked.timestamp)).await {
        Some(Ok(Some((offset, timestamp)))) => answer
            .with_offset(offset.0 as i64)
            .with_timestamp(timestamp)
            .with_leader_epoch(if call.version >= 4 { brokers::epoch(log.epoch()) } else { -1 }),
        Some(Ok(None)) => answer,
        Some(Err(problem)) => answer.with_error_code(errors::of_topic(&problem).code()),
        None => answer.with_error_code(ResponseError::NotLeaderOrFollower.code()),
    }
}

/// With its timestamp, if it was sought by one.
async fn place(log: &PartitionLog, timestamp: i64) -> Result<Option<(Offset, i64)>, Problem> {
    match timestamp {
        EARLIEST | EARLIEST_LOCAL => return Ok(Some((log.start(), -1))),
        ..EARLIEST_LOCAL => return Ok(None),
        _ => {}
    }
    // A leader that has been deposed would give an end that is too low.
    let end = log.confirmed_end().await?;
    match timestamp {
        LATEST => Ok(Some((end, -1))),
        HIGHEST_TIMESTAMP => log.latest_in_time().await,
        _ => log.first_at_time(timestamp).await,
    }
}

pub(crate) async fn for_leader_epoch(
    call: &Call<'_>,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let (mut finder, mut response) = (Finder::new(call, Action::Describe), OffsetForLeaderEpochResponse::default());
    for asked in request.topics {
        let (topic, mut partitions) = (finder.named(&asked.topic).await, Vec::new());
        for some in asked.partitions.chunks(AT_ONCE) {
            partitions.extend(join_all(some.iter().map(|asked| end_of_epoch(call, &topic, asked))).await);
        }
        response.topics.push(OffsetForLeaderTopicResult::default().with_topic(asked.topic).with_partitions(partitions));
    }
    response
}

/// A client asks this to learn whether a new leader has dropped what it read from the last. Only committed events are
/// ever read, so all of every epoch stands, up to the log's end.
async fn end_of_epoch(
    call: &Call<'_>,
    topic: &Result<TopicInfo, Refusal>,
    asked: &OffsetForLeaderPartition,
) -> EpochEndOffset {
    let answer = EpochEndOffset::default().with_partition(asked.partition);
    let found = async {
        let log = brokers::led_log(call, topic, asked.partition, asked.current_leader_epoch)?;
        let end = log.confirmed_end().await.map_err(|problem| errors::of_topic(&problem))?;
        Ok::<_, ResponseError>((asked.leader_epoch.min(brokers::epoch(log.epoch())), end))
    };
    match found.await {
        Ok((epoch, end)) => answer.with_leader_epoch(epoch).with_end_offset(end.0 as i64),
        Err(error) => answer.with_error_code(error.code()),
    }
}
