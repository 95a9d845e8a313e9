//! Reading a partition without a cursor.

use weirline_record::json::write_event_verbatim;
use weirline_record::{Offset, PartitionId};

use super::Outcome;
use crate::answer::write_json;
use crate::call::Call;

const DEFAULT_MAX: u32 = 100;

pub(crate) async fn browse(call: &mut Call) -> Outcome {
    call.check_room_for_events()?;
    let partition = PartitionId(call.path_number("partition")?);
    let offset = Offset(call.query_number("offset")?.unwrap_or(0));
    let max = call.query_number("max")?.unwrap_or(DEFAULT_MAX);
    let page = call.engine().browse(call.context(), &call.topic(), partition, offset, max as usize).await?;

    let mut json = br#"{"events":["#.to_vec();
    for (index, (offset, event)) in page.events.iter().enumerate() {
        json.extend_from_slice(if index == 0 { br#"{"offset":"# } else { br#",{"offset":"# });
        write_json(offset, &mut json);
        json.extend_from_slice(br#","event":"#);
        write_event_verbatim(event.view(), &mut json);
        json.push(b'}');
    }
    json.extend_from_slice(br#"],"next_offset":"#);
    write_json(&page.next_offset, &mut json);
    json.extend_from_slice(b"}\n");
    Ok(call.answer_with_events(json))
}
