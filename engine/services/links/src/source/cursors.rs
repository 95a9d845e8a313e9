//! A topic's cursors, a page at a time.

use serde::{Deserialize, Serialize};
use weirline_broker::Problem;
use weirline_broker::service::GroupId;
use weirline_broker::service::cursors::{Cursor, CursorId, Query, Reading, SubscriberKey, copy_within};
use weirline_control::delivery::Role;
use weirline_record::{PartitionId, SubscriberId, SubscriptionId, TopicId};

use super::Caller;
use crate::protocol::{CursorPage, CursorPlace, MOST_OFFSET, digest};

/// No further cursor is added to a page that has this many ranges.
const PAGE_RANGES: usize = 1 << 14;

/// Those of these partitions that come after `after`, up to about `ranges`. Each goes by its partition, also if its
/// subscription has many topics and numbers it otherwise.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ReadCursors {
    topic: TopicId,
    wildcards: Vec<SubscriptionId>,
    partitions: Vec<PartitionId>,
    after: Option<CursorId>,
    ranges: usize,
}

impl Query for ReadCursors {
    const NAME: &'static str = "links.cursors";
    /// With the ranges that are left. None are if there may be more cursors.
    type Answer = (Vec<(CursorId, Cursor)>, usize);

    fn answer(self, reading: Reading<'_>) -> Self::Answer {
        let ReadCursors { topic, wildcards, partitions, after, mut ranges } = self;
        let is_wanted = |id| after.is_none_or(|after| id >= after.key.subscription);
        let delivery = &reading.control.delivery;
        let own = delivery.of_topic(topic).chain(wildcards.into_iter().filter_map(|id| delivery.subscription(id)));
        let own = own.filter(|it| it.role == Role::Own && is_wanted(it.id));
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
                    let number = subscription.number_of(GroupId { topic, partition: id.partition });
                    let Some(cursor) = number.and_then(|partition| reading.cursor(CursorId { key, partition })) else {
                        continue;
                    };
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
    wanted: Vec<SubscriptionId>,
    (first_group, mut after): CursorPlace,
    known: Option<u64>,
) -> Result<CursorPage, Problem> {
    let groups = caller.broker.cursor_groups();
    let wildcards: Vec<SubscriptionId> = {
        let state = caller.broker.control().state();
        let reading = state.delivery.wildcards_reading(topic).filter(|found| caller.is_offered_many(found));
        reading.map(|found| found.id).filter(|id| wanted.contains(id)).collect()
    };
    let (mut cursors, mut ranges, mut next) = (Vec::new(), PAGE_RANGES, None);
    for (group, partitions) in groups.of_topic(topic).into_iter().filter(|(it, _)| it.partition >= first_group) {
        let query = ReadCursors { topic, wildcards: wildcards.clone(), partitions, after: after.take(), ranges };
        let (more, left) = groups.ask(group, query).await?;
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
