//! A batch that its producer has built for one partition, and sent to the core that leads it. It is never copied.

use bytes::Bytes;
use weirline_control::Topic;
use weirline_core::{Code, Problem};
use weirline_partition::{Appended, Dedup, Partitions};
use weirline_record::{Batch, EventRef, Limits, PartitionId, partition_for_key};

use super::{Line, Publication};

pub(super) struct ProducerBatch {
    partition: PartitionId,
    batch: Batch,
}

impl ProducerBatch {
    pub fn validate(topic: &Topic, partition: PartitionId, batch: Bytes, limits: &Limits) -> Result<Self, Problem> {
        if partition.0 >= topic.partition_count() {
            return Err(Problem::invalid(format!("topic {:?} has no partition {partition}", topic.name)));
        }
        Ok(ProducerBatch { partition, batch: Batch::validate(batch, limits)? })
    }
}

impl Publication for ProducerBatch {
    const IS_PACED: bool = true;
    type Stored = Appended;

    fn size(&self) -> (usize, usize) {
        (self.batch.count() as usize, self.batch.bytes().len())
    }

    fn place(
        &mut self,
        _: &Partitions,
        topic: &Topic,
        mut check: impl FnMut(EventRef<'_>, u32) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let (partition, count) = (self.partition, topic.partition_count());
        for (event, index) in self.batch.iter().zip(0..) {
            check(event, index)?;
            // Order within a key rests on every producer using the one hash.
            let home = event.partition_key().map_or(partition, |key| partition_for_key(key, count));
            if home != partition {
                let detail = format!("its partitionkey belongs to partition {home}, not {partition}");
                return Err(Problem::new(Code::InvalidEvent, detail).at_event(index));
            }
        }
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
        Ok(partitions.appender.append(topic.group(self.partition), self.batch, Dedup::Identity)?.committed())
    }
}
