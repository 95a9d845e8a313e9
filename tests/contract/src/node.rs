//! One boot of a one-core engine on a back end. All its tasks can be ended at once, as by a kill.

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::{mpsc, oneshot};
use futures_util::future::{Either, LocalBoxFuture, Shared, select};
use futures_util::{FutureExt, StreamExt};
use weirline_broker::{Context, Credentials, Engine, Job, Lane, Network, Settings};
use weirline_record::{CoreId, NodeId};
use weirline_runtime::{Queue, Runtime};
use weirline_store::Capabilities;

use crate::BackEnd;
use crate::plug::{Plug, Plugged};

const DEADLINE: Duration = Duration::from_secs(90);

/// The back end's runtime, with tasks that end when the sender of `killed` is dropped.
struct Mortal {
    runtime: Rc<dyn Runtime>,
    killed: Shared<oneshot::Receiver<()>>,
}

impl Runtime for Mortal {
    fn now(&self) -> Duration {
        self.runtime.now()
    }

    fn wall_ms(&self) -> u64 {
        self.runtime.wall_ms()
    }

    fn random(&self) -> u64 {
        self.runtime.random()
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        self.runtime.sleep(duration)
    }

    fn yield_now(&self) -> LocalBoxFuture<'static, ()> {
        self.runtime.yield_now()
    }

    fn spawn_in(&self, queue: Queue, task: LocalBoxFuture<'static, ()>) {
        self.runtime.spawn_in(queue, select(self.killed.clone(), task).map(drop).boxed_local());
    }
}

struct Alone(mpsc::UnboundedSender<Job>);

impl Network for Alone {
    fn send_local(&self, _core: CoreId, job: Job) {
        let _ = self.0.unbounded_send(job);
    }

    fn send_remote(&self, _peer: &str, _lane: Lane, _frame: Vec<Bytes>) {}
}

pub(crate) struct Node {
    pub engine: Engine,
    pub context: Context,
    pub plug: Rc<Plug>,
    life: RefCell<Option<oneshot::Sender<()>>>,
    runtime: Rc<dyn Runtime>,
}

impl Node {
    pub async fn start(back_end: &BackEnd) -> Node {
        Node::start_with(back_end, None, |_| {}).await.expect("the default settings are accepted")
    }

    /// With `claims`, the back end declares those capabilities in place of its own.
    pub async fn start_with(
        back_end: &BackEnd,
        claims: Option<Capabilities>,
        tune: fn(&mut Settings),
    ) -> Result<Node, String> {
        let mut settings = Settings::new(NodeId(1), back_end.directory.clone());
        settings.storage.segment_bytes = 64 << 10;
        tune(&mut settings);
        let plug = Rc::new(Plug { claims: claims.into(), ..Plug::default() });
        let disk = Rc::new(Plugged { disk: (back_end.boot)(), plug: plug.clone() });
        let ((life, killed), (jobs, mut inbox)) = (oneshot::channel(), mpsc::unbounded());
        let runtime = Rc::new(Mortal { runtime: back_end.runtime.clone(), killed: killed.shared() });
        let engine = Engine::new(Arc::new(settings), CoreId(0), runtime, disk, Rc::new(Alone(jobs)));

        let (worker, runner, (sender, ended)) = (engine.clone(), engine.clone(), oneshot::channel());
        engine.runtime().spawn(async move {
            while let Some(job) = inbox.next().await {
                worker.run_job(job);
            }
        });
        engine.runtime().spawn(async move { drop(sender.send(runner.run().await)) });
        let context = engine.access().admit(Credentials::default()).expect("authentication is off");
        let node = Node { engine, context, plug, life: Some(life).into(), runtime: back_end.runtime.clone() };
        let failure = match node.runtime.timeout(DEADLINE, select(pin!(node.engine.ready()), ended)).await {
            Some(Either::Left(_)) => None,
            Some(Either::Right((ended, _))) => Some(ended.expect("it ran").expect_err("nobody stopped it").to_string()),
            None => panic!("the engine did not start"),
        };
        let Some(cause) = failure else { return Ok(node) };
        node.crash().await;
        Err(cause)
    }

    /// Ends it without warning. The next boot may start at once.
    pub async fn crash(&self) {
        self.plug.dead.replace(Some("/".into()));
        self.until("the disk to be idle", async || (self.plug.in_flight.get() == 0).then_some(())).await;
        self.life.take();
    }

    pub async fn stop(&self) {
        self.engine.shut_down().await;
        self.crash().await;
    }

    /// Repeats `check` until it gives a value.
    pub async fn until<T>(&self, what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
        let deadline = self.runtime.now() + DEADLINE;
        loop {
            if let Some(value) = check().await {
                return value;
            }
            assert!(self.runtime.now() < deadline, "gave up waiting for {what}");
            self.runtime.sleep(Duration::from_millis(20)).await;
        }
    }
}
