//! Agents and their tasks, on the engine's own topics, subscriptions and webhooks.
//!
//! A task is the events of one `partitionkey` in its agent's topic. Clients and workers only publish; the `follower`
//! folds the log into the task store; and a reader joins the store's positions with the events that they point to.

#![forbid(unsafe_code)]

mod access;
mod card;
mod chores;
mod content;
mod events;
mod follower;
mod manage;
mod messages;
mod metrics;
mod model;
pub mod protojson;
mod pushes;
mod queries;
mod store;
mod watch;

use std::rc::Rc;

use weirline_broker::Broker;
pub use weirline_control::agents::{TaskId, TaskState};

pub use self::access::grant_name;
pub use self::card::{Card, completed_card};
pub use self::content::Detail;
pub use self::manage::{AgentView, Registry, agent_topics};
pub use self::messages::Messages;
pub use self::model::*;
pub use self::pushes::{Authentication, PushConfig, Pushes};
pub use self::queries::{TaskPage, TaskQuery, TaskRecord, Tasks};
use self::store::Store;
pub use self::store::TaskError;
pub use self::watch::TaskWatch;

/// One core's way to every agent.
#[derive(Clone)]
pub struct Agents {
    pub registry: Registry,
    pub messages: Messages,
    pub tasks: Tasks,
    pub pushes: Pushes,
}

impl Agents {
    /// Called once on each core. Its followers begin when the engine is ready.
    pub fn start(broker: &Broker) -> Agents {
        let store = Store::new(broker);
        follower::start(&store);
        broker.dead_letters().forewarn(chores::forewarning);
        // Weakly, since the store holds the engine.
        let reported = Rc::downgrade(&store);
        broker.metrics().add(move |out| reported.upgrade().iter().for_each(|store| metrics::report(store, out)));
        Agents {
            registry: Registry(store.clone()),
            messages: Messages(store.clone()),
            tasks: Tasks(store.clone()),
            pushes: Pushes(store),
        }
    }
}
