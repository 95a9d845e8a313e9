//! `weirline request`: publishes one event, and prints its reply.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use weirline_record::{Event, Limits, json};

use crate::compose::{Composer, MOST_DATA_BYTES};
use crate::connection::{self, Connection};
use crate::{output, text, values};

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic's name
    #[arg(value_parser = values::name)]
    topic: String,
    /// One CloudEvent in JSON; with --type, its data as text [default: the standard input]
    file: Option<PathBuf>,
    /// How long to wait for the reply, up to 5m
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::duration_ms)]
    timeout: u64,
    /// Print only the reply's data
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    composer: Composer,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let (event, timeout) = (event_of(&arguments)?, Duration::from_millis(arguments.timeout));
    connection::block_on(async {
        let client = arguments.connection.connect().await?;
        let (reply, mut line) = (client.request_raw(&arguments.topic, event.view(), timeout).await?, Vec::new());
        output::push_event(reply.view(), arguments.raw, &mut line);
        output::write(&line).map(drop)
    })
}

fn event_of(Arguments { file, composer, .. }: &Arguments) -> anyhow::Result<Event> {
    if let Some(data) = composer.given_data()? {
        return composer.event(&data, None, &Limits::FORMAT);
    }
    let (name, file) = text::open(file.as_deref().unwrap_or(Path::new("-")))?;
    if file.is_terminal() {
        output::note("Reading the request from the terminal; end with Ctrl-D");
    }
    let text = text::read(file, MOST_DATA_BYTES).with_context(|| format!("cannot read {name}"))?;
    if composer.event_type.is_some() {
        return composer.event(text.trim_end_matches(['\r', '\n']).as_bytes(), None, &Limits::FORMAT);
    }
    json::parse_event(text.as_bytes(), &Limits::FORMAT)
        .with_context(|| format!("{name} is not one CloudEvent, and for plain data there is no --type"))
}
