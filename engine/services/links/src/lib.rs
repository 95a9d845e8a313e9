//! Links between clusters. A link belongs to the cluster that receives, and asks the source for all that it copies.
//!
//! `admin` makes and promotes links, `mirror` runs them, and `source` answers those of other clusters. They speak
//! `protocol` over a `channel`, which a node gives QUIC and the simulator a model.

#![forbid(unsafe_code)]

mod admin;
mod api;
mod channel;
mod mirror;
mod protocol;
mod source;

use std::rc::Rc;

use weirline_broker::{Broker, Context, Problem};
pub use weirline_control::links::Remote;
use weirline_groups::Copies;

pub use self::admin::{Admin, checked_servers};
pub use self::api::{LinkRequest, LinkState, LinkView, MirrorView};
pub use self::channel::{ANSWER_BYTES, Channel, Dialer, Endpoint, REQUEST_BYTES, Receiver, Sender};
pub use self::protocol::read_any;

/// One core's.
#[derive(Clone)]
pub struct Links {
    pub admin: Admin,
    site: Rc<mirror::Site>,
}

impl Links {
    /// Called once on each core.
    pub fn start(broker: &Broker, groups: &Copies) -> Links {
        source::answer_queries(broker);
        let site = mirror::Site::new(broker, groups);
        Links { admin: Admin::new(&site), site }
    }

    /// Does this core's share of the copying until `stop` ends.
    pub async fn follow(self, dialer: Rc<dyn Dialer>, stop: impl Future) {
        mirror::supervise(&self.site, dialer, stop).await;
    }

    /// Answers another cluster's link, until the channel ends or the caller's credential does.
    pub async fn answer(&self, context: &Context, channel: Channel<'_>) -> Result<(), Problem> {
        let broker = &self.site.broker;
        broker.access().unless_withdrawn(context, source::serve(broker, &self.site.groups, context, channel)).await
    }
}
