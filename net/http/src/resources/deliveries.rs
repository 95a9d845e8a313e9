//! Long-poll pulls and their settlement.

use std::io::Write;
use std::pin::pin;
use std::time::Duration;

use weirline_broker::delivery::{Deliveries, DeliveryRange, PULL_BYTES, PullRequest, Pulled};
use weirline_io::timeout;
use weirline_record::EventRef;
use weirline_record::json::write_event_verbatim;

use super::Outcome;
use crate::answer;
use crate::call::Call;
use crate::fault::Fault;
use crate::unsent::Room;

/// Room for what JSON adds to one event and its delivery.
pub(super) const OVERHEAD_BYTES: usize = 256;
/// A long poll that has found nothing after this long gives its memory back. What wakes it is new, and so is shared
/// with the log's tail until the answer is written.
const IDLE_AFTER: Duration = Duration::from_millis(200);

pub(crate) async fn pull(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    let mut room = call.room();
    // At shutdown a waiting pull ends as if its time were up.
    let pulled = call.application.shutdown.until(take(call, request, &mut room)).await.transpose()?;
    let nothing = Deliveries::default();
    let deliveries = pulled.as_ref().map_or(&nothing, |pulled| &pulled.deliveries);
    let json = room.fill(likely_bytes(deliveries), |json| write_answer(deliveries, json)).await?;
    pulled.map(Pulled::keep);
    Ok(answer::whole(answer::JSON, json))
}

async fn take(call: &Call, request: PullRequest, room: &mut Room) -> Result<Pulled, Fault> {
    let (topic, name, may_wait) = (call.topic(), call.subscription(), request.wait_ms.is_some_and(|ms| ms > 0));
    let max_bytes = room.reserve_portion(PULL_BYTES).await?;
    let mut pulling = pin!(call.broker().consumers().pull_within(call.context(), &topic, &name, request, max_bytes));
    if may_wait {
        match timeout(IDLE_AFTER, pulling.as_mut()).await {
            Some(pulled) => return Ok(pulled?),
            None => room.release(),
        }
    }
    Ok(pulling.await?)
}

fn write_answer(deliveries: &Deliveries, json: &mut Vec<u8>) {
    json.extend_from_slice(br#"{"deliveries":["#);
    for (index, (delivery, event)) in deliveries.runs.iter().flat_map(|run| run.iter()).enumerate() {
        json.extend_from_slice(if index == 0 { b"" } else { b"," });
        write_delivery(&delivery.delivery_id(), (deliveries, delivery), event, write_event_verbatim, json);
    }
    json.push(b']');
    if !deliveries.gaps.is_empty() {
        json.extend_from_slice(br#","gaps":"#);
        answer::write_json(&Vec::from_iter(deliveries.gap_views()), json);
    }
    json.extend_from_slice(b"}\n");
}

pub(super) fn likely_bytes(deliveries: &Deliveries) -> usize {
    deliveries.runs.iter().map(|run| run.events.size()).sum::<usize>() + (deliveries.count() + 1) * OVERHEAD_BYTES
}

/// Written by hand, so that the event's bytes are copied and never parsed.
pub(super) fn write_delivery(
    id: &str,
    (deliveries, delivery): (&Deliveries, DeliveryRange),
    event: EventRef<'_>,
    write_event: fn(EventRef<'_>, &mut Vec<u8>),
    out: &mut Vec<u8>,
) {
    let (attempt, offset, (topic, partition)) =
        (delivery.attempt, delivery.offset, deliveries.place(delivery.cursor.partition));
    write!(out, r#"{{"delivery_id":"{id}","attempt":{attempt},"#).expect("a vector takes every write");
    if let Some(topic) = topic {
        // No character of a topic's name needs an escape.
        write!(out, r#""topic":"{topic}","#).expect("a vector takes every write");
    }
    write!(out, r#""partition":{partition},"offset":{offset},"event":"#).expect("a vector takes every write");
    write_event(event, out);
    out.push(b'}');
}

pub(crate) async fn ack(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::json(
        &call.broker().consumers().ack(call.context(), &call.topic(), &call.subscription(), request).await?,
    ))
}

pub(crate) async fn nack(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::json(
        &call.broker().consumers().nack(call.context(), &call.topic(), &call.subscription(), request).await?,
    ))
}

pub(crate) async fn extend(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::json(
        &call.broker().consumers().extend(call.context(), &call.topic(), &call.subscription(), request).await?,
    ))
}

pub(crate) async fn release(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::json(
        &call.broker().consumers().release(call.context(), &call.topic(), &call.subscription(), request).await?,
    ))
}
