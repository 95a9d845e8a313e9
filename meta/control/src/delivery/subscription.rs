//! Subscriptions, their subscribers, and the nodes where those have consumers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_record::{NodeId, SubscriberId, SubscriptionId, TopicId};

use super::{Config, Cursor, FilterErrors, NO_FILTERS, SinkHealth};
use crate::codec::since_2;

/// The one subscriber of a `load_balance` subscription, which all its consumers share.
pub const SHARED: SubscriberId = SubscriberId(0);

/// What a node's consumer session is doing. A node without one gives its leases to whoever asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    /// It has an open stream or pull, or had a pull a moment ago.
    Live,
    /// Its consumers are gone, but deliveries that they took may still be settled.
    Finishing,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscription {
    pub id: SubscriptionId,
    pub topic: TopicId,
    pub name: String,
    pub config: Config,
    #[serde(deserialize_with = "since_2")]
    pub sink_health: SinkHealth,
    /// A restore brought its sink, and has not been resumed.
    #[serde(deserialize_with = "since_2")]
    pub sink_held: bool,
    pub subscribers: BTreeMap<SubscriberId, Subscriber>,
    /// Of every subscriber but [`SHARED`].
    pub subscriber_names: BTreeMap<String, SubscriberId>,
    /// Events settled because their `expirytime` had passed.
    pub expired: u64,
    /// Events that retention dropped before they were settled.
    pub dropped: u64,
    #[serde(deserialize_with = "since_2")]
    pub filter_errors: FilterErrors,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscriber {
    pub id: SubscriberId,
    /// `None` for [`SHARED`].
    pub name: Option<String>,
    /// A JSON list, as it was given.
    pub filters: String,
    /// One for each partition.
    pub cursors: Vec<Cursor>,
    pub sessions: BTreeMap<NodeId, Presence>,
    /// How long it has been seen without a session. `None` until the first sweep after it was last used.
    pub idle_ms: Option<u64>,
    /// Rises with each change that its lease holders must look at: any but their own progress.
    pub revision: u64,
    /// The number of writes that recorded an ack. A rise shows that its consumers can handle events.
    #[serde(deserialize_with = "since_2")]
    pub successes: u64,
    /// How many suspects have run out of attempts since the last of those.
    #[serde(deserialize_with = "since_2")]
    pub given_up: u32,
    /// It has been idle past its limit, and holds no events back from retention until it is used again.
    #[serde(deserialize_with = "since_2")]
    pub dormant: bool,
}

impl Subscriber {
    pub(super) fn new(id: SubscriberId, name: Option<String>, filters: String, cursors: Vec<Cursor>) -> Subscriber {
        Subscriber {
            id,
            name,
            filters,
            cursors,
            sessions: BTreeMap::new(),
            idle_ms: None,
            revision: 0,
            successes: 0,
            given_up: 0,
            dormant: false,
        }
    }

    pub(super) fn note_use(&mut self) {
        (self.idle_ms, self.dormant) = (None, false);
    }

    /// Whether it has what its next pull could not make again.
    pub(super) fn is_irreplaceable(&self) -> bool {
        let has_letters = |cursor: &Cursor| !cursor.dead_letters.is_empty() || !cursor.replays.is_empty();
        self.filters != NO_FILTERS || self.cursors.iter().any(has_letters)
    }

    /// Whether `node` would be given `cursor` if it asked: nobody else is using it.
    pub fn is_free_for(&self, cursor: &Cursor, node: NodeId) -> bool {
        cursor.lease.is_none_or(|lease| lease.node != node && !self.sessions.contains_key(&lease.node))
    }
}
