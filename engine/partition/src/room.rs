//! Whether a partition has room for a publish, and who holds the space if it has none.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_control::delivery::SubscriberKey;
use weirline_control::{OnFull, State, Topic};
use weirline_core::{Code, Core, Problem};
use weirline_record::Offset;
use weirline_replica::Group;

use crate::replicas::Replica;

const NAMED_HOLDERS: usize = 3;

/// The first offset that a subscriber needs, or with `None` an agent's tasks.
pub type Holder = (Offset, Option<SubscriberKey>);

/// As the partition's leader finds it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Room {
    Enough,
    DiskFull,
    /// Each of these alone holds the partition's whole share of `retention_bytes`.
    HeldBy(Vec<Holder>),
}

impl Room {
    pub fn holders(&self) -> Option<&[Holder]> {
        if let Room::HeldBy(holders) = self { Some(holders) } else { None }
    }
}

/// The end of the segment that fills the partition's share, counting from the newest, if the topic then refuses events.
pub(crate) fn filled_below(topic: &Topic, group: &Group) -> Option<Offset> {
    let limit_bytes = topic.bytes_for(group.id().partition).filter(|_| topic.settings.on_full == OnFull::Reject)?;
    let mut newest_bytes = 0;
    let filling = crate::tiering::kept_segments(topic, group).into_iter().rfind(|segment| {
        newest_bytes += segment.bytes;
        newest_bytes >= limit_bytes
    })?;
    Some(filling.end_offset)
}

/// Who keeps the partition full, by what the replica last heard. Some may have moved on since.
pub(crate) fn held_by(state: &State, replica: &Replica) -> Option<Vec<Holder>> {
    let below = filled_below(state.topics.get(replica.id.topic)?, &replica.group)?;
    (replica.needs.first(state)? < below).then(|| replica.needs.holders_below(state, below))
}

/// Refuses a publish while the events that subscribers still need fill the partition's share of `retention_bytes`.
pub(crate) fn check(core: &Core, topic: &Topic, replica: &Replica) -> Result<(), Problem> {
    let state = core.view.state();
    let Some(holders) = held_by(&state, replica) else { return Ok(()) };
    let detail = format!(
        "{} is full: its {} bytes of retention_bytes are held by {}, from offset {} on; consume those events, seek past \
         them or raise the limit",
        core.leaders.name_of(replica.id),
        topic.bytes_for(replica.id.partition).unwrap_or_default(),
        name_holders(&state, &holders),
        replica.needs.first(&state).unwrap_or_default(),
    );
    Err(Problem::new(Code::TopicFull, detail))
}

/// Names each once, the furthest behind first.
pub fn name_holders<'a>(state: &State, holders: impl IntoIterator<Item = &'a Holder>) -> String {
    let mut floors = BTreeMap::new();
    for &(floor, key) in holders {
        floors.entry(key).or_insert(floor);
    }
    let name = |key: Option<SubscriberKey>| {
        let Some(key) = key else { return Some("the agent's tasks".to_owned()) };
        let subscription = &state.delivery.subscription(key.subscription)?.name;
        Some(match &state.delivery.subscriber(key)?.name {
            None => format!("subscription {subscription:?}"),
            Some(subscriber) => format!("subscriber {subscriber:?} of subscription {subscription:?}"),
        })
    };
    let mut holders: Vec<_> = floors.into_iter().filter_map(|(key, floor)| Some((floor, name(key)?))).collect();
    holders.sort();
    let more = (holders.len() > NAMED_HOLDERS).then(|| format!("{} more", holders.len() - NAMED_HOLDERS));
    let mut names: Vec<String> = holders.into_iter().take(NAMED_HOLDERS).map(|(_, name)| name).chain(more).collect();
    match names.pop() {
        Some(last) if names.is_empty() => last,
        Some(last) => format!("{} and {last}", names.join(", ")),
        None => "a cursor that has just been made or moved".to_owned(),
    }
}
