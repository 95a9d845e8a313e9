//! Making, finding, showing and deleting agents.

use std::rc::Rc;

use serde::Serialize;
use serde_json::json;
use serde_json::value::to_raw_value;
use weirline_control::agents::{Agent, WORKERS};
use weirline_control::delivery::{Mode, Presence};
use weirline_control::{Command, Outcome, Topic};
use weirline_record::NodeId;

use super::access::{self, grant_name, reading};
use super::events::{MESSAGE_PREFIX, REQUIRED_ATTRIBUTES};
use super::{Card, card};
use crate::admission::Rule;
use crate::delivery::{SubscriptionRequest, check_topology};
use crate::shard::Shard;
use crate::{Action, Code, Context, Engine, Problem, TopicRequest};

const TASKS_PREFIX: &str = "a2a-tasks.";
const PUSH_PREFIX: &str = "a2a-push.";
const NAME_BYTES: usize = 200 - TASKS_PREFIX.len();
const PARTITIONS: u32 = 4;
const DEDUP_WINDOW_MS: u64 = 10 * 60 * 1000;
/// Notifications that are not settled stay whatever their age.
const PUSH_RETENTION_MS: u64 = 60 * 60 * 1000;

#[derive(Clone, Debug, Serialize)]
pub struct AgentView {
    pub name: String,
    pub card: Card,
    /// What its workers consume from, and publish to.
    pub topic: String,
    pub subscription: &'static str,
    /// Whether a worker is attached or pulling.
    pub live: bool,
    /// The nodes where one is.
    pub nodes: Vec<NodeId>,
    pub unfinished_tasks: usize,
    pub finished_tasks: usize,
    /// Events that came too late to count, or were about no known task.
    pub ignored_events: u64,
}

pub(super) fn push_topic(name: &str) -> String {
    format!("{PUSH_PREFIX}{name}")
}

pub(super) fn missing(name: &str) -> Problem {
    Problem::new(Code::NotFound, format!("there is no agent {name:?}"))
}

impl Shard {
    /// The topic of the caller's agent of this name.
    pub(super) async fn agent_for(
        self: &Rc<Self>,
        context: &Context,
        name: &str,
        action: Action,
    ) -> Result<Rc<Topic>, Problem> {
        access::permit(self, context, name, action)?;
        self.serving().await?;
        let find = || {
            let state = self.state();
            let topic = state.topics.named(context.tenant(), &format!("{TASKS_PREFIX}{name}"))?;
            state.agents.get(topic.id).map(|_| topic.clone())
        };
        if let Some(topic) = find() {
            return Ok(topic);
        }
        self.catch_up().await?;
        find().ok_or_else(|| missing(name))
    }

    /// Looks at an agent, unless it has been deleted meanwhile.
    pub(super) fn with_agent<T>(&self, topic: &Topic, look: impl FnOnce(&Agent) -> T) -> Result<T, Problem> {
        self.state().agents.get(topic.id).map(look).ok_or_else(|| missing(name_of(topic)))
    }

    /// Where an agent is known to have live consumer sessions. A node that is cut off knows of none.
    pub(super) fn worker_nodes(&self, topic: &Topic) -> Vec<NodeId> {
        let state = self.state();
        let workers = state.delivery.named(topic.id, WORKERS).into_iter().flat_map(|found| found.subscribers.values());
        let sessions = workers.filter(|_| self.session().is_some()).flat_map(|workers| &workers.sessions);
        sessions.filter(|(_, now)| **now == Presence::Live).map(|(&node, _)| node).collect()
    }

    fn agent_view(&self, topic: &Topic) -> Result<AgentView, Problem> {
        let nodes = self.worker_nodes(topic);
        self.with_agent(topic, |agent| AgentView {
            name: name_of(topic).to_owned(),
            card: card::of(agent),
            topic: topic.name.clone(),
            subscription: WORKERS,
            live: !nodes.is_empty(),
            nodes,
            unfinished_tasks: agent.unfinished(),
            finished_tasks: agent.tasks.len() - agent.unfinished(),
            ignored_events: agent.ignored,
        })
    }
}

pub(crate) fn name_of(topic: &Topic) -> &str {
    topic.name.strip_prefix(TASKS_PREFIX).unwrap_or(&topic.name)
}

impl Engine {
    /// Creates an agent or changes its card, and says whether it was created. It makes whichever of the agent's topics
    /// and subscription are missing, and leaves the other settings of those that exist.
    pub async fn put_agent(&self, context: &Context, name: &str, card: Card) -> Result<(AgentView, bool), Problem> {
        let shard = &self.shard;
        access::permit(shard, context, name, Action::Manage)?;
        shard.serving().await?;
        if name.len() > NAME_BYTES {
            return Err(Problem::invalid(format!("an agent's name can have at most {NAME_BYTES} characters")));
        }
        let command = card::command(name, card)?;
        shard.catch_up().await?;
        check_topology(shard, Mode::LoadBalance)?;

        let inner = context.with_all_grants();
        let required = REQUIRED_ATTRIBUTES.map(str::to_owned).to_vec();
        let request = TopicRequest { required_attributes: Some(required), ..TopicRequest::default() };
        let topic = self.provide_topic(&inner, &format!("{TASKS_PREFIX}{name}"), PARTITIONS, request).await?;
        let request = TopicRequest { retention_ms: Some(Some(PUSH_RETENTION_MS)), ..TopicRequest::default() };
        self.provide_topic(&inner, &push_topic(name), 1, request).await?;
        let filters = to_raw_value(&json!([{"prefix": {"type": MESSAGE_PREFIX}}])).ok();
        let request = SubscriptionRequest { mode: Some(Mode::LoadBalance), filters, ..SubscriptionRequest::default() };
        self.put_subscription(&inner, &topic.name, WORKERS, request).await?;

        let created = shard.state().agents.get(topic.id).is_none();
        let record = shard.record_of(context, "agent.updated", name, json!({}));
        let Outcome::Agent(Ok(())) = shard.propose(Command::Agent(topic.id, command).audited(record)).await? else {
            return Err(missing(name));
        };
        Ok((shard.agent_view(&topic)?, created))
    }

    /// A topic that exists keeps its partitions and retention, and a dedup window if it has one.
    async fn provide_topic(
        &self,
        context: &Context,
        name: &str,
        partitions: u32,
        mut request: TopicRequest,
    ) -> Result<Rc<Topic>, Problem> {
        let existing = self.shard.state().topics.named(context.tenant(), name).cloned();
        match existing {
            Some(topic) if topic.settings.dedup_window_ms > 0 => return Ok(topic),
            Some(_) => request.retention_ms = None,
            None => request.partitions = Some(partitions.min(self.shard.settings.max_partitions)),
        }
        self.put_topic(context, name, TopicRequest { dedup_window_ms: Some(DEDUP_WINDOW_MS), ..request }).await?;
        self.shard.topic_for(context, name, Action::Manage).await
    }

    pub async fn agent(&self, context: &Context, name: &str) -> Result<AgentView, Problem> {
        self.shard.try_catch_up().await?;
        self.shard.agent_view(&*self.shard.agent_for(context, name, Action::Describe).await?)
    }

    /// The card of an agent whose tasks the caller may read.
    pub async fn agent_card(&self, context: &Context, name: &str) -> Result<Card, Problem> {
        self.shard.with_agent(&*self.shard.agent_for(context, name, reading(context, name)).await?, card::of)
    }

    /// The agents that the caller has any grant on, by name.
    pub async fn agents(&self, context: &Context) -> Result<Vec<AgentView>, Problem> {
        self.shard.permit(context, Rule::Admitted)?;
        self.shard.try_catch_up().await?;
        let is_visible = |topic: &&Rc<Topic>| context.may(Action::Describe, &grant_name(name_of(topic)));
        let state = self.shard.state();
        let topics = state.topics.of_tenant(context.tenant()).filter(|topic| state.agents.get(topic.id).is_some());
        topics.filter(is_visible).map(|topic| self.shard.agent_view(topic)).collect()
    }

    /// Deletes an agent with its topics and tasks.
    pub async fn delete_agent(&self, context: &Context, name: &str) -> Result<(), Problem> {
        self.shard.try_catch_up().await?;
        let topic = self.shard.agent_for(context, name, Action::Manage).await?;
        let inner = context.with_all_grants();
        // The agent goes last, so that a request that is cut short can be made again.
        for topic in [&push_topic(name), &topic.name] {
            match self.delete_topic(&inner, topic).await {
                Err(problem) if problem.code != Code::NotFound => return Err(problem),
                _ => {}
            }
        }
        Ok(())
    }
}
