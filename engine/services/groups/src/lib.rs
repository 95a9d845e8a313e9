//! Consumer groups and share groups, with Kafka's rules and none of its wire format.
//!
//! A group lives in one cursor group, whose leader is its coordinator. `classic` and `assigned` are the two kinds of
//! protocol, with no I/O, over a `roster` that notes what they change. `loaded` writes that to the cursor group, and no
//! answer goes out before the state that it came from is durable. So a new coordinator goes on where the last one stopped.

#![forbid(unsafe_code)]

mod api;
mod assigned;
mod assignors;
mod checks;
mod classic;
mod coordinator;
mod copies;
mod describe;
mod directory;
mod error;
mod grants;
mod group;
mod lag;
mod limits;
mod loaded;
mod members;
mod offsets;
mod patterns;
mod roster;
mod shares;
mod upkeep;

use std::rc::Rc;

use weirline_broker::Broker;
pub use weirline_broker::service::cursors::{Assignment, Committed, Header, Kind, Member, Membership, Phase};
pub use weirline_control::{ShareDefaults, ShareSetting};

pub use self::api::*;
use self::coordinator::Coordinator;
pub use self::copies::{Copies, GroupCommits};
pub use self::directory::{Description, Directory, Listed};
pub use self::error::GroupError;
pub use self::lag::{CommitView, GroupView, Lags};
pub use self::members::Members;
pub use self::offsets::Offsets;
pub use self::shares::Shares;

/// One core's way to every group of the caller's tenant.
#[derive(Clone)]
pub struct Groups {
    pub members: Members,
    pub offsets: Offsets,
    pub directory: Directory,
    pub shares: Shares,
    pub lags: Lags,
    pub copies: Copies,
}

impl Groups {
    /// Called once on each core.
    pub fn start(broker: &Broker) -> Groups {
        let coordinator = Rc::new(Coordinator::new(broker));
        let host = broker.cursor_host();
        host.answer::<offsets::ReadCommits>();
        host.answer::<describe::Describe>();
        host.answer::<lag::Survey>();
        lag::add_metrics(&coordinator);
        broker.runtime().spawn(upkeep::run(coordinator.clone()));
        Groups {
            members: Members(coordinator.clone()),
            offsets: Offsets(coordinator.clone()),
            directory: Directory(coordinator.clone()),
            shares: Shares(coordinator.clone()),
            copies: Copies::start(&coordinator),
            lags: Lags(coordinator),
        }
    }
}
