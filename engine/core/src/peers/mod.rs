//! Requests between cores, of this node or of another. A request that gets no answer has an unknown outcome.

mod calls;
mod frame;
mod request;

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::{Future, ready};
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Buf;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use rustc_hash::FxHashMap;
use weirline_record::{Address, CoreId, NodeId};
use weirline_replica::{GroupId, GroupManager, Packet, Router};
use weirline_runtime::{Cores, Runtime, Siblings};

use self::calls::Calls;
pub use self::frame::recode_frame;
use self::frame::{Answer, Frame, Head, Kind, Sender};
pub use self::request::{Probe, Probed, Request};
use crate::network::core_endpoint;
use crate::{Counter, FIRST_CORE, Network, Pieces, Presence, Problem, Settings, View};

struct Handler<R: Request>(Box<dyn Fn(R) -> LocalBoxFuture<'static, Answer<R>>>);

/// How one type of request is served.
struct Method {
    open_to_strangers: bool,
    /// The [`Handler`] of that type.
    handler: Rc<dyn Any>,
    serve_peer: fn(&Peers, Caller, Pieces),
}

/// Where an answer goes.
struct Caller {
    endpoint: String,
    node: NodeId,
    call: u64,
}

pub struct Peers {
    address: Address,
    settings: Rc<Settings>,
    runtime: Rc<dyn Runtime>,
    network: Rc<dyn Network>,
    view: Rc<View>,
    presence: Rc<Presence>,
    group_manager: Rc<GroupManager>,
    siblings: Siblings<Peers>,
    methods: RefCell<FxHashMap<&'static str, Method>>,
    calls: Calls,
    /// The peer address that each node last wrote from. A node that has just joined knows no other.
    heard: RefCell<BTreeMap<NodeId, String>>,
    heard_at: RefCell<BTreeMap<NodeId, Duration>>,
    dropped_frames: Counter,
}

impl Peers {
    pub(crate) fn new(
        address: Address,
        settings: &Rc<Settings>,
        runtime: &Rc<dyn Runtime>,
        network: Rc<dyn Network>,
        cores: &Rc<Cores>,
        view: &Rc<View>,
        presence: &Rc<Presence>,
    ) -> Rc<Peers> {
        let peers = Rc::new_cyclic(|peers: &Weak<Peers>| Peers {
            address,
            settings: settings.clone(),
            runtime: runtime.clone(),
            network,
            view: view.clone(),
            presence: presence.clone(),
            group_manager: GroupManager::new(
                runtime.clone(),
                address,
                settings.raft.clone(),
                Rc::new(RaftRouter(peers.clone())),
            ),
            siblings: cores.siblings(peers),
            methods: RefCell::default(),
            calls: Calls::new(runtime.random()),
            heard: RefCell::default(),
            heard_at: RefCell::default(),
            dropped_frames: Counter::default(),
        });
        view.on_change(&peers, |peers, change| {
            // A member that has started again may have another address, and never write to this core from it.
            if change.sessions {
                peers.heard.borrow_mut().retain(|node, _| !peers.view.state().members.contains_key(node));
            }
        });
        peers.handle(&peers, |peers, Probe| async move {
            Ok(Probed { joined: peers.presence.has_joined()?, last_incarnation: peers.view.state().last_incarnation() })
        });
        peers
    }

    pub(crate) fn group_manager(&self) -> &Rc<GroupManager> {
        &self.group_manager
    }

    /// Frames that were malformed or from a stranger.
    pub fn dropped_frames(&self) -> u64 {
        self.dropped_frames.get()
    }

    /// When this core last had a frame from `node`, on the runtime's clock.
    pub fn last_heard(&self, node: NodeId) -> Option<Duration> {
        self.heard_at.borrow().get(&node).copied()
    }

    /// Has `part` serve each `R` that comes to this core.
    pub fn handle<P: 'static, R: Request, F>(&self, part: &Rc<P>, handler: impl Fn(Rc<P>, R) -> F + 'static)
    where
        F: Future<Output = Result<R::Response, Problem>> + 'static,
    {
        let part = Rc::downgrade(part);
        let handler = Rc::new(Handler::<R>(Box::new(move |request| match part.upgrade() {
            Some(part) => handler(part, request).boxed_local(),
            None => ready(Err(Problem::unavailable("the node is stopping"))).boxed_local(),
        })));
        let method = Method { open_to_strangers: R::OPEN_TO_STRANGERS, handler, serve_peer: Peers::serve_peer::<R> };
        assert!(self.methods.borrow_mut().insert(R::NAME, method).is_none(), "two requests are named {}", R::NAME);
    }

    /// Asks the core at `to`, and waits for as long as the request timeout.
    pub async fn call<R: Request>(&self, to: Address, request: R) -> Result<R::Response, Problem> {
        self.call_within(to, request, self.settings.timing.request_timeout()).await
    }

    pub async fn call_within<R: Request>(
        &self,
        to: Address,
        request: R,
        limit: Duration,
    ) -> Result<R::Response, Problem> {
        let answer = if to.node != self.address.node {
            let endpoint = self.endpoint_of(to);
            let endpoint =
                endpoint.ok_or_else(|| Problem::unavailable(format!("node {} has no known address", to.node)))?;
            self.runtime.timeout(limit, self.call_peer(&endpoint, to.node, request)).await
        } else if to.core.0 < self.settings.cores {
            self.runtime.timeout(limit, self.siblings.on(to.core, |peers| peers.serve(request))).await
        } else {
            return Err(Problem::unavailable(format!("node {} has no core {}", to.node, to.core)));
        };
        answer.unwrap_or_else(|| {
            Err(Problem::unavailable(format!("node {} did not answer in time", to.node)).with_unknown_outcome())
        })
    }

    async fn call_peer<R: Request>(&self, endpoint: &str, node: NodeId, request: R) -> Answer<R> {
        let mut call = self.calls.open();
        self.send(endpoint, self.head(node, Kind::Request { call: call.number, name: R::NAME }).with_request(request));
        frame::decode_answer::<R>(call.answer().await).unwrap_or_else(|cause| {
            self.drop_frame(&cause);
            Err(Problem::unavailable(format!("node {node} gave an answer that cannot be read")).with_unknown_outcome())
        })
    }

    fn serve<R: Request>(&self, request: R) -> LocalBoxFuture<'static, Answer<R>> {
        let handler = self.methods.borrow().get(R::NAME).map(|method| method.handler.clone());
        match handler.as_ref().and_then(|handler| handler.downcast_ref::<Handler<R>>()) {
            Some(handler) => handler.0(request),
            None => ready(Err(self.unknown(R::NAME))).boxed_local(),
        }
    }

    fn serve_peer<R: Request>(&self, caller: Caller, message: Pieces) {
        let request = match frame::decode_request::<R>(message) {
            Ok(request) => request,
            Err(cause) => return self.drop_frame(&cause),
        };
        let peers = self.siblings.own();
        let serve = async move {
            let answer = peers.serve(request).await;
            peers.send(
                &caller.endpoint,
                peers.head(caller.node, Kind::Answer { call: caller.call }).with_answer::<R>(answer),
            );
        };
        self.runtime.spawn_in(R::QUEUE, Box::pin(serve));
    }

    fn unknown(&self, name: &str) -> Problem {
        Problem::unavailable(format!(
            "node {} does not know the request {name:?}: it may run another release",
            self.address.node
        ))
    }

    fn peer_of(&self, node: NodeId) -> Option<String> {
        let heard = self.heard.borrow().get(&node).cloned();
        heard
            .or_else(|| Some(self.view.state().members.get(&node)?.profile.peer.clone()))
            .or_else(|| self.settings.seeds.as_ref()?.get(&node).cloned())
    }

    fn endpoint_of(&self, to: Address) -> Option<String> {
        core_endpoint(&self.peer_of(to.node)?, to.core)
    }

    /// Writes to each seed whose address in the settings is not the recorded one, so that the two hear each other. A
    /// new address is recorded only with a majority, which nodes that have all moved could otherwise never find.
    pub fn greet_moved_seeds(&self) {
        for (&node, peer) in self.settings.seeds.iter().flatten().filter(|(node, _)| **node != self.address.node) {
            if self.peer_of(node).is_some_and(|known| known != *peer) {
                let kind = Kind::Request { call: self.calls.open().number, name: Probe::NAME };
                self.send(peer, self.head(node, kind).with_request(Probe));
            }
        }
    }

    fn head<'a>(&'a self, to: NodeId, kind: Kind<'a>) -> Head<'a> {
        let from = Sender { cluster: self.presence.cluster_id(), address: self.address, peer: &self.settings.peer };
        Head { from, to, kind }
    }

    fn send(&self, endpoint: &str, (lane, parts): Frame) {
        self.network.send_remote(endpoint, lane, parts);
    }

    /// Takes a frame that another node sent to this core.
    pub fn receive(&self, frame: impl Into<Pieces>) {
        let mut rest: Pieces = frame.into();
        let first = rest.first().clone();
        let (Head { from, to, kind }, head_bytes) = match Head::decode(&first) {
            Ok(decoded) => decoded,
            Err(cause) => return self.drop_frame(&cause),
        };
        rest.advance(head_bytes);
        if to != self.address.node {
            return self.drop_frame(&format!("it is for node {to}"));
        }
        if from.cluster.is_some() && from.cluster == self.presence.cluster_id() {
            self.heard_at.borrow_mut().insert(from.address.node, self.runtime.now());
            let mut heard = self.heard.borrow_mut();
            if heard.get(&from.address.node).is_none_or(|peer| peer != from.peer) {
                heard.insert(from.address.node, from.peer.to_owned());
            }
        } else if !self.is_open_to_strangers(&kind) {
            // A node that is still reading its identity, or joining, cannot tell friends from strangers yet.
            if self.presence.cluster_id().is_none() {
                return;
            }
            return self.drop_frame(&format!("its sender, {:?}, is not of this cluster", from.peer));
        }
        match kind {
            Kind::Raft => match Packet::decode(rest) {
                Ok(packet) => self.group_manager.receive(from.address, packet),
                Err(error) => self.drop_frame(&error.to_string()),
            },
            Kind::Request { call, .. } if !self.calls.is_new(call) => {}
            Kind::Request { call, name } => {
                let Some(endpoint) = core_endpoint(from.peer, from.address.core) else {
                    return self.drop_frame("it has no return address");
                };
                let (node, serve_peer) = (from.address.node, self.methods.borrow().get(name).map(|it| it.serve_peer));
                match serve_peer {
                    Some(serve_peer) => serve_peer(self, Caller { endpoint, node, call }, rest),
                    None => {
                        self.send(&endpoint, self.head(node, Kind::Answer { call }).with_refusal(self.unknown(name)))
                    }
                }
            }
            Kind::Answer { call } => self.calls.answer(call, rest),
        }
    }

    fn is_open_to_strangers(&self, kind: &Kind) -> bool {
        match kind {
            Kind::Raft => false,
            Kind::Request { name, .. } => self.methods.borrow().get(name).is_some_and(|it| it.open_to_strangers),
            // It needs a call's random number to have any effect.
            Kind::Answer { .. } => true,
        }
    }

    fn drop_frame(&self, cause: &str) {
        // Logged at each power of two, so that a stranger cannot fill the log.
        if self.dropped_frames.add(1).is_power_of_two() {
            tracing::info!("dropped a peer frame: {cause}");
        }
    }
}

/// Carries Raft's packets as frames.
struct RaftRouter(Weak<Peers>);

impl Router for RaftRouter {
    fn core_of(&self, group: GroupId, node: NodeId) -> Option<CoreId> {
        if group == GroupId::METADATA {
            return Some(FIRST_CORE);
        }
        Some(self.0.upgrade()?.view.state().address_of(group, node)?.core)
    }

    fn send(&self, to: Address, packet: Packet) {
        if let Some(peers) = self.0.upgrade().filter(|peers| to.node != peers.address.node)
            && let Some(endpoint) = peers.endpoint_of(to)
        {
            peers.send(&endpoint, peers.head(to.node, Kind::Raft).with_packet(packet));
        }
    }
}
