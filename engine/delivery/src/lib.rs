//! Subscriptions, and the delivery of their events.
//!
//! The [`dispatcher`] decides, the sessions run it against the logs and the cursor groups, and the rest is the public face.

mod api;
mod attendance;
mod backlogs;
mod bounds;
mod checks;
mod consumer;
mod consumers;
pub mod dispatcher;
mod fates;
mod filter_schema;
mod handle;
mod letters;
mod metrics;
mod pages;
mod parts;
mod replays;
mod run;
mod session;
mod settings;
mod settling;
mod sinks;
mod subscriptions;
mod summaries;
mod upkeep;
mod views;
mod webhooks;

use std::rc::Rc;

pub use api::*;
pub use attendance::{ConsumerList, ConsumerView};
pub use backlogs::Backlog;
pub use checks::{check_config, check_topology};
pub use consumer::{Consumer, Pulled};
pub use consumers::{Consumers, PULL_BYTES};
pub use fates::{Fate, Fates};
pub use letters::{DeadLetters, Doomed, LetterRecord, mentions};
pub use replays::{ReplayRequest, ReplayState, ReplayView, Replays};
pub use run::{CursorRef, Deliveries, DeliveryRange, Gap, GapView, Run, Settlement, Source};
pub use session::{Observer, Totals};
pub use settings::Settings;
pub use sinks::{checked_sink, is_private_address, is_private_host, signing_keys, sink_origin};
pub use subscriptions::Subscriptions;
pub use webhooks::{Webhook, Webhooks};
use weirline_access::Access;
pub use weirline_control::delivery::{MANY_TOPICS, is_pattern};
use weirline_core::{Core, Report};
use weirline_cursor_groups::CursorGroups;
pub use weirline_cursors::Mark;
use weirline_partition::Partitions;

use self::parts::Parts;
use self::session::Sessions;

/// One core's share of delivery.
pub struct Delivery {
    pub subscriptions: Subscriptions,
    pub consumers: Consumers,
    pub dead_letters: DeadLetters,
    pub replays: Replays,
    pub webhooks: Webhooks,
    pub fates: Fates,
    sessions: Rc<Sessions>,
}

impl Delivery {
    pub fn new(
        core: &Rc<Core>,
        access: &Rc<Access>,
        partitions: &Rc<Partitions>,
        settings: Settings,
        observer: Rc<dyn Observer>,
    ) -> Delivery {
        let host = &partitions.cursors;
        let (access, partitions, groups) = (access.clone(), partitions.clone(), CursorGroups::new(core));
        let parts = Rc::new(Parts { core: core.clone(), access, partitions, groups, settings });
        let sessions = Sessions::new(&parts, observer);
        session::answer_queries(host);
        session::answer_for_consumers(&sessions);
        letters::answer_queries(host);
        fates::answer_queries(host);
        replays::answer_queries(host);
        host.answer::<summaries::Summarize>();
        host.answer::<backlogs::SummarizeMany>();
        host.answer::<settling::AskNextHolder>();
        Delivery {
            subscriptions: Subscriptions(parts.clone()),
            consumers: Consumers(sessions.clone()),
            dead_letters: DeadLetters { parts: parts.clone(), forewarning: sessions.forewarning.clone() },
            replays: Replays(parts.clone()),
            webhooks: Webhooks(sessions.clone()),
            fates: Fates(parts),
            sessions,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.sessions.parts.settings
    }

    /// Takes this node's leases back, at a new epoch, and starts every core's upkeep. Called on the first core.
    pub async fn start(&self) {
        session::start(&self.sessions).await;
    }

    /// Stops every core's deliveries, and waits a while for those that are open to be settled and written.
    pub async fn drain(&self) {
        self.sessions.siblings.on_all(session::drain).await;
    }

    pub fn totals(&self) -> Totals {
        self.sessions.totals.get()
    }

    /// This core's metrics. It asks the cursor groups, for a second at most.
    pub async fn report(&self, out: &mut Report) {
        metrics::report(&self.sessions, out).await;
    }
}
