//! A2A's methods, each as a call on the agents' service.

use http::HeaderMap;
use serde::Serialize;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};
use weirline_agents::{Agents, Card, Detail, Input, PushConfig, Task, TaskError, TaskWatch, Update};
use weirline_broker::Context;

use crate::card;
use crate::envelope::Call;
use crate::error::{Error, Kind};
use crate::params::{AllPushes, Configuration, Listing, OnePush, OneTask, Sending};

/// What a call is answered with.
pub(crate) enum Reply {
    Now(Box<RawValue>),
    /// The task, once it has finished or needs its client, with so many messages of its history.
    Outcome(TaskWatch, Option<usize>),
    Stream {
        first: Box<Task>,
        watch: TaskWatch,
        /// Whether it also ends when the task asks for input.
        one_turn: bool,
    },
}

fn now(result: &impl Serialize) -> Result<Reply, Error> {
    Ok(Reply::Now(to_raw_value(result).expect("the model serialises to JSON")))
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TaskList {
    tasks: Vec<Task>,
    next_page_token: String,
    page_size: usize,
    total_size: usize,
}

pub(crate) struct Caller<'a> {
    pub agents: &'a Agents,
    pub context: &'a Context,
    pub agent: &'a str,
    pub card: &'a Card,
    pub headers: &'a HeaderMap,
}

impl Caller<'_> {
    pub(crate) async fn carry_out(&self, call: &Call<'_>) -> Result<Reply, Error> {
        let Caller { agents, context, agent, .. } = *self;
        match call.method.as_str() {
            "SendMessage" => {
                let (watch, configuration) = self.send(call.params()?).await?;
                match configuration.return_immediately {
                    Some(true) => now(&Update::Task(watch.task(configuration.history_length).await?)),
                    _ => Ok(Reply::Outcome(watch, configuration.history_length)),
                }
            }
            "SendStreamingMessage" => {
                self.check_streaming()?;
                let (watch, configuration) = self.send(call.params()?).await?;
                let first = Box::new(watch.task(configuration.history_length).await?);
                Ok(Reply::Stream { first, watch, one_turn: true })
            }
            "SubscribeToTask" => {
                self.check_streaming()?;
                let watch = agents.tasks.watch(context, agent, &call.params::<OneTask>()?.id).await?;
                Ok(Reply::Stream { first: Box::new(watch.task(None).await?), watch, one_turn: false })
            }
            "GetTask" => {
                let OneTask { id, history_length, .. } = call.params()?;
                now(&agents.tasks.get(context, agent, &id, Detail { history: history_length, artifacts: true }).await?)
            }
            "ListTasks" => {
                let query = call.params::<Listing>()?.into_query()?;
                let page = agents.tasks.list(context, agent, &query).await?;
                let next_page_token = page.next.unwrap_or_default();
                now(&TaskList { tasks: page.tasks, next_page_token, page_size: query.max, total_size: page.total })
            }
            "CancelTask" => {
                let OneTask { id, metadata, .. } = call.params()?;
                match agents.messages.cancel(context, agent, &id, metadata).await {
                    Err(error @ TaskError::Finished) => Err(Kind::TaskNotCancelable.because(error.to_string())),
                    task => now(&task?),
                }
            }
            "CreateTaskPushNotificationConfig" => {
                self.check_push()?;
                now(&agents.pushes.put(context, agent, call.params::<PushConfig>()?).await?)
            }
            "GetTaskPushNotificationConfig" => {
                self.check_push()?;
                let OnePush { task_id, id } = call.params()?;
                let all = agents.pushes.list(context, agent, &task_id).await?;
                now(all.iter().find(|config| config.id == id).ok_or(TaskError::NoSuchPush)?)
            }
            "ListTaskPushNotificationConfigs" => {
                self.check_push()?;
                let configs = agents.pushes.list(context, agent, &call.params::<AllPushes>()?.task_id).await?;
                now(&json!({"configs": configs, "nextPageToken": ""}))
            }
            "DeleteTaskPushNotificationConfig" => {
                self.check_push()?;
                let OnePush { task_id, id } = call.params()?;
                agents.pushes.delete(context, agent, &task_id, &id).await?;
                now(&json!({}))
            }
            "GetExtendedAgentCard" => Err(match card::declares(self.card, "extendedAgentCard") {
                true => Kind::ExtendedCardNotConfigured.because("the agent has only the one card"),
                false => Kind::UnsupportedOperation.because("the agent's card does not declare extendedAgentCard"),
            }),
            other => Err(Kind::MethodNotFound.because(format!("A2A 1.0 has no method {other:?}"))),
        }
    }

    async fn send(&self, sending: Sending) -> Result<(TaskWatch, Configuration), Error> {
        let Sending { message, configuration, metadata } = sending;
        let mut configuration = configuration.unwrap_or_default();
        let push = configuration.task_push_notification_config.take();
        if push.is_some() {
            self.check_push()?;
        }
        let lists = self.headers.get_all("a2a-extensions").into_iter().filter_map(|value| value.to_str().ok());
        let uris = lists.flat_map(|list| list.split(',')).map(str::trim).filter(|uri| !uri.is_empty());
        let extensions: Vec<String> = uris.map(str::to_owned).collect();
        card::check_extensions(self.card, &extensions)?;
        card::check_media_types(self.card, &message.parts)?;
        let accepted_output_modes = configuration.accepted_output_modes.take().unwrap_or_default();
        let input = Input { message, accepted_output_modes, extensions, metadata };
        Ok((self.agents.messages.send(self.context, self.agent, input, push).await?, configuration))
    }

    fn check_streaming(&self) -> Result<(), Error> {
        let refusal = || Kind::UnsupportedOperation.because("the agent's card does not declare streaming");
        card::declares(self.card, "streaming").then_some(()).ok_or_else(refusal)
    }

    fn check_push(&self) -> Result<(), Error> {
        let refusal = || Kind::PushNotSupported.because("the agent's card does not declare pushNotifications");
        card::declares(self.card, "pushNotifications").then_some(()).ok_or_else(refusal)
    }
}
