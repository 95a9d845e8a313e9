//! How each attribute and the data are read from a row, and made into an event.

use anyhow::Context;
use tokio_postgres::Client;
use tokio_postgres::types::Type;
use weirline_record::{Data, Event, EventBuilder, Limits, Value};

use super::Trouble;
use super::mapping::{KNOWN, Plan};
use super::table::Table;

/// No setting lets a node take more in one request, so no more of a large object is read.
const LARGEST_DATA_BYTES: usize = 32 << 20;
/// Tells apart events that are alike in all else.
const TRANSACTION: &str = "outboxtransaction";

/// How a field's value is read.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Text,
    Integer,
    Boolean,
    Time,
    Json,
    Bytes,
    LargeObject,
}

struct Field {
    name: String,
    form: Form,
    /// Gives `bytea` for the last two forms, and else `text`.
    sql: String,
}

/// `data` comes before `datacontenttype`, so a mapped type replaces the one that the data implies.
pub struct Fields(Vec<Field>);

impl Field {
    fn new(name: &str, sql: &str, column: &Type) -> Field {
        let is_string = KNOWN[..KNOWN.len() - 2].contains(&name);
        let form = match *column {
            Type::BYTEA if name == "data" => Form::Bytes,
            Type::OID if name == "data" => Form::LargeObject,
            Type::JSON | Type::JSONB if name == "data" => Form::Json,
            _ if name == "data" => Form::Text,
            Type::TIMESTAMP | Type::TIMESTAMPTZ => Form::Time,
            Type::INT2 | Type::INT4 if !is_string => Form::Integer,
            Type::BOOL if !is_string => Form::Boolean,
            _ => Form::Text,
        };
        let sql = match form {
            Form::Bytes => format!("({sql})::bytea"),
            Form::LargeObject => format!("lo_get(({sql}), 0, {LARGEST_DATA_BYTES} + 1)"),
            // JSON's form of a time is RFC 3339, whatever the session's DateStyle.
            Form::Time => format!("(to_json(({sql})::timestamptz) #>> '{{}}')"),
            _ => format!("({sql})::text"),
        };
        Field { name: name.to_owned(), form, sql }
    }
}

impl Fields {
    pub async fn find(client: &Client, table: &Table, plan: &Plan) -> anyhow::Result<Fields> {
        let (mut fields, mut is_counted) = (Vec::new(), false);
        for (name, sql) in &plan.fields {
            let column = type_of(client, table, sql).await.map_err(anyhow::Error::from);
            let column = column.with_context(|| format!("cannot read {name} as {sql}"))?;
            is_counted |=
                name == "id" && (matches!(column, Type::INT2 | Type::INT4 | Type::INT8) || table.is_serial_in(sql));
            fields.push(Field::new(name, sql, &column));
        }
        let mut fields = Fields(fields);
        // A count can start again, and without a time its new rows may be just like the old ones.
        if is_counted && !plan.fields.contains_key(TRANSACTION) {
            let (time, server) = (fields.sql_of("time"), server_id(client).await?);
            let sql = format!("CASE WHEN {time} IS NULL THEN concat('{server}-', xmin) END");
            fields.0.push(Field::new(TRANSACTION, &sql, &Type::TEXT));
        }
        Ok(fields)
    }

    /// An attribute's text.
    pub fn sql_of(&self, name: &str) -> &str {
        self.0.iter().find(|field| field.name == name).map_or("NULL::text", |field| &field.sql)
    }

    pub fn select_list(&self) -> String {
        self.0.iter().map(|field| &*field.sql).collect::<Vec<_>>().join(", ")
    }

    /// `row` ends with the select list. The inner error says why it is no event.
    pub fn event(&self, row: &tokio_postgres::Row) -> Result<Result<Event, String>, tokio_postgres::Error> {
        let mut event = EventBuilder::new("", "", "").without("id").without("source").without("type");
        for (Field { name, form, .. }, index) in self.0.iter().zip(row.len() - self.0.len()..) {
            if name == "data" {
                let (data, media_type) = match form {
                    Form::Bytes | Form::LargeObject => {
                        (row.try_get::<_, Option<&[u8]>>(index)?, "application/octet-stream")
                    }
                    Form::Json => (row.try_get::<_, Option<&str>>(index)?.map(str::as_bytes), "application/json"),
                    _ => (row.try_get::<_, Option<&str>>(index)?.map(str::as_bytes), "text/plain"),
                };
                if data.is_some_and(|data| data.len() > LARGEST_DATA_BYTES) {
                    return Ok(Err(format!("its data has over {LARGEST_DATA_BYTES} bytes, which no node takes")));
                }
                if let Some(data) = data {
                    event = event.data(Data::Bytes(data)).attribute("datacontenttype", media_type);
                }
            } else if let Some(text) = row.try_get::<_, Option<&str>>(index)?.filter(|text| !text.is_empty()) {
                let value = match form {
                    Form::Integer => text.parse().map_or(Value::String(text), Value::Integer),
                    Form::Boolean => Value::Boolean(text == "true"),
                    _ => Value::String(text),
                };
                event = event.attribute(name, value);
            }
        }
        Ok(event.build(&Limits::FORMAT).map_err(|error| error.to_string()))
    }
}

/// `COALESCE` turns a domain into its base type, and `FOR UPDATE` refuses what would give other than one value a row.
async fn type_of(client: &Client, table: &Table, sql: &str) -> Result<Type, Trouble> {
    let query =
        format!("SELECT pg_typeof(COALESCE((SELECT ({sql}) FROM {} LIMIT 0 FOR UPDATE), NULL))::oid", table.name);
    Ok(Type::from_oid(client.query_typed_one(&query, &[]).await?.try_get(0)?).unwrap_or(Type::TEXT))
}

/// The same on a server's standbys. It is 0 where the role may not ask.
async fn server_id(client: &Client) -> Result<i64, Trouble> {
    match client.query_typed_one("SELECT system_identifier FROM pg_control_system()", &[]).await.map_err(Trouble::from)
    {
        Ok(row) => Ok(row.try_get(0)?),
        Err(Trouble::Lasting(_)) => Ok(0),
        Err(passing) => Err(passing),
    }
}
