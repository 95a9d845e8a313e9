//! Nodes with one group manager each, and the steps that scenarios are written in.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_record::{Address, CoreId, NodeId, Offset, PartitionId, TopicId};
use weirline_replica::{
    Entry, Group, GroupId, GroupManager, GroupSpec, OpenError, Proposal, RaftSettings, RaftStats, ReplicaId,
};
use weirline_store::sim::SimDisk;

use crate::executor::{Executor, Process, WORLD};
use crate::world::{History, Ledger, Network, Port};

pub const GROUP: GroupId = partition(0);
pub const SEGMENT_BYTES: u64 = 128 << 10;

pub const fn partition(number: u32) -> GroupId {
    GroupId { topic: TopicId(1), partition: PartitionId(number) }
}

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Data that can be told apart, and found in a file.
pub fn payload(number: u64, bytes: usize) -> Bytes {
    let mut data = format!("<payload {number}>").into_bytes();
    data.resize(bytes.max(data.len()), b'.');
    data.into()
}

pub struct Node {
    pub id: ReplicaId,
    pub core: CoreId,
    pub disk: SimDisk,
    pub disk_delay: Rc<Cell<Duration>>,
    pub wall_offset_ms: Rc<Cell<u64>>,
    pub manager: Option<Rc<GroupManager>>,
    pub groups: BTreeMap<GroupId, (Group, Rc<Ledger>)>,
}

pub struct Cluster {
    pub executor: Rc<Executor>,
    pub network: Rc<Network>,
    pub nodes: BTreeMap<u32, Node>,
    pub history: History,
    pub settings: RaftSettings,
    pub compact: bool,
    pub checkpoint_padding_bytes: usize,
    /// The payloads that [`Cluster::publish`] saw committed.
    pub published: Vec<Bytes>,
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.executor.kill_all();
    }
}

impl Cluster {
    /// No node is running yet.
    pub fn empty(seed: u64) -> Cluster {
        let executor = Executor::new(seed);
        Cluster {
            network: Network::new(executor.clone()),
            executor,
            nodes: BTreeMap::new(),
            history: History::default(),
            settings: RaftSettings { reserve_bytes: 256 << 10, ..Default::default() },
            compact: false,
            checkpoint_padding_bytes: 0,
            published: Vec::new(),
        }
    }

    /// Nodes 1 to `voters` run [`GROUP`], and node 1 leads it.
    pub fn of(voters: u32) -> Cluster {
        Cluster::empty(1).founded(voters)
    }

    pub fn founded(mut self, voters: u32) -> Cluster {
        (1..=voters).for_each(|node| self.boot(node));
        self.found(GROUP, &Vec::from_iter(1..=voters));
        assert_eq!(self.await_leader(), 1);
        self
    }

    pub fn found(&mut self, group: GroupId, voters: &[u32]) {
        for &node in voters {
            self.open(node, group, Some(self.ids(voters))).unwrap();
        }
    }

    fn new_node(&self, id: ReplicaId) -> Node {
        let (disk, disk_delay) = (SimDisk::new(self.executor.below(u64::MAX)), Rc::new(Cell::new(ms(1))));
        let (executor, delay) = (Rc::downgrade(&self.executor), disk_delay.clone());
        disk.set_latency(move |_| executor.upgrade().unwrap().sleep(delay.get()));
        let wall_offset_ms = Rc::new(Cell::new(1_700_000_000_000));
        Node { id, core: CoreId(0), disk, disk_delay, wall_offset_ms, manager: None, groups: BTreeMap::new() }
    }

    /// Starts a node's group manager, with no group open.
    pub fn boot(&mut self, number: u32) {
        if !self.nodes.contains_key(&number) {
            self.nodes.insert(number, self.new_node(ReplicaId { node: NodeId(number), incarnation: 1 }));
            self.network.routes.borrow_mut().insert(number, CoreId(0));
        }
        let node = self.nodes.get_mut(&number).unwrap();
        let address = Address { node: node.id.node, core: node.core };
        let process =
            Process { executor: self.executor.clone(), id: number, wall_offset_ms: node.wall_offset_ms.clone() };
        let port = Port { network: self.network.clone(), address };
        let manager = GroupManager::new(Rc::new(process), address, self.settings.clone(), Rc::new(port));
        self.network.managers.borrow_mut().insert(number, (node.core, Rc::downgrade(&manager)));
        node.manager = Some(manager);
    }

    pub fn open(&mut self, number: u32, id: GroupId, bootstrap: Option<Vec<ReplicaId>>) -> Result<(), OpenError> {
        let node = &self.nodes[&number];
        let ledger = Rc::new(Ledger {
            group: id,
            history: self.history.clone(),
            state: Cell::default(),
            applies: Cell::default(),
            changes: Cell::default(),
            checks: Cell::new(true),
            numbers: RefCell::default(),
            padding_bytes: self.checkpoint_padding_bytes,
        });
        let spec = GroupSpec {
            id,
            replica: node.id,
            disk: node.disk.handle(),
            directory: PathBuf::from(format!("/data/{}", id.partition)),
            segment_bytes: SEGMENT_BYTES,
            journal: None,
            bootstrap,
            compact: self.compact,
        };
        let (manager, machine) = (node.manager.clone().unwrap(), ledger.clone());
        let group = self.block_on(async move { manager.open(spec, machine).await })?;
        self.nodes.get_mut(&number).unwrap().groups.insert(id, (group, ledger));
        Ok(())
    }

    /// Starts a node, new or crashed, with [`GROUP`].
    pub fn start(&mut self, node: u32) {
        self.boot(node);
        self.open(node, GROUP, None).unwrap();
    }

    /// A power cut: unsynced writes are lost or torn.
    pub fn crash(&mut self, number: u32) {
        let node = self.nodes.get_mut(&number).unwrap();
        self.executor.kill(number);
        self.network.managers.borrow_mut().remove(&number);
        node.disk.crash();
        node.groups.clear();
        node.manager = None;
    }

    /// Closes [`GROUP`] in good order, then ends the process.
    pub fn stop(&mut self, node: u32) {
        let group = self.group(node);
        self.block_on(async move { group.close().await });
        self.crash(node);
    }

    /// The node is down, with an empty disk and a new incarnation.
    pub fn wipe(&mut self, node: u32) {
        self.crash(node);
        let id = ReplicaId { incarnation: self.id(node).incarnation + 1, ..self.id(node) };
        self.nodes.insert(node, self.new_node(id));
    }

    pub fn isolate(&self, node: u32) {
        self.network.cut.borrow_mut().extend(self.nodes.keys().flat_map(|&other| [(node, other), (other, node)]));
    }

    pub fn heal(&self) {
        self.network.cut.borrow_mut().clear();
    }

    pub fn id(&self, node: u32) -> ReplicaId {
        self.nodes[&node].id
    }

    pub fn ids(&self, nodes: &[u32]) -> Vec<ReplicaId> {
        nodes.iter().map(|&node| self.id(node)).collect()
    }

    pub fn group(&self, node: u32) -> Group {
        self.nodes[&node].groups[&GROUP].0.clone()
    }

    pub fn ledger(&self, node: u32) -> Rc<Ledger> {
        self.nodes[&node].groups[&GROUP].1.clone()
    }

    pub fn stats(&self, node: u32) -> RaftStats {
        self.nodes[&node].manager.as_ref().unwrap().stats()
    }

    pub fn running(&self) -> Vec<u32> {
        self.nodes.iter().filter(|(_, node)| node.groups.contains_key(&GROUP)).map(|(&number, _)| number).collect()
    }

    pub fn run_for(&self, duration: Duration) {
        self.executor.run(duration, || false);
    }

    /// Returns how long it took.
    #[track_caller]
    pub fn run_until(&self, what: &str, mut done: impl FnMut(&Cluster) -> bool) -> Duration {
        let started = self.executor.now();
        if !self.executor.run(Duration::from_secs(60), || done(self)) {
            let describe =
                |group: Group| (group.leader(), group.term(), group.fault(), group.end_offset(), group.status());
            let states: Vec<_> =
                self.running().into_iter().map(|it| format!("{it}: {:?}", describe(self.group(it)))).collect();
            panic!("waited in vain until {what}\n{}", states.join("\n"));
        }
        self.executor.now() - started
    }

    /// Starts `future`; its output appears in the returned place.
    pub fn watch<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> Rc<RefCell<Option<T>>> {
        let output = Rc::new(RefCell::new(None));
        let place = output.clone();
        self.executor.spawn(WORLD, async move { drop(place.replace(Some(future.await))) });
        output
    }

    #[track_caller]
    pub fn block_on<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> T {
        let output = self.watch(future);
        self.run_until("a call returns", |_| output.borrow().is_some());
        output.take().unwrap()
    }

    /// The ready leader of the highest term.
    pub fn leader_of(&self, id: GroupId) -> Option<u32> {
        let replicas = self.nodes.iter().filter_map(|(&number, node)| Some((number, &node.groups.get(&id)?.0)));
        replicas.filter(|(_, group)| group.is_ready_leader()).max_by_key(|(_, group)| group.term()).map(|it| it.0)
    }

    #[track_caller]
    pub fn await_leader(&self) -> u32 {
        self.run_until("there is a leader", |cluster| cluster.leader_of(GROUP).is_some());
        self.leader_of(GROUP).unwrap()
    }

    /// Commits `count` entries of one event and `bytes` bytes, one after another.
    #[track_caller]
    pub fn publish(&mut self, count: usize, bytes: usize) {
        for _ in 0..count {
            let (leader, data) = (self.group(self.await_leader()), payload(self.published.len() as u64, bytes));
            let Proposal { index, term, .. } = leader.propose(data.clone(), 1).unwrap();
            self.block_on(leader.committed(index, term)).unwrap();
            self.published.push(data);
        }
    }

    #[track_caller]
    pub fn read_all(&self, node: u32) -> Vec<Entry> {
        let group = self.group(node);
        self.block_on(async move {
            let mut entries = Vec::new();
            let mut next = group.start_offset();
            while next < group.end_offset() {
                entries.extend(group.read(next, 64 << 10).await.unwrap());
                next = entries.last().map(Entry::end_offset).unwrap();
            }
            entries
        })
    }

    /// Waits until each of `nodes` holds just what was published, from its log's start on, and is whole.
    #[track_caller]
    pub fn assert_whole(&self, nodes: &[u32]) {
        let end = Offset(self.published.len() as u64);
        for &node in nodes {
            let group = self.group(node);
            self.run_until("a replica is whole", |_| group.end_offset() == end && !group.status().recovering);
            let held: Vec<_> = self.read_all(node).into_iter().map(|entry| entry.data).collect();
            assert!(held == self.published[group.start_offset().0 as usize..], "node {node} holds other events");
            assert_eq!((self.ledger(node).state.get().events, group.fault()), (end.0, None));
        }
    }

    /// Flips a bit in the stored copy of published entry `number`, and returns the file's name.
    pub fn damage(&self, node: u32, number: u64) -> String {
        self.try_damage(node, number).expect("the node stores that entry")
    }

    pub fn try_damage(&self, node: u32, number: u64) -> Option<String> {
        let mark = payload(number, 0);
        for (path, content) in self.files(node) {
            if let Some(position) = content.windows(mark.len()).position(|window| window == mark) {
                self.nodes[&node].disk.flip_bit(&path, position as u64 + 3, 0);
                return Some(path.file_name().unwrap().to_string_lossy().into_owned());
            }
        }
        None
    }

    pub fn files(&self, node: u32) -> Vec<(PathBuf, Bytes)> {
        let disk = &self.nodes[&node].disk;
        disk.files().into_iter().map(|(path, _)| (path.clone(), disk.content(&path).unwrap().into())).collect()
    }

    pub fn scrub(&self, node: u32) {
        let group = self.group(node);
        self.block_on(async move { while !group.scrub_step(1 << 20).await {} });
    }
}
