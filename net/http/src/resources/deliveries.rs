//! Long-poll pulls and their settlement.

use std::io::Write;

use weirline_core::delivery::{Deliveries, DeliveryRange};
use weirline_record::EventRef;
use weirline_record::json::write_event_verbatim;

use super::Outcome;
use crate::answer;
use crate::call::Call;

/// Room for what JSON adds to one event and its delivery.
const OVERHEAD_BYTES: usize = 256;

pub(crate) async fn pull(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    call.check_room_for_events()?;
    let (topic, name) = (call.topic(), call.subscription());
    let pulled = call.engine().pull(call.context(), &topic, &name, request);
    // At shutdown a waiting pull ends as if its time were up.
    let deliveries = call.application.shutdown.until(pulled).await.transpose()?.unwrap_or_default();

    let mut json = Vec::with_capacity(likely_bytes(&deliveries));
    json.extend_from_slice(br#"{"deliveries":["#);
    for (index, (delivery, event)) in deliveries.runs.iter().flat_map(|run| run.iter()).enumerate() {
        json.extend_from_slice(if index == 0 { b"" } else { b"," });
        write_delivery(&delivery.delivery_id(), delivery, event, write_event_verbatim, &mut json);
    }
    json.push(b']');
    if !deliveries.gaps.is_empty() {
        json.extend_from_slice(br#","gaps":"#);
        answer::write_json(&deliveries.gaps, &mut json);
    }
    json.extend_from_slice(b"}\n");
    Ok(call.answer_with_events(json))
}

pub(super) fn likely_bytes(deliveries: &Deliveries) -> usize {
    deliveries.runs.iter().map(|run| run.events.bytes().len()).sum::<usize>()
        + (deliveries.count() + 1) * OVERHEAD_BYTES
}

/// Written by hand, so that the event's bytes are copied and never parsed.
pub(super) fn write_delivery(
    id: &str,
    delivery: DeliveryRange,
    event: EventRef<'_>,
    write_event: fn(EventRef<'_>, &mut Vec<u8>),
    out: &mut Vec<u8>,
) {
    let (attempt, partition, offset) = (delivery.attempt, delivery.cursor.partition, delivery.offset);
    write!(out, r#"{{"delivery_id":"{id}","attempt":{attempt},"partition":{partition},"offset":{offset},"event":"#)
        .expect("a vector takes every write");
    write_event(event, out);
    out.push(b'}');
}

pub(crate) async fn ack(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::json(&call.engine().ack(call.context(), &call.topic(), &call.subscription(), request).await?))
}

pub(crate) async fn nack(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::json(&call.engine().nack(call.context(), &call.topic(), &call.subscription(), request).await?))
}

pub(crate) async fn extend(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::json(&call.engine().extend(call.context(), &call.topic(), &call.subscription(), request).await?))
}

pub(crate) async fn release(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::json(&call.engine().release(call.context(), &call.topic(), &call.subscription(), request).await?))
}
