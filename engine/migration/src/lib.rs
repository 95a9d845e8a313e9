//! Carries out the migration from format 1, for a data directory and for a backup alike.
//!
//! The control state says what is to be written ([`Migration`]), and that never changes. A group takes only the cursors
//! that it lacks, and a dead-letter log each record only at its own offset. So any step can be repeated, by any node.

use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::{TryStreamExt, stream};
use weirline_control::Command;
use weirline_control::format1::{self, Letter, Migration, SHARED_LETTER_LOG};
use weirline_core::{Core, Problem};
use weirline_cursor_groups::{CursorGroups, seed};
use weirline_delivery::LetterRecord;
use weirline_partition::Partitions;
use weirline_partition::piece::{Piece, Span};
use weirline_record::{BatchBuilder, Event, Offset, ProducerId};
use weirline_replica::GroupId;

const FILLED_AT_ONCE: usize = 16;
/// Other subscriptions' letters lie between, so a longer read would often be wasted.
const READ_BYTES: usize = 128 << 10;
/// A batch takes no further record once it has this many bytes or records.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_RECORDS: usize = 1_024;

/// Ends once the cluster has no migration to finish, or this node leaves. The control group's leader does the work.
pub async fn complete(core: &Rc<Core>, partitions: &Partitions) {
    let is_over = || !core.view.state().is_migrating() || core.presence.is_leaving();
    if !is_over() {
        tracing::info!("migrating the subscriptions from format 1; this node serves once that is done");
    }
    while !is_over() {
        let migration = core.control_log.led().ok().and_then(|_| format1::migration(&core.view.state()));
        if let Some(migration) = migration
            && let Err(problem) = finish(core, partitions, migration).await
        {
            tracing::warn!("the migration from format 1 waits: {problem}");
        }
        core.runtime.timeout(core.settings.timing.heartbeat(), core.view.applied.until(is_over)).await;
    }
}

async fn finish(core: &Rc<Core>, partitions: &Partitions, migration: Migration) -> Result<(), Problem> {
    copy(core, partitions, migration, SHARED_LETTER_LOG).await?;
    core.control.propose(Command::FinishMigration).await.map(drop)
}

/// Makes all of `migration` durable in the dead-letter logs and the cursor groups. `shared` has format 1's letters.
pub async fn copy(
    core: &Rc<Core>,
    partitions: &Partitions,
    migration: Migration,
    shared: GroupId,
) -> Result<(), Problem> {
    let logs = stream::iter(migration.logs.iter().map(Ok));
    logs.try_for_each_concurrent(FILLED_AT_ONCE, |(&log, letters)| fill_log(partitions, shared, log, letters)).await?;
    let groups = CursorGroups::new(core);
    let seeds = stream::iter(migration.seeds.into_iter().map(Ok));
    seeds.try_for_each_concurrent(FILLED_AT_ONCE, |(group, state)| seed(&groups, group, state)).await
}

/// Goes on from the end of the log.
async fn fill_log(partitions: &Partitions, shared: GroupId, log: GroupId, letters: &[Letter]) -> Result<(), Problem> {
    let end = partitions.reader.latest_end(shared).await?;
    let mut shared = SharedLog { partitions, group: shared, end, at_hand: BTreeMap::new() };
    let mut from = partitions.reader.latest_end(log).await?;
    while let Some(rest) = letters.get(from.0 as usize..).filter(|rest| !rest.is_empty()) {
        let piece = Piece { group: log, from, expired: 0, spans: vec![next_span(&mut shared, rest).await?] };
        partitions.copier.import(log, piece.encode()).await?;
        from = piece.end();
    }
    Ok(())
}

/// The first records of `letters`. Those whose events a repair has given up make a hole, so that no offset moves.
async fn next_span(shared: &mut SharedLog<'_>, letters: &[Letter]) -> Result<Span, Problem> {
    let (mut batch, mut span) = (BatchBuilder::new(), Span { events: 0, stored_ms: 0, batch: Default::default() });
    for letter in letters.iter().take(BATCH_RECORDS) {
        match shared.event(letter.stored_at).await? {
            Some(_) if span.events > 0 && batch.is_empty() => break,
            None if !batch.is_empty() => break,
            Some((event, stored_ms)) => {
                let Letter { subscriber, partition, offset, attempts, reason, time_ms, .. } = letter.clone();
                let record =
                    LetterRecord { subscriber, partition, offset, attempts, reason, time_ms, event, kafka: None };
                batch.push(record.encode()?.view());
                span.stored_ms = stored_ms;
            }
            None => {}
        }
        span.events += 1;
        if batch.len() >= BATCH_BYTES {
            break;
        }
    }
    if !batch.is_empty() {
        span.batch = batch.finish(ProducerId(0), 0).into_bytes();
    }
    Ok(span)
}

/// Reads format 1's one dead-letter log, at rising offsets.
struct SharedLog<'a> {
    partitions: &'a Partitions,
    group: GroupId,
    end: Offset,
    at_hand: BTreeMap<Offset, (Event, u64)>,
}

impl SharedLog<'_> {
    /// The event and when it was stored. `None` only if it is gone for good.
    async fn event(&mut self, offset: Offset) -> Result<Option<(Event, u64)>, Problem> {
        if offset < self.end && !self.at_hand.contains_key(&offset) {
            let chunk = self.partitions.reader.read_latest(self.group, offset, READ_BYTES).await?;
            if chunk.end_offset <= offset {
                return Err(Problem::unavailable("the old dead-letter log was read from a leader that is deposed"));
            }
            self.at_hand.clear();
            for (first, stored_ms, block) in chunk.blocks_from(offset) {
                let events = block.open()?.into_iter().zip(0..);
                self.at_hand.extend(events.map(|(event, at)| (first + at, (event, stored_ms))));
            }
        }
        Ok(self.at_hand.get(&offset).cloned())
    }
}
