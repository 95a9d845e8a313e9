//! A subscription's dead letters.

use weirline_broker::delivery::DeadLetterQuery;

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn list(call: &mut Call) -> Outcome {
    let room = call.room_for_page().await?;
    let max = call.query_number("max")?;
    let query = DeadLetterQuery { subscriber: call.query("subscriber"), after: call.query("after"), max };
    let page = call.broker().dead_letters().list(call.context(), &call.topic(), &call.subscription(), query).await?;
    Ok(answer::whole(answer::JSON, room.fill(0, |json| answer::write_json(&page, json)).await?))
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
