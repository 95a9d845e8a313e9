//! What the logic of one core runs on: time, tasks and randomness, signals, budgets, and messages to the other cores.

#![forbid(unsafe_code)]

mod budget;
mod cores;
mod runtime;
mod signal;

pub use budget::{BodySize, Budget, Reservation};
pub use cores::{Cores, Job, Siblings};
pub use runtime::{Queue, Runtime};
pub use signal::{Listener, Signal};
