//! One agent: its card, its tasks, and how far the store has followed its topic.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_record::{Offset, PartitionId, SubscriptionId};

use super::{Change, Mark, Position, Push, Step, Task, TaskId, TaskState};

/// At either of these, the tasks that finished first are removed early.
pub const TASKS_PER_AGENT: usize = 20_000;
pub const POSITIONS_PER_AGENT: usize = 1_000_000;

/// The JSON text of each field of an agent card.
pub type Card = BTreeMap<String, String>;

/// Subscriptions whose push configurations have gone, to be deleted in the same step.
pub(super) type Orphans = Vec<SubscriptionId>;

/// What the store knows about one partition of an agent's topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// Every event below it has been applied.
    pub followed: Offset,
    /// The workers' dead letters, with their reasons, that the log does not tell of yet.
    pub buried: BTreeMap<Offset, Arc<str>>,
    /// The tasks that have a push subscription.
    pub pushing: BTreeSet<TaskId>,
    /// Each task, by its first event.
    starts: BTreeMap<Offset, TaskId>,
}

impl Ledger {
    /// The first event that the store needs.
    pub fn first_needed(&self) -> Offset {
        let firsts = [self.first_of_tasks(), self.buried.keys().next().copied()];
        firsts.into_iter().flatten().fold(self.followed, Offset::min)
    }

    pub fn first_of_tasks(&self) -> Option<Offset> {
        self.starts.keys().next().copied()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agent {
    pub card: Card,
    /// One for each partition.
    pub ledgers: Vec<Ledger>,
    pub tasks: BTreeMap<TaskId, Task>,
    /// Events about a task that did not count.
    pub ignored: u64,
    /// Each task is in one of these two, by the time of its status.
    unfinished: BTreeSet<(u64, TaskId)>,
    finished: BTreeSet<(u64, TaskId)>,
    positions: usize,
}

impl Agent {
    pub(super) fn new(floors: impl Iterator<Item = Offset>) -> Agent {
        Agent { ledgers: floors.map(|followed| Ledger { followed, ..Ledger::default() }).collect(), ..Agent::default() }
    }

    pub fn ledger(&self, partition: PartitionId) -> Option<&Ledger> {
        self.ledgers.get(partition.0 as usize)
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished.len()
    }

    /// The task with the oldest status, and its time.
    pub fn oldest(&self) -> Option<&(u64, TaskId)> {
        self.unfinished.first().into_iter().chain(self.finished.first()).min()
    }

    pub(super) fn follow(
        &mut self,
        (partition, from, to): (PartitionId, Offset, Offset),
        time_ms: u64,
        steps: Vec<Step>,
        orphans: &mut Orphans,
    ) {
        let Some(ledger) = self.ledgers.get_mut(partition.0 as usize).filter(|ledger| ledger.followed == from) else {
            return;
        };
        ledger.followed = to;
        for step in steps {
            let counted = match self.tasks.contains_key(&step.task) {
                true => self.advance(step, time_ms, orphans),
                false => self.submit(partition, step, time_ms, orphans),
            };
            self.ignored += u64::from(counted.is_none());
        }
    }

    fn submit(&mut self, partition: PartitionId, step: Step, time_ms: u64, orphans: &mut Orphans) -> Option<()> {
        let Step { offset, bytes, task: id, change: Change::Submit { context, turn, principal } } = step else {
            return None;
        };
        self.make_room(1, orphans).then_some(())?;
        let task = Task {
            partition,
            context,
            turn,
            state: TaskState::Submitted,
            changed_ms: time_ms,
            positions: vec![Position { offset, mark: Mark::FirstMessage, run: None, time_ms }],
            bytes: bytes.into(),
            pushes: BTreeMap::new(),
            principal,
        };
        self.ledgers[partition.0 as usize].starts.insert(offset, id.clone());
        self.unfinished.insert((time_ms, id.clone()));
        self.tasks.insert(id, task);
        self.positions += 1;
        Some(())
    }

    fn advance(&mut self, step: Step, time_ms: u64, orphans: &mut Orphans) -> Option<()> {
        let (mark, run) = self.tasks.get(&step.task)?.judge(&step.change)?;
        let agent_has_room = self.make_room(0, orphans);
        let task = self.tasks.get_mut(&step.task)?;
        // One more event always fits if it is the last.
        let fits = mark.state().is_some_and(TaskState::is_terminal) || agent_has_room && task.has_room_for(step.bytes);
        let mark = if fits { mark } else { Mark::Overflow };
        // Each leader of the partition has a clock of its own.
        let time_ms = time_ms.max(task.changed_ms);
        task.positions.push(Position { offset: step.offset, mark, run, time_ms });
        task.bytes += u64::from(step.bytes);
        self.positions += 1;
        if let Change::Continue { turn } = step.change {
            task.turn = turn;
        }
        if let Some(state) = mark.state() {
            self.unfinished.remove(&(task.changed_ms, step.task.clone()));
            (task.state, task.changed_ms) = (state, time_ms);
            let by_time = if state.is_terminal() { &mut self.finished } else { &mut self.unfinished };
            by_time.insert((time_ms, step.task));
        }
        Some(())
    }

    /// Removes finished tasks until there is room for `tasks` more and one position, and says whether there is.
    fn make_room(&mut self, tasks: usize, orphans: &mut Orphans) -> bool {
        while self.tasks.len() + tasks > TASKS_PER_AGENT || self.positions >= POSITIONS_PER_AGENT {
            let Some((_, id)) = self.finished.first().cloned() else { return false };
            self.remove(&id, orphans);
        }
        true
    }

    pub(super) fn expire(&mut self, before_ms: u64, floors: impl Iterator<Item = Offset>, orphans: &mut Orphans) {
        while let Some((_, id)) = self.oldest().filter(|(changed_ms, _)| *changed_ms < before_ms).cloned() {
            self.remove(&id, orphans);
        }
        let cut = self.ledgers.iter().zip(floors).flat_map(|(ledger, floor)| ledger.starts.range(..floor));
        for id in cut.map(|(_, id)| id.clone()).collect::<Vec<_>>() {
            self.remove(&id, orphans);
        }
    }

    fn remove(&mut self, id: &TaskId, orphans: &mut Orphans) {
        let task = self.tasks.remove(id).expect("the indexes name only tasks that exist");
        let ledger = &mut self.ledgers[task.partition.0 as usize];
        ledger.starts.remove(&task.first_offset());
        ledger.pushing.remove(id);
        let by_time = if task.state.is_terminal() { &mut self.finished } else { &mut self.unfinished };
        by_time.remove(&(task.changed_ms, id.clone()));
        self.positions -= task.positions.len();
        orphans.extend(task.subscriptions());
    }

    /// Changes a task's push configurations, if there is such a task. A subscription that they lose is an orphan.
    pub(super) fn change_pushes(
        &mut self,
        id: &TaskId,
        orphans: &mut Orphans,
        change: impl FnOnce(&mut BTreeMap<String, Push>),
    ) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        let before: Vec<_> = task.subscriptions().collect();
        change(&mut task.pushes);
        orphans.extend(before.into_iter().filter(|old| task.subscriptions().all(|kept| kept != *old)));
        let pushing = &mut self.ledgers[task.partition.0 as usize].pushing;
        match task.subscriptions().next() {
            Some(_) => pushing.insert(id.clone()),
            None => pushing.remove(id),
        };
    }
}
