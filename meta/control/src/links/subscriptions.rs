//! The copies that a link keeps of its source's subscriptions.

use serde::{Deserialize, Serialize};
use weirline_record::{SubscriptionId, TopicId};

use super::steps::own_mirror;
use super::{History, Link, LinkRefusal, Mirror};
use crate::delivery::{self, Config, ConfigChange, PutWildcard, Role, SHARED, SubscriberKey, Subscription, wildcards};
use crate::state::Surroundings;
use crate::{Outcome, Refusal, State, cursor_groups, grants, quotas};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriptionCopy {
    pub source: SubscriptionId,
    pub name: String,
    pub config: Config,
    /// The source's id of its dead-letter log.
    pub letter_log: Option<TopicId>,
    /// Those to make or change.
    pub subscribers: Vec<SubscriberCopy>,
    /// The names of those to delete.
    pub dropped: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriberCopy {
    pub name: Option<String>,
    pub filters: String,
    pub dormant: bool,
    pub not_before_ms: u64,
}

impl SubscriberCopy {
    pub fn of(subscriber: &delivery::Subscriber) -> SubscriberCopy {
        // The mirror has one for all cursors. The least skips no event that any of them would deliver.
        let not_before_ms = subscriber.assignments.iter().map(|it| it.tenure.origin.not_before_ms).min().unwrap_or(0);
        let (name, filters) = (subscriber.name.clone(), subscriber.filters.clone());
        SubscriberCopy { name, filters, dormant: subscriber.dormant, not_before_ms }
    }
}

/// What a copy reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Over {
    Topic(TopicId),
    /// The link's mirrors that match.
    Pattern(String, History),
}

impl Over {
    /// The subscription that has this name here, whoever made it.
    pub fn named<'a>(&self, state: &'a State, link: &Link, name: &str) -> Option<&'a Subscription> {
        match *self {
            Over::Topic(topic) => state.delivery.named(topic, name),
            Over::Pattern(..) => state.delivery.wildcard_named(link.tenant, name),
        }
    }

    pub fn copy_of<'a>(&self, state: &'a State, link: &Link, theirs: &SubscriptionCopy) -> Option<&'a Subscription> {
        let found = self.named(state, link, &theirs.name).filter(|it| it.role == Role::Followed(theirs.source))?;
        let (Over::Pattern(pattern, history), Some(own)) = (self, &found.wildcard) else { return Some(found) };
        (own.pattern == *pattern && own.copied == Some((link.name.clone(), *history))).then_some(found)
    }
}

/// Whether a subscription gives way to the source's of its name. One that was made here does if nobody has used it and
/// it reads only the same mirrors, as when one file is applied at both clusters.
pub fn may_follow(state: &State, link: &Link, over: &Over, subscription: &Subscription) -> bool {
    if subscription.role != Role::Own {
        return link.keeps(state, subscription);
    }
    let is_mirrored = |topic| state.links.mirror(topic).is_some_and(|mirror| mirror.link == link.name);
    let mut assignments = subscription.subscribers.values().flat_map(|subscriber| &subscriber.assignments);
    let is_theirs = |own: &str| matches!(over, Over::Pattern(pattern, _) if pattern == own);
    subscription.wildcard.iter().all(|own| is_theirs(&own.pattern) && own.topics().all(is_mirrored))
        && assignments.all(|assignment| assignment.tenure.epoch.0 == 0)
}

fn deliver(state: &mut State, command: delivery::Command) -> Result<delivery::Outcome, Refusal> {
    let cluster = Surroundings { members: &state.members, topics: &state.topics };
    match state.delivery.apply(command, &cluster) {
        delivery::Outcome::Refused(refusal) => Err(LinkRefusal::Delivery(refusal).into()),
        outcome => Ok(outcome),
    }
}

/// Makes or changes a subscription that has `role`. A new one starts at the first event.
pub(super) fn put(
    state: &mut State,
    topic: TopicId,
    name: String,
    change: ConfigChange,
    role: Role,
) -> Result<SubscriptionId, Refusal> {
    if state.delivery.named(topic, &name).is_some_and(|found| found.role != role) {
        return Err(LinkRefusal::NameTaken.into());
    }
    if state.restores_alone(topic) {
        return Err(Refusal::RestoringTopic);
    }
    quotas::check_subscription(state, topic, &name)?;
    let command = delivery::Command::PutSubscription { topic, name, change, start: Vec::new(), not_before_ms: 0 };
    let delivery::Outcome::Subscription { id, .. } = deliver(state, command)? else { return Err(Refusal::Outdated) };
    let on_mirror = state.links.is_mirror(topic);
    state.delivery.edit(id).into_iter().for_each(|it| (it.role, it.on_mirror) = (role, on_mirror));
    Ok(id)
}

/// The same for one over many topics.
fn put_wildcard(
    state: &mut State,
    link: &Link,
    (pattern, history): (&str, History),
    (name, config): (String, Config),
    role: Role,
) -> Result<SubscriptionId, Refusal> {
    quotas::check_wildcard(state, link.tenant, &name)?;
    let (tenant, pattern, change) = (link.tenant, pattern.to_owned(), config.into());
    let put = PutWildcard { tenant, name, pattern, change, start: Vec::new(), not_before_ms: 0 };
    let outcome = deliver(state, delivery::Command::PutWildcard(put))?;
    let delivery::Outcome::Subscription { id, .. } = outcome else { return Err(Refusal::Outdated) };
    if let Some(made) = state.delivery.edit(id) {
        (made.role, made.on_mirror) = (role, true);
        made.wildcard.iter_mut().for_each(|wildcard| wildcard.copied = Some((link.name.clone(), history)));
    }
    wildcards::complete(&mut state.delivery, id, &state.topics, &state.links);
    Ok(id)
}

pub(super) fn drop_copy(state: &mut State, link: &Link, id: SubscriptionId) -> Result<(), Refusal> {
    state.delivery.subscription(id).filter(|found| link.keeps(state, found)).ok_or(Refusal::Outdated)?;
    deliver(state, delivery::Command::DeleteSubscription(id)).map(drop)
}

pub(super) fn follow(state: &mut State, link: &Link, over: &Over, copy: SubscriptionCopy) -> Result<(), Refusal> {
    let (topic, history) = match *over {
        Over::Topic(topic) => (topic, own_mirror(state, link, topic)?.history),
        // Its owner's grants cover the link's pattern, and no more.
        Over::Pattern(ref pattern, history) if grants::fits(&link.config.topics, pattern) => {
            (TopicId::default(), history)
        }
        Over::Pattern(..) => return Err(Refusal::Outdated),
    };
    // Sinks are given in the name of the link's owner, and none may outlive that token.
    if link.config.owner.is_some_and(|owner| state.tenants.token(owner).is_none()) {
        return Err(Refusal::Outdated);
    }
    if let Some(other) = over.named(state, link, &copy.name).filter(|_| over.copy_of(state, link, &copy).is_none()) {
        let id = Some(other.id).filter(|_| may_follow(state, link, over, other)).ok_or(LinkRefusal::NameTaken)?;
        deliver(state, delivery::Command::DeleteSubscription(id))?;
    }
    let SubscriptionCopy { source, name, config, letter_log, subscribers, dropped } = copy;
    let subscription = match over {
        Over::Topic(_) => put(state, topic, name, config.into(), Role::Followed(source))?,
        Over::Pattern(pattern, _) => {
            put_wildcard(state, link, (pattern.as_str(), history), (name, config), Role::Followed(source))?
        }
    };
    let id_of =
        |state: &State, name: &str| state.delivery.subscription(subscription)?.subscriber_names.get(name).copied();
    for name in dropped {
        if let Some(subscriber) = id_of(state, &name) {
            deliver(state, delivery::Command::DeleteSubscriber(SubscriberKey { subscription, subscriber }))?;
        }
    }
    for SubscriberCopy { name, filters, dormant, not_before_ms } in subscribers {
        let mut id = SHARED;
        if let Some(name) = name {
            quotas::check_subscriber(state, subscription, &name)?;
            let (filters, start) = (Some(filters), Vec::new());
            let command = delivery::Command::PutSubscriber { subscription, name, filters, start, not_before_ms };
            if let delivery::Outcome::Subscriber { id: put, .. } = deliver(state, command)? {
                id = put;
            }
        }
        if let Some(subscriber) = state.delivery.edit(subscription).and_then(|it| it.subscribers.get_mut(&id)) {
            subscriber.dormant = dormant;
            subscriber.assignments.iter_mut().for_each(|it| it.tenure.origin.not_before_ms = not_before_ms);
        }
    }
    let reads_any = state.delivery.subscription(subscription).is_some_and(|it| !it.logs(&state.topics).is_empty());
    if let Some(source) = letter_log.filter(|_| reads_any)
        && let Outcome::Topic { topic: log, .. } = cursor_groups::open_letter_log(state, subscription)?
    {
        let mirror =
            Mirror { tenant: link.tenant, link: link.name.clone(), topic, source, history, starts: Vec::new() };
        state.links.mirrors.entry(log).or_insert(mirror);
    }
    Ok(())
}
