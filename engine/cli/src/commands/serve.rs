//! `weirline serve`: run a node, or a few on this machine.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use weirline_node::{Flags, Listen, LogFormat};

#[derive(Args)]
pub struct Arguments {
    /// A TOML settings file; the flags below override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the data is kept [default: ./weirline-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The HTTP address; port 0 picks a free one [default: 127.0.0.1:7680]
    #[arg(long, value_name = "ADDR")]
    http: Option<Listen>,
    /// The QUIC address of core 0; core k uses port + k [default: 127.0.0.1:7700]
    #[arg(long, value_name = "ADDR")]
    quic: Option<Listen>,
    /// Serve Kafka clients at this address, such as 127.0.0.1:9092; core k uses port + k [default: off]
    #[arg(long, value_name = "ADDR")]
    kafka: Option<Listen>,
    /// In a cluster, the address of core 0 for other nodes [default: 127.0.0.1:7900]
    #[arg(long, value_name = "ADDR")]
    peer: Option<Listen>,
    /// The host that clients and other nodes are told; needed when listening on 0.0.0.0
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,
    /// How many cores to run [default: every CPU that the process may use, up to its cgroup's CPU quota]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    cores: Option<u16>,
    /// Listen outside the loopback range even without TLS and authentication
    #[arg(long)]
    insecure: bool,
    /// Start N nodes on 127.0.0.1, 127.0.0.2 and so on, with one core each and data in ./weirline-cluster
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=9), conflicts_with_all = ["advertise", "insecure"])]
    local_cluster: Option<u8>,
    /// The form of the log on stderr; WEIRLINE_LOG sets its level
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { config, data_dir, http, quic, kafka, peer, advertise, cores, insecure, local_cluster, log_format } =
        arguments;
    let log_format = match log_format {
        Format::Text => LogFormat::Text,
        Format::Json => LogFormat::Json,
    };
    let flags = Flags { config, data_dir, http, quic, kafka, peer, advertise, cores, insecure, log_format };
    match local_cluster {
        Some(size) => Ok(weirline_node::serve_local_cluster(&flags, size)?),
        None => Ok(weirline_node::serve(&flags)?),
    }
}
