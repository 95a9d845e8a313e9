//! Waiting for a task to change. A watch is only a count of positions, so every watcher on every node sees the same
//! updates in the same order, and a slow one holds nothing back.

use std::collections::VecDeque;
use std::pin::pin;
use std::rc::Rc;

use futures_util::future::{Either, select};
use weirline_broker::Context;
use weirline_control::Topic;
use weirline_control::agents::{self as stored, Mark};

use super::content::Excerpt;
use super::store::Store;
use super::{Detail, Task, TaskError, TaskId, TaskState, Update};

const UPDATES_PER_READ: usize = 16;

pub struct TaskWatch {
    store: Rc<Store>,
    context: Context,
    topic: Rc<Topic>,
    id: TaskId,
    /// How many of the task's positions have been read.
    seen: usize,
    unsent: VecDeque<Update>,
}

impl TaskWatch {
    pub(super) fn new(store: &Rc<Store>, context: &Context, topic: Rc<Topic>, id: TaskId, seen: usize) -> TaskWatch {
        TaskWatch { store: store.clone(), context: context.clone(), topic, id, seen, unsent: VecDeque::new() }
    }

    pub fn id(&self) -> &TaskId {
        &self.id
    }

    /// The task as it was where the watch stands.
    pub async fn task(&self, history: Option<usize>) -> Result<Task, TaskError> {
        let excerpt = self.wait_for(|task| Some(self.excerpt(task, task.positions.get(..self.seen)?))).await?;
        Ok(excerpt.task(&self.store.broker, Detail { history, artifacts: true }).await?)
    }

    /// Waits for the next update. `None` after the one with a terminal state.
    pub async fn next(&mut self) -> Result<Option<Update>, TaskError> {
        while self.unsent.is_empty() {
            let more = |task: &stored::Task| match task.positions.get(self.seen..)?.chunks(UPDATES_PER_READ).next() {
                Some(positions) => Some(Some(self.excerpt(task, positions))),
                None => task.state.is_terminal().then_some(None),
            };
            let Some(excerpt) = self.wait_for(more).await? else { break };
            self.unsent.extend(excerpt.updates(&self.store.broker).await?.into_iter().map(|(.., update)| update));
            self.seen += excerpt.positions.len();
        }
        Ok(self.unsent.pop_front())
    }

    /// Waits until the task has finished or needs its client. An agent that only replied gives its message.
    pub async fn outcome(mut self, history: Option<usize>) -> Result<Update, TaskError> {
        let ended = |task: &stored::Task| {
            // The message itself ends the turn if it overfills the task.
            let mut later = task.positions.iter().enumerate().skip(self.seen - 1);
            let (index, end) = later.find(|(_, position)| position.mark.state().is_some_and(TaskState::ends_turn))?;
            Some((index + 1, index == 1 && end.mark == Mark::Reply))
        };
        let (seen, only_replied) = self.wait_for(ended).await?;
        self.seen = seen;
        let mut task = self.task(history).await?;
        Ok(task.status.message.take_if(|_| only_replied).map_or(Update::Task(task), Update::Message))
    }

    fn excerpt(&self, task: &stored::Task, positions: &[stored::Position]) -> Excerpt {
        Excerpt::new(self.topic.id, &self.id, task, positions)
    }

    /// Ends with what `look` finds, or when the task is gone, or the caller's token.
    async fn wait_for<T>(&self, look: impl Fn(&stored::Task) -> Option<T>) -> Result<T, TaskError> {
        let store = &self.store;
        let found = async {
            loop {
                if let Some(found) = store.with_task(&self.topic, &self.id, &look)? {
                    return Ok(found);
                }
                store.changed.listen().await;
            }
        };
        match select(pin!(self.store.broker.access().withdrawn(&self.context)), pin!(found)).await {
            Either::Left((problem, _)) => Err(problem.into()),
            Either::Right((found, _)) => found,
        }
    }
}
