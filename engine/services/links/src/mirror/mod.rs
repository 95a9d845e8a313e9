//! The side that receives. This file starts and stops one core's share of it.
//!
//! One core runs a link's `rounds`, which bring the `settings`, `cursors` and `commits` of its topics. Each log is copied apart
//! from that, by a `tail` on the core that leads it here.

mod commits;
mod connection;
mod cursors;
mod pool;
mod progress;
mod rounds;
mod settings;
mod site;
mod tail;
mod task;
mod topic;
mod turn;

use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::select;
use weirline_broker::service::GroupId;
use weirline_control::links::{Link, LinkConfig, LinkId, Phase};
use weirline_control::{Grant, State};

use self::pool::Pool;
use self::progress::Progress;
pub(crate) use self::progress::Standing;
pub(crate) use self::rounds::release;
use self::site::home_of;
pub(crate) use self::site::{Site, halt_of};
use self::tail::Tail;
use self::task::Task;
use crate::channel::Dialer;

/// Changes that come closer together than this are taken up together.
const SETTLE: Duration = Duration::from_millis(10);

/// What one core does for one link. It all starts anew if the link is given again.
struct Share {
    config: LinkConfig,
    is_following: bool,
    pool: Rc<Pool>,
    rounds: Option<Task>,
    tails: BTreeMap<GroupId, (Tail, Task)>,
}

pub(crate) async fn supervise(site: &Rc<Site>, dialer: Rc<dyn Dialer>, stop: impl Future) {
    let (broker, mut shares) = (&site.broker, BTreeMap::new());
    site.dialer.replace(Some(dialer.clone()));
    let work = async {
        broker.ready().await;
        let stamp = |state: &State| {
            (state.links.revision(), state.tenants.revision(), state.live_nodes(), state.awaits_cursors())
        };
        loop {
            if broker.control().state().links.all().next().is_none() {
                arrange(site, &dialer, &mut shares);
                broker.control().until(|state| state.links.all().next().is_some()).await;
            }
            let (leaders, seen) = (broker.logs().watch_leaders(), stamp(&broker.control().state()));
            arrange(site, &dialer, &mut shares);
            let has_moved = async {
                while !leaders.take().iter().any(|log| broker.control().state().links.is_mirror(log.topic)) {
                    leaders.wait().await;
                }
            };
            select(pin!(has_moved), pin!(broker.control().until(|state| stamp(state) != seen))).await;
            broker.runtime().sleep(SETTLE).await;
        }
    };
    select(pin!(stop), pin!(work)).await;
}

fn arrange(site: &Rc<Site>, dialer: &Rc<dyn Dialer>, shares: &mut BTreeMap<LinkId, Share>) {
    let (broker, control) = (&site.broker, site.broker.control());
    let state = control.state();
    // A promoted link has yet to tell its source.
    let task_of = |link: &Link| match link.phase {
        Phase::Promoted { released } => (!released && !link.held).then_some(false),
        _ => halt_of(&state, link).is_none().then_some(true),
    };
    shares.retain(|&id, share| {
        state.links.get(id).is_some_and(|link| link.config == share.config && task_of(link) == Some(share.is_following))
    });
    site.totals.borrow_mut().retain(|&id, _| state.links.get(id).is_some());
    for (link, is_following) in state.links.all().filter_map(|link| Some((link, task_of(link)?))) {
        let pool = || Rc::new(Pool::new(broker, dialer, &site.memory, link));
        let new =
            || Share { config: link.config.clone(), is_following, pool: pool(), rounds: None, tails: BTreeMap::new() };
        let share = shares.entry(link.id).or_insert_with(new);
        if home_of(&state, link.id) != Some(control.address()) {
            share.rounds = None;
        } else if share.rounds.is_none() {
            // With connections of its own, so that no answer waits behind events.
            let progress = Rc::new(Progress::new(link));
            site.running.borrow_mut().insert(link.id, progress.clone());
            share.rounds =
                Some(Task::spawn(broker.runtime(), rounds::run(site.clone(), link.clone(), pool(), progress)));
        }
        let mut wanted = tails_of(site, &state, link);
        share.tails.retain(|log, (tail, _)| wanted.get(log) == Some(&*tail));
        wanted.retain(|log, _| !share.tails.contains_key(log));
        for (log, tail) in wanted {
            let task = Task::spawn(broker.runtime(), tail.clone().run(site.clone(), share.pool.clone()));
            share.tails.insert(log, (tail, task));
        }
    }
    site.running.borrow_mut().retain(|id, _| shares.get(id).is_some_and(|share| share.rounds.is_some()));
}

/// The logs of a link that this core leads.
fn tails_of(site: &Site, state: &State, link: &Link) -> BTreeMap<GroupId, Tail> {
    let (pattern, mut tails) = (Grant::on(&link.config.topics, Vec::new()), BTreeMap::new());
    for (id, mirror) in state.links.mirrors_of(link) {
        let is_named = state.topics.get(mirror.topic).is_none_or(|topic| pattern.names(&topic.name));
        let Some(topic) = state.topics.get(id).filter(|_| is_named) else { continue };
        let tail = |log| Tail {
            link: link.id,
            tenant: link.tenant,
            topic: mirror.topic,
            log,
            history: mirror.history,
            source: mirror.source,
            growths: topic.growths.len() as u32,
            checks_tenant: !link.config.by_operator,
        };
        tails.extend(topic.groups().filter(|&log| site.broker.logs().is_led_here(log)).map(|log| (log, tail(log))));
    }
    tails
}
