//! Subscribers that nobody uses.
//!
//! Idle time is added up from a monotonic clock, so neither a step of the wall clock nor an outage of the whole cluster
//! removes a subscriber.

use weirline_record::SubscriberId;

use super::{NO_FILTERS, Role, SINK_SUBSCRIBER, Subscription};

/// Adds to the idle time of the unused subscribers, and makes those past their limit dormant.
pub(super) fn sweep(subscription: &mut Subscription, elapsed_ms: u64, revision: u64) {
    // Their consumers are at the source, which does this for them.
    if subscription.role != Role::Own {
        return;
    }
    let config = &subscription.config;
    for subscriber in subscription.subscribers.values_mut().filter(|subscriber| subscriber.sessions.is_empty()) {
        // A suspended sink has no consumer, but must keep its place.
        if subscriber.name.as_deref().is_none_or(|name| config.sink.is_some() && name == SINK_SUBSCRIBER) {
            continue;
        }
        let idle_ms = subscriber.idle_ms.map_or(0, |idle_ms| idle_ms.saturating_add(elapsed_ms));
        subscriber.idle_ms = Some(idle_ms);
        subscriber.set_dormant(idle_ms >= config.subscriber_idle_ms, revision);
    }
}

/// Removes a subscriber that was found without dead letters at `seen`, if it has been dormant ever since.
pub(super) fn remove(subscription: &mut Subscription, id: SubscriberId, seen: u64) {
    let found =
        subscription.subscribers.get(&id).filter(|it| it.dormant && it.woken <= seen && it.filters == NO_FILTERS);
    if let Some(name) = found.filter(|_| subscription.role == Role::Own).and_then(|subscriber| subscriber.name.as_ref())
    {
        subscription.subscriber_names.remove(name);
        subscription.subscribers.remove(&id);
    }
}
