//! What one core knows of the links that it works for, and how other cores ask it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_broker::service::{Request, tenant_name};
use weirline_broker::{Broker, Budget, Problem, Report};
use weirline_control::State;
use weirline_control::links::{Link, LinkId, Phase, Remote};
use weirline_groups::Copies;
use weirline_record::{Address, CoreId, TopicId};

use super::progress::{Progress, Standing};
use crate::api::LinkState;
use crate::channel::Dialer;

const COUNTERS: [(&str, &str); 3] = [
    ("link_events", "Events that a link has stored here"),
    ("link_bytes", "Their bytes, as they travelled"),
    ("link_lost_events", "Events that the source deleted before they were mirrored"),
];
const GAUGES: [(&str, &str); 5] = [
    ("link_up", "Whether a link is copying"),
    ("link_diverged", "Whether it has stopped, because its source has another history"),
    ("link_problems", "Its topics, and its other parts, that are not mirrored in full"),
    ("link_lag_events", "Events that the source last had and the mirrors lack"),
    ("link_lag_seconds", "How long ago the mirrors last had all that the source had"),
];

/// For events that have arrived and are not yet durable.
const MEMORY_BYTES: usize = 32 << 20;
/// How long another core waits for the one that runs a link.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long a promotion waits for what a source that still answers has yet to send.
const FLUSH_LIMIT: Duration = Duration::from_secs(3);
const SHOWN_CHARACTERS: usize = 500;

/// To the core that runs a link.
#[derive(Clone, Serialize, Deserialize)]
enum Call {
    Look,
    /// Answer once all that the source had at this call is here, or that seems out of reach.
    Flush,
    /// A log of this mirror keeps failing.
    Trouble(TopicId, String),
}

#[derive(Clone, Serialize, Deserialize)]
struct Addressed(LinkId, Call);

impl Request for Addressed {
    const NAME: &'static str = "links.call";
    type Response = Standing;
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub events: u64,
    pub bytes: u64,
    pub lost: u64,
}

pub(crate) struct Site {
    pub broker: Broker,
    pub groups: Copies,
    pub(super) memory: Budget,
    /// Given once the node's adapters run.
    pub(super) dialer: RefCell<Option<Rc<dyn Dialer>>>,
    /// Of the links that this core runs.
    pub(super) running: RefCell<BTreeMap<LinkId, Rc<Progress>>>,
    pub(super) totals: RefCell<BTreeMap<LinkId, Totals>>,
}

/// Text that may come from the source, as it may be shown.
pub(super) fn shown(remote: &Remote, text: &str) -> String {
    let text = remote.token.as_ref().map_or_else(|| text.to_owned(), |token| text.replace(token, "..."));
    text.chars().take(SHOWN_CHARACTERS).map(|it| if it.is_control() { ' ' } else { it }).collect()
}

/// What keeps a link from copying, unless it is only the network.
pub(crate) fn halt_of(state: &State, link: &Link) -> Option<LinkState> {
    match link.phase {
        Phase::Promoted { .. } => Some(LinkState::Promoted),
        Phase::Diverged { .. } => Some(LinkState::Diverged),
        Phase::Following if link.held || state.awaits_cursors() => Some(LinkState::Held),
        Phase::Following => {
            link.config.owner.filter(|&owner| state.tenants.token(owner).is_none()).map(|_| LinkState::Suspended)
        }
    }
}

/// The core that runs a link. It is only advice: a turn says who may change the mirrors.
pub(super) fn home_of(state: &State, link: LinkId) -> Option<Address> {
    let weight =
        |node: u32| xxhash_rust::xxh3::xxh3_64([link.0.to_le_bytes(), u64::from(node).to_le_bytes()].as_flattened());
    let member = state.members.values().filter(|it| it.session.is_some()).max_by_key(|it| weight(it.id.0))?;
    Some(Address { node: member.id, core: CoreId((weight(0) % u64::from(member.profile.cores.max(1))) as u16) })
}

impl Site {
    pub fn new(broker: &Broker, groups: &Copies) -> Rc<Site> {
        let (dialer, running, totals) = Default::default();
        let site = Rc::new(Site {
            broker: broker.clone(),
            groups: groups.clone(),
            memory: Budget::new(MEMORY_BYTES),
            dialer,
            running,
            totals,
        });
        broker
            .control()
            .peers()
            .handle(&site, |site, Addressed(link, call)| async move { site.serve(link, call).await });
        let own = Rc::downgrade(&site);
        broker.metrics().add(move |out| own.upgrade().into_iter().for_each(|site| site.report(out)));
        site
    }

    /// `None` if the core that runs it does not answer.
    pub async fn standing(&self, link: LinkId) -> Option<Standing> {
        self.call(link, Call::Look, PATIENCE).await
    }

    pub async fn flush(&self, link: LinkId) -> Option<Standing> {
        self.call(link, Call::Flush, FLUSH_LIMIT + PATIENCE).await
    }

    pub(super) async fn tell_trouble(&self, link: LinkId, mirror: TopicId, cause: String) {
        self.call(link, Call::Trouble(mirror, cause), PATIENCE).await;
    }

    pub(super) fn count(&self, link: LinkId, add: impl FnOnce(&mut Totals)) {
        add(self.totals.borrow_mut().entry(link).or_default());
    }

    async fn call(&self, link: LinkId, call: Call, limit: Duration) -> Option<Standing> {
        let control = self.broker.control();
        let home = home_of(&control.state(), link)?;
        control.peers().call_within(home, Addressed(link, call), limit).await.ok()
    }

    async fn serve(&self, link: LinkId, call: Call) -> Result<Standing, Problem> {
        let (runtime, progress) = (self.broker.runtime(), self.running.borrow().get(&link).cloned());
        let progress = progress.ok_or_else(|| Problem::unavailable("this core does not run the link"))?;
        match call {
            Call::Look => {}
            Call::Flush => drop(runtime.timeout(FLUSH_LIMIT, progress.flush()).await),
            Call::Trouble(mirror, cause) => {
                progress.note_trouble(mirror, cause, runtime.now());
                return Ok(Standing::default());
            }
        }
        Ok(progress.standing(runtime.now(), runtime.wall_ms()))
    }

    fn report(&self, out: &mut Report) {
        let (control, runtime) = (self.broker.control(), self.broker.runtime());
        let state = control.state();
        COUNTERS.into_iter().for_each(|(name, help)| _ = out.counter(name, help));
        GAUGES.into_iter().for_each(|(name, help)| _ = out.gauge(name, help));
        for link in state.links.all().filter(|link| !matches!(link.phase, Phase::Promoted { .. })) {
            let tenant = tenant_name(&state, link.tenant);
            let labels = [("tenant", tenant.as_str()), ("link", link.name.as_str())];
            let Totals { events, bytes, lost } = self.totals.borrow().get(&link.id).copied().unwrap_or_default();
            for ((name, help), value) in COUNTERS.into_iter().zip([events, bytes, lost]) {
                out.counter(name, help).with(&labels, value);
            }
            if home_of(&state, link.id) != Some(control.address()) {
                continue;
            }
            let standing = self.running.borrow().get(&link.id).map(|it| it.standing(runtime.now(), runtime.wall_ms()));
            let standing = standing.unwrap_or_else(|| Standing::unknown(link, runtime.wall_ms()));
            let now = halt_of(&state, link).unwrap_or(standing.state());
            let values = [
                (now == LinkState::Running).into(),
                (now == LinkState::Diverged).into(),
                standing.topics.iter().flat_map(|it| &it.problem).chain(&standing.problem).count() as u64,
                standing.lag_events().unwrap_or(0),
                standing.lag_ms.unwrap_or(0) / 1000,
            ];
            for ((name, help), value) in GAUGES.into_iter().zip(values) {
                out.gauge(name, help).with(&labels, value);
            }
        }
    }
}
