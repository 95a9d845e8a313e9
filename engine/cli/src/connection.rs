//! The flags that every client command shares.

use std::path::PathBuf;

/// Global, so that they may stand before or after a subcommand's name.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The HTTP address of any node
    #[arg(long, global = true, env = "WEIRLINE_SERVER", value_name = "URL", default_value = "http://127.0.0.1:7680")]
    #[arg(value_parser = parse_server)]
    pub server: String,

    /// The bearer token, if the server asks for credentials
    #[arg(long, global = true, env = "WEIRLINE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,

    /// PEM certificates to trust for the server's TLS
    #[arg(long, global = true, value_name = "FILE")]
    pub ca: Option<PathBuf>,

    /// Print JSON for programs to read
    #[arg(long, global = true)]
    pub json: bool,
}

/// Gives a URL with a scheme and no final slash. A bare `host:port` means HTTP, as it does to curl.
fn parse_server(text: &str) -> Result<String, String> {
    let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
    let scheme = scheme.to_ascii_lowercase();
    let url = format!("{scheme}://{}", rest.trim_end_matches('/'));
    let has_host = url.parse::<ureq::http::Uri>().is_ok_and(|uri| uri.host().is_some_and(|host| !host.is_empty()));
    if !has_host || !matches!(scheme.as_str(), "http" | "https") {
        return Err("give a node's HTTP address, such as http://127.0.0.1:7680".to_owned());
    }
    Ok(url)
}
