//! A machine's clocks, and the [`Runtime`] that each of its cores is given.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use weirline_record::Address;
use weirline_runtime::{Queue, Runtime};

use super::executor::{Domain, Executor};

/// What every wall clock shows when a world begins: the start of 2030.
pub const FIRST_WALL_MS: u64 = 1_893_456_000_000;
const MILLION: u128 = 1_000_000;

/// Both clocks of one machine. They run at one rate, which need not be the true one.
pub(super) struct Clock {
    /// The true time and the monotonic reading when the rate last changed.
    anchor: Cell<(Duration, Duration)>,
    rate_ppm: Cell<u32>,
    /// What to add to the monotonic reading to get the wall clock's.
    wall_offset_ms: Cell<u64>,
}

impl Clock {
    pub(super) fn new(now: Duration, uptime: Duration) -> Clock {
        let wall_offset_ms = FIRST_WALL_MS + now.as_millis() as u64 - uptime.as_millis() as u64;
        Clock {
            anchor: Cell::new((now, uptime)),
            rate_ppm: Cell::new(MILLION as u32),
            wall_offset_ms: Cell::new(wall_offset_ms),
        }
    }

    pub(super) fn set_drift(&self, now: Duration, drift_ppm: i32) {
        self.anchor.set((now, self.read(now)));
        self.rate_ppm.set((MILLION as u32).saturating_add_signed(drift_ppm).max(1));
    }

    pub(super) fn step_wall(&self, by_ms: i64) {
        self.wall_offset_ms.update(|offset_ms| offset_ms.saturating_add_signed(by_ms));
    }

    fn read(&self, now: Duration) -> Duration {
        let (then, reading) = self.anchor.get();
        reading + Duration::from_nanos(((now - then).as_nanos() * u128::from(self.rate_ppm.get()) / MILLION) as u64)
    }

    /// The true time that it takes for this clock to advance by at least `duration`.
    fn true_length(&self, duration: Duration) -> Duration {
        let nanos = (duration.as_nanos() * MILLION).div_ceil(self.rate_ppm.get().into()) + 1;
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}

pub(super) struct CoreRuntime {
    executor: Rc<Executor>,
    clock: Rc<Clock>,
    random: RefCell<fastrand::Rng>,
    pub(super) consensus: Rc<Domain>,
    pub(super) data: Rc<Domain>,
}

impl CoreRuntime {
    pub(super) fn new(executor: &Rc<Executor>, clock: &Rc<Clock>, place: Address) -> Rc<CoreRuntime> {
        Rc::new(CoreRuntime {
            executor: executor.clone(),
            clock: clock.clone(),
            random: RefCell::new(executor.fork_random()),
            consensus: Domain::of(place),
            data: Domain::of(place),
        })
    }

    pub(super) fn domains(&self) -> [&Rc<Domain>; 2] {
        [&self.consensus, &self.data]
    }
}

impl Runtime for CoreRuntime {
    fn now(&self) -> Duration {
        self.clock.read(self.executor.now())
    }

    fn wall_ms(&self) -> u64 {
        self.now().as_millis() as u64 + self.clock.wall_offset_ms.get()
    }

    fn random(&self) -> u64 {
        self.random.borrow_mut().u64(..)
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        Box::pin(self.executor.sleep(self.clock.true_length(duration)))
    }

    fn yield_now(&self) -> LocalBoxFuture<'static, ()> {
        // It takes time, or a loop that yields until its disk answers would stop the clock.
        Box::pin(self.executor.sleep(Duration::from_micros(self.random.borrow_mut().u64(1..20))))
    }

    fn spawn_in(&self, queue: Queue, task: LocalBoxFuture<'static, ()>) {
        self.executor.spawn(if queue == Queue::Consensus { &self.consensus } else { &self.data }, task);
    }
}
