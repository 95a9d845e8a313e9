//! Scenarios of the engine: publishing, membership and retention.

mod calls;
mod membership;
mod publishing;
mod retention;
mod versions;
