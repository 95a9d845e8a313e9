//! Pointers to dead letters. One step records a pointer and settles its delivery, so there is never one without the
//! other, and a repeat finds the delivery settled and records nothing.

use weirline_record::{Epoch, Offset, PartitionId, SubscriptionId};

use super::{Cluster, Cursor, CursorId, DeadLetter, Lane, Letter, Outcome, Refusal, Replay, Selection, State};
use crate::DEAD_LETTERS;

/// At this many, events that have used up their attempts stay unsettled until some are replayed or purged.
pub const DEAD_LETTERS_PER_CURSOR: usize = 100_000;

impl State {
    /// The first event of the dead-letter log that a dead letter or a replay points to.
    pub fn lowest_dead_letter(&self) -> Option<Offset> {
        self.dead_letter_pointers().min()
    }

    pub(crate) fn dead_letter_pointers(&self) -> impl Iterator<Item = Offset> {
        self.cursors().flat_map(|cursor| {
            let letters = cursor.dead_letters.values().map(|letter| letter.stored_at);
            letters.chain(cursor.replays.values().map(|replay| replay.stored_at))
        })
    }

    pub(super) fn bury(
        &mut self,
        (cursor, epoch, lane): (CursorId, Epoch, Lane),
        letters: Vec<Letter>,
        first: Offset,
        time_ms: u64,
        cluster: &impl Cluster,
    ) -> Result<Outcome, Refusal> {
        let cursor = self.fenced(cursor, epoch).ok_or(Refusal::OldEpoch)?;
        let floor = cluster.floor(DEAD_LETTERS, PartitionId(0));
        if first < floor {
            return Err(Refusal::BelowFloor { partition: PartitionId(0), floor });
        }
        if !cursor.has_room_for(lane) {
            return Err(Refusal::TooManyDeadLetters);
        }
        let mut recorded = 0;
        for (Letter { position, attempts, reason }, index) in letters.into_iter().zip(0..) {
            let offset = match lane {
                Lane::Log => Some(Offset(position)).filter(|_| !cursor.log.settled.contains(position)),
                Lane::Replay => cursor.replays.get(&position).map(|replay| replay.offset),
            };
            if let Some(offset) = offset {
                cursor.dead_letters.insert(offset, DeadLetter { stored_at: first + index, attempts, reason, time_ms });
                cursor.settle(lane, position..position + 1);
                recorded += 1;
            }
        }
        Ok(Outcome::Count(recorded))
    }

    /// Removes the selected dead letters, and queues them for delivery if `replay`.
    pub(super) fn take_letters(
        &mut self,
        subscription: SubscriptionId,
        selection: &Selection,
        replay: bool,
    ) -> Result<Outcome, Refusal> {
        let subscription = self.subscriptions.get_mut(&subscription).ok_or(Refusal::NoSuchSubscription)?;
        let mut count = 0;
        for subscriber in subscription.subscribers.values_mut() {
            if selection.subscriber.is_some_and(|id| id != subscriber.id) {
                continue;
            }
            subscriber.revision += 1;
            for (cursor, partition) in subscriber.cursors.iter_mut().zip(0..) {
                if selection.partition.is_none_or(|chosen| chosen.0 == partition) {
                    count += cursor.take_letters(selection.offsets.as_deref(), replay);
                }
            }
        }
        Ok(Outcome::Count(count))
    }
}

impl Cursor {
    /// Whether events of `lane` can become dead letters. A replay keeps its place, as it may become one again.
    pub fn has_room_for(&self, lane: Lane) -> bool {
        lane == Lane::Replay || self.dead_letters.len() + self.replays.len() < DEAD_LETTERS_PER_CURSOR
    }

    fn take_letters(&mut self, offsets: Option<&[Offset]>, replay: bool) -> u64 {
        let taken = match offsets {
            Some(_) if self.dead_letters.is_empty() => return 0,
            Some(offsets) => offsets.iter().filter_map(|offset| self.dead_letters.remove_entry(offset)).collect(),
            None => std::mem::take(&mut self.dead_letters),
        };
        for (&offset, letter) in taken.iter().filter(|_| replay) {
            self.replays.insert(self.next_generation, Replay { offset, stored_at: letter.stored_at });
            self.next_generation += 1;
        }
        taken.len() as u64
    }
}
