//! A topic's cursors, a page at a time.

use serde::{Deserialize, Serialize};
use weirline_broker::Problem;
use weirline_broker::service::cursors::{Cursor, CursorId, Query, Reading, SubscriberKey, copy_within};
use weirline_control::delivery::Role;
use weirline_record::{PartitionId, SubscriberId, TopicId};

use super::Caller;
use crate::protocol::{CursorPage, CursorPlace, MOST_OFFSET, digest};

/// No further cursor is added to a page that has this many ranges.
const PAGE_RANGES: usize = 1 << 14;

/// Those of these partitions that come after `after`, up to about `ranges`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ReadCursors {
    topic: TopicId,
    partitions: Vec<PartitionId>,
    after: Option<CursorId>,
    ranges: usize,
}

impl Query for ReadCursors {
    const NAME: &'static str = "links.cursors";
    /// With the ranges that are left. None are if there may be more cursors.
    type Answer = (Vec<(CursorId, Cursor)>, usize);

    fn answer(self, reading: Reading<'_>) -> Self::Answer {
        let ReadCursors { topic, partitions, after, mut ranges } = self;
        let is_wanted = |id| after.is_none_or(|after| id >= after.key.subscription);
        let own = reading.control.delivery.of_topic(topic).filter(|it| it.role == Role::Own && is_wanted(it.id));
        let (mut subscriptions, mut cursors) = (Vec::from_iter(own), Vec::new());
        subscriptions.sort_by_key(|subscription| subscription.id);
        for subscription in subscriptions {
            let begun = after.filter(|after| after.key.subscription == subscription.id);
            for (&subscriber, _) in
                subscription.subscribers.range(begun.map_or(SubscriberId(0), |it| it.key.subscriber)..)
            {
                let key = SubscriberKey { subscription: subscription.id, subscriber };
                for id in partitions.iter().map(|&partition| CursorId { key, partition }).filter(|&id| Some(id) > after)
                {
                    let Some(cursor) = reading.cursor(id) else { continue };
                    // Without what only this cluster has a use for, so that a page changes only with its progress.
                    let (copy, _) = copy_within(&cursor, Default::default(), MOST_OFFSET);
                    let parts = copy.log.settled.len() + copy.log.failures.len() + copy.log.parked.keys.len();
                    ranges = ranges.saturating_sub(4 + parts + copy.letters.records().count());
                    cursors.push((id, copy));
                    if ranges == 0 {
                        return (cursors, 0);
                    }
                }
            }
        }
        (cursors, ranges)
    }
}

pub(super) async fn page(
    caller: &Caller<'_>,
    topic: TopicId,
    (first_group, mut after): CursorPlace,
    known: Option<u64>,
) -> Result<CursorPage, Problem> {
    let groups = caller.broker.cursor_groups();
    let (mut cursors, mut ranges, mut next) = (Vec::new(), PAGE_RANGES, None);
    for (group, partitions) in groups.of_topic(topic).into_iter().filter(|(it, _)| it.partition >= first_group) {
        let (more, left) = groups.ask(group, ReadCursors { topic, partitions, after: after.take(), ranges }).await?;
        cursors.extend(more);
        ranges = left;
        if left == 0 {
            next = Some((group.partition, cursors.last().map(|&(id, _)| id)));
            break;
        }
    }
    let digest = digest(&cursors);
    Ok(CursorPage { digest, cursors: Some(cursors).filter(|_| Some(digest) != known), next })
}
