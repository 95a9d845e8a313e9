//! A worker of the A2A agent `counter`, which counts aloud to the number in a message, and asks for one if there is none.
//!
//! ```sh
//! weirline agent create counter
//! cargo run -p weirline-client --example agent [SERVER]
//! ```
//!
//! The token, if one is needed, is taken from `WEIRLINE_TOKEN`.

use std::time::Duration;

use weirline_client::agent::{AgentOptions, Ending, Turn, text_part};
use weirline_client::{Client, ClientOptions, PublishError};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let options = std::env::args().nth(1).map(ClientOptions::new).unwrap_or_default();
    let client = Client::connect(ClientOptions { token: std::env::var("WEIRLINE_TOKEN").ok(), ..options }).await?;
    let agent = client.agent("counter", AgentOptions::default()).await?;
    Err(agent.serve(count).await.into())
}

async fn count(turn: Turn) -> Result<Ending, PublishError> {
    let Some(last) = turn.text().split_whitespace().find_map(|word| word.parse::<u32>().ok()) else {
        return Ok(Ending::InputRequired("How far shall I count?".to_owned()));
    };
    turn.working(None).await?;
    for number in 1..=last {
        turn.chunk("numbers", vec![text_part(&format!("{number} "))], number > 1, number == last).await?;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(Ending::Completed)
}
