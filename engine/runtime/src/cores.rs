//! Messages between the cores of a node. Nothing is shared between threads: cores talk by sending each other work.
//!
//! Each core has one part of each type, and a part reaches only the parts of its own type on the other cores.

use std::any::{Any, TypeId, type_name};
use std::cell::RefCell;
use std::future::{Future, pending};
use std::rc::{Rc, Weak};

use futures_channel::oneshot;
use futures_util::future::{Either, join_all};
use rustc_hash::FxHashMap;

use crate::Runtime;

type Work = dyn FnOnce(&Rc<Cores>) + Send;

/// Work for another core of this node. Hand it to that core's [`Cores::run`].
pub struct Job(Box<Work>);

/// One core's end of the mail between cores.
pub struct Cores {
    own: u16,
    count: u16,
    runtime: Rc<dyn Runtime>,
    post: Box<dyn Fn(u16, Job)>,
    parts: RefCell<FxHashMap<TypeId, Weak<dyn Any>>>,
}

impl Cores {
    /// `post` must deliver every job, in order for each pair of cores, and never inside the call.
    pub fn new(own: u16, count: u16, runtime: Rc<dyn Runtime>, post: impl Fn(u16, Job) + 'static) -> Rc<Cores> {
        Rc::new(Cores { own, count, runtime, post: Box::new(post), parts: RefCell::default() })
    }

    pub fn run(self: &Rc<Self>, job: Job) {
        job.0(self);
    }

    /// Makes `part` the one that this core's jobs for a `P` go to. Call it before the first job runs.
    pub fn siblings<P: 'static>(self: &Rc<Self>, part: &Weak<P>) -> Siblings<P> {
        let earlier = self.parts.borrow_mut().insert(TypeId::of::<P>(), part.clone());
        assert!(earlier.is_none(), "a core has one {}", type_name::<P>());
        Siblings { cores: self.clone(), own: part.clone() }
    }

    /// `None` once the core is being taken down.
    fn part<P: 'static>(&self) -> Option<Rc<P>> {
        self.parts.borrow().get(&TypeId::of::<P>())?.upgrade()?.downcast().ok()
    }

    fn send(&self, core: u16, work: impl FnOnce(&Rc<Cores>) + Send + 'static) {
        (self.post)(core, Job(Box::new(work)));
    }
}

/// The way from a part, which holds this, to the same part on each core.
pub struct Siblings<P> {
    cores: Rc<Cores>,
    own: Weak<P>,
}

impl<P: 'static> Siblings<P> {
    /// The part that holds this.
    pub fn own(&self) -> Rc<P> {
        self.own.upgrade().expect("a part is whole while its methods run")
    }

    /// Runs `work` on `core`, later, and in order with all else that this core sends there.
    pub fn send(&self, core: impl Into<u16>, work: impl FnOnce(&Rc<P>) + Send + 'static) {
        self.cores.send(core.into(), move |cores| {
            if let Some(part) = cores.part() {
                work(&part);
            }
        });
    }

    /// Runs `work` on each other core, later.
    pub fn tell_others(&self, work: impl Fn(&Rc<P>) + Clone + Send + 'static) {
        (0..self.cores.count).filter(|&core| core != self.cores.own).for_each(|core| self.send(core, work.clone()));
    }

    /// Runs `work` here, now, and on each other core later.
    pub fn tell_all(&self, work: impl Fn(&Rc<P>) + Clone + Send + 'static) {
        self.tell_others(work.clone());
        work(&self.own());
    }

    /// Calls `work` on `core` and gives its future's output. Calls reach a core in the order that they were made. On
    /// another core the future runs to its end, even if the caller stops waiting.
    pub fn on<C, W, F>(&self, core: C, work: W) -> impl Future<Output = F::Output> + use<P, C, W, F>
    where
        C: Into<u16>,
        W: FnOnce(Rc<P>) -> F + Send + 'static,
        F: Future<Output: Send> + 'static,
    {
        let (core, home) = (core.into(), self.cores.own);
        if core == home {
            return Either::Left(work(self.own()));
        }
        let (sender, receiver) = oneshot::channel();
        self.cores.send(core, move |cores| {
            let Some(part) = cores.part() else { return };
            let (future, there) = (work(part), cores.clone());
            cores.runtime.spawn(async move {
                let output = future.await;
                // Sent from the caller's own core, so that no task is ever woken by another thread.
                there.send(home, move |_| drop(sender.send(output)));
            });
        });
        Either::Right(async move {
            match receiver.await {
                Ok(output) => output,
                // The other core has stopped, so this one is about to.
                Err(oneshot::Canceled) => pending().await,
            }
        })
    }

    /// [`Siblings::on`] for every core at once; the outputs are in the order of the cores.
    pub async fn on_all<W, F>(&self, work: W) -> Vec<F::Output>
    where
        W: FnOnce(Rc<P>) -> F + Clone + Send + 'static,
        F: Future<Output: Send> + 'static,
    {
        join_all((0..self.cores.count).map(|core| self.on(core, work.clone()))).await
    }
}
