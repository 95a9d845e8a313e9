//! From a lease to a cursor that the dispatcher holds.
//!
//! The cursor's group first takes the lease's epoch up, and only then says how far the cursor has got. So a holder knows
//! of every ack that an earlier one had confirmed, and no earlier one confirms another.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::delivery::{Lease, Subscriber};
use weirline_core::Problem;
use weirline_cursors::{Cursor, CursorId, Letters, SubscriberKey, Tenure};
use weirline_record::PartitionId;
use weirline_replica::GroupId;

use super::layout::Layout;
use super::{Session, Sessions, SharedSession};
use crate::dispatcher::Dispatcher;
use crate::parts::Parts;

/// After this long a request no longer holds up pulls.
const LATE_AFTER: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub(super) struct Request {
    group: GroupId,
    tenures: Vec<(CursorId, Tenure)>,
    steps: u64,
}

/// How the last request to a group has gone.
#[derive(Default)]
struct Attempt {
    is_late: bool,
    failure: Option<Problem>,
    is_under_way: bool,
}

#[derive(Default)]
pub(super) struct Opening {
    /// The leased cursors that have to be read: not held yet, or held since before the last replay.
    wanted: BTreeMap<PartitionId, Tenure>,
    attempts: BTreeMap<GroupId, Attempt>,
    /// Rises with each replay, purge or cancellation of the subscription.
    steps: u64,
    /// Of the held cursors that have replays, as they were read.
    replays: BTreeMap<PartitionId, Rc<Letters>>,
}

impl Opening {
    pub fn is_idle(&self) -> bool {
        self.wanted.is_empty()
    }

    /// Whether a cursor is expected soon.
    pub fn is_prompt(&self) -> bool {
        !self.is_idle() && (self.attempts.is_empty() || self.attempts.values().any(|attempt| !attempt.is_late))
    }

    /// `None` unless a cursor is leased and not held yet. Then an error says why its group did not give it.
    pub fn obstacle(
        &self,
        dispatcher: &Dispatcher,
        layout: &Layout,
        partition: PartitionId,
    ) -> Option<Result<(), Problem>> {
        self.wanted.get(&partition).filter(|_| dispatcher.epoch(partition).is_none())?;
        let failure = self.attempts.get(&layout.cursor_group(partition)).and_then(|attempt| attempt.failure.clone());
        Some(failure.map_or(Ok(()), Err))
    }

    pub fn replays(&self, partition: PartitionId) -> Option<Rc<Letters>> {
        self.replays.get(&partition).cloned()
    }

    /// Lets go of the cursors whose epoch is not `mine` any more, and notes those to read.
    pub fn follow(&mut self, dispatcher: &mut Dispatcher, subscriber: &Subscriber, mine: Option<Lease>, steps: u64) {
        let has_new_step = std::mem::replace(&mut self.steps, steps) != steps;
        let has_left = |partition: &PartitionId| subscriber.assignment(*partition).is_none();
        for partition in Vec::from_iter(dispatcher.held().filter(has_left)) {
            dispatcher.release(partition);
            self.replays.remove(&partition);
        }
        self.wanted.retain(|partition, _| !has_left(partition));
        for (partition, assignment) in subscriber.cursors() {
            let is_mine = mine.is_some() && assignment.lease == mine;
            let is_held = is_mine && dispatcher.epoch(partition) == Some(assignment.tenure.epoch);
            if !is_held {
                dispatcher.release(partition);
                self.replays.remove(&partition);
                self.wanted.remove(&partition);
            }
            if is_mine && (!is_held || has_new_step) {
                self.wanted.insert(partition, assignment.tenure);
            }
        }
    }

    /// The next request to make. A group has one at a time.
    pub fn poll(&mut self, key: SubscriberKey, layout: &Layout) -> Option<Request> {
        if self.wanted.is_empty() && self.attempts.is_empty() {
            return None;
        }
        let groups: BTreeSet<GroupId> = self.wanted.keys().map(|&partition| layout.cursor_group(partition)).collect();
        self.attempts.retain(|group, attempt| attempt.is_under_way || groups.contains(group));
        let group = groups.into_iter().find(|group| self.attempts.get(group).is_none_or(|it| !it.is_under_way))?;
        self.attempts.entry(group).or_default().is_under_way = true;
        let wanted = self.wanted.iter().filter(|&(&partition, _)| layout.cursor_group(partition) == group);
        let tenures = wanted.map(|(&partition, &tenure)| (CursorId { key, partition }, tenure)).collect();
        Some(Request { group, tenures, steps: self.steps })
    }

    /// Says whether the cursor is still wanted in this tenure.
    fn take(&mut self, request: &Request, partition: PartitionId, cursor: &Cursor) -> bool {
        if self.wanted.get(&partition).is_none_or(|wanted| wanted.epoch != cursor.tenure.epoch) {
            return false;
        }
        if request.steps == self.steps {
            self.wanted.remove(&partition);
        }
        if cursor.letters.next_generation() > 1 {
            self.replays.insert(partition, Rc::new(cursor.letters.only_replays()));
        }
        true
    }

    fn note(&mut self, group: GroupId, change: impl FnOnce(&mut Attempt)) {
        self.attempts.get_mut(&group).into_iter().next().map(change);
    }
}

/// A dispatcher takes a replay whose filters it has not been given for a cancelled one. So this core must know of every
/// replay that the cursors have.
async fn read_cursors(parts: &Parts, request: &Request) -> Result<Vec<Option<Cursor>>, Problem> {
    let cursors = parts.groups.open(request.group, request.tenures.clone()).await?;
    let known = request.tenures.first().and_then(|(id, _)| {
        parts.core.view.state().delivery.subscription(id.key.subscription).map(|found| found.replays.last_id())
    });
    if cursors.iter().flatten().any(|cursor| cursor.letters.last_range() > known.unwrap_or(0)) {
        parts.core.control.catch_up().await?;
    }
    Ok(cursors)
}

pub(super) async fn open(sessions: Rc<Sessions>, session: SharedSession, request: Request) {
    let (parts, group) = (&sessions.parts, request.group);
    let note = |change: &dyn Fn(&mut Attempt)| {
        session.borrow_mut().opening.note(group, change);
        session.borrow().wake.notify();
    };
    let mut opening = pin!(read_cursors(parts, &request));
    let answer = match parts.core.runtime.timeout(LATE_AFTER, opening.as_mut()).await {
        Some(answer) => answer,
        None => {
            note(&|attempt| attempt.is_late = true);
            opening.await
        }
    };
    let is_whole = answer.as_ref().is_ok_and(|cursors| cursors.iter().all(Option::is_some));
    {
        let mut session = session.borrow_mut();
        session.refresh(&sessions);
        let Session { opening, dispatcher, survey, leases, .. } = &mut *session;
        for ((id, _), cursor) in request.tenures.iter().zip(answer.iter().flatten()) {
            if let Some(cursor) = cursor.as_ref().filter(|cursor| opening.take(&request, id.partition, cursor)) {
                dispatcher.hold(id.partition, cursor, parts.clocks());
                survey.note_record(dispatcher, id.partition, cursor.record);
            }
        }
        leases.review_soon();
    }
    if is_whole {
        return note(&|attempt| *attempt = Attempt::default());
    }
    // A cursor that is in a later epoch stays wanted until this core hears of that.
    let failure = answer.err().map_or_else(
        || Problem::unavailable("the lease is passing to another holder"),
        |problem| Problem::unavailable(problem.detail),
    );
    note(&|attempt| (attempt.is_late, attempt.failure) = (true, Some(failure.clone())));
    parts.core.runtime.sleep(RETRY_DELAY).await;
    note(&|attempt| attempt.is_under_way = false);
}
