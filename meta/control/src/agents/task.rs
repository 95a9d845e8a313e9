//! One task, and the rules by which an event changes it.
//!
//! Each message from the client opens a *turn*, and only reports about the latest turn count. A turn may be delivered
//! more than once, and each delivery is a *run*. The first run to end the turn wins; no run can lock another out before
//! that, because the one that did might then die.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_record::{Offset, PartitionId, SubscriptionId};

use super::Change;

/// A task that would go past either of these fails.
pub const POSITIONS_PER_TASK: usize = 10_000;
pub const BYTES_PER_TASK: u64 = 16 << 20;
pub const PUSHES_PER_TASK: usize = 8;

/// The `partitionkey` of a task's events.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct TaskId(pub Arc<str>);

impl From<&str> for TaskId {
    fn from(id: &str) -> TaskId {
        TaskId(id.into())
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The hash of the name that a worker gave to its run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub enum TaskState {
    #[serde(rename = "TASK_STATE_SUBMITTED")]
    Submitted,
    #[serde(rename = "TASK_STATE_WORKING")]
    Working,
    #[serde(rename = "TASK_STATE_INPUT_REQUIRED")]
    InputRequired,
    #[serde(rename = "TASK_STATE_AUTH_REQUIRED")]
    AuthRequired,
    #[serde(rename = "TASK_STATE_COMPLETED")]
    Completed,
    #[serde(rename = "TASK_STATE_FAILED")]
    Failed,
    #[serde(rename = "TASK_STATE_CANCELED")]
    Canceled,
    #[serde(rename = "TASK_STATE_REJECTED")]
    Rejected,
}

impl TaskState {
    pub fn is_terminal(self) -> bool {
        matches!(self, TaskState::Completed | TaskState::Failed | TaskState::Canceled | TaskState::Rejected)
    }

    /// Whether the task waits for its client.
    pub fn is_interrupted(self) -> bool {
        matches!(self, TaskState::InputRequired | TaskState::AuthRequired)
    }

    pub fn ends_turn(self) -> bool {
        self.is_terminal() || self.is_interrupted()
    }
}

/// What an event meant to its task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    FirstMessage,
    NextMessage,
    Status(TaskState),
    Artifact,
    /// The agent answered with a message, and that is all.
    Reply,
    /// A worker's report could not be read.
    Invalid,
    /// The event would have taken the task, or its agent, past a limit.
    Overflow,
}

impl Mark {
    /// The state that it puts a task in, if it changes the status.
    pub fn state(self) -> Option<TaskState> {
        match self {
            Mark::FirstMessage => Some(TaskState::Submitted),
            Mark::NextMessage => Some(TaskState::Working),
            Mark::Status(state) => Some(state),
            Mark::Artifact => None,
            Mark::Reply => Some(TaskState::Completed),
            Mark::Invalid | Mark::Overflow => Some(TaskState::Failed),
        }
    }

    pub fn opens_turn(self) -> bool {
        matches!(self, Mark::FirstMessage | Mark::NextMessage)
    }
}

/// An event that counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub offset: Offset,
    pub mark: Mark,
    /// `None` unless a worker sent it.
    pub run: Option<RunId>,
    pub time_ms: u64,
}

/// Where a task's updates are pushed. Its secrets are in its subscription's sink alone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Push {
    pub url: String,
    pub scheme: Option<String>,
    /// `None` once there is nothing more to send.
    pub subscription: Option<SubscriptionId>,
    /// How many of the task's positions need no notification any more.
    pub notified: usize,
    /// The offset after its last notification.
    pub end: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub partition: PartitionId,
    pub context: Arc<str>,
    /// The event id of the latest message.
    pub turn: Arc<str>,
    pub state: TaskState,
    /// When the status last changed.
    pub changed_ms: u64,
    /// Never empty, in the order of the log, and only ever added to.
    pub positions: Vec<Position>,
    /// The size of those events.
    pub bytes: u64,
    pub pushes: BTreeMap<String, Push>,
    /// Who made it. A task without one is every caller's.
    #[serde(with = "crate::codec::since_2")]
    pub principal: Option<Arc<str>>,
}

impl Task {
    pub fn first_offset(&self) -> Offset {
        self.positions[0].offset
    }

    /// Where the event at `offset` is among the positions, if it counted.
    pub fn index_of(&self, offset: Offset) -> Option<usize> {
        self.positions.binary_search_by_key(&offset, |position| position.offset).ok()
    }

    /// What `change` means to the task as it is now, and whose run it is; `None` if it does not count.
    pub(super) fn judge(&self, change: &Change) -> Option<(Mark, Option<RunId>)> {
        if self.state.is_terminal() {
            return None;
        }
        match change {
            Change::Submit { .. } => None,
            Change::Continue { .. } => Some((Mark::NextMessage, None)),
            Change::Cancel => Some((Mark::Status(TaskState::Canceled), None)),
            Change::Report { turn, .. } | Change::Abandon { turn } if *turn != self.turn => None,
            Change::Abandon { .. } => (!self.state.is_interrupted()).then_some((Mark::Status(TaskState::Failed), None)),
            Change::Report { run, mark, .. } => {
                // The run that asked may go on by itself, as when credentials reach it by another way.
                let asked = self.positions.last().is_some_and(|last| last.run == Some(*run));
                (asked || !self.state.is_interrupted()).then_some((*mark, Some(*run)))
            }
        }
    }

    pub(super) fn has_room_for(&self, bytes: u32) -> bool {
        self.positions.len() < POSITIONS_PER_TASK && self.bytes + u64::from(bytes) <= BYTES_PER_TASK
    }

    pub(super) fn subscriptions(&self) -> impl Iterator<Item = SubscriptionId> {
        self.pushes.values().filter_map(|push| push.subscription)
    }
}
