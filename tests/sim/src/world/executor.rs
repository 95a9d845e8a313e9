//! One thread and a virtual clock for every task of every node.
//!
//! Tasks run in the order that they were woken, and take no time. The clock moves only when none can run, and then
//! straight to the next timer. Nothing here depends on the host, so equal inputs give an equal trace.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use weirline_record::Address;

use super::logging;

/// More steps than this at one instant are a loop that would keep a real core busy for ever.
const STEPS_AN_INSTANT: u64 = 200_000;

/// Tasks that are paused and killed together: one queue of one core, or the test's own.
#[derive(Default)]
pub(super) struct Domain {
    place: Option<Address>,
    pauses: Cell<u32>,
    dead: Cell<bool>,
    /// Woken during a pause.
    held: RefCell<Vec<Arc<Alarm>>>,
}

impl Domain {
    pub(super) fn of(place: Address) -> Rc<Domain> {
        Rc::new(Domain { place: Some(place), ..Domain::default() })
    }

    pub(super) fn is_dead(&self) -> bool {
        self.dead.get()
    }
}

type Ready = Arc<Mutex<VecDeque<Arc<Alarm>>>>;

/// A task's waker.
struct Alarm {
    slot: usize,
    /// Stays set once the task has ended, so that a late wake never reaches the slot's next tenant.
    queued: AtomicBool,
    ready: Ready,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, Ordering::Relaxed) {
            self.ready.lock().expect("nothing panics under this lock").push_back(self.clone());
        }
    }
}

struct Slot {
    /// `None` while it is being polled.
    future: Option<LocalBoxFuture<'static, ()>>,
    domain: Rc<Domain>,
    alarm: Arc<Alarm>,
}

enum Timer {
    Wake(Waker),
    Call(Box<dyn FnOnce()>),
}

/// A moment in nanoseconds, and a number that keeps the timers of one moment in the order that they were set.
type TimerKey = (u64, u64);

pub(super) struct Executor {
    now_ns: Cell<u64>,
    slots: RefCell<Vec<Option<Slot>>>,
    free_slots: RefCell<Vec<usize>>,
    ready: Ready,
    timers: RefCell<BTreeMap<TimerKey, Timer>>,
    timers_set: Cell<u64>,
    random: RefCell<fastrand::Rng>,
    trace: Cell<u64>,
    steps: Cell<u64>,
    steps_before_instant: Cell<u64>,
}

impl Executor {
    pub(super) fn new(seed: u64) -> Rc<Executor> {
        Rc::new(Executor {
            now_ns: Cell::new(0),
            slots: RefCell::default(),
            free_slots: RefCell::default(),
            ready: Ready::default(),
            timers: RefCell::default(),
            timers_set: Cell::new(0),
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
            trace: Cell::new(seed),
            steps: Cell::new(0),
            steps_before_instant: Cell::new(0),
        })
    }

    pub(super) fn now(&self) -> Duration {
        Duration::from_nanos(self.now_ns.get())
    }

    pub(super) fn steps(&self) -> u64 {
        self.steps.get()
    }

    /// A generator of its own, so that one user's draws do not shift another's.
    pub(super) fn fork_random(&self) -> fastrand::Rng {
        self.random.borrow_mut().fork()
    }

    pub(super) fn trace(&self) -> u64 {
        self.trace.get()
    }

    pub(super) fn add_to_trace(&self, value: u64) {
        self.trace.update(|trace| (trace.rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    }

    /// A task of a dead domain is dropped at its turn, and not inside the caller.
    pub(super) fn spawn(&self, domain: &Rc<Domain>, future: LocalBoxFuture<'static, ()>) {
        let mut slots = self.slots.borrow_mut();
        let slot = self.free_slots.borrow_mut().pop().unwrap_or_else(|| {
            slots.push(None);
            slots.len() - 1
        });
        let alarm = Arc::new(Alarm { slot, queued: AtomicBool::new(false), ready: self.ready.clone() });
        alarm.wake_by_ref();
        slots[slot] = Some(Slot { future: Some(future), domain: domain.clone(), alarm });
    }

    pub(super) fn sleep(self: &Rc<Self>, duration: Duration) -> Sleep {
        Sleep { executor: self.clone(), until_ns: self.moment_after(duration), timer: None }
    }

    pub(super) fn call_after(&self, delay: Duration, call: impl FnOnce() + 'static) {
        self.set_timer(self.moment_after(delay), Timer::Call(Box::new(call)));
    }

    pub(super) fn pause(&self, domain: &Domain) {
        domain.pauses.update(|pauses| pauses + 1);
    }

    pub(super) fn resume(&self, domain: &Domain) {
        domain.pauses.update(|pauses| pauses.saturating_sub(1));
        if domain.pauses.get() == 0 {
            self.ready().extend(domain.held.take());
        }
    }

    /// None of the domain's tasks runs again. Each is dropped at its turn, before the clock moves.
    pub(super) fn kill(&self, domain: &Rc<Domain>) {
        domain.dead.set(true);
        self.ready().extend(domain.held.take());
        let slots = self.slots.borrow();
        slots
            .iter()
            .flatten()
            .filter(|slot| Rc::ptr_eq(&slot.domain, domain))
            .for_each(|slot| slot.alarm.wake_by_ref());
    }

    /// Runs one task, or else fires the next timer. False, with the clock at `deadline`, if neither is due by then.
    pub(super) fn step(&self, deadline: Duration) -> bool {
        self.steps.update(|steps| steps + 1);
        let next = self.ready().pop_front();
        if let Some(alarm) = next {
            self.poll(alarm);
            return true;
        }
        let deadline_ns = deadline.as_nanos().try_into().unwrap_or(u64::MAX);
        let mut timers = self.timers.borrow_mut();
        let due = timers.first_entry().filter(|timer| timer.key().0 <= deadline_ns).map(|timer| timer.remove_entry());
        drop(timers);
        self.advance(due.as_ref().map_or(deadline_ns, |((at_ns, _), _)| *at_ns));
        match due {
            Some((_, Timer::Wake(waker))) => waker.wake(),
            Some((_, Timer::Call(call))) => call(),
            None => return false,
        }
        true
    }

    /// Drops every task and timer. They hold the executor, so nothing is freed otherwise.
    pub(super) fn clear(&self) {
        loop {
            let (slots, timers) = (self.slots.take(), self.timers.take());
            self.free_slots.take();
            self.ready().clear();
            if slots.is_empty() && timers.is_empty() {
                return;
            }
            for slot in slots.iter().flatten() {
                slot.alarm.queued.store(true, Ordering::Relaxed);
                slot.domain.dead.set(true);
            }
        }
    }

    fn poll(&self, alarm: Arc<Alarm>) {
        let (future, domain) = {
            let mut slots = self.slots.borrow_mut();
            let Some(slot) = slots[alarm.slot].as_mut().filter(|slot| Arc::ptr_eq(&slot.alarm, &alarm)) else { return };
            if slot.domain.pauses.get() > 0 && !slot.domain.is_dead() {
                return slot.domain.held.borrow_mut().push(alarm);
            }
            (slot.future.take(), slot.domain.clone())
        };
        let mut future = future.expect("a task does not run the world");
        let busy = self.steps.get() - self.steps_before_instant.get();
        assert!(busy < STEPS_AN_INSTANT, "a task on {:?} runs again and again, and never waits", domain.place);
        logging::set_scene(self.now(), domain.place);
        self.add_to_trace(self.now_ns.get() ^ (alarm.slot as u64) << 48);

        alarm.queued.store(false, Ordering::Relaxed);
        let waker = Waker::from(alarm.clone());
        let ended = domain.is_dead() || future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready();
        if ended {
            alarm.queued.store(true, Ordering::Relaxed);
            self.slots.borrow_mut()[alarm.slot] = None;
            self.free_slots.borrow_mut().push(alarm.slot);
        } else {
            self.slots.borrow_mut()[alarm.slot].as_mut().expect("only this call frees it").future = Some(future);
        }
    }

    fn advance(&self, to_ns: u64) {
        if to_ns > self.now_ns.get() {
            self.now_ns.set(to_ns);
            self.steps_before_instant.set(self.steps.get());
        }
        logging::set_scene(self.now(), None);
    }

    fn ready(&self) -> std::sync::MutexGuard<'_, VecDeque<Arc<Alarm>>> {
        self.ready.lock().expect("nothing panics under this lock")
    }

    fn moment_after(&self, duration: Duration) -> u64 {
        self.now_ns.get().saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX))
    }

    fn set_timer(&self, at_ns: u64, timer: Timer) -> TimerKey {
        self.timers_set.update(|set| set + 1);
        let key = (at_ns, self.timers_set.get());
        self.timers.borrow_mut().insert(key, timer);
        key
    }
}

/// Ends at a moment of virtual time.
pub struct Sleep {
    executor: Rc<Executor>,
    until_ns: u64,
    timer: Option<TimerKey>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if self.executor.now_ns.get() >= self.until_ns {
            return Poll::Ready(());
        }
        match self.timer {
            None => self.timer = Some(self.executor.set_timer(self.until_ns, Timer::Wake(context.waker().clone()))),
            Some(key) => {
                if let Some(Timer::Wake(waker)) = self.executor.timers.borrow_mut().get_mut(&key) {
                    waker.clone_from(context.waker());
                }
            }
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let _timer = self.timer.and_then(|key| self.executor.timers.borrow_mut().remove(&key));
    }
}
