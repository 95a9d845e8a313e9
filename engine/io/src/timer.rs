//! A core's timers, and the standing tick that fires them.
//!
//! glommio can park with tasks still runnable, and then sleeps until a timer or an event wakes it. So the tick always holds one
//! glommio timer, at most [`IDLE_TICK`] away. It is the only one: glommio's timers register anew at each poll, and its
//! reactor scans all of them at each turn.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::{Future, poll_fn};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};

use crate::watchdog::Watchdog;

const TICK: Duration = Duration::from_millis(10);
/// The tick of a core that has work, which is when such a park happens and when somebody waits for its end.
const BUSY_TICK: Duration = Duration::from_millis(1);
/// The tick of a core that has not been busy for a [`TICK`]. Waking is most of what such a core costs.
const IDLE_TICK: Duration = Duration::from_millis(30);
/// More tasks than this since the last tick, itself included, make a core busy.
const BUSY_TASKS: u64 = 8;
/// Stands in for a wait too long to add to an `Instant`.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

type Key = (Instant, u64);

struct Timers {
    waiting: BTreeMap<Key, Waker>,
    next_id: u64,
    watchdog: Watchdog,
    /// When the tick will run by itself, and how to run it sooner.
    tick: Option<(Instant, Waker)>,
}

thread_local! {
    static TIMERS: RefCell<Option<Timers>> = const { RefCell::new(None) };
}

fn with_timers<T>(action: impl FnOnce(&mut Timers) -> T) -> Option<T> {
    TIMERS.try_with(|timers| timers.borrow_mut().as_mut().map(action)).ok().flatten()
}

/// Gives this thread timers. They fire once [`tick`] runs.
pub(crate) fn start(executor: &glommio::LocalExecutor) -> std::io::Result<()> {
    let watchdog = Watchdog::start(executor, IDLE_TICK * 2)?;
    TIMERS.set(Some(Timers { waiting: BTreeMap::new(), next_id: 0, watchdog, tick: None }));
    Ok(())
}

pub(crate) fn tick() -> impl Future<Output = ()> {
    let (mut alarm, mut busy_at) = (glommio::timer::Timer::new(TICK), Instant::now());
    poll_fn(move |context| {
        let now = Instant::now();
        while let Some(waker) = pop_due(now) {
            waker.wake();
        }
        let busy = glommio::executor().executor_stats().tasks_executed() > BUSY_TASKS;
        let quiet_tick = if now - busy_at < TICK { TICK } else { IDLE_TICK };
        let latest = now + if busy { BUSY_TICK } else { quiet_tick };
        if busy {
            busy_at = now;
        }
        let Some(next) = with_timers(|timers| {
            let next = timers.waiting.first_key_value().map_or(latest, |(key, _)| key.0.min(latest));
            timers.watchdog.feed();
            timers.tick = Some((next, context.waker().clone()));
            next
        }) else {
            return Poll::Ready(());
        };
        alarm.reset(next.saturating_duration_since(Instant::now()));
        if Pin::new(&mut alarm).poll(context).is_ready() {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    })
}

pub(crate) fn stop() {
    drop(TIMERS.take());
}

fn pop_due(now: Instant) -> Option<Waker> {
    with_timers(|timers| Some(timers.waiting.first_entry().filter(|first| first.key().0 <= now)?.remove())).flatten()
}

/// Ends once `duration` has passed.
pub fn sleep(duration: Duration) -> Sleep {
    Sleep::until(Instant::now() + duration.min(FOREVER))
}

/// The output of `future`, or `None` if `limit` passes first.
pub async fn timeout<F: Future>(limit: Duration, future: F) -> Option<F::Output> {
    match select(pin!(future), sleep(limit)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

/// A future that ends at a deadline. It must be polled on a core, and on one core only.
#[derive(Debug)]
#[must_use = "a sleep does nothing until it is awaited"]
pub struct Sleep {
    deadline: Instant,
    id: Option<u64>,
}

impl Sleep {
    pub fn until(deadline: Instant) -> Sleep {
        Sleep { deadline, id: None }
    }

    /// Moves the deadline. The sleep must be polled again afterwards.
    pub fn reset(&mut self, deadline: Instant) {
        self.cancel();
        self.deadline = deadline;
    }

    fn cancel(&mut self) {
        if let Some(id) = self.id.take() {
            with_timers(|timers| timers.waiting.remove(&(self.deadline, id)));
        }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let deadline = self.deadline;
        if Instant::now() >= deadline {
            self.cancel();
            return Poll::Ready(());
        }
        let early_tick = with_timers(|timers| {
            let id = *self.id.get_or_insert_with(|| {
                timers.next_id += 1;
                timers.next_id
            });
            let waker = context.waker();
            timers
                .waiting
                .entry((deadline, id))
                .and_modify(|held| held.clone_from(waker))
                .or_insert_with(|| waker.clone());
            timers.tick.take_if(|(due, _)| deadline < *due)
        });
        if let Some((_, tick)) = early_tick.expect("timers are polled on a core") {
            tick.wake();
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.cancel();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sleep_holds_one_entry_however_often_it_is_polled_and_none_once_dropped() {
        crate::block_on(async {
            let entries = || with_timers(|timers| timers.waiting.len());
            let mut hour = sleep(Duration::from_secs(3600));
            for _ in 0..100 {
                assert!(futures_lite::future::poll_once(&mut hour).await.is_none());
            }
            assert_eq!(entries(), Some(1));
            drop(hour);
            assert_eq!(entries(), Some(0));
        });
    }
}
