//! The lag and the dead letters of many subscriptions at once, for a few requests a cursor group.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weirline_cursor_groups::{Query, Reading};
use weirline_record::{SubscriptionId, TopicId};
use weirline_replica::GroupId;

use crate::parts::Parts;
use crate::summaries::{Figures, Scope, Summarize};

/// So that one answer holds its core up only briefly.
const TOPICS_A_REQUEST: usize = 500;

/// Of one subscription in some partitions. What a silent cursor group holds is left out.
#[derive(Clone, Debug, Default)]
pub struct Backlog {
    pub lag: u64,
    pub dead_letters: u64,
    /// No cursor group was silent.
    pub is_whole: bool,
    /// The lag and the dead letters in each topic.
    pub by_topic: BTreeMap<TopicId, (u64, u64)>,
}

/// Each with the topic whose partitions it is about.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SummarizeMany(Vec<(TopicId, Summarize)>);

impl Query for SummarizeMany {
    const NAME: &'static str = "delivery.summarize_many";
    type Answer = Vec<(SubscriptionId, TopicId, Figures)>;

    fn answer(self, reading: Reading<'_>) -> Self::Answer {
        let totals = |(topic, query): (TopicId, Summarize)| {
            query.answer(reading).into_iter().map(move |(id, summary)| (id, topic, summary.total))
        };
        self.0.into_iter().flat_map(totals).collect()
    }
}

/// Of every subscription to these partitions, each of which comes with the offsets that it keeps.
pub(crate) async fn gather(
    parts: &Parts,
    partitions: Vec<(GroupId, Range<u64>)>,
    patience: Duration,
) -> BTreeMap<SubscriptionId, Backlog> {
    let mut queries = BTreeMap::<GroupId, BTreeMap<(TopicId, Option<SubscriptionId>), Summarize>>::new();
    for (partition, stored) in partitions {
        let state = parts.core.view.state();
        let Some(group) = state.topics.cursor_group_of(partition) else { continue };
        // One query serves all of a topic's own subscriptions. Each of the others numbers its cursors in its own way.
        let own = state.delivery.of_topic(partition.topic).take(1).map(|found| (found, None));
        let wildcards = state.delivery.wildcards_reading(partition.topic).map(|found| (found, Some(found.id)));
        for (found, subscription) in own.chain(wildcards) {
            let (topic, scope) = (found.topic, Scope { subscription, ..Scope::default() });
            let query = queries.entry(group).or_default().entry((partition.topic, subscription));
            let query = query.or_insert_with(|| Summarize { topic, scope, partitions: Vec::new() });
            query.partitions.extend(found.number_of(partition).map(|number| (number, stored.clone())));
        }
    }
    let mut requests = Vec::new();
    for (group, of_topics) in queries {
        let all = Vec::from_iter(of_topics.into_iter().map(|((topic, _), query)| (topic, query)));
        requests.extend(all.chunks(TOPICS_A_REQUEST).map(|some| (group, SummarizeMany(some.to_vec()))));
    }
    let asked = requests.iter().map(|(group, query)| parts.groups.glance(*group, query.clone(), patience));
    let answers = join_all(asked).await;

    let (mut backlogs, state) = (BTreeMap::<SubscriptionId, Backlog>::new(), parts.core.view.state());
    for (id, topic, figures) in answers.iter().flatten().flatten() {
        let backlog = backlogs.entry(*id).or_insert(Backlog { is_whole: true, ..Backlog::default() });
        backlog.lag += figures.lag;
        backlog.dead_letters += figures.dead_letters;
        let (lag, dead_letters) = backlog.by_topic.entry(*topic).or_default();
        (*lag, *dead_letters) = (*lag + figures.lag, *dead_letters + figures.dead_letters);
    }
    let unanswered = requests.iter().zip(&answers).filter(|(_, answer)| answer.is_err());
    for (_, query) in unanswered.flat_map(|((_, many), _)| &many.0) {
        for id in state.delivery.of_topic(query.topic).map(|found| found.id).chain(query.scope.subscription) {
            backlogs.entry(id).and_modify(|backlog| backlog.is_whole = false);
        }
    }
    backlogs
}
