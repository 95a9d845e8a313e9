//! What nobody but its link may do to a mirror, or to a subscription that a link keeps.

use super::{LinkRefusal, followed_settings};
use crate::delivery::{self, PutWildcard, Role, Subscription};
use crate::{Command, Outcome, Refusal, State};

pub(crate) fn check(state: &State, command: &mut Command) -> Result<(), Refusal> {
    if let Command::Delivery(delivery::Command::PutWildcard(put)) = command {
        return check_wildcard(state, put);
    }
    match &*command {
        Command::PutTopic { tenant, name, change, .. } => {
            let Some(topic) = state.topics.named(*tenant, name).filter(|it| state.links.is_mirror(it.id)) else {
                return Ok(());
            };
            let wanted = topic.settings.changed(change.clone());
            let is_own_affair = followed_settings(&topic.settings, &wanted) == topic.settings
                && change.partitions.is_none_or(|partitions| partitions == topic.partition_count());
            if is_own_affair { Ok(()) } else { state.links.check_writable(topic.id) }
        }
        Command::PurgeTopic { topic, .. } | Command::EndOrderByKey(topic) | Command::Agent(topic, _) => {
            state.links.check_writable(*topic)
        }
        Command::OpenScheduleLog(group) => state.links.check_writable(group.topic),
        Command::Schema(change) => state.links.check_writable(change.topic),
        Command::Delivery(command) => check_delivery(state, command),
        _ => Ok(()),
    }
}

/// One with a sink reads no mirror: a new one leaves them out.
fn check_wildcard(state: &State, put: &mut PutWildcard) -> Result<(), Refusal> {
    let found = state.delivery.wildcard_named(put.tenant, &put.name);
    found.iter().try_for_each(|found| check_own(state, found))?;
    if matches!(put.change.sink, Some(Some(_))) {
        let mut topics = found.and_then(|found| found.wildcard.as_ref()).into_iter().flat_map(|it| it.topics());
        if topics.any(|topic| state.links.is_mirror(topic)) {
            return Err(LinkRefusal::SinkOverMirror.into());
        }
        put.start.retain(|(log, _)| !state.links.is_mirror(log.topic));
    }
    Ok(())
}

fn check_delivery(state: &State, command: &delivery::Command) -> Result<(), Refusal> {
    use delivery::Command::{
        Attend, BeginStep, DeleteSubscriber, DeleteSubscription, PutSubscriber, PutSubscription, Seek,
    };
    let (found, suits_hold) = match command {
        DeleteSubscription(id) if state.delivery.subscription(*id).is_some_and(|it| is_orphan(state, it)) => {
            return Ok(());
        }
        PutSubscription { topic, name, .. } => (state.delivery.named(*topic, name), false),
        DeleteSubscription(id) | Seek { subscription: id, .. } => (state.delivery.subscription(*id), true),
        PutSubscriber { subscription: id, .. } | BeginStep { subscription: id, .. } => {
            (state.delivery.subscription(*id), false)
        }
        delivery::Command::BeginReplay(id, _) | delivery::Command::PutWildcardSubscriber { subscription: id, .. } => {
            (state.delivery.subscription(*id), false)
        }
        DeleteSubscriber(key) | Attend { key, .. } => (state.delivery.subscription(key.subscription), false),
        _ => return Ok(()),
    };
    found.filter(|it| !(suits_hold && it.role == Role::Hold)).map_or(Ok(()), |it| check_own(state, it))
}

/// A copy over many topics whose link has been deleted. No topic takes it along.
fn is_orphan(state: &State, subscription: &Subscription) -> bool {
    let Some(wildcard) = &subscription.wildcard else { return false };
    wildcard.copied.as_ref().is_some_and(|(link, _)| state.links.named(wildcard.tenant, link).is_none())
}

/// Refuses a subscription that a link keeps.
pub fn check_own(state: &State, subscription: &Subscription) -> Result<(), Refusal> {
    match subscription.role {
        Role::Own => Ok(()),
        Role::Hold => Err(LinkRefusal::Hold.into()),
        Role::Followed(_) => {
            Err(LinkRefusal::Followed(state.links.mover_of(subscription).unwrap_or_default().into()).into())
        }
    }
}

/// Holds the sink of a subscription that has just been made on a mirror.
pub(crate) fn note_outcome(state: &mut State, outcome: &Outcome) {
    if let Outcome::Delivery(delivery::Outcome::Subscription { id, created: true }) = *outcome
        && state.delivery.subscription(id).is_some_and(|it| state.links.is_mirror(it.topic))
    {
        state.delivery.edit(id).into_iter().for_each(|subscription| subscription.on_mirror = true);
    }
}
