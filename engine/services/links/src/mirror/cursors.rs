//! Copying a topic's cursors, never ahead of its events or of its dead letters.
//!
//! A cursor that has passed the mirror's end is cut short there. One that points to a dead letter which is not here yet
//! is left as it was, so the event stays unsettled.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use weirline_broker::service::GroupId;
use weirline_broker::service::cursors::{Command, Copies, Cursor, CursorId, SubscriberKey, copy_within, reach_of};
use weirline_broker::{Broker, Problem};
use weirline_control::Topic;
use weirline_control::delivery::{Role, SHARED};
use weirline_control::links::Over;
use weirline_record::{Offset, PartitionId, SubscriptionId, TopicId};

use super::connection::out_of_place;
use super::tail::end_of;
use super::turn::Round;
use crate::protocol::{Answer, Ask, CursorPlace, MOST_OFFSET, Outline, digest};

/// How long a page waits for the events and letters that it speaks of.
const CATCH_UP: Duration = Duration::from_millis(500);
const SCAN_BYTES: usize = 1 << 20;
/// Far more than the limits on subscriptions and subscribers let a node hold.
const MOST_PAGES: usize = 1 << 16;

/// The digests of what the cursor groups here have.
#[derive(Default)]
pub(super) struct Copied {
    pages: BTreeMap<CursorPlace, u64>,
    /// Each by its partition, also if its subscription has many topics and numbers it otherwise.
    cursors: BTreeMap<CursorId, u64>,
    /// Of the subscribers that they were read for.
    keys: u64,
}

/// A followed subscription's dead-letter log, and where it ended before the cursors were read.
type LetterLogs = BTreeMap<SubscriptionId, (GroupId, Offset)>;

impl Copied {
    /// Has every page read again, since a cursor that was passed over may have a place here now.
    pub fn forget_pages(&mut self) {
        self.pages.clear();
    }

    /// Says whether all were copied whole. `ends` are the mirror's, and rise with what is seen of them.
    pub async fn follow(
        &mut self,
        round: &Round<'_>,
        (source, topic): (TopicId, &Topic),
        outline: &Outline,
        ends: &mut [Offset],
    ) -> Result<bool, Problem> {
        let Keys { keys, letter_logs, wildcards } = own_keys(round, topic, outline);
        if keys.is_empty() {
            return Ok(true);
        }
        if std::mem::replace(&mut self.keys, digest(&keys)) != self.keys {
            self.forget_pages();
        }
        if self.pages.is_empty() {
            let living = BTreeSet::from_iter(keys.values());
            self.cursors.retain(|id, _| living.contains(&id.key));
        }
        let end = async |(id, log): (SubscriptionId, GroupId)| {
            Ok::<_, Problem>((id, (log, end_of(round.broker, log).await?)))
        };
        let letter_logs = LetterLogs::from_iter(try_join_all(letter_logs.into_iter().map(end)).await?);
        let (before, mut next, mut is_whole) = (std::mem::take(&mut self.pages), Some((PartitionId(0), None)), true);
        for _ in 0..MOST_PAGES {
            let Some(from) = next else { return Ok(is_whole) };
            let (wildcards, known) = (wildcards.clone(), before.get(&from).copied());
            let ask = Ask::Cursors { history: round.history, topic: source, wildcards, from, known };
            let Answer::Cursors(page) = round.source.call(&ask).await? else { return out_of_place() };
            let own = |(id, cursor): (CursorId, Cursor)| Some((CursorId { key: *keys.get(&id.key)?, ..id }, cursor));
            let cursors = page.cursors.into_iter().flatten().filter_map(own).collect();
            if self.store(round, topic, cursors, ends, &letter_logs).await? {
                self.pages.insert(from, page.digest);
            } else {
                is_whole = false;
            }
            next = page.next;
        }
        out_of_place()
    }

    async fn store(
        &mut self,
        round: &Round<'_>,
        topic: &Topic,
        cursors: Vec<(CursorId, Cursor)>,
        ends: &mut [Offset],
        letter_logs: &LetterLogs,
    ) -> Result<bool, Problem> {
        let broker = round.broker;
        let mut changed = Vec::new();
        let (mut reaches, mut fresh) = (BTreeMap::new(), BTreeMap::<SubscriptionId, Range<Offset>>::new());
        for (id, cursor) in cursors {
            let (mark, end) = (digest(&cursor), ends.get(id.partition.0 as usize).copied());
            let Some(end) = end.filter(|_| self.cursors.get(&id) != Some(&mark)) else { continue };
            let (cursor, _) = copy_within(&cursor, cursor.tenure, MOST_OFFSET);
            if reach_of(&cursor) > end {
                let reach = reaches.entry(id.partition).or_insert(end);
                *reach = reach_of(&cursor).max(*reach);
            }
            let known = letter_logs.get(&id.key.subscription).map_or(Offset(0), |&(_, end)| end);
            for records in cursor.letters.records().filter(|records| records.end > known) {
                let records = records.start.max(known)..records.end;
                let all = fresh.entry(id.key.subscription).or_insert(records.clone());
                *all = all.start.min(records.start)..all.end.max(records.end);
            }
            changed.push((id, cursor, mark));
        }
        let wait = async |(partition, reach): (PartitionId, Offset)| {
            (partition, await_end(broker, topic.group(partition), reach).await)
        };
        for (partition, end) in join_all(reaches.into_iter().map(wait)).await {
            let known = &mut ends[partition.0 as usize];
            *known = end?.max(*known);
        }
        let check = async |(id, records): (SubscriptionId, Range<Offset>)| match letter_logs.get(&id) {
            Some(&(log, _)) => Ok::<_, Problem>((id, has_records(broker, log, records).await?)),
            None => Ok((id, false)),
        };
        let are_here = BTreeMap::from_iter(try_join_all(fresh.into_iter().map(check)).await?);

        let (mut by_group, mut marks, mut is_whole) = (BTreeMap::<GroupId, Vec<_>>::new(), Vec::new(), true);
        for (id, cursor, mark) in changed {
            let known = letter_logs.get(&id.key.subscription).map_or(Offset(0), |&(_, end)| end);
            let has_letters = are_here.get(&id.key.subscription) == Some(&true)
                || cursor.letters.records().all(|records| records.end <= known);
            let state = broker.control().state();
            // Not in the epoch of a promotion, in which a consumer may have moved it.
            let followed = state.delivery.subscription(id.key.subscription).filter(|it| it.role != Role::Own);
            let number = followed.and_then(|it| it.number_of(topic.group(id.partition))).filter(|_| has_letters);
            let own = number.map(|partition| CursorId { partition, ..id });
            let Some((own, assignment)) = own.and_then(|own| Some((own, state.delivery.assignment(own)?))) else {
                is_whole = false;
                continue;
            };
            let (copy, is_all) = copy_within(&cursor, assignment.tenure, ends[id.partition.0 as usize]);
            by_group.entry(broker.cursor_groups().of(topic.group(id.partition))?).or_default().push((own, copy));
            self.cursors.remove(&id);
            marks.extend(is_all.then_some((id, mark)));
            is_whole &= is_all;
        }
        let stamp = round.turn.stamp();
        let commit =
            |(group, cursors)| broker.cursor_groups().commit(group, Command::Follow(Copies { stamp, cursors }));
        try_join_all(by_group.into_iter().map(commit)).await?;
        self.cursors.extend(marks);
        Ok(is_whole)
    }
}

/// The copies of subscriptions that read one mirror.
struct Keys {
    /// This cluster's for each of the source's.
    keys: BTreeMap<SubscriberKey, SubscriberKey>,
    letter_logs: Vec<(SubscriptionId, GroupId)>,
    /// The source's ids of those over many topics.
    wildcards: Vec<SubscriptionId>,
}

fn own_keys(round: &Round<'_>, topic: &Topic, outline: &Outline) -> Keys {
    let (state, (mut keys, mut letter_logs, mut wildcards)) =
        (round.broker.control().state(), (BTreeMap::new(), Vec::new(), Vec::new()));
    let own = outline.subscriptions.iter().map(|(copy, ids)| (Over::Topic(topic.id), copy, ids));
    for (over, copy, ids) in own.chain(round.many().map(|(over, many)| (over, &many.copy, &many.ids))) {
        let ours = over.copy_of(&state, round.link, copy);
        let Some(ours) = ours.filter(|it| it.number_of(topic.group(PartitionId(0))).is_some()) else { continue };
        wildcards.extend(ours.wildcard.as_ref().map(|_| copy.source));
        letter_logs.extend(ours.letter_log.map(|topic| (ours.id, GroupId { topic, partition: PartitionId(0) })));
        for (theirs, &id) in copy.subscribers.iter().zip(ids) {
            let own = theirs.name.as_ref().map_or(Some(SHARED), |name| ours.subscriber_names.get(name).copied());
            let own = own.map(|subscriber| SubscriberKey { subscription: ours.id, subscriber });
            keys.extend(own.map(|own| (SubscriberKey { subscription: copy.source, subscriber: id }, own)));
        }
    }
    Keys { keys, letter_logs, wildcards }
}

/// The log's end, after a short wait for it to reach `wanted`, which is not 0.
async fn await_end(broker: &Broker, log: GroupId, wanted: Offset) -> Result<Offset, Problem> {
    match broker.logs().follow(log, Offset(wanted.0 - 1)).grown(CATCH_UP).await {
        Some(end) => Ok(end),
        None => end_of(broker, log).await,
    }
}

/// Records that came after the cursors were read may have been deleted at the source first, and left a gap here.
async fn has_records(broker: &Broker, log: GroupId, mut records: Range<Offset>) -> Result<bool, Problem> {
    if await_end(broker, log, records.end).await? < records.end {
        return Ok(false);
    }
    while !records.is_empty() {
        let chunk = broker.logs().read_latest(log, records.start, SCAN_BYTES).await?;
        match chunk.batches.last().filter(|_| chunk.start_offset <= records.start) {
            Some(last) => records.start = last.offset + last.batch.count().into(),
            None => return Ok(false),
        }
    }
    Ok(true)
}
