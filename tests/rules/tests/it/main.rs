mod modules;

use std::fs;
use std::path::{Path, PathBuf};

use weirline_rules::{
    broken_links, dependency_violations, overlong_sources, packages, repository, trespasses_of_adapter,
    trespasses_of_service, unknown_tests,
};

fn plant(root: &Path, folder: &str, name: &str, dependencies: &[&str]) {
    let mut manifest =
        format!("[package]\nname = \"{name}\"\nversion = \"0.1.0\"\nedition = \"2024\"\n[dependencies]\n");
    for dependency in dependencies {
        let folder = if dependency.starts_with("weirline") { "ours" } else { "outside" };
        manifest += &format!("{dependency} = {{ path = \"../../{folder}/{dependency}\" }}\n");
    }
    let package = root.join(folder).join(name);
    fs::create_dir_all(package.join("src")).unwrap();
    fs::write(package.join("Cargo.toml"), manifest).unwrap();
    fs::write(package.join("src/lib.rs"), "").unwrap();
}

#[test]
fn dependencies_follow_the_layout() {
    assert_eq!(Vec::from_iter(dependency_violations(&repository())), [""; 0]);
}

#[test]
fn planted_dependency_violations_are_found() {
    let workspace = tempfile::tempdir().unwrap();
    let root = workspace.path();
    fs::write(
        root.join("Cargo.toml"),
        "[workspace]\nresolver = \"3\"\nmembers = [\"ours/*\"]\nexclude = [\"outside\"]\n",
    )
    .unwrap();
    plant(root, "outside", "io-uring", &[]);
    plant(root, "outside", "helper", &["io-uring"]);
    plant(root, "ours", "weirline-store", &[]);
    plant(root, "ours", "weirline-record", &["weirline-store"]);
    plant(root, "ours", "weirline-control", &["weirline-store"]);
    plant(root, "ours", "weirline-delivery", &["helper"]);
    plant(root, "ours", "weirline-client", &["helper"]);
    plant(root, "ours", "weirline-io", &["io-uring"]);
    plant(root, "ours", "weirline-quic", &["weirline-io", "weirline-broker", "weirline-access"]);
    plant(root, "ours", "weirline-http", &["weirline-store", "weirline-quic", "io-uring"]);
    plant(root, "ours", "weirline-a2a", &["weirline-http", "weirline-io", "weirline-control"]);
    plant(root, "ours", "weirline-access", &["weirline-control"]);
    plant(root, "ours", "weirline-cluster", &["weirline-access"]);
    plant(root, "ours", "weirline-broker", &["weirline-access", "weirline-cluster"]);
    plant(root, "ours", "weirline-backup", &["weirline-broker", "weirline-cluster"]);
    plant(root, "ours", "weirline-stray", &[]);
    assert_eq!(
        Vec::from_iter(dependency_violations(root)),
        [
            "weirline-a2a must not depend on io-uring",
            "weirline-a2a must not depend on weirline-control",
            "weirline-a2a must not depend on weirline-http",
            "weirline-a2a must not depend on weirline-io",
            "weirline-backup must not depend on weirline-cluster",
            "weirline-client must not depend on io-uring",
            "weirline-cluster must not depend on weirline-access",
            "weirline-delivery must not depend on io-uring",
            "weirline-http must not depend on io-uring",
            "weirline-http must not depend on weirline-quic",
            "weirline-http must not depend on weirline-store",
            "weirline-quic must not depend on weirline-access",
            "weirline-record must not depend on weirline-store",
            "weirline-stray has no row in the layout"
        ]
    );
}

#[test]
fn services_and_adapters_use_the_public_interface_of_the_broker_alone() {
    for adapter in ["net/a2a", "net/http", "net/quic"] {
        assert_eq!(trespasses_of_adapter(&repository().join(adapter)), []);
    }
    for service in packages(&repository().join("engine/services")) {
        assert_eq!(trespasses_of_service(&service), []);
    }
}

#[test]
fn planted_trespasses_are_found() {
    let planted = tempfile::tempdir().unwrap();
    let source = planted.path().join("src/lib.rs");
    fs::create_dir(planted.path().join("src")).unwrap();
    fs::write(&source, "#[path = \"../view.rs\"] mod view; fn peek() { broker.inspect(); broker.logs(); }").unwrap();
    let found = [".inspect()", "#[path", ".logs()"].map(|way| (source.clone(), way));
    assert_eq!(trespasses_of_service(planted.path()), found[..2]);
    assert_eq!(trespasses_of_adapter(planted.path()), found);
}

#[test]
fn no_source_file_is_overlong() {
    assert_eq!(overlong_sources(&repository()), Vec::<PathBuf>::new());
}

#[test]
fn status_page_names_only_tests_that_exist() {
    let page = fs::read_to_string(repository().join("docs/status.md")).unwrap();
    assert_eq!(unknown_tests(&repository(), &page), [""; 0]);
}

#[test]
fn planted_source_violations_are_found() {
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("long.rs"), "\n".repeat(601)).unwrap();
    fs::write(root.path().join("short.rs"), "fn real_test() {}").unwrap();
    assert_eq!(overlong_sources(root.path()), [root.path().join("long.rs")]);
    assert_eq!(unknown_tests(root.path(), "| `a_setting` | `real_test`, `made_up` |\n"), ["made_up"]);
}

#[test]
fn every_link_of_the_manual_leads_somewhere() {
    assert_eq!(broken_links(&repository()), [""; 0]);
}

#[test]
fn planted_broken_links_are_found() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("docs")).unwrap();
    fs::write(root.path().join("README.md"), "[a](docs/a.md) [b](docs/a.md#full-disk) [c](docs/a.md#gone)").unwrap();
    fs::write(root.path().join("docs/a.md"), "## `Full` disk\n[d](missing.md) [e](../README.md)").unwrap();
    fs::write(root.path().join("docs/b.md"), "```\n[f](in-code.md)\n```").unwrap();
    assert_eq!(
        broken_links(root.path()),
        ["docs/a.md links to missing.md", "README.md links to docs/a.md#gone", "README.md does not link to docs/b.md"]
    );
}

#[test]
fn only_one_package_has_a_binary_so_that_cargo_install_needs_no_name() {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    let output = cargo.args(["metadata", "--offline", "--no-deps", "--format-version=1"]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).matches(r#""kind":["bin"]"#).count(), 1);
}
