//! The task store as one core sees it: agents and tasks in the control state, and the commands that change them.

use std::cell::Ref;
use std::rc::Rc;
use std::time::Duration;

use weirline_broker::service::{GroupId, Retry, unexpected};
use weirline_broker::{Action, Broker, Code, Context, Problem};
use weirline_control::agents::{self as stored, Agent, Command, Refusal, TASKS_PREFIX, TaskId, WORKERS, name_of};
use weirline_control::delivery::Presence;
use weirline_control::{State, Topic};
use weirline_record::{NodeId, Offset, TopicId};
use weirline_runtime::Signal;

use super::access::{self, sight};

/// How long a follower waits before it looks again whether it still leads.
pub(super) const ROUND: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TaskError {
    #[error("there is no such task; it may have expired")]
    NoSuchTask,
    #[error("the task has no such push configuration")]
    NoSuchPush,
    #[error("the task is in a terminal state")]
    Finished,
    #[error(transparent)]
    Problem(#[from] Problem),
}

impl From<TaskError> for Problem {
    fn from(error: TaskError) -> Problem {
        match error {
            TaskError::NoSuchTask | TaskError::NoSuchPush => Problem::new(Code::NotFound, error.to_string()),
            TaskError::Finished => Problem::new(Code::Conflict, error.to_string()),
            TaskError::Problem(problem) => problem,
        }
    }
}

pub(crate) fn missing(name: &str) -> Problem {
    Problem::new(Code::NotFound, format!("there is no agent {name:?}"))
}

pub(crate) struct Store {
    pub broker: Broker,
    /// An agent or a task has changed.
    pub changed: Signal,
}

impl Store {
    pub fn new(broker: &Broker) -> Rc<Store> {
        let store = Rc::new(Store { broker: broker.clone(), changed: Signal::default() });
        broker.runtime().spawn(store.clone().announce_changes());
        store
    }

    /// Spares all who wait for a task from being woken by every entry of the control log.
    async fn announce_changes(self: Rc<Self>) {
        loop {
            let seen = self.state().agents.revision();
            self.changed.notify();
            self.broker.control().until(|state| state.agents.revision() != seen).await;
        }
    }

    pub fn state(&self) -> Ref<'_, State> {
        self.broker.control().state()
    }

    /// The topic of the caller's agent of this name.
    pub async fn agent_for(&self, context: &Context, name: &str, action: Action) -> Result<Rc<Topic>, Problem> {
        access::permit(&self.broker, context, name, action)?;
        self.broker.control().serving().await?;
        let find = || {
            let state = self.state();
            let topic = state.topics.named(context.tenant(), &format!("{TASKS_PREFIX}{name}"))?;
            state.agents.get(topic.id).map(|_| topic.clone())
        };
        if let Some(topic) = find() {
            return Ok(topic);
        }
        self.broker.control().catch_up().await?;
        find().ok_or_else(|| missing(name))
    }

    /// Looks at an agent, unless it has been deleted meanwhile.
    pub fn with_agent<T>(&self, topic: &Topic, look: impl FnOnce(&Agent) -> T) -> Result<T, Problem> {
        self.state().agents.get(topic.id).map(look).ok_or_else(|| missing(name_of(topic)))
    }

    /// Where an agent is known to have live consumer sessions. A node that is cut off knows of none.
    pub fn worker_nodes(&self, topic: &Topic) -> Vec<NodeId> {
        let state = self.state();
        let workers = state.delivery.named(topic.id, WORKERS).into_iter().flat_map(|found| found.subscribers.values());
        let sessions = workers.filter(|_| self.broker.control().has_session()).flat_map(|workers| &workers.sessions);
        let mut nodes: Vec<_> =
            sessions.filter(|(_, now)| matches!(now, Presence::Live(_))).map(|(at, _)| at.node).collect();
        nodes.dedup();
        nodes
    }

    pub fn with_task<T>(
        &self,
        topic: &Topic,
        id: &TaskId,
        look: impl FnOnce(&stored::Task) -> T,
    ) -> Result<T, TaskError> {
        self.with_agent(topic, |agent| agent.tasks.get(id).map(look))?.ok_or(TaskError::NoSuchTask)
    }

    /// Refuses another's task just as one that does not exist. Each call that names a task must pass here.
    pub fn check_task(&self, context: &Context, topic: &Topic, id: &TaskId) -> Result<(), TaskError> {
        self.with_task(topic, id, sight(context, name_of(topic)))?.then_some(()).ok_or(TaskError::NoSuchTask)
    }

    /// [`Store::check_task`], once this core's store has applied every event of the task that was acknowledged before
    /// the call.
    pub async fn find_task(&self, context: &Context, topic: &Topic, id: &TaskId) -> Result<(), TaskError> {
        let home = topic.partition_of_key(id.0.as_bytes());
        for group in topic.groups().filter(|group| home.is_none_or(|home| home == group.partition)) {
            self.follow_up_to(group, self.broker.logs().end(group).await?).await?;
        }
        self.check_task(context, topic, id)
    }

    pub async fn follow_up_to(&self, group: GroupId, end: Offset) -> Result<(), Problem> {
        let reached = self.changed.until(|| self.followed(group).is_none_or(|followed| followed >= end));
        let reached = self.broker.runtime().timeout(self.broker.control().request_timeout(), reached).await;
        reached.ok_or_else(|| {
            Problem::unavailable(format!("the task store is behind {}", self.broker.logs().name_of(group)))
        })
    }

    /// Whether this core should follow a partition of an agent.
    pub fn is_followed_here(&self, group: GroupId) -> bool {
        !self.broker.control().is_leaving() && self.broker.logs().is_led_here(group)
    }

    /// `None` if the agent is gone.
    pub fn followed(&self, group: GroupId) -> Option<Offset> {
        self.state().agents.ledger(group).map(|ledger| ledger.followed)
    }

    pub async fn propose(
        &self,
        topic: TopicId,
        command: Command,
        retry: Retry,
    ) -> Result<Result<(), Refusal>, Problem> {
        match self.broker.control().propose_with(weirline_control::Command::Agent(topic, command), retry).await? {
            weirline_control::Outcome::Agent(outcome) => Ok(outcome),
            _ => unexpected(),
        }
    }

    /// Commits a command that does no harm if it comes twice, late, or after its agent has gone.
    pub async fn keep_books(&self, topic: TopicId, command: Command) -> Result<(), Problem> {
        self.propose(topic, command, Retry::Always).await.map(drop)
    }
}
