//! Releasing scheduled events into a partition, at its leader.
//!
//! A scheduler first takes a [`Claim`], which ends all earlier ones and tells what has been released. A release is taken
//! only under the latest claim, in the term that gave it. So one that was held up cannot land behind its successor's back.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_core::{Code, Core, Problem, Request};
use weirline_record::{Batch, PartitionId, first_sequence, suggest_start};
use weirline_replica::GroupId;

use super::Released;
use crate::notes::Origin;
use crate::replicas::Replica;
use crate::{Appender, Dedup, Notes, serve};

/// A release that is this early is sent again at once. A longer wait would hold up the scheduler's listings and cancellations.
const RETRIED_SKEW_MS: u64 = 250;

/// The right to release the events of one schedule log into one partition.
#[derive(Clone, Serialize, Deserialize)]
pub struct Claim {
    pub(super) token: u64,
    /// It holds for the events that belong in that partition.
    pub released: Released,
}

/// The term and the token of the latest claim, for each partition's schedule log.
#[derive(Default)]
pub(crate) struct Holders(RefCell<BTreeMap<PartitionId, (u64, u64)>>);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct TakeClaim {
    pub(super) group: GroupId,
    pub(super) origin: PartitionId,
}

impl Request for TakeClaim {
    const NAME: &'static str = "partition.claim_releases";
    type Response = Claim;
}

/// It must not be sent again once it may have taken effect.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Release {
    pub(super) group: GroupId,
    pub(super) token: u64,
    /// Of its last event.
    pub(super) due_ms: u64,
    /// The scheduler must finish a release that it began before the topic's keys moved.
    pub(super) is_unfinished: bool,
    #[serde(skip)]
    pub(super) batch: Vec<Bytes>,
}

impl Request for Release {
    const NAME: &'static str = "partition.release";
    type Response = ();

    fn payload(&mut self) -> Option<&mut Vec<Bytes>> {
        Some(&mut self.batch)
    }
}

pub(super) fn register(appender: &Rc<Appender>) {
    let peers = &appender.core.peers;
    peers.handle(appender, |appender, request: TakeClaim| async move { take_claim(&appender, request).await });
    peers.handle(appender, |appender, Release { group, token, due_ms, is_unfinished, mut batch }| async move {
        // This clock gives the events their stored time.
        if let early_ms @ 1.. = due_ms.saturating_sub(appender.core.runtime.wall_ms()) {
            let code = if early_ms <= RETRIED_SKEW_MS { Code::Unavailable } else { Code::Conflict };
            return Err(Problem::new(
                code,
                format!("the clock of the partition's leader is {early_ms} ms behind their time"),
            ));
        }
        let batch = Batch::trusted(batch.pop().unwrap_or_default())?;
        let notes = Notes::of(Origin::Release { token, is_unfinished });
        appender.append_noted(group, batch, Dedup::Identity, notes)?.committed().await.map(drop)
    });
}

async fn take_claim(appender: &Appender, TakeClaim { group, origin }: TakeClaim) -> Result<Claim, Problem> {
    let (core, replica) = (&appender.core, appender.replicas.led_and_current(group)?);
    let (term, token) = (replica.group.term(), core.runtime.random());
    replica.machine.holders.0.borrow_mut().insert(origin, (term, token));
    // What was proposed under an earlier claim must be known, and no other node may be taking more.
    let proposed = replica.group.committed(replica.group.status().last_index, term).await;
    proposed.map_err(|_| core.leaders.not_leader(group))?;
    serve::confirmed_end(&appender.replicas, group).await?;
    if replica.group.term() != term || !Rc::ptr_eq(&appender.replicas.led(group)?, &replica) {
        return Err(core.leaders.not_leader(group));
    }
    let released = replica.machine.committed.borrow().marks.released(origin);
    #[cfg(feature = "planted-faults")]
    let released = if super::planted::FORGET_RELEASES.get() { Released::default() } else { released };
    Ok(Claim { token, released })
}

/// Refuses a release whose claim has ended, and any other batch that would pass for one.
pub(crate) fn admit(core: &Core, replica: &Replica, batch: &Batch, origin: Origin) -> Result<(), Problem> {
    let is_held = |token| replica.machine.holders.0.borrow().values().any(|&it| it == (replica.group.term(), token));
    match origin {
        Origin::Release { token, .. } if is_held(token) => Ok(()),
        Origin::Release { .. } => Err(Problem::new(Code::Conflict, "the scheduler's claim on the partition has ended")),
        _ if batch.producer().is_scheduler() => {
            let start = first_sequence(core.runtime.wall_ms());
            Err(Problem::new(Code::UnknownProducer, suggest_start(start, "this producer id is reserved")))
        }
        _ => Ok(()),
    }
}
