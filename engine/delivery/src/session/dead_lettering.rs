//! Takes one batch of dead letters through its steps: read the events, append their records, record the pointers.

use std::rc::Rc;

use futures_util::future::try_join_all;
use weirline_core::{Code, Problem, Retry, unexpected};
use weirline_cursors::{Command, DeadLettering, Lane, Letters, Outcome, Refusal};
use weirline_replica::GroupId;

use super::reads::fetch;
use super::{Sessions, SharedSession};
use crate::dispatcher::{Letter, Lettering};
use crate::fates::read_cursors;
use crate::letters::append_letters;
use crate::parts::Parts;
use crate::{Doomed, LetterRecord};

const READ_BYTES: usize = 256 << 10;

pub(super) async fn carry_out(sessions: Rc<Sessions>, session: SharedSession, mut lettering: Lettering) {
    let result = record(&sessions, &session, &mut lettering).await;
    let (parts, mut session) = (&sessions.parts, session.borrow_mut());
    match (&result, std::mem::replace(&mut session.lettering_failed, result.is_err())) {
        (Ok(recorded), _) => sessions.count(|totals| totals.dead_lettered += recorded),
        (Err(problem), false) => {
            let name = parts.core.leaders.name_of(session.layout.log(lettering.cursor.partition));
            tracing::warn!("dead letters of {name} wait: {problem}");
        }
        (Err(_), true) => {}
    }
    session.dispatcher.end_dead_lettering(&lettering, result.is_ok(), parts.clocks());
    session.lettered.notify();
    session.wake.notify();
}

async fn record(sessions: &Rc<Sessions>, session: &SharedSession, lettering: &mut Lettering) -> Result<u64, Problem> {
    let (parts, &Lettering { cursor, lane, epoch, .. }) = (&*sessions.parts, &*lettering);
    let page = fetch(sessions, session, (cursor, lane), lettering.from, READ_BYTES, true).await?;
    let (tenant, group) = (session.borrow().tenant, session.borrow().layout.cursor_group(cursor.partition));
    if lettering.follows_failure
        && let Some(stored) = read_cursors(parts, [cursor]).await?.remove(&cursor)
    {
        session.borrow_mut().dispatcher.adopt_recorded_letters(lettering, &stored);
        // Appending for a cursor that is full would only fill the log with records that nothing points to.
        if !stored.letters.has_room_for(lane) {
            return Err(refusal(Refusal::TooManyDeadLetters));
        }
    }
    // A replayed letter holds its record and cannot be purged, so at the quota it becomes that letter again.
    let replays = session.borrow().opening.replays(cursor.partition).filter(|_| lane == Lane::Replay);
    let from = lettering.from;
    if let Some(replays) = replays.filter(|replays| replays.replays(from..from + 1).next().is_some())
        && parts.access.quotas.spent_storage_quota(tenant).is_some()
    {
        session.borrow_mut().dispatcher.letters_in(lettering, page, u64::MAX);
        let kept = with_their_records(lettering, &replays);
        return Ok(try_join_all(kept.into_iter().map(|run| commit(parts, group, run))).await?.into_iter().sum());
    }
    let room = sessions.allowance.room(parts, tenant);
    let letters = session.borrow_mut().dispatcher.letters_in(lettering, page, room.unwrap_or(u64::MAX));
    match room {
        Some(0) => return Err(Problem::new(Code::Quota, "their tenant is at or near its quota of stored_bytes")),
        _ if letters.is_empty() => return Ok(0),
        Some(_) => {
            sessions.allowance.charge(tenant, letters.iter().map(Letter::stored_bytes).sum(), parts.core.runtime.now())
        }
        None => {}
    }
    let reasons = letters.iter().map(|letter| (letter.offset, letter.reason.clone())).collect();
    let forewarn = sessions.forewarning.get().filter(|_| lane == Lane::Log);
    let warning = forewarn.and_then(|forewarn| forewarn(&parts.core.view.state(), Doomed { cursor, epoch, reasons }));
    let (subscriber, partition, time_ms) = (cursor.key.subscriber, cursor.partition, parts.core.runtime.wall_ms());
    let records = letters.into_iter().map(|letter| LetterRecord {
        subscriber,
        partition,
        offset: letter.offset,
        attempts: letter.attempts,
        reason: letter.reason,
        time_ms,
        event: letter.event,
        kafka: letter.kafka,
    });
    let stored_at = append_letters(parts, cursor.key.subscription, &records.collect::<Vec<_>>()).await?;
    if let Some(command) = warning {
        parts.core.control.propose_with(command, Retry::Always).await?;
    }
    commit(parts, group, lettering.stored_at(stored_at)).await
}

/// Points each chosen replay to the record that it was read from.
fn with_their_records(lettering: &Lettering, letters: &Letters) -> Vec<DeadLettering> {
    let Lettering { cursor, epoch, lane, .. } = *lettering;
    let runs = lettering.positions().flat_map(|generations| letters.replays(generations));
    runs.map(|(run, first)| DeadLettering { cursor, epoch, lane, positions: vec![run], stored_at: first.stored_at })
        .collect()
}

fn refusal(refusal: Refusal) -> Problem {
    Problem::unavailable(refusal.to_string())
}

async fn commit(parts: &Parts, group: GroupId, letters: DeadLettering) -> Result<u64, Problem> {
    match parts.groups.commit(group, Command::DeadLetter(letters)).await? {
        (Outcome::Count(recorded), _) => Ok(recorded),
        (Outcome::Refused(refused), _) => Err(refusal(refused)),
        _ => unexpected(),
    }
}
