//! The coordinator's own assignors. Each gives every subscribed partition to one member that subscribes to it.

use std::collections::{BTreeMap, BTreeSet};

use weirline_broker::service::cursors::{AssignedMember, TopicSizes};
use weirline_record::{PartitionId, TopicId};

use crate::{Assignment, Member};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Assignor {
    /// Evens the members' loads out, and moves as little as it can.
    Uniform,
    /// Cuts each topic into ranges, so that a member gets the same partitions of topics that are equally large.
    Range,
}

impl Assignor {
    pub fn named(name: &str) -> Option<Assignor> {
        [Assignor::Uniform, Assignor::Range].into_iter().find(|assignor| assignor.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Assignor::Uniform => "uniform",
            Assignor::Range => "range",
        }
    }

    /// The one that most members ask for.
    pub fn chosen_by<'a>(members: impl Iterator<Item = &'a Member>) -> Assignor {
        let wishes = members.filter_map(|member| Assignor::named(member.assigned.assignor.as_ref()?));
        let lead: i32 = wishes.map(|wish| if wish == Assignor::Range { 1 } else { -1 }).sum();
        if lead > 0 { Assignor::Range } else { Assignor::Uniform }
    }

    /// The next target of each member.
    pub fn assign(self, members: &[&AssignedMember]) -> Vec<Assignment> {
        let mut topics = BTreeMap::<TopicId, Subscribed>::new();
        for (at, member) in members.iter().enumerate() {
            for (&topic, &partitions) in &member.subscribed {
                let topic = topics.entry(topic).or_default();
                topic.partitions = topic.partitions.max(partitions);
                topic.members.push(at);
            }
        }
        match self {
            Assignor::Uniform => uniform(members, &topics),
            Assignor::Range => range(members.len(), &topics),
        }
    }
}

#[derive(Default)]
struct Subscribed {
    partitions: u32,
    members: Vec<usize>,
}

pub(crate) fn partitions_of(topics: &TopicSizes) -> impl Iterator<Item = (TopicId, PartitionId)> {
    topics.iter().flat_map(|(&topic, &partitions)| (0..partitions).map(move |at| (topic, PartitionId(at))))
}

fn range(members: usize, topics: &BTreeMap<TopicId, Subscribed>) -> Vec<Assignment> {
    let mut targets = vec![Assignment::new(); members];
    for (&topic, Subscribed { partitions, members }) in topics {
        let (each, more) = (partitions / members.len() as u32, partitions % members.len() as u32);
        let start = |rank: u32| rank * each + rank.min(more);
        for (&member, rank) in members.iter().zip(0..) {
            targets[member].extend((start(rank)..start(rank + 1)).map(|at| (topic, PartitionId(at))));
        }
    }
    targets
}

fn uniform(members: &[&AssignedMember], topics: &BTreeMap<TopicId, Subscribed>) -> Vec<Assignment> {
    let kept = |member: &&AssignedMember| {
        member.target.iter().copied().filter(|(topic, _)| member.subscribed.contains_key(topic)).collect()
    };
    let mut targets: Vec<Assignment> = members.iter().map(kept).collect();
    let taken: Assignment = targets.iter().flatten().copied().collect();
    // Those that few members can take go first.
    let mut by_choice: Vec<_> = topics.iter().collect();
    by_choice.sort_by_key(|(_, topic)| topic.members.len());
    for (&topic, Subscribed { partitions, members }) in by_choice {
        let free: Vec<_> =
            (0..*partitions).map(|at| (topic, PartitionId(at))).filter(|it| !taken.contains(it)).collect();
        if free.is_empty() {
            continue;
        }
        let mut loads: BTreeSet<_> = members.iter().map(|&member| (targets[member].len(), member)).collect();
        for partition in free {
            let (load, member) = loads.pop_first().expect("a topic is here for its subscribers");
            targets[member].insert(partition);
            loads.insert((load + 1, member));
        }
    }
    while even_out(members, &mut targets) {}
    targets
}

/// Moves partitions from the fullest members to the emptiest that can take them, and says whether any moved. Each move
/// lowers the sum of the loads' squares, so it comes to an end.
fn even_out(members: &[&AssignedMember], targets: &mut [Assignment]) -> bool {
    let mut loads: BTreeSet<_> = targets.iter().map(Assignment::len).zip(0..).collect();
    let mut has_moved = false;
    while let Some((load, giver)) = loads.pop_last() {
        let mut lighter = loads.iter().take_while(|(other, _)| other + 1 < load);
        let found = lighter.find_map(|&(other, taker): &(usize, usize)| {
            let last_of =
                |&topic| targets[giver].range((topic, PartitionId(0))..=(topic, PartitionId(u32::MAX))).next_back();
            Some((other, taker, *members[taker].subscribed.keys().find_map(last_of)?))
        });
        if let Some((other, taker, partition)) = found {
            targets[giver].remove(&partition);
            targets[taker].insert(partition);
            loads.remove(&(other, taker));
            loads.extend([(other + 1, taker), (load - 1, giver)]);
            has_moved = true;
        }
    }
    has_moved
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(topics: impl IntoIterator<Item = (u64, u32)>) -> AssignedMember {
        let subscribed = topics.into_iter().map(|(topic, partitions)| (TopicId(topic), partitions)).collect();
        AssignedMember { subscribed, ..AssignedMember::default() }
    }

    /// Gives how many partitions changed hands.
    fn assign(assignor: Assignor, members: &mut [AssignedMember]) -> usize {
        let targets = assignor.assign(&Vec::from_iter(&*members));
        let moved = members.iter().zip(&targets).map(|(member, target)| member.target.difference(target).count()).sum();
        members.iter_mut().zip(targets).for_each(|(member, target)| member.target = target);
        moved
    }

    #[test]
    fn each_partition_goes_to_one_subscriber_and_uniform_leaves_no_move_that_would_help() {
        let mut random = fastrand::Rng::with_seed(1);
        for assignor in [Assignor::Uniform, Assignor::Range] {
            let mut members = Vec::new();
            for _ in 0..300 {
                if members.len() > random.usize(..12) {
                    members.swap_remove(random.usize(..members.len()));
                } else {
                    members.push(member([(1, 1), (2, 7), (3, 12), (4, 30)].into_iter().filter(|_| random.bool())));
                }
                assign(assignor, &mut members);
                let wanted: Assignment = members.iter().flat_map(|it| partitions_of(&it.subscribed)).collect();
                let mut given: Vec<_> = members.iter().flat_map(|it| it.target.clone()).collect();
                given.sort();
                assert_eq!(given, Vec::from_iter(wanted));
                for (one, (topic, _)) in members.iter().flat_map(|it| it.target.iter().map(move |held| (it, held))) {
                    assert!(one.subscribed.contains_key(topic));
                    let mut rivals = members.iter().filter(|it| it.subscribed.contains_key(topic));
                    assert!(assignor == Assignor::Range || rivals.all(|it| it.target.len() + 1 >= one.target.len()));
                }
            }
        }
    }

    #[test]
    fn uniform_moves_only_the_share_of_a_new_member() {
        let mut members = Vec::new();
        for count in 1..=40 {
            members.push(member([(1, 100), (2, 20)]));
            assert_eq!(assign(Assignor::Uniform, &mut members), if count == 1 { 0 } else { 120 / count });
        }
        members.pop();
        assert_eq!(assign(Assignor::Uniform, &mut members), 0);
    }

    #[test]
    fn range_gives_a_member_the_same_partitions_of_equal_topics() {
        let mut members = vec![member([(1, 5), (2, 5)]); 2];
        assign(Assignor::Range, &mut members);
        let second: Vec<_> = members[1].target.iter().map(|(topic, partition)| (topic.0, partition.0)).collect();
        assert_eq!(second, [(1, 3), (1, 4), (2, 3), (2, 4)]);
    }
}
