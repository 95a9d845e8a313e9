//! From the file and the flags to settings that are known to make sense. Nothing here binds a port or writes a file.

mod file;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::PathBuf;
use std::time::Duration;

use weirline_broker::{ClusterSettings, Settings};
use weirline_io::{QuicSettings, RealStore};
use weirline_record::NodeId;

pub use self::file::Listen;
use self::file::{ClusterTable, Cores, Directories, LimitsTable, NetworkTable, ReplicationTable};
pub(crate) use self::file::{File, OtlpTable, TlsTable, read_text};
use crate::peer::split_host_port;
use crate::{LogFormat, NodeError};

pub(crate) const DEFAULT_HTTP: SocketAddr = loopback(7680);
pub(crate) const DEFAULT_QUIC: SocketAddr = loopback(7700);
pub(crate) const DEFAULT_PEER: SocketAddr = loopback(7900);
const MAX_CORES: usize = 1024;
const STRONG_TOKEN_BYTES: usize = 20;

const fn loopback(port: u16) -> SocketAddr {
    SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))
}

/// What the command line says. Each value overrides the file's.
#[derive(Clone, Debug, Default)]
pub struct Flags {
    pub config: Option<PathBuf>,
    pub data_dir: Option<PathBuf>,
    pub http: Option<Listen>,
    pub quic: Option<Listen>,
    pub kafka: Option<Listen>,
    pub peer: Option<Listen>,
    pub advertise: Option<String>,
    pub cores: Option<u16>,
    pub insecure: bool,
    pub log_format: LogFormat,
}

pub(crate) struct Config {
    /// Complete but for `advertised`, which waits for the ports and the certificate.
    pub broker: Settings,
    /// The CPU of each core.
    pub cpus: Vec<usize>,
    /// False where a CPU quota chose the number of cores: every such process on the host would take the same CPUs.
    pub pinned: bool,
    pub http_address: SocketAddr,
    pub quic_address: SocketAddr,
    pub kafka_address: Option<SocketAddr>,
    /// A node that stands alone has none.
    pub peer_address: Option<SocketAddr>,
    pub advertise: Option<String>,
    pub tls: Option<TlsTable>,
    pub admin_token_file: Option<PathBuf>,
    pub jwt: Vec<weirline_broker::JwtSettings>,
    /// Whether `--insecure` was given.
    pub insecure: bool,
    /// The file, as it was written.
    pub written: toml::Table,
    pub otlp: Option<OtlpTable>,
    pub archive: Option<RealStore>,
    pub network: NetworkTable,
    pub http: weirline_http::Settings,
    pub quic: weirline_quic::Settings,
    pub kafka: weirline_kafka::Settings,
    pub webhooks: weirline_webhooks::Settings,
    /// Those of `webhooks.ca_file`.
    pub webhook_authorities: weirline_http::Authorities,
}

impl Config {
    pub(crate) fn load(flags: &Flags) -> Result<Config, NodeError> {
        let file = flags.config.as_deref().map(File::load).transpose()?.unwrap_or_default();
        let allowed = weirline_io::allowed_cpus().map_err(NodeError::system("list the CPUs"))?;
        let usable = weirline_io::usable_cpu_count().map_err(NodeError::system("count the CPUs"))?;
        let mut config = Config::resolve(file, flags, &allowed, usable).map_err(NodeError::Settings)?;
        config.broker.admin_token = config.admin_token_file.as_deref().map(read_token).transpose()?;
        if let Some(path) = config.webhooks.ca_file.clone() {
            let trusted = weirline_http::Authorities::from_pem(&read_text("webhooks.ca_file", &path)?);
            config.webhook_authorities = trusted.map_err(|cause| NodeError::file("webhooks.ca_file", &path, cause))?;
        }
        Ok(config)
    }

    fn resolve(file: File, flags: &Flags, allowed_cpus: &[usize], usable_cpus: usize) -> Result<Config, String> {
        let File { node, storage, timing, delivery, network, http, quic, tls, .. } = file;
        let id = NodeId(node.id.unwrap_or(1));
        if file.cluster.is_some() && node.id.is_none() {
            return Err("a node of a cluster needs node.id, a number from 1 that no other node has".into());
        }
        let cluster = file.cluster.map(cluster_settings).transpose()?;
        let chosen = flags.cores.map(|count| Cores::Count(count.into())).or(node.cores);
        let pinned = chosen.is_some() || usable_cpus >= allowed_cpus.len();
        let cpus = choose_cpus(if pinned { chosen } else { Some(Cores::Count(usable_cpus)) }, id, allowed_cpus)?;
        let data_dirs = match flags.data_dir.clone().map(Directories::One).or(node.data_dir) {
            None => vec!["weirline-data".into()],
            Some(Directories::One(directory)) => vec![directory],
            Some(Directories::Many(directories)) => directories,
        };
        let peer_address = cluster.as_ref().map(|cluster| {
            let own_seed = || cluster.seeds.get(&id)?.parse().ok();
            flags.peer.or(node.peer).map(|listen| listen.0).or_else(own_seed).unwrap_or(DEFAULT_PEER)
        });
        let cores = cpus.len() as u16;
        let mut broker = Settings { cores, data_dirs, cluster, storage, timing, ..Settings::new(id, PathBuf::new()) };
        broker.audit = file.audit;
        set(&mut broker.max_stale_ms, file.auth.as_ref().and_then(|auth| auth.max_stale_ms));
        broker.observability = file.observability;
        broker.groups = file.groups;
        apply_limits(&file.limits, &mut broker);
        apply_replication(&file.replication, &mut broker);
        broker.raft.fit_to_queue(network.peer_queue_bytes);
        set(&mut broker.delivery.pull_linger_ms, delivery.pull_linger_ms);
        set(&mut broker.delivery.read_ahead_bytes, delivery.read_ahead_bytes);
        set(&mut broker.archive_cache_bytes, file.archive.as_ref().and_then(|archive| archive.cache_bytes));
        let archive = file.archive.map(|archive| RealStore::open(&archive.url, &archive.options)).transpose();
        let mut config = Config {
            archive: archive.map_err(|cause| format!("archive.url cannot be used: {cause}"))?,
            broker,
            cpus,
            pinned,
            http_address: flags.http.or(node.http).map_or(DEFAULT_HTTP, |listen| listen.0),
            quic_address: flags.quic.or(node.quic).map_or(DEFAULT_QUIC, |listen| listen.0),
            kafka_address: flags.kafka.or(node.kafka).map(|listen| listen.0),
            peer_address,
            advertise: flags.advertise.clone().or(node.advertise),
            jwt: file.auth.as_ref().map(|auth| auth.jwt.clone()).unwrap_or_default(),
            insecure: flags.insecure,
            written: file.written,
            admin_token_file: file.auth.map(|auth| auth.admin_token_file),
            tls,
            otlp: file.otlp,
            network,
            http,
            quic,
            kafka: file.kafka,
            webhooks: file.webhooks,
            webhook_authorities: Default::default(),
        };
        config.check_values()?;
        weirline_broker::JwtSettings::check_all(&config.jwt)?;
        config.quic.check()?;
        config.kafka.check()?;
        config.kafka_address.map_or(Ok(()), |_| weirline_kafka::check_numbering(id, cores))?;
        config.webhooks.check()?;
        config.check_exposure(flags.insecure)?;
        config.check_advertise()?;
        let kept_local = config.listeners().all(|(_, address)| is_loopback(address));
        // With authentication, a listener on loopback is likely behind a proxy, and its callers are not the operator.
        let serves_operator = kept_local && config.admin_token_file.is_none();
        config.broker.delivery.allow_private_targets = config.webhooks.allow_private_targets.unwrap_or(serves_operator);
        // Whoever serves other hosts in earnest must not acknowledge what only memory holds.
        config.broker.storage.require_durable.get_or_insert(!kept_local && !flags.insecure);
        config.http.local_only = is_loopback(config.http_address) && config.admin_token_file.is_none();
        config.http.allowed_hosts.extend(config.advertise.clone());
        Ok(config)
    }

    fn listeners(&self) -> impl Iterator<Item = (&'static str, SocketAddr)> {
        let peer = self.peer_address.map(|address| ("node.peer", address));
        let kafka = self.kafka_address.map(|address| ("node.kafka", address));
        [("node.http", self.http_address), ("node.quic", self.quic_address)].into_iter().chain(kafka).chain(peer)
    }

    fn check_values(&self) -> Result<(), String> {
        let Settings { raft, limits, data_dirs, max_partitions, .. } = &self.broker;
        let distinct: BTreeSet<_> = data_dirs.iter().collect();
        let http = self.http_address;
        let meets_http = |peer: SocketAddr| {
            let shares_ip = peer.ip() == http.ip() || peer.ip().is_unspecified() || http.ip().is_unspecified();
            let core = http.port().checked_sub(peer.port()).filter(|_| shares_ip && peer.port() != 0);
            core.is_some_and(|core| usize::from(core) < self.cpus.len())
        };
        let rules = [
            (data_dirs.iter().all(|path| !path.as_os_str().is_empty()), "node.data_dir must not be empty"),
            (distinct.len() == data_dirs.len(), "node.data_dir names a directory twice"),
            (
                self.admin_token_file.is_some() || self.tls.as_ref().is_none_or(|tls| tls.client_ca_file.is_none()),
                "tls.client_ca_file needs authentication (auth.admin_token_file), or a client could go without",
            ),
            (limits.event_bytes > 0, "limits.event_bytes must be at least 1"),
            (limits.attributes >= 4, "limits.attributes must be at least 4, which every event has"),
            (limits.attribute_value_bytes > 0, "limits.attribute_value_bytes must be at least 1"),
            (*max_partitions > 0, "limits.partitions must be at least 1"),
            (!raft.tick.is_zero(), "replication.tick_ms must be at least 1"),
            (raft.heartbeat_ticks > 0, "replication.heartbeat_ticks must be at least 1"),
            (
                raft.election_ticks / 4 >= raft.heartbeat_ticks,
                "replication.election_ticks must be at least four heartbeats",
            ),
            (raft.election_ticks <= 100_000, "replication.election_ticks must be at most 100000"),
            (QuicSettings::MTU_RANGE.contains(&self.network.mtu), "network.mtu must be from 1200 to 65000"),
            (
                !self.peer_address.is_some_and(meets_http),
                "node.http is among the peer ports, which are TCP too: core k uses node.peer's port + k",
            ),
            (self.network.peer_timeout_ms >= 100, "network.peer_timeout_ms must be at least 100"),
            (self.network.peer_queue_bytes >= 1 << 20, "network.peer_queue_bytes must be at least 1048576"),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or_else(|| self.broker.check(), |(_, rule)| Err((*rule).into()))
    }

    /// Outside the loopback range, whoever connects must be both unable to listen in and made to say who they are.
    fn check_exposure(&self, insecure: bool) -> Result<(), String> {
        let Some((setting, address)) = self.listeners().find(|(_, address)| !is_loopback(*address)) else {
            return Ok(());
        };
        let open_to_peers = self.peer_address.is_some_and(|address| !is_loopback(address))
            && self.tls.as_ref().is_none_or(|tls| tls.peer_ca_file.is_none());
        let gaps = [
            (self.tls.is_none(), "TLS (tls.certificate_file and tls.key_file)"),
            (self.admin_token_file.is_none(), "authentication (auth.admin_token_file)"),
            (open_to_peers, "authentication between nodes (tls.peer_ca_file)"),
        ];
        let missing = gaps.iter().filter(|gap| gap.0).map(|gap| gap.1).collect::<Vec<_>>().join(" and ");
        match (missing.is_empty(), insecure) {
            (true, _) => {}
            (false, true) => tracing::warn!("--insecure: listening on {address} without {missing}"),
            (false, false) => {
                return Err(format!(
                    "{setting} is {address}, outside the loopback range, so the node needs {missing}. Set them in \
                     the settings file, or pass --insecure if everyone who can reach the address is trusted"
                ));
            }
        }
        Ok(())
    }

    fn check_advertise(&self) -> Result<(), String> {
        let wildcard = self.listeners().find(|(_, address)| address.ip().is_unspecified());
        match (&self.advertise, wildcard) {
            (Some(host), _) if split_host_port(&join_host_port(host, 0)).is_none() => {
                Err(format!("node.advertise is {host:?}; it must be a host name or an IP address, without a port"))
            }
            (None, Some((setting, address))) => {
                let cause =
                    format!("{setting} is {address}, so node.advertise must give the host that others are told");
                if self.broker.cluster.is_some() {
                    return Err(cause);
                }
                tracing::warn!("{cause}; until it does, they are told a loopback address");
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// The `host:port` that others are told for a listener at `bound`.
    pub(crate) fn advertised(&self, bound: SocketAddr) -> String {
        // The public name is of no use for a listener that was kept on loopback while others were not.
        let kept_local = is_loopback(bound) && self.listeners().any(|(_, address)| !is_loopback(address));
        match &self.advertise {
            Some(host) if !kept_local => join_host_port(host, bound.port()),
            _ if bound.ip().is_unspecified() => {
                join_host_port(if bound.is_ipv4() { "127.0.0.1" } else { "::1" }, bound.port())
            }
            _ => bound.to_string(),
        }
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

fn join_host_port(host: &str, port: u16) -> String {
    if host.parse::<std::net::Ipv6Addr>().is_ok() { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn read_token(path: &std::path::Path) -> Result<String, NodeError> {
    let token = read_text("auth.admin_token_file", path)?.trim().to_owned();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        let cause = "it must hold one token of printable ASCII, such as the output of `openssl rand -hex 32`";
        return Err(NodeError::file("auth.admin_token_file", path, cause));
    }
    if token.len() < STRONG_TOKEN_BYTES {
        tracing::warn!("the admin token is short enough to be guessed; make one with `openssl rand -hex 32`");
    }
    Ok(token)
}

fn cluster_settings(table: ClusterTable) -> Result<ClusterSettings, String> {
    let topology = table
        .topology
        .ok_or(r#"cluster.topology is required: "sticky_local_pull", "partition_owned_pull" or "both""#)?;
    let mut seeds = BTreeMap::new();
    for (key, address) in table.seeds {
        let id = key.parse().ok().filter(|&id| id > 0).map(NodeId);
        let id = id.ok_or_else(|| format!("cluster.seeds has the key {key:?}; each must be a node id, from 1"))?;
        if split_host_port(&address).is_none_or(|(_, port)| port == 0) {
            return Err(format!("cluster.seeds gives node {id} the address {address:?}; it must be host:port"));
        }
        if seeds.values().any(|other| *other == address) || seeds.insert(id, address.clone()).is_some() {
            return Err(format!("cluster.seeds names node {id} or its address {address} twice"));
        }
    }
    if seeds.is_empty() {
        return Err(r#"cluster.seeds is required, as in { 1 = "127.0.0.1:7900", 2 = "127.0.0.2:7900" }"#.into());
    }
    Ok(ClusterSettings { name: table.name.unwrap_or("weirline".into()), seeds, topology })
}

fn choose_cpus(cores: Option<Cores>, node: NodeId, allowed: &[usize]) -> Result<Vec<usize>, String> {
    let count = match &cores {
        None => return Ok(allowed.to_vec()),
        Some(Cores::Count(count)) => *count,
        Some(Cores::Cpus(cpus)) => cpus.len(),
    };
    if !(1..=MAX_CORES).contains(&count) {
        return Err(format!("node.cores must give from 1 to {MAX_CORES} cores"));
    }
    let Some(Cores::Cpus(cpus)) = cores else {
        if count > allowed.len() {
            tracing::warn!("{count} cores share the {} CPUs that this process may use, which is slow", allowed.len());
        }
        // Starting from the node's id keeps several nodes on one machine off each other's CPUs.
        let first = node.0.saturating_sub(1) as usize * count;
        return Ok((first..first + count).map(|index| allowed[index % allowed.len()]).collect());
    };
    match cpus.iter().find(|cpu| !allowed.contains(cpu)) {
        Some(cpu) => Err(format!("node.cores names CPU {cpu}, but this process may only use {allowed:?}")),
        None if cpus.iter().collect::<BTreeSet<_>>().len() < count => Err("node.cores names a CPU twice".into()),
        None => Ok(cpus),
    }
}

fn set<T: Copy>(setting: &mut T, value: Option<T>) {
    *setting = value.unwrap_or(*setting);
}

fn apply_limits(table: &LimitsTable, broker: &mut Settings) {
    set(&mut broker.limits.event_bytes, table.event_bytes);
    set(&mut broker.limits.batch_bytes, table.batch_bytes);
    set(&mut broker.limits.attributes, table.attributes);
    set(&mut broker.limits.attribute_value_bytes, table.attribute_value_bytes);
    set(&mut broker.max_partitions, table.partitions);
    set(&mut broker.delivery.filter_bytes, table.filter_bytes);
    set(&mut broker.delivery.filter_depth, table.filter_depth);
    // Whoever lowers the batch limit alone means events to be no larger either.
    if table.event_bytes.is_none() {
        broker.limits.event_bytes = broker.limits.event_bytes.min(broker.limits.batch_bytes);
    }
}

fn apply_replication(table: &ReplicationTable, broker: &mut Settings) {
    set(&mut broker.raft.tick, table.tick_ms.map(|ms| Duration::from_millis(ms.into())));
    set(&mut broker.raft.heartbeat_ticks, table.heartbeat_ticks);
    set(&mut broker.raft.election_ticks, table.election_ticks);
    set(&mut broker.raft.tail_cache_bytes, table.tail_cache_bytes);
    set(&mut broker.raft.reserve_bytes, table.reserve_bytes);
}
