//! Puts events into their topic, once. Each partition is the judge of what it has been given.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use futures_util::future::join_all;
use weirline_broker::Problem;
use weirline_broker::service::schedule::{Claim, Key, ScheduleLog, Step};
use weirline_control::Routing;
use weirline_record::{Event, PartitionId};

use crate::pending::Progress;

pub(crate) struct Releaser {
    log: ScheduleLog,
    /// Where its events were published.
    origin: PartitionId,
    /// One is dropped when a release under it fails, since that may still land.
    claims: BTreeMap<PartitionId, Claim>,
}

impl Releaser {
    pub fn new(log: ScheduleLog, origin: PartitionId) -> Releaser {
        Releaser { log, origin, claims: BTreeMap::new() }
    }

    async fn claim(&mut self, partition: PartitionId) -> Result<&Claim, Problem> {
        Ok(match self.claims.entry(partition) {
            Entry::Occupied(held) => &*held.into_mut(),
            Entry::Vacant(place) => &*place.insert(self.log.claim(partition).await?),
        })
    }

    /// The partition that an event has yet to enter. If there is one, nobody else can release it while this leads.
    pub async fn destination(
        &mut self,
        progress: &Progress,
        key: Key,
        event: &Event,
    ) -> Result<Option<PartitionId>, Problem> {
        if progress.released.covers(key) {
            return Ok(None);
        }
        let partition = progress.routing.and_then(|it| it.home_of(event.view().head())).unwrap_or(self.origin);
        Ok((!self.claim(partition).await?.released.covers(key)).then_some(partition))
    }

    /// The time up to which some partition has been given more than all. If none has, events may choose partitions anew.
    pub async fn unfinished_ms(&mut self, progress: &Progress, current: Routing) -> Result<Option<u64>, Problem> {
        let partitions = progress.routing.map_or(0, |routing| routing.partitions.min(current.partitions));
        let mut latest_ms = None;
        for partition in (0..partitions).map(PartitionId) {
            latest_ms = latest_ms.max(self.claim(partition).await?.released.beyond(&progress.released));
        }
        Ok(latest_ms)
    }

    /// `events` are all that `step` adds. Gives the number that had not been released before.
    pub async fn release(
        &mut self,
        progress: &mut Progress,
        (step, events): (Step, Vec<(Key, Event)>),
        current: Routing,
    ) -> Result<u64, Problem> {
        let mut shares = BTreeMap::<PartitionId, Vec<_>>::new();
        for (key, event) in events {
            if let Some(partition) = self.destination(progress, key, &event).await? {
                shares.entry(partition).or_default().push((key, event));
            }
        }
        let is_unfinished = progress.routing != Some(current);
        let releases = shares.iter().map(|(partition, events)| {
            self.log.release((*partition, &self.claims[partition]), step, events, is_unfinished)
        });
        let (answers, mut released) = (join_all(releases).await, Ok(0));
        for ((partition, events), answer) in shares.iter().zip(answers) {
            match (answer, self.claims.get_mut(partition)) {
                (Ok(()), Some(claim)) => {
                    claim.released.add(step);
                    released = released.map(|count| count + events.len() as u64);
                }
                (answer, _) => {
                    self.claims.remove(partition);
                    released = answer.and(released);
                }
            }
        }
        released.inspect(|_| progress.released.add(step))
    }
}
