//! Every topic and subscription with its figures, and a topic's newest events.

use weirline_record::PartitionId;
use weirline_services::overview::{HistoryQuery, ListQuery};

use super::Outcome;
use crate::answer;
use crate::call::Call;
use crate::fault::Fault;

fn list_query(call: &Call) -> Result<ListQuery, Fault> {
    Ok(ListQuery {
        search: call.query("search"),
        only: call.query("only").as_deref().map(str::parse).transpose()?.unwrap_or_default(),
        sort: call.query("sort").as_deref().map(str::parse).transpose()?.unwrap_or_default(),
        skip: call.query_number("skip")?.unwrap_or(0),
        max: call.query_number("max")?,
    })
}

pub(crate) async fn topics(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.services().overview.topics(call.context(), list_query(call)?).await?))
}

pub(crate) async fn subscriptions(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.services().overview.subscriptions(call.context(), list_query(call)?).await?))
}

pub(crate) async fn history(call: &mut Call) -> Outcome {
    let query = HistoryQuery {
        partition: call.query_number("in_partition")?.map(PartitionId),
        search: call.query("search"),
        before: call.query("before"),
        after: call.query("after"),
        max: call.query_number("max")?,
    };
    let room = call.room_for_page().await?;
    let page = call.services().overview.history(call.context(), &call.topic(), query).await?;
    Ok(answer::whole(answer::JSON, room.fill(0, |json| answer::write_json(&page, json)).await?))
}
