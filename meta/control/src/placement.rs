//! Decides which nodes hold and lead each partition.
//!
//! These are a proposer's functions: they read the state and give the contents of a command. Repeating [`moves`] and
//! applying its result ends with no active node holding or leading two partitions more than another could take over.
//! A node that is short of space gets a replica only where no other could take it, and keeps those that it has.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use weirline_record::NodeId;
use weirline_replica::{GroupId, ReplicaId};

use crate::census::Census;
use crate::{Member, Partition, SYSTEM_TENANT, Standing, State, Topic, TopicKind};

/// How many partitions may be copying data at once, so that a move leaves room for producers.
const MOVES_AT_ONCE: usize = 16;

#[derive(Clone, Copy)]
struct Load {
    held: usize,
    led: usize,
    up: bool,
    /// As many as its descriptors are enough for, beside the internal topics.
    most: usize,
    /// Its free bytes, if it is short of space.
    scant: Option<u64>,
}

impl Load {
    /// Lower for a node that is to be preferred.
    fn want_of_space(&self) -> Option<Reverse<u64>> {
        self.scant.map(Reverse)
    }
}

/// Whether a node, or a device, is short of space: it has less than a quarter of the mean of `all`, which includes it.
pub fn is_short_of_space(free_bytes: u64, all: impl Iterator<Item = u64>) -> bool {
    let (count, sum) = all.fold((0, 0), |(count, sum): (u128, u128), bytes| (count + 1, sum + u128::from(bytes)));
    u128::from(free_bytes) * 4 * count < sum
}

/// An internal topic carries little, so it does not stand in for a share of users' partitions.
fn weight(topic: &Topic) -> isize {
    (topic.tenant != SYSTEM_TENANT).into()
}

/// The logs of delivery stay beside the partitions that they were made for, until a node of theirs has to go.
fn is_balanced(topic: &Topic) -> bool {
    topic.kind == TopicKind::Events
}

/// The load of each active node.
struct Loads(BTreeMap<NodeId, Load>);

impl Loads {
    fn of(state: &State) -> Loads {
        let active = state.members.values().filter(|member| member.standing == Standing::Active);
        let census = state.topics.census();
        let internal = census.partitions.of(SYSTEM_TENANT);
        let load = |member: &Member| {
            let most = usize::try_from(member.profile.most_replicas()).unwrap_or(usize::MAX).saturating_sub(internal);
            let (held, led) = (census.held.of(member.id), census.led.of(member.id));
            let all = active.clone().filter_map(|member| member.free_bytes);
            let scant = member.free_bytes.filter(|&bytes| is_short_of_space(bytes, all));
            (member.id, Load { held, led, up: member.session.is_some(), most, scant })
        };
        Loads(active.clone().map(load).collect())
    }

    /// Whether the sums alone show that no partition of a user would be moved.
    fn are_even(&self, census: &Census) -> bool {
        let (all, up) = (self.0.values(), self.0.values().filter(|load| load.up));
        let with_room = up.clone().filter(|load| load.held < load.most && load.scant.is_none());
        let is_close = |least: Option<usize>, most: Option<usize>| least.zip(most).is_none_or(|(a, b)| b <= a + 1);
        census.held.keys().all(|node| self.0.contains_key(&node))
            && census.surplus == 0
            && census.short.keys().all(|replicas| replicas >= self.0.len())
            && is_close(with_room.map(|load| load.held).min(), up.map(|load| load.held).max())
            && is_close(all.clone().map(|load| load.led).min(), all.map(|load| load.led).max())
    }

    fn count(&mut self, nodes: &[NodeId], by: isize) {
        for (rank, node) in nodes.iter().enumerate() {
            if let Some(load) = self.0.get_mut(node) {
                load.held = load.held.strict_add_signed(by);
                load.led = load.led.strict_add_signed(if rank == 0 { by } else { 0 });
            }
        }
    }

    /// The node outside `taken` with the least of `measure`, one that is up by preference.
    fn least<K: Ord>(&self, taken: &[NodeId], measure: impl Fn(&Load) -> K) -> Option<(NodeId, Load)> {
        let free = self.0.iter().filter(|(node, _)| !taken.contains(node));
        free.min_by_key(|(_, load)| (!load.up, measure(load))).map(|(node, load)| (*node, *load))
    }

    /// A node that is up and could take one more replica beside `nodes`.
    fn spare(&self, nodes: &[NodeId]) -> Option<(NodeId, Load)> {
        self.least(nodes, |load| (load.held >= load.most, load.want_of_space(), load.held))
            .filter(|(_, load)| load.up && load.held < load.most)
    }
}

/// The nodes for each partition of a new topic, the preferred leader first.
pub fn for_new_topic(state: &State, partitions: u32, replicas: u32) -> Vec<Vec<NodeId>> {
    let mut loads = Loads::of(state);
    // Those that must hold every partition anyway take their turns at leading.
    let mut by_space: Vec<&mut Load> = loads.0.values_mut().collect();
    by_space.sort_by_key(|load| (!load.up, load.want_of_space()));
    by_space.into_iter().take(replicas as usize).for_each(|load| load.scant = None);
    let mut place = || {
        let first = loads.least(&[], |load| (load.want_of_space(), load.led, load.held));
        let mut nodes: Vec<NodeId> = first.iter().map(|(node, _)| *node).collect();
        while nodes.len() < replicas as usize
            && let Some((node, _)) = loads.least(&nodes, |load| (load.want_of_space(), load.held))
        {
            nodes.push(node);
        }
        // A copy on a draining node is better than an acknowledgement that rests on fewer than were asked for.
        let draining = state.members.values().filter(|member| member.standing == Standing::Draining);
        nodes.extend(draining.map(|member| member.id).take((replicas as usize).saturating_sub(nodes.len())));
        loads.count(&nodes, 1);
        nodes
    };
    (0..partitions).map(|_| place()).collect()
}

/// The next reassignments, as `(group, version, nodes)`; none once all is balanced.
pub fn moves(state: &State) -> Vec<(GroupId, u32, Vec<NodeId>)> {
    if Loads::of(state).are_even(&state.topics.census()) {
        return moves_among(state, state.topics.of_tenant(SYSTEM_TENANT));
    }
    moves_among(state, state.topics.all())
}

pub(crate) fn moves_among<'a>(
    state: &State,
    topics: impl Iterator<Item = &'a Rc<Topic>>,
) -> Vec<(GroupId, u32, Vec<NodeId>)> {
    let mut loads = Loads::of(state);
    let is_up = |node: &NodeId| state.is_live(*node);
    // A move that waits for a node that is down copies nothing, so it holds no other back.
    let is_copying = |group: &&GroupId| state.topics.partition(**group).is_some_and(|it| it.nodes().iter().all(is_up));
    let mut copying = state.topics.census().moving.iter().filter(is_copying).count();
    let mut moves = Vec::new();
    for (group, topic, partition) in topics.flat_map(|topic| state.topics.partitions_of(topic)) {
        let before = partition.nodes();
        let mut nodes = before.clone();
        loads.count(&before, -weight(topic));
        if copying < MOVES_AT_ONCE {
            choose_holders(state, &loads, (topic, partition), &mut nodes);
            copying += usize::from(nodes != before);
        }
        if is_balanced(topic) || !loads.0.contains_key(&nodes[0]) {
            choose_leader(&loads, &mut nodes);
        }
        loads.count(&nodes, weight(topic));
        if nodes != before {
            moves.push((group, partition.version, nodes));
        }
    }
    moves
}

/// `loads` leaves this partition out.
fn choose_holders(state: &State, loads: &Loads, (topic, partition): (&Topic, &Partition), nodes: &mut Vec<NodeId>) {
    let wanted = topic.settings.replicas as usize;
    let standing = |node: NodeId| state.members.get(&node).map_or(Standing::Removing, |member| member.standing);
    for at in (0..nodes.len()).rev() {
        match (standing(nodes[at]), loads.spare(nodes)) {
            (Standing::Active, _) => {}
            (_, Some((spare, _))) => nodes[at] = spare,
            // A node that is only down will come back to take the replica: shrink when there is truly no other.
            (Standing::Removing, None) if nodes.len() > 1 && loads.least(nodes, |_| ()).is_none() => {
                nodes.remove(at);
            }
            _ => {}
        }
    }
    if partition.moving {
        return;
    }
    while let Some((spare, _)) = loads.spare(nodes).filter(|_| nodes.len() < wanted) {
        nodes.push(spare);
    }
    // A node that is down keeps its replicas, and a group that is short of a voter is left alone.
    if !nodes.iter().all(|node| loads.0.get(node).is_some_and(|load| load.up)) {
        return;
    }
    let fullest = |nodes: &[NodeId]| (0..nodes.len()).max_by_key(|&at| loads.0[&nodes[at]].held).expect("has a node");
    while nodes.len() > wanted {
        nodes.remove(fullest(nodes));
    }
    let at = fullest(nodes);
    let is_better = |load: &Load| load.scant.is_none() && load.held < loads.0[&nodes[at]].held;
    if let Some((spare, _)) = loads.spare(nodes).filter(|(_, load)| is_balanced(topic) && is_better(load)) {
        nodes[at] = spare;
    }
}

/// Puts first the holder that should lead. `loads` leaves this partition out.
fn choose_leader(loads: &Loads, nodes: &mut [NodeId]) {
    let led = |node: &NodeId| loads.0.get(node).map_or(usize::MAX, |load| load.led);
    let best = (0..nodes.len()).min_by_key(|&at| led(&nodes[at])).expect("a partition has a node");
    nodes.swap(0, best);
}

/// The voters and learners that the metadata group should have, given the `current` voters. Every member has a replica;
/// three vote, or five in a cluster of five or more.
pub fn metadata_members(state: &State, current: &[ReplicaId]) -> (Vec<ReplicaId>, Vec<ReplicaId>) {
    let mut members: Vec<_> = state.members.values().collect();
    // Where there is a choice, as when five voters become three, those that are up get the votes.
    members.sort_by_key(|m| {
        (m.standing == Standing::Removing, !current.contains(&m.metadata_replica()), m.session.is_none(), m.id)
    });
    let staying = members.iter().filter(|member| member.standing != Standing::Removing).count();
    let mut voters: Vec<ReplicaId> = members.iter().map(|member| member.metadata_replica()).collect();
    let learners = voters.split_off(if staying >= 5 { 5 } else { staying.min(3) });
    (voters, learners)
}
