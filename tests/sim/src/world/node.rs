//! One machine, with its disk and clocks, and the process that runs on it.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use futures_channel::mpsc;
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use weirline_archive::sim::SimStore;
use weirline_broker::{Broker, Settings, StartError};
use weirline_record::{Address, CoreId, NodeId};
use weirline_runtime::{Queue, Runtime};
use weirline_services::Services;
use weirline_store::sim::{Operation, SimDisk};

use super::executor::Executor;
use super::network::{Mail, Port, Wires};
use super::runtime::{Clock, CoreRuntime};
use super::wan::Wan;

/// The data directory of every node, each on its own disk.
pub const DATA_DIR: &str = "/data";
/// How long a synced write takes on a healthy disk, at most.
pub const DISK_LATENCY: Duration = Duration::from_micros(400);

/// How a node's last process ended.
#[derive(Clone, Debug)]
pub enum Exit {
    Crashed,
    /// It shut down, as it was asked to.
    Stopped,
    /// It could not start, or could not go on.
    Failed(Rc<StartError>),
}

pub(super) struct Core {
    pub(super) broker: Broker,
    pub(super) services: Services,
    pub(super) runtime: Rc<CoreRuntime>,
}

/// A node. It stays the same value through crashes and wipes.
pub struct Node {
    id: NodeId,
    me: Weak<Node>,
    executor: Rc<Executor>,
    wires: Rc<Wires>,
    wan: Rc<Wan>,
    random: RefCell<fastrand::Rng>,
    clock: Rc<Clock>,
    settings: RefCell<Settings>,
    disk: RefCell<SimDisk>,
    archive: RefCell<Option<SimStore>>,
    disk_latency: Cell<Duration>,
    /// The disk operations left before the one during which the node crashes.
    fuse: Cell<Option<u32>>,
    /// Empty while it is down.
    pub(super) cores: RefCell<Vec<Core>>,
    boots: Cell<u64>,
    paused: Cell<bool>,
    exit: RefCell<Option<Exit>>,
}

impl Node {
    pub(super) fn new(executor: &Rc<Executor>, wires: &Rc<Wires>, wan: &Rc<Wan>, settings: Settings) -> Rc<Node> {
        let mut random = executor.fork_random();
        let node = Rc::new_cyclic(|me| Node {
            id: settings.node,
            me: me.clone(),
            executor: executor.clone(),
            wires: wires.clone(),
            wan: wan.clone(),
            clock: Rc::new(Clock::new(executor.now(), Duration::from_millis(random.u64(..1_000_000)))),
            settings: RefCell::new(settings),
            disk: RefCell::new(SimDisk::new(0)),
            archive: RefCell::default(),
            disk_latency: Cell::new(DISK_LATENCY),
            fuse: Cell::new(None),
            cores: RefCell::default(),
            boots: Cell::new(0),
            paused: Cell::new(false),
            exit: RefCell::new(None),
            random: RefCell::new(random),
        });
        node.fit_empty_disk();
        node
    }

    pub fn id(&self) -> NodeId {
        self.id
    }

    /// Whether it has a process, paused or not.
    pub fn is_up(&self) -> bool {
        self.cores() > 0
    }

    pub fn is_paused(&self) -> bool {
        self.paused.get()
    }

    /// Whether it is up and each of its cores says that it is ready.
    pub fn is_ready(&self) -> bool {
        self.is_up() && self.cores.borrow().iter().all(|core| core.broker.is_ready())
    }

    /// The cores of its process; 0 while it is down.
    pub fn cores(&self) -> u16 {
        self.cores.borrow().len() as u16
    }

    /// How many processes it has had.
    pub fn boots(&self) -> u64 {
        self.boots.get()
    }

    /// `None` while it is up, and before its first start.
    pub fn exit(&self) -> Option<Exit> {
        self.exit.borrow().clone()
    }

    /// A core's engine, to look at. Requests go through [`Cluster::spawn_on`](super::Cluster::spawn_on).
    pub fn broker(&self, core: u16) -> Option<Broker> {
        self.cores.borrow().get(usize::from(core)).map(|core| core.broker.clone())
    }

    /// A core's services, for a client that runs on that core.
    pub fn services(&self, core: u16) -> Option<Services> {
        self.cores.borrow().get(usize::from(core)).map(|core| core.services.clone())
    }

    pub fn disk(&self) -> SimDisk {
        self.disk.borrow().clone()
    }

    /// Changes the settings of its next process, such as `cores`.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.settings.borrow_mut());
    }

    /// Gives its next process another object store than the cluster's, or none.
    pub fn set_archive(&self, archive: Option<SimStore>) {
        self.archive.replace(archive);
    }

    /// Gives it the settings of `source`, and a snapshot of its disk. It must be down.
    pub fn fit_copy_of(&self, source: &Node) {
        self.fit(source.disk().snapshot());
        self.settings.replace(source.settings.borrow().clone());
    }

    /// Starts a process, unless it has one.
    pub fn start(&self) {
        if self.is_up() {
            return;
        }
        let settings = Arc::new(self.settings.borrow().clone());
        tracing::info!("starting node {} on {} cores", self.id, settings.cores);
        self.boots.update(|boots| boots + 1);
        self.exit.take();
        let (senders, receivers): (Vec<_>, Vec<_>) = (0..settings.cores).map(|_| mpsc::unbounded()).unzip();
        let running = Rc::new(Cell::new(settings.cores));
        for (mut inbox, core) in receivers.into_iter().zip((0..).map(CoreId)) {
            let address = Address { node: self.id, core };
            self.wires.inboxes.borrow_mut().insert(address, senders[usize::from(core.0)].clone());
            let runtime = CoreRuntime::new(&self.executor, &self.clock, address);
            let port = Port {
                wires: self.wires.clone(),
                address,
                cores: senders.clone(),
                domain: runtime.data.clone(),
                links: RefCell::default(),
            };
            let archive = self.archive.borrow().as_ref().map(|archive| archive.handle(runtime.clone()));
            let broker =
                Broker::new(settings.clone(), core, runtime.clone(), self.disk().handle(), Rc::new(port), archive);

            let receiver = broker.clone();
            let receive = async move {
                while let Some(mail) = inbox.next().await {
                    match mail {
                        Mail::Job(job) => receiver.run_job(job),
                        Mail::Frame(frame) => receiver.receive_frame(frame),
                    }
                }
            };
            runtime.spawn_in(Queue::Consensus, Box::pin(receive));
            let (node, runner, running) = (self.me.clone(), broker.clone(), running.clone());
            let run = async move {
                let (result, Some(node)) = (runner.run().await, node.upgrade()) else { return };
                running.update(|running| running - 1);
                match result {
                    Err(error) => node.end(Exit::Failed(Rc::new(error))),
                    Ok(()) if running.get() == 0 => node.end(Exit::Stopped),
                    Ok(()) => {}
                }
            };
            runtime.spawn_in(Queue::Data, Box::pin(run));
            let services = Services::start(&broker);
            let follow = services.links.clone().follow(self.wan.clone(), std::future::pending::<()>());
            runtime.spawn_in(Queue::Data, Box::pin(follow));
            self.cores.borrow_mut().push(Core { services, broker, runtime });
        }
    }

    /// Cuts its power: the process ends, and what was not synced is lost, kept or torn.
    pub fn crash(&self) {
        self.end(Exit::Crashed);
    }

    /// Cuts its power in the middle of a later disk operation, after `operations` others. It may be down now.
    pub fn crash_in_disk_operation(&self, operations: u32) {
        self.fuse.set(Some(operations));
    }

    /// Calls off [`Node::crash_in_disk_operation`].
    pub fn defuse(&self) {
        self.fuse.set(None);
    }

    /// Asks it to shut down. It is down once it has done so.
    pub fn begin_stop(&self) {
        if let Some(Core { broker, runtime, .. }) = self.cores.borrow().first() {
            tracing::info!("stopping node {}", self.id);
            let broker = broker.clone();
            runtime.spawn_in(Queue::Data, Box::pin(async move { broker.shut_down().await }));
        }
    }

    /// Crashes it, and gives it an empty disk.
    pub fn wipe(&self) {
        self.crash();
        tracing::info!("wiping node {}", self.id);
        self.fit_empty_disk();
    }

    /// Freezes the process, as SIGSTOP does. Its clocks run on, and frames wait for it.
    pub fn pause(&self) {
        if self.is_up() && !self.paused.replace(true) {
            tracing::info!("pausing node {}", self.id);
            self.cores.borrow().iter().flat_map(|core| core.runtime.domains()).for_each(|d| self.executor.pause(d));
        }
    }

    pub fn resume(&self) {
        if self.paused.replace(false) {
            tracing::info!("resuming node {}", self.id);
            self.cores.borrow().iter().flat_map(|core| core.runtime.domains()).for_each(|d| self.executor.resume(d));
        }
    }

    /// Keeps one queue of one core from running for a while, as other work would.
    pub fn stall(&self, core: u16, queue: Queue, duration: Duration) {
        let cores = self.cores.borrow();
        let Some(Core { runtime, .. }) = cores.get(usize::from(core)) else { return };
        tracing::info!("stalling the {queue:?} queue of core {}.{core} for {duration:?}", self.id);
        let domain = if queue == Queue::Consensus { runtime.consensus.clone() } else { runtime.data.clone() };
        let executor = self.executor.clone();
        executor.pause(&domain);
        self.executor.call_after(duration, move || executor.resume(&domain));
    }

    /// Makes its clocks gain, or with a negative number lose, so many microseconds a second.
    pub fn set_drift(&self, drift_ppm: i32) {
        self.clock.set_drift(self.executor.now(), drift_ppm);
    }

    pub fn step_wall_clock(&self, by_ms: i64) {
        tracing::info!("stepping the wall clock of node {} by {by_ms} ms", self.id);
        self.clock.step_wall(by_ms);
    }

    /// The longest that a disk operation takes from now on.
    pub fn set_disk_latency(&self, longest: Duration) {
        self.disk_latency.set(longest);
    }

    fn end(&self, exit: Exit) {
        let cores = self.cores.take();
        if cores.is_empty() {
            return;
        }
        match &exit {
            Exit::Failed(error) => tracing::warn!("node {} has failed: {error}", self.id),
            exit => tracing::info!("node {} is down: {exit:?}", self.id),
        }
        // Whatever ended the process, nothing may rest on what it had not synced.
        self.disk().crash();
        self.settings.borrow_mut().site.mount += u64::from(matches!(exit, Exit::Crashed));
        self.wires.inboxes.borrow_mut().retain(|address, _| address.node != self.id);
        cores.iter().flat_map(|core| core.runtime.domains()).for_each(|domain| self.executor.kill(domain));
        self.paused.set(false);
        self.exit.replace(Some(exit));
    }

    fn fit_empty_disk(&self) {
        self.fit(SimDisk::new(self.random.borrow_mut().u64(..)));
        self.settings.borrow_mut().site.directory += 1;
    }

    fn fit(&self, disk: SimDisk) {
        let node = self.me.clone();
        disk.set_latency(move |operation| match node.upgrade() {
            Some(node) => node.disk_operation(operation),
            None => Box::pin(async {}),
        });
        self.disk.replace(disk);
    }

    fn disk_operation(&self, _operation: Operation) -> LocalBoxFuture<'static, ()> {
        let latency = self.disk_latency.get().mul_f64(0.1 + 0.9 * self.random.borrow_mut().f64());
        if self.fuse.get() == Some(0) {
            let node = self.me.clone();
            self.executor.call_after(latency / 2, move || node.upgrade().iter().for_each(|node| node.crash()));
        }
        self.fuse.update(|left| left?.checked_sub(1));
        Box::pin(self.executor.sleep(latency))
    }
}
