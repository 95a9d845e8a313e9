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
use weirline_core::delivery::{AttachRequest, Consumer, Deliveries};
use weirline_io::{timeout, yield_if_needed};
use weirline_record::json::write_event;

use super::Outcome;
use super::deliveries::{likely_bytes, write_delivery};
use crate::answer;
use crate::application::Application;
use crate::call::Call;
use crate::fault::Fault;
use crate::settings::duration;
use crate::unsent::Account;

pub(crate) const MEDIA_TYPE: &str = "text/event-stream";

/// The most that is taken at once.
const CHUNK_EVENTS: u32 = 256;
const CHUNK_BYTES: usize = 64 << 10;

pub(crate) async fn open(call: &mut Call) -> Outcome {
    call.check_room_for_events()?;
    let prefetch = call.query_number("prefetch")?;
    let request = AttachRequest { subscriber: call.query("subscriber"), every_leader: false, prefetch };
    let consumer = call.engine().attach(call.context(), &call.topic(), &call.subscription(), request).await?;
    let source = Source {
        application: call.application.clone(),
        consumer,
        unsent: call.unsent(),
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
    unsent: Account,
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
        let next = timeout(keep_alive, self.consumer.next(CHUNK_EVENTS, CHUNK_BYTES));
        let next = self.application.shutdown.until(next).await?;
        Some(match next {
            None => (Bytes::from_static(b": keep-alive\n\n"), Some(self)),
            Some(Ok(deliveries)) => (self.unsent.track(render(&deliveries)), Some(self)),
            Some(Err(problem)) => {
                let mut text = Vec::new();
                write_named("problem", &Fault::from(problem).located(&self.target).document(), &mut text);
                (text.into(), None)
            }
        })
    }
}

fn render(deliveries: &Deliveries) -> Vec<u8> {
    let mut text = Vec::with_capacity(likely_bytes(deliveries));
    for gap in &deliveries.gaps {
        write_named("gap", gap, &mut text);
    }
    for (delivery, event) in deliveries.runs.iter().flat_map(|run| run.iter()) {
        let id = delivery.delivery_id();
        text.extend_from_slice(b"id: ");
        text.extend_from_slice(id.as_bytes());
        text.extend_from_slice(b"\ndata: ");
        write_delivery(&id, delivery, event, write_event, &mut text);
        text.extend_from_slice(b"\n\n");
    }
    text
}

fn write_named(name: &str, data: &impl Serialize, out: &mut Vec<u8>) {
    out.extend_from_slice(format!("event: {name}\ndata: ").as_bytes());
    answer::write_json(data, out);
    out.extend_from_slice(b"\n\n");
}
