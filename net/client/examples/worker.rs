//! Bills each order, eight at a time, until Ctrl-C.
//!
//! ```sh
//! cargo run -p weirline-client --example worker [SERVER]
//! ```

use std::error::Error;

use serde_json::json;
use weirline_client::cloudevents::{EventBuilder, EventBuilderV10};
use weirline_client::{Client, ClientOptions, Delivery, WorkerOptions, termination};

async fn bill(client: Client, order: Delivery) -> Result<(), Box<dyn Error + Send + Sync>> {
    // An id that follows from the order's lets the dedup window drop the invoice of an order that comes twice.
    let id = format!("invoice-{}", order.raw().id());
    let invoice = EventBuilderV10::new().id(id).source("/billing").ty("invoice.sent").build()?;
    let position = client.publish("invoices", &invoice).await?;
    println!("billed {}: {position:?}", order.raw().id());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let client = Client::connect(std::env::args().nth(1).map(ClientOptions::new).unwrap_or_default()).await?;
    client.create_topic("orders", &json!({})).await?;
    client.create_topic("invoices", &json!({"dedup_window_ms": 600_000})).await?;
    client.create_subscription("orders", "billing", &json!({"ordered": true})).await?;

    let worker = client.worker("orders", "billing", WorkerOptions { concurrency: 8, ..Default::default() }).await?;
    Ok(worker.run(termination()?, move |order| bill(client.clone(), order)).await?)
}
