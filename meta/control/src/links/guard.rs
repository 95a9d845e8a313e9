//! What nobody but its link may do to a mirror, or to a subscription that a link keeps.

use super::{LinkRefusal, followed_settings};
use crate::delivery::{self, Role, Subscription};
use crate::{Command, Outcome, Refusal, State};

pub(crate) fn check(state: &State, command: &Command) -> Result<(), Refusal> {
    match command {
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

fn check_delivery(state: &State, command: &delivery::Command) -> Result<(), Refusal> {
    use delivery::Command::{
        Attend, BeginStep, DeleteSubscriber, DeleteSubscription, PutSubscriber, PutSubscription, Seek,
    };
    let (found, suits_hold) = match command {
        PutSubscription { topic, name, .. } => (state.delivery.named(*topic, name), false),
        DeleteSubscription(id) | Seek { subscription: id, .. } => (state.delivery.subscription(*id), true),
        PutSubscriber { subscription: id, .. } | BeginStep { subscription: id, .. } => {
            (state.delivery.subscription(*id), false)
        }
        delivery::Command::BeginReplay(id, _) => (state.delivery.subscription(*id), false),
        DeleteSubscriber(key) | Attend { key, .. } => (state.delivery.subscription(key.subscription), false),
        _ => return Ok(()),
    };
    found.filter(|it| !(suits_hold && it.role == Role::Hold)).map_or(Ok(()), |it| check_own(state, it))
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
