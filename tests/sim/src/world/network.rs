//! The wires between nodes and between cores.
//!
//! Jobs between cores are delayed, but never lost or reordered. Frames between nodes wait for their [`Link`], and
//! then suffer the [`Weather`] and the cuts. A frame reaches whichever process has its address when it arrives.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_channel::mpsc::UnboundedSender;
use weirline_broker::{Job, Lane, Network};
use weirline_core::Pieces;
use weirline_record::{Address, CoreId, NodeId};

use super::executor::{Domain, Executor};
use super::link::Link;

pub(super) const PEER_PORT: u16 = 7900;
pub(super) const QUIC_PORT: u16 = 7700;
/// The most frames that the transport holds for one cut connection. More wait in the outboxes.
const HELD_FRAMES: usize = 256;

/// What happens to the frames between nodes. Each chance is for one frame, from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Weather {
    /// A frame takes from half of this to all of it.
    pub latency: Duration,
    pub loss: f64,
    pub duplication: f64,
    /// The chance of a delay that also holds up the frames behind it in its lane.
    pub delay: f64,
    /// The chance of a delay during which the frames behind it overtake it.
    pub reordering: f64,
    pub longest_delay: Duration,
    /// Frames on a cut link arrive when it heals, as they do from a transport that retransmits.
    pub cuts_hold_frames: bool,
}

impl Default for Weather {
    fn default() -> Weather {
        Weather {
            latency: Duration::from_micros(200),
            loss: 0.0,
            duplication: 0.0,
            delay: 0.0,
            reordering: 0.0,
            longest_delay: Duration::from_millis(500),
            cuts_hold_frames: false,
        }
    }
}

/// What has reached one core: frames from other nodes, and jobs from the cores of its own, which have no bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

pub(super) enum Mail {
    Job(Job),
    Frame(Pieces),
}

pub(super) type Channel = (Address, Address, Lane);
type Pair = (NodeId, NodeId);

pub(super) struct Wires {
    pub(super) executor: Rc<Executor>,
    random: RefCell<fastrand::Rng>,
    pub(super) weather: Cell<Weather>,
    pub(super) inboxes: RefCell<BTreeMap<Address, UnboundedSender<Mail>>>,
    /// Of each connection, in bytes a second. `None` for no limit.
    pub(super) bandwidth: Cell<Option<u64>>,
    pub(super) queue_bytes: usize,
    /// The links that wait for a cut to heal.
    pub(super) blocked: RefCell<Vec<Rc<Link>>>,
    cuts: RefCell<BTreeSet<Pair>>,
    held: RefCell<BTreeMap<Channel, Vec<Pieces>>>,
    /// When each channel's latest mail arrives.
    arrivals: RefCell<BTreeMap<Channel, Duration>>,
    pub(super) traffic: RefCell<BTreeMap<Address, Traffic>>,
    pub(super) frames: Cell<u64>,
    pub(super) overflows: Cell<u64>,
}

/// The `host:port` of a node's core 0.
pub(super) fn endpoint(node: NodeId, port: u16) -> String {
    format!("node{node}:{port}")
}

pub(super) fn parse_endpoint(endpoint: &str, first_port: u16) -> Option<Address> {
    let (node, port) = endpoint.strip_prefix("node")?.split_once(':')?;
    Some(Address { node: NodeId(node.parse().ok()?), core: CoreId(port.parse::<u16>().ok()?.checked_sub(first_port)?) })
}

impl Wires {
    pub(super) fn new(executor: &Rc<Executor>, queue_bytes: usize) -> Rc<Wires> {
        Rc::new(Wires {
            executor: executor.clone(),
            random: RefCell::new(executor.fork_random()),
            weather: Cell::default(),
            inboxes: RefCell::default(),
            bandwidth: Cell::new(None),
            queue_bytes,
            blocked: RefCell::default(),
            cuts: RefCell::default(),
            held: RefCell::default(),
            arrivals: RefCell::default(),
            traffic: RefCell::default(),
            frames: Cell::new(0),
            overflows: Cell::new(0),
        })
    }

    pub(super) fn cut(&self, from: NodeId, to: NodeId) {
        self.cuts.borrow_mut().insert((from, to));
    }

    pub(super) fn heal(self: &Rc<Self>) {
        self.cuts.take();
        for (channel, frames) in self.held.take() {
            frames.into_iter().for_each(|frame| self.carry(channel, frame));
        }
        self.blocked.take().iter().for_each(|link| link.unblock(self));
    }

    pub(super) fn is_backed_up(&self, channel: Channel) -> bool {
        self.held.borrow().get(&channel).is_some_and(|held| held.len() >= HELD_FRAMES)
    }

    fn chance(&self, chance: f64) -> bool {
        chance > 0.0 && self.random.borrow_mut().f64() < chance
    }

    fn up_to(&self, longest: Duration) -> Duration {
        longest.mul_f64(self.random.borrow_mut().f64())
    }

    /// `delay`, or longer if that would overtake earlier mail.
    fn in_order(&self, channel: Channel, delay: Duration) -> Duration {
        let (now, mut arrivals) = (self.executor.now(), self.arrivals.borrow_mut());
        let arrival = arrivals.entry(channel).or_default();
        *arrival = (now + delay).max(*arrival);
        *arrival - now
    }

    pub(super) fn carry(self: &Rc<Self>, channel: Channel, frame: Pieces) {
        let (weather, link) = (self.weather.get(), (channel.0.node, channel.1.node));
        if self.cuts.borrow().contains(&link) {
            let mut held = self.held.borrow_mut();
            let held = held.entry(channel).or_default();
            return held.extend(weather.cuts_hold_frames.then_some(frame));
        }
        if self.chance(weather.loss) {
            return;
        }
        let extra = |chance| if self.chance(chance) { self.up_to(weather.longest_delay) } else { Duration::ZERO };
        let latency = weather.latency - self.up_to(weather.latency / 2);
        let delay = self.in_order(channel, latency + extra(weather.delay)) + extra(weather.reordering);
        let wires = self.clone();
        self.executor.call_after(delay, move || wires.deliver(channel.1, frame));
    }

    fn count(&self, to: Address, bytes: usize) {
        let mut traffic = self.traffic.borrow_mut();
        let traffic = traffic.entry(to).or_default();
        traffic.messages += 1;
        traffic.bytes += bytes as u64;
    }

    fn deliver(&self, to: Address, frame: Pieces) {
        let Some(inbox) = self.inboxes.borrow().get(&to).cloned() else { return };
        self.count(to, frame.remaining());
        let _ = inbox.unbounded_send(Mail::Frame(frame.clone()));
        let weather = self.weather.get();
        if self.chance(weather.duplication) {
            // A copy belongs to the same connection, so it never reaches a later process.
            let again = move || drop(inbox.unbounded_send(Mail::Frame(frame)));
            self.executor.call_after(self.up_to(weather.longest_delay), again);
        }
    }
}

/// One core's end of the wires.
pub(super) struct Port {
    pub(super) wires: Rc<Wires>,
    pub(super) address: Address,
    /// The inboxes of its own process.
    pub(super) cores: Vec<UnboundedSender<Mail>>,
    /// What a killed task's destructor sends goes nowhere.
    pub(super) domain: Rc<Domain>,
    pub(super) links: RefCell<BTreeMap<Channel, Rc<Link>>>,
}

impl Network for Port {
    fn send_local(&self, core: CoreId, job: Job) {
        let (wires, inbox) = (&self.wires, self.cores[usize::from(core.0)].clone());
        let longest = Duration::from_micros(if wires.chance(0.02) { 2_000 } else { 20 });
        let to = Address { core, ..self.address };
        let delay = wires.in_order((self.address, to, Lane::Control), wires.up_to(longest));
        wires.count(to, 0);
        wires.executor.call_after(delay, move || drop(inbox.unbounded_send(Mail::Job(job))));
    }

    fn send_remote(&self, peer: &str, lane: Lane, parts: Vec<Bytes>) {
        if self.domain.is_dead() {
            return;
        }
        // Data that real nodes wrote names their addresses, where nobody is now.
        let Some(to) = parse_endpoint(peer, PEER_PORT) else { return };
        self.wires.frames.update(|frames| frames + 1);
        parts.iter().for_each(|part| self.wires.executor.add_to_trace(xxhash_rust::xxh3::xxh3_64(part)));
        let channel = (self.address, to, lane);
        let open = || Link::new(channel, &self.domain, self.wires.queue_bytes);
        let link = self.links.borrow_mut().entry(channel).or_insert_with(open).clone();
        if !link.send(&self.wires, parts) {
            self.wires.overflows.update(|overflows| overflows + 1);
        }
    }
}
