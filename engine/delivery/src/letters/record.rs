//! A record of a dead-letter log: the event, untouched, with where it came from and why it is here.
//!
//! It is stored as an event of its own, so that the log is replicated and backed up like any other. That event's data is
//! a version (1 byte), a postcard head, and the encoded event. Its `correlationid` is the event's `id`, so that the log's
//! index finds it.

use std::sync::Arc;

use weirline_core::Problem;
use weirline_record::{
    Block, Data, Event, EventBuilder, EventRef, Events, KafkaBatchBuilder, Limits, Offset, PartitionId, ProducerId,
    SubscriberId,
};

use crate::dispatcher::KafkaRecord;

const VERSION: u8 = 2;

#[derive(Clone, Debug)]
pub struct LetterRecord {
    pub subscriber: SubscriberId,
    pub partition: PartitionId,
    pub offset: Offset,
    pub attempts: u32,
    pub reason: Arc<str>,
    /// When it became a dead letter, in milliseconds since 1970.
    pub time_ms: u64,
    pub event: Event,
    pub kafka: Option<KafkaRecord>,
}

impl LetterRecord {
    pub fn encode(&self) -> Result<Event, Problem> {
        let head =
            (self.subscriber, self.partition, self.offset, self.attempts, &self.reason, self.time_ms, &self.kafka);
        let mut data = postcard::to_extend(&head, vec![VERSION]).expect("a Vec takes any length");
        data.extend_from_slice(self.event.bytes());
        let stored = EventBuilder::new("-", "-", "letter").attribute("correlationid", self.event.view().id());
        Ok(stored.data(Data::Bytes(&data)).build(&Limits::FORMAT)?)
    }

    /// The event is a copy, since the letters of one cursor lie scattered and each would keep a whole read alive.
    pub fn decode(stored: EventRef<'_>) -> Result<LetterRecord, Problem> {
        let unreadable =
            |cause: &dyn std::fmt::Display| Problem::unavailable(format!("a dead letter cannot be read: {cause}"));
        let (head, event) = match stored.data().bytes().split_first() {
            Some((&VERSION, body)) => postcard::take_from_bytes(body).map_err(|error| unreadable(&error))?,
            other => {
                let version = other.map_or(0, |(&version, _)| version);
                return Err(unreadable(&format_args!("it has version {version}, and this build reads {VERSION}")));
            }
        };
        let (subscriber, partition, offset, attempts, reason, time_ms, kafka) = head;
        let event = Event::validate(event.to_vec().into(), &Limits::FORMAT).map_err(|error| unreadable(&error))?;
        Ok(LetterRecord { subscriber, partition, offset, attempts, reason, time_ms, event, kafka })
    }

    /// The event as it was stored in its partition.
    pub(crate) fn into_block(self) -> Result<Block, Problem> {
        let Some(kafka) = &self.kafka else { return Ok(Events::from(self.event).into()) };
        let mut batch = KafkaBatchBuilder::with_capacity(self.event.bytes().len() + kafka.bytes(), &Limits::FORMAT);
        batch.push_event(self.event.view(), kafka.fields())?;
        let batch = batch.finish(ProducerId(0), 0);
        let block = batch.blocks().next();
        Ok(block.expect("a batch of one event has a block"))
    }
}
