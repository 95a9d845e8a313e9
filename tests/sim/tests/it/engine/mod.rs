//! Scenarios of the engine: publishing, membership, retention and failing disks.

mod calls;
mod disks;
mod membership;
mod publishing;
mod retention;
mod versions;
