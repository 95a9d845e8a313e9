//! A subscription's dead letters.

use weirline_broker::delivery::{DeadLetterOrder, DeadLetterQuery};
use weirline_record::{Offset, PartitionId};

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn list(call: &mut Call) -> Outcome {
    let room = call.room_for_page().await?;
    let max = call.query_number("max")?;
    let (search, reason) = (call.query("search"), call.query("reason"));
    let usual = if search.is_some() || reason.is_some() { DeadLetterOrder::Newest } else { DeadLetterOrder::Offset };
    let order = call.query("order").as_deref().map(str::parse).transpose()?.unwrap_or(usual);
    let (subscriber, event_id, after) = (call.query("subscriber"), call.query("event_id"), call.query("after"));
    let query = DeadLetterQuery { subscriber, event_id, search, reason, order, after, max };
    let page = call.broker().dead_letters().list(call.context(), &call.topic(), &call.subscription(), query).await?;
    Ok(answer::whole(answer::JSON, room.fill(0, |json| answer::write_json(&page, json)).await?))
}

pub(crate) async fn reasons(call: &mut Call) -> Outcome {
    // The answer is small, but the letters that it is made from are not.
    let _room = call.room_for_page().await?;
    let (topic, name, subscriber) = (call.topic(), call.subscription(), call.query("subscriber"));
    let letters = call.broker().dead_letters();
    Ok(answer::json(
        &letters.reasons(call.context(), &topic, &name, subscriber.as_deref(), call.query("search")).await?,
    ))
}

pub(crate) async fn get(call: &mut Call) -> Outcome {
    let source = call.route.parameters().any(|name| name == "source_topic").then(|| call.name("source_topic"));
    let place =
        (source.as_deref(), PartitionId(call.path_number("partition")?), Offset(call.path_number("event_offset")?));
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
