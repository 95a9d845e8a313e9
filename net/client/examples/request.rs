//! Asks for a price, and answers the question from another task, as another service would.
//!
//! ```sh
//! weirline topic create prices
//! weirline subscription create prices pricer
//! cargo run -p weirline-client --example request [SERVER]
//! ```

use std::error::Error;
use std::time::Duration;

use futures_util::TryStreamExt;
use serde_json::{Value, json};
use weirline_client::cloudevents::{Event, EventBuilder, EventBuilderV10};
use weirline_client::{Client, ClientOptions, ConsumerOptions};

fn event(kind: &str, data: Value) -> Result<Event, Box<dyn Error>> {
    let id = format!("{:032x}", fastrand::u128(..));
    Ok(EventBuilderV10::new().id(id).source("/examples").ty(kind).data("application/json", data).build()?)
}

async fn answer_one(client: &Client) -> Result<(), Box<dyn Error>> {
    let options = ConsumerOptions { max_events: Some(1), ..ConsumerOptions::default() };
    let mut consumer = client.consumer("prices", "pricer", options).await?;
    while let Some(request) = consumer.try_next().await? {
        client.reply(request.raw(), &event("price.quoted", json!({"cents": 4200}))?).await?;
        consumer.ack(request.id());
    }
    consumer.close().await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let client = Client::connect(std::env::args().nth(1).map(ClientOptions::new).unwrap_or_default()).await?;
    let question = event("price.asked", json!({"item": "lamp"}))?;
    let (reply, answered) =
        tokio::join!(client.request("prices", &question, Duration::from_secs(10)), answer_one(&client));
    println!("{}", serde_json::to_string(&reply?)?);
    answered
}
