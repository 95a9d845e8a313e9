//! From the flags, a preset and the table's own columns to the SQL that reads and retires rows.
//!
//! The flags' expressions are the operator's own SQL and are used as they are. A row's values never become SQL.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::table::{Column, Table};

/// What a column of this name, with or without underscores, is taken for. All but the last two are always strings.
pub const KNOWN: [&str; 18] = [
    "id",
    "source",
    "type",
    "subject",
    "time",
    "datacontenttype",
    "dataschema",
    "partitionkey",
    "tenantid",
    "organizationid",
    "correlationid",
    "causationid",
    "expirytime",
    "traceparent",
    "tracestate",
    "replyto",
    "eventversion",
    "data",
];
const IN_SOURCE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
const JSON: (&str, &str) = ("datacontenttype", "'application/json'");

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Preset {
    /// The table of Debezium's outbox event router
    Debezium,
    /// Spring Modulith's event_publication table
    Modulith,
}

#[derive(Default, clap::Args)]
pub struct Mapping {
    /// The table, with its schema if need be [default: outbox, or the preset's]
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// Start from the mapping of a well-known table, and not from the columns' names
    #[arg(long)]
    preset: Option<Preset>,
    /// Fill an attribute, or `data`, from a column or any SQL expression, such as type=event_name; repeatable
    #[arg(long, value_name = "ATTRIBUTE=SQL", value_parser = assignment)]
    map: Vec<(String, String)>,
    /// The `source` of every event [default: /DATABASE/SCHEMA.TABLE]
    #[arg(long, value_name = "URI")]
    source: Option<String>,
    /// The order of publishing [default: the table's serial or identity column]
    #[arg(long, value_name = "SQL")]
    order_by: Option<String>,
    /// Publish only the rows that match
    #[arg(long = "where", value_name = "SQL")]
    condition: Option<String>,
    /// With --preset modulith, the listener whose rows are published and completed [default: weirline]
    #[arg(long, value_name = "ID")]
    listener: Option<String>,
    /// Keep published rows, and set this timestamp or boolean column; without it they are deleted
    #[arg(long, value_name = "COLUMN")]
    mark: Option<String>,
}

/// The pieces of the relay's statements.
pub(crate) struct Plan {
    /// The expression of each attribute, and of `data`.
    pub fields: BTreeMap<String, String>,
    /// The relay's own condition, which raises no error.
    pub pending: String,
    /// The operator's.
    pub condition: String,
    pub order: String,
    /// A DELETE or an UPDATE, up to its WHERE.
    pub retire: String,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let is_name = |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let pair = text.split_once('=').filter(|(name, sql)| is_name(name.trim()) && !sql.trim().is_empty());
    pair.map(|(name, sql)| (name.trim().to_ascii_lowercase(), sql.to_owned()))
        .ok_or("give an attribute of letters and digits, and a column or an expression, such as type=event_name")
}

/// Safe whatever `standard_conforming_strings` says.
fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

impl Mapping {
    pub(crate) fn table(&self) -> &str {
        self.table.as_deref().unwrap_or(if self.is_modulith() { "event_publication" } else { "outbox" })
    }

    fn is_modulith(&self) -> bool {
        self.preset == Some(Preset::Modulith)
    }

    /// Modulith keeps a row for each listener, and completes those of the application's own.
    fn own_rows(&self) -> Option<String> {
        let listener = self.listener.as_deref().map_or("'weirline'".to_owned(), literal);
        self.is_modulith().then(|| format!("listener_id = {listener}"))
    }

    /// For a person to read.
    pub(crate) fn condition(&self) -> Option<String> {
        match (self.own_rows(), &self.condition) {
            (Some(own), Some(given)) => Some(format!("{own} AND ({given})")),
            (own, given) => own.or(given.clone()),
        }
    }

    /// `tenant` is the only one that events may name, if there is such a rule.
    pub(crate) fn plan(&self, table: &Table, tenant: Option<&str>) -> anyhow::Result<Plan> {
        ensure!(self.listener.is_none() || self.is_modulith(), "--listener needs --preset modulith");
        let modulith = |sql| Some(sql).filter(|_| self.is_modulith());
        let (unmarked, retire) = match self.mark.as_deref().or(modulith("completion_date")) {
            None => ("true".to_owned(), format!("DELETE FROM {}", table.name)),
            Some(name) => {
                let column =
                    table.column(name).with_context(|| format!("{} has no column {name:?} to mark", table.name))?;
                let (unmarked, value) = if column.is_boolean { ("IS NOT TRUE", "true") } else { ("IS NULL", "now()") };
                let status = table.column("status").and(modulith(", status = 'COMPLETED'")).unwrap_or_default();
                let column = column.quoted();
                (format!("{column} {unmarked}"), format!("UPDATE {} SET {column} = {value}{status}", table.name))
            }
        };
        let serial = || table.columns.iter().find(|column| column.is_serial).map(Column::quoted);
        let order = self.order_by.as_deref().or(modulith("publication_date, ctid")).map(str::to_owned).or_else(serial);
        let Some(order) = order else {
            bail!(
                "nothing says in which order the rows of {0} were written; give --order-by, or add a column with \
                 `ALTER TABLE {0} ADD position bigint GENERATED ALWAYS AS IDENTITY UNIQUE`",
                table.name
            );
        };
        let pending = self.own_rows().map_or(unmarked.clone(), |own| format!("{unmarked} AND {own}"));
        let condition = self.condition.as_deref().unwrap_or("true").to_owned();
        Ok(Plan { fields: self.fields(table, tenant)?, pending, condition, order, retire })
    }

    fn fields(&self, table: &Table, tenant: Option<&str>) -> anyhow::Result<BTreeMap<String, String>> {
        let [database, schema, name] = table.path.each_ref().map(|part| utf8_percent_encode(part, IN_SOURCE));
        let mut fields = BTreeMap::from([("source".to_owned(), literal(&format!("/{database}/{schema}.{name}")))]);
        for column in &table.columns {
            let name = column.name.replace('_', "").to_ascii_lowercase();
            fields.extend(KNOWN.contains(&&*name).then(|| (name, column.quoted())));
        }
        // Such a column mostly holds the application's own tenants, which are not the broker's.
        if let (Some(tenant), Some(column)) = (tenant, fields.get("tenantid")) {
            let text = format!("{column}::text");
            fields.insert("tenantid".to_owned(), format!("CASE WHEN {text} = {} THEN {text} END", literal(tenant)));
            fields.insert("outboxtenantid".to_owned(), text);
        }
        let preset: &[(&str, &str)] = match self.preset {
            None => &[],
            Some(Preset::Debezium) => &[
                ("subject", "aggregateid"),
                ("partitionkey", "aggregateid"),
                ("aggregatetype", "aggregatetype"),
                ("data", "payload"),
                JSON,
            ],
            Some(Preset::Modulith) => {
                &[("type", "event_type"), ("time", "publication_date"), ("data", "serialized_event"), JSON]
            }
        };
        fields.extend(preset.iter().map(|&(name, sql)| (name.to_owned(), sql.to_owned())));
        fields.extend(self.source.iter().map(|source| ("source".to_owned(), literal(source))));
        fields.extend(self.map.iter().cloned());
        // Rows that went out without their data could not be had back, so even that must be meant.
        if let Some(name) = ["id", "type", "data"].into_iter().find(|name| !fields.contains_key(*name)) {
            let columns: Vec<_> = table.columns.iter().map(|column| &*column.name).collect();
            let (table, columns) = (&table.name, columns.join(", "));
            bail!("{table} has no column {name:?}; give --preset, or --map {name}=COLUMN with one of: {columns}");
        }
        Ok(fields)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(columns: &str) -> Table {
        let column = |name: &str| Column { name: name.into(), is_boolean: name == "sent", is_serial: name == "n" };
        let path = ["my shop", "public", "outbox"].map(String::from);
        Table { oid: 1, name: "outbox".into(), path, columns: columns.split(' ').map(column).collect() }
    }

    #[test]
    fn columns_are_taken_by_name_and_flags_override_them() {
        let mapping =
            Mapping { map: vec![assignment("Type=kind").unwrap()], mark: Some("sent".into()), ..Mapping::default() };
        let plan = mapping.plan(&table("n id type Partition_Key data sent other"), None).unwrap();
        let fields: Vec<_> = plan.fields.iter().map(|(name, sql)| format!("{name}={sql}")).collect();
        let expected =
            r#"data="data" id="id" partitionkey="Partition_Key" source=E'/my%20shop/public.outbox' type=kind"#;
        assert_eq!(fields.join(" "), expected);
        assert_eq!((&*plan.order, &*plan.retire), (r#""n""#, r#"UPDATE outbox SET "sent" = true"#));
    }

    #[test]
    fn table_without_an_order_or_data_is_refused_with_advice() {
        for (columns, advice) in [("id type data", "ADD position"), ("n id type payload", "--map data=COLUMN")] {
            let error = Mapping::default().plan(&table(columns), None).err().unwrap().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }
}
