//! A client and a worker of the agent `a`, at one node, whose calls run the world until they are answered.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use weirline_agents::{Agents, Card, Detail, Input, PushConfig, TaskError, TaskId, TaskWatch};
use weirline_broker::delivery::{DeliveryRange, Settlement};
use weirline_broker::{Broker, Context};
use weirline_record::{Data, Event, EventBuilder, Limits, Offset, PartitionId};
use weirline_sim::{Task, World};

pub const TOPIC: &str = "a2a-tasks.a";
pub const PUSH_TOPIC: &str = "a2a-push.a";
pub const WORKERS: &str = "workers";
pub const NACK: Settlement = Settlement::Nack { delay_ms: Some(0), reason: None };

pub fn parse<T: DeserializeOwned>(request: Value) -> T {
    serde_json::from_str(&request.to_string()).unwrap()
}

pub fn input(task: Option<&TaskId>) -> Input {
    parse(json!({"message": {"messageId": "m", "role": "ROLE_USER", "taskId": task, "parts": [{"text": "go"}]}}))
}

/// The simulator has no sockets, so nothing is ever sent there.
pub fn push() -> Option<PushConfig> {
    Some(parse(json!({"id": "p", "url": "https://hooks.invalid/"})))
}

/// One delivery of a message to a worker.
#[derive(Clone)]
pub struct Run {
    pub range: DeliveryRange,
    pub message: Event,
}

impl Run {
    /// The same `label` makes the same event.
    pub fn report(&self, label: &str, event_type: &str, data: Value) -> Event {
        let (message, run, data) = (self.message.view(), self.range.delivery_id(), data.to_string());
        let id = format!("{run}.{label}");
        let builder = EventBuilder::new(&id, "/worker", event_type)
            .attribute("partitionkey", message.partition_key().unwrap())
            .attribute("correlationid", message.text("correlationid").unwrap())
            .attribute("causationid", message.id())
            .attribute("runid", &run);
        builder.data(Data::Json(data.as_bytes())).build(&Limits::default()).unwrap()
    }

    pub fn status(&self, state: &str) -> Event {
        self.report(state, "a2a.status", json!({"state": format!("TASK_STATE_{state}")}))
    }

    /// Appends to the one artifact.
    pub fn chunk(&self, text: &str) -> Event {
        self.report(
            text,
            "a2a.artifact",
            json!({"artifact": {"artifactId": "out", "parts": [{"text": text}]}, "append": true}),
        )
    }
}

/// A task's state, then the text of its artifact.
pub fn summary(task: &Value) -> String {
    let state = task["status"]["state"].as_str().unwrap().trim_start_matches("TASK_STATE_");
    let parts = task["artifacts"][0]["parts"].as_array().into_iter().flatten();
    [state].into_iter().chain(parts.map(|part| part["text"].as_str().unwrap())).collect::<Vec<_>>().join(" ")
}

/// Every update until the watch ends.
pub async fn drain(mut watch: TaskWatch) -> Result<Vec<Value>, TaskError> {
    let mut updates = Vec::new();
    while let Some(update) = watch.next().await? {
        updates.push(json!(update));
    }
    Ok(updates)
}

#[derive(Clone, Copy)]
pub struct Rig<'a> {
    pub world: &'a World,
    pub node: u32,
}

impl<'a> Rig<'a> {
    /// The agent takes over a topic and a subscription with these settings.
    pub fn new(world: &'a World, topic: Value, workers: Value) -> Rig<'a> {
        let rig = Rig { world, node: 1 };
        let agents = rig.agents(0);
        rig.call(async move |broker, context| {
            broker.topics().put(&context, TOPIC, parse(topic)).await.unwrap();
            broker.subscriptions().put(&context, TOPIC, WORKERS, parse(workers)).await.unwrap();
            agents.registry.put(&context, "a", Card::new()).await.unwrap();
        });
        rig
    }

    pub fn plain(world: &'a World, workers: Value) -> Rig<'a> {
        Rig::new(world, json!({"partitions": 1}), workers)
    }

    pub fn at(self, node: u32) -> Rig<'a> {
        Rig { node, ..self }
    }

    #[track_caller]
    pub fn call<T: 'static>(self, call: impl AsyncFnOnce(Broker, Context) -> T + 'static) -> T {
        self.world.call(self.node, 0, call)
    }

    #[track_caller]
    pub fn agents(self, core: u16) -> Agents {
        self.world.node(self.node).services(core).expect("the node is up").agents
    }

    #[track_caller]
    pub fn call_agents<T: 'static>(self, call: impl AsyncFnOnce(Agents, Context) -> T + 'static) -> T {
        let agents = self.agents(0);
        self.call(async move |_, context| call(agents, context).await)
    }

    pub fn try_send(self, task: Option<&TaskId>, push: Option<PushConfig>) -> Result<TaskId, TaskError> {
        let input = input(task);
        self.call_agents(async move |agents, context| {
            Ok(agents.messages.send(&context, "a", input, push).await?.id().clone())
        })
    }

    #[track_caller]
    pub fn submit(self) -> TaskId {
        self.try_send(None, None).unwrap()
    }

    pub fn cancel(self, id: &TaskId) -> Result<(), TaskError> {
        let id = id.clone();
        self.call_agents(async move |agents, context| agents.messages.cancel(&context, "a", &id, None).await.map(drop))
    }

    pub fn try_task(self, id: &TaskId) -> Result<Value, TaskError> {
        let (id, detail) = (id.clone(), Detail { history: None, artifacts: true });
        self.call_agents(async move |agents, context| Ok(json!(agents.tasks.get(&context, "a", &id, detail).await?)))
    }

    #[track_caller]
    pub fn summary(self, id: &TaskId) -> String {
        summary(&self.try_task(id).unwrap())
    }

    /// Returns once the watch has begun, on the node's last core.
    pub fn watch(self, id: &TaskId) -> Task<Result<Vec<Value>, TaskError>> {
        let (id, (begun, has_begun)) = (id.clone(), futures_channel::oneshot::channel());
        let core = self.world.node(self.node).cores() - 1;
        let agents = self.agents(core);
        let watch = self.world.spawn_on(self.node, core, async move |_, context| {
            let watch = agents.tasks.watch(&context, "a", &id).await?;
            begun.send(()).unwrap();
            drain(watch).await
        });
        self.world.finish(self.world.spawn(has_begun)).unwrap().unwrap();
        watch
    }

    pub fn try_pull(self, wait_ms: u64) -> Option<Run> {
        let request = parse(json!({"max": 1, "wait_ms": wait_ms}));
        let pulled =
            self.call(async move |broker, context| broker.consumers().pull(&context, TOPIC, WORKERS, request).await);
        let (range, message) = pulled.as_ref().unwrap().runs.first()?.iter().next()?;
        Some(Run { range, message: message.to_event() })
    }

    #[track_caller]
    pub fn pull(self) -> Run {
        self.try_pull(60_000).expect("a message")
    }

    pub fn start_settle(self, run: &Run, settlement: Settlement) -> Task<bool> {
        let ranges = vec![run.range];
        self.world.spawn_on(self.node, 0, async move |broker, context| {
            broker.consumers().settle(&context, TOPIC, WORKERS, ranges, settlement).await.is_ok()
        })
    }

    pub fn settle(self, run: &Run, settlement: Settlement) {
        assert_eq!(self.world.finish(self.start_settle(run, settlement)), Some(true));
    }

    pub fn start_publish(self, events: Vec<Event>) -> Task<bool> {
        self.world.spawn_on(self.node, 0, async move |broker, context| {
            broker.publisher().publish(&context, TOPIC, events).await.is_ok()
        })
    }

    #[track_caller]
    pub fn publish(self, events: Vec<Event>) {
        assert_eq!(self.world.finish(self.start_publish(events)), Some(true));
    }

    /// What is stored of one task, in a topic's first partition.
    pub fn stored(self, topic: &'static str, id: &TaskId) -> Vec<Event> {
        let page = self.call(async move |broker, context| {
            broker.topics().browse(&context, topic, PartitionId(0), Offset(0), usize::MAX).await
        });
        let events = page.unwrap().events.into_iter().map(|(_, event)| event);
        events.filter(|event| event.view().partition_key() == Some(&id.0)).collect()
    }

    /// Whether the store has nothing left to do about dead letters or notifications, as far as this node has heard.
    pub fn owes_nothing(self) -> bool {
        let broker = self.world.node(self.node).broker(0).unwrap();
        let state = broker.inspect().metadata();
        state.agents.iter().all(|(_, agent)| {
            agent.ledgers.iter().all(|ledger| ledger.buried.is_empty())
                && agent
                    .tasks
                    .values()
                    .all(|task| task.pushes.values().all(|push| push.notified == task.positions.len()))
        })
    }
}
