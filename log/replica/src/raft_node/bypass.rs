//! Every change to Raft's state that does not go through a call of `RawNode`, each with the reason why it cannot.
//!
//! These use fields and methods that `raft` 0.7 makes public without promising much. Read them against its source
//! before moving to another version.

use raft::eraftpb::Message;
use raft::{INVALID_ID, ProgressState, Raft, ReadState};
use weirline_store::Entry;

use super::storage::Storage;
use super::translate;
use crate::ids::ReplicaId;

pub(crate) struct Bypass<'a>(pub(super) &'a mut Raft<Storage>);

impl Bypass<'_> {
    /// Takes a leader's next index with an empty entry, and sends nothing. The real one goes straight to the log, which
    /// must count it before the next proposal is given its offset and its room.
    ///
    /// `RawNode::propose` copies the payload. A stepped proposal is sent at once in a message of its own, so a burst
    /// would fill a follower's window with small messages. And `propose_conf_change` needs its own protobuf as the
    /// entry's data, where our logs hold the whole list of members.
    pub(super) fn append_placeholder(self, changes_members: bool) {
        assert!(self.0.append_entry(&mut [Default::default()]), "uncommitted entries have no limit");
        if changes_members {
            self.0.pending_conf_index = self.0.raft_log.last_index();
        }
    }

    /// Sends a follower its next message of entries, or the commit index.
    ///
    /// It follows proposals, once for many of them. It also follows a read from disk: `on_entries_fetched`
    /// needs a context that does not tell which follower it is for, and followers take turns at the disk.
    pub(super) fn send_append(self, to: ReplicaId) {
        self.0.send_append(to.raft_id());
    }

    /// Lets entries flow to a follower that has said that it holds all before its next one.
    ///
    /// Raft waits for an answer that tells of more than it knew, which a message without entries cannot bring.
    pub fn end_probe(self, follower: ReplicaId, its_index: u64) {
        let progress = self.0.mut_prs().get_mut(follower.raft_id());
        if let Some(progress) = progress.filter(|it| it.state == ProgressState::Probe && it.next_idx == its_index + 1) {
            progress.become_replicate();
        }
    }

    /// Starts an empty log with an entry that is committed from the start.
    ///
    /// `RawNode` expects to find such an entry synced, and a new group would then wait for its disk before it opens.
    pub fn found(self, first: &Entry) {
        self.0.become_follower(self.0.term.max(first.term), INVALID_ID);
        self.0.raft_log.append(&[translate::entry_to_raft(first)]);
        self.0.raft_log.commit_to(first.index);
    }

    /// Stops leading or campaigning, in the same term.
    ///
    /// `RawNode` can only hand over to a voter that answers. A leader whose disk has failed cannot wait for that.
    pub fn become_follower(self) {
        self.0.become_follower(self.0.term, INVALID_ID);
    }

    /// Counts one more tick without a word from a leader, and returns their number.
    ///
    /// `RawNode::tick` would also campaign: at a time drawn from the thread's random source, which no seed replays,
    /// and though the log is damaged or has a torn tail.
    pub fn tick_silence(self) -> u32 {
        self.0.election_elapsed += 1;
        u32::try_from(self.0.election_elapsed).unwrap_or(u32::MAX)
    }

    /// `RawNode` knows of no silence but its own ticks, and a sleeping group gets none.
    pub fn set_silence(self, ticks: u32) {
        self.0.election_elapsed = ticks as usize;
    }

    /// `RawNode` forgets a silent leader only by campaigning, and has no message for one that resigns.
    pub fn forget_leader(self) {
        self.0.leader_id = INVALID_ID;
    }

    /// Begins a leader's check of its majority anew. `RawNode` would count what the followers said before a sleep.
    pub fn restart_quorum_check(self) {
        self.0.election_elapsed = 0;
        let own_id = self.0.id;
        self.0.mut_prs().quorum_recently_active(own_id);
    }

    /// Forgets what a follower acknowledged, and probes it from `next_index`.
    ///
    /// Raft assumes that what was acknowledged is never lost, and a torn tail may have been.
    pub fn rewind(self, follower: ReplicaId, next_index: u64) {
        if let Some(progress) = self.0.mut_prs().get_mut(follower.raft_id()) {
            progress.matched = 0;
            progress.become_probe();
            progress.next_idx = next_index;
        }
    }

    /// `RawNode` keeps a record of every ready until all before it are synced. Heartbeats and reads would add records
    /// without end while a disk is full or hangs.
    pub(super) fn take_messages_and_reads(self) -> (Vec<Message>, Vec<ReadState>) {
        (std::mem::take(&mut self.0.msgs), std::mem::take(&mut self.0.read_states))
    }
}
