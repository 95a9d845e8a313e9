//! A batch that its producer has built for one partition, and sent to the core that leads it. It is never copied.

use bytes::Bytes;
use weirline_control::Topic;
use weirline_core::{Code, Problem};
use weirline_partition::{Appended, Dedup, Notes, Partitions, other_home};
use weirline_record::{Attributes, Batch, DELIVER_AFTER, Limits, PartitionId};

use super::{Line, Publication, Submitted, Timing};

pub(super) struct ProducerBatch {
    partition: PartitionId,
    batch: Batch,
    limits: Limits,
    notes: Notes,
    may_schedule: bool,
}

impl ProducerBatch {
    /// Its events are checked when it is placed.
    pub fn verify(
        topic: &Topic,
        partition: PartitionId,
        batch: Bytes,
        limits: &Limits,
        may_schedule: bool,
    ) -> Result<Self, Problem> {
        if partition.0 >= topic.partition_count() {
            return Err(Problem::invalid(format!("topic {:?} has no partition {partition}", topic.name)));
        }
        let batch = Batch::verify(batch, limits)?;
        // Kafka's consumers are given a record's headers in place of the attributes that were checked.
        if batch.is_kafka() {
            return Err(Problem::new(
                Code::InvalidEvent,
                "a batch of Kafka records is taken only over Kafka's protocol",
            ));
        }
        let notes = if may_schedule { Notes::new(topic) } else { Notes::new(topic).immediate() };
        Ok(ProducerBatch { partition, batch, limits: *limits, notes, may_schedule })
    }
}

impl Publication for ProducerBatch {
    const IS_PACED: bool = true;
    type Stored = Appended;

    fn size(&self) -> (usize, usize) {
        (self.batch.count() as usize, self.batch.size().max(self.batch.bytes().len()))
    }

    fn timing(&self) -> Timing {
        match self.may_schedule {
            _ if !self.batch.may_have(DELIVER_AFTER) => Timing::Absent,
            true => Timing::Schedules,
            false => Timing::Refuses("the Publish frame of protocol version 1"),
        }
    }

    fn submitted(&self) -> Submitted {
        Submitted::Blocks(self.batch.blocks().collect())
    }

    fn place(
        &mut self,
        _: &Partitions,
        topic: &Topic,
        mut check: impl FnMut(Attributes<'_>, u32) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let mut is_at_home = true;
        self.batch.check_events(&self.limits, |event, index| {
            check(event, index)?;
            // Order within a key rests on every producer using the one hash. The leader refuses the batch, unless it is
            // the repeat of one that was stored before the topic grew.
            is_at_home &= other_home(topic, self.partition, event).is_none();
            self.notes.note(event);
            Ok::<_, Problem>(())
        })?;
        self.notes.note_routing(topic, is_at_home);
        Ok(())
    }

    fn line(&self, topic: &Topic) -> Option<Line> {
        Some((topic.group(self.partition), self.batch.producer()))
    }

    fn append(
        self,
        partitions: &Partitions,
        topic: &Topic,
    ) -> Result<impl Future<Output = Result<Appended, Problem>> + 'static + use<>, Problem> {
        let group = topic.group(self.partition);
        Ok(partitions.appender.append_noted(group, self.batch, Dedup::Identity, self.notes)?.committed())
    }
}
