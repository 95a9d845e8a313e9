//! What the groups of one core share: the tick, the outbox, the tail cache and the watch over sleepers.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::time::Duration;

use weirline_record::{Address, CoreId, NodeId};
use weirline_runtime::{Queue, Runtime};
use weirline_store::Pool;

use crate::cache::TailCache;
use crate::credit::Credits;
use crate::error::OpenError;
use crate::group::{Group, GroupSpec, Machine};
use crate::ids::GroupId;
use crate::latencies::Latencies;
use crate::links::Links;
use crate::outbox::Outbox;
use crate::packet::Packet;
use crate::replica::{self, Shared};
use crate::settings::RaftSettings;

/// Coming to rest takes a few syncs, so groups that fell asleep together take turns.
const RESTS_AT_ONCE: usize = 32;

/// The way to other cores. It is never called from inside a method of the manager or of a group.
pub trait Router {
    /// The core of `node` that hosts `group`. It may be out of date, or unknown, for a while.
    fn core_of(&self, group: GroupId, node: NodeId) -> Option<CoreId>;
    /// Packets may be lost, but keep their order within a lane: see [`Packet::is_bulk`].
    fn send(&self, to: Address, packet: Packet);
}

/// Counts since the manager was made, and five levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RaftStats {
    pub groups: usize,
    /// Groups that get no ticks.
    pub sleeping_groups: usize,
    /// Synced entries in the tail cache.
    pub cache_bytes: usize,
    /// Messages read from disk for lagging followers and not yet acknowledged.
    pub catch_up_messages: usize,
    /// Entries that were sent to followers and are not yet acknowledged.
    pub flying_bytes: usize,
    /// Reads of events that the tail cache served.
    pub cache_reads: u64,
    /// Reads of entries from segments, for readers, followers, repairs and replay.
    pub disk_reads: u64,
    pub syncs: u64,
    pub sync_time: Duration,
    pub sync_latencies: Latencies,
    /// Elections that a replica of this core won.
    pub elections: u64,
    pub snapshots_installed: u64,
    pub entries_repaired: u64,
    /// Malformed, or for a replica that is not here.
    pub messages_dropped: u64,
}

/// The host of one core's replicas.
pub struct GroupManager {
    pub(crate) runtime: Rc<dyn Runtime>,
    pub(crate) address: Address,
    pub(crate) settings: RaftSettings,
    pub(crate) pool: Pool,
    pub(crate) outbox: Outbox,
    pub(crate) cache: Rc<RefCell<TailCache>>,
    pub(crate) credits: Credits,
    pub(crate) links: RefCell<Links>,
    pub(crate) counts: RefCell<RaftStats>,
    pub(crate) catch_up: Rc<Cell<usize>>,
    /// Groups that wait for their turn to read for a lagging follower, longest first.
    pub(crate) catch_up_queue: RefCell<Vec<GroupId>>,
    /// Groups that get every tick.
    pub(crate) awake: RefCell<BTreeSet<GroupId>>,
    /// Sleeping leaders that miss a follower, and call for it now and then.
    pub(crate) calling: RefCell<BTreeSet<GroupId>>,
    /// Sleeping groups whose logs are not yet at rest, and when each fell asleep.
    pub(crate) dozing: RefCell<BTreeMap<GroupId, Duration>>,
    /// A group that is still opening has a dead reference.
    groups: RefCell<BTreeMap<GroupId, Weak<Shared>>>,
}

impl GroupManager {
    /// Starts the manager's tasks, which run for as long as the core does.
    pub fn new(
        runtime: Rc<dyn Runtime>,
        address: Address,
        settings: RaftSettings,
        router: Rc<dyn Router>,
    ) -> Rc<GroupManager> {
        let settings = settings.normalised();
        let manager = Rc::new(GroupManager {
            runtime,
            address,
            pool: Pool::default(),
            outbox: Outbox::default(),
            cache: Rc::new(RefCell::new(TailCache::new(settings.tail_cache_bytes))),
            credits: Credits::new(settings.window_bytes),
            settings,
            links: RefCell::default(),
            counts: RefCell::default(),
            catch_up: Rc::default(),
            catch_up_queue: RefCell::default(),
            awake: RefCell::default(),
            calling: RefCell::default(),
            dozing: RefCell::default(),
            groups: RefCell::default(),
        });
        manager.runtime.spawn_in(Queue::Consensus, Box::pin(manager.clone().run_ticks()));
        let sender = manager.clone();
        manager.runtime.spawn_in(Queue::Consensus, Box::pin(async move { sender.outbox.run(&*router).await }));
        manager
    }

    /// Opens a replica. Of the machine's methods, only `restore` may be called before this returns.
    pub async fn open(self: &Rc<Self>, spec: GroupSpec, machine: Rc<dyn Machine>) -> Result<Group, OpenError> {
        if self.groups.borrow().contains_key(&spec.id) {
            return Err(OpenError::AlreadyOpen(spec.id));
        }
        self.groups.borrow_mut().insert(spec.id, Weak::new());
        let claim = Claim { manager: self, id: spec.id };
        let shared = Shared::open(self.clone(), spec, machine).await?;
        self.groups.borrow_mut().insert(claim.id, Rc::downgrade(&shared));
        Ok(Group(shared))
    }

    /// Takes a packet from another core. Whatever is malformed, or not for a replica here, is dropped.
    pub fn receive(&self, from: Address, packet: Packet) {
        if let Some(digest) = packet.ping {
            self.links.borrow_mut().receive_ping(from, digest);
        }
        for message in packet.messages {
            let sound = message.from.node == from.node && message.is_well_formed();
            let taken = sound
                && self
                    .group(message.group)
                    .is_some_and(|group| group.with(|it| replica::receive(it, from.core, message)));
            self.counts.borrow_mut().messages_dropped += u64::from(!taken);
        }
        self.give_turns(from);
        self.serve_catch_up_queue();
    }

    pub fn stats(&self) -> RaftStats {
        let groups = self.groups.borrow().values().filter(|group| group.strong_count() > 0).count();
        RaftStats {
            groups,
            sleeping_groups: groups.saturating_sub(self.awake.borrow().len()),
            cache_bytes: self.cache.borrow().synced_bytes(),
            catch_up_messages: self.catch_up.get(),
            flying_bytes: self.credits.flying_bytes(),
            ..*self.counts.borrow()
        }
    }

    pub(crate) fn forget(&self, id: GroupId) {
        self.groups.borrow_mut().remove(&id);
        self.dozing.borrow_mut().remove(&id);
        self.cache.borrow_mut().truncate(id, 0);
    }

    fn group(&self, id: GroupId) -> Option<Rc<Shared>> {
        self.groups.borrow().get(&id)?.upgrade()
    }

    /// Lets the groups that wait for credit send to `to`, while there is some.
    fn give_turns(&self, to: Address) {
        while let Some(id) = self.credits.next_turn(to) {
            if let Some(group) = self.group(id) {
                group.with(|replica| replica::take_credit(replica, to.node));
            }
        }
    }

    fn serve_catch_up_queue(&self) {
        while self.catch_up.get() < self.settings.catch_up_messages && !self.catch_up_queue.borrow().is_empty() {
            let id = self.catch_up_queue.borrow_mut().remove(0);
            if let Some(group) = self.group(id) {
                group.with(|replica| replica.read_for_lagging_followers(true));
            }
        }
    }

    /// Time is counted in ticks that really ran. After a stall of this core the missed ones are not made up for:
    /// the peers' messages were held up by the same stall.
    async fn run_ticks(self: Rc<Self>) {
        let settings = &self.settings;
        for tick in 1u64.. {
            self.runtime.sleep(settings.tick).await;
            let woken = self.links.borrow_mut().tick(settings.link_ticks());
            for (id, peer) in woken {
                if let Some(group) = self.group(id) {
                    group.with(|replica| replica.link_failed(peer));
                }
            }
            if tick.is_multiple_of(settings.heartbeat_ticks.into()) {
                for (peer, digest) in self.links.borrow().pings() {
                    self.outbox.ping(peer, digest);
                }
            }
            for group in self.groups_in(&self.awake) {
                group.with(|replica| replica.tick(tick));
            }
            if tick.is_multiple_of(settings.election_ticks.into()) {
                for group in self.groups_in(&self.calling) {
                    group.with(|replica| replica.call_absent_followers());
                }
                self.put_logs_to_rest();
            }
            self.credits.tick(2 * settings.election_ticks).into_iter().for_each(|to| self.give_turns(to));
            self.serve_catch_up_queue();
        }
    }

    fn put_logs_to_rest(&self) {
        let now = self.runtime.now();
        let is_due = |_: &GroupId, since: &mut Duration| now.saturating_sub(*since) >= self.settings.rest_after;
        let due: Vec<_> = self.dozing.borrow_mut().extract_if(.., is_due).take(RESTS_AT_ONCE).collect();
        for group in due.into_iter().filter_map(|(id, _)| self.group(id)) {
            group.spawn(|shared| async move { shared.rest().await });
        }
    }

    fn groups_in(&self, set: &RefCell<BTreeSet<GroupId>>) -> Vec<Rc<Shared>> {
        set.borrow().iter().filter_map(|&id| self.group(id)).collect()
    }
}

/// Frees a group's name if its opening fails or is given up.
struct Claim<'a> {
    manager: &'a GroupManager,
    id: GroupId,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if self.manager.group(self.id).is_none() {
            self.manager.forget(self.id);
        }
    }
}
