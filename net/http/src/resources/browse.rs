//! Reading events without a cursor: a partition in order, or those with one `id`.

use weirline_broker::{Action, Page};
use weirline_record::json::write_event_verbatim;
use weirline_record::time::{format_rfc3339, parse_rfc3339_ms};
use weirline_record::{Offset, PartitionId};

use super::Outcome;
use super::deliveries::OVERHEAD_BYTES;
use crate::answer::{self, write_json};
use crate::call::Call;
use crate::fault::{Fault, Kind};

const DEFAULT_MAX: u32 = 100;

pub(crate) async fn browse(call: &mut Call) -> Outcome {
    let partition = PartitionId(call.path_number("partition")?);
    let offset = match (call.query_number("offset")?, call.query("since").map(|time| parse_rfc3339_ms(&time))) {
        (offset, None) => Offset(offset.unwrap_or(0)),
        (None, Some(Some(time_ms))) => {
            call.broker().topics().offset_at(call.context(), &call.topic(), partition, time_ms).await?
        }
        (None, Some(None)) => {
            let detail = "since must be an RFC 3339 time, such as 2030-01-31T12:00:00Z";
            return Err(Fault::new(Kind::InvalidParameter, detail));
        }
        (Some(_), Some(_)) => return Err(Fault::new(Kind::InvalidParameter, "give offset or since, not both")),
    };
    let max = call.query_number("max")?.unwrap_or(DEFAULT_MAX);
    let room = call.room_for_page().await?;
    let page = call.broker().topics().browse(call.context(), &call.topic(), partition, offset, max as usize).await?;
    let likely_bytes = page.events.iter().map(|(_, event)| event.bytes().len() + OVERHEAD_BYTES).sum();
    Ok(answer::whole(answer::JSON, room.fill(likely_bytes, |json| write_page(&page, json)).await?))
}

pub(crate) async fn find(call: &mut Call) -> Outcome {
    call.broker().access().topic_for(call.context(), &call.topic(), Action::Consume).await?;
    let unnamed =
        || Fault::new(Kind::InvalidParameter, "give the id of the events to find, and if you like their source");
    let (id, source) = (call.query("id").ok_or_else(unnamed)?, call.query("source"));
    let room = call.room_for_page().await?;
    let found = call.broker().finder().find(call.context(), &call.topic(), &id, source.as_deref()).await?;
    Ok(answer::whole(answer::JSON, room.fill(0, |json| write_json(&found, json)).await?))
}

fn write_page(page: &Page, json: &mut Vec<u8>) {
    json.extend_from_slice(br#"{"events":["#);
    for (index, (offset, event)) in page.events.iter().enumerate() {
        json.extend_from_slice(if index == 0 { br#"{"offset":"# } else { br#",{"offset":"# });
        write_json(offset, json);
        json.extend_from_slice(br#","stored_at":"#);
        write_json(&format_rfc3339(page.stored_ms[index]), json);
        json.extend_from_slice(br#","event":"#);
        write_event_verbatim(event.view(), json);
        json.push(b'}');
    }
    json.extend_from_slice(br#"],"next_offset":"#);
    write_json(&page.next_offset, json);
    if !page.unreadable.is_empty() {
        json.extend_from_slice(br#","unreadable":"#);
        write_json(&page.unreadable, json);
    }
    json.extend_from_slice(b"}\n");
}
