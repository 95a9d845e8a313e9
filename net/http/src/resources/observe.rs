//! The trace of a flow, and the cluster's running totals.

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn trace(call: &mut Call) -> Outcome {
    call.check_room_for_events()?;
    let max = call.query_number("max")?;
    let trace = call.engine().trace(call.context(), &call.name("correlationid"), max).await?;
    let mut json = Vec::new();
    answer::write_json(&trace, &mut json);
    json.push(b'\n');
    Ok(call.answer_with_events(json))
}

pub(crate) async fn stats(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().cluster_stats(call.context()).await?))
}
