//! Finds the `weirline` binary, and builds it if it is missing or older than its sources.
//!
//! Cargo builds a binary only for the tests of its own package, and these are in another.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::SystemTime;

const SOURCES: [&str; 6] = ["Cargo.toml", "Cargo.lock", "engine", "log", "meta", "net"];

/// The binary under test: `$WEIRLINE_BINARY`, else the workspace's own, in the profile of the running test.
pub fn binary() -> &'static Path {
    static BINARY: OnceLock<PathBuf> = OnceLock::new();
    BINARY.get_or_init(|| std::env::var_os("WEIRLINE_BINARY").map_or_else(find_or_build, PathBuf::from))
}

fn find_or_build() -> PathBuf {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let running = std::env::current_exe().expect("the running program has a path");
    let profile_directory = running.ancestors().skip(1).find(|directory| directory.join(".cargo-lock").exists());
    let profile_directory = profile_directory.expect("outside a target directory, set WEIRLINE_BINARY");
    let binary = profile_directory.join("weirline");
    if newest_change(&binary) > SOURCES.iter().filter_map(|source| newest_change(&workspace.join(source))).max() {
        return binary;
    }
    let profile = profile_directory.file_name().filter(|&name| name != "debug").unwrap_or("dev".as_ref());
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(workspace).args(["build", "--package", "weirline-cli", "--profile"]).arg(profile);
    cargo.arg("--target-dir").arg(profile_directory.parent().expect("a profile lies in a target directory"));
    // Cargo describes this package to its tests. Build scripts that watch those names would otherwise run again.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    let output = cargo.output().expect("cargo should start");
    assert!(output.status.success(), "cannot build weirline:\n{}", String::from_utf8_lossy(&output.stderr));
    binary
}

fn newest_change(path: &Path) -> Option<SystemTime> {
    match fs::read_dir(path) {
        Ok(_) if path.ends_with("tests") || path.ends_with("examples") => None,
        Ok(entries) => entries.filter_map(|entry| newest_change(&entry.ok()?.path())).max(),
        Err(_) => fs::metadata(path).ok()?.modified().ok(),
    }
}
