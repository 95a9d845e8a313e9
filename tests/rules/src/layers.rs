//! Which package may depend on which. Only what a package is built from counts, not what its tests use.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

/// A package may depend only on packages in rows above its own.
const ROWS: &[&[&str]] = &[
    &["runtime"],
    &["record"],
    &["store"],
    &["replica"],
    &["archive"],
    &["cursors"],
    &["control"],
    &["core"],
    &["cursor-groups"],
    &["partition"],
    &["cluster"],
    &["access"],
    &["filter", "schema"],
    &["delivery"],
    &["migration"],
    &["broker"],
    SERVICES,
    &["overview", "links"],
    &["services"],
    &["wire"],
    &["transport"],
    &["client"],
    &["python"],
    &["io"],
    ADAPTERS,
    &["node"],
    &["cli"],
    &["rules", "sim", "contract"],
    &["e2e"],
    &["bench"],
];

const SERVICES: &[&str] = &["webhooks", "relay", "requests", "agents", "trace", "backup", "groups", "schedules"];
const ADAPTERS: &[&str] = &["quic", "http", "a2a", "kafka"];

/// Runtimes and sockets, which the logic must not reach, even through another crate.
const RUNTIMES: &[&str] =
    &["glommio-ng", "glommio", "io-uring", "memmap2", "tokio", "async-std", "smol", "mio", "quinn", "hyper", "socket2"];
/// What only `engine/io` may name.
const KERNEL: &[&str] = &["glommio-ng", "glommio", "io-uring", "memmap2"];

/// Whether the simulator or a client can run all of it, with no runtime of its own.
fn is_logic(package: &str) -> bool {
    package != "relay" && row(package) < row("wire") || ["wire", "a2a"].contains(&package)
}

/// Whether `package` may name `other`, which is in a row above it.
fn may_name(package: &str, other: &str) -> bool {
    let is_service = |name| ["services", "overview", "links"].contains(&name) || SERVICES.contains(&name);
    match package {
        "record" | "schema" => false,
        "wire" | "filter" | "relay" => other == "record",
        "transport" => other == "wire",
        "client" => ["record", "wire", "transport"].contains(&other),
        "python" => other == "client",
        // Of the engine's parts, only the broker. The others have types and functions, and no part of a running node.
        _ if is_service(package) => {
            is_service(other) || ["broker", "runtime", "record", "archive", "control", "filter"].contains(&other)
        }
        "a2a" => is_service(other) || ["broker", "record"].contains(&other),
        _ if ADAPTERS.contains(&package) => {
            is_service(other) || ["broker", "record", "wire", "transport", "io"].contains(&other)
        }
        _ => true,
    }
}

fn ours(name: &str) -> Option<&str> {
    name.strip_prefix("weirline-")
}

fn row(package: &str) -> Option<usize> {
    ROWS.iter().position(|row| row.contains(&package))
}

/// A package's name and version.
type Package = (String, String);

/// The packages of the workspace, and what each package that they are built from names itself.
fn graph(workspace: &Path) -> (Vec<Package>, BTreeMap<Package, BTreeSet<Package>>) {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--offline", "--workspace", "--edges=normal,build", "--prefix=depth", "--format= {p}"])
        .current_dir(workspace)
        .output()
        .expect("cargo runs");
    assert!(output.status.success(), "cargo tree failed: {}", String::from_utf8_lossy(&output.stderr));
    let (mut roots, mut named, mut path) = (Vec::new(), BTreeMap::<_, BTreeSet<_>>::new(), Vec::<Package>::new());
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let [depth, name, version, ..] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let package = (name.to_owned(), version.to_owned());
        path.truncate(depth.parse().expect("a line starts with its depth"));
        match path.last() {
            Some(parent) => named.entry(parent.clone()).or_default().extend([package.clone()]),
            None => roots.push(package.clone()),
        }
        path.push(package);
    }
    (roots, named)
}

/// All that `root` is built from, and whether it names each itself.
fn reach<'a>(root: &'a Package, named: &'a BTreeMap<Package, BTreeSet<Package>>) -> BTreeMap<&'a Package, bool> {
    let (mut reached, mut next) = (BTreeMap::new(), vec![root]);
    while let Some(package) = next.pop() {
        for dependency in named.get(package).into_iter().flatten() {
            if !reached.contains_key(dependency) {
                reached.insert(dependency, package == root);
                next.push(dependency);
            }
        }
    }
    reached
}

/// Every dependency in `workspace` that the layout forbids.
pub fn dependency_violations(workspace: &Path) -> BTreeSet<String> {
    let mut violations = BTreeSet::new();
    let (roots, named) = graph(workspace);
    for root @ (name, _) in &roots {
        let Some((package, own_row)) = ours(name).and_then(|package| Some((package, row(package)?))) else {
            violations.insert(format!("{name} has no row in the layout"));
            continue;
        };
        for ((dependency, _), direct) in reach(root, &named) {
            let forbidden = match ours(dependency) {
                Some(other) => {
                    let above = row(other).is_some_and(|other_row| other_row < own_row);
                    direct && !(above && may_name(package, other))
                }
                None if is_logic(package) => RUNTIMES.contains(&dependency.as_str()),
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
