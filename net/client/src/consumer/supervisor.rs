//! Decides which nodes a consumer is attached to, and replaces connections that end.
//!
//! A `load_balance` consumer attaches at every core that leads a partition. A named subscriber, and a consumer with
//! `max_events`, whose credit cannot be divided, attaches at one node and follows its redirects.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use weirline_record::NodeId;
use weirline_wire::{Failure, Reach, Route, Target};

use super::{LinkId, Shared, link};
use crate::{Error, lock};

const TICK: Duration = Duration::from_millis(100);
const IDLE_TICK: Duration = Duration::from_millis(500);
/// How often a consumer that is attached at every leader looks for new ones.
const ROUTE_EVERY: Duration = Duration::from_secs(1);
/// How long a closing consumer waits for the nodes to say that they have handed its deliveries on.
const GOODBYE_LIMIT: Duration = Duration::from_secs(2);
/// The others redirect to a dead node until its leases run out, and following them would cost a handshake's timeout.
const SHUN_FOR: Duration = Duration::from_secs(2);

struct Supervisor {
    shared: Arc<Shared>,
    links: JoinSet<(LinkId, Error)>,
    lookup: JoinSet<Result<Route, Error>>,
    /// When to choose nodes again.
    plan_at: Instant,
    redirect: Option<Target>,
    /// The node that failed last.
    avoid: Option<NodeId>,
    failed_at: Instant,
    attached_at: Instant,
}

/// However the task ends, nobody is left waiting.
impl Drop for Supervisor {
    fn drop(&mut self) {
        self.give_up(Error::Closed);
        self.shared.stopped.resolve(());
    }
}

pub(super) fn spawn(shared: Arc<Shared>) {
    let now = Instant::now();
    let (links, lookup) = (JoinSet::new(), JoinSet::new());
    let mut supervisor = Supervisor {
        shared,
        links,
        lookup,
        plan_at: now,
        redirect: None,
        avoid: None,
        failed_at: now,
        attached_at: now,
    };
    tokio::spawn(async move { supervisor.run().await });
}

impl Supervisor {
    async fn run(&mut self) {
        while let Some(wait) = self.tick(Instant::now()) {
            tokio::select! {
                () = self.shared.supervisor.notified() => {}
                () = tokio::time::sleep(wait) => {}
                Some(Ok((id, error))) = self.links.join_next() => self.link_ended(id, error),
                Some(Ok(found)) = self.lookup.join_next() => match found {
                    Ok(route) => self.plan(&route),
                    Err(error) => self.note(error),
                },
            }
        }
        lock(&self.shared.state).wake_links();
        let _ = tokio::time::timeout(GOODBYE_LIMIT, async { while self.links.join_next().await.is_some() {} }).await;
    }

    /// Applies deadlines and starts what is due. Gives the time until the next call, or `None` when all is done.
    fn tick(&mut self, now: Instant) -> Option<Duration> {
        let mut state = lock(&self.shared.state);
        let options = &state.options;
        let (settle_deadline, reconnect_timeout) = (options.settle_deadline, options.reconnect_timeout);
        state.settlements.expire(now, settle_deadline);
        let settling = !state.settlements.is_empty();
        if state.ended.is_some() && !settling {
            return None;
        } else if settling {
            state.wake_links();
        }
        if state.links.values().any(|link| link.attached) {
            self.attached_at = now;
        }
        drop(state);
        if reconnect_timeout.is_some_and(|limit| now - self.attached_at > limit) && self.shared.ready.get().is_some() {
            self.give_up(Error::Timeout(lock(&self.shared.obstacle).clone()));
            return None;
        }
        let wants_more = self.links.is_empty() || self.shared.fans_out();
        if wants_more && self.lookup.is_empty() && now >= self.plan_at {
            match self.redirect.take() {
                Some(target) => self.attach(target),
                None => {
                    let (shared, avoid) = (self.shared.clone(), self.avoid);
                    let route =
                        async move { Ok(shared.cluster.route(&shared.attach.topic, true, avoid.as_slice()).await?.0) };
                    self.lookup.spawn(route);
                }
            }
        }
        let tick = if settling { TICK } else { IDLE_TICK };
        Some(if wants_more && self.plan_at > now { tick.min(self.plan_at - now) } else { tick })
    }

    fn plan(&mut self, route: &Route) {
        let mut leaders: Vec<Target> = route.leaders.iter().flatten().cloned().collect();
        // So that many consumers spread over the nodes and their cores.
        fastrand::shuffle(&mut leaders);
        if self.shared.fans_out() {
            leaders.iter().for_each(|leader| self.attach(leader.clone()));
            self.plan_at = Instant::now() + ROUTE_EVERY;
        }
        if self.links.is_empty() {
            leaders.extend(self.shared.cluster.targets(&[]));
            leaders.sort_by_key(|target| Some(target.node) == self.avoid);
            leaders.into_iter().take(1).for_each(|target| self.attach(target));
        }
    }

    fn attach(&mut self, target: Target) {
        let port = target.address.rsplit(':').next().filter(|_| self.shared.attach.reach == Reach::EveryCore);
        let id = LinkId { node: target.node, port: port.and_then(|port| port.parse().ok()).unwrap_or(0) };
        let mut state = lock(&self.shared.state);
        if state.links.contains_key(&id) {
            return;
        }
        let (shared, wake) = (self.shared.clone(), state.links.entry(id).or_default().wake.clone());
        self.links.spawn(async move {
            let Err(error) = link::run(&shared, (id, &target), wake).await;
            (id, error)
        });
    }

    fn link_ended(&mut self, id: LinkId, error: Error) {
        let mut state = lock(&self.shared.state);
        state.link_lost(id, Instant::now());
        if state.ended.is_some() && state.settlements.is_empty() {
            return;
        }
        drop(state);
        match &error {
            Error::Server(Failure { redirect: Some(holder), .. }) => {
                let is_shunned = self.avoid == Some(*holder) && self.failed_at.elapsed() < SHUN_FOR;
                self.redirect = self.shared.cluster.target(*holder).filter(|_| !is_shunned);
            }
            _ => (self.avoid, self.failed_at) = (Some(id.node), Instant::now()),
        }
        self.note(error);
    }

    fn note(&mut self, error: Error) {
        tracing::debug!(%error, "a consumer lost a connection or found no route");
        if !error.is_transient() {
            return self.give_up(error);
        }
        *lock(&self.shared.obstacle) = error.to_string();
        self.plan_at = Instant::now() + TICK.mul_f64(0.5 + fastrand::f64());
    }

    fn give_up(&self, error: Error) {
        let mut state = lock(&self.shared.state);
        state.settlements.fail_all(&error);
        state.end(error.clone());
        self.shared.ready.resolve(Err(error));
    }
}
