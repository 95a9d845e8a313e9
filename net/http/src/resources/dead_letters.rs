//! A subscription's dead letters.

use weirline_broker::delivery::DeadLetterQuery;
use weirline_record::{Offset, PartitionId};

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn list(call: &mut Call) -> Outcome {
    let room = call.room_for_page().await?;
    let max = call.query_number("max")?;
    let order = call.query("order").as_deref().map(str::parse).transpose()?.unwrap_or_default();
    let (subscriber, event_id, after) = (call.query("subscriber"), call.query("event_id"), call.query("after"));
    let query = DeadLetterQuery { subscriber, event_id, order, after, max };
    let page = call.broker().dead_letters().list(call.context(), &call.topic(), &call.subscription(), query).await?;
    Ok(answer::whole(answer::JSON, room.fill(0, |json| answer::write_json(&page, json)).await?))
}

pub(crate) async fn get(call: &mut Call) -> Outcome {
    let place = (PartitionId(call.path_number("partition")?), Offset(call.path_number("event_offset")?));
    let room = call.room_for_page().await?;
    let (topic, name, subscriber) = (call.topic(), call.subscription(), call.query("subscriber"));
    let letter = call.broker().dead_letters().get(call.context(), &topic, &name, subscriber.as_deref(), place).await?;
    Ok(answer::whole(answer::JSON, room.fill(0, |json| answer::write_json(&letter, json)).await?))
}

pub(crate) async fn replay(call: &mut Call) -> Outcome {
    let selection = call.json().await?;
    let (topic, name) = (call.topic(), call.subscription());
    Ok(answer::json(&call.broker().dead_letters().replay(call.context(), &topic, &name, selection).await?))
}

pub(crate) async fn purge(call: &mut Call) -> Outcome {
    let selection = call.json().await?;
    let (topic, name) = (call.topic(), call.subscription());
    Ok(answer::json(&call.broker().dead_letters().purge(call.context(), &topic, &name, selection).await?))
}
