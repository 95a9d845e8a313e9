//! What the cursors still need of a log, for its retention.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use weirline_control::{State, TopicKind};
use weirline_core::{Problem, unexpected};
use weirline_cursors::{Command, Outcome, SubscriberKey};
use weirline_record::{Offset, SubscriptionId};
use weirline_replica::GroupId;

use crate::replicas::Replicas;
use crate::{CursorGroups, Query, Reading, query};

const LISTED_HOLDERS: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Needs {
    /// The first offset that a cursor still needs, if any does.
    pub first: Option<Offset>,
    /// The offset after the last that any cursor refers to.
    pub used: Offset,
    /// The subscribers that are furthest behind, in that order, with their ack floors.
    pub holders: Vec<(Offset, SubscriberKey)>,
    /// The revision of the subscriptions that this holds for.
    pub seen: u64,
}

#[derive(Clone, Serialize, Deserialize)]
struct EventNeeds(GroupId);

impl Query for EventNeeds {
    const NAME: &'static str = "cursors.event-needs";
    type Answer = Needs;

    fn answer(self, reading: Reading<'_>) -> Needs {
        let mut needs = Needs { seen: reading.control.delivery.revision(), ..Needs::default() };
        for subscription in reading.control.delivery.of_topic(self.0.topic) {
            for (subscriber, cursor) in reading.cursors_at(subscription, self.0.partition) {
                let last =
                    [cursor.log.settled.ranges().next_back(), cursor.log.failures.iter().next_back().map(|it| it.0)];
                needs.used = last.into_iter().flatten().map(|range| Offset(range.end)).fold(needs.used, Offset::max);
                let key = SubscriberKey { subscription: subscription.id, subscriber: subscriber.id };
                needs.holders.extend((!subscriber.dormant).then(|| (cursor.floor(), key)));
            }
        }
        needs.holders.sort_unstable();
        needs.holders.truncate(LISTED_HOLDERS);
        needs.first = needs.holders.first().map(|&(floor, _)| floor);
        needs
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct LetterNeeds(SubscriptionId);

impl Query for LetterNeeds {
    const NAME: &'static str = "cursors.letter-needs";
    type Answer = Needs;

    fn answer(self, reading: Reading<'_>) -> Needs {
        let records = || reading.cursors.subscriptions.get(&self.0).into_iter().flat_map(|it| it.letter_records());
        let (first, used) = (records().map(|it| it.start).min(), records().map(|it| it.end).max());
        Needs { first, used: used.unwrap_or_default(), ..Needs::default() }
    }
}

pub(crate) fn serve(replicas: &Rc<Replicas>) {
    query::serve::<EventNeeds>(replicas);
    query::serve::<LetterNeeds>(replicas);
}

/// The groups that may point into a subscription's dead-letter log.
fn groups_of(groups: &CursorGroups, state: &State, subscription: SubscriptionId) -> Vec<GroupId> {
    let topic = state.delivery.subscription(subscription).map(|found| found.topic);
    topic.into_iter().flat_map(|topic| groups.of_topic(topic).into_keys()).collect()
}

/// What is needed of `log`, by a view of the control group that is at least as new as `state`. It asks no group about a
/// topic without subscriptions.
pub fn needs_of(
    groups: &CursorGroups,
    state: &State,
    log: GroupId,
    limit: Duration,
) -> impl Future<Output = Result<Needs, Problem>> + use<> {
    let (kind, groups) = (state.topics.get(log.topic).map(|topic| topic.kind).unwrap_or_default(), groups.clone());
    let has_subscriptions = state.delivery.of_topic(log.topic).next().is_some();

    let mut needs = Needs { seen: state.delivery.revision(), ..Needs::default() };
    let pointing = match kind {
        TopicKind::DeadLetters { subscription, .. } => Some((subscription, groups_of(&groups, state, subscription))),
        TopicKind::Events | TopicKind::Cursors | TopicKind::Scheduled { .. } => None,
    };
    async move {
        if let Some((subscription, pointing)) = pointing {
            let asked = pointing.into_iter().map(|group| groups.glance(group, LetterNeeds(subscription), limit));
            for Needs { first, used, .. } in try_join_all(asked).await? {
                (needs.first, needs.used) = (needs.first.into_iter().chain(first).min(), needs.used.max(used));
            }
        } else if has_subscriptions {
            needs = groups.glance(groups.of(log)?, EventNeeds(log), limit).await?;
        }
        Ok(needs)
    }
}

/// The offset, up to `below`, under which no cursor points into a subscription's dead-letter log or ever will. A record
/// is written before its pointer, so each group must first promise to refuse a pointer that is still on its way.
pub fn release_letters(
    groups: &CursorGroups,
    state: &State,
    subscription: SubscriptionId,
    below: Offset,
) -> impl Future<Output = Result<Offset, Problem>> + use<> {
    let (pointing, groups) = (groups_of(groups, state, subscription), groups.clone());
    async move {
        let release = async |group| match groups.commit(group, Command::ReleaseLetters(subscription, below)).await? {
            (Outcome::Released(offset), _) => Ok(offset),
            _ => unexpected(),
        };
        Ok(try_join_all(pointing.into_iter().map(release)).await?.into_iter().fold(below, Offset::min))
    }
}
