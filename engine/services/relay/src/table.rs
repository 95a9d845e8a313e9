//! What PostgreSQL's catalogue says about the outbox table.

use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::Trouble;

pub struct Table {
    pub oid: u32,
    /// Quoted as SQL needs it.
    pub name: String,
    /// The database, the schema and the table, unquoted.
    pub path: [String; 3],
    pub columns: Vec<Column>,
}

pub struct Column {
    pub name: String,
    pub is_boolean: bool,
    /// Whether a sequence fills it.
    pub is_serial: bool,
}

impl Column {
    pub fn quoted(&self) -> String {
        format!("\"{}\"", self.name.replace('"', "\"\""))
    }
}

impl Table {
    pub async fn find(client: &Client, name: &str) -> Result<Table, Trouble> {
        let table = "SELECT c.oid, c.oid::regclass::text, current_database()::text, nspname::text, relname::text \
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = $1::regclass";
        let columns = "SELECT attname::text, atttypid = 'boolean'::regtype, \
            pg_get_serial_sequence($1, attname) IS NOT NULL \
            FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum";
        let table = client.query_typed_one(table, &[(&name, Type::TEXT)]).await?;
        let columns = client.query_typed(columns, &[(&name, Type::TEXT)]).await?;
        let columns =
            columns.iter().map(|row| Column { name: row.get(0), is_boolean: row.get(1), is_serial: row.get(2) });
        let path = [2, 3, 4].map(|index| table.get(index));
        Ok(Table { oid: table.get(0), name: table.get(1), path, columns: columns.collect() })
    }

    /// Whether the expression names a column that a sequence fills.
    pub fn is_serial_in(&self, sql: &str) -> bool {
        let mut words = sql.split(|character: char| !character.is_alphanumeric() && character != '_');
        words.any(|word| self.columns.iter().any(|column| column.is_serial && column.name.eq_ignore_ascii_case(word)))
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }
}
