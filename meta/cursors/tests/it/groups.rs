//! The consumer groups of a cursor group, one command at a time.

use weirline_cursors::*;
use weirline_record::{PartitionId, TenantId, TopicId};

const ID: ConsumerGroupId = ConsumerGroupId(1);
const TENANT: TenantId = TenantId(1);

fn commit(state: &mut State, revision: u64, topic: u64, offset: Option<i64>) -> Outcome {
    let committed = offset.map(|offset| Committed { offset, metadata: "kept".into(), ..Committed::default() });
    let (header, commits) = (Header::default(), [((TopicId(topic), PartitionId(0)), committed)].into());
    let write = GroupWrite { id: ID, tenant: TENANT, revision, header, members: Vec::new(), commits };
    state.apply(Command::decode(&Command::Groups(GroupCommand::Write(Box::new(write))).encode()).unwrap())
}

#[test]
fn write_that_was_judged_by_another_revision_changes_nothing() {
    let mut state = State::default();
    assert_eq!([commit(&mut state, 0, 1, Some(5)), commit(&mut state, 1, 1, Some(6))], [Outcome::Done, Outcome::Done]);
    let before = state.clone();
    for revision in [0, 1, 3] {
        assert_eq!(commit(&mut state, revision, 1, Some(2)), Outcome::Refused(Refusal::OldRevision));
    }
    assert_eq!(state, before);
}

#[test]
fn tenants_bytes_follow_its_commits_also_through_a_backup() {
    let mut state = State::default();
    commit(&mut state, 0, 1, Some(1));
    let one = state.groups.bytes_of(TENANT);
    for (revision, topic, offset) in [(1, 1, Some(2)), (2, 2, Some(1)), (3, 3, Some(1)), (4, 3, None)] {
        commit(&mut state, revision, topic, offset);
    }
    assert_eq!(state.groups.bytes_of(TENANT), 2 * one);
    let mut restored = State::default();
    state.clone().into_parts().into_iter().for_each(|part| drop(restored.apply(Command::Seed(part))));
    assert_eq!(restored, state);
    state.apply(Command::Groups(GroupCommand::Forget { groups: Vec::new(), topics: vec![TopicId(1)] }));
    assert_eq!(state.groups.bytes_of(TENANT), one);
    state.apply(Command::Groups(GroupCommand::Forget { groups: vec![ID], topics: Vec::new() }));
    assert_eq!(state, State::default());
}
