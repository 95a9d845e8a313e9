//! Takes pending rows as events, and retires them in the same transaction.
//!
//! The transaction holds a lock on the table's name, so relays take turns and no batch overtakes another. It also locks
//! its rows, which keeps their physical addresses true until they are retired; so a table needs no particular key.
//!
//! Nothing outlives a transaction, not even a prepared statement, since a pooler may give each one another session.

use std::pin::pin;

use futures_util::TryStreamExt;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error};
use weirline_record::Event;

use super::Trouble;
use super::fields::Fields;
use super::mapping::Plan;
use super::table::Table;
use super::waiting::{Group, Waiting};

/// A batch ends once it has this much. As JSON it is then still well within a request's default limit.
const BATCH_BYTES: usize = 2 << 20;
/// The first half of the advisory lock's key: "weir". The second is the table.
const LOCK_CLASS: i32 = i32::from_be_bytes(*b"weir");
/// How long a relay that has stalled can keep the others out.
const IDLE_LIMIT: &str = "60s";
/// Keys that begin with as many of the same characters wait together.
const KEY_CHARACTERS: usize = 1024;
/// Unlike its address alone, this is never another row's later.
const VERSION: &str = "concat(tableoid, ctid, xmin)";

/// `$1` and `$2` are the tables and places of some rows; `$3` and `$4` the keys and rows that wait.
type Parameters<'a> = [(&'a (dyn ToSql + Sync), Type); 4];
/// What a select list gave for a row, or the error that it raised.
type Reading<'a> = (&'a Address, Result<tokio_postgres::Row, String>);

pub struct Outbox {
    pub table: String,
    fields: Fields,
    begin: String,
    /// The addresses of pending rows, up to the end of a WHERE.
    pending: String,
    order: String,
    condition: String,
    key: String,
    /// The condition, for a row that does not wait.
    admitted: String,
    retire: String,
}

pub struct Row {
    /// Tells a person which row it is.
    pub name: String,
    pub group: Group,
    pub event: Result<Event, String>,
    address: Address,
}

#[derive(Clone)]
struct Address {
    /// It may be a partition.
    table: u32,
    place: String,
    version: String,
}

impl Outbox {
    /// Works out the statements, and tries them on no rows, so that a mistake or a missing privilege shows at once.
    pub async fn open(client: &Client, table: Table, plan: Plan) -> anyhow::Result<Outbox> {
        let fields = Fields::find(client, &table, &plan).await?;
        let key = format!("left({}, {KEY_CHARACTERS})", fields.sql_of("partitionkey"));
        let condition = format!("({})", plan.condition);
        let outbox = Outbox {
            fields,
            begin: format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL TIME ZONE 'UTC'; \
                 SET LOCAL idle_in_transaction_session_timeout = '{IDLE_LIMIT}'; \
                 SELECT pg_advisory_xact_lock({LOCK_CLASS}, ({})::int)",
                table.oid.cast_signed()
            ),
            // Named apart from the table's columns, which ORDER BY would otherwise take for these.
            pending: format!(
                "SELECT tableoid, ctid::text AS \"weirline place\", {VERSION} AS \"weirline version\" FROM {} WHERE {}",
                table.name, plan.pending
            ),
            order: plan.order,
            // Only CASE promises an order, and each step may raise an error on the rows that those before it keep out.
            admitted: format!(
                "CASE WHEN {VERSION} IN (SELECT unnest($4)) THEN false WHEN {condition} IS NOT TRUE THEN false \
                 ELSE ({key} IN (SELECT unnest($3))) IS NOT TRUE END"
            ),
            condition,
            key,
            retire: format!(
                "{} WHERE ctid = ANY ($2::tid[]) AND (tableoid, ctid) IN (SELECT * FROM unnest($1, $2::tid[]))",
                plan.retire
            ),
            table: table.name,
        };
        outbox.oldest(client, 0, &Waiting::default()).await.map_err(Trouble::from)?;
        outbox.change(client, &[]).await?;
        Ok(outbox)
    }

    /// Begins a transaction, which [`Outbox::retire`] ends. The rows are read once the lock is held, so they are the
    /// oldest that no other relay has retired, apart from those that wait.
    pub async fn take(&self, client: &Client, most: u32, waiting: &Waiting) -> Result<Vec<Row>, Trouble> {
        client.batch_execute(&self.begin).await?;
        let addresses = match self.oldest(client, most, waiting).await {
            Ok(addresses) => addresses,
            Err(error) => {
                fault_of_a_row(error)?;
                client.batch_execute(&format!("ROLLBACK; {}", self.begin)).await?;
                self.oldest_despite_errors(client, most as usize, waiting).await?
            }
        };
        let Outbox { key, condition, fields, .. } = self;
        let list = format!("{condition} IS TRUE, {}, {key}, {}", fields.sql_of("id"), fields.select_list());
        let mut rows = Vec::new();
        for (address, reading) in self.read(client, &list, &addresses, &Waiting::default()).await? {
            match reading {
                Ok(row) if !row.try_get(1)? => {}
                Ok(row) => rows.push(Row::new(address, row.try_get(2)?, row.try_get(3)?, fields.event(&row)?)),
                Err(cause) => rows.push(self.unreadable(client, address, cause).await?),
            }
        }
        Ok(rows)
    }

    pub async fn retire(&self, client: &Client, rows: impl Iterator<Item = &Row>) -> Result<(), Trouble> {
        let addresses: Vec<_> = rows.map(|row| row.address.clone()).collect();
        if !addresses.is_empty() && self.change(client, &addresses).await? < addresses.len() as u64 {
            let cause = "a trigger, rule or policy keeps published rows pending, so they would be published for ever";
            return Err(Trouble::Lasting(anyhow::anyhow!("{}: {cause}", self.table)));
        }
        Ok(client.batch_execute("COMMIT").await?)
    }

    async fn change(&self, client: &Client, addresses: &[Address]) -> Result<u64, Trouble> {
        let arguments = Arguments::new(addresses, [Vec::new(), Vec::new()]);
        Ok(client.execute_typed(&self.retire, &arguments.parameters()).await?)
    }

    async fn oldest(&self, client: &Client, most: u32, waiting: &Waiting) -> Result<Vec<Address>, Error> {
        // The plain condition can use an index.
        let condition = if waiting.count() == 0 { &self.condition } else { &self.admitted };
        let query = format!("{} AND {condition} ORDER BY {} LIMIT {most} FOR UPDATE", self.pending, self.order);
        let rows = client.query_typed(&query, &Arguments::new(&[], waiting.lists()).parameters()).await?;
        rows.iter().map(Address::of).collect()
    }

    /// For when the condition or the key raises an error on some row. Such a row is taken, to be refused in its turn.
    async fn oldest_despite_errors(
        &self,
        client: &Client,
        most: usize,
        waiting: &Waiting,
    ) -> Result<Vec<Address>, Trouble> {
        let cursor =
            format!("DECLARE weirline NO SCROLL CURSOR FOR {} ORDER BY {} FOR UPDATE", self.pending, self.order);
        client.batch_execute(&cursor).await?;
        let mut taken = Vec::new();
        while taken.len() < most {
            let page = client.query_typed("FETCH 500 FROM weirline", &[]).await?;
            let page = page.iter().map(Address::of).collect::<Result<Vec<_>, _>>()?;
            if page.is_empty() {
                break;
            }
            for (address, reading) in self.read(client, &self.admitted, &page, waiting).await? {
                let is_taken = match reading {
                    Ok(row) => row.try_get(1)?,
                    Err(cause) => !waiting.holds(&self.unreadable(client, address, cause).await?.group),
                };
                taken.extend(is_taken.then(|| address.clone()));
            }
        }
        taken.truncate(most);
        Ok(taken)
    }

    /// Reads `list`, as the columns from 1 on, for the first rows up to a batch's bytes. An error is narrowed down to
    /// its row by halving.
    async fn read<'a>(
        &self,
        client: &Client,
        list: &str,
        addresses: &'a [Address],
        waiting: &Waiting,
    ) -> Result<Vec<Reading<'a>>, Trouble> {
        if addresses.is_empty() {
            return Ok(Vec::new());
        }
        let query = format!(
            "SELECT \"weirline rank\", {list} FROM {}, unnest($1, $2::tid[]) WITH ORDINALITY \
             AS \"weirline rows\" (\"weirline table\", \"weirline place\", \"weirline rank\") \
             WHERE ctid = ANY ($2::tid[]) AND tableoid = \"weirline table\" AND ctid = \"weirline place\" ORDER BY 1",
            self.table
        );
        client.batch_execute("SAVEPOINT weirline").await?;
        let (mut parts, mut readings, mut bytes) = (vec![addresses], Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some(part) = parts.pop()
        {
            match read_part(client, &query, part, waiting, BATCH_BYTES - bytes).await {
                Ok((more, size)) => {
                    readings.extend(more);
                    bytes += size;
                }
                Err(error) => {
                    let cause = fault_of_a_row(error)?;
                    client.batch_execute("ROLLBACK TO weirline").await?;
                    match part.split_at(part.len() / 2) {
                        ([], [address]) => readings.push((address, Err(cause))),
                        (first, second) => parts.extend([second, first]),
                    }
                }
            }
        }
        client.batch_execute("RELEASE weirline").await?;
        Ok(readings)
    }

    /// A row that raised an error, with its id and its key if those raise none.
    async fn unreadable(&self, client: &Client, address: &Address, cause: String) -> Result<Row, Trouble> {
        let text_of = async |sql| {
            let reading = self.read(client, sql, std::slice::from_ref(address), &Waiting::default()).await?.pop();
            Ok::<Option<String>, Trouble>(reading.and_then(|(_, row)| row.ok()?.try_get(1).ok()))
        };
        let (id, key) = (text_of(self.fields.sql_of("id")).await?, text_of(&self.key).await?);
        Ok(Row::new(address, id.as_deref(), key.as_deref(), Err(cause)))
    }
}

async fn read_part<'a>(
    client: &Client,
    query: &str,
    part: &'a [Address],
    waiting: &Waiting,
    most_bytes: usize,
) -> Result<(Vec<Reading<'a>>, usize), Error> {
    let arguments = Arguments::new(part, waiting.lists());
    let mut found = pin!(client.query_typed_raw(query, arguments.parameters()).await?);
    let (mut readings, mut bytes) = (Vec::new(), 0);
    // To the end, where an error may still come.
    while let Some(row) = found.try_next().await? {
        if bytes < most_bytes {
            bytes += row.raw_size_bytes();
            readings.push((&part[row.try_get::<_, i64>(0)? as usize - 1], Ok(row)));
        }
    }
    Ok((readings, bytes))
}

/// The cause, if one row's values can have raised this error. Class 42 is about the statement, but for a large object
/// that is missing or may not be read.
fn fault_of_a_row(error: Error) -> Result<String, Trouble> {
    let is_possible = error.code().is_some_and(|code| {
        !code.code().starts_with("42") || [SqlState::UNDEFINED_OBJECT, SqlState::INSUFFICIENT_PRIVILEGE].contains(code)
    });
    match Trouble::from(error) {
        Trouble::Lasting(cause) if is_possible => Ok(cause.to_string().chars().take(500).collect()),
        trouble => Err(trouble),
    }
}

struct Arguments<'a> {
    tables: Vec<u32>,
    places: Vec<&'a str>,
    waiting: [Vec<&'a str>; 2],
}

impl<'a> Arguments<'a> {
    fn new(addresses: &'a [Address], waiting: [Vec<&'a str>; 2]) -> Arguments<'a> {
        let (tables, places) = addresses.iter().map(|address| (address.table, &*address.place)).unzip();
        Arguments { tables, places, waiting }
    }

    fn parameters(&self) -> Parameters<'_> {
        let Arguments { tables, places, waiting: [keys, rows] } = self;
        [(tables, Type::OID_ARRAY), (places, Type::TEXT_ARRAY), (keys, Type::TEXT_ARRAY), (rows, Type::TEXT_ARRAY)]
    }
}

impl Address {
    fn of(row: &tokio_postgres::Row) -> Result<Address, Error> {
        Ok(Address { table: row.try_get(0)?, place: row.try_get(1)?, version: row.try_get(2)? })
    }
}

impl Row {
    fn new(address: &Address, id: Option<&str>, key: Option<&str>, event: Result<Event, String>) -> Row {
        let name = match id.filter(|id| !id.is_empty()) {
            Some(id) => format!("the row with id {:?}", id.chars().take(200).collect::<String>()),
            None => format!("the row with ctid {}", address.place),
        };
        let group = match key.filter(|key| !key.is_empty()) {
            Some(key) => Group::Key(key.to_owned()),
            None => Group::Row(address.version.clone()),
        };
        Row { name, group, event, address: address.clone() }
    }
}
