//! `weirline plan`: the cores, disks, network and nodes that a workload needs, from measured costs. It needs no server.

mod commits;
mod costs;
mod model;

use std::path::PathBuf;

use clap::value_parser;
use serde_json::Value;

use self::costs::Costs;
use self::model::{Archive, Hardware, Plan, Workload};
use crate::{output, values};

#[derive(clap::Args)]
pub struct Arguments {
    /// Events published each second
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u64).range(1..=10_000_000_000))]
    rate: u64,

    /// The data of one event
    #[arg(long, value_name = "BYTES", default_value_t = 1024, value_parser = value_parser!(u32).range(..=1 << 25))]
    size: u32,

    /// How many times smaller the producers' compression makes the data
    #[arg(long, value_name = "N", default_value_t = 1.0, value_parser = compression_ratio)]
    compression_ratio: f64,

    /// The partitions that the events are spread over [default: enough for every core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    partitions: Option<u32>,

    /// How many subscribers get each event
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(..=1_000_000))]
    fan_out: u32,

    /// The copies of each partition
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=9))]
    replicas: u32,

    /// How long events are kept
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = values::duration_ms)]
    retention: u64,

    /// How long events stay on the nodes before they move to the archive, or `none` for no archive
    /// [default: 7d if the disks would otherwise call for more nodes, else none]
    #[arg(long, value_name = "DURATION", value_parser = values::duration_ms_or_none)]
    local_retention: Option<Value>,

    /// How many times smaller than their data the archive keeps the events [default: that of --compression-ratio]
    #[arg(long, value_name = "N", value_parser = compression_ratio)]
    archive_compression_ratio: Option<f64>,

    /// What `weirline bench --json` printed, or the costs.json of the comparison; may be repeated
    /// [default: the figures of the performance page]
    #[arg(long, value_name = "FILE")]
    measured: Vec<PathBuf>,

    /// The cores of the node that `weirline bench` ran against
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    measured_cores: u16,

    /// The cores that each node gives to Weirline
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    node_cores: u16,

    /// The disks of each node
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..))]
    node_disks: u16,

    /// Each node's link, in Gbit/s each way
    #[arg(long, value_name = "N", default_value_t = 25, value_parser = value_parser!(u16).range(1..))]
    node_gbit: u16,

    /// What one disk holds
    #[arg(long, value_name = "SIZE", default_value = "7680GB", value_parser = disk_size)]
    disk_size: u64,

    /// What one disk takes in synced writes [default: as measured]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    disk_mb_per_s: Option<u32>,

    /// How much of each resource the workload may use; the rest is for peaks, catching up and a failed node
    #[arg(long, value_name = "PERCENT", default_value_t = 60, value_parser = value_parser!(u8).range(1..=100))]
    utilisation: u8,

    /// Print JSON for programs to read
    #[arg(long)]
    json: bool,
}

fn disk_size(text: &str) -> Result<u64, &'static str> {
    let bytes = values::bytes_or_none(text).ok().and_then(|bytes| bytes.as_u64());
    bytes.filter(|bytes| *bytes >= 1_000_000).ok_or("give a size of at least 1MB, such as 960GB or 8TB")
}

fn compression_ratio(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|ratio| (1.0..=1000.0).contains(ratio)).ok_or("give a number from 1, for none, to 1000")
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { rate, size, compression_ratio, partitions, fan_out, replicas, retention, .. } = arguments;
    let mut measured = Costs::default();
    for path in &arguments.measured {
        measured.read(path, arguments.measured_cores)?;
    }
    measured.disk_mb_per_s = arguments.disk_mb_per_s.map(f64::from).or(measured.disk_mb_per_s);
    let (costs, assumed) = measured.completed();
    let hardware = Hardware {
        cores: arguments.node_cores.into(),
        disks: arguments.node_disks.into(),
        disk_bytes: arguments.disk_size as f64,
        gbit_per_s: arguments.node_gbit.into(),
        utilisation: f64::from(arguments.utilisation) / 100.0,
    };
    let workload = Workload {
        rate,
        size,
        compression_ratio,
        partitions,
        fan_out,
        replicas,
        retention_ms: retention,
        local_retention_ms: arguments.local_retention.as_ref().and_then(Value::as_u64),
        archive_compression_ratio: arguments.archive_compression_ratio.unwrap_or(compression_ratio),
    };
    let plan = match arguments.local_retention {
        Some(_) => Plan::new(&workload, &hardware, &costs, assumed),
        None => Plan::smallest(workload, &hardware, &costs, assumed),
    };
    output::print(&if arguments.json { serde_json::to_string(&plan)? } else { describe(&plan, &arguments) })
}

fn describe(plan: &Plan, arguments: &Arguments) -> String {
    let row = |need: &model::Need| {
        let (needed, used) = (format!("{:.2} {}", need.needed, need.unit), format!("{:.0}%", need.used * 100.0));
        [need.resource.to_owned(), needed, need.nodes.to_string(), used]
    };
    let table = output::table(["resource", "needed", "nodes for it", "used"], plan.needs.iter().map(row));
    let [nodes, cores, disks] = [(plan.nodes, "node"), (plan.cores, "core"), (plan.disks, "disk")]
        .map(|(count, noun)| output::counted(count, noun));
    let mut text = format!(
        "{table}\n\n{nodes}. At {}% use, the workload takes {cores}, {disks} and {:.1} Gbit/s in all.\n\
         The first limit is {}, at {:.0} events a second.",
        arguments.utilisation, plan.gbit_per_s, plan.limit, plan.peak_rate
    );
    if let Some(Archive { local_retention_ms, tb, mb_per_s, nodes_without }) = plan.archive {
        let ratio = arguments.archive_compression_ratio;
        text += &format!(
            "\nEvents stay on the nodes for {}, and then move to an archive, which takes {tb:.2} TB and gets {mb_per_s:.1} MB/s.\n\
             Without one (--local-retention none) it takes {}.",
            values::show_duration(&local_retention_ms.into()),
            output::counted(nodes_without, "node"),
        );
        if ratio.is_none() && arguments.compression_ratio == 1.0 {
            text += "\nThat is for data that does not compress. JSON often takes a fifth or less: give --compression-ratio for what\n\
                     the producers achieve, and --archive-compression-ratio for the archive.";
        }
    }
    if let Some(busy) = plan.busy_cores {
        text +=
            &format!("\nWith its commits and wake-ups, which shrink as the load grows, {busy:.2} cores will be busy.");
    }
    if !plan.assumed.is_empty() {
        text += &format!("\nNot measured, and taken from the reference machine: {}.", plan.assumed.join(", "));
    }
    if !plan.left_out.is_empty() {
        text += &format!("\nNot measured, and assumed to cost nothing: {}.", plan.left_out.join(", "));
    }
    text
}
