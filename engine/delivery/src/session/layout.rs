//! Where the partitions that a subscriber reads, and their cursors, are.

use std::collections::BTreeMap;
use std::sync::Arc;

use weirline_control::State;
use weirline_control::delivery::{Subscriber, Subscription};
use weirline_record::{PartitionId, TopicId};
use weirline_replica::GroupId;

use crate::parts::sources_of;
use crate::run::Sources;

/// No group. Work may still be under way for a cursor whose topic has been deleted, and it fails there.
const NOWHERE: GroupId = GroupId { topic: TopicId(0), partition: PartitionId(0) };

#[derive(Default)]
pub(super) struct Layout {
    /// Each cursor's log and group, by its number.
    places: BTreeMap<PartitionId, (GroupId, GroupId)>,
    /// If the subscription is over many topics.
    pub sources: Option<Arc<Sources>>,
}

impl Layout {
    pub fn of(state: &State, subscription: &Subscription) -> Layout {
        let place = |(number, log)| Some((number, (log, state.topics.cursor_group_of(log)?)));
        let places = subscription.logs(&state.topics).into_iter().filter_map(place).collect();
        Layout { places, sources: sources_of(state, subscription).map(Arc::new) }
    }

    /// Whether the subscriber still has these cursors and no others.
    pub fn fits(&self, subscriber: &Subscriber) -> bool {
        self.partitions().eq(subscriber.cursors().map(|(number, _)| number))
    }

    pub fn log(&self, partition: PartitionId) -> GroupId {
        self.places.get(&partition).map_or(NOWHERE, |&(log, _)| log)
    }

    pub fn cursor_group(&self, partition: PartitionId) -> GroupId {
        self.places.get(&partition).map_or(NOWHERE, |&(_, group)| group)
    }

    /// The cursors' numbers.
    pub fn partitions(&self) -> impl ExactSizeIterator<Item = PartitionId> {
        self.places.keys().copied()
    }
}
