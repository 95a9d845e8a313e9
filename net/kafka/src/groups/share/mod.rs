//! ShareFetch and ShareAcknowledge: pulls and settlements of the `load_balance` subscription that has the group's name.

mod acquired;
mod pull;
mod session;

use std::collections::BTreeSet;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ShareAcknowledgeRequest, ShareAcknowledgeResponse, ShareFetchRequest, ShareFetchResponse,
    share_acknowledge_response, share_fetch_response,
};
use uuid::Uuid;
use weirline_broker::delivery::Run;

use self::pull::{Taken, Wanted};
pub(crate) use self::session::ShareSession;
use self::session::{CLOSING, MOST_PARTITIONS, OPENING, Outcomes};
use crate::brokers;
use crate::call::Call;
use crate::errors::Refusal;
use crate::records::RecordWriter;

/// A topic and a partition, as the client names them.
type Key = (Uuid, i32);

const UNKNOWN: i32 = -1;

/// The shortest ack timeout of these partitions' subscriptions.
fn lock_timeout_ms(call: &Call<'_>, session: &ShareSession, keys: &[Key]) -> i32 {
    let topics =
        keys.chunk_by(|one, next| one.0 == next.0).filter_map(|keys| brokers::topic_id(call.broker, keys[0].0));
    let timeouts = topics.filter_map(|it| call.services.groups.shares.ack_timeout_ms(call.context, &session.group, it));
    timeouts.min().map_or(0, |ms| ms.try_into().unwrap_or(i32::MAX))
}

fn fetched(call: &Call<'_>, runs: &[Run]) -> share_fetch_response::PartitionData {
    use share_fetch_response::{AcquiredRecords, LeaderIdAndEpoch, PartitionData};
    let mut records = RecordWriter::with_capacity(runs.iter().map(|run| run.events.size()).sum());
    let mut acquired = Vec::new();
    for run in runs {
        let (stored_ms, offsets) =
            (run.stored_ms.unwrap_or_else(|| call.broker.runtime().wall_ms()), acquired::offsets(&run.range));
        run.iter().for_each(|(range, event)| records.push(range.offset, stored_ms, UNKNOWN, event));
        let range =
            AcquiredRecords::default().with_first_offset(offsets.start as i64).with_last_offset(offsets.end as i64 - 1);
        acquired.push(range.with_delivery_count(run.range.attempt.try_into().unwrap_or(i16::MAX)));
    }
    PartitionData::default()
        .with_current_leader(LeaderIdAndEpoch::default().with_leader_id(UNKNOWN).with_leader_epoch(UNKNOWN))
        .with_records(Some(call.carry(records.finish())))
        .with_acquired_records(acquired)
}

fn fetch_response(
    call: &Call<'_>,
    session: &ShareSession,
    mut acknowledged: Outcomes,
    mut taken: Taken,
) -> ShareFetchResponse {
    let keys: BTreeSet<Key> =
        acknowledged.keys().chain(taken.runs.keys()).chain(taken.refusals.keys()).copied().collect();
    let keys = Vec::from_iter(keys);
    let topics = keys.chunk_by(|one, next| one.0 == next.0).map(|keys| {
        let partitions = keys.iter().map(|key| {
            let mut data = fetched(call, &taken.runs.remove(key).unwrap_or_default()).with_partition_index(key.1);
            (data.error_code, data.error_message) = Refusal::told(&taken.refusals.remove(key).map_or(Ok(()), Err));
            (data.acknowledge_error_code, data.acknowledge_error_message) =
                Refusal::told(&acknowledged.remove(key).unwrap_or(Ok(())));
            data
        });
        share_fetch_response::ShareFetchableTopicResponse::default()
            .with_topic_id(keys[0].0)
            .with_partitions(partitions.collect())
    });
    let all = Vec::from_iter(session.partitions.iter().copied());
    ShareFetchResponse::default()
        .with_responses(topics.collect())
        .with_acquisition_lock_timeout_ms(lock_timeout_ms(call, session, &all))
}

async fn try_fetch(call: &Call<'_>, request: ShareFetchRequest) -> Result<ShareFetchResponse, Refusal> {
    let epoch = request.share_session_epoch;
    let mut session = ShareSession::resume(call, (request.group_id, request.member_id), epoch).await?;
    let mut acknowledgements = Vec::new();
    for topic in request.topics {
        for partition in topic.partitions {
            let (key, batches) =
                ((topic.topic_id, partition.partition_index), partition.acknowledgement_batches.into_iter());
            session.partitions.insert(key);
            acknowledgements
                .push((key, batches.map(|it| (it.first_offset, it.last_offset, it.acknowledge_types)).collect()));
        }
    }
    let acknowledged = session.acknowledge(call, acknowledgements).await;
    let mut moved = Vec::new();
    for forgotten in request.forgotten_topics_data {
        let topic = session.topic(call, forgotten.topic_id);
        for key in forgotten.partitions.into_iter().map(|index| (forgotten.topic_id, index)) {
            // The client acknowledges only at the leader, which gets the cursor once nothing is open here.
            if session.partitions.remove(&key) && pull::check_led(call, &topic, key.1).is_err() {
                moved.push(key);
            }
        }
    }
    session.give_up(call, moved).await;
    if session.partitions.len() > MOST_PARTITIONS {
        session.suspend(call, CLOSING).await;
        let detail = format!("a share session has at most {MOST_PARTITIONS} partitions");
        return Err(Refusal::new(ResponseError::ShareSessionLimitReached, detail));
    }
    let [records, bytes, wait_ms] =
        [request.max_records, request.max_bytes, request.max_wait_ms].map(|it| it.max(0) as usize);
    let taken = match epoch == CLOSING || request.is_renew_ack || records == 0 || bytes == 0 {
        true => Taken::default(),
        false => {
            pull::take(call, &mut session, Wanted { records, bytes, wait: Duration::from_millis(wait_ms as u64) }).await
        }
    };
    let response = fetch_response(call, &session, acknowledged, taken);
    session.suspend(call, epoch).await;
    Ok(response)
}

pub(crate) async fn share_fetch(call: &Call<'_>, request: ShareFetchRequest) -> ShareFetchResponse {
    let response = try_fetch(call, request).await;
    let (code, message) = Refusal::told(&response);
    response.unwrap_or_default().with_error_code(code).with_error_message(message)
}

async fn try_acknowledge(
    call: &Call<'_>,
    request: ShareAcknowledgeRequest,
) -> Result<ShareAcknowledgeResponse, Refusal> {
    use share_acknowledge_response::{LeaderIdAndEpoch, PartitionData, ShareAcknowledgeTopicResponse};
    let epoch = request.share_session_epoch;
    if epoch == OPENING {
        return Err(Refusal::new(ResponseError::InvalidShareSessionEpoch, "only a fetch opens a session"));
    }
    let mut session = ShareSession::resume(call, (request.group_id, request.member_id), epoch).await?;
    let acknowledgements = request.topics.into_iter().flat_map(|topic| {
        topic.partitions.into_iter().map(move |partition| {
            let batches = partition.acknowledgement_batches.into_iter();
            let batches = batches.map(|it| (it.first_offset, it.last_offset, it.acknowledge_types));
            ((topic.topic_id, partition.partition_index), batches.collect())
        })
    });
    let outcomes = session.acknowledge(call, acknowledgements.collect()).await;
    let keys: Vec<Key> = outcomes.keys().copied().collect();
    let topics = keys.chunk_by(|one, next| one.0 == next.0).map(|keys| {
        let partitions = keys.iter().map(|key| {
            let (code, message) = Refusal::told(&outcomes[key]);
            let leader = LeaderIdAndEpoch::default().with_leader_id(UNKNOWN).with_leader_epoch(UNKNOWN);
            let data = PartitionData::default().with_partition_index(key.1).with_current_leader(leader);
            data.with_error_code(code).with_error_message(message)
        });
        ShareAcknowledgeTopicResponse::default().with_topic_id(keys[0].0).with_partitions(partitions.collect())
    });
    let timeout_ms = if call.version >= 2 { lock_timeout_ms(call, &session, &keys) } else { 0 };
    session.suspend(call, epoch).await;
    Ok(ShareAcknowledgeResponse::default()
        .with_responses(topics.collect())
        .with_acquisition_lock_timeout_ms(timeout_ms))
}

pub(crate) async fn share_acknowledge(call: &Call<'_>, request: ShareAcknowledgeRequest) -> ShareAcknowledgeResponse {
    let response = try_acknowledge(call, request).await;
    let (code, message) = Refusal::told(&response);
    response.unwrap_or_default().with_error_code(code).with_error_message(message)
}
