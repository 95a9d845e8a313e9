//! Reading tasks, from any node.

use std::rc::Rc;

use serde::Serialize;
use weirline_broker::{Action, Context, Problem};
use weirline_control::Topic;
use weirline_control::agents as stored;

use super::access::{overseeing, reading, sight};
use super::content::Excerpt;
use super::store::Store;
use super::{Detail, Task, TaskError, TaskId, TaskState, TaskWatch};

/// A page ends early once its tasks have this many bytes of events.
const PAGE_BYTES: u64 = 8 << 20;

/// What a worker needs in order to know whether to go on.
#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct TaskRecord {
    pub id: TaskId,
    pub context_id: String,
    /// A task state of A2A, such as `TASK_STATE_WORKING`.
    pub state: TaskState,
    /// The event id of the message that awaits an answer, if one does.
    pub turn: Option<String>,
}

#[derive(Clone, Debug)]
pub struct TaskQuery {
    pub context_id: Option<String>,
    pub state: Option<TaskState>,
    /// The earliest time of the status.
    pub since_ms: u64,
    /// The `next` of the page before.
    pub after: Option<String>,
    pub max: usize,
    pub detail: Detail,
}

/// Tasks, the latest status first.
#[derive(Clone, Debug)]
pub struct TaskPage {
    pub tasks: Vec<Task>,
    pub next: Option<String>,
    /// On all pages.
    pub total: usize,
}

pub(super) async fn whole_task(store: &Store, topic: &Topic, id: &TaskId, detail: Detail) -> Result<Task, TaskError> {
    let excerpt = store.with_task(topic, id, |task| Excerpt::new(topic.id, id, task, &task.positions))?;
    Ok(excerpt.task(&store.broker, detail).await?)
}

#[derive(Clone)]
pub struct Tasks(pub(super) Rc<Store>);

impl Tasks {
    /// The topic of an agent, once the store is up to date about one task that the caller may read.
    async fn agent_with(&self, context: &Context, agent: &str, id: &TaskId) -> Result<Rc<Topic>, TaskError> {
        let topic = self.0.agent_for(context, agent, reading(context, agent)).await?;
        self.0.find_task(context, &topic, id).await?;
        Ok(topic)
    }

    /// It shows every event that was acknowledged before the call.
    pub async fn get(&self, context: &Context, agent: &str, id: &TaskId, detail: Detail) -> Result<Task, TaskError> {
        let topic = self.agent_with(context, agent, id).await?;
        whole_task(&self.0, &topic, id, detail).await
    }

    /// As [`Tasks::get`], without reading any event.
    pub async fn record(&self, context: &Context, agent: &str, id: &TaskId) -> Result<TaskRecord, TaskError> {
        let topic = self.0.agent_for(context, agent, overseeing(context, agent).unwrap_or(Action::Consume)).await?;
        self.0.find_task(context, &topic, id).await?;
        self.0.with_task(&topic, id, |task| TaskRecord {
            id: id.clone(),
            context_id: task.context.to_string(),
            state: task.state,
            turn: (!task.state.ends_turn()).then(|| task.turn.to_string()),
        })
    }

    /// Watches a task that can still change, from now on.
    pub async fn watch(&self, context: &Context, agent: &str, id: &TaskId) -> Result<TaskWatch, TaskError> {
        let topic = self.agent_with(context, agent, id).await?;
        match self.0.with_task(&topic, id, |task| (task.state, task.positions.len()))? {
            (state, _) if state.is_terminal() => Err(TaskError::Finished),
            (_, seen) => Ok(TaskWatch::new(&self.0, context, topic, id.clone(), seen)),
        }
    }

    pub async fn list(&self, context: &Context, agent: &str, query: &TaskQuery) -> Result<TaskPage, Problem> {
        let store = &self.0;
        let topic = store.agent_for(context, agent, reading(context, agent)).await?;
        let after = query.after.as_deref().map(parse_place).transpose()?;
        store.broker.control().catch_up().await?;
        let sees = sight(context, agent);
        let (excerpts, next, total) = store.with_agent(&topic, |agent| select(&topic, agent, sees, query, after))?;
        let mut tasks = Vec::new();
        for excerpt in excerpts {
            tasks.push(excerpt.task(&store.broker, query.detail).await?);
        }
        Ok(TaskPage { tasks, next, total })
    }
}

fn select(
    topic: &Topic,
    agent: &stored::Agent,
    sees: impl Fn(&stored::Task) -> bool,
    query: &TaskQuery,
    after: Option<(u64, TaskId)>,
) -> (Vec<Excerpt>, Option<String>, usize) {
    let is_wanted = |task: &stored::Task| {
        sees(task)
            && task.changed_ms >= query.since_ms
            && query.state.is_none_or(|state| state == task.state)
            && query.context_id.as_deref().is_none_or(|context| *context == *task.context)
    };
    let wanted = agent.tasks.iter().filter(|(_, task)| is_wanted(task));
    let mut places: Vec<_> = wanted.map(|(id, task)| (task.changed_ms, id)).collect();
    let total = places.len();
    places.retain(|&place| after.as_ref().is_none_or(|(changed_ms, id)| place < (*changed_ms, id)));
    places.sort_unstable();
    let (mut excerpts, mut bytes, mut last) = (Vec::new(), 0, None);
    while excerpts.len() < query.max
        && bytes < PAGE_BYTES
        && let Some((changed_ms, id)) = places.pop()
    {
        let task = &agent.tasks[id];
        excerpts.push(Excerpt::new(topic.id, id, task, &task.positions));
        bytes += task.bytes;
        last = Some(format!("{changed_ms}.{id}"));
    }
    (excerpts, last.filter(|_| !places.is_empty()), total)
}

fn parse_place(text: &str) -> Result<(u64, TaskId), Problem> {
    let place = text.split_once('.').and_then(|(changed_ms, id)| Some((changed_ms.parse().ok()?, id.into())));
    place.ok_or_else(|| Problem::invalid("pageToken must be the nextPageToken of an earlier page"))
}
