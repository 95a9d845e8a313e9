//! `weirline relay`: publishes the rows of a PostgreSQL outbox table.
//!
//! Invariant: a row is pending until it is deleted or marked, which happens only after the broker's ack. The relay
//! remembers no position, so it can be killed at any moment, and it meets a row however late that commits.

mod broker;
mod database;
mod fields;
mod mapping;
mod outbox;
mod round;
mod table;
mod waiting;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};

use self::broker::{Broker, trouble_of};
use self::database::Database;
use self::mapping::Mapping;
use self::outbox::{Outbox, Row};
use self::round::Round;
use self::table::Table;
use self::waiting::{Group, MOST_REFUSED, Waiting};
use crate::connection::{self, Connection};
use crate::interrupt::Interrupt;
use crate::{output, values};

const FIRST_BATCH: u32 = 16;
const TRIES_AT_START: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic to publish to; give it a dedup window, so that a crash makes no duplicate
    #[arg(value_parser = values::name)]
    topic: String,
    /// A connection URL such as postgres://user@host/shop, or what else psql takes; PGHOST and the like fill in the rest
    #[arg(long, value_name = "URL", env = "WEIRLINE_DATABASE", hide_env_values = true)]
    database: Option<String>,
    /// PEM certificates to trust for the database's TLS, which is then required
    #[arg(long, value_name = "FILE")]
    database_ca: Option<PathBuf>,
    #[command(flatten)]
    mapping: Mapping,
    /// The most rows to publish at once
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    batch: u32,
    /// How long to wait when no row is pending
    #[arg(long, value_name = "DURATION", default_value = "200ms", value_parser = values::duration_ms)]
    poll: u64,
    /// Exit once no row can be published, or at the first failure
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    connection: Connection,
}

/// Why a round stopped short.
enum Trouble {
    /// The same round may succeed later.
    Passing(anyhow::Error),
    /// Somebody has to mend something.
    Lasting(anyhow::Error),
}

impl From<Trouble> for anyhow::Error {
    fn from((Trouble::Passing(error) | Trouble::Lasting(error)): Trouble) -> anyhow::Error {
        error
    }
}

struct Relay {
    database: Database,
    /// `None` after a failure, until the next round connects again.
    client: Option<tokio_postgres::Client>,
    outbox: Outbox,
    broker: Broker,
    waiting: Waiting,
    /// How many rows the next round asks for. It follows their size, since the database sends all that are asked for.
    batch: u32,
    largest_batch: u32,
    published: u64,
    duplicates: u64,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    connection::block_on(async {
        let database =
            Database::new(arguments.database.as_deref().unwrap_or_default(), arguments.database_ca.as_deref())?;
        let client = at_start(async || database.connect().await).await?;
        let table = Table::find(&client, arguments.mapping.table()).await?;
        let broker =
            at_start(async || Broker::connect(&arguments.connection, &arguments.topic).map_err(trouble_of)).await?;
        let plan = arguments.mapping.plan(&table, broker.tenant.as_deref())?;
        let outbox = Outbox::open(&client, table, plan).await?;
        let mut interrupt = Interrupt::watch()?;
        let condition = arguments.mapping.condition().map(|sql| format!(", where {sql}")).unwrap_or_default();
        output::note(&format!("Relaying {} to topic {}{condition}", outbox.table, arguments.topic));
        let (client, batch, largest_batch) = (Some(client), arguments.batch.min(FIRST_BATCH), arguments.batch);
        let waiting = Waiting::default();
        let mut relay =
            Relay { database, client, outbox, broker, waiting, batch, largest_batch, published: 0, duplicates: 0 };
        let outcome = relay.run(&arguments, &mut interrupt).await;
        let Relay { published, duplicates, .. } = relay;
        if arguments.connection.json {
            output::print(&serde_json::json!({"published": published, "duplicates": duplicates}).to_string())?;
        } else {
            output::note(&format!(
                "Published {}; the topic had {duplicates} more already",
                output::counted(published, "row")
            ));
        }
        outcome
    })
}

/// A few tries ride out an election or a slow answer, and still report a wrong address within seconds.
async fn at_start<T>(attempt: impl AsyncFn() -> Result<T, Trouble>) -> Result<T, Trouble> {
    for tries in 1..TRIES_AT_START {
        match attempt().await {
            Err(Trouble::Passing(error)) if tries == 1 => output::note(&warning_of(&error)),
            Err(Trouble::Passing(_)) => {}
            outcome => return outcome,
        }
        tokio::time::sleep(FIRST_PAUSE * 2u32.pow(tries)).await;
    }
    attempt().await
}

fn warning_of(error: &anyhow::Error) -> String {
    format!("warning: {error:#}; trying again")
}

impl Relay {
    async fn run(&mut self, arguments: &Arguments, interrupt: &mut Interrupt) -> anyhow::Result<()> {
        let (mut pause, mut last_warning) = (FIRST_PAUSE, None);
        loop {
            if !arguments.once {
                self.waiting.retry_some(Instant::now());
            }
            let wait = match self.round(interrupt).await {
                Ok(0) if arguments.once => {
                    let refused = output::counted(self.waiting.count() as u64, "row");
                    ensure!(self.waiting.count() == 0, "{refused} cannot be published, for the causes above");
                    return Ok(());
                }
                Ok(rows) => {
                    pause = FIRST_PAUSE;
                    if last_warning.take().is_some() {
                        output::note("Relaying again");
                    }
                    Duration::from_millis(if rows == 0 { arguments.poll } else { 0 })
                }
                Err(Trouble::Passing(error)) if !arguments.once => {
                    let warning = warning_of(&error);
                    if last_warning.as_ref() != Some(&warning) {
                        output::note(last_warning.insert(warning));
                    }
                    pause = (pause * 2).min(LONGEST_PAUSE);
                    pause
                }
                Err(trouble) => return Err(trouble.into()),
            };
            tokio::select! {
                biased;
                () = interrupt.wait() => return Ok(()),
                () = tokio::time::sleep(wait) => {}
            }
        }
    }

    /// Publishes one batch, and says how many rows it found. An interrupt ends only the wait for rows.
    async fn round(&mut self, interrupt: &mut Interrupt) -> Result<usize, Trouble> {
        let take = async {
            let client = match self.client.take() {
                Some(client) => client,
                None => self.database.connect().await?,
            };
            self.outbox.take(&client, self.batch, &self.waiting).await.map(|rows| (client, rows))
        };
        let (client, rows) = tokio::select! {
            taken = take => taken?,
            () = interrupt.wait() => return Ok(0),
        };

        let Round { stored, refused, trouble } = round::publish(&mut self.broker, &rows);
        self.batch = ((stored.len() + refused.len()) as u32 * 2).max(FIRST_BATCH).min(self.largest_batch);
        for (row, is_duplicate) in &stored {
            *if *is_duplicate { &mut self.duplicates } else { &mut self.published } += 1;
            if let (true, Group::Key(key)) = (self.waiting.forget(&row.group), &row.group) {
                output::note(&format!("Key {key:?} flows again"));
            }
        }
        self.outbox.retire(&client, stored.iter().map(|(row, _)| *row)).await?;
        self.client = Some(client);
        if rows.is_empty() {
            self.waiting.forget_retried();
        }
        refused.iter().try_for_each(|(row, cause)| self.refuse(row, cause))?;
        trouble.map_or(Ok(rows.len()), Err)
    }

    fn refuse(&mut self, row: &Row, cause: &str) -> Result<(), Trouble> {
        let effect = match &row.group {
            Group::Key(key) => format!("It stays, and the later rows of key {key:?} wait for it"),
            Group::Row(_) => "It stays".to_owned(),
        };
        let report = format!("warning: {} of {} cannot be published: {cause}. {effect}", row.name, self.outbox.table);
        if self.waiting.refuse(row.group.clone(), &report, Instant::now()) {
            output::note(&report);
        }
        match self.waiting.count() > MOST_REFUSED {
            true => Err(Trouble::Lasting(anyhow!("over {MOST_REFUSED} rows cannot be published; check the mapping"))),
            false => Ok(()),
        }
    }
}
