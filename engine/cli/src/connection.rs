//! The flags that every client command shares.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use weirline_client::{Client, ClientOptions, Identity, default_scheme, read_token_file};

pub const DEFAULT_SERVER: &str = "http://127.0.0.1:7680";

/// Global, so that they may stand before or after an action, as in `topic --json list`.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The HTTP address of any node
    #[arg(long, global = true, env = "WEIRLINE_SERVER", value_name = "URL", default_value = DEFAULT_SERVER)]
    #[arg(value_parser = parse_server)]
    pub server: String,

    /// The bearer token, if the server asks for credentials
    #[arg(long, global = true, env = "WEIRLINE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,

    /// A file with the token, in place of --token. Each connection reads it anew
    #[arg(long, global = true, env = "WEIRLINE_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// With the admin token, which is audited, or a JWT of several tenants: the tenant to act in
    #[arg(long = "tenant", global = true, env = "WEIRLINE_TENANT", value_name = "NAME")]
    pub in_tenant: Option<String>,

    /// PEM certificates to trust for the server's TLS
    #[arg(long, global = true, value_name = "FILE")]
    pub ca: Option<PathBuf>,

    /// A PEM certificate to show to the server, in place of a token
    #[arg(long, global = true, value_name = "FILE", requires = "client_key")]
    pub client_cert: Option<PathBuf>,

    /// The PEM key of that certificate
    #[arg(long, global = true, value_name = "FILE", requires = "client_cert")]
    pub client_key: Option<PathBuf>,

    /// The largest UDP payload over QUIC, if the path carries it
    #[arg(long, global = true, value_name = "BYTES", default_value_t = ClientOptions::default().mtu)]
    pub mtu: u16,

    /// Print JSON for programs to read
    #[arg(long, global = true)]
    pub json: bool,
}

impl Connection {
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
            ..ClientOptions::new(&self.server)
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
