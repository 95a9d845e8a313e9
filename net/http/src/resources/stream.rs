//! Deliveries as Server-Sent Events.
//!
//! The response body owns the consumer and asks it for more only when hyper has room. When the connection ends, for
//! any reason, the body is dropped and the engine hands its open deliveries on. Nothing here acks.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::HeaderValue;
use http::header::CACHE_CONTROL;
use serde::Serialize;
use weirline_broker::delivery::{AttachRequest, Consumer, Deliveries, Reach};
use weirline_io::{timeout, yield_if_needed};
use weirline_record::TenantId;
use weirline_record::json::write_event;

use super::Outcome;
use super::deliveries::{likely_bytes, write_delivery};
use crate::answer;
use crate::application::Application;
use crate::call::Call;
use crate::fault::Fault;
use crate::settings::duration;
use crate::unsent::SMALL_BYTES;

pub(crate) const MEDIA_TYPE: &str = "text/event-stream";

/// The most that is taken at once.
const CHUNK_EVENTS: u32 = 256;
const CHUNK_BYTES: usize = 64 << 10;
/// The same while its tenant is short of memory. Such a chunk needs none, unless one event is large.
const SMALL_CHUNK: (u32, usize) = (32, SMALL_BYTES / 2);

pub(crate) async fn open(call: &mut Call) -> Outcome {
    call.room().wait_for_turn().await?;
    let prefetch = call.query_number("prefetch")?;
    let request = AttachRequest { subscriber: call.query("subscriber"), reach: Reach::OneNode, prefetch };
    let consumer =
        call.broker().consumers().attach(call.context(), &call.topic(), &call.subscription(), request).await?;
    let source = Source {
        application: call.application.clone(),
        consumer,
        tenant: call.context().tenant(),
        target: call.head.uri.clone(),
    };
    let greeting = stream::iter([Bytes::from_static(b": open\n\n")]);
    let chunks = stream::unfold(Some(source), async |source| source?.next().await);
    let mut answer = answer::stream(MEDIA_TYPE, greeting.chain(chunks).boxed_local());
    answer.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    // Asks a reverse proxy to pass each event on at once.
    answer.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    Ok(answer)
}

struct Source {
    application: Rc<Application>,
    consumer: Consumer,
    tenant: TenantId,
    target: http::Uri,
}

impl Drop for Source {
    fn drop(&mut self) {
        if self.application.shutdown.is_triggered() {
            self.consumer.dismiss();
        }
    }
}

impl Source {
    /// The next chunk, and the source if more may follow.
    async fn next(self) -> Option<(Bytes, Option<Source>)> {
        yield_if_needed().await;
        let keep_alive = duration(self.application.settings.keep_alive_ms);
        let has_room = self.application.unsent.room(self.tenant).could_take(4 * CHUNK_BYTES);
        let (max_events, max_bytes) = if has_room { (CHUNK_EVENTS, CHUNK_BYTES) } else { SMALL_CHUNK };
        let next = async {
            let Some(deliveries) = timeout(keep_alive, self.consumer.next(max_events, max_bytes)).await else {
                return Ok(Bytes::from_static(b": keep-alive\n\n"));
            };
            self.chunk(&deliveries?).await.inspect_err(|_| self.consumer.dismiss())
        };
        let next: Result<Bytes, Fault> = self.application.shutdown.until(next).await?;
        Some(match next {
            Ok(chunk) => (chunk, Some(self)),
            Err(fault) => {
                let mut text = Vec::new();
                write_named("problem", &fault.located(&self.target).document(), &mut text);
                (text.into(), None)
            }
        })
    }

    async fn chunk(&self, deliveries: &Deliveries) -> Result<Bytes, Fault> {
        let (mut room, bytes) = (self.application.unsent.room(self.tenant), likely_bytes(deliveries));
        if bytes > SMALL_BYTES {
            // In turn with new requests: a stream never ends, so it could keep them waiting for ever.
            room.reserve(bytes).await?;
        }
        room.fill(bytes, |text| render(deliveries, text)).await
    }
}

fn render(deliveries: &Deliveries, text: &mut Vec<u8>) {
    for gap in deliveries.gap_views() {
        write_named("gap", &gap, text);
    }
    for (delivery, event) in deliveries.runs.iter().flat_map(|run| run.iter()) {
        let id = delivery.delivery_id();
        text.extend_from_slice(b"id: ");
        text.extend_from_slice(id.as_bytes());
        text.extend_from_slice(b"\ndata: ");
        write_delivery(&id, (deliveries, delivery), event, write_event, text);
        text.extend_from_slice(b"\n\n");
    }
}

fn write_named(name: &str, data: &impl Serialize, out: &mut Vec<u8>) {
    out.extend_from_slice(format!("event: {name}\ndata: ").as_bytes());
    answer::write_json(data, out);
    out.extend_from_slice(b"\n\n");
}
