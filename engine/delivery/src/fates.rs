//! What has become of single events, and of whole cursors, for those who do not hold them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use weirline_control::delivery::Refusal;
use weirline_core::Problem;
use weirline_cursor_groups::{Host, Query, Reading};
use weirline_cursors::{Cursor, CursorId, Lane, Mark, SubscriberKey};
use weirline_record::{KeyHash, Offset, SubscriptionId, TopicId};
use weirline_replica::GroupId;

use crate::backlogs::{self, Backlog};
use crate::letters::read_letters;
use crate::parts::Parts;

/// How long the groups' leaders have to answer before any replica is asked.
const PATIENCE: Duration = Duration::from_secs(2);

/// One event at one cursor.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fate {
    pub is_settled: bool,
    /// Which filters judged it, or how it was settled without an ack, if the cursor records either.
    pub mark: Option<Mark>,
    /// It is a dead letter on its way out again.
    pub is_replayed: bool,
    /// The failed ones. They are forgotten once it is settled, unless it is a dead letter.
    pub attempts: u32,
    pub retry_at_ms: u64,
    /// Why the last of them failed, if it is not a dead letter and the cursor has kept that.
    pub last_failure: Option<Arc<str>>,
    /// Why it is a dead letter, if it is one.
    pub reason: Option<Arc<str>>,
    /// Where its record is in the dead-letter log.
    pub stored_at: Option<Offset>,
}

impl Fate {
    fn of(cursor: &Cursor, Offset(offset): Offset, key: Option<&str>) -> Fate {
        let is_settled =
            cursor.log.settled.contains(offset) && !key.is_some_and(|key| cursor.log.parked.holds(key, offset));
        // After a seek back, a dead letter's event is open again, and that is the news.
        let stored_at = cursor.letters.runs(offset..offset + 1).next().filter(|_| is_settled).map(|(_, at)| at);
        let replay = cursor.letters.replays(0..u64::MAX).find_map(|(run, first)| {
            Some(run.start + offset.checked_sub(first.offset.0)?).filter(|generation| run.contains(generation))
        });
        let (lane, position) = replay.map_or((Lane::Log, offset), |generation| (Lane::Replay, generation));
        let progress = cursor.progress(lane);
        let failure = progress.failures.get(position).map(|(_, failure)| failure.clone()).unwrap_or_default();
        let (attempts, retry_at_ms) = (failure.attempts, failure.retry_at_ms);
        let last_failure = failure.reason.or_else(|| progress.reasons.of(position, attempts).cloned());
        let mark = cursor.marks.of(offset, key.map(KeyHash::of));
        Fate {
            is_settled,
            mark,
            is_replayed: replay.is_some(),
            attempts,
            retry_at_ms,
            last_failure,
            reason: None,
            stored_at,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct AskFates {
    partition: GroupId,
    events: Vec<(Offset, Option<String>)>,
    most: usize,
}

impl Query for AskFates {
    const NAME: &'static str = "delivery.fates";
    type Answer = BTreeMap<(Offset, SubscriberKey), Fate>;

    fn answer(self, reading: Reading<'_>) -> Self::Answer {
        let cursors = reading.cursors_in(self.partition).map(|(id, _, cursor)| (id.key, cursor));
        let mut fates = BTreeMap::new();
        for (key, cursor) in cursors.take(self.most) {
            fates.extend(
                self.events.iter().map(|(offset, of)| ((*offset, key), Fate::of(&cursor, *offset, of.as_deref()))),
            );
        }
        fates
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct ReadCursors(Vec<CursorId>);

impl Query for ReadCursors {
    const NAME: &'static str = "delivery.cursors";
    type Answer = Vec<(CursorId, Cursor)>;

    fn answer(self, reading: Reading<'_>) -> Self::Answer {
        self.0.into_iter().filter_map(|id| Some((id, reading.cursor(id)?.into_owned()))).collect()
    }
}

pub(crate) fn answer_queries(host: &Rc<Host>) {
    host.answer::<AskFates>();
    host.answer::<ReadCursors>();
}

/// These cursors, with every write that was confirmed before the call. A deleted one is left out.
pub(crate) async fn read_cursors(
    parts: &Parts,
    ids: impl IntoIterator<Item = CursorId>,
) -> Result<BTreeMap<CursorId, Cursor>, Problem> {
    let mut by_group = BTreeMap::<GroupId, Vec<CursorId>>::new();
    for id in ids {
        if let Some(group) = parts.groups.of_cursor(id) {
            by_group.entry(group).or_default().push(id);
        }
    }
    let read = by_group.into_iter().map(|(group, ids)| parts.groups.ask(group, ReadCursors(ids)));
    Ok(try_join_all(read).await?.into_iter().flatten().collect())
}

pub struct Fates(pub(crate) Rc<Parts>);

impl Fates {
    /// The fates of a partition's events at its first `most` cursors, in the order of the subscriptions' names.
    /// Each event is given with its `partitionkey`. Also tells whether they may be out of date, for want of a majority.
    pub async fn of_events(
        &self,
        partition: GroupId,
        events: Vec<(Offset, Option<String>)>,
        most: usize,
    ) -> Result<(BTreeMap<(Offset, SubscriberKey), Fate>, bool), Problem> {
        let parts = &*self.0;
        if parts.core.view.state().delivery.reading(partition.topic).next().is_none() {
            return Ok((BTreeMap::new(), false));
        }
        let query = AskFates { partition, events, most };
        let (mut fates, may_be_behind) =
            parts.groups.ask_noting_doubt(parts.groups.of(partition)?, query, PATIENCE).await?;
        let lettered = fates.iter().filter(|(_, fate)| fate.stored_at.is_some());
        for subscription in lettered.map(|((_, key), _)| key.subscription).collect::<BTreeSet<_>>() {
            let own = fates.iter_mut().filter(|((_, key), _)| key.subscription == subscription);
            for (stored_at, fate) in own.filter_map(|(_, fate)| Some((fate.stored_at?, fate))) {
                if let Some(Some(record)) = read_letters(parts, subscription, [stored_at], 1).await?.pop() {
                    (fate.attempts, fate.reason) = (record.attempts, Some(record.reason));
                }
            }
        }
        Ok((fates, may_be_behind))
    }

    /// Of every subscription to these partitions, each of which comes with the offsets that it keeps.
    pub async fn backlogs(
        &self,
        partitions: Vec<(GroupId, Range<u64>)>,
        patience: Duration,
    ) -> BTreeMap<SubscriptionId, Backlog> {
        backlogs::gather(&self.0, partitions, patience).await
    }

    /// These cursors of one topic, with every write that was confirmed before the call. A deleted one is left out.
    pub async fn cursors(&self, topic: TopicId, ids: Vec<CursorId>) -> Result<BTreeMap<CursorId, Cursor>, Problem> {
        let parts = &*self.0;
        parts.core.view.state().topics.get(topic).ok_or(Refusal::NoSuchTopic)?;
        read_cursors(parts, ids).await
    }
}
