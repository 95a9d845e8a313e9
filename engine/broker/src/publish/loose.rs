//! Events that are in no batch, such as HTTP's. This core makes a batch for each partition, and sends it to the leader.
//! The events of a batch that is refused because the topic has grown meanwhile are shared out again.

use std::collections::BTreeMap;
use std::mem::take;
use std::rc::Rc;

use futures_util::future::{LocalBoxFuture, join_all};
use weirline_control::{Routing, Topic};
use weirline_core::{Code, Problem};
use weirline_partition::{Appended, Dedup, Partitions, Writer};
use weirline_record::{Attributes, Batch, BatchBuilder, Event, EventRef, PartitionId, TopicId};
use weirline_replica::GroupId;

use super::{Line, Numbered, Publication, Stored, Submitted, Timing};

/// One for each event, in input order.
type Results = Vec<Result<Stored, Rc<Problem>>>;

/// Each partition's events, by their places in the input.
type Shares = BTreeMap<GroupId, Vec<usize>>;

pub(super) struct Loose {
    events: Vec<Event>,
    dedup: Dedup,
    /// Without it, each batch goes under a producer id of this core.
    numbered: Option<Numbered>,
    /// `None` until it is placed.
    routing: Option<Routing>,
    shares: Shares,
}

/// Chooses partitions for the events of one request.
struct Router<'a> {
    writer: &'a Writer,
    topic: &'a Topic,
    routing: Routing,
    /// Where those go that may go anywhere.
    keyless: Option<PartitionId>,
}

impl<'a> Router<'a> {
    fn new(writer: &'a Writer, topic: &'a Topic, routing: Routing, numbered: Option<Numbered>) -> Router<'a> {
        let keyless = numbered.map(|numbered| numbered.keyless_partition(routing.partitions));
        Router { writer, topic, routing, keyless }
    }

    fn group_of(&mut self, event: Attributes<'_>) -> GroupId {
        let Router { writer, topic, routing, keyless } = self;
        let anywhere = || *keyless.get_or_insert_with(|| writer.keyless_partition(topic));
        topic.group(routing.home_of(event).unwrap_or_else(anywhere))
    }
}

impl Loose {
    pub fn new(events: Vec<Event>, dedup: Dedup) -> Loose {
        Loose { events, dedup, numbered: None, routing: None, shares: BTreeMap::new() }
    }

    pub fn numbered(self, numbered: Option<Numbered>) -> Loose {
        Loose { numbered, ..self }
    }

    async fn store(self, writer: Rc<Writer>, topic: TopicId, mut routing: Routing) -> Result<Results, Problem> {
        let Loose { events, dedup, numbered, mut shares, .. } = self;
        let mut results = vec![None; events.len()];
        let mut events: Vec<Option<Event>> = events.into_iter().map(Some).collect();
        loop {
            let send = |(&group, indexes): (&GroupId, &Vec<usize>)| {
                let share = indexes.iter().filter_map(|&index| events[index].as_ref());
                append(&writer, (group, dedup, routing), numbered, share)
            };
            let appends: Vec<_> = shares.iter().map(send).collect();
            // The batches have them now.
            events.fill(None);
            let (mut is_refused, mut failure) = (false, None);
            for ((group, indexes), (answer, batch)) in take(&mut shares).into_iter().zip(join_all(appends).await) {
                match answer {
                    Ok(appended) => indexes.into_iter().enumerate().for_each(|(at, index)| {
                        let (offset, duplicate) = appended.position(at);
                        let partition = appended.other_partition(at).unwrap_or(group.partition);
                        let scheduled = appended.is_scheduled(at);
                        results[index] = Some(Ok(Stored { partition, offset, duplicate, scheduled }));
                    }),
                    Err(problem) if problem.code == Code::Misrouted => {
                        is_refused = true;
                        indexes
                            .into_iter()
                            .zip(events_of(batch))
                            .for_each(|(index, event)| events[index] = Some(event));
                    }
                    Err(problem) => {
                        failure = Some(Problem::new(problem.code, problem.detail.clone()));
                        let problem = Rc::new(problem);
                        indexes.into_iter().for_each(|index| results[index] = Some(Err(problem.clone())));
                    }
                }
            }
            let next = match failure.filter(|_| numbered.is_some()) {
                _ if !is_refused => return Ok(results.into_iter().flatten().collect()),
                // A repeat must find the same batches, so it must first be certain which events are left.
                Some(failure) => Err(failure),
                None => writer.routing_after(topic, routing).await,
            };
            let (topic, next) = match next.map_err(Rc::new) {
                Ok(next) => next,
                Err(problem) => return Ok(results.into_iter().map(|it| it.unwrap_or(Err(problem.clone()))).collect()),
            };
            routing = next;
            let mut router = Router::new(&writer, &topic, routing, numbered);
            for (index, event) in events.iter().enumerate().filter_map(|(index, it)| Some((index, it.as_ref()?))) {
                shares.entry(router.group_of(event.view().head())).or_default().push(index);
            }
        }
    }
}

/// Stores one partition's share. With the answer comes the batch, whose events may have to go elsewhere.
fn append<'a, 'b, Share: Iterator<Item = &'b Event> + Clone>(
    writer: &'a Writer,
    (group, dedup, routing): (GroupId, Dedup, Routing),
    numbered: Option<Numbered>,
    share: Share,
) -> LocalBoxFuture<'a, (Result<Appended, Problem>, Option<Batch>)> {
    let mut builder = BatchBuilder::with_capacity(share.clone().map(|event| event.bytes().len()).sum());
    share.clone().for_each(|event| builder.push(event.view()));
    let own = numbered.map(|it| (it.producer_under(routing.number), it.sequence(share.map(Event::view))));
    Box::pin(async move {
        let mut sent = None;
        let build = |producer, sequence| sent.insert(builder.finish(producer, sequence)).clone();
        let answer = match own {
            Some((producer, sequence)) => {
                writer.forward(group, dedup, Some(routing.number), build(producer, sequence)).await
            }
            None => writer.append_routed(group, dedup, Some(routing.number), build).await,
        };
        (answer, sent)
    })
}

fn events_of(batch: Option<Batch>) -> Vec<Event> {
    let mut events = Vec::new();
    for block in batch.iter().flat_map(Batch::blocks) {
        events.extend(block.open().expect("this core has just built it").iter().map(EventRef::to_event));
    }
    events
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

    fn submitted(&self) -> Submitted {
        Submitted::Events(self.events.clone())
    }

    fn place(
        &mut self,
        partitions: &Partitions,
        topic: &Topic,
        mut check: impl FnMut(Attributes<'_>, u32) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let writer = &partitions.writer;
        let routing = if self.numbered.is_some() { writer.first_routing_in_use(topic) } else { topic.routing() };
        let mut router = Router::new(writer, topic, *self.routing.insert(routing), self.numbered);
        for (index, event) in self.events.iter().map(|event| event.view().head()).enumerate() {
            check(event, index as u32)?;
            self.shares.entry(router.group_of(event)).or_default().push(index);
        }
        Ok(())
    }

    fn line(&self, _: &Topic) -> Option<Line> {
        None
    }

    fn append(
        self,
        partitions: &Partitions,
        topic: &Topic,
    ) -> Result<impl Future<Output = Result<Results, Problem>> + 'static + use<>, Problem> {
        let routing = self.routing.unwrap_or_else(|| topic.routing());
        Ok(self.store(partitions.writer.clone(), topic.id, routing))
    }
}
