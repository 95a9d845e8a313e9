//! Plays the scenarios' parts with the Rust SDK. `test_scenarios.py` says what each command does.

use std::collections::HashSet;
use std::process::ExitCode;
use std::time::Duration;

use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use weirline_client::cloudevents::Event;
use weirline_client::record::{self, EventRef, Limits};
use weirline_client::{
    Client, ClientOptions, ConsumerOptions, Delivery, Error, Position, ProducerOptions, PublishError, RequestError,
    WorkerOptions, termination,
};

/// An error, as the scenarios read it.
struct Failed(&'static str, Error);

impl From<Error> for Failed {
    fn from(error: Error) -> Failed {
        Failed("error", error)
    }
}

impl From<PublishError> for Failed {
    fn from(error: PublishError) -> Failed {
        match error {
            PublishError::Rejected(cause) => Failed("rejected", cause),
            PublishError::Unknown(cause) => Failed("unknown", cause),
        }
    }
}

impl From<RequestError> for Failed {
    fn from(error: RequestError) -> Failed {
        match error {
            RequestError::Publish(error) => error.into(),
            RequestError::Unanswered(cause) => Failed("no_reply", cause),
        }
    }
}

impl Failed {
    fn json(&self) -> Value {
        let code = match &self.1 {
            Error::Server(failure) => failure.code.name(),
            Error::Unreachable(_) => "unreachable",
            Error::Timeout(_) => "timeout",
            Error::InvalidEvent(_) => "invalid_event",
            _ => "other",
        };
        json!({"kind": self.0, "code": code, "message": self.1.to_string()})
    }
}

fn parse(text: &str) -> Result<record::Event, PublishError> {
    let event = record::json::parse_event(text.as_bytes(), &Limits::FORMAT);
    event.map_err(|error| PublishError::Rejected(Error::InvalidEvent(error.to_string())))
}

fn shown(event: EventRef<'_>) -> Value {
    let mut text = Vec::new();
    record::json::write_event(event, &mut text);
    serde_json::from_slice(&text).expect("an event is JSON")
}

async fn publish(client: &Client, topic: &str) -> Result<(), Failed> {
    let producer = client.producer(topic, ProducerOptions::default()).await?;
    let (mut lines, mut receipts) = (BufReader::new(tokio::io::stdin()).lines(), Vec::new());
    while let Some(line) = lines.next_line().await.expect("stdin is text") {
        receipts.push(async { producer.send_raw(parse(&line)?.view()).await }.await);
    }
    for receipt in receipts {
        match async { receipt?.await }.await {
            Ok(Position { scheduled: true, .. }) => println!("{}", json!({"scheduled": true})),
            Ok(Position { partition, offset, duplicate, .. }) => {
                println!("{}", json!({"partition": partition, "offset": offset, "duplicate": duplicate}));
            }
            Err(error) => println!("{}", Failed::from(error).json()),
        }
    }
    Ok(())
}

async fn consume(client: &Client, topic: &str, subscription: &str, given: &Value) -> Result<(), Failed> {
    let subscriber = given["subscriber"].as_str().map(str::to_owned);
    let mut consumer =
        client.consumer(topic, subscription, ConsumerOptions { subscriber, ..Default::default() }).await?;
    let (mut seen, mut acked) = (HashSet::new(), HashSet::new());
    while let Some(delivery) = consumer.try_next().await? {
        let (event, id) = (shown(delivery.raw()), delivery.raw().id().to_owned());
        println!("{}", json!({"event": event, "attempt": delivery.attempt()}));
        match event["first"].as_str().filter(|_| seen.insert(id.clone())) {
            Some("nack") => drop(consumer.nack(delivery.id(), Some(Duration::ZERO), Some("not yet"))),
            Some(_) => drop(consumer.release(delivery.id(), None)),
            None => {
                consumer.ack(delivery.id());
                acked.insert(id);
            }
        }
        if given["count"] == acked.len() {
            break;
        }
    }
    consumer.close().await?;
    Ok(())
}

async fn handle(client: Client, delivery: Delivery) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let (id, todo) = (delivery.raw().id(), shown(delivery.raw())["data"].take());
    let event = |name: &str| serde_json::from_value::<Event>(todo[name].clone());
    println!("{}", json!({"start": id, "attempt": delivery.attempt()}));
    tokio::time::sleep(Duration::from_millis(todo["sleep_ms"].as_u64().unwrap_or(0))).await;
    while todo["wait_for"].as_str().is_some_and(|file| !std::path::Path::new(file).exists()) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    if todo["failures"].as_u64() >= Some(delivery.attempt().into()) {
        assert!(todo["crash"].is_null(), "failed on purpose");
        return Err("failed on purpose".into());
    }
    if let Some(topic) = todo["topic"].as_str() {
        client.publish(topic, &event("publish")?).await?;
        client.producer(topic, ProducerOptions::default()).await?.publish(&event("send")?).await?;
    }
    if !todo["reply"].is_null() {
        client.reply(delivery.raw(), &event("reply")?).await?;
    }
    println!("{}", json!({"end": id}));
    Ok(())
}

async fn run(command: &str, given: &Value) -> Result<(), Failed> {
    let variable = |name| std::env::var(name).expect("the scenarios set it");
    let (token, ca_file) = (Some(variable("WEIRLINE_TOKEN")), Some(variable("WEIRLINE_CA").into()));
    let servers = variable("WEIRLINE_SERVER").split(',').map(str::to_owned).collect();
    let client = Client::connect(ClientOptions { servers, token, ca_file, ..Default::default() }).await?;
    let milliseconds = |name: &str| Duration::from_millis(given[name].as_u64().unwrap_or(30_000));
    let (topic, settings) = (given["topic"].as_str().unwrap_or_default(), &given["settings"]);
    match (command, given["subscription"].as_str()) {
        ("create", None) => println!("{}", client.create_topic(topic, settings).await?),
        ("create", Some(name)) => println!("{}", client.create_subscription(topic, name, settings).await?),
        ("delete", None) => client.delete_topic(topic).await?,
        ("delete", Some(name)) => client.delete_subscription(topic, name).await?,
        ("publish", _) => publish(&client, topic).await?,
        ("consume", Some(name)) => consume(&client, topic, name, given).await?,
        ("request", _) => {
            let event = parse(&given["event"].to_string())?;
            println!("{}", shown(client.request_raw(topic, event.view(), milliseconds("timeout_ms")).await?.view()));
        }
        ("work", Some(name)) => {
            let concurrency = given["concurrency"].as_u64().unwrap_or(1) as u32;
            let options = WorkerOptions { concurrency, grace: milliseconds("grace_ms"), ..Default::default() };
            let (stop, worker) = (termination().expect("signals"), client.worker(topic, name, options).await?);
            worker.run(stop, move |delivery| handle(client.clone(), delivery)).await?;
        }
        _ => panic!("there is no command {command}"),
    }
    Ok(())
}

#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    let [_, command, given] = &std::env::args().collect::<Vec<_>>()[..] else { panic!("give a command and JSON") };
    match run(command, &serde_json::from_str(given).expect("the argument is JSON")).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(failed) => {
            println!("{}", failed.json());
            ExitCode::FAILURE
        }
    }
}
