//! Fetch: the records of partitions that this core leads, from any offset, waiting for them if the client asks.
//!
//! A fetch holds memory only while it reads and sends. It keeps no session, so each request lists all its partitions.

use std::time::{Duration, Instant};

use futures_util::future::select_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use weirline_broker::{Action, Chunk, PartitionLog, Problem, TopicInfo};
use weirline_io::{timeout, yield_if_needed};
use weirline_record::Offset;

use crate::brokers::{self, Finder};
use crate::call::Call;
use crate::errors::{self, Refusal};
use crate::records::RecordWriter;

const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// What a fetch may take however many others there are.
const LEAST_BYTES: usize = 256 << 10;
/// A read gives whole stored batches, however little is asked for. This is the size of a usual one.
const READ_BYTES: usize = 1 << 20;

/// One partition of a fetch.
struct Source {
    index: i32,
    log: Result<PartitionLog, ResponseError>,
    /// The offset that was asked for, or beyond it if the events there cannot be read.
    from: Offset,
    /// `from` has passed offsets without events, and the client has yet to be told.
    has_skipped: bool,
    most_bytes: usize,
    records: RecordWriter,
    /// The offset after `records`.
    next: Offset,
}

pub(crate) async fn fetch(call: &Call<'_>, request: FetchRequest) -> FetchResponse {
    let mut response = FetchResponse::default();
    if request.session_epoch > 0 {
        return response.with_error_code(ResponseError::FetchSessionIdNotFound.code());
    }
    let deadline = Instant::now() + Duration::from_millis(request.max_wait_ms.max(0) as u64).min(LONGEST_WAIT);
    let (mut finder, mut sources) = (Finder::new(call, Action::Consume), Vec::new());
    for asked in &request.topics {
        let topic = finder.find(&asked.topic, asked.topic_id).await;
        for partition in &asked.partitions {
            sources.push(Source::open(call, &topic, partition).await);
        }
    }
    let (least_bytes, most_bytes) = (request.min_bytes.max(0) as usize, request.max_bytes.max(1) as usize);
    gather(call, &mut sources, least_bytes.min(most_bytes), most_bytes, deadline).await;

    let mut sources = sources.into_iter();
    for asked in request.topics {
        let partitions = sources.by_ref().take(asked.partitions.len()).map(|source| source.into_data(call));
        let topic = FetchableTopicResponse::default().with_topic(asked.topic).with_topic_id(asked.topic_id);
        response.responses.push(topic.with_partitions(partitions.collect()));
    }
    response
}

/// Fills `sources` once they have `least_bytes`, one of them has an error, or the time is up.
async fn gather(call: &Call<'_>, sources: &mut [Source], least_bytes: usize, most_bytes: usize, deadline: Instant) {
    let mut wanted_events = u64::from(least_bytes > 0);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let is_in_time = call.unless_interrupted(timeout(left, await_events(sources, wanted_events))).await.flatten();
        let (bytes, is_all) = fill(call, sources, most_bytes).await;
        let has_error = sources.iter().any(|source| source.log.is_err());
        if bytes >= least_bytes || !is_all || has_error || is_in_time.is_none() || left.is_zero() {
            return;
        }
        // The size of events is known only by reading them. So they are read again when there seem to be enough, or
        // twice as many, and no memory is held in between.
        let events: u64 = sources.iter().map(|source| source.next.0 - source.from.0).sum();
        wanted_events = (events * least_bytes as u64 / bytes.max(1) as u64).min(2 * events).max(events + 1);
        sources.iter_mut().for_each(Source::discard);
        call.release_answer_memory();
    }
}

async fn await_events(sources: &mut [Source], wanted: u64) {
    loop {
        sources.iter_mut().for_each(Source::check_leader);
        let events: u64 = sources.iter().map(Source::unread).sum();
        if events >= wanted || sources.iter().any(|source| source.log.is_err()) {
            return;
        }
        if sources.is_empty() {
            return std::future::pending().await;
        }
        select_all(sources.iter().flat_map(|source| &source.log).map(PartitionLog::changed)).await;
    }
}

/// Says how many bytes it has read, and whether that is all there was.
async fn fill(call: &Call<'_>, sources: &mut [Source], most_bytes: usize) -> (usize, bool) {
    let ready = sources.iter().filter(|source| source.unread() > 0);
    let wanted = ready.map(|source| source.most_bytes).sum::<usize>().min(most_bytes);
    if wanted == 0 {
        return (0, true);
    }
    let room = call.answer_memory(wanted.min(LEAST_BYTES), wanted).await;
    let (mut bytes, mut is_all) = (0, true);
    call.connection.fetches.update(|fetches| fetches.wrapping_add(1));
    let (later, first) = sources.split_at_mut(call.connection.fetches.get() % sources.len());
    for source in first.iter_mut().chain(later).filter(|source| source.unread() > 0) {
        let limit = room.saturating_sub(bytes).min(source.most_bytes);
        // The last of the room is not worth a read, which would be repeated for the rest of the same batch.
        if bytes > 0 && limit < source.most_bytes.min(room / 4).max(1) {
            return (bytes, false);
        }
        match source.read(call, limit, bytes == 0).await {
            Ok(has_all) => is_all &= has_all,
            Err(problem) => source.log = Err(errors::of_topic(&problem)),
        }
        bytes += source.records.len();
        yield_if_needed().await;
    }
    (bytes, is_all)
}

impl Source {
    async fn open(call: &Call<'_>, topic: &Result<TopicInfo, Refusal>, asked: &FetchPartition) -> Source {
        let from = Offset(asked.fetch_offset as u64);
        let in_range = async {
            let log = brokers::led_log(call, topic, asked.partition, asked.current_leader_epoch)?;
            // A client that is told so jumps to an end of the log. A deposed leader's end is too low to go by.
            if from < log.start()
                || from > log.end() && from > log.confirmed_end().await.map_err(|problem| errors::of_topic(&problem))?
            {
                return Err(ResponseError::OffsetOutOfRange);
            }
            Ok(log)
        };
        let (log, most_bytes) = (in_range.await, asked.partition_max_bytes.max(1) as usize);
        let records = RecordWriter::with_capacity(0);
        Source { index: asked.partition, log, from, has_skipped: false, most_bytes, records, next: from }
    }

    fn unread(&self) -> u64 {
        self.log.as_ref().map_or(0, |log| log.end().0.saturating_sub(self.from.0))
    }

    fn check_leader(&mut self) {
        if self.log.as_ref().is_ok_and(|log| !log.is_led()) {
            self.log = Err(ResponseError::NotLeaderOrFollower);
        }
    }

    fn discard(&mut self) {
        (self.records, self.next) = (RecordWriter::with_capacity(0), self.from);
    }

    /// Reads up to `limit`, or one record of any size if it `must_progress`. Says whether it reached the end.
    async fn read(&mut self, call: &Call<'_>, limit: usize, must_progress: bool) -> Result<bool, Problem> {
        let Ok(log) = self.log.clone() else { return Ok(true) };
        let mut reading = call.server.read_memory.open(call.context.payer().map(|tenant| tenant.0));
        reading.reserve(limit.max(READ_BYTES)).await;
        loop {
            let chunk = log.read(self.next, limit).await?;
            if self.from < log.start() {
                self.log = Err(ResponseError::OffsetOutOfRange);
                return Ok(true);
            }
            self.next = self.next.max(chunk.start_offset);
            self.records.reserve_for(chunk.batches.iter().map(|stored| &stored.batch), limit);
            if !self.copy(call, &chunk, brokers::epoch(log.epoch()), limit, must_progress) {
                return Ok(false);
            }
            self.next = self.next.max(chunk.next_offset);
            if !self.records.is_empty() {
                return Ok(self.next >= chunk.end_offset);
            }
            self.has_skipped |= self.next > self.from;
            self.from = self.next;
            if self.next >= chunk.end_offset {
                return Ok(true);
            }
            yield_if_needed().await;
        }
    }

    /// Says whether all of `chunk` had room.
    fn copy(&mut self, call: &Call<'_>, chunk: &Chunk, epoch: i32, limit: usize, must_progress: bool) -> bool {
        let mut batches = chunk.batches.iter().skip(1).peekable();
        for (first, stored_ms, block) in chunk.blocks_from(self.next) {
            // A batch that is cut must be read again, so only one that is larger than the limit is.
            let begun = batches.next_if(|stored| stored.offset == first);
            if begun.is_some_and(|stored| !self.records.is_empty() && self.records.len() + stored.batch.size() > limit)
            {
                return false;
            }
            let events = match block.open() {
                Ok(events) => events,
                Err(error) => {
                    let (count, partition) = (block.count(), self.index);
                    call.server.skipped_events.update(|skipped| skipped + u64::from(count));
                    call.server.warn(format_args!(
                        "a Kafka fetch skips {count} events from offset {first} of partition {partition}: {error}"
                    ));
                    self.next = first + count.into();
                    continue;
                }
            };
            for (event, offset) in events.iter().zip((0..).map(|at| first + at)) {
                if self.records.len() + event.size() > limit && !(must_progress && self.records.is_empty()) {
                    return false;
                }
                self.records.push(offset, stored_ms, epoch, event);
                self.next = offset + 1;
            }
        }
        true
    }

    fn into_data(mut self, call: &Call<'_>) -> PartitionData {
        if let Some(log) = self.log.as_ref().ok().filter(|_| self.has_skipped && self.records.is_empty()) {
            self.records.skip_to(self.from, brokers::epoch(log.epoch()));
        }
        let data = PartitionData::default().with_partition_index(self.index).with_aborted_transactions(None);
        match self.log {
            Ok(log) => data
                .with_high_watermark(log.end().0 as i64)
                .with_last_stable_offset(log.end().0 as i64)
                .with_log_start_offset(log.start().0 as i64)
                .with_records(Some(call.carry(self.records.finish()))),
            Err(error) => data.with_high_watermark(-1).with_error_code(error.code()),
        }
    }
}
