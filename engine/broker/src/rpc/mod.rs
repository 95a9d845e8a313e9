//! Requests between cores, of this node or of another. A request that gets no answer has an unknown outcome.

mod frame;
mod leaders;
mod message;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use rustc_hash::FxHashSet;
use weirline_record::{Address, CoreId, NodeId};
use weirline_replica::{GroupId, Packet, Router};

use self::frame::{Body, Frame, Sender};
pub(crate) use self::leaders::{Leaders, Retry};
pub(crate) use self::message::{Request, Response};
use crate::network::core_endpoint;
use crate::shard::{FIRST_CORE, Shard};
use crate::{Code, Problem};

const REMEMBERED_CALLS: usize = 4_096;

type Answer = Result<Response, Problem>;

pub(crate) struct Rpc {
    /// Starts at random, so that an answer meant for an earlier boot matches no call.
    last_call: Cell<u64>,
    calls: RefCell<BTreeMap<u64, oneshot::Sender<Answer>>>,
    /// The peer address that each node last wrote from. A node that has just joined knows no other.
    heard: RefCell<BTreeMap<NodeId, String>>,
    /// The latest calls from other nodes, as a set and in order. Were a repeated frame served, its caller could be told
    /// of a refusal while the copy takes effect.
    served: RefCell<(FxHashSet<u64>, VecDeque<u64>)>,
}

impl Rpc {
    pub(crate) fn new(random: u64) -> Rpc {
        Rpc {
            last_call: Cell::new(random),
            calls: RefCell::default(),
            heard: RefCell::default(),
            served: RefCell::default(),
        }
    }

    fn is_new(&self, call: u64) -> bool {
        let (known, order) = &mut *self.served.borrow_mut();
        if !known.insert(call) {
            return false;
        }
        if order.len() == REMEMBERED_CALLS
            && let Some(oldest) = order.pop_front()
        {
            known.remove(&oldest);
        }
        order.push_back(call);
        true
    }

    fn new_call(&self) -> u64 {
        self.last_call.update(|call| call.wrapping_add(1));
        self.last_call.get()
    }
}

/// Forgets a call when its caller stops waiting.
struct OpenCall<'a>(&'a Rpc, u64);

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        self.0.calls.borrow_mut().remove(&self.1);
    }
}

impl Shard {
    /// Asks the core at `to`, and waits for as long as the request timeout.
    pub(crate) async fn call(self: &Rc<Self>, to: Address, request: Request) -> Answer {
        self.call_within(to, request, self.settings.timing.request_timeout()).await
    }

    pub(crate) async fn call_within(self: &Rc<Self>, to: Address, request: Request, limit: Duration) -> Answer {
        let answer = if to.node != self.address.node {
            let peer = self.peer_of(to.node).and_then(|peer| core_endpoint(&peer, to.core));
            let peer = peer.ok_or_else(|| Problem::unavailable(format!("node {} has no known address", to.node)))?;
            self.runtime.timeout(limit, self.call_peer(&peer, to.node, request)).await
        } else if to.core.0 < self.settings.cores {
            self.runtime.timeout(limit, self.on_core(to.core, |shard| shard.serve_boxed(request))).await
        } else {
            return Err(Problem::unavailable(format!("node {} has no core {}", to.node, to.core)));
        };
        answer.unwrap_or_else(|| {
            Err(Problem::unavailable(format!("node {} did not answer in time", to.node)).with_unknown_outcome())
        })
    }

    async fn call_peer(&self, peer: &str, node: NodeId, request: Request) -> Answer {
        let open = OpenCall(&self.rpc, self.rpc.new_call());
        let (sender, receiver) = oneshot::channel();
        self.rpc.calls.borrow_mut().insert(open.1, sender);
        self.send_frame(peer, node, Body::Request(open.1, request));
        receiver.await.expect("a call's sender is kept until it is answered")
    }

    /// Serving a request may make calls, so the future's type would otherwise contain itself.
    fn serve_boxed(self: Rc<Self>, request: Request) -> LocalBoxFuture<'static, Answer> {
        async move { self.serve(request).await }.boxed_local()
    }

    fn peer_of(&self, node: NodeId) -> Option<String> {
        let heard = self.rpc.heard.borrow().get(&node).cloned();
        heard
            .or_else(|| Some(self.state().members.get(&node)?.profile.peer.clone()))
            .or_else(|| self.settings.cluster.as_ref()?.seeds.get(&node).cloned())
    }

    /// Writes to each seed whose address in the settings is not the recorded one, so that the two hear each other. A
    /// new address is recorded only with a majority, which nodes that have all moved could otherwise never find.
    pub(crate) fn greet_moved_seeds(&self) {
        let seeds = self.settings.cluster.iter().flat_map(|cluster| &cluster.seeds);
        for (&node, peer) in seeds.filter(|(node, _)| **node != self.address.node) {
            if self.peer_of(node).is_some_and(|known| known != *peer) {
                self.send_frame(peer, node, Body::Request(self.rpc.new_call(), Request::Probe));
            }
        }
    }

    /// A member that has started again may have another address, and never write to this core from it.
    pub(crate) fn prefer_recorded_addresses(&self) {
        self.rpc.heard.borrow_mut().retain(|node, _| !self.state().members.contains_key(node));
    }

    fn send_frame(&self, peer: &str, to: NodeId, body: Body) {
        let from =
            Sender { cluster: self.presence.cluster_id(), address: self.address, peer: &self.settings.advertised.peer };
        let (lane, parts) = Frame { from, to, body }.encode();
        self.network.send_remote(peer, lane, parts);
    }

    pub(crate) fn receive_frame(self: &Rc<Self>, bytes: Bytes) {
        let Frame { from, to, body } = match Frame::decode(&bytes) {
            Ok(frame) => frame,
            Err(cause) => return self.drop_frame(&cause),
        };
        if to != self.address.node {
            return self.drop_frame(&format!("it is for node {to}"));
        }
        if from.cluster.is_some() && from.cluster == self.presence.cluster_id() {
            let mut heard = self.rpc.heard.borrow_mut();
            if heard.get(&from.address.node).is_none_or(|peer| peer != from.peer) {
                heard.insert(from.address.node, from.peer.to_owned());
            }
        } else if !body.is_open_to_strangers() {
            // A node that is still reading its identity, or joining, cannot tell friends from strangers yet.
            if self.presence.cluster_id().is_none() {
                return;
            }
            return self.drop_frame(&format!("its sender, {:?}, is not of this cluster", from.peer));
        }
        match body {
            Body::Raft(packet) => self.hub.receive(from.address, packet),
            Body::Request(call, _) if !self.rpc.is_new(call) => {}
            Body::Request(call, request) => {
                let Some(peer) = core_endpoint(from.peer, from.address.core) else {
                    return self.drop_frame("it has no return address");
                };
                let (shard, node) = (self.clone(), from.address.node);
                self.runtime.spawn(async move {
                    let answer = shard.serve(request).await;
                    shard.send_frame(&peer, node, Body::Answer(call, answer));
                });
            }
            Body::Answer(call, answer) => {
                let sender = self.rpc.calls.borrow_mut().remove(&call);
                sender.into_iter().zip([answer]).for_each(|(sender, answer)| drop(sender.send(answer)));
            }
        }
    }

    fn drop_frame(&self, cause: &str) {
        // Logged at each power of two, so that a stranger cannot fill the log.
        if self.counters.dropped_frames.add(1).is_power_of_two() {
            tracing::info!("dropped a peer frame: {cause}");
        }
    }
}

/// An answer of another kind than the request calls for: only a faulty peer gives one.
pub(crate) fn unexpected<T>() -> Result<T, Problem> {
    Err(Problem::new(Code::Unavailable, "a peer gave an answer of the wrong kind").with_unknown_outcome())
}

/// Carries Raft's packets as frames.
pub(crate) struct RaftRouter(pub(crate) Weak<Shard>);

impl Router for RaftRouter {
    fn core_of(&self, group: GroupId, node: NodeId) -> Option<CoreId> {
        if group == GroupId::METADATA {
            return Some(FIRST_CORE);
        }
        Some(self.0.upgrade()?.state().address_of(group, node)?.core)
    }

    fn send(&self, to: Address, packet: Packet) {
        if let Some(shard) = self.0.upgrade().filter(|shard| to.node != shard.address.node)
            && let Some(peer) = shard.peer_of(to.node).and_then(|peer| core_endpoint(&peer, to.core))
        {
            shard.send_frame(&peer, to.node, Body::Raft(packet));
        }
    }
}
