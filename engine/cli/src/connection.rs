//! The flags that every client command shares, and how they combine with their variables and a context.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::builder::FalseyValueParser;
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use weirline_client::{Client, ClientOptions, Identity, default_scheme, read_token_file};

use crate::contexts::{Contexts, Profile};

pub const DEFAULT_SERVER: &str = "http://127.0.0.1:7680";

/// Global, so that they may stand before or after an action, as in `topic --json list`.
#[derive(Clone, Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionFlags {
    /// The HTTP addresses of any nodes, separated by commas; one that answers is used [default: http://127.0.0.1:7680]
    #[arg(long, global = true, env = "WEIRLINE_SERVER", value_name = "URL")]
    #[arg(value_delimiter = ',', value_parser = parse_server)]
    server: Vec<String>,

    /// Take the servers and credentials from this context, in place of the one in use
    #[arg(long, global = true, env = "WEIRLINE_CONTEXT", value_name = "NAME")]
    pub context: Option<String>,

    /// The bearer token, if the server asks for credentials
    #[arg(long, global = true, env = "WEIRLINE_TOKEN", hide_env_values = true)]
    token: Option<String>,

    /// A file with the token, in place of --token. Each connection reads it anew
    #[arg(long, global = true, env = "WEIRLINE_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// With the admin token, which is audited, or a JWT of several tenants: the tenant to act in
    #[arg(long = "tenant", global = true, env = "WEIRLINE_TENANT", value_name = "NAME")]
    in_tenant: Option<String>,

    /// PEM certificates to trust for the server's TLS
    #[arg(long, global = true, env = "WEIRLINE_CA", value_name = "FILE")]
    ca: Option<PathBuf>,

    /// A PEM certificate to show to the server, in place of a token
    #[arg(long, global = true, env = "WEIRLINE_CLIENT_CERT", value_name = "FILE", requires = "client_key")]
    client_cert: Option<PathBuf>,

    /// The PEM key of that certificate
    #[arg(long, global = true, env = "WEIRLINE_CLIENT_KEY", value_name = "FILE", requires = "client_cert")]
    client_key: Option<PathBuf>,

    /// The largest UDP payload over QUIC, if the path carries it [default: 8952]
    #[arg(long, global = true, env = "WEIRLINE_MTU", value_name = "BYTES")]
    mtu: Option<u16>,

    /// Print JSON for programs to read
    #[arg(long, global = true, env = "WEIRLINE_JSON", value_parser = FalseyValueParser::new())]
    pub json: bool,
}

impl ConnectionFlags {
    /// What the flags and their variables give, without any context.
    pub fn profile(&self) -> Profile {
        self.profile_of(|_| true)
    }

    fn profile_of(&self, counts: impl Fn(&str) -> bool) -> Profile {
        let text = |text: &Option<String>| Some(text.as_deref()?.trim().to_owned()).filter(|text| !text.is_empty());
        Profile {
            servers: if counts("server") { self.server.clone() } else { Vec::new() },
            token: text(&self.token).filter(|_| counts("token")),
            token_file: self.token_file.clone().filter(|_| counts("token_file")),
            tenant: text(&self.in_tenant).filter(|_| counts("in_tenant")),
            ca: self.ca.clone().filter(|_| counts("ca")),
            client_cert: self.client_cert.clone().filter(|_| counts("client_cert")),
            client_key: self.client_key.clone().filter(|_| counts("client_key")),
            mtu: self.mtu.filter(|_| counts("mtu")),
        }
    }

    /// A context's credentials reach other servers than its own only if one command line names both.
    fn with_context(&self, matches: &ArgMatches) -> anyhow::Result<Profile> {
        let is_typed = |id: &str| matches.value_source(id) == Some(ValueSource::CommandLine);
        let (named, given) = (self.context.as_deref().filter(|name| !name.is_empty()), self.profile());
        if let Some(name) = named.filter(|_| is_typed("context")) {
            // The variables are for some other cluster.
            return Ok(self.profile_of(is_typed).over(Contexts::load()?.named(name)?));
        }
        let contexts = match Contexts::load() {
            Err(_) if named.is_none() && !given.servers.is_empty() => return Ok(given),
            loaded => loaded?,
        };
        let Some(name) = named.or(contexts.current.as_deref()) else { return Ok(given) };
        let context = contexts.named(name)?;
        let is_meant = given.servers.iter().all(|server| context.servers.contains(server));
        Ok(if is_meant { given.over(context) } else { given })
    }
}

/// Where a command's server is, and who is asking.
#[derive(Clone)]
pub struct Connection {
    /// At least one.
    pub servers: Vec<String>,
    pub token: Option<String>,
    pub token_file: Option<PathBuf>,
    pub in_tenant: Option<String>,
    pub ca: Option<PathBuf>,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
    pub mtu: u16,
    pub json: bool,
}

impl Args for Connection {
    fn augment_args(command: Command) -> Command {
        ConnectionFlags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        ConnectionFlags::augment_args_for_update(command)
    }
}

impl FromArgMatches for Connection {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Connection, clap::Error> {
        let flags = ConnectionFlags::from_arg_matches(matches)?;
        let Profile { mut servers, token, token_file, tenant, ca, client_cert, client_key, mtu } = flags
            .with_context(matches)
            .map_err(|error| clap::Error::raw(ErrorKind::InvalidValue, format!("{error:#}")))?;
        servers.extend(servers.is_empty().then(|| DEFAULT_SERVER.to_owned()));
        let (mtu, json) = (mtu.unwrap_or(ClientOptions::default().mtu), flags.json);
        Ok(Connection { servers, token, token_file, in_tenant: tenant, ca, client_cert, client_key, mtu, json })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Connection::from_arg_matches(matches).map(|connection| *self = connection)
    }
}

impl Connection {
    /// The same caller, at this one node.
    pub fn at(&self, server: String) -> Connection {
        Connection { servers: vec![server], ..self.clone() }
    }

    /// Without the line end that a token read from a file brings. An empty one counts as none.
    pub fn token(&self) -> Option<&str> {
        self.token.as_deref().map(str::trim).filter(|token| !token.is_empty())
    }

    /// That token, or the one that the token file holds now.
    pub fn current_token(&self) -> anyhow::Result<Option<String>> {
        ensure!(self.token().is_none() || self.token_file.is_none(), "give a token or a token file, not both");
        let read = self.token_file.as_deref().map(read_token_file).transpose()?;
        Ok(read.or_else(|| self.token().map(str::to_owned)))
    }

    fn tenant(&self) -> Option<&str> {
        self.in_tenant.as_deref().map(str::trim).filter(|tenant| !tenant.is_empty())
    }

    /// The headers that say who is asking.
    pub fn headers(&self) -> anyhow::Result<impl Iterator<Item = (&'static str, String)>> {
        let token = self.current_token()?.map(|token| ("authorization", format!("Bearer {token}")));
        Ok(token.into_iter().chain(self.tenant().map(|tenant| ("weirline-tenant", tenant.to_owned()))))
    }

    pub fn identity(&self) -> anyhow::Result<Option<Identity>> {
        let files = self.client_cert.as_deref().zip(self.client_key.as_deref());
        Ok(files.map(|(certificate, key)| Identity::from_files(certificate, key)).transpose()?)
    }

    pub async fn connect(&self) -> anyhow::Result<Client> {
        let token = self.token().map(str::to_owned);
        Ok(Client::connect(ClientOptions {
            token,
            token_file: self.token_file.clone(),
            tenant: self.tenant().map(str::to_owned),
            identity: self.identity()?,
            ca_file: self.ca.clone(),
            mtu: self.mtu,
            servers: self.servers.clone(),
            ..ClientOptions::default()
        })
        .await?)
    }
}

/// Runs `work` on this thread and the SDK's tasks on another, so that `work` may block without losing a connection.
pub fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.context("cannot start a thread")?;
    let outcome = runtime.block_on(work);
    // Dropping it would wait for a write to a reader that has stalled.
    runtime.shutdown_background();
    outcome
}

/// Gives a URL with a scheme and no final slash. A bare `host:port` means HTTP only on loopback.
fn parse_server(text: &str) -> Result<String, String> {
    let (scheme, rest) = text.trim().split_once("://").unwrap_or((default_scheme(text), text.trim()));
    let scheme = scheme.to_ascii_lowercase();
    let url = format!("{scheme}://{}", rest.trim_end_matches('/'));
    let has_host = url.parse::<ureq::http::Uri>().is_ok_and(|uri| uri.host().is_some_and(|host| !host.is_empty()));
    if !has_host || !matches!(scheme.as_str(), "http" | "https") {
        return Err("give a node's HTTP address, such as http://127.0.0.1:7680".to_owned());
    }
    Ok(url)
}
