//! Finding a topic's events by their `id`.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use serde::Serialize;
use weirline_access::{Access, Action, Context};
use weirline_core::Problem;
use weirline_delivery::event_as_json;
use weirline_partition::Ids;
use weirline_record::time::format_rfc3339;
use weirline_record::{Event, Limits, Offset, PartitionId};
use weirline_replica::GroupId;

/// An answer ends with the event that reaches either.
const MOST_EVENTS: usize = 1_000;
const MOST_BYTES: usize = 2 << 20;
const ASKED_AT_ONCE: usize = 16;

#[derive(Debug, Serialize, schemars::JsonSchema)]
pub struct FoundEvents {
    /// The earliest first.
    pub events: Vec<FoundEvent>,
    /// There are more.
    pub truncated: bool,
}

#[derive(Debug, Serialize, schemars::JsonSchema)]
pub struct FoundEvent {
    pub partition: PartitionId,
    pub offset: Offset,
    /// By the clock of the partition's leader.
    #[schemars(extend("format" = "date-time"))]
    pub stored_at: String,
    #[serde(serialize_with = "event_as_json")]
    pub event: Event,
}

#[derive(Clone, Copy)]
pub struct Finder<'a> {
    pub(crate) access: &'a Access,
    pub(crate) ids: &'a Ids,
}

impl Finder<'_> {
    /// The stored events with this `id`, from any source unless one is given. It fails rather than miss one.
    pub async fn find(
        self,
        context: &Context,
        topic: &str,
        id: &str,
        source: Option<&str>,
    ) -> Result<FoundEvents, Problem> {
        let topic = self.access.topic_for(context, topic, Action::Consume).await?;
        let ask =
            |group: GroupId| async move { (group, self.ids.find(group, id, source, (MOST_EVENTS, MOST_BYTES)).await) };
        let mut answers = stream::iter(topic.groups()).map(ask).buffer_unordered(ASKED_AT_ONCE);
        let (mut found, mut bytes, mut truncated) = (BTreeMap::new(), 0, false);
        while let Some((group, matches)) = answers.next().await {
            let matches = matches?;
            truncated |= matches.truncated;
            for ((offset, stored_ms), event) in matches.places.into_iter().zip(matches.events) {
                bytes += event.len();
                found.insert((stored_ms, group.partition, offset), Event::validate(event, &Limits::FORMAT)?);
            }
            while let Some(last) = found.values().next_back().map(|event| event.bytes().len())
                && (found.len() > MOST_EVENTS || bytes - last >= MOST_BYTES)
            {
                found.pop_last();
                (bytes, truncated) = (bytes - last, true);
            }
        }
        let events = found.into_iter().map(|((stored_ms, partition, offset), event)| FoundEvent {
            partition,
            offset,
            stored_at: format_rfc3339(stored_ms),
            event,
        });
        Ok(FoundEvents { events: events.collect(), truncated })
    }
}
