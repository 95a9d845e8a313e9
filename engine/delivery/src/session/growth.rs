//! Order within a key across a growth of the topic.
//!
//! A key's later events may be in another partition than its earlier ones. So an `ordered` cursor reads past a growth only
//! once each cursor that had such keys has settled all that came before it. Those wait only for earlier growths, so no two
//! wait for each other. A replay of a range waits in the same way for its own earlier events.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weirline_control::{State, Topic};
use weirline_cursor_groups::{Query, Reading};
use weirline_cursors::{CursorId, Lane, Letters, SubscriberKey};
use weirline_record::{Epoch, Offset, PartitionId};
use weirline_replica::GroupId;

use super::{Sessions, SharedSession};
use crate::dispatcher::{Page, Read};

/// Between two looks at the other cursors.
const PERIOD: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct AskFloors(SubscriberKey, ReplayId, Vec<PartitionId>);

/// The replay whose progress is meant, or `None` for the cursor's own.
type ReplayId = Option<u64>;

/// A cursor's ack floor, and the revision of its origin: a seek outdates it.
type Floor = (u64, Offset);

impl Query for AskFloors {
    const NAME: &'static str = "delivery.floors";
    type Answer = Vec<(PartitionId, Floor)>;

    fn answer(self, reading: Reading<'_>) -> Self::Answer {
        let floor = |partition| {
            let cursor = reading.cursor(CursorId { key: self.0, partition })?;
            let Some(id) = self.1 else { return Some((partition, (cursor.tenure.origin.revision, cursor.floor()))) };
            let first = cursor.letters.ranges(0..u64::MAX).find(|run| run.id == id);
            (cursor.letters.last_range() >= id)
                .then(|| (partition, (0, first.map_or(Offset(u64::MAX), |run| run.offset))))
        };
        self.2.iter().copied().filter_map(floor).collect()
    }
}

/// What one session knows of the cursors that its own wait for.
#[derive(Default)]
pub(super) struct Gates {
    floors: BTreeMap<(ReplayId, PartitionId), Floor>,
    /// The cursors that wait for nothing, in this epoch and after this many growths.
    open: BTreeMap<PartitionId, (Epoch, usize)>,
    asked_at: BTreeMap<(ReplayId, PartitionId), Duration>,
}

/// What a read waits for.
struct Limit {
    /// In the read's lane: what it must not reach.
    position: u64,
    replay: ReplayId,
    awaited: Vec<PartitionId>,
}

impl Gates {
    fn limit(&mut self, state: &State, read: &Read, log: GroupId, replays: Option<&Letters>) -> Option<Limit> {
        let topic = state.topics.get(log.topic).filter(|topic| !topic.growths.is_empty())?;
        let subscription = state.delivery.subscription(read.cursor.key.subscription).filter(|it| it.config.ordered)?;
        let (subscriber, passed) = (state.delivery.subscriber(read.cursor.key)?, (read.epoch, topic.growths.len()));
        #[cfg(feature = "planted-faults")]
        if weirline_cursors::planted::READ_PAST_GROWTH.get() {
            return None;
        }
        let kept_from = |source: PartitionId| Some(topic.partitions.get(source.0 as usize)?.floor);
        if read.lane == Lane::Replay {
            let is_live = |id: ReplayId| id.is_none_or(|id| subscription.replays.wanted().any(|it| it.id == id));
            self.floors.retain(|&(id, _), _| is_live(id));
            self.asked_at.retain(|&(id, _), _| is_live(id));
            let range = replays?.ranges(read.from..u64::MAX).next()?;
            let replay = subscription.replays.wanted().find(|replay| replay.id == range.id)?;
            let (offset, awaited) = first_wait(topic, log.partition, range.offset, |source, end| {
                let number = subscription.number_of(topic.group(source))?;
                let offsets = replay.offsets_for(read.cursor.key.subscriber, number)?;
                let settled = self.floors.get(&(Some(replay.id), number)).map_or(Offset(offsets.start), |it| it.1);
                (settled.max(kept_from(source)?) < end.min(Offset(offsets.end))).then_some(number)
            })?;
            let position = range.generations.start + offset.0.saturating_sub(range.offset.0);
            return range.generations.contains(&position).then_some(Limit {
                position,
                replay: Some(replay.id),
                awaited,
            });
        }
        if self.open.get(&read.cursor.partition) == Some(&passed) {
            return None;
        }
        let wait = first_wait(topic, log.partition, Offset(read.from), |source, end| {
            let number = subscription.number_of(topic.group(source))?;
            let origin = subscriber.assignment(number)?.tenure.origin;
            let known = self.floors.get(&(None, number)).filter(|(revision, _)| *revision == origin.revision);
            let settled = known.map_or(origin.offset, |&(_, floor)| floor);
            (settled.max(kept_from(source)?) < end).then_some(number)
        });
        if wait.is_none() {
            self.open.insert(read.cursor.partition, passed);
        }
        wait.map(|(Offset(position), awaited)| Limit { position, replay: None, awaited })
    }
}

/// Where the first generation from `from` on begins that has to wait, and for which cursors. `if_behind` gives a
/// partition's cursor if that has events before an offset still to settle.
fn first_wait(
    topic: &Topic,
    partition: PartitionId,
    from: Offset,
    if_behind: impl Fn(PartitionId, Offset) -> Option<PartitionId>,
) -> Option<(Offset, Vec<PartitionId>)> {
    (topic.generation_at(partition, from).max(1)..=topic.growths.len()).find_map(|generation| {
        let (earlier, count) = (&topic.growths[..generation], topic.partitions_in(generation));
        let sources = earlier.iter().flat_map(|growth| growth.sources_of(partition, count));
        let awaited = Vec::from_iter(sources.filter_map(|(source, end)| if_behind(source, end)));
        let start = earlier[generation - 1].ends.get(partition.0 as usize).copied().unwrap_or_default();
        (!awaited.is_empty()).then_some((start, awaited))
    })
}

/// What may go out of a page that was read for `read`. `None` if nothing might, and it has to be read again. `late` is
/// called for as long as other cursors hold this one up.
pub(super) async fn admit(
    sessions: &Sessions,
    session: &SharedSession,
    (read, log): (&Read, GroupId),
    page: Page,
    late: impl Fn(),
) -> Option<Page> {
    let limit = || {
        let session = &mut *session.borrow_mut();
        let replays = session.opening.replays(read.cursor.partition);
        session.gates.limit(&sessions.parts.core.view.state(), read, log, replays.as_deref())
    };
    let end = page.end;
    match limit() {
        Some(limit) if limit.position > read.from => return Some(page.up_to(limit.position)),
        Some(_) if !page.pieces.is_empty() => drop(page),
        _ => return Some(page),
    }
    let (runtime, mut has_asked) = (&sessions.parts.core.runtime, false);
    while session.borrow().dispatcher.awaits(read)
        && let Some(limit) = limit().filter(|limit| limit.position <= read.from)
    {
        // Other cursors may be waiting for the very events that were dropped.
        if session.borrow().dispatcher.is_stranded(read) {
            return Some(Page { end, ..Page::default() });
        }
        if std::mem::replace(&mut has_asked, true) {
            late();
            runtime.sleep(PERIOD).await;
        }
        Box::pin(ask(sessions, session, read.cursor.key, limit)).await;
    }
    None
}

/// Learns the floors of those awaited cursors that nobody has just asked about.
async fn ask(sessions: &Sessions, session: &SharedSession, key: SubscriberKey, Limit { replay, awaited, .. }: Limit) {
    let (parts, mut groups) = (&sessions.parts, BTreeMap::<GroupId, Vec<PartitionId>>::new());
    {
        let (session, now) = (&mut *session.borrow_mut(), parts.core.runtime.now());
        for number in awaited {
            if session.gates.asked_at.get(&(replay, number)).is_none_or(|&at| now >= at + PERIOD) {
                session.gates.asked_at.insert((replay, number), now);
                groups.entry(session.layout.cursor_group(number)).or_default().push(number);
            }
        }
    }
    let glance = |(group, numbers)| parts.groups.glance(group, AskFloors(key, replay, numbers), PATIENCE);
    // One that does not answer is asked again.
    let answers = join_all(groups.into_iter().map(glance)).await;
    let floors = &mut session.borrow_mut().gates.floors;
    for (number, floor) in answers.into_iter().flatten().flatten() {
        floors.entry((replay, number)).and_modify(|known| *known = floor.max(*known)).or_insert(floor);
    }
}
