//! What a client does to a task: it publishes an event, and waits for the store to say whether that counted.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde::Serialize;
use serde_json::value::RawValue;
use weirline_broker::{Action, Code, Context, Problem};
use weirline_control::Topic;
use weirline_control::agents::{self as stored, TASKS_PER_AGENT, name_of};
use weirline_record::Offset;

use super::access::{grant_name, overseeing, principal_of, sight};
use super::content::events_at;
use super::events::{CANCEL, Envelope, FIRST_MESSAGE, NEXT_MESSAGE, Report, new_id, task_event};
use super::model::{check_id, check_metadata};
use super::pushes::{add_push, checked_push};
use super::queries::whole_task;
use super::store::Store;
use super::{Detail, Input, PushConfig, Task, TaskError, TaskId, TaskState, TaskWatch};

/// Half of the store, so that a task that has just finished is never the next to make room.
const UNFINISHED_PER_AGENT: usize = TASKS_PER_AGENT / 2;

#[derive(Clone)]
pub struct Messages(pub(super) Rc<Store>);

impl Messages {
    /// Starts a task, or continues the one that the message names. The watch begins just after the message.
    pub async fn send(
        &self,
        context: &Context,
        agent: &str,
        mut input: Input,
        push: Option<PushConfig>,
    ) -> Result<TaskWatch, TaskError> {
        let store = &self.0;
        let topic = store.agent_for(context, agent, Action::Publish).await?;
        input.check().map_err(Problem::invalid)?;
        // To ProtoJSON, an empty string is no string.
        let given_context = input.message.context_id.take().filter(|id| !id.is_empty());
        given_context.as_ref().map_or(Ok(()), |id| check_id("message.contextId", id)).map_err(Problem::invalid)?;
        let push = push.map(|push| checked_push(store, push)).transpose()?;
        self.check_references(context, &topic, input.message.reference_task_ids.as_deref().unwrap_or_default()).await?;

        let event_id = new_id(&store.broker);
        let (id, event_type, (context_id, cause)) = match input.message.task_id.as_deref().filter(|id| !id.is_empty()) {
            Some(id) => (TaskId::from(id), NEXT_MESSAGE, self.unfinished(context, &topic, &id.into()).await?),
            None if store.with_agent(&topic, stored::Agent::unfinished)? >= UNFINISHED_PER_AGENT => {
                return Err(too_many_tasks().into());
            }
            None => {
                let context_id = given_context.clone().unwrap_or_else(|| new_id(&store.broker));
                (event_id.as_str().into(), FIRST_MESSAGE, (context_id, input.message.message_id.clone()))
            }
        };
        if given_context.is_some_and(|given| given != context_id) {
            return Err(Problem::invalid("message.contextId is not the context of the task that taskId names").into());
        }
        (input.message.task_id, input.message.context_id) = (Some(id.to_string()), Some(context_id.clone()));
        let envelope = Envelope {
            id: &event_id,
            event_type,
            task: &id.0,
            context: &context_id,
            cause: &cause,
            ..Envelope::default()
        };
        let offset = self.tell(context, &topic, envelope, &input).await?;
        let index = match store.with_task(&topic, &id, |task| task.index_of(offset)) {
            Err(TaskError::NoSuchTask) if event_type == FIRST_MESSAGE => return Err(too_many_tasks().into()),
            found => found?.ok_or(TaskError::Finished)?,
        };
        if let Some(push) = push {
            let added = add_push(store, context, agent, &topic, &id, push, Some(offset)).await.map_err(Problem::from);
            added.map_err(|problem| about(&id, "has the message but maybe not the push configuration", problem))?;
        }
        Ok(TaskWatch::new(store, context, topic, id, index + 1))
    }

    /// The task is canceled at once. Its worker finds out when it next asks, and what it reports meanwhile is ignored.
    pub async fn cancel(
        &self,
        context: &Context,
        agent: &str,
        id: &TaskId,
        metadata: Option<Box<RawValue>>,
    ) -> Result<Task, TaskError> {
        let store = &self.0;
        let topic = store.agent_for(context, agent, Action::Publish).await?;
        check_metadata("metadata", metadata.as_deref()).map_err(Problem::invalid)?;
        let (context_id, cause) = self.unfinished(context, &topic, id).await?;
        let (event_id, report) =
            (new_id(&store.broker), Report { state: TaskState::Canceled, message: None, metadata });
        let (task, context_id) = (&*id.0, &*context_id);
        let envelope = Envelope {
            id: &event_id,
            event_type: CANCEL,
            task,
            context: context_id,
            cause: &cause,
            ..Envelope::default()
        };
        self.tell(context, &topic, envelope, &report).await?;
        let task = whole_task(store, &topic, id, Detail { history: None, artifacts: true }).await?;
        if task.status.state == TaskState::Canceled { Ok(task) } else { Err(TaskError::Finished) }
    }

    /// A client may refer only to tasks that it can see, of any agent: a worker would read another's on its behalf. An
    /// unknown task is refused with them, or the answer would tell them apart. Those who see all have nothing to learn.
    async fn check_references(&self, context: &Context, topic: &Topic, ids: &[String]) -> Result<(), TaskError> {
        if ids.is_empty() || overseeing(context, name_of(topic)).is_some() {
            return Ok(());
        }
        self.0.broker.control().catch_up().await?;
        let state = self.0.state();
        let known = state.topics.of_tenant(context.tenant()).filter_map(|topic| {
            let (agent, name) = (state.agents.get(topic.id)?, name_of(topic));
            context.may(Action::Describe, &grant_name(name)).then(|| (agent, sight(context, name)))
        });
        let (known, ids): (Vec<_>, BTreeSet<_>) = (known.collect(), ids.iter().map(|id| TaskId::from(&**id)).collect());
        let is_seen = |id| known.iter().any(|(agent, sees)| agent.tasks.get(id).is_some_and(sees));
        ids.iter().all(is_seen).then_some(()).ok_or(TaskError::NoSuchTask)
    }

    /// The context of a task that can still change, and the id of its latest event.
    async fn unfinished(&self, caller: &Context, topic: &Topic, id: &TaskId) -> Result<(String, String), TaskError> {
        self.0.find_task(caller, topic, id).await?;
        let (state, context, group, last) = self.0.with_task(topic, id, |task| {
            let last = task.positions.last().map(|last| last.offset);
            (task.state, task.context.to_string(), topic.group(task.partition), last)
        })?;
        if state.is_terminal() {
            return Err(TaskError::Finished);
        }
        let last = events_at(&self.0.broker, group, last.as_slice()).await?.into_values().next();
        Ok((context, last.map_or_else(|| id.to_string(), |event| event.view().id().to_owned())))
    }

    /// Publishes as the caller, under its quotas, and gives the event's offset once the store has followed it.
    async fn tell(
        &self,
        context: &Context,
        topic: &Topic,
        envelope: Envelope<'_>,
        data: &impl Serialize,
    ) -> Result<Offset, Problem> {
        let id = TaskId::from(envelope.task);
        let principal = principal_of(context);
        let envelope = Envelope { traceparent: context.trace(), principal: Some(&principal), ..envelope };
        let event = task_event(&self.0.broker, &envelope, data)?;
        let stored = match self.0.broker.publisher().publish(&context.with_all_grants(), &topic.name, vec![event]).await
        {
            Ok(stored) => stored[0],
            Err(failure) if failure.problem.outcome_unknown() => {
                return Err(about(&id, "may have got the request", failure.problem));
            }
            Err(failure) => return Err(failure.problem),
        };
        let followed = self.0.follow_up_to(topic.group(stored.partition), stored.offset + 1).await;
        followed.map_err(|problem| about(&id, "has got the request", problem.with_unknown_outcome()))?;
        Ok(stored.offset)
    }
}

fn too_many_tasks() -> Problem {
    Problem::new(Code::Quota, format!("an agent can have at most {UNFINISHED_PER_AGENT} unfinished tasks"))
}

/// Names the task, so that a client can look before it sends again.
fn about(id: &TaskId, news: &str, mut problem: Problem) -> Problem {
    problem.detail = format!("task {id} {news}: {}", problem.detail);
    problem
}
