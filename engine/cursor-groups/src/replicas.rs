//! How a request finds a core's replica of a cursor group.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use weirline_core::{Core, Problem};
use weirline_replica::GroupId;

use crate::Replica;

pub(crate) struct Replicas {
    pub core: Rc<Core>,
    by_group: RefCell<BTreeMap<GroupId, Weak<Replica>>>,
}

impl Replicas {
    pub fn new(core: &Rc<Core>) -> Rc<Replicas> {
        Rc::new(Replicas { core: core.clone(), by_group: RefCell::default() })
    }

    pub fn insert(&self, replica: &Rc<Replica>) {
        let mut by_group = self.by_group.borrow_mut();
        by_group.retain(|_, known| known.strong_count() > 0);
        by_group.insert(replica.id, Rc::downgrade(replica));
    }

    pub fn all(&self) -> Vec<Rc<Replica>> {
        self.by_group.borrow().values().filter_map(Weak::upgrade).collect()
    }

    pub fn get(&self, group: GroupId) -> Result<Rc<Replica>, Problem> {
        self.by_group.borrow().get(&group).and_then(Weak::upgrade).ok_or_else(|| self.core.leaders.not_leader(group))
    }

    /// Ends once this core's view of the control group is as new as a caller's.
    pub async fn reach(&self, index: u64) -> Result<(), Problem> {
        let reached = self.core.runtime.timeout(self.core.settings.timing.lease(), self.core.view.reached(index));
        reached.await.ok_or_else(|| Problem::unavailable("the cursors' leader is behind the metadata log"))
    }
}
