//! A schedule log as its scheduler uses it: on the core that leads it, and for one term.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use weirline_control::LogStart;
use weirline_core::{Code, Core, Problem, Retry};
use weirline_record::{Batch, BatchBuilder, Event, Limits, Offset, PartitionId};
use weirline_replica::{GroupId, SegmentInfo};
use weirline_runtime::Listener;

use super::marks::CHECKPOINT;
use super::record::id_of;
use super::release::{Release, TakeClaim};
use super::{Claim, Key, Record, Step};
use crate::machine::NO_PRODUCER;
use crate::replicas::Replica;
use crate::{Chunk, Ids, LedLog, Partitions, repair};

/// A scheduler does nothing else while it waits for a partition.
const PATIENCE: Duration = Duration::from_secs(3);
/// The records about one identity, and their bytes.
const MOST_FOUND: (usize, usize) = (50_000, 64 << 20);

#[derive(Clone)]
pub struct ScheduleLog {
    core: Rc<Core>,
    ids: Rc<Ids>,
    led: LedLog,
    replica: Rc<Replica>,
    term: u64,
    /// The partition that its events were published to.
    origin: GroupId,
}

impl ScheduleLog {
    pub fn open(partitions: &Partitions, log: GroupId, origin: GroupId) -> Result<ScheduleLog, Problem> {
        let (core, replicas) = (partitions.core.clone(), &partitions.replicas);
        let (led, replica) = (LedLog::open(replicas, log)?, replicas.led_and_current(log)?);
        Ok(ScheduleLog { core, ids: partitions.ids.clone(), term: led.term(), led, replica, origin })
    }

    /// Call it before the first append.
    pub fn resume(&self) -> Result<(), Problem> {
        repair::skip_used_offsets(&self.core, &self.replica)
    }

    /// Fails once its term is over, as far as this core knows.
    pub fn check(&self) -> Result<(), Problem> {
        let is_led = self.led.is_led() && self.led.term() == self.term;
        if is_led { Ok(()) } else { Err(self.core.leaders.not_leader(self.replica.id)) }
    }

    /// The same by the word of a majority. [`ScheduleLog::end`] then covers every acknowledged record.
    pub async fn confirm(&self) -> Result<(), Problem> {
        self.led.confirmed_end().await?;
        self.check()
    }

    pub fn start(&self) -> Offset {
        self.led.start()
    }

    pub fn end(&self) -> Offset {
        self.led.end()
    }

    /// The end, for a scheduler that is about to read up to it. Publishes that wait for that go on.
    pub fn begin_reading(&self) -> Offset {
        self.replica.machine.unread.take();
        self.end()
    }

    /// Ends when the log has grown, or its leader may have changed.
    pub fn changed(&self) -> Listener {
        self.led.changed()
    }

    /// About the bytes before `offset` that are in one segment with it.
    pub fn bytes_kept_by(&self, offset: Offset) -> u64 {
        let holds = |it: &SegmentInfo| (it.start_offset..it.end_offset).contains(&offset);
        let share = |it: SegmentInfo| it.bytes * (offset.0 - it.start_offset.0) / (it.end_offset.0 - it.start_offset.0);
        self.replica.group.segments().into_iter().find(holds).map_or(0, share)
    }

    /// Seals the open segment soon.
    pub fn seal(&self) {
        self.replica.group.roll();
    }

    /// Where the last checkpoint is.
    pub fn checkpoint(&self) -> Option<Offset> {
        self.replica.machine.committed.borrow().marks.checkpoint.map(|(offset, _)| offset)
    }

    pub async fn read(&self, from: Offset, max_bytes: usize) -> Result<Chunk, Problem> {
        self.led.read(from, max_bytes).await
    }

    /// Waits a while for [`ScheduleLog::find`] to be quick.
    pub async fn await_index(&self) {
        self.ids.fill(&self.replica).await;
    }

    /// Every record about the events with this hash of `source` and `id`.
    pub async fn find(&self, identity: u128) -> Result<Vec<(Offset, Record)>, Problem> {
        let found = self.ids.find_here(&self.replica, &id_of(identity), None, MOST_FOUND).await;
        let found =
            found.map_err(|why| Problem::unavailable(format!("the scheduled events cannot be searched: {why}")))?;
        if found.truncated {
            return Err(Problem::new(Code::Conflict, "too many scheduled events have this source and id"));
        }
        let decode = |((offset, _), bytes): ((Offset, u64), Bytes)| {
            Ok((offset, Record::decode(Event::validate(bytes, &Limits::FORMAT)?.view())?))
        };
        found.places.into_iter().zip(found.events).map(decode).collect()
    }

    /// Where the next record will be.
    pub fn next_offset(&self) -> Offset {
        self.replica.group.next_offset()
    }

    /// Appends inside this call, with nothing between the batches. The future ends once they are durable.
    pub fn append(
        &self,
        batches: impl IntoIterator<Item = Batch>,
    ) -> Result<LocalBoxFuture<'static, Result<(), Problem>>, Problem> {
        self.check()?;
        let (core, replica, mut last) = (self.core.clone(), self.replica.clone(), None);
        for batch in batches {
            let proposal = replica.group.propose_summed(batch.bytes().clone(), batch.count(), batch.checksum());
            last = Some(proposal.map_err(|error| core.leaders.refusal(replica.id, error))?);
        }
        Ok(Box::pin(async move {
            let Some(last) = last else { return Ok(()) };
            replica.group.committed(last.index, last.term).await.map_err(|_| replica.unconfirmed(&core))
        }))
    }

    pub fn batch_of(records: impl IntoIterator<Item = Record>) -> Batch {
        let mut batch = BatchBuilder::new();
        records.into_iter().for_each(|record| batch.push(record.encode().view()));
        batch.finish(NO_PRODUCER, 0)
    }

    /// Once it is appended, the log lets go of what lies below `needed`.
    pub fn checkpoint_of(state: Bytes, needed: Offset) -> Batch {
        let (producer, sequence) = Step { due_ms: 0, end: needed }.header(CHECKPOINT);
        ScheduleLog::batch_of([Record::Checkpoint(state)]).with_sequence(producer, sequence)
    }

    /// Takes the right to release into a partition of the topic, from whoever had it.
    pub async fn claim(&self, partition: PartitionId) -> Result<Claim, Problem> {
        let group = GroupId { partition, ..self.origin };
        let request = TakeClaim { group, origin: self.origin.partition };
        let claim = self.core.leaders.call_within(group, request, Retry::Always, PATIENCE).await?;
        self.check()?;
        repair::skip_to(&self.core, &self.replica, claim.released.end())?;
        // A deposed scheduler knows nothing of its successor's cancellations.
        self.confirm().await?;
        Ok(claim)
    }

    /// Appends all that `step` leaves to a partition. After an error only a new claim can tell whether that was done.
    /// `is_unfinished` says that the events were given their partition before the topic's keys moved.
    pub async fn release(
        &self,
        (partition, claim): (PartitionId, &Claim),
        step: Step,
        events: &[(Key, Event)],
        is_unfinished: bool,
    ) -> Result<(), Problem> {
        let mut batch = BatchBuilder::with_capacity(events.iter().map(|(_, event)| event.bytes().len()).sum());
        events.iter().for_each(|(_, event)| batch.push(event.view()));
        let (producer, sequence) = step.header(self.origin.partition);
        let (group, due_ms) = (GroupId { partition, ..self.origin }, events.last().map_or(0, |(key, _)| key.due_ms));
        let batch = vec![batch.finish(producer, sequence).into_bytes()];
        let request = Release { group, token: claim.token, due_ms, is_unfinished, batch };
        self.core.leaders.call_within(group, request, Retry::IfRefused, PATIENCE).await
    }
}

/// The start to ask for, at the log's leader.
pub(crate) fn log_start(replica: &Replica, floor: Offset) -> Option<LogStart> {
    let (_, needed) = replica.machine.committed.borrow().marks.checkpoint?;
    (needed > floor).then_some(LogStart { group: replica.id, offset: needed, seen: None })
}
