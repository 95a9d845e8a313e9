//! A topic's scheduled events.

use schemars::JsonSchema;
use serde::Serialize;
use weirline_broker::Action;
use weirline_services::schedules::{DEFAULT_LISTED, Query};

use super::Outcome;
use crate::answer;
use crate::call::Call;
use crate::fault::{Fault, Kind};

#[derive(Serialize, JsonSchema)]
pub(crate) struct CancelAnswer {
    /// More than 1 if the event was scheduled more than once.
    cancelled: u64,
}

fn unnamed() -> Fault {
    Fault::new(Kind::InvalidParameter, "give both source and id, which together name an event")
}

pub(crate) async fn list(call: &mut Call) -> Outcome {
    let (source, id) = (call.query("source"), call.query("id"));
    if source.is_some() != id.is_some() {
        return Err(unnamed());
    }
    let query = Query {
        identity: source.as_deref().zip(id.as_deref()),
        after: call.query("after").as_deref().map(str::parse).transpose()?,
        max: call.query_number("max")?.unwrap_or(DEFAULT_LISTED),
    };
    let room = call.room_for_page().await?;
    let page = call.services().schedules.list(call.context(), &call.topic(), query).await?;
    Ok(answer::whole(answer::JSON, room.fill(0, |json| answer::write_json(&page, json)).await?))
}

pub(crate) async fn cancel(call: &mut Call) -> Outcome {
    call.broker().access().topic_for(call.context(), &call.topic(), Action::Publish).await?;
    let (source, id) = call.query("source").zip(call.query("id")).ok_or_else(unnamed)?;
    let cancelled = call.services().schedules.cancel(call.context(), &call.topic(), &source, &id).await?;
    Ok(answer::json(&CancelAnswer { cancelled }))
}
