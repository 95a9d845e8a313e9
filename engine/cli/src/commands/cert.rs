//! `weirline cert`: make an authority, and certificates for nodes and clients.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::ensure;
use rustls::pki_types::ServerName;
use serde_json::json;
use weirline_node::{CertificateOrder, issue_certificates};

use crate::{output, values};

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the files are kept. An authority that is there is used, and one that is not is made
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// A node, with each name and address that it is reached by; writes nodes/NAME.pem and .key
    #[arg(long, value_name = "NAME=HOST,...", value_parser = parse_node)]
    node: Vec<(String, Vec<String>)>,
    /// A client; writes clients/NAME.pem and .key. `token create --certificate NAME` gives it grants
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    client: Vec<String>,
    /// How long a new certificate is valid
    #[arg(long, value_name = "N", default_value_t = 365, value_parser = clap::value_parser!(u64).range(1..=3650))]
    days: u64,
    /// Renew the named certificates now, and not only when they are near their end
    #[arg(long)]
    renew: bool,
    /// Print JSON for programs to read
    #[arg(long)]
    json: bool,
}

/// A bare host is its own name.
fn parse_node(text: &str) -> Result<(String, Vec<String>), String> {
    let (name, hosts) = text.split_once('=').unwrap_or((text, text));
    let host = |host: &str| {
        let host = host.trim().trim_start_matches('[').trim_end_matches(']');
        let wrong = |_| format!("{host:?} is not a host name or an IP address; give it without a port");
        ServerName::try_from(host).map(|_| host.to_ascii_lowercase()).map_err(wrong)
    };
    Ok((values::name(name)?, hosts.split(',').map(host).collect::<Result<_, _>>()?))
}

pub fn run(Arguments { dir, node, client, days, renew, json }: Arguments) -> anyhow::Result<()> {
    let mut names = BTreeSet::new();
    for (name, _) in &node {
        ensure!(names.insert(name), "--node names {name} twice; give its hosts together, separated by commas");
    }
    let written = issue_certificates(&CertificateOrder { directory: dir, nodes: node, clients: client, days, renew })?;
    let written: Vec<String> = written.iter().map(|path| path.display().to_string()).collect();
    output::print(&match written.as_slice() {
        _ if json => json!({"changed": !written.is_empty(), "written": written}).to_string(),
        [] => "Nothing needed to change".to_owned(),
        _ => written.iter().map(|path| format!("Wrote {}", output::printable(path))).collect::<Vec<_>>().join("\n"),
    })
}
