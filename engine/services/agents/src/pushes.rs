//! Push configurations. Each is a webhook subscription of the agent's push topic, made and deleted with it in one step.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use weirline_broker::delivery::{SinkHeaders, SinkRequest};
use weirline_broker::service::Retry;
use weirline_broker::{Action, Code, Context, Problem};
use weirline_control::Topic;
use weirline_control::agents::{Command, NewPush, Push, Refusal};
use weirline_control::delivery::{ConfigChange, Sink, SinkMode};
use weirline_record::{Offset, PartitionId};

use super::access::reading;
use super::events::new_id;
use super::manage::push_topic;
use super::model::check_id;
use super::protojson::or_default;
use super::store::{Store, missing};
use super::{TaskError, TaskId};

/// `token` and `credentials` are never shown again.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PushConfig {
    /// Made up if it is empty.
    #[serde(deserialize_with = "or_default")]
    pub id: String,
    #[serde(alias = "task_id", deserialize_with = "or_default")]
    pub task_id: String,
    #[serde(deserialize_with = "or_default")]
    pub url: String,
    #[serde(skip_serializing)]
    pub token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authentication: Option<Authentication>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Authentication {
    pub scheme: String,
    #[serde(default, skip_serializing)]
    pub credentials: Option<String>,
}

pub(super) struct CheckedPush {
    id: String,
    scheme: Option<String>,
    sink: Sink,
}

fn shown(task: &TaskId, id: &str, push: &Push) -> PushConfig {
    let authentication = push.scheme.clone().map(|scheme| Authentication { scheme, credentials: None });
    PushConfig { id: id.to_owned(), task_id: task.to_string(), url: push.url.clone(), token: None, authentication }
}

pub(super) fn checked_push(store: &Store, config: PushConfig) -> Result<CheckedPush, Problem> {
    let PushConfig { id, url, token, authentication, .. } = config;
    let id = if id.is_empty() { new_id(&store.broker) } else { id };
    check_id("the id of a push configuration", &id).map_err(Problem::invalid)?;
    let mut headers = BTreeMap::new();
    headers.extend(token.filter(|token| !token.is_empty()).map(|token| ("x-a2a-notification-token".into(), token)));
    if let Some(Authentication { scheme, credentials }) = &authentication {
        check_id("authentication.scheme", scheme).map_err(Problem::invalid)?;
        let value = credentials.as_ref().filter(|text| !text.is_empty()).map(|text| format!("{scheme} {text}"));
        headers.extend(value.map(|value| ("authorization".to_owned(), value)));
    }
    let headers = Some(Some(SinkHeaders::Values(headers)));
    let request = SinkRequest { url, mode: Some(SinkMode::Data), headers, ..SinkRequest::default() };
    Ok(CheckedPush {
        id,
        scheme: authentication.map(|given| given.scheme),
        sink: store.broker.control().checked_sink(request)?,
    })
}

/// Its first notification is of the event at `from`, or else of the next one.
pub(super) async fn add_push(
    store: &Store,
    context: &Context,
    agent: &str,
    topic: &Topic,
    task: &TaskId,
    CheckedPush { id, scheme, sink }: CheckedPush,
    from: Option<Offset>,
) -> Result<PushConfig, TaskError> {
    let target =
        store.broker.access().topic_for(&context.with_all_grants(), &push_topic(agent), Action::Manage).await?;
    let start = vec![store.broker.logs().end(target.group(PartitionId(0))).await?];
    let sink = Sink { owner: context.token(), ..sink };
    let (subscription, url) = (new_id(&store.broker), sink.url.clone());
    let filters = Some(json!([{"exact": {"subject": subscription}}]).to_string());
    let config = ConfigChange { filters, ordered: Some(true), sink: Some(Some(sink)), ..ConfigChange::default() };
    let push = NewPush {
        task: task.clone(),
        id: id.clone(),
        url,
        scheme,
        from,
        topic: target.id,
        subscription,
        config,
        start,
    };
    match store.propose(topic.id, Command::PutPush(Box::new(push)), Retry::IfRefused).await? {
        Ok(()) => {}
        Err(Refusal::NoSuchTask) => return Err(TaskError::NoSuchTask),
        Err(Refusal::NoSuchAgent) => return Err(missing(agent).into()),
        Err(refusal) => return Err(Problem::new(Code::Conflict, refusal.to_string()).into()),
    }
    let stored = store.with_task(topic, task, |found| found.pushes.get(&id).map(|push| shown(task, &id, push)))?;
    stored.ok_or(TaskError::NoSuchPush)
}

#[derive(Clone)]
pub struct Pushes(pub(super) Rc<Store>);

impl Pushes {
    /// Adds a push configuration to its task, in place of any with the same id.
    pub async fn put(&self, context: &Context, agent: &str, config: PushConfig) -> Result<PushConfig, TaskError> {
        let store = &self.0;
        let topic = store.agent_for(context, agent, Action::Publish).await?;
        let task = TaskId::from(config.task_id.as_str());
        store.find_task(context, &topic, &task).await?;
        add_push(store, context, agent, &topic, &task, checked_push(store, config)?, None).await
    }

    /// A task's push configurations, by id.
    pub async fn list(&self, context: &Context, agent: &str, task: &TaskId) -> Result<Vec<PushConfig>, TaskError> {
        let topic = self.0.agent_for(context, agent, reading(context, agent)).await?;
        self.0.broker.control().catch_up().await?;
        self.0.check_task(context, &topic, task)?;
        self.0.with_task(&topic, task, |found| found.pushes.iter().map(|(id, push)| shown(task, id, push)).collect())
    }

    /// It is no error if the task has no such configuration.
    pub async fn delete(&self, context: &Context, agent: &str, task: &TaskId, id: &str) -> Result<(), TaskError> {
        let store = &self.0;
        let topic = store.agent_for(context, agent, Action::Publish).await?;
        store.broker.control().catch_up().await?;
        store.check_task(context, &topic, task)?;
        if store.with_task(&topic, task, |found| found.pushes.contains_key(id))? {
            let command = Command::DeletePush(task.clone(), id.to_owned());
            store.propose(topic.id, command, Retry::IfRefused).await?.map_err(|_| missing(agent))?;
        }
        Ok(())
    }
}
