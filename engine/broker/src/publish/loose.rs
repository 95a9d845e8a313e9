//! Events that are in no batch, such as HTTP's. This core makes a batch for each partition, and sends it to the leader.

use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::future::{Either, join_all};
use weirline_control::Topic;
use weirline_core::Problem;
use weirline_partition::{Dedup, Partitions, Writer};
use weirline_record::{Attributes, BatchBuilder, Event, partition_for_identity};
use weirline_replica::GroupId;

use super::{Line, Numbered, Publication, Stored, Timing};

/// One for each event, in input order.
type Results = Vec<Result<Stored, Rc<Problem>>>;

pub(super) struct Loose {
    events: Vec<Event>,
    dedup: Dedup,
    /// Without it, each batch goes under a producer id of this core.
    numbered: Option<Numbered>,
    /// Each partition's events, by their places in the input.
    shares: BTreeMap<GroupId, Vec<usize>>,
}

impl Loose {
    pub fn new(events: Vec<Event>, dedup: Dedup) -> Loose {
        Loose { events, dedup, numbered: None, shares: BTreeMap::new() }
    }

    pub fn numbered(self, numbered: Option<Numbered>) -> Loose {
        Loose { numbered, ..self }
    }

    async fn store(self, writer: Rc<Writer>) -> Result<Results, Problem> {
        let Loose { events, dedup, numbered, shares } = self;
        let append = |(&group, indexes): (&GroupId, &Vec<usize>)| {
            let mut builder =
                BatchBuilder::with_capacity(indexes.iter().map(|&index| events[index].bytes().len()).sum());
            indexes.iter().for_each(|&index| builder.push(events[index].view()));
            let Some(numbered) = numbered else {
                let build = |producer, sequence| builder.finish(producer, sequence);
                return Either::Left(writer.append_with(group, dedup, build));
            };
            let sequence = numbered.sequence(indexes.iter().map(|&index| events[index].view()));
            Either::Right(writer.forward(group, dedup, builder.finish(numbered.producer, sequence)))
        };
        let appends: Vec<_> = shares.iter().map(append).collect();
        let mut results = vec![None; events.len()];
        drop(events);
        for ((&GroupId { partition, .. }, indexes), answer) in shares.iter().zip(join_all(appends).await) {
            let answer = answer.map_err(Rc::new);
            for (at, &index) in indexes.iter().enumerate() {
                let position = answer.as_ref().map(|appended| appended.position(at)).map_err(Rc::clone);
                let scheduled = answer.as_ref().is_ok_and(|appended| appended.is_scheduled(at));
                results[index] =
                    Some(position.map(|(offset, duplicate)| Stored { partition, offset, duplicate, scheduled }));
            }
        }
        Ok(results.into_iter().flatten().collect())
    }
}

impl Publication for Loose {
    const IS_PACED: bool = false;
    type Stored = Results;

    fn size(&self) -> (usize, usize) {
        (self.events.len(), self.events.iter().map(|event| event.bytes().len()).sum())
    }

    fn timing(&self) -> Timing {
        Timing::Schedules
    }

    fn place(
        &mut self,
        partitions: &Partitions,
        topic: &Topic,
        mut check: impl FnMut(Attributes<'_>, u32) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let count = topic.partition_count();
        let mut keyless = self.numbered.map(|numbered| numbered.keyless_partition(count));
        for (index, event) in self.events.iter().map(|event| event.view().head()).enumerate() {
            check(event, index as u32)?;
            let partition = match event.partition_key() {
                Some(key) => topic.settings.key_hash.partition(key.as_bytes(), count),
                None if topic.settings.dedup_window_ms > 0 => partition_for_identity(event.source(), event.id(), count),
                None => *keyless.get_or_insert_with(|| partitions.writer.keyless_partition(topic)),
            };
            self.shares.entry(topic.group(partition)).or_default().push(index);
        }
        Ok(())
    }

    fn line(&self, _: &Topic) -> Option<Line> {
        None
    }

    fn append(
        self,
        partitions: &Partitions,
        _: &Topic,
    ) -> Result<impl Future<Output = Result<Results, Problem>> + 'static + use<>, Problem> {
        Ok(self.store(partitions.writer.clone()))
    }
}
