//! Reading for the sessions of one core. They share each read and each wait for new events, so that a thousand
//! subscribers at the tail of a partition ask its log once.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;
use weirline_core::Problem;
use weirline_cursors::{CursorId, Lane, SubscriberKey};

use weirline_record::{Offset, PartitionId};
use weirline_replica::GroupId;

use super::replayed::read_replays;
use super::{Sessions, SharedSession, Stage, growth, shutting_down};
use crate::dispatcher::{Page, Read};
use crate::pages::{read, read_existing};

/// After this long a read no longer holds up pulls or the reads of other partitions.
const LATE_AFTER: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// How long one wait for new events lasts, and so how long a tail outlives its last follower.
const WATCH_LIMIT: Duration = Duration::from_secs(2);

type SharedRead = Shared<oneshot::Receiver<Result<Page, Problem>>>;

#[derive(Default)]
pub(super) struct Reads {
    /// By their log, offset, size, and whether that offset is known to exist.
    under_way: RefCell<BTreeMap<(GroupId, u64, usize, bool), SharedRead>>,
    tails: RefCell<BTreeMap<GroupId, Tail>>,
}

/// A partition whose end some sessions follow.
struct Tail {
    end: Offset,
    /// Each with the number of its cursor there.
    followers: BTreeMap<SubscriberKey, PartitionId>,
}

/// Tries a dispatcher's read until it succeeds or is no longer wanted.
pub(super) async fn serve(sessions: Rc<Sessions>, session: SharedSession, read: Read) {
    let (core, log) = (&sessions.parts.core, session.borrow().layout.log(read.cursor.partition));
    let late = || {
        session.borrow_mut().dispatcher.read_is_late(&read);
        session.borrow().wake.notify();
    };
    let mut warned = false;
    while session.borrow().dispatcher.awaits(&read) {
        let mut fetching =
            pin!(fetch(&sessions, &session, (read.cursor, read.lane), read.from, read.max_bytes, read.exists));
        let fetched = match core.runtime.timeout(LATE_AFTER, fetching.as_mut()).await {
            Some(fetched) => fetched,
            None => {
                late();
                fetching.await
            }
        };
        match fetched {
            Ok(page) => {
                let Some(page) = growth::admit(&sessions, &session, (&read, log), page, &late).await else { continue };
                session.borrow_mut().dispatcher.take_page(&read, page);
                return session.borrow().wake.notify();
            }
            Err(problem) => {
                if !std::mem::replace(&mut warned, true) && session.borrow().dispatcher.awaits(&read) {
                    tracing::warn!("delivery waits for a read of {}: {problem}", core.leaders.name_of(log));
                }
                late();
                core.runtime.sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// The events of a cursor's lane from `from` on. If `exists`, a replica that has not got that far is waited for.
pub(super) async fn fetch(
    sessions: &Rc<Sessions>,
    session: &SharedSession,
    (cursor, lane): (CursorId, Lane),
    from: u64,
    max_bytes: usize,
    exists: bool,
) -> Result<Page, Problem> {
    let log = session.borrow().layout.log(cursor.partition);
    if lane == Lane::Replay {
        let replays = session.borrow().opening.replays(cursor.partition).unwrap_or_default();
        return read_replays(&sessions.parts, (cursor.key.subscription, log), &replays, from, max_bytes).await;
    }
    let page = read_together(sessions, (log, from, max_bytes, exists)).await?;
    // A track that knows an end reads no further by itself, so whoever learns one must also hear when it moves.
    Ok(Page { end: follow(sessions, log, cursor, Offset(page.end)).0, ..page })
}

async fn read_together(sessions: &Rc<Sessions>, key: (GroupId, u64, usize, bool)) -> Result<Page, Problem> {
    let (log, from, max_bytes, exists) = key;
    let start_read = || {
        let (shared, (answer, answered)) = (sessions.clone(), oneshot::channel());
        sessions.parts.core.runtime.spawn(async move {
            let page = match exists {
                true => read_existing(&shared.parts, log, from, max_bytes).await,
                false => read(&shared.parts, log, from, max_bytes).await,
            };
            shared.reads.under_way.borrow_mut().remove(&key);
            let _ = answer.send(page);
        });
        answered.shared()
    };
    let answered = sessions.reads.under_way.borrow_mut().entry(key).or_insert_with(start_read).clone();
    answered.await.unwrap_or_else(|_| Err(shutting_down()))
}

/// Has a session told whenever the partition grows, and returns the furthest end known now.
fn follow(sessions: &Rc<Sessions>, log: GroupId, follower: CursorId, end: Offset) -> Offset {
    let mut tails = sessions.reads.tails.borrow_mut();
    let tail = tails.entry(log).or_insert_with(|| {
        sessions.parts.core.runtime.spawn(watch(sessions.clone(), log));
        Tail { end, followers: BTreeMap::new() }
    });
    tail.followers.insert(follower.key, follower.partition);
    end.max(tail.end)
}

async fn watch(sessions: Rc<Sessions>, log: GroupId) {
    let (tails, partitions) = (&sessions.reads.tails, &sessions.parts.partitions);
    while sessions.stage.get() != Stage::Stopped && !tails.borrow()[&log].followers.is_empty() {
        let known = tails.borrow()[&log].end;
        let grown = partitions.reader.follow(log, known).grown(WATCH_LIMIT * partitions.replicas.slowdown()).await;
        let (mut tails, open) = (tails.borrow_mut(), sessions.open.borrow());
        let tail = tails.get_mut(&log).expect("only this task removes it");
        tail.end = grown.unwrap_or(known);
        tail.followers.retain(|key, &mut number| {
            let Some(mut session) = open.get(key).map(|session| session.borrow_mut()) else { return false };
            if let Some(end) = grown {
                session.dispatcher.grown(number, end);
                session.wake.notify();
            }
            session.dispatcher.epoch(number).is_some()
        });
    }
    tails.borrow_mut().remove(&log);
}
