//! The one way to store events at given offsets and with given times: for a restore, a migration and a mirror.
//!
//! An intake belongs to one term of the partition's leader. So it never writes behind an event that was published here.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_control::delivery::Role;
use weirline_core::{Code, Problem};
use weirline_record::{Batch, BatchBuilder, Offset};
use weirline_replica::GroupId;

use crate::dedup::Obstacle;
use crate::machine::NO_PRODUCER;
use crate::replicas::{Replica, Replicas};
use crate::room;

/// How often a wait for the dedup window checks that this replica still leads.
const RECHECK: Duration = Duration::from_millis(100);

pub struct Intake {
    replicas: Rc<Replicas>,
    replica: Rc<Replica>,
    term: u64,
}

impl Intake {
    /// Only on the core that leads `group`.
    pub async fn open(replicas: &Rc<Replicas>, group: GroupId) -> Result<Intake, Problem> {
        let replica = replicas.led_and_current(group)?;
        let intake = Intake { replicas: replicas.clone(), term: replica.group.term(), replica };
        // An earlier leader may have known of a promotion, and taken publishes.
        let is_mirror = replicas.core.view.state().links.is_mirror(group.topic);
        if is_mirror {
            replicas.core.control.catch_up().await?;
        }
        intake.check().map(|()| intake)
    }

    /// Refuses once it can store no more: the core has lost the lead, or the topic takes no copies.
    pub fn check(&self) -> Result<(), Problem> {
        let (core, group) = (&self.replicas.core, self.replica.id);
        if !core.view.state().takes_copies(group.topic) {
            return Err(Problem::unavailable("this node knows of no restore, migration or link that fills the topic"));
        }
        let is_same = Rc::ptr_eq(&self.replicas.led_and_current(group)?, &self.replica);
        if is_same && self.replica.group.term() == self.term { Ok(()) } else { Err(core.leaders.not_leader(group)) }
    }

    /// Where the next events must begin.
    pub fn next_offset(&self) -> Offset {
        self.replica.group.next_offset()
    }

    /// Refuses while this cluster's own subscribers keep the partition full. Those that follow a source cannot, since
    /// the source has the same limit.
    pub fn check_room(&self) -> Result<(), Problem> {
        let core = &self.replicas.core;
        let state = core.view.state();
        let is_own = |id| state.delivery.subscription(id).is_some_and(|it| it.role == Role::Own);
        let holders = room::held_by(&state, &self.replica).unwrap_or_default();
        match state.topics.get(self.replica.id.topic) {
            Some(topic) if holders.iter().any(|(_, key)| key.is_some_and(|key| is_own(key.subscription))) => {
                room::check(core, topic, &self.replica)
            }
            _ => Ok(()),
        }
    }

    /// Appends what the log lacks of `offsets`, and does not wait for the disk. `batch`, which has been validated, takes
    /// the first of them, and compaction has removed the rest. Without a batch their events are lost.
    pub async fn push(&self, offsets: Range<Offset>, stored_ms: u64, batch: Option<&Batch>) -> Result<(), Problem> {
        let (core, group) = (&self.replicas.core, self.replica.id);
        let count = u64::from(batch.map_or(0, Batch::count));
        if offsets.start + count > offsets.end {
            let stands_for = offsets.end.0.saturating_sub(offsets.start.0);
            return Err(Problem::invalid(format!("a batch of {count} events stands for {stands_for}")));
        }
        self.await_window().await?;
        loop {
            self.check()?;
            let next = self.next_offset();
            if next >= offsets.end {
                return Ok(());
            }
            let data = match batch {
                _ if next < offsets.start || (next > offsets.start && next < offsets.start + count) => {
                    let name = core.leaders.name_of(group);
                    let detail = format!("{name} goes on at offset {next}, and the piece at {}", offsets.start);
                    return Err(Problem::new(Code::Conflict, detail));
                }
                Some(batch) if next == offsets.start => without_producer(batch),
                Some(_) => BatchBuilder::new().finish(NO_PRODUCER, 0).into_bytes(),
                None => Bytes::new(),
            };
            // An entry counts its events in 32 bits, so a long hole takes several.
            let events = u32::try_from(offsets.end.0 - next.0).unwrap_or(u32::MAX);
            let proposed = self.replica.group.propose_dated(data, events, stored_ms);
            proposed.map_err(|error| core.leaders.refusal(group, error))?;
            if next + u64::from(events) < offsets.end {
                core.runtime.yield_now().await;
            }
        }
    }

    /// Ends once a majority has synced the events below `end`.
    pub async fn durable(&self, end: Offset) -> Result<(), Problem> {
        let (core, replica) = (&self.replicas.core, &self.replica);
        let is_leading = || replica.group.is_ready_leader() && replica.group.term() == self.term;
        let is_over = replica.machine.grew.until(|| replica.group.end_offset() >= end || !is_leading());
        core.runtime.timeout(core.settings.timing.request_timeout(), is_over).await;
        if replica.group.end_offset() >= end && is_leading() { Ok(()) } else { Err(replica.unconfirmed(core)) }
    }

    /// A dedup window keeps ids in memory until it has written them, and must not be outrun.
    async fn await_window(&self) -> Result<(), Problem> {
        let (core, machine) = (&self.replicas.core, &self.replica.machine);
        let give_up_at = core.runtime.now() + core.settings.timing.request_timeout() / 3;
        while machine.obstacle(self.term, self.replica.dedup_since_ms(core)) == Some(Obstacle::Backlog) {
            if core.runtime.now() >= give_up_at {
                let name = core.leaders.name_of(self.replica.id);
                return Err(Problem::unavailable(format!("{name} has too many events waiting to be written")));
            }
            core.runtime.timeout(RECHECK, machine.window.progress.listen()).await;
            self.check()?;
        }
        Ok(())
    }
}

/// A producer that outlives the original is ahead of the copy. If the log does not know it, it starts afresh.
fn without_producer(batch: &Batch) -> Bytes {
    match batch.producer() {
        producer if producer == NO_PRODUCER || producer.is_scheduler() => batch.bytes().clone(),
        _ => batch.with_sequence(NO_PRODUCER, 0).into_bytes(),
    }
}
