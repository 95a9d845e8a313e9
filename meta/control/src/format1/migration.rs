//! What the subscriptions of format 1 become, and what their new groups and logs must be filled with.
//!
//! All of it follows from the state at the mark. So whoever carries the migration out, however often, writes the same.

use std::collections::BTreeMap;
use std::sync::Arc;

use weirline_cursors::{self as cursors, Lane, Origin, Tenure};
use weirline_record::{Address, CoreId, Epoch, Offset, PartitionId, SubscriberId, TopicId};
use weirline_replica::GroupId;

use super::cursor::{Cursor, Failure, Progress};
use super::stores::Subscription;
use super::{Remains, SHARED_LETTER_LOG};
use crate::delivery::{self, Assignment};
use crate::{State, cursor_groups, topics};

/// The format that the mark begins.
const NEXT_VERSION: u8 = 2;
/// Above 0, at which nothing is known of any cursor, and below that of any later seek.
const ORIGIN_REVISION: u64 = 1;

/// What is to be copied between the mark and the last entry.
#[derive(Debug, Default)]
pub struct Migration {
    /// The state of each cursor group.
    pub seeds: BTreeMap<GroupId, cursors::State>,
    /// The records of each subscription's dead-letter log, from offset 0, in the order of the shared log.
    pub logs: BTreeMap<GroupId, Vec<Letter>>,
}

/// A dead letter, or one that has been replayed and is not settled. Format 1 forgot why the latter had failed.
#[derive(Clone, Debug)]
pub struct Letter {
    /// Where its event is in the shared log.
    pub stored_at: Offset,
    pub subscriber: SubscriberId,
    pub partition: PartitionId,
    pub offset: Offset,
    pub attempts: u32,
    pub reason: Arc<str>,
    pub time_ms: u64,
    /// Of a replay.
    generation: Option<u64>,
}

/// Marks the change of a state that is in format 1. Any other stays as it is.
pub fn mark(state: &mut State) {
    let Some(Remains::InUse(stores)) = state.format1.take_if(|it| matches!(it, Remains::InUse(_))) else { return };
    state.cluster.iter_mut().for_each(|cluster| cluster.format_version = NEXT_VERSION);
    if !state.is_formed() {
        return;
    }
    let topics: Vec<TopicId> = state.topics.all().map(|topic| topic.id).collect();
    // Its topics are those of the backup before conversion, so it must begin again.
    if state.is_restoring() {
        state.restore = None;
        topics.into_iter().for_each(|topic| drop(topics::delete(state, topic)));
        return cursor_groups::open(state);
    }
    cursor_groups::open(state);
    for topic in topics.into_iter().filter(|&topic| topic != SHARED_LETTER_LOG.topic) {
        cursor_groups::assign(state, topic);
    }
    let converted = stores.subscriptions.values().map(|subscription| convert(state, subscription)).collect();
    state.delivery = delivery::State::of(converted, stores.last_id, stores.sweeps, stores.revision + 1);
    for subscription in stores.subscriptions.values() {
        if subscription.cursors().any(|(.., cursor)| cursor.pointers().next().is_some()) {
            cursor_groups::open_letter_log(state, subscription.id).expect("format 1 knew no limit of descriptors");
        }
    }
    state.format1 = Some(Remains::Migrating(stores));
}

/// `None` unless the state is between the mark and the last entry.
pub fn migration(state: &State) -> Option<Migration> {
    let Some(Remains::Migrating(stores)) = &state.format1 else { return None };
    let mut migration = Migration::default();
    for subscription in stores.subscriptions.values() {
        let Some(converted) = state.delivery.subscription(subscription.id) else { continue };
        let letters = letters_of(subscription);
        let seed = |partition| {
            let group = state.topics.cursor_group_of(GroupId { topic: subscription.topic, partition });
            group.expect("the mark gave each partition its cursor group")
        };
        let seeds = &mut migration.seeds;
        let first = seeds.entry(seed(PartitionId(0))).or_default().subscriptions.entry(subscription.id);
        let tally = &mut first.or_default().tally;
        (tally.expired, tally.dropped) = (subscription.expired, subscription.dropped);
        for (place, cursor) in cursors_of(subscription, &letters) {
            let subscriptions = &mut seeds.entry(seed(place.1)).or_default().subscriptions;
            subscriptions.entry(subscription.id).or_default().cursors.insert(place, cursor);
        }
        if let Some(topic) = converted.letter_log {
            migration.logs.insert(GroupId { topic, partition: PartitionId(0) }, letters);
        }
    }
    Some(migration)
}

/// Drops what is left of format 1, once all of the [`Migration`] is durable.
pub fn finish(state: &mut State) {
    if state.format1.take_if(|it| matches!(it, Remains::Migrating(_))).is_some() {
        let _ = topics::delete(state, SHARED_LETTER_LOG.topic);
    }
}

/// A new epoch, since the holder of the last one has stopped.
fn tenure_of(cursor: &Cursor) -> Tenure {
    Tenure {
        epoch: Epoch(cursor.epoch.0 + 1),
        origin: Origin { revision: ORIGIN_REVISION, offset: cursor.floor(), not_before_ms: 0 },
    }
}

fn convert(state: &State, old: &Subscription) -> delivery::Subscription {
    let assign = |(cursor, partition): (&Cursor, u32)| {
        // As after any restart, the last holder gets it back unless another asks first.
        let lapsed = cursor.lease.map(|lease| lease.node).or(cursor.lapsed).map(|node| {
            let beside = state.address_of(GroupId { topic: old.topic, partition: PartitionId(partition) }, node);
            beside.filter(|_| !old.config.mode.is_sticky()).unwrap_or(Address { node, core: CoreId(0) })
        });
        Assignment { tenure: tenure_of(cursor), lease: None, lapsed }
    };
    let mut new = delivery::Subscription::new(old.id, old.topic, old.name.clone(), old.config.clone());
    new.subscriber_names = old.subscriber_names.clone();
    for (&id, old) in &old.subscribers {
        let assignments = old.cursors.iter().zip(0..).map(assign).collect();
        let mut subscriber = delivery::Subscriber::new(id, old.name.clone(), old.filters.clone(), assignments);
        subscriber.idle_ms = old.idle_ms;
        new.subscribers.insert(id, subscriber);
    }
    new
}

fn letters_of(subscription: &Subscription) -> Vec<Letter> {
    let mut letters = Vec::new();
    for (subscriber, partition, cursor) in subscription.cursors() {
        let at = |stored_at, offset| {
            let (subscriber, (attempts, reason, time_ms, generation)) = (subscriber.id, Default::default());
            Letter { stored_at, subscriber, partition, offset, attempts, reason, time_ms, generation }
        };
        letters.extend(cursor.dead_letters.iter().map(|(&offset, dead)| Letter {
            attempts: dead.attempts,
            reason: dead.reason.clone(),
            time_ms: dead.time_ms,
            ..at(dead.stored_at, offset)
        }));
        let replays = cursor.replays.iter();
        letters.extend(replays.map(|(&number, it)| Letter { generation: Some(number), ..at(it.stored_at, it.offset) }));
    }
    letters.sort_by_key(|letter| letter.stored_at);
    letters
}

/// The cursors, with their pointers into a log that has `letters` from offset 0.
fn cursors_of(
    subscription: &Subscription,
    letters: &[Letter],
) -> BTreeMap<(SubscriberId, PartitionId), cursors::Cursor> {
    let convert = |old: &Cursor| {
        let mut new = cursors::Cursor::new(tenure_of(old));
        (new.log, new.replay) = (progress_of(&old.log), progress_of(&old.replay));
        new.letters = cursors::Letters::after_generation(old.next_generation - 1);
        // Format 1 did not record how an event was settled.
        new.marks = cursors::Marks::default();
        new
    };
    let mut all: BTreeMap<_, _> =
        subscription.cursors().map(|(subscriber, partition, old)| ((subscriber.id, partition), convert(old))).collect();
    for (&Letter { subscriber, partition, offset, generation, .. }, stored_at) in letters.iter().zip((0..).map(Offset))
    {
        let kept = &mut all.get_mut(&(subscriber, partition)).expect("the letter is this cursor's").letters;
        match generation {
            Some(generation) => kept.queue_replays(generation, 1, cursors::Replay { offset, stored_at }),
            None => _ = kept.add(Lane::Log, offset.0..offset.0 + 1, stored_at),
        }
    }
    all
}

fn progress_of(old: &Progress) -> cursors::Progress {
    let mut new = cursors::Progress { settled: old.settled.clone(), ..cursors::Progress::default() };
    for (range, failure) in old.failures.iter() {
        let Failure { attempts, retry_at_ms, wait_ms, reason } = failure.clone();
        new.failures.set(range, cursors::Failure { attempts, retry_at_ms, wait_ms, reason, ..Default::default() });
    }
    new
}
