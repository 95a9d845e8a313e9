//! Publishes ten orders, and prints where each was stored.
//!
//! ```sh
//! weirline topic create orders
//! cargo run -p weirline-client --example publish [SERVER]
//! ```

use serde_json::json;
use weirline_client::cloudevents::{EventBuilder, EventBuilderV10};
use weirline_client::{Client, ClientOptions, ProducerOptions};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::connect(std::env::args().nth(1).map(ClientOptions::new).unwrap_or_default()).await?;
    let producer = client.producer("orders", ProducerOptions::default()).await?;

    let mut receipts = Vec::new();
    for number in 0..10 {
        let event = EventBuilderV10::new()
            .id(format!("order-{number}"))
            .source("/shop")
            .ty("com.example.order.placed")
            .extension("partitionkey", format!("customer-{}", number % 3))
            .data("application/json", json!({ "number": number }))
            .build()?;
        receipts.push(producer.send(&event).await?);
    }
    for receipt in receipts {
        let position = receipt.await?;
        println!("stored in partition {} at offset {}", position.partition, position.offset);
    }
    Ok(producer.close().await?)
}
