//! Takes ten orders, prints them and acks them.
//!
//! ```sh
//! weirline subscription create orders billing
//! cargo run -p weirline-client --example consume [SERVER]
//! ```

use futures_util::TryStreamExt;
use weirline_client::{Client, ClientOptions, ConsumerOptions};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::connect(std::env::args().nth(1).map(ClientOptions::new).unwrap_or_default()).await?;
    let options = ConsumerOptions { max_events: Some(10), ..ConsumerOptions::default() };
    let mut consumer = client.consumer("orders", "billing", options).await?;

    while let Some(delivery) = consumer.try_next().await? {
        match delivery.event() {
            Ok(event) => {
                println!("{}", serde_json::to_string(&event)?);
                consumer.ack(delivery.id())
            }
            Err(error) => consumer.nack(delivery.id(), None, Some(&error.to_string())),
        };
    }
    // Returns once every ack is durable.
    consumer.close().await?;
    Ok(())
}
