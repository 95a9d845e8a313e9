//! Workers on the SDK's agent helper.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use weirline_client::agent::{AgentOptions, Ending, Turn, text_part};
use weirline_client::{Client, ClientOptions, Code, Error};
use weirline_e2e::{DEADLINE, Node, wait_until};

use super::{AGENT, WORKERS, call, message, submit, wait_for_state};

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Does what the message says. A turn that hangs holds a clone of `hanging` until it is dropped.
async fn obey(turn: Turn, hanging: Arc<()>) -> Result<Ending, Failure> {
    match turn.text().as_str() {
        "reply" => Ok(Ending::Reply("hello".to_owned())),
        "ask" => Ok(Ending::InputRequired("what?".to_owned())),
        "fail" => Err("no luck".into()),
        "panic" => panic!("as ordered"),
        "hang" if turn.delivery().attempt() == 1 => {
            turn.artifact("draft", vec![text_part("half")]).await?;
            turn.working(None).await?;
            let _held = hanging;
            std::future::pending().await
        }
        _ => {
            let parts = json!([{"data": turn.task().await?["history"].as_array().unwrap().len()}]);
            turn.raw_chunk(json!({"artifactId": "out", "name": "Output", "parts": parts}), false, false).await?;
            turn.chunk("out", vec![text_part(turn.context_id()), text_part(turn.task_id())], true, true).await?;
            Ok(Ending::Completed)
        }
    }
}

struct Workers {
    runtime: Runtime,
    client: Client,
    hanging: Arc<()>,
    turns: Arc<AtomicUsize>,
}

impl Workers {
    fn new(node: &Node, subscription: Value) -> Workers {
        node.put(AGENT, json!({})).expect(201);
        node.put(WORKERS, subscription).expect(200);
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let options = ClientOptions { connect_timeout: DEADLINE, ..ClientOptions::new(node.url()) };
        let client = runtime.block_on(Client::connect(options)).unwrap();
        Workers { runtime, client, hanging: Arc::default(), turns: Arc::default() }
    }

    fn start(&self, concurrency: usize) -> JoinHandle<Error> {
        let options = AgentOptions { concurrency, check_interval: Duration::from_millis(100) };
        let agent = self.runtime.block_on(self.client.agent("a", options)).unwrap();
        let (hanging, turns) = (Arc::downgrade(&self.hanging), self.turns.clone());
        self.runtime.spawn(agent.serve(move |turn| {
            turns.fetch_add(1, SeqCst);
            obey(turn, hanging.upgrade().unwrap())
        }))
    }
}

fn send(node: &Node, message: Value) -> Value {
    call(node, "SendMessage", json!({"message": message}))
}

#[test]
fn a_handler_replies_asks_and_completes_and_its_failures_end_in_a_failed_task() {
    let node = Node::start();
    let workers = Workers::new(&node, json!({"max_attempts": 2, "backoff_ms": [1]}));
    let absent = workers.runtime.block_on(workers.client.agent("b", AgentOptions::default()));
    assert_eq!(absent.err().unwrap().code(), Some(Code::NotFound));
    let worker = workers.start(4);
    assert_eq!(send(&node, message("reply"))["message"]["parts"], json!([{"text": "hello"}]));

    let asked = &send(&node, message("ask"))["task"];
    assert_eq!(asked["status"]["message"]["parts"][0]["text"], "what?");
    let mut answer = message("this");
    answer["taskId"] = asked["id"].clone();
    let parts = json!([{"data": 3}, {"text": asked["contextId"]}, {"text": asked["id"]}]);
    assert_eq!(
        send(&node, answer)["task"]["artifacts"],
        json!([{"artifactId": "out", "name": "Output", "parts": parts}])
    );

    for (order, cause) in [("fail", "no luck"), ("panic", "the worker panicked")] {
        let status = &send(&node, message(order))["task"]["status"];
        assert_eq!(status["state"], "TASK_STATE_FAILED");
        assert!(status["message"]["parts"][0]["text"].as_str().unwrap().ends_with(cause), "{status}");
    }
    node.delete(AGENT).expect(204);
    assert_eq!(workers.runtime.block_on(worker).unwrap().code(), Some(Code::NotFound));
}

#[test]
fn a_cancel_drops_the_handler_or_spares_it_and_a_lost_worker_is_replaced_without_a_trace() {
    let node = Node::start();
    let workers = Workers::new(&node, json!({"ack_timeout_ms": 600_000}));
    let early = submit(&node, message("hang"));
    call(&node, "CancelTask", json!({"id": early}));
    let worker = workers.start(1);
    let id = submit(&node, message("hang"));
    wait_for_state(&node, &id, "TASK_STATE_WORKING");
    call(&node, "CancelTask", json!({"id": id}));
    wait_until("both messages to be acked", || node.get(WORKERS).json()["lag"] == 0);
    assert_eq!((workers.turns.load(SeqCst), Arc::strong_count(&workers.hanging)), (1, 1));

    let id = submit(&node, message("hang"));
    assert_eq!(wait_for_state(&node, &id, "TASK_STATE_WORKING")["artifacts"][0]["artifactId"], "draft");
    workers.start(1);
    worker.abort();
    let task = wait_for_state(&node, &id, "TASK_STATE_COMPLETED");
    assert_eq!((task["artifacts"].as_array().unwrap().len(), &task["artifacts"][0]["artifactId"]), (1, &json!("out")));
}

#[test]
fn a_long_turn_and_the_message_behind_it_outlast_the_ack_timeout() {
    let node = Node::start();
    let workers = Workers::new(&node, json!({"ack_timeout_ms": 4000, "max_attempts": 1}));
    workers.start(1);
    let long = submit(&node, message("hang"));
    wait_for_state(&node, &long, "TASK_STATE_WORKING");
    let behind = submit(&node, message("go"));

    // The clock is a later delivery that nobody extends, with a longer timeout.
    let clock = "/v1/topics/a2a-tasks.a/subscriptions/clock";
    node.put(clock, json!({"ack_timeout_ms": 5000, "max_attempts": 1})).expect(201);
    wait_until("a delivery", || {
        node.post(&format!("{clock}/pull"), json!({"max": 1})).json()["deliveries"] != json!([])
    });
    wait_until("its timeout", || node.get(clock).json()["suspects"] == 1);
    let view = node.get(WORKERS).json();
    assert_eq!((&view["suspects"], &view["dead_letters"]), (&json!(0), &json!(0)));
    call(&node, "CancelTask", json!({"id": long}));
    wait_for_state(&node, &behind, "TASK_STATE_COMPLETED");
}
