//! What a core's leaders have sent to each core of another node and not had acknowledged, in bytes.
//!
//! The groups of a link share one window, and take turns once it is full. So the transport's queue and the follower's
//! backlog for its disk are both bounded, and nothing need be dropped. A slow link costs the others nothing.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use rustc_hash::FxHashSet;
use weirline_record::Address;

use crate::ids::GroupId;

/// How many windows of a link may be written off.
const STALLED_WINDOWS: usize = 3;

pub(crate) struct Credits {
    window_bytes: usize,
    links: RefCell<BTreeMap<Address, Rc<Link>>>,
}

#[derive(Default)]
struct Link {
    flying_bytes: Cell<usize>,
    /// What flew in an earlier era, and no longer counts against the window.
    stalled_bytes: Cell<usize>,
    era: Cell<u64>,
    /// How long groups have waited while no credit came back.
    stuck_ticks: Cell<u32>,
    /// The groups that wait, longest first and as a set.
    waiting: RefCell<(VecDeque<GroupId>, FxHashSet<GroupId>)>,
}

/// Bytes of a link's window, until it is dropped.
pub(crate) struct Credit {
    link: Rc<Link>,
    era: u64,
    bytes: usize,
}

impl Credit {
    pub fn is_written_off(&self) -> bool {
        self.era != self.link.era.get()
    }
}

impl Drop for Credit {
    fn drop(&mut self) {
        let account = if self.is_written_off() { &self.link.stalled_bytes } else { &self.link.flying_bytes };
        account.update(|bytes| bytes - self.bytes);
        self.link.stuck_ticks.set(0);
    }
}

impl Credits {
    pub fn new(window_bytes: usize) -> Credits {
        Credits { window_bytes, links: RefCell::default() }
    }

    fn link(&self, to: Address) -> Rc<Link> {
        self.links.borrow_mut().entry(to).or_default().clone()
    }

    /// Whether `group` may send a message now. If not, it gets a turn later. Unless it `has_turn`, it goes behind those
    /// that already wait.
    pub fn ask(&self, to: Address, group: GroupId, has_turn: bool) -> bool {
        let link = self.link(to);
        let (order, members) = &mut *link.waiting.borrow_mut();
        let may_send = link.flying_bytes.get() < self.window_bytes && (has_turn || order.is_empty());
        if !may_send && members.insert(group) {
            order.push_back(group);
        }
        may_send
    }

    /// Reads from disk have turns of their own, and so a little room that the others leave.
    pub fn has_room_for_read(&self, to: Address) -> bool {
        self.link(to).flying_bytes.get() < self.window_bytes + self.window_bytes / 4
    }

    pub fn take(&self, to: Address, bytes: usize) -> Credit {
        let link = self.link(to);
        link.flying_bytes.update(|flying| flying + bytes);
        Credit { era: link.era.get(), link, bytes }
    }

    /// The group that has waited longest for `to`, if there is room.
    pub fn next_turn(&self, to: Address) -> Option<GroupId> {
        let link = self.links.borrow().get(&to).cloned()?;
        let (order, members) = &mut *link.waiting.borrow_mut();
        order.pop_front_if(|_| link.flying_bytes.get() < self.window_bytes).inspect(|group| {
            members.remove(group);
        })
    }

    /// Gives the links that groups wait for. A window that has been stuck for `limit_ticks` is written off: it may be
    /// held by replicas on a disk that hangs, while the follower's other disks are well.
    pub fn tick(&self, limit_ticks: u32) -> Vec<Address> {
        let mut awaited = Vec::new();
        self.links.borrow_mut().retain(|&to, link| {
            if link.waiting.borrow().0.is_empty() {
                return Rc::strong_count(link) > 1;
            }
            link.stuck_ticks.update(|ticks| ticks.saturating_add(1));
            if link.stuck_ticks.get() >= limit_ticks && link.stalled_bytes.get() < STALLED_WINDOWS * self.window_bytes {
                link.stalled_bytes.update(|stalled| stalled + link.flying_bytes.take());
                link.era.update(|era| era + 1);
                link.stuck_ticks.set(0);
            }
            awaited.push(to);
            true
        });
        awaited
    }

    pub fn flying_bytes(&self) -> usize {
        self.links.borrow().values().map(|link| link.flying_bytes.get() + link.stalled_bytes.get()).sum()
    }
}
