//! Subscriptions, and seeking their cursors.

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn list(call: &mut Call) -> Outcome {
    Ok(answer::list("subscriptions", &call.engine().subscriptions(call.context(), &call.topic()).await?))
}

pub(crate) async fn put(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    let (topic, name) = (call.topic(), call.subscription());
    Ok(answer::stored(call.engine().put_subscription(call.context(), &topic, &name, request).await?))
}

pub(crate) async fn show(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.engine().subscription(call.context(), &call.topic(), &call.subscription()).await?))
}

pub(crate) async fn delete(call: &mut Call) -> Outcome {
    call.engine().delete_subscription(call.context(), &call.topic(), &call.subscription()).await?;
    Ok(answer::no_content())
}

pub(crate) async fn seek(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::json(&call.engine().seek(call.context(), &call.topic(), &call.subscription(), request).await?))
}
