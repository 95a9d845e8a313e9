//! Produce: each partition's records become one batch of events, which is stored whole or refused whole.
//!
//! Every `acks` that takes an answer gets it once a majority has synced the batch.

use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, MaybeDone, join_all, maybe_done};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::PartitionProduceData;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use weirline_broker::{Action, Code, Context, Reservation, Scope, TopicInfo, TopicKey};
use weirline_io::yield_if_needed;
use weirline_record::Offset;

use crate::answer::Answer;
use crate::answers::Answers;
use crate::brokers::{self, Finder};
use crate::call::Call;
use crate::errors::{Close, Refusal};
use crate::records::Destination;
use crate::request::Request;
use crate::transactions;

/// A connection reads no further request while those that are unanswered weigh more. One weighs as many partitions as it
/// names, and at least [`LEAST_WEIGHT`].
pub(crate) const WINDOW: usize = 1024;
const LEAST_WEIGHT: usize = 4;
const MOST_PARTITIONS: usize = 8192;
/// The first version with today's record batches. Older ones are listed only because librdkafka compresses by that.
const FIRST_VERSION: i16 = 3;

/// The batch's first offset, and that of its log.
type Outcome = Result<(Offset, Offset), Refusal>;
type Append = MaybeDone<LocalBoxFuture<'static, Outcome>>;

/// The batches of one request, and the core's publish memory that they hold.
struct Appends<'a> {
    call: &'a Call<'a>,
    all: Vec<Append>,
    memory: Reservation,
    frame_bytes: usize,
    /// Of the batches that have not been waited for.
    batch_bytes: usize,
}

/// Gives each batch its place in its log, and leaves the answer to `answers`. `memory` covers the request's frame.
pub(crate) async fn produce(
    call: &Call<'_>,
    context: Rc<Context>,
    mut request: Request,
    (memory, frame_bytes): (Reservation, usize),
    answers: &Answers,
) -> Result<(), Close> {
    if call.version < FIRST_VERSION {
        return Err(Close::Because("it produces in the format of Kafka before 0.11; set a newer api.version".into()));
    }
    let ProduceRequest { acks, transactional_id, topic_data, .. } = request.decode()?;
    let partitions: usize = topic_data.iter().map(|topic| topic.partition_data.len().max(1)).sum();
    if partitions > MOST_PARTITIONS {
        return Err(Close::Because(format!("its produce request names more than {MOST_PARTITIONS} partitions")));
    }
    let refusal = match transactional_id {
        Some(_) => Some(Refusal::new(transactions::refuse(call).0, transactions::REFUSAL)),
        None if (-1..=1).contains(&acks) => None,
        None => Some(Refusal::new(ResponseError::InvalidRequiredAcks, "acks must be 0, 1 or all")),
    };
    let mut appends = Appends { call, all: Vec::with_capacity(partitions), memory, frame_bytes, batch_bytes: 0 };
    let (mut finder, mut response) = (Finder::new(call, Action::Publish), ProduceResponse::default());
    for sent in topic_data {
        let topic = match &refusal {
            Some(refusal) => Err(refusal.clone()),
            None => finder.find(&sent.name, sent.topic_id).await,
        };
        // The name is copied, so that it does not keep the frame.
        let mut answer = TopicProduceResponse::default().with_topic_id(sent.topic_id);
        answer.name.0 = sent.name.to_string().into();
        for data in sent.partition_data {
            answer.partition_responses.push(PartitionProduceResponse::default().with_index(data.index));
            let (partition, records) = ((&sent.name, sent.topic_id, data.index), data.records.as_deref());
            let led = |topic| call.broker.directory().log(topic, brokers::partition_of(topic, data.index).ok()?).ok();
            let epoch = topic.as_ref().ok().and_then(led).map(|log| log.epoch());
            let is_excused = call.connection.pipelines.excuses_gap(partition, records.unwrap_or_default(), epoch);
            let append = match &topic {
                Ok(topic) => appends.begin(topic, data, is_excused).await,
                Err(refusal) => Err(refusal.clone()),
            };
            appends.all.push(append.map_or_else(|refusal| MaybeDone::Done(Err(refusal)), maybe_done));
            yield_if_needed().await;
        }
        response.responses.push(answer);
    }
    let Appends { all: mut appends, mut memory, batch_bytes, .. } = appends;
    memory.try_resize(batch_bytes);

    let (broker, correlation_id, version) = (call.broker.clone(), request.header.correlation_id, call.version);
    answers.send_later(partitions.max(LEAST_WEIGHT), async move {
        join_all(&mut appends).await;
        drop(memory);
        let answers = response.responses.iter_mut().flat_map(|topic| &mut topic.partition_responses);
        for (answer, append) in answers.zip(appends) {
            let MaybeDone::Done(outcome) = append else { unreachable!("each has been waited for") };
            (answer.error_code, answer.error_message) = Refusal::told(&outcome);
            (answer.base_offset, answer.log_start_offset) = match outcome {
                Ok((first, start)) => (first.0 as i64, start.0 as i64),
                // A closed connection is all that tells such a producer to look for the leader again.
                Err(Refusal { detail, .. }) if acks == 0 => {
                    return Err(Close::Because(format!("records that it sent with acks=0 are refused: {detail}")));
                }
                Err(_) => (-1, -1),
            };
        }
        let throttle = broker.access().quotas.debt(&context);
        response.throttle_time_ms = throttle.as_millis().try_into().unwrap_or(i32::MAX);
        (acks != 0).then(|| Answer::encode(correlation_id, version, &response, Default::default())).transpose()
    });
    Ok(())
}

impl Appends<'_> {
    /// With `is_excused`, a gap before the batch is not called the producer's mistake.
    async fn begin(
        &mut self,
        topic: &TopicInfo,
        data: PartitionProduceData,
        is_excused: bool,
    ) -> Result<LocalBoxFuture<'static, Outcome>, Refusal> {
        let (Call { broker, context, server, .. }, records) = (self.call, data.records.unwrap_or_default());
        let partition = brokers::partition_of(topic, data.index)?;
        let log = broker.directory().log(topic, partition)?;
        let start = log.start();
        let is_stray = |key: &[u8]| topic.is_broken_by(key, partition);
        let (limits, random) = (broker.limits(), broker.runtime().random());
        let destination = Destination { topic: topic.name(), is_stray: &is_stray, limits, random };
        let transcode = || server.transcoder.borrow_mut().transcode(&records, &destination);

        // The batches take the frame's place, and are often a little larger. Far more, as from a codec, is reserved
        // before it is kept.
        let mut transcoded = transcode()?;
        let bytes = transcoded.batch.bytes().len();
        if self.batch_bytes + bytes > 2 * self.frame_bytes
            && !self.memory.try_resize(self.frame_bytes + self.batch_bytes + bytes)
            || self.batch_bytes > limits.batch_bytes
        {
            drop(transcoded);
            join_all(&mut self.all).await;
            self.batch_bytes = 0;
            self.memory.resize(self.frame_bytes + bytes).await;
            transcoded = transcode()?;
        }
        if transcoded.has_stray_key {
            // That ends the topic's order by key for good, and the producer may have heard of new partitions first.
            broker.directory().catch_up().await;
            let now = broker.directory().topic(context, TopicKey::Id(topic.id()), Action::Publish, Scope::Topic)?;
            if now.partitions() != topic.partitions() {
                let detail = "the topic has just been given more partitions";
                return Err(Refusal::new(ResponseError::NotLeaderOrFollower, detail));
            }
        }
        self.batch_bytes += bytes;
        let stored = broker.publisher().publish_records(
            context,
            topic.id(),
            partition,
            transcoded.batch,
            transcoded.has_stray_key,
        );
        let outcome = async move {
            let stored = stored.await;
            // A client that is told so begins a new epoch, and sends again what may be stored. A deposed leader has
            // missed the producer's later batches, and must not say it.
            if stored.as_ref().is_err_and(|problem| problem.code == Code::OutOfSequence) {
                if is_excused {
                    return Err(Refusal::new(
                        ResponseError::NotLeaderOrFollower,
                        "the batch before this one was not stored",
                    ));
                }
                log.confirmed_end().await?;
            }
            Ok((stored?.offset, start))
        };
        Ok(outcome.boxed_local())
    }
}
