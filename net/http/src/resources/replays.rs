//! Replays of ranges of time into a subscription.

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn start(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    let (topic, name) = (call.topic(), call.subscription());
    Ok(answer::json(&call.broker().replays().start(call.context(), &topic, &name, request).await?))
}

pub(crate) async fn list(call: &mut Call) -> Outcome {
    let replays = call.broker().replays().list(call.context(), &call.topic(), &call.subscription()).await?;
    Ok(answer::list("replays", &replays))
}

pub(crate) async fn show(call: &mut Call) -> Outcome {
    let (topic, name, id) = (call.topic(), call.subscription(), call.path_number("replay")?);
    Ok(answer::json(&call.broker().replays().get(call.context(), &topic, &name, id).await?))
}

pub(crate) async fn cancel(call: &mut Call) -> Outcome {
    let (topic, name, id) = (call.topic(), call.subscription(), call.path_number("replay")?);
    Ok(answer::json(&call.broker().replays().cancel(call.context(), &topic, &name, id).await?))
}
