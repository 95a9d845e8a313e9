//! Making settlements durable. A core has one entry under way to each cursor group, and gathers into the next whatever
//! its sessions learn meanwhile, so the cost follows the commit rate and not the event rate.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use weirline_core::{Problem, unexpected};
use weirline_cursors::{Command, CursorWrite, Outcome, Record};
use weirline_replica::GroupId;

use super::settlements::Confirmation;
use super::{Session, Sessions, SharedSession};
use crate::Settlement;

/// No further session is added to an entry that has this many ranges.
const ENTRY_RANGES: usize = 16_384;
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// For each group that a task writes to, the sessions with something to write, oldest first.
#[derive(Default)]
pub(super) struct Writer(RefCell<BTreeMap<GroupId, VecDeque<SharedSession>>>);

impl Writer {
    pub fn is_running(&self) -> bool {
        !self.0.borrow().is_empty()
    }

    pub fn enlist(&self, sessions: &Rc<Sessions>, group: GroupId, session: &SharedSession) {
        let start = || {
            sessions.parts.core.runtime.spawn(write_all(sessions.clone(), group));
            VecDeque::new()
        };
        self.0.borrow_mut().entry(group).or_insert_with(start).push_back(session.clone());
    }

    fn next(&self, group: GroupId) -> Option<SharedSession> {
        self.0.borrow_mut().get_mut(&group)?.pop_front()
    }
}

/// One session's part of an entry.
struct Share {
    session: SharedSession,
    writes: Vec<CursorWrite>,
    confirmations: Vec<Confirmation>,
}

async fn write_all(sessions: Rc<Sessions>, group: GroupId) {
    loop {
        let shares = gather(&sessions, group);
        if shares.is_empty() {
            sessions.writer.0.borrow_mut().remove(&group);
            return;
        }
        let writes: Vec<_> = shares.iter().flat_map(|share| share.writes.iter().cloned()).collect();
        let ((records, is_repeat), failure) = match commit(&sessions, group, writes).await {
            Ok(committed) => (committed, None),
            Err(problem) => (Default::default(), Some(problem)),
        };
        let (mut records, is_refused) = (records.iter().copied(), records.contains(&None));
        for share in shares {
            finish(&sessions, share, &mut records, is_repeat, failure.as_ref());
        }
        // After a refusal this core may have yet to hear of the new epoch.
        if failure.is_some() || is_refused {
            let core = &sessions.parts.core;
            core.runtime.sleep(if failure.is_some() { RETRY_DELAY } else { RETRY_DELAY / 20 }).await;
        }
    }
}

/// The record after each write that was taken, and whether the entry may have committed once before.
async fn commit(
    sessions: &Sessions,
    group: GroupId,
    writes: Vec<CursorWrite>,
) -> Result<(Vec<Option<Record>>, bool), Problem> {
    if writes.is_empty() {
        return Ok(Default::default());
    }
    match sessions.parts.groups.commit(group, Command::Write(writes)).await? {
        (Outcome::Written(records), is_repeat) => Ok((records, is_repeat)),
        _ => unexpected(),
    }
}

fn gather(sessions: &Sessions, group: GroupId) -> Vec<Share> {
    let (mut shares, mut ranges, now) = (Vec::new(), 0, sessions.parts.clocks());
    while ranges < ENTRY_RANGES
        && let Some(session) = sessions.writer.next(group)
    {
        let (writes, confirmations) = {
            let Session { dispatcher, layout, settlements, .. } = &mut *session.borrow_mut();
            (dispatcher.take_writes(|partition| layout.cursor_group(partition) == group, now), settlements.take(group))
        };
        ranges += writes.iter().map(|write| write.settled.len() + write.failed.len()).sum::<usize>();
        shares.push(Share { session, writes, confirmations });
    }
    shares
}

fn finish(
    sessions: &Sessions,
    share: Share,
    records: &mut impl Iterator<Item = Option<Record>>,
    is_repeat: bool,
    failure: Option<&Problem>,
) {
    let (mut session, mut durable) = (share.session.borrow_mut(), BTreeMap::new());
    for write in &share.writes {
        let (record, Session { dispatcher, survey, .. }) = (records.next().flatten(), &mut *session);
        dispatcher.written(write, record.is_some());
        let Some(record) = record else {
            sessions.count(|totals| totals.fenced_writes += u64::from(failure.is_none()));
            continue;
        };
        survey.note_record(dispatcher, write.cursor.partition, record);
        durable.insert((write.cursor.partition, write.lane), write.epoch);
        sessions.count(|totals| {
            totals.expired += write.expired;
            totals.dropped += write.dropped;
        });
    }
    // A refused write means a new epoch. Taking that in now keeps the write from being tried again.
    session.refresh(sessions);
    session.wake.notify();
    for Confirmation { ranges, settlement, answer } in share.confirmations {
        let is_durable = |range: &crate::DeliveryRange| {
            let written = range.positions().and_then(|(lane, _)| durable.get(&(range.cursor.partition, lane)));
            written == Some(&range.cursor.epoch)
        };
        let events = ranges.iter().filter(|range| is_durable(range)).map(|range| u64::from(range.count)).sum::<u64>();
        sessions.count(|totals| match settlement {
            Settlement::Ack => totals.acked += events,
            Settlement::Nack { .. } | Settlement::Reject => totals.nacked += events,
            Settlement::Extend | Settlement::Release { .. } => {}
        });
        let durable: Vec<bool> = ranges.iter().map(is_durable).collect();
        let _ = answer.send(match failure {
            Some(problem) => Err(problem.clone()),
            // `stale` promises that nothing changed, but the first commit may have come before the new epoch.
            None if is_repeat && durable.contains(&false) => {
                Err(Problem::unavailable("the lease was lost before the settlement was confirmed")
                    .with_unknown_outcome())
            }
            None => Ok(durable),
        });
    }
}
