//! The outbox relay: publishes the rows of a PostgreSQL outbox table.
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
use futures_util::FutureExt;

pub use self::broker::{Broker, Refusal, Stored};
use self::database::Database;
pub use self::mapping::Mapping;
use self::outbox::{Outbox, Row};
use self::round::Round;
use self::table::Table;
use self::waiting::{Group, MOST_REFUSED, Waiting};

const FIRST_BATCH: u32 = 16;
const TRIES_AT_START: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Settings {
    pub topic: String,
    /// A connection URL, or what else psql takes.
    pub database: String,
    pub database_ca: Option<PathBuf>,
    pub mapping: Mapping,
    /// The most rows to publish at once.
    pub batch: u32,
    /// The wait when no row is pending.
    pub poll: Duration,
    /// End once no row can be published, or at the first failure.
    pub once: bool,
}

/// Tells the operator a line.
pub type Note = fn(&str);

/// Why a round stopped short.
pub enum Trouble {
    /// The same round may succeed later.
    Passing(anyhow::Error),
    /// Somebody has to fix something.
    Lasting(anyhow::Error),
}

impl From<Trouble> for anyhow::Error {
    fn from((Trouble::Passing(error) | Trouble::Lasting(error)): Trouble) -> anyhow::Error {
        error
    }
}

pub struct Relay {
    settings: Settings,
    note: Note,
    database: Database,
    /// `None` after a failure, until the next round connects again.
    client: Option<tokio_postgres::Client>,
    outbox: Outbox,
    broker: Box<dyn Broker>,
    waiting: Waiting,
    /// How many rows the next round asks for. It follows their size, since the database sends all that are asked for.
    batch: u32,
    tally: Tally,
}

/// The rows that have been retired.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub published: u64,
    /// The topic had these already.
    pub duplicates: u64,
}

/// A few tries ride out an election or a slow answer, and still report a wrong address within seconds.
async fn at_start<T>(attempt: impl AsyncFn() -> Result<T, Trouble>, note: Note) -> Result<T, Trouble> {
    for tries in 1..TRIES_AT_START {
        match attempt().await {
            Err(Trouble::Passing(error)) if tries == 1 => note(&warning_of(&error)),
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
    /// Connects to the database and then to the broker, and checks the mapping against the table.
    pub async fn open(
        settings: Settings,
        connect: impl Fn() -> Result<Box<dyn Broker>, Trouble>,
        note: Note,
    ) -> anyhow::Result<Relay> {
        let database = Database::new(&settings.database, settings.database_ca.as_deref(), note)?;
        let client = at_start(async || database.connect().await, note).await?;
        let table = Table::find(&client, settings.mapping.table()).await?;
        let broker = at_start(async || connect(), note).await?;
        let plan = settings.mapping.plan(&table, broker.tenant())?;
        let outbox = Outbox::open(&client, table, plan).await?;
        let (batch, waiting, tally) = (settings.batch.min(FIRST_BATCH), Waiting::default(), Tally::default());
        Ok(Relay { settings, note, database, client: Some(client), outbox, broker, waiting, batch, tally })
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }

    /// Relays until `stop` ends, or until a failure that will not pass.
    pub async fn run(&mut self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let Settings { once, poll, .. } = self.settings;
        let (note, stop) = (self.note, stop.shared());
        let condition = self.settings.mapping.condition().map(|sql| format!(", where {sql}")).unwrap_or_default();
        note(&format!("Relaying {} to topic {}{condition}", self.outbox.table, self.settings.topic));
        let (mut pause, mut last_warning) = (FIRST_PAUSE, None);
        loop {
            if !once {
                self.waiting.retry_some(Instant::now());
            }
            let wait = match self.round(stop.clone()).await {
                Ok(0) if once => {
                    let refused = self.waiting.count();
                    let rows = if refused == 1 { "row" } else { "rows" };
                    ensure!(refused == 0, "{refused} {rows} cannot be published, for the causes above");
                    return Ok(());
                }
                Ok(rows) => {
                    pause = FIRST_PAUSE;
                    if last_warning.take().is_some() {
                        note("Relaying again");
                    }
                    if rows == 0 { poll } else { Duration::ZERO }
                }
                Err(Trouble::Passing(error)) if !once => {
                    let warning = warning_of(&error);
                    if last_warning.as_ref() != Some(&warning) {
                        note(last_warning.insert(warning));
                    }
                    pause = (pause * 2).min(LONGEST_PAUSE);
                    pause
                }
                Err(trouble) => return Err(trouble.into()),
            };
            tokio::select! {
                biased;
                () = stop.clone() => return Ok(()),
                () = tokio::time::sleep(wait) => {}
            }
        }
    }

    /// Publishes one batch, and says how many rows it found. `stop` ends only the wait for rows.
    async fn round(&mut self, stop: impl Future<Output = ()>) -> Result<usize, Trouble> {
        let take = async {
            let client = match self.client.take() {
                Some(client) => client,
                None => self.database.connect().await?,
            };
            self.outbox.take(&client, self.batch, &self.waiting).await.map(|rows| (client, rows))
        };
        let (client, rows) = tokio::select! {
            taken = take => taken?,
            () = stop => return Ok(0),
        };

        let Round { stored, refused, trouble } = round::publish(&mut *self.broker, &rows);
        self.batch = ((stored.len() + refused.len()) as u32 * 2).max(FIRST_BATCH).min(self.settings.batch);
        for (row, is_duplicate) in &stored {
            *if *is_duplicate { &mut self.tally.duplicates } else { &mut self.tally.published } += 1;
            if let (true, Group::Key(key)) = (self.waiting.forget(&row.group), &row.group) {
                (self.note)(&format!("Key {key:?} flows again"));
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
            (self.note)(&report);
        }
        match self.waiting.count() > MOST_REFUSED {
            true => Err(Trouble::Lasting(anyhow!("over {MOST_REFUSED} rows cannot be published; check the mapping"))),
            false => Ok(()),
        }
    }
}
