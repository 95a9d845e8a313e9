//! Opening a replica: its log, the machine's last checkpoint, and the protocol's state that follows from them.

use std::rc::Rc;

use weirline_store::{Entry, HardState, Log, Options, ReadError, offline};

use super::Replica;
use super::apply::Applier;
use super::checkpoint_transfer::{CheckpointFetcher, CheckpointServer};
use super::context::Context;
use super::disk_health::DiskHealth;
use super::durability::Durability;
use super::election::Election;
use super::membership::Membership;
use super::peers::Peers;
use super::repair::Repair;
use super::replicate::Replication;
use super::sleep::Sleep;
use super::torn_tail::TornTail;
use crate::checkpoint::{Checkpoint, Summary};
use crate::entry;
use crate::error::OpenError;
use crate::group::{GroupSpec, Machine};
use crate::ids::GroupId;
use crate::manager::GroupManager;
use crate::members::Members;
use crate::raft_node::{RaftNode, Storage};

/// What the disk held, beside the log.
pub(super) struct Recovered {
    summary: Summary,
    /// Why the machine has no state for the start of the log.
    lost_checkpoint: Option<String>,
}

/// Opens the log, and restores `machine` from its checkpoint.
pub(super) async fn recover(
    manager: &GroupManager,
    spec: &GroupSpec,
    machine: &dyn Machine,
) -> Result<(Log, Recovered), OpenError> {
    if !spec.replica.is_valid() || spec.replica.node != manager.address.node {
        return Err(OpenError::Invalid("a replica belongs to the node that opens it, and nodes count from 1"));
    }
    if founders(spec).is_some_and(|founders| !founders.is_valid()) {
        return Err(OpenError::Invalid("a group needs at least one first voter, and nodes count from 1"));
    }
    let options = Options {
        segment_bytes: spec.segment_bytes,
        reserve_bytes: if spec.compact { 0 } else { manager.settings.reserve_bytes },
        hoped_free_bytes: if spec.compact { manager.settings.reserve_bytes / 64 } else { 0 },
        seed: manager.runtime.random(),
        // The release before must be able to open the control log until the migration is marked in it.
        aligns_large_entries: spec.id != GroupId::METADATA,
        pool: manager.pool.clone(),
        journal: spec.journal.clone(),
        is_patient: spec.compact,
    };
    let (log, recovery) = Log::open(spec.disk.clone(), &spec.directory, options).await?;

    let mut summary = Summary { position: Default::default(), timestamp_ms: 0, members: Members::default() };
    let mut lost_checkpoint = None;
    match recovery.checkpoint {
        Ok(Some(stored)) => {
            let checkpoint = Checkpoint::decode(stored.state).map_err(OpenError::Checkpoint)?;
            machine.restore(checkpoint.summary.position.index, checkpoint.machine).map_err(OpenError::Checkpoint)?;
            summary = checkpoint.summary;
        }
        Ok(None) => {}
        Err(damage) => lost_checkpoint = Some(damage.to_string()),
    }
    // While the log still starts at its first entry, a replay stands in for a lost checkpoint.
    let missing = || format!("{} has no checkpoint for the start of its log", spec.directory.display());
    let lost_checkpoint = (summary.position.index < log.base().index).then(|| lost_checkpoint.unwrap_or_else(missing));

    give_up_missing_entries(spec, &log, &summary).await?;
    recover_commit_index(&log, summary.position.index, manager.settings.message_bytes).await?;
    Ok((log, Recovered { summary, lost_checkpoint }))
}

fn founders(spec: &GroupSpec) -> Option<Members> {
    spec.bootstrap.clone().map(|voters| Members::new(voters, Vec::new()))
}

/// A replica does not lead while its log ends before its checkpoint, and waits for a leader to send the rest. A sole
/// voter is left so only by an offline repair, and would wait for ever.
async fn give_up_missing_entries(spec: &GroupSpec, log: &Log, summary: &Summary) -> Result<(), OpenError> {
    let (last, end) = (log.end(), summary.position);
    let is_short = last.index < end.index && last.term <= end.term && last.offset <= end.offset;
    if is_short && summary.members.voters == [spec.replica].into() {
        tracing::warn!(
            group = %spec.id, from = %last.offset, to = %end.offset,
            "the log ends before its checkpoint and there is no other voter; the events between count as lost"
        );
        offline::give_up_through(&*spec.disk, log, end).await?;
    }
    Ok(())
}

/// The stored commit index may lag. A leader proposes a change of members only when the one before is committed,
/// so all but the last in the log are. Without this, a replica could campaign among members two changes old, whose
/// majority need not overlap the current one.
async fn recover_commit_index(log: &Log, checkpoint_index: u64, read_bytes: usize) -> Result<(), OpenError> {
    let mut next = log.hard_state().commit.max(checkpoint_index).max(log.base().index) + 1;
    let mut last_change = None;
    while next <= log.last_index() {
        let entries = match log.read(next..log.last_index() + 1, read_bytes).await {
            Ok(entries) => entries,
            Err(ReadError::Damaged(_)) => Vec::new(),
            Err(error) => return Err(OpenError::Read(error.into())),
        };
        for change in entries.iter().filter(|entry| entry.kind == entry::MEMBERS) {
            if let Some(commit) = last_change.replace(change.index) {
                log.set_hard_state(HardState { commit, ..log.hard_state() });
            }
        }
        next = entries.last().map_or(next, |last| last.index) + 1;
    }
    Ok(())
}

pub(super) fn assemble(context: Context, Recovered { summary, lost_checkpoint }: Recovered) -> Replica {
    let context = Rc::new(context);
    let applier = Applier::new(context.clone(), summary.position);
    let storage = Storage::new(context.manager.cache.clone(), context.group, context.log.clone());
    Replica {
        raft: RaftNode::new(context.id, context.settings(), storage, &summary.members, applier.applied().index),
        applier,
        disk: DiskHealth::new(context.clone()),
        snapshots: Default::default(),
        members: Membership::new(context.id, summary.members),
        peers: Peers::new(context.clone()),
        leader: None,
        replication: Replication::new(context.clone()),
        durability: Durability::new(context.clone()),
        election: Election::new(context.clone()),
        sleep: Sleep::new(context.clone()),
        torn_tail: TornTail::new(context.clone()),
        repair: Repair::new(context.clone(), lost_checkpoint),
        server: CheckpointServer::new(context.clone()),
        fetcher: CheckpointFetcher::new(context.clone()),
        newest_ms: context.log.newest_ms().max(summary.timestamp_ms),
        fence: None,
        closed: false,
        context,
    }
}

/// Starts the log, if it is empty and `spec` names founders. Every founder writes the same first entry, so it is
/// committed from the start, and a replica that begins empty learns the founders from it.
pub(super) fn found(replica: &mut Replica, spec: &GroupSpec) {
    let Some(founders) = founders(spec).filter(|_| replica.context.log.last_index() == 0) else { return };
    let first = Entry { index: 1, term: 1, kind: entry::MEMBERS, data: founders.encode(), ..Default::default() };
    replica.raft.bypass().found(&first);
    replica.adopt_members(founders);
    if spec.bootstrap.iter().flatten().next() == Some(&spec.replica) {
        replica.election.be_eager();
    }
}
