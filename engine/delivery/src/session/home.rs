//! Which core of a node serves a consumer that is attached to the node as a whole.

use weirline_core::Core;
use weirline_cursors::SubscriberKey;
use weirline_record::CoreId;

fn hash(key: SubscriberKey) -> u64 {
    xxhash_rust::xxh3::xxh3_64([key.subscription.0.to_le_bytes(), key.subscriber.0.to_le_bytes()].as_flattened())
}

/// One that all cores agree on, whatever they know.
pub(crate) fn hashed_core(core: &Core, key: SubscriberKey) -> CoreId {
    CoreId((hash(key) % u64::from(core.settings.cores)) as u16)
}

/// The core that has the subscriber's cursors, or is gathering them. Failing that, a shared subscriber goes to the core of
/// one of its partitions, where the consumers that attach to every core will find it.
pub(crate) fn home_of(core: &Core, key: SubscriberKey) -> CoreId {
    let (state, node) = (core.view.state(), core.address.node);
    let find = || {
        let subscription = state.delivery.subscription(key.subscription).filter(|_| core.settings.cores > 1)?;
        let subscriber = subscription.subscribers.get(&key.subscriber)?;
        let attended = || subscriber.sessions.keys().copied().find(|session| session.node == node);
        subscriber.gatherer_on(node).or_else(|| subscriber.first_holder_on(node)).or_else(attended).or_else(|| {
            let topic = state.topics.get(subscription.topic).filter(|_| !subscription.config.mode.is_sticky())?;
            let groups = topic.groups().zip(&topic.partitions);
            let led: Vec<_> =
                groups.filter(|(_, it)| it.replicas.first().is_some_and(|it| it.id.node == node)).collect();
            state.address_of(led[(hash(key) as usize).checked_rem(led.len())?].0, node)
        })
    };
    find().map(|home| home.core).filter(|home| home.0 < core.settings.cores).unwrap_or_else(|| hashed_core(core, key))
}
