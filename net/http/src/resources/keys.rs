//! The latest event of a key in a compacted topic.

use weirline_broker::KeyEvent;
use weirline_record::json::write_event_verbatim;
use weirline_record::time::format_rfc3339;

use super::Outcome;
use super::deliveries::OVERHEAD_BYTES;
use crate::answer::{self, write_json};
use crate::call::Call;
use crate::fault::{Fault, Kind, excerpt};

pub(crate) async fn get(call: &mut Call) -> Outcome {
    let (topic, key) = (call.topic(), call.name("key"));
    let Some(found) = call.broker().keys().get(call.context(), &topic, &key).await? else {
        let detail = format!("topic {topic:?} has no key {}, or it has been deleted", excerpt(key.as_bytes()));
        return Err(Fault::new(Kind::NoSuchKey, detail));
    };
    let likely_bytes = found.event.bytes().len() + OVERHEAD_BYTES;
    Ok(answer::whole(answer::JSON, call.room().fill(likely_bytes, |json| write(&found, json)).await?))
}

fn write(found: &KeyEvent, json: &mut Vec<u8>) {
    json.extend_from_slice(br#"{"event":"#);
    write_event_verbatim(found.event.view(), json);
    json.extend_from_slice(br#","partition":"#);
    write_json(&found.partition, json);
    json.extend_from_slice(br#","offset":"#);
    write_json(&found.offset, json);
    json.extend_from_slice(br#","stored_at":"#);
    write_json(&format_rfc3339(found.stored_ms), json);
    json.extend_from_slice(b"}\n");
}
