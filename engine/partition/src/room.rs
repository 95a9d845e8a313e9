//! Whether a partition has room for a publish, and who holds the space if it has none.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_control::{OnFull, State, Topic};
use weirline_core::{Code, Core, Problem};
use weirline_record::Offset;
use weirline_replica::{Group, GroupId};

const NAMED_HOLDERS: usize = 3;

/// As the partition's leader finds it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Room {
    Enough,
    DiskFull,
    /// Whoever still needs an event below this offset holds the partition's whole share of `retention_bytes`.
    HeldBelow(Offset),
}

impl Room {
    pub(crate) fn of(state: &State, group: &Group, is_on_full_disk: bool) -> Room {
        match state.topics.get(group.id().topic).and_then(|topic| held_below(state, topic, group)) {
            Some(offset) => Room::HeldBelow(offset),
            None if group.is_disk_full() || is_on_full_disk => Room::DiskFull,
            None => Room::Enough,
        }
    }

    pub fn held_below(self) -> Option<Offset> {
        if let Room::HeldBelow(offset) = self { Some(offset) } else { None }
    }
}

fn held_below(state: &State, topic: &Topic, group: &Group) -> Option<Offset> {
    let limit_bytes = topic.partition_bytes().filter(|_| topic.settings.on_full == OnFull::Reject)?;
    let mut newest_bytes = 0;
    let filling = group.segments().into_iter().rfind(|segment| {
        newest_bytes += segment.bytes;
        newest_bytes >= limit_bytes
    })?;
    (state.first_needed(group.id())? < filling.end_offset).then_some(filling.end_offset)
}

/// Refuses a publish while the events that subscribers still need fill the partition's share of `retention_bytes`.
pub(crate) fn check(core: &Core, topic: &Topic, group: &Group) -> Result<(), Problem> {
    let state = core.view.state();
    let Some(offset) = held_below(&state, topic, group) else { return Ok(()) };
    let detail = format!(
        "{} is full: its {} bytes of retention_bytes are held by {}, from offset {} on; consume those events, seek past \
         them or raise the limit",
        core.leaders.name_of(group.id()),
        topic.partition_bytes().unwrap_or_default(),
        name_holders(&state, &[(group.id(), offset)]),
        state.first_needed(group.id()).unwrap_or_default(),
    );
    Err(Problem::new(Code::TopicFull, detail))
}

/// Names those who need an event below the given offset of any of these partitions, the furthest behind first. Each of
/// them alone keeps a partition full.
pub fn name_holders(state: &State, full: &[(GroupId, Offset)]) -> String {
    let mut floors = BTreeMap::new();
    for &(group, below) in full {
        let Some(first_needed) = state.first_needed(group) else { continue };
        let mut note = |holder, floor: Offset| {
            if (first_needed..below).contains(&floor) {
                floors.entry(holder).or_insert(floor);
            }
        };
        for subscription in state.delivery.of_topic(group.topic) {
            for subscriber in subscription.subscribers.values().filter(|subscriber| !subscriber.dormant) {
                if let Some(cursor) = subscriber.cursors.get(group.partition.0 as usize) {
                    note(Some((&subscription.name, subscriber.name.as_ref())), cursor.floor());
                }
            }
        }
        if let Some(tasks) = state.agents.ledger(group) {
            note(None, tasks.first_needed());
        }
    }
    let mut holders = Vec::from_iter(floors);
    holders.sort_by_key(|&(_, floor)| floor);
    let names = holders.iter().take(NAMED_HOLDERS).map(|(holder, _)| match holder {
        Some((subscription, None)) => format!("subscription {subscription:?}"),
        Some((subscription, Some(subscriber))) => format!("subscriber {subscriber:?} of subscription {subscription:?}"),
        None => "the agent's tasks".to_owned(),
    });
    let more = (holders.len() > NAMED_HOLDERS).then(|| format!("{} more", holders.len() - NAMED_HOLDERS));
    let mut names: Vec<String> = names.chain(more).collect();
    match names.pop() {
        Some(last) if names.is_empty() => last,
        Some(last) => format!("{} and {last}", names.join(", ")),
        None => "events that have just been settled".to_owned(),
    }
}
