//! The machine on which `weirline backup` and `weirline restore` run: outside the nodes, with a simulated store.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::{Either, LocalBoxFuture, select};
use weirline_archive::sim::SimStore;
use weirline_archive::{Listing, ObjectStore, StoreFuture};
use weirline_backup::copier::{self, Call, Error, Host, Repository};
use weirline_broker::{Code, Context, Problem};
use weirline_runtime::{Queue, Runtime};
use weirline_services::Services;

use crate::Cluster;

/// How long it waits for one answer, from a node or from the store.
const ANSWER_LIMIT: Duration = Duration::from_secs(3);
/// How long it repeats a call to a cluster that is unavailable.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Clones are one process.
#[derive(Clone)]
pub struct Copier(Rc<Process>);

type Hook = Box<dyn FnMut(&Call) -> LocalBoxFuture<'static, ()>>;

struct Process {
    cluster: Cluster,
    name: String,
    random: RefCell<Rng>,
    /// Whether it takes every other process for dead.
    is_alone: Cell<bool>,
    snapshot_taken: RefCell<Range<Duration>>,
    before_call: RefCell<Option<Hook>>,
}

impl Copier {
    pub fn new(cluster: &Cluster) -> Copier {
        let (is_alone, snapshot_taken, before_call) = Default::default();
        let (name, random) = (cluster.random().u32(..).to_string(), RefCell::new(cluster.random()));
        Copier(Rc::new(Process { cluster: cluster.clone(), name, random, is_alone, snapshot_taken, before_call }))
    }

    /// It takes over any lock that it finds, as it would that of a process that has ended.
    pub fn alone(self) -> Copier {
        self.0.is_alone.set(true);
        self
    }

    /// Each call to the cluster first waits for what `hook` gives.
    pub fn before_call(self, hook: impl FnMut(&Call) -> LocalBoxFuture<'static, ()> + 'static) -> Copier {
        self.0.before_call.replace(Some(Box::new(hook)));
        self
    }

    pub fn repository(&self, store: &SimStore) -> Repository {
        let store = Impatient { store: store.handle(self.0.clone()), clock: self.0.clone() };
        Repository::new(Rc::new(store), self.0.clone(), "the store")
    }

    /// From the request for its last snapshot to the answer.
    pub fn snapshot_taken(&self) -> Range<Duration> {
        self.0.snapshot_taken.borrow().clone()
    }

    /// At any core that is up. `None` if there is no answer.
    async fn try_call(&self, call: Call) -> Option<Result<Bytes, Problem>> {
        let (cluster, mut nodes) = (&self.0.cluster, self.0.cluster.nodes());
        nodes.retain(|node| node.is_up());
        let node = self.0.random.borrow_mut().choice(nodes)?;
        let core = self.0.random.borrow_mut().u16(..node.cores().max(1));
        let services = node.services(core)?;
        let task = cluster.spawn_on(node.id().0, core, async move |_, context| answer(&services, &context, call).await);
        match select(task, pin!(cluster.sleep(ANSWER_LIMIT))).await {
            Either::Left((answer, _)) => answer,
            Either::Right(_) => None,
        }
    }
}

async fn answer(services: &Services, context: &Context, call: Call) -> Result<Bytes, Problem> {
    let (backups, restores) = (&services.backups, &services.restores);
    let done = match call {
        Call::Snapshot(id) => return backups.snapshot(context, Some(id)).await,
        Call::Export { group, offsets, rewrites } => {
            return backups.export(context, group, offsets, Some(rewrites)).await;
        }
        Call::BeginTopic { snapshot, topic, name } => {
            return restores.begin_topic(context, snapshot, &topic, &name).await;
        }
        Call::Report(progress) => backups.report(context, &progress).await,
        Call::Begin(snapshot) => restores.begin(context, snapshot).await,
        Call::Import(piece) => restores.import(context, piece).await,
        Call::Finish(snapshot) => restores.finish(context, snapshot).await,
        Call::FinishTopic { snapshot, topic } => restores.finish_topic(context, snapshot, topic).await,
    };
    done.map(|()| Bytes::new())
}

impl copier::Cluster for Copier {
    async fn call(&self, call: Call) -> Result<Bytes, Error> {
        let before = self.0.before_call.borrow_mut().as_mut().map(|hook| hook(&call));
        if let Some(before) = before {
            before.await;
        }
        let cluster = &self.0.cluster;
        let deadline = cluster.now() + PATIENCE;
        loop {
            let began = cluster.now();
            let complaint = match self.try_call(call.clone()).await {
                Some(Ok(answer)) => {
                    if matches!(call, Call::Snapshot(_)) {
                        self.0.snapshot_taken.replace(began..cluster.now());
                    }
                    return Ok(answer);
                }
                Some(Err(problem)) => match problem.code {
                    Code::NotFound | Code::PreconditionFailed if matches!(call, Call::Export { .. }) => {
                        return Err(Error::Gone(problem.to_string()));
                    }
                    Code::NotFound | Code::Conflict | Code::Invalid | Code::Quota => {
                        return Err(Error::Failed(problem.to_string()));
                    }
                    _ => problem.to_string(),
                },
                None => "no node answers".to_owned(),
            };
            tracing::debug!("a step of a backup or a restore failed: {complaint}");
            if cluster.now() > deadline {
                return Err(Error::Failed(complaint));
            }
            cluster.sleep(RETRY_PAUSE).await;
        }
    }
}

impl Runtime for Process {
    fn now(&self) -> Duration {
        self.cluster.now()
    }

    fn wall_ms(&self) -> u64 {
        crate::world::FIRST_WALL_MS + self.cluster.now().as_millis() as u64
    }

    fn random(&self) -> u64 {
        self.random.borrow_mut().u64(..)
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        Box::pin(self.cluster.sleep(duration))
    }

    fn yield_now(&self) -> LocalBoxFuture<'static, ()> {
        Runtime::sleep(self, Duration::ZERO)
    }

    fn spawn_in(&self, _: Queue, task: LocalBoxFuture<'static, ()>) {
        drop(self.cluster.spawn(task));
    }
}

impl Host for Process {
    fn wall_ms(&self) -> u64 {
        Runtime::wall_ms(self)
    }

    fn random(&self) -> u64 {
        Runtime::random(self)
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        Runtime::sleep(self, duration)
    }

    fn name(&self) -> String {
        self.name.clone()
    }

    fn has_ended(&self, _: &str) -> bool {
        self.is_alone.get()
    }

    fn note(&self, text: &str) {
        tracing::info!("{text}");
    }
}

/// The real store has its own time limits.
struct Impatient {
    store: Rc<dyn ObjectStore>,
    clock: Rc<dyn Runtime>,
}

impl Impatient {
    fn limit<T: 'static>(&self, operation: StoreFuture<T>) -> StoreFuture<T> {
        let clock = self.clock.clone();
        Box::pin(async move { clock.timeout(ANSWER_LIMIT, operation).await.ok_or(io::ErrorKind::TimedOut)? })
    }
}

impl ObjectStore for Impatient {
    fn put(&self, name: &str, bytes: Bytes) -> StoreFuture<()> {
        self.limit(self.store.put(name, bytes))
    }

    fn get(&self, name: &str, range: Option<Range<u64>>) -> StoreFuture<Bytes> {
        self.limit(self.store.get(name, range))
    }

    fn list(&self, folder: &str) -> StoreFuture<Listing> {
        self.limit(self.store.list(folder))
    }

    fn delete(&self, name: &str) -> StoreFuture<()> {
        self.limit(self.store.delete(name))
    }
}

/// What is wrong with a store that is healed and has just been pruned: a backup that cannot be read, or an object that
/// none needs.
pub async fn audit(copier: &Copier, store: &SimStore) -> Result<(), String> {
    let (repository, mut manifests, mut needed) = (copier.repository(store), Vec::new(), 0);
    repository.visit(|manifest| manifests.push(manifest)).await.map_err(|error| error.to_string())?;
    let mut chunks = std::collections::BTreeSet::new();
    for manifest in manifests {
        let number = manifest.map_err(|error| error.to_string())?.number;
        let broken = |error| format!("backup {number} is broken: {error}");
        let backup = repository.open(Some(number)).await.map_err(broken)?;
        copier::check(&repository, &backup.manifest).await.map_err(broken)?;
        chunks.extend(backup.manifest.all_chunks().map(|(_, chunk)| chunk.id));
        needed += 2;
    }
    let names = Vec::from_iter(store.objects().into_keys());
    match needed + chunks.len() {
        needed if needed == names.len() => Ok(()),
        needed => Err(format!("the backups need {needed} objects, and the store has {names:?}")),
    }
}
