//! A session's settlements, from the call to the write that confirms them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::future::Future;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use weirline_core::Problem;
use weirline_replica::GroupId;

use super::layout::Layout;
use super::opening::Opening;
use super::{Session, Sessions, SharedSession, out_of_touch, shutting_down};
use crate::dispatcher::{Dispatcher, Now};
use crate::{DeliveryRange, SettleStatus, Settlement};

/// How long the answer to a last nack waits for its dead letter, so that a listing made after it shows the letter.
const LETTER_PATIENCE: Duration = Duration::from_secs(2);

/// Which of some ranges were made durable.
type Durable = Result<Vec<bool>, Problem>;

/// Ranges of one cursor group that wait for the session's next write to it.
pub(super) struct Confirmation {
    pub ranges: Vec<DeliveryRange>,
    pub settlement: Settlement,
    pub answer: oneshot::Sender<Durable>,
}

/// What the dispatcher has said to a settlement, and for each group the places of the ranges that it must confirm.
struct Applied {
    statuses: Vec<SettleStatus>,
    unconfirmed: Vec<(Vec<usize>, oneshot::Receiver<Durable>)>,
}

struct Call {
    ranges: Vec<DeliveryRange>,
    settlement: Settlement,
    answer: oneshot::Sender<Result<Applied, Problem>>,
}

#[derive(Default)]
pub(super) struct Settlements {
    /// Late ones, whose cursors a new session is still opening. Each holds a request of its caller.
    waiting: VecDeque<Call>,
    confirmations: BTreeMap<GroupId, Vec<Confirmation>>,
    /// The groups in whose queues the session is.
    enlisted: BTreeSet<GroupId>,
}

impl Settlements {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.confirmations.is_empty()
    }

    pub fn refuse_waiting(&mut self, problem: &Problem) {
        self.waiting.drain(..).for_each(|call| drop(call.answer.send(Err(problem.clone()))));
    }

    /// Applies the calls whose cursors are open by now, or will not be.
    pub fn apply_waiting(&mut self, dispatcher: &mut Dispatcher, layout: &Layout, opening: &Opening, now: Now) {
        for _ in 0..self.waiting.len() {
            let Some(call) = self.waiting.pop_front() else { break };
            match call.ranges.iter().find_map(|range| opening.obstacle(dispatcher, layout, range.cursor.partition)) {
                Some(Ok(())) => self.waiting.push_back(call),
                Some(Err(problem)) => drop(call.answer.send(Err(problem))),
                None => {
                    drop(call.answer.send(Ok(self.apply(dispatcher, layout, (&call.ranges, &call.settlement), now))))
                }
            }
        }
    }

    /// A group that has something to write, and whose queue the caller must put the session in.
    pub fn next_to_enlist(&mut self, dispatcher: &Dispatcher, layout: &Layout) -> Option<GroupId> {
        let unwritten = dispatcher.unwritten().map(|partition| layout.cursor_group(partition));
        let group = self.confirmations.keys().copied().chain(unwritten).find(|group| !self.enlisted.contains(group))?;
        self.enlisted.insert(group);
        Some(group)
    }

    /// Takes the session out of the group's queue, with what the write that is taken now will confirm.
    pub fn take(&mut self, group: GroupId) -> Vec<Confirmation> {
        self.enlisted.remove(&group);
        self.confirmations.remove(&group).unwrap_or_default()
    }

    fn apply(
        &mut self,
        dispatcher: &mut Dispatcher,
        layout: &Layout,
        (ranges, settlement): (&[DeliveryRange], &Settlement),
        now: Now,
    ) -> Applied {
        let statuses: Vec<_> = ranges.iter().map(|range| dispatcher.settle(range, settlement, now)).collect();
        let mut places = BTreeMap::<GroupId, Vec<usize>>::new();
        for (at, range) in ranges.iter().enumerate().filter(|_| *settlement != Settlement::Extend) {
            if statuses[at] == SettleStatus::Ok {
                places.entry(layout.cursor_group(range.cursor.partition)).or_default().push(at);
            }
        }
        let unconfirmed = places.into_iter().map(|(group, places)| {
            let ((answer, answered), ranges) = (oneshot::channel(), places.iter().map(|&at| ranges[at]).collect());
            let confirmation = Confirmation { ranges, settlement: settlement.clone(), answer };
            self.confirmations.entry(group).or_default().push(confirmation);
            (places, answered)
        });
        Applied { unconfirmed: unconfirmed.collect(), statuses }
    }
}

/// Applies a settlement now, or as soon as its cursors are open, and gives each range's status once that is durable.
pub(super) fn settle(
    sessions: &Rc<Sessions>,
    session: SharedSession,
    ranges: Vec<DeliveryRange>,
    settlement: Settlement,
) -> impl Future<Output = Result<Vec<SettleStatus>, Problem>> + use<> {
    let ((answer, answered), core) = (oneshot::channel(), &sessions.parts.core);
    let nacked =
        if let Settlement::Nack { .. } | Settlement::Reject = settlement { ranges.clone() } else { Vec::new() };
    {
        let Session { settlements, dispatcher, layout, opening, leases, .. } = &mut *session.borrow_mut();
        // A write is fenced by its epoch wherever it commits. An extend writes nothing, so it needs a valid lease.
        if leases.session.is_none() || (settlement == Settlement::Extend && core.presence.session().is_none()) {
            drop(answer.send(Err(out_of_touch())));
        } else {
            settlements.waiting.push_back(Call { ranges, settlement, answer });
            settlements.apply_waiting(dispatcher, layout, opening, sessions.parts.clocks());
        }
    }
    let runtime = core.runtime.clone();
    async move {
        let Applied { mut statuses, unconfirmed } = answered.await.unwrap_or_else(|_| Err(shutting_down()))?;
        let is_split = unconfirmed.len() > 1;
        for (places, answered) in unconfirmed {
            let durable = answered.await.unwrap_or_else(|_| Err(shutting_down()));
            let durable = durable.map_err(|problem| if is_split { problem.with_unknown_outcome() } else { problem })?;
            places
                .into_iter()
                .zip(durable)
                .filter(|(_, is)| !is)
                .for_each(|(at, _)| statuses[at] = SettleStatus::Stale);
        }
        let lettered = session.borrow().lettered.clone();
        let done = || !nacked.iter().any(|range| session.borrow().dispatcher.is_dead_lettering(range));
        runtime.timeout(LETTER_PATIENCE, lettered.until(done)).await;
        Ok(statuses)
    }
}
