//! The three tasks of a replica, which do all its waiting. An idle replica's tasks cost nothing.
//!
//! The driver feeds the machine, the writer flushes, and upkeep does the store's slow work beside them. Only these
//! tasks hold the machine, so a machine may hold its [`crate::Group`] without keeping both alive for ever.

use std::rc::Rc;

use weirline_store::{Entry, WriteError};

use crate::checkpoint::Checkpoint;
use crate::group::Machine;
use crate::replica::{Install, Next, Outlook, Replica, Shared};

pub(crate) async fn drive(shared: Rc<Shared>, machine: Rc<dyn Machine>) {
    let mut outlook = Outlook::default();
    loop {
        shared.signals.driver.wait().await;
        if shared.replica().is_closed() {
            return;
        }
        shared.with(Replica::advance);
        // A new leader's machine hears of the term before it is given entries, and of readiness before callers do.
        if outlook.refresh(&shared.replica()) {
            machine.changed();
        }
        let next = shared.replica().next_to_apply();
        let entries = match next {
            Next::Nothing => Vec::new(),
            Next::Entries(entries) => entries,
            Next::OnDisk(range) => match shared.read_entries(range).await {
                Ok(entries) => entries,
                Err(_) => {
                    shared.pause().await;
                    shared.signals.driver.raise();
                    continue;
                }
            },
        };
        let moved_silently = apply(&shared, &*machine, &entries);
        if !shared.replica().is_closed() && (outlook.refresh(&shared.replica()) | moved_silently) {
            machine.changed();
        }
        shared.with(Replica::answer_applied);
        take_checkpoints(&shared, &*machine);
        if !entries.is_empty() {
            drop(entries);
            if shared.replica().has_more_to_apply() {
                shared.manager.runtime.yield_now().await;
                shared.signals.driver.raise();
            }
            shared.with(Replica::advance);
        }
    }
}

/// Tells whether events became readable that the machine was not given.
fn apply(shared: &Shared, machine: &dyn Machine, entries: &[Entry]) -> bool {
    let mut moved_silently = false;
    for entry in entries {
        let before = shared.replica().applier.applied();
        match shared.with(|replica| replica.start_applying(entry)) {
            None => break,
            Some(false) => moved_silently |= entry.end_offset() != before.offset,
            Some(true) => {
                if let Err(cause) = machine.apply(entry) {
                    shared.with(|replica| replica.fail_applying(before, &cause));
                }
            }
        }
    }
    moved_silently
}

fn checkpoint(shared: &Shared, machine: &dyn Machine) -> Option<Checkpoint> {
    let summary = shared.replica().summary()?;
    Some(Checkpoint::new(summary, &machine.checkpoint()))
}

fn take_checkpoints(shared: &Shared, machine: &dyn Machine) {
    if shared.replica().wants_checkpoint()
        && let Some(checkpoint) = checkpoint(shared, machine)
    {
        shared.log.checkpoint(checkpoint.summary.position.index, checkpoint.encoded);
        shared.signals.upkeep.raise();
    }
    if shared.replica().is_checkpoint_asked_for() {
        let checkpoint = checkpoint(shared, machine);
        shared.with(|replica| replica.publish_checkpoint(checkpoint));
    }
}

/// One flush at a time. Whatever is queued meanwhile goes into the next: that is the group commit.
pub(crate) async fn write(shared: Rc<Shared>, machine: Rc<dyn Machine>) {
    loop {
        shared.signals.writer.wait().await;
        if shared.replica().is_stopped() {
            return;
        }
        let pending = shared.replica().snapshots.pending_install().cloned();
        if let Some(pending) = pending {
            install(&shared, &*machine, pending).await;
            shared.signals.writer.raise();
            continue;
        }
        let Some(flush) = shared.with(Replica::start_flush) else { continue };
        // The last flush may have taken along what was queued while it waited for the journal.
        let (started, has_work) = (shared.manager.runtime.now(), shared.log.needs_flush());
        let outcome = shared.log.flush().await;
        if outcome.is_ok() && has_work {
            let mut counts = shared.manager.counts.borrow_mut();
            counts.syncs += 1;
            let took = shared.manager.runtime.now().saturating_sub(started);
            counts.sync_time += took;
            counts.sync_latencies.observe(took, 1);
        }
        shared.with(|replica| replica.finish_flush(flush, outcome));
        if shared.log.needs_upkeep() {
            shared.signals.upkeep.raise();
        }
    }
}

async fn install(shared: &Shared, machine: &dyn Machine, Install { start, checkpoint: fetched }: Install) {
    let is_fetched = fetched.is_some();
    let Some(checkpoint) = fetched.or_else(|| checkpoint(shared, machine)) else {
        return shared.with(|replica| replica.fence("there is no state to start the log anew with".into()));
    };
    let index = checkpoint.summary.position.index;
    let stored = weirline_store::Checkpoint { index, state: checkpoint.encoded.clone() };
    match start {
        Some(start) => match shared.log.reset_with(start, stored).await {
            Ok(()) => {}
            Err(WriteError::Full) => return shared.pause().await,
            Err(error) => return shared.with(|replica| replica.fence(error.to_string())),
        },
        None => shared.log.checkpoint(index, stored.state),
    }
    if shared.replica().is_stopped() {
        return;
    }
    shared.with(|replica| replica.finish_install(start, &checkpoint));
    if is_fetched && let Err(cause) = machine.restore(index, checkpoint.machine) {
        shared.with(|replica| replica.fence(format!("a peer's checkpoint cannot be restored: {cause}")));
    }
    shared.signals.upkeep.raise();
}

pub(crate) async fn keep_up(shared: Rc<Shared>) {
    let log = &shared.log;
    loop {
        shared.signals.upkeep.wait().await;
        if shared.replica().is_stopped() {
            return;
        }
        if shared.take_roll_request() {
            shared.note(log.roll().await, "sealing a segment");
            shared.signals.driver.raise();
        }
        if let Some(bytes) = shared.with(|replica| replica.disk.wanted_room()) {
            shared.note(log.reserve(bytes).await, "looking for room");
            shared.with(|replica| replica.disk.wanted_room());
        }
        if log.needs_upkeep() {
            shared.note(log.upkeep().await, "upkeep of the log");
        }
        if shared.compact {
            // The newest covered segment stays, so that a follower just behind needs no snapshot.
            let covered = log.checkpoint_index().min(shared.replica().applier.applied().index);
            let segments = log.segments();
            let mut done = segments.iter().rev().filter(|segment| segment.sealed && segment.last_index <= covered);
            if let Some(segment) = done.nth(1) {
                shared.drop_through(segment.last_index).await;
            }
        }
    }
}
