//! A Kafka producer's records for one partition. Its choice of the partition stands, and the batch is never changed.

use weirline_control::Topic;
use weirline_core::Problem;
use weirline_partition::{Appended, Dedup, Notes, Partitions};
use weirline_record::{Attributes, Batch, DELIVER_AFTER, PartitionId};

use super::{Line, Publication, Submitted, Timing};

pub(super) struct Records {
    partition: PartitionId,
    batch: Batch,
    notes: Notes,
}

impl Records {
    pub fn new(topic: &Topic, partition: PartitionId, batch: Batch) -> Records {
        Records { partition, batch, notes: Notes::new(topic) }
    }
}

impl Publication for Records {
    const IS_PACED: bool = true;
    type Stored = Appended;

    fn size(&self) -> (usize, usize) {
        (self.batch.count() as usize, self.batch.size())
    }

    fn timing(&self) -> Timing {
        if self.batch.may_have(DELIVER_AFTER) { Timing::Refuses("Kafka's protocol") } else { Timing::Absent }
    }

    fn submitted(&self) -> Submitted {
        Submitted::Blocks(self.batch.blocks().collect())
    }

    fn place(
        &mut self,
        _: &Partitions,
        _: &Topic,
        mut check: impl FnMut(Attributes<'_>, u32) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        self.batch.iter().zip(0..).try_for_each(|(event, index)| {
            self.notes.note(event);
            check(event, index)
        })
    }

    fn line(&self, topic: &Topic) -> Option<Line> {
        Some((topic.group(self.partition), self.batch.producer()))
    }

    fn append(
        self,
        partitions: &Partitions,
        topic: &Topic,
    ) -> Result<impl Future<Output = Result<Appended, Problem>> + 'static + use<>, Problem> {
        Ok(partitions
            .appender
            .append_noted(topic.group(self.partition), self.batch, Dedup::Identity, self.notes)?
            .committed())
    }
}
