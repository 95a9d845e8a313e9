//! Reading a partition on the core that leads it, for a client that has come there and keeps its own position.

use std::ops::Range;
use std::rc::Rc;

use weirline_core::Problem;
use weirline_record::{Attributes, Offset};
use weirline_replica::GroupId;
use weirline_runtime::Listener;

use crate::read::chunk_of;
use crate::replicas::{Replica, Replicas};
use crate::serve::{self, Read};
use crate::{Chunk, StoredBatch};

const SCAN_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct LedLog {
    replicas: Rc<Replicas>,
    replica: Rc<Replica>,
}

/// An event's timestamp is its Kafka record's, or else the time at which it was stored.
fn timestamps(stored: &StoredBatch) -> impl Iterator<Item = (Offset, i64)> {
    let timestamp = |event: Attributes<'_>| event.kafka().map_or(stored.stored_ms as i64, |kafka| kafka.timestamp_ms);
    (0..).map(|at| stored.offset + at).zip(stored.batch.iter().map(timestamp))
}

impl LedLog {
    pub fn open(replicas: &Rc<Replicas>, group: GroupId) -> Result<LedLog, Problem> {
        let log = LedLog { replicas: replicas.clone(), replica: replicas.led_and_current(group)? };
        if log.is_led() { Ok(log) } else { Err(replicas.core.leaders.not_leader(group)) }
    }

    /// Whether this core still leads it, as far as it knows.
    pub fn is_led(&self) -> bool {
        let hint = self.replicas.core.leaders.hint(self.replica.id);
        self.replicas.led(self.replica.id).is_ok_and(|now| Rc::ptr_eq(&now, &self.replica))
            && hint.is_none_or(|(_, term)| term <= self.term())
    }

    pub fn term(&self) -> u64 {
        self.replica.group.term()
    }

    pub fn start(&self) -> Offset {
        self.replica.start_offset(&self.replicas.core)
    }

    /// If the core has just been deposed, it is too low.
    pub fn end(&self) -> Offset {
        self.replica.group.end_offset().max(self.start())
    }

    /// An end that covers every acknowledged event. It costs a round among the replicas.
    pub async fn confirmed_end(&self) -> Result<Offset, Problem> {
        let (core, group) = (&self.replicas.core, self.replica.id);
        let end =
            core.runtime.timeout(core.settings.timing.request_timeout(), serve::confirmed_end(&self.replicas, group));
        Ok(end.await.ok_or_else(|| core.leaders.not_leader(group))??.max(self.start()))
    }

    /// Ends when the log has grown, or its leader may have changed.
    pub fn changed(&self) -> Listener {
        self.replica.machine.grew.listen()
    }

    pub async fn read(&self, from: Offset, max_bytes: usize) -> Result<Chunk, Problem> {
        let read = Read { group: self.replica.id, from, max_bytes, leader_only: true };
        chunk_of(serve::read(&self.replicas, read).await?, max_bytes)
    }

    /// The first event whose timestamp is `time_ms` or later, with that timestamp.
    pub async fn first_at_time(&self, time_ms: i64) -> Result<Option<(Offset, i64)>, Problem> {
        let spans = self.replica.machine.committed.borrow().times.spans(self.start()..self.end());
        for span in spans.into_iter().filter(|span| span.highest_ms.is_none_or(|highest| highest >= time_ms)) {
            let stored_ms = time_ms.saturating_sub(span.lead_ms).max(0) as u64;
            let from = serve::offset_at_time(&self.replicas, self.replica.id, stored_ms).await?;
            let mut found = None;
            self.scan(from.max(span.offsets.start)..span.offsets.end, |offset, timestamp| {
                found = Some((offset, timestamp)).filter(|_| timestamp >= time_ms);
                found.is_some()
            })
            .await?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// The first event with the highest timestamp, and that timestamp.
    pub async fn latest_in_time(&self) -> Result<Option<(Offset, i64)>, Problem> {
        let (spans, mut highest) =
            (self.replica.machine.committed.borrow().times.spans(self.start()..self.end()), None);
        for span in spans.into_iter().rev() {
            let unsure = match span.highest_ms {
                Some(known) if !span.is_cut || Some(known) <= highest => {
                    highest = highest.max(Some(known));
                    continue;
                }
                Some(_) => span.offsets,
                None => Offset(span.offsets.end.0 - 1)..span.offsets.end,
            };
            self.scan(unsure, |_, timestamp| {
                highest = highest.max(Some(timestamp));
                false
            })
            .await?;
        }
        match highest {
            Some(highest) => self.first_at_time(highest).await,
            None => Ok(None),
        }
    }

    /// Shows each event's timestamp to `is_enough`, until that says so.
    async fn scan(
        &self,
        mut offsets: Range<Offset>,
        mut is_enough: impl FnMut(Offset, i64) -> bool,
    ) -> Result<(), Problem> {
        while !offsets.is_empty() {
            let chunk = self.read(offsets.start, SCAN_BYTES).await?;
            offsets.start = offsets.start.max(chunk.start_offset);
            let mut within = chunk.batches.iter().flat_map(timestamps).filter(|(offset, _)| offsets.contains(offset));
            if within.any(|(offset, timestamp)| is_enough(offset, timestamp)) {
                break;
            }
            if chunk.next_offset >= chunk.end_offset {
                break;
            }
            offsets.start = chunk.next_offset;
            self.replicas.core.runtime.yield_now().await;
        }
        Ok(())
    }
}
