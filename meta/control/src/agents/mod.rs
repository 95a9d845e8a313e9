//! The agent and task stores.
//!
//! All the events of a task lie in one partition of its agent's topic, and the task store is a fold of that log: it holds
//! each task's state and the positions of the events that counted. One entry applies a stretch of the log and moves the
//! store's own position past it, and is refused from any other position. So each event counts once, whoever proposes it
//! and however often.

mod agent;
mod command;
mod state;
mod task;
#[cfg(test)]
mod tests;

pub use agent::{Agent, Card, Ledger, POSITIONS_PER_AGENT, TASKS_PER_AGENT};
pub use command::{Change, Command, NewPush, Notified, Refusal, Step};
pub(crate) use state::apply;
pub use state::{Agents, TASKS_PREFIX, WORKERS, name_of};
pub use task::{
    BYTES_PER_TASK, Mark, POSITIONS_PER_TASK, PUSHES_PER_TASK, Position, Push, RunId, Task, TaskId, TaskState,
};
