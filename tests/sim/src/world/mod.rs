//! Nodes that run the production [`Broker`] on simulated disks, wires and clocks.
//!
//! A [`World`] is what a test holds: it makes time pass. A [`Cluster`] is the part of it that tasks may hold too.
//! Nodes are named by their number, from 1, and cores by theirs, from 0.

mod executor;
mod link;
mod logging;
mod network;
mod node;
mod runtime;
mod wan;

use std::cell::RefCell;
use std::ops::Deref;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::FutureExt;
use tracing::subscriber::DefaultGuard;
use weirline_archive::sim::SimStore;
use weirline_broker::{Advertised, Broker, ClusterSettings, Context, Credentials, Settings, Topology};
use weirline_record::{Address, NodeId};

pub use self::executor::Sleep;
use self::executor::{Domain, Executor};
pub use self::logging::{LOG_VARIABLE, Scene};
use self::network::{PEER_PORT, QUIC_PORT, Wires, endpoint, parse_endpoint};
pub use self::network::{Traffic, Weather};
pub use self::node::{DATA_DIR, DISK_LATENCY, Exit, Node};
pub use self::runtime::FIRST_WALL_MS;
pub use self::wan::{Conditions, Wan};

/// How much virtual time a [`World`] gives anything that it waits for.
pub const PATIENCE: Duration = Duration::from_secs(120);

type Tune = Rc<dyn Fn(&mut Settings)>;

/// Describes a world: by default one node of one core.
pub struct Builder {
    seed: u64,
    nodes: u32,
    peer_queue_bytes: usize,
    archive: Option<SimStore>,
    beside: Option<Cluster>,
    tunes: Vec<Tune>,
}

impl Builder {
    /// The number of founding nodes. With one there is still a `[cluster]` table, so that others can join.
    pub fn nodes(self, nodes: u32) -> Builder {
        Builder { nodes, ..self }
    }

    pub fn cores(self, cores: u16) -> Builder {
        self.settings(move |settings| settings.cores = cores)
    }

    pub fn topology(self, topology: Topology) -> Builder {
        self.settings(move |settings| settings.cluster.iter_mut().for_each(|cluster| cluster.topology = topology))
    }

    /// Gives every node this object store. By default they have none.
    pub fn archive(self, archive: &SimStore) -> Builder {
        Builder { archive: Some(archive.clone()), ..self }
    }

    /// Shares the clock and the [`Wan`] of another world, and takes no notice of its own seed. Either makes time pass for
    /// both, and both end when one is dropped.
    pub fn beside(self, other: &Cluster) -> Builder {
        Builder { beside: Some(other.clone()), ..self }
    }

    /// As `network.peer_queue_bytes`.
    pub fn peer_queue_bytes(self, peer_queue_bytes: usize) -> Builder {
        Builder { peer_queue_bytes, ..self }
    }

    /// Changes the settings of every node, also of those added later. They are the defaults but for small segments.
    pub fn settings(mut self, tune: impl Fn(&mut Settings) + 'static) -> Builder {
        self.tunes.push(Rc::new(tune));
        self
    }

    /// A world whose nodes are all down.
    pub fn build(self) -> World {
        let (logging, executor, wan) = match self.beside {
            Some(other) => (None, other.0.executor.clone(), other.0.wan.clone()),
            None => {
                let executor = Executor::new(self.seed);
                (logging::start(), executor.clone(), Wan::new(&executor, self.seed))
            }
        };
        let (wires, founders, tunes) = (Wires::new(&executor, self.peer_queue_bytes), self.nodes, self.tunes);
        let shared = Shared {
            executor,
            wires,
            wan,
            outside: Rc::default(),
            nodes: RefCell::default(),
            archive: self.archive,
            founders,
            tunes,
        };
        let cluster = Cluster(Rc::new(shared));
        (0..founders).for_each(|_| drop(cluster.add_node()));
        World { cluster, _logging: logging }
    }

    /// A world whose nodes are all ready.
    #[track_caller]
    pub fn start(self) -> World {
        let world = self.build();
        world.nodes().iter().for_each(|node| node.start());
        world.wait_until_ready();
        world
    }
}

struct Shared {
    executor: Rc<Executor>,
    wires: Rc<Wires>,
    wan: Rc<Wan>,
    outside: Rc<Domain>,
    nodes: RefCell<Vec<Rc<Node>>>,
    archive: Option<SimStore>,
    founders: u32,
    tunes: Vec<Tune>,
}

/// The nodes and the wires between them. Nothing here makes time pass.
#[derive(Clone)]
pub struct Cluster(Rc<Shared>);

/// The output of a task, or `None` if its node was down or went down first. Dropping it does not stop the task.
pub struct Task<T>(oneshot::Receiver<T>);

impl<T> Future for Task<T> {
    type Output = Option<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut std::task::Context<'_>) -> Poll<Option<T>> {
        self.0.poll_unpin(context).map(Result::ok)
    }
}

impl Cluster {
    /// True time since the world began.
    pub fn now(&self) -> Duration {
        self.0.executor.now()
    }

    pub fn sleep(&self, duration: Duration) -> Sleep {
        self.0.executor.sleep(duration)
    }

    /// A new generator that follows from the seed.
    pub fn random(&self) -> fastrand::Rng {
        self.0.executor.fork_random()
    }

    /// The network between this cluster and those beside it.
    pub fn wan(&self) -> &Wan {
        &self.0.wan
    }

    /// A hash of every step taken and every frame sent so far.
    pub fn trace_hash(&self) -> u64 {
        self.0.executor.trace()
    }

    pub fn steps(&self) -> u64 {
        self.0.executor.steps()
    }

    /// How many frames the nodes have sent each other.
    pub fn frames(&self) -> u64 {
        self.0.wires.frames.get()
    }

    pub fn traffic(&self, core: Address) -> Traffic {
        self.0.wires.traffic.borrow().get(&core).copied().unwrap_or_default()
    }

    /// How many of those were dropped because their queue was full.
    pub fn overflows(&self) -> u64 {
        self.0.wires.overflows.get()
    }

    #[track_caller]
    pub fn node(&self, node: u32) -> Rc<Node> {
        self.0.nodes.borrow()[node as usize - 1].clone()
    }

    pub fn nodes(&self) -> Vec<Rc<Node>> {
        self.0.nodes.borrow().clone()
    }

    /// Makes a node with the next number, which joins through the founders once it is started.
    pub fn add_node(&self) -> Rc<Node> {
        let id = NodeId(self.0.nodes.borrow().len() as u32 + 1);
        let mut settings = Settings::new(id, DATA_DIR.into());
        let [http, quic, peer] = [7680, QUIC_PORT, PEER_PORT].map(|port| endpoint(id, port));
        settings.advertised = Advertised { http, quic, peer, ..Advertised::default() };
        let seeds = (1..=self.0.founders).map(NodeId).map(|seed| (seed, endpoint(seed, PEER_PORT))).collect();
        settings.cluster = Some(ClusterSettings { name: "simulated".into(), seeds, topology: Topology::Both });
        settings.storage.segment_bytes = 256 << 10;
        settings.storage.journal_bytes = 256 << 10;
        settings.archive_claim_ms = 1_000;
        settings.raft.fit_to_queue(self.0.wires.queue_bytes);
        self.0.tunes.iter().for_each(|tune| tune(&mut settings));
        let node = Node::new(&self.0.executor, &self.0.wires, &self.0.wan, settings);
        node.set_archive(self.0.archive.clone());
        self.0.nodes.borrow_mut().push(node.clone());
        node
    }

    /// The core at a QUIC address that [`Broker::route`] gave.
    pub fn core_at(&self, quic: &str) -> Address {
        parse_endpoint(quic, QUIC_PORT).unwrap_or_else(|| panic!("{quic:?} is no core's address"))
    }

    pub fn set_weather(&self, weather: Weather) {
        tracing::info!("{weather:?}");
        self.0.wires.weather.set(weather);
    }

    /// Limits what each core sends to each core of another node, in each lane. At first there is no limit.
    pub fn set_bandwidth(&self, bytes_per_s: Option<u64>) {
        tracing::info!("the links carry {bytes_per_s:?} bytes a second");
        self.0.wires.bandwidth.set(bytes_per_s);
    }

    /// Stops the frames from one node to another, and not those that go back.
    pub fn cut(&self, from: u32, to: u32) {
        tracing::info!("cutting the link from node {from} to node {to}");
        self.0.wires.cut(NodeId(from), NodeId(to));
    }

    /// Cuts these nodes off from all others, both ways. Clients still reach them.
    pub fn split(&self, side: &[u32]) {
        tracing::info!("splitting the nodes {side:?} from the others");
        for other in self.nodes().iter().map(|node| node.id()).filter(|other| !side.contains(&other.0)) {
            for &node in side {
                self.0.wires.cut(NodeId(node), other);
                self.0.wires.cut(other, NodeId(node));
            }
        }
    }

    /// Undoes every cut and split.
    pub fn heal(&self) {
        tracing::info!("healing every link");
        self.0.wires.heal();
    }

    /// Runs a task outside the nodes, which no fault touches.
    pub fn spawn<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> Task<T> {
        self.spawn_in(&self.0.outside, future)
    }

    /// Runs a client on a core, as an adapter would, with an admitted context. It is paused and killed with the node.
    pub fn spawn_on<T: 'static>(
        &self,
        node: u32,
        core: u16,
        client: impl AsyncFnOnce(Broker, Context) -> T + 'static,
    ) -> Task<T> {
        let node = self.node(node);
        let cores = node.cores.borrow();
        let Some(core) = cores.get(usize::from(core)) else { return Task(oneshot::channel().1) };
        let broker = core.broker.clone();
        self.spawn_in(&core.runtime.data, async move {
            let context = broker.access().admit(Credentials::default()).expect("authentication is off");
            client(broker, context).await
        })
    }

    fn spawn_in<T: 'static>(&self, domain: &Rc<Domain>, future: impl Future<Output = T> + 'static) -> Task<T> {
        let (sender, receiver) = oneshot::channel();
        self.0.executor.spawn(domain, Box::pin(async move { drop(sender.send(future.await)) }));
        Task(receiver)
    }
}

/// A cluster and its clock. Each method that waits panics once [`PATIENCE`] has run out.
pub struct World {
    cluster: Cluster,
    _logging: Option<DefaultGuard>,
}

impl World {
    pub fn builder(seed: u64) -> Builder {
        Builder { seed, nodes: 1, peer_queue_bytes: 32 << 20, archive: None, beside: None, tunes: Vec::new() }
    }

    pub fn cluster(&self) -> Cluster {
        self.cluster.clone()
    }

    pub fn run_for(&self, duration: Duration) {
        self.run_until(duration, || false);
    }

    /// Runs until `condition` holds, or for `limit`, and says whether it holds. It is asked after every step.
    pub fn run_until(&self, limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
        let deadline = self.now() + limit;
        while !condition() {
            if !self.cluster.0.executor.step(deadline) {
                return condition();
            }
        }
        true
    }

    /// Runs until `condition` holds. `what` completes "waited in vain for".
    #[track_caller]
    pub fn wait_for(&self, what: &str, condition: impl FnMut() -> bool) {
        let held = self.run_until(PATIENCE, condition);
        let exits = || self.nodes().iter().filter_map(|node| Some((node.id(), node.exit()?))).collect::<Vec<_>>();
        assert!(held, "waited in vain for {what}; nodes that are down: {:?}", exits());
    }

    /// Runs until every node that is up now is ready.
    #[track_caller]
    pub fn wait_until_ready(&self) {
        let mut nodes = self.nodes();
        nodes.retain(|node| node.is_up());
        self.wait_for("the nodes to be ready", || nodes.iter().all(|node| node.is_ready()));
    }

    /// Runs until a task has ended. `None` if its node went down first.
    #[track_caller]
    pub fn finish<T>(&self, mut task: Task<T>) -> Option<T> {
        let mut output = None;
        self.wait_for("a task to end", || task.0.try_recv().map_or(true, |ended| (output = ended, output.is_some()).1));
        output
    }

    /// Runs a client on a core to its end.
    #[track_caller]
    pub fn call<T: 'static>(
        &self,
        node: u32,
        core: u16,
        client: impl AsyncFnOnce(Broker, Context) -> T + 'static,
    ) -> T {
        let output = self.finish(self.spawn_on(node, core, client));
        output.unwrap_or_else(|| panic!("core {node}.{core} is not running: {:?}", self.node(node).exit()))
    }

    /// Shuts a node down gracefully, and runs until it is down.
    #[track_caller]
    pub fn stop(&self, node: u32) {
        let node = self.node(node);
        node.begin_stop();
        self.wait_for("a node to stop", || !node.is_up());
    }

    /// Crashes a node if it is up, starts it, and runs until it is ready.
    #[track_caller]
    pub fn restart(&self, node: u32) {
        let node = self.node(node);
        node.crash();
        node.start();
        self.wait_for("a restarted node to be ready", || node.is_ready());
    }
}

impl Deref for World {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // A destructor that met the state which a panic left behind would panic again, and abort the process.
        if !std::thread::panicking() {
            self.nodes().iter().for_each(|node| drop(node.cores.take()));
            self.cluster.0.wires.inboxes.take();
            self.cluster.0.executor.clear();
        }
    }
}
