//! Links to other clusters.

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn list(call: &mut Call) -> Outcome {
    Ok(answer::list("links", &call.services().links.admin.list(call.context()).await?))
}

pub(crate) async fn put(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::stored(call.services().links.admin.put(call.context(), &call.name("link"), request).await?))
}

pub(crate) async fn show(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.services().links.admin.get(call.context(), &call.name("link")).await?))
}

pub(crate) async fn delete(call: &mut Call) -> Outcome {
    call.services().links.admin.delete(call.context(), &call.name("link")).await?;
    Ok(answer::no_content())
}

/// It has no fields. One that is meant to narrow the promotion must not be passed over.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct PromoteRequest {}

pub(crate) async fn promote(call: &mut Call) -> Outcome {
    let PromoteRequest {} = call.json().await?;
    Ok(answer::json(&call.services().links.admin.promote(call.context(), &call.name("link")).await?))
}
