//! Takes one batch of dead letters through its steps: read the events, append their records, record the pointers.

use std::rc::Rc;

use weirline_core::{Problem, Retry, unexpected};
use weirline_cursors::{Command, Lane, Outcome, Refusal};

use super::reads::fetch;
use super::{Sessions, SharedSession};
use crate::dispatcher::Lettering;
use crate::fates::read_cursors;
use crate::letters::append_letters;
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
    let refusal = |refusal: Refusal| Problem::unavailable(refusal.to_string());
    let page = fetch(sessions, session, (cursor, lane), lettering.from, READ_BYTES, true).await?;
    let (topic, group) = {
        let layout = &session.borrow().layout;
        (layout.topic, layout.cursor_group(cursor.partition))
    };
    if lettering.follows_failure
        && let Some(stored) = read_cursors(parts, topic, [cursor]).await?.remove(&cursor)
    {
        session.borrow_mut().dispatcher.adopt_recorded_letters(lettering, &stored);
        // Appending for a cursor that is full would only fill the log with records that nothing points to.
        if !stored.letters.has_room_for(lane) {
            return Err(refusal(Refusal::TooManyDeadLetters));
        }
    }
    let letters = session.borrow_mut().dispatcher.letters_in(lettering, page);
    if letters.is_empty() {
        return Ok(0);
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
    });
    let stored_at = append_letters(parts, cursor.key.subscription, &records.collect::<Vec<_>>()).await?;
    if let Some(command) = warning {
        parts.core.control.propose_with(command, Retry::Always).await?;
    }
    match parts.groups.commit(group, Command::DeadLetter(lettering.stored_at(stored_at))).await? {
        (Outcome::Count(recorded), _) => Ok(recorded),
        (Outcome::Refused(refused), _) => Err(refusal(refused)),
        _ => unexpected(),
    }
}
