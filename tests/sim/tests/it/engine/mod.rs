//! Scenarios of the engine: publishing, membership, retention and failing disks.

pub mod calls;
mod dedup;
mod descriptors;
mod disks;
mod health;
mod interruptions;
mod journal;
mod membership;
mod publishing;
mod retention;
mod scale;
mod versions;
