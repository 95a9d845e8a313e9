//! The whole state of a cursor group, and the one function that changes it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{PartitionId, SubscriptionId};

use crate::codec::{self, DecodeError};
use crate::{
    Command, ConsumerGroups, Cursor, CursorId, CursorWrite, Outcome, Refusal, SubscriberKey, Subscription, Tenure,
};

/// No further cursor is added to a part that has this many ranges.
const PART_RANGES: usize = 1 << 16;
const PART_GROUP_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub subscriptions: BTreeMap<SubscriptionId, Subscription>,
    pub groups: ConsumerGroups,
}

impl State {
    pub fn apply(&mut self, command: Command) -> Outcome {
        match command {
            Command::Advance(tenures) => {
                for (id, tenure) in tenures {
                    let cursors = &mut self.subscriptions.entry(id.key.subscription).or_default().cursors;
                    let cursor = cursors.entry((id.key.subscriber, id.partition));
                    cursor.or_insert_with(|| Cursor::new(tenure)).advance(tenure);
                }
            }
            Command::Write(writes) => {
                let write =
                    |write: &CursorWrite| self.subscriptions.get_mut(&write.cursor.key.subscription)?.write(write);
                return Outcome::Written(writes.iter().map(write).collect());
            }
            Command::DeadLetter(lettering) => {
                let subscription = self.subscriptions.get_mut(&lettering.cursor.key.subscription);
                let recorded = subscription.ok_or(Refusal::OldEpoch).and_then(|found| found.dead_letter(&lettering));
                return recorded.map_or_else(Outcome::Refused, Outcome::Count);
            }
            Command::TakeLetters(step) => {
                return Outcome::Count(self.subscriptions.entry(step.subscription).or_default().take_letters(&step));
            }
            Command::ReleaseLetters(subscription, below) => {
                return Outcome::Released(self.subscriptions.entry(subscription).or_default().release_letters(below));
            }
            Command::Forget { subscriptions, subscribers } => {
                subscriptions.iter().for_each(|id| drop(self.subscriptions.remove(id)));
                subscribers.into_iter().for_each(|key| self.forget(key));
            }
            Command::Follow(crate::Copies { stamp, cursors }) => {
                for (id, cursor) in cursors {
                    self.subscriptions.entry(id.key.subscription).or_default().follow(id, cursor, stamp);
                }
            }
            Command::ReplayRange(step) => {
                for (id, tenure, offsets) in step.cursors {
                    let cursors = &mut self.subscriptions.entry(id.key.subscription).or_default().cursors;
                    let cursor =
                        cursors.entry((id.key.subscriber, id.partition)).or_insert_with(|| Cursor::new(tenure));
                    cursor.letters.queue_range(step.id, offsets);
                    if step.is_cancelled {
                        cursor.cancel_range(step.id);
                    }
                }
            }
            Command::ForgetCursors(ids) => {
                for CursorId { key, partition } in ids {
                    if let Some(subscription) = self.subscriptions.get_mut(&key.subscription) {
                        subscription.cursors.remove(&(key.subscriber, partition));
                    }
                }
            }
            Command::Groups(command) => return self.groups.apply(command),
            Command::Seed(seed) => {
                self.groups.seed(seed.groups);
                for (id, subscription) in seed.subscriptions {
                    let cursors = &mut self.subscriptions.entry(id).or_insert_with(|| subscription.head()).cursors;
                    for (place, cursor) in subscription.cursors {
                        cursors.entry(place).or_insert(cursor);
                    }
                }
            }
        }
        Outcome::Done
    }

    pub fn cursor(&self, id: CursorId) -> Option<&Cursor> {
        self.subscriptions.get(&id.key.subscription)?.cursors.get(&(id.key.subscriber, id.partition))
    }

    /// The cursor as it stands for a reader who knows of `tenure`, which the group may not have taken up yet.
    pub fn cursor_under(&self, id: CursorId, tenure: Tenure) -> Cow<'_, Cursor> {
        match self.cursor(id) {
            Some(cursor) if cursor.tenure.origin.revision >= tenure.origin.revision => Cow::Borrowed(cursor),
            found => {
                let mut cursor = found.cloned().unwrap_or_else(|| Cursor::new(tenure));
                cursor.advance(tenure);
                Cow::Owned(cursor)
            }
        }
    }

    pub fn cursors(&self) -> impl Iterator<Item = (CursorId, &Cursor)> {
        self.subscriptions.iter().flat_map(|(&subscription, found)| {
            found.cursors.iter().map(move |(&(subscriber, partition), cursor)| {
                (CursorId { key: SubscriberKey { subscription, subscriber }, partition }, cursor)
            })
        })
    }

    /// Cuts it into states that each fit an entry. Seeding a group with all of them gives this one.
    pub fn into_parts(self) -> Vec<State> {
        let (mut parts, mut part, mut ranges) = (Vec::new(), State::default(), 0);
        for (id, subscription) in self.subscriptions {
            let head = subscription.head();
            part.subscriptions.insert(id, head.clone());
            for (place, cursor) in subscription.cursors {
                if ranges >= PART_RANGES {
                    parts.push(std::mem::take(&mut part));
                    ranges = 0;
                }
                ranges += 4 + cursor.log.settled.len() + cursor.failures().count() + cursor.letters.records().count();
                ranges += cursor.marks.ranges();
                part.subscriptions.entry(id).or_insert_with(|| head.clone()).cursors.insert(place, cursor);
            }
        }
        parts.extend((!part.subscriptions.is_empty()).then_some(part));
        let groups = self.groups.into_parts(PART_GROUP_BYTES).into_iter();
        parts.extend(groups.map(|groups| State { groups, ..State::default() }));
        parts
    }

    pub fn encode(&self) -> Bytes {
        codec::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<State, DecodeError> {
        codec::decode(bytes)
    }

    fn forget(&mut self, key: SubscriberKey) {
        if let Some(subscription) = self.subscriptions.get_mut(&key.subscription) {
            let own = (key.subscriber, PartitionId(0))..=(key.subscriber, PartitionId(u32::MAX));
            subscription.cursors.extract_if(own, |_, _| true).for_each(drop);
        }
    }
}
