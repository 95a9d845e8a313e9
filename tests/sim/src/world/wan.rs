//! The network between clusters, on which their links dial.
//!
//! It keeps the promises of a QUIC stream: messages come in order, within a window, until the channel breaks.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, select};
use weirline_broker::Credentials;
use weirline_record::CoreId;
use weirline_runtime::{Queue, Runtime, Signal};
use weirline_services::links::{Channel, Dialer, Endpoint, Receiver, Remote, Sender};

use super::executor::Executor;
use super::network::{QUIC_PORT, endpoint};
use super::{Cluster, Node, Shared};

/// A channel breaks once the other end has been silent for this long.
const SILENCE: Duration = Duration::from_secs(3);

/// What each channel meets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conditions {
    /// One way. A message takes from half of this to all of it.
    pub latency: Duration,
    pub bytes_per_s: u64,
    pub window_bytes: usize,
    /// The chance that a message breaks its channel. Those that are on their way may still arrive.
    pub breaking: f64,
}

impl Default for Conditions {
    fn default() -> Conditions {
        Conditions { latency: Duration::from_millis(20), bytes_per_s: 1 << 30, window_bytes: 8 << 20, breaking: 0.0 }
    }
}

pub struct Wan {
    me: Weak<Wan>,
    executor: Rc<Executor>,
    random: RefCell<fastrand::Rng>,
    /// By their URLs.
    sites: RefCell<BTreeMap<String, Weak<Shared>>>,
    conditions: Cell<Conditions>,
    cut_since: Cell<Option<Duration>>,
    lines: RefCell<Vec<Weak<Line>>>,
    bytes: Cell<u64>,
}

impl Wan {
    pub(super) fn new(executor: &Rc<Executor>, seed: u64) -> Rc<Wan> {
        let (sites, conditions, cut_since, lines, bytes) = Default::default();
        let (executor, random) = (executor.clone(), RefCell::new(fastrand::Rng::with_seed(seed)));
        Rc::new_cyclic(|me| Wan { me: me.clone(), executor, random, sites, conditions, cut_since, lines, bytes })
    }

    /// Has `url` lead to this cluster from now on.
    pub fn name(&self, url: &str, cluster: &Cluster) {
        self.sites.borrow_mut().insert(url.to_owned(), Rc::downgrade(&cluster.0));
    }

    pub fn set_conditions(&self, conditions: Conditions) {
        tracing::info!("between the clusters: {conditions:?}");
        self.conditions.set(conditions);
        // What waits to leave does so at the new rate, if that is sooner.
        for line in self.lines() {
            line.pipes.iter().for_each(|pipe| pipe.hasten(self.executor.now(), conditions));
            line.changed.notify();
        }
    }

    /// Holds every message back. If that lasts, the channels break.
    pub fn cut(&self) {
        let (wan, now) = (self.me.clone(), self.executor.now());
        if self.cut_since.get().is_none() {
            tracing::info!("cutting the clusters off from each other");
            self.cut_since.set(Some(now));
            self.executor.call_after(SILENCE, move || {
                let wan = wan.upgrade().filter(|wan| wan.cut_since.get() == Some(now));
                wan.iter().flat_map(|wan| wan.lines()).for_each(|line| line.end_by(now));
            });
        }
    }

    pub fn heal(&self) {
        if self.cut_since.take().is_some() {
            tracing::info!("joining the clusters again");
            self.lines().iter().for_each(|line| line.changed.notify());
        }
    }

    /// Of all messages so far.
    pub fn bytes(&self) -> u64 {
        self.bytes.get()
    }

    fn lines(&self) -> Vec<Rc<Line>> {
        self.lines.borrow().iter().filter_map(Weak::upgrade).collect()
    }

    fn up_to(&self, longest: Duration) -> Duration {
        longest.mul_f64(self.random.borrow_mut().f64())
    }

    /// The cluster at `url`, after the round trips of a handshake.
    async fn reach(&self, url: &str) -> Result<Cluster, String> {
        self.executor.sleep(self.conditions.get().latency * 4).await;
        if self.cut_since.get().is_some() {
            std::future::pending::<()>().await;
        }
        self.sites.borrow().get(url).and_then(Weak::upgrade).map(Cluster).ok_or_else(|| "no such host".to_owned())
    }

    /// `None` if nothing listens there.
    fn accept(&self, node: &Node, core: CoreId, remote: &Remote) -> Option<Result<Channel<'static>, String>> {
        let cores = node.cores.borrow();
        let core = cores.get(usize::from(core.0)).filter(|core| core.broker.is_ready())?;
        let (token, tenant) = (remote.token.as_deref(), remote.tenant.as_deref());
        let admitted = core.broker.access().admit(Credentials { token, tenant, ..Credentials::default() });
        Some(admitted.map_err(|problem| problem.detail).map(|context| {
            let ([near, far], links) = (self.open(), core.services.links.clone());
            core.runtime.spawn_in(Queue::Data, Box::pin(async move { drop(links.answer(&context, far).await) }));
            near
        }))
    }

    fn open(&self) -> [Channel<'static>; 2] {
        let (wan, (pipes, ends_at, changed)) = (self.me.upgrade().expect("it is in use"), Default::default());
        let line = Rc::new(Line { wan, pipes, ends_at, changed });
        self.lines.borrow_mut().retain(|line| line.strong_count() > 0);
        self.lines.borrow_mut().push(Rc::downgrade(&line));
        let end = |pipe| Box::new(End { line: line.clone(), pipe });
        [0, 1].map(|side| Channel { sender: end(side), receiver: end(1 - side) })
    }
}

impl Dialer for Wan {
    fn discover<'a>(
        &'a self,
        _: &'a Remote,
        server: &'a str,
        _: bool,
    ) -> LocalBoxFuture<'a, Result<Vec<Endpoint>, String>> {
        Box::pin(async move {
            let nodes = self.reach(server).await?.nodes();
            let listed = |node: &Rc<Node>| Endpoint { address: endpoint(node.id(), QUIC_PORT), pin: String::new() };
            let live = Vec::from_iter(nodes.iter().filter(|node| node.is_ready()).map(listed));
            if live.is_empty() { Err("connection refused".to_owned()) } else { Ok(live) }
        })
    }

    fn connect<'a>(
        &'a self,
        remote: &'a Remote,
        to: &'a Endpoint,
        _: bool,
    ) -> LocalBoxFuture<'a, Result<Channel<'static>, String>> {
        Box::pin(async move {
            let cluster = self.reach(&remote.servers[0]).await?;
            let place = cluster.core_at(&to.address);
            let node = cluster.nodes().into_iter().find(|node| node.id() == place.node && !node.is_paused());
            match node.and_then(|node| self.accept(&node, place.core, remote)) {
                Some(accepted) => accepted,
                None => std::future::pending().await,
            }
        })
    }
}

/// One way of a line.
#[derive(Default)]
struct Pipe {
    /// Each with the time at which it arrives.
    messages: RefCell<VecDeque<(Duration, Bytes)>>,
    /// When the last has left.
    busy_until: Cell<Duration>,
    /// Those that the sender does not know to have been read.
    open_bytes: Cell<usize>,
}

impl Pipe {
    fn hasten(&self, mut free_at: Duration, Conditions { latency, bytes_per_s, .. }: Conditions) {
        for (arrival, message) in self.messages.borrow_mut().iter_mut() {
            free_at += Duration::from_secs_f64(message.len() as f64 / bytes_per_s as f64);
            *arrival = (free_at + latency).min(*arrival);
        }
        self.busy_until.update(|busy_until| busy_until.min(free_at));
    }
}

struct Line {
    wan: Rc<Wan>,
    pipes: [Pipe; 2],
    ends_at: Cell<Option<Duration>>,
    changed: Signal,
}

impl Line {
    fn end_by(&self, time: Duration) {
        self.ends_at.update(|ends_at| Some(ends_at.map_or(time, |earlier| earlier.min(time))));
        self.changed.notify();
    }

    async fn until<T>(&self, mut outcome: impl FnMut(Duration) -> Result<T, Option<Duration>>) -> Result<T, String> {
        loop {
            let (now, changed) = (self.wan.executor.now(), self.changed.listen());
            if self.ends_at.get().is_some_and(|ends_at| ends_at <= now) {
                return Err("the connection to the source was lost".to_owned());
            }
            match outcome(now).map_err(|next| next.into_iter().chain(self.ends_at.get()).min()) {
                Ok(outcome) => return Ok(outcome),
                Err(Some(next)) => drop(select(pin!(changed), self.wan.executor.sleep(next - now)).await),
                Err(None) => changed.await,
            }
        }
    }
}

struct End {
    line: Rc<Line>,
    pipe: usize,
}

impl Sender for End {
    fn send(&mut self, parts: Vec<Bytes>) -> LocalBoxFuture<'_, Result<(), String>> {
        let (wan, pipe, message) = (&self.line.wan, &self.line.pipes[self.pipe], Bytes::from(parts.concat()));
        let (Conditions { latency, bytes_per_s, window_bytes, breaking }, now) =
            (wan.conditions.get(), wan.executor.now());
        wan.executor.add_to_trace(message.len() as u64);
        wan.bytes.update(|bytes| bytes + message.len() as u64);
        if wan.random.borrow_mut().f64() < breaking {
            self.line.end_by(now + wan.up_to(latency * 2));
        }
        let length = Duration::from_secs_f64(message.len() as f64 / bytes_per_s as f64);
        pipe.busy_until.update(|busy_until| busy_until.max(now) + length);
        pipe.open_bytes.update(|bytes| bytes + message.len());
        pipe.messages.borrow_mut().push_back((pipe.busy_until.get() + latency / 2 + wan.up_to(latency / 2), message));
        self.line.changed.notify();
        self.line.until(move |_| if pipe.open_bytes.get() <= window_bytes { Ok(()) } else { Err(None) }).boxed_local()
    }
}

impl Receiver for End {
    fn receive(&mut self) -> LocalBoxFuture<'_, Result<Bytes, String>> {
        let (line, at) = (&self.line, self.pipe);
        let take = move |now: Duration| {
            let mut messages = line.pipes[at].messages.borrow_mut();
            let next = messages.front().map(|&(arrival, _)| arrival).filter(|_| line.wan.cut_since.get().is_none());
            let (_, message) = next.filter(|&next| next <= now).and_then(|_| messages.pop_front()).ok_or(next)?;
            let (own, bytes) = (line.clone(), message.len());
            line.wan.executor.call_after(line.wan.conditions.get().latency, move || {
                own.pipes[at].open_bytes.update(|open| open - bytes);
                own.changed.notify();
            });
            Ok(message)
        };
        line.until(take).boxed_local()
    }
}

impl Drop for End {
    /// The other end hears of it soon, or only through the silence.
    fn drop(&mut self) {
        let wan = &self.line.wan;
        if self.line.ends_at.get().is_none() {
            let is_heard = wan.random.borrow_mut().bool();
            self.line.end_by(wan.executor.now() + if is_heard { wan.conditions.get().latency } else { SILENCE });
        }
    }
}
