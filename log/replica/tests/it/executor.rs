//! A single-threaded executor with a virtual clock. Tasks belong to a process, which can be killed or paused.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::LocalBoxFuture;
use weirline_runtime::{Queue, Runtime};

/// The process of the test itself and of the network.
pub const WORLD: u32 = 0;

struct Task {
    process: u32,
    future: LocalBoxFuture<'static, ()>,
    waker: Waker,
}

struct Wakeup(u64, Arc<Mutex<VecDeque<u64>>>);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.1.lock().unwrap().push_back(self.0);
    }
}

pub struct Executor {
    pub random: RefCell<fastrand::Rng>,
    pub polls: Cell<u64>,
    now: Cell<Duration>,
    serial: Cell<u64>,
    tasks: RefCell<BTreeMap<u64, Task>>,
    runnable: Arc<Mutex<VecDeque<u64>>>,
    timers: RefCell<BTreeMap<(Duration, u64), oneshot::Sender<()>>>,
    paused: RefCell<BTreeSet<u32>>,
}

impl Executor {
    pub fn new(seed: u64) -> Rc<Executor> {
        Rc::new(Executor {
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
            polls: Cell::default(),
            now: Cell::default(),
            serial: Cell::default(),
            tasks: RefCell::default(),
            runnable: Arc::default(),
            timers: RefCell::default(),
            paused: RefCell::default(),
        })
    }

    pub fn now(&self) -> Duration {
        self.now.get()
    }

    pub fn below(&self, limit: u64) -> u64 {
        self.random.borrow_mut().u64(..limit)
    }

    fn next_serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    pub fn spawn(&self, process: u32, future: impl Future<Output = ()> + 'static) {
        let id = self.next_serial();
        let waker = Waker::from(Arc::new(Wakeup(id, self.runnable.clone())));
        waker.wake_by_ref();
        self.tasks.borrow_mut().insert(id, Task { process, future: Box::pin(future), waker });
    }

    pub fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        let (sender, receiver) = oneshot::channel();
        self.timers.borrow_mut().insert((self.now() + duration, self.next_serial()), sender);
        Box::pin(async move { receiver.await.unwrap_or_default() })
    }

    pub fn kill(&self, process: u32) {
        let tasks: Vec<_> = self.tasks.borrow_mut().extract_if(.., |_, task| task.process == process).collect();
        drop(tasks);
        self.paused.borrow_mut().remove(&process);
    }

    pub fn kill_all(&self) {
        drop(self.tasks.take());
    }

    pub fn pause(&self, process: u32) {
        self.paused.borrow_mut().insert(process);
    }

    pub fn resume(&self, process: u32) {
        self.paused.borrow_mut().remove(&process);
        self.tasks.borrow().values().filter(|task| task.process == process).for_each(|task| task.waker.wake_by_ref());
    }

    /// Runs until `done`, which is asked whenever nothing is runnable, or until `limit` has passed.
    pub fn run(&self, limit: Duration, mut done: impl FnMut() -> bool) -> bool {
        let deadline = self.now() + limit;
        loop {
            self.run_runnable();
            if done() {
                return true;
            }
            let mut timers = self.timers.borrow_mut();
            let Some(timer) = timers.first_entry().filter(|timer| timer.key().0 <= deadline) else {
                self.now.set(deadline);
                return false;
            };
            self.now.set(timer.key().0);
            timer.remove().send(()).ok();
        }
    }

    fn run_runnable(&self) {
        for _ in 0..1_000_000 {
            let Some(id) = self.runnable.lock().unwrap().pop_front() else { return };
            let Some(mut task) = self.tasks.borrow_mut().remove(&id) else { continue };
            let is_paused = self.paused.borrow().contains(&task.process);
            self.polls.update(|polls| polls + 1);
            if is_paused || task.future.as_mut().poll(&mut Context::from_waker(&task.waker)).is_pending() {
                self.tasks.borrow_mut().insert(id, task);
            }
        }
        panic!("tasks spin without letting time pass");
    }
}

/// One process's view of the executor.
pub struct Process {
    pub executor: Rc<Executor>,
    pub id: u32,
    pub wall_offset_ms: Rc<Cell<u64>>,
}

impl Runtime for Process {
    fn now(&self) -> Duration {
        self.executor.now()
    }

    fn wall_ms(&self) -> u64 {
        self.wall_offset_ms.get() + self.now().as_millis() as u64
    }

    fn random(&self) -> u64 {
        self.executor.random.borrow_mut().u64(..)
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        self.executor.sleep(duration)
    }

    fn yield_now(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(futures_lite::future::yield_now())
    }

    fn spawn_in(&self, _queue: Queue, task: LocalBoxFuture<'static, ()>) {
        self.executor.spawn(self.id, task);
    }
}
