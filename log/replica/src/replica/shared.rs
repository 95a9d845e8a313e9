//! A replica as its tasks share it: the way to its state, the calls to its log that wait, and ending those tasks before
//! the log is closed.

use std::cell::{Cell, Ref, RefCell};
use std::convert::Infallible;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use futures_channel::{mpsc, oneshot};
use futures_util::StreamExt;
use futures_util::lock::Mutex;
use weirline_store::{Disk, Entry, Log, ReadError};

use super::context::Context;
use super::{Replica, open};
use crate::error::OpenError;
use crate::group::{GroupSpec, Machine};
use crate::ids::GroupId;
use crate::manager::GroupManager;
use crate::signal::Signal;
use crate::tasks;

#[derive(Default)]
pub(crate) struct Signals {
    pub driver: Signal,
    pub writer: Signal,
    pub upkeep: Signal,
}

impl Signals {
    pub fn raise_all(&self) {
        self.driver.raise();
        self.writer.raise();
        self.upkeep.raise();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Close,
    Destroy,
}

pub(crate) struct Shared {
    pub id: GroupId,
    pub manager: Rc<GroupManager>,
    pub log: Log,
    pub signals: Rc<Signals>,
    pub compact: bool,
    disk: Rc<dyn Disk>,
    directory: PathBuf,
    replica: RefCell<Replica>,
    roll_wanted: Cell<bool>,
    /// Each task holds a clone, so the channel ends when the last task does. `None` once the replica is closing.
    task_token: RefCell<Option<mpsc::UnboundedSender<Infallible>>>,
    /// `None` once the log is closed.
    tasks_ended: Mutex<Option<mpsc::UnboundedReceiver<Infallible>>>,
}

impl Shared {
    pub async fn open(
        manager: Rc<GroupManager>,
        spec: GroupSpec,
        machine: Rc<dyn Machine>,
    ) -> Result<Rc<Shared>, OpenError> {
        let (log, recovered) = open::recover(&manager, &spec, &*machine).await?;
        let (token, tasks_ended) = mpsc::unbounded();
        let signals = Rc::new(Signals::default());
        let shared = Rc::new_cyclic(|shared| {
            let context = Context {
                group: spec.id,
                id: spec.replica,
                manager: manager.clone(),
                log: log.clone(),
                signals: signals.clone(),
                compact: spec.compact,
                shared: shared.clone(),
            };
            Shared {
                id: spec.id,
                manager,
                log,
                signals,
                compact: spec.compact,
                disk: spec.disk.clone(),
                directory: spec.directory.clone(),
                replica: RefCell::new(open::assemble(context, recovered)),
                roll_wanted: Cell::new(false),
                task_token: RefCell::new(Some(token)),
                tasks_ended: Mutex::new(Some(tasks_ended)),
            }
        });
        shared.with(|replica| {
            open::found(replica, &spec);
            replica.review_damage();
        });
        shared.spawn(|shared| tasks::drive(shared, machine.clone()));
        shared.spawn(|shared| tasks::write(shared, machine));
        shared.spawn(tasks::keep_up);
        shared.signals.raise_all();
        Ok(shared)
    }

    pub fn replica(&self) -> Ref<'_, Replica> {
        self.replica.borrow()
    }

    /// Every change to the replica goes through here, so that the group manager always knows whether it needs ticks.
    pub fn with<R>(&self, change: impl FnOnce(&mut Replica) -> R) -> R {
        let mut replica = self.replica.borrow_mut();
        let result = change(&mut replica);
        replica.enrol_for_ticks();
        result
    }

    /// Runs `job` as a task that closing waits for. After closing has begun it does not run.
    pub fn spawn<F: Future<Output = ()> + 'static>(self: &Rc<Self>, job: impl FnOnce(Rc<Shared>) -> F) {
        let Some(token) = self.task_token.borrow().clone() else { return };
        let job = job(self.clone());
        self.manager.runtime.spawn(async move {
            job.await;
            drop(token);
        });
    }

    /// Runs `job` to its end even if the caller stops waiting, as the store requires of whatever changes files.
    pub async fn finish<F: Future + 'static>(self: &Rc<Self>, job: impl FnOnce(Rc<Shared>) -> F) -> Option<F::Output> {
        let (sender, receiver) = oneshot::channel();
        self.spawn(|shared| {
            let job = job(shared);
            async move { drop(sender.send(job.await)) }
        });
        receiver.await.ok()
    }

    pub async fn end(self: &Rc<Self>, ending: Ending) {
        self.with(|replica| {
            replica.stop();
            replica.closed = true;
        });
        self.task_token.take();
        let (shared, (sender, receiver)) = (self.clone(), oneshot::channel::<()>());
        self.manager.runtime.spawn(async move {
            shared.end_log(ending).await;
            drop(sender);
        });
        receiver.await.ok();
    }

    async fn end_log(&self, ending: Ending) {
        let mut tasks_ended = self.tasks_ended.lock().await;
        let was_open = tasks_ended.is_some();
        if let Some(mut tasks) = tasks_ended.take() {
            tasks.next().await;
        }
        let outcome = match (ending, was_open) {
            (Ending::Close, false) => Ok(()),
            (Ending::Close, true) => self.log.close().await.map_err(|error| error.to_string()),
            (Ending::Destroy, true) => self.log.destroy().await.map_err(|error| error.to_string()),
            (Ending::Destroy, false) => Log::remove(&*self.disk, &self.directory).await.map_err(|it| it.to_string()),
        };
        if let Err(error) = outcome {
            tracing::warn!(group = %self.id, %error, "the log did not close cleanly");
        }
        if was_open {
            self.manager.forget(self.id);
        }
    }

    /// Has upkeep seal the open segment, if it has events.
    pub fn request_roll(&self) {
        if self.log.segments().last().is_some_and(|it| !it.sealed && it.end_offset > it.start_offset) {
            self.roll_wanted.set(true);
        }
        self.signals.upkeep.raise();
    }

    pub fn take_roll_request(&self) -> bool {
        self.roll_wanted.take()
    }

    /// The first entries of `range`, up to one message's worth.
    pub async fn read_entries(&self, range: Range<u64>) -> Result<Vec<Entry>, ReadError> {
        self.manager.counts.borrow_mut().disk_reads += 1;
        self.watch_for_damage(self.log.read(range, self.manager.settings.message_bytes).await)
    }

    pub fn watch_for_damage<T>(&self, outcome: Result<T, ReadError>) -> Result<T, ReadError> {
        match &outcome {
            Err(ReadError::Damaged(_)) => self.with(Replica::review_damage),
            Ok(_) | Err(ReadError::BelowStart(_)) => {}
            Err(error) => tracing::warn!(group = %self.id, %error, "a read of the log failed"),
        }
        outcome
    }

    pub async fn drop_through(&self, index: u64) {
        self.note(self.log.drop_through(index).await, "deleting segments");
        self.with(Replica::review_damage);
    }

    pub async fn scrub(&self, max_bytes: usize) -> bool {
        let outcome = self.log.scrub(max_bytes).await;
        let finished_pass = outcome.as_ref().map_or(true, |scrubbed| scrubbed.finished_pass);
        self.note(outcome, "a scrub");
        self.with(Replica::review_damage);
        self.signals.upkeep.raise();
        finished_pass
    }

    pub async fn rest(&self) {
        if !self.replica().is_stopped() {
            self.note(self.log.rest().await, "putting the log to rest");
        }
    }

    /// Fences the replica if its log can no longer be written.
    pub fn check_log(&self) {
        if let Some(fault) = self.log.fault() {
            self.with(|replica| replica.fence(fault));
        }
    }

    /// For work that is tried again later if it fails.
    pub fn note<T>(&self, outcome: Result<T, impl std::fmt::Display>, work: &str) {
        if let Err(error) = outcome {
            tracing::debug!(group = %self.id, %error, "{work} failed");
        }
        self.check_log();
    }

    pub async fn pause(&self) {
        self.manager.runtime.sleep(self.manager.settings.tick).await;
    }
}
