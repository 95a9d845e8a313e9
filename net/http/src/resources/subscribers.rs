//! The subscribers of a `broadcast` or `multicast` subscription.

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn list(call: &mut Call) -> Outcome {
    let subscribers =
        call.broker().subscriptions().subscribers(call.context(), &call.topic(), &call.subscription()).await?;
    Ok(answer::list("subscribers", &subscribers))
}

pub(crate) async fn put(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    let (topic, name, id) = (call.topic(), call.subscription(), call.name("id"));
    Ok(answer::stored(call.broker().subscriptions().put_subscriber(call.context(), &topic, &name, &id, request).await?))
}

pub(crate) async fn show(call: &mut Call) -> Outcome {
    let (topic, name, id) = (call.topic(), call.subscription(), call.name("id"));
    Ok(answer::json(&call.broker().subscriptions().subscriber(call.context(), &topic, &name, &id).await?))
}

pub(crate) async fn delete(call: &mut Call) -> Outcome {
    call.broker()
        .subscriptions()
        .delete_subscriber(call.context(), &call.topic(), &call.subscription(), &call.name("id"))
        .await?;
    Ok(answer::no_content())
}
