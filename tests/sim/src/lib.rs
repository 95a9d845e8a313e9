//! The deterministic simulator: the production engine on simulated disks, wires and clocks. See `docs/simulator.md`.

pub mod archive;
pub mod copier;
pub mod history;
pub mod mirror;
pub mod swarm;
pub mod world;

pub use world::{Cluster, Conditions, Exit, Node, Task, Traffic, Weather, World};
