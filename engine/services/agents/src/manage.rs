//! Making, finding, showing and deleting agents.

use std::rc::Rc;

use serde::Serialize;
use serde_json::json;
use serde_json::value::to_raw_value;
use weirline_broker::delivery::SubscriptionRequest;
use weirline_broker::{Action, Code, Context, Problem, Rule, TopicRequest};
use weirline_control::agents::{TASKS_PREFIX, WORKERS, name_of};
use weirline_control::delivery::Mode;
use weirline_control::{Command, Outcome, Topic};
use weirline_record::NodeId;

use super::access::{self, grant_name, reading};
use super::events::{MESSAGE_PREFIX, REQUIRED_ATTRIBUTES};
use super::store::{Store, missing};
use super::{Card, card};

const PUSH_PREFIX: &str = "a2a-push.";
const NAME_BYTES: usize = 200 - TASKS_PREFIX.len();
const PARTITIONS: u32 = 4;
const DEDUP_WINDOW_MS: u64 = 10 * 60 * 1000;
/// Notifications that are not settled stay whatever their age.
const PUSH_RETENTION_MS: u64 = 60 * 60 * 1000;

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Agent")]
pub struct AgentView {
    pub name: String,
    pub card: Card,
    /// What its workers consume from, and publish to.
    pub topic: String,
    /// The subscription that they share.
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

/// The topics that are made and deleted with an agent.
pub fn agent_topics(name: &str) -> [String; 2] {
    [format!("{TASKS_PREFIX}{name}"), push_topic(name)]
}

#[derive(Clone)]
pub struct Registry(pub(super) Rc<Store>);

impl Registry {
    fn view(&self, topic: &Topic) -> Result<AgentView, Problem> {
        let nodes = self.0.worker_nodes(topic);
        self.0.with_agent(topic, |agent| AgentView {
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

    /// Creates an agent or changes its card, and says whether it was created. It makes whichever of the agent's topics
    /// and subscription are missing, and leaves the other settings of those that exist.
    pub async fn put(&self, context: &Context, name: &str, card: Card) -> Result<(AgentView, bool), Problem> {
        let store = &self.0;
        access::permit(&store.broker, context, name, Action::Manage)?;
        store.broker.control().serving().await?;
        if name.len() > NAME_BYTES {
            return Err(Problem::invalid(format!("an agent's name can have at most {NAME_BYTES} characters")));
        }
        let command = card::command(name, card)?;
        store.broker.control().catch_up().await?;
        store.broker.control().check_mode(Mode::LoadBalance)?;

        let inner = context.with_all_grants();
        let required = REQUIRED_ATTRIBUTES.map(str::to_owned).to_vec();
        let request = TopicRequest { required_attributes: Some(required), ..TopicRequest::default() };
        let topic = self.provide_topic(&inner, &format!("{TASKS_PREFIX}{name}"), PARTITIONS, request).await?;
        let request = TopicRequest { retention_ms: Some(Some(PUSH_RETENTION_MS)), ..TopicRequest::default() };
        self.provide_topic(&inner, &push_topic(name), 1, request).await?;
        let filters = to_raw_value(&json!([{"prefix": {"type": MESSAGE_PREFIX}}])).ok();
        let request = SubscriptionRequest { mode: Some(Mode::LoadBalance), filters, ..SubscriptionRequest::default() };
        store.broker.subscriptions().put(&inner, &topic.name, WORKERS, request).await?;

        let created = store.state().agents.get(topic.id).is_none();
        let record = store.broker.access().audit.record_of(context, "agent.updated", name, json!({}));
        let entry = Command::Agent(topic.id, command).audited(record).provided(context.precondition());
        let Outcome::Agent(Ok(())) = store.broker.control().propose(entry).await? else {
            return Err(missing(name));
        };
        Ok((self.view(&topic)?, created))
    }

    /// A topic that exists keeps its partitions and retention, and a dedup window if it has one.
    async fn provide_topic(
        &self,
        context: &Context,
        name: &str,
        partitions: u32,
        mut request: TopicRequest,
    ) -> Result<Rc<Topic>, Problem> {
        let existing = self.0.state().topics.named(context.tenant(), name).cloned();
        match existing {
            Some(topic) if topic.settings.dedup_window_ms > 0 => return Ok(topic),
            Some(_) => request.retention_ms = None,
            None => request.partitions = Some(partitions.min(self.0.broker.control().max_partitions())),
        }
        self.0
            .broker
            .topics()
            .put(context, name, TopicRequest { dedup_window_ms: Some(DEDUP_WINDOW_MS), ..request })
            .await?;
        self.0.broker.access().topic_for(context, name, Action::Manage).await
    }

    pub async fn get(&self, context: &Context, name: &str) -> Result<AgentView, Problem> {
        self.0.broker.control().try_catch_up().await?;
        self.view(&*self.0.agent_for(context, name, Action::Describe).await?)
    }

    /// The card of an agent whose tasks the caller may read.
    pub async fn card(&self, context: &Context, name: &str) -> Result<Card, Problem> {
        self.0.with_agent(&*self.0.agent_for(context, name, reading(context, name)).await?, card::of)
    }

    /// The agents that the caller has any grant on, by name.
    pub async fn list(&self, context: &Context) -> Result<Vec<AgentView>, Problem> {
        self.0.broker.access().permit(context, Rule::Admitted)?;
        self.0.broker.control().try_catch_up().await?;
        let is_visible = |topic: &&Rc<Topic>| context.may(Action::Describe, &grant_name(name_of(topic)));
        let state = self.0.state();
        let topics = state.topics.of_tenant(context.tenant()).filter(|topic| state.agents.get(topic.id).is_some());
        topics.filter(is_visible).map(|topic| self.view(topic)).collect()
    }

    /// Deletes an agent with its topics and tasks.
    pub async fn delete(&self, context: &Context, name: &str) -> Result<(), Problem> {
        self.0.broker.control().try_catch_up().await?;
        let topic = self.0.agent_for(context, name, Action::Manage).await?;
        let inner = context.with_all_grants();
        // The agent goes last, so that a request that is cut short can be made again.
        for topic in [&push_topic(name), &topic.name] {
            match self.0.broker.topics().delete(&inner, topic).await {
                Err(problem) if problem.code != Code::NotFound => return Err(problem),
                _ => {}
            }
        }
        Ok(())
    }
}
