//! Starts the services of one core. A node and the simulator both do it here, so they run the same ones.

#![forbid(unsafe_code)]

use weirline_agents::Agents;
use weirline_backup::{Backups, Restores};
use weirline_broker::Engine;
use weirline_requests::Requests;
use weirline_trace::Tracer;

/// What adapters call.
#[derive(Clone)]
pub struct Services {
    pub agents: Agents,
    pub requests: Requests,
    pub tracer: Tracer,
    pub backups: Backups,
    pub restores: Restores,
}

impl Services {
    /// Called once on each core.
    pub fn start(engine: &Engine) -> Services {
        Services {
            agents: Agents::start(engine),
            requests: Requests::new(engine),
            tracer: Tracer::new(engine),
            backups: Backups::new(engine),
            restores: Restores::new(engine),
        }
    }
}
