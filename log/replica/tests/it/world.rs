//! What lies around the nodes: the network, and the record of everything that any machine applied.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use weirline_record::{Address, CoreId, NodeId};
use weirline_replica::{Entry, GroupId, GroupManager, Machine, Packet, Router};

use crate::executor::Executor;

/// A packet's sender, receiver and encoded parts.
pub type Sent = (u32, u32, Vec<Bytes>);

pub struct Network {
    pub executor: Rc<Executor>,
    pub managers: RefCell<BTreeMap<u32, (CoreId, Weak<GroupManager>)>>,
    /// What routers answer; a test may let it go stale.
    pub routes: RefCell<BTreeMap<u32, CoreId>>,
    /// Pairs of sender and receiver.
    pub cut: RefCell<BTreeSet<(u32, u32)>>,
    pub loss_percent: Cell<u64>,
    pub packets: Cell<u64>,
    /// When set, gets each packet.
    pub tap: RefCell<Option<Vec<Sent>>>,
    lanes: RefCell<BTreeMap<(u32, u32, bool), Duration>>,
}

impl Network {
    pub fn new(executor: Rc<Executor>) -> Rc<Network> {
        Rc::new(Network {
            executor,
            managers: RefCell::default(),
            routes: RefCell::default(),
            cut: RefCell::default(),
            loss_percent: Cell::default(),
            packets: Cell::default(),
            tap: RefCell::default(),
            lanes: RefCell::default(),
        })
    }
}

pub struct Port {
    pub network: Rc<Network>,
    pub address: Address,
}

impl Router for Port {
    fn core_of(&self, _group: GroupId, node: NodeId) -> Option<CoreId> {
        self.network.routes.borrow().get(&node.0).copied()
    }

    fn send(&self, to: Address, packet: Packet) {
        let (network, from) = (self.network.clone(), self.address);
        let executor = &self.network.executor;
        network.packets.update(|packets| packets + 1);
        let parts = packet.encode();
        if let Some(tap) = &mut *network.tap.borrow_mut() {
            tap.push((from.node.0, to.node.0, parts.clone()));
        }
        if network.cut.borrow().contains(&(from.node.0, to.node.0)) || executor.below(100) < network.loss_percent.get()
        {
            return;
        }
        let mut lanes = self.network.lanes.borrow_mut();
        let arrival = lanes.entry((from.node.0, to.node.0, packet.is_bulk())).or_default();
        *arrival = (executor.now() + Duration::from_micros(100 + executor.below(400))).max(*arrival);
        let flight = executor.sleep(*arrival - executor.now());
        // As a task of the receiver, it waits while that is paused and dies with it.
        executor.spawn(to.node.0, async move {
            flight.await;
            let manager =
                network.managers.borrow().get(&to.node.0).filter(|it| it.0 == to.core).and_then(|it| it.1.upgrade());
            if let Some(manager) = manager {
                manager.receive(from, Packet::decode(Bytes::from(parts.concat())).unwrap());
            }
        });
    }
}

/// For each group and index, the state that the first machine to get there had.
pub type History = Rc<RefCell<BTreeMap<(GroupId, u64), State>>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub index: u64,
    pub events: u64,
    pub timestamp_ms: u64,
    /// Of every entry so far.
    pub digest: u64,
}

/// A machine that fails the test if it ever differs from another, or is given an entry out of turn.
pub struct Ledger {
    pub group: GroupId,
    pub history: History,
    pub state: Cell<State>,
    pub applies: Cell<u64>,
    pub changes: Cell<u64>,
    /// The number of each payload that it was given, by index.
    pub numbers: RefCell<BTreeMap<u64, u64>>,
    pub checks: Cell<bool>,
    pub padding_bytes: usize,
}

pub const POISON: &[u8] = b"no machine takes this";

impl Machine for Ledger {
    fn apply(&self, entry: &Entry) -> Result<(), String> {
        if entry.data == POISON {
            return Err("poison".into());
        }
        if !self.checks.get() {
            return Ok(());
        }
        let before = self.state.get();
        assert!(entry.index > before.index, "entry {} is applied twice", entry.index);
        assert_eq!(entry.offset.0, before.events, "offsets have no holes");
        assert!(entry.timestamp_ms >= before.timestamp_ms, "timestamps never go back");
        let state = State {
            index: entry.index,
            events: entry.end_offset().0,
            timestamp_ms: entry.timestamp_ms,
            digest: xxhash_rust::xxh3::xxh3_64_with_seed(&entry.data, before.digest ^ entry.term),
        };
        assert_eq!(*self.history.borrow_mut().entry((self.group, entry.index)).or_insert(state), state);
        self.state.set(state);
        let number = entry.data.split(|byte| b" >".contains(byte)).nth(1).map(String::from_utf8_lossy);
        self.numbers.borrow_mut().insert(entry.index, number.unwrap().parse().unwrap());
        self.applies.update(|applies| applies + 1);
        Ok(())
    }

    fn checkpoint(&self) -> Bytes {
        let State { index, events, timestamp_ms, digest } = self.state.get();
        let mut bytes = [index, events, timestamp_ms, digest].map(u64::to_le_bytes).concat();
        bytes.resize(bytes.len() + self.padding_bytes, 7);
        bytes.into()
    }

    fn restore(&self, checkpoint_index: u64, state: Bytes) -> Result<(), String> {
        assert_eq!(state.len(), 32 + self.padding_bytes);
        let [index, events, timestamp_ms, digest] =
            std::array::from_fn(|word| u64::from_le_bytes(state[word * 8..][..8].try_into().unwrap()));
        assert!((self.state.get().index..=checkpoint_index).contains(&index), "a machine never goes back");
        self.state.set(State { index, events, timestamp_ms, digest });
        Ok(())
    }

    fn changed(&self) {
        self.changes.update(|changes| changes + 1);
    }
}
