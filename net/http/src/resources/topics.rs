//! Topics.

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn list(call: &mut Call) -> Outcome {
    Ok(answer::list("topics", &call.broker().topics().list(call.context()).await?))
}

pub(crate) async fn put(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::stored(call.broker().topics().put(call.context(), &call.topic(), request).await?))
}

pub(crate) async fn show(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.broker().topics().get(call.context(), &call.topic()).await?))
}

pub(crate) async fn delete(call: &mut Call) -> Outcome {
    call.broker().topics().delete(call.context(), &call.topic()).await?;
    Ok(answer::no_content())
}

/// It has no fields. One that is meant to narrow the purge must not be passed over.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct PurgeRequest {}

pub(crate) async fn purge(call: &mut Call) -> Outcome {
    let PurgeRequest {} = call.json().await?;
    Ok(answer::json(&call.broker().topics().purge(call.context(), &call.topic()).await?))
}
