//! What a replica reports of itself.

use weirline_record::Offset;

use super::Replica;
use crate::group::Status;
use crate::ids::ReplicaId;
use crate::members::Members;

pub(crate) fn status(replica: &Replica) -> Status {
    let Replica { context, raft, members, peers, leader, torn_tail, .. } = replica;
    let is_in_sync = |id| leader.as_ref().is_some_and(|leader| leader.is_in_sync(id, raft, peers));
    Status {
        voters: members.current.voters.iter().copied().collect(),
        learners: members.current.learners.iter().copied().collect(),
        members_are_new: members.is_new,
        in_sync: members.current.all().filter(|&id| is_in_sync(id)).collect(),
        stored_bytes: context.log.stored_bytes(),
        last_index: context.log.last_index(),
        commit_index: raft.commit_index(),
        asleep: replica.sleep.is_asleep(),
        disk_full: replica.disk.is_full(),
        recovering: replica.is_recovering(),
        unheard: if raft.leader().is_none() { torn_tail.unheard_voters(members) } else { Vec::new() },
    }
}

/// What [`crate::Machine::changed`] reports on.
#[derive(Default)]
pub(crate) struct Outlook {
    leader: Option<ReplicaId>,
    term: u64,
    ready: bool,
    members: Members,
    start_offset: Offset,
    fault: Option<String>,
}

impl Outlook {
    /// Brings it up to date, and tells whether it was not.
    pub fn refresh(&mut self, replica: &Replica) -> bool {
        let (leader, term, ready) = (replica.raft.leader(), replica.raft.term(), replica.is_ready_leader());
        let start_offset = replica.context.log.base().offset;
        let same = (leader, term, ready, start_offset) == (self.leader, self.term, self.ready, self.start_offset)
            && replica.members.current == self.members
            && replica.fault() == self.fault.as_deref();
        if !same {
            let (members, fault) = (replica.members.current.clone(), replica.fault().map(str::to_owned));
            *self = Outlook { leader, term, ready, members, start_offset, fault };
        }
        !same
    }
}
