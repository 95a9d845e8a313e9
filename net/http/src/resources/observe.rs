//! The trace of a flow, and the cluster's running totals.

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn trace(call: &mut Call) -> Outcome {
    let room = call.room_for_page().await?;
    let max = call.query_number("max")?;
    let trace = call.services().tracer.trace(call.context(), &call.name("correlationid"), max).await?;
    let write = |json: &mut Vec<u8>| {
        answer::write_json(&trace, json);
        json.push(b'\n');
    };
    Ok(answer::whole(answer::JSON, room.fill(0, write).await?))
}

pub(crate) async fn stats(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.broker().metrics().cluster_stats(call.context()).await?))
}
