//! One partition on three nodes. The leader has the server's CPU. Its followers have CPUs of their own if the machine has
//! any to spare, and otherwise share the client's.

use anyhow::ensure;

use super::node::Node;
use super::results::Figures;
use super::rig::Rig;
use super::weirline::{figures_of, run_measured};

/// The usual figures count the leader's CPU. Those that start with `cluster_` count all three nodes'.
pub(super) fn measure(rig: &Rig, flags: &str) -> anyhow::Result<Figures> {
    let mut nodes = Node::start_three(rig)?;
    nodes[0].warm_up(flags)?;
    let leader = nodes[0].total("leader")?;
    nodes.swap(0, leader as usize - 1);
    for (node, cpu) in nodes.iter().zip([rig.server_cpu].into_iter().chain(rig.follower_cpus)) {
        node.process.move_to(cpu)?;
    }
    let run = run_measured(&nodes, flags, "publishing")?;
    ensure!(nodes[0].total("leader")? == leader, "the leader changed");
    let mut figures = figures_of(&run)?;
    let share = run.cpu.iter().sum::<std::time::Duration>().div_duration_f64(run.cpu[0]);
    let of_cluster =
        [("cpu_ms_per_mb", "cluster_cpu_ms_per_mb"), ("cpu_us", "cluster_cpu_us"), ("cores", "cluster_cores")];
    for (own, all) in of_cluster {
        figures.extend(figures.iter().find(|(name, _)| *name == own).map(|&(_, figure)| (all, figure * share)));
    }
    Ok(figures)
}
