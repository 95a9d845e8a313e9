//! What a dispatcher needs to know besides its own cursors: how far retention has come, and how the subscriber's other
//! cursors are doing. Those are asked about only while some core has suspects.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weirline_cursor_groups::{Query, Reading};
use weirline_cursors::{Cursor, CursorId, Record, SubscriberKey};
use weirline_record::PartitionId;

use super::layout::Layout;
use super::{Session, Sessions, SharedSession};
use crate::dispatcher::{Dispatcher, Elsewhere, Now, Witnesses};
use crate::parts::Parts;

/// The least time between two looks of either kind.
const PERIOD: Duration = Duration::from_millis(100);
/// The time between two surveys that found it to be nobody's turn elsewhere.
const SLOW_PERIOD: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(1);

/// What one cursor's suspects mean to the holders of the others.
#[derive(Serialize, Deserialize)]
pub(super) struct Suspects {
    partition: PartitionId,
    record: Record,
    witnesses: Witnesses,
    last_turn: u64,
    /// The rank of the first that is due.
    first: Option<(bool, u64)>,
}

impl Suspects {
    fn of(partition: PartitionId, cursor: &Cursor, now_ms: u64) -> Suspects {
        let mut found =
            Suspects { partition, record: cursor.record, witnesses: Witnesses::None, last_turn: 0, first: None };
        for (_, failure) in cursor.failures().filter(|(_, failure)| failure.reason.is_none()) {
            let Some(suspicion) = failure.suspicion else { continue };
            found.witnesses = found.witnesses.max(Witnesses::of(Some(suspicion)));
            found.last_turn = found.last_turn.max(suspicion.turn);
            if failure.wait_ms == 0 || failure.retry_at_ms <= now_ms {
                found.first = found.first.into_iter().chain([suspicion.rank()]).min();
            }
        }
        found
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct AskSuspects {
    key: SubscriberKey,
    partitions: Vec<PartitionId>,
    now_ms: u64,
}

impl Query for AskSuspects {
    const NAME: &'static str = "delivery.suspects";
    type Answer = Vec<Suspects>;

    fn answer(self, reading: Reading<'_>) -> Vec<Suspects> {
        let AskSuspects { key, partitions, now_ms } = self;
        let of = |partition| Some(Suspects::of(partition, &*reading.cursor(CursorId { key, partition })?, now_ms));
        partitions.into_iter().filter_map(of).collect()
    }
}

#[derive(Default)]
pub(super) struct Survey {
    floors_at: Duration,
    /// The latest that is known of each cursor.
    records: BTreeMap<PartitionId, Record>,
    /// When the next is due, while any are wanted.
    due_at: Option<Duration>,
    is_under_way: bool,
    /// Rises whenever what was asked before is no guide any more.
    generation: u64,
}

impl Survey {
    /// Tells the dispatcher where the logs of its unsettled events start now.
    pub fn follow_retention(&mut self, parts: &Parts, dispatcher: &mut Dispatcher, layout: &Layout, now: Now) {
        if now.monotonic < self.floors_at || dispatcher.unsettled().next().is_none() {
            return;
        }
        self.floors_at = now.monotonic + PERIOD;
        let state = parts.core.view.state();
        for partition in dispatcher.unsettled().collect::<Vec<_>>() {
            if let Some(stored) = state.topics.partition(layout.log(partition)) {
                dispatcher.trimmed(partition, stored.floor, now);
            }
        }
    }

    pub fn note_record(&mut self, dispatcher: &mut Dispatcher, partition: PartitionId, record: Record) {
        let known = self.records.entry(partition).or_default();
        let age = |it: &Record| (it.successes, it.given_up_at, it.given_up);
        if age(&record) <= age(known) {
            return;
        }
        let (successes, given_up) = dispatcher.record();
        let successes = successes + record.successes - std::mem::replace(known, record).successes;
        // Nearly every write is a success with nothing given up, which needs no look at the other cursors.
        let is_plain = given_up == 0 && record.given_up == 0;
        dispatcher.set_record(if is_plain { (successes, 0) } else { Record::sum(self.records.values().copied()) });
    }

    pub fn outdate(&mut self) {
        (self.due_at, self.floors_at, self.generation) = (None, Duration::ZERO, self.generation + 1);
    }

    /// Whether to [`take`] one now. Until the first has come back, suspects that have been tried wait.
    pub fn is_due(&mut self, dispatcher: &mut Dispatcher, is_shared: bool, peer_has_suspects: bool, now: Now) -> bool {
        let is_wanted = is_shared && (dispatcher.has_suspects() || (peer_has_suspects && dispatcher.in_flight() > 0));
        if !is_wanted {
            if self.due_at.is_some() || !is_shared {
                self.due_at = None;
                dispatcher.set_elsewhere(Elsewhere::default());
            }
            return false;
        }
        if self.due_at.is_none() {
            dispatcher.set_elsewhere(Elsewhere { goes_first: true, ..dispatcher.elsewhere() });
        }
        let is_due = *self.due_at.get_or_insert(now.monotonic) <= now.monotonic && !self.is_under_way;
        self.is_under_way |= is_due;
        is_due
    }

    pub fn next_at(&self) -> Option<Duration> {
        self.due_at.filter(|_| !self.is_under_way)
    }
}

/// A group that does not answer has no suspects that could go out.
pub(super) async fn take(sessions: Rc<Sessions>, session: SharedSession) {
    let (parts, now_ms) = (&sessions.parts, sessions.parts.core.runtime.wall_ms());
    let (key, generation) = {
        let session = session.borrow();
        (session.key, session.survey.generation)
    };
    let ask = |(group, partitions)| parts.groups.glance(group, AskSuspects { key, partitions, now_ms }, PATIENCE);
    let answers = join_all(parts.groups.of_subscription(key.subscription).into_iter().map(ask)).await;
    let Session { survey, dispatcher, wake, .. } = &mut *session.borrow_mut();
    let (mut found, mut first) = (Elsewhere::default(), None);
    for suspects in answers.into_iter().flatten().flatten() {
        let is_elsewhere = dispatcher.epoch(suspects.partition).is_none();
        if is_elsewhere {
            found.witnesses = found.witnesses.max(suspects.witnesses);
            found.last_turn = found.last_turn.max(suspects.last_turn);
        }
        first = first.into_iter().chain(suspects.first.map(|rank| (rank, suspects.partition, is_elsewhere))).min();
        survey.note_record(dispatcher, suspects.partition, suspects.record);
    }
    survey.is_under_way = false;
    if survey.generation == generation && survey.due_at.is_some() {
        found.goes_first = first.is_some_and(|(.., is_elsewhere)| is_elsewhere);
        survey.due_at = Some(parts.core.runtime.now() + if found.goes_first { PERIOD } else { SLOW_PERIOD });
        dispatcher.set_elsewhere(found);
    }
    wake.notify();
}
