//! Order within a key across a growth of the topic.
//!
//! A key's later events may be in another partition than its earlier ones. So an `ordered` cursor reads past a growth only
//! once each cursor that had such keys has settled all that came before it. Those wait only for earlier growths, so no two
//! wait for each other.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weirline_control::State;
use weirline_cursor_groups::{Query, Reading};
use weirline_cursors::{CursorId, Lane, SubscriberKey};
use weirline_record::{Epoch, Offset, PartitionId};
use weirline_replica::GroupId;

use super::{Sessions, SharedSession};
use crate::dispatcher::{Page, Read};

/// Between two looks at the other cursors.
const PERIOD: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct AskFloors(SubscriberKey, Vec<PartitionId>);

/// A cursor's ack floor, and the revision of its origin: a seek outdates it.
type Floor = (u64, Offset);

impl Query for AskFloors {
    const NAME: &'static str = "delivery.floors";
    type Answer = Vec<(PartitionId, Floor)>;

    fn answer(self, reading: Reading<'_>) -> Self::Answer {
        let floor = |partition| {
            let cursor = reading.cursor(CursorId { key: self.0, partition })?;
            Some((partition, (cursor.tenure.origin.revision, cursor.floor())))
        };
        self.1.iter().copied().filter_map(floor).collect()
    }
}

/// What one session knows of the cursors that its own wait for.
#[derive(Default)]
pub(super) struct Gates {
    floors: BTreeMap<PartitionId, Floor>,
    /// The cursors that wait for nothing, in this epoch and after this many growths.
    open: BTreeMap<PartitionId, (Epoch, usize)>,
    asked_at: BTreeMap<PartitionId, Duration>,
}

impl Gates {
    /// The offset that a read must not reach, and the cursors that it waits for.
    fn limit(&mut self, state: &State, read: &Read, log: GroupId) -> Option<(Offset, Vec<PartitionId>)> {
        let topic = state.topics.get(log.topic).filter(|topic| !topic.growths.is_empty() && read.lane == Lane::Log)?;
        let subscription = state.delivery.subscription(read.cursor.key.subscription).filter(|it| it.config.ordered)?;
        let (subscriber, passed) = (state.delivery.subscriber(read.cursor.key)?, (read.epoch, topic.growths.len()));
        #[cfg(feature = "planted-faults")]
        if weirline_cursors::planted::READ_PAST_GROWTH.get() {
            return None;
        }
        if self.open.get(&read.cursor.partition) == Some(&passed) {
            return None;
        }
        let if_behind = |(source, end): (PartitionId, Offset)| {
            let number = subscription.number_of(topic.group(source))?;
            let origin = subscriber.assignment(number)?.tenure.origin;
            let known = self.floors.get(&number).filter(|(revision, _)| *revision == origin.revision);
            let settled = known.map_or(origin.offset, |&(_, floor)| floor);
            (settled.max(topic.partitions.get(source.0 as usize)?.floor) < end).then_some(number)
        };
        let first = topic.generation_at(log.partition, Offset(read.from));
        for generation in first.max(1)..=topic.growths.len() {
            let (earlier, count) = (&topic.growths[..generation], topic.partitions_in(generation));
            let sources = earlier.iter().flat_map(|growth| growth.sources_of(log.partition, count));
            let awaited = Vec::from_iter(sources.filter_map(if_behind));
            if !awaited.is_empty() {
                let start = earlier[generation - 1].ends.get(log.partition.0 as usize);
                return Some((start.copied().unwrap_or_default(), awaited));
            }
        }
        self.open.insert(read.cursor.partition, passed);
        None
    }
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
    let limit = || session.borrow_mut().gates.limit(&sessions.parts.core.view.state(), read, log);
    match limit() {
        Some((limit, _)) if limit.0 > read.from => return Some(page.up_to(limit.0)),
        Some(_) if !page.pieces.is_empty() => drop(page),
        _ => return Some(page),
    }
    let (runtime, mut has_asked) = (&sessions.parts.core.runtime, false);
    while session.borrow().dispatcher.awaits(read)
        && let Some((_, awaited)) = limit().filter(|(limit, _)| limit.0 <= read.from)
    {
        if std::mem::replace(&mut has_asked, true) {
            late();
            runtime.sleep(PERIOD).await;
        }
        Box::pin(ask(sessions, session, read.cursor.key, awaited)).await;
    }
    None
}

/// Learns the floors of those `awaited` cursors that nobody has just asked about.
async fn ask(sessions: &Sessions, session: &SharedSession, key: SubscriberKey, awaited: Vec<PartitionId>) {
    let (parts, mut groups) = (&sessions.parts, BTreeMap::<GroupId, Vec<PartitionId>>::new());
    {
        let (session, now) = (&mut *session.borrow_mut(), parts.core.runtime.now());
        for number in awaited {
            if session.gates.asked_at.get(&number).is_none_or(|&at| now >= at + PERIOD) {
                session.gates.asked_at.insert(number, now);
                groups.entry(session.layout.cursor_group(number)).or_default().push(number);
            }
        }
    }
    let glance = |(group, numbers)| parts.groups.glance(group, AskFloors(key, numbers), PATIENCE);
    // One that does not answer is asked again.
    let answers = join_all(groups.into_iter().map(glance)).await;
    let floors = &mut session.borrow_mut().gates.floors;
    for (number, floor) in answers.into_iter().flatten().flatten() {
        floors.entry(number).and_modify(|known| *known = floor.max(*known)).or_insert(floor);
    }
}
