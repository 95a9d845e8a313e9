//! The changes that the agent and task stores take. An agent is named by the topic of its tasks.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_record::{Epoch, Offset, PartitionId, SubscriptionId, TopicId};

use super::{Card, Mark, RunId, TaskId};
use crate::delivery::{self, ConfigChange, CursorId};

/// What an event asks of its task. A `turn` is the event id of a message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Submit {
        context: Arc<str>,
        turn: Arc<str>,
        #[serde(with = "crate::codec::since_2")]
        principal: Option<Arc<str>>,
    },
    Continue {
        turn: Arc<str>,
    },
    /// From a worker.
    Report {
        turn: Arc<str>,
        run: RunId,
        mark: Mark,
    },
    /// The turn's message became a dead letter.
    Abandon {
        turn: Arc<str>,
    },
    Cancel,
}

/// One event of the log, without its content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub offset: Offset,
    pub bytes: u32,
    pub task: TaskId,
    pub change: Change,
}

/// A push configuration, with the webhook subscription to make for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewPush {
    pub task: TaskId,
    pub id: String,
    pub url: String,
    pub scheme: Option<String>,
    /// The first event to tell of. `None` means the next one.
    pub from: Option<Offset>,
    pub topic: TopicId,
    pub subscription: String,
    pub config: ConfigChange,
    pub start: Vec<Offset>,
}

/// The first `positions` of a task have their notifications for this subscription, all below `end`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notified {
    pub task: TaskId,
    pub subscription: SubscriptionId,
    pub positions: usize,
    pub end: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Makes an agent or changes its card. `None` removes a field, and `defaults` then fill what is missing.
    PutAgent {
        changes: BTreeMap<String, Option<String>>,
        defaults: Card,
    },
    /// Applies the events from `from` up to `to`, if the store stands at `from`.
    Follow {
        partition: PartitionId,
        from: Offset,
        to: Offset,
        time_ms: u64,
        steps: Vec<Step>,
    },
    /// The log now says that these dead letters were given up.
    Abandoned(PartitionId, Vec<Offset>),
    /// Removes the tasks whose status is older than this, and those that have lost events to retention.
    Expire {
        before_ms: u64,
    },
    PutPush(Box<NewPush>),
    DeletePush(TaskId, String),
    Notified(Vec<Notified>),
    /// Deletes subscriptions that have nothing more to send, and keeps their configurations.
    ClosePushes(Vec<(TaskId, SubscriptionId)>),
    /// These events of the workers' cursor have used up their attempts, for these reasons. It comes before their dead
    /// letters, so that a purge cannot hide one from its task, and counts only in the cursor's epoch.
    DeadLettered {
        cursor: CursorId,
        epoch: Epoch,
        reasons: Vec<(Offset, Arc<str>)>,
    },
}

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("there is no such agent")]
    NoSuchAgent,
    #[error("there is no such task")]
    NoSuchTask,
    #[error("a task can have at most {} push configurations", super::PUSHES_PER_TASK)]
    TooManyPushes,
    #[error("{0}")]
    Subscription(delivery::Refusal),
}
