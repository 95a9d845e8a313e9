//! What must hold of a mirror, for the swarm and for scenarios. Each function runs on a core.

use weirline_broker::{Broker, Code, Context, Problem};
use weirline_control::Topic;
use weirline_record::{Offset, SharedEvent};

/// One event, with all that a link must keep of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kept {
    pub partition: u32,
    pub offset: u64,
    pub stored_ms: u64,
    pub id: String,
    /// Of the whole event.
    pub digest: u64,
}

async fn find(broker: &Broker, context: &Context, name: &str) -> Result<std::rc::Rc<Topic>, Problem> {
    broker.control().catch_up().await?;
    let topic = broker.control().state().topics.named(context.tenant(), name).cloned();
    topic.ok_or_else(|| Problem::new(Code::NotFound, format!("there is no topic {name}")))
}

/// Every event of a topic, partition by partition.
pub async fn read_topic(broker: &Broker, context: &Context, name: &str) -> Result<Vec<Kept>, Problem> {
    let mut found = Vec::new();
    for log in find(broker, context, name).await?.groups() {
        let (mut from, end) = (Offset(0), broker.logs().confirmed_end(log).await?);
        while from < end {
            let chunk = broker.logs().read_latest(log, from, 1 << 20).await?;
            for (first, stored_ms, block) in chunk.blocks_from(from.max(chunk.start_offset)) {
                let events = block.open().map_err(|error| Problem::invalid(error.to_string()))?;
                let kept = |(event, offset): (SharedEvent, u64)| {
                    let (id, digest) =
                        (event.view().id().to_owned(), xxhash_rust::xxh3::xxh3_64(&event.view().encoded()));
                    Kept { partition: log.partition.0, offset, stored_ms, id, digest }
                };
                found.extend(events.into_shared().zip(first.0..).map(kept));
            }
            let next = chunk.next_offset.max(chunk.start_offset);
            if next <= from {
                return Err(Problem::unavailable(format!("{log} gives nothing at {from}, and ends at {end}")));
            }
            from = next;
        }
    }
    Ok(found)
}

/// Describes a cursor of this subscription that has passed the end of its partition, if one has.
pub async fn cursor_ahead(
    broker: &Broker,
    context: &Context,
    name: &str,
    subscription: &str,
) -> Result<Option<String>, Problem> {
    let cursors = broker.subscriptions().get(context, name, subscription).await?.cursors;
    let topic = find(broker, context, name).await?;
    for cursor in cursors {
        let floor = topic.partitions[cursor.partition.0 as usize].floor;
        let end = broker.logs().confirmed_end(topic.group(cursor.partition)).await?.max(floor);
        if cursor.offset > end {
            return Ok(Some(format!("{name}/{subscription} has {cursor:?}, in a mirror that ends at {end}")));
        }
    }
    Ok(None)
}
