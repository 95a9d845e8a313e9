//! Takes pending rows as events, and retires them in the same transaction.
//!
//! The transaction holds a lock on the table's name, so relays take turns and no batch overtakes another. It also locks
//! its rows, which keeps their physical addresses true until they are retired; so a table needs no particular key.

use std::pin::pin;

use anyhow::Context;
use futures_util::TryStreamExt;
use tokio_postgres::Client;
use tokio_postgres::types::Type;
use weirline_record::{Data, Event, EventBuilder, Limits, Value};

use super::Trouble;
use super::mapping::{KNOWN, Mapping};
use super::table::Table;

/// A batch ends once it has this much. As JSON it is then still well within a request's default limit.
const BATCH_BYTES: usize = 2 << 20;
/// The first half of the advisory lock's key: "weir". The second is the table.
const LOCK_CLASS: i32 = i32::from_be_bytes(*b"weir");
/// How long a relay that has stalled can keep the others out.
const IDLE_LIMIT: &str = "60s";

/// How a field's value is read.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Text,
    Integer,
    Boolean,
    Time,
    Json,
    Bytes,
}

pub struct Outbox {
    pub table: String,
    /// In the order of the columns of `select`, which then has the row's address.
    fields: Vec<(String, Form)>,
    begin: String,
    select: String,
    retire: String,
}

pub struct Row {
    /// Tells a person which row it is.
    pub name: String,
    pub event: Result<Event, String>,
    /// The table, which may be a partition, and the place in it.
    address: (u32, String),
}

impl Form {
    fn of(name: &str, column: &Type) -> Form {
        let is_string = KNOWN[..KNOWN.len() - 2].contains(&name);
        match *column {
            Type::BYTEA if name == "data" => Form::Bytes,
            Type::JSON | Type::JSONB if name == "data" => Form::Json,
            _ if name == "data" => Form::Text,
            Type::TIMESTAMP | Type::TIMESTAMPTZ => Form::Time,
            Type::INT2 | Type::INT4 if !is_string => Form::Integer,
            Type::BOOL if !is_string => Form::Boolean,
            _ => Form::Text,
        }
    }

    fn read(self, sql: &str) -> String {
        match self {
            Form::Bytes => format!("({sql})"),
            // JSON's form of a time is RFC 3339, whatever the session's DateStyle.
            Form::Time => format!("to_json(({sql})::timestamptz) #>> '{{}}'"),
            _ => format!("({sql})::text"),
        }
    }
}

impl Outbox {
    /// Works out the statements, and tries them on no rows, so that a mistake or a missing privilege shows at once.
    pub async fn open(client: &Client, mapping: &Mapping) -> anyhow::Result<Outbox> {
        let table = Table::find(client, mapping.table()).await?;
        let (plan, name) = (mapping.plan(&table)?, &table.name);
        let (mut fields, mut columns) = (Vec::new(), String::new());
        for (field, sql) in plan.fields {
            let typed = client.prepare(&format!("SELECT ({sql}) FROM {name}")).await;
            let typed = typed.map_err(|error| anyhow::Error::from(Trouble::from(error)));
            let typed = typed.with_context(|| format!("cannot read {field} as {sql}"))?;
            let form = Form::of(&field, typed.columns().first().map_or(&Type::TEXT, |column| column.type_()));
            // Named apart from the table's columns, which ORDER BY would otherwise take for these.
            columns += &format!("{} AS \"weirline {field}\", ", form.read(&sql));
            fields.push((field, form));
        }
        let outbox = Outbox {
            fields,
            begin: format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL TIME ZONE 'UTC'; \
                 SET LOCAL idle_in_transaction_session_timeout = '{IDLE_LIMIT}'; \
                 SELECT pg_advisory_xact_lock({LOCK_CLASS}, ({})::int)",
                table.oid.cast_signed()
            ),
            select: format!(
                "SELECT {columns} tableoid, ctid::text AS \"weirline row\" FROM {name} WHERE {} ORDER BY {} LIMIT $1 FOR UPDATE",
                plan.pending, plan.order
            ),
            retire: format!(
                "{} WHERE ctid = ANY ($2::tid[]) AND (tableoid, ctid) IN (SELECT * FROM unnest($1, $2::tid[]))",
                plan.retire
            ),
            table: table.name,
        };
        client.query_typed(&outbox.select, &[(&0i64, Type::INT8)]).await.map_err(Trouble::from)?;
        outbox.change(client, &[], &[]).await?;
        Ok(outbox)
    }

    /// Begins a transaction, which [`Outbox::retire`] ends. The rows are read once the lock is held, so they are the
    /// oldest that no other relay has retired.
    pub async fn take(&self, client: &Client, most: u32) -> Result<Vec<Row>, Trouble> {
        client.batch_execute(&self.begin).await?;
        let mut found = pin!(client.query_typed_raw(&self.select, [(i64::from(most), Type::INT8)]).await?);
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some(row) = found.try_next().await?
        {
            bytes += row.raw_size_bytes();
            rows.push(self.convert(&row)?);
        }
        Ok(rows)
    }

    pub async fn retire(&self, client: &Client, rows: impl Iterator<Item = &Row>) -> Result<(), Trouble> {
        let (tables, places): (Vec<_>, Vec<_>) = rows.map(|row| (row.address.0, &*row.address.1)).unzip();
        if !tables.is_empty() && self.change(client, &tables, &places).await? < tables.len() as u64 {
            let cause = "a trigger, rule or policy keeps published rows pending, so they would be published for ever";
            return Err(Trouble::Lasting(anyhow::anyhow!("{}: {cause}", self.table)));
        }
        Ok(client.batch_execute("COMMIT").await?)
    }

    async fn change(&self, client: &Client, tables: &[u32], places: &[&str]) -> Result<u64, Trouble> {
        Ok(client.execute_typed(&self.retire, &[(&tables, Type::OID_ARRAY), (&places, Type::TEXT_ARRAY)]).await?)
    }

    fn convert(&self, row: &tokio_postgres::Row) -> Result<Row, tokio_postgres::Error> {
        let address: (u32, String) = (row.try_get(self.fields.len())?, row.try_get(self.fields.len() + 1)?);
        let mut name = format!("the row with ctid {}", address.1);
        let mut event = EventBuilder::new("", "", "").without("id").without("source").without("type");
        // The fields are in the order of their names, so a mapped `datacontenttype` replaces what `data` implies.
        for (index, (field, form)) in self.fields.iter().enumerate() {
            if field == "data" {
                let (data, media_type) = match form {
                    Form::Bytes => (row.try_get::<_, Option<&[u8]>>(index)?, "application/octet-stream"),
                    Form::Json => (row.try_get::<_, Option<&str>>(index)?.map(str::as_bytes), "application/json"),
                    _ => (row.try_get::<_, Option<&str>>(index)?.map(str::as_bytes), "text/plain"),
                };
                if let Some(data) = data {
                    event = event.data(Data::Bytes(data)).attribute("datacontenttype", media_type);
                }
            } else if let Some(text) = row.try_get::<_, Option<&str>>(index)?.filter(|text| !text.is_empty()) {
                if field == "id" {
                    name = format!("the row with id {:?}", text.chars().take(200).collect::<String>());
                }
                let value = match form {
                    Form::Integer => text.parse().map_or(Value::String(text), Value::Integer),
                    Form::Boolean => Value::Boolean(text == "true"),
                    _ => Value::String(text),
                };
                event = event.attribute(field, value);
            }
        }
        Ok(Row { name, event: event.build(&Limits::FORMAT).map_err(|error| error.to_string()), address })
    }
}
