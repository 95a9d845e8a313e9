//! Appending a batch at its partition's leader: the sequence check, the dedup window and the proposal.
//!
//! All of it happens in one call with no `await`, so the order of calls is the order in the log. A batch for which the
//! window must read the disk, or the cursors must be asked, first takes its place in the partition's [`queue`].

use std::rc::Rc;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weirline_control::TopicKind;
use weirline_core::{Code, Core, Problem, Report, Request};
use weirline_record::{Batch, BatchBuilder, Offset, PartitionId};
use weirline_replica::{GroupId, Latencies};

use crate::dedup::{Dedup, Key, Lookup, Window};
use crate::growth::{self, Elsewhere, Routed};
use crate::machine::{Committed, NO_PRODUCER, Pending};
use crate::producers::{Attempt, Placed};
use crate::replicas::{Replica, Replicas};
use crate::tally::{Appending, Tally};
use crate::{Commit, Notes, queue, repair, room, schedule};

/// Where a batch's events are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Appended {
    /// The offset of the first event, with the rest following it, unless `positions` is given.
    pub offset: Offset,
    /// Given when the dedup window dropped some: each event's offset, and whether it was a duplicate.
    pub positions: Option<Vec<(Offset, bool)>>,
    /// Empty, or for each event whether it waits for its `deliverafter`. Such an event's offset means nothing.
    pub scheduled: Vec<bool>,
    /// The duplicates whose first offset is in another partition, from before the topic grew, by rising index.
    pub elsewhere: Vec<(u32, PartitionId)>,
    /// The topic's number of partitions, if it has ever grown.
    pub grown_to: Option<u32>,
}

impl Appended {
    /// The offset of the batch's event at `index`, and whether it was a duplicate.
    pub fn position(&self, index: usize) -> (Offset, bool) {
        self.positions.as_ref().map_or((self.offset + index as u64, false), |positions| positions[index])
    }

    pub fn is_scheduled(&self, index: usize) -> bool {
        self.scheduled.get(index) == Some(&true)
    }

    /// The partition that this offset is in, unless it is the batch's own.
    pub fn other_partition(&self, index: usize) -> Option<PartitionId> {
        let at = self.elsewhere.binary_search_by_key(&index, |&(index, _)| index as usize).ok()?;
        Some(self.elsewhere[at].1)
    }
}

/// A batch that is in the leader's log.
pub struct Accepted {
    appender: Rc<Appender>,
    replica: Rc<Replica>,
    /// The index and term to wait for; `None` for a retry of a batch that has committed.
    entry: Option<(u64, u64)>,
    appended: Appended,
    observed: Option<Appending>,
    /// Where its first attempt went, if it is a retry.
    pub(crate) repeats: Option<Placed>,
}

impl Accepted {
    pub(crate) async fn committed(self) -> Result<Appended, Problem> {
        if let Some((index, term)) = self.entry {
            let committed = self.replica.group.committed(index, term).await;
            let Appender { core, tally, .. } = &*self.appender;
            let committed = committed.map_err(|_| self.replica.unconfirmed(core));
            tally.ended(core, self.replica.id, self.observed, committed.as_ref().err());
            committed?;
        }
        Ok(self.appended)
    }
}

/// A batch whose place in the order of its partition is fixed.
#[expect(clippy::large_enum_variant, reason = "the large one is the usual one, and a box would cost every batch")]
pub enum Append {
    Accepted(Accepted),
    Queued(queue::Turn),
    /// Some of its events have `deliverafter`.
    Apart(schedule::Answer),
}

impl Append {
    /// Ends once a majority has synced the batch.
    pub async fn committed(self) -> Result<Appended, Problem> {
        match self {
            Append::Apart(answer) => answer.await.map_err(stopped)?,
            whole => whole.accepted().await?.committed().await,
        }
    }

    /// Ends once a batch that goes to one log is in the leader's.
    pub(crate) async fn accepted(self) -> Result<Accepted, Problem> {
        match self {
            Append::Accepted(accepted) => Ok(accepted),
            Append::Queued(turn) => turn.await.map_err(stopped)?,
            Append::Apart(_) => weirline_core::unexpected(),
        }
    }
}

fn stopped(_: futures_channel::oneshot::Canceled) -> Problem {
    Problem::unavailable("the node is stopping").with_unknown_outcome()
}

/// Where the events with some keys are stored, or are about to be.
struct Known<'a> {
    pending: &'a Pending,
    window: &'a Window,
    lookup: &'a Lookup,
}

impl Known<'_> {
    fn find_here(&self, key: Key, since_ms: u64) -> Option<Offset> {
        self.pending.identities.get(&key).copied().or_else(|| self.window.find(key, since_ms, self.lookup))
    }

    fn find(&self, key: Key, since_ms: u64) -> Option<Offset> {
        self.find_here(key, since_ms).or_else(|| Some(self.lookup.elsewhere.get(key)?.1))
    }

    /// Those of `keys` that only another partition has.
    fn elsewhere(&self, keys: &[Key], since_ms: u64) -> Vec<(u32, PartitionId)> {
        let found = |(&key, index): (&Key, u32)| {
            let (partition, _) = self.lookup.elsewhere.get(key)?;
            self.find_here(key, since_ms).is_none().then_some((index, partition))
        };
        if self.lookup.elsewhere.is_empty() { Vec::new() } else { keys.iter().zip(0..).filter_map(found).collect() }
    }
}

/// A batch without the events that the window knows.
struct Sifted {
    batch: Batch,
    /// The identities of the events that are left, in order.
    identities: Vec<Key>,
    /// For each event that was sent: its earlier offset, or its place among those that are left; and whether it is a
    /// duplicate. `None` if there are no duplicates.
    places: Option<Vec<(Result<Offset, u64>, bool)>>,
}

/// To a partition's leader. `batch` has one part.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AppendBatch {
    pub(crate) group: GroupId,
    pub(crate) dedup: Dedup,
    /// The number of the routing that its events were shared out by, if it must be the topic's present one.
    pub(crate) routing: Option<u32>,
    #[serde(skip)]
    pub(crate) batch: Vec<Bytes>,
}

impl Request for AppendBatch {
    const NAME: &'static str = "partition.append";
    type Response = Appended;

    fn payload(&mut self) -> Option<&mut Vec<Bytes>> {
        Some(&mut self.batch)
    }
}

/// Takes batches for the partitions that this core leads.
pub struct Appender {
    pub(crate) core: Rc<Core>,
    pub(crate) replicas: Rc<Replicas>,
    tally: Tally,
}

impl Appender {
    pub(crate) fn new(core: &Rc<Core>, replicas: &Rc<Replicas>, detailed_metrics: bool) -> Rc<Appender> {
        let appender =
            Rc::new(Appender { core: core.clone(), replicas: replicas.clone(), tally: Tally::new(detailed_metrics) });
        core.peers.handle(&appender, |appender, AppendBatch { group, dedup, routing, mut batch }| async move {
            let mut notes = Notes::default();
            notes.routed = routing.map_or(Routed::Trusted, Routed::By);
            appender
                .append_noted(group, Batch::trusted(batch.pop().unwrap_or_default())?, dedup, notes)?
                .committed()
                .await
        });
        growth::register(&appender);
        appender
    }

    /// The events and the bytes that this core has appended.
    pub fn totals(&self) -> (u64, u64) {
        self.tally.totals()
    }

    /// From a batch's append until a majority has synced it.
    pub fn latency(&self) -> Latencies {
        self.tally.latency()
    }

    /// Tells `observer` of each batch from now on, once its fate is known. The first call counts.
    pub fn observe_commits(&self, observer: impl Fn(Commit<'_>) + 'static) {
        self.tally.observe(Box::new(observer));
    }

    pub(crate) fn report(&self, out: &mut Report) {
        self.tally.report(&self.core.view.state(), out);
    }

    /// Gives `batch` its place in the partition's order, inside this call.
    pub fn append(self: &Rc<Self>, group: GroupId, batch: Batch, dedup: Dedup) -> Result<Append, Problem> {
        self.append_noted(group, batch, dedup, Notes::default())
    }

    /// The same, for a batch that has just been walked.
    pub fn append_noted(
        self: &Rc<Self>,
        group: GroupId,
        batch: Batch,
        dedup: Dedup,
        notes: Notes,
    ) -> Result<Append, Problem> {
        refuse_in_restore(&self.core, group)?;
        let replica = self.replicas.led(group)?;
        match schedule::may_wait(&self.core, &replica, &batch, &notes) {
            true => schedule::append_apart(self, &replica, batch, dedup, notes),
            false => self.append_whole(&replica, batch, dedup, notes),
        }
    }

    pub(crate) fn append_whole(
        self: &Rc<Self>,
        replica: &Rc<Replica>,
        batch: Batch,
        dedup: Dedup,
        mut notes: Notes,
    ) -> Result<Append, Problem> {
        let (machine, since_ms, lookup) = (&replica.machine, replica.dedup_since_ms(&self.core), Lookup::default());
        machine.window.end_at(replica.group.next_offset());
        let keys =
            if since_ms == u64::MAX || !machine.queue.is_idle() { Vec::new() } else { notes.keys(&batch, dedup) };
        let is_ready =
            || machine.obstacle(replica.group.term(), since_ms).is_none() && machine.window.is_answered(&keys, &lookup);
        if machine.queue.is_idle()
            && (since_ms == u64::MAX || is_ready())
            && !queue::must_ask_cursors(&self.core, replica)
            && !growth::is_paused(&self.core, replica)
            && !Elsewhere::is_needed(&self.core, replica, since_ms)
        {
            return accept(self, replica, batch, dedup, notes, &keys, &lookup).map(Append::Accepted);
        }
        queue::join(self, replica, batch, dedup, notes).map(Append::Queued)
    }
}

/// Not worth a retry: once the restore ends, a topic's id may be another's.
fn refuse_in_restore(core: &Core, group: GroupId) -> Result<(), Problem> {
    let state = core.view.state();
    match state.is_restoring() {
        true => Err(Problem::new(Code::Conflict, weirline_control::Refusal::Restoring.to_string())),
        false if state.restores_alone(group.topic) => Err(weirline_control::Refusal::RestoringTopic.into()),
        false => Ok(state.links.check_writable(group.topic)?),
    }
}

/// Proposes a batch at a ready leader. If the topic has a window, `keys` are the batch's and `lookup` is answered for them.
pub(crate) fn accept(
    appender: &Rc<Appender>,
    replica: &Rc<Replica>,
    batch: Batch,
    dedup: Dedup,
    notes: Notes,
    keys: &[Key],
    lookup: &Lookup,
) -> Result<Accepted, Problem> {
    let (core, group) = (&*appender.core, replica.id);
    refuse_in_restore(core, replica.id)?;
    let topic = core.view.state().topics.get(group.topic).cloned().ok_or_else(|| core.leaders.not_leader(group))?;
    let (machine, term) = (replica.machine.clone(), replica.group.term());
    if machine.pending.borrow().term != term {
        repair::skip_used_offsets(core, replica)?;
        machine.pending.replace(Pending { term, ..Pending::default() });
    }
    let accepted = |entry, appended, observed| Accepted {
        appender: appender.clone(),
        replica: replica.clone(),
        entry,
        appended,
        observed,
        repeats: None,
    };

    let grown_to = (!topic.growths.is_empty()).then(|| topic.partition_count());
    schedule::admit(core, replica, &batch, notes.origin)?;
    let earlier = earlier_attempt(core, topic.kind, &machine.committed.borrow(), &machine.pending.borrow(), &batch)?;
    if let Some((placed, index)) = earlier {
        let known = Known { pending: &machine.pending.borrow(), window: &machine.window, lookup };
        let appended = Appended { grown_to, ..answer_retry(&known, &batch, placed, dedup) };
        return Ok(Accepted { repeats: Some(placed), ..accepted(index.map(|index| (index, term)), appended, None) });
    }
    growth::check(core, &topic, replica, &batch, notes.routed)?;
    room::check(core, &topic, replica)?;

    let (sent, mut elsewhere) = (batch.count(), Vec::new());
    let Sifted { batch, identities, places } = match topic.settings.dedup_window_ms {
        0 => Sifted { batch, identities: Vec::new(), places: None },
        // Kafka's answer is one offset for the whole batch, so none of its records can be dropped.
        _ if batch.is_kafka() => Sifted { batch, identities: keys.to_vec(), places: None },
        window_ms => {
            let since_ms = core.runtime.wall_ms().saturating_sub(window_ms);
            lookup.elsewhere.check(core, &topic, group, since_ms)?;
            let known = Known { pending: &machine.pending.borrow(), window: &machine.window, lookup };
            elsewhere = known.elsewhere(keys, since_ms);
            sift(&known, batch, keys, since_ms)?
        }
    };
    let batch = growth::without_mark(batch);
    // A batch of nothing but duplicates is proposed too. That advances its producer's sequence, and its answer then
    // waits for the originals, which may not have committed yet.
    let (producer, sequence, events) = (batch.producer(), batch.sequence(), batch.count());
    let proposal = replica
        .group
        .propose_summed(batch.bytes().clone(), events, batch.checksum())
        .map_err(|error| core.leaders.refusal(group, error))?;
    let offset = proposal.offset;
    machine.index.proposed(&batch, notes.flows, &proposal);
    let observed = appender.tally.appended(core, group.topic, batch, offset, sent - events);

    let mut pending = machine.pending.borrow_mut();
    if producer != NO_PRODUCER && !producer.is_scheduler() {
        pending.batches.entry(producer).or_default().push_back((Placed { sequence, offset, events }, proposal.index));
    }
    pending.identities.extend(identities.into_iter().zip((0..).map(|at| offset + at)));
    let resolve = |(place, duplicate): (Result<Offset, u64>, bool)| (place.unwrap_or_else(|at| offset + at), duplicate);
    let positions = places.map(|places| places.into_iter().map(resolve).collect());
    let appended = Appended { offset, positions, scheduled: Vec::new(), elsewhere, grown_to };
    Ok(accepted(Some((proposal.index, proposal.term)), appended, observed))
}

/// Where this batch went before, with its log index if it has not committed yet. `None` if it is its producer's next.
fn earlier_attempt(
    core: &Core,
    kind: TopicKind,
    committed: &Committed,
    pending: &Pending,
    batch: &Batch,
) -> Result<Option<(Placed, Option<u64>)>, Problem> {
    if batch.producer() == NO_PRODUCER || batch.producer().is_scheduler() {
        return Ok(None);
    }
    let proposed = pending.batches.get(&batch.producer()).into_iter().flatten().copied();
    if let TopicKind::Scheduled { .. } = kind {
        return Ok(committed.producers.remembered(Attempt::of(batch), proposed));
    }
    committed.producers.earlier_attempt(Attempt::of(batch), proposed, core.runtime.wall_ms())
}

/// The answer that the first attempt had.
fn answer_retry(known: &Known<'_>, batch: &Batch, placed: Placed, dedup: Dedup) -> Appended {
    let mut next = placed.offset;
    let position = |&key: &Key| {
        let fresh = known.find_here(key, 0) == Some(next) && next < placed.offset + placed.events.into();
        next = next + u64::from(fresh);
        // The window may have forgotten it since. It is stored all the same, at or before this batch.
        (known.find(key, 0).unwrap_or(placed.offset), !fresh)
    };
    let keys = (placed.events != batch.count()).then(|| Key::all_of(batch, dedup));
    let positions = keys.as_ref().map(|keys| keys.iter().map(position).collect());
    let elsewhere = known.elsewhere(keys.as_deref().unwrap_or_default(), 0);
    Appended { offset: placed.offset, positions, scheduled: Vec::new(), elsewhere, grown_to: None }
}

fn sift(known: &Known<'_>, batch: Batch, keys: &[Key], since_ms: u64) -> Result<Sifted, Problem> {
    let mut kept: FxHashMap<Key, u64> = FxHashMap::default();
    let mut identities = Vec::with_capacity(batch.count() as usize);
    let place = |&identity: &Key| {
        if let Some(offset) = known.find(identity, since_ms) {
            return (Ok(offset), true);
        }
        let next = identities.len() as u64;
        let at = *kept.entry(identity).or_insert(next);
        if at == next {
            identities.push(identity);
        }
        (Err(at), at != next)
    };
    let places: Vec<(Result<Offset, u64>, bool)> = keys.iter().map(place).collect();
    if identities.len() == places.len() {
        return Ok(Sifted { batch, identities, places: None });
    }
    let batch = BatchBuilder::retain(&batch, |index| !places[index as usize].1)?;
    Ok(Sifted { batch, identities, places: Some(places) })
}
