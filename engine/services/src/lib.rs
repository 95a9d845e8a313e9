//! Starts the services of one core. A node and the simulator both do it here, so they run the same ones.

#![forbid(unsafe_code)]

use weirline_agents::Agents;
use weirline_backup::{Backups, Restores};
use weirline_broker::Broker;
use weirline_groups::Groups;
pub use weirline_links as links;
use weirline_links::Links;
pub use weirline_overview as overview;
use weirline_overview::Overview;
use weirline_requests::Requests;
pub use weirline_schedules as schedules;
use weirline_schedules::Schedules;
pub use weirline_trace::Trace;
use weirline_trace::Tracer;

/// What adapters call.
#[derive(Clone)]
pub struct Services {
    pub agents: Agents,
    pub groups: Groups,
    pub links: Links,
    pub overview: Overview,
    pub requests: Requests,
    pub schedules: Schedules,
    pub tracer: Tracer,
    pub backups: Backups,
    pub restores: Restores,
}

impl Services {
    /// Called once on each core.
    pub fn start(broker: &Broker) -> Services {
        let (agents, groups) = (Agents::start(broker), Groups::start(broker));
        Services {
            agents,
            overview: Overview::new(broker, &groups.lags),
            links: Links::start(broker, &groups.copies),
            groups,
            requests: Requests::new(broker),
            schedules: Schedules::start(broker),
            tracer: Tracer::new(broker),
            backups: Backups::start(broker),
            restores: Restores::new(broker),
        }
    }
}
