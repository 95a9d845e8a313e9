//! What a dispatcher with unsettled events needs from the metadata besides its own cursors: how far retention has
//! come, and the suspects that other nodes hold. Neither changes the subscriber's revision, so they are looked up.

use std::time::Duration;

use weirline_control::delivery::Subscriber;
use weirline_record::PartitionId;

use super::Feed;
use crate::delivery::dispatcher::{Dispatcher, Elsewhere, Now, Witnesses};
use crate::shard::Shard;

/// The least time between two surveys of a feed.
const PERIOD: Duration = Duration::from_millis(100);

impl Feed {
    /// Says when to take the next, if a consumer waits for it.
    pub(super) fn survey(&mut self, shard: &Shard, now: Now) -> Option<Duration> {
        self.dispatcher.unsettled().next()?;
        if now.monotonic >= self.survey_at {
            self.survey_at = now.monotonic + PERIOD;
            let state = shard.state();
            for partition in self.dispatcher.unsettled().collect::<Vec<_>>() {
                if let Some(stored) = state.topics.partition(self.group(partition)) {
                    self.dispatcher.trimmed(partition, stored.floor, now);
                }
            }
            let found = elsewhere(&self.dispatcher, state.delivery.subscriber(self.key)?, now);
            self.defers = found.goes_first;
            self.dispatcher.set_elsewhere(found);
        }
        Some(self.survey_at).filter(|_| self.defers && !self.waiters.is_empty())
    }
}

fn elsewhere(dispatcher: &Dispatcher, subscriber: &Subscriber, now: Now) -> Elsewhere {
    let (mut found, mut first) = (Elsewhere::default(), None);
    if dispatcher.held().count() == subscriber.cursors.len() {
        return found;
    }
    for (cursor, partition) in subscriber.cursors.iter().zip((0..).map(PartitionId)) {
        let is_elsewhere = dispatcher.epoch(partition).is_none();
        let failures = cursor.log.failures.iter().chain(cursor.replay.failures.iter()).map(|(_, failure)| failure);
        for failure in failures.filter(|failure| failure.reason.is_none()) {
            let Some(suspicion) = failure.suspicion else { continue };
            if is_elsewhere {
                found.witnesses = found.witnesses.max(Witnesses::of(Some(suspicion)));
                found.last_turn = found.last_turn.max(suspicion.turn);
            }
            if failure.wait_ms == 0 || failure.retry_at_ms <= now.wall_ms {
                first = first.into_iter().chain([(suspicion.rank(), partition, is_elsewhere)]).min();
            }
        }
    }
    Elsewhere { goes_first: first.is_some_and(|(.., is_elsewhere)| is_elsewhere), ..found }
}
