//! Request and reply: one event in, and its reply out.

use weirline_broker::{Code, Problem};
use weirline_record::Event;
use weirline_record::http::STRUCTURED_TYPE;
use weirline_record::json::write_event_verbatim;

use super::Outcome;
use super::deliveries::OVERHEAD_BYTES;
use super::publish::{failed, read_events};
use crate::answer;
use crate::call::Call;
use crate::fault::Fault;

pub(crate) async fn request(call: &mut Call) -> Outcome {
    let timeout_ms = call.query_number("timeout_ms")?;
    call.room().wait_for_turn().await?;
    let [event] = <[Event; 1]>::try_from(read_events(call).await?)
        .map_err(|events| Problem::new(Code::Invalid, format!("a request is one event, not {}", events.len())))?;
    let pending =
        call.services().requests.send(call.context(), &call.topic(), event, timeout_ms).await.map_err(failed)?;
    // The replies need that memory to be published.
    call.upload.release();
    let stopping = || Err(Problem::new(Code::Unavailable, "the request is stored, but this node is shutting down"));
    let reply = call.application.shutdown.until(pending.wait()).await.unwrap_or_else(stopping);
    let reply = reply.map_err(|problem| Fault::from(problem).with_outcome("stored", None))?;
    let write = |json: &mut Vec<u8>| {
        write_event_verbatim(reply.view(), json);
        json.push(b'\n');
    };
    let json = call.room().fill(reply.bytes().len() + OVERHEAD_BYTES, write).await;
    Ok(answer::whole(STRUCTURED_TYPE, json.map_err(|fault| fault.with_outcome("stored", None))?))
}
