//! The node's TOML file, as it is written. Every table is optional, and an unknown key is an error.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::de::{DeTable, DeValue};
use weirline_broker::{JwtSettings, StorageSettings, Timing, Topology};

use crate::{NodeError, units};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct File {
    pub node: NodeTable,
    pub cluster: Option<ClusterTable>,
    pub auth: Option<AuthTable>,
    pub audit: weirline_broker::AuditSettings,
    pub tls: Option<TlsTable>,
    pub webhooks: weirline_webhooks::Settings,
    pub limits: LimitsTable,
    pub storage: StorageSettings,
    pub archive: Option<ArchiveTable>,
    pub observability: weirline_broker::Observability,
    pub otlp: Option<OtlpTable>,
    pub timing: Timing,
    pub replication: ReplicationTable,
    pub delivery: DeliveryTable,
    pub groups: weirline_broker::GroupSettings,
    pub network: NetworkTable,
    pub http: weirline_http::Settings,
    pub quic: weirline_quic::Settings,
    pub kafka: weirline_kafka::Settings,
    /// All of the above, for telling what has changed.
    #[serde(skip)]
    pub written: toml::Table,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NodeTable {
    pub id: Option<u32>,
    pub data_dir: Option<Directories>,
    pub cores: Option<Cores>,
    pub http: Option<Listen>,
    pub quic: Option<Listen>,
    pub kafka: Option<Listen>,
    pub peer: Option<Listen>,
    pub advertise: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a path, or a list of paths with one for each device")]
pub(crate) enum Directories {
    One(PathBuf),
    Many(Vec<PathBuf>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number of cores, or a list of CPU ids")]
pub(crate) enum Cores {
    Count(usize),
    Cpus(Vec<usize>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ClusterTable {
    pub name: Option<String>,
    #[serde(default)]
    pub seeds: BTreeMap<String, String>,
    pub topology: Option<Topology>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AuthTable {
    pub admin_token_file: PathBuf,
    pub max_stale_ms: Option<u64>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub jwt: Vec<JwtSettings>,
}

/// Unlike an untagged enum, this keeps the error of a wrong key within the table.
fn one_or_many<'de, D: Deserializer<'de>>(tables: D) -> Result<Vec<JwtSettings>, D::Error> {
    struct Issuers;

    impl<'de> Visitor<'de> for Issuers {
        type Value = Vec<JwtSettings>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a table, or a list of tables with one for each issuer")
        }

        fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
            Ok(vec![JwtSettings::deserialize(MapAccessDeserializer::new(table))?])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, tables: A) -> Result<Self::Value, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(tables))
        }
    }

    tables.deserialize_any(Issuers)
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TlsTable {
    pub certificate_file: PathBuf,
    pub key_file: PathBuf,
    pub peer_ca_file: Option<PathBuf>,
    pub client_ca_file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ArchiveTable {
    pub url: String,
    #[serde(default)]
    pub options: BTreeMap<String, String>,
    pub cache_bytes: Option<usize>,
}

/// The table `[otlp]`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OtlpTable {
    pub endpoint: String,
    pub sample_ratio: Option<f64>,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    pub ca_file: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LimitsTable {
    pub event_bytes: Option<usize>,
    pub batch_bytes: Option<usize>,
    pub attributes: Option<usize>,
    pub attribute_value_bytes: Option<usize>,
    pub partitions: Option<u32>,
    pub filter_bytes: Option<usize>,
    pub filter_depth: Option<usize>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ReplicationTable {
    pub tick_ms: Option<u32>,
    pub heartbeat_ticks: Option<u32>,
    pub election_ticks: Option<u32>,
    pub tail_cache_bytes: Option<usize>,
    pub reserve_bytes: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DeliveryTable {
    pub pull_linger_ms: Option<u64>,
    pub read_ahead_bytes: Option<usize>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NetworkTable {
    pub mtu: u16,
    pub peer_timeout_ms: u32,
    pub peer_queue_bytes: usize,
}

impl Default for NetworkTable {
    fn default() -> NetworkTable {
        NetworkTable {
            mtu: weirline_io::QuicSettings::default().mtu,
            peer_timeout_ms: 2_000,
            peer_queue_bytes: 32 << 20,
        }
    }
}

/// An address to listen on: `ip:port`, or `name:port`, which is looked up once.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub SocketAddr);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Listen, String> {
        let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        found.map(Listen).ok_or_else(|| format!("{text:?} is not an address and a port, such as 127.0.0.1:7680"))
    }
}

impl TryFrom<String> for Listen {
    type Error = String;

    fn try_from(text: String) -> Result<Listen, String> {
        text.parse()
    }
}

impl File {
    pub(crate) fn load(path: &Path) -> Result<File, NodeError> {
        File::parse(&read_text("the settings file", path)?)
            .map_err(|cause| NodeError::file("the settings file", path, cause))
    }

    pub(crate) fn parse(text: &str) -> Result<File, String> {
        let text = &with_plain_numbers(text)?;
        let file = toml::from_str(text).and_then(|file| Ok(File { written: text.parse()?, ..file }));
        file.map_err(|error: toml::de::Error| {
            let explained = error.to_string().trim_end().replace("unknown field", "unknown key");
            match nearest(error.message()) {
                Some(name) => format!("{explained}\ndid you mean `{name}`?"),
                None => explained,
            }
        })
    }
}

/// Puts numbers in place of durations and sizes such as `"128MiB"`. Each stays on its line, for later errors to name.
fn with_plain_numbers(text: &str) -> Result<String, String> {
    // The second reading reports a syntax error.
    let Ok(root) = DeTable::parse(text) else { return Ok(text.to_owned()) };
    let (mut tables, mut numbers) = (vec![root.get_ref()], Vec::new());
    while let Some(table) = tables.pop() {
        for (key, value) in table {
            let (key, span) = (key.get_ref(), value.span());
            match value.get_ref() {
                // Their names are the user's own.
                DeValue::Table(_) if key == "headers" => {}
                DeValue::Table(inner) => tables.push(inner),
                DeValue::Array(items) => tables.extend(items.iter().filter_map(|item| item.get_ref().as_table())),
                DeValue::String(quantity) => {
                    let line = text[..span.start].matches('\n').count() + 1;
                    let number = units::of_setting(key, quantity).transpose();
                    let number = number.map_err(|advice| format!("line {line}: {key} is {quantity:?}; {advice}"))?;
                    numbers.extend(number.map(|number| (span, number)));
                }
                _ => {}
            }
        }
    }
    numbers.sort_by_key(|(span, _)| span.start);
    let mut text = text.to_owned();
    numbers.into_iter().rev().for_each(|(span, number)| text.replace_range(span, &number.to_string()));
    Ok(text)
}

/// A small text file, without the byte order mark that some editors put first.
pub(crate) fn read_text(what: &'static str, path: &Path) -> Result<String, NodeError> {
    let mut bytes = Vec::new();
    let read = |file| std::io::Read::read_to_end(&mut std::io::Read::take(file, MAX_FILE_BYTES + 1), &mut bytes);
    std::fs::File::open(path).and_then(read).map_err(|error| NodeError::file(what, path, error))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(NodeError::file(what, path, format!("it is over the limit of {MAX_FILE_BYTES} bytes")));
    }
    let text =
        String::from_utf8(bytes).map_err(|_| NodeError::file(what, path, "it is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// From serde's "unknown field `x`, expected one of `a`, `b`", the expected name that is most like `x`.
fn nearest(message: &str) -> Option<&str> {
    let (unknown, expected) = message.strip_prefix("unknown ")?.split_once('`')?.1.rsplit_once("`, expected")?;
    let likeness = |name: &&str| strsim::jaro_winkler(&unknown.to_lowercase(), name);
    expected.split('`').skip(1).step_by(2).max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}
