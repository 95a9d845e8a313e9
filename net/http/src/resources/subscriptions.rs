//! Subscriptions, and seeking their cursors.

use serde::Serialize;
use weirline_broker::delivery::SubscriptionView;
use weirline_groups::GroupView;

use super::Outcome;
use crate::answer;
use crate::call::Call;

#[derive(Serialize, schemars::JsonSchema)]
pub(crate) struct SubscriptionList {
    subscriptions: Vec<SubscriptionView>,
    /// Kafka's consumer groups that have members or commits in the topic.
    groups: Vec<GroupView>,
}

pub(crate) async fn list(call: &mut Call) -> Outcome {
    let (context, topic) = (call.context(), call.topic());
    let subscriptions = call.broker().subscriptions().list(context, &topic).await?;
    let groups = call.services().groups.lags.of_topic(context, &topic).await?;
    Ok(answer::json(&SubscriptionList { subscriptions, groups }))
}

#[derive(Serialize, schemars::JsonSchema)]
pub(crate) struct WildcardList {
    subscriptions: Vec<SubscriptionView>,
}

pub(crate) async fn list_wildcards(call: &mut Call) -> Outcome {
    Ok(answer::json(&WildcardList {
        subscriptions: call.broker().subscriptions().list_wildcards(call.context()).await?,
    }))
}

pub(crate) async fn put(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    let (topic, name) = (call.topic(), call.subscription());
    Ok(answer::stored(call.broker().subscriptions().put(call.context(), &topic, &name, request).await?))
}

pub(crate) async fn show(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.broker().subscriptions().get(call.context(), &call.topic(), &call.subscription()).await?))
}

pub(crate) async fn delete(call: &mut Call) -> Outcome {
    call.broker().subscriptions().delete(call.context(), &call.topic(), &call.subscription()).await?;
    Ok(answer::no_content())
}

pub(crate) async fn consumers(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.broker().consumers().list(call.context(), &call.topic(), &call.subscription()).await?))
}

pub(crate) async fn seek(call: &mut Call) -> Outcome {
    let request = call.json().await?;
    Ok(answer::json(
        &call.broker().subscriptions().seek(call.context(), &call.topic(), &call.subscription(), request).await?,
    ))
}
