//! Which package may depend on which. Only what a package is built from counts, not what its tests use.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

/// A package may depend only on packages in rows above its own.
const ROWS: &[&[&str]] = &[
    &["runtime"],
    &["record"],
    &["store"],
    &["replica"],
    &["cursors"],
    &["control"],
    &["core"],
    &["cursor-groups"],
    &["partition"],
    &["cluster"],
    &["access"],
    &["wire"],
    &["client"],
    &["filter"],
    &["delivery"],
    &["migration"],
    &["broker"],
    &["webhooks", "relay", "requests", "agents", "trace", "backup"],
    &["services"],
    &["io"],
    &["quic", "http", "a2a"],
    &["node"],
    &["cli"],
    &["rules", "sim", "contract"],
    &["e2e"],
    &["bench"],
];

/// Runtimes and sockets, which the logic must not reach, even through another crate.
const RUNTIMES: &[&str] =
    &["glommio-ng", "glommio", "io-uring", "memmap2", "tokio", "async-std", "smol", "mio", "quinn", "hyper", "socket2"];
const LOGIC: &[&str] = &[
    "runtime",
    "record",
    "store",
    "replica",
    "cursors",
    "control",
    "core",
    "cursor-groups",
    "delivery",
    "migration",
    "partition",
    "cluster",
    "access",
    "wire",
    "filter",
    "broker",
    "webhooks",
    "requests",
    "agents",
    "trace",
    "backup",
    "services",
    "a2a",
];
/// What only `engine/io` may name.
const KERNEL: &[&str] = &["glommio-ng", "glommio", "io-uring", "memmap2"];

/// The only packages of ours that one may name, where that is fewer than the rows above it.
fn may_name(package: &str) -> Option<&'static [&'static str]> {
    match package {
        "record" => Some(&[]),
        "wire" | "filter" => Some(&["record"]),
        "client" => Some(&["record", "wire"]),
        "broker" => Some(&[
            "runtime",
            "record",
            "store",
            "replica",
            "cursors",
            "control",
            "core",
            "cursor-groups",
            "delivery",
            "migration",
            "partition",
            "cluster",
            "access",
            "filter",
        ]),
        "webhooks" => Some(&["record", "broker"]),
        "requests" | "agents" | "trace" | "backup" => Some(&["runtime", "record", "control", "filter", "broker"]),
        "relay" => Some(&["record"]),
        "quic" => Some(&["record", "wire", "broker", "io"]),
        "http" => Some(&["record", "broker", "webhooks", "agents", "backup", "services", "io"]),
        "a2a" => Some(&["record", "broker", "agents"]),
        _ => None,
    }
}

fn ours(name: &str) -> Option<&str> {
    name.strip_prefix("weirline-")
}

fn row(package: &str) -> Option<usize> {
    ROWS.iter().position(|row| row.contains(&package))
}

/// Each package of the workspace, with the depth and name of all that it is built from.
fn trees(workspace: &Path) -> Vec<(String, Vec<(u32, String)>)> {
    let output = Command::new(env!("CARGO"))
        .args([
            "tree",
            "--offline",
            "--workspace",
            "--no-dedupe",
            "--edges=normal,build",
            "--prefix=depth",
            "--format= {p}",
        ])
        .current_dir(workspace)
        .output()
        .expect("cargo runs");
    assert!(output.status.success(), "cargo tree failed: {}", String::from_utf8_lossy(&output.stderr));
    let mut trees: Vec<(String, Vec<(u32, String)>)> = Vec::new();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let mut words = line.split(' ');
        match (words.next().and_then(|depth| depth.parse().ok()), words.next()) {
            (Some(0), Some(name)) => trees.push((name.to_owned(), Vec::new())),
            (Some(depth), Some(name)) => trees.last_mut().expect("a root comes first").1.push((depth, name.to_owned())),
            _ => {}
        }
    }
    trees
}

/// Every dependency in `workspace` that the layout forbids.
pub fn dependency_violations(workspace: &Path) -> BTreeSet<String> {
    let mut violations = BTreeSet::new();
    for (name, tree) in trees(workspace) {
        let Some((package, own_row)) = ours(&name).and_then(|package| Some((package, row(package)?))) else {
            violations.insert(format!("{name} has no row in the layout"));
            continue;
        };
        for (depth, dependency) in &tree {
            let direct = *depth == 1;
            let forbidden = match ours(dependency) {
                Some(other) => {
                    let above = row(other).is_some_and(|other_row| other_row < own_row);
                    direct && !(above && may_name(package).is_none_or(|allowed| allowed.contains(&other)))
                }
                None if LOGIC.contains(&package) => RUNTIMES.contains(&dependency.as_str()),
                // The benchmarks measure the kernel's own ceiling.
                None if package == "io" || package == "bench" => false,
                None => KERNEL.contains(&dependency.as_str()) && (direct || package == "client"),
            };
            if forbidden {
                violations.insert(format!("{name} must not depend on {dependency}"));
            }
        }
    }
    violations
}
