//! The raw path: copies ten orders to another topic byte for byte, and acks each only once its copy is durable.
//!
//! ```sh
//! weirline topic create archive
//! weirline subscription create orders archiver
//! cargo run -p weirline-client --example forward [SERVER]
//! ```

use futures_util::TryStreamExt;
use weirline_client::{Client, ClientOptions, ConsumerOptions, ProducerOptions};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::connect(std::env::args().nth(1).map(ClientOptions::new).unwrap_or_default()).await?;
    let producer = client.producer("archive", ProducerOptions::default()).await?;
    let options = ConsumerOptions { max_events: Some(10), ..ConsumerOptions::default() };
    let mut consumer = client.consumer("orders", "archiver", options).await?;

    let mut copies = Vec::new();
    while let Some(delivery) = consumer.try_next().await? {
        copies.push((delivery.id(), producer.send_raw(delivery.raw()).await?));
    }
    for (id, receipt) in copies {
        println!("copied to offset {}", receipt.await?.offset);
        consumer.ack(id);
    }
    consumer.close().await?;
    Ok(())
}
