//! One boot of a one-core broker on a back end. All its tasks can be ended at once, as by a kill.

use std::cell::RefCell;
use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::{mpsc, oneshot};
use futures_util::future::{Either, LocalBoxFuture, Shared, select};
use futures_util::{FutureExt, StreamExt};
use serde_json::{Value, json};
use weirline_broker::delivery::{SettleStatus, Settlement};
use weirline_broker::{Broker, Context, Credentials, Job, Lane, Network, PublishFailure, Settings, Stored};
use weirline_record::{CoreId, Event, NodeId, Offset, PartitionId};
use weirline_runtime::{Queue, Runtime};
use weirline_store::Capabilities;

use crate::BackEnd;
use crate::plug::{Plug, Plugged};
use crate::samples::{Taken, event, numbers, request};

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
    pub broker: Broker,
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
        let broker = Broker::new(Arc::new(settings), CoreId(0), runtime, disk, Rc::new(Alone(jobs)), None);

        let (worker, runner, (sender, ended)) = (broker.clone(), broker.clone(), oneshot::channel());
        broker.runtime().spawn(async move {
            while let Some(job) = inbox.next().await {
                worker.run_job(job);
            }
        });
        broker.runtime().spawn(async move { drop(sender.send(runner.run().await)) });
        let context = broker.access().admit(Credentials::default()).expect("authentication is off");
        let node = Node { broker, context, plug, life: Some(life).into(), runtime: back_end.runtime.clone() };
        let failure = match node.runtime.timeout(DEADLINE, select(pin!(node.broker.ready()), ended)).await {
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
        self.plug.dead.replace(vec!["/".into()]);
        self.until("the disk to be idle", async || (self.plug.in_flight.get() == 0).then_some(())).await;
        self.life.take();
    }

    pub async fn stop(&self) {
        self.broker.shut_down().await;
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

    pub async fn subscribed(back_end: &BackEnd, partitions: u32, subscription: Value) -> Node {
        let node = Node::start(back_end).await;
        node.broker.topics().put(&node.context, "t", request(json!({"partitions": partitions}))).await.unwrap();
        node.broker.subscriptions().put(&node.context, "t", "s", request(subscription)).await.unwrap();
        node
    }

    pub async fn try_publish(&self, number: u32) -> Result<Stored, PublishFailure> {
        Ok(self.broker.publisher().publish(&self.context, "t", vec![event(number)]).await?[0])
    }

    pub async fn publish(&self, numbers: Range<u32>) {
        for number in numbers {
            self.try_publish(number).await.unwrap();
        }
    }

    /// The numbers of a partition's events, each of which is as it was published, at offsets without holes.
    pub async fn stored(&self, partition: u32) -> Vec<u32> {
        let page = self
            .broker
            .topics()
            .browse(&self.context, "t", PartitionId(partition), Offset(0), usize::MAX)
            .await
            .unwrap();
        let check = |((offset, found), at): (&(Offset, Event), u64)| {
            let number = found.view().id().parse().unwrap();
            assert!(offset.0 == at && found.bytes() == event(number).bytes(), "event {number} at offset {offset}");
            number
        };
        page.events.iter().zip(0..).map(check).collect()
    }

    pub async fn take(&self, count: usize) -> Vec<Taken> {
        let mut taken = Vec::new();
        self.until("deliveries", async || {
            let wish = request(json!({"max": count - taken.len(), "wait_ms": 1000}));
            let pulled = self.broker.consumers().pull(&self.context, "t", "s", wish).await.ok()?;
            for run in &pulled.runs {
                let numbers = run.events.iter().map(|event| event.id().parse::<u32>().unwrap());
                taken.extend(numbers.zip(run.iter().map(|(range, _)| range)));
            }
            (taken.len() == count).then_some(())
        })
        .await;
        taken
    }

    pub async fn settle(&self, taken: &[Taken], settlement: Settlement, expected: SettleStatus) {
        let ranges = taken.iter().map(|(_, range)| *range).collect();
        let statuses = self.broker.consumers().settle(&self.context, "t", "s", ranges, settlement).await.unwrap();
        assert_eq!(statuses, vec![expected; taken.len()]);
    }

    pub async fn consume(&self, count: usize) -> Vec<u32> {
        let taken = self.take(count).await;
        self.settle(&taken, Settlement::Ack, SettleStatus::Ok).await;
        numbers(&taken)
    }

    /// The subscription's lag and its dead letters.
    pub async fn backlog(&self) -> (Option<u64>, u64) {
        let view = self.broker.subscriptions().get(&self.context, "t", "s").await.unwrap();
        (view.lag, view.dead_letters)
    }

    pub async fn seek(&self, fields: Value) {
        self.broker.subscriptions().seek(&self.context, "t", "s", request(fields)).await.unwrap();
    }
}
