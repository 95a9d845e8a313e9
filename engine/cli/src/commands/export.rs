//! `weirline export`: prints the cluster's topics, subscriptions, agents and tenants as a file for `apply`.

use super::manifest::file;
use super::manifest::live::Cluster;
use crate::connection::Connection;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Arguments { connection }: Arguments) -> anyhow::Result<()> {
    let cluster = Cluster::open(&connection)?;
    let manifest = cluster.manifest(cluster.spans_tenants)?;
    output::print(&file::write(&manifest, &cluster, connection.json)?)
}
