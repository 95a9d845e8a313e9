//! What a Kafka record has besides an event's attributes and data, and the builder of a batch of such records.

use crate::batch_builder::Pushed;
use crate::layout::{self, Field};
use crate::shape::{KEY_FOLLOWS, KEY_IS_PARTITION_KEY, KEY_NULL, KafkaPart};
use crate::{Batch, BatchBuilder, BatchError, Data, EventError, EventRef, Limits, ProducerId, check};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KafkaFields<'a> {
    pub timestamp_ms: i64,
    /// `None` is the null key, which is not the empty one.
    pub key: Option<&'a [u8]>,
    /// As the adapter has encoded them. Nothing else reads them.
    pub headers: &'a [u8],
}

impl<'a> KafkaFields<'a> {
    /// For an event with these attributes. The time is left for its shape to fix.
    #[inline]
    pub(crate) fn part<'b>(self, mut optional: impl Iterator<Item = Field<'b>>) -> KafkaPart<'a> {
        let (key_code, key) = match self.key {
            None => (KEY_NULL, &[][..]),
            Some(key) if optional.any(|it| it.name == b"partitionkey" && it.value == key) => {
                (KEY_IS_PARTITION_KEY, &[][..])
            }
            Some(key) => (KEY_FOLLOWS + key.len() as u64, key),
        };
        KafkaPart { after_base_ms: 0, key_code, key, headers: self.headers }
    }
}

/// An event's parts, borrowed and not yet checked.
#[derive(Clone, Copy, Debug)]
pub struct Draft<'a> {
    pub id: &'a str,
    pub source: &'a str,
    pub event_type: &'a str,
    /// Names in lower case and in order, each with a string.
    pub optional: &'a [(&'a str, &'a str)],
    pub data: Data<'a>,
}

/// Gathers Kafka records into a batch, and checks each, so that the batch needs no validation.
pub struct KafkaBatchBuilder {
    builder: BatchBuilder,
    limits: Limits,
}

impl KafkaBatchBuilder {
    /// With room for records whose sizes add up to `event_bytes`.
    pub fn with_capacity(event_bytes: usize, limits: &Limits) -> KafkaBatchBuilder {
        KafkaBatchBuilder { builder: BatchBuilder::with_capacity(event_bytes), limits: *limits }
    }

    /// A record that is refused leaves the batch as it was.
    #[inline]
    pub fn push(&mut self, draft: Draft<'_>, fields: KafkaFields<'_>) -> Result<(), BatchError> {
        let Draft { id, source, event_type, optional, data } = draft;
        let optional = optional.iter().map(|(name, value)| Field {
            name: name.as_bytes(),
            kind: layout::STRING,
            value: value.as_bytes(),
        });
        let required = [id, source, event_type].map(str::as_bytes);
        let size = layout::HEADER_BYTES
            + required.iter().map(|text| text.len()).sum::<usize>()
            + optional.clone().map(|it| layout::TABLE_ENTRY_BYTES + it.name.len() + it.value.len()).sum::<usize>()
            + data.bytes().len();
        self.add(Pushed { required, optional, data_kind: data.kind(), data: data.bytes(), size }, fields)
    }

    /// For a record that has been parsed as an event.
    pub fn push_event(&mut self, event: EventRef<'_>, fields: KafkaFields<'_>) -> Result<(), BatchError> {
        self.add(Pushed::of(event), fields)
    }

    pub fn count(&self) -> u32 {
        self.builder.count()
    }

    pub fn finish(self, producer: ProducerId, sequence: u64) -> Batch {
        self.builder.finish(producer, sequence)
    }

    #[inline(always)]
    fn add<'a>(
        &mut self,
        event: Pushed<'a, impl Iterator<Item = Field<'a>> + Clone>,
        fields: KafkaFields<'_>,
    ) -> Result<(), BatchError> {
        let (limits, part) = (&self.limits, fields.part(event.optional.clone()));
        let size = event.size + part.key.len() + part.headers.len();
        let check = || -> Result<(), EventError> {
            check::event_size(size, limits)?;
            check::attribute_count(event.optional.clone().count() + layout::REQUIRED_ATTRIBUTES, limits)?;
            check::attributes(event.required, event.optional.clone(), false, limits)
        };
        check().map_err(|cause| BatchError::Event { index: self.builder.count(), cause })?;
        if self.builder.len() + size > limits.batch_bytes {
            return Err(BatchError::TooLarge { size: self.builder.len() + size, limit: limits.batch_bytes });
        }
        self.builder.add(event, Some(fields));
        Ok(())
    }
}
