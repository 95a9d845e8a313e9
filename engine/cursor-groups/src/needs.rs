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
        for (id, subscriber, cursor) in reading.cursors_in(self.0) {
            #[cfg(feature = "planted-faults")]
            if weirline_cursors::planted::RETAIN_FOR_NO_WILDCARD.get()
                && reading.control.delivery.subscription(id.key.subscription).is_some_and(|it| it.wildcard.is_some())
            {
                continue;
            }
            let last = [cursor.log.settled.ranges().next_back(), cursor.log.failures.iter().next_back().map(|it| it.0)];
            needs.used = last.into_iter().flatten().map(|range| Offset(range.end)).fold(needs.used, Offset::max);
            needs.holders.extend((!subscriber.dormant).then(|| (reading.first_needed(id, &cursor), id.key)));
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

/// What is needed of `log`, by a view of the control group that is at least as new as `state`. It asks no group about a
/// topic without subscriptions.
pub fn needs_of(
    groups: &CursorGroups,
    state: &State,
    log: GroupId,
    limit: Duration,
) -> impl Future<Output = Result<Needs, Problem>> + use<> {
    let (kind, groups) = (state.topics.get(log.topic).map(|topic| topic.kind).unwrap_or_default(), groups.clone());
    let has_subscriptions = state.delivery.reading(log.topic).next().is_some();

    let mut needs = Needs { seen: state.delivery.revision(), ..Needs::default() };
    let pointing = match kind {
        TopicKind::DeadLetters { subscription, .. } => Some((subscription, groups.of_subscription(subscription))),
        TopicKind::Events | TopicKind::Cursors | TopicKind::Scheduled { .. } => None,
    };
    async move {
        if let Some((subscription, pointing)) = pointing {
            let asked = pointing.into_keys().map(|group| groups.glance(group, LetterNeeds(subscription), limit));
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
pub async fn release_letters(
    groups: &CursorGroups,
    subscription: SubscriptionId,
    below: Offset,
) -> Result<Offset, Problem> {
    // A record may be from a partition that this core has yet to hear of, in a group that has no other of its cursors.
    groups.core.control.catch_up().await?;
    let pointing = groups.of_subscription(subscription).into_keys();
    let release = async |group| match groups.commit(group, Command::ReleaseLetters(subscription, below)).await? {
        (Outcome::Released(offset), _) => Ok(offset),
        _ => unexpected(),
    };
    Ok(try_join_all(pointing.map(release)).await?.into_iter().fold(below, Offset::min))
}
