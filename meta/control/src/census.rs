//! Sums over all partitions, and which of them have changed, so that a change to a few costs no walk over all.
//!
//! All of it follows from the topics, so none of it is stored.

use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use weirline_record::{NodeId, TenantId, TopicId};
use weirline_replica::GroupId;

use crate::{Partition, SYSTEM_TENANT, Topic};

type ById = BTreeMap<TopicId, Rc<Topic>>;

fn find(topics: &ById, group: GroupId) -> Option<(&Topic, &Partition)> {
    let topic = topics.get(&group.topic)?;
    Some((topic, topic.partitions.get(group.partition.0 as usize)?))
}

/// How many there are of each key. A key of which there are none is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts<K>(BTreeMap<K, usize>);

impl<K: Copy + Ord> Counts<K> {
    pub(crate) fn of(&self, key: K) -> usize {
        self.0.get(&key).copied().unwrap_or(0)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = K> {
        self.0.keys().copied()
    }

    fn add(&mut self, key: K, by: isize) {
        match self.of(key).strict_add_signed(by) {
            0 => self.0.remove(&key),
            count => self.0.insert(key, count),
        };
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Census {
    pub(crate) partitions: Counts<TenantId>,
    /// Every replica that may hold data.
    pub(crate) stored: Counts<NodeId>,
    pub(crate) moving: BTreeSet<GroupId>,
    /// The partitions that are moving, or have a replica that has not begun.
    pub(crate) unsettled: usize,
    /// The replicas that a node should have. This and the rest leave the internal topics out.
    pub(crate) held: Counts<NodeId>,
    /// The partitions that a node should lead.
    pub(crate) led: Counts<NodeId>,
    /// The partitions with fewer replicas than their topic asks for, by how many they have.
    pub(crate) short: Counts<usize>,
    /// The partitions with more.
    pub(crate) surplus: usize,
}

impl Census {
    /// `by` is 1 or -1.
    fn count(&mut self, group: GroupId, (topic, partition): (&Topic, &Partition), by: isize) {
        self.partitions.add(topic.tenant, by);
        partition.holders().for_each(|replica| self.stored.add(replica.id.node, by));
        if partition.moving && by > 0 {
            self.moving.insert(group);
        } else {
            self.moving.remove(&group);
        }
        if partition.moving || partition.holders().any(|replica| !replica.begun) {
            self.unsettled = self.unsettled.strict_add_signed(by);
        }
        if topic.tenant == SYSTEM_TENANT {
            return;
        }
        partition.replicas.iter().for_each(|replica| self.held.add(replica.id.node, by));
        partition.replicas.iter().take(1).for_each(|replica| self.led.add(replica.id.node, by));
        let (replicas, wanted) = (partition.replicas.len(), topic.settings.replicas as usize);
        if replicas < wanted {
            self.short.add(replicas, by);
        } else if replicas > wanted {
            self.surplus = self.surplus.strict_add_signed(by);
        }
    }
}

/// What some commands did to the partitions.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Those that were made or deleted, or whose replicas changed, in order.
    pub placed: Vec<GroupId>,
    /// Those that have another recorded leader.
    pub led: Vec<GroupId>,
}

/// Enough of a partition to tell whether it has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Mark {
    /// `None` if there is no such partition.
    placement: Option<(u32, u32, bool)>,
    leader: Option<(NodeId, u64)>,
}

impl Mark {
    fn of(found: Option<(&Topic, &Partition)>) -> Mark {
        let mark = |(_, it): (_, &Partition)| Mark {
            placement: Some((it.version, it.last_incarnation, it.moving)),
            leader: it.leader,
        };
        found.map(mark).unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Books {
    /// Taken at its first use. The partitions beside it have been touched since the last, and are not in its sums.
    census: RefCell<Option<(Census, BTreeSet<GroupId>)>>,
    /// How each was before it was touched.
    touched: BTreeMap<GroupId, Mark>,
    pub(crate) visits: Cell<u64>,
}

impl Books {
    /// Call it before a partition is made, changed or deleted.
    pub(crate) fn touch(&mut self, topics: &ById, group: GroupId) {
        let before = find(topics, group);
        self.touched.entry(group).or_insert(Mark::of(before));
        if let Some((census, uncounted)) = self.census.get_mut()
            && uncounted.insert(group)
            && let Some(before) = before
        {
            census.count(group, before, -1);
        }
    }

    pub(crate) fn census(&self, topics: &ById) -> Ref<'_, Census> {
        if self.census.borrow().as_ref().is_none_or(|(_, uncounted)| !uncounted.is_empty()) {
            let all = || (Census::default(), topics.values().flat_map(|topic| topic.groups()).collect());
            let (mut census, uncounted) = self.census.take().unwrap_or_else(all);
            self.visits.update(|visits| visits + uncounted.len() as u64);
            for group in uncounted {
                find(topics, group).into_iter().for_each(|found| census.count(group, found, 1));
            }
            self.census.replace(Some((census, BTreeSet::new())));
        }
        Ref::map(self.census.borrow(), |census| &census.as_ref().expect("it was just taken").0)
    }

    pub(crate) fn take_changes(&mut self, topics: &ById) -> Changes {
        let mut changes = Changes::default();
        for (group, before) in std::mem::take(&mut self.touched) {
            let now = Mark::of(find(topics, group));
            changes.placed.extend((now.placement != before.placement).then_some(group));
            changes.led.extend((now.leader != before.leader).then_some(group));
        }
        changes
    }
}
